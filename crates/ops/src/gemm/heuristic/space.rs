//! The configurations that suit a kind of product, and the rules that any must keep.

use std::collections::BTreeSet;

use warploom_runtime::lang::{Consumers, Feature, Order, WARP};
use warploom_runtime::{Result, ensure};

use super::Model;
use crate::block::swapped;
use crate::gemm::compose::TileWidths;
use crate::gemm::config::MAX_STAGES;
use crate::gemm::format::K_MAJOR;
use crate::gemm::quantized::SLICE;
use crate::gemm::{Config, Kernel, NAME, Reads};

/// An output no wider than this is walked row by row: the blocks that run at once cover all its
/// columns anyway.
const NARROW: usize = 2048;
/// So is one whose stores take most of the time, for a K up to this, if B has no more bytes than
/// stay in L2.
const SHALLOW: usize = 256;
const CACHED: usize = 8 << 20;
/// The bytes of stages that keep an SM's share of the memory busy, and leave room for the next
/// kernel's block.
const HALF_SHARED: u32 = 104 << 10;

/// The width of a swap-AB tile is only a limit, so a few will do.
const SWAP_AB_WIDTHS: [u32; 6] = [32, 64, 128, 160, 192, 256];
/// The first is for any tile, the next three for larger ones, and the rest where rows straddle
/// cache lines too.
const CLUSTERS: [[u32; 2]; 6] = [[1, 1], [2, 1], [1, 2], [2, 2], [4, 1], [1, 4]];

/// The rows and columns of a tile, and the warps down and across it.
type WarpTiling = ([u32; 2], [u32; 2]);
/// Those of the portable kernels that Hopper uses for a short K, and of those for unaligned
/// operands.
const SHORT_K: [WarpTiling; 5] = [
    ([16, 32], [1, 4]),
    ([32, 64], [2, 2]),
    ([64, 16], [4, 1]),
    ([64, 64], [4, 1]),
    ([64, 128], [2, 2]),
];
const UNALIGNED: [WarpTiling; 7] = [
    ([16, 32], [1, 4]),
    ([16, 64], [1, 4]),
    ([32, 32], [2, 2]),
    ([64, 16], [4, 1]),
    ([64, 64], [4, 1]),
    ([64, 64], [2, 2]),
    ([32, 128], [2, 2]),
];

/// Those that TMA feeds on a target without `wgmma`.
const LARGE_WITHOUT_WGMMA: [WarpTiling; 6] = [
    ([128, 64], [2, 2]),
    ([128, 128], [2, 2]),
    ([128, 128], [2, 4]),
    ([128, 192], [2, 4]),
    ([128, 256], [2, 4]),
    ([256, 128], [4, 2]),
];

/// The rows and columns of the GEMV kernel's tiles.
const GEMV_TILES: [[u32; 2]; 8] = [
    [1, 1],
    [1, 2],
    [1, 4],
    [2, 2],
    [2, 4],
    [4, 1],
    [4, 2],
    [4, 4],
];

