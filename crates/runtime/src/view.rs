//! Borrowed, strided views of tensors.

use std::marker::PhantomData;
use std::ops::RangeBounds;

use crate::backend::{MemoryRef, Placeholder};
use crate::lang::Element;
use crate::lang::ir::Type;
use crate::shape::{self, Strided, dense_strides, element_count, scaled_count};
use crate::{Result, Tensor, ensure};

/// Elements of a tensor, at any strides, for reading.
#[derive(Clone, Copy, Debug)]
pub struct TensorView<'a, T, const R: usize = 1> {
    pub(crate) memory: MemoryRef<'a>,
    /// With the shape and strides, it stays inside what was borrowed of the memory.
    address: u64,
    shape: [usize; R],
    strides: [usize; R],
    element: PhantomData<&'a [T]>,
}

/// Elements of a tensor, at strides that never reach one twice, for writing.
#[derive(Debug)]
pub struct TensorViewMut<'a, T, const R: usize = 1>(pub(crate) TensorView<'a, T, R>);

impl<'a, T: Element, const R: usize> TensorView<'a, T, R> {
    pub(crate) fn dense(memory: MemoryRef<'a>, address: u64, shape: [usize; R]) -> Self {
        Self {
            memory,
            address,
            shape,
            strides: dense_strides(shape),
            element: PhantomData,
        }
    }

    /// A view of a [placeholder](Tensor::placeholder), which borrows nothing.
    pub fn placeholder(shape: [usize; R]) -> Result<Self> {
        element_count("placeholder", &shape)?;
        Ok(Self::dense(&Placeholder, 0, shape))
    }

    /// Another layout from the same first element.
    fn with<const N: usize>(self, shape: [usize; N], strides: [usize; N]) -> TensorView<'a, T, N> {
        TensorView {
            memory: self.memory,
            address: self.address,
            shape,
            strides,
            element: PhantomData,
        }
    }

    pub(crate) fn layout(&self) -> Strided<'_> {
        Strided {
            shape: &self.shape,
            strides: &self.strides,
        }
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
        shape::len(&self.shape)
    }

    /// Whether it has no elements.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Whether its elements are consecutive, with the last axis fastest.
    pub fn is_dense(&self) -> bool {
        self.layout().is_dense()
    }

    /// The device address of its first element.
    pub fn address(&self) -> u64 {
        self.address
    }

    /// Other elements of a dense view, from its first on.
    pub fn strided<const N: usize>(
        self,
        shape: [usize; N],
        strides: [usize; N],
    ) -> Result<TensorView<'a, T, N>> {
        self.layout().check_holds(Strided {
            shape: &shape,
            strides: &strides,
        })?;
        Ok(self.with(shape, strides))
    }

    /// A dense view in another shape.
    pub fn reshape<const N: usize>(self, shape: [usize; N]) -> Result<TensorView<'a, T, N>> {
        shape::check_reshape(&self.shape, &shape)?;
        self.strided(shape, dense_strides(shape))
    }

    /// Part of one axis.
    pub fn slice(mut self, axis: usize, range: impl RangeBounds<usize>) -> Result<Self> {
        let skipped = shape::slice(
            &mut self.shape,
            &self.strides,
            axis,
            [range.start_bound(), range.end_bound()],
        )?;
        // Only a placeholder is large enough to wrap.
        self.address = self
            .address
            .wrapping_add(skipped.wrapping_mul(size_of::<T>()) as u64);
        Ok(self)
    }

    /// One index of an axis, which leaves `N` axes.
    pub fn select<const N: usize>(self, axis: usize, index: usize) -> Result<TensorView<'a, T, N>> {
        const { assert!(N + 1 == R, "`select` leaves one axis less") };
        let one = self.slice(axis, index..=index)?;
        Ok(one.with(without(&one.shape, axis), without(&one.strides, axis)))
    }

    /// The same elements with axes of extent 1 before `axis`, which make `N` in all.
    pub fn unsqueeze<const N: usize>(self, axis: usize) -> Result<TensorView<'a, T, N>> {
        const { assert!(N >= R, "`unsqueeze` adds axes") };
        shape::check_insertion(R, axis)?;
        Ok(self.with(padded(&self.shape, axis, 1), padded(&self.strides, axis, 0)))
    }

    /// The axes in another order: the new axis `i` is the old axis `order[i]`.
    pub fn permute(self, order: [usize; R]) -> Result<Self> {
        shape::check_order(&order)?;
        Ok(self.with(permuted(self.shape, order), permuted(self.strides, order)))
    }

    /// The view repeated to a shape, by NumPy's rule.
    pub fn broadcast<const N: usize>(self, shape: [usize; N]) -> Result<TensorView<'a, T, N>> {
        let mut strides = [0; N];
        self.layout().broadcast(&shape, &mut strides)?;
        Ok(self.with(shape, strides))
    }

    /// The same view for writing, unless it might reach an element twice.
    pub(crate) fn writable(self) -> Result<TensorViewMut<'a, T, R>> {
        self.layout().check_writable()?;
        Ok(TensorViewMut(self))
    }
}

