//! The configurations of the kernel for packed weights, and their cycles.
//!
//! Its rates are the dense kernels', and counts of instructions. Its own constants are from an H200.

use std::ops::RangeInclusive;

use warploom_runtime::lang::ir::Type;
use warploom_runtime::lang::{Consumers, Feature};
use warploom_runtime::{Result, ensure};

use super::cycles::{LINE, overlapped, tiles};
use super::rates::{ISSUE, SHARED, WGMMA};
use super::{Model, Rates, Size};
use crate::block::MmaGrid;
use crate::gemm::compose::SUM_PADDING;
use crate::gemm::{Config, Kernel, NAME};
use crate::quantized::{PANEL_ROWS, Panels, StripShape, WeightStrip};

/// The instructions that a thread spends on each stage, and on each of its `cp.async`s.
const STAGE_INSTRUCTIONS: f64 = 40.0;
const COPY_INSTRUCTIONS: f64 = 8.0;
/// So many warps would use half of an SM's issue slots. It takes twice as many that wait for `wgmma`.
const HALF_BUSY_WARPS: f64 = 3.0;
/// The cycles that adding up the warps' sums takes, for each register and each slice of K.
const ADD_CYCLES: f64 = 5.0;
/// The cycles for which a block that TMA feeds cannot overlap the kernel before, or the next tile.
const TMA_START: f64 = 1500.0;
/// The shared memory that a block of warpgroups keeps for barriers and its epilogue.
const HOPPER_RESERVE: u32 = 18 << 10;
const MAX_STAGES: u32 = 6;
/// The columns of a stage that a warp takes, where several divide it.
const SLICE_DEPTH: u32 = 128;

/// The tokens, the rows of weights and the greatest depth of a tile, and the warps that divide its rows
/// and its depth.
const WARP_TILES: [([u32; 3], [u32; 2]); 12] = [
    ([8, 16, 1024], [1, 8]),
    ([8, 32, 512], [1, 4]),
    ([8, 32, 512], [2, 2]),
    ([8, 64, 256], [2, 2]),
    ([8, 64, 256], [4, 1]),
    ([16, 32, 512], [1, 4]),
    ([16, 64, 256], [2, 2]),
    ([32, 64, 256], [2, 2]),
    ([32, 128, 128], [4, 1]),
    ([64, 64, 128], [4, 1]),
    ([64, 128, 128], [4, 1]),
    ([128, 128, 64], [8, 1]),
];
/// The same for warpgroups, and their count.
const HOPPER_TILES: [([u32; 3], u32); 10] = [
    ([16, 128, 256], 2),
    ([32, 128, 256], 2),
    ([64, 128, 256], 2),
    ([128, 128, 128], 2),
    ([192, 128, 64], 2),
    ([256, 128, 64], 2),
    ([64, 256, 128], 2),
    ([128, 256, 64], 2),
    ([64, 192, 128], 3),
    ([128, 192, 128], 3),
];

impl Model {
    /// Refuses a configuration that does not suit packed weights.
    pub(super) fn check_packed(&self, panels: &Panels, config: Config) -> Result<Config> {
        ensure!(
            config.is_packed(),
            NAME,
            "{config}: packed weights need a configuration that ends in `packed`"
        );
        let ([_, rows, depth], grid) = (config.tile, config.mma_grid());
        let [holders, slices] = grid.counts();
        let unit = self.gates * holders * grid.warps_per_accumulator() * PANEL_ROWS;
        ensure!(
            rows.is_multiple_of(unit),
            NAME,
            "{config}: its columns must be a multiple of {unit}"
        );
        let least = slices * panels.unit();
        ensure!(
            depth.is_power_of_two() && slices.is_power_of_two() && depth >= least,
            NAME,
            "{config}: its depth and its warps along K must be powers of two, and its depth at least {least}"
        );
        ensure!(
            self.packed_sums(&config)
                <= if config.uses_wgmma() && self.arithmetic.factor.bytes() == 1 {
                    192
                } else {
                    128
                },
            NAME,
            "{config}: its sums do not fit in registers"
        );
        let [needs, has] = [
            self.packed_shared_bytes(panels, &config),
            self.target.shared_bytes(),
        ];
        ensure!(
            needs <= has,
            NAME,
            "{config}: it takes {needs} bytes of shared memory, and {} has {has}",
            self.target
        );
        Ok(config)
    }

