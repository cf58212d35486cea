//! The tile scheduler: which block works on which tile of which head, and in what order.
//!
//! The heads of all sequences are taken in raster groups, so that what a group streams stays in the
//! L2 cache. Within a group the tiles are sorted by their cost, as in FlashAttention-3's
//! longest-processing-time-first schedule.
//!
//! Persistent blocks share no atomic counter. Their loads come out even all the same, if a group
//! lasts a few waves: odd waves are assigned to the blocks in reverse, and the groups are sorted up
//! and down in turn, ending with the cheapest tiles.

use warploom_runtime::lang::{
    DeviceIterator, MAX_EXTENT, Val, Var, Vars, block_coordinates, range, require, resident_blocks,
    set_grid, sync_warp, when,
};

use super::long_sequences::LongSequences;
use super::sequences::{Sequences, Side, last_at_most};
use super::work_tile::{Partition, Share, WorkTile};
use crate::attention::Config;
use crate::attention::layer::Layer;

/// A loop over it has the tiles that fall to this block.
#[derive(Clone, Copy)]
pub(super) struct TileScheduler<'a> {
    sequences: &'a Sequences<'a>,
    partition: Partition,
    is_persistent: bool,
    /// The sequences times the heads. Varlen sequences count as one.
    batch_heads: Val<u32>,
    tiles_per_head: Val<u32>,
    heads_per_group: Val<u32>,
    blocks: Val<u32>,
    splits: Val<u32>,
    /// The only varlen sequences that it has, if not all.
    long: Option<&'a LongSequences>,
}

impl<'a> TileScheduler<'a> {
    /// A block for each tile, for a kernel with no mainloop. This sets the grid.
    pub(super) fn single_tile(sequences: &'a Sequences<'a>, partition: Partition) -> Self {
        let scheduler = Self::ungrouped(sequences, partition);
        set_grid([scheduler.blocks]);
        scheduler
    }

    /// For a kernel with a mainloop, whose blocks are persistent on Hopper. This sets the grid,
    /// whose second axis is the `splits` of the keys.
    pub(super) fn new(
        sequences: &'a Sequences<'a>,
        partition: Partition,
        layer: &Layer,
        config: Config,
        splits: Val<u32>,
    ) -> Self {
        let all = Self::ungrouped(sequences, partition);
        let is_varlen = sequences.offsets(partition.side).is_some();
        let costs_differ = layer.mask.left.is_some()
            || layer.mask.right.is_some()
            || is_varlen
            || sequences.flags.has_block_mask;
        let waves = if costs_differ { config.raster_waves } else { 0 };

        // A raster group is made of whole K/V heads: the fewest that last so many waves, and then
        // evened out.
        let heads_per_kv = partition.heads_per_kv;
        let tiles_per_sequence = if is_varlen {
            all.tiles_per_head / sequences.count().max(1)
        } else {
            all.tiles_per_head
        };
        let fewest_kv_heads = (resident_blocks() * waves)
            .div_ceil(tiles_per_sequence.max(1) * heads_per_kv)
            .max(1);
        let kv_heads = all.batch_heads.div_ceil(heads_per_kv);
        let groups = (kv_heads / fewest_kv_heads).max(1);
        let heads_per_group = (kv_heads.div_ceil(groups) * heads_per_kv)
            .min(all.batch_heads)
            .max(1);

        let is_persistent = config.is_hopper();
        let blocks = if is_persistent {
            all.blocks.min(resident_blocks())
        } else {
            all.blocks
        };
        set_grid([blocks, splits]);
        Self {
            heads_per_group,
            is_persistent,
            blocks,
            splits,
            ..all
        }
    }

    /// For only the listed sequences, if there is a list.
    pub(super) fn only(self, long: Option<&'a LongSequences>) -> Self {
        Self { long, ..self }
    }

