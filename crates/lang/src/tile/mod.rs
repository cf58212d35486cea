//! Tiles: matrices held in the registers of some threads, or in shared memory, and the verbs on them.

mod arithmetic;
mod copy;
mod distribution;
mod exchange;
pub(crate) mod matrices;
mod mma;
mod picture;
mod products;
mod shared;
mod staging;
mod tma;
mod var;

use std::collections::HashMap;

pub use arithmetic::TileOperand;
pub(crate) use arithmetic::lifted;
pub(crate) use copy::copy_async;
pub use distribution::{Dim, Distribution};
pub use mma::{Accumulator, MmaOperand, mma_wait};
pub use shared::{Order, SharedTile};
pub use staging::Staging;
pub(crate) use tma::TmaBoxes;
pub use var::{PackedVar, TileVar};

use crate::{IntoVal, Merge, Merger, Scalar, Val, trace};

/// A matrix of constant shape, spread over the registers of some threads by a [`Distribution`].
///
/// Arithmetic is element by element. Like a [`Val`] it never changes: a [`TileVar`] does.
#[derive(Clone, Debug)]
#[must_use]
pub struct Tile<T> {
    distribution: Distribution,
    values: Vec<Val<T>>,
}

impl<T: Scalar> Tile<T> {
    /// The tile whose registers hold these values in each thread.
    #[track_caller]
    pub fn from_values(distribution: &Distribution, mut values: Vec<Val<T>>) -> Self {
        let count = distribution.elements_per_thread() as usize;
        trace::check(values.len() == count, || {
            format!("a thread holds {count} elements of this tile, not {}", values.len())
        });
        values.resize(count, Val::default());
        Self { distribution: distribution.clone(), values }
    }

    /// The tile whose element at each row and column is what `element` gives.
    #[track_caller]
    pub fn from_fn(distribution: &Distribution, element: impl Fn([Val<u32>; 2]) -> Val<T>) -> Self {
        let coordinates = {
            let _line = trace::line();
            distribution.coordinates()
        };
        Self::from_values(distribution, coordinates.into_iter().map(element).collect())
    }

    /// The tile with one value everywhere.
    #[track_caller]
    pub fn filled(distribution: &Distribution, value: impl IntoVal<T>) -> Self {
        Self::from_values(distribution, vec![value.into_val(); distribution.elements_per_thread() as usize])
    }

    /// Who holds which element.
    pub fn distribution(&self) -> &Distribution {
        &self.distribution
    }

    /// Its rows and columns.
    pub fn shape(&self) -> [u32; 2] {
        self.distribution.shape()
    }

    /// This thread's elements, by register.
    pub fn values(&self) -> &[Val<T>] {
        &self.values
    }

    /// This thread's elements, by their offset from its first.
    fn by_offset(&self) -> HashMap<[u32; 2], Val<T>> {
        self.distribution.register_offsets().into_iter().zip(self.values.iter().copied()).collect()
    }

    /// The tile in another distribution, each of whose registers takes the one at the offset that `source` gives.
    fn gather(&self, distribution: Distribution, source: impl Fn([u32; 2]) -> [u32; 2]) -> Self {
        let own = self.by_offset();
        let values = distribution.register_offsets().into_iter().map(|offset| own[&source(offset)]).collect();
        Self { distribution, values }
    }

    /// Applies a function to each element.
    pub fn map<U: Scalar>(&self, f: impl Fn(Val<T>) -> Val<U>) -> Tile<U> {
        Tile { distribution: self.distribution.clone(), values: self.values.iter().copied().map(f).collect() }
    }

    /// Applies a function to each element and the same one of another tile. A [reduced](Distribution::reduced) row or
    /// column, on either side, is broadcast.
    #[track_caller]
    pub fn zip<U: Scalar, V: Scalar>(&self, other: &Tile<U>, f: impl Fn(Val<T>, Val<U>) -> Val<V>) -> Tile<V> {
        let is_larger = other.shape().iter().zip(self.shape()).any(|(&theirs, ours)| theirs > ours);
        let distribution = if is_larger { &other.distribution } else { &self.distribution };
        let (left, right) = (self.broadcast(distribution), other.broadcast(distribution));
        let values = left.values.into_iter().zip(right.values).map(|(a, b)| f(a, b)).collect();
        Tile { distribution: distribution.clone(), values }
    }

    /// Repeats a row, a column or an element, whose distribution is [reduced](Distribution::reduced) from this one.
    #[track_caller]
    pub fn broadcast(&self, distribution: &Distribution) -> Self {
        if self.distribution == *distribution {
            return self.clone();
        }
        let is_repeated = self.shape().map(|side| side == 1);
        let dims = [Dim::Rows, Dim::Columns].into_iter().filter(|&dim| is_repeated[dim as usize]);
        if dims.fold(distribution.clone(), |reduced, dim| reduced.reduced(dim)) != self.distribution {
            trace::fail(format!(
                "a tile of {} does not line up with one of {distribution}; `redistribute` it",
                self.distribution
            ));
            return Self::filled(distribution, Val::default());
        }
        self.gather(distribution.clone(), |offset| [0, 1].map(|dim| if is_repeated[dim] { 0 } else { offset[dim] }))
    }

    /// The transpose. No element moves: the distribution is transposed.
    pub fn t(&self) -> Self {
        Self { distribution: self.distribution.t(), values: self.values.clone() }
    }

    /// This warp's elements, and their origin. They must be a rectangle that no other warp has.
    #[track_caller]
    pub fn of_warp(&self) -> (Self, [Val<u32>; 2]) {
        let _line = trace::line();
        let own = self.distribution.of_warp();
        trace::check(own.is_some(), || {
            format!("in a tile of {}, a warp has no rectangle of its own", self.distribution)
        });
        let (distribution, origin) = own.unwrap_or_else(|| (self.distribution.clone(), Default::default()));
        (Self { distribution, values: self.values.clone() }, origin)
    }

    /// The piece of `shape` at `origin`, a multiple of it, which must lie inside. It can leave out registers, but no threads.
    #[track_caller]
    pub fn piece(&self, origin: [u32; 2], shape: [u32; 2]) -> Self {
        let is_inside = (0..2).all(|dim| {
            origin[dim].saturating_add(shape[dim]) <= self.shape()[dim] && origin[dim].is_multiple_of(shape[dim])
        });
        let Some(distribution) = self.distribution.piece(shape).filter(|_| is_inside) else {
            trace::fail(format!("a tile of {} has no piece of {shape:?} at {origin:?}", self.distribution));
            return self.clone();
        };
        self.gather(distribution, |[row, column]| [origin[0] + row, origin[1] + column])
    }
}

impl<T: Scalar> Merge for Tile<T> {
    type Merged = Self;

    fn merge(self, merger: &mut Merger) -> Self {
        merger.distribution(&self.distribution);
        Self { values: self.values.into_iter().map(|value| merger.value(value)).collect(), ..self }
    }
}