impl Model {
    /// Refuses a configuration that does not suit. Tracing finds the rest.
    pub fn check(&self, config: Config) -> Result<Config> {
        let Self {
            arithmetic,
            target,
            gates,
            ..
        } = *self;
        config.check(target)?;
        if let Some(panels) = self.panels() {
            return self.check_packed(&panels, config);
        }
        ensure!(
            !config.is_packed(),
            NAME,
            "{config}: it is for packed weights"
        );
        let [rows, columns] = config.accumulator_shape();
        if !config.uses_mma() {
            ensure!(
                arithmetic.is_plain,
                NAME,
                "{config}: the GEMV and SIMT kernels take no closures on operands, scales or TF32"
            );
            ensure!(
                !config.is_simt() || self.may_use_simt(),
                NAME,
                "{config}: the SIMT kernel is for a GEMM with no groups, totals or further output"
            );
            ensure!(
                columns.is_multiple_of(gates),
                NAME,
                "{config}: its columns must be a multiple of {gates}"
            );
            return Ok(config);
        }
        if config.is_swap_ab() {
            ensure!(
                self.may_swap_ab(),
                NAME,
                "{config}: swap-AB is for a GEMM of plain factors whose A lies along K, with no groups, gate or further output"
            );
            let unit = TileWidths::of(&config, arithmetic.factor.bytes()).unit;
            ensure!(
                columns.is_multiple_of(unit),
                NAME,
                "{config}: its columns must be a multiple of {unit}"
            );
        }
        let is_wgmma = config.uses_wgmma();
        ensure!(
            !is_wgmma || !arithmetic.is_wide() && arithmetic.b_instructions.is_none(),
            NAME,
            "{config}: warpgroups cannot multiply these operands, and warps can"
        );
        // What is left of a thread's registers must hold its addresses, its operands and a piece of
        // the epilogue.
        let most = match config.warps() {
            ..=8 if is_wgmma && !arithmetic.is_fp8() => 192,
            ..=8 if arithmetic.block.is_some() => 96,
            ..=8 => 128,
            // One instruction must fit in the registers that a thread starts with.
            9..=12 if is_wgmma && !arithmetic.is_fp8() && columns <= 192 => 128,
            9..=12 => 96,
            _ => 48,
        };
        let fits = self.accumulator_registers(&config) <= most;
        ensure!(
            fits,
            NAME,
            "{config}: an accumulator of {rows}×{columns} does not fit in registers"
        );
        let unit = gates
            * if is_wgmma && arithmetic.factor.is_integer() && columns > 32 {
                16
            } else {
                target.mma_shape()[1]
            };
        ensure!(
            columns.is_multiple_of(unit),
            NAME,
            "{config}: an accumulator's columns must be a multiple of {unit}"
        );
        let is_sliced =
            arithmetic.b_bits == arithmetic.factor.bits() || config.tile[2].is_multiple_of(SLICE);
        ensure!(
            is_sliced,
            NAME,
            "{config}: for quantised weights its depth must be a multiple of {SLICE}"
        );
        if let Some(block) = arithmetic.block {
            ensure!(
                config.tile[2] == block,
                NAME,
                "{config}: for these scales its depth must be {block}"
            );
        }
        let needs = config.stages * self.stage_bytes(config.tile);
        let has = target.shared_bytes();
        ensure!(
            needs <= has,
            NAME,
            "{config}: its stages take {needs} bytes of shared memory, and {target} has {has}"
        );
        Ok(config)
    }

    /// Whether a configuration leaves the registers that the epilogue needs, and its operands can
    /// be cut as it asks.
    fn suits(&self, config: &Config) -> bool {
        let cluster = config.cluster();
        // The columns of B that one copy takes, and the bytes across its whole tile.
        let strip = if self.gates == 1 {
            config.tile[1]
        } else {
            config.accumulator_shape()[1] / self.gates
        };
        let line = config.tile[1] * self.arithmetic.b_bits / 8;
        let can_cut = match self.arithmetic.orders[1] {
            _ if config.is_swap_ab() => true,
            Order::RowMajor if config.specialized().is_none() => line.is_multiple_of(32),
            Order::ColumnMajor => strip.is_multiple_of(8 * cluster[0]),
            Order::RowMajor => {
                line.is_multiple_of(32)
                    && (strip * self.arithmetic.b_bits / 8)
                        .is_multiple_of(1 << line.trailing_zeros().min(7))
            }
        };
        // The peers that share an operand which does not lie along K each fetch a part of its
        // depth.
        let orders = if config.is_swap_ab() {
            swapped(self.arithmetic.orders)
        } else {
            self.arithmetic.orders
        };
        let can_share = |operand: usize| {
            orders[operand] == K_MAJOR[operand]
                || config.tile[2].is_multiple_of(8 * cluster[1 - operand])
        };
        self.accumulator_registers(config) <= self.room(config)
            && can_cut
            && can_share(0)
            && can_share(1)
            && self.check(*config).is_ok()
    }

    /// Whether its main loop converts factors or sums, in registers.
    fn converts(&self) -> bool {
        self.arithmetic.is_fp8() || self.arithmetic.b_bits < self.arithmetic.factor.bits()
    }

