//! The balanced schedule of sequences that have few queries, by lengths that only the device knows.
//! It is stream-K for attention, as in FlashMLA, but with no kernel that plans.
//!
//! The K/V tiles of all sequences are laid end to end, and that line is cut into equal *parts*. A
//! part has a block for each K/V head and tile of rows, so those read the same pages at the same
//! time. A sequence that a cut falls in leaves partial results, which [another
//! kernel](super::combine) combines. Each block finds its own part by a scan of the lengths.
//!
//! Where queries are packed, sequences with more of them are left out. Those are
//! [listed](super::long_sequences) for another launch.

use warploom_runtime::lang::{
    Block, InOut, MAX_EXTENT, Merge, Out, Val, Var, Vars, Vector, block_coordinates, block_size,
    device, overlap_launch, require, set_grid, sync_block, thread_index,
};

use super::mask::SequenceMask;
use super::repair::kv_tile_alignment;
use super::sequences::{Sequence, Sequences, Side};
use super::work_tile::{Partition, Share, WorkTile};
use crate::attention::Config;
use crate::attention::layer::Layer;

/// A sequence's prologue and epilogue take as long as so many more K/V tiles.
const PROLOGUE_STEPS: u32 = 2;
/// The fewest K/V tiles that are worth a part of their own.
const MIN_STEPS: u32 = 2;

/// What a balanced launch takes, beside the tensors of its results.
pub(super) struct Balance {
    /// For each part: the sequence that its end cuts, that one's pieces, and its first part. Without
    /// such a sequence there are no pieces.
    pub(super) cuts: Out<u32, 2>,
    /// The most queries that a sequence may have to be taken.
    pub(super) most_queries: Val<u32>,
    /// Room for three words of the schedule, in a block whose producers and consumers have no registers
    /// to keep them in.
    pub(super) stash: Option<InOut<u32>>,
}

/// Some sequences, and their tiles.
#[derive(Clone, Copy, Default, Merge)]
pub(super) struct Tally {
    pub(super) sequences: Val<u32>,
    pub(super) tiles: Val<u32>,
    longest: Val<u32>,
}

/// The consecutive ones of so many sequences that fall to this thread in a [`scan`].
pub(super) fn own_run(count: Val<u32>) -> [Val<u32>; 2] {
    let each = count.div_ceil(block_size());
    [0, 1].map(|next| ((thread_index() + next) * each).min(count))
}

/// The sum of the tallies of the sequences before this thread's, and that of all.
#[device]
pub(super) fn scan(count: Val<u32>, tally: &dyn Fn(Val<u32>) -> Tally) -> [Tally; 2] {
    let [first, end] = own_run(count);
    let own = Vars::new(Tally::default());
    for index in first..end {
        own = own.get().plus(tally(index));
    }
    let scan = Block::whole().scan(own.get(), Tally::default(), Tally::plus);
    [scan.exclusive, scan.total]
}

impl Tally {
    pub(super) fn of(is_counted: Val<bool>, tiles: Val<u32>) -> Self {
        let tiles = is_counted.select(tiles, 0);
        Self {
            sequences: is_counted.cast(),
            tiles,
            longest: tiles,
        }
    }

    pub(super) fn plus(self, other: Self) -> Self {
        Self {
            sequences: self.sequences + other.sequences,
            tiles: self.tiles + other.tiles,
            longest: self.longest.max(other.longest),
        }
    }
}

/// How sequences lie on the line.
#[derive(Clone, Copy)]
struct Line {
    part: Val<u32>,
    /// Sequences that are nearly alike are all given this length, which suits a part's, so that few or
    /// none are cut. For others it is 0.
    stride: Val<u32>,
}

impl Line {
    fn new(all: Tally, parts: Val<u32>) -> Self {
        let ideal = (all.tiles + all.sequences * PROLOGUE_STEPS).div_ceil(parts);
        let ideal = ideal.max(MIN_STEPS + PROLOGUE_STEPS);

        let sequences_per_part = all.sequences.div_ceil(parts).max(1);
        let pieces = (parts / all.sequences.max(1))
            .min(all.longest / MIN_STEPS)
            .max(1);
        let piece = all.longest.div_ceil(pieces).max(1);
        // Elsewhere the cuts give nearly every part one more prologue.
        let even = sequences_per_part * (piece + PROLOGUE_STEPS);
        let is_even = even.le(ideal + ideal / 16 + PROLOGUE_STEPS);
        Self {
            part: is_even.select(sequences_per_part * piece, ideal),
            stride: is_even.select(pieces * piece, 0),
        }
    }

    fn length_of(&self, some: Tally) -> Val<u32> {
        let packed = some.tiles + some.sequences * PROLOGUE_STEPS;
        self.stride
            .eq(0)
            .select(packed, some.sequences * self.stride)
    }
}

/// The sequences that a block looks at.
#[derive(Clone, Copy)]
struct Batch<'a> {
    sequences: &'a Sequences<'a>,
    layer: &'a Layer,
    config: Config,
    most_queries: Val<u32>,
}

impl Batch<'_> {
    /// One sequence's, which is empty unless the launch takes it.
    fn tally(&self, sequence: Sequence) -> Tally {
        let Self { layer, config, .. } = *self;
        let queries = sequence.queries.len;
        let alignment = kv_tile_alignment(layer, self.sequences.flags, config);
        let all_queries = [0.into(), queries.max(1) - 1];
        let kv_tiles =
            SequenceMask::new(layer, sequence).kv_tiles(all_queries, config.tile[1], alignment);
        Tally::of(
            queries.ne(0) & queries.le(self.most_queries),
            kv_tiles.count,
        )
    }
}

