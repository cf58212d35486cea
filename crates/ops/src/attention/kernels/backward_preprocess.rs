//! The first kernel of the backward pass. It writes each query's
//! [statistics](super::backward_stats), and zeroes the dQ accumulator if the dK/dV kernel is to add
//! to one.

use std::f32::consts::LOG2_E;

use warploom_runtime::lang::{
    Accumulator, Dim, Distribution, Half, In, Out, Tile, TileVar, Val, block_size, device, kernel,
    overlap_launch, set_blocks_per_sm, wave_index,
};

use super::backward_stats::{BackwardStats, FULLY_MASKED, with_large_lse_bit};
use super::mask::ScoreOrigin;
use super::params::{Params, token_major, with_heads};
use super::scheduler::TileScheduler;
use super::scores::{LargeLse, ScoreTransform, is_large};
use super::work_tile::{Partition, WorkTile};
use super::{mma_dim, smem_dim};
use crate::attention::Config;
use crate::attention::batch::BatchFlags;
use crate::attention::problem::AnyAttention;
use crate::block::warp_any;

/// The queries of a block.
const BLOCK_M: u32 = 64;
/// The queries of a warp, and the keys that it takes at a time where an LSE is large.
const WARP_M: u32 = 16;
const WARP_N: u32 = 32;

#[kernel]
pub(super) fn attention_backward_preprocess<T: Half>(
    out: In<T, 4>,
    d_out: In<T, 4>,
    lse: In<f32, 3>,
    stats: Out<f32, 4>,
    dq_accum: Out<f32, 4>,
    #[constant] attention: &AnyAttention,
    #[constant] flags: BatchFlags,
    #[constant] clears_dq: bool,
) {
    let params = Params::declare(attention, flags);
    let layer = params.layer;
    let [head_dim, head_dim_v] = layer.head_dims;
    let sequences = params.sequences();
    let stats = BackwardStats::new(stats, flags);
    let out = with_heads(out, layer.heads, head_dim_v, flags.aligned_inputs);
    let d_out = with_heads(d_out, layer.heads, head_dim_v, flags.aligned_inputs);
    let dq_accum = clears_dq.then(|| with_heads(dq_accum, layer.heads, head_dim, true));

    let coalesced = Distribution::coalesced([BLOCK_M, smem_dim(head_dim_v)], block_size(), 8);
    let per_row = Distribution::warp_fragment([WARP_M, WARP_N]).reduced(Dim::Columns);
    let scheduler = TileScheduler::single_tile(&sequences, Partition::queries(layer, BLOCK_M));
    // Left to itself, ptxas spills a register to make room for a fourth block.
    set_blocks_per_sm(
        if layer.changes + layer.filters == 0 && !flags.has_block_mask && head_dim_v <= 128 {
            3
        } else {
            1
        },
    );

    // SAFETY: no thread has touched global memory yet.
    unsafe { overlap_launch() };
    for work in scheduler {
        let WorkTile {
            sequence,
            head,
            first_row,
            ..
        } = work;
        let queries = sequence.queries;
        let warp_row = first_row + wave_index() * WARP_M % BLOCK_M;
        let lse = queries
            .tile(&token_major(&lse), head, warp_row, [WARP_M, 1])
            .load(&per_row);

        // D = rowsum(dO ∘ O), by the whole block.
        let load = |tensor: &In<T, 4>| {
            queries
                .tile(tensor, head, first_row, coalesced.shape())
                .load(&coalesced)
                .cast::<f32>()
        };
        let o = load(&out);
        let d_o = load(&d_out);
        let [_, delta] = stats.columns(&sequence, head, first_row, BLOCK_M);
        delta.store(&(o * d_o).sum(Dim::Columns));

        // LSE · log₂e, by the first warps.
        if wave_index() < BLOCK_M / WARP_M {
            let in_log2 =
                |lse: Val<f32>| (lse == f32::NEG_INFINITY).select(FULLY_MASKED, lse * LOG2_E);
            let has_large_lse = warp_any(&lse.map(is_large));
            let lse_log2 = if has_large_lse {
                let errors = lse_rounding_errors::<T>(&params, &work, warp_row, &lse);
                lse.zip(&errors, |lse, error| {
                    is_large(lse).select(error, in_log2(lse))
                })
            } else {
                lse.map(in_log2)
            };
            let [column, _] = stats.columns(&sequence, head, warp_row, WARP_M);
            column.store(&lse_log2.map(|lse_log2| with_large_lse_bit(lse_log2, has_large_lse)));
        }

        if let Some(dq_accum) = &dq_accum {
            let coalesced = Distribution::coalesced([BLOCK_M, smem_dim(head_dim)], block_size(), 4);
            queries
                .tile(dq_accum, head, first_row, coalesced.shape())
                .store(&Tile::filled(&coalesced, 0.0));
        }
    }
}

/// What the rounding of each of a warp's LSEs lost, in units of ln 2: the logarithm of the row sum
/// of `exp(S − LSE)`. It works all of the rows' scores out again, straight from global memory,
/// which is slow but rare.
#[device]
fn lse_rounding_errors<T: Half>(
    params: &Params,
    work: &WorkTile,
    first_row: Val<u32>,
    lse: &Tile<f32>,
) -> Tile<f32> {
    let WorkTile { sequence, head, .. } = *work;
    let layer = params.layer;
    let columns = mma_dim(layer.head_dims[0]);
    let [q, k, _] = params.qkv::<T>();
    let transform = ScoreTransform::new(params, sequence, None);
    let kv_tiles = params.kv_tiles(
        work,
        Config::portable([BLOCK_M, WARP_N], [BLOCK_M / WARP_M, 1], 2),
    );

    let sink = if params.flags.has_sinks {
        params.sinks[head]
    } else {
        Val::from(f32::NEG_INFINITY)
    };
    let row_sum = TileVar::new(&lse.map(|lse| (sink - lse).fast_exp()));
    for step in 0..kv_tiles.count {
        let q = sequence
            .queries
            .tile(&q, head, first_row, [WARP_M, columns]);
        let kv_tile @ (first_key, _) = kv_tiles.tile(step);
        let k = sequence
            .keys
            .tile(&k, work.kv_head, first_key, [WARP_N, columns]);
        let acc_s = Accumulator::for_warp([WARP_M, WARP_N]);
        // In the order of the other kernels' MMAs, so that S has the same bits.
        let [of_q, of_k] = acc_s.operands::<T>(columns);
        let [_, depth] = of_q.shape();
        for column in (0..columns).step_by(depth) {
            let q = q.part((0, column), [WARP_M, depth]).load(&of_q);
            let k = k.part((0, column), [WARP_N, depth]).t().load(&of_k);
            acc_s.mma(&q, &k);
        }
        let origin = ScoreOrigin::new(acc_s.distribution(), head, first_row, kv_tile);
        let large_lse = LargeLse {
            is_present: true.into(),
            load: &|| lse.clone(),
        };
        // The LSE is subtracted from these scores already.
        let scores = transform.apply(&acc_s.get(), &origin, Some(large_lse));
        let zeros = lse.map(|_| Val::from(0.0));
        row_sum.set(&(row_sum.get() + scores.probabilities(&zeros).sum(Dim::Columns)));
    }
    // What is missing beyond a rounding belongs to keys that the batch does not have, as in ring
    // attention.
    let one_rounding = |lse: Val<f32>| (lse.abs() * (2.0 * f32::EPSILON * LOG2_E)).min(32.0);
    row_sum
        .get()
        .fast_log2()
        .zip(lse, |error, lse| error.max(-one_rounding(lse)))
}