    /// One raster group, and a block for each tile.
    fn ungrouped(sequences: &'a Sequences<'a>, partition: Partition) -> Self {
        let Partition {
            side,
            heads,
            rows_per_token,
            block_m,
            ..
        } = partition;
        let tokens = sequences.capacity(side);
        let count = sequences.count();
        let (batch, tiles_per_head) = match sequences.offsets(side) {
            // An upper bound, since each sequence starts a tile of its own.
            Some(_) => (count.min(1), tokens * rows_per_token / block_m + count),
            None => (count, (tokens * rows_per_token).div_ceil(block_m)),
        };
        let batch_heads = batch.cast::<u64>() * heads as u64;
        let tiles = batch_heads.min(1 << 32) * tiles_per_head.cast::<u64>();
        let limit = u64::from(MAX_EXTENT / 2);
        require(
            tiles.le(limit),
            "the batch has {} tiles, and the limit is {}",
            &[&tiles, &limit],
        );
        let batch_heads = batch_heads.min(limit).cast::<u32>();
        let blocks = tiles.min(limit).cast();
        let heads_per_group = batch_heads.max(1);
        Self {
            sequences,
            partition,
            is_persistent: false,
            batch_heads,
            tiles_per_head,
            heads_per_group,
            blocks,
            splits: 1.into(),
            long: None,
        }
    }

    /// The head, counted over all sequences, and the tile of it, at an index of the schedule.
    fn decode(&self, index: Val<u32>) -> [Val<u32>; 2] {
        let Self {
            batch_heads,
            heads_per_group,
            ..
        } = *self;
        let tiles = self.tiles_per_head.max(1);
        if self.long.is_some() {
            // One raster group, since to make more would take divisions on the device.
            let heads = self.partition.heads as u32;
            return [index % heads, tiles - 1 - index / heads];
        }
        let tiles_per_group = (heads_per_group * tiles).max(1);
        let group = index / tiles_per_group;
        let within = index % tiles_per_group;

        // Only the last group may be smaller. Both divisors are known to the host, which turns them
        // into multiplications.
        let is_full = group.lt(batch_heads / heads_per_group);
        let heads_of_last = (batch_heads % heads_per_group).max(1);
        let head = group * heads_per_group
            + is_full.select(within % heads_per_group, within % heads_of_last);
        let rank = is_full.select(within / heads_per_group, within / heads_of_last);

        let is_longest_first = if self.is_persistent {
            let groups_left = batch_heads.div_ceil(heads_per_group) - group;
            (groups_left % 2).eq(1)
        } else {
            true.into()
        };
        // Under a causal mask the last queries cost most, and the first keys.
        let is_from_last = is_longest_first.eq(self.partition.side == Side::Queries);
        [head, is_from_last.select(tiles - 1 - rank, rank)]
    }

    /// The varlen sequence that has this tile, and which of its own tiles that is, by a binary
    /// search of the offsets.
    fn find_sequence(&self, tile: Val<u32>) -> Option<[Val<u32>; 2]> {
        let Partition {
            side,
            rows_per_token,
            block_m,
            ..
        } = self.partition;
        let offsets = self.sequences.offsets(side)?;
        if let Some(long) = self.long {
            return Some(long.find(tile));
        }
        let first_tile =
            |sequence: Val<u32>| offsets.load(sequence) * rows_per_token / block_m + sequence;
        let sequence = last_at_most(self.sequences.count(), tile, &first_tile);
        Some([sequence, tile - first_tile(sequence)])
    }

    /// The batch, the head and the tile at an index of the schedule.
    fn coordinates(&self, index: Val<u32>) -> [Val<u32>; 3] {
        let heads = self.partition.heads as u32;
        let [batch_head, tile] = self.decode(index);
        [batch_head / heads, batch_head % heads, tile]
    }

