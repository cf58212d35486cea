//! Tensors that own their memory, and copies with the host.

use std::marker::PhantomData;
use std::panic::Location;

use crate::backend::{Memory, MemoryRef, Placeholder, Rows};
use crate::lang::Element;
use crate::shape::{self, Strided, check_length, element_count, scaled_count};
use crate::{Error, Result, Stream, TensorView, TensorViewMut, sim};

/// Each row of a pitched copy has a cost of its own, so a download copies narrower gaps along with
/// the elements.
const MIN_GAP_BYTES: usize = 1024;

/// A dense, row-major array of `R` axes in a device's memory.
#[derive(Debug)]
pub struct Tensor<T, const R: usize = 1> {
    pub(crate) memory: Box<dyn Memory>,
    address: u64,
    shape: [usize; R],
    element: PhantomData<T>,
}

impl Stream {
    /// A tensor whose elements are whatever its memory held. On the checked simulator, to use or
    /// download one before it is written is an error.
    pub fn alloc<T: Element, const R: usize>(&self, shape: [usize; R]) -> Result<Tensor<T, R>> {
        Ok(Tensor::new(
            self.allocate(&shape, size_of::<T>(), false)?,
            shape,
        ))
    }

    /// A tensor of zeros.
    pub fn zeros<T: Element, const R: usize>(&self, shape: [usize; R]) -> Result<Tensor<T, R>> {
        Ok(Tensor::new(
            self.allocate(&shape, size_of::<T>(), true)?,
            shape,
        ))
    }

    fn allocate(
        &self,
        shape: &[usize],
        element_bytes: usize,
        zeroed: bool,
    ) -> Result<Box<dyn Memory>> {
        let bytes = scaled_count("alloc", shape, element_bytes)?;
        if zeroed {
            self.0.zeros(bytes)
        } else {
            self.0.alloc(bytes)
        }
    }

    /// A tensor of these elements, in row-major order.
    pub fn upload<T: Element, const R: usize>(
        &self,
        elements: &[T],
        shape: [usize; R],
    ) -> Result<Tensor<T, R>> {
        check_length("upload", &shape, elements.len())?;
        let mut tensor = self.alloc(shape)?;
        self.copy_from_host(elements, &mut tensor)?;
        Ok(tensor)
    }

