//! The choices that make one attention kernel.

use serde::{Deserialize, Serialize};
use warploom_runtime::lang::{Consumers, Distribution, Feature, Target};
use warploom_runtime::{Error, Result};

use super::kernels::THREADS as SIMT_THREADS;
use crate::block::MmaGrid;
use crate::plan::config_text;

/// The most splits of a sequence's keys.
pub(super) const MAX_SPLITS: u32 = 256;

/// Why a configuration cannot be used, if it cannot. The reason leaves out the configuration's
/// text, which is slow to print for each of the many that the heuristic turns down.
pub(super) type Verdict = Result<(), String>;

/// Returns a [`Verdict`] with this reason, unless the condition holds.
macro_rules! require {
    ($condition:expr, $reason:literal) => {
        if !$condition {
            return Err(format!($reason));
        }
    };
}
pub(super) use require;

/// How a kernel is cut. Any one is right, or is refused with the reason.
///
/// It prints as, and parses from, `128x128,stages=2,band=3,warpgroups=2,buffers=2` for Hopper, or
/// `16x64,stages=3,band=3,warps=1x4,splits=8` for the portable tier.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Config {
    /// `[block_m, block_n]`: the queries that a block holds, and the keys that it takes at each
    /// step. For the gradients of the keys and values it is the other way round.
    pub tile: [u32; 2],
    /// The stages of the pipeline.
    pub stages: u32,
    /// Where tiles differ in cost, heads are scheduled in raster groups whose tiles are sorted by
    /// it. A group lasts so many waves of blocks. The text calls it `band`.
    #[serde(rename = "band")]
    pub raster_waves: u32,
    /// The instructions, and what goes with them.
    #[serde(flatten)]
    pub tier: Tier,
    /// Whether the warps across a tile, or its two warpgroups, split the columns of the output.
    /// Values wider than 256 need that. Only the forward pass has it.
    #[serde(default)]
    pub split_values: bool,
    /// Whether the keys of sequences with few queries are divided evenly among the blocks, by their
    /// real lengths. Where queries are packed, those sequences get the layer's tile for decoding, and
    /// the others this one. Only the forward pass has it.
    #[serde(default)]
    pub balanced: bool,
}

/// A family of kernels.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(
    untagged,
    expecting = "it needs `warpgroups=2,buffers=2` or `warps=1x4,splits=8`, or the like"
)]
pub enum Tier {
    /// Warps that load and multiply, on any target. Only this one reads an 8-bit cache, or
    /// unaligned tensors.
    Portable {
        /// The warps down and across a tile. Only the forward pass has several across.
        warps: [u32; 2],
        /// The blocks that share each sequence's keys (split-KV). Only the forward pass has
        /// several, and a second kernel combines their results.
        splits: u32,
    },
    /// `wgmma`, TMA and persistent, specialised warps, on sm_90a.
    Hopper {
        /// The consumer warpgroups, which split a tile's rows.
        warpgroups: u32,
        /// The buffers for the rows that a block holds. With two, the next tile's arrive during
        /// this one.
        buffers: u32,
    },
    /// No tensor cores: a few lanes have each query, or each key. It suits many very short sequences,
    /// and is written `1x1,stages=1,band=0,threads=256`.
    Simt {
        /// Those of a block.
        threads: u32,
    },
}

/// The configurations of the backward pass. It prints as, and parses from, `KEYS/QUERIES`, or
/// `KEYS` alone.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(from = "OneOrTwo", into = "OneOrTwo")]
pub struct BackwardConfig {
    /// Of the kernel for the gradients of the keys and values.
    pub keys: Config,
    /// Of the kernel for the gradients of the queries. With none, the other kernel adds those up in
    /// any order.
    pub queries: Option<Config>,
}

/// The fewest waves of a raster group with which the blocks' loads come out even.
const RASTER_WAVES: u32 = 3;

impl Config {
    /// The one configuration of its tier.
    pub(super) const SIMT: Self = Self {
        raster_waves: 0,
        tier: Tier::Simt {
            threads: SIMT_THREADS,
        },
        ..Self::portable([1, 1], [0; 2], 1)
    };

    pub(super) const fn portable(tile: [u32; 2], warps: [u32; 2], stages: u32) -> Self {
        Self {
            tile,
            stages,
            raster_waves: RASTER_WAVES,
            tier: Tier::Portable { warps, splits: 1 },
            split_values: false,
            balanced: false,
        }
    }

    /// Each warpgroup has 64 rows of the tile.
    pub(super) const fn hopper(warpgroups: u32, block_n: u32, stages: u32, buffers: u32) -> Self {
        Self {
            tier: Tier::Hopper {
                warpgroups,
                buffers,
            },
            ..Self::portable([64 * warpgroups, block_n], [0; 2], stages)
        }
    }

    /// Whether a tile of the forward pass has a row for each of the heads that share a K/V head.
    pub(super) fn packs_gqa(&self) -> bool {
        !self.is_hopper() || self.split_values
    }

    /// The warps, or the warpgroups, that split the columns of the output.
    pub(super) fn value_splits(&self) -> u32 {
        match self.tier {
            Tier::Portable { warps, .. } if self.split_values => warps[1],
            Tier::Hopper { warpgroups, .. } if self.split_values => warpgroups,
            _ => 1,
        }
    }

    /// The same with a balanced schedule in place of any splits.
    pub(super) fn into_balanced(self) -> Self {
        Self {
            balanced: true,
            ..self.with_splits(1)
        }
    }

    pub(super) fn is_hopper(&self) -> bool {
        matches!(self.tier, Tier::Hopper { .. })
    }

    pub(super) fn splits(&self) -> u32 {
        if let Tier::Portable { splits, .. } = self.tier {
            splits
        } else {
            1
        }
    }

