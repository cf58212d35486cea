//! The greatest or least few elements of each line.

mod one_by_one;
mod shortlist;

use std::marker::PhantomData;

use warploom_runtime::lang::ir::Type;
use warploom_runtime::lang::{Integer, Scalar, SortOrder, Val, when};
use warploom_runtime::{Device, Result, Stream, ensure};

use super::{Pairs, SortConfig, Sorter, check_places};
use crate::rows::{Axes, MAX_LINE, Mode, Operand, Pressure, Problem, Row, RowKernel};
use crate::source::{Input, Output};
use crate::{Launcher, Number, Sink, Source};

const NAME: &str = "top_k";

// The slots of its row kernels. All but the first and `K` have the line as their free axis.
const X: usize = 0;
const X_BY_PLACE: usize = 1;
/// If `x` is what an earlier selection has left, the place that each of its elements first had.
const EARLIER_PLACES: usize = 2;
const K: usize = 3;
const VALUES: usize = 4;
const PLACES: usize = 5;

/// The greatest k of each kernel that selects by a shortlist.
const SHORTLISTS: [usize; 6] = [4, 8, 16, 32, 64, 128];
/// It takes lines that are at least so many times as long, and parts eight times that.
const MIN_RATIO: usize = 8;
/// What one block holds of some lines, counted as they are compared.
const PART_BYTES: usize = 64 << 10;

/// The first k `T`s along an axis, in order, with their places as `I`s. They are the start of
/// what [`Sort`](super::Sort) gives.
///
/// For a k of up to 4,096 it reads a line once, and sorts little more than k elements.
#[derive(Debug)]
pub struct TopK<T, I>(Kernels, PhantomData<fn(T, I)>);

impl<T: Number, I: Integer> TopK<T, I> {
    /// A plan for the greatest.
    pub fn greatest(device: &Device) -> Self {
        Self(
            Kernels::new(device, T::Wide::TYPE, SortOrder::Descending),
            PhantomData,
        )
    }

    /// A plan for the least.
    pub fn least(device: &Device) -> Self {
        Self(
            Kernels::new(device, T::Wide::TYPE, SortOrder::Ascending),
            PhantomData,
        )
    }

    /// The plan with radix selection for any k, and one configuration for the first selection of every
    /// run, in place of the default and the tuner's.
    #[must_use]
    pub fn with_config(self, config: SortConfig) -> Self {
        Self(
            Kernels {
                sorter: self.0.sorter.with_config(config),
                is_forced: true,
                ..self.0
            },
            PhantomData,
        )
    }

    /// Puts a run on a stream. The outputs have the shape of `x`, with k along the axis.
    pub fn run<'a>(
        &self,
        stream: &Stream,
        x: impl Into<Source<'a, T>>,
        axis: isize,
        values: impl Into<Sink<'a, T>>,
        places: impl Into<Sink<'a, I>>,
    ) -> Result<()> {
        self.0.run(
            stream,
            x.into().untyped(),
            axis,
            values.into().untyped(),
            places.into().0,
        )
    }
}

fn problem<'a>(
    from: &Pairs<Operand<'a>>,
    axis: usize,
    k: usize,
    to: &Pairs<Operand<'a>>,
) -> Result<Problem<'a>> {
    let [by_place, to] = [from, to].map(|pairs| pairs.map(|it| it.clone().free(axis, None)));
    let slots = [
        Some(from.keys.clone()),
        Some(by_place.keys),
        by_place.values,
        Some(Operand::number(k)),
        Some(to.keys),
        to.values,
    ];
    let shape = &from.keys.shape;
    let line = Axes::from_fn(shape.len(), |other| other == axis);
    Problem::new(NAME, shape, Some(line), X, &slots)
}

fn k(row: &Row) -> Val<u32> {
    row.read(K, 0)
}

/// Where a condition holds, puts the element at a place of the line at an index of the outputs.
fn choose(row: &Row, condition: Val<bool>, index: Val<u32>, place: Val<u32>) {
    when(condition, || {
        let first_place = match row.has(EARLIER_PLACES) {
            true => row.read(EARLIER_PLACES, place),
            false => place,
        };
        row.copy_now((X_BY_PLACE, place), (VALUES, index));
        row.write_now((PLACES, index), first_place);
    });
}