    /// The registers that a thread's sums may take before it spills.
    fn room(&self, config: &Config) -> u32 {
        let arithmetic = &self.arithmetic;
        let reads = self.epilogue.bytes > 0.0;
        let converts = self.converts();
        let is_tight = config.warps() > 8 || config.specialized().is_none();
        // Beside a producer that keeps its registers, three warps share a quarter of them all.
        let is_crowded = config.specialized().is_some() && config.warps() > 4;
        let is_short = is_crowded || self.target.register_overhead() > 0;
        let is_simple =
            arithmetic.factor.bits() == 16 && self.aligned && !reads && !self.has_other_outputs();
        let is_simplest = arithmetic.orders == K_MAJOR && self.epilogue.operations <= 4.0;
        match self.target.has(Feature::Wgmma) {
            false if arithmetic.block.is_some() && is_crowded => 16,
            false if arithmetic.block.is_some() || arithmetic.is_fp8() && is_short => 32,
            false if converts || self.uses_fma() || is_crowded && !is_simple => 64,
            false if is_crowded && !is_simplest => 96,
            // FP8 promotion takes as many again.
            _ if arithmetic.is_fp8() && config.warps() > 8 && config.teams() == 1 => 64,
            _ if (!self.aligned || config.is_swap_ab()) && reads && is_tight => 64,
            _ if config.is_swap_ab() && converts && config.tile[0] > 128 => 64,
            _ if config.is_swap_ab() && reads => 96,
            _ if !self.aligned
                || config.is_swap_ab()
                || self.epilogue.bytes > 2.0
                || self.has_other_outputs() =>
            {
                128
            }
            _ => u32::MAX,
        }
    }

    /// Those worth trying for a B of so many columns, with K not split. They read vectors.
    pub fn candidates(&self, n: usize) -> Vec<Config> {
        if let Some(panels) = self.panels() {
            return self.packed_candidates(&panels, n);
        }
        let config = |tile, stages, kernel| Config::new(tile, stages, self.raster_group(n), kernel);
        let portable = |[m, n]: [u32; 2], depth, warps, stages| {
            config(
                [m, n, depth],
                self.useful_stages(stages),
                Kernel::Portable {
                    warps,
                    reads: Reads::Vectors,
                },
            )
        };
        let [line, half, short] = self.depths();

        let mut configs = Vec::new();
        if self.target.has_all(&Consumers::FEATURES) {
            for ([m, n, depth], kernel) in self.hopper_tiles(line) {
                let tile = [m, n, if depth == line { short } else { depth }];
                let filling = |bytes: u32| {
                    config(
                        tile,
                        (bytes / self.stage_bytes(tile)).min(MAX_STAGES),
                        kernel,
                    )
                };
                let staging = if matches!(kernel, Kernel::Hopper { .. }) {
                    filling(0).warps() * 2048
                } else {
                    0
                };
                let all = filling(self.target.shared_bytes() - 1024 - staging);
                // The blocks of a cluster would be given one SM, if it had room for two.
                let is_small = all.warps() == 4 && all.cluster() == [1; 2];
                configs.extend(
                    [all]
                        .into_iter()
                        .chain(is_small.then(|| filling(HALF_SHARED - staging))),
                );
            }
            configs.retain(|config| config.stages >= 3);
            configs.dedup();
            let swap_ab = |config: &Config| match config.kernel {
                Kernel::Hopper {
                    consumers:
                        Consumers {
                            warpgroups,
                            teams: 1,
                        },
                    cluster,
                } if self.may_swap_ab() && SWAP_AB_WIDTHS.contains(&config.tile[1]) => {
                    // With raster groups of one row, all of M runs at once on each part of B.
                    Some(Config {
                        kernel: Kernel::SwapAb {
                            warpgroups,
                            cluster,
                        },
                        raster_group: 1,
                        ..*config
                    })
                }
                _ => None,
            };
            configs.extend(Vec::from_iter(configs.iter().filter_map(swap_ab)));
            // With a K block or two, it pays to start soon, and to have many blocks at their
            // stores.
            if self.depth <= 2 * line as usize {
                let stages = 2 + u32::from(self.depth > line as usize);
                configs.extend(SHORT_K.map(|(tile, warps)| portable(tile, short, warps, stages)));
            }
        }
        configs.retain(|config| self.suits(config));
        let has_none = configs.is_empty();
        // Beside a producer that keeps its registers, the larger tiles of these would spill.
        let needs_registers = self.converts() || self.uses_fma();
        if has_none || needs_registers && !self.target.has(Feature::Wgmma) {
            configs.extend([
                portable([128, 128], half, [2, 2], 4),
                portable([128, 128], half, [2, 4], 4),
                portable([128, 64], half, [2, 2], 4),
                portable([64, 64], line, [2, 2], 4),
                portable([128, 16], line, [4, 1], 4),
                portable([32, 64], line, [1, 4], 4),
                portable([16, 64], line, [1, 4], 6),
            ]);
        }
        if self.target.mma_shape()[1] > 8 {
            // A gate halves a warp's columns.
            configs.push(portable([16, 128], line, [1, 4], 6));
        }
        if self.target.wave_size() > WARP {
            configs.push(portable([256, 128], half, [2, 2], 4));
        }
        configs.retain(|config| self.suits(config));
        configs
    }

