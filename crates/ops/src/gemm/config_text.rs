//! A configuration's fields as version 1 of the tuning file spells them.

use serde::{Deserialize, Serialize};
use warploom_runtime::lang::Consumers;

use super::{Config, Kernel, Reads};
use crate::block::MmaGrid;

/// The fields of all kernels, in the order in which they are printed.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Text {
    tile: [u32; 3],
    stages: u32,
    band: u32,
    warpgroups: Option<u32>,
    teams: Option<u32>,
    warps: Option<[u32; 2]>,
    dots: Option<u32>,
    threads: Option<[u32; 2]>,
    cluster: Option<[u32; 2]>,
    splits: Option<u32>,
    #[serde(default)]
    elastic: bool,
    #[serde(default)]
    packed: bool,
    #[serde(default)]
    words: bool,
    #[serde(default)]
    elements: bool,
}

impl From<Config> for Text {
    fn from(config: Config) -> Self {
        let common = Self {
            tile: config.tile,
            stages: config.stages,
            band: config.raster_group,
            cluster: match config.kernel {
                Kernel::Hopper { cluster, .. }
                | Kernel::SwapAb { cluster, .. }
                | Kernel::TmaMma { cluster, .. } => Some(cluster),
                Kernel::TmaPacked { .. } => Some([1; 2]),
                _ => None,
            },
            splits: (config.split_k != 1).then_some(config.split_k),
            words: config.reads() == Reads::Words,
            elements: config.reads() == Reads::Elements,
            ..Self::default()
        };
        match config.kernel {
            Kernel::Hopper {
                consumers: Consumers { warpgroups, teams },
                ..
            } => Self {
                warpgroups: Some(warpgroups),
                teams: Some(teams),
                ..common
            },
            Kernel::SwapAb { warpgroups, .. } => Self {
                warpgroups: Some(warpgroups),
                teams: Some(1),
                elastic: true,
                ..common
            },
            Kernel::TmaMma { warps, .. } | Kernel::Portable { warps, .. } => Self {
                warps: Some(warps),
                ..common
            },
            Kernel::Packed(MmaGrid::Warps(warps)) | Kernel::TmaPacked { warps } => Self {
                warps: Some(warps),
                packed: true,
                ..common
            },
            Kernel::Packed(MmaGrid::Warpgroups(warpgroups)) => Self {
                warpgroups: Some(warpgroups),
                packed: true,
                ..common
            },
            Kernel::Gemv { warps, .. } => Self {
                dots: Some(warps),
                ..common
            },
            Kernel::Simt { threads, .. } => Self {
                threads: Some(threads),
                ..common
            },
        }
    }
}

impl TryFrom<Text> for Config {
    type Error = &'static str;

    /// A field that the kernel lacks is dropped here, and [`parse_config`](crate::parse_config)
    /// then refuses the text.
    fn try_from(text: Text) -> Result<Self, Self::Error> {
        let reads = match text {
            Text { elements: true, .. } => Reads::Elements,
            Text { words: true, .. } => Reads::Words,
            _ => Reads::Vectors,
        };
        let kernel = match text {
            Text {
                warps: Some(warps),
                cluster: Some(_),
                packed: true,
                ..
            } => Kernel::TmaPacked { warps },
            Text {
                warps: Some(warps),
                packed: true,
                ..
            } => Kernel::Packed(MmaGrid::Warps(warps)),
            Text {
                warpgroups: Some(warpgroups),
                packed: true,
                ..
            } => Kernel::Packed(MmaGrid::Warpgroups(warpgroups)),
            Text {
                warpgroups: Some(warpgroups),
                cluster: Some(cluster),
                elastic: true,
                ..
            } => Kernel::SwapAb {
                warpgroups,
                cluster,
            },
            Text {
                warpgroups: Some(warpgroups),
                teams: Some(teams),
                cluster: Some(cluster),
                ..
            } => Kernel::Hopper {
                consumers: Consumers { warpgroups, teams },
                cluster,
            },
            Text {
                warps: Some(warps),
                cluster: Some(cluster),
                ..
            } => Kernel::TmaMma { warps, cluster },
            Text {
                warps: Some(warps), ..
            } => Kernel::Portable { warps, reads },
            Text {
                dots: Some(warps), ..
            } => Kernel::Gemv { warps, reads },
            Text {
                threads: Some(threads),
                ..
            } => Kernel::Simt { threads, reads },
            _ => {
                return Err(
                    "it needs `warpgroups=2,teams=1,cluster=2x1`, `warps=2x2`, `dots=8` or `threads=64x2`",
                );
            }
        };
        Ok(Self {
            split_k: text.splits.unwrap_or(1),
            ..Self::new(text.tile, text.stages, text.band, kernel)
        })
    }
}