    /// The same with so many splits, if its tier has them.
    pub(super) fn with_splits(mut self, count: u32) -> Self {
        if let Tier::Portable { splits, .. } = &mut self.tier {
            *splits = count;
        }
        self
    }

    pub(super) fn mma_grid(&self) -> MmaGrid {
        match self.tier {
            Tier::Portable { warps, .. } => MmaGrid::Warps(warps),
            Tier::Hopper { warpgroups, .. } => MmaGrid::Warpgroups(warpgroups),
            Tier::Simt { .. } => MmaGrid::Warps([1, 1]),
        }
    }

    /// Those that each have other scores.
    fn score_grid(&self) -> MmaGrid {
        match self.mma_grid() {
            MmaGrid::Warps([down, _]) if self.split_values => MmaGrid::Warps([down, 1]),
            MmaGrid::Warpgroups(_) if self.split_values => MmaGrid::Warpgroups(1),
            grid => grid,
        }
    }

    /// The warps, or the warpgroups, down and across a tile of scores.
    pub(super) fn warp_grid(&self) -> [u32; 2] {
        self.score_grid().counts()
    }

    /// The rows and columns of the scores of one warp, or of one warpgroup.
    pub(super) fn warp_tile(&self) -> [u32; 2] {
        [0, 1].map(|dim| self.tile[dim] / self.warp_grid()[dim])
    }

    /// Which thread and register holds each score of a block's tile, or why it is no configuration
    /// for the target.
    pub fn distribution(&self, target: Target) -> Result<Distribution> {
        self.unless_refused(self.validate(target))?;
        if *self == Self::SIMT {
            return Ok(Distribution::new());
        }
        Ok(self.score_grid().distribution(self.tile, target))
    }

    pub(super) fn unless_refused(self, verdict: Verdict) -> Result<Self> {
        verdict
            .map(|()| self)
            .map_err(|reason| Error::invalid("attention", format!("{self}: {reason}")))
    }

    /// Refuses what no kernel could be traced from. Tracing finds the rest.
    pub(super) fn validate(&self, target: Target) -> Verdict {
        let Self {
            tile,
            stages,
            raster_waves,
            tier,
            ..
        } = *self;
        if *self == Self::SIMT {
            return Ok(());
        }
        let [down, across] = self.warp_grid();
        let is_sane = tile.iter().all(|side| (16..=256).contains(side))
            && (2..=8).contains(&stages)
            && raster_waves <= 1024;
        require!(
            is_sane,
            "a tile's sides are 16 to 256, stages 2 to 8, and `band` is up to 1024"
        );
        let mma_rows = match tier {
            Tier::Simt { .. } => return Err(format!("its tier has only `{}`", Self::SIMT)),
            Tier::Portable { warps, splits } => {
                require!(
                    splits == 1 || !self.balanced,
                    "a balanced one has no splits"
                );
                let is_sane = (1..=8).contains(&warps[0].saturating_mul(warps[1]))
                    && (1..=MAX_SPLITS).contains(&splits);
                require!(
                    is_sane,
                    "a block has 1 to 8 warps, and splits are 1 to {MAX_SPLITS}"
                );
                16
            }
            Tier::Hopper {
                warpgroups,
                buffers,
            } => {
                let features = target
                    .require(&[Feature::Wgmma])
                    .and(target.require(&Consumers::FEATURES));
                features.map_err(|missing| missing.to_string())?;
                let is_sane = (1..=4).contains(&warpgroups) && (1..=2).contains(&buffers);
                require!(is_sane, "warpgroups are 1 to 4, and buffers 1 or 2");
                require!(
                    !self.split_values || [tile[0], warpgroups, buffers] == [64, 2, 1],
                    "to split the values it has 64 rows, 2 warpgroups and 1 buffer"
                );
                64
            }
        };
        let units = [down * mma_rows, across * 16];
        let divides = tile
            .iter()
            .zip(units)
            .all(|(side, unit)| side.is_multiple_of(unit));
        require!(divides, "its tile must be a multiple of {units:?}");
        Ok(())
    }

    /// The registers of a consumer's thread, after `setmaxnreg` on Hopper.
    pub(super) fn registers(&self) -> u32 {
        match self.tier {
            Tier::Hopper { warpgroups: 2, .. } => 240,
            Tier::Hopper { warpgroups: 3, .. } => 160,
            Tier::Hopper { warpgroups: 4, .. } => 112,
            _ => 255,
        }
    }

    /// The registers that a thread takes for an accumulator of so many columns.
    pub(super) fn registers_for(&self, columns: u32) -> u32 {
        self.warp_tile()[0] * columns / if self.is_hopper() { 128 } else { 32 }
    }
}

/// A [`BackwardConfig`] as its text has it.
#[derive(Serialize, Deserialize)]
#[serde(
    untagged,
    expecting = "it is one like `128x64,stages=2,band=3,warpgroups=2,buffers=1`, or two joined by `/`"
)]
enum OneOrTwo {
    One(Config),
    Two([Config; 2]),
}

impl From<BackwardConfig> for OneOrTwo {
    fn from(BackwardConfig { keys, queries }: BackwardConfig) -> Self {
        queries.map_or(Self::One(keys), |queries| Self::Two([keys, queries]))
    }
}

impl From<OneOrTwo> for BackwardConfig {
    fn from(configs: OneOrTwo) -> Self {
        match configs {
            OneOrTwo::One(keys) => Self {
                keys,
                queries: None,
            },
            OneOrTwo::Two([keys, queries]) => Self {
                keys,
                queries: Some(queries),
            },
        }
    }
}

config_text!(Config, "attention");
config_text!(BackwardConfig, "attention");
