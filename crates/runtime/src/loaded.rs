//! A kernel that the driver has loaded, and its launch.

use std::ffi::c_void;
use std::ptr;
use std::sync::RwLock;

use smallvec::SmallVec;

use crate::lang::ir;
use crate::ptx::Parameter;
use crate::recent::Recent;
use crate::stream::GpuQueue;
use crate::{Binder, Result, cuda, ensure, fault, lock, ptx};

/// So many uniforms take the host no longer to compute than to look up.
const FEW_UNIFORMS: usize = 64;

#[derive(Debug)]
pub(crate) struct Loaded {
    pub(crate) function: cuda::Function,
    /// All but the grid.
    config: cuda::LaunchConfig,
    parameters: Vec<Parameter>,
    first_fault_code: u32,
    /// A kernel that is quick to prepare has none.
    recent: Option<RwLock<Recent<Prepared>>>,
}

/// All of a launch that follows from the bits of its arguments.
#[derive(Debug)]
struct Prepared {
    grid: [u32; 3],
    /// One for each parameter.
    scalars: SmallVec<[u64; 64]>,
    maps: SmallVec<[cuda::TensorMap; 4]>,
}

impl Loaded {
    pub(crate) fn new(context: &cuda::Context, kernel: &ir::Kernel) -> Result<Self> {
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
        let recent = (!kernel.tensor_maps.is_empty() || kernel.uniforms.len() > FEW_UNIFORMS)
            .then(|| RwLock::new(Recent::new()));
        Ok(Self { function, config, parameters, first_fault_code: fault::register(kernel, &faults), recent })
    }

    pub(crate) fn resident_blocks(&self, kernel: &ir::Kernel) -> Result<u32> {
        let (config, function) = (kernel.config, &self.function);
        let blocks = if config.cluster > 1 {
            function.max_active_clusters(&cuda::LaunchConfig { dependent: false, ..self.config })? * config.cluster
        } else {
            function.blocks_per_sm(config.threads(), config.shared_bytes)? * function.context().device().sm_count
        };
        ensure!(blocks > 0, "compile", "{}: the GPU has no room for even one block or cluster of it", kernel.name);
        Ok(blocks)
    }

    fn prepared(&self, launch: &ir::Launch) -> Result<Prepared> {
        let scalar = |parameter: &Parameter| match *parameter {
            Parameter::TensorMap(_) | Parameter::FaultRecord => 0,
            Parameter::Uniform(uniform) => launch.bits(ir::Value::Uniform(uniform)),
            Parameter::FirstFaultCode => self.first_fault_code.into(),
        };
        let mut prepared = Prepared {
            grid: launch.grid(),
            scalars: self.parameters.iter().map(scalar).collect(),
            maps: SmallVec::new(),
        };
        for map in launch.tensor_maps() {
            prepared.maps.push(encode(self.function.context(), &map)?);
        }
        Ok(prepared)
    }

    /// # Safety
    /// As for [`CompiledKernel::launch`](crate::CompiledKernel::launch).
    pub(crate) unsafe fn launch<'a>(
        &self,
        queue: &GpuQueue,
        arguments: &Binder,
        prepare: impl FnOnce() -> Result<ir::Launch<'a>>,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        let submit = |prepared: &Prepared| unsafe { self.submit(queue, prepared, arguments) };
        // The driver may hold a launch up, so no thread waits for these locks.
        if let Some(recent) = self.recent.as_ref().and_then(|recent| recent.try_read().ok())
            && let Some(prepared) = recent.get(&arguments.scalars)
        {
            return submit(prepared);
        }
        let launch = prepare()?;
        if launch.is_empty() {
            return Ok(());
        }
        let prepared = self.prepared(&launch)?;
        submit(&prepared)?;
        if let Some(mut recent) = self.recent.as_ref().and_then(|recent| recent.try_write().ok()) {
            recent.insert(&arguments.scalars, prepared);
        }
        Ok(())
    }

    /// # Safety
    /// As for [`Self::launch`], whose arguments it must be prepared from.
    unsafe fn submit(&self, queue: &GpuQueue, prepared: &Prepared, arguments: &Binder) -> Result<()> {
        let captured = queue.stream.is_capturing().then(|| lock(&queue.capture_record).clone()).flatten();
        let record = captured.as_ref().unwrap_or(&queue.record);
        let record_address = record.address();
        let pointer = |(parameter, scalar): (&Parameter, &u64)| match *parameter {
            Parameter::TensorMap(index) => ptr::from_ref(&prepared.maps[index]).cast(),
            Parameter::FaultRecord => ptr::from_ref(&record_address).cast(),
            _ => ptr::from_ref(scalar).cast(),
        };
        let parameters: SmallVec<[*const c_void; 64]> =
            self.parameters.iter().zip(&prepared.scalars).map(pointer).collect();
        let can_fault = self.parameters.iter().any(|parameter| matches!(parameter, Parameter::FaultRecord));
        let mut accesses = SmallVec::<[cuda::Access; 16]>::from_slice(&arguments.accesses()?);
        accesses.extend(can_fault.then(|| record.access()));
        let arguments =
            cuda::Arguments { parameters: &parameters, accesses: &accesses, keep_alive: &arguments.keep_alive };
        // SAFETY: the parameters are those that the PTX declares, and the caller answers for what the kernel touches.
        Ok(unsafe {
            queue.stream.launch(&self.function, &cuda::LaunchConfig { grid: prepared.grid, ..self.config }, arguments)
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
