//! The cycles of the forward pass: waves of tiles, times the K/V tiles of each, times the cycles of
//! one iteration.
//!
//! The rates are an H100's. They only rank the few kernels of one layer, so on another GPU it is
//! their ratios that count.

use super::Model;
use super::forward::MAX_BALANCED_ROWS;
use super::resources::MAX_BLOCKS_PER_SM;
use crate::attention::batch::Sizes;
use crate::attention::config::MAX_SPLITS;
use crate::attention::kernels::{mma_dim, producers, tma_box_rows};
use crate::attention::{Align, Config, Tier};

/// The bytes that a multiprocessor can take from the L2 cache in a cycle.
const L2_BYTES_PER_CYCLE: f64 = 48.0;
/// The cycles that a producer takes to look a page up and to issue its TMA loads.
const PAGE_CYCLES: f64 = 400.0;
/// The cycles of the combine kernel, which are mostly its launch and the latency of its loads.
const COMBINE_CYCLES: f64 = 4000.0;
/// A tile's prologue and epilogue take as long as so many more keys.
const PROLOGUE_KEYS: f64 = 112.0;
/// The fewest K/V tiles that are worth a split of their own.
const MIN_TILES_PER_SPLIT: f64 = 4.0;
/// The share of the multiprocessors that keep the memory as busy as all of them do.
const SATURATING_SHARE: f64 = 0.8;

/// The operations that a multiprocessor's tensor cores do in a cycle, given how much of the softmax
/// the mainloop hides. Their peak is 4,096 by `wgmma`.
fn operations_per_cycle(config: Config) -> f64 {
    match config.tier {
        Tier::Hopper { .. } if config.split_values => 3200.0,
        Tier::Hopper { warpgroups: 3, .. } => 4000.0,
        Tier::Hopper { warpgroups: 4, .. } => 3500.0,
        Tier::Hopper { .. } => 3600.0,
        // A warp with 16 rows uses each fragment of K and V that it loads only once.
        Tier::Portable { .. } if config.warp_tile()[0] == 16 => 1400.0,
        Tier::Portable { .. } => 1650.0,
    }
}

/// How a kernel would run a batch.
pub(super) struct Estimate {
    /// With the splits that suit the batch.
    pub(super) config: Config,
    pub(super) cycles: u64,
    /// Whether its last wave has enough blocks to keep the memory busy.
    pub(super) fills_last_wave: bool,
    /// The blocks for each multiprocessor.
    pub(super) waves: f64,
    /// Those that a tile takes in.
    pub(super) keys: f64,
}

impl Model<'_> {
    pub(super) fn estimate(&self, config: Config, sizes: Sizes) -> Estimate {
        let [block_m, block_n] = config.tile.map(f64::from);
        let sms = f64::from(self.sms);
        let packed_heads = if config.packs_gqa() {
            f64::from(self.layer.group())
        } else {
            1.0
        };
        let tiles_per_head = (sizes.queries as f64 * packed_heads / block_m)
            .ceil()
            .max(1.0);
        let tiles = (sizes.sequences * self.layer.heads) as f64 / packed_heads * tiles_per_head;
        let keys = self.mean_visible_keys(sizes, block_m / packed_heads);
        let kv_tiles = keys / block_n;
        let splits = self.splits(config, tiles, kv_tiles.ceil());

        let exact_waves = tiles * splits / sms;
        let is_masked = self.layer.mask.left.or(self.layer.mask.right).is_some();
        let (waves, iterations) = if is_masked && tiles > sms && splits == 1.0 {
            // Tiles of many lengths fill the last wave. A diagonal that ends inside a K/V tile
            // wastes half of one.
            let wasted = if block_m % block_n == 0.0 { 0.0 } else { 0.5 };
            (exact_waves, kv_tiles + wasted)
        } else {
            (exact_waves.ceil(), (kv_tiles.ceil() / splits).ceil())
        };
        let mainloop =
            waves * (iterations + PROLOGUE_KEYS / block_n) * self.iteration_cycles(config);
        let combine = if splits > 1.0 { COMBINE_CYCLES } else { 0.0 };
        Estimate {
            config: config.with_splits(splits as u32),
            cycles: (mainloop + combine).round() as u64,
            fills_last_wave: exact_waves - (waves - 1.0) > SATURATING_SHARE,
            waves: tiles / sms,
            keys,
        }
    }

    /// The cycles that one K/V tile takes.
    fn iteration_cycles(&self, config: Config) -> f64 {
        let [block_m, block_n] = config.tile;
        let kv_elements =
            f64::from(block_n * self.layer.head_dims.map(mma_dim).iter().sum::<u32>());
        let mma = 2.0 * f64::from(block_m) * kv_elements / operations_per_cycle(config);
        let loads =
            2.0 * f64::from(block_n * self.loaded_columns(config, mma_dim)) / L2_BYTES_PER_CYCLE;
        let tma_boxes = match self.flags.page_size {
            Some(page) if config.is_hopper() => {
                block_n / tma_box_rows(page, block_n) / producers(self.flags, block_n)
            }
            _ => 0,
        };
        // The MMAs and the loads overlap, but not wholly where they take about as long.
        mma.hypot(loads).max(PAGE_CYCLES * f64::from(tma_boxes))
    }

    /// Splits fill the device once, while each keeps a few K/V tiles.
    fn splits(&self, config: Config, tiles: f64, kv_tiles: f64) -> f64 {
        if !config.packs_gqa() || self.layer.is_batch_invariant {
            return 1.0;
        }
        let resident_blocks = f64::from(self.sms * self.blocks_per_sm(config));
        let most = (resident_blocks / tiles.max(1.0)).min(kv_tiles / MIN_TILES_PER_SPLIT);
        let most = most.floor().clamp(1.0, MAX_SPLITS.into());
        // The fewest whose longest is no longer.
        let longest = (kv_tiles / most).ceil();
        (kv_tiles / longest).ceil()
    }

    /// The keys that a tile of so many queries takes in, on average.
    fn mean_visible_keys(&self, sizes: Sizes, tile_queries: f64) -> f64 {
        let [queries, keys] = [sizes.queries, sizes.keys].map(|count| count as f64);
        let mask = self.layer.mask;
        // The key on the diagonal, for the middle query.
        let diagonal = if mask.align == Align::TopLeft {
            queries / 2.0
        } else {
            keys - queries / 2.0
        };
        let within = |window: Option<usize>, all: f64| {
            window.map_or(all, |keys| all.min(keys as f64 + tile_queries / 2.0))
        };
        (within(mask.left, diagonal) + within(mask.right, keys - diagonal))
            .clamp(1.0, keys.max(1.0))
    }

    /// The most rows of partial results that the model's schedules can give.
    pub(in crate::attention) fn most_split_rows(&self) -> usize {
        let splitting = self.forward_set().into_iter().filter(Config::packs_gqa);
        let block_m = splitting.map(|config| config.tile[0]).max().unwrap_or(0);
        // A part of a balanced schedule has two slots, and there is at least one part.
        let one_part = self.layer.kv_heads * (MAX_BALANCED_ROWS.max(self.layer.group() as usize));
        2 * one_part.max((self.sms * MAX_BLOCKS_PER_SM * block_m) as usize)
    }
}
