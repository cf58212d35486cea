//! The distances and weights of a row's tokens, the cutoffs among them, and the draw.

use std::ops::Add;

use warploom_runtime::lang::{Val, Var, device};

use super::row::Row;

/// A distance has so many bits, and this one halves a probability.
pub(super) const DISTANCE_BITS: u32 = 23;
pub(super) const HALVING: f32 = (1 << 18) as f32;
pub(super) const FARTHEST: u32 = (1 << DISTANCE_BITS) - 1;

/// The weight of the likeliest token.
const UNIT: f32 = (1u32 << 31) as f32;

#[device]
pub(super) fn min_p_cutoff(p: Val<f32>) -> Val<u32> {
    if p > 0.0 {
        (p.log2() * -HALVING).round().cast::<u32>()
    } else {
        Val::from(FARTHEST)
    }
}

#[derive(Clone, Copy)]
pub(super) struct Softmax<'a> {
    pub(super) row: Row<'a>,
    pub(super) greatest: Val<f32>,
    /// What turns a difference of logits into a distance.
    pub(super) scale: Val<f32>,
}

impl Softmax<'_> {
    /// A logit's distance before it is rounded.
    fn exact_distance(self, logit: Val<f32>) -> Val<f32> {
        let exact = (self.greatest - logit) * self.scale;
        exact.lt(FARTHEST as f32).select(exact, FARTHEST as f32)
    }

    pub(super) fn distance(self, logit: Val<f32>) -> Val<u32> {
        // Added to this, a float has its whole part in its low bits, for less than a conversion costs.
        const SHIFTER: f32 = (1 << DISTANCE_BITS) as f32;
        (self.exact_distance(logit) + SHIFTER).bitcast::<u32>() & FARTHEST
    }

    /// A logit's probability over the greatest.
    pub(super) fn share(self, logit: Val<f32>) -> Val<f32> {
        (self.exact_distance(logit) * (-1.0 / HALVING)).fast_exp2()
    }

    /// Visits this thread's tokens up to a distance, with their distances and their shares.
    #[device]
    fn each(self, cutoff: Val<u32>, visit: &dyn Fn(Val<u32>, Val<u32>, Val<f32>)) {
        self.row.each(&|token, logit| {
            let distance = self.distance(logit);
            if distance <= cutoff {
                visit(token, distance, self.share(logit));
            }
        });
    }

    /// The weight of this thread's tokens up to a distance. The farthest, which NaN is, weighs nothing.
    #[device]
    fn weight(self, cutoff: Val<u32>) -> Val<u64> {
        let sum = Var::new(0);
        self.each(cutoff, &|_, _, share| sum += weight_of(share));
        sum.get()
    }

    #[device]
    pub(super) fn top_k(self, k: Val<u32>) -> Val<u32> {
        if k == 0 || k >= self.row.len {
            return FARTHEST.into();
        }
        self.reaching(k, FARTHEST.into(), &|_| 1.into())
    }

    #[device]
    pub(super) fn top_p(self, cutoff: Val<u32>, p: Val<f32>) -> Val<u32> {
        if !(p < 1.0) {
            return cutoff;
        }
        let total = self.row.block.reduce(self.weight(cutoff), Add::add);
        let (goal, probability) = nucleus(p, total);
        self.reaching(goal, cutoff, &probability)
    }

    /// The distance, up to a cutoff, at which the weights of the tokens add up to a goal.
    fn reaching(
        self,
        goal: Val<u32>,
        cutoff: Val<u32>,
        weight: &dyn Fn(Val<f32>) -> Val<u32>,
    ) -> Val<u32> {
        let threshold = self.row.block.threshold(DISTANCE_BITS, goal, |show| {
            self.each(cutoff, &|_, distance, share| {
                show(distance.into(), weight(share))
            });
        });
        threshold.key.typed::<u32>().min(cutoff)
    }

    /// Lays the weights end to end, and chooses the token that a random point falls in: first its warp,
    /// and then its lane. So the choice does not depend on how many threads there are.
    #[device]
    pub(super) fn draw(self, cutoff: Val<u32>, random: Val<u64>, choose: impl Fn(Val<u32>)) {
        let block = self.row.block;
        let of_warp = block.warp().reduce(self.weight(cutoff), Add::add);
        let warps = block.scan_warps(of_warp, 0.into(), Add::add);
        let point = random.mul_high(warps.total);
        if point < warps.exclusive || point >= warps.inclusive {
            return;
        }
        let point = point - warps.exclusive;
        let blocked = Self {
            row: self.row.blocked(),
            ..self
        };
        let lanes = block
            .warp()
            .scan(blocked.weight(cutoff), 0.into(), Add::add);
        if lanes.exclusive <= point && point < lanes.inclusive {
            let start = Var::new(lanes.exclusive);
            let chosen = Var::new(0);
            blocked.each(cutoff, &|token, _, share| {
                chosen = (start <= point).select(token, chosen);
                start += weight_of(share);
            });
            choose(chosen.get());
        }
    }
}

/// What the probabilities that top-p keeps must add up to, and that of a share, among tokens of this
/// total weight. All add up to about one unit, and so fit 32 bits.
pub(super) fn nucleus(p: Val<f32>, total: Val<u64>) -> (Val<u32>, impl Fn(Val<f32>) -> Val<u32>) {
    let factor = UNIT * UNIT / total.cast::<f32>();
    let goal = (p * UNIT).cast::<u32>().max(1);
    (goal, move |share: Val<f32>| {
        share.mul_add(factor, 0.5).cast()
    })
}

pub(super) fn weight_of(share: Val<f32>) -> Val<u64> {
    (share * UNIT).cast::<u32>().cast()
}
