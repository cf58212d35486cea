//! A benchmark's paged cache, whose sequences may have different lengths.

use anyhow::{Result, ensure};
use fastrand::Rng;
use warploom::lang::ir::Type;

use crate::problem::{Fill, Tensors};

/// The most entries of a table, which the host holds.
const MAX_ENTRIES: usize = 1 << 26;

pub(super) struct Pages {
    /// The tokens of each.
    pub(super) size: usize,
    /// The queries and the keys of each sequence.
    pub(super) lengths: Vec<[usize; 2]>,
    /// Where each sequence's queries start, and the last one's end, if they are packed.
    pub(super) offsets: Option<Vec<usize>>,
    pub(super) count: usize,
    /// `[sequences, width]`.
    table: Vec<f64>,
    width: usize,
}

/// What the flags say of them.
pub(super) struct Layout {
    pub(super) size: usize,
    pub(super) sequences: usize,
    pub(super) queries: usize,
    /// Of the shortest sequence, and of the longest.
    pub(super) keys: [usize; 2],
    /// The keys that a row of the table has room for.
    pub(super) capacity: usize,
    /// The tokens of one more sequence, the last, all of which are new.
    pub(super) chunk: Option<usize>,
}

impl Pages {
    pub(super) fn new(layout: Layout) -> Result<Self> {
        let Layout {
            size,
            sequences,
            queries,
            keys: [fewest, most],
            capacity,
            chunk,
        } = layout;
        ensure!(size > 0, "a page must have a token");
        ensure!(
            (1..=most).contains(&fewest) && most <= capacity,
            "--min-kv-len, --kv-len and --capacity are {fewest}, {most} and {capacity}, and must rise from 1"
        );
        let width = capacity.max(chunk.unwrap_or(0)).div_ceil(size);
        ensure!(
            width.saturating_mul(sequences.saturating_add(1)) <= MAX_ENTRIES,
            "{sequences} sequences of {width} pages are too many"
        );

        let rng = &mut Rng::with_seed(0);
        let share = |index: usize| index as f64 / (sequences - 1).max(1) as f64;
        let keys = |index| (most as f64 * (fewest as f64 / most as f64).powf(share(index))).round();
        let mut lengths =
            Vec::from_iter((0..sequences).map(|index| [queries, keys(index) as usize]));
        rng.shuffle(&mut lengths);
        lengths.extend(chunk.map(|tokens| [tokens; 2]));

        let count = lengths.iter().map(|[_, keys]| keys.div_ceil(size)).sum();
        let mut free = Vec::from_iter(0..count);
        rng.shuffle(&mut free);
        let mut table = vec![f64::from(u32::MAX); lengths.len() * width];
        for (row, [_, keys]) in table.chunks_mut(width).zip(&lengths) {
            row[..keys.div_ceil(size)].fill_with(|| free.pop().unwrap_or(0) as f64);
        }
        let ends = lengths.iter().scan(0, |end: &mut usize, [queries, _]| {
            *end = end.saturating_add(*queries);
            Some(*end)
        });
        let offsets = chunk.map(|_| [0].into_iter().chain(ends).collect());
        Ok(Self {
            size,
            lengths,
            offsets,
            count,
            table,
            width,
        })
    }

    /// Whether all sequences are alike, so that a dense problem is the same work.
    pub(super) fn is_even(&self) -> bool {
        self.offsets.is_none()
            && self
                .lengths
                .iter()
                .all(|&lengths| lengths == self.lengths[0])
    }

    /// Which of all the cache's tokens a sequence's key is.
    pub(super) fn slot(&self, sequence: usize, key: usize) -> usize {
        self.table[sequence * self.width + key / self.size] as usize * self.size + key % self.size
    }

    /// Adds the table, the lengths and any offsets.
    pub(super) fn add_inputs(&self, tensors: Tensors) -> Tensors {
        let sequences = self.lengths.len();
        let lengths = self.lengths.iter().map(|&[_, keys]| keys as f64).collect();
        let offsets = self
            .offsets
            .iter()
            .flatten()
            .map(|&offset| offset as f64)
            .collect();
        tensors
            .input(
                Type::U32,
                &[sequences, self.width],
                Fill::Listed(self.table.clone()),
            )
            .input(Type::U32, &[sequences], Fill::Listed(lengths))
            .input_if(
                self.offsets.is_some(),
                Type::U32,
                &[sequences + 1],
                Fill::Listed(offsets),
            )
    }
}
