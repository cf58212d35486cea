//! Copies with the host that it does not wait for.

use std::marker::PhantomData;

use crate::lang::Element;
use crate::shape::{Strided, check_length, scaled_count};
use crate::tensor::host_zeros;
use crate::{Result, Stream, TensorView, TensorViewMut, backend, ensure};

/// Pinned host memory, through which one copy at a time goes while the host does something else.
///
/// To make or drop one may wait for the GPU, so keep it. With two that take turns, the host can
/// queue a step while the device works on the one before.
///
/// ```
/// # use warploom_runtime::Device;
/// let stream = Device::best()?.stream()?;
/// let mut table = stream.zeros::<u32, 1>([4])?;
/// let mut inputs = stream.staging(4)?;
/// let mut outputs = stream.staging(4)?;
///
/// stream.upload_async(&[7, 8], &mut inputs, table.view_mut().slice(0, 1..3)?)?;
/// stream.download_async(&table, &mut outputs)?;
/// assert_eq!(outputs.wait()?, [0, 7, 8, 0]);
/// # Ok::<(), warploom_runtime::Error>(())
/// ```
#[derive(Debug)]
pub struct Staging<T> {
    memory: Box<dyn backend::Staging>,
    capacity: usize,
    /// The elements of its last copy, if that was a download.
    downloaded: Option<usize>,
    element: PhantomData<T>,
}

impl Stream {
    /// Staging memory for copies of up to so many elements, on any stream of this device.
    pub fn staging<T: Element>(&self, capacity: usize) -> Result<Staging<T>> {
        let bytes = scaled_count("staging", &[capacity], size_of::<T>())?;
        Ok(Staging {
            memory: self.0.staging(bytes)?,
            capacity,
            downloaded: None,
            element: PhantomData,
        })
    }

    /// Queues a copy of the elements to a tensor or a dense view. It waits only for the last copy
    /// through `staging`, and is done with the slice when it returns. Refused in a capture.
    pub fn upload_async<'a, T: Element, const R: usize>(
        &self,
        elements: &[T],
        staging: &mut Staging<T>,
        tensor: impl Into<TensorViewMut<'a, T, R>>,
    ) -> Result<()> {
        let view = tensor.into().0;
        check_length("upload", &view.shape(), elements.len())?;
        self.check_staged("upload", view.layout(), staging.capacity)?;
        staging.downloaded = None;
        let bytes = bytemuck::cast_slice(elements);
        // SAFETY: they fill an exclusive, dense view.
        unsafe { (staging.memory).upload(&*self.0, bytes, view.memory, view.address()) }
    }

    /// Queues a copy of a tensor or a dense view, which [`Staging::wait`] then gives. Refused in a
    /// capture.
    #[track_caller]
    pub fn download_async<'a, T: Element, const R: usize>(
        &self,
        tensor: impl Into<TensorView<'a, T, R>>,
        staging: &mut Staging<T>,
    ) -> Result<()> {
        let view = tensor.into();
        self.check_staged("download", view.layout(), staging.capacity)?;
        self.check_written(view.memory, view.address(), view.layout(), size_of::<T>())?;
        staging.downloaded = None;
        let bytes = view.len() * size_of::<T>();
        // SAFETY: they are those of a dense view.
        unsafe { (staging.memory).download(&*self.0, view.memory, view.address(), bytes) }?;
        staging.downloaded = Some(view.len());
        Ok(())
    }

    fn check_staged(&self, operation: &'static str, view: Strided, capacity: usize) -> Result<()> {
        let Strided { shape, strides } = view;
        ensure!(
            view.is_dense(),
            operation,
            "an asynchronous copy needs a dense view, and this one has shape {shape:?} and strides {strides:?}"
        );
        let len = crate::shape::len(shape);
        ensure!(
            len <= capacity,
            operation,
            "the view has {len} elements, and the staging memory holds {capacity}"
        );
        self.check_not_capturing(operation)
    }
}

impl<T: Element> Staging<T> {
    /// Waits for its last [download](Stream::download_async), but for no later work, and gives those
    /// elements. A kernel's fault is still the error of the stream's next
    /// [synchronisation](Stream::synchronize).
    pub fn wait(&self) -> Result<Vec<T>> {
        ensure!(
            self.downloaded.is_some(),
            "download",
            "the staging memory's last copy was no download"
        );
        let mut elements = host_zeros(self.downloaded.unwrap_or(0))?;
        self.memory.read(bytemuck::cast_slice_mut(&mut elements))?;
        Ok(elements)
    }
}
