//! Copies and fills. A copy's source comes first, and its two sides must be the same length.

mod pitched;
pub(crate) mod staging;

use std::ops::Range;

use bytemuck::Pod;
use warploom_sys::driver::{CUdeviceptr, CUstream};

pub use pitched::{Pitch, Source, Target};

use crate::stream::order::Mode;
use crate::{Access, Buffer, BufferView, BufferViewMut, Error, PinnedBuffer, Result, Stream};

impl Stream {
    /// A new buffer with these values. Waits for the stream, and is refused in a capture.
    pub fn upload<T: Pod>(&self, source: &[T]) -> Result<Buffer<T>> {
        let mut buffer = self.alloc(source.len())?;
        self.copy_from_host(source, &mut buffer)?;
        Ok(buffer)
    }

    /// The values of a buffer. Waits for the stream, and is refused in a capture.
    pub fn download<'a, T: Pod>(&self, source: impl Into<BufferView<'a, T>>) -> Result<Vec<T>> {
        let source = source.into();
        let mut values = host_zeros(source.len())?;
        self.copy_to_host(source, &mut values)?;
        Ok(values)
    }

    /// Copies a slice to the GPU. Waits for the stream, and is refused in a capture.
    ///
    /// From 32 MiB up, several threads feed the bus, through at most 64 MiB of pinned memory that
    /// the context keeps.
    pub fn copy_from_host<'a, T: Pod>(
        &self,
        source: &[T],
        target: impl Into<BufferViewMut<'a, T>>,
    ) -> Result<()> {
        let target = target.into();
        let (lengths, accesses) = ([source.len(), target.len()], [target.allocation().write()]);
        self.transfer::<T>("upload", Mode::Blocking, lengths, &accesses, |_, _| {
            // SAFETY: both sides are as long, and the copy is done before the borrow ends.
            unsafe { staging::upload(self, bytemuck::cast_slice(source), target.address()) }
        })
    }

    /// Copies from the GPU to a slice. Waits for the stream, and is refused in a capture.
    pub fn copy_to_host<'a, T: Pod>(
        &self,
        source: impl Into<BufferView<'a, T>>,
        target: &mut [T],
    ) -> Result<()> {
        let source = source.into();
        let (lengths, accesses) = ([source.len(), target.len()], [source.allocation().read()]);
        self.transfer::<T>(
            "download",
            Mode::Blocking,
            lengths,
            &accesses,
            |bytes, stream| {
                // SAFETY: both sides hold `bytes`, and the copy is done before the borrow ends.
                unsafe {
                    call!(cuMemcpyDtoHAsync_v2(
                        target.as_mut_ptr().cast(),
                        source.address(),
                        bytes,
                        stream
                    ))
                }
            },
        )
    }

    /// Copies pinned memory to the GPU, without waiting.
    pub fn copy_from_pinned<'a, T: Pod>(
        &self,
        source: &PinnedBuffer<T>,
        target: impl Into<BufferViewMut<'a, T>>,
    ) -> Result<()> {
        self.copy_from_pinned_range(source, 0..source.len(), target)
    }

    /// The same for a part of the pinned memory.
    pub fn copy_from_pinned_range<'a, T: Pod>(
        &self,
        source: &PinnedBuffer<T>,
        range: Range<usize>,
        target: impl Into<BufferViewMut<'a, T>>,
    ) -> Result<()> {
        let target = target.into();
        let start = start_of("upload", source, &range)?;
        let accesses = [source.allocation().read(), target.allocation().write()];
        self.transfer::<T>(
            "upload",
            Mode::Transfer,
            [range.len(), target.len()],
            &accesses,
            |bytes, stream| {
                // SAFETY: both sides hold `bytes`, and are tracked.
                unsafe {
                    call!(cuMemcpyHtoDAsync_v2(
                        target.address(),
                        start.cast(),
                        bytes,
                        stream
                    ))
                }
            },
        )
    }

    /// Copies from the GPU to pinned memory, without waiting.
    pub fn copy_to_pinned<'a, T: Pod>(
        &self,
        source: impl Into<BufferView<'a, T>>,
        target: &mut PinnedBuffer<T>,
    ) -> Result<()> {
        self.copy_to_pinned_range(source, 0..target.len(), target)
    }

    /// The same for a part of the pinned memory.
    pub fn copy_to_pinned_range<'a, T: Pod>(
        &self,
        source: impl Into<BufferView<'a, T>>,
        range: Range<usize>,
        target: &mut PinnedBuffer<T>,
    ) -> Result<()> {
        let source = source.into();
        let start = start_of("download", target, &range)?;
        let accesses = [source.allocation().read(), target.allocation().write()];
        self.transfer::<T>(
            "download",
            Mode::Transfer,
            [source.len(), range.len()],
            &accesses,
            |bytes, stream| {
                // SAFETY: both sides hold `bytes`, and are tracked.
                unsafe {
                    call!(cuMemcpyDtoHAsync_v2(
                        start.cast(),
                        source.address(),
                        bytes,
                        stream
                    ))
                }
            },
        )
    }

    /// Copies within the GPU, without waiting.
    pub fn copy<'a, 'b, T: Pod>(
        &self,
        source: impl Into<BufferView<'a, T>>,
        target: impl Into<BufferViewMut<'b, T>>,
    ) -> Result<()> {
        let (source, target) = (source.into(), target.into());
        let accesses = [source.allocation().read(), target.allocation().write()];
        self.transfer::<T>(
            "copy",
            Mode::Kernel,
            [source.len(), target.len()],
            &accesses,
            |bytes, stream| {
                // SAFETY: both sides hold `bytes` and are tracked, and the exclusive borrow keeps
                // them apart.
                unsafe {
                    call!(cuMemcpyDtoDAsync_v2(
                        target.address(),
                        source.address(),
                        bytes,
                        stream
                    ))
                }
            },
        )
    }

    /// Sets every value of a buffer, without waiting.
    pub fn fill<'a, T: Pod>(
        &self,
        target: impl Into<BufferViewMut<'a, T>>,
        value: T,
    ) -> Result<()> {
        let target = target.into();
        self.transfer::<T>(
            "fill",
            Mode::Kernel,
            [target.len(); 2],
            &[target.allocation().write()],
            |bytes, stream| {
                // SAFETY: the target holds `bytes`, and is tracked.
                unsafe { fill(target.address(), bytes, bytemuck::bytes_of(&value), stream) }
            },
        )
    }

    /// Checks the lengths, and gives `work` their size in bytes unless that is zero.
    pub(crate) fn transfer<T>(
        &self,
        operation: &'static str,
        mode: Mode,
        [source, target]: [usize; 2],
        accesses: &[Access<'_>],
        work: impl FnOnce(usize, CUstream) -> Result<(), Error>,
    ) -> Result<()> {
        require!(
            source == target,
            operation,
            "the source has {source} values but the destination has {target}"
        );
        let bytes = source * size_of::<T>();
        self.enqueue(operation, mode, accesses, [], |stream| {
            if bytes == 0 {
                Ok(())
            } else {
                work(bytes, stream)
            }
        })
    }
}

