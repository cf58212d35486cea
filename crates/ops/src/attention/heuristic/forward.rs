//! The configurations of the forward pass.

use warploom_runtime::lang::ir::Type;

use super::{FALLBACK, Mainloop, Model, distinct};
use crate::attention::Config;
use crate::attention::batch::{BatchFlags, Sizes};
use crate::attention::config::MAX_SPLITS;
use crate::attention::kernels::mma_dim;

/// See [`Model::exclusive_decode`].
const EXCLUSIVE_DECODE: Config = Config::portable([16, 128], [1, 4], 2);
/// The most keys that a tile takes in, for [`Model::one_warp`] to be considered.
const FEW_KEYS: f64 = 256.0;
/// The most rows that a sequence has of each K/V head, for its keys to be balanced in a tile that
/// has fewer.
pub(super) const MAX_BALANCED_ROWS: usize = 512;

/// The most slots of a batch's caches that are copied to the workspace for Hopper's kernel.
const MAX_COPIED_TOKENS: usize = 1 << 20;

/// The most that a decode's stages hold. With more on its way, the memory is slower.
const RING_BYTES: u32 = 64 << 10;

/// How a [balanced](Config::balanced) launch divides a batch.
#[derive(Clone, Copy)]
pub(in crate::attention) struct Parts {
    /// Those that the keys are cut into: none if they may not be cut.
    pub(in crate::attention) count: usize,
    /// The most queries of a sequence that the launch takes.
    pub(in crate::attention) most_queries: usize,
}

