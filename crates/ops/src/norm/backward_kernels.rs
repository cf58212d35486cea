//! The kernels of a norm's backward pass, which all number their slots alike.

use warploom_runtime::Device;
use warploom_runtime::lang::ir::Type;
use warploom_runtime::lang::{Float, Val};

use super::comoments::{self, Comoments};
use super::problem::Kind;
use super::statistics::{self, Statistics, share};
use super::{NAME, Norm};
use crate::reduce::{Moments, Reducer, SecondPass, Steps};
use crate::rows::{Item, Mode, Pressure, Row, RowKernel};

pub(super) const X: usize = 0;
pub(super) const GRADIENT: usize = 1;
pub(super) const STATISTICS: usize = 2;
pub(super) const WEIGHT: usize = STATISTICS + statistics::WORDS;
pub(super) const OUT: usize = WEIGHT + 1;
/// Where a line is not taken whole: its [`Projections`].
pub(super) const PROJECTIONS: usize = OUT + 1;
/// Those of each channel of a group. The first is the sum of its gradients.
pub(super) const COMOMENTS: usize = PROJECTIONS + 2;
/// The sum of a channel's gradients times the normalised `x`.
pub(super) const ALONG_X: usize = COMOMENTS + comoments::WORDS;
/// The gradients of the weight and of the bias.
pub(super) const PARAMETERS: usize = ALONG_X + 1;
pub(super) const SLOTS: usize = PARAMETERS + 2;

/// A line's means of the gradient times the normalised `x`, and of the gradient.
type Projections<W> = (Val<W>, Val<W>);

#[derive(Debug)]
pub(super) struct Kernels {
    pub(super) norm: Norm,
    /// The type that sums are in.
    pub(super) wide: Type,
    /// Does all for lines that stay on the chip.
    pub(super) by_line: RowKernel,
    /// Reduces the others. Its inputs are the slots before `OUT`, and its outputs all the slots.
    pub(super) comoments: Reducer,
    /// From the comoments of a group's channels, gives each its statistics and its projections.
    pub(super) by_group: RowKernel,
    pub(super) by_element: SecondPass,
    /// The same while it sums the parameters' gradients down the columns. Its inputs are the slots
    /// before `COMOMENTS`.
    pub(super) by_column: Reducer,
    /// Sums the parameters' gradients, from the slots before `WEIGHT`. Without statistics, the first
    /// two are earlier such sums.
    pub(super) sums: Reducer,
}

impl Kernels {
    pub(super) fn new<W: Float>(norm: Norm, device: &Device) -> Self {
        let pressure = Pressure::High;
        Self {
            norm,
            wide: W::TYPE,
            by_line: RowKernel::filling(NAME, device, Mode::Passes(pressure), 2, move |row| {
                by_line::<W>(norm, row)
            }),
            comoments: Reducer::new(NAME, device, [2, OUT], comoments::<W>(norm)),
            by_group: RowKernel::new(NAME, device, Mode::Passes(pressure), 0, move |row| {
                by_group::<W>(norm, row)
            }),
            by_element: SecondPass::new(NAME, device, 2, move |row| {
                row.each(|item| write_gradient::<W>(norm, item))
            }),
            by_column: Reducer::new(NAME, device, [2, COMOMENTS], sums::<W>(norm, true)),
            sums: Reducer::new(NAME, device, [2, WEIGHT], sums::<W>(norm, false)),
        }
    }
}

fn weighted<W: Float>(item: Item, value: Val<W>) -> Val<W> {
    item.optional::<W>(WEIGHT)
        .map_or(value, |weight| value * weight)
}

fn add<W: Float>(a: (Val<W>, Val<W>), b: (Val<W>, Val<W>)) -> (Val<W>, Val<W>) {
    (a.0 + b.0, a.1 + b.1)
}

/// What is left of an element's gradient without its parts along the normalised `x` and along the mean.
fn project<W: Float>(
    norm: Norm,
    item: Item,
    gradient: Val<W>,
    statistics: Statistics<W>,
    (along_x, along_mean): Projections<W>,
) -> Val<W> {
    let centered = match norm.kind {
        Kind::Rms => gradient,
        _ => gradient - along_mean,
    };
    let normalized = norm.normalized(item.read(X), statistics);
    statistics.over_deviation(normalized.mul_add(-along_x, centered))
}

