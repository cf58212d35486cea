//! dK and dV, on either tier. A block keeps a tile of K and of V resident, while Q and dO of all
//! the heads that share them stream past. So here `block_m` counts keys, and `block_n` queries.
//!
//! It works out Sᵀ and dPᵀ in place of S and dP, so that Pᵀ and dSᵀ are the next MMAs' A operands,
//! straight from registers. Transposing a tile in registers moves nothing: it only relabels the
//! rows and the columns.
//!
//! On Hopper it can also [add to dQ](super::dq_exchange), which saves the dQ kernel's second pass
//! over S and dP.

use warploom_runtime::lang::ir::Type;
use warploom_runtime::lang::{
    Dim, Distribution, Filling, Half, In, Order, Out, Tile, Val, WARP, kernel, lane_index, unroll,
};

use super::backward_stats::{BackwardStats, STATS_LINE, as_columns, may_have_large_lse};
use super::dq_exchange::{DqExchange, dq_half};
use super::dropout::Dropout;
use super::epilogue::Epilogue;
use super::mask::{ScoreOrigin, TileRange};
use super::mma_dim;
use super::params::{Params, token_major, with_heads};
use super::pipeline::{BlockPipeline, HeadTiles, Loads};
use super::scheduler::TileScheduler;
use super::score_gradients::ScaledGradient;
use super::scores::{LargeLse, ScoreTransform};
use super::sequences::{Sequences, TokenRange};
use super::work_tile::{Partition, WorkTile};
use crate::attention::Config;
use crate::attention::batch::BatchFlags;
use crate::attention::problem::AnyAttention;
use crate::block::MmaBlock;

/// Which gradients a launch gives. With wide heads dK and dV do not fit in the registers together,
/// and take a launch each.
#[derive(Clone, Copy, Hash)]
pub(in crate::attention) struct Gradients {
    pub(in crate::attention) dq: bool,
    pub(in crate::attention) dk: bool,
    pub(in crate::attention) dv: bool,
}

