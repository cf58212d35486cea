//! One head of one token in the lanes of part of a warp, for the kernels that have no MMA.

use std::ops::Add;

use warploom_runtime::lang::ir::Type;
use warploom_runtime::lang::{AnyVal, AnyView, Val, WARP, Warp, lane_index};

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

    /// The sum of all the head's lanes' terms.
    pub(super) fn sum(self, terms: impl Iterator<Item = Val<f32>>) -> Val<f32> {
        let own = terms.reduce(Add::add).unwrap_or_default();
        Warp::split(self.lanes).commutative().reduce(own, Add::add)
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