    /// So many stages, unless loads go through registers, which hold only one stage's.
    fn useful_stages(&self, stages: u32) -> u32 {
        match self.target.has(Feature::AsyncCopy) {
            true => stages,
            false => 2,
        }
    }

    /// The height of the raster groups for a B of so many columns. Where rows of the output start
    /// within a sector, tiles that are side by side had better run together, since they share it.
    fn raster_group(&self, n: usize) -> u32 {
        let shares_sectors =
            !(n / self.gates as usize * self.output.bytes() as usize).is_multiple_of(32);
        let is_shallow =
            self.depth <= SHALLOW && n * self.depth * self.arithmetic.b_bits as usize / 8 <= CACHED;
        if n <= NARROW || shares_sectors && is_shallow {
            1
        } else {
            8
        }
    }

    /// The depths of tiles: the usual one, half of it, and one that covers a short K.
    fn depths(&self) -> [u32; 3] {
        // This depth is 128 bytes of B, but for weights of 8 bits, which take more of A's room than
        // that is worth.
        let line = 1024
            / self
                .arithmetic
                .factor
                .bits()
                .min(if self.arithmetic.b_bits == 4 { 8 } else { 64 });
        // Block scales and quantised weights take a whole line in a K block. Others need no more
        // than covers K.
        let is_whole = self.arithmetic.block.is_some()
            || self.arithmetic.b_bits < self.arithmetic.factor.bits();
        let half_line = line / 2;
        let covering = self
            .depth
            .clamp(16.max(line as usize / 4), line as usize)
            .next_power_of_two() as u32;
        if is_whole {
            [line; 3]
        } else if self.uses_fma() && !self.arithmetic.is_wide() {
            // As deep as for `f32`, which is what it becomes.
            [half_line, half_line, covering.min(half_line)]
        } else {
            [line, half_line, covering]
        }
    }

    /// Like [`Self::candidates`], for operands that are read where they are, in words or in
    /// elements.
    pub fn unaligned(&self, n: usize, reads: Reads) -> Vec<Config> {
        let [line, _, depth] = self.depths();
        // Only words are on their way while others are multiplied.
        let stages = if reads == Reads::Words {
            self.useful_stages(self.depth.div_ceil(line as usize).clamp(1, 3) as u32 + 1)
        } else {
            2
        };
        let config = |([rows, columns], warps): WarpTiling| {
            Config::new(
                [rows, columns, depth],
                stages,
                self.raster_group(n),
                Kernel::Portable { warps, reads },
            )
        };
        UNALIGNED
            .into_iter()
            .map(config)
            .filter(|config| self.suits(config))
            .collect()
    }

