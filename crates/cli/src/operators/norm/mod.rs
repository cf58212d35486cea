//! Layer, RMS, group and batch norm, and their gradients.

mod flags;
mod reference;

use anyhow::Result;
use warploom::Device;
use warploom::lang::ir::Type;
use warploom::ops::norm::{self, Extras, Gradients};

use crate::array::{Operand, Spec};
use crate::bench::{Samples, Values};
use crate::dtype::{FLOATS, wide};
use crate::entry::Entry;
use crate::plan::Plan;
use crate::problem::{Fill, NORMAL, Problem, Tensors};

pub fn layer_entry() -> Entry {
    let about = "Layer norm over the last axis";
    Entry::new(
        "layer-norm",
        about,
        FLOATS,
        |sizes: flags::LastAxisSizes, setting| sizes.problem(Kind::Layer, setting),
    )
    .runs(|paths: flags::Paths, files| paths.problem(Kind::Layer, true, files))
}

pub fn rms_entry() -> Entry {
    let about = "RMS norm over the last axis";
    Entry::new(
        "rms-norm",
        about,
        FLOATS,
        |sizes: flags::LastAxisSizes, setting| sizes.problem(Kind::Rms, setting),
    )
    .runs(|paths: flags::Paths, files| paths.problem(Kind::Rms, true, files))
}

pub fn group_entry() -> Entry {
    let about = "Group norm: over each group of channels of each image";
    Entry::new("group-norm", about, FLOATS, flags::GroupSizes::problem)
        .runs(flags::GroupPaths::problem)
        .draws(|draw| {
            let groups = draw.among("groups", &[1, 8, 32, 32]);
            let channels = groups * draw.extent(1..=64);
            flags::draw_images(draw, channels);
        })
}

pub fn batch_entry() -> Entry {
    let about = "Batch norm: over all of each channel";
    Entry::new("batch-norm", about, FLOATS, flags::BatchSizes::problem)
        .runs(flags::BatchPaths::problem)
        .draws(|draw| {
            let channels = draw.extent(1..=2048);
            flags::draw_images(draw, channels);
        })
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Layer,
    Rms,
    Group(usize),
    Batch,
}

struct Norm {
    kind: Kind,
    ty: Type,
    shape: Vec<usize>,
    /// The axis that the weight and the bias have.
    channel_axis: usize,
    eps: f64,
    has_weight: bool,
    /// In the backward pass, whether its gradient is wanted.
    has_bias: bool,
    /// Whether the mean and the variance are inputs.
    has_statistics: bool,
    is_backward: bool,
}

impl Norm {
    fn channels(&self) -> usize {
        self.shape[self.channel_axis]
    }

    fn norm(&self) -> norm::Norm {
        let norm = match self.kind {
            Kind::Layer => norm::Norm::layer(),
            Kind::Rms => norm::Norm::rms(),
            Kind::Group(groups) => {
                norm::Norm::group(groups).channel_axis(self.channel_axis as isize)
            }
            Kind::Batch => norm::Norm::batch().channel_axis(self.channel_axis as isize),
        };
        norm.eps(self.eps)
    }
}

impl Problem for Norm {
    fn tensors(&self) -> Result<Tensors> {
        let ty = self.ty;
        let channels = &[self.channels()];
        let tensors = Tensors::default().input(ty, &self.shape, NORMAL).input_if(
            self.has_weight,
            ty,
            channels,
            NORMAL,
        );
        Ok(if self.is_backward {
            let tensors = tensors
                .input(ty, &self.shape, NORMAL)
                .output(ty, &self.shape);
            tensors
                .output(ty, channels)
                .output_if(self.has_bias, ty, channels)
        } else {
            tensors
                .input_if(self.has_bias, ty, channels, NORMAL)
                .input_if(self.has_statistics, wide(ty), channels, NORMAL)
                .input_if(
                    self.has_statistics,
                    wide(ty),
                    channels,
                    Fill::Uniform(0.5..2.0),
                )
                .output(ty, &self.shape)
        })
    }

    fn plan(&self, device: &Device) -> Result<Plan> {
        let Self {
            has_weight,
            has_bias,
            has_statistics,
            ..
        } = *self;
        with_type!(self.ty, T in floats => if self.is_backward {
                    let plan = self.norm().backward::<T>(device)?;
                    Plan::new(move |stream, mut operands| {
                        let [x, weight, dy, dx, d_weight] = operands.take();
                        let d_bias = operands.next_if(has_bias).map(Operand::sink::<T>).transpose()?;
                        let out = d_bias.into_iter().fold(Gradients::new(dx.sink()?).weight(d_weight.sink()?), Gradients::bias);
                        Ok(plan.run(stream, x.source()?, Some(weight.source()?), dy.source()?, out)?)
                    })
                } else {
                    let plan = self.norm().build::<T, T>(device)?;
                    Plan::new(move |stream, mut operands| {
        let x = operands.next();
        let mut extras = Extras::new();
                        if has_weight {
                            extras = extras.weight(operands.next().source()?);
                        }
                        if has_bias {
                            extras = extras.bias(operands.next().source()?);
                        }
                        if has_statistics {
                            extras = extras.given_statistics(operands.next().source()?, operands.next().source()?);
                        }
                        Ok(plan.run(stream, x.source()?, extras, operands.next().sink()?)?)
                    })
                })
    }

    fn expected(&self, inputs: &[Values]) -> Result<Vec<Samples>> {
        Ok(if self.is_backward {
            reference::backward(self, inputs)
        } else {
            vec![reference::forward(self, inputs)]
        })
    }

    fn bytes(&self, tensors: &Tensors) -> usize {
        let inputs = 1 + usize::from(self.is_backward);
        let reads = match self.has_statistics {
            true => 1,
            false => self.lines().reads(inputs * self.ty.bytes() as usize),
        };
        tensors.bytes_rereading(inputs * Spec::new(self.ty, &self.shape).bytes(), reads)
    }
}
