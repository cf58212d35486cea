//! The greatest or least few elements of each line.

mod entry;
mod one_by_one;
mod runs;
mod shortlist;

use std::marker::PhantomData;

use warploom_runtime::lang::ir::Type;
use warploom_runtime::lang::{Integer, Scalar, SortOrder, Val, when};
use warploom_runtime::{Device, Result, Stream, ensure};

use super::{Pairs, SortConfig, Sorter, check_places};
use crate::rows::{Axes, MAX_LINE, Mode, Operand, Pressure, Problem, Row, RowKernel};
use crate::source::{Input, Output};
use crate::types::with_type;
use crate::{Launcher, Number, Sink, Source};

const NAME: &str = "top_k";

// The slots of the kernels that select. All tensors but `X` and `RUNS` have the line as their free axis.
const X: usize = 0;
const X_BY_PLACE: usize = 1;
const K: usize = 2;
const VALUES: usize = 3;
const PLACES: usize = 4;
/// If the line is cut into [`runs`], `X` is the k that these choose.
const RUNS: usize = 5;
const RUNS_BY_RANK: usize = 6;
const BESTS_BY_RANK: usize = 7;
const RUN_LENGTH: usize = 8;

/// The greatest k of each kernel that selects by a shortlist.
const SHORTLISTS: [usize; 6] = [4, 8, 16, 32, 64, 128];
/// Of lines that are up to so many bytes in all, counted as they are compared, one block selects at once.
const HELD_BYTES: usize = 32 << 10;
const MODE: Mode = Mode::Passes(Pressure::Usual);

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

/// The slots up to `PLACES`.
fn slots<'a>(x: &Operand<'a>, axis: usize, to: &Pairs<Operand<'a>>) -> Vec<Option<Operand<'a>>> {
    let by_place = to.map(|it| it.clone().free(axis, None));
    vec![
        Some(x.clone()),
        Some(x.clone().free(axis, None)),
        Some(Operand::number(to.keys.shape[axis])),
        Some(by_place.keys),
        by_place.values,
    ]
}

fn whole_lines<'a>(x: &Operand<'a>, axis: usize, to: &Pairs<Operand<'a>>) -> Result<Problem<'a>> {
    let line = Axes::from_fn(x.shape.len(), |other| other == axis);
    Problem::new(NAME, &x.shape, Some(line), X, &slots(x, axis, to))
}

fn k(row: &Row) -> Val<u32> {
    row.read(K, 0)
}

/// Where a condition holds, puts the element at a place of the line at an index of the outputs.
fn choose(row: &Row, condition: Val<bool>, index: Val<u32>, place: Val<u32>) {
    when(condition, || {
        row.copy_now((X_BY_PLACE, place), (VALUES, index));
        row.write_now((PLACES, index), place);
    });
}

#[derive(Debug)]
struct Kernels {
    wide: Type,
    sorter: Sorter,
    is_forced: bool,
    one_by_one: RowKernel,
    best_of_runs: RowKernel,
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
        let find_best = with_type!(wide, W: Wide => runs::find_best::<W>);
        Self {
            wide,
            sorter: Sorter::new(NAME, device, order),
            is_forced: false,
            one_by_one: RowKernel::in_blocks(NAME, device, MODE, [1, 1], move |row| {
                one_by_one::select(row, order)
            }),
            best_of_runs: RowKernel::of_groups(
                NAME,
                device,
                Mode::Parts,
                [1, runs::TOGETHER],
                Box::new(move |group| find_best(group, order)),
            ),
            shortlists: SHORTLISTS.map(|most| {
                RowKernel::in_blocks(
                    NAME,
                    device,
                    MODE,
                    [1, shortlist::capacity(most)],
                    move |row| by_shortlist(row, order, most),
                )
            }),
        }
    }

    /// Whether a problem's lines are best cut into runs.
    fn has_runs(&self, lines: &Problem, k: usize) -> bool {
        let held = HELD_BYTES / self.wide.bytes() as usize / lines.rows_per_block(MODE);
        lines.width() > held.max(128 * k)
    }

    fn select(
        &self,
        launcher: &mut Launcher,
        kernel: &RowKernel,
        x: &Operand,
        axis: usize,
        to: &Pairs<Operand>,
    ) -> Result<()> {
        let k = to.keys.shape[axis];
        let lines = whole_lines(x, axis, to)?;
        if !self.has_runs(&lines, k) {
            return kernel.launch_parts(launcher, lines, 1);
        }

        // What is left after the last whole run is always among the candidates.
        let length = runs::length(k, lines.width());
        let in_runs = x.clone().split(axis, length);
        let rank = in_runs.shape.len();
        let run = Axes::from_fn(rank, |other| other == axis + 1);
        let bests = runs::bests(launcher, &in_runs, axis)?;
        let operands = [in_runs.clone(), bests.clone()].map(Some);
        self.best_of_runs
            .launch_rows(launcher, &in_runs.shape, run, &operands)?;

        let chosen = Pairs::in_workspace(launcher, x.ty, Some(Type::U32), &to.keys.shape)?;
        self.select(
            launcher,
            kernel,
            &bests.squeeze(axis + 1).read_only(),
            axis,
            &chosen,
        )?;

        let by_rank = chosen.map(|it| it.clone().read_only().free(axis, None));
        let mut slots = slots(x, axis, to);
        slots.extend([
            chosen.values.map(Operand::read_only),
            by_rank.values,
            Some(by_rank.keys),
        ]);
        let tensors = slots.iter_mut().flatten().filter(|it| !it.shape.is_empty());
        tensors.for_each(|tensor| tensor.insert(axis + 1));
        slots.push(Some(Operand::number(length)));
        let mut shape = in_runs.shape.clone();
        shape[axis] = k;
        slots[X] = Some(in_runs.free(axis, Some(RUNS)));
        let line = Axes::from_fn(rank, |other| other == axis || other == axis + 1);
        kernel.launch_parts(
            launcher,
            Problem::new(NAME, &shape, Some(line), X, &slots)?,
            1,
        )
    }

    /// The row kernel that suits so many of each line, if any does.
    fn row_kernel(&self, lines: &Problem, k: usize) -> Option<&RowKernel> {
        let len = lines.width();
        if self.is_forced || k == 0 || lines.rows() == 0 || len > MAX_LINE {
            return None;
        }
        if one_by_one::suits(k, len, lines.lead_bytes()) {
            return Some(&self.one_by_one);
        }
        let index = SHORTLISTS.iter().position(|&most| k <= most)?;
        let suits = self.has_runs(lines, k) || shortlist::suits(SHORTLISTS[index], lines);
        suits.then_some(&self.shortlists[index])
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
        let lines = whole_lines(&from.keys, axis, &to)?;
        let Some(kernel) = self.row_kernel(&lines, to.keys.shape[axis]) else {
            return self.sorter.run(stream, workspace, from, axis, to);
        };
        kernel.run_with(workspace, stream, &mut |launcher| {
            self.select(launcher, kernel, &from.keys, axis, &to)
        })
    }
}
