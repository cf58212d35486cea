//! Weights on the device, dense or packed, and the operators that read either.

use std::sync::Arc;

use warploom::ops::elementwise::Gather;
use warploom::ops::gemm::{self, Input};
use warploom::ops::moe::Projection;
use warploom::ops::quantized::{Dequantize, Packed, PackedWeights};
use warploom::prelude::*;
use warploom::{Argument, Result};

/// One matrix of outputs by inputs, or one for each expert. Clones share them.
#[derive(Clone)]
pub enum Weights {
    Dense(Arc<Tensor<bf16, 3>>),
    Packed(Arc<PackedWeights>),
}

impl Weights {
    pub fn format(&self) -> Option<&Packed> {
        match self {
            Self::Dense(_) => None,
            Self::Packed(weights) => Some(weights.format()),
        }
    }

    /// All that a plan for them depends on.
    pub fn key(&self) -> String {
        match self {
            Self::Dense(weights) => format!("{:?}", weights.shape()),
            Self::Packed(weights) => weights.format().to_string(),
        }
    }

    pub fn projection(&self) -> Projection<'_, bf16> {
        match self {
            Self::Dense(weights) => weights.view().into(),
            Self::Packed(weights) => Projection::Packed(weights),
        }
    }
}

/// A linear layer whose epilogue takes `I` and gives `O`. Layers that are alike share a plan.
pub enum Linear<I: Input<O> = (), O = bf16> {
    Dense(Arc<gemm::Plan<bf16, I, O>>, Arc<Tensor<bf16, 3>>),
    Packed(Arc<gemm::Plan<bf16, I, O, Packed>>, Arc<PackedWeights>),
}

impl<I: Input<O>, O: Element> Linear<I, O> {
    pub fn run<'a>(
        &'a self,
        workspace: &'a mut Tensor<u8>,
        stream: &Stream,
        x: TensorView<'a, bf16, 2>,
        inputs: impl Argument<'a, I::Parameter>,
        out: TensorViewMut<'a, O, 2>,
    ) -> Result<()> {
        match self {
            Self::Dense(plan, weights) => {
                let weights = weights.view().select::<2>(0, 0)?;
                plan.run_in(workspace, stream, x, weights, inputs, out)
            }
            Self::Packed(plan, weights) => {
                plan.run_in(workspace, stream, x, &**weights, inputs, out)
            }
        }
    }
}

/// The table that turns a token into a vector.
pub enum Embedding {
    Dense(Gather<bf16, u32>, Arc<Tensor<bf16, 3>>),
    Packed(Dequantize<bf16>, Arc<PackedWeights>),
}

impl Embedding {
    pub fn new(device: &Device, table: Weights) -> Self {
        match table {
            Weights::Dense(table) => Self::Dense(Gather::new(device), table),
            Weights::Packed(table) => Self::Packed(Dequantize::new(device, table.format()), table),
        }
    }

    pub fn run(
        &self,
        stream: &Stream,
        ids: TensorView<u32>,
        out: TensorViewMut<bf16, 2>,
    ) -> Result<()> {
        match self {
            Self::Dense(gather, table) => {
                gather.embedding(stream, table.view().select::<2>(0, 0)?, ids, out)
            }
            Self::Packed(decode, table) => decode.embedding(stream, table, ids, out),
        }
    }
}
