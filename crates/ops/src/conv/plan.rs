//! A convolution on a device: the configuration for each batch, its workspace, and its runs.

use std::collections::HashMap;
use std::fmt;
use std::sync::{Mutex, PoisonError};

use rayon::prelude::*;
use warploom_runtime::lang::{Element, Factor, Feature, Scalar};
use warploom_runtime::{Argument, Arguments, Device, Result, Stream, Tensor, TensorView, TensorViewMut, ensure};

use super::launch::{Launcher, Run};
use super::output::Output;
use super::shape::Problem;
use super::{Config, Conv, NAME, Pass};
use crate::gemm::{Extents, Fusion, Input};
use crate::image::check_shape;
use crate::tuning::{Observed, Outcome, Ranked, Tuned, rank};
use crate::workspace::Workspace;

/// A [`Conv`] that is ready to run on a device, from any thread and on any of its streams.
///
/// Tensors may have any strides and alignment. It is fastest when they are dense, with the channels last in memory and
/// whole 16-byte vectors. An operand that is not so is first copied to a workspace.
pub struct Plan<T: Factor, I: Input<O> = (), O = T> {
    launcher: Launcher<T, I, O>,
    forced: Option<Config>,
    tuned: Tuned<Config>,
    chosen: Mutex<HashMap<Situation, Config>>,
    workspace: Workspace,
}

/// What the choice of a configuration depends on.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Situation {
    bucket: usize,
    is_aligned: bool,
}

/// The end of a problem's name in the tuning file.
impl fmt::Display for Situation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "batch={}{}", self.bucket, if self.is_aligned { "" } else { " unaligned-output" })
    }
}

/// Batches that agree in their first three bits, rounded up, get the same configuration.
fn bucket(batch: usize) -> usize {
    batch.next_multiple_of(1 << batch.max(4).ilog2() >> 2)
}

impl<T: Factor, I: Input<O>, O: Element> Plan<T, I, O> {
    pub(super) fn new(conv: Conv<T, I, O>, device: &Device) -> Result<Self> {
        let (problem, target) = (Problem::new(&conv.shape, conv.pass)?, device.target());
        ensure!(target.has(Feature::Mma), NAME, "it needs sm_80 or later, and the target is {target}");
        ensure!(conv.pass == Pass::Forward || size_of::<T>() > 1, NAME, "{} has the forward pass only", T::TYPE);
        ensure!(conv.pass != Pass::Weight || !conv.has_epilogue, NAME, "the gradient of the weights takes no epilogue");
        ensure!(conv.fusion.gates() == 1 && I::OUTPUTS == 0, NAME, "its epilogue has no gate, and one output");
        Self::of(Launcher::new(device, problem, conv.fusion)?, conv.config)
    }

    fn of(launcher: Launcher<T, I, O>, config: Option<Config>) -> Result<Self> {
        let check = |config| launcher.chooser.check(config);
        let forced = config.map(check).transpose()?;
        let tuned = Tuned::read(&launcher.device, launcher.chooser.name::<T, O>(), |text| check(text.parse()?));
        Ok(Self { launcher, forced, tuned, chosen: Mutex::default(), workspace: Workspace::default() })
    }

    /// How a dense output lies, if the epilogue's inputs are dense too.
    fn dense_output(&self) -> Output {
        let [_, depth, height, width, channels] = self.launcher.problem.lifted(1)[2];
        Output::dense::<I, O>(self.launcher.problem.order, depth * height * width, channels)
    }

    fn situation(&self, batch: usize, output: Output) -> Situation {
        Situation { bucket: bucket(batch.min(self.launcher.problem.max_batch())), is_aligned: output.is_aligned() }
    }

    fn ranked(&self, Situation { bucket, is_aligned }: Situation) -> Vec<Config> {
        self.launcher.chooser.candidates(bucket, is_aligned)
    }

    fn choose(&self, batch: usize, output: Output) -> Config {
        let situation = self.situation(batch, output);
        let tuned = || self.tuned.get(|| situation.to_string())?.compiled(|config| self.launcher.route(config, output));
        let pick = || tuned().unwrap_or_else(|| self.ranked(situation)[0]);
        let chosen =
            || *self.chosen.lock().unwrap_or_else(PoisonError::into_inner).entry(situation).or_insert_with(pick);
        // TMA cannot take an empty batch, whose weights still have a gradient.
        self.forced.filter(|_| batch > 0).unwrap_or_else(chosen)
    }

