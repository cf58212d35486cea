//! A GEMM that is ready to run.

use std::fmt;

use rayon::prelude::*;
use warploom_runtime::lang::{Element, Factor, ir};
use warploom_runtime::{Argument, Arguments, Device, Result, Stream, TensorViewMut};

use super::choice::{Choices, MANY_ROWS, Situation, bucket};
use super::compose::Model;
use super::launch::{Launcher, Lines, Run};
use super::{Config, Format, Gemm, Input, Matrices, MatricesMut, Plain, Weights};
use crate::workspace::Workspace;

/// The groups that a grouped plan's menu is made for.
const USUAL_GROUPS: usize = 8;

/// A [`Gemm`] that is ready to run on a device, from any thread and on any of its streams.
///
/// Tensors may have any strides and alignment. It is fastest when rows are contiguous, and start and end on 16 bytes. An
/// A or B that is not so is copied to a workspace, or read in smaller pieces.
pub struct Plan<T: Factor, I: Input<O> = (), O = <T as Factor>::Product, F: Format<T> = Plain<T>> {
    pub(super) launcher: Launcher<T, I, O, F>,
    pub(super) choices: Choices,
    workspace: Workspace,
}

impl<T: Factor, I: Input<O>, O: Element, F: Format<T>> Plan<T, I, O, F> {
    pub(super) fn new(gemm: Gemm<T, I, O, F>, device: &Device) -> Result<Self> {
        let (model, types) =
            (Model::new(device, gemm.arithmetic(), &gemm.fusion)?, format!("{} to {}", gemm.format.name(), O::TYPE));
        let choices = Choices::new(device, model.for_gemm(gemm.problem.is_grouped), gemm.problem, &types)?;
        Ok(Self { launcher: Launcher::new(gemm, device), choices, workspace: Workspace::default() })
    }

    /// Whether a dense output, and dense inputs of the epilogue, have rows that are aligned.
    fn may_be_aligned(&self) -> bool {
        (self.launcher.gemm.columns() * size_of::<O>().min(I::NARROWEST)).is_multiple_of(16)
    }

    pub(super) fn dense(&self, batches: usize, m: usize) -> Result<Situation> {
        Ok(self.launcher.situation(&self.launcher.dense_lines(batches, m)?, self.may_be_aligned()))
    }

    /// The situations that its menus are made for.
    pub(super) fn usual(&self) -> impl Fn(usize) -> Situation {
        let batches = if self.launcher.gemm.problem.is_grouped { USUAL_GROUPS } else { 1 };
        move |m| self.dense(batches, m).expect("the menu's sizes are within the limits")
    }

    pub(super) fn pick(&self, lines: &Lines<T, F::B>, aligned: bool) -> Result<Config> {
        let compile = |config| self.launcher.compile(config, aligned, Some(lines)).map(drop);
        self.choices.pick(self.launcher.situation(lines, aligned), &self.usual(), &compile)
    }

    fn all(&self, aligned: bool, max_rows: usize) -> Vec<Config> {
        self.choices
            .all(aligned, max_rows, &self.usual(), &|config| self.launcher.compile(config, aligned, None).map(drop))
    }

    /// The configuration that it uses for dense tensors of so many batches, and `m` rows.
    pub fn config(&self, batches: usize, m: usize) -> Result<Config> {
        self.pick(&self.launcher.dense_lines(batches, m)?, self.may_be_aligned())
    }

    /// All the configurations that it chooses among for dense tensors. One that splits K does so as far as a run allows.
    pub fn configs(&self) -> Vec<Config> {
        self.all(self.may_be_aligned(), MANY_ROWS)
    }

    /// The kernels that a run on dense tensors of so many batches, and `m` rows, launches, in order.
    pub fn kernels(&self, batches: usize, m: usize) -> Result<Vec<ir::Kernel>> {
        let (lines, config) = (self.launcher.dense_lines(batches, m)?, self.config(batches, m)?);
        if [batches, m, self.launcher.gemm.problem.n].contains(&0) {
            return Ok(Vec::new());
        }
        self.launcher.compile(config, self.may_be_aligned(), Some(&lines))
    }

    /// Compiles every kernel that a run of up to `max_rows` rows can need, and reserves the workspace for dense matrices.
    /// After it such a run does not compile, allocate or synchronise, until a graph takes the workspace for its own.
    /// [`warm`](crate::warm) does so for just some runs.
    pub fn warm(&self, stream: &Stream, max_rows: usize) -> Result<()> {
        self.warm_for(stream, 1, max_rows)
    }

    /// The workspace that dense operands of up to so many rows can need.
    fn len_up_to(&self, batches: usize, max_rows: usize) -> Result<usize> {
        // With A transposed, how it is read depends on M, and 16 neighbours have every alignment.
        let neighbours = if self.launcher.gemm.problem.transposed[0] { 15 } else { 0 };
        let tops =
            std::iter::successors(Some(bucket(1)), |&top| (top < max_rows.min(MANY_ROWS)).then(|| bucket(top + 1)));
        let mut len = 0;
        for m in
            tops.chain([max_rows]).map(|top| top.min(max_rows)).flat_map(|top| top.saturating_sub(neighbours)..=top)
        {
            let lines = self.launcher.dense_lines(batches, m)?;
            for aligned in [false, self.may_be_aligned()] {
                len = len.max(self.len_for(&lines, aligned)?);
            }
        }
        Ok(len)
    }

