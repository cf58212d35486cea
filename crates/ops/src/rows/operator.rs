//! A closure over rows as an operator.

use warploom_runtime::lang::MAX_EXTENT;
use warploom_runtime::{Device, Result, Stream, ensure};

use super::capacity::{partial_sums, stays_on_chip};
use super::class::{Limits, RowClass};
use super::{Axes, MAX_LINE, Mode, Operand, Problem, Row, RowConfig, RowGroup, kernel};
use crate::{Launcher, Operator, Plan, WorkspaceRef};

/// What an operator does with a thread's rows.
pub(super) type Body = dyn Fn(&RowGroup) + Send + Sync;

fn by_rows(body: impl Fn(&Row) + Send + Sync + 'static) -> Box<Body> {
    Box::new(move |group| group.rows().for_each(|row| body(&row)))
}

impl Limits {
    /// Those of any closure over one row.
    fn of(device: &Device, mode: Mode) -> Self {
        Self {
            together: 1,
            min_threads: 1,
            max_cluster: device.target().max_cluster() as usize,
            fills_outputs: false,
            is_batch_invariant: matches!(mode, Mode::Passes(_) | Mode::Ordered),
        }
    }
}

/// The plan of a closure over one row. It has a kernel for each layout and class of sizes that it
/// has met.
#[derive(Debug)]
pub struct RowKernel(Plan<RowOperator>);

struct RowOperator {
    name: &'static str,
    device: Device,
    mode: Mode,
    inputs: usize,
    limits: Limits,
    body: Box<Body>,
}

/// A problem that one launch can take.
struct Args<'a> {
    problem: Problem<'a>,
    /// The parts that each line is cut into.
    parts: usize,
    is_tiled: bool,
}

impl Operator for RowOperator {
    type Args<'a> = Args<'a>;
    type Class = RowClass;
    type Config = RowConfig;

    fn name(&self) -> &'static str {
        self.name
    }

    fn class_name(&self, class: &RowClass) -> String {
        class.name()
    }

    fn classify(
        &self,
        &Args {
            ref problem,
            parts,
            is_tiled,
        }: &Args,
    ) -> Result<RowClass> {
        let (name, width) = (self.name, problem.width());
        ensure!(
            width <= MAX_LINE,
            name,
            "it works along {width} elements, and the limit is {MAX_LINE}"
        );
        for &Operand {
            free: [extent, _], ..
        } in problem.slots.iter().flatten()
        {
            ensure!(
                extent <= MAX_EXTENT as usize,
                name,
                "it indexes an axis of {extent}, and the limit is {MAX_EXTENT}"
            );
        }
        Ok(RowClass::new(
            problem,
            self.mode,
            [self.inputs, parts],
            is_tiled,
            self.limits,
        ))
    }

    fn default_config(&self, class: &RowClass, _: &Device) -> Result<RowConfig> {
        Ok(class.default())
    }

    fn candidates(&self, class: &RowClass, _: &Device) -> Result<Vec<RowConfig>> {
        Ok(class.candidates())
    }

    fn launch(
        &self,
        launcher: &mut Launcher,
        class: &RowClass,
        config: &RowConfig,
        args: &mut Args,
    ) -> Result<()> {
        let (problem, geometry) = (&args.problem, &class.geometry(*config)?);
        let parts = match (self.mode, geometry.span() as usize) {
            (Mode::Pointwise, span) => [problem.width().div_ceil(span), span],
            _ => [args.parts, problem.part_length(args.parts)],
        };
        let trace = |target| {
            Ok(kernel::trace(
                self.name,
                target,
                geometry,
                self.inputs,
                &self.body,
            )?)
        };
        // SAFETY: the kernel touches only the elements of the operands, which lie in the memory
        // that is bound, and writes only those that are borrowed for it. All its threads await its
        // predecessors first.
        unsafe {
            launcher.launch_ir(geometry, &trace, &mut |binder| {
                kernel::bind(problem, parts, binder)
            })
        }
    }

    fn tensors<'a>(&self, args: &'a mut Args) -> Vec<Operand<'a>> {
        args.problem.slots.iter().flatten().cloned().collect()
    }
}

impl RowKernel {
    /// `name` is what errors and the tuning file call it. The first so many slots are `inputs` that
    /// are read in full, and so are loaded before anything else.
    pub fn new(
        name: &'static str,
        device: &Device,
        mode: Mode,
        inputs: usize,
        body: impl Fn(&Row) + Send + Sync + 'static,
    ) -> Self {
        Self::with_limits(
            name,
            device,
            mode,
            inputs,
            Limits::of(device, mode),
            by_rows(body),
        )
    }

    /// One that [fills its outputs](Limits::fills_outputs).
    pub(crate) fn filling(
        name: &'static str,
        device: &Device,
        mode: Mode,
        inputs: usize,
        body: impl Fn(&Row) + Send + Sync + 'static,
    ) -> Self {
        Self::of_groups(name, device, mode, [inputs, 1], by_rows(body))
    }