    /// The configuration that it uses for a batch of dense tensors.
    pub fn config(&self, batch: usize) -> Config {
        self.choose(batch, self.dense_output())
    }

    /// The configurations that are worth timing for a batch of dense tensors. The first is the model's own choice.
    pub fn candidates(&self, batch: usize) -> Vec<Config> {
        self.ranked(self.situation(batch, self.dense_output()))
    }

    /// What the tuning file calls that problem.
    pub fn problem_name(&self, batch: usize) -> String {
        self.tuned.name(self.situation(batch, self.dense_output()))
    }

    fn prepare(&self, batch: usize) -> Result<usize> {
        self.launcher.problem.check_batch(batch)?;
        self.launcher.prepare(self.config(batch), self.dense_output(), batch)
    }

    /// Compiles the kernels for one batch of dense tensors.
    pub fn compile(&self, batch: usize) -> Result<()> {
        self.prepare(batch).map(drop)
    }

    /// Compiles the kernels and reserves the workspace for dense tensors of up to `max_batch` images. After it such a run
    /// does not compile, allocate or synchronise, until a graph takes the workspace for its own. For other layouts
    /// there is [`warm`](crate::warm).
    pub fn warm(&self, stream: &Stream, max_batch: usize) -> Result<()> {
        self.launcher.problem.check_batch(max_batch)?;
        let next = |&batch: &usize| (batch < max_batch).then(|| bucket(batch + 1).min(max_batch));
        let most = |most: usize, batch| self.prepare(batch).map(|bytes| most.max(bytes));
        // An empty batch still has a gradient of the weights to write.
        let least = if self.launcher.problem.pass == Pass::Weight { Some(0) } else { next(&0) };
        self.workspace.lend(stream, std::iter::successors(least, next).try_fold(0, most)?, |_| Ok(()))
    }

    /// Checks the shape of the operand, or the output, with this index.
    fn check(&self, index: usize, shape: &[usize], batch: usize) -> Result<()> {
        let names = match self.launcher.problem.pass {
            Pass::Forward => ["x", "w", "y"],
            Pass::Data => ["dy", "w", "dx"],
            Pass::Weight => ["dy", "x", "dw"],
        };
        check_shape(NAME, names[index], shape, &self.launcher.problem.tensors(batch)[index])
    }

