//! The forward pass, with the types of its tensors.

use std::fmt;
use std::marker::PhantomData;

use warploom_runtime::lang::{Factor, Float, Parameter};
use warploom_runtime::{Argument, Arguments, Device, Result, Stream, Tensor, TensorViewMut};

use super::batch::{AnyBatch, workspace_ref};
use super::operator::forward::{AnyForward, Args};
use super::operator::{ClosureInputs, NoInputs};
use super::{Attention, Batch, Config};
use crate::tuning::Ranked;
use crate::{Operand, WorkspaceRef};

/// The forward pass of an [`Attention`], ready to run on a device, from any thread and on any of
/// its streams.
///
/// A query that sees no key gives zeros, and a log-sum-exp of −∞.
pub struct Plan<T, I = ()> {
    any: AnyForward,
    types: PhantomData<fn(T, I)>,
}

/// What a run writes. A tensor of `[batch, queries, heads, value size]` alone converts to one.
#[derive(Debug)]
#[must_use]
pub struct Output<'a, T> {
    out: TensorViewMut<'a, T, 4>,
    log_sum_exp: Option<TensorViewMut<'a, f32, 3>>,
    workspace: Result<WorkspaceRef<'a>>,
}

impl<'a, T> Output<'a, T> {
    /// The output alone.
    pub fn new(out: impl Into<TensorViewMut<'a, T, 4>>) -> Self {
        Self {
            out: out.into(),
            log_sum_exp: None,
            workspace: Ok(WorkspaceRef::Own),
        }
    }

    /// Also the natural logarithm of each softmax's divisor, as `[batch, heads, queries]`. The
    /// backward pass needs it.
    pub fn log_sum_exp(self, tensor: impl Into<TensorViewMut<'a, f32, 3>>) -> Self {
        Self {
            log_sum_exp: Some(tensor.into()),
            ..self
        }
    }

    /// The caller's workspace in place of the plan's: dense, aligned to 16 bytes, and
    /// [long enough](Plan::workspace_len).
    pub fn workspace(self, tensor: impl Into<TensorViewMut<'a, f32>>) -> Self {
        Self {
            workspace: workspace_ref(tensor.into()),
            ..self
        }
    }

    /// The same as other operators take it: a [`Workspace`](crate::Workspace), or a tensor of
    /// bytes.
    pub fn workspace_in(self, workspace: impl Into<WorkspaceRef<'a>>) -> Self {
        Self {
            workspace: Ok(workspace.into()),
            ..self
        }
    }
}

impl<'a, T: Float> Output<'a, T> {
    /// The output, and any log-sum-exp.
    pub(super) fn into_tensors(self) -> (Operand<'a>, Option<Operand<'a>>) {
        (self.out.into(), self.log_sum_exp.map(Into::into))
    }

    fn into_args(self, batch: AnyBatch<'a>, inputs: &'a dyn ClosureInputs) -> Args<'a> {
        let (out, lse) = self.into_tensors();
        Args {
            batch,
            inputs,
            out,
            lse,
        }
    }
}

impl<'a, T: Float> From<&'a mut Tensor<T, 4>> for Output<'a, T> {
    fn from(out: &'a mut Tensor<T, 4>) -> Self {
        Self::new(out)
    }
}

impl<'a, T> From<TensorViewMut<'a, T, 4>> for Output<'a, T> {
    fn from(out: TensorViewMut<'a, T, 4>) -> Self {
        Self::new(out)
    }
}

impl<T: Float + Factor<Product: Float>, I: Parameter + 'static> Plan<T, I> {
    pub(super) fn new(attention: Attention<T, I>, device: &Device) -> Self {
        Self {
            any: AnyForward::new(attention.into_any(), device),
            types: PhantomData,
        }
    }

    /// The plan with one configuration for every batch, in place of the model's choices.
    #[must_use]
    pub fn with_config(self, config: Config) -> Self {
        Self {
            any: self.any.with_config(config),
            ..self
        }
    }

    /// The configuration that it uses for a batch.
    pub fn config<C: Float>(&self, batch: &Batch<T, C>) -> Result<Config> {
        self.any.config(batch.into_any())
    }

    /// The model's choice for a batch, and then the other configurations that are worth a trial.
    pub fn candidates<C: Float>(&self, batch: &Batch<T, C>) -> Result<Vec<Config>> {
        self.any.candidates(batch.into_any())
    }

    /// What the tuning file calls a batch's problem.
    pub fn problem_name<C: Float>(&self, batch: &Batch<T, C>) -> Result<String> {
        self.any.problem_name(batch.into_any())
    }

    /// The `f32` elements of workspace that a batch needs.
    pub fn workspace_len<C: Float>(&self, batch: &Batch<T, C>) -> Result<usize> {
        Ok(self.any.workspace_bytes(batch.into_any())? / size_of::<f32>())
    }

    /// Puts the attention of a batch on a stream. `inputs` is `()`, or what the closures
    /// [take](Attention::inputs).
    pub fn run<'a, C: Float>(
        &self,
        stream: &Stream,
        batch: Batch<'a, T, C>,
        inputs: impl Argument<'a, I>,
        output: impl Into<Output<'a, T::Product>>,
    ) -> Result<()> {
        let mut output = output.into();
        let workspace = std::mem::replace(&mut output.workspace, Ok(WorkspaceRef::Own))?;
        self.any.run(
            stream,
            workspace,
            output.into_args(batch.into_any(), &Arguments::new(inputs).into_any()),
        )
    }

    /// Compiles every kernel that a batch like this one can need, whatever its counts of sequences
    /// and tokens, and reserves their workspace. Nothing runs. After it such a run does not
    /// compile, allocate or synchronise, until a graph takes the workspace for its own.
    ///
    /// A batch with no sequences, queries or keys is of another kind. With a
    /// [forced](Self::with_config) split, a block-sparse mask, `f32` or `e4m3`, the workspace is reserved
    /// for this batch and smaller ones.
    pub fn warm<'a, C: Float>(
        &self,
        stream: &Stream,
        batch: Batch<T, C>,
        output: impl Into<Output<'a, T::Product>>,
    ) -> Result<()> {
        self.any
            .warm(stream, output.into().into_args(batch.into_any(), &NoInputs))
    }

    /// Times the candidates on a batch and a dense output of its own, and gives them from the
    /// fastest on. Each must first agree with the default. This plan then uses the fastest for such
    /// batches, and it is saved for later ones.
    pub fn tune<'a, C: Float>(
        &self,
        stream: &Stream,
        batch: Batch<'a, T, C>,
        inputs: impl Argument<'a, I>,
    ) -> Result<Vec<Ranked<Config>>> {
        self.any
            .tune(stream, batch.into_any(), &Arguments::new(inputs).into_any())
    }
}

impl<T, I> fmt::Debug for Plan<T, I> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.any.fmt(f)
    }
}
