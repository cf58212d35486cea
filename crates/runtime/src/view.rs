//! Borrowed, strided views of tensors.

use std::ops::{Bound, Range, RangeBounds};

use crate::lang::Element;
use crate::{Error, Result, Tensor, cuda, ensure, sim};

/// Elements of a tensor, at any strides, for reading.
#[derive(Clone, Copy, Debug)]
pub struct TensorView<'a, T, const R: usize = 1> {
    pub(crate) elements: Elements<'a, T>,
    /// With the shape and strides, it stays inside `elements`.
    offset: usize,
    shape: [usize; R],
    strides: [usize; R],
}

/// Elements of a tensor, at strides that never reach one twice, for writing.
#[derive(Debug)]
pub struct TensorViewMut<'a, T, const R: usize = 1>(pub(crate) TensorView<'a, T, R>);

#[derive(Clone, Copy, Debug)]
pub(crate) enum Elements<'a, T> {
    Gpu(cuda::BufferView<'a, T>),
    Simulated(&'a sim::Memory),
}

pub(crate) fn element_count(operation: &'static str, shape: &[usize]) -> Result<usize> {
    let count = if shape.contains(&0) {
        Some(0)
    } else {
        shape.iter().try_fold(1usize, |count, &extent| count.checked_mul(extent))
    };
    count.ok_or_else(|| Error::invalid(operation, format!("a tensor of {shape:?} has too many elements")))
}

pub(crate) fn dense_strides<const R: usize>(shape: [usize; R]) -> [usize; R] {
    std::array::from_fn(|axis| {
        shape[axis + 1..].iter().fold(1usize, |stride, &extent| stride.saturating_mul(extent.max(1)))
    })
}

impl<'a, T: Element, const R: usize> TensorView<'a, T, R> {
    pub(crate) fn dense(elements: Elements<'a, T>, shape: [usize; R]) -> Self {
        Self { elements, offset: 0, shape, strides: dense_strides(shape) }
    }

    /// A view of a CUDA buffer, such as one borrowed from another library. Strides count elements.
    pub fn from_buffer(
        buffer: impl Into<cuda::BufferView<'a, T>>,
        shape: [usize; R],
        strides: [usize; R],
    ) -> Result<Self> {
        let buffer = buffer.into();
        TensorView::dense(Elements::Gpu(buffer), [buffer.len()]).strided(shape, strides)
    }

    /// The extent of each axis.
    pub fn shape(&self) -> [usize; R] {
        self.shape
    }

    /// The elements from one step to the next along each axis.
    pub fn strides(&self) -> [usize; R] {
        self.strides
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        if self.is_empty() { 0 } else { self.shape.iter().product() }
    }

    /// Whether it has no elements.
    pub fn is_empty(&self) -> bool {
        self.shape.contains(&0)
    }

    /// Whether its elements are consecutive, with the last axis fastest.
    pub fn is_dense(&self) -> bool {
        let dense = dense_strides(self.shape);
        self.is_empty() || (0..R).all(|axis| self.shape[axis] == 1 || self.strides[axis] == dense[axis])
    }

    /// The device address of its first element.
    pub fn address(&self) -> u64 {
        let base = match self.elements {
            Elements::Gpu(buffer) => buffer.address(),
            Elements::Simulated(memory) => memory.address(),
        };
        base + (self.offset * size_of::<T>()) as u64
    }

    /// The places from its first element to its last.
    pub(crate) fn span(&self) -> Range<usize> {
        self.offset..self.offset + reach(&self.shape, &self.strides).unwrap_or(0)
    }

    /// Other elements of a dense view, from its first on.
    pub fn strided<const N: usize>(self, shape: [usize; N], strides: [usize; N]) -> Result<TensorView<'a, T, N>> {
        element_count("view", &shape)?;
        let length = self.len();
        ensure!(self.is_dense(), "view", "a view of {:?} with strides {:?} is not dense", self.shape, self.strides);
        let fits = reach(&shape, &strides).is_some_and(|reach| reach <= length);
        ensure!(fits, "view", "a shape of {shape:?} with strides {strides:?} reaches past {length} elements");
        Ok(TensorView { elements: self.elements, offset: self.offset, shape, strides })
    }

    /// A dense view in another shape.
    pub fn reshape<const N: usize>(self, shape: [usize; N]) -> Result<TensorView<'a, T, N>> {
        ensure!(element_count("reshape", &shape)? == self.len(), "reshape", "{:?} cannot become {shape:?}", self.shape);
        self.strided(shape, dense_strides(shape))
    }

    /// Part of one axis.
    pub fn slice(mut self, axis: usize, range: impl RangeBounds<usize>) -> Result<Self> {
        ensure!(axis < R, "slice", "there is no axis {axis} in {R} axes");
        let extent = self.shape[axis];
        let start = match range.start_bound() {
            Bound::Included(&start) => start,
            Bound::Excluded(&before) => before.saturating_add(1),
            Bound::Unbounded => 0,
        };
        let end = match range.end_bound() {
            Bound::Included(&last) => last.saturating_add(1),
            Bound::Excluded(&end) => end,
            Bound::Unbounded => extent,
        };
        ensure!(start <= end && end <= extent, "slice", "{start}..{end} is not within an axis of {extent}");
        self.shape[axis] = end - start;
        if !self.is_empty() {
            self.offset += start * self.strides[axis];
        }
        Ok(self)
    }

    /// One index of an axis, which leaves `N` axes.
    pub fn select<const N: usize>(self, axis: usize, index: usize) -> Result<TensorView<'a, T, N>> {
        const { assert!(N + 1 == R, "`select` leaves one axis less") };
        let Self { elements, offset, shape, strides } = self.slice(axis, index..=index)?;
        let [shape, strides] =
            [shape, strides].map(|all| std::array::from_fn(|kept| all[kept + usize::from(kept >= axis)]));
        Ok(TensorView { elements, offset, shape, strides })
    }

    /// The same elements with axes of extent 1 before `axis`, which make `N` in all.
    pub fn unsqueeze<const N: usize>(self, axis: usize) -> Result<TensorView<'a, T, N>> {
        const { assert!(N >= R, "`unsqueeze` adds axes") };
        ensure!(axis <= R, "unsqueeze", "there is no place {axis} among {R} axes");
        let old = |new: usize| if new < axis { Some(new) } else { (new + R).checked_sub(N).filter(|&old| old >= axis) };
        let [shape, strides] = [(self.shape, 1), (self.strides, 0)]
            .map(|(all, added)| std::array::from_fn(|new| old(new).map_or(added, |old| all[old])));
        Ok(TensorView { elements: self.elements, offset: self.offset, shape, strides })
    }

    /// The axes in another order: the new axis `i` is the old axis `order[i]`.
    pub fn permute(self, order: [usize; R]) -> Result<Self> {
        ensure!((0..R).all(|axis| order.contains(&axis)), "permute", "{order:?} is no order of {R} axes");
        Ok(Self { shape: order.map(|axis| self.shape[axis]), strides: order.map(|axis| self.strides[axis]), ..self })
    }

    /// The view repeated to a shape, by NumPy's rule.
    pub fn broadcast<const N: usize>(self, shape: [usize; N]) -> Result<TensorView<'a, T, N>> {
        element_count("broadcast", &shape)?;
        let own = |axis: usize| (axis + R).checked_sub(N).filter(|&own| self.shape[own] != 1);
        let fits = N >= R && (0..N).all(|axis| own(axis).is_none_or(|own| self.shape[own] == shape[axis]));
        ensure!(fits, "broadcast", "{:?} cannot be repeated to {shape:?}", self.shape);
        let strides = std::array::from_fn(|axis| own(axis).map_or(0, |own| self.strides[own]));
        Ok(TensorView { elements: self.elements, offset: self.offset, shape, strides })
    }

    /// The same view for writing, unless its axes interleave, so that it might reach an element twice.
    fn writable(self) -> Result<TensorViewMut<'a, T, R>> {
        let mut axes: [_; R] = std::array::from_fn(|axis| (self.strides[axis], self.shape[axis]));
        axes.sort_unstable();
        let mut axes = axes.into_iter().filter(|&(_, extent)| extent > 1 && !self.is_empty());
        let is_apart =
            axes.try_fold(0, |last, (stride, extent)| (stride > last).then(|| last + (extent - 1) * stride)).is_some();
        ensure!(is_apart, "view", "an output of {:?} with strides {:?} overlaps itself", self.shape, self.strides);
        Ok(TensorViewMut(self))
    }
}

