//! What a configuration takes of a multiprocessor's registers and shared memory, and whether it can
//! run a batch.

use warploom_runtime::Result;
use warploom_runtime::lang::ir::Type;
use warploom_runtime::lang::{Consumers, Feature};

use super::Model;
use crate::attention::config::{Verdict, require};
use crate::attention::kernels::{
    Gradients, PLANES, STATS_LINE, TRANSPOSED_KEYS, f32_step_columns, is_serial, mma_dim, smem_dim,
};
use crate::attention::layer::Layer;
use crate::attention::{Config, MASK_BLOCK, Tier};

/// What barriers and alignment take of a block's shared memory, and the driver of each block's.
const SHARED_OVERHEAD: u32 = 1024;
/// The most blocks on a multiprocessor that the model counts on.
pub(super) const MAX_BLOCKS_PER_SM: u32 = 2;
/// The most registers of a thread that dK and dV may take together. Past that each gets a launch of
/// its own.
const MAX_DKDV_REGISTERS: u32 = 160;
/// The fewest registers that a thread needs beside its accumulators, even with spills.
const MIN_SPARE_REGISTERS: u32 = 16;

/// A kernel that takes a configuration.
#[derive(Clone, Copy, PartialEq)]
pub(in crate::attention) enum Mainloop {
    Forward,
    Dq,
    DkDv { adds_dq: bool },
}

