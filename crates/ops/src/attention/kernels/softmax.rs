//! The online softmax: each row's running shift and sum, as tiles of keys go by.

use std::f32::consts::LOG2_E;

use warploom_runtime::lang::{Accumulator, Dim, Distribution, Tile, TileVar, Val, when};

use super::scoring::Scores;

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
    /// What makes each row's weights probabilities, and its log-sum-exp in units of ln 2, with its `sinks` if there are
    /// any. A row that sees nothing has zero and −∞.
    pub(super) fn finish(&self, sinks: Option<Tile<f32>>) -> [Tile<f32>; 2] {
        let (mut shift, mut sum) = (self.shift.clone(), self.sums.sum(Dim::Columns));
        let mut factor = shift.map(|_| Val::from(1.0));
        if let Some(sinks) = sinks.map(|sinks| sinks * LOG2_E) {
            let highest = shift.max(&sinks).map(finite);
            factor = (shift - &highest).fast_exp2();
            (sum, shift) = (sum * &factor + (sinks - &highest).fast_exp2(), highest);
        }
        [
            sum.zip(&factor, |sum, factor| sum.eq(0.0).select(0.0, factor * sum.fast_recip())),
            shift.map(finite) + sum.fast_log2(),
        ]
    }
}