fn without<const N: usize>(axes: &[usize], axis: usize) -> [usize; N] {
    std::array::from_fn(|kept| axes[kept + usize::from(kept >= axis)])
}

/// `axes` with as many of `filler` before `axis` as make `N`.
fn padded<const N: usize>(axes: &[usize], axis: usize, filler: usize) -> [usize; N] {
    let (before, after) = axes.split_at(axis);
    let mut all = [filler; N];
    all[..axis].copy_from_slice(before);
    all[N - after.len()..].copy_from_slice(after);
    all
}

fn permuted<const R: usize>(axes: [usize; R], order: [usize; R]) -> [usize; R] {
    order.map(|axis| axes[axis])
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
    /// See [`TensorView::placeholder`].
    pub fn placeholder(shape: [usize; R]) -> Result<Self> {
        TensorView::placeholder(shape).map(Self)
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
    pub fn strided<const N: usize>(
        self,
        shape: [usize; N],
        strides: [usize; N],
    ) -> Result<TensorViewMut<'a, T, N>> {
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
    pub fn select<const N: usize>(
        self,
        axis: usize,
        index: usize,
    ) -> Result<TensorViewMut<'a, T, N>> {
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

impl<'a> TensorView<'a, u8> {
    /// Dense bytes as elements of another type, whose size they must start and end on: for carving
    /// up a workspace, or tables that go to the device in one copy.
    pub fn cast<T: Element>(self) -> Result<TensorView<'a, T>> {
        let len = elements_in(self, T::TYPE)?;
        // An empty view may start anywhere.
        let address = self.address - self.address % size_of::<T>() as u64;
        Ok(TensorView::dense(self.memory, address, [len]))
    }
}

impl<'a> TensorViewMut<'a, u8> {
    /// See [`TensorView::cast`].
    pub fn cast<T: Element>(self) -> Result<TensorViewMut<'a, T>> {
        self.0.cast().map(TensorViewMut)
    }
}

fn elements_in(bytes: TensorView<u8>, element: Type) -> Result<usize> {
    let size = element.bytes() as usize;
    let fits = bytes.is_dense()
        && bytes.len().is_multiple_of(size)
        && bytes.address.is_multiple_of(size as u64);
    ensure!(
        fits || bytes.is_empty(),
        "cast",
        "these bytes are not a dense run of aligned elements of {element}"
    );
    Ok(bytes.len() / size)
}

impl<'a, T: Element> TensorViewMut<'a, T> {
    /// The bytes of a dense view: the inverse of [`cast`](TensorViewMut::cast).
    pub fn into_bytes(self) -> Result<TensorViewMut<'a, u8>> {
        let dense = self.0.reshape(self.0.shape)?;
        let len = scaled_count("view", &dense.shape, size_of::<T>())?;
        Ok(TensorViewMut(TensorView::dense(
            dense.memory,
            dense.address,
            [len],
        )))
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
