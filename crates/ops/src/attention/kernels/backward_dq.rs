//! dQ, on either tier. A block keeps a tile of Q and of dO resident, and works out P and dS again
//! as K and V stream past.
//!
//! FlashAttention adds dQ up with atomics in its dK/dV kernel. A kernel of its own costs two more
//! MMAs for each tile, but gives the same bits at every run.

use warploom_runtime::lang::{Dim, Distribution, Filling, Half, In, Out, Val, kernel};

use super::backward_stats::{BackwardStats, is_fully_masked, may_have_large_lse};
use super::dropout::Dropout;
use super::epilogue::Epilogue;
use super::mask::ScoreOrigin;
use super::mma_dim;
use super::params::{Params, token_major, with_heads};
use super::pipeline::{BlockPipeline, HeadTiles, Loads};
use super::repair::exit_if_finite;
use super::scheduler::TileScheduler;
use super::score_gradients::ScaledGradient;
use super::scores::{LargeLse, ScoreTransform};
use super::work_tile::{Partition, WorkTile};
use crate::attention::Config;
use crate::attention::batch::BatchFlags;
use crate::attention::problem::AnyAttention;
use crate::block::MmaBlock;
use crate::block::warp_any;

#[kernel]
pub(super) fn attention_backward_dq<T: Half>(
    d_out: In<T, 4>,
    lse: In<f32, 3>,
    stats: In<f32, 4>,
    dq: Out<T, 4>,
    #[constant] attention: &AnyAttention,
    #[constant] flags: BatchFlags,
    #[constant] config: Config,
    #[constant] is_repair: bool,
) {
    let params = Params::declare(attention, flags);
    let layer = params.layer;
    let [head_dim, head_dim_v] = layer.head_dims;
    let [block_m, block_n] = config.tile;
    let [warp_m, _] = config.warp_tile();
    let dq_columns = mma_dim(head_dim);

    let [q, k, v] = params.qkv::<T>();
    let stats = BackwardStats::new(stats, flags);
    let d_out = with_heads(d_out, layer.heads, head_dim_v, flags.aligned_inputs);
    let dq = with_heads(dq, layer.heads, head_dim, flags.aligned_outputs);
    let sequences = params.sequences();

    let block = MmaBlock::new(config.mma_grid());
    let pipeline = BlockPipeline::new(&block, config);
    pipeline.shrink_producer_for(dq_columns + 2 * block_n, flags);
    let scheduler = TileScheduler::new(
        &sequences,
        Partition::queries(layer, block_m),
        layer,
        config,
        1.into(),
    );
    let smem_q = HeadTiles::new(pipeline.resident, block_m, head_dim);
    let smem_do = HeadTiles::new(pipeline.resident, block_m, head_dim_v);
    let smem_k = HeadTiles::new(pipeline.streamed, block_n, head_dim);
    let smem_v = HeadTiles::new(pipeline.streamed, block_n, head_dim_v);
    let epilogue = Epilogue::<T>::new(config, &[dq_columns]);

    let kv_tiles_of = |work: &WorkTile| params.kv_tiles(work, config);
    if is_repair {
        exit_if_finite(scheduler, &|work| {
            work.sequence
                .queries
                .tile(&dq, work.head, work.first_row, [warp_m, dq_columns])
        });
    }

    let load_q_and_do = |work: &WorkTile, stage: &Filling| {
        let queries = work.sequence.queries;
        stage.copy(
            &queries.tile(&q, work.head, work.first_row, smem_q.shape),
            &smem_q.staged,
        );
        stage.copy(
            &queries.tile(&d_out, work.head, work.first_row, smem_do.shape),
            &smem_do.staged,
        );
    };
    let load_kv = |work: &WorkTile, step: Val<u32>, stage: &Filling| {
        let kv_head = work.kv_head;
        let first_key = kv_tiles_of(work).first_token(step);
        let keys = work.sequence.visible_keys(layer);
        stage.copy(
            &keys.tile(&k, kv_head, first_key, smem_k.shape),
            &smem_k.staged,
        );
        stage.copy(
            &keys.tile(&v, kv_head, first_key, smem_v.shape),
            &smem_v.staged,
        );
    };
    let loads = Loads {
        steps: &|work| kv_tiles_of(work).count,
        resident: &load_q_and_do,
        streamed: &load_kv,
    };

    pipeline.run(scheduler, loads, &|work, resident_stage, mainloop| {
        let WorkTile { sequence, head, .. } = *work;
        let [warp_row, _] = pipeline.warp_origin();
        let kv_tiles = kv_tiles_of(work);
        let first_row = work.first_row + warp_row;
        let dropout = Dropout::new(&params, sequence);
        let transform = ScoreTransform::new(&params, sequence, None).masking_padded_rows(is_repair);

        let q = smem_q.rows(resident_stage, warp_row, warp_m);
        let d_o = smem_do.rows(resident_stage, warp_row, warp_m);
        let acc_s = pipeline.accumulator(block_n); // [warp_m, block_n]
        let acc_dp = pipeline.accumulator(block_n); // [warp_m, block_n]
        let acc_dq = pipeline.accumulator(dq_columns); // [warp_m, head_dim]
        let scaled_dq = ScaledGradient::new(&acc_dq, T::TYPE);
        let per_row = acc_s.distribution().reduced(Dim::Columns);
        let [lse_log2, delta] = stats
            .columns(&sequence, head, first_row, warp_m)
            .map(|column| column.load(&per_row));
        let load_lse = || {
            sequence
                .queries
                .tile(&token_major(&lse), head, first_row, [warp_m, 1])
                .load(&per_row)
        };

        for (step, stage) in mainloop {
            // S = Q·Kᵀ and dP = dO·Vᵀ. P is worked out while the second is in flight.
            let k = smem_k.all(stage);
            acc_s.set_product(&q, &k.t());
            acc_dp.set_product(&d_o, &smem_v.all(stage).t());
            let origin =
                ScoreOrigin::new(acc_s.distribution(), head, first_row, kv_tiles.tile(step));
            block.wait_for_mma(1);
            // Before the loop, this vote would hold the first MMAs back until the statistics have
            // arrived.
            let large_lse = LargeLse {
                is_present: warp_any(&lse_log2.map(may_have_large_lse)),
                load: &load_lse,
            };
            let scores = transform.apply(&acc_s.get(), &origin, Some(large_lse));
            let p = scores.probabilities(&lse_log2);
            block.hold_back_wait();
            block.wait_for_mma(0);

            // dQ += dS·K.
            let dp = dropout.apply(acc_dp.get(), &origin);
            let ds = scores.gradients(&p, &dp, layer.dropout_scale(), &delta);
            let ds = scaled_dq.round::<T>(&ds);
            if is_repair {
                acc_dq.mma(
                    &ds,
                    &scores.zero_unseen_keys(&k.load(&Distribution::warp_fragment_b(k.shape()))),
                );
            } else {
                acc_dq.mma(&ds, &k);
            }
        }

        pipeline.resident.release();

        // A query that sees no key gets zeros, even beside a NaN.
        if warp_any(&lse_log2.map(is_fully_masked)) {
            acc_dq.set(&acc_dq.get().zip(&lse_log2, |dq, lse_log2| {
                is_fully_masked(lse_log2).select(0.0, dq)
            }));
        }
        let tile = sequence
            .queries
            .tile(&dq, head, first_row, [warp_m, dq_columns]);
        epilogue.store_row_scaled(&tile, &acc_dq.get(), &scaled_dq.factors(layer.scale));
    });
}
