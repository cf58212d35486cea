//! The kernels, and the parts that they share. Start with [`forward_hopper`], which follows
//! FlashAttention-3, or with [`forward_portable`], which follows FlashAttention-2.
//!
//! The letters are FlashAttention's:
//!
//! ```text
//! forward     S = scale · Q·Kᵀ       P = exp(S − row max)      O = P·V / row sum      LSE = row max + ln(row sum)
//! backward    P = exp(S − LSE)       dP = dO·Vᵀ                dS = P ∘ (dP − D)      D = rowsum(dO ∘ O)
//!             dV = Pᵀ·dO             dK = scale · dSᵀ·Q        dQ = scale · dS·K
//! ```
//!
//! A block keeps `block_m` rows of one side *resident* in shared memory, while tiles of `block_n`
//! tokens of the other side *stream* past them. The resident side is the queries, but in the dK/dV
//! kernel it is the keys.
//!
//! A kernel is traced, so an ordinary Rust value in it is a constant, and only a `Val`, a `Var` or
//! a `Tile` lives on the device. An `if` on a `bool` is C++'s `if constexpr`, and a closure is
//! inlined wherever it is called.

mod append;
mod backward_bias;
mod backward_dkdv;
mod backward_dq;
mod backward_postprocess;
mod backward_preprocess;
mod backward_sinks;
mod backward_stats;
mod balance;
mod block_sparse;
mod combine;
mod cross_warp;
mod dq_exchange;
mod dropout;
mod epilogue;
mod forward_f32;
mod forward_hopper;
mod forward_portable;
mod forward_wide;
mod head_lanes;
mod kv_tiles;
mod long_sequences;
mod mask;
mod merge;
mod outputs;
mod paged_kv;
mod params;
mod pipeline;
mod planes;
mod prepare;
mod producers;
mod promotion;
mod repair;
mod rotary;
mod scheduler;
mod score_blocks;
mod score_gradients;
mod scores;
mod sequences;
mod simt;
mod work_tile;

use append::attention_append;
use backward_bias::attention_backward_bias;
pub(super) use backward_dkdv::Gradients;
use backward_dkdv::attention_backward_dkdv;
use backward_dq::attention_backward_dq;
use backward_postprocess::attention_backward_postprocess;
use backward_preprocess::attention_backward_preprocess;
use backward_sinks::attention_backward_sinks;
pub(super) use backward_stats::STATS_LINE;
use block_sparse::{attention_block_lists, attention_block_mask};
use combine::attention_combine;
use forward_f32::attention_forward_f32;
pub(super) use forward_f32::f32_step_columns;
use forward_hopper::attention_forward_hopper;
use forward_portable::attention_forward_portable;
use forward_wide::attention_forward_wide;
pub(super) use head_lanes::THREADS;
use merge::attention_merge;
pub(super) use outputs::Launch;
pub(super) use planes::PLANES;
pub(super) use prepare::TRANSPOSED_KEYS;
use prepare::{attention_split, attention_transpose};
pub(super) use producers::Producers;
use producers::tma_box_rows;
pub(super) use repair::needs_repair;
use repair::repair_config;
pub(super) use rotary::RotaryFlags;
pub(super) use sequences::Side;
use simt::{attention_backward_simt, attention_forward_simt};
use warploom_runtime::Result;
use warploom_runtime::lang::{Target, bf16, e4m3, f16, ir};

use super::batch::BatchFlags;
use super::layer::{Layer, MAX_NARROW_SIZE};
use super::problem::AnyAttention;
use super::{Config, Tier};
use crate::types::with_type;

/// A kernel, with those of its constants that are neither the layer's nor the batch's.
#[derive(Clone, Copy, Hash)]
pub(super) enum Kernel {
    Forward(Config, Launch),
    ForwardRepair,
    Split,
    Transpose,
    /// With the configuration of any long sequences that it lists.
    Combine {
        has_cuts: bool,
        long: Option<Config>,
    },
    Preprocess {
        clears_dq: bool,
    },
    DkDv(Config, Gradients),
    Dq(Config),
    DqRepair,
    Postprocess,
    BackwardSimt,
    /// With the type of the gradient.
    Bias(ir::Type),
    Sinks,
    BlockMask,
    BlockLists(Side),
    /// Of so many parts.
    Merge(usize),
    Append {
        rotary: Option<RotaryFlags>,
        joined: usize,
    },
}