/// One more than the largest offset.
fn reach(shape: &[usize], strides: &[usize]) -> Option<usize> {
    if shape.contains(&0) {
        return Some(0);
    }
    shape
        .iter()
        .zip(strides)
        .try_fold(1usize, |reach, (extent, stride)| reach.checked_add((extent - 1).checked_mul(*stride)?))
}

impl<T: Element> TensorView<'_, T, 2> {
    /// The transpose.
    #[must_use]
    pub fn t(mut self) -> Self {
        self.shape.reverse();
        self.strides.reverse();
        self
    }
}

impl<'a, T: Element, const R: usize> TensorViewMut<'a, T, R> {
    /// See [`TensorView::from_buffer`].
    pub fn from_buffer(
        buffer: impl Into<cuda::BufferViewMut<'a, T>>,
        shape: [usize; R],
        strides: [usize; R],
    ) -> Result<Self> {
        TensorView::from_buffer(buffer.into(), shape, strides)?.writable()
    }

    /// The extent of each axis.
    pub fn shape(&self) -> [usize; R] {
        self.0.shape
    }

    /// The same elements, for reading.
    pub fn view(&self) -> TensorView<'_, T, R> {
        self.0
    }

    /// The same elements, for a shorter time.
    pub fn view_mut(&mut self) -> TensorViewMut<'_, T, R> {
        TensorViewMut(self.0)
    }

    /// See [`TensorView::strided`].
    pub fn strided<const N: usize>(self, shape: [usize; N], strides: [usize; N]) -> Result<TensorViewMut<'a, T, N>> {
        self.0.strided(shape, strides)?.writable()
    }

    /// See [`TensorView::reshape`].
    pub fn reshape<const N: usize>(self, shape: [usize; N]) -> Result<TensorViewMut<'a, T, N>> {
        self.0.reshape(shape).map(TensorViewMut)
    }

    /// See [`TensorView::slice`].
    pub fn slice(self, axis: usize, range: impl RangeBounds<usize>) -> Result<Self> {
        self.0.slice(axis, range).map(Self)
    }

    /// The parts of an axis before `index` and from it on, which may be written at the same time.
    pub fn split_at(self, axis: usize, index: usize) -> Result<[Self; 2]> {
        Ok([self.0.slice(axis, ..index)?, self.0.slice(axis, index..)?].map(Self))
    }

    /// See [`TensorView::select`].
    pub fn select<const N: usize>(self, axis: usize, index: usize) -> Result<TensorViewMut<'a, T, N>> {
        self.0.select(axis, index).map(TensorViewMut)
    }

    /// See [`TensorView::unsqueeze`].
    pub fn unsqueeze<const N: usize>(self, axis: usize) -> Result<TensorViewMut<'a, T, N>> {
        self.0.unsqueeze(axis).map(TensorViewMut)
    }

    /// See [`TensorView::permute`].
    pub fn permute(self, order: [usize; R]) -> Result<Self> {
        self.0.permute(order).map(Self)
    }
}