    /// The registers of a thread's sums, and with 8-bit factors of its partial sums.
    fn packed_sums(&self, config: &Config) -> u32 {
        let ([tokens, rows, _], grid) = (config.tile, config.mma_grid());
        let copies = 2 / self.arithmetic.factor.bytes();
        copies * tokens * rows
            / (grid.counts()[0] * grid.warps_per_accumulator() * self.target.wave_size())
    }

    fn packed_stage_bytes(&self, panels: &Panels, config: &Config) -> u32 {
        let [tokens, rows, depth] = config.tile;
        let strip = StripShape {
            rows: rows / self.gates,
            depth,
            by_tma: config.specialized().is_some(),
        };
        self.arithmetic.factor.bytes() * tokens * depth
            + self.gates * WeightStrip::bytes(panels, strip)
    }

    fn packed_shared_bytes(&self, panels: &Panels, config: &Config) -> u32 {
        let ([tokens, rows, _], [_, slices]) = (config.tile, config.mma_grid().counts());
        let sums = 4 * (slices - 1) * rows * (tokens + SUM_PADDING);
        // The tiles start on multiples of 1,024 bytes, and TMA's barriers come before them.
        let barriers = if config.specialized().is_some() {
            1024
        } else {
            0
        };
        let strips = config.stages * self.packed_stage_bytes(panels, config);
        barriers + strips.next_multiple_of(1024) + 1024 * (self.gates - 1) + sums
    }

    /// The blocks that fit on an SM.
    pub(super) fn packed_resident(&self, panels: &Panels, config: &Config) -> u32 {
        let warps = match config.specialized() {
            Some(_) if config.warps() > 4 => return 1,
            // The producer's warpgroup has as many registers.
            Some(_) => 8,
            None => config.warps(),
        };
        let registers = (self.packed_sums(config) + 96) * warps * self.target.wave_size();
        let by_memory =
            self.target.shared_bytes_per_sm() / (self.packed_shared_bytes(panels, config) + 1024);
        by_memory
            .min(self.target.registers_per_sm() / registers)
            .max(1)
    }

    /// Those worth trying for so many rows of weights.
    pub(super) fn packed_candidates(&self, panels: &Panels, n: usize) -> Vec<Config> {
        let has_warpgroups = MmaGrid::has_warpgroups(self.target);
        let mut all = Vec::new();
        // On Hopper, warps serve few tokens or few rows.
        for (tile, warps) in WARP_TILES
            .into_iter()
            .filter(|(tile, _)| !has_warpgroups || tile[0] <= 64)
        {
            let kernel = Kernel::Packed(MmaGrid::Warps(warps));
            // Half of a large SM is left for another block, or for the next kernel's.
            let room = self.target.shared_bytes().min(112 << 10);
            let stages = if self.target.has(Feature::AsyncCopy) {
                &[3, 4][..]
            } else {
                &[2]
            };
            all.extend(
                stages
                    .iter()
                    .map(|&stages| self.fitted(panels, tile, kernel, stages..=stages, room)),
            );
        }
        for (tile, warpgroups) in HOPPER_TILES.into_iter().filter(|_| has_warpgroups) {
            let room = self.target.shared_bytes() - HOPPER_RESERVE;
            let kernel = Kernel::Packed(MmaGrid::Warpgroups(warpgroups));
            // With 8 bits a stage has two groups of 128, so that one's MMAs hide the other's decoding.
            // Integers leave too few registers for that.
            let least = match self.arithmetic.factor {
                Type::E4M3 => 256,
                Type::I8 => 128,
                _ => 0,
            };
            let tile = [tile[0], tile[1], tile[2].max(least)];
            all.push(self.fitted(panels, tile, kernel, 3..=MAX_STAGES, room));
        }
        for blocks in (1..=4).filter(|_| self.target.has(Feature::AsyncCopy)) {
            all.extend(self.of_one_wave(panels, n, blocks));
        }
        // More sums would leave a warp too few registers to decode and to copy.
        let is_spill_free = |config: &Config| {
            let most = match (config.uses_wgmma(), config.warps()) {
                (true, ..=8) => 192,
                (true, _) => 96,
                (false, ..=8) => 64,
                (false, _) => 32,
            };
            self.packed_sums(config) <= most
        };
        let mut configs = Vec::new();
        for config in all.into_iter().flatten().filter(is_spill_free) {
            if !configs.contains(&config) {
                configs.push(config);
            }
        }
        configs
    }

