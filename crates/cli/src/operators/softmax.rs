//! Softmax, its logarithm, and their gradients.

use anyhow::Result;
use clap::Args;
use warploom::Device;
use warploom::lang::ir::Type;
use warploom::ops::softmax::{self, reference};

use super::flags::{AxisFlag, DirectionFlag, ShapeFlags};
use crate::bench::{Samples, Values, near};
use crate::dtype::REALS;
use crate::entry::{Entry, Setting};
use crate::files::TensorPath;
use crate::plan::Plan;
use crate::problem::{Fill, NORMAL, Problem, Tensors};
use crate::run::Files;
use crate::shape::Lines;

pub fn entry() -> Entry {
    Entry::new("softmax", "Softmax along an axis", REALS, from_sizes)
        .runs(from_files)
        .draws(|draw| _ = draw.lines())
}

#[derive(Args)]
struct Options {
    #[command(flatten)]
    axis: AxisFlag,
    /// Give the logarithm
    #[arg(long)]
    log: bool,
}

#[derive(Args)]
struct Sizes {
    #[command(flatten)]
    shape: ShapeFlags,
    #[command(flatten)]
    options: Options,
    #[command(flatten)]
    direction: DirectionFlag,
}

#[derive(Args)]
struct Paths {
    /// The input
    #[arg(long, value_name = "TENSOR")]
    x: TensorPath,
    #[command(flatten)]
    options: Options,
}

struct Softmax {
    ty: Type,
    shape: Vec<usize>,
    axis: usize,
    is_log: bool,
    is_backward: bool,
}

fn from_sizes(
    Sizes {
        shape,
        options,
        direction,
    }: Sizes,
    setting: Setting,
) -> Result<Softmax> {
    let ty = setting.dtype.ty();
    let shape = shape.shape(setting)?;
    Ok(Softmax {
        ty,
        axis: options.axis.of(&shape)?,
        shape,
        is_log: options.log,
        is_backward: direction.is_backward(),
    })
}

fn from_files(Paths { x, options }: Paths, files: &mut Files) -> Result<Softmax> {
    let shape = files.read("--x", &x)?.shape();
    let axis = options.axis.of(&shape)?;
    Ok(Softmax {
        ty: files.dtype()?.ty(),
        shape,
        axis,
        is_log: options.log,
        is_backward: false,
    })
}

impl Problem for Softmax {
    fn tensors(&self) -> Result<Tensors> {
        // The backward pass takes the forward pass's output: numbers of about that size.
        let share = 1.0 / self.shape[self.axis] as f64;
        let y = Fill::Uniform(if self.is_log {
            share.ln() - 2.0..share.ln() + 0.8
        } else {
            0.0..2.0 * share
        });
        Ok(Tensors::default()
            .input_if(self.is_backward, self.ty, &self.shape, y)
            .input(self.ty, &self.shape, NORMAL)
            .output(self.ty, &self.shape))
    }

    fn bytes(&self, tensors: &Tensors) -> usize {
        let element_bytes = tensors.inputs.len() * self.ty.bytes() as usize;
        let reads = Lines::new(&self.shape, &[self.axis]).reads(element_bytes);
        tensors.bytes_rereading(tensors.input_bytes(), reads)
    }

    fn plan(&self, device: &Device) -> Result<Plan> {
        let axis = self.axis as isize;
        let is_backward = self.is_backward;
        with_type!(self.ty, T in reals => {
            let plan = if self.is_log { softmax::Softmax::<T>::log(device) } else { softmax::Softmax::new(device) };
            Plan::new(move |stream, mut operands| {
                let y = operands.next_if(is_backward);
                let [x, out] = operands.take();
                Ok(match y {
                    Some(y) => plan.backward(stream, y.source()?, x.source()?, axis, out.sink()?),
                    None => plan.run(stream, x.source()?, axis, out.sink()?),
                }?)
            })
        })
    }

    fn expected(&self, inputs: &[Values]) -> Result<Vec<Samples>> {
        let lines = &Lines::new(&self.shape, &[self.axis]);
        let forward = |line| {
            let x = inputs[0].line(lines, line);
            match self.is_log {
                true => reference::log_softmax(&x)
                    .into_iter()
                    .map(|y| near(y, 1.0 + y.abs()))
                    .collect(),
                false => reference::softmax(&x)
                    .into_iter()
                    .map(|y| near(y, 2.0 * y))
                    .collect(),
            }
        };
        let backward = |line| {
            let [y, gradient] = [0, 1].map(|input| inputs[input].line(lines, line));
            let pairs = || y.iter().zip(&gradient);
            let terms = pairs().map(|(y, dy)| if self.is_log { *dy } else { y * dy });
            let (sum, size) = terms.fold((0.0, 0.0), |(sum, size), term| {
                (sum + term, size + term.abs())
            });
            let dx = |(&y, &dy): (&f64, &f64)| match self.is_log {
                true => near(dy - y.exp() * sum, dy.abs() + 2.0 * y.exp() * size),
                false => near(y * (dy - sum), y * (dy.abs() + size)),
            };
            pairs().map(dx).collect()
        };
        Ok(vec![Samples::of_lines(
            lines,
            if self.is_backward {
                &backward
            } else {
                &forward
            },
        )])
    }
}