impl<'a> TensorViewMut<'a, u8> {
    /// Dense bytes as elements of another type, whose size they must start and end on: for carving up a workspace.
    pub fn cast<T: Element>(self) -> Result<TensorViewMut<'a, T>> {
        let (bytes, size) = (self.0, size_of::<T>());
        let fits = bytes.is_dense() && bytes.len().is_multiple_of(size) && bytes.address().is_multiple_of(size as u64);
        ensure!(fits || bytes.is_empty(), "cast", "these bytes are not a dense run of aligned elements of {}", T::TYPE);
        let (elements, offset) = match bytes.elements {
            Elements::Gpu(buffer) => {
                let span = if bytes.is_empty() { 0..0 } else { bytes.span() };
                (Elements::Gpu(buffer.slice(span)?.cast()?), 0)
            }
            Elements::Simulated(memory) => (Elements::Simulated(memory), bytes.offset / size),
        };
        Ok(TensorViewMut(TensorView { elements, offset, shape: [bytes.len() / size], strides: [1] }))
    }
}

impl<T: Element> TensorViewMut<'_, T, 2> {
    /// The transpose.
    #[must_use]
    pub fn t(self) -> Self {
        Self(self.0.t())
    }
}

impl<'a, T: Element, const R: usize> From<&'a Tensor<T, R>> for TensorView<'a, T, R> {
    fn from(tensor: &'a Tensor<T, R>) -> Self {
        tensor.view()
    }
}

impl<'a, T: Element, const R: usize> From<&'a mut Tensor<T, R>> for TensorViewMut<'a, T, R> {
    fn from(tensor: &'a mut Tensor<T, R>) -> Self {
        tensor.view_mut()
    }
}

impl<'a, T: Element, const R: usize> From<TensorViewMut<'a, T, R>> for TensorView<'a, T, R> {
    fn from(view: TensorViewMut<'a, T, R>) -> Self {
        view.0
    }
}
