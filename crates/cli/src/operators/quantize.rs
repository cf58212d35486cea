//! Quantising to eight bits, with a scale for each block.

use anyhow::{Result, ensure};
use clap::{Args, ValueEnum};
use warploom::Device;
use warploom::lang::ir::Type;
use warploom::lang::{bf16, e4m3, e5m2, f16};
use warploom::ops::elementwise::{self, Granularity};

use super::flags::ShapeFlags;
use crate::bench::{Samples, Values, near};
use crate::dtype::{Dtype, nearest, widen};
use crate::entry::{Entry, Setting};
use crate::parallel;
use crate::plan::Plan;
use crate::problem::{NORMAL, Problem, Tensors};
use crate::shape::{self, unravel};

/// How many blocks are compared with the reference, and how many elements of them all.
const BLOCKS_CHECKED: usize = 256;
const ELEMENTS_CHECKED: usize = 8192;

/// The elements of a block that one core goes through at a time.
const CHUNK: usize = 1 << 16;

pub fn entry() -> Entry {
    let about = "Quantises to eight bits, and gives the scales";
    Entry::new(
        "quantize",
        about,
        &[Dtype::BF16, Dtype::F16, Dtype::F32],
        from_sizes,
    )
    .draws(|draw| {
        if draw.shape().len() > 1 && draw.one_in(2) {
            draw.among("block", &["16", "32", "128", "128,128", "128,1", "64,64"]);
            draw.omit("per");
        }
    })
}

#[derive(Args)]
struct Sizes {
    #[command(flatten)]
    shape: ShapeFlags,
    /// The type of the output
    #[arg(long, value_name = "DTYPE", default_value = "e4m3")]
    #[arg(value_parser = Dtype::parser(&[Dtype::E4M3, Dtype::E5M2, Dtype::I8]))]
    to: Dtype,
    /// What shares a scale
    #[arg(long, default_value = "row")]
    per: Per,
    /// In place of --per: the sides of a block along the last axes, such as 128,128
    #[arg(long, value_delimiter = ',', conflicts_with = "per")]
    block: Vec<usize>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Per {
    Tensor,
    Row,
}

struct Quantize {
    types: [Type; 2],
    shape: Vec<usize>,
    /// Those of a block, along each axis.
    sides: Vec<usize>,
    /// The blocks along each.
    scales: Vec<usize>,
}

fn from_sizes(
    Sizes {
        shape,
        to,
        per,
        block,
    }: Sizes,
    setting: Setting,
) -> Result<Quantize> {
    let shape = shape.shape(setting)?;
    ensure!(
        block.len() <= shape.len() && !block.contains(&0),
        "--block: {shape:?} cannot be cut into {block:?}"
    );
    let last = match per {
        _ if !block.is_empty() => &block[..],
        Per::Tensor => &shape[..],
        Per::Row => &shape[shape.len() - 1..],
    };
    let sides = shape::padded(last, shape.len());
    let scales = shape
        .iter()
        .zip(&sides)
        .map(|(extent, &side)| extent.div_ceil(side))
        .collect();
    Ok(Quantize {
        types: [setting.dtype.ty(), to.ty()],
        shape,
        sides,
        scales,
    })
}

impl Quantize {
    /// The index of a block's first element, and the block's shape.
    fn block(&self, block: usize) -> (usize, Vec<usize>) {
        let origin = Vec::from_iter(
            unravel(&self.scales, block)
                .iter()
                .zip(&self.sides)
                .map(|(at, side)| at * side),
        );
        let extents =
            (0..origin.len()).map(|axis| self.sides[axis].min(self.shape[axis] - origin[axis]));
        (shape::ravel(&self.shape, &origin), extents.collect())
    }
}

impl Problem for Quantize {
    fn tensors(&self) -> Result<Tensors> {
        let [from, to] = self.types;
        Ok(Tensors::default()
            .input(from, &self.shape, NORMAL)
            .output(to, &self.shape)
            .output(Type::F32, &self.scales))
    }

    fn bytes(&self, tensors: &Tensors) -> usize {
        let block_bytes =
            shape::count(&self.block(0).1).saturating_mul(self.types[0].bytes() as usize);
        tensors.bytes_rereading(tensors.input_bytes(), shape::reads_of(block_bytes))
    }

    fn plan(&self, device: &Device) -> Result<Plan> {
        let sides = self.sides.clone();
        with_type!(self.types[0], T in [bf16, f16, f32] => with_type!(self.types[1], Q in [e4m3, e5m2, i8] => {
            let plan = elementwise::Quantize::<T, Q>::new(device);
            Plan::new(move |stream, mut operands| {
                let [x, out, scales] = operands.take();
                Ok(plan.run(stream, x.source()?, Granularity::Block(&sides), out.sink()?, scales.sink()?)?)
            })
        }))
    }

    fn expected(&self, inputs: &[Values]) -> Result<Vec<Samples>> {
        let strides = shape::strides(&self.shape);
        let greatest = widen(nearest(self.types[1], f64::MAX));
        let scales = Samples::up_to(BLOCKS_CHECKED, &self.scales, &|block| {
            let (first, extents) = self.block(block);
            let magnitude = |at| {
                inputs[0]
                    .at(first + shape::offset(&extents, &strides, at))
                    .abs()
            };
            let count = shape::count(&extents);
            let greatest_in = |chunk: usize| {
                (chunk * CHUNK..count)
                    .take(CHUNK)
                    .map(magnitude)
                    .fold(0.0, f64::max)
            };
            let scale = parallel::map(count.div_ceil(CHUNK), &greatest_in)
                .into_iter()
                .fold(0.0, f64::max)
                / greatest;
            near(scale, scale / 8.0)
        });
        let mut elements = Vec::new();
        for &(block, scale) in &scales.0 {
            let (first, extents) = self.block(block);
            for at in Samples::choose(&extents, ELEMENTS_CHECKED / scales.0.len()) {
                let index = first + shape::offset(&extents, &strides, at);
                let scaled = inputs[0].at(index) / scale.value;
                elements.push((index, near(scaled, scaled.abs() / 4.0)));
            }
        }
        Ok(vec![Samples(elements), scales])
    }
}