    fn operands<'a, const R: usize>(&self, given: [TensorView<'a, T, R>; 2]) -> Result<[TensorView<'a, T, 5>; 2]> {
        let (problem, batch) = (&self.launcher.problem, given[0].shape()[0]);
        (0..2).try_for_each(|index| self.check(index, &given[index].shape(), batch))?;
        problem.check_batch(batch)?;
        Ok([problem.order.lift(given[0])?, problem.order.lift(given[1])?])
    }

    fn bind<'a, const R: usize>(
        &self,
        operands: [TensorView<'a, T, 5>; 2],
        inputs: Arguments<'a, I::Parameter>,
        out: TensorViewMut<'a, O, R>,
    ) -> Result<Run<'a, T, I::Parameter, O>> {
        self.check(2, &out.shape(), operands[0].shape()[0])?;
        let out = self.launcher.problem.order.lift_mut(out)?;
        let [rows @ .., columns] = out.shape().map(|extent| extent as u64);
        let extents = Extents { shape: [1, rows.iter().product(), columns], is_grouped: false };
        let output = Output::of(out.view(), I::check(&mut inputs.tensors(), extents)?)?;
        Ok(Run { operands, inputs, out, output })
    }

    fn launch(
        &self,
        stream: &Stream,
        config: Option<Config>,
        run: Run<T, I::Parameter, O>,
        workspace: Option<TensorViewMut<u8>>,
    ) -> Result<()> {
        let config = config.unwrap_or_else(|| self.choose(run.operands[0].shape()[0], run.output));
        match self.launcher.workspace_len(config, run.operands) {
            _ if run.out.view().is_empty() => Ok(()),
            0 => self.launcher.launch(stream, config, run, None),
            len => self.workspace.lend_unless(workspace, NAME, stream, len, |workspace| {
                self.launcher.launch(stream, config, run, Some(workspace))
            }),
        }
    }

    /// Puts a run on a stream. The operands and the output are `x`, `w` and `y` for the forward pass, and as its
    /// [`Pass`] says for another. `inputs` is `()`, the epilogue's one input, or a tuple of them.
    pub fn run<'a, const R: usize>(
        &self,
        stream: &Stream,
        first: impl Into<TensorView<'a, T, R>>,
        second: impl Into<TensorView<'a, T, R>>,
        inputs: impl Argument<'a, I::Parameter>,
        out: impl Into<TensorViewMut<'a, O, R>>,
    ) -> Result<()> {
        let run = self.bind(self.operands([first.into(), second.into()])?, Arguments::new(inputs), out.into())?;
        self.launch(stream, None, run, None)
    }

    /// The bytes of workspace that a run on these operands can need.
    pub fn workspace_len<'a, const R: usize>(
        &self,
        first: impl Into<TensorView<'a, T, R>>,
        second: impl Into<TensorView<'a, T, R>>,
    ) -> Result<usize> {
        let operands = self.operands([first.into(), second.into()])?;
        let len = |output| self.launcher.workspace_len(self.choose(operands[0].shape()[0], output), operands);
        Ok(len(Output::Aligned).max(len(Output::Strided)))
    }

    /// [`Self::run`] with the caller's workspace: dense, aligned to 16 bytes, and [long enough](Self::workspace_len).
    pub fn run_in<'a, const R: usize>(
        &self,
        workspace: impl Into<TensorViewMut<'a, u8>>,
        stream: &Stream,
        first: impl Into<TensorView<'a, T, R>>,
        second: impl Into<TensorView<'a, T, R>>,
        inputs: impl Argument<'a, I::Parameter>,
        out: impl Into<TensorViewMut<'a, O, R>>,
    ) -> Result<()> {
        let run = self.bind(self.operands([first.into(), second.into()])?, Arguments::new(inputs), out.into())?;
        self.launch(stream, None, run, Some(workspace.into()))
    }

    /// Times the candidates on these operands and a dense output of its own, and gives them from the fastest on. Each must
    /// first agree with the default. This plan then uses the fastest for such runs, and it is saved for later ones.
    pub fn tune<'a, const R: usize>(
        &mut self,
        stream: &Stream,
        first: impl Into<TensorView<'a, T, R>>,
        second: impl Into<TensorView<'a, T, R>>,
        inputs: impl Argument<'a, I::Parameter>,
    ) -> Result<Vec<Ranked<Config>>> {
        let (first, second, inputs) = (first.into(), second.into(), Arguments::new(inputs));
        let operands = self.operands([first, second])?;
        let (Launcher { device, problem, fusion, .. }, [batch, ..]) = (&self.launcher, operands[0].shape());
        let mut out = stream.alloc(std::array::from_fn(|axis| problem.tensors(batch)[2][axis]))?;
        let output = self.bind(operands, Arguments::new(inputs.clone()), out.view_mut())?.output;
        let (situation, launcher) = (self.situation(batch, output), &self.launcher);
        let candidates = self.ranked(situation);
        candidates.par_iter().try_for_each(|&config| launcher.route(config, output).map(drop))?;

        let run = |&config: &Config, out: &mut Tensor<O, R>| {
            self.launch(
                stream,
                Some(config),
                self.bind(operands, Arguments::new(inputs.clone()), out.view_mut())?,
                None,
            )
        };
        let (mut outcome, mut sums) = (Outcome::of([T::Sum::TYPE]), stream.alloc(out.shape())?);
        let plain = Plan::<T, (), T::Sum>::of(Launcher::new(device, *problem, Fusion::plain())?, None)?;
        plain.run(stream, first, second, (), &mut sums)?;
        for shift in Observed::new(stream.download(&sums)?).shifts() {
            let plan = Self::of(Launcher::new(device, *problem, fusion.shifted(shift))?, None)?;
            outcome.allow(vec![Observed::after(stream, &mut out, |out| {
                plan.run(stream, first, second, inputs.clone(), out)
            })?]);
        }
        let ranking = rank(device, stream, candidates, &mut out, run, |out, run| outcome.check(stream, out, run))?;
        self.tuned.save(device, situation.to_string(), ranking[0].config)?;
        self.chosen.get_mut().unwrap_or_else(PoisonError::into_inner).insert(situation, ranking[0].config);
        Ok(ranking)
    }
}

impl<T: Factor, I: Input<O>, O> fmt::Debug for Plan<T, I, O> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Launcher { problem, device, .. } = &self.launcher;
        f.debug_struct("Plan").field("problem", problem).field("device", device).finish_non_exhaustive()
    }
}