/// The address of a range's first value, if the buffer has all of them.
fn start_of<T: Pod>(
    operation: &'static str,
    pinned: &PinnedBuffer<T>,
    range: &Range<usize>,
) -> Result<*mut T> {
    require!(
        range.start <= range.end && range.end <= pinned.len(),
        operation,
        "the range {range:?} is not within {} pinned values",
        pinned.len()
    );
    Ok(pinned.as_ptr().wrapping_add(range.start))
}

fn host_zeros<T: Pod>(len: usize) -> Result<Vec<T>> {
    bytemuck::try_zeroed_vec(len)
        .map_err(|()| invalid!("download", "the host has no room for {len} values"))
}

/// Repeats `pattern` over the `bytes` at `address`, which must be writable and a whole number of
/// patterns.
unsafe fn fill(address: CUdeviceptr, bytes: usize, pattern: &[u8], stream: CUstream) -> Result<()> {
    let repeats = |unit: usize| {
        address.is_multiple_of(unit as u64)
            && pattern
                .chunks(unit)
                .all(|chunk| Some(chunk) == pattern.get(..unit))
    };
    // SAFETY: every call stays within the `bytes` at `address`.
    unsafe {
        match *pattern {
            [a, b, c, d, ..] if repeats(4) => {
                call!(cuMemsetD32Async(
                    address,
                    u32::from_le_bytes([a, b, c, d]),
                    bytes / 4,
                    stream
                ))
            }
            [a, b, ..] if repeats(2) => call!(cuMemsetD16Async(
                address,
                u16::from_le_bytes([a, b]),
                bytes / 2,
                stream
            )),
            [a, ..] if repeats(1) => call!(cuMemsetD8Async(address, a, bytes, stream)),
            _ => {
                // The driver has no wider fill: write one value, then keep doubling what is
                // written.
                for (at, &byte) in (address..).zip(pattern) {
                    call!(cuMemsetD8Async(at, byte, 1, stream))?;
                }
                let mut done = pattern.len();
                while done < bytes {
                    let more = done.min(bytes - done);
                    call!(cuMemcpyDtoDAsync_v2(
                        address + done as u64,
                        address,
                        more,
                        stream
                    ))?;
                    done += more;
                }
                Ok(())
            }
        }
    }
}
