//! The simulator's streams.

use std::ops::Range;
use std::sync::Mutex;

use super::graph::{Action, Capture, Graph, Step};
use super::image::Image;
use super::memory::{Memory, exclusively};
use super::staging::Staging;
use crate::backend::{self, Conditional, MemoryRef, Rows, TexelType, own_graph};
use crate::cuda::{self, ArrayShape};
use crate::lang::ir;
use crate::{Result, lock, sim};

#[derive(Debug)]
pub(super) struct Stream {
    /// Its lock is held while it works, and is taken before those of any memory.
    state: Mutex<State>,
    has_checks: bool,
}

#[derive(Debug, Default)]
struct State {
    /// The first since it last synchronised.
    fault: Option<ir::Error>,
    capture: Option<Capture>,
}

impl Stream {
    pub(super) fn new(has_checks: bool) -> Self {
        Self {
            state: Mutex::default(),
            has_checks,
        }
    }

    /// Does a step, or adds it to the capture.
    pub(super) fn submit(&self, step: Step) -> Result<()> {
        let mut state = lock(&self.state);
        match &mut state.capture {
            Some(capture) => capture.push(step),
            None => state.run(&[step]),
        }
    }

    fn with_capture<T>(&self, work: impl FnOnce(&mut Capture) -> Result<T>) -> Result<T> {
        let mut state = lock(&self.state);
        let ended = || crate::Error::invalid("capture", "another thread has ended it");
        work(state.capture.as_mut().ok_or_else(ended)?)
    }
}

impl State {
    /// Does the steps as one piece of work. As on a GPU, a fault waits for the next
    /// synchronisation.
    fn run(&mut self, steps: &[Step]) -> Result<()> {
        exclusively(steps.iter().flat_map(|step| &step.accesses), || {
            steps.iter().try_for_each(|step| step.run(&mut self.fault))
        })
    }
}

impl backend::Stream for Stream {
    fn alloc(&self, bytes: usize) -> Result<Box<dyn backend::Memory>> {
        Ok(Box::new(Memory::new(match self.has_checks {
            true => sim::Memory::uninitialised(bytes)?,
            false => sim::Memory::new(bytes)?,
        })))
    }

    fn zeros(&self, bytes: usize) -> Result<Box<dyn backend::Memory>> {
        let memory = Memory::new(sim::Memory::new(bytes)?);
        // The simulator's memory starts as zeros, so only a graph has to clear it.
        if let Some(capture) = &mut lock(&self.state).capture {
            capture.push(Step {
                action: Action::Clear,
                accesses: vec![memory.access(true)],
            })?;
        }
        Ok(Box::new(memory))
    }

    unsafe fn upload(&self, bytes: &[u8], memory: MemoryRef, rows: Rows) -> Result<()> {
        let memory = Memory::of("upload", "the tensor", memory)?;
        let first = rows.address.wrapping_sub(memory.bytes.address()) as usize;
        exclusively([&memory.access(true)], || {
            for (row, bytes) in bytes.chunks(rows.width.max(1)).enumerate() {
                memory.bytes.write(first + row * rows.pitch, bytes);
            }
        });
        Ok(())
    }

    unsafe fn download(&self, memory: MemoryRef, rows: Rows, bytes: &mut [u8]) -> Result<()> {
        let memory = Memory::of("download", "the tensor", memory)?;
        let first = rows.address.wrapping_sub(memory.bytes.address()) as usize;
        exclusively([&memory.access(false)], || {
            for (row, bytes) in bytes.chunks_mut(rows.width.max(1)).enumerate() {
                memory.bytes.read(first + row * rows.pitch, bytes);
            }
        });
        Ok(())
    }

    fn staging(&self, _: usize) -> Result<Box<dyn backend::Staging>> {
        Ok(Box::new(Staging::default()))
    }

    fn is_written(&self, memory: MemoryRef, addresses: Range<u64>) -> bool {
        memory.downcast_ref().is_none_or(|Memory { bytes, .. }| {
            let offset = |address: u64| (address - bytes.address()) as usize;
            let unwritten = bytes.first_unwritten(offset(addresses.start)..offset(addresses.end));
            unwritten.is_none()
        })
    }

    fn upload_image(
        &self,
        _: TexelType,
        shape: ArrayShape,
        levels: &[&[u8]],
    ) -> Result<Box<dyn backend::Image>> {
        Ok(Box::new(Image::new(shape, levels)?))
    }

    fn synchronize(&self) -> Result<Option<ir::Error>> {
        Ok(lock(&self.state).fault.take())
    }

    fn can_capture(&self) -> bool {
        true
    }

    fn is_capturing(&self) -> bool {
        lock(&self.state).capture.is_some()
    }

    fn capture(&self, work: &mut dyn FnMut() -> Result<()>) -> Result<Box<dyn backend::Graph>> {
        /// Ends the capture, also if the work fails or panics.
        struct Capturing<'a>(&'a Stream);
        impl Drop for Capturing<'_> {
            fn drop(&mut self) {
                lock(&self.0.state).capture = None;
            }
        }
        match &mut lock(&self.state).capture {
            Some(_) => return Err(cuda::Error::Capturing("capture").into()),
            idle => *idle = Some(Capture::default()),
        }
        let _capturing = Capturing(self);
        work()?;
        Ok(Box::new(self.with_capture(Capture::finish)?))
    }

    unsafe fn conditional(
        &self,
        kind: Conditional,
        memory: MemoryRef,
        address: u64,
        body: &mut dyn FnMut(u32) -> Result<()>,
    ) -> Result<()> {
        /// Spoils the capture, unless it is forgotten.
        struct Unfinished<'a>(&'a Stream);
        impl Drop for Unfinished<'_> {
            fn drop(&mut self) {
                if let Some(capture) = &mut lock(&self.0.state).capture {
                    capture.has_failed = true;
                }
            }
        }
        let condition = Memory::of(kind.operation(), "the condition", memory)?;
        let unfinished = Unfinished(self);
        for index in 0..kind.bodies() {
            self.with_capture(Capture::begin_body)?;
            body(index)?;
        }
        self.with_capture(|capture| capture.add_conditional(kind, condition, address))?;
        std::mem::forget(unfinished);
        Ok(())
    }

    fn replay(&self, graph: &dyn backend::Graph) -> Result<()> {
        let Graph(steps) = own_graph(graph)?;
        lock(&self.state).run(steps)
    }

    fn owns(&self, memory: MemoryRef) -> bool {
        memory.is::<Memory>()
    }

    fn shares_with_a_graph(&self, memory: MemoryRef) -> bool {
        let Some(Memory { bytes, .. }) = memory.downcast_ref() else {
            return false;
        };
        let state = lock(&self.state);
        let captured = state.capture.as_ref();
        bytes.owners() > 1 + captured.map_or(0, |capture| capture.shares_of(bytes))
    }
}