impl Model<'_> {
    /// The default: the member of the [kernel set](Self::forward_set) with the fewest cycles, on the
    /// schedule that suits the batch.
    pub(in crate::attention) fn forward(&self, sizes: Sizes) -> Config {
        // A packed sequence may be much longer than the mean.
        if !(self.flags.varlen_q || self.flags.varlen_k)
            && self.suits_simt(sizes)
            && self.fits(Mainloop::Forward, Config::SIMT)
        {
            return Config::SIMT;
        }
        let best = self.fastest(sizes, |_| true);
        if !self.may_balance() {
            return best;
        }
        let rows = sizes.queries * self.layer.group() as usize;
        let has_few_keys = Some(best) == self.one_warp();
        if self.may_be_mixed() {
            // Sequences of a few queries each, as in speculative decoding, may need splits more.
            let needs_splits =
                best.splits() > 1 && sizes.queries > self.parts(self.short(), sizes).most_queries;
            if has_few_keys || needs_splits && sizes.queries * sizes.sequences < 128 {
                return best;
            }
            // As if one sequence had all the queries that steps of decode leave.
            let queries = (sizes.queries.max(1) - 1) * sizes.sequences + 1;
            let chunk = Sizes {
                sequences: 1,
                queries: queries.max(512),
                ..sizes
            };
            return self
                .fastest(chunk, |config| self.is_for_prefill(config))
                .into_balanced();
        }
        let most_rows = if best.split_values {
            MAX_BALANCED_ROWS
        } else {
            best.tile[0] as usize
        };
        let is_decode =
            best.packs_gqa() && !self.flags.varlen_q && (rows <= most_rows || sizes.queries == 1);
        // Hopper's kernel has no other way to share a sequence's keys.
        // Equal splits of a single sequence are balanced already.
        let needs_balance = self.flags.has_key_lengths && sizes.sequences > 1 || best.is_hopper();
        if is_decode && needs_balance && !has_few_keys && !self.layer.is_batch_invariant {
            best.into_balanced()
        } else {
            best
        }
    }

    /// Whether there are registers for a balanced schedule. Products by multiply-adds leave none.
    fn may_balance(&self) -> bool {
        self.layer.element != Type::F32
            && self.target.has_mma(self.layer.element)
            && !self.flags.has_block_mask
            && self.has_spare_registers(Mainloop::Forward, self.short())
    }

    /// Whether its sequences may be chunks of prefill beside steps of decode.
    fn may_be_mixed(&self) -> bool {
        self.flags.varlen_q && self.flags.has_key_lengths
    }

    fn is_for_prefill(&self, config: Config) -> bool {
        let may_follow = |config: &Config| !config.is_hopper() || !self.prepares_kv();
        let tallest = self
            .forward_set()
            .into_iter()
            .filter(may_follow)
            .map(|other| other.tile[0])
            .max();
        may_follow(&config) && config.tile[0] >= tallest.unwrap_or(0).min(64)
    }

    /// The tile for the steps of decode among packed queries.
    pub(in crate::attention) fn short(&self) -> Config {
        let sizes = Sizes {
            sequences: 4 * self.sms as usize,
            queries: 1,
            keys: 4096,
        };
        self.fastest(sizes, |config| config.packs_gqa())
            .into_balanced()
    }

    /// As many as fill the device once.
    pub(in crate::attention) fn parts(&self, config: Config, sizes: Sizes) -> Parts {
        let block_m = config.tile[0] as usize;
        let group = self.layer.group() as usize;
        let most_queries = if self.flags.varlen_q {
            (block_m / group).max(1)
        } else {
            sizes.queries
        };
        let blocks_per_part = self.layer.kv_heads * (most_queries * group).div_ceil(block_m);
        let resident_blocks = (self.sms * self.blocks_per_sm(config)) as usize;
        let count = (resident_blocks / blocks_per_part.max(1)).max(1);
        Parts {
            count: if self.layer.is_batch_invariant {
                0
            } else {
                count
            },
            most_queries,
        }
    }

    /// Of the members of the kernel set that are `allowed`, with the splits that suit a batch.
    fn fastest(&self, sizes: Sizes, allowed: impl Fn(Config) -> bool) -> Config {
        let exclusive = self.exclusive_decode();
        let one_warp = self.one_warp();
        // A copy of a cache has room for all its tokens, however few are in use.
        let may_copy = !self.flags.has_key_lengths
            || sizes.sequences.saturating_mul(sizes.keys) <= MAX_COPIED_TOKENS;
        let is_allowed = |config: &Config| {
            allowed(*config) && (may_copy || !config.is_hopper() || !self.prepares_kv())
        };
        let members = self.forward_set().into_iter().filter(is_allowed);
        let estimates = members.filter_map(|config| {
            let estimate = self.estimate(config, sizes);
            let is_exclusive = Some(config) == exclusive;
            let keeps_memory_busy = if is_exclusive {
                // With one block to a multiprocessor, no other block streams during a split's
                // prologue or beside a last wave that is short.
                estimate.config.splits() == 1 && estimate.fills_last_wave
            } else {
                Some(config) != one_warp || estimate.waves >= 4.0 && estimate.keys <= FEW_KEYS
            };
            keeps_memory_busy.then_some((estimate, is_exclusive))
        });
        // One block of 128 keys does the work of two of 64, so they tie. The tie goes to the fewer,
        // longer streams.
        let best =
            estimates.min_by_key(|(estimate, is_exclusive)| (estimate.cycles, !is_exclusive));
        best.map_or_else(|| self.smallest(), |(estimate, _)| estimate.config)
    }

    fn smallest(&self) -> Config {
        match self.layer.has_wide_values() {
            true => split_values(Config::portable([16, 16], [1, 4], 2)),
            false => FALLBACK,
        }
    }

    /// The few kernels among which it chooses, whatever the sizes are. They have no schedule yet.
    pub(in crate::attention) fn forward_set(&self) -> Vec<Config> {
        let kernels = if self.layer.has_wide_values() {
            self.wide_set()
        } else {
            self.narrow_set()
        };
        let set = Vec::from_iter(kernels.into_iter().flatten());
        if set.is_empty() {
            vec![self.smallest()]
        } else {
            set
        }
    }

    /// Every configuration that [`Self::forward`] can give, but for the count of its splits.
    pub(in crate::attention) fn forward_defaults(&self) -> Vec<Config> {
        let is_balanced = |config: Config| match self.flags.varlen_q {
            true => self.may_be_mixed() && self.is_for_prefill(config),
            false => self.flags.has_key_lengths || config.is_hopper(),
        };
        let schedules = |config: Config| {
            let balanced =
                (self.may_balance() && is_balanced(config)).then(|| config.into_balanced());
            [config, config.with_splits(2)].into_iter().chain(balanced)
        };
        let simt = (!self.flags.varlen_q).then_some(Config::SIMT);
        let all = self
            .forward_set()
            .into_iter()
            .flat_map(schedules)
            .chain(simt);
        all.filter(|&config| self.fits(Mainloop::Forward, config))
            .collect()
    }

    fn narrow_set(&self) -> Vec<Option<Config>> {
        let spill_free = |config: &Config| self.is_spill_free(Mainloop::Forward, *config);
        let hoppers = |warpgroups, block_ns| self.hoppers(Mainloop::Forward, warpgroups, block_ns);
        let if_aligned = |config: Option<Config>| config.filter(|_| self.flags.aligned_inputs);
        // Producers share only an even count of pages.
        let block_ns: &[u32] = match self.flags.page_size {
            Some(_) => &[128, 64, 32, 16],
            None => &[128, 80, 64, 32, 16],
        };
        vec![
            self.first_fit(Mainloop::Forward, hoppers(2, block_ns)),
            // Narrow heads have more softmax than MMA, which more warpgroups hide better.
            hoppers(3, &[128]).into_iter().find(spill_free),
            hoppers(4, &[64]).into_iter().find(spill_free),
            // FlashAttention-2's tile, with 32 rows to a warp.
            if_aligned(
                [64, 32]
                    .map(|block_n| Config::portable([128, block_n], [4, 1], 2))
                    .into_iter()
                    .find(spill_free),
            ),
            self.first_fit(Mainloop::Forward, self.portables()),
            self.exclusive_decode(),
            if_aligned(self.decode(1)),
            if_aligned(self.decode(2)),
            self.one_warp(),
        ]
    }

    /// For values whose columns several warps must split.
    fn wide_set(&self) -> Vec<Option<Config>> {
        let hopper = |(block_n, stages)| Config {
            tile: [64, block_n],
            ..split_values(Config::hopper(2, block_n, stages, 1))
        };
        let hoppers = [(64, 3), (64, 2), (32, 3), (32, 2), (16, 2)].map(hopper);
        let portable = |warps_m: u32, pipelines: &[(u32, u32)]| {
            let new = |&(block_n, stages)| {
                Config::portable([16 * warps_m, block_n], [warps_m, 4], stages)
            };
            let is_allowed = |config: &Config| self.flags.aligned_inputs || config.tile[1] == 16;
            Vec::from_iter(
                pipelines
                    .iter()
                    .map(new)
                    .map(split_values)
                    .filter(is_allowed),
            )
        };
        let paired = portable(1, &[(64, 2), (32, 4), (32, 3), (32, 2)])
            .into_iter()
            .filter(|&config| self.blocks_per_sm(config) > 1);
        let alone = [(32, 4), (32, 3), (32, 2), (16, 3), (16, 2)];
        vec![
            self.first_fit(Mainloop::Forward, hoppers),
            // In `f32` there is shared memory for only one warpgroup's planes of Q.
            self.first_fit(
                Mainloop::Forward,
                self.hoppers(Mainloop::Forward, 1, &[64, 32]),
            ),
            self.first_fit(Mainloop::Forward, portable(2, &alone)),
            self.first_fit(Mainloop::Forward, paired.chain(portable(1, &alone))),
        ]
    }

    /// The keys of a step, in all the kernels of a layer that is batch-invariant.
    pub(super) fn invariant_block_n(&self) -> u32 {
        let mut layer = *self.layer;
        layer.is_batch_invariant = false;
        // What has room for pages runs any cache.
        let flags = BatchFlags {
            page_size: Some(16),
            ..self.flags
        };
        let model = Model {
            layer: &layer,
            flags,
            ..*self
        };
        let config = match layer.has_wide_values() {
            true => model.forward_set().pop(),
            false => model.first_fit(Mainloop::Forward, model.portables()),
        };
        config.unwrap_or(FALLBACK).tile[1]
    }

    /// For few queries: so many warps down the tile, and the rest of four across it.
    fn decode(&self, warps_m: u32) -> Option<Config> {
        let new = |block_n: u32, stages| {
            let most = match self.layer.is_batch_invariant {
                true => 1 << (mma_dim(self.layer.head_dims[1]) / 16).trailing_zeros(),
                false => block_n / 16,
            };
            Config {
                split_values: self.layer.is_batch_invariant,
                ..Config::portable(
                    [16 * warps_m, block_n],
                    [warps_m, (4 / warps_m).min(most)],
                    stages,
                )
            }
        };
        // As many stages as are of use, while two blocks share a multiprocessor.
        let element = self.flags.fp8_cache.unwrap_or(self.layer.element);
        let stage_bytes = 64 * self.layer.head_dims.iter().sum::<usize>() as u32 * element.bytes();
        let paired = (2..=(RING_BYTES / stage_bytes).clamp(3, 8))
            .rev()
            .map(|stages| new(64, stages))
            .filter(|&config| self.blocks_per_sm(config) > 1);
        self.first_fit(
            Mainloop::Forward,
            paired.chain([new(64, 3), new(64, 2), new(32, 2)]),
        )
    }

    /// For decoding from keys whose length the host knows: a block that has a multiprocessor to
    /// itself. The memory then serves half as many streams, each with twice the keys in a stage.
    fn exclusive_decode(&self) -> Option<Config> {
        let is_dense = self.flags.aligned_inputs && !self.flags.has_key_lengths;
        let suits = |config: &Config| {
            self.blocks_per_sm(*config) == 1 && self.is_spill_free(Mainloop::Forward, *config)
        };
        is_dense.then_some(EXCLUSIVE_DECODE).filter(suits)
    }

    /// For many short sequences: so small a block that a multiprocessor holds enough of them to hide
    /// their prologues.
    fn one_warp(&self) -> Option<Config> {
        self.is_spill_free(Mainloop::Forward, FALLBACK)
            .then_some(FALLBACK)
    }

    /// The default, and then the others that are worth a trial.
    pub(in crate::attention) fn forward_candidates(&self, sizes: Sizes) -> Vec<Config> {
        let default = self.forward(sizes);
        let is_mixed = default.balanced && self.flags.varlen_q;
        let is_decode =
            default.warp_grid()[1] * default.splits() > 1 || default.balanced && !is_mixed;
        let mut others = if is_decode || default.split_values {
            self.decode_trials(default, sizes)
        } else {
            self.trials(Mainloop::Forward)
        };
        if self.layer.has_wide_values() || default == Config::SIMT {
            others.extend(self.forward_set());
        }
        let scheduled = |config: Config| {
            if default.balanced {
                config.into_balanced()
            } else {
                config
            }
        };
        distinct(default, others.into_iter().map(scheduled).collect())
    }

    /// The neighbours of a decode's default: longer tiles, other stages, and half or twice the
    /// splits.
    fn decode_trials(&self, default: Config, sizes: Sizes) -> Vec<Config> {
        let [block_m, block_n] = default.tile;
        let mut trials = Vec::new();
        for tile in [[block_m, block_n], [block_m, 2 * block_n]] {
            for config in [2, 3, 4].map(|stages| Config {
                tile,
                stages,
                balanced: false,
                ..default
            }) {
                let splits = self.estimate(config, sizes).config.splits();
                let counts = [splits.div_ceil(2), splits, (2 * splits).min(MAX_SPLITS)];
                trials.extend(counts.map(|splits| config.with_splits(splits)));
            }
        }
        trials.retain(|&config| self.is_spill_free(Mainloop::Forward, config));
        trials
    }
}

fn split_values(config: Config) -> Config {
    Config {
        split_values: true,
        ..config
    }
}