    /// One whose `body` passes over up to so many rows `together`: a power of two. Unless it reduces, it
    /// fills its outputs too.
    pub(crate) fn of_groups(
        name: &'static str,
        device: &Device,
        mode: Mode,
        [inputs, together]: [usize; 2],
        body: Box<Body>,
    ) -> Self {
        let limits = Limits {
            together,
            fills_outputs: mode != Mode::Parts,
            ..Limits::of(device, mode)
        };
        Self::with_limits(name, device, mode, inputs, limits, body)
    }

    /// One whose rows each have at least so many [threads](Row::threads), all in one block, and
    /// which rounds nothing.
    pub(crate) fn in_blocks(
        name: &'static str,
        device: &Device,
        mode: Mode,
        [inputs, min_threads]: [usize; 2],
        body: impl Fn(&Row) + Send + Sync + 'static,
    ) -> Self {
        let limits = Limits {
            min_threads,
            max_cluster: 1,
            is_batch_invariant: false,
            ..Limits::of(device, mode)
        };
        Self::with_limits(name, device, mode, inputs, limits, by_rows(body))
    }

    fn with_limits(
        name: &'static str,
        device: &Device,
        mode: Mode,
        inputs: usize,
        limits: Limits,
        body: Box<Body>,
    ) -> Self {
        Self(Plan::new(
            device,
            RowOperator {
                name,
                device: device.clone(),
                mode,
                inputs,
                limits,
                body,
            },
        ))
    }

    pub(crate) fn name(&self) -> &'static str {
        self.0.operator().name
    }

    pub(crate) fn device(&self) -> &Device {
        &self.0.operator().device
    }

    pub(crate) fn inputs(&self) -> usize {
        self.0.operator().inputs
    }

    /// See [`stays_on_chip`].
    pub(crate) fn keeps_on_chip(&self, problem: &Problem) -> bool {
        let mode = self.0.operator().mode;
        stays_on_chip(problem, mode, self.inputs(), self.device().target())
    }

    /// See [`partial_sums`].
    pub(crate) fn partial_sums(&self, problem: &Problem) -> Option<usize> {
        partial_sums(problem, self.inputs(), self.device())
    }

    /// Runs it on each element of `shape`, in the order that suits the operand in slot `lead`.
    pub fn run_elementwise(
        &self,
        stream: &Stream,
        shape: &[usize],
        lead: usize,
        slots: &[Option<Operand>],
    ) -> Result<()> {
        self.run_with(WorkspaceRef::Own, stream, &mut |launcher| {
            self.launch_elementwise(launcher, shape, lead, slots)
        })
    }

    /// Runs it on each line of `shape`, in the order that suits the first operand.
    pub fn run_rows(
        &self,
        stream: &Stream,
        shape: &[usize],
        line: Axes,
        slots: &[Option<Operand>],
    ) -> Result<()> {
        self.run_with(WorkspaceRef::Own, stream, &mut |launcher| {
            self.launch_rows(launcher, shape, line, slots)
        })
    }

    /// See [`Plan::run_with`].
    pub fn run_with(
        &self,
        workspace: WorkspaceRef,
        stream: &Stream,
        launches: &mut dyn FnMut(&mut Launcher) -> Result<()>,
    ) -> Result<()> {
        self.0.run_with(workspace, stream, launches)
    }

    /// [`Self::run_elementwise`] as part of another run.
    pub fn launch_elementwise(
        &self,
        launcher: &mut Launcher,
        shape: &[usize],
        lead: usize,
        slots: &[Option<Operand>],
    ) -> Result<()> {
        self.launch_parts(
            launcher,
            Problem::new(self.name(), shape, None, lead, slots)?,
            1,
        )
    }

    /// [`Self::run_rows`] as part of another run.
    pub fn launch_rows(
        &self,
        launcher: &mut Launcher,
        shape: &[usize],
        line: Axes,
        slots: &[Option<Operand>],
    ) -> Result<()> {
        self.launch_parts(
            launcher,
            Problem::new(self.name(), shape, Some(line), 0, slots)?,
            1,
        )
    }

    /// Runs it on each of so many parts of each line.
    pub(crate) fn launch_parts(
        &self,
        launcher: &mut Launcher,
        mut problem: Problem,
        parts: usize,
    ) -> Result<()> {
        let mode = self.0.operator().mode;
        if problem.rows() == 0 || problem.width() == 0 && mode == Mode::Pointwise {
            return Ok(());
        }
        if let Some(halves) = problem.halves(mode) {
            return halves
                .into_iter()
                .try_for_each(|half| self.launch_parts(launcher, half, parts));
        }
        let is_tiled = mode == Mode::Pointwise && problem.expose_transposition();
        self.0.launch(
            launcher,
            &mut Args {
                problem,
                parts,
                is_tiled,
            },
        )
    }
}
