//! The choice of configurations: the few kernels that serve a layer by default, and the candidates
//! for the tuner.
//!
//! [`resources`] says which configurations fit a multiprocessor, and [`cost`] how long each takes
//! in the [`forward`] pass.

mod cost;
mod forward;
mod resources;

use std::cmp::Reverse;

pub(super) use forward::Parts;
pub(super) use resources::Mainloop;
use warploom_runtime::Device;
use warploom_runtime::lang::Target;
use warploom_runtime::lang::ir::Type;

use super::batch::{BatchFlags, Sizes};
use super::layer::Layer;
use super::{BackwardConfig, Config};

/// The smallest kernel, for when no other fits.
const FALLBACK: Config = Config::portable([16, 16], [1, 1], 2);

/// A layer, the flags of a batch, and the device that they run on.
#[derive(Clone, Copy)]
pub(super) struct Model<'a> {
    pub(super) layer: &'a Layer,
    flags: BatchFlags,
    target: Target,
    sms: u32,
}

impl<'a> Model<'a> {
    pub(super) fn new(layer: &'a Layer, flags: BatchFlags, device: &Device) -> Self {
        Self {
            layer,
            flags,
            target: device.target(),
            sms: device.sm_count(),
        }
    }

    /// The default of the backward pass.
    pub(super) fn backward(&self, sizes: Sizes) -> BackwardConfig {
        let [largest, narrow_dq, narrow, simt] = self.backward_defaults();
        let has_many_heads = sizes.sequences * self.layer.heads >= 4 * self.sms as usize;
        let rows = sizes.queries * self.layer.group() as usize;
        match (sizes.queries, sizes.keys) {
            // A packed sequence may be much longer than the mean.
            _ if !has_many_heads || self.flags.varlen_q || self.flags.varlen_k => largest,
            (_, ..=64) if rows <= 8 => simt,
            (..=32, ..=32) => narrow,
            (..=32, _) => narrow_dq,
            _ => largest,
        }
    }

    /// The largest tiles; then for many short sequences one warp's tile for dQ, the same for both
    /// kernels, and no tiles at all.
    pub(super) fn backward_defaults(&self) -> [BackwardConfig; 4] {
        let largest = self.largest_backward();
        let both = |config| {
            let fits = |mainloop| self.is_spill_free(mainloop, config);
            let both = BackwardConfig {
                keys: config,
                queries: Some(config),
            };
            if fits(Mainloop::Dq) && fits(Mainloop::DkDv { adds_dq: false }) {
                both
            } else {
                largest
            }
        };
        let narrow = both(FALLBACK);
        let narrow_dq = BackwardConfig {
            keys: largest.keys,
            ..narrow
        };
        [largest, narrow_dq, narrow, both(Config::SIMT)]
    }

    /// For each kernel the largest tile that fits.
    fn largest_backward(&self) -> BackwardConfig {
        let best = |mainloop| {
            let hopper = self.first_fit(mainloop, self.hoppers(mainloop, 2, &[128, 64, 32]));
            hopper
                .or_else(|| self.first_fit(mainloop, self.portables()))
                .unwrap_or(FALLBACK)
        };
        BackwardConfig {
            keys: best(Mainloop::DkDv { adds_dq: false }),
            queries: Some(best(Mainloop::Dq)),
        }
    }

    /// The first of some configurations that does not spill. Or else, of those that run at all, the last
    /// with the narrowest tile and the most warps to share its copies.
    fn first_fit(
        &self,
        mainloop: Mainloop,
        configs: impl IntoIterator<Item = Config>,
    ) -> Option<Config> {
        let fitting = Vec::from_iter(
            configs
                .into_iter()
                .filter(|&config| self.fits(mainloop, config)),
        );
        let spill_free = fitting
            .iter()
            .find(|&&config| self.has_spare_registers(mainloop, config));
        let lightest = || {
            let lightness = |config: &&Config| (Reverse(config.tile[1]), config.mma_grid().warps());
            fitting.iter().max_by_key(lightness)
        };
        spill_free.or_else(lightest).copied()
    }

