//! A stream of the CUDA layer with the records that its kernels report faults in, its memory, and its graphs.

use std::fmt::Debug;
use std::sync::{Arc, Mutex};

use super::fault::{self, GraphRecord, Subscription};
use crate::backend::{self, Conditional, MemoryRef, Rows, TexelType, foreign, own_graph};
use crate::cuda::{self, Allocation, Buffer, BufferView, BufferViewMut, Pitch};
use crate::lang::ir;
use crate::{Event, Result, ensure, lock};

/// The driver's limit on the pitch of a copy.
const MAX_PITCH: usize = i32::MAX as usize;

#[derive(Debug)]
pub(in crate::backend) struct Stream {
    pub cuda: cuda::Stream,
    pub fault_record: cuda::MappedWords,
    /// Where kernels report instead while they are being captured.
    pub capture_record: Mutex<Option<cuda::MappedWords>>,
    /// The graphs that it has replayed since it last synchronised.
    replayed: Mutex<Vec<Subscription>>,
    pub printer: Option<Arc<dyn Printer>>,
}

/// What shows the lines that kernels print, where the driver does not.
pub(in crate::backend) trait Printer: Debug + Send + Sync {
    /// Shows those of the work so far.
    fn flush(&self, stream: &cuda::Stream) -> Result<()>;
}

/// Refuses what only NVIDIA's driver does.
fn require_cuda(context: &cuda::Context, operation: &'static str, what: &str) -> Result<()> {
    ensure!(
        context.is_cuda(),
        operation,
        "{what} need one of NVIDIA's GPUs, or the simulator"
    );
    Ok(())
}

/// That of a tensor which is copied.
pub(super) fn allocation<'a>(
    operation: &'static str,
    memory: MemoryRef<'a>,
) -> Result<Allocation<'a>> {
    Allocation::from_any(memory).ok_or_else(|| foreign(operation, "the tensor", memory))
}

#[derive(Debug)]
struct Graph {
    cuda: cuda::Graph,
    fault_record: Arc<GraphRecord>,
}

impl backend::Graph for Graph {}

impl Stream {
    pub fn new(cuda: cuda::Stream) -> Result<Self> {
        let fault_record = cuda.context().mapped_words(ir::FAULT_RECORD_WORDS)?;
        Ok(Self {
            cuda,
            fault_record,
            capture_record: Mutex::default(),
            replayed: Mutex::default(),
            printer: None,
        })
    }
}

impl backend::Stream for Stream {
    fn alloc(&self, bytes: usize) -> Result<Box<dyn backend::Memory>> {
        Ok(Box::new(self.cuda.alloc::<u8>(bytes)?))
    }

    fn zeros(&self, bytes: usize) -> Result<Box<dyn backend::Memory>> {
        let mut buffer = self.cuda.alloc::<u8>(bytes)?;
        self.cuda.fill(&mut buffer, 0)?;
        Ok(Box::new(buffer))
    }

    unsafe fn upload(&self, bytes: &[u8], memory: MemoryRef, rows: Rows) -> Result<()> {
        let Rows {
            address,
            count,
            width,
            pitch,
        } = rows;
        let allocation = allocation("upload", memory)?;
        // SAFETY: the caller's promise.
        let span = |first: usize, len: usize| unsafe {
            BufferViewMut::<u8>::from_raw_parts(allocation, address + first as u64, len)
        };
        if count > 1 && pitch <= MAX_PITCH {
            let rows_of = |row| Pitch { row, rows: count };
            let source = cuda::Source::Host(bytes, rows_of(width));
            let target = cuda::Target::Device(span(0, rows.span()), rows_of(pitch));
            return Ok(self.cuda.copy_box(source, target, [width, count, 1])?);
        }
        for row in 0..count {
            self.cuda
                .copy_from_host(&bytes[row * width..][..width], span(row * pitch, width))?;
        }
        Ok(())
    }

    unsafe fn download(&self, memory: MemoryRef, rows: Rows, bytes: &mut [u8]) -> Result<()> {
        let allocation = allocation("download", memory)?;
        let Rows {
            address,
            count,
            width,
            pitch,
        } = rows;
        // SAFETY: the caller's promise.
        let span = unsafe { BufferView::<u8>::from_raw_parts(allocation, address, rows.span()) };
        if count > 1 && pitch <= MAX_PITCH {
            let source = cuda::Source::Device(
                span,
                Pitch {
                    row: pitch,
                    rows: count,
                },
            );
            let target = cuda::Target::Host(
                bytes,
                Pitch {
                    row: width,
                    rows: count,
                },
            );
            return Ok(self.cuda.copy_box(source, target, [width, count, 1])?);
        }
        for row in 0..count {
            self.cuda.copy_to_host(
                span.slice(row * pitch..row * pitch + width)?,
                &mut bytes[row * width..][..width],
            )?;
        }
        Ok(())
    }

