//! What the rest of this crate asks of a kind of device. Each back end has a folder, and nothing
//! outside that knows which one it has. Those for GPUs share what is in `gpu`.
//!
//! Everything here is untyped: memory is bytes. A back end knows its own objects by downcasting,
//! and refuses the others'.

#[cfg(feature = "amd")]
mod amd;
mod cuda;
mod gpu;
mod simulator;

use std::any::Any;
use std::fmt::Debug;
use std::sync::Arc;

use crate::cuda::{ArrayShape, Texel, TextureDescription};
use crate::lang::{Target, ir};
use crate::{Binder, Error, Event, Result};

/// One GPU, or the simulator.
pub(crate) trait Device: Any + Debug + Send + Sync {
    fn name(&self) -> &str;

    fn is_gpu(&self) -> bool;

    fn sm_count(&self) -> u32;

    fn l2_bytes(&self) -> usize;

    /// As much of a target as it has. It refuses an instruction set that it cannot run.
    fn fit(&self, target: Target) -> Result<Target>;

    fn stream(&self) -> Result<Arc<dyn Stream>>;

    /// The kernel is verified, and fits.
    fn compile(&self, kernel: Arc<ir::Kernel>) -> Result<Arc<dyn Kernel>>;
}

/// A compiled kernel.
pub(crate) trait Kernel: Any + Debug + Send + Sync {
    fn ir(&self) -> &ir::Kernel;

    fn resident_blocks(&self) -> u32;

    /// # Safety
    /// As for [`CompiledKernel::launch`](crate::CompiledKernel::launch).
    unsafe fn launch(&self, stream: &dyn Stream, arguments: &Binder) -> Result<()>;
}

/// A queue of work, which it orders with the work of other streams on the same memory. Its callers
/// keep copies with the host, replays and synchronisation out of a capture.
pub(crate) trait Stream: Any + Debug + Send + Sync {
    fn alloc(&self, bytes: usize) -> Result<Box<dyn Memory>>;

    /// A graph that captures this clears the memory at each replay.
    fn zeros(&self, bytes: usize) -> Result<Box<dyn Memory>>;

    /// Copies rows from the host, where they follow one another and fill `bytes`.
    ///
    /// # Safety
    /// The rows must lie within an exclusive view of the memory.
    unsafe fn upload(&self, bytes: &[u8], memory: MemoryRef, rows: Rows) -> Result<()>;

    /// Copies rows to the host, where they follow one another and fill `bytes`.
    ///
    /// # Safety
    /// The rows must lie within a view of the memory.
    unsafe fn download(&self, memory: MemoryRef, rows: Rows, bytes: &mut [u8]) -> Result<()>;

    fn staging(&self, bytes: usize) -> Result<Box<dyn Staging>>;

    /// Whether these bytes of the memory have all been written, as far as it can tell.
    fn is_written(&self, _memory: MemoryRef, _addresses: std::ops::Range<u64>) -> bool {
        true
    }

    /// Each level has the bytes that its extent needs.
    fn upload_image(
        &self,
        texel: TexelType,
        shape: ArrayShape,
        levels: &[&[u8]],
    ) -> Result<Box<dyn Image>>;

    /// Waits for its work, and gives any fault that a kernel of it has had since the last time.
    fn synchronize(&self) -> Result<Option<ir::Error>>;

    fn record(&self) -> Result<Option<Event>> {
        Ok(None)
    }

    fn can_capture(&self) -> bool;

    fn is_capturing(&self) -> bool;

    /// Records what `work` queues. The capture ends even if that fails or panics.
    fn capture(&self, work: &mut dyn FnMut() -> Result<()>) -> Result<Box<dyn Graph>>;

    /// Adds a loop or a branch to the capture, and has `body` record each of its bodies in turn. If
    /// that fails or panics, the capture is spoilt.
    ///
    /// # Safety
    /// The address must be that of a `u32` in a view of the memory, for a loop an exclusive one.
    unsafe fn conditional(
        &self,
        kind: Conditional,
        memory: MemoryRef,
        address: u64,
        body: &mut dyn FnMut(u32) -> Result<()>,
    ) -> Result<()>;

    fn replay(&self, graph: &dyn Graph) -> Result<()>;

    /// Whether it is the memory of this stream's device.
    fn owns(&self, memory: MemoryRef) -> bool;

    /// Whether a graph holds the memory, other than one that this stream is still capturing.
    fn shares_with_a_graph(&self, memory: MemoryRef) -> bool;
}

/// Host memory for copies that the host does not wait for. Each copy is of its first bytes.
pub(crate) trait Staging: Debug + Send + Sync {
    /// Waits for its last copy, takes these bytes, and queues their copy to an address.
    ///
    /// # Safety
    /// As many bytes from there on must lie within an exclusive view of the memory.
    unsafe fn upload(
        &mut self,
        stream: &dyn Stream,
        bytes: &[u8],
        memory: MemoryRef,
        address: u64,
    ) -> Result<()>;

