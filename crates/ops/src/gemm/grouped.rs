//! Grouped GEMM: runs of rows, each with a B of its own, whose sizes only the device knows.

use std::fmt;

use warploom_runtime::lang::{
    Element, Factor, In, Out, Val, Var, Vector, device_assert, ir, kernel, overlap_launch, set_block,
};
use warploom_runtime::{Argument, Arguments, Result, Stream, TensorView, TensorViewMut, ensure};

use super::{Config, Format, Input, Matrices, MatricesMut, Plain, Plan, Weights};
use crate::tuning::Ranked;

/// A [`Gemm`](super::Gemm) whose rows come in groups, one after another, as a mixture of experts has them.
///
/// A and the output are single matrices. B has one batch for each group, as has any input of the epilogue that is given
/// an axis for batches. The groups' sizes are read on the device, so a graph replays with other sizes. A group may be
/// empty. Rows after the last group are not written, and sizes that add to more than M fail at the next synchronisation.
pub struct GroupedPlan<T: Factor, I: Input<O> = (), O = <T as Factor>::Product, F: Format<T> = Plain<T>>(
    pub(super) Plan<T, I, O, F>,
);

/// The table has a row for each cluster's height of each group, however the rows are split among them.
pub(super) fn table_shape(rows: usize, groups: usize, config: Config) -> [usize; 2] {
    [rows / config.cluster_rows() as usize + groups.min(rows), 4]
}

/// Writes the table that [`Tiles::grouped`](super::compose::Tiles::grouped) takes.
#[kernel]
pub(super) fn gemm_groups(sizes: In<u32>, rows: Val<u32>, height: Val<u32>, table: Out<u32, 2>) {
    set_block([64]);
    let (table, height) = (table.with_extent(1, 4).with_aligned_rows(16), height.max(1));
    // SAFETY: no thread has touched global memory yet.
    unsafe { overlap_launch() };
    for own in table.t().row(0).owned_indices() {
        let ([row, count], [group, first, end]) = ([(); 2].map(|()| Var::new(0u32)), [(); 3].map(|()| Var::new(0u32)));
        for index in 0..sizes.len() {
            let (given, before) = (sizes[index], count.get());
            let size = given.min(rows - row);
            device_assert!(size == given, "the sizes of the groups add to more than the rows");
            count += size.div_ceil(height);
            if own >= before && own < count.get() {
                group = index;
                first = row + (own - before) * height;
                end = row + size;
            }
            row += size;
        }
        table.store_vector((own, 0), Vector::new([group, first, end, count]));
    }
}

impl<T: Factor, I: Input<O>, O: Element, F: Format<T>> GroupedPlan<T, I, O, F> {
    /// Puts a run on a stream: for the rows of each group, `out = epilogue(a · b[group], inputs)`.
    pub fn run<'a>(
        &self,
        stream: &Stream,
        a: impl Into<Matrices<'a, T>>,
        b: impl Weights<'a, T, F>,
        sizes: impl Into<TensorView<'a, u32>>,
        inputs: impl Argument<'a, I::Parameter>,
        out: impl Into<MatricesMut<'a, O>>,
    ) -> Result<()> {
        self.launch(stream, (a.into(), b), sizes.into(), Arguments::new(inputs), out.into(), None)
    }

    /// [`Self::run`] with the caller's workspace: dense, aligned to 16 bytes, and [long enough](Self::workspace_len).
    #[expect(clippy::too_many_arguments, reason = "they are those of `run`")]
    pub fn run_in<'a>(
        &self,
        workspace: impl Into<TensorViewMut<'a, u8>>,
        stream: &Stream,
        a: impl Into<Matrices<'a, T>>,
        b: impl Weights<'a, T, F>,
        sizes: impl Into<TensorView<'a, u32>>,
        inputs: impl Argument<'a, I::Parameter>,
        out: impl Into<MatricesMut<'a, O>>,
    ) -> Result<()> {
        self.launch(stream, (a.into(), b), sizes.into(), Arguments::new(inputs), out.into(), Some(workspace.into()))
    }

    pub(crate) fn launch<'a>(
        &self,
        stream: &Stream,
        (a, b): (Matrices<'a, T>, impl Weights<'a, T, F>),
        sizes: TensorView<'a, u32>,
        inputs: Arguments<'a, I::Parameter>,
        out: MatricesMut<'a, O>,
        workspace: Option<TensorViewMut<u8>>,
    ) -> Result<()> {
        ensure!(
            a.shape[0] == 1 && out.0.shape[0] == 1,
            "gemm",
            "the A and the output of a grouped GEMM have no batches"
        );
        let run = self.0.launcher.bind((a, b), inputs, out, Some(sizes))?;
        self.0.launch(stream, self.0.pick(&run.lines, run.aligned)?, &run, workspace)
    }

    /// The bytes of workspace that a run of so many groups on these operands can need.
    pub fn workspace_len<'a>(
        &self,
        groups: usize,
        a: impl Into<Matrices<'a, T>>,
        b: impl Weights<'a, T, F>,
    ) -> Result<usize> {
        self.0.workspace_len(groups, a, b)
    }

    /// As [`Plan::reserve`].
    pub fn reserve(&self, stream: &Stream, len: usize) -> Result<()> {
        self.0.reserve(stream, len)
    }

    /// As [`Plan::warm`], for so many groups of up to `max_rows` rows in all.
    pub fn warm(&self, stream: &Stream, groups: usize, max_rows: usize) -> Result<()> {
        self.0.warm_for(stream, groups, max_rows)
    }

    /// As [`Plan::tune`].
    pub fn tune<'a>(
        &mut self,
        stream: &Stream,
        a: impl Into<Matrices<'a, T>>,
        b: impl Weights<'a, T, F>,
        sizes: impl Into<TensorView<'a, u32>>,
        inputs: impl Argument<'a, I::Parameter>,
    ) -> Result<Vec<Ranked<Config>>> {
        self.0.tune_with(stream, 1, (a.into(), b), Arguments::new(inputs), Some(sizes.into()))
    }

    /// As [`Plan::config`], for so many groups of `m` rows in all.
    pub fn config(&self, groups: usize, m: usize) -> Result<Config> {
        self.0.config(groups, m)
    }

    /// As [`Plan::candidates`].
    pub fn candidates(&self, groups: usize, m: usize) -> Result<Vec<Config>> {
        self.0.candidates(groups, m)
    }

    /// As [`Plan::problem_name`].
    pub fn problem_name(&self, groups: usize, m: usize) -> Result<String> {
        self.0.problem_name(groups, m)
    }

    /// As [`Plan::kernels`].
    pub fn kernels(&self, groups: usize, m: usize) -> Result<Vec<ir::Kernel>> {
        self.0.kernels(groups, m)
    }
}

impl<T: Factor, I: Input<O>, O, F: Format<T>> fmt::Debug for GroupedPlan<T, I, O, F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