fn by_line<W: Float>(norm: Norm, row: &Row) {
    let statistics = norm.statistics(norm.moments(row, |item| item.read::<W>(X)));
    row.set(STATISTICS, 0, statistics);
    let normalized = |item: Item| norm.normalized(item.read(X), statistics);
    let gradient = |item: Item| weighted::<W>(item, item.read(GRADIENT));
    row.sum_over_rows(PARAMETERS, |item| {
        item.read::<W>(GRADIENT) * normalized(item)
    });
    row.sum_over_rows(PARAMETERS + 1, |item| item.read::<W>(GRADIENT));

    let terms = |item: Item| (gradient(item) * normalized(item), gradient(item));
    let (along_x, along_mean) = row.reduce(Default::default(), add, terms);
    let projections = (along_x * share(row), along_mean * share(row));
    row.each(|item| {
        item.write(
            OUT,
            project(norm, item, gradient(item), statistics, projections),
        )
    });
}

/// The statistics and the projections of a line with these comoments.
fn summarize<W: Float>(norm: Norm, line: Comoments<W>) -> (Statistics<W>, Projections<W>) {
    let statistics = norm.statistics(line.moments);
    let share = line.moments.count.recip();
    (
        statistics,
        (statistics.along_x(line) * share, line.sum * share),
    )
}

fn comoments<W: Float>(norm: Norm) -> Box<Steps<Comoments<W>>> {
    let is_rms = norm.kind == Kind::Rms;
    let element = |item: Item| (item.read::<W>(X), weighted::<W>(item, item.read(GRADIENT)));
    let of_one = move |item: Item| Comoments::of(norm.moments_of(item.read(X)), &[element(item)]);
    let of_run = move |items: &[Item]| {
        let xs = Vec::from_iter(items.iter().map(|item| item.read(X)));
        let elements = Vec::from_iter(items.iter().copied().map(element));
        Comoments::of(Moments::of_run(&xs, is_rms), &elements)
    };
    let finish = move |row: &Row, first: usize, line: Comoments<W>| {
        let (statistics, projections) = summarize(norm, line);
        row.set(first + STATISTICS, 0, statistics);
        row.set(first + PROJECTIONS, 0, projections);
        row.set(first + COMOMENTS, 0, line);
        row.write(first + PARAMETERS, 0, statistics.along_x(line));
        row.write(first + PARAMETERS + 1, 0, line.sum);
    };
    Steps::new(Comoments::default, of_one, Comoments::combine, finish)
        .by_runs(of_run)
        .abridged(move |line: Comoments<W>| Some(line.abridged(norm.eps)))
}

fn by_group<W: Float>(norm: Norm, row: &Row) {
    let of_channel = |item: Item| item.get::<Comoments<W>>(COMOMENTS);
    let weigh = |item: Item| of_channel(item).times(weighted(item, Val::nearest(1.0)));
    let (statistics, projections) = summarize(
        norm,
        row.reduce(Default::default(), Comoments::combine, weigh),
    );
    row.each(|item| {
        item.set(STATISTICS, statistics);
        item.set(PROJECTIONS, projections);
        item.set(ALONG_X, statistics.along_x(of_channel(item)));
    });
}

/// Writes an element's gradient, from its line's statistics and projections.
fn write_gradient<W: Float>(norm: Norm, item: Item) {
    let project = |of| project::<W>(norm, item, of, item.get(STATISTICS), item.get(PROJECTIONS));
    // Batch norm's weight is the same all along a line, so its projections have none.
    let result = match norm.kind {
        Kind::Batch => weighted(item, project(item.read(GRADIENT))),
        _ => project(weighted(item, item.read(GRADIENT))),
    };
    item.write(OUT, result);
}

fn sums<W: Float>(norm: Norm, writes_gradient: bool) -> Box<Steps<(Val<W>, Val<W>)>> {
    let terms = move |item: Item| {
        if writes_gradient {
            write_gradient::<W>(norm, item);
        }
        let (x, gradient) = (item.read::<W>(X), item.read::<W>(GRADIENT));
        match item.optional::<W>(STATISTICS) {
            Some(_) => (
                gradient * norm.normalized(x, item.get(STATISTICS)),
                gradient,
            ),
            None => (x, gradient),
        }
    };
    let finish = |row: &Row, first: usize, (of_weight, of_bias): (Val<W>, Val<W>)| {
        row.write(first, 0, of_weight);
        row.write(first + 1, 0, of_bias);
    };
    Steps::new(Default::default, terms, add, finish)
}