/// Gives a block the pieces of its part.
#[derive(Clone, Copy)]
pub(super) struct BalancedScheduler<'a> {
    batch: Batch<'a>,
    partition: Partition,
    balance: &'a Balance,
    /// `None` if no sequence may be cut, and each is a part.
    start: Option<Start>,
    part: Val<u32>,
    /// This block's index among those of its part.
    within_part: Val<u32>,
}

/// A sequence that starts no later than a block's part does, and where on the line.
#[derive(Clone, Copy)]
struct Start {
    line: Line,
    /// Where the part ends.
    end: Val<u32>,
    sequence: Val<u32>,
    at: Val<u32>,
}

impl<'a> BalancedScheduler<'a> {
    /// This sets the grid, and waits for the kernel before. The whole block must call it.
    #[device]
    pub(super) fn new(
        sequences: &'a Sequences<'a>,
        layer: &'a Layer,
        config: Config,
        balance: &'a Balance,
    ) -> Self {
        let partition = Partition::forward(layer, config);
        let Balance {
            cuts,
            most_queries,
            stash,
        } = balance;
        let batch = Batch {
            sequences,
            layer,
            config,
            most_queries: *most_queries,
        };
        let row_tiles = (*most_queries * partition.rows_per_token).div_ceil(partition.block_m);
        let parts = if layer.is_batch_invariant {
            sequences.count()
        } else {
            cuts.shape()[0]
        }
        .max(1);
        let blocks_per_part = (row_tiles * partition.heads as u32).max(1);
        let steps = sequences.capacity(Side::Keys) / config.tile[1] + 2 + PROLOGUE_STEPS;
        let total = sequences.count().cast::<u64>() * steps.max(blocks_per_part).cast::<u64>();
        let limit = u64::from(MAX_EXTENT / 2);
        require(
            total <= limit,
            "the batch may have {} tiles, and the limit is {}",
            &[&total, &limit],
        );
        set_grid([blocks_per_part * parts]);
        let [block] = block_coordinates();
        let part = block / blocks_per_part;

        // SAFETY: no thread has touched global memory yet.
        unsafe { overlap_launch() };
        let start = (!layer.is_batch_invariant).then(|| {
            let [before, all] = scan(sequences.count(), &|index| {
                batch.tally(sequences.get(index))
            });
            let line = Line::new(all, parts);
            let [first, _] = own_run(sequences.count());
            let at = line.length_of(before);
            let own = (at <= part * line.part).select_parts([first, at], [0.into(); 2]);
            let latest = |a: [Val<u32>; 2], b: [Val<u32>; 2]| [a[0].max(b[0]), a[1].max(b[1])];
            let [sequence, at] = Block::whole().commutative().reduce(own, latest);
            let end = ((part + 1) * line.part).min(line.length_of(all));
            if let Some(stash) = stash {
                if thread_index() == 0 {
                    stash.store_vector(0, Vector([line.part, line.stride, end]));
                }
                sync_block();
            }
            Start {
                line,
                end,
                sequence,
                at,
            }
        });
        Self {
            batch,
            partition,
            balance,
            start,
            part,
            within_part: block % blocks_per_part,
        }
    }

    #[device]
    fn visit(&self, sequence: Sequence, share: Share, body: &dyn Fn(WorkTile)) {
        let heads = self.partition.heads as u32;
        let work =
            self.partition
                .tile(sequence, self.within_part % heads, self.within_part / heads);
        if work.tokens[0] < sequence.queries.len {
            body(WorkTile { share, ..work });
        }
    }

    #[device]
    pub(super) fn visit_all(&self, body: &dyn Fn(WorkTile)) {
        let Self { batch, part, .. } = *self;
        let Some(Start {
            line,
            end,
            sequence,
            at,
        }) = self.start
        else {
            let sequence = batch.sequences.get(part);
            if batch.tally(sequence).sequences != 0 {
                self.visit(sequence, Share::All, body);
            }
            return;
        };
        let line_and_end = || match &self.balance.stash {
            Some(stash) => {
                let [part, stride, end] = stash.load_vector(0).0;
                (Line { part, stride }, end)
            }
            None => (line, end),
        };
        let note_cut = |fields| {
            if self.within_part == 0 && thread_index() == 0 {
                self.balance
                    .cuts
                    .store_vector((part, 0), Vector::<u32, 3>(fields));
            }
        };
        note_cut([0.into(); 3]);

        let index = Var::new(sequence);
        let next = Var::new(at);
        while next < line_and_end().1 && index < batch.sequences.count() {
            let (line, end) = line_and_end();
            let start = part * line.part;
            let sequence = batch.sequences.get(index.get());
            let tally = batch.tally(sequence);
            let at = next.get();
            next += line.length_of(tally);
            index += 1;

            let steps = [start.max(at) - at, (end - at).min(tally.tiles)];
            let is_first = at >= start && tally.sequences != 0;
            let is_whole = is_first && steps[1] == tally.tiles;
            if steps[1] < tally.tiles {
                let [first_part, last_part] = [at, at + tally.tiles - 1].map(|at| at / line.part);
                note_cut([sequence.index, last_part - first_part + 1, first_part]);
            }
            if is_first || steps[0] < steps[1] {
                let slot = 2 * part + is_first.cast::<u32>();
                self.visit(
                    sequence,
                    Share::Piece {
                        steps,
                        slot,
                        is_whole,
                    },
                    body,
                );
            }
        }
    }
}