    /// For a few tokens: tiles of which each SM has so many `blocks`, all at once. Their stages leave no
    /// room for one more, since blocks that start early go wherever there is some, and not evenly.
    fn of_one_wave(&self, panels: &Panels, n: usize, blocks: u32) -> Vec<Option<Config>> {
        const MAX_PANELS_OF_WARP: u32 = 7;
        let per_gate =
            n.div_ceil((PANEL_ROWS * self.gates * blocks * self.sm_count) as usize) as u32;
        let room = self
            .target
            .shared_bytes()
            .min(self.target.shared_bytes_per_sm() / blocks - 1024);
        let holders = (1..=4).filter(|&it| per_gate.is_multiple_of(it));
        let holders = holders.filter(|it| per_gate / it * self.gates <= MAX_PANELS_OF_WARP);
        // Only a block that has an SM to itself has the room for eight slices.
        let grids = holders.flat_map(|holders| [[holders, 4], [holders, 8]]);
        let grids = grids.filter(|&[_, slices]| slices == 4 || blocks == 1);
        let mut configs = Vec::new();
        for warps @ [holders, slices] in grids.filter(|[a, b]| (8..=16).contains(&(blocks * a * b)))
        {
            // Several warpgroups of consumers take all of an SM's registers.
            let is_by_tma = blocks == 1 || blocks == 2 && holders * slices == 4;
            let kernel = match is_by_tma && self.target.has_all(&Consumers::FEATURES) {
                true => Kernel::TmaPacked { warps },
                false => Kernel::Packed(MmaGrid::Warps(warps)),
            };
            for tokens in [8, 16, 32] {
                let tile = [
                    tokens,
                    per_gate * self.gates * PANEL_ROWS,
                    slices * SLICE_DEPTH,
                ];
                let least = if blocks > 2 { 2 } else { 3 };
                configs.push(self.fitted(panels, tile, kernel, least..=MAX_STAGES, room));
            }
        }
        configs
    }

    /// The deepest such tile of which the least `stages` fit in so many bytes, with all that then do.
    fn fitted(
        &self,
        panels: &Panels,
        [tokens, rows, deepest]: [u32; 3],
        kernel: Kernel,
        stages: RangeInclusive<u32>,
        room: u32,
    ) -> Option<Config> {
        let grid = Config::new([tokens, rows, deepest], 2, 8, kernel).mma_grid();
        let [holders, slices] = grid.counts();
        let tokens = tokens.max(self.target.mma_shape()[1]);
        // A gate halves each warp's rows.
        let rows = rows.max(self.gates * holders * grid.warps_per_accumulator() * PANEL_ROWS);
        let least = slices * panels.unit();
        let deepest = deepest.min(panels.k.next_power_of_two()).max(least);
        let depths = (least.ilog2()..=deepest.ilog2()).rev().map(|log| 1 << log);
        let with_depth = |depth| {
            let config = move |stages| Config::new([tokens, rows, depth], stages, 8, kernel);
            stages.clone().rev().map(config)
        };
        let fits = |config: &Config| {
            self.check(*config).is_ok() && self.packed_shared_bytes(panels, config) <= room
        };
        depths.flat_map(with_depth).find(fits)
    }