    /// Hopper's configurations for so many warpgroups, from the best. Those that leave the epilogue
    /// shared memory for its TMA stores come first.
    fn hoppers(&self, mainloop: Mainloop, warpgroups: u32, block_ns: &[u32]) -> Vec<Config> {
        if !self.suits_hopper() {
            return Vec::new();
        }
        // In `f32` a stage is one of a step's six planes.
        let pipelines = match self.layer.input {
            Type::F32 => [(8, 1), (7, 1), (6, 1), (4, 1)],
            _ => [(4, 2), (3, 2), (2, 2), (2, 1)],
        };
        let pipelines = |&block_n: &u32| {
            pipelines.map(|(stages, buffers)| Config::hopper(warpgroups, block_n, stages, buffers))
        };
        let configs = block_ns.iter().flat_map(pipelines);
        let (with_room, others): (Vec<_>, Vec<_>) =
            configs.partition(|&config| self.has_room_for_epilogue(mainloop, config));
        [with_room, others].concat()
    }

    /// The portable configurations with 16 rows to a warp, from the best.
    fn portables(&self) -> impl Iterator<Item = Config> {
        let block_ns: &[u32] = if self.flags.aligned_inputs {
            &[64, 32, 16]
        } else {
            &[16]
        };
        let with_warps = move |warps| {
            block_ns
                .iter()
                .map(move |&block_n| Config::portable([16 * warps, block_n], [warps, 1], 2))
        };
        [4, 2].into_iter().flat_map(with_warps)
    }

    /// The default, and then the default with each other choice for one of its kernels.
    pub(super) fn backward_candidates(
        &self,
        sizes: Sizes,
        in_any_order: bool,
    ) -> Vec<BackwardConfig> {
        let default = self.largest_backward();
        let mut others = Vec::new();
        if self.backward(sizes) != default {
            others.extend(self.backward_defaults());
        }
        if in_any_order {
            let mainloop = Mainloop::DkDv { adds_dq: true };
            let hoppers = self.hoppers(mainloop, 2, &[128, 64]);
            let best = hoppers
                .into_iter()
                .find(|&config| self.is_spill_free(mainloop, config));
            let fused = best.into_iter().chain(self.trials(mainloop));
            others.extend(fused.map(|keys| BackwardConfig {
                keys,
                queries: None,
            }));
        }
        for keys in self.trials(Mainloop::DkDv { adds_dq: false }) {
            others.push(BackwardConfig { keys, ..default });
        }
        for queries in self.trials(Mainloop::Dq) {
            others.push(BackwardConfig {
                queries: Some(queries),
                ..default
            });
        }
        distinct(self.backward(sizes), others)
    }

    /// The configurations of one kernel that are worth a trial where there are many queries.
    fn trials(&self, mainloop: Mainloop) -> Vec<Config> {
        let mut all = Vec::new();
        for stages in [2, 3] {
            if self.suits_hopper() {
                for (warpgroups, buffers) in [(2, 1), (2, 2), (3, 1), (3, 2), (4, 2)] {
                    all.extend(
                        [32, 64, 80, 96, 128, 176]
                            .map(|block_n| Config::hopper(warpgroups, block_n, stages, buffers)),
                    );
                }
            } else {
                for (block_m, warps) in [(64, 4), (128, 4), (128, 8)] {
                    all.extend(
                        [16, 32, 64, 128].map(|block_n| {
                            Config::portable([block_m, block_n], [warps, 1], stages)
                        }),
                    );
                }
            }
        }
        all.retain(|&config| self.is_spill_free(mainloop, config));
        // A tile never wins if one of the same height and twice its width fits.
        let is_outdone = |&Config {
                              tile: [block_m, block_n],
                              ..
                          }: &Config| {
            all.iter()
                .any(|other| other.tile[0] == block_m && other.tile[1] >= 2 * block_n)
        };
        all.iter()
            .filter(|config| !is_outdone(config))
            .copied()
            .collect()
    }
}

fn distinct<C: PartialEq>(first: C, others: Vec<C>) -> Vec<C> {
    let mut all = vec![first];
    for config in others {
        if !all.contains(&config) {
            all.push(config);
        }
    }
    all
}