#[derive(Debug)]
struct Kernels {
    wide: Type,
    sorter: Sorter,
    is_forced: bool,
    one_by_one: RowKernel,
    shortlists: [RowKernel; SHORTLISTS.len()],
}

impl Kernels {
    fn new(device: &Device, wide: Type, order: SortOrder) -> Self {
        let by_shortlist = match wide {
            Type::F32 => shortlist::select::<f32, u32>,
            Type::F64 => shortlist::select::<f64, u64>,
            Type::I64 => shortlist::select::<i64, u64>,
            _ => shortlist::select::<u64, u64>,
        };
        let mode = Mode::Passes(Pressure::Usual);
        Self {
            wide,
            sorter: Sorter::new(NAME, device, order),
            is_forced: false,
            one_by_one: RowKernel::in_blocks(NAME, device, mode, [1, 1], move |row| {
                one_by_one::select(row, order)
            }),
            shortlists: SHORTLISTS.map(|most| {
                // With fewer threads for a row, a block's lists would not fit in shared memory.
                let threads = (most / 2).max(4);
                RowKernel::in_blocks(NAME, device, mode, [1, threads], move |row| {
                    by_shortlist(row, order, most as u32)
                })
            }),
        }
    }

    /// Has each part of a line keep its first k, until one part is left.
    fn select(
        &self,
        launcher: &mut Launcher,
        kernel: &RowKernel,
        from: &Pairs<Operand>,
        axis: usize,
        to: &Pairs<Operand>,
    ) -> Result<()> {
        let (shape, k) = (&from.keys.shape, to.keys.shape[axis]);
        let whole = problem(from, axis, k, to)?;
        let side_by_side = whole.rows_per_block(Mode::Passes(Pressure::Usual));
        let held = (PART_BYTES >> crate::lab(4)) / self.wide.bytes() as usize / side_by_side;
        let parts = whole.width().div_ceil(held.max(8 * MIN_RATIO * k));
        if parts <= 1 {
            return kernel.launch_parts(launcher, whole, 1);
        }

        // The last parts may have fewer than k elements.
        let length = whole.part_length(parts);
        let mut kept = shape.clone();
        kept[axis] = whole.width() / length * k + k.min(whole.width() % length);
        let kept = Pairs::in_workspace(launcher, from.keys.ty, Some(Type::U32), &kept)?;
        kernel.launch_parts(launcher, problem(from, axis, k, &kept)?, parts)?;
        self.select(launcher, kernel, &kept.map(|it| it.clone().read_only()), axis, to)
    }

    /// The row kernel that suits so many of a line of `x`, if any does.
    fn row_kernel(&self, x: &Operand, len: usize, k: usize) -> Option<&RowKernel> {
        if self.is_forced || k == 0 || x.is_empty() || len > MAX_LINE {
            return None;
        }
        if one_by_one::suits(k, len, x.ty.bits()) {
            return Some(&self.one_by_one);
        }
        let index = SHORTLISTS.iter().position(|&most| k <= most)?;
        (len >= MIN_RATIO * SHORTLISTS[index]).then_some(&self.shortlists[index])
    }

    fn run<'a>(
        &self,
        stream: &Stream,
        x: Input<'a>,
        axis: isize,
        (values, workspace): Output<'a>,
        places: Operand<'a>,
    ) -> Result<()> {
        let x = x.apart(NAME, "x")?;
        let shape = x.shape.clone();
        let line = Axes::new(NAME, &[axis], shape.len())?;
        let axis = line.first();
        let places = places.shaped(NAME, "the tensor of places", &values.shape)?;
        let fits = line.without(&values.shape) == line.without(&shape)
            && values.shape[axis] <= shape[axis];
        ensure!(
            fits,
            NAME,
            "the outputs have shape {:?}, which is not {shape:?} with fewer along axis {axis}",
            values.shape
        );
        let from = Pairs {
            keys: x,
            values: None,
        };
        let to = Pairs {
            keys: values,
            values: Some(places),
        };
        check_places(NAME, &from, &to, axis)?;
        let Some(kernel) = self.row_kernel(&from.keys, shape[axis], to.keys.shape[axis]) else {
            return self.sorter.run(stream, workspace, from, axis, to);
        };
        kernel.run_with(workspace, stream, &mut |launcher| {
            self.select(launcher, kernel, &from, axis, &to)
        })
    }
}
