//! Gather, scatter and scatter-add, by random `i64` indices along an axis.

use anyhow::{Result, ensure};
use clap::Args;
use warploom::Device;
use warploom::lang::Element;
use warploom::lang::ir::Type;
use warploom::ops::elementwise::{Gather, Scatter};
use warploom::ops::scatter_add::ScatterAdd;

use super::flags::{AxisFlag, ShapeFlags};
use crate::array::Spec;
use crate::bench::{Samples, Values, exactly, near, unwritten};
use crate::draw::Draw;
use crate::dtype::{EVERY_SIZE, FLOATS};
use crate::entry::{Entry, Setting};
use crate::plan::Plan;
use crate::problem::{Fill, Problem, Tensors};
use crate::shape::{self, ravel, resized, unravel};

pub fn gather_entry() -> Entry {
    let about = "Reads a tensor of the given shape at indices along an axis";
    Entry::new("gather", about, EVERY_SIZE, |sizes, setting| {
        Indexed::new(sizes, setting, Kind::Gather)
    })
    .draws(draw)
}

pub fn scatter_entry() -> Entry {
    let about = "Writes into a tensor of the given shape at indices along an axis";
    Entry::new("scatter", about, EVERY_SIZE, |sizes, setting| {
        Indexed::new(sizes, setting, Kind::Scatter)
    })
    .draws(draw)
}

pub fn scatter_add_entry() -> Entry {
    let about = "Sums into zeros of the given shape at indices along an axis";
    Entry::new("scatter-add", about, FLOATS, |sizes, setting| {
        Indexed::new(sizes, setting, Kind::ScatterAdd)
    })
    .draws(draw)
}

fn draw(draw: &mut Draw) {
    let len = draw.lines();
    let count = draw.extent(len.div_ceil(4)..=2 * len);
    draw.set("count", count);
    draw.switch("slices", 2);
}

#[derive(Args)]
struct Sizes {
    #[command(flatten)]
    shape: ShapeFlags,
    #[command(flatten)]
    axis: AxisFlag,
    /// The indices along the axis [default: its extent]
    #[arg(long)]
    count: Option<usize>,
    /// An index moves a whole slice, as in an embedding, and not one element
    #[arg(long)]
    slices: bool,
    /// The indices are below this, so that they repeat more [default: the axis's extent]
    #[arg(long)]
    distinct: Option<usize>,
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Gather,
    Scatter,
    ScatterAdd,
}

struct Indexed {
    ty: Type,
    kind: Kind,
    axis: usize,
    distinct: usize,
    /// The shapes of the tensor that is indexed, of the elements that move, and of the indices.
    table: Vec<usize>,
    moved: Vec<usize>,
    indices: Vec<usize>,
}

impl Indexed {
    fn new(sizes: Sizes, setting: Setting, kind: Kind) -> Result<Self> {
        let table = sizes.shape.shape(setting)?;
        let axis = sizes.axis.of(&table)?;
        let count = sizes.count.unwrap_or(table[axis]);
        ensure!(count > 0, "--count is 0, so there is nothing to check");
        let extent = table[axis];
        let distinct = sizes.distinct.unwrap_or(extent);
        ensure!(
            (1..=extent).contains(&distinct),
            "--distinct is {distinct}, and must be 1 to {extent}"
        );
        let moved = resized(&table, axis, count);
        let indices = if sizes.slices {
            resized(&vec![1; table.len()], axis, count)
        } else {
            moved.clone()
        };
        Ok(Self {
            ty: setting.dtype.ty(),
            kind,
            axis,
            distinct,
            table,
            moved,
            indices,
        })
    }

    /// The shapes of the source and of the output.
    fn sides(&self) -> [&[usize]; 2] {
        if self.kind != Kind::Gather {
            [&self.moved, &self.table]
        } else {
            [&self.table, &self.moved]
        }
    }
}

impl Problem for Indexed {
    fn tensors(&self) -> Result<Tensors> {
        let [source, out] = self.sides();
        let tensors = Tensors::default()
            .input(self.ty, source, Fill::any(self.ty))
            .input(
                Type::I64,
                &self.indices,
                Fill::Integers(0..self.distinct as i64),
            )
            .output(self.ty, out);
        Ok(if self.kind == Kind::Scatter {
            tensors.partly_written()
        } else {
            tensors
        })
    }

    fn plan(&self, device: &Device) -> Result<Plan> {
        let axis = self.axis as isize;
        match self.kind {
            Kind::Gather => with_type!(self.ty, T in bits => {
                let plan = Gather::<T, i64>::new(device);
                Plan::new(move |stream, mut operands| {
                    let [source, indices, out] = operands.take();
                    Ok(plan.run(stream, source.bits().source()?, axis, indices.source()?, out.bits().sink()?)?)
                })
            }),
            Kind::Scatter => with_type!(self.ty, T in bits => {
                let plan = Scatter::<T, i64>::new(device);
                Plan::new(move |stream, mut operands| {
                    let [source, indices, out] = operands.take();
                    Ok(plan.run(stream, source.bits().source()?, axis, indices.source()?, out.bits().sink()?)?)
                })
            }),
            Kind::ScatterAdd => with_type!(self.ty, T in floats => {
                let plan = ScatterAdd::<T, i64>::new(device);
                Plan::new(move |stream, mut operands| {
                    let [source, indices, out] = operands.take();
                    Ok(plan.run(stream, T::nearest(0.0), source.source()?, axis, indices.source()?, out.sink()?)?)
                })
            }),
        }
    }

    fn expected(&self, inputs: &[Values]) -> Result<Vec<Samples>> {
        let [source, out] = self.sides();
        let axis = self.axis;
        let step = shape::strides(&self.indices)[axis];
        // Each element of a scatter goes through a whole line of indices.
        let cost = if self.kind == Kind::Gather {
            1
        } else {
            source[axis]
        };
        Ok(vec![Samples::up_to(
            (1usize << 25).div_ceil(cost),
            out,
            &|index| {
                let at = unravel(out, index);
                let first = ravel(&self.indices, &resized(&at, axis, 0));
                let chosen = |place: usize| inputs[1].at(first + place * step) as usize;
                let element =
                    |place: usize| inputs[0].at(ravel(source, &resized(&at, axis, place)));
                let mut givers = (0..source[axis]).filter(|&place| chosen(place) == at[axis]);
                match self.kind {
                    Kind::Gather => exactly(element(chosen(at[axis]))),
                    // Of equal indices the last wins.
                    Kind::Scatter => givers
                        .next_back()
                        .map_or_else(|| unwritten(self.ty), |last| exactly(element(last))),
                    Kind::ScatterAdd => {
                        let terms = Vec::from_iter(givers.map(element));
                        near(
                            terms.iter().sum(),
                            terms.iter().map(|term| term.abs()).sum(),
                        )
                    }
                }
            },
        )])
    }

    fn is_memory_bound(&self) -> bool {
        false
    }

    fn bytes(&self, tensors: &Tensors) -> usize {
        match self.kind {
            Kind::ScatterAdd => tensors.bytes(),
            _ => 2 * Spec::new(self.ty, &self.moved).bytes() + tensors.inputs[1].0.bytes(),
        }
    }
}
