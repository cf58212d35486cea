//! The backward pass, with the types of its tensors.

use std::fmt;
use std::marker::PhantomData;

use warploom_runtime::lang::{Float, Half, Parameter};
use warploom_runtime::{Argument, Arguments, Device, Result, Stream, TensorView, TensorViewMut};

use super::batch::workspace_ref;
use super::operator::backward::{AnyBackward, AnySaved, Args};
use super::{Attention, BackwardConfig, Batch};
use crate::tuning::Ranked;
use crate::{Operand, WorkspaceRef};

/// The gradients of an [`Attention`]'s queries, keys and values, ready to run on a device.
///
/// The same inputs give the same bits, unless it may add [in any order](Self::in_any_order).
/// Untuned, one [`warm`](crate::warm) with the largest batch prepares for all smaller ones.
pub struct Backward<T, I = ()> {
    any: AnyBackward,
    types: PhantomData<fn(T, I)>,
}

/// What the forward pass gave, and the gradient of its output.
#[derive(Clone, Copy, Debug)]
pub struct Saved<'a, T> {
    out: TensorView<'a, T, 4>,
    log_sum_exp: TensorView<'a, f32, 3>,
    d_out: TensorView<'a, T, 4>,
}

/// What a backward run writes.
#[must_use]
pub struct Gradients<'a, T> {
    tensors: [TensorViewMut<'a, T, 4>; 3],
    bias: Option<Operand<'a>>,
    sinks: Option<TensorViewMut<'a, f32>>,
    workspace: Result<WorkspaceRef<'a>>,
}

impl<'a, T> Saved<'a, T> {
    /// `d_out` has the shape of `out`.
    pub fn new(
        out: impl Into<TensorView<'a, T, 4>>,
        log_sum_exp: impl Into<TensorView<'a, f32, 3>>,
        d_out: impl Into<TensorView<'a, T, 4>>,
    ) -> Self {
        Self {
            out: out.into(),
            log_sum_exp: log_sum_exp.into(),
            d_out: d_out.into(),
        }
    }
}

impl<'a, T: Half> Saved<'a, T> {
    fn into_any(self) -> AnySaved<'a> {
        AnySaved {
            out: self.out.into(),
            lse: self.log_sum_exp.into(),
            d_out: self.d_out.into(),
        }
    }
}

impl<'a, T> Gradients<'a, T> {
    /// Each has the shape of the tensor whose gradient it is.
    pub fn new(
        dq: impl Into<TensorViewMut<'a, T, 4>>,
        dk: impl Into<TensorViewMut<'a, T, 4>>,
        dv: impl Into<TensorViewMut<'a, T, 4>>,
    ) -> Self {
        Self {
            tensors: [dq.into(), dk.into(), dv.into()],
            bias: None,
            sinks: None,
            workspace: Ok(WorkspaceRef::Own),
        }
    }

    /// Also that of the layer's [bias](Attention::bias), as `[sequences, heads, queries, keys]`. It is
    /// summed over either of the first two axes that is 1 here.
    pub fn bias<B: Float>(self, tensor: impl Into<TensorViewMut<'a, B, 4>>) -> Self {
        Self {
            bias: Some(tensor.into().into()),
            ..self
        }
    }

    /// Also that of the batch's [sinks](Batch::sinks).
    pub fn sinks(self, tensor: impl Into<TensorViewMut<'a, f32>>) -> Self {
        Self {
            sinks: Some(tensor.into()),
            ..self
        }
    }

    /// The caller's workspace in place of the plan's: dense, aligned to 16 bytes, and
    /// [long enough](Backward::workspace_len).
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

impl<T: Half, I: Parameter + 'static> Backward<T, I> {
    pub(super) fn new(attention: Attention<T, I>, device: &Device) -> Self {
        Self {
            any: AnyBackward::new(attention.into_any(), device),
            types: PhantomData,
        }
    }

    /// Allows the configurations whose blocks add up the queries' gradients in whatever order they
    /// finish. Those gradients' last bits then differ from run to run. One is used where
    /// [tuning](Self::tune) found it the fastest, or if it is given.
    #[must_use]
    pub fn in_any_order(self) -> Self {
        Self {
            any: self.any.in_any_order(),
            ..self
        }
    }

    /// The plan with one configuration for every batch, in place of the model's choice.
    #[must_use]
    pub fn with_config(self, config: BackwardConfig) -> Self {
        Self {
            any: self.any.with_config(config),
            ..self
        }
    }

    /// The configuration that it uses for a batch whose output and its gradient are as aligned as
    /// the queries.
    pub fn config(&self, batch: &Batch<T>) -> Result<BackwardConfig> {
        self.any.config(batch.into_any())
    }

    /// The model's choice for a batch, and then the other configurations that are worth a trial.
    pub fn candidates(&self, batch: &Batch<T>) -> Result<Vec<BackwardConfig>> {
        self.any.candidates(batch.into_any())
    }

    /// What the tuning file calls a batch's problem.
    pub fn problem_name(&self, batch: &Batch<T>) -> Result<String> {
        self.any.problem_name(batch.into_any())
    }

    /// The `f32` elements of workspace that a batch needs: at most two for each query of each head, in
    /// any order a head's size more, and two for each block of a block-sparse mask.
    pub fn workspace_len(&self, batch: &Batch<T>) -> Result<usize> {
        Ok(self.any.workspace_bytes(batch.into_any())? / size_of::<f32>())
    }

    /// Puts the backward pass on a stream. The batch and the `inputs` are those of the forward
    /// pass.
    pub fn run<'a>(
        &self,
        stream: &Stream,
        batch: Batch<'a, T>,
        inputs: impl Argument<'a, I>,
        saved: Saved<T>,
        gradients: Gradients<T>,
    ) -> Result<()> {
        let Gradients {
            tensors: [dq, dk, dv],
            bias,
            sinks,
            workspace,
        } = gradients;
        let args = Args {
            batch: batch.into_any(),
            inputs: &Arguments::new(inputs).into_any(),
            saved: saved.into_any(),
            gradients: [dq.into(), dk.into(), dv.into()],
            d_bias: bias,
            d_sinks: sinks.map(Into::into),
        };
        self.any.run(stream, workspace?, args)
    }

    /// Times the candidates on a batch and dense gradients of its own, and gives them from the
    /// fastest on. Each must first agree with the default. This plan then uses the fastest for such
    /// batches, and it is saved for later ones.
    pub fn tune<'a>(
        &self,
        stream: &Stream,
        batch: Batch<'a, T>,
        inputs: impl Argument<'a, I>,
        saved: Saved<T>,
    ) -> Result<Vec<Ranked<BackwardConfig>>> {
        self.any.tune(
            stream,
            batch.into_any(),
            &Arguments::new(inputs).into_any(),
            saved.into_any(),
        )
    }
}

impl<T: fmt::Debug> fmt::Debug for Gradients<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Gradients")
            .field(&self.tensors)
            .finish_non_exhaustive()
    }
}

impl<T, I> fmt::Debug for Backward<T, I> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.any.fmt(f)
    }
}
