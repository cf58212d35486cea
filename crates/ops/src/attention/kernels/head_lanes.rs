//! One head of one token in the lanes of part of a warp, for the kernels that have no MMA.

use std::ops::Add;

use warploom_runtime::lang::ir::Type;
use warploom_runtime::lang::{
    AnyVal, AnyView, MAX_EXTENT, Val, WARP, Warp, lane_index, require, thread_index,
};

use super::sequences::{Sequence, Sequences};

/// Those of a block.
pub(in crate::attention) const THREADS: u32 = 256;

/// How a head's columns are divided among neighbouring lanes.
#[derive(Clone, Copy)]
pub(super) struct HeadLanes {
    /// A power of two.
    pub(super) lanes: u32,
    /// The neighbouring columns that a lane takes at a time.
    vector: u32,
    size: u32,
}

/// The first three coordinates of a head in a tensor of `[batch, tokens, heads, size]`, and whether
/// there is one.
#[derive(Clone, Copy)]
pub(super) struct HeadAt {
    pub(super) at: [Val<u32>; 3],
    pub(super) is_present: Val<bool>,
}

/// One of a lane's columns, and whether the head has it.
pub(super) type Column = (Val<u32>, Val<bool>);

impl HeadLanes {
    /// For heads of up to `size`, with about eight columns in a lane. They are neighbours if the
    /// tensors are `aligned`, and else neighbouring lanes have neighbouring columns.
    pub(super) fn new(size: usize, aligned: bool) -> Self {
        let size = size as u32;
        let lanes = size.div_ceil(8).next_power_of_two();
        Self {
            lanes: if aligned { lanes } else { 2 * lanes }.min(WARP),
            vector: if aligned { 8 } else { 1 },
            size,
        }
    }

    /// The same lanes, for a head of another size.
    pub(super) fn resized(self, size: usize) -> Self {
        Self {
            size: size as u32,
            ..self
        }
    }

    /// The columns that each lane has.
    pub(super) fn per_lane(self) -> u32 {
        self.size.div_ceil(self.lanes * self.vector) * self.vector
    }

    /// This lane's.
    pub(super) fn columns(self) -> Vec<Column> {
        let column = |index: u32| {
            let first =
                (lane_index() % self.lanes + index / self.vector * self.lanes) * self.vector;
            (first + index % self.vector, first.lt(self.size))
        };
        (0..self.per_lane()).map(column).collect()
    }
}

impl HeadAt {
    fn elements(&self, columns: &[Column]) -> Vec<([Val<u32>; 4], Val<bool>)> {
        let [batch, token, head] = self.at;
        let element = |&(column, is_inside): &Column| {
            ([batch, token, head, column], self.is_present & is_inside)
        };
        columns.iter().map(element).collect()
    }

    /// The same head of one of a sequence's keys, in their tensor or in its pages.
    pub(super) fn in_cache(
        &self,
        sequences: &Sequences,
        sequence: Sequence,
        key: Val<u32>,
    ) -> Self {
        let [.., head] = self.at;
        let keys = sequence.keys;
        let at =
            sequences
                .flags
                .page_size
                .map_or([keys.batch, keys.start + key, head], |page_size| {
                    let page = sequences
                        .tables
                        .pages
                        .load_where([keys.batch, key / page_size], self.is_present);
                    [page, key % page_size, head]
                });
        Self { at, ..*self }
    }

    /// Some of its columns, with zeros for what is not there.
    pub(super) fn load(&self, tensor: &AnyView, columns: &[Column]) -> Vec<AnyVal> {
        tensor.load_many(&self.elements(columns))
    }

    /// Rounds values to the tensor's type, and writes them to some of its columns.
    pub(super) fn store<V: Into<AnyVal>>(
        &self,
        tensor: &AnyView,
        columns: &[Column],
        values: impl IntoIterator<Item = V>,
    ) {
        let round = |value: V| value.into().cast(tensor.element());
        let values = Vec::from_iter(values.into_iter().map(round));
        tensor.store_many(&self.elements(columns), &values);
    }
}

pub(super) fn widened(values: &[AnyVal]) -> Vec<Val<f32>> {
    let widen = |value: &AnyVal| value.cast(Type::F32).typed();
    values.iter().map(widen).collect()
}

/// The sum of the products of two heads' columns, in all their lanes.
pub(super) fn dot(lanes: HeadLanes, a: &[Val<f32>], b: &[Val<f32>]) -> Val<f32> {
    let own = a
        .iter()
        .zip(b)
        .fold(Val::from(0.0), |sum, (a, &b)| a.mul_add(b, sum));
    Warp::split(lanes.lanes).commutative().reduce(own, Add::add)
}

/// All the heads of all the tokens of a tensor, in order, and the blocks that they are divided among.
#[derive(Clone, Copy)]
pub(super) struct AllHeads {
    count: Val<u32>,
    tokens: Val<u32>,
    heads: Val<u32>,
    lanes: HeadLanes,
    /// The heads that a thread has a part of.
    per_thread: u32,
}

impl AllHeads {
    pub(super) fn of(tensor: &AnyView, lanes: HeadLanes) -> Self {
        let [batch, tokens, heads] = [0, 1, 2].map(|axis| tensor.shape()[axis].cast::<u64>());
        let limit = u64::from(MAX_EXTENT / 2);
        let count = (batch * tokens).min(limit + 1) * heads;
        require(
            count.le(limit),
            "a tensor's tokens have more than {} heads",
            &[&limit],
        );
        Self {
            count: count.min(limit).cast(),
            tokens: tensor.shape()[1].max(1),
            heads: tensor.shape()[2],
            lanes,
            per_thread: 1,
        }
    }

    /// With as many heads to a thread as give it so many columns, and at most four.
    pub(super) fn with_columns(self, columns: u32) -> Self {
        let per_thread = columns.div_ceil(self.lanes.per_lane().max(1)).min(4);
        Self { per_thread, ..self }
    }

    fn per_block(self) -> u32 {
        THREADS / self.lanes.lanes * self.per_thread
    }

    pub(super) fn blocks(self) -> Val<u32> {
        self.count.div_ceil(self.per_block())
    }

    /// Those that this thread has a part of, in one of the [blocks](Self::blocks).
    pub(super) fn of_block(self, block: Val<u32>) -> Vec<HeadAt> {
        let first = block.min(MAX_EXTENT / 2 / self.per_block()) * self.per_block();
        let head = |round: u32| {
            let index = first + (round * THREADS + thread_index()) / self.lanes.lanes;
            let token = index / self.heads;
            HeadAt {
                at: [token / self.tokens, token % self.tokens, index % self.heads],
                is_present: index.lt(self.count),
            }
        };
        (0..self.per_thread).map(head).collect()
    }
}
