//! The two statistics of each query that the preprocess leaves for the backward pass: `LSE · log₂e`
//! and D, which FlashAttention calls `softmax_lse_log2` and `dsoftmax_sum`.
//!
//! They are `[batch, heads, lines, 2 · STATS_LINE]`. A *line* has `LSE · log₂e` for eight queries
//! and then their D, so one TMA load brings both. Each varlen sequence starts a line.
//!
//! Two special cases are encoded in the first statistic:
//! - For a query that sees no key it is `f32::MAX`, so that its P is zero.
//! - A [large](super::scores::is_large) LSE has too few bits for P. The kernels subtract it from
//!   the scores themselves, and the statistic is only what its rounding lost. The statistic's last
//!   bit says whether its line may have such a query.

use warploom_runtime::lang::{Access, Val, View, Window};

use super::sequences::{Sequence, TokenRange, bounded};
use crate::attention::batch::BatchFlags;

/// The queries of a line.
pub(in crate::attention) const STATS_LINE: u32 = 8;
/// The first statistic of a query that sees no key.
pub(super) const FULLY_MASKED: f32 = f32::MAX;

/// The statistics of a batch.
pub(super) struct BackwardStats<A> {
    tensor: View<f32, 4, A>,
    is_varlen: bool,
}

impl<A: Access> BackwardStats<A> {
    pub(super) fn new(tensor: View<f32, 4, A>, flags: BatchFlags) -> Self {
        Self {
            tensor: tensor.with_extent(3, 2 * STATS_LINE).with_aligned_rows(16),
            is_varlen: flags.varlen_q,
        }
    }

    /// A sequence's range of lines, and the matrix of one head's lines that it is in.
    fn head_lines(&self, sequence: &Sequence, head: Val<u32>) -> (TokenRange, View<f32, 2, A>) {
        let TokenRange { batch, start, len } = sequence.queries;
        let start = if self.is_varlen {
            bounded(start / STATS_LINE + sequence.index)
        } else {
            start
        };
        let lines = TokenRange {
            batch,
            start,
            len: len.div_ceil(STATS_LINE),
        };
        (
            lines,
            self.tensor
                .transform(|layout| layout.freeze(1, head).freeze(0, batch)),
        )
    }

    /// So many lines, from that of a sequence's `first` query.
    pub(super) fn lines(
        &self,
        sequence: &Sequence,
        head: Val<u32>,
        first: Val<u32>,
        count: u32,
    ) -> Window<f32, A> {
        let (lines, matrix) = self.head_lines(sequence, head);
        lines.window(&matrix, first / STATS_LINE, [count, 2 * STATS_LINE])
    }

    /// `LSE · log₂e` and D, of one of a sequence's queries.
    pub(super) fn of_query(
        &self,
        sequence: &Sequence,
        head: Val<u32>,
        query: Val<u32>,
    ) -> [Val<f32>; 2] {
        let (lines, matrix) = self.head_lines(sequence, head);
        as_columns(&matrix).map(|column| column.load((lines.start * STATS_LINE + query, 0)))
    }

    /// A column of `LSE · log₂e` and one of D, for so many queries from a sequence's `first`.
    pub(super) fn columns(
        &self,
        sequence: &Sequence,
        head: Val<u32>,
        first: Val<u32>,
        count: u32,
    ) -> [Window<f32, A>; 2] {
        let (lines, matrix) = self.head_lines(sequence, head);
        as_columns(&matrix).map(|column| {
            let queries = TokenRange {
                start: lines.start * STATS_LINE,
                len: lines.len * STATS_LINE,
                ..lines
            };
            queries.window(&column, first, [count, 1])
        })
    }
}

/// A matrix of lines as a column of `LSE · log₂e` and one of D, with a row for each query.
pub(super) fn as_columns<A: Access>(lines: &View<f32, 2, A>) -> [View<f32, 2, A>; 2] {
    [0, STATS_LINE].map(|start| {
        lines.transform(|layout| layout.slice(1, start, STATS_LINE).merge(0..2).insert(1))
    })
}

/// The first statistic, with the bit that [`may_have_large_lse`] reads.
pub(super) fn with_large_lse_bit(lse_log2: Val<f32>, has_large_lse: Val<bool>) -> Val<f32> {
    (lse_log2.bitcast::<u32>() & !1 | has_large_lse.cast::<u32>()).bitcast()
}

/// Whether the line of this first statistic may have a query with a large LSE.
pub(super) fn may_have_large_lse(lse_log2: Val<f32>) -> Val<bool> {
    (lse_log2.bitcast::<u32>() & 1).ne(0)
}

/// Whether the query of this first statistic sees no key.
pub(super) fn is_fully_masked(lse_log2: Val<f32>) -> Val<bool> {
    lse_log2.gt(FULLY_MASKED / 2.0)
}
