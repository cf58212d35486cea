//! Which block works on which tile of which head, and in what order.
//!
//! A *lane* is one head of one sequence, or of all packed ones. Lanes are taken in bands, so that what they read stays in
//! the L2 cache, and within a band the tiles go by their cost. Persistent blocks are dealt them back and forth, and the
//! bands rise and fall in turn, ending with the cheapest. If a band lasts a few waves, the blocks' loads then come out
//! even with no counter to share.

use warploom_runtime::lang::{
    DeviceIterator, MAX_EXTENT, Val, Var, block_coordinates, device, range, require, resident_blocks, set_grid, when,
};

use super::sequences::{Sequence, Sequences, Side};
use crate::attention::problem::Layer;
use crate::attention::{Config, MAX_TOKENS};

/// How a batch is cut into the work of blocks.
#[derive(Clone, Copy)]
pub(super) struct Cut {
    /// The tokens of which a block holds a tile.
    pub(super) side: Side,
    pub(super) heads: u32,
    /// The rows that each token has in a head.
    pub(super) spread: u32,
    /// The rows of a tile.
    pub(super) rows: u32,
}

/// The tiles that fall to this block.
#[derive(Clone, Copy)]
pub(super) struct Work<'a> {
    sequences: &'a Sequences<'a>,
    cut: Cut,
    is_persistent: bool,
    lanes: Val<u32>,
    /// Of each lane.
    tiles: Val<u32>,
    /// The lanes of a band.
    band: Val<u32>,
    blocks: Val<u32>,
}

/// One block's tile.
#[derive(Clone, Copy)]
pub(super) struct Item {
    pub(super) sequence: Sequence,
    pub(super) head: Val<u32>,
    /// Its first row within the sequence.
    pub(super) first: Val<u32>,
    /// Its first token and its last.
    pub(super) reach: [Val<u32>; 2],
    /// Whether its wave is dealt backward. The tiles of such a wave end together, and those of the others start together.
    pub(super) is_returning: Val<bool>,
}

impl<'a> Work<'a> {
    /// For a kernel that reads each tile once. This sets the grid.
    pub(super) fn streaming(sequences: &'a Sequences<'a>, cut: Cut) -> Self {
        let work = Self::count(sequences, cut);
        set_grid([work.blocks]);
        work
    }

    /// For a kernel that takes each tile past the other side's tokens. This sets the grid, whose
    /// second axis is the `splits`.
    pub(super) fn new(sequences: &'a Sequences<'a>, cut: Cut, layer: &Layer, config: Config, splits: Val<u32>) -> Self {
        let work = Self::count(sequences, cut);
        let is_packed = sequences.offsets(cut.side).is_some();
        let is_even = layer.mask.left.is_none() && layer.mask.right.is_none() && !is_packed;
        let each = if is_packed { work.tiles / sequences.count().max(1) } else { work.tiles };
        // So many neighbouring lanes read the same tokens.
        let sharing = cut.heads / layer.kv_heads as u32;
        let fewest = (resident_blocks() * if is_even { 0 } else { config.band }).div_ceil(each.max(1) * sharing).max(1);
        let units = work.lanes.div_ceil(sharing);
        let band = (units.div_ceil((units / fewest).max(1)) * sharing).min(work.lanes).max(1);

        let is_persistent = config.is_hopper();
        let blocks = if is_persistent { work.blocks.min(resident_blocks()) } else { work.blocks };
        set_grid([blocks, splits]);
        Self { band, is_persistent, blocks, ..work }
    }

    fn count(sequences: &'a Sequences<'a>, cut: Cut) -> Self {
        let ([_, tokens], count, rows) = (sequences.extents[cut.side as usize], sequences.count(), cut.rows);
        // Each packed sequence starts a tile of its own.
        let (batch, tiles) = match sequences.offsets(cut.side) {
            Some(_) => (count.min(1), tokens * cut.spread / rows + count),
            None => (count, (tokens * cut.spread).div_ceil(rows)),
        };
        let lanes = batch.cast::<u64>() * u64::from(cut.heads);
        let (total, limit) = (lanes.min(1 << 32) * tiles.cast::<u64>(), u64::from(MAX_EXTENT / 2));
        require(total.le(limit), "the batch has {} tiles, and the limit is {}", &[&total, &limit]);
        let (lanes, blocks) = (lanes.min(limit).cast::<u32>(), total.min(limit).cast());
        Self { sequences, cut, is_persistent: false, lanes, tiles, band: lanes.max(1), blocks }
    }

    /// The lane and the tile at a place in the order.
    fn place(&self, index: Val<u32>) -> [Val<u32>; 2] {
        let (Self { lanes, band: height, .. }, tiles) = (*self, self.tiles.max(1));
        let (band, within) = (index / (height * tiles).max(1), index % (height * tiles).max(1));
        // Only the last band may be lower, so both divisors are the host's.
        let (is_full, last_height) = (band.lt(lanes / height), (lanes % height).max(1));
        let lane = band * height + is_full.select(within % height, within % last_height);
        let rank = is_full.select(within / height, within / last_height);
        let is_falling = if self.is_persistent { ((lanes.div_ceil(height) - band) % 2).eq(1) } else { true.into() };
        // Under a causal mask the last queries cost most, and the first keys.
        [lane, is_falling.eq(self.cut.side == Side::Queries).select(tiles - 1 - rank, rank)]
    }

    /// The packed sequence that has this tile, and which of its tiles that is.
    #[device]
    fn search(&self, tile: Val<u32>) -> Option<[Val<u32>; 2]> {
        let (offsets, rows) = (self.sequences.offsets(self.cut.side)?, self.cut.rows);
        let first_tile = |sequence: Val<u32>| offsets[sequence] * self.cut.spread / rows + sequence;
        let (low, high) = (Var::new(0), Var::new(self.sequences.count()));
        while high - low > 1 {
            let middle = (low + high) / 2;
            let is_after = first_tile(middle) > tile;
            low = is_after.select(low, middle);
            high = is_after.select(middle, high);
        }
        Some([low.get(), tile - first_tile(low.get())])
    }

    fn visit(&self, index: Val<u32>, is_returning: Val<bool>, body: impl Fn(Item)) {
        let (Cut { side, heads, spread, rows }, [lane, tile]) = (self.cut, self.place(index));
        let [sequence, tile] = self.search(tile).unwrap_or([lane / heads, tile]);
        let sequence = self.sequences.get(sequence);
        let (len, first) = (sequence.side(side).len, tile.min(2 * MAX_TOKENS as u32 / rows) * rows);
        let reach = [first / spread, ((first + (rows - 1)) / spread).min(len - 1)];
        let item = Item { sequence, head: lane % heads, first, reach, is_returning };
        if self.sequences.offsets(side).is_some() { when(reach[0].lt(len), || body(item)) } else { body(item) }
    }
}

impl DeviceIterator for Work<'_> {
    type Item = Item;

    fn for_each(self, body: impl Fn(Item)) {
        let own = block_coordinates::<1>()[0];
        if !self.is_persistent {
            return self.visit(own, false.into(), body);
        }
        let (total, blocks) = ((self.lanes * self.tiles).min(MAX_EXTENT / 2), self.blocks.max(1));
        let index = |wave: Val<u32>| wave * blocks + (wave % 2).eq(0).select(own, blocks - 1 - own);
        let whole = total / blocks;
        range(0, whole + index(whole).lt(total).cast::<u32>())
            .for_each(|wave| self.visit(index(wave).min(MAX_EXTENT), (wave % 2).eq(1), &body));
    }
}
