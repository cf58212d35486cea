//! A GPU's staging memory, which is pinned.

use super::stream::{Stream, allocation};
use crate::Result;
use crate::backend::{self, MemoryRef, staging_stream};
use crate::cuda::{BufferView, BufferViewMut, PinnedBuffer};

impl backend::Staging for PinnedBuffer<u8> {
    unsafe fn upload(
        &mut self,
        stream: &dyn backend::Stream,
        bytes: &[u8],
        memory: MemoryRef,
        address: u64,
    ) -> Result<()> {
        let Stream { cuda, .. } = staging_stream("upload", stream)?;
        let allocation = allocation("upload", memory)?;
        let len = bytes.len();
        self.write()?[..len].copy_from_slice(bytes);
        // SAFETY: the caller's promise.
        let target = unsafe { BufferViewMut::from_raw_parts(allocation, address, len) };
        Ok(cuda.copy_from_pinned_range(self, 0..len, target)?)
    }

    unsafe fn download(
        &mut self,
        stream: &dyn backend::Stream,
        memory: MemoryRef,
        address: u64,
        len: usize,
    ) -> Result<()> {
        let Stream { cuda, .. } = staging_stream("download", stream)?;
        let allocation = allocation("download", memory)?;
        // SAFETY: the caller's promise.
        let source = unsafe { BufferView::from_raw_parts(allocation, address, len) };
        Ok(cuda.copy_to_pinned_range(source, 0..len, self)?)
    }

    fn read(&self, bytes: &mut [u8]) -> Result<()> {
        bytes.copy_from_slice(&self.read()?[..bytes.len()]);
        Ok(())
    }
}