#[kernel]
pub(super) fn attention_backward_dkdv<T: Half>(
    d_out: In<T, 4>,
    lse: In<f32, 3>,
    stats: In<f32, 4>,
    dq_accum: Out<f32, 4>,
    dk: Out<T, 4>,
    dv: Out<T, 4>,
    #[constant] attention: &AnyAttention,
    #[constant] flags: BatchFlags,
    #[constant] config: Config,
    #[constant] wanted: Gradients,
) {
    let params = Params::declare(attention, flags);
    let layer = params.layer;
    let [head_dim, head_dim_v] = layer.head_dims;
    let [block_m, block_n] = config.tile;
    let [warp_m, _] = config.warp_tile();
    let [dk_columns, dv_columns] = layer.head_dims.map(mma_dim);
    let group = layer.group();

    let [q, k, v] = params.qkv::<T>();
    let stats = BackwardStats::new(stats, flags);
    let d_out = with_heads(d_out, layer.heads, head_dim_v, flags.aligned_inputs);
    let dk = with_heads(dk, layer.kv_heads, head_dim, flags.aligned_outputs);
    let dv = with_heads(dv, layer.kv_heads, head_dim_v, flags.aligned_outputs);
    // By the shape of dK, since K lacks the keys that no query sees, and those have gradients too.
    let sequences = Sequences::new(&params.tables, flags, &q.shape(), &dk.shape());

    // Only dK needs dP, and so V.
    let block = MmaBlock::new(config.mma_grid());
    let pipeline = BlockPipeline::new(&block, config);
    let columns =
        block_n + u32::from(wanted.dk) * (block_n + dk_columns) + u32::from(wanted.dv) * dv_columns;
    pipeline.shrink_producer_for(columns, flags);
    let partition = Partition::keys(layer, block_m);
    let scheduler = TileScheduler::new(&sequences, partition, layer, config, 1.into());
    let stats_lines = (block_n / STATS_LINE).next_multiple_of(8);
    let smem_stats = pipeline
        .streamed
        .tile([stats_lines, 2 * STATS_LINE], Order::RowMajor);
    let smem_k = HeadTiles::new(pipeline.resident, block_m, head_dim);
    let smem_v = wanted
        .dk
        .then(|| HeadTiles::new(pipeline.resident, block_m, head_dim_v));
    let smem_q = HeadTiles::new(pipeline.streamed, block_n, head_dim);
    let smem_do = HeadTiles::new(pipeline.streamed, block_n, head_dim_v);
    let fused_dq = wanted.dq.then(|| FusedDq {
        exchange: DqExchange::<T>::new(config),
        epilogue: Epilogue::new(config, &[dq_half(config, dk_columns)[1]]),
        accum: with_heads(dq_accum, layer.heads, head_dim, true),
    });
    let epilogue = Epilogue::<T>::new(config, &[dk_columns, dv_columns]);
    // Once the MMAs have started, they leave loads from shared memory little of its bandwidth. So the
    // LSEs come first, where nothing else needs their registers.
    let has_spare_registers =
        block_n <= 64 && !wanted.dq && !layer.modifies_scores() && T::TYPE == Type::BF16;
    let loads_lse_first = config.is_hopper() && has_spare_registers;

    // The head and the first query of a step. The mainloop takes each head of the group at each
    // tile of queries, from the last tile, which under a causal mask all blocks have. Blocks that
    // add to the same dQ must pass it at the same time for the L2 cache to hold it, so in a wave
    // whose tiles end together they start from the first.
    let q_tiles_of = |work: &WorkTile| params.q_tiles(work, block_n);
    let queries_at = |work: &WorkTile, q_tiles: TileRange, step: Val<u32>| {
        let tiles_done = step / group;
        let tile = (work.is_in_reverse_wave & wanted.dq)
            .select(tiles_done, q_tiles.count - 1 - tiles_done);
        (work.head * group + step % group, q_tiles.tile(tile))
    };

    let load_kv = |work: &WorkTile, stage: &Filling| {
        let keys = work.sequence.visible_keys(layer);
        stage.copy(
            &keys.tile(&k, work.head, work.first_row, smem_k.shape),
            &smem_k.staged,
        );
        if let Some(smem_v) = &smem_v {
            stage.copy(
                &keys.tile(&v, work.head, work.first_row, smem_v.shape),
                &smem_v.staged,
            );
        }
    };
    let load_q_and_do = |work: &WorkTile, step: Val<u32>, stage: &Filling| {
        let (head, (first_query, _)) = queries_at(work, q_tiles_of(work), step);
        let queries = work.sequence.queries;
        stage.copy(
            &queries.tile(&q, head, first_query, smem_q.shape),
            &smem_q.staged,
        );
        stage.copy(
            &queries.tile(&d_out, head, first_query, smem_do.shape),
            &smem_do.staged,
        );
        stage.copy(
            &stats.lines(&work.sequence, head, first_query, stats_lines),
            &smem_stats,
        );
    };
    let loads = Loads {
        steps: &|work| q_tiles_of(work).count * group,
        resident: &load_kv,
        streamed: &load_q_and_do,
    };

    pipeline.run(scheduler, loads, &|work, kv_stage, mainloop| {
        let queries = work.sequence.queries;
        let q_tiles = q_tiles_of(work);
        let [warp_row, _] = pipeline.warp_origin();
        let dropout = Dropout::new(&params, work.sequence);
        // dK and dV sum over the queries, so the padding past the last one must add nothing.
        let transform = ScoreTransform::new(&params, work.sequence, None).masking_padded_rows(true);

        let acc_s_t = pipeline.accumulator(block_n); // [warp_m keys, block_n queries]
        let acc_dp_t = pipeline.accumulator(block_n); // [warp_m keys, block_n queries]
        let acc_dk = pipeline.accumulator(dk_columns); // [warp_m keys, head_dim]
        let acc_dv = pipeline.accumulator(dv_columns); // [warp_m keys, head_dim_v]
        let scaled_dk = match wanted.dq {
            true => ScaledGradient::unscaled(&acc_dk),
            false => ScaledGradient::new(&acc_dk, T::TYPE),
        };
        let s_distribution = acc_s_t.distribution().t();
        let per_query = s_distribution.reduced(Dim::Columns);

        for (step, stage) in mainloop {
            let q = smem_q.all(stage);
            let d_o = smem_do.all(stage);
            let (head, (first_query, is_partial)) = queries_at(work, q_tiles, step);
            let stats_columns = || {
                as_columns(&stage.tile(&smem_stats).view())
                    .map(|column| column.window([0, 0], [block_n, 1]))
            };

            let load_lse_log2 = || stats_columns()[0].load(&per_query);
            let early_lse_log2 = loads_lse_first.then(load_lse_log2);
            // Each lane looks at one line of the statistics.
            let line = lane_index().min(block_n / STATS_LINE - 1);
            let first_of_line = stage.tile(&smem_stats).view().load((line, 0));

            // Sᵀ = K·Qᵀ and dPᵀ = V·dOᵀ. P is worked out while the second is in flight.
            acc_s_t.set_product(&smem_k.rows(kv_stage, warp_row, warp_m), &q.t());
            if let Some(smem_v) = &smem_v {
                acc_dp_t.set_product(&smem_v.rows(kv_stage, warp_row, warp_m), &d_o.t());
            }
            let origin = ScoreOrigin::new(
                &s_distribution,
                head,
                first_query,
                (work.first_row + warp_row, is_partial),
            );
            let has_large_lse = may_have_large_lse(first_of_line).warp_any();
            block.wait_for_mma(wanted.dk.into());

            let load_lse = || load_lse_by_shuffles(&lse, queries, head, first_query, &per_query);
            let large_lse = LargeLse {
                is_present: has_large_lse,
                load: &load_lse,
            };
            let scores = transform.apply(&acc_s_t.get().t(), &origin, Some(large_lse));
            let p = scores.probabilities(&early_lse_log2.unwrap_or_else(load_lse_log2));
            let ds_t = wanted.dk.then(|| {
                block.hold_back_wait();
                block.wait_for_mma(0);
                let dp = dropout.apply(acc_dp_t.get().t(), &origin);
                let [_, delta] = stats_columns();
                let ds = scores.gradients(&p, &dp, layer.dropout_scale(), &delta.load(&per_query));
                scaled_dk.round::<T>(&ds.t())
            });

            // dV += Pᵀ·dO, dK += dSᵀ·Q, and dQ += dS·K. dQ is stored while dK is in flight.
            if wanted.dv {
                acc_dv.mma(&dropout.apply(p, &origin).t().cast::<T>(), &d_o);
            }
            let dq = fused_dq
                .as_ref()
                .zip(ds_t.as_ref())
                .map(|(fused_dq, ds_t)| {
                    fused_dq.exchange.publish(ds_t);
                    (fused_dq, fused_dq.exchange.issue_dq(&smem_k.all(kv_stage)))
                });
            if let Some(ds_t) = &ds_t {
                acc_dk.mma(ds_t, &q);
            }
            if let Some((fused_dq, (acc_dq, half_origin))) = dq {
                block.wait_for_mma(1);
                let tile = queries.tile(&fused_dq.accum, head, first_query, [block_n, dk_columns]);
                fused_dq.epilogue.reduce_add(
                    &tile.part(half_origin, acc_dq.distribution().shape()),
                    &acc_dq.get(),
                );
            }
        }

        pipeline.resident.release();

        // The epilogue. A cache's unused slots get gradients of zero.
        let keys = work.sequence.keys;
        let keys = if flags.has_key_lengths {
            TokenRange {
                len: dk.shape()[1],
                ..keys
            }
        } else {
            keys
        };
        let dv_factors = ScaledGradient::unscaled(&acc_dv).factors(layer.dropout_scale());
        let results = [
            (wanted.dk, &dk, &acc_dk, scaled_dk.factors(layer.scale)),
            (wanted.dv, &dv, &acc_dv, dv_factors),
        ];
        for (_, gradient, acc, factors) in unroll(results).filter(|&(is_wanted, ..)| is_wanted) {
            let tile = keys.tile(
                gradient,
                work.head,
                work.first_row + warp_row,
                acc.distribution().shape(),
            );
            epilogue.store_row_scaled(&tile, &acc.get(), &factors);
        }
    });
}

