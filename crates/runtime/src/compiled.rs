//! A kernel as a device holds it, and its launch.

use std::ffi::c_void;
use std::ptr;
use std::sync::Arc;

use smallvec::SmallVec;

use crate::device::Backend;
use crate::graph::Step;
use crate::lang::ir;
use crate::ptx::Parameter;
use crate::stream::{GpuQueue, Queue};
use crate::{Binder, Error, Result, Stream, cuda, ensure, fault, lock, ptx, sim};

/// A compiled kernel, with no record of its parameters' types. Cheap to clone.
#[derive(Clone, Debug)]
pub struct CompiledKernel {
    ir: Arc<ir::Kernel>,
    host: Arc<ir::HostProgram>,
    resident_blocks: u32,
    code: Code,
}

#[derive(Clone, Debug)]
enum Code {
    Gpu(Arc<Loaded>),
    Simulated(sim::Simulator),
}

#[derive(Debug)]
struct Loaded {
    function: cuda::Function,
    /// All but the grid.
    config: cuda::LaunchConfig,
    parameters: Vec<Parameter>,
    first_fault_code: u32,
}

impl CompiledKernel {
    pub(crate) fn new(backend: &Backend, ir: Arc<ir::Kernel>) -> Result<Self> {
        let (resident_blocks, code) = match backend {
            Backend::Simulator(simulator) => (simulator.resident_blocks(&ir), Code::Simulated(simulator.clone())),
            Backend::Gpu(context) => {
                let loaded = Loaded::new(context, &ir)?;
                (loaded.resident_blocks(&ir)?, Code::Gpu(Arc::new(loaded)))
            }
        };
        Ok(Self { host: Arc::new(ir::HostProgram::new(&ir)), ir, resident_blocks, code })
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
        Ok(self.ir.prepare_by(&self.host, &arguments.scalars, self.resident_blocks)?)
    }

    /// Puts a run on a stream.
    ///
    /// # Safety
    /// The kernel must touch only the tensors that are bound, and write only those that are bound for it. If it awaits
    /// its predecessors, every block must, and each thread before it touches any.
    pub unsafe fn launch(&self, stream: &Stream, arguments: &Binder) -> Result<()> {
        let launch = self.prepare(arguments)?;
        match (&self.code, &*stream.0) {
            _ if launch.is_empty() => Ok(()),
            // SAFETY: the caller's promise.
            (Code::Gpu(loaded), Queue::Gpu(queue)) => unsafe { loaded.launch(queue, &launch, arguments) },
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

impl Loaded {
    fn new(context: &cuda::Context, kernel: &ir::Kernel) -> Result<Self> {
        let ptx::Ptx { text, entry, parameters, faults, .. } = ptx::lower(kernel);
        let function = context.load_ptx(&text)?.unchecked_function(&entry)?;
        let ir::Config { block, cluster, shared_bytes, cooperative, .. } = kernel.config;
        function.set_max_dynamic_shared_memory(shared_bytes)?;
        let config = cuda::LaunchConfig {
            shared_memory: shared_bytes,
            cluster: (cluster > 1).then_some([cluster, 1, 1]),
            cooperative,
            dependent: kernel.contains(|op| *op == ir::Op::AwaitPredecessors),
            ..cuda::LaunchConfig::new([cluster, 1, 1], block)
        };
        Ok(Self { function, config, parameters, first_fault_code: fault::register(kernel, &faults) })
    }

    fn resident_blocks(&self, kernel: &ir::Kernel) -> Result<u32> {
        let (config, function) = (kernel.config, &self.function);
        let blocks = if config.cluster > 1 {
            function.max_active_clusters(&cuda::LaunchConfig { dependent: false, ..self.config })? * config.cluster
        } else {
            function.blocks_per_sm(config.threads(), config.shared_bytes)? * function.context().device().sm_count
        };
        ensure!(blocks > 0, "compile", "{}: the GPU has no room for even one block or cluster of it", kernel.name);
        Ok(blocks)
    }

    /// # Safety
    /// As for [`CompiledKernel::launch`].
    unsafe fn launch(&self, queue: &GpuQueue, launch: &ir::Launch, arguments: &Binder) -> Result<()> {
        let mut maps = SmallVec::<[cuda::TensorMap; 4]>::new();
        for map in launch.tensor_maps() {
            maps.push(encode(self.function.context(), &map)?);
        }
        let captured = queue.stream.is_capturing().then(|| lock(&queue.capture_record).clone()).flatten();
        let record = captured.as_ref().unwrap_or(&queue.record);
        let scalar = |parameter: &Parameter| match *parameter {
            Parameter::TensorMap(_) => 0,
            Parameter::Uniform(uniform) => launch.bits(ir::Value::Uniform(uniform)),
            Parameter::FaultRecord => record.address(),
            Parameter::FirstFaultCode => self.first_fault_code.into(),
        };
        let scalars: SmallVec<[u64; 64]> = self.parameters.iter().map(scalar).collect();
        let pointer = |(parameter, scalar): (&Parameter, &u64)| match *parameter {
            Parameter::TensorMap(index) => ptr::from_ref(&maps[index]).cast(),
            _ => ptr::from_ref(scalar).cast(),
        };
        let parameters: SmallVec<[*const c_void; 64]> = self.parameters.iter().zip(&scalars).map(pointer).collect();
        let can_fault = self.parameters.iter().any(|parameter| matches!(parameter, Parameter::FaultRecord));
        let mut accesses = SmallVec::<[cuda::Access; 16]>::from_slice(&arguments.accesses()?);
        accesses.extend(can_fault.then(|| record.access()));
        let arguments =
            cuda::Arguments { parameters: &parameters, accesses: &accesses, keep_alive: &arguments.keep_alive };
        // SAFETY: the parameters are those that the PTX declares, and the caller answers for what the kernel touches.
        Ok(unsafe {
            queue.stream.launch(&self.function, &cuda::LaunchConfig { grid: launch.grid(), ..self.config }, arguments)
        }?)
    }
}

fn encode(context: &cuda::Context, map: &ir::TensorMap<u64>) -> cuda::Result<cuda::TensorMap> {
    let tensor = cuda::TiledTensor {
        element: match map.element.bytes() {
            // Only an addition cares what the bits mean.
            4 if map.element == ir::Type::F32 => cuda::TensorElement::F32,
            1 => cuda::TensorElement::U8,
            2 => cuda::TensorElement::U16,
            4 => cuda::TensorElement::U32,
            _ => cuda::TensorElement::U64,
        },
        address: map.address,
        extents: &map.extents[..map.rank],
        strides: &map.strides[..map.rank - 1],
        box_extents: &map.box_extents[..map.rank],
        swizzle: match map.swizzle {
            ir::Swizzle::None => cuda::Swizzle::None,
            ir::Swizzle::Bytes32 => cuda::Swizzle::Bytes32,
            ir::Swizzle::Bytes64 => cuda::Swizzle::Bytes64,
            ir::Swizzle::Bytes128 => cuda::Swizzle::Bytes128,
        },
        l2_promotion: cuda::L2Promotion::Bytes128,
    };
    let Some(ir::Im2col { lower, upper, steps }) = &map.im2col else { return cuda::TensorMap::tiled(context, &tensor) };
    let axes = map.rank - 2;
    let walk = cuda::PixelWalk { lower: &lower[..axes], upper: &upper[..axes], steps: &steps[..axes] };
    cuda::TensorMap::im2col(context, &tensor, &walk)
}
