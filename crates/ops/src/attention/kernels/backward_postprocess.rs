//! The last kernel of a backward pass whose dK/dV kernel has added up dQ in `f32`. It scales dQ and
//! rounds it.

use warploom_runtime::lang::{
    Dim, Distribution, Half, In, Out, block_size, kernel, overlap_launch,
};

use super::params::{Params, token_major, with_heads};
use super::scheduler::TileScheduler;
use super::smem_dim;
use super::work_tile::{Partition, WorkTile};
use crate::attention::batch::BatchFlags;
use crate::attention::problem::AnyAttention;

/// The queries of a block.
const BLOCK_M: u32 = 64;

#[kernel]
pub(super) fn attention_backward_postprocess<T: Half>(
    dq_accum: In<f32, 4>,
    lse: In<f32, 3>,
    dq: Out<T, 4>,
    #[constant] attention: &AnyAttention,
    #[constant] flags: BatchFlags,
) {
    let params = Params::declare(attention, flags);
    let layer = params.layer;
    let [head_dim, _] = layer.head_dims;
    let sequences = params.sequences();
    let dq_accum = with_heads(dq_accum, layer.heads, head_dim, true);
    let dq = with_heads(dq, layer.heads, head_dim, flags.aligned_outputs);
    let coalesced = Distribution::coalesced([BLOCK_M, smem_dim(head_dim)], block_size(), 4);
    let scheduler = TileScheduler::single_tile(&sequences, Partition::queries(layer, BLOCK_M));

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
        let sums = queries
            .tile(&dq_accum, head, first_row, coalesced.shape())
            .load(&coalesced);
        let lse = queries
            .tile(&token_major(&lse), head, first_row, [BLOCK_M, 1])
            .load(&coalesced.reduced(Dim::Columns));
        // A query that sees no key gets zeros, even beside a NaN.
        let scaled = sums.zip(&lse, |sum, lse| {
            (lse == f32::NEG_INFINITY).select(0.0, sum * layer.scale)
        });
        queries
            .tile(&dq, head, first_row, coalesced.shape())
            .store(&scaled.cast());
    }
}