    /// The cycles of a block's decoding and MMAs for each place along K, where so many blocks run
    /// `together`. The two hardly overlap, since they share the ports of the registers.
    fn packed_compute(
        &self,
        rates: &Rates,
        panels: &Panels,
        config: &Config,
        together: f64,
    ) -> f64 {
        let [tokens, rows, depth] = config.tile.map(f64::from);
        // Two tokens of 8 bits cost the tensor cores as much as one of 16, but their sums are scaled.
        let factor = self.arithmetic.factor;
        let group = f64::from(panels.encoding.group).min(depth);
        let scaling = if factor.bytes() == 1 {
            tokens / group
        } else {
            0.0
        };
        let tokens = tokens * f64::from(factor.bytes()) / 2.0;
        let (grid, warps) = (config.mma_grid(), f64::from(config.warps()));
        let threads = warps * f64::from(self.target.wave_size());
        let copies = match config.specialized() {
            Some(_) => 0.0,
            None => f64::from(self.packed_stage_bytes(panels, config)) / 16.0,
        };
        let of_stage = threads * STAGE_INSTRUCTIONS + copies * COPY_INSTRUCTIONS;
        let instructions =
            rows * (panels.encoding.instructions(factor) + scaling) + of_stage / depth;
        let half_busy = HALF_BUSY_WARPS * if grid.is_asynchronous() { 2.0 } else { 1.0 };
        let decode = instructions / ISSUE * (1.0 + half_busy / (together * warps));
        if grid.is_asynchronous() {
            let read = rows / 64.0 * tokens * 2.0 / SHARED;
            return overlapped((rows * tokens / WGMMA).max(read), decode, 1.3);
        }
        let rate = if self.uses_fma() {
            rates.f32_fma
        } else {
            rates.mma_sync
        };
        let read = f64::from(grid.counts()[0]) * tokens * 2.0 / SHARED;
        overlapped(rows * tokens / rate, decode + read / 2.0, 1.5)
    }

    pub(super) fn packed_cycles(
        &self,
        rates: &Rates,
        panels: &Panels,
        config: &Config,
        size: Size,
    ) -> f64 {
        let [tokens, rows, depth] = config.tile.map(f64::from);
        let [m, n, k] = size.mnk.map(|side| side as f64);
        let sms = f64::from(self.sm_count);
        let slices = f64::from(config.split_k);
        let blocks = tiles(config, size) * slices / sms;
        let resident = f64::from(self.packed_resident(panels, config));
        let waves = match blocks.ceil() {
            _ if size.is_guess => blocks + 0.5,
            // See `of_one_wave`.
            waves if waves < resident && blocks > 0.5 || resident > 1.0 && slices > 1.0 => {
                waves + 0.5
            }
            waves => waves,
        };
        let together = waves.min(resident).max(1.0);

        // For each place along K.
        let weight_bytes = f64::from(panels.bytes()) / f64::from(PANEL_ROWS) / k;
        let by_tma = config.specialized().is_some();
        // TMA is slow to fill rows with zeros, and hides half of that.
        let zeros = if by_tma {
            (tokens - m).max(0.0) / LINE * rates.tma_outside
        } else {
            0.0
        };
        let compute = self.packed_compute(rates, panels, config, together) + zeros;
        let load_rate = if by_tma {
            LINE / rates.tma_line
        } else {
            1.3 * rates.cp_async_vectors
        };
        let loads = (rows * weight_bytes + tokens.min(m) * 2.0) / load_rate;
        let latency = rates.tma_latency / f64::from(config.stages - 1) / together;
        let k_block = overlapped(
            depth * compute,
            (depth * loads).max(latency),
            rates.load_overlap,
        );
        let k_blocks = ((k / depth).ceil() / slices).ceil();

        let stored =
            rows * tokens.min(m) * (rates.swap_ab_store + 1.5 * self.epilogue.operations) / ISSUE;
        let start = if by_tma {
            TMA_START / together.sqrt()
        } else {
            0.0
        };
        let added =
            ADD_CYCLES * f64::from(self.packed_sums(config) * (config.accumulator_grid()[1] - 1));
        let between = rates.tile_start + if config.shares_k() { start } else { 0.0 };
        let busy = waves * (k_blocks * k_block + stored + added / together)
            + (waves / together - 1.0) * between;
        let bytes = size.batches as f64 * (n * k * weight_bytes + 2.0 * m * (k + n));
        let reduction = match config.split_k {
            1 => 0.0,
            _ => {
                1.5 * rates.reduction
                    + 8.0 * size.batches as f64 * slices * m * n / sms / rates.reduction_rate
            }
        };
        overlapped(busy, bytes / sms / rates.dram, rates.dram_overlap)
            + rates.launch
            + start
            + reduction
    }
}
