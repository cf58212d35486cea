//! The sequences of a mixed batch that a [balanced](super::balance) launch leaves, since they have
//! too many queries. A spare block of the [combine](super::combine) lists them for the launch that
//! follows, whose blocks then meet no empty tile.

use warploom_runtime::lang::{In, Out, Val, Vars, Vector, device, thread_index};

use super::balance::{Tally, own_run, scan};
use super::sequences::{bounded, last_at_most};
use super::work_tile::Partition;

/// The first row has their count and that of their tiles, and each other row a sequence and the tiles
/// before it.
pub(super) struct LongSequences(pub(super) In<u32, 2>);

impl LongSequences {
    /// Has the block write the list, of the sequences with more than so many queries.
    #[device]
    pub(super) fn write(
        list: &Out<u32, 2>,
        offsets: &In<u32>,
        most_queries: Val<u32>,
        partition: Partition,
    ) {
        let count = bounded(offsets.len().max(1) - 1);
        let tally = |index: Val<u32>| {
            let end = bounded(offsets[index + 1]);
            let queries = end - offsets[index].min(end);
            let tiles = (queries * partition.rows_per_token).div_ceil(partition.block_m);
            Tally::of(queries > most_queries, tiles)
        };
        let [before, all] = scan(count, &tally);
        let write = |row: Val<u32>, fields| list.store_vector((row, 0), Vector::<u32, 2>(fields));
        if thread_index() == 0 {
            write(0.into(), [all.sequences, all.tiles]);
        }
        let [first, end] = own_run(count);
        let before = Vars::new(before);
        for index in first..end {
            let own = tally(index);
            if own.sequences != 0 {
                write(before.get().sequences + 1, [index, before.get().tiles]);
            }
            before = before.get().plus(own);
        }
    }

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