    /// The GEMV configurations that are worth trying. They serve only K-major operands.
    pub(super) fn gemv(&self, reads: Reads) -> Vec<Config> {
        // A block takes all of K in a K block or two if there are few, and many blocks do better
        // with fewer warps.
        let covering = self.depth.clamp(128, 8192).next_power_of_two() as u32;
        let least = if reads == Reads::Vectors {
            16 / self.arithmetic.factor.bytes()
        } else {
            4
        };
        let cuts = [covering, covering / 2, 2048, 1024, 256]
            .into_iter()
            .filter(|&depth| depth <= covering);
        let cuts = cuts.flat_map(|depth| {
            [least, 2 * least, 4 * least].map(|each| (depth.max(WARP * least), each))
        });
        let cuts = BTreeSet::from_iter(cuts.filter(|&(_, each)| each <= 16));
        let config = |[rows, columns]: [u32; 2], &(depth, each)| {
            let config = Config::new(
                [rows, columns, depth],
                1,
                1,
                Kernel::Gemv {
                    warps: depth / each / WARP,
                    reads,
                },
            );
            self.check(config).ok().filter(|_| {
                self.arithmetic.orders == K_MAJOR && self.gemv_registers(&config) <= 128
            })
        };
        GEMV_TILES
            .into_iter()
            .flat_map(|tile| cuts.iter().filter_map(move |cut| config(tile, cut)))
            .collect()
    }

    /// The tiles for Hopper, each with who multiplies it.
    fn hopper_tiles(&self, line: u32) -> Vec<([u32; 3], Kernel)> {
        // Rows that straddle cache lines take more requests, which it pays to share more widely.
        let straddles = self.is_ungrouped_gemm && !self.depth.is_multiple_of(line as usize);
        let mut tiles = Vec::new();
        for columns in [
            16, 32, 48, 64, 80, 96, 112, 128, 144, 160, 176, 192, 208, 224, 256,
        ] {
            for (rows, warpgroups, teams) in [
                (64, 1, 1),
                (64, 1, 2),
                (128, 2, 1),
                (128, 1, 2),
                (192, 3, 1),
                (256, 2, 1),
            ] {
                let clusters = &CLUSTERS[..match rows * columns {
                    ..4096 => 1,
                    _ if straddles && teams == 1 => 6,
                    _ => 4,
                }];
                let kernel = |&cluster| Kernel::Hopper {
                    consumers: Consumers { warpgroups, teams },
                    cluster,
                };
                tiles.extend(
                    clusters
                        .iter()
                        .map(|cluster| ([rows, columns, line], kernel(cluster))),
                );
                // Longer runs of each row suit memory better, and a small tile has room for them.
                tiles.extend(
                    (rows * columns <= 64 * 128 && !self.arithmetic.is_fp8())
                        .then(|| ([rows, columns, 2 * line], kernel(&[1, 1]))),
                );
            }
        }
        let mut add = |tile: [u32; 2], depth, warps| {
            tiles.push((
                [tile[0], tile[1], depth],
                Kernel::TmaMma {
                    warps,
                    cluster: [1; 2],
                },
            ))
        };
        let deep = if self.arithmetic.is_fp8() {
            line
        } else {
            2 * line
        };
        for rows in [16, 32] {
            [32, 64, 96, 128]
                .into_iter()
                .for_each(|columns| add([rows, columns], deep, [1, 4]));
            [64, 128, 192, 256]
                .into_iter()
                .for_each(|columns| add([rows, columns], deep, [1, 8]));
        }
        let has_wgmma = self.target.has(Feature::Wgmma);
        if !has_wgmma {
            for (tile @ [rows, columns], warps) in LARGE_WITHOUT_WGMMA {
                // Half the depth costs twice the barriers, but leaves room for stages in 99 KB.
                let stages = self.target.shared_bytes() / self.stage_bytes([rows, columns, line]);
                add(tile, if stages < 4 { line / 2 } else { line }, warps);
            }
        }
        if !has_wgmma || self.arithmetic.is_wide() || self.arithmetic.b_instructions.is_some() {
            add([64, 16], line, [4, 1]);
            add([32, 32], line, [2, 2]);
            add([64, 64], line, [2, 2]);
            let depth = if self.arithmetic.factor.bits() == 32 {
                line / 2
            } else {
                line
            };
            for (tile, warps) in [
                ([64, 128], [1, 8]),
                ([128, 64], [4, 2]),
                ([128, 128], [2, 4]),
                ([128, 256], [1, 8]),
                ([256, 128], [2, 4]),
            ] {
                add(tile, depth, warps);
            }
        }
        tiles
    }
}
