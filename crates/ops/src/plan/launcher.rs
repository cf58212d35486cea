//! What an operator asks for its launches and its workspace.

use std::any::TypeId;
use std::hash::Hash;

use warploom_runtime::lang::{self, Element, Program, Target, ir};
use warploom_runtime::{Argument, Binder, Device, Error, Result, Stream, TensorViewMut, ensure};

use super::cache::{KernelCache, Key};
use super::dry_run::{Purpose, Recorder};

/// Each piece of a workspace takes a multiple of so many bytes.
pub(crate) const PIECE_UNIT: usize = 128;

/// Takes an operator's launches. It may run them, only trace them, or only add up their workspace,
/// so running, warming, inspecting and `workspace_len` are one path through the operator.
pub struct Launcher<'p, 'w> {
    /// That of the plan whose operator has the launcher.
    pub(super) kernels: &'p KernelCache,
    pub(super) pass: &'p mut Pass<'w>,
}

/// One way through an operator, and through those that it launches in turn.
pub(super) struct Pass<'w> {
    name: &'static str,
    pub(super) mode: Mode<'w>,
    /// The bytes of workspace that it has given out.
    pub(super) workspace_len: usize,
    /// Those at hand.
    rest: Option<TensorViewMut<'w, u8>>,
}

#[derive(Clone, Copy)]
pub(super) enum Mode<'w> {
    /// Launch the kernels, and ask the closure for more workspace than is at hand.
    Run(
        &'w Stream,
        Option<&'w dyn Fn(usize) -> Result<TensorViewMut<'w, u8>>>,
    ),
    Trace(&'w Recorder),
    Count,
}

impl<'w> Pass<'w> {
    #[inline]
    pub(super) fn new(
        name: &'static str,
        mode: Mode<'w>,
        workspace: Option<TensorViewMut<'w, u8>>,
    ) -> Self {
        Self {
            name,
            mode,
            workspace_len: 0,
            rest: workspace,
        }
    }
}

/// Adds a kernel's arguments to a launch.
type Bind<'b, 'a> = &'b mut dyn FnMut(&mut Binder<'a>) -> Result<()>;

impl<'w> Launcher<'_, 'w> {
    /// The plan's device.
    pub fn device(&self) -> &Device {
        &self.kernels.device
    }

    /// Whether the launches go into a graph.
    pub fn is_capturing(&self) -> bool {
        matches!(self.pass.mode, Mode::Run(stream, _) if stream.is_capturing())
    }

    /// Whether the launches are only compiled ahead of time. An operator may then ask for those of
    /// smaller runs too.
    pub fn is_warming(&self) -> bool {
        matches!(self.pass.mode, Mode::Trace(recorder) if recorder.purpose == Purpose::Warm)
    }

    /// Launches the kernel that `trace` makes. That is called once for each `key`, which must hold
    /// whatever sets the kernel apart from the operator's others with the same parameters.
    pub fn launch<'a, P: 'static>(
        &mut self,
        key: impl Hash,
        trace: impl Fn(Target) -> Result<Program<P>, lang::Error>,
        arguments: impl Argument<'a, P>,
    ) -> Result<()> {
        let mut arguments = Some(arguments);
        let mut bind = |binder: &mut Binder<'a>| {
            arguments
                .take()
                .into_iter()
                .for_each(|arguments| arguments.bind(binder));
            Ok(())
        };
        // SAFETY: the language checks every access against the tensors that `P` declares, and these
        // are they.
        unsafe {
            self.launch_ir(
                (TypeId::of::<P>(), key),
                &|target| Ok(trace(target)?.into_ir()),
                &mut bind,
            )
        }
    }

    /// The same for a kernel whose parameters have no Rust type.
    ///
    /// # Safety
    /// As for [`CompiledKernel::launch`](warploom_runtime::CompiledKernel::launch), with the
    /// arguments that `bind` adds, and with every kernel that the operator traces for this `key`.
    #[inline(always)]
    pub unsafe fn launch_ir(
        &mut self,
        key: impl Hash,
        trace: &dyn Fn(Target) -> Result<ir::Kernel>,
        bind: Bind,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.launch_keyed(&Key::of(key), trace, bind) }
    }

    unsafe fn launch_keyed(
        &mut self,
        key: &Key,
        trace: &dyn Fn(Target) -> Result<ir::Kernel>,
        bind: Bind,
    ) -> Result<()> {
        match self.pass.mode {
            Mode::Run(stream, _) => {
                let kernel = self.kernels.get(key, trace)?;
                let mut binder = Binder::default();
                bind(&mut binder)?;
                // SAFETY: the caller's promise.
                unsafe { kernel.compiled()?.launch(stream, &binder) }
            }
            Mode::Trace(recorder) => self
                .kernels
                .get(key, trace)
                .map(|kernel| recorder.kernels.borrow_mut().push(kernel)),
            Mode::Count => Ok(()),
        }
    }

    /// Makes the launches for each of some items, one after another in the same workspace.
    pub fn in_turn<X>(
        &mut self,
        items: impl Iterator<Item = X> + Clone,
        mut launches: impl FnMut(&mut Launcher, X) -> Result<()>,
    ) -> Result<()> {
        let (kernels, name) = (self.kernels, self.pass.name);
        let mut make = |mut pass: Pass, item| {
            let outcome = launches(
                &mut Launcher {
                    kernels,
                    pass: &mut pass,
                },
                item,
            );
            outcome.map(|()| pass.workspace_len)
        };
        let mut most = 0;
        for item in items.clone() {
            most = most.max(make(Pass::new(name, Mode::Count, None), item)?);
        }
        let mut bytes = self.bytes(1, &[most])?;
        for item in items {
            let mode = match self.pass.mode {
                Mode::Run(stream, _) => Mode::Run(stream, None),
                Mode::Trace(recorder) => Mode::Trace(recorder),
                Mode::Count => break,
            };
            make(Pass::new(name, mode, Some(bytes.view_mut())), item)?;
        }
        Ok(())
    }

    /// A dense tensor in the workspace, until the end of the run. It starts on 16 bytes, and holds
    /// whatever was there.
    pub fn workspace<T: Element, const R: usize>(
        &mut self,
        shape: [usize; R],
    ) -> Result<TensorViewMut<'w, T, R>> {
        self.bytes(size_of::<T>(), &shape)?.cast()?.reshape(shape)
    }

    /// The memory of such a tensor, for elements of this size.
    pub(crate) fn bytes(&mut self, size: usize, shape: &[usize]) -> Result<TensorViewMut<'w, u8>> {
        let Pass {
            name,
            mode,
            workspace_len,
            rest,
        } = self.pass;
        let exact = if shape.contains(&0) {
            0
        } else {
            shape
                .iter()
                .fold(size, |len, &extent| len.saturating_mul(extent))
        };
        ensure!(
            exact < 1 << 56,
            name,
            "a workspace of {shape:?} is too large"
        );
        let len = exact.next_multiple_of(PIECE_UNIT);
        *workspace_len += len;
        let Mode::Run(_, more) = *mode else {
            return TensorViewMut::placeholder([exact]);
        };
        let at_hand = match (rest.take().filter(|rest| rest.shape()[0] >= len), more) {
            (Some(rest), _) => rest,
            (None, Some(more)) => more(len)?,
            (None, None) => {
                return Err(Error::invalid(
                    name,
                    "it asked for more workspace to run than it had counted",
                ));
            }
        };
        let [piece, after] = at_hand.split_at(0, len)?;
        *rest = Some(after);
        piece.slice(0, ..exact)
    }
}
