//! The cross-entropy of logits, with its gradient if that is wanted.

use anyhow::Result;
use clap::Args;
use warploom::Device;
use warploom::lang::ir::Type;
use warploom::ops::softmax::{self, reference};

use super::flags::{AxisFlag, DirectionFlag, ShapeFlags};
use crate::bench::{Samples, Values, near};
use crate::dtype::{FLOATS, wide};
use crate::entry::{Entry, Setting};
use crate::plan::Plan;
use crate::problem::{Fill, NORMAL, Problem, Tensors};
use crate::shape::Lines;

pub fn entry() -> Entry {
    let about =
        "The cross-entropy of logits; the backward pass gives the losses and their gradient";
    Entry::new("cross-entropy", about, FLOATS, from_sizes).draws(|draw| _ = draw.lines())
}

#[derive(Args)]
struct Sizes {
    #[command(flatten)]
    shape: ShapeFlags,
    #[command(flatten)]
    axis: AxisFlag,
    #[command(flatten)]
    direction: DirectionFlag,
}

struct CrossEntropy {
    ty: Type,
    shape: Vec<usize>,
    axis: usize,
    has_gradient: bool,
}

fn from_sizes(
    Sizes {
        shape,
        axis,
        direction,
    }: Sizes,
    setting: Setting,
) -> Result<CrossEntropy> {
    let shape = shape.shape(setting)?;
    Ok(CrossEntropy {
        ty: setting.dtype.ty(),
        axis: axis.of(&shape)?,
        shape,
        has_gradient: direction.is_backward(),
    })
}

impl Problem for CrossEntropy {
    fn tensors(&self) -> Result<Tensors> {
        let outer = Lines::new(&self.shape, &[self.axis]).outer;
        let classes = self.shape[self.axis] as i64;
        Ok(Tensors::default()
            .input(self.ty, &self.shape, NORMAL)
            .input(Type::I64, &outer, Fill::Integers(0..classes))
            .output(wide(self.ty), &outer)
            .output_if(self.has_gradient, self.ty, &self.shape))
    }

    fn bytes(&self, tensors: &Tensors) -> usize {
        let reads = Lines::new(&self.shape, &[self.axis]).reads(self.ty.bytes() as usize);
        let reread = usize::from(self.has_gradient) * tensors.inputs[0].0.bytes();
        tensors.bytes_rereading(reread, reads)
    }

    fn plan(&self, device: &Device) -> Result<Plan> {
        let axis = self.axis as isize;
        let has_gradient = self.has_gradient;
        with_type!(self.ty, T in floats => {
                    let plan = softmax::CrossEntropy::<T, i64>::new(device);
                    Plan::new(move |stream, mut operands| {
                        let [logits, targets, losses] = operands.take();
        let logits = logits.source()?;
        let targets = targets.source()?;
        let losses = losses.sink()?;
                        Ok(match operands.next_if(has_gradient) {
                            Some(gradient) => plan.run_with_gradient(stream, logits, axis, targets, losses, gradient.sink()?),
                            None => plan.run(stream, logits, axis, targets, losses),
                        }?)
                    })
                })
    }

    fn expected(&self, inputs: &[Values]) -> Result<Vec<Samples>> {
        let lines = &Lines::new(&self.shape, &[self.axis]);
        let logits = |line| inputs[0].line(lines, line);
        let target = |line| inputs[1].at(line) as usize;
        let losses = Samples::for_lines(lines, &|line| {
            let loss = -reference::log_softmax(&logits(line))[target(line)];
            near(loss, 1.0 + loss)
        });
        let gradient = |line| {
            let element = |(class, p): (usize, f64)| {
                let is_target = f64::from(class == target(line));
                near(p - is_target, 2.0 * p + is_target)
            };
            reference::softmax(&logits(line))
                .into_iter()
                .enumerate()
                .map(element)
                .collect()
        };
        Ok([losses]
            .into_iter()
            .chain(
                self.has_gradient
                    .then(|| Samples::of_lines(lines, &gradient)),
            )
            .collect())
    }
}
