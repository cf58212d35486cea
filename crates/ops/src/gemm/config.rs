//! The choices that make one GEMM kernel.

use serde::{Deserialize, Serialize};
use warploom_runtime::lang::{Consumers, Distribution, Feature, Target, WARP};
use warploom_runtime::{Error, Result, ensure};

use super::NAME;
use super::config_text::Text;
use crate::block::MmaGrid;
use crate::plan::config_text;

/// The most stages that the heuristic gives a pipeline, and that narrow swap-AB tiles make room
/// for.
pub(super) const MAX_STAGES: u32 = 12;

/// The most elements of A and B that a GEMV thread holds at once.
const MAX_GEMV_ELEMENTS: u32 = 160;
/// The longest side of a SIMT thread's tile, and the most sums in it.
const MAX_SIMT_SIDE: u32 = 16;
const MAX_SIMT_SUMS: u32 = 64;

/// How a GEMM's kernel is tiled. Any one is right, or is refused with the reason.
///
/// It prints as, and parses from, the tile, the stages, the raster group as `band`, the
/// [`Kernel`]'s fields, and `splits` if K is split:
/// `128x256x64,stages=4,band=8,warpgroups=2,teams=1,cluster=2x1,splits=4`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(into = "Text", try_from = "Text")]
pub struct Config {
    /// The M, N and K of a block's tile, or in the [SIMT kernel](Kernel::Simt) of a thread's.
    pub tile: [u32; 3],
    /// The stages of the pipeline in shared memory.
    pub stages: u32,
    /// The height of a raster group, in clusters. See [`Tiling`](warploom_runtime::lang::Tiling).
    pub raster_group: u32,
    /// The most split-K slices. If there are several, a second kernel reduces their partial sums.
    pub split_k: u32,
    /// The kernel, and the choices that only it has.
    pub kernel: Kernel,
}

config_text!(Config, NAME);

/// A kernel. Their files are in [`compose`](super::compose).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Kernel {
    /// Persistent and warp-specialised, with TMA and `wgmma`, on sm_90a. Its text is
    /// `warpgroups=2,teams=1,cluster=2x1`.
    Hopper {
        /// The warpgroups that split a tile's rows, and the ping-pong teams of them.
        consumers: Consumers,
        /// The blocks down and across that multicast their loads.
        cluster: [u32; 2],
    },
    /// The same on the transposed product, with a tile width that each launch fits to M. The rows
    /// of the tile and of the cluster lie along N, and the tile's columns are its greatest width.
    /// Its text is Hopper's, and ends in `elastic`.
    SwapAb {
        /// The warpgroups that split a tile's rows.
        warpgroups: u32,
        /// The blocks down and across that multicast their loads.
        cluster: [u32; 2],
    },
    /// Hopper's pipeline under `mma.sync`: for Blackwell, for few rows, and for operands that `wgmma`
    /// cannot take. Its text is `warps=1x4,cluster=1x1`.
    TmaMma {
        /// The warps down and across a tile: a multiple of four in all.
        warps: [u32; 2],
        /// The blocks down and across that multicast their loads.
        cluster: [u32; 2],
    },
    /// Warps that load stages ahead, by `cp.async` or through registers, and multiply them. It runs on
    /// any target. Its text is `warps=2x2`.
    Portable {
        /// The warps down and across a tile.
        warps: [u32; 2],
        /// The width of its loads.
        reads: Reads,
    },
    /// For packed weights, which its warps or warpgroups decode. Their grid lies along N and K, and
    /// the tile's rows are M all the same. Its text is `warps=2x4,packed` or `warpgroups=2,packed`.
    Packed(MmaGrid),
    /// The same for warps that TMA feeds. Its text is `warps=1x4,cluster=1x1,packed`.
    TmaPacked {
        /// The warps along N and K: a multiple of four in all.
        warps: [u32; 2],
    },
    /// No tensor cores and one stage, in registers: a block's threads share the K of a few dot
    /// products. Its text is `dots=8`.
    Gemv {
        /// The warps of a block.
        warps: u32,
        /// The width of its loads.
        reads: Reads,
    },
    /// No tensor cores and no shared memory, for tiny matrices: each thread has a tile of its own,
    /// and a block as many matrices as its threads cover. Its text is `threads=64x2`.
    Simt {
        /// The threads down and across a block: whole warps in all.
        threads: [u32; 2],
        /// The width of its loads.
        reads: Reads,
    },
}

