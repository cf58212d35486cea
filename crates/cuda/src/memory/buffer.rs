//! Buffers: owned arrays in a GPU's memory.

use std::marker::PhantomData;
use std::ops::RangeBounds;
use std::sync::{Arc, Weak};

use bytemuck::Pod;
use warploom_sys::driver::{CUdeviceptr, CUmemoryPool};

use crate::memory::allocation::{Memory, Owned, byte_size};
use crate::stream::order::Mode;
use crate::{Allocation, BufferView, BufferViewMut, Context, Result, Stream};

/// An array in a GPU's memory, aligned to 256 bytes unless it is someone else's.
///
/// Dropping one that came from a pool does not wait: the memory returns there after all the work
/// that touches it.
#[derive(Debug)]
pub struct Buffer<T> {
    memory: Arc<Memory>,
    address: CUdeviceptr,
    len: usize,
    /// Lives as long as this buffer, for a maker that could otherwise hand out the same memory
    /// again.
    claim: Option<Arc<()>>,
    element: PhantomData<T>,
}

impl Stream {
    /// A buffer of `len` values that are left as the pool had them.
    ///
    /// In a capture the memory is allocated once, now, and every replay uses it.
    pub fn alloc<T: Pod>(&self, len: usize) -> Result<Buffer<T>> {
        match self.context().pool() {
            Some(pool) => self.alloc_pooled(pool, len),
            None => self.alloc_unpooled(len),
        }
    }

    /// The memory is ready at once, so there is nothing to order.
    fn alloc_unpooled<T: Pod>(&self, len: usize) -> Result<Buffer<T>> {
        let (bytes, mut buffer) = (
            byte_size::<T>("alloc", len)?,
            Buffer::new(Memory::new(self.context()), 0, len),
        );
        if bytes > 0 {
            let _current = self.context().make_current()?;
            // SAFETY: the call only writes its output.
            buffer.address = unsafe { get!(cuMemAlloc_v2(_, bytes)) }?;
            _ = buffer.memory.owned.set(Owned::Unpooled(buffer.address));
        }
        Ok(buffer)
    }

    pub(super) fn alloc_pooled<T: Pod>(&self, pool: CUmemoryPool, len: usize) -> Result<Buffer<T>> {
        let bytes = byte_size::<T>("alloc", len)?;
        if bytes > 0 && self.is_capturing() {
            return self.context().stream()?.alloc_pooled(pool, len);
        }
        let (mut buffer, own_pool) = (
            Buffer::new(Memory::new(self.context()), 0, len),
            Some(pool) == self.context().pool(),
        );
        if bytes > 0 {
            buffer.address = self.enqueue(
                "alloc",
                Mode::Uncaptured,
                &[buffer.allocation().write()],
                [],
                |stream| {
                    // SAFETY: the pool and the stream are alive.
                    let address = unsafe { get!(cuMemAllocFromPoolAsync(_, bytes, pool, stream)) };
                    address.inspect(|&address| {
                        _ = buffer.memory.owned.set(Owned::Pooled { address, own_pool })
                    })
                },
            )?;
        }
        Ok(buffer)
    }

    /// A buffer of `len` zeros. In a capture it is zeroed now, and again by each replay.
    pub fn zeros<T: Pod>(&self, len: usize) -> Result<Buffer<T>> {
        let mut buffer = if self.is_capturing() {
            self.context().stream()?.zeros(len)?
        } else {
            self.alloc(len)?
        };
        self.fill(&mut buffer, T::zeroed())?;
        Ok(buffer)
    }
}

impl<T: Pod> Buffer<T> {
    /// `len` values at `address`, which `memory` tracks and keeps alive.
    pub(crate) fn new(memory: Arc<Memory>, address: CUdeviceptr, len: usize) -> Self {
        Self {
            memory,
            address,
            len,
            claim: None,
            element: PhantomData,
        }
    }

    /// Gives a handle that can be upgraded until this buffer is dropped.
    pub(crate) fn claim(&mut self) -> Weak<()> {
        Arc::downgrade(self.claim.get_or_insert_default())
    }

    /// Borrows `len` values at another library's pointer. They are never freed, and are ready once
    /// the work already on `stream` is done. Refused in a capture, unless that is
    /// [another library's](Stream::join_capture).
    ///
    /// # Safety
    ///
    /// The memory must be readable and writable by `stream`'s context. Until this buffer and every
    /// graph that uses it are dropped, and their work is done, it must stay allocated, and the
    /// caller must order any other use of it.
    pub unsafe fn borrow_raw(stream: &Stream, address: CUdeviceptr, len: usize) -> Result<Self> {
        let bytes = byte_size::<T>("borrow", len)?;
        require!(
            address.checked_add(bytes as u64).is_some(),
            "borrow",
            "{bytes} bytes at {address:#x} wrap around"
        );
        let align = align_of::<T>() as u64;
        require!(
            address.is_multiple_of(align),
            "borrow",
            "{address:#x} is not aligned to {align} bytes"
        );
        let buffer = Self::new(Memory::new(stream.context()), address, len);
        let mode = match stream.is_borrowed() {
            true => Mode::Kernel,
            false => Mode::Uncaptured,
        };
        stream.enqueue("borrow", mode, &[buffer.allocation().write()], [], |_| {
            Result::<()>::Ok(())
        })?;
        Ok(buffer)
    }

    /// As [`borrow_raw`](Self::borrow_raw), for memory that lives as long as `owner`. The last drop
    /// of this buffer and the graphs that use it waits for the work on it, and then drops `owner`.
    ///
    /// # Safety
    ///
    /// The memory must stay allocated while `owner` lives, and `stream`'s context must be able to
    /// use it as this buffer is used. The caller must order any other use of it.
    pub unsafe fn adopt_raw(
        stream: &Stream,
        address: CUdeviceptr,
        len: usize,
        owner: impl Send + Sync + 'static,
    ) -> Result<Self> {
        // SAFETY: the caller's promise, with the owner kept until the work is done.
        let buffer = unsafe { Self::borrow_raw(stream, address, len) }?;
        _ = buffer.memory.owned.set(Owned::Foreign(Box::new(owner)));
        Ok(buffer)
    }

    /// The same memory as bytes.
    pub fn into_bytes(self) -> Buffer<u8> {
        let Self {
            memory,
            address,
            len,
            claim,
            ..
        } = self;
        Buffer {
            memory,
            address,
            len: len * size_of::<T>(),
            claim,
            element: PhantomData,
        }
    }

    /// The number of values.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are no values.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The device address of the first value: zero for an empty buffer.
    pub fn address(&self) -> CUdeviceptr {
        self.address
    }

    /// The context that the memory belongs to.
    pub fn context(&self) -> &Context {
        &self.memory.context
    }

    /// The allocation, for saying how a launch uses it.
    pub fn allocation(&self) -> Allocation<'_> {
        Allocation(&self.memory)
    }

    /// All of it, to read.
    pub fn view(&self) -> BufferView<'_, T> {
        BufferView::new(self.allocation(), self.address, self.len)
    }

    /// All of it, to write.
    pub fn view_mut(&mut self) -> BufferViewMut<'_, T> {
        BufferViewMut::new(self.view())
    }

    /// A part of it, to read.
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<BufferView<'_, T>> {
        self.view().slice(range)
    }

    /// A part of it, to write.
    pub fn slice_mut(&mut self, range: impl RangeBounds<usize>) -> Result<BufferViewMut<'_, T>> {
        self.view_mut().slice(range)
    }
}