    fn staging(&self, bytes: usize) -> Result<Box<dyn backend::Staging>> {
        Ok(Box::new(self.cuda.context().pinned::<u8>(bytes)?))
    }

    fn upload_image(
        &self,
        texel: TexelType,
        shape: cuda::ArrayShape,
        levels: &[&[u8]],
    ) -> Result<Box<dyn backend::Image>> {
        require_cuda(self.cuda.context(), "image", "images")?;
        (texel.cuda.upload_image)(&self.cuda, shape, levels)
    }

    fn synchronize(&self) -> Result<Option<ir::Error>> {
        if let Some(printer) = &self.printer {
            printer.flush(&self.cuda)?;
        }
        // A replay that another thread queues during the wait is left for the next one.
        let replayed = std::mem::take(&mut *lock(&self.replayed));
        if let Err(error) = self.cuda.synchronize() {
            lock(&self.replayed).extend(replayed);
            return Err(error.into());
        }
        Ok(replayed
            .into_iter()
            .map(Subscription::end)
            .fold(fault::take(&self.fault_record), Option::or))
    }

    fn record(&self) -> Result<Option<Event>> {
        Ok(Some(Event {
            event: self.cuda.record()?,
            context: self.cuda.context().clone(),
        }))
    }

    fn can_capture(&self) -> bool {
        !self.cuda.is_borrowed()
    }

    fn is_capturing(&self) -> bool {
        self.cuda.is_capturing()
    }

    fn capture(&self, work: &mut dyn FnMut() -> Result<()>) -> Result<Box<dyn backend::Graph>> {
        /// Sends faults to the stream's own record again, also if the work panics.
        struct Capturing<'a>(&'a Stream);
        impl Drop for Capturing<'_> {
            fn drop(&mut self) {
                *lock(&self.0.capture_record) = None;
            }
        }
        let record = self.cuda.context().mapped_words(ir::FAULT_RECORD_WORDS)?;
        let cuda = self.cuda.capture(|| {
            *lock(&self.capture_record) = Some(record.clone());
            let _capturing = Capturing(self);
            work()
        })?;
        Ok(Box::new(Graph {
            cuda,
            fault_record: GraphRecord::new(record),
        }))
    }

    unsafe fn conditional(
        &self,
        kind: Conditional,
        memory: MemoryRef,
        address: u64,
        body: &mut dyn FnMut(u32) -> Result<()>,
    ) -> Result<()> {
        let what = "loops and branches in a graph";
        require_cuda(self.cuda.context(), kind.operation(), what)?;
        let allocation = Allocation::from_any(memory)
            .ok_or_else(|| foreign(kind.operation(), "the condition", memory))?;
        // SAFETY: the caller's promise.
        let value = unsafe { BufferView::from_raw_parts(allocation, address, 1) };
        match kind {
            Conditional::While => {
                // SAFETY: the caller's promise, for a loop.
                let value = unsafe { BufferViewMut::from_raw_parts(allocation, address, 1) };
                self.cuda.repeat_while(value, |_| body(0))
            }
            Conditional::If => self.cuda.run_if(value, || body(0)),
            Conditional::IfElse => self.cuda.if_else(value, |holds| body(u32::from(!holds))),
            Conditional::Switch(cases) => self.cuda.switch(value, cases, body),
        }
    }

    fn replay(&self, graph: &dyn backend::Graph) -> Result<()> {
        let Graph { cuda, fault_record } = own_graph(graph)?;
        let subscription = fault_record.subscribe();
        let mut replayed = lock(&self.replayed);
        self.cuda.replay(cuda)?;
        if !replayed
            .iter()
            .any(|known| Arc::ptr_eq(&known.record, fault_record))
        {
            replayed.push(subscription);
        }
        Ok(())
    }

    fn owns(&self, memory: MemoryRef) -> bool {
        Allocation::from_any(memory)
            .is_some_and(|allocation| allocation.context() == self.cuda.context())
    }

    fn shares_with_a_graph(&self, memory: MemoryRef) -> bool {
        Allocation::from_any(memory).is_some_and(|allocation| self.cuda.shares(allocation))
    }
}

impl backend::Memory for Buffer<u8> {
    fn address(&self) -> u64 {
        self.address()
    }

    fn borrow(&self) -> MemoryRef<'_> {
        self.allocation().as_any()
    }

    fn linear_texture(
        &self,
        texel: TexelType,
        description: &cuda::TextureDescription,
    ) -> Result<Box<dyn backend::Memory>> {
        require_cuda(self.allocation().context(), "texture", "textures")?;
        (texel.cuda.linear_texture)(self.view(), description.sampler)
    }
}
