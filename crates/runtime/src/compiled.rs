//! A kernel as a device holds it, and its launch.

use std::sync::Arc;

use crate::device::Backend;
use crate::graph::Step;
use crate::lang::ir;
use crate::loaded::Loaded;
use crate::stream::Queue;
use crate::{Binder, Error, Result, Stream, cuda, lock, sim};

/// A compiled kernel, with no record of its parameters' types. Cheap to clone.
#[derive(Clone, Debug)]
pub struct CompiledKernel {
    ir: Arc<ir::Kernel>,
    resident_blocks: u32,
    code: Code,
}

#[derive(Clone, Debug)]
enum Code {
    Gpu(Arc<Loaded>),
    Simulated(sim::Simulator),
}

impl CompiledKernel {
    pub(crate) fn new(backend: &Backend, ir: Arc<ir::Kernel>) -> Result<Self> {
        let (resident_blocks, code) = match backend {
            Backend::Simulator(simulator) => (simulator.resident_blocks(&ir), Code::Simulated(simulator.clone())),
            Backend::Gpu(context) => {
                let loaded = Loaded::new(context, &ir)?;
                (loaded.resident_blocks, Code::Gpu(Arc::new(loaded)))
            }
        };
        Ok(Self { ir, resident_blocks, code })
    }

    /// Its IR.
    pub fn ir(&self) -> &ir::Kernel {
        &self.ir
    }

    /// The driver's function, if it is on a GPU.
    pub fn function(&self) -> Option<&cuda::Function> {
        if let Code::Gpu(loaded) = &self.code { Some(&loaded.function) } else { None }
    }

    /// How many of its blocks the device holds at once.
    pub fn resident_blocks(&self) -> u32 {
        self.resident_blocks
    }

    fn prepare(&self, arguments: &Binder) -> Result<ir::Launch<'_>> {
        arguments.check_extents()?;
        Ok(self.ir.prepare(&arguments.scalars, self.resident_blocks)?)
    }

    /// Puts a run on a stream.
    ///
    /// # Safety
    /// The kernel must touch only the tensors that are bound, and write only those that are bound for it. If it awaits
    /// its predecessors, every block must, and each thread before it touches any.
    pub unsafe fn launch(&self, stream: &Stream, arguments: &Binder) -> Result<()> {
        match (&self.code, &*stream.0) {
            // SAFETY: the caller's promise.
            (Code::Gpu(loaded), Queue::Gpu(queue)) => unsafe { loaded.launch(&self.ir, queue, arguments) },
            _ if self.prepare(arguments)?.is_empty() => Ok(()),
            (Code::Simulated(simulator), Queue::Simulated(queue)) => lock(queue).submit(&Step::Launch {
                simulator: simulator.clone(),
                kernel: self.ir.clone(),
                arguments: arguments.scalars.to_vec(),
                memory: arguments.simulated_memory()?,
            }),
            _ => Err(Error::invalid("launch", "the kernel was compiled for another device than the stream's")),
        }
    }

    pub(crate) fn profile(&self, arguments: &Binder) -> Result<sim::Profile> {
        let Code::Simulated(simulator) = &self.code else {
            return Err(Error::invalid("profile", "the kernel must be compiled for the simulator"));
        };
        Ok(simulator.profile(&self.prepare(arguments)?, &arguments.simulated_memory()?)?)
    }
}
