//! A GEMM that is ready to run.

use std::fmt;
use std::sync::Arc;

use warploom_runtime::lang::{Element, Factor, Scalar, ir};
use warploom_runtime::{AnyArguments, Argument, Arguments, Device, Result, Stream};

use super::any_plan::AnyPlan;
use super::arguments::{Factors, Layout};
use super::compose::{Model, Size, piece_shape};
use super::heuristic::MAX_BUCKET;
use super::matrices::Strided;
use super::problem::Problem;
use super::{Config, Format, Fusion, Gemm, Input, Matrices, MatricesMut, Plain, Weights};
use crate::tuning::Ranked;
use crate::{Launcher, WorkspaceRef};

/// A [`Gemm`] that is ready to run on a device, from any thread and on any of its streams.
///
/// Tensors may have any strides and alignment. It is fastest when rows are contiguous, and start
/// and end on 16 bytes. An A or B that is not so is copied to a workspace, or read in smaller
/// pieces.
pub struct Plan<T: Factor, I: Input<O> = (), O = <T as Factor>::Product, F: Format<T> = Plain<T>> {
    gemm: Arc<Gemm<T, I, O, F>>,
    pub(crate) any: AnyPlan,
}

impl<T: Factor, I: Input<O>, O: Element, F: Format<T>> Plan<T, I, O, F> {
    pub(super) fn new(gemm: Gemm<T, I, O, F>, device: &Device) -> Result<Self> {
        let arithmetic = gemm.arithmetic();
        let layout = Layout {
            problem: gemm.problem,
            types: [T::TYPE, F::B::TYPE],
            orders: arithmetic.orders,
            b_shape: gemm
                .format
                .b_shape(gemm.problem.n, gemm.problem.k, device.target()),
            reorders: arithmetic
                .packed
                .is_some_and(|(encoding, _)| encoding.has_group_indices),
            activations: arithmetic.activations,
            epilogue: gemm.fusion.signature(),
        };
        let model = Model::new(device, arithmetic, &gemm.fusion)?;
        let gemm = Arc::new(gemm);
        Ok(Self {
            any: AnyPlan::new(device, layout, model, &gemm.format.name(), gemm.clone())?,
            gemm,
        })
    }

