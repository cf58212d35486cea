//! Prefix sums.

use std::marker::PhantomData;

use warploom_runtime::lang::ir::Type;
use warploom_runtime::lang::{Element, Scalar, Val};
use warploom_runtime::{Device, Result, Stream};

use crate::copier::Copier;
use crate::rows::{
    Axes, Item, Mode, Monoid, Operand, Problem, RowGroup, RowKernel, Values, Word, statuses,
};
use crate::source::{Input, Output};
use crate::types::with_type;
use crate::{Number, Sink, Source};

const NAME: &str = "prefix_sum";
/// The most rows that a thread sums together.
const TOGETHER: usize = 8;

/// What a block has of a long line, counted as sums.
const PART_BYTES: usize = 32 << 10;

/// The running sums of `T`s along an axis, kept in [`Number::Wide`] and each rounded once to `O`.
#[derive(Debug)]
pub struct PrefixSum<T, O = T>(Kernels, PhantomData<fn(T, O)>);

impl<T: Number, O: Element> PrefixSum<T, O> {
    /// A plan whose sums go up to and include each element.
    pub fn inclusive(device: &Device) -> Self {
        Self(Kernels::new(device, T::Wide::TYPE, true), PhantomData)
    }

    /// A plan whose sums stop before each element.
    pub fn exclusive(device: &Device) -> Self {
        Self(Kernels::new(device, T::Wide::TYPE, false), PhantomData)
    }

    /// Sums from the end of the axis to its start.
    #[must_use]
    pub fn reversed(mut self) -> Self {
        self.0.is_reversed = true;
        self
    }

    /// Puts a run on a stream.
    pub fn run<'a>(
        &self,
        stream: &Stream,
        x: impl Into<Source<'a, T>>,
        axis: isize,
        out: impl Into<Sink<'a, O>>,
    ) -> Result<()> {
        self.0
            .run(stream, x.into().untyped(), axis, out.into().untyped())
    }
}

/// Its slots are the input, the output, and the statuses of any parts.
fn scan<W: Element>(group: &RowGroup, inclusive: bool) {
    let sum = Monoid::new(Val::<W>::default(), |a, b| a + b);
    let term = |item: Item| item.read::<W>(0).words();
    let starts = if group.rows().all(|row| row.has(2)) {
        let totals = group.reduce(group.all(), &sum, &|run| sum.of_items(run, &term));
        group.look_back(&sum, totals)
    } else {
        sum.identity.repeat(group.all().len())
    };
    let write = |item: Item, before: &[Word], own: &[Word]| {
        let [before, own] = [before, own].map(Val::<W>::of);
        item.write(1, if inclusive { before + own } else { before });
    };
    group.scan(group.all(), starts, &sum, &term, &write);
}

#[derive(Debug)]
struct Kernels {
    wide: Type,
    is_reversed: bool,
    scan: RowKernel,
    copier: Copier,
}

impl Kernels {
    fn new(device: &Device, wide: Type, inclusive: bool) -> Self {
        let scan: fn(&RowGroup, bool) = with_type!(wide, W: Wide => scan::<W>);
        let body = Box::new(move |group: &RowGroup| scan(group, inclusive));
        Self {
            wide,
            is_reversed: false,
            scan: RowKernel::of_groups(NAME, device, Mode::Ordered, [1, TOGETHER], body),
            copier: Copier::new(device),
        }
    }

    fn problem<'a>(&self, line: Axes, slots: &[Option<Operand<'a>>; 3]) -> Result<Problem<'a>> {
        let shape = slots[1].as_ref().map_or(&[][..], Operand::shape);
        let mut problem = Problem::new(NAME, shape, Some(line), 0, slots)?;
        problem.is_reversed = self.is_reversed;
        Ok(problem)
    }

    /// Lines stay whole if they fill the device, since parts must wait for one another.
    fn parts(&self, problem: &Problem, device: &Device) -> usize {
        let side_by_side = problem.rows_per_block(Mode::Ordered);
        let blocks = problem.rows().div_ceil(side_by_side);
        let (part_bytes, enough) = match side_by_side {
            1 => (PART_BYTES, 3 * device.sm_count() as usize),
            _ => (2 * PART_BYTES, 3 * device.sm_count() as usize / 4),
        };
        let length = part_bytes / self.wide.bytes() as usize / side_by_side;
        let is_whole = blocks == 0 || blocks >= enough || problem.width() <= 2 * length;
        if is_whole {
            1
        } else {
            problem.width().div_ceil(length)
        }
    }

    fn run<'a>(
        &self,
        stream: &Stream,
        x: Input<'a>,
        axis: isize,
        (out, workspace): Output<'a>,
    ) -> Result<()> {
        let (shape, line) = (
            out.shape.clone(),
            Axes::new(NAME, &[axis], out.shape.len())?,
        );
        let x = x.or(NAME, &out)?.shaped(NAME, "x", &shape)?;
        let axis = line.first();
        self.scan.run_with(workspace, stream, &mut |launcher| {
            let whole = self.problem(line, &[Some(x.clone()), Some(out.clone()), None])?;
            let parts = self.parts(&whole, launcher.device());
            if parts == 1 {
                return self.scan.launch_parts(launcher, whole, 1);
            }
            let statuses = statuses(launcher, &shape, axis, parts, self.wide)?;
            self.copier.zero(launcher, &statuses)?;
            let slots = [x.clone(), out.clone(), statuses.free(axis, None)].map(Some);
            self.scan
                .launch_parts(launcher, self.problem(line, &slots)?, parts)
        })
    }
}