    /// Replaces the elements of a tensor or a view, in row-major order. It waits for the stream, as
    /// [`upload_async`](Self::upload_async) does not.
    pub fn copy_from_host<'a, T: Element, const R: usize>(
        &self,
        elements: &[T],
        tensor: impl Into<TensorViewMut<'a, T, R>>,
    ) -> Result<()> {
        let view = tensor.into().0;
        // SAFETY: these are the parts of an exclusive view.
        unsafe {
            self.scatter(
                bytemuck::cast_slice(elements),
                size_of::<T>(),
                view.memory,
                view.address(),
                view.layout(),
            )
        }
    }

    /// Fills a view with elements of `size` bytes each.
    unsafe fn scatter(
        &self,
        bytes: &[u8],
        size: usize,
        memory: MemoryRef,
        address: u64,
        layout: Strided,
    ) -> Result<()> {
        check_length("upload", layout.shape, bytes.len() / size)?;
        self.check_not_capturing("upload")?;
        if layout.is_dense() || bytes.is_empty() {
            let all = Rows::one(address, bytes.len());
            // SAFETY: the caller's view has all these bytes.
            return unsafe { self.0.upload(bytes, memory, all) };
        }

        // The innermost axes make a row, the next counts the rows, and each index of the others
        // takes a copy.
        let axes = std::iter::zip(layout.shape, layout.strides);
        let mut axes = Vec::from_iter(axes.filter(|(extent, _)| **extent > 1));
        let mut row = 1;
        while let Some((extent, _)) = axes.pop_if(|(_, stride)| **stride == row) {
            row *= extent;
        }
        let (&count, &pitch) = axes.pop().unwrap_or((&1, &row));
        for (index, bytes) in bytes.chunks(count * row * size).enumerate() {
            let first = offset_of(index, axes.iter().copied());
            let rows = Rows {
                address: address + (first * size) as u64,
                count,
                width: row * size,
                pitch: pitch * size,
            };
            // SAFETY: they are rows of the caller's view.
            unsafe { self.0.upload(bytes, memory, rows) }?;
        }
        Ok(())
    }

    /// The elements of a tensor or a view, in row-major order. It
    /// [synchronises](Self::synchronize).
    #[track_caller]
    pub fn download<'a, T: Element, const R: usize>(
        &self,
        tensor: impl Into<TensorView<'a, T, R>>,
    ) -> Result<Vec<T>> {
        let view = tensor.into();
        let mut elements = host_zeros(view.len())?;
        // SAFETY: these are the parts of a view.
        unsafe {
            self.gather(
                view.memory,
                view.address(),
                view.layout(),
                size_of::<T>(),
                bytemuck::cast_slice_mut(&mut elements),
            )
        }?;
        self.check_written(view.memory, view.address(), view.layout(), size_of::<T>())?;
        Ok(elements)
    }

    /// Refuses a view with an element that the device knows nothing to have written.
    #[track_caller]
    pub(crate) fn check_written(
        &self,
        memory: MemoryRef,
        address: u64,
        layout: Strided,
        size: usize,
    ) -> Result<()> {
        let is_written = |first: usize, count: usize| {
            let start = address + (first * size) as u64;
            count == 0
                || self
                    .0
                    .is_written(memory, start..start + (count * size) as u64)
        };
        if is_written(0, layout.span().unwrap_or(0)) {
            return Ok(());
        }
        let location = Location::caller();
        for mut place in 0..shape::len(layout.shape) {
            let mut index = layout.shape.to_vec();
            for at in index.iter_mut().rev() {
                (*at, place) = (place % *at, place / *at);
            }
            let steps = index.iter().zip(layout.strides);
            if !is_written(steps.map(|(at, stride)| at * stride).sum(), 1) {
                return Err(sim::Error::Unwritten { index, location }.into());
            }
        }
        Ok(())
    }

    /// Fills `out` with the elements of a view, each of `size` bytes, and synchronises.
    unsafe fn gather(
        &self,
        memory: MemoryRef,
        address: u64,
        layout: Strided,
        size: usize,
        out: &mut [u8],
    ) -> Result<()> {
        self.check_not_capturing("download")?;
        let Strided { shape, strides } = layout;
        let span = layout.span().unwrap_or(0).saturating_mul(size);
        let mut rows = Rows::one(address, span);
        if layout.is_dense() {
            // SAFETY: the caller's view has all these bytes.
            unsafe { self.0.download(memory, rows, out) }?;
            return self.synchronize();
        }

        // Wide gaps along the outermost axis stay on the device.
        let mut byte_strides =
            Vec::from_iter(strides.iter().map(|stride| stride.wrapping_mul(size)));
        if let Some(outer) = (0..shape.len())
            .filter(|&axis| shape[axis] > 1)
            .max_by_key(|&axis| strides[axis])
        {
            let (count, pitch) = (shape[outer], byte_strides[outer]);
            let width = span.saturating_sub((count - 1).saturating_mul(pitch));
            if pitch.saturating_sub(width) >= MIN_GAP_BYTES {
                rows = Rows {
                    address,
                    count,
                    width,
                    pitch,
                };
                byte_strides[outer] = width;
            }
        }
        let mut fetched = host_zeros::<u8>(rows.count * rows.width)?;
        // SAFETY: the rows lie between the first element of the caller's view and its last.
        unsafe { self.0.download(memory, rows, &mut fetched) }?;
        self.synchronize()?;
        for (index, element) in out.chunks_exact_mut(size).enumerate() {
            let offset = offset_of(index, shape.iter().zip(&byte_strides));
            element.copy_from_slice(&fetched[offset..][..size]);
        }
        Ok(())
    }

    /// Whether a tensor is in the memory of this stream's device.
    pub fn owns<T: Element, const R: usize>(&self, tensor: &Tensor<T, R>) -> bool {
        self.0.owns(tensor.memory.borrow())
    }
}

/// Where the element of a row-major index is, given each axis's extent and stride.
fn offset_of<'a>(
    index: usize,
    axes: impl DoubleEndedIterator<Item = (&'a usize, &'a usize)>,
) -> usize {
    let (_, offset) = axes.rfold((index, 0), |(rest, offset), (extent, stride)| {
        (rest / extent, offset + rest % extent * stride)
    });
    offset
}

pub(crate) fn host_zeros<T: bytemuck::Zeroable>(count: usize) -> Result<Vec<T>> {
    bytemuck::try_zeroed_vec(count).map_err(|()| no_room(count))
}

#[cold]
fn no_room(count: usize) -> Error {
    Error::invalid(
        "download",
        format!("the host has no room for {count} elements"),
    )
}

impl<T: Element, const R: usize> Tensor<T, R> {
    /// The memory has just so many elements.
    pub(crate) fn new(memory: Box<dyn Memory>, shape: [usize; R]) -> Self {
        Self {
            address: memory.address(),
            memory,
            shape,
            element: PhantomData,
        }
    }

    /// A shape with no memory, on no device, for what needs only shapes and strides: a [dry
    /// run](Stream::dry_run), or the size of a workspace. Its address is zero, so it counts as
    /// aligned. A launch or a copy refuses it.
    pub fn placeholder(shape: [usize; R]) -> Result<Self> {
        element_count("placeholder", &shape)?;
        Ok(Self::new(Box::new(Placeholder), shape))
    }

    /// The extent of each axis.
    pub fn shape(&self) -> [usize; R] {
        self.shape
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        shape::len(&self.shape)
    }

    /// Whether it has no elements.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The same elements in another shape.
    pub fn reshape<const N: usize>(self, shape: [usize; N]) -> Result<Tensor<T, N>> {
        check_length("reshape", &shape, self.len())?;
        Ok(Tensor::new(self.memory, shape))
    }

    /// A view of all of it.
    pub fn view(&self) -> TensorView<'_, T, R> {
        TensorView::dense(self.memory.borrow(), self.address, self.shape)
    }

    /// A view of all of it, for writing.
    pub fn view_mut(&mut self) -> TensorViewMut<'_, T, R> {
        TensorViewMut(self.view())
    }
}
