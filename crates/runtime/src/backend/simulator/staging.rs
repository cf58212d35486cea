//! The simulator's staging memory. Its copies are done at once.

use super::stream::Stream;
use crate::Result;
use crate::backend::{self, MemoryRef, Rows, Stream as _, staging_stream};
use crate::tensor::host_zeros;

/// The bytes of its last download.
#[derive(Debug, Default)]
pub(super) struct Staging(Vec<u8>);

impl backend::Staging for Staging {
    unsafe fn upload(
        &mut self,
        stream: &dyn backend::Stream,
        bytes: &[u8],
        memory: MemoryRef,
        address: u64,
    ) -> Result<()> {
        let stream: &Stream = staging_stream("upload", stream)?;
        // SAFETY: the caller's promise.
        unsafe { stream.upload(bytes, memory, Rows::one(address, bytes.len())) }
    }

    unsafe fn download(
        &mut self,
        stream: &dyn backend::Stream,
        memory: MemoryRef,
        address: u64,
        len: usize,
    ) -> Result<()> {
        let stream: &Stream = staging_stream("download", stream)?;
        self.0 = host_zeros(len)?;
        // SAFETY: the caller's promise.
        unsafe { stream.download(memory, Rows::one(address, len), &mut self.0) }
    }

    fn read(&self, bytes: &mut [u8]) -> Result<()> {
        bytes.copy_from_slice(&self.0);
        Ok(())
    }
}