    /// Puts `out = epilogue(a · b, inputs)` on a stream. `inputs` is `()`, the epilogue's one
    /// input, or a tuple of them. An output of three axes has batches, and an A or B of two serves
    /// them all.
    pub fn run<'a>(
        &self,
        stream: &Stream,
        a: impl Into<Matrices<'a, T>>,
        b: impl Weights<'a, T, F>,
        inputs: impl Argument<'a, I::Parameter>,
        out: impl Into<MatricesMut<'a, O>>,
    ) -> Result<()> {
        self.run_in(WorkspaceRef::Own, stream, a, b, inputs, out)
    }

    /// [`Self::run`] with the caller's workspace: a [`Workspace`](crate::Workspace), or a tensor of
    /// [enough](Self::workspace_len) bytes.
    pub fn run_in<'a>(
        &self,
        workspace: impl Into<WorkspaceRef<'a>>,
        stream: &Stream,
        a: impl Into<Matrices<'a, T>>,
        b: impl Weights<'a, T, F>,
        inputs: impl Argument<'a, I::Parameter>,
        out: impl Into<MatricesMut<'a, O>>,
    ) -> Result<()> {
        self.run_with(
            workspace.into(),
            stream,
            (a.into(), b, out.into()),
            inputs,
            None,
        )
    }

    /// Compiles every kernel that a run of up to `max_rows` rows can need, and reserves the
    /// workspace for dense matrices. After it such a run does not compile, allocate or synchronise,
    /// until a graph takes the workspace for its own. [`warm`](crate::warm) does so for just some
    /// runs.
    pub fn warm(&self, stream: &Stream, max_rows: usize) -> Result<()> {
        self.any.warm(stream, 1, max_rows)
    }

    /// Grows the plan's workspace to so many bytes: for batches, and for operands that are strided
    /// or misaligned. See [`Self::workspace_len`].
    pub fn reserve(&self, stream: &Stream, len: usize) -> Result<()> {
        self.any.0.reserve(stream, len)
    }

    /// The bytes of workspace that a run on these operands can need, for an output of so many
    /// batches: none if they are aligned and K is not split.
    pub fn workspace_len<'a>(
        &self,
        batches: usize,
        a: impl Into<Matrices<'a, T>>,
        b: impl Weights<'a, T, F>,
    ) -> Result<usize> {
        self.any
            .workspace_len(batches, [a.into().0, b.matrices().0])
    }

    /// The configuration that it uses for dense tensors of so many batches, and `m` rows.
    pub fn config(&self, batches: usize, m: usize) -> Result<Config> {
        self.any.config(batches, m)
    }

    /// All the configurations that it chooses among for dense tensors. One that splits K does so as
    /// far as a run allows.
    pub fn configs(&self) -> Vec<Config> {
        self.any
            .configs(self.any.layout().is_dense_aligned(), MAX_BUCKET)
    }

    /// The configurations that are worth timing for dense tensors of so many batches, and `m` rows.
    /// The first is the model's own choice.
    pub fn candidates(&self, batches: usize, m: usize) -> Result<Vec<Config>> {
        self.any.candidates(batches, m)
    }

    /// What the tuning file calls that problem.
    pub fn problem_name(&self, batches: usize, m: usize) -> Result<String> {
        self.any.problem_name(batches, m)
    }

    /// The kernels that it launches for that problem, in order.
    pub fn kernels(&self, batches: usize, m: usize) -> Result<Vec<ir::Kernel>> {
        self.any.kernels(batches, m)
    }

    /// That problem as the cost model sees it.
    pub fn model(&self, batches: usize, m: usize) -> Result<(Model, Size)> {
        self.any.model(batches, m)
    }

    /// Times the candidates on these tensors and a dense output of its own with so many batches,
    /// and gives them from the fastest on. Each must first agree with the default, in every output.
    /// This plan then uses the fastest for such runs, and it is saved for later ones. A plan that
    /// was given a [configuration](Gemm::config) keeps that.
    pub fn tune<'a>(
        &self,
        stream: &Stream,
        batches: usize,
        a: impl Into<Matrices<'a, T>>,
        b: impl Weights<'a, T, F>,
        inputs: impl Argument<'a, I::Parameter>,
    ) -> Result<Vec<Ranked<Config>>> {
        self.tune_with(stream, batches, a.into(), b, Arguments::new(inputs), None)
    }

    /// Puts a run on a stream. A grouped one has the sizes of its groups.
    #[inline]
    pub(super) fn run_with<'a>(
        &self,
        workspace: WorkspaceRef,
        stream: &Stream,
        (a, b, out): (Matrices<'a, T>, impl Weights<'a, T, F>, MatricesMut<'a, O>),
        inputs: impl Argument<'a, I::Parameter>,
        sizes: Option<Strided<'a, 1>>,
    ) -> Result<()> {
        let Problem { n, k, .. } = self.gemm.problem;
        b.check(&self.gemm.format, self.any.0.device().target())?;
        let tensors = [a.0, b.matrices().0, out.0];
        let [own_batches, m, _] = out.0.shape;
        let batches = sizes.map_or(own_batches, |sizes| sizes.shape[0]);
        let scales = b.scales(&self.gemm.format, batches, [m, n, k])?;
        let arguments = [scales.into_any(), Arguments::new(inputs).into_any()];
        // SAFETY: they have the types of this plan's kernels.
        unsafe {
            self.any
                .check_and_run(workspace, stream, &tensors, arguments, sizes)
        }
    }

    fn bind_operands<'a>(
        &self,
        a: Matrices<'a, T>,
        b: impl Weights<'a, T, F>,
        batches: usize,
        m: usize,
    ) -> Result<(Factors<'a>, Arguments<'a, F::Scales>)> {
        let Problem { n, k, .. } = self.gemm.problem;
        b.check(&self.gemm.format, self.any.0.device().target())?;
        let factors = self
            .any
            .layout()
            .factors([a.0, b.matrices().0], batches, m)?;
        Ok((factors, b.scales(&self.gemm.format, batches, [m, n, k])?))
    }

    /// The same GEMM with another epilogue, and no forced configuration.
    fn with_fusion<J: Input<P>, P: Element>(
        &self,
        fusion: Fusion<T::Sum, J, P>,
    ) -> Result<AnyPlan> {
        let problem = Problem {
            config: None,
            ..self.gemm.problem
        };
        Ok(Plan::new(
            Gemm {
                problem,
                format: self.gemm.format.clone(),
                fusion,
            },
            self.any.0.device(),
        )?
        .any)
    }

    pub(super) fn tune_with<'a>(
        &self,
        stream: &Stream,
        batches: usize,
        a: Matrices<'a, T>,
        b: impl Weights<'a, T, F>,
        inputs: Arguments<'a, I::Parameter>,
        sizes: Option<Strided<'a, 1>>,
    ) -> Result<Vec<Ranked<Config>>> {
        let layout = self.any.layout();
        let m = layout.rows_of(&a.0);
        let (factors, scales) =
            self.bind_operands(a, b, sizes.map_or(batches, |sizes| sizes.shape[0]), m)?;
        let mut out = stream.alloc::<O, 3>([batches, m, layout.columns()])?;
        let mut sums = stream.alloc::<T::Sum, 3>([batches, m, layout.problem.n])?;
        let unfused = self.with_fusion(Fusion::<_, (), T::Sum>::plain())?;

        // Bound again, they live no longer than those outputs.
        let scales = Arguments::<F::Scales>::new(scales).into_any();
        let inputs = Arguments::<I::Parameter>::new(inputs).into_any();
        let arguments = [scales.clone(), AnyArguments::default()];
        // SAFETY: they have the types of that plan's kernels.
        let mut to_sums = unsafe {
            unfused
                .layout()
                .args(factors, arguments, MatricesMut::from(&mut sums).0, sizes)
        }?;
        // SAFETY: they have the types of this plan's kernels, and so of those with shifted sums.
        let mut args = unsafe {
            layout.args(
                factors,
                [scales, inputs],
                MatricesMut::from(&mut out).0,
                sizes,
            )
        }?;

        let mut tolerance = self.any.tolerance();
        for shift in tolerance.rounding_of(stream, &unfused.0, &mut to_sums)? {
            tolerance.allow(
                stream,
                &self.with_fusion(self.gemm.fusion.shifted(shift))?.0,
                &mut args,
            )?;
        }
        self.any.0.tune_within(tolerance, stream, args)
    }
}