/// What a launch that also gives dQ needs.
struct FusedDq<T> {
    exchange: DqExchange<T>,
    epilogue: Epilogue<f32>,
    /// FlashAttention's `dq_accum`, which all blocks add to.
    accum: Out<f32, 4>,
}

/// The LSEs of a step's queries. Each lane loads a few and shuffles them to the others, since the
/// addresses of all that it needs would not fit in the registers.
fn load_lse_by_shuffles(
    lse: &In<f32, 3>,
    queries: TokenRange,
    head: Val<u32>,
    first_query: Val<u32>,
    per_query: &Distribution,
) -> Tile<f32> {
    let [count, _] = per_query.shape();
    let by_lane = Distribution::new()
        .lanes(Dim::Rows, WARP)
        .registers(Dim::Rows, count.div_ceil(WARP));
    let loaded = queries
        .tile(&token_major(lse), head, first_query, by_lane.shape())
        .load(&by_lane);
    let rows = Tile::from_fn(per_query, |[row, _]| row);
    let fetch = |(index, &row): (u32, &Val<u32>)| {
        let register = per_query.element(0, index)[0] / WARP;
        loaded.values()[register as usize].shuffle(row % WARP)
    };
    Tile::from_values(per_query, (0..).zip(rows.values()).map(fetch).collect())
}
