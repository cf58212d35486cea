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
mod backward_dkdv;
mod backward_dq;
mod backward_postprocess;
mod backward_preprocess;
mod backward_stats;
mod balance;
mod combine;
mod cross_warp;
mod dq_exchange;
mod dropout;
mod epilogue;
mod forward_hopper;
mod forward_portable;
mod forward_wide;
mod head_lanes;
mod kv_tiles;
mod mask;
mod outputs;
mod paged_kv;
mod params;
mod pipeline;
mod repair;
mod rotary;
mod scheduler;
mod score_gradients;
mod scores;
mod sequences;

use append::attention_append;
pub(super) use backward_dkdv::Gradients;
use backward_dkdv::attention_backward_dkdv;
use backward_dq::attention_backward_dq;
use backward_postprocess::attention_backward_postprocess;
use backward_preprocess::attention_backward_preprocess;
pub(super) use backward_stats::STATS_LINE;
use combine::attention_combine;
use forward_hopper::attention_forward_hopper;
use forward_portable::attention_forward_portable;
use forward_wide::attention_forward_wide;
pub(super) use outputs::Launch;
pub(super) use paged_kv::{producers, tma_box_rows};
pub(super) use repair::needs_repair;
use repair::repair_config;
pub(super) use rotary::RotaryFlags;
use warploom_runtime::Result;
use warploom_runtime::lang::{Target, bf16, f16, ir};

use super::batch::BatchFlags;
use super::problem::{AnyAttention, MAX_NARROW_SIZE};
use super::{Config, Tier};
use crate::types::with_type;

/// A kernel, with those of its constants that are neither the layer's nor the batch's.
#[derive(Clone, Copy, Hash)]
pub(super) enum Kernel {
    Forward(Config, Launch),
    ForwardRepair,
    Combine { has_cuts: bool },
    Preprocess { clears_dq: bool },
    DkDv(Config, Gradients),
    Dq(Config),
    DqRepair,
    Postprocess,
    Append(Option<RotaryFlags>),
}

impl Kernel {
    pub(super) fn trace(
        self,
        target: Target,
        attention: &AnyAttention,
        flags: BatchFlags,
    ) -> Result<ir::Kernel> {
        macro_rules! trace {
            ($kernel:ident $(, $constant:expr)*) => {
                with_type!(attention.layer.element, T: [bf16, f16] => {
                    $kernel::trace::<T>(target, attention, flags $(, $constant)*)?.into_ir()
                })
            };
        }
        let repair = repair_config(&attention.layer);
        Ok(match self {
            Self::Forward(config, launch) => match config.tier {
                Tier::Portable { .. } => trace!(attention_forward_portable, config, launch),
                Tier::Hopper { .. } if config.split_values => {
                    trace!(attention_forward_wide, config, launch)
                }
                Tier::Hopper { .. } => trace!(attention_forward_hopper, config),
            },
            Self::ForwardRepair => trace!(attention_forward_portable, repair, Launch::Repair),
            Self::Combine { has_cuts } => trace!(attention_combine, has_cuts),
            Self::Preprocess { clears_dq } => trace!(attention_backward_preprocess, clears_dq),
            Self::DkDv(config, gradients) => trace!(attention_backward_dkdv, config, gradients),
            Self::Dq(config) => trace!(attention_backward_dq, config, false),
            Self::DqRepair => trace!(attention_backward_dq, repair, true),
            Self::Postprocess => trace!(attention_backward_postprocess),
            Self::Append(rotary) => {
                attention_append::trace(target, &attention.layer, flags, rotary)?.into_ir()
            }
        })
    }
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
