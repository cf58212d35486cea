//! The balanced schedule of sequences that have few queries, by lengths that only the device knows.
//! It is stream-K for attention, as in FlashMLA, but with no kernel that plans.
//!
//! The K/V tiles of all sequences are laid end to end, and that line is cut into equal *parts*. A
//! part has a block for each K/V head and tile of rows, so those read the same pages at the same
//! time. A sequence that a cut falls in leaves partial results, which [another
//! kernel](super::combine) combines. Each block finds its own part by a scan of the lengths.
//!
//! Where queries are packed, sequences with more of them are left out. One block
//! [lists](LongSequences) those for the launch that follows.

use warploom_runtime::lang::{
    Block, In, MAX_EXTENT, Merge, Out, Val, Var, Vars, Vector, block_coordinates, block_size,
    device, overlap_launch, require, set_grid, thread_index,
};

use super::mask::SequenceMask;
use super::repair::kv_tile_alignment;
use super::scheduler::{Partition, Share, WorkTile};
use super::sequences::{Sequence, Sequences, Side, last_at_most};
use crate::attention::Config;
use crate::attention::problem::Layer;

/// A sequence's prologue and epilogue take as long as so many more K/V tiles.
const PROLOGUE_STEPS: u32 = 2;
/// The fewest K/V tiles that are worth a part of their own.
const MIN_STEPS: u32 = 2;

/// What a balanced launch takes, beside the tensors of its results.
pub(super) struct Balance {
    /// For each part: the sequence that starts in it and is cut, and its pieces, or else no pieces.
    pub(super) cuts: Out<u32, 2>,
    /// The most queries that a sequence may have to be taken.
    pub(super) most_queries: Val<u32>,
    /// The list to write of the others, and how they are cut into tiles.
    pub(super) long: Option<(Out<u32, 2>, Partition)>,
}

/// The sequences that a balanced launch has left. The first row has their count and that of their
/// tiles, and each other row a sequence and the tiles before it.
pub(super) struct LongSequences(pub(super) In<u32, 2>);

impl LongSequences {
    pub(super) fn tiles(&self) -> Val<u32> {
        self.0.load([0, 1])
    }

    /// The sequence that has a tile, and which of its own tiles that is.
    pub(super) fn find(&self, tile: Val<u32>) -> [Val<u32>; 2] {
        let field = |entry: Val<u32>, column: u32| self.0.load((entry + 1, column));
        let entry = last_at_most(self.0.load([0, 0]), tile, &|entry| field(entry, 1));
        [field(entry, 0), tile - field(entry, 1)]
    }
}

/// Some sequences, and the steps of their mainloops.
#[derive(Clone, Copy, Default, Merge)]
struct Tally {
    sequences: Val<u32>,
    steps: Val<u32>,
    longest: Val<u32>,
}

impl Tally {
    fn of(is_counted: Val<bool>, steps: Val<u32>) -> Self {
        let steps = is_counted.select(steps, 0);
        Self {
            sequences: is_counted.cast(),
            steps,
            longest: steps,
        }
    }

    fn plus(self, other: Self) -> Self {
        Self {
            sequences: self.sequences + other.sequences,
            steps: self.steps + other.steps,
            longest: self.longest.max(other.longest),
        }
    }
}

/// How sequences lie on the line.
#[derive(Clone, Copy)]
struct Line {
    part: Val<u32>,
    /// Sequences that are nearly alike are all given the same `stride`, which suits a part's length.
    /// Few or none are then cut.
    is_even: Val<bool>,
    stride: Val<u32>,
}