/// The width of a kernel's loads. An operand that is not aligned to it is packed first. The text of
/// a configuration ends in `elements` or `words` for those.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Reads {
    /// One element at a time, from any contiguous rows.
    Elements,
    /// Four bytes at a time, which is the least that `cp.async` copies.
    Words,
    /// Sixteen bytes at a time.
    Vectors,
}

impl Reads {
    /// The bytes of a load, for elements of so many.
    pub(super) fn bytes(self, element: u32) -> u32 {
        match self {
            Self::Elements => element,
            Self::Words => element.max(4),
            Self::Vectors => 16,
        }
    }
}

impl Config {
    /// One that does not split K.
    pub const fn new(tile: [u32; 3], stages: u32, raster_group: u32, kernel: Kernel) -> Self {
        Self {
            tile,
            stages,
            raster_group,
            split_k: 1,
            kernel,
        }
    }

    /// The plainest for a block of these warps or warpgroups.
    pub(crate) fn of_grid(tile: [u32; 3], stages: u32, grid: MmaGrid) -> Self {
        let kernel = match grid {
            MmaGrid::Warpgroups(warpgroups) => Kernel::Hopper {
                consumers: Consumers {
                    warpgroups,
                    teams: 1,
                },
                cluster: [1; 2],
            },
            MmaGrid::Warps(warps) => Kernel::Portable {
                warps,
                reads: Reads::Vectors,
            },
        };
        Self::new(tile, stages, 1, kernel)
    }

    /// The width of its loads.
    pub fn reads(&self) -> Reads {
        match self.kernel {
            Kernel::Portable { reads, .. }
            | Kernel::Gemv { reads, .. }
            | Kernel::Simt { reads, .. } => reads,
            _ => Reads::Vectors,
        }
    }

    /// The consumers and the cluster, if it is warp-specialised.
    pub fn specialized(&self) -> Option<(Consumers, [u32; 2])> {
        let one_team = |warpgroups| Consumers {
            warpgroups,
            teams: 1,
        };
        match self.kernel {
            Kernel::Hopper { consumers, cluster } => Some((consumers, cluster)),
            Kernel::SwapAb {
                warpgroups,
                cluster,
            } => Some((one_team(warpgroups), cluster)),
            Kernel::TmaMma {
                warps: [down, across],
                cluster,
            } => Some((one_team(down * across / 4), cluster)),
            Kernel::Packed(MmaGrid::Warpgroups(_)) | Kernel::TmaPacked { .. } => {
                Some((one_team(self.mma_grid().warps() / 4), [1; 2]))
            }
            _ => None,
        }
    }

    pub(super) fn uses_wgmma(&self) -> bool {
        self.mma_grid().is_asynchronous()
    }

    pub(super) fn is_swap_ab(&self) -> bool {
        matches!(self.kernel, Kernel::SwapAb { .. })
    }

    pub(super) fn is_packed(&self) -> bool {
        matches!(self.kernel, Kernel::Packed(_) | Kernel::TmaPacked { .. })
    }

    /// Whether several warps divide the depth of each stage.
    pub(super) fn shares_k(&self) -> bool {
        self.is_packed() && self.accumulator_grid()[1] > 1
    }

    pub(super) fn is_gemv(&self) -> bool {
        matches!(self.kernel, Kernel::Gemv { .. })
    }

    pub(super) fn is_simt(&self) -> bool {
        matches!(self.kernel, Kernel::Simt { .. })
    }

    /// Whether it multiplies tiles in shared memory, rather than elements in registers.
    pub(super) fn uses_mma(&self) -> bool {
        !self.is_gemv() && !self.is_simt()
    }

