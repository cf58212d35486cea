//! The forward pass by warps that both load and multiply, after FlashAttention-2. It is also every GPU's
//! decode.
//!
//! A tile's rows are the queries of all the heads that share a K/V head (PackGQA), so that even a
//! single query reads each key once. To fill the GPU with few queries, the keys are divided in two
//! more ways:
//!
//! - Among the warps of a block, which then [reduce](super::cross_warp) their results through
//!   shared memory. Where O is too wide for one warp, they [split its columns](ScoreExchange) instead.
//! - Among several blocks, in equal splits (split-KV, or Flash-Decoding) or [by the real
//!   lengths](super::balance). A [second kernel](super::combine) combines their partial results.

use warploom_runtime::lang::ir::Type;
use warploom_runtime::lang::{
    Accumulator, Distribution, Filling, MmaOperand, Val, block_size, e4m3, kernel, sync_block,
    target, unroll,
};

use super::cross_warp::{CrossWarpReduction, ScoreExchange};
use super::dropout::Dropout;
use super::kv_tiles::{Multiplied, has_columns_apart, kv_tiles, query_distribution};
use super::mask::ScoreOrigin;
use super::mma_dim;
use super::outputs::{Launch, Outputs, Results};
use super::paged_kv::KvHead;
use super::params::Params;
use super::pipeline::{BlockPipeline, HeadTiles, Loads};
use super::repair::exit_if_finite;
use super::scores::ScoreTransform;
use super::work_tile::WorkTile;
use crate::attention::Config;
use crate::attention::batch::BatchFlags;
use crate::attention::problem::AnyAttention;
use crate::block::MmaBlock;

/// The most registers of a thread that O, S and Q may take together.
const MAX_TILE_REGISTERS: u32 = 168;

