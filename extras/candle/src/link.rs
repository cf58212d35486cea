//! One of candle's devices as Warploom's.

use std::any::{Any, TypeId};
use std::cell::Cell;
use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use candle_core::cuda::WrapErr;
use candle_core::cuda::cudarc::driver::sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
use candle_core::{
    CpuStorage, CudaDevice, CudaStorage, DType, InplaceOp1, Layout, Result, Shape, Storage, Tensor,
    bail,
};
use warploom::cuda::GraphNeeds;
use warploom::ops::{self, WorkspaceRef};
use warploom::{Device, Stream, TensorViewMut};
use warploom_cudarc::Loan;

use crate::operand::{Input, Output, lend, lend_mut};
use crate::wrap;

static LINKS: Mutex<Vec<Weak<Link>>> = Mutex::new(Vec::new());

/// One of candle's devices, with the kernels and the plans that all operators on it share. What is
/// made from its [device](Self::device) must be dropped before it is, and so must a graph that has
/// captured one of its runs.
///
/// ```no_run
/// # use candle_core::{DType, Device, Tensor};
/// # use warploom_candle::{Link, warploom::ops::softmax::Softmax};
/// # let x = Tensor::zeros((8, 100), DType::F32, &Device::new_cuda(0)?)?;
/// let link = Link::of(x.device())?;
/// let softmax = Softmax::<f32>::new(link.device());
/// let y = link.output(x.shape(), x.dtype())?;
/// link.run([&x], [&y], |run, [x], [y]| {
///     softmax.run(run.stream, x.view::<f32, 2>()?, -1, y.view::<f32, 2>()?)
/// })?;
/// # Ok::<(), candle_core::Error>(())
/// ```
pub struct Link {
    plans: Mutex<HashMap<(TypeId, String), Arc<dyn Any + Send + Sync>>>,
    device: Device,
    /// Borrows the stream a second time, since with candle's default one, other threads go on
    /// running while one captures.
    capturing: Mutex<(GraphNeeds, Borrowed)>,
    running: Borrowed,
    theirs: CudaDevice,
}

/// candle's stream.
struct Borrowed {
    stream: Stream,
    loan: Loan,
}

/// What the work of a [run](Link::run) has beside its tensors.
pub struct Run<'a> {
    /// candle's.
    pub stream: &'a Stream,
    /// For the operators that take one. In a capture it is memory of the graph's.
    pub workspace: WorkspaceRef<'a>,
}

type Work<'w> =
    dyn for<'a> FnMut(Run<'a>, Vec<Input<'a>>, Vec<Output<'a>>) -> warploom::Result<()> + 'w;

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Borrowed {
    fn new(device: &CudaDevice) -> Result<Self> {
        // SAFETY: the stream is used on slices that are held meanwhile, and joins any capture. The
        // loan is dropped last.
        let loan = unsafe { Loan::new(&device.cuda_stream()) }.map_err(wrap)?;
        let stream = Stream::from_cuda(loan.stream().clone()).map_err(wrap)?;
        Ok(Self { stream, loan })
    }
}

impl Link {
    /// That of a GPU. Make the first outside a capture.
    pub fn of(device: &candle_core::Device) -> Result<Arc<Self>> {
        let theirs = device.as_cuda_device()?;
        let mut links = lock(&LINKS);
        links.retain(|link| link.strong_count() > 0);
        let mut alive = links.iter().filter_map(Weak::upgrade);
        if let Some(link) = alive.find(|link| link.theirs.id() == theirs.id()) {
            return Ok(link);
        }
        let running = Borrowed::new(theirs)?;
        let link = Arc::new(Self {
            plans: Mutex::default(),
            device: Device::from_context(running.loan.stream().context().clone()).map_err(wrap)?,
            capturing: (GraphNeeds::default(), Borrowed::new(theirs)?).into(),
            running,
            theirs: theirs.clone(),
        });
        links.push(Arc::downgrade(&link));
        Ok(link)
    }

    /// The device to build plans for.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// The plan of this type that was built for the same key, or else a new one.
    pub fn plan<P: Any + Send + Sync>(
        &self,
        key: String,
        build: impl FnOnce(&Device) -> warploom::Result<P>,
    ) -> Result<Arc<P>> {
        let key = (TypeId::of::<P>(), key);
        let known = lock(&self.plans).get(&key).cloned();
        if let Some(plan) = known.and_then(|plan| plan.downcast().ok()) {
            return Ok(plan);
        }
        let plan = Arc::new(build(&self.device).map_err(wrap)?);
        lock(&self.plans).insert(key, plan.clone());
        Ok(plan)
    }

    /// A new tensor for a run to write. Until then it holds whatever its memory did.
    pub fn output(&self, shape: impl Into<Shape>, dtype: DType) -> Result<Tensor> {
        let device = candle_core::Device::Cuda(self.theirs.clone());
        // SAFETY: any bits are a value of candle's types.
        unsafe { Tensor::empty(shape, dtype, &device) }
    }

    /// Waits for candle's stream. If one of Warploom's kernels has met an index that is out of range
    /// since the last time, that is the error.
    pub fn synchronize(&self) -> Result<()> {
        if self.is_capturing()? {
            bail!("a stream cannot be waited for while it is captured")
        }
        let of_graphs = lock(&self.capturing).1.stream.synchronize();
        (self.running.stream.synchronize().and(of_graphs)).map_err(wrap)
    }

    fn is_capturing(&self) -> Result<bool> {
        Ok(self.theirs.cuda_stream().capture_status().w()? != CU_STREAM_CAPTURE_STATUS_NONE)
    }