    pub(super) fn warm_for(&self, stream: &Stream, batches: usize, max_rows: usize) -> Result<()> {
        let len = self.len_up_to(batches, max_rows)?;
        let variants = |aligned| self.all(aligned, max_rows).into_iter().map(move |config| (config, aligned));
        let variants = Vec::from_iter(variants(false).chain(variants(true).filter(|_| self.may_be_aligned())));
        let launcher = &self.launcher;
        variants.into_par_iter().try_for_each(|(config, aligned)| {
            launcher.compile(self.choices.clamped(config), aligned, None).map(drop)
        })?;
        self.reserve(stream, len)
    }

    /// Grows the plan's workspace to so many bytes: for batches, and for operands that are strided or misaligned. See
    /// [`Self::workspace_len`].
    pub fn reserve(&self, stream: &Stream, len: usize) -> Result<()> {
        self.workspace.lend(stream, len, |_| Ok(()))
    }

    /// The bytes of workspace that a run on these operands can need, for an output of so many batches: none if they are
    /// aligned and K is not split.
    pub fn workspace_len<'a>(
        &self,
        batches: usize,
        a: impl Into<Matrices<'a, T>>,
        b: impl Weights<'a, T, F>,
    ) -> Result<usize> {
        let a = a.into();
        let lines = self.launcher.lines(a, b.matrices(), batches, self.launcher.rows(a))?;
        Ok(self.len_for(&lines, false)?.max(self.len_for(&lines, self.may_be_aligned())?))
    }

    fn len_for(&self, lines: &Lines<T, F::B>, aligned: bool) -> Result<usize> {
        Ok(self.launcher.workspace_len(&self.launcher.needs(lines, self.pick(lines, aligned)?)))
    }

    /// Puts `out = epilogue(a · b, inputs)` on a stream. `inputs` is `()`, the epilogue's one input, or a tuple of them.
    /// An output of three axes has batches, and an A or B of two serves them all.
    pub fn run<'a>(
        &self,
        stream: &Stream,
        a: impl Into<Matrices<'a, T>>,
        b: impl Weights<'a, T, F>,
        inputs: impl Argument<'a, I::Parameter>,
        out: impl Into<MatricesMut<'a, O>>,
    ) -> Result<()> {
        let run = self.launcher.bind((a.into(), b), Arguments::new(inputs), out.into(), None)?;
        self.launch(stream, self.pick(&run.lines, run.aligned)?, &run, None)
    }

    /// [`Self::run`] with the caller's workspace: dense, aligned to 16 bytes, and [long enough](Self::workspace_len).
    pub fn run_in<'a>(
        &self,
        workspace: impl Into<TensorViewMut<'a, u8>>,
        stream: &Stream,
        a: impl Into<Matrices<'a, T>>,
        b: impl Weights<'a, T, F>,
        inputs: impl Argument<'a, I::Parameter>,
        out: impl Into<MatricesMut<'a, O>>,
    ) -> Result<()> {
        let run = self.launcher.bind((a.into(), b), Arguments::new(inputs), out.into(), None)?;
        self.launch(stream, self.pick(&run.lines, run.aligned)?, &run, Some(workspace.into()))
    }

    /// A run in the caller's workspace, or else in the plan's own.
    pub(super) fn launch(
        &self,
        stream: &Stream,
        config: Config,
        run: &Run<T, I, O, F>,
        workspace: Option<TensorViewMut<u8>>,
    ) -> Result<()> {
        let needs = &self.launcher.needs(&run.lines, config);
        match self.launcher.workspace_len(needs) {
            0 => self.launcher.launch(stream, run, config, needs, None),
            len => self.workspace.lend_unless(workspace, "gemm", stream, len, |workspace| {
                self.launcher.launch(stream, run, config, needs, Some(workspace))
            }),
        }
    }
}

impl<T: Factor, I: Input<O>, O, F: Format<T>> fmt::Debug for Plan<T, I, O, F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Plan")
            .field("gemm", &self.launcher.gemm)
            .field("device", &self.launcher.device)
            .finish_non_exhaustive()
    }
}

#[test]
fn warming_reserves_for_every_alignment_of_a_transposed_a() -> Result<()> {
    let plan = Gemm::<warploom_runtime::lang::bf16>::linear(1000, 1000).transpose_a(true).build(&Device::simulator())?;
    let mut needed = 0;
    for m in 1..=40 {
        needed = needed.max(plan.len_for(&plan.launcher.dense_lines(1, m)?, true)?);
        assert!(plan.len_up_to(1, m)? >= needed, "M = {m}");
    }
    assert!(needed > 0);
    Ok(())
}
