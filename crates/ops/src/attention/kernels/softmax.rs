//! The online softmax: each row's running shift and sum, as tiles of keys go by.

use std::f32::consts::LOG2_E;

use warploom_runtime::lang::{Accumulator, Dim, Distribution, Tile, TileVar, Val, when};

use super::scoring::Scores;
use crate::attention::score::times;

/// How far a score may exceed its row's shift, in units of ln 2. A shift that seldom moves seldom rescales the output.
const HEADROOM: f32 = 8.0;
/// The narrowest piece of a tile of scores. Sums stay so wide until the end, and so need no shuffle before it.
const PIECE: u32 = 8;

pub(super) struct Softmax {
    shift: TileVar<f32>,
    sums: TileVar<f32>,
}

/// Each row's sum of weights, each of which is two to the power of its score less the `shift`.
#[derive(Clone)]
pub(super) struct Totals {
    shift: Tile<f32>,
    sums: Tile<f32>,
}

/// Combines the pieces of each row, within each thread.
fn fold(tile: &Tile<f32>, combine: fn(Val<f32>, Val<f32>) -> Val<f32>) -> Tile<f32> {
    let [rows, columns] = tile.shape();
    let piece = |index: u32| tile.piece([0, index * PIECE], [rows, PIECE]);
    (1..columns / PIECE).fold(piece(0), |total, index| total.zip(&piece(index), combine))
}

/// A shift that can be subtracted from −∞: that of a row that has seen nothing is zero.
pub(super) fn finite(shift: Val<f32>) -> Val<f32> {
    shift.eq(f32::NEG_INFINITY).select(0.0, shift)
}

impl Softmax {
    pub(super) fn new(scores: &Distribution) -> Self {
        let (rows, zeros) = (scores.reduced(Dim::Columns), Tile::filled(scores, 0.0));
        Self {
            shift: TileVar::new(&Tile::filled(&rows, f32::NEG_INFINITY)),
            sums: TileVar::new(&zeros.piece([0, 0], [scores.shape()[0], PIECE])),
        }
    }

    /// The weights of more keys. Where a shift moves, the `sums` of the earlier keys' values move with it, once they are
    /// `finished`.
    pub(super) fn weigh(&self, scores: &Scores, sums: &Accumulator, finished: impl Fn()) -> Tile<f32> {
        let (old, highest) = (self.shift.get(), fold(&scores.values, Val::max).reduce(Dim::Columns, Val::max));
        let shift = (highest * scores.factor).zip(&old, |highest, old| highest.gt(old + HEADROOM).select(highest, old));
        let weights = scores.powers(&shift.map(finite));
        let added = fold(&weights, std::ops::Add::add);
        // A row that has seen nothing has nothing to correct.
        let moves = old.zip(&shift, |old, shift| old.eq(f32::NEG_INFINITY).select(0.0, old - shift));
        when(moves.values().iter().fold(Val::from(false), |any, by| any | by.ne(0.0)).warp_any(), || {
            finished();
            [&self.sums, sums].into_iter().for_each(|sums| sums.set(&(sums.get() * moves.fast_exp2())));
        });
        self.sums.set(&(self.sums.get() + added));
        self.shift.set(&shift);
        weights
    }

    /// The totals so far. It then starts again, for other queries.
    pub(super) fn take(&self) -> Totals {
        let totals = Totals { shift: self.shift.get(), sums: self.sums.get() };
        self.shift.set(&totals.shift.map(|_| f32::NEG_INFINITY.into()));
        self.sums.set(&totals.sums.map(|_| 0.0.into()));
        totals
    }
}

impl Totals {
    /// Each row's whole sum, with its `sinks` if there are any.
    pub(super) fn divisors(&self, sinks: Option<Tile<f32>>) -> Divisors {
        let (shift, sum) = (self.shift.clone(), self.sums.sum(Dim::Columns));
        let own = Divisors { correction: shift.map(|_| Val::from(1.0)), shift, sum };
        let Some(sinks) = sinks else { return own };
        own.joined(&[[&own.shift, &own.sum].map(Tile::clone), [sinks * LOG2_E, own.sum.map(|_| 1.0.into())]])
    }
}

/// Each row's sum of weights at a `shift`, and the `correction` that takes this warp's weights to that shift.
pub(super) struct Divisors {
    pub(super) shift: Tile<f32>,
    pub(super) sum: Tile<f32>,
    correction: Tile<f32>,
}

impl Divisors {
    /// Those of all these shifts and sums, among which are its own. A logarithm would not do in place of the two: a
    /// large shift rounds it away.
    pub(super) fn joined(&self, all: &[[Tile<f32>; 2]]) -> Self {
        let highest = all[1..].iter().fold(all[0][0].clone(), |highest, [shift, _]| highest.max(shift));
        let correction = |shift: &Tile<f32>| (shift - &highest.map(finite)).fast_exp2();
        let corrected = |[shift, sum]: &[Tile<f32>; 2]| sum * &correction(shift);
        let sum = all[1..].iter().fold(corrected(&all[0]), |sum, other| sum + corrected(other));
        Self { correction: self.correction.zip(&correction(&self.shift), times), shift: highest, sum }
    }

    /// What makes each row's weights probabilities, and its log-sum-exp in units of ln 2. A row that sees nothing has
    /// zero and −∞.
    pub(super) fn finish(&self) -> [Tile<f32>; 2] {
        [
            self.sum.zip(&self.correction, |sum, correction| sum.eq(0.0).select(0.0, correction * sum.fast_recip())),
            self.shift.map(finite) + self.sum.fast_log2(),
        ]
    }
}
