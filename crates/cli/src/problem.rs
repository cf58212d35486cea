//! What the command needs to know of an operator with all its sizes and options.

use std::ops::Range;
use std::sync::Arc;

use anyhow::{Result, bail};
use warploom::lang::ir::Type;
use warploom::lang::{Distribution, Target};
use warploom::{Device, Stream};

use crate::array::{Array, Operands, Spec};
use crate::bench::{Baseline, Samples, Values};
use crate::plan::Plan;

/// The usual [`Problem::max_error`].
pub const MAX_ERROR: f64 = 1e-2;

pub trait Problem: Send + Sync {
    /// The tensors of one run, or the rule that the sizes break.
    fn tensors(&self) -> Result<Tensors>;

    /// The library's plan.
    fn plan(&self, device: &Device) -> Result<Plan>;

    /// What some elements of each output should be, from plain `f64` arithmetic on the inputs.
    fn expected(&self, inputs: &[Values]) -> Result<Vec<Samples>>;

    /// The bytes that a run must read and write.
    fn bytes(&self, tensors: &Tensors) -> usize {
        tensors.bytes()
    }

    /// The arithmetic of a run, if that is what takes its time.
    fn operations(&self) -> Option<f64> {
        None
    }

    /// The greatest relative error of a right result. Each element has its own, tighter bound. That
    /// grows with the length of a sum, and this one does not.
    fn max_error(&self) -> f64 {
        MAX_ERROR
    }

    /// Whether it could have a copy's rate. Arithmetic, many passes or scattered accesses forbid that.
    fn is_memory_bound(&self) -> bool {
        self.operations().is_none()
    }

    /// What it is timed beside, on a GPU.
    fn baseline(&self, _device: &Device, _stream: &warploom::cuda::Stream) -> Result<Baseline> {
        Ok(Baseline::Copy)
    }

    /// The bytes of a set of tensors that count toward pushing other sets out of the cache.
    fn footprint(&self, tensors: &Tensors) -> usize {
        // The floor keeps tiny inputs from multiplying a huge output.
        tensors.input_bytes().max(tensors.output_bytes() / 16)
    }

    /// Computes the inputs that are [`Fill::Derived`] from the others.
    fn derive(&self, _device: &Device, _stream: &Stream, _operands: Operands) -> Result<()> {
        Ok(())
    }

    /// What ends its name, if a suite gives none.
    fn sizes(&self, tensors: &Tensors) -> Vec<usize> {
        tensors.inputs[0].0.shape.clone()
    }

    /// The same with a weaker promise, which allows more configurations. `bench` gives the first of
    /// those a row too.
    fn variant(&self) -> Option<Box<dyn Problem>> {
        None
    }

    /// For a configuration that only the variant allows, what is added to the name of its row.
    fn needs_variant(&self, _config: &str) -> Option<&'static str> {
        None
    }

    /// Which thread holds each element of a block's tile.
    fn distribution(&self, _config: &str, _target: Target) -> Result<Distribution> {
        bail!("--emit layout is for an operator that has a tile, such as gemm")
    }
}

/// What a benchmark puts in an input. Zeros would run faster than real data does, and hide errors.
#[derive(Clone)]
pub enum Fill {
    /// Normally distributed numbers of this deviation.
    Normal(f64),
    Uniform(Range<f64>),
    Integers(Range<i64>),
    /// The indices of its elements, in a random order.
    Shuffled,
    /// These values, over and over.
    Listed(Vec<f64>),
    /// A function of each element's index.
    Computed(Arc<dyn Fn(usize) -> f64 + Send + Sync>),
    /// Blocks of bytes, of one length, that this draws.
    Blocks(Arc<DrawBlock>),
    /// What [`Problem::derive`] writes.
    Derived,
}

type DrawBlock = dyn Fn(&mut fastrand::Rng) -> Vec<u8> + Send + Sync;

impl Fill {
    /// Varied values of any type.
    pub fn any(ty: Type) -> Self {
        match ty {
            _ if ty.is_float() => NORMAL,
            _ if ty.is_signed() => Self::Integers(-100..101),
            _ => Self::Integers(0..200),
        }
    }

    /// Weights whose sums over so many normal inputs are normal too.
    pub fn weights(inputs: usize) -> Self {
        Self::Normal((inputs as f64).powf(-0.5))
    }
}

/// The most common fill.
pub const NORMAL: Fill = Fill::Normal(1.0);

#[derive(Default)]
pub struct Tensors {
    pub inputs: Vec<(Spec, Fill)>,
    pub outputs: Vec<Spec>,
    /// Whether a run leaves some elements of the outputs as they were.
    pub is_partly_written: bool,
}

impl Tensors {
    pub fn input(self, ty: Type, shape: &[usize], fill: Fill) -> Self {
        self.input_if(true, ty, shape, fill)
    }

    pub fn input_if(mut self, is_there: bool, ty: Type, shape: &[usize], fill: Fill) -> Self {
        self.inputs
            .extend(is_there.then(|| (Spec::new(ty, shape), fill)));
        self
    }

    pub fn output(self, ty: Type, shape: &[usize]) -> Self {
        self.output_if(true, ty, shape)
    }

    pub fn output_if(mut self, is_there: bool, ty: Type, shape: &[usize]) -> Self {
        self.outputs.extend(is_there.then(|| Spec::new(ty, shape)));
        self
    }

    pub fn partly_written(self) -> Self {
        Self {
            is_partly_written: true,
            ..self
        }
    }

    /// With each tensor so many elements past an aligned address.
    pub fn offset(mut self, elements: usize) -> Self {
        let inputs = self.inputs.iter_mut().map(|(spec, _)| spec);
        inputs
            .chain(&mut self.outputs)
            .for_each(|spec| spec.offset = elements);
        self
    }

    pub fn input_bytes(&self) -> usize {
        self.inputs
            .iter()
            .fold(0, |bytes, (spec, _)| bytes.saturating_add(spec.bytes()))
    }

    pub fn output_bytes(&self) -> usize {
        self.outputs
            .iter()
            .fold(0, |bytes, spec| bytes.saturating_add(spec.bytes()))
    }

    pub fn bytes(&self) -> usize {
        self.input_bytes().saturating_add(self.output_bytes())
    }

    /// The same where so many bytes of the inputs take several `reads`.
    pub fn bytes_rereading(&self, reread: usize, reads: usize) -> usize {
        self.bytes().saturating_add((reads - 1) * reread)
    }

    pub fn has_no_output(&self) -> bool {
        self.output_bytes() == 0
    }

    fn specs(&self) -> impl Iterator<Item = &Spec> {
        self.inputs
            .iter()
            .map(|(spec, _)| spec)
            .chain(&self.outputs)
    }

    /// One of each, with undefined elements.
    pub fn alloc(&self, stream: &Stream) -> Result<Vec<Array>> {
        self.specs()
            .map(|spec| Array::alloc(stream, spec))
            .collect()
    }

    /// One of each, with no memory.
    pub fn placeholders(&self) -> Result<Vec<Array>> {
        self.specs().map(Array::placeholder).collect()
    }
}