impl<T: Factor, I: Input<O>, O: Element> Plan<T, I, O> {
    /// The columns of the epilogue's pieces, in a run on these matrices whose output is aligned.
    pub(crate) fn piece_width<'a>(
        &self,
        a: impl Into<Matrices<'a, T>>,
        b: impl Into<Matrices<'a, T>>,
    ) -> Result<u32> {
        let (layout, given) = (self.any.layout(), [a.into().0, b.into().0]);
        let factors = layout.padded_factors(given, 1, layout.rows_of(&given[0]))?;
        let config = self.any.0.config(layout.dry_args(factors, true))?;
        Ok(piece_shape(&config, 1, O::TYPE)[1])
    }

    /// Makes a run part of another operator's, on matrices that may be padded or cut short. What one
    /// lacks counts as zeros. K may be shorter than the plan's only if that is never split.
    pub(crate) fn launch_padded<'a>(
        &self,
        launcher: &mut Launcher,
        a: impl Into<Matrices<'a, T>>,
        b: impl Into<Matrices<'a, T>>,
        inputs: impl Argument<'a, I::Parameter>,
        out: impl Into<MatricesMut<'a, O>>,
    ) -> Result<()> {
        let (layout, out) = (self.any.layout(), out.into().0);
        let factors = layout.padded_factors([a.into().0, b.into().0], 1, out.shape[1])?;
        let arguments = [AnyArguments::default(), Arguments::new(inputs).into_any()];
        // SAFETY: they have the types of this plan's kernels, whose plain format has no scales.
        let mut args = unsafe { layout.args(factors, arguments, out, None) }?;
        self.any.launch(launcher, &mut args)
    }
}

impl<T: Factor, I: Input<O>, O, F: Format<T>> fmt::Debug for Plan<T, I, O, F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.any.0.fmt(f)
    }
}