/// It takes the [`Outputs`] of its launch, and then the [`Params`].
#[kernel]
pub(super) fn attention_forward_portable<T: Multiplied>(
    #[constant] attention: &AnyAttention,
    #[constant] flags: BatchFlags,
    #[constant] config: Config,
    #[constant] launch: Launch,
) {
    let layer = &attention.layer;
    let outputs = Outputs::<T>::declare(launch, layer, flags, config);
    let params = &Params::declare(attention, flags);
    let [head_dim, head_dim_v] = layer.head_dims;
    let [block_m, block_n] = config.tile;
    let [warp_m, warp_n] = config.warp_tile();
    let o_columns = mma_dim(head_dim_v) / config.value_splits();
    let group = layer.group();
    let is_repair = launch == Launch::Repair;
    let widens_q = layer.input != layer.element;

    let sequences = params.sequences();

    // With PackGQA, a work tile's head is a K/V head.
    let block = MmaBlock::new(config.mma_grid());
    let pipeline = BlockPipeline::new(&block, config);
    let scheduler = outputs.scheduler(&sequences, layer, config);
    let smem_q = HeadTiles::new(pipeline.resident, block_m, head_dim);
    let smem_k = kv_tiles::<T>(&params.k, pipeline.streamed, block_n, head_dim);
    let own_smem_v =
        (!flags.is_latent).then(|| kv_tiles(&params.v, pipeline.streamed, block_n, head_dim_v));
    let smem_v = own_smem_v.as_ref().unwrap_or(&smem_k);
    let loaded_tiles = || std::iter::once(&smem_k).chain(&own_smem_v);

    let [down, across] = block.grid().index();
    let warp_row = down * warp_m;
    let [warp_key, warp_column] = match config.split_values {
        true => [0.into(), across * o_columns],
        false => [across * warp_n, 0.into()],
    };
    let cross_warp =
        (warp_n < block_n).then(|| CrossWarpReduction::new(config, [warp_row, warp_key]));
    let exchange = ScoreExchange::new(config, warp_row, across);

    let kv_tiles_of = |work: &WorkTile| params.kv_tiles(work, config);
    let kv_head = |work: &WorkTile| KvHead::new(&sequences, layer, work);

    if is_repair {
        let (out, _) = outputs.finals();
        exit_if_finite(scheduler, &|work| {
            let shape = [block_m, mma_dim(head_dim_v)];
            work.sequence
                .queries
                .packed_gqa_tile(out, group, work.head, work.first_row, shape)
        });
    }
    // A short launch loses much to its start, so it asks for its first keys while the kernel before
    // it ends.
    if launch == Launch::SplitKv && flags.is_dense() && !flags.has_block_mask {
        for work in scheduler {
            let first_key = kv_tiles_of(&work).first_token(0.into());
            loaded_tiles().for_each(|tiles| tiles.prefetch(kv_head(&work), first_key));
        }
    }

    let load_q = |work: &WorkTile, stage: &Filling| {
        if !widens_q {
            stage.copy(&work.queries::<T>(&params.q, smem_q.shape), &smem_q.staged);
        }
        let kv_tiles = match flags.has_block_mask {
            true => params.kv_tiles_in_reach(work, config),
            false => kv_tiles_of(work),
        };
        let start = kv_tiles.first_token(0.into());
        let end = kv_tiles.first_token(kv_tiles.count);
        kv_head(work).check_pages(start, end, params.k.shape()[0]);
    };
    let load_kv = |work: &WorkTile, step: Val<u32>, stage: &Filling| {
        let first_key = kv_tiles_of(work).first_token(step);
        loaded_tiles().for_each(|tiles| tiles.load(kv_head(work), first_key, stage));
    };
    let loads = Loads {
        steps: &|work| kv_tiles_of(work).count,
        resident: &load_q,
        streamed: &load_kv,
    };

    pipeline.run(scheduler, loads, &|work, q_stage, mainloop| {
        let kv_tiles = kv_tiles_of(work);
        let first_row = work.first_row + warp_row;
        let key_scale = params.key_scale(work.head);
        let transform =
            ScoreTransform::new(params, work.sequence, key_scale).masking_padded_rows(is_repair);
        let dropout = Dropout::new(params, work.sequence);

        let acc_s = pipeline.accumulator(warp_n); // [warp_m, warp_n]
        let acc_o = pipeline.accumulator(o_columns); // [warp_m, head_dim_v / value splits]
        let has_columns_apart = has_columns_apart(T::TYPE, params.v.element()) && !is_repair;
        let weights = if has_columns_apart {
            Type::F16
        } else {
            T::TYPE
        };
        let softmax = params.online_softmax(weights, acc_s.distribution());

        if widens_q {
            let coalesced = Distribution::coalesced(smem_q.shape, block_size(), 8);
            let q = work
                .queries::<e4m3>(&params.q, smem_q.shape)
                .load(&coalesced);
            q_stage.tile(&smem_q.staged).store(&q.cast());
            sync_block();
        }
        let of_q = query_distribution::<T>(&acc_s, params.k.element(), mma_dim(head_dim));
        let registers = acc_s.distribution().elements_per_thread()
            + acc_o.distribution().elements_per_thread()
            + of_q.elements_per_thread() / 2
            + target().register_overhead();
        let shared_q = smem_q.rows(q_stage, warp_row, warp_m);
        let loaded_q =
            (registers <= MAX_TILE_REGISTERS && T::TYPE != Type::F32).then(|| shared_q.load(&of_q));
        let q = loaded_q
            .as_ref()
            .map_or(MmaOperand::Shared(&shared_q), MmaOperand::Registers);

        for (step, stage) in mainloop {
            let (first_key, is_partial) = kv_tiles.tile(step);
            // S = Q·Kᵀ, over this warp's keys.
            let multiply = |acc: &Accumulator, first_key| {
                let [_, keys] = acc.distribution().shape();
                let k = smem_k.part(stage, [first_key, 0.into()], [keys, mma_dim(head_dim)]);
                k.set_scores(acc, q);
            };
            match &exchange {
                Some(exchange) => exchange.set_scores(&acc_s, &multiply),
                None => multiply(&acc_s, warp_key),
            }

            let origin = ScoreOrigin::within(
                acc_s.distribution(),
                work,
                first_row,
                (first_key + warp_key, is_partial),
            );
            let scores = transform.apply(&acc_s.get(), &origin, None);
            let p = softmax.update(&scores.values, &acc_o, &|| ());
            let p = dropout.apply(p, &origin);

            // O += P·V.
            if is_repair {
                for column in unroll((0..o_columns).step_by(16)) {
                    let v = smem_v.load_part(stage, [warp_key, warp_column + column], [warp_n, 16]);
                    let v = scores.zero_unseen_keys(&v);
                    acc_o
                        .piece([0, column], [warp_m, 16])
                        .mma(&p.cast::<T>(), &v);
                }
            } else {
                let v = smem_v.part(stage, [warp_key, warp_column], [warp_n, o_columns]);
                v.add_weighted(&acc_o, &p);
            }
        }

        let results = Results {
            softmax: &softmax,
            acc_o: &acc_o,
            has_columns_apart,
            origin: [first_row, warp_column],
            is_first_of_row: across == 0,
            cross_warp: cross_warp.as_ref(),
        };
        outputs.store(params, work, results);
        if launch == Launch::Balanced {
            block.wait_for_readers();
        }
    });
}