    /// Queues a copy of so many bytes from an address.
    ///
    /// # Safety
    /// They must lie within a view of the memory.
    unsafe fn download(
        &mut self,
        stream: &dyn Stream,
        memory: MemoryRef,
        address: u64,
        len: usize,
    ) -> Result<()>;

    /// Waits for its last download, and fills `bytes`.
    fn read(&self, bytes: &mut [u8]) -> Result<()>;
}

/// How a value chooses among the bodies of a graph's node.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Conditional {
    While,
    If,
    /// The second body is for zero.
    IfElse,
    /// Among so many.
    Switch(u32),
}

impl Conditional {
    pub(crate) fn operation(self) -> &'static str {
        match self {
            Self::While => "repeat_while",
            Self::If => "run_if",
            Self::IfElse => "if_else",
            Self::Switch(_) => "switch",
        }
    }

    pub(crate) fn bodies(self) -> u32 {
        match self {
            Self::While | Self::If => 1,
            Self::IfElse => 2,
            Self::Switch(cases) => cases,
        }
    }
}

/// Captured work, which keeps alive all that it uses.
pub(crate) trait Graph: Any + Debug + Send + Sync {}

/// What a tensor, a texture or a surface owns.
pub(crate) trait Memory: Any + Debug + Send + Sync {
    /// What a kernel is given for it: the address of the first byte, or the handle of a texture or
    /// a surface.
    fn address(&self) -> u64;

    fn borrow(&self) -> MemoryRef<'_>;

    /// A texture of all its bytes.
    fn linear_texture(
        &self,
        _texel: TexelType,
        _description: &TextureDescription,
    ) -> Result<Box<dyn Memory>> {
        Err(Error::invalid("texture", "the tensor has no memory"))
    }
}

/// What a back end orders work by: one whole allocation, in a type of its own.
pub(crate) type MemoryRef<'a> = &'a (dyn Any + Send + Sync);

/// Texels in the layout that textures want.
pub(crate) trait Image: Debug + Send + Sync {
    /// Copies the first level to the host.
    fn download(&self, stream: &dyn Stream, bytes: &mut [u8]) -> Result<()>;

    /// The description is valid, and this image's.
    fn texture(&self, description: &TextureDescription) -> Result<Box<dyn Memory>>;

    /// Likewise, and the image has one level.
    fn surface(&mut self, description: &TextureDescription) -> Result<Box<dyn Memory>>;
}

/// Runs of bytes at equal distances.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Rows {
    pub(crate) address: u64,
    pub(crate) count: usize,
    pub(crate) width: usize,
    pub(crate) pitch: usize,
}

impl Rows {
    /// A single run.
    pub(crate) fn one(address: u64, width: usize) -> Self {
        Self {
            address,
            count: 1,
            width,
            pitch: width,
        }
    }

    /// The bytes from the start of the first to the end of the last.
    fn span(self) -> usize {
        (self.count - 1) * self.pitch + self.width
    }
}

/// What a back end needs to know of a type of texel, beyond its description.
#[derive(Clone, Copy)]
pub(crate) struct TexelType {
    /// The CUDA layer's arrays are generic. This instantiates them for just the types that a
    /// program uses.
    cuda: cuda::TexelCalls,
}

impl TexelType {
    pub(crate) fn of<T: Texel>() -> Self {
        Self {
            cuda: cuda::TexelCalls::of::<T>(),
        }
    }
}

/// The memory of a tensor that is only a shape.
#[derive(Debug)]
pub(crate) struct Placeholder;

impl Memory for Placeholder {
    fn address(&self) -> u64 {
        0
    }

    fn borrow(&self) -> MemoryRef<'_> {
        self
    }
}

/// The error for memory that is not a back end's own. `subject` is "a tensor" or "the tensor".
#[cold]
fn foreign(operation: &'static str, subject: &str, memory: MemoryRef) -> Error {
    let cause = if memory.is::<Placeholder>() {
        "a placeholder, with no memory"
    } else {
        "on another device than the stream"
    };
    Error::invalid(operation, format!("{subject} is {cause}"))
}

/// A back end's own type of stream, for one of its kernels.
#[inline]
fn own_stream<S: Stream>(stream: &dyn Stream) -> Result<&S> {
    let refusal = || {
        Error::invalid(
            "launch",
            "the kernel was compiled for another device than the stream's",
        )
    };
    (stream as &dyn Any).downcast_ref().ok_or_else(refusal)
}

/// A back end's own type of stream, for its staging memory.
fn staging_stream<'a, S: Stream>(operation: &'static str, stream: &'a dyn Stream) -> Result<&'a S> {
    (stream as &dyn Any)
        .downcast_ref()
        .ok_or_else(|| Error::invalid(operation, "the staging memory is for another device"))
}

/// A back end's own type of graph.
fn own_graph<G: Graph>(graph: &dyn Graph) -> Result<&G> {
    (graph as &dyn Any)
        .downcast_ref()
        .ok_or_else(|| Error::invalid("replay", "the graph was captured on another device"))
}

fn foreign_image() -> Error {
    Error::invalid("download", "the image is on another device")
}
