//! The cycles of the forward pass: waves of tiles, times the K/V tiles of each, times the cycles of
//! one iteration.
//!
//! The rates are an H100's. They only rank the few kernels of one layer, so on another GPU it is
//! their ratios that count.

use warploom_runtime::lang::ir::Type;

use super::forward::MAX_BALANCED_ROWS;
use super::resources::MAX_BLOCKS_PER_SM;
use super::{FALLBACK, Model};
use crate::attention::batch::Sizes;
use crate::attention::config::MAX_SPLITS;
use crate::attention::kernels::{Producers, mma_dim};
use crate::attention::{Align, Config, Tier};

/// The bytes that a multiprocessor can take from the L2 cache in a cycle.
const L2_BYTES_PER_CYCLE: f64 = 48.0;
/// And from memory, while all do.
const MEMORY_BYTES_PER_CYCLE: f64 = 13.0;
/// The cycles that a producer takes to look a page up and to issue its TMA loads.
const PAGE_CYCLES: f64 = 400.0;
/// How many times as long as TMA's loads those of producers that convert take.
const CONVERSION_SLOWDOWN: f64 = 3.0;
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
        Tier::Hopper { .. } if config.split_values => 3600.0,
        Tier::Hopper { warpgroups: 3, .. } => 4000.0,
        Tier::Hopper { warpgroups: 4, .. } => 3500.0,
        Tier::Hopper { .. } => 3600.0,
        // Warps that split the values all do the softmax of all the scores.
        Tier::Portable { .. } if config.split_values => 780.0,
        // A warp with 16 rows uses each fragment of K and V that it loads only once.
        Tier::Portable { .. } if config.warp_tile()[0] == 16 => 1400.0,
        _ => 1650.0,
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
        // Blocks of one warp are so many to a multiprocessor that they hide one another's.
        let prologue = if config == FALLBACK {
            1.0
        } else {
            PROLOGUE_KEYS / block_n
        };
        let mainloop = waves * (iterations + prologue) * self.iteration_cycles(config);
        let combine = if splits > 1.0 { COMBINE_CYCLES } else { 0.0 };
        Estimate {
            config: config.with_splits(splits as u32),
            cycles: (mainloop + combine + self.preparation_cycles(config, sizes)).round() as u64,
            fills_last_wave: exact_waves - (waves - 1.0) > SATURATING_SHARE,
            waves: tiles / sms,
            keys,
        }
    }

    /// Those of the kernel that splits `f32` keys and values, or transposes 8-bit values.
    fn preparation_cycles(&self, config: Config, sizes: Sizes) -> f64 {
        let [key_size, value_size] = self.layer.head_dims;
        let bytes = match self.layer.input {
            Type::F32 if config.is_hopper() => 10 * (key_size + value_size),
            Type::E4M3 if config.is_hopper() => 2 * value_size,
            _ => return 0.0,
        };
        let heads = sizes.sequences as f64 * sizes.keys as f64 * self.layer.kv_heads as f64;
        COMBINE_CYCLES + heads * bytes as f64 / (f64::from(self.sms) * MEMORY_BYTES_PER_CYCLE)
    }

    /// Whether a batch takes fewer instructions without tensor cores than in tiles of one warp.
    pub(super) fn suits_simt(&self, sizes: Sizes) -> bool {
        let keys = self.mean_visible_keys(sizes, 1.0);
        let columns = self.layer.head_dims[0]
            .max(self.layer.head_dims[1])
            .next_power_of_two() as f64;
        let rows = sizes.queries as f64 * f64::from(self.layer.group());
        // A warp has 256 columns of some rows.
        let simt = rows * columns / 256.0 * (200.0 + 70.0 * keys);
        let tiled = (rows / 16.0).ceil() * (900.0 + keys * columns / 4.0);
        let has_many_heads = sizes.sequences * self.layer.kv_heads >= 4 * self.sms as usize;
        has_many_heads && keys <= 16.0 && simt < tiled
    }

    /// The cycles that one K/V tile takes.
    fn iteration_cycles(&self, config: Config) -> f64 {
        let [block_m, block_n] = config.tile;
        let kv_elements =
            f64::from(block_n * self.layer.head_dims.map(mma_dim).iter().sum::<u32>());
        let products = match self.layer.input {
            Type::F32 => 6.0,
            Type::E4M3 if config.is_hopper() => 0.7,
            _ => 1.0,
        };
        let mma = products * 2.0 * f64::from(block_m) * kv_elements / operations_per_cycle(config);
        let loads =
            2.0 * f64::from(block_n * self.loaded_columns(config, mma_dim)) / L2_BYTES_PER_CYCLE;
        let producers = Producers::new(self.layer, self.flags, block_n);
        let producing = match config.is_hopper() {
            true if producers.converts => loads * CONVERSION_SLOWDOWN,
            true if self.flags.page_size.is_some() => PAGE_CYCLES * f64::from(producers.boxes),
            _ => 0.0,
        };
        // The MMAs and the loads overlap, but not wholly where they take about as long.
        mma.hypot(loads).max(producing)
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
