//! From a checkpoint's tensors to layers on a device.

use std::any::{Any, TypeId};
use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use anyhow::{Context, Result};
use warploom::ops::gemm::{self, Epilogue, Input};
use warploom::prelude::*;

use super::Config;
use super::linear::{Linear, Weights};
use crate::checkpoint::{Checkpoint, Matrix, Side};

pub struct Loader<'a> {
    pub device: &'a Device,
    pub config: &'a Config,
    pub batch_invariant: bool,
    stream: Stream,
    checkpoint: &'a Checkpoint,
    /// The plans so far, by their kind and what they were built for.
    plans: HashMap<(TypeId, String), Arc<dyn Any + Send + Sync>>,
}

impl<'a> Loader<'a> {
    pub fn new(
        device: &'a Device,
        checkpoint: &'a Checkpoint,
        batch_invariant: bool,
    ) -> Result<Self> {
        Ok(Self {
            device,
            config: &checkpoint.config,
            batch_invariant,
            stream: device.stream()?,
            checkpoint,
            plans: HashMap::new(),
        })
    }

    pub fn vector(&self, name: &str, len: usize) -> Result<Tensor<bf16>> {
        self.joined(&[(name.into(), len, 0..len)])
    }

    /// Parts of several vectors, end to end. Each has a name, a length, and the part to take.
    pub fn joined(&self, parts: &[(String, usize, Range<usize>)]) -> Result<Tensor<bf16>> {
        let mut values = Vec::new();
        for (name, len, part) in parts {
            values.extend(&self.checkpoint.tensors.vector(name, *len)?[part.clone()]);
        }
        Ok(self.stream.upload(&values, [values.len()])?)
    }

    pub fn matrix(&self, layer: &str, shape: [usize; 2]) -> Result<Matrix<'a>> {
        self.checkpoint.tensors.matrix(layer, shape)
    }

    /// Some of a matrix's outputs, or of its inputs.
    pub fn matrix_part(
        &self,
        layer: &str,
        shape: [usize; 2],
        side: Side,
        part: Range<usize>,
    ) -> Result<Matrix<'a>> {
        let matrix = self.matrix(layer, shape)?.slice(side, part);
        matrix.with_context(|| format!("cannot split `{layer}`"))
    }

    /// A matrix for each of the stacks, which are all alike.
    pub fn upload(&self, stacks: &[&[Matrix]]) -> Result<Weights> {
        let stream = &self.stream;
        let fill = |tensor: usize, bytes: TensorViewMut<u8>| {
            let [len] = bytes.shape();
            let mut all = bytes.reshape([stacks.len(), len / stacks.len()])?;
            stacks.iter().enumerate().try_for_each(|(index, stack)| {
                Matrix::upload(stream, stack, tensor, all.view_mut().select(0, index)?)
            })
        };
        let ([n, k], format) = Matrix::stacked(stacks[0])?;
        let Some(format) = format else {
            let mut dense = stream.alloc([stacks.len() * n * k])?;
            fill(0, dense.view_mut().into_bytes()?)?;
            return Ok(Weights::Dense(dense.reshape([stacks.len(), n, k])?.into()));
        };
        let mut tensors = Vec::new();
        for (index, (_, len)) in format.tensors().iter().enumerate() {
            let mut tensor = stream.alloc([stacks.len() * len])?;
            fill(index, tensor.view_mut())?;
            tensors.push(tensor);
        }
        let packed = format.pack(self.device, stream, &tensors)?;
        Ok(Weights::Packed(packed.into()))
    }

    /// The plan that `build` gave for this key before, or else a new one. `Kind` sets apart plans of
    /// one type that do different things.
    pub fn plan<Kind: 'static, P: Any + Send + Sync>(
        &mut self,
        key: String,
        build: impl FnOnce() -> warploom::Result<P>,
    ) -> Result<Arc<P>> {
        let key = (TypeId::of::<Kind>(), key);
        let known = self.plans.get(&key).cloned();
        if let Some(plan) = known.and_then(|plan| plan.downcast().ok()) {
            return Ok(plan);
        }
        let plan = Arc::new(build()?);
        self.plans.insert(key, plan.clone());
        Ok(plan)
    }

    /// The layer of a stack of matrices.
    pub fn linear<E: Epilogue<A, O>, A, O: Element>(
        &mut self,
        stack: &[Matrix],
        epilogue: E,
    ) -> Result<Linear<E::Inputs, O>> {
        self.linear_of(self.upload(&[stack])?, epilogue)
    }

    pub fn linear_of<E: Epilogue<A, O>, A, O: Element>(
        &mut self,
        weights: Weights,
        epilogue: E,
    ) -> Result<Linear<E::Inputs, O>> {
        let key = weights.key();
        Ok(match weights {
            Weights::Dense(weights) => {
                let [_, n, k] = weights.shape();
                let gemm = Gemm::linear(n, k).epilogue(epilogue);
                Linear::Dense(self.gemm::<E, _, _, _>(key, gemm)?, weights)
            }
            Weights::Packed(weights) => {
                let gemm = Gemm::linear_packed(weights.format()).epilogue(epilogue);
                Linear::Packed(self.gemm::<E, _, _, _>(key, gemm)?, weights)
            }
        })
    }

    fn gemm<Kind: 'static, I: Input<O>, O: Element, F: gemm::Format<bf16>>(
        &mut self,
        key: String,
        gemm: Gemm<bf16, I, O, F>,
    ) -> Result<Arc<gemm::Plan<bf16, I, O, F>>> {
        let device = self.device;
        let gemm = match self.batch_invariant {
            true => gemm.batch_invariant(),
            false => gemm,
        };
        self.plan::<Kind, _>(key, || gemm.build(device))
    }
}

/// The epilogue of a layer that does nothing more.
pub fn rounded<O: Element>(acc: Tile<f32>) -> Tile<O> {
    acc.cast()
}