    /// The tiles that a block has at once.
    pub(super) fn tiles_per_block(&self) -> u32 {
        match self.kernel {
            Kernel::Simt { threads, .. } => threads[0] * threads[1],
            _ => 1,
        }
    }

    /// The blocks down and across a cluster.
    pub(crate) fn cluster(&self) -> [u32; 2] {
        self.specialized().map_or([1; 2], |(_, cluster)| cluster)
    }

    /// The rows of a cluster's tile.
    pub(super) fn cluster_rows(&self) -> u32 {
        self.tile[0] * self.cluster()[0]
    }

    /// The ping-pong teams of consumers.
    pub(crate) fn teams(&self) -> u32 {
        self.specialized()
            .map_or(1, |(consumers, _)| consumers.teams)
    }

    /// The warps that multiply.
    pub(super) fn warps(&self) -> u32 {
        match self.kernel {
            Kernel::Gemv { warps, .. } => warps,
            Kernel::Simt { .. } => self.tiles_per_block() / WARP,
            _ => {
                self.accumulator_grid().iter().product::<u32>()
                    * self.warps_per_accumulator()
                    * self.teams()
            }
        }
    }

    /// The warps, or the warpgroups, of one team. Those of the GEMV and SIMT kernels count as one.
    pub fn mma_grid(&self) -> MmaGrid {
        match self.kernel {
            Kernel::Hopper { consumers, .. } => MmaGrid::Warpgroups(consumers.warpgroups),
            Kernel::SwapAb { warpgroups, .. } => MmaGrid::Warpgroups(warpgroups),
            Kernel::TmaMma { warps, .. }
            | Kernel::Portable { warps, .. }
            | Kernel::TmaPacked { warps } => MmaGrid::Warps(warps),
            Kernel::Packed(grid) => grid,
            Kernel::Gemv { .. } | Kernel::Simt { .. } => MmaGrid::Warps([1; 2]),
        }
    }

    /// How many accumulators lie down and across a tile.
    pub(super) fn accumulator_grid(&self) -> [u32; 2] {
        self.mma_grid().counts()
    }

    pub(super) fn warps_per_accumulator(&self) -> u32 {
        self.mma_grid().warps_per_accumulator()
    }

    /// The rows and columns of one accumulator.
    pub(super) fn accumulator_shape(&self) -> [u32; 2] {
        [0, 1].map(|dim| self.tile[dim] / self.accumulator_grid()[dim])
    }

    /// The registers that each thread has of an accumulator whose sums have so many bytes.
    pub(super) fn accumulator_registers(&self, sum_bytes: usize) -> u32 {
        let [rows, columns] = self.accumulator_shape();
        rows * columns * sum_bytes as u32 / (4 * WARP * self.warps_per_accumulator())
    }

    /// Which thread and register holds each sum of a block's tile, or why it is no configuration
    /// for the target.
    pub fn distribution(&self, target: Target) -> Result<Distribution> {
        self.check(target)?;
        Ok(match self.kernel {
            Kernel::Gemv { .. } => Distribution::coalesced(self.accumulator_shape(), WARP, 1),
            Kernel::Simt { .. } => Distribution::per_thread(self.accumulator_shape()),
            // That of the warps which run the epilogue.
            _ if self.is_packed() => {
                let grid = self.mma_grid();
                let first = if grid.is_asynchronous() {
                    grid
                } else {
                    MmaGrid::Warps([grid.counts()[0], 1])
                };
                first.distribution([self.tile[1], self.tile[0]], target).t()
            }
            _ => self
                .mma_grid()
                .distribution([self.tile[0], self.tile[1]], target),
        })
    }

    /// Refuses what is a kernel for no problem.
    pub(super) fn check(&self, target: Target) -> Result<()> {
        let is_sane = (1..=4096).contains(&self.raster_group) && self.split_k > 0;
        ensure!(
            is_sane,
            NAME,
            "{self}: a band is 1 to 4096, and splits are 1 or more"
        );
        match self.kernel {
            Kernel::Gemv { warps, .. } => self.check_gemv(warps),
            Kernel::Simt { threads, .. } => self.check_simt(threads),
            _ => self.check_tiled(target),
        }
    }