    fn visit(
        &self,
        [batch, head, tile]: [Val<u32>; 3],
        is_in_reverse_wave: Val<bool>,
        key_length: Option<Val<u32>>,
        body: &dyn Fn(WorkTile),
    ) {
        let side = self.partition.side;
        let [sequence, tile] = self.find_sequence(tile).unwrap_or([batch, tile]);
        let sequence = self.sequences.get_with(sequence, key_length);
        let share = match self.splits.constant() {
            Some(1) => Share::All,
            _ => Share::Split {
                index: block_coordinates::<2>()[1] % self.splits,
                count: self.splits,
            },
        };
        let work = WorkTile {
            share,
            is_in_reverse_wave,
            ..self.partition.tile(sequence, head, tile)
        };
        // The count of varlen tiles is an upper bound, so some are empty.
        if self.sequences.offsets(side).is_some() {
            when(work.tokens[0].lt(sequence.tokens(side).len), || body(work))
        } else {
            body(work)
        }
    }

    /// The coordinates of a persistent block's tile in a wave.
    fn coordinates_in(&self, wave: Val<u32>) -> [Val<u32>; 3] {
        self.coordinates(self.index_in(wave).min(MAX_EXTENT))
    }

    fn index_in(&self, wave: Val<u32>) -> Val<u32> {
        let [block] = block_coordinates::<1>();
        let blocks = self.blocks.max(1);
        wave * blocks + (wave % 2).eq(0).select(block, blocks - 1 - block)
    }

    /// Those in which a persistent block has a tile.
    fn waves(&self) -> Val<u32> {
        let tiles = (self.batch_heads * self.tiles_per_head).min(MAX_EXTENT / 2);
        let full_waves = tiles / self.blocks.max(1);
        full_waves + self.index_in(full_waves).lt(tiles).cast::<u32>()
    }

    fn visit_all(&self, body: &dyn Fn(WorkTile)) {
        let real = self.long.map_or(*self, |long| {
            let tiles_per_head = long.tiles().min(self.tiles_per_head);
            Self {
                tiles_per_head,
                ..*self
            }
        });
        if real.is_persistent {
            let visit = |wave| real.visit(real.coordinates_in(wave), (wave % 2).eq(1), None, body);
            return range(0, real.waves()).for_each(visit);
        }
        let [block] = block_coordinates::<1>();
        let visit = || real.visit(real.coordinates(block), false.into(), None, body);
        match real.long {
            Some(_) => when(block.lt(real.batch_heads * real.tiles_per_head), visit),
            None => visit(),
        }
    }

    /// A loop over a persistent block's tiles, whose body is also given a closure that decodes the
    /// next tile's index and loads its length. That is a long chain of divisions, so the body calls it, once, where it
    /// would otherwise wait for an MMA.
    pub(super) fn for_each_with_lookahead(&self, body: &dyn Fn(WorkTile, &dyn Fn())) {
        // An empty varlen tile skips the body.
        if self.sequences.offsets(self.partition.side).is_some() {
            return self.visit_all(&|work| body(work, &|| {}));
        }
        let next = Vars::new(self.coordinates_in(0.into()));
        let next_length = || self.sequences.key_length(next.get()[0]);
        let length = next_length().map(Var::new);
        range(0, self.waves()).for_each(|wave| {
            let [batch, head, tile] = next.get();
            // The bound changes nothing, but tells the compiler again what the variable has lost.
            let coordinates = [batch, head.min(self.partition.heads as u32 - 1), tile];
            // The branch keeps `ptxas` from moving the divisions in between the MMAs, and
            // `sync_warp` keeps it a branch.
            let decode_next = || {
                when((wave + 1).lt(self.waves()), || {
                    next.set(self.coordinates_in(wave + 1));
                    length
                        .zip(next_length())
                        .inspect(|(length, next)| length.set(*next));
                    sync_warp();
                });
            };
            self.visit(
                coordinates,
                (wave % 2).eq(1),
                length.map(|length| length.get()),
                &|work| body(work, &decode_next),
            );
        });
    }
}

impl DeviceIterator for TileScheduler<'_> {
    type Item = WorkTile;

    fn for_each(self, body: impl Fn(WorkTile)) {
        self.visit_all(&body);
    }
}
