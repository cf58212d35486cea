//! The gradient of the sinks. A sink has no value, so its dS is −P·D, summed over all queries.

use std::f32::consts::LOG2_E;
use std::ops::Add;

use warploom_runtime::lang::{
    Block, In, Out, Var, block_index, kernel, overlap_launch, set_block, set_grid, thread_index,
};

use super::backward_stats::BackwardStats;
use super::params::Params;
use super::scores::is_large;
use super::sequences::Side;
use crate::attention::batch::BatchFlags;
use crate::attention::problem::AnyAttention;

const THREADS: u32 = 512;

/// A block takes one head.
#[kernel]
pub(super) fn attention_backward_sinks(
    lse: In<f32, 3>,
    stats: In<f32, 4>,
    d_sinks: Out<f32>,
    #[constant] attention: &AnyAttention,
    #[constant] flags: BatchFlags,
) {
    let params = Params::declare(attention, flags);
    let sequences = params.sequences();
    let stats = BackwardStats::new(stats, flags);
    let [batch, _, tokens] = lse.shape();
    let head = block_index();
    set_block([THREADS]);
    set_grid([params.layer.heads as u32]);

    // SAFETY: no thread has touched global memory yet.
    unsafe { overlap_launch() };
    let sink = params.sinks[head];
    let sum = Var::new(0.0f32);
    let batch = (sequences.count() > 0).select(batch, 0);
    let all = batch.cast::<u64>() * tokens.cast::<u64>();
    for index in (thread_index().cast::<u64>()..all).step_by(u64::from(THREADS)) {
        let row = (index / tokens.max(1).cast::<u64>()).cast::<u32>();
        let token = (index % tokens.max(1).cast::<u64>()).cast::<u32>();
        let sequence = sequences.get(sequences.of_token(Side::Queries, row, token));
        let query = token - sequence.queries.start;
        if query < sequence.queries.len {
            let [lse_log2, delta] = stats.of_query(&sequence, head, query);
            let lse = lse[[row, head, token]];
            let lowered = sink - is_large(lse).select(lse, 0.0);
            sum -= lowered.mul_add(LOG2_E, -lse_log2).fast_exp2() * delta;
        }
    }
    let total = Block::whole().reduce(sum.get(), Add::add);
    if thread_index() == 0 {
        d_sinks[head] = total;
    }
}
