//! The distances and weights of a row's tokens, and the draw among them.

use std::ops::Add;

use warploom_runtime::lang::{Block, Val, Var, device};

use super::cutoff::Tokens;
use super::row::Row;

/// A distance has so many bits, and this one halves a probability.
pub(super) const DISTANCE_BITS: u32 = 23;
pub(super) const HALVING: f32 = (1 << 18) as f32;
pub(super) const FARTHEST: u32 = (1 << DISTANCE_BITS) - 1;

/// The weight of the likeliest token.
const UNIT: f32 = (1u32 << 31) as f32;

#[derive(Clone, Copy)]
pub(super) struct Token {
    pub(super) index: Val<u32>,
    pub(super) distance: Val<u32>,
    /// Its probability over the greatest.
    pub(super) share: Val<f32>,
}

#[device]
pub(super) fn min_p_cutoff(p: Val<f32>) -> Val<u32> {
    if p > 0.0 {
        (p.log2() * -HALVING).round().cast::<u32>()
    } else {
        Val::from(FARTHEST)
    }
}

#[derive(Clone)]
pub(super) struct Softmax {
    pub(super) row: Row,
    pub(super) greatest: Val<f32>,
    /// What turns a difference of logits into a distance.
    pub(super) scale: Val<f32>,
}

impl Tokens for Softmax {
    fn block(&self) -> Block {
        self.row.block
    }

    #[device]
    fn each(&self, cutoff: Val<u32>, visit: &dyn Fn(Token)) {
        self.row.each(&|index, logit| {
            if self.distance(logit) <= cutoff {
                visit(self.token(index, logit));
            }
        });
    }
}

impl Softmax {
    /// A logit's distance before it is rounded.
    fn exact_distance(&self, logit: Val<f32>) -> Val<f32> {
        let exact = (self.greatest - logit) * self.scale;
        exact.lt(FARTHEST as f32).select(exact, FARTHEST as f32)
    }

    pub(super) fn distance(&self, logit: Val<f32>) -> Val<u32> {
        // Added to this, a float has its whole part in its low bits, for less than a conversion costs.
        const SHIFTER: f32 = (1 << DISTANCE_BITS) as f32;
        (self.exact_distance(logit) + SHIFTER).bitcast::<u32>() & FARTHEST
    }

    pub(super) fn token(&self, index: Val<u32>, logit: Val<f32>) -> Token {
        Token {
            index,
            distance: self.distance(logit),
            share: (self.exact_distance(logit) * (-1.0 / HALVING)).fast_exp2(),
        }
    }

    /// Lays the weights end to end, and chooses the token that a random point falls in: first its warp,
    /// and then its lane. So the choice does not depend on how many threads there are.
    #[device]
    pub(super) fn draw(&self, cutoff: Val<u32>, random: Val<u64>, choose: &dyn Fn(Val<u32>)) {
        let block = self.row.block;
        let of_warp = block.warp().reduce(self.own_weight(cutoff), Add::add);
        let warps = block.scan_warps(of_warp, 0.into(), Add::add);
        let point = random.mul_high(warps.total);
        if point < warps.exclusive || point >= warps.inclusive {
            return;
        }
        let point = point - warps.exclusive;
        let blocked = Self {
            row: self.row.blocked(),
            ..*self
        };
        let lanes = block
            .warp()
            .scan(blocked.own_weight(cutoff), 0.into(), Add::add);
        if lanes.exclusive <= point && point < lanes.inclusive {
            let start = Var::new(lanes.exclusive);
            let chosen = Var::new(0);
            blocked.each(cutoff, &|token| {
                chosen = (start <= point).select(token.index, chosen);
                start += weight_of(token.share);
            });
            choose(chosen.get());
        }
    }
}

/// What top-p keeps.
#[derive(Clone, Copy)]
pub(super) struct Nucleus {
    pub(super) p: Val<f32>,
    /// The weight of the tokens that it chooses among, or 0 if that is yet to be found.
    pub(super) total: Val<u64>,
}

impl Nucleus {
    pub(super) fn is_partial(&self) -> Val<bool> {
        self.p.lt(1.0)
    }

    /// What the probabilities that it keeps must add up to, and that of a share. All add up to about
    /// one unit, and so fit 32 bits.
    #[device]
    pub(super) fn goal(
        &self,
        find_total: &dyn Fn() -> Val<u64>,
    ) -> (Val<u32>, impl Fn(Val<f32>) -> Val<u32> + use<>) {
        let total = if self.total == 0 {
            find_total()
        } else {
            self.total
        };
        let factor = UNIT * UNIT / total.cast::<f32>();
        let goal = (self.p * UNIT).cast::<u32>().max(1);
        (goal, move |share: Val<f32>| {
            share.mul_add(factor, 0.5).cast()
        })
    }

    /// Whether tokens whose shares add up to this surely hold it all, however those are rounded.
    pub(super) fn is_within(&self, mass: Val<f32>) -> Val<bool> {
        const MARGIN: f32 = 1e-4;
        let needed = (self.p + MARGIN) * self.total.cast::<f32>();
        self.is_partial() & (mass * UNIT).gt(needed)
    }
}

pub(super) fn weight_of(share: Val<f32>) -> Val<u64> {
    (share * UNIT).cast::<u32>().cast()
}
