//! One step of two chained products, `S = A · B(j)` and then `O += f(S) · C(j)`. With a softmax for
//! `f`, and Q, Kᵀ and V for A, B and C, it is a step of attention.

use std::cell::Cell;

use warploom_runtime::lang::{
    Accumulator, Distribution, Element, Factor, IntoVal, MmaOperand, PackedVar, Ring, Staged, Tile,
    Val, Var, branch, mma_wait,
};

use super::{PingPong, masked_columns};

/// A step, as the closure between the two products sees it.
pub struct Step<'a> {
    /// The row of A, and the column of B, at which this warp's or warpgroup's sums start.
    pub origin: [Val<u32>; 2],
    /// Whether it is known to be the first, before which the output holds nothing.
    pub is_first: bool,
    pub(super) columns: Val<u32>,
    pub(super) sums: &'a Accumulator,
    pub(super) output: &'a Accumulator,
    pub(super) wait_for_sums: Wait<'a>,
    pub(super) wait_for_output: Wait<'a>,
}

/// A wait that is traced where its result is first needed.
pub(super) struct Wait<'a>(Cell<Option<&'a dyn Fn()>>);

impl<'a> Wait<'a> {
    pub(super) fn new(wait: &'a dyn Fn()) -> Self {
        Self(Cell::new(Some(wait)))
    }

    pub(super) fn is_pending(&self) -> bool {
        self.0.get().is_some()
    }

    pub(super) fn finish(&self) {
        self.0.take().inspect(|wait| wait());
    }
}

impl Step<'_> {
    /// The sums of the first product. What comes before the first call, which must be outside any
    /// branch, overlaps that product. In a gated chain each half of the tile is from one half of B.
    pub fn sums(&self) -> Tile<f32> {
        self.wait_for_sums.finish();
        self.sums.get()
    }

    /// The sums of the second product over the steps before, to be rescaled. What comes before the
    /// first call, which must be outside any branch, overlaps that product.
    pub fn output(&self) -> &Accumulator {
        self.wait_for_output.finish();
        self.output
    }

    /// A tile of this step, with `fill` in the columns that are past the end of B.
    pub fn masked<T: Element>(&self, tile: &Tile<T>, fill: impl IntoVal<T>) -> Tile<T> {
        let [_, width] = tile.shape();
        if self.columns.constant().is_some_and(|all| all % width == 0) {
            return tile.clone();
        }
        let (left, fill) = (
            self.columns - self.origin[1].min(self.columns),
            fill.into_val(),
        );
        branch(left.lt(width), |is_last| match is_last {
            true => masked_columns(tile, left, fill),
            false => tile.clone(),
        })
    }
}

/// A consumer warpgroup's MMAs, as FlashAttention-3 orders them: step `j` issues S(j) and then the
/// second product of step `j − 1`, so that `f` of S(j) runs while that is in flight.
///
/// [`BlockChain`](super::BlockChain) has the loop around them. A kernel that needs another loop
/// calls them itself.
pub struct ChainMmas<'a, T> {
    /// S, of the latest step.
    pub sums: Accumulator,
    /// O.
    pub output: Accumulator,
    /// The last step's `f(S)`, which awaits its MMA.
    pub middle: PackedVar<T>,
    /// The tiles of B, and of C. Each has a ring, so that B's stage is released as soon as S is done.
    tiles: [(&'a Ring, Staged<T>); 2],
    ping_pong: PingPong,
    /// The first product into O overwrites it, which so needs no zeroing.
    accumulates: Var<bool>,
}

impl<'a, T: Factor<Sum = f32>> ChainMmas<'a, T> {
    /// For so many rows of A.
    pub fn new(rows: u32, tiles: [(&'a Ring, Staged<T>); 2], ping_pong: PingPong) -> Self {
        let [(_, b), (_, c)] = &tiles;
        let [middle, columns] = c.shape();
        let sums = Accumulator::for_warpgroup([rows, b.shape()[1]]);
        let middle = match size_of::<T>() {
            1 => Tile::filled(
                &Distribution::warpgroup_operand([rows, middle], 4),
                Val::default(),
            ),
            _ => sums.get().piece([0, 0], [rows, middle]).cast(),
        };
        Self {
            output: Accumulator::for_warpgroup([rows, columns]),
            middle: PackedVar::new(&middle),
            sums,
            tiles,
            ping_pong,
            accumulates: Var::new(false),
        }
    }

    /// Issues a step's MMAs, in this warpgroup's turn. `with_second` says whether the step before has
    /// left a second product.
    pub fn issue(&self, a: MmaOperand<T>, with_second: bool) {
        let (ring, b) = &self.tiles[0];
        let b = ring.acquire().tile(b);
        self.ping_pong.wait();
        self.sums.set_product(a, &b);
        if with_second {
            self.issue_second();
        }
        self.ping_pong.signal_next();
    }

    /// Issues the second product alone, after the last step.
    pub fn issue_second(&self) {
        let (ring, c) = &self.tiles[1];
        let c = ring.acquire().tile(c);
        self.output
            .mma_or_set(&self.middle.get(), &c, self.accumulates.get());
        self.accumulates.set(true);
    }

    /// Waits for S alone, of MMAs that were issued `with_second` or without.
    pub fn wait_for_first(&self, with_second: bool) {
        mma_wait(with_second.into());
        self.tiles[0].0.release();
    }

    /// Waits for O.
    pub fn wait_for_second(&self) {
        mma_wait(0);
        self.tiles[1].0.release();
    }

    /// Has the next second product start a new O.
    pub fn restart(&self) {
        self.accumulates.set(false);
    }
}
