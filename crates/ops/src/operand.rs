//! Operands: tensors of any type and rank, which the operators slice, broadcast and regroup.
//!
//! The kernel reaches memory by raw addresses. It is safe because an operand begins as a view, and
//! no method here takes it outside that view's elements.

use std::ops::Range;

use smallvec::SmallVec;
use warploom_runtime::lang::ir::{Constant, Type};
use warploom_runtime::lang::{AnyView, Element};
use warploom_runtime::{Binder, Borrow, Error, Result, TensorView, TensorViewMut, ensure};

use crate::Launcher;
use crate::rows::Axes;

/// The widest access.
pub(crate) const VECTOR_BYTES: u32 = 16;

/// One number for each axis.
pub(crate) type Dims = SmallVec<[usize; 6]>;

/// A view of a tensor whose type and rank are values: from a `TensorView` to read, or a
/// `TensorViewMut` to write.
#[derive(Clone)]
pub struct Operand<'a> {
    pub(crate) ty: Type,
    /// An operand with no memory gives its address plus each element's offset as its bits.
    pub(crate) memory: Option<Borrow<'a>>,
    pub(crate) is_written: bool,
    pub(crate) address: u64,
    pub(crate) shape: Dims,
    pub(crate) strides: Dims,
    /// The extent and the stride of one more axis, along which the kernel chooses.
    pub(crate) free: [usize; 2],
    /// The slot of the integers that choose along it.
    pub(crate) chooser: Option<usize>,
}

impl<'a, T: Element, const R: usize> From<TensorView<'a, T, R>> for Operand<'a> {
    fn from(view: TensorView<'a, T, R>) -> Self {
        Self::of_view(
            T::TYPE,
            view.into(),
            false,
            view.address(),
            &view.shape(),
            &view.strides(),
        )
    }
}

impl<'a, T: Element, const R: usize> From<TensorViewMut<'a, T, R>> for Operand<'a> {
    fn from(view: TensorViewMut<'a, T, R>) -> Self {
        let (address, shape, strides) =
            (view.view().address(), view.shape(), view.view().strides());
        Self::of_view(T::TYPE, view.into(), true, address, &shape, &strides)
    }
}

/// The shape that all these broadcast to, by NumPy's rule.
fn broadcast_shapes(shapes: &[&[usize]]) -> Option<Dims> {
    let rank = shapes.iter().map(|shape| shape.len()).max()?;
    let join = |from_end: usize| {
        let mut extents = shapes
            .iter()
            .filter_map(|shape| shape.iter().rev().nth(from_end).copied())
            .filter(|&extent| extent != 1);
        extents.next().map_or(Some(1), |first| {
            extents.all(|other| other == first).then_some(first)
        })
    };
    (0..rank).rev().map(join).collect()
}

impl<'a> Operand<'a> {
    pub(crate) fn of_view(
        ty: Type,
        memory: Borrow<'a>,
        is_written: bool,
        address: u64,
        shape: &[usize],
        strides: &[usize],
    ) -> Self {
        let (shape, strides) = (Dims::from_slice(shape), Dims::from_slice(strides));
        Self {
            ty,
            memory: Some(memory),
            is_written,
            address,
            shape,
            strides,
            free: [1, 0],
            chooser: None,
        }
    }

    /// The tensors among some arguments of a kernel.
    pub fn among(arguments: &'a warploom_runtime::AnyArguments) -> impl Iterator<Item = Self> {
        let dims = |numbers: &[u64]| Dims::from_iter(numbers.iter().map(|&number| number as usize));
        arguments.tensors().filter_map(move |tensor| {
            let [shape, strides] = [tensor.shape, tensor.strides].map(dims);
            Some(Self::of_view(
                tensor.element,
                tensor.memory?,
                tensor.is_written,
                tensor.address,
                &shape,
                &strides,
            ))
        })
    }

    /// The type of its elements.
    pub fn ty(&self) -> Type {
        self.ty
    }