impl Model<'_> {
    /// Refuses a configuration that cannot run these tensors, or does not fit.
    pub(in crate::attention) fn check(&self, mainloop: Mainloop, config: Config) -> Result<Config> {
        config.unless_refused(self.verdict(mainloop, config))
    }

    pub(super) fn fits(&self, mainloop: Mainloop, config: Config) -> bool {
        self.verdict(mainloop, config).is_ok()
    }

    pub(super) fn is_spill_free(&self, mainloop: Mainloop, config: Config) -> bool {
        self.fits(mainloop, config) && self.has_spare_registers(mainloop, config)
    }

    fn verdict(&self, mainloop: Mainloop, config: Config) -> Verdict {
        let target = self.target;
        config.validate(target)?;
        if self.flags.has_block_mask {
            let divides = config
                .tile
                .iter()
                .all(|&side| MASK_BLOCK.is_multiple_of(side as usize));
            require!(
                divides && !config.balanced && config != Config::SIMT,
                "under a block-sparse mask, a tile's sides divide {MASK_BLOCK}, and it is not balanced"
            );
        }
        if config == Config::SIMT {
            require!(
                !self.layer.is_batch_invariant || mainloop != Mainloop::Forward,
                "it is not batch-invariant"
            );
            return Ok(());
        }
        require!(
            !config.is_hopper() || self.suits_hopper(),
            "it takes no cache of another type than `f32` or 8-bit queries, no empty tensor, and only pages of 8 tokens and heads of 16 bytes, or multiples"
        );
        let [grid_m, grid_n] = config.warp_grid();
        let shares_keys = grid_n * config.splits() > 1;
        if mainloop == Mainloop::Forward {
            self.forward_verdict(config, shares_keys)?;
        } else {
            require!(
                !shares_keys && !config.split_values && !config.balanced,
                "the backward pass splits only a tile's rows"
            );
        }
        if mainloop == (Mainloop::DkDv { adds_dq: true }) {
            let queries = config.tile[1];
            let splits_rows = queries.is_multiple_of(128);
            let splits_columns =
                queries.is_multiple_of(64) && mma_dim(self.layer.head_dims[0]).is_multiple_of(128);
            require!(
                config.is_hopper() && grid_m == 2 && (splits_rows || splits_columns),
                "it cannot add up the queries' gradients: that takes two warpgroups, each with 64 of their rows or columns"
            );
        }
        let needs = self.accumulator_registers(mainloop, config);
        let has = config.registers() - MIN_SPARE_REGISTERS;
        require!(
            needs <= has,
            "its accumulators take {needs} registers of each thread, which has {has}"
        );
        // A portable block has no mbarriers, and the driver's part is not among the target's bytes.
        let overhead = if config.is_hopper() {
            0
        } else {
            SHARED_OVERHEAD
        };
        let needs = self.shared_bytes(mainloop, config) - overhead;
        let has = target.shared_bytes();
        require!(
            needs <= has,
            "it takes {needs} bytes of shared memory, and {target} has {has}"
        );
        Ok(())
    }

    fn forward_verdict(&self, config: Config, shares_keys: bool) -> Verdict {
        if config.is_hopper() && self.prepares_kv() {
            let is_plain = !config.split_values && !config.balanced && config.warp_tile()[0] == 64;
            require!(
                is_plain,
                "for this type it has 64 rows to a warpgroup, and neither splits the values nor is balanced"
            );
            require!(
                self.layer.input == Type::F32
                    || [32, 64, TRANSPOSED_KEYS].contains(&config.tile[1]),
                "8-bit tiles have 32, 64 or {TRANSPOSED_KEYS} keys"
            );
        }
        let columns = mma_dim(self.layer.head_dims[1]);
        let unit = config.value_splits() * if config.is_hopper() { 64 } else { 16 };
        require!(
            !config.split_values || columns.is_multiple_of(unit),
            "to split the values, their size must be a multiple of {unit}"
        );
        require!(
            config.split_values
                || !self.layer.has_wide_values()
                || config.is_hopper() && self.layer.input == Type::F32,
            "values so wide need `split_values`"
        );
        require!(
            !config.balanced || config.packs_gqa() || self.flags.varlen_q,
            "Hopper's kernel for prefill is balanced only where queries are packed"
        );
        let converts = config.is_hopper() && self.converts();
        require!(
            !converts
                || config.mma_grid().warps() == 8
                    && config.tile[1] <= 128
                    && config.tile[1].is_multiple_of(32),
            "to convert a cache it has 2 warpgroups, and 32, 64, 96 or 128 keys"
        );
        if self.layer.is_batch_invariant {
            let reorders_columns = self.flags.is_latent && config.split_values;
            let adds_otherwise = converts || self.prepares_kv() || reorders_columns;
            require!(
                !(config.is_hopper() && adds_otherwise),
                "for these tensors, Hopper's kernel adds in another order than a batch-invariant layer"
            );
            let keys = self.invariant_block_n();
            require!(
                !shares_keys && config.tile[1] == keys,
                "this layer is batch-invariant only if each warp takes all the keys, {keys} at a time"
            );
        }
        Ok(())
    }

    /// Whether Hopper's kernel has producers that convert the cache.
    fn converts(&self) -> bool {
        self.flags.fp8_cache.is_some() && !self.prepares_kv()
    }

    /// Whether Hopper's kernel takes the keys or the values from the workspace.
    pub(super) fn prepares_kv(&self) -> bool {
        self.layer.input.bytes() != 2
    }

    /// The columns of each key and value that a stage holds, with heads that are `padded` so.
    pub(super) fn loaded_columns(&self, config: Config, padded: fn(usize) -> u32) -> u32 {
        let [dim_qk, dim_v] = self.layer.head_dims.map(padded);
        let values_are_keys = self.flags.is_latent && config.packs_gqa();
        dim_qk + if values_are_keys { 0 } else { dim_v }
    }

    /// Whether TMA can load the tensors, and `wgmma` multiply them.
    pub(super) fn suits_hopper(&self) -> bool {
        self.target.has(Feature::Wgmma)
            && self.target.has_all(&Consumers::FEATURES)
            && self.flags.aligned_inputs
            && self
                .flags
                .page_size
                .is_none_or(|page| page.is_multiple_of(8))
            && self
                .flags
                .fp8_cache
                .is_none_or(|cache| cache == self.layer.input || !self.prepares_kv())
    }

    /// The launches of the dK/dV kernel: one if both accumulators fit in its registers, and else
    /// one for each.
    pub(in crate::attention) fn dkdv_launches(
        &self,
        config: Config,
        adds_dq: bool,
    ) -> impl Iterator<Item = Gradients> {
        let is_fused = self.fuses_dkdv(config);
        let first = Gradients {
            dq: adds_dq,
            dk: true,
            dv: is_fused,
        };
        let second = Gradients {
            dq: false,
            dk: false,
            dv: true,
        };
        std::iter::once(first).chain((!is_fused).then_some(second))
    }

    fn fuses_dkdv(&self, config: Config) -> bool {
        let columns = self.layer.head_dims.map(mma_dim).iter().sum();
        config.registers_for(columns) + self.target.register_overhead() <= MAX_DKDV_REGISTERS
    }

    /// The registers of all the accumulators that a thread holds at once.
    fn accumulator_registers(&self, mainloop: Mainloop, config: Config) -> u32 {
        let [dim_qk, dim_v] = self.layer.head_dims.map(mma_dim);
        let [_, scores] = config.warp_tile();
        let columns = match mainloop {
            // O and S. On Hopper the last tile's P lives on beside them, in 16 bits.
            Mainloop::Forward => {
                let o = dim_v / config.value_splits();
                match (self.layer.input, config.is_hopper()) {
                    // One step's part of O or S, and the planes of P.
                    (Type::F32, true) => {
                        o + f32_step_columns(self.layer).max(scores) + 3 * scores / 2
                    }
                    (Type::F32, false) => o + 4 * scores,
                    (_, true) if is_serial(self.layer, config) => o + scores,
                    (input, true) => o + scores + scores * input.bytes() / 4,
                    (_, false) => o + scores,
                }
            }
            // dQ, S and dP.
            Mainloop::Dq => dim_qk + 2 * scores,
            Mainloop::DkDv { adds_dq } => {
                let gradients = if self.fuses_dkdv(config) {
                    dim_qk + dim_v
                } else {
                    dim_qk.max(dim_v)
                };
                // S and dP. A warpgroup's part of dQ takes the place of one, while P and dS in 16
                // bits fill the other.
                let dq = if adds_dq {
                    scores * dim_qk / config.tile[0]
                } else {
                    0
                };
                gradients + scores + scores.max(dq)
            }
        };
        config.registers_for(columns)
    }

    /// Whether the accumulators leave enough registers for `ptxas` not to spill.
    pub(super) fn has_spare_registers(&self, mainloop: Mainloop, config: Config) -> bool {
        if config == Config::SIMT {
            return true;
        }
        let addressing = match (config.is_hopper(), mainloop) {
            (true, Mainloop::Forward | Mainloop::Dq) => 32,
            (true, Mainloop::DkDv { .. }) => 48,
            (false, Mainloop::Forward) => 64,
            // The copies of the widest heads have more addresses.
            (false, _) if self.layer.head_dims.iter().sum::<usize>() > 384 => 64,
            (false, _) => 56,
        };
        let of_type = match self.layer.input {
            // The planes of a piece of each factor.
            Type::F32 if !config.is_hopper() => 24,
            _ => 0,
        };
        let paging = match self.flags.page_size {
            _ if config.is_hopper() && self.converts() && !config.split_values => 32,
            Some(_) => 16,
            // A list of blocks is another table to follow.
            None if self.flags.has_block_mask && !config.is_hopper() => 16,
            None => 0,
        };
        // Closures and dropout take another tile of scores, and in the backward pass one of their
        // derivatives. Under a block-sparse mask `visible` has a few scores at a time, for which a
        // warpgroup has room.
        let only_filters = self.layer.changes == 0 && self.layer.dropout == 0.0;
        let score_tiles = match mainloop {
            _ if !self.layer.modifies_scores() => 0,
            _ if only_filters && self.flags.has_block_mask && config.is_hopper() => 0,
            Mainloop::Forward => 1,
            _ => 2,
        };
        let closures = score_tiles * config.registers_for(config.warp_tile()[1]);
        self.accumulator_registers(mainloop, config) + addressing + of_type + paging + closures
            <= config.registers() - self.target.register_overhead()
    }

    fn shared_bytes(&self, mainloop: Mainloop, config: Config) -> u32 {
        let [block_m, block_n] = config.tile;
        let [grid_m, grid_n] = config.warp_grid();
        let [dim_qk, dim_v] = self.layer.head_dims.map(smem_dim);

        let buffers = if let Tier::Hopper { buffers, .. } = config.tier {
            buffers
        } else {
            1
        };
        let resident_columns = if mainloop == Mainloop::Forward {
            dim_qk
        } else {
            dim_qk + dim_v
        };
        let Layer { input, element, .. } = *self.layer;
        if input == Type::F32 && config.is_hopper() {
            // A stage is one plane.
            let planes =
                PLANES as u32 * block_m * dim_qk + config.stages * block_n * dim_qk.max(dim_v);
            return 2 * planes + SHARED_OVERHEAD;
        }
        let query_bytes = if config.is_hopper() { input } else { element }.bytes();
        let resident = buffers * block_m * resident_columns * query_bytes;
        let element_bytes = if config.is_hopper() {
            input
        } else {
            self.flags.fp8_cache.unwrap_or(element)
        }
        .bytes();
        let streamed =
            config.stages * block_n * self.loaded_columns(config, smem_dim) * element_bytes;
        let scratch = match mainloop {
            // For the reduction across warps: 40 floats for each row of each, and one to spare.
            Mainloop::Forward if grid_n > 1 => grid_n * block_m * 41 * 4,
            // For the promotion of O.
            Mainloop::Forward if query_bytes == 1 => block_m * dim_v * 2,
            // For P and a float of each row, or for S.
            Mainloop::Forward if config.split_values => match config.is_hopper() {
                true => block_m * (block_n * 2 + 4) + SHARED_OVERHEAD,
                false => block_m * (block_n + 8) * 4,
            },
            Mainloop::DkDv { adds_dq } => {
                // Two floats for each query, in boxes of eight lines.
                let stats = (config.stages * block_n.next_multiple_of(8 * STATS_LINE) * 8)
                    .next_multiple_of(1024);
                // Two buffers of dS, and for each warpgroup 64×64 floats of dQ on their way out.
                let dq = if adds_dq {
                    2 * block_m * block_n * 2 + grid_m * 64 * 64 * 4
                } else {
                    0
                };
                stats + dq
            }
            _ => 0,
        };
        resident + streamed + scratch + SHARED_OVERHEAD
    }

    /// Whether each warpgroup also has room for a 64×64 piece of its output, for a TMA store.
    pub(super) fn has_room_for_epilogue(&self, mainloop: Mainloop, config: Config) -> bool {
        let [warpgroups, _] = config.warp_grid();
        self.shared_bytes(mainloop, config) + warpgroups * 64 * 64 * 2 <= self.target.shared_bytes()
    }

    /// The blocks of the forward pass that a multiprocessor holds at once.
    pub(super) fn blocks_per_sm(&self, config: Config) -> u32 {
        let fitting =
            self.target.shared_bytes_per_sm() / self.shared_bytes(Mainloop::Forward, config);
        if config.is_hopper() {
            1
        } else {
            fitting.clamp(1, MAX_BLOCKS_PER_SM)
        }
    }
}