impl Line {
    fn new(all: Tally, parts: Val<u32>) -> Self {
        let ideal = (all.steps + all.sequences * PROLOGUE_STEPS).div_ceil(parts);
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
            is_even,
            stride: pieces * piece,
        }
    }

    fn length_of(&self, some: Tally) -> Val<u32> {
        let packed = some.steps + some.sequences * PROLOGUE_STEPS;
        self.is_even.select(some.sequences * self.stride, packed)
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

    /// The consecutive sequences that fall to this thread in a scan.
    fn own_run(&self) -> [Val<u32>; 2] {
        let count = self.sequences.count();
        let each = count.div_ceil(block_size());
        [0, 1].map(|next| ((thread_index() + next) * each).min(count))
    }

    /// The sum of the tallies before this thread's run, and that of all.
    #[device]
    fn scan(&self, tally: &dyn Fn(Sequence) -> Tally) -> [Tally; 2] {
        let [first, end] = self.own_run();
        let own = Vars::new(Tally::default());
        for index in first..end {
            own = own.get().plus(tally(self.sequences.get(index)));
        }
        let scan = Block::whole().scan(own.get(), Tally::default(), Tally::plus);
        [scan.exclusive, scan.total]
    }

    /// Has the block write the list of [`LongSequences`].
    #[device]
    fn list_long(&self, list: &Out<u32, 2>, partition: Partition) {
        let tally = |sequence: Sequence| {
            let queries = sequence.queries.len;
            let tiles = (queries * partition.rows_per_token).div_ceil(partition.block_m);
            Tally::of(queries > self.most_queries, tiles)
        };
        let [before, all] = self.scan(&tally);
        let write = |row: Val<u32>, fields| list.store_vector((row, 0), Vector::<u32, 2>(fields));
        if thread_index() == 0 {
            write(0.into(), [all.sequences, all.steps]);
        }
        let [first, end] = self.own_run();
        let before = Vars::new(before);
        for index in first..end {
            let own = tally(self.sequences.get(index));
            if own.sequences != 0 {
                write(before.get().sequences + 1, [index, before.get().steps]);
            }
            before = before.get().plus(own);
        }
    }
}

/// Gives a block the pieces of its part.
#[derive(Clone, Copy)]
pub(super) struct BalancedScheduler<'a> {
    batch: Batch<'a>,
    partition: Partition,
    cuts: &'a Out<u32, 2>,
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
    /// The length of the whole line.
    total: Val<u32>,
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
            long,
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
        if let Some((list, long)) = long {
            // The last part is the shortest.
            if block == blocks_per_part * parts - 1 {
                batch.list_long(list, *long);
            }
        }
        let start = (!layer.is_batch_invariant).then(|| {
            let [before, all] = batch.scan(&|sequence| batch.tally(sequence));
            let line = Line::new(all, parts);
            let [first, _] = batch.own_run();
            let at = line.length_of(before);
            let own = (at <= part * line.part).select_parts([first, at], [0.into(); 2]);
            let latest = |a: [Val<u32>; 2], b: [Val<u32>; 2]| [a[0].max(b[0]), a[1].max(b[1])];
            let [sequence, at] = Block::whole().commutative().reduce(own, latest);
            Start {
                line,
                total: line.length_of(all),
                sequence,
                at,
            }
        });
        Self {
            batch,
            partition,
            cuts,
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
            total,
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
        let start = part * line.part;
        let end = (start + line.part).min(total);
        let note_cut = |fields| {
            if self.within_part == 0 && thread_index() == 0 {
                self.cuts.store_vector((part, 0), Vector::<u32, 2>(fields));
            }
        };
        note_cut([0.into(); 2]);

        let index = Var::new(sequence);
        let next = Var::new(at);
        while next < end && index < batch.sequences.count() {
            let sequence = batch.sequences.get(index.get());
            let tally = batch.tally(sequence);
            let at = next.get();
            next += line.length_of(tally);
            index += 1;

            let steps = [start.max(at) - at, (end - at).min(tally.steps)];
            let is_first = at >= start && tally.sequences != 0;
            let is_whole = is_first && steps[1] == tally.steps;
            if is_first && !is_whole {
                let last_part = (at + tally.steps - 1) / line.part;
                note_cut([sequence.index, last_part - part + 1]);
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
