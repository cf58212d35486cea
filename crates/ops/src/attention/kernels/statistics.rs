//! The small kernels on either side of the backward pass, and the statistics that the first leaves for it.
//!
//! Each query has two: its log-sum-exp in units of ln 2, and the mean of its probabilities' gradients, which is the
//! product of its output and that output's gradient. They are `[batch, heads, lines, 2 · LINE]`: a line has the first of
//! eight queries and then their second. Each sequence starts a line, so that TMA can load its statistics.

use std::f32::consts::LOG2_E;

use warploom_runtime::lang::{
    Access, Dim, Distribution, Half, In, Out, Tile, Val, View, Window, block_size, kernel, overlap_launch, unroll,
};

use super::sequences::{Sequence, Side, Span, bounded, by_token};
use super::work::{Cut, Work};
use super::{declared, stored};
use crate::attention::batch::{DeviceBatch, Form};
use crate::attention::problem::Layer;

/// The queries of a line.
pub(in crate::attention) const LINE: u32 = 8;
/// The queries of a block.
const ROWS: u32 = 64;

/// The statistics of a batch.
pub(super) struct Statistics<A>(View<f32, 4, A>, Form);

impl<A: Access> Statistics<A> {
    pub(super) fn new(tensor: View<f32, 4, A>, form: Form) -> Self {
        Self(tensor.with_extent(3, 2 * LINE).with_aligned_rows(16), form)
    }

    /// The lines of a sequence, and the matrix of one head's lines.
    fn of(&self, sequence: &Sequence, head: Val<u32>) -> (Span, View<f32, 2, A>) {
        let Span { batch, start, len } = sequence.queries;
        let start = if self.1.packed_queries { bounded(start / LINE + sequence.index) } else { start };
        (
            Span { batch, start, len: len.div_ceil(LINE) },
            self.0.transform(|layout| layout.freeze(1, head).freeze(0, batch)),
        )
    }

    /// So many lines, from that of a sequence's `first` query.
    pub(super) fn lines(&self, sequence: &Sequence, [head, first]: [Val<u32>; 2], lines: u32) -> Window<f32, A> {
        let (span, matrix) = self.of(sequence, head);
        span.window(&matrix, first / LINE, [lines, 2 * LINE])
    }

    /// A column of each statistic, for so many queries from a sequence's `first`.
    pub(super) fn columns(&self, sequence: &Sequence, [head, first]: [Val<u32>; 2], rows: u32) -> [Window<f32, A>; 2] {
        let (span, matrix) = self.of(sequence, head);
        columns(&matrix).map(|column| {
            Span { start: span.start * LINE, len: span.len * LINE, ..span }.window(&column, first, [rows, 1])
        })
    }
}

/// Each statistic of some lines, as a column of their queries.
pub(super) fn columns<A: Access>(lines: &View<f32, 2, A>) -> [View<f32, 2, A>; 2] {
    [0, 1].map(|statistic| lines.transform(|layout| layout.slice(1, statistic * LINE, LINE).merge(0..2).insert(1)))
}

fn cut(layer: &Layer) -> Cut {
    Cut { side: Side::Queries, heads: layer.heads as u32, spread: 1, rows: ROWS }
}

/// Writes the statistics. If it `clears`, it also zeroes the `sums` of the queries' gradients.
#[kernel]
pub(in crate::attention) fn attention_statistics<T: Half>(
    batch: DeviceBatch<T>,
    out: In<T, 4>,
    d_out: In<T, 4>,
    log_sum_exp: In<f32, 3>,
    statistics: Out<f32, 4>,
    sums: Out<f32, 4>,
    #[constant] layer: &Layer,
    #[constant] form: Form,
    #[constant] clears: bool,
) {
    let (sequences, statistics) = (batch.sequences(form), Statistics::new(statistics, form));
    let outputs = [out, d_out].map(|tensor| declared(tensor, [layer.heads, layer.sizes[1]], form.aligned_inputs));
    let sums = clears.then(|| declared(sums, [layer.heads, layer.sizes[0]], true));
    let spread = Distribution::coalesced([ROWS, stored(layer.sizes[1])], block_size(), 8);
    let work = Work::streaming(&sequences, cut(layer));

    // SAFETY: no thread has touched global memory yet.
    unsafe { overlap_launch() };
    for item in work {
        let (queries, at) = (item.sequence.queries, [item.head, item.first]);
        let [out, d_out] =
            outputs.each_ref().map(|tensor| queries.of(tensor, at, spread.shape()).load(&spread).cast::<f32>());
        let logarithms = queries.of(&by_token(&log_sum_exp), at, [ROWS, 1]).load(&spread.reduced(Dim::Columns));
        // With +∞ in its place, a query that sees nothing has probabilities of zero.
        let shifts =
            logarithms.map(|logarithm| (logarithm == f32::NEG_INFINITY).select(f32::INFINITY, logarithm * LOG2_E));
        for (window, tile) in
            unroll(statistics.columns(&item.sequence, at, ROWS).iter().zip([shifts, (out * d_out).sum(Dim::Columns)]))
        {
            window.store(&tile);
        }
        if let Some(sums) = &sums {
            let spread = Distribution::coalesced([ROWS, stored(layer.sizes[0])], block_size(), 4);
            queries.of(sums, at, spread.shape()).store(&Tile::filled(&spread, 0.0));
        }
    }
}

/// Scales and rounds the `sums` of the queries' gradients.
#[kernel]
pub(in crate::attention) fn attention_round<T: Half>(
    batch: DeviceBatch<T>,
    sums: In<f32, 4>,
    dq: Out<T, 4>,
    #[constant] layer: &Layer,
    #[constant] form: Form,
) {
    let (sequences, shape) = (batch.sequences(form), [layer.heads, layer.sizes[0]]);
    let (sums, dq) = (declared(sums, shape, true), declared(dq, shape, form.aligned_outputs));
    let spread = Distribution::coalesced([ROWS, stored(layer.sizes[0])], block_size(), 4);
    let work = Work::streaming(&sequences, cut(layer));

    // SAFETY: no thread has touched global memory yet.
    unsafe { overlap_launch() };
    for item in work {
        let (queries, at) = (item.sequence.queries, [item.head, item.first]);
        let sums = queries.of(&sums, at, spread.shape()).load(&spread);
        queries.of(&dq, at, spread.shape()).store(&(sums * layer.scale).cast());
    }
}