impl Kernel {
    pub(super) fn trace(
        self,
        target: Target,
        attention: &AnyAttention,
        flags: BatchFlags,
    ) -> Result<ir::Kernel> {
        let layer = &attention.layer;
        macro_rules! trace {
            ([$($ty:ty),*] $kernel:ident $(, $constant:expr)*) => {
                with_type!(layer.element, T: [$($ty),*] => {
                    $kernel::trace::<T>(target, attention, flags $(, $constant)*)?.into_ir()
                })
            };
            ($($kernel:tt)*) => { trace!([bf16, f16] $($kernel)*) };
        }
        let repair = repair_config(layer);
        Ok(match self {
            Self::Forward(config, launch) => match (config.tier, layer.input) {
                (Tier::Simt { .. }, _) => {
                    attention_forward_simt::trace(target, attention, flags)?.into_ir()
                }
                (Tier::Portable { .. }, _) => {
                    trace!([bf16, f16, f32] attention_forward_portable, config, launch)
                }
                (_, ir::Type::F32) => {
                    attention_forward_f32::trace(target, attention, flags, config)?.into_ir()
                }
                (_, ir::Type::E4M3) => {
                    attention_forward_hopper::trace::<e4m3, bf16>(target, attention, flags, config)?
                        .into_ir()
                }
                _ if config.split_values => trace!(attention_forward_wide, config, launch),
                _ => with_type!(layer.element, T: [bf16, f16] => {
                    attention_forward_hopper::trace::<T, T>(target, attention, flags, config)?.into_ir()
                }),
            },
            Self::ForwardRepair => {
                trace!([bf16, f16, f32] attention_forward_portable, repair, Launch::Repair)
            }
            Self::Split => attention_split::trace(target, attention, flags)?.into_ir(),
            Self::Transpose => attention_transpose::trace(target, attention, flags)?.into_ir(),
            Self::Combine { has_cuts, long } => {
                trace!([bf16, f16, f32] attention_combine, has_cuts, long)
            }
            Self::Preprocess { clears_dq } => trace!(attention_backward_preprocess, clears_dq),
            Self::DkDv(config, gradients) => trace!(attention_backward_dkdv, config, gradients),
            Self::Dq(config) => trace!(attention_backward_dq, config, false),
            Self::DqRepair => trace!(attention_backward_dq, repair, true),
            Self::Postprocess => trace!(attention_backward_postprocess),
            Self::BackwardSimt => {
                attention_backward_simt::trace(target, attention, flags)?.into_ir()
            }
            Self::Bias(element) => trace!(attention_backward_bias, element),
            Self::Sinks => attention_backward_sinks::trace(target, attention, flags)?.into_ir(),
            Self::BlockMask => attention_block_mask::trace(target, attention, flags)?.into_ir(),
            Self::BlockLists(side) => {
                attention_block_lists::trace(target, attention, flags, side)?.into_ir()
            }
            Self::Merge(parts) => {
                attention_merge::trace(target, &attention.layer, flags, parts)?.into_ir()
            }
            Self::Append { rotary, joined } => {
                attention_append::trace(target, &attention.layer, flags, rotary, joined)?.into_ir()
            }
        })
    }
}

/// Whether Hopper's forward kernel waits for P·V before it issues the next S, so that the two can
/// share registers. With 8-bit factors, more warps or a longer tile then hide the softmax better.
pub(super) fn is_serial(layer: &Layer, config: Config) -> bool {
    let [_, block_n] = config.tile;
    let overlapped = config.registers_for(mma_dim(layer.head_dims[1]) + block_n + block_n / 4);
    layer.input == ir::Type::E4M3 && overlapped + 40 > config.registers()
}

/// A head's size, padded with zeros to the K of an MMA, or so that four warps can split a wide one.
pub(super) fn mma_dim(head_dim: usize) -> u32 {
    head_dim.next_multiple_of(if head_dim > MAX_NARROW_SIZE { 64 } else { 16 }) as u32
}

/// A head's size, padded so that the swizzled panels of its tiles in shared memory are at least 64
/// bytes wide.
pub(super) fn smem_dim(head_dim: usize) -> u32 {
    mma_dim(head_dim).next_multiple_of(32)
}