    fn check_tiled(&self, target: Target) -> Result<()> {
        let require = |features| {
            target
                .require(features)
                .map_err(|why| Error::invalid(NAME, format!("{self}: {why}")))
        };
        if self.uses_wgmma() {
            require(&[Feature::Wgmma])?;
        }
        if self.specialized().is_some() {
            require(&Consumers::FEATURES)?;
        }
        let [down, across] = self.accumulator_grid();
        let are_counts = |counts: &[u32]| counts.iter().all(|count| (1..=16).contains(count));
        let is_sane = self.tile.iter().all(|side| (4..=1024).contains(side))
            && (2..=32).contains(&self.stages)
            && are_counts(&[down, across])
            && are_counts(&[self.teams()])
            && are_counts(&self.cluster());
        ensure!(
            is_sane,
            NAME,
            "{self}: a tile's sides are 4 to 1024, stages 2 to 32, and other counts 1 to 16"
        );

        let most = target.max_cluster();
        let blocks = self.cluster().iter().product::<u32>();
        ensure!(
            blocks <= most,
            NAME,
            "{self}: a cluster has up to {most} blocks on this {target}"
        );
        let [rows, columns] = [
            down * 16 * self.warps_per_accumulator(),
            target.mma_shape()[1],
        ];
        let units = match self.is_packed() {
            true => [columns, rows],
            false => [rows, across * columns],
        };
        let divides = self
            .tile
            .iter()
            .zip(units)
            .all(|(side, unit)| side.is_multiple_of(unit));
        ensure!(
            divides,
            NAME,
            "{self}: its tile must be a multiple of {units:?}"
        );
        let fills_warpgroups = self.specialized().is_none() || self.warps().is_multiple_of(4);
        let fits = fills_warpgroups && self.warps() <= 16;
        ensure!(
            fits,
            NAME,
            "{self}: up to 16 warps multiply, and on Hopper they come in fours"
        );
        ensure!(
            self.teams() == 1 || self.split_k == 1,
            NAME,
            "{self}: ping-pong teams cannot split K"
        );
        Ok(())
    }

    fn check_simt(&self, [down, across]: [u32; 2]) -> Result<()> {
        ensure!(
            [self.stages, self.raster_group, self.split_k] == [1; 3],
            NAME,
            "{self}: its stages, band and splits are 1"
        );
        let threads = down.saturating_mul(across);
        ensure!(
            (1..=256).contains(&threads) && threads.is_multiple_of(WARP),
            NAME,
            "{self}: a block has 1 to 8 whole warps"
        );
        let is_side = |side| (1..=MAX_SIMT_SIDE).contains(side);
        ensure!(
            self.tile.iter().all(is_side) && self.tile[0] * self.tile[1] <= MAX_SIMT_SUMS,
            NAME,
            "{self}: a thread's tile has sides of 1 to {MAX_SIMT_SIDE}, and up to {MAX_SIMT_SUMS} sums"
        );
        Ok(())
    }

    fn check_gemv(&self, warps: u32) -> Result<()> {
        let [rows, columns, block_k] = self.tile;
        let is_sane = [rows, columns, warps]
            .iter()
            .all(|&count| count.is_power_of_two() && count <= 16);
        ensure!(
            is_sane && self.stages == 1,
            NAME,
            "{self}: rows, columns and warps are 1, 2, 4, 8 or 16, and stages 1"
        );
        let threads = warps * WARP;
        let per_thread = block_k / threads;
        let divides = per_thread > 0 && block_k.is_multiple_of(threads);
        ensure!(
            divides,
            NAME,
            "{self}: its depth must be a multiple of {threads}"
        );
        let fits = rows * columns <= WARP && per_thread <= MAX_GEMV_ELEMENTS / (rows + columns);
        ensure!(
            fits,
            NAME,
            "{self}: a thread holds up to {WARP} sums, and {MAX_GEMV_ELEMENTS} elements of a K block"
        );
        Ok(())
    }
}