    /// The extent of each axis.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.shape
            .iter()
            .fold(self.free[0], |len, &extent| len.saturating_mul(extent))
    }

    /// Whether it has none.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Whether it is borrowed for writing.
    pub fn is_written(&self) -> bool {
        self.is_written
    }

    /// A dense tensor in the workspace. See [`Launcher::workspace`].
    pub fn in_workspace(
        launcher: &mut Launcher<'_, 'a>,
        ty: Type,
        shape: &[usize],
    ) -> Result<Self> {
        Ok(Self::in_bytes(
            launcher.bytes(ty.bytes() as usize, shape)?,
            ty,
            shape,
        ))
    }

    /// A dense tensor with no memory, for a dry run. See [`TensorView::placeholder`].
    pub fn placeholder(ty: Type, shape: &[usize]) -> Result<Self> {
        Ok(Self::in_bytes(TensorViewMut::placeholder([0])?, ty, shape))
    }

    /// The same elements, for reading only.
    #[must_use]
    pub fn read_only(self) -> Self {
        Self {
            is_written: false,
            ..self
        }
    }

    /// Adds it to the arguments of the kernel that is being traced, with its type, its rank and its
    /// access.
    pub fn declare(&self, name: &str) -> AnyView {
        AnyView::declare(name, self.ty, self.shape.len(), self.is_written)
    }

    /// Gives a launch what [`Self::declare`] has added to its kernel, or what a view of its type
    /// and rank declares.
    pub fn bind<'b>(&self, binder: &mut Binder<'b>) -> Result<()>
    where
        'a: 'b,
    {
        let memory = self
            .memory
            .ok_or_else(|| Error::invalid("launch", "an operand with no memory is no tensor"))?;
        binder.any_tensor(memory, self.ty, self.address, &self.shape, &self.strides);
        Ok(())
    }

    /// Whether its elements are consecutive, with the last axis fastest.
    pub fn is_dense(&self) -> bool {
        let next = |dense: usize, (&extent, &stride): (&usize, &usize)| {
            (extent == 1 || stride == dense).then(|| dense.saturating_mul(extent))
        };
        self.shape.contains(&0)
            || self
                .shape
                .iter()
                .zip(&self.strides)
                .rev()
                .try_fold(1, next)
                .is_some()
    }

    /// The elements of the widest aligned vectors that make up its last axis, which is contiguous.
    pub(crate) fn aligned_vector(&self) -> u32 {
        let size = self.ty.bytes() as usize;
        let last = self.shape.len() - 1;
        let first = self.address as usize / size;
        let strides = (0..last)
            .filter(|&axis| self.shape[axis] > 1)
            .map(|axis| self.strides[axis]);
        let offsets = strides.fold(self.shape[last] | first, |bits, stride| bits | stride);
        1 << (offsets | (VECTOR_BYTES as usize / size)).trailing_zeros()
    }

    /// A dense tensor that fills these bytes, which are dense and aligned.
    pub(crate) fn in_bytes(bytes: TensorViewMut<'a, u8>, ty: Type, shape: &[usize]) -> Self {
        let Operand {
            memory, address, ..
        } = bytes.into();
        Self::dense(ty, memory, address, shape)
    }

    /// The `u64` place of each element among those that differ only along `axes`, with the last
    /// fastest. It has no memory.
    pub fn places(shape: &[usize], axes: Axes) -> Self {
        let mut operand = Self::dense(Type::U64, None, 0, &axes.only(shape));
        operand
            .strides
            .iter_mut()
            .enumerate()
            .filter(|(axis, _)| !axes.contains(*axis))
            .for_each(|(_, stride)| *stride = 0);
        Self {
            shape: shape.into(),
            ..operand
        }
    }

    /// One value, with no axes and no memory.
    pub(crate) fn scalar(value: Constant) -> Self {
        Self::dense(value.ty(), None, value.bits(), &[])
    }

    fn dense(ty: Type, memory: Option<Borrow<'a>>, address: u64, shape: &[usize]) -> Self {
        let strides = (1..=shape.len())
            .map(|after| {
                shape[after..]
                    .iter()
                    .fold(1usize, |stride, &extent| stride.wrapping_mul(extent))
            })
            .collect();
        Self {
            ty,
            memory,
            is_written: memory.is_some(),
            address,
            shape: shape.into(),
            strides,
            free: [1, 0],
            chooser: None,
        }
    }

    /// The bytes that a step in its strides counts.
    pub(crate) fn unit(&self) -> u64 {
        if self.memory.is_some() {
            self.ty.bytes().into()
        } else {
            1
        }
    }

    /// Refuses any shape but this one.
    pub fn shaped(self, operation: &'static str, name: &str, shape: &[usize]) -> Result<Self> {
        ensure!(
            self.shape[..] == *shape,
            operation,
            "{name} has shape {:?}, and must have {shape:?}",
            self.shape
        );
        Ok(self)
    }

    /// One value for each row of `shape`: it must have that shape with the `line` left out, or with
    /// ones there.
    pub fn per_row(
        mut self,
        operation: &'static str,
        name: &str,
        shape: &[usize],
        line: Axes,
    ) -> Result<Self> {
        let kept: Dims = (0..shape.len())
            .filter(|&axis| !line.contains(axis))
            .map(|axis| shape[axis])
            .collect();
        if self.shape != line.without(shape) {
            self = self.shaped(operation, name, &kept)?;
            (0..shape.len())
                .filter(|&axis| line.contains(axis))
                .for_each(|axis| self.insert(axis));
        }
        Ok(self)
    }

    pub(crate) fn broadcasts_to(&self, shape: &[usize]) -> bool {
        broadcast_shapes(&[&self.shape, shape]).is_some_and(|joined| joined[..] == *shape)
    }

    /// Repeats it to a shape, by NumPy's rule.
    pub fn broadcast(
        mut self,
        operation: &'static str,
        name: &str,
        shape: &[usize],
    ) -> Result<Self> {
        self.broadcast_in_place(operation, name, shape)
            .map(|()| self)
    }

    pub(crate) fn broadcast_in_place(
        &mut self,
        operation: &'static str,
        name: &str,
        shape: &[usize],
    ) -> Result<()> {
        if self.shape[..] != *shape && !self.broadcasts_to(shape) {
            return Err(Error::invalid(
                operation,
                format!(
                    "{name} has shape {:?}, which does not broadcast to {shape:?}",
                    self.shape
                ),
            ));
        }
        (self.shape.len()..shape.len()).for_each(|_| self.insert(0));
        self.strides
            .iter_mut()
            .zip(&self.shape)
            .filter(|(_, extent)| **extent == 1)
            .for_each(|(stride, _)| *stride = 0);
        self.shape.copy_from_slice(shape);
        Ok(())
    }

    /// Adds an axis of one element before `axis`.
    pub(crate) fn insert(&mut self, axis: usize) {
        self.shape.insert(axis, 1);
        self.strides.insert(axis, 0);
    }

    /// Removes an axis of one element.
    pub(crate) fn squeeze(mut self, axis: usize) -> Self {
        assert_eq!(
            self.shape.remove(axis),
            1,
            "only an axis of one element can go"
        );
        self.strides.remove(axis);
        self
    }

    /// Part of an axis. What lies past its end is left out.
    pub(crate) fn slice(&self, axis: usize, range: Range<usize>) -> Self {
        let mut part = self.clone();
        part.shape[axis] = range.end.min(self.shape[axis]).saturating_sub(range.start);
        part.address = self.address.wrapping_add(
            (range.start as u64)
                .wrapping_mul(self.strides[axis] as u64)
                .wrapping_mul(self.unit()),
        );
        part
    }

    /// Splits an axis into whole groups of `inner` elements, which are along the axis after it.
    pub(crate) fn split(self, axis: usize, inner: usize) -> Self {
        let groups = self.shape[axis].checked_div(inner).unwrap_or(0);
        self.split_into(axis, [groups, inner])
    }

    /// Likewise into so many groups, which their size does not tell if it is zero.
    pub(crate) fn split_into(mut self, axis: usize, [groups, inner]: [usize; 2]) -> Self {
        assert!(
            groups * inner <= self.shape[axis],
            "the groups must lie in the axis"
        );
        self.shape.insert(axis, groups);
        self.strides
            .insert(axis, self.strides[axis].wrapping_mul(inner));
        self.shape[axis + 1] = inner;
        self
    }

    /// Each two neighbours along the last axis as one unsigned integer, if they are aligned as one.
    pub(crate) fn paired(&self) -> Option<Self> {
        let ty = match self.ty.bytes() {
            1 => Type::U16,
            2 => Type::U32,
            4 => Type::U64,
            _ => return None,
        };
        let (&1, outer) = self.strides.split_last()? else {
            return None;
        };
        let is_aligned = self.address.is_multiple_of(ty.bytes().into())
            && outer.iter().all(|stride| stride.is_multiple_of(2));
        let mut pairs = Self { ty, ..self.clone() };
        pairs.shape[outer.len()] /= 2;
        pairs.strides = outer.iter().map(|stride| stride / 2).chain([1]).collect();
        (is_aligned && self.free == [1, 0]).then_some(pairs)
    }

    /// Makes an axis the free one, and leaves one element in its place. The integers in slot
    /// `chooser` choose along it, or else the kernel does, by the index that
    /// [`Row::get`](crate::rows::Row::get) takes.
    ///
    /// # Panics
    /// If it has no such axis, or has a free one already.
    #[must_use]
    pub fn free(mut self, axis: usize, chooser: Option<usize>) -> Self {
        assert!(
            self.free[0] == 1 && self.chooser.is_none(),
            "an operand has one free axis"
        );
        let free = [
            std::mem::replace(&mut self.shape[axis], 1),
            self.strides[axis],
        ];
        Self {
            free,
            chooser,
            ..self
        }
    }
}