    /// Lends tensors to `work`, which queues operators on candle's stream. No output may share its
    /// storage with another tensor. In a capture, `work` is first called in a dry run, and must not allocate.
    pub fn run<const I: usize, const O: usize>(
        &self,
        inputs: [&Tensor; I],
        outputs: [&Tensor; O],
        mut work: impl for<'a> FnMut(Run<'a>, [Input<'a>; I], [Output<'a>; O]) -> warploom::Result<()>,
    ) -> Result<()> {
        self.run_any(&inputs, &outputs, &mut |run, inputs, outputs| match (
            inputs.try_into(),
            outputs.try_into(),
        ) {
            (Ok(inputs), Ok(outputs)) => work(run, inputs, outputs),
            _ => unreachable!("there is an operand for each tensor"),
        })
    }

    fn run_any(&self, inputs: &[&Tensor], outputs: &[&Tensor], work: &mut Work) -> Result<()> {
        self.check(inputs, outputs)?;
        with_storages(outputs, Vec::new(), &mut |storages| {
            let mut queue = |on, is_captured| {
                self.queue(on, is_captured, inputs, (outputs, &mut *storages), work)
            };
            if !self.is_capturing()? {
                return queue(&self.running, false);
            }
            let (needs, capturing) = &mut *lock(&self.capturing);
            let capturing = &*capturing;
            let joined = || Ok::<_, warploom::Error>(queue(capturing, true));
            // SAFETY: candle is capturing, and this thread is here. The link must outlive its graphs, as
            // all that candle captures must, and one stream orders all the work.
            unsafe { capturing.loan.stream().join_capture(needs, joined) }.map_err(wrap)?
        })
    }

    fn check(&self, inputs: &[&Tensor], outputs: &[&Tensor]) -> Result<()> {
        let address =
            |tensor: &Tensor| std::ptr::from_ref::<Storage>(&tensor.storage_and_layout().0);
        let mut seen = Vec::new();
        for (index, tensor) in inputs.iter().chain(outputs).enumerate() {
            if tensor.device().as_cuda_device()?.id() != self.theirs.id() {
                bail!("a tensor is on another device than the operator")
            }
            if index >= inputs.len() && seen.contains(&address(tensor)) {
                bail!("a tensor that is written shares its storage with another operand")
            }
            seen.push(address(tensor));
        }
        Ok(())
    }

    fn queue(
        &self,
        Borrowed { stream, loan }: &Borrowed,
        is_captured: bool,
        inputs: &[&Tensor],
        (outputs, storages): (&[&Tensor], &mut [&mut CudaStorage]),
        work: &mut Work,
    ) -> Result<()> {
        let guards = Vec::from_iter(inputs.iter().map(|it| it.storage_and_layout().0));
        let read = guards.iter().map(|guard| match &**guard {
            Storage::Cuda(storage) => lend(loan, storage),
            _ => bail!("a tensor is not on a GPU"),
        });
        let read = read.collect::<Result<Vec<_>>>()?;
        let written = storages.iter_mut().map(|storage| lend_mut(loan, storage));
        let mut written = written.collect::<Result<Vec<_>>>()?;
        let mut call = |workspace: WorkspaceRef| {
            let inputs = read.iter().zip(inputs).map(|(slice, tensor)| Input {
                storage: slice.view(),
                tensor,
            });
            let outputs = written
                .iter_mut()
                .zip(outputs)
                .map(|(slice, tensor)| Output {
                    storage: slice.view_mut(),
                    tensor,
                });
            work(
                Run { stream, workspace },
                inputs.collect(),
                outputs.collect(),
            )
        };

        // A graph may replay at any time, so it cannot share a plan's own workspace.
        let len = match is_captured {
            true => ops::workspace_len(stream, || call(WorkspaceRef::Own)).map_err(wrap)?,
            false => 0,
        };
        if len == 0 {
            return call(WorkspaceRef::Own).map_err(wrap);
        }
        // SAFETY: any bits are bytes.
        let mut bytes = unsafe { self.theirs.alloc::<u8>(len) }?;
        let mut bytes = loan.slice_mut(&mut bytes).map_err(wrap)?;
        let workspace = TensorViewMut::from_buffer(bytes.view_mut(), [len], [1]).map_err(wrap)?;
        call(workspace.into()).map_err(wrap)
    }
}

/// Calls `work` with the storages of these tensors, after those that are held already. candle lends a
/// storage for writing only to an operator, so each takes one more.
fn with_storages(
    tensors: &[&Tensor],
    held: Vec<&mut CudaStorage>,
    work: &mut dyn FnMut(&mut [&mut CudaStorage]) -> Result<()>,
) -> Result<()> {
    let Some((first, rest)) = tensors.split_first() else {
        return work(&mut { held });
    };
    let next = |storage: &mut CudaStorage| {
        let mut held: Vec<&mut CudaStorage> = held;
        held.push(storage);
        with_storages(rest, held, work)
    };
    first.inplace_op1(&InPlace(Cell::new(Some(next))))
}

/// A closure as an operator of candle's, which runs once.
struct InPlace<F>(Cell<Option<F>>);

impl<F: FnOnce(&mut CudaStorage) -> Result<()>> InplaceOp1 for InPlace<F> {
    fn name(&self) -> &'static str {
        "warploom"
    }

    fn cpu_fwd(&self, _: &mut CpuStorage, _: &Layout) -> Result<()> {
        bail!("Warploom's operators run on a GPU")
    }

    fn cuda_fwd(&self, storage: &mut CudaStorage, _: &Layout) -> Result<()> {
        self.0.take().map_or(Ok(()), |work| work(storage))
    }
}
