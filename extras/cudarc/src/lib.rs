//! Lends cudarc's streams and slices to Warploom, with no copy and no wait on the host.
//!
//! ```no_run
//! # fn main() -> Result<(), Box<dyn std::error::Error>> {
//! # let theirs = cudarc::driver::CudaContext::new(0)?.default_stream();
//! # let (x, mut y) = (theirs.alloc_zeros::<f32>(4)?, theirs.alloc_zeros::<f32>(4)?);
//! // SAFETY: all that is made from the loan is dropped before it, and uses the slices on its stream alone.
//! let loan = unsafe { warploom_cudarc::Loan::new(&theirs) }?;
//! loan.stream().copy(loan.slice(&x)?.view(), loan.slice_mut(&mut y)?.view_mut())?;
//! # Ok(()) }
//! ```

use std::sync::Arc;

use bytemuck::Pod;
use cudarc::driver::{CudaStream, DevicePtr, DevicePtrMut, SyncOnDrop};
use warploom_cuda::{Buffer, BufferView, BufferViewMut, Context, Result, Stream};

/// One of cudarc's streams, as a [`Stream`]. Make it once and keep it.
#[derive(Debug)]
pub struct Loan {
    // Dropped before the stream that it borrows.
    ours: Stream,
    theirs: Arc<CudaStream>,
}

/// One of cudarc's slices, to read. When it is dropped, cudarc notes the read.
#[derive(Debug)]
pub struct Slice<'a, T> {
    buffer: Buffer<T>,
    _record: SyncOnDrop<'a>,
}

/// One of cudarc's slices, to write. When it is dropped, cudarc notes the write.
#[derive(Debug)]
pub struct SliceMut<'a, T>(Slice<'a, T>);

impl Loan {
    /// Borrows a stream and its context.
    ///
    /// # Safety
    ///
    /// cudarc frees and orders its memory knowing only of its own stream. So:
    ///
    /// - Work on a lent slice must be queued on [`stream`](Self::stream), while its guard lives,
    ///   and not be captured but by cudarc.
    /// - Clones of that stream must not be used after the loan is dropped, nor while cudarc
    ///   captures it, except in [`Stream::join_capture`].
    /// - If cudarc's context is not the primary one, it must outlive all that is made from the
    ///   stream's context.
    pub unsafe fn new(stream: &Arc<CudaStream>) -> Result<Self> {
        // SAFETY: the loan holds the stream and with it the context, and the caller answers for the
        // rest.
        let ours = unsafe {
            let context = Context::borrow_raw(stream.context().cu_ctx().cast())?;
            Stream::borrow_raw(&context, stream.cu_stream().cast())
        };
        Ok(Self {
            ours,
            theirs: stream.clone(),
        })
    }

    /// The stream.
    pub fn stream(&self) -> &Stream {
        &self.ours
    }

    /// Borrows a `CudaSlice` or a `CudaView`, after cudarc's writes to it on any stream.
    pub fn slice<'a, T: Pod>(&'a self, slice: &'a impl DevicePtr<T>) -> Result<Slice<'a, T>> {
        self.check(slice.stream())?;
        self.lend(slice.len(), slice.device_ptr(&self.theirs))
    }

    /// Borrows a `CudaSlice` or a `CudaViewMut`, after cudarc's use of it on any stream.
    pub fn slice_mut<'a, T: Pod>(
        &'a self,
        slice: &'a mut impl DevicePtrMut<T>,
    ) -> Result<SliceMut<'a, T>> {
        self.check(slice.stream())?;
        self.lend(slice.len(), slice.device_ptr_mut(&self.theirs))
            .map(SliceMut)
    }

    fn check(&self, owner: &CudaStream) -> Result<()> {
        if owner.context().cu_ctx() == self.theirs.context().cu_ctx() {
            return Ok(());
        }
        Err(warploom_cuda::Error::Invalid {
            operation: "lend",
            reason: "the slice is of another context".into(),
        })
    }

    fn lend<'a, T: Pod>(
        &self,
        len: usize,
        (address, record): (u64, SyncOnDrop<'a>),
    ) -> Result<Slice<'a, T>> {
        // SAFETY: the slice is borrowed as long as the buffer lives, and cudarc has ordered the
        // stream after its use.
        let buffer = unsafe { Buffer::borrow_raw(&self.ours, address, len) }?;
        Ok(Slice {
            buffer,
            _record: record,
        })
    }
}

impl<'a, T: Pod> Slice<'a, T> {
    /// The same memory as bytes.
    pub fn into_bytes(self) -> Slice<'a, u8> {
        Slice {
            buffer: self.buffer.into_bytes(),
            _record: self._record,
        }
    }
    /// All of it, to read.
    pub fn view(&self) -> BufferView<'_, T> {
        self.buffer.view()
    }
}

impl<'a, T: Pod> SliceMut<'a, T> {
    /// The same memory as bytes.
    pub fn into_bytes(self) -> SliceMut<'a, u8> {
        SliceMut(self.0.into_bytes())
    }
    /// All of it, to read.
    pub fn view(&self) -> BufferView<'_, T> {
        self.0.view()
    }

    /// All of it, to write.
    pub fn view_mut(&mut self) -> BufferViewMut<'_, T> {
        self.0.buffer.view_mut()
    }
}
