//! The forward pass on Hopper, after FlashAttention-3.
//!
//! Blocks are persistent and warp-specialised. One producer thread keeps three rings full by TMA:
//! of Q, of K and of V. Each consumer warpgroup has its own rows of the tile, and its softmax is
//! hidden in three ways:
//!
//! - **Ping-pong.** The warpgroups issue their MMAs in turn, so one's softmax runs beside the
//!   others' MMAs.
//! - **Within a warpgroup.** Step `j` issues S(j) = Q·K(j)ᵀ and then O += P(j−1)·V(j−1), and does
//!   the softmax of S(j) while the second is in flight.
//! - **Across tiles.** If the next tile's Q can be loaded early, that tile's first step has this
//!   tile's last P·V as its second MMA, and runs this tile's epilogue. The tensor cores then never
//!   drain.
//!
//! With 8-bit factors, V has been [transposed](super::prepare), and O is [promoted](super::promotion).
//!
//! Unlike FlashAttention-3, it takes the K/V tiles from first to last, and its one loop masks under
//! a run-time branch. The row max is lazy: see [`softmax`](crate::block::softmax). A ring's `acquire` and
//! `release` are CUTLASS's `consumer_wait` and `consumer_release`.

use warploom_runtime::lang::{
    Dim, Distribution, Eviction, Factor, Half, In, Merge, MmaOperand, Order, ReadOnly, ReadWrite,
    Tile, TileVar, Val, Var, Vars, Window, device_assert, kernel, overlap_launch,
};

use super::dropout::Dropout;
use super::epilogue::Epilogue;
use super::mask::ScoreOrigin;
use super::outputs::{Launch, Outputs};
use super::paged_kv::KvHead;
use super::params::{Params, token_major};
use super::pipeline::{BlockPipeline, HeadTiles};
use super::prepare::{TransposedValues, as_operand};
use super::producers::Producers;
use super::promotion::Promotion;
use super::scores::ScoreTransform;
use super::sequences::{TokenRange, bounded};
use super::work_tile::WorkTile;
use super::{is_serial, mma_dim, smem_dim};
use crate::attention::batch::BatchFlags;
use crate::attention::problem::AnyAttention;
use crate::attention::{Config, Tier};
use crate::block::softmax::{SoftmaxStats, UnreducedStats, row_max};
use crate::block::{ChainMmas, MmaBlock};

/// The registers that a consumer needs beside O, S, P and Q.
const SPARE_REGISTERS: u32 = 48;
/// And those that it needs on top to store the LSE.
const LSE_REGISTERS: u32 = 5;

/// The rows of the output that a warpgroup's O belongs to.
#[derive(Clone, Copy, Default, Merge)]
struct OutputRows {
    queries: TokenRange,
    head: Val<u32>,
    first: Val<u32>,
}

/// It multiplies in `F`, and gives `T`. It takes the [`Outputs`] of a whole launch, any
/// [`TransposedValues`], and then the [`Params`].
#[kernel]
pub(super) fn attention_forward_hopper<F: Factor<Sum = f32>, T: Half>(
    #[constant] attention: &AnyAttention,
    #[constant] flags: BatchFlags,
    #[constant] config: Config,
) {
    let layer = &attention.layer;
    let outputs = Outputs::<T>::declare(Launch::Whole, layer, flags, config);
    let (out, lse) = outputs.finals();
    let is_fp8 = size_of::<F>() == 1;
    let transposed = is_fp8.then(|| TransposedValues::<F, ReadOnly>::declare(attention));
    let params = Params::declare(attention, flags);
    let [head_dim, head_dim_v] = layer.head_dims;
    let [block_m, block_n] = config.tile;
    let [warpgroups, _] = config.warp_grid();
    let [warpgroup_m, _] = config.warp_tile();
    let o_columns = mma_dim(head_dim_v);

    let q: In<F, 4> = params.q.clone().typed();
    let sequences = params.sequences();

    // K and V have a ring each, so that a stage of K is released as soon as its S is done.
    let block = MmaBlock::new(config.mma_grid());
    let pipeline = BlockPipeline::new(&block, config);
    let looks_up = flags.page_size.is_some() && flags.varlen_q;
    let is_producer_busy =
        Producers::new(layer, flags, block_n).set(block.pipeline(), looks_up, warpgroups);
    let q_ring = pipeline.resident;
    let k_ring = pipeline.streamed;
    let v_ring = block.ring(config.stages);
    let scheduler = outputs.tile_scheduler(&sequences, layer, config);
    let smem_q = HeadTiles::new(q_ring, block_m, head_dim);
    let smem_k = HeadTiles::new(k_ring, block_n, head_dim);
    let smem_v = match is_fp8 {
        true => v_ring.tile([block_n, smem_dim(head_dim_v)], Order::ColumnMajor),
        false => v_ring.tile([block_n, smem_dim(head_dim_v)], Order::RowMajor),
    };
    let promotion = is_fp8.then(|| Promotion::new(config, o_columns));
    let epilogue = Epilogue::<T>::new(config, &[o_columns]);
    let ping_pong = block.ping_pong();

    // Q stays in registers if they have room, and its buffer is then free for the next tile's.
    // Closures on the scores and dropout need the spare registers, and many pages give them to the
    // producer.
    let f32_columns = o_columns + block_n; // O and S
    let packed_columns = (block_n + mma_dim(head_dim)) * size_of::<F>() as u32 / 4; // P and Q
    let spare = SPARE_REGISTERS + if flags.has_lse { LSE_REGISTERS } else { 0 };
    let registers = config.registers_for(f32_columns + packed_columns) + spare;
    let q_in_registers =
        registers <= config.registers() && !layer.modifies_scores() && !is_producer_busy;
    // For that the next tile's Q must arrive before this tile ends, so it needs a free buffer.
    // And the rounded O then lives beside O and S.
    let has_two_buffers = matches!(config.tier, Tier::Hopper { buffers: 2, .. });
    let is_serial = is_serial(layer, config);
    let overlaps_tiles = q_in_registers || has_two_buffers && o_columns < 256 && !is_serial;

    // Queries that see no key still take one step, in which all is masked.
    let kv_tiles_of = |work: &WorkTile| params.kv_tiles(work, config).at_least_one();

    let producer = || {
        // Programmatic dependent launch: wait for the kernel before, and let the next one start.
        // SAFETY: every block runs this call.
        unsafe { overlap_launch() };
        for work in scheduler {
            let kv_tiles = kv_tiles_of(&work);
            let kv = KvHead::new(&sequences, layer, &work);

            let load_k = |step| {
                kv.produce(
                    &params.k,
                    kv_tiles.first_token(step),
                    k_ring,
                    &[(0, smem_k.staged)],
                )
            };

            // In the order of their use: K(0) and Q, and then K(j + 1) before V(j).
            load_k(0.into());
            q_ring.produce(|stage| {
                let shape = [block_m / q_ring.producers(), smem_q.shape[1]];
                let row = q_ring.producer_index() * shape[0];
                let tile = work
                    .sequence
                    .queries
                    .tile(&q, work.head, work.first_row + row, shape);
                stage
                    .evicting(Eviction::First)
                    .copy(&tile, &smem_q.staged.part((row, 0), shape));
            });
            for step in 0..kv_tiles.count {
                if step + 1 < kv_tiles.count {
                    load_k(step + 1);
                }
                let first_key = kv_tiles.first_token(step);
                match &transposed {
                    Some(transposed) => {
                        transposed.load_by_tma(&params, &work, first_key, v_ring, smem_v.t())
                    }
                    None => kv.produce(&params.v, first_key, v_ring, &[(0, smem_v)]),
                }
            }
        }
    };

    let consumer = || {
        // SAFETY: every block runs this call.
        unsafe { overlap_launch() };
        let [warpgroup_row, _] = pipeline.warp_origin();
        let kv_tiles = [
            (k_ring, smem_k.operands().t()),
            (v_ring, smem_v.part([0, 0], [block_n, o_columns])),
        ];
        let mmas = ChainMmas::<F>::new(warpgroup_m, kv_tiles, ping_pong);
        let acc_s = &mmas.sums; // [64, block_n]
        let acc_o = &mmas.output; // [64, head_dim_v]
        // The last step's P, which awaits its MMA.
        let set_p = |p: Tile<f32>| {
            mmas.middle.set(&if is_fp8 {
                as_operand(&p.cast())
            } else {
                p.cast()
            })
        };
        // With 8-bit factors there is no time to scale each score.
        let fuses_scales = is_fp8 && flags.scales_scores() && layer.fused_scale(false).is_some();
        let softmax = params.online_softmax(F::TYPE, acc_s.distribution());
        let softmax = if fuses_scales {
            softmax.with_variable_scale()
        } else {
            softmax
        };
        let promoted_level = TileVar::new(&softmax.state()[0].get());
        // The output rows that `acc_o` holds. In a tile's first step they are still the previous
        // tile's.
        let o_rows = Vars::new(OutputRows::default());
        let has_previous_tile = Var::new(false);

        let wait_for_pv = || mmas.wait_for_second();

        // The statistics of O's rows, and the scales that normalise them.
        let finish_softmax = |stats: &UnreducedStats| {
            let head = o_rows.get().head;
            let per_row = acc_s.distribution().reduced(Dim::Columns);
            let stats = stats.reduce(
                flags
                    .has_sinks
                    .then(|| Tile::filled(&per_row, params.sinks[head])),
            );
            let scales = stats.o_scales()
                * (params.value_scale(head / layer.group()) * layer.dropout_scale());
            (stats, scales)
        };
        // The end of the epilogue: `store` writes O to its window, and the LSE follows.
        let store_o = |stats: &SoftmaxStats, store: &dyn Fn(&Window<T, ReadWrite>)| {
            let OutputRows {
                queries,
                head,
                first,
            } = o_rows.get();
            // `o_rows` is loop-carried, so the compiler has lost its bounds. Restating them drops
            // overflow checks.
            let queries = TokenRange {
                start: bounded(queries.start),
                ..queries
            };
            let first = bounded(first);
            // Without varlen, the tensor's own extent lets TMA do the clipping.
            let whole_axis = TokenRange {
                start: 0.into(),
                len: out.shape()[1],
                ..queries
            };
            let queries = if flags.varlen_q { queries } else { whole_axis };

            store(&queries.tile(out, head, first, [warpgroup_m, o_columns]));
            if flags.has_lse {
                queries
                    .tile(&token_major(lse), head, first, [warpgroup_m, 1])
                    .store(&stats.lse());
            }
            mmas.restart();
        };
        // Ends a tile with no other to overlap. It normalises a subtile at a time, since a wide O
        // leaves few registers.
        let drain = || {
            mmas.issue_second();
            wait_for_pv();
            let (stats, scales) = finish_softmax(&softmax.take_and_reset());
            let normalize = |subtile, row| stats.normalized(&subtile, row, &scales);
            store_o(&stats, &|window| {
                epilogue.store(window, &acc_o.get(), &normalize)
            });
        };

        scheduler.for_each_with_lookahead(&|work, decode_next_tile| {
            let kv_tiles = kv_tiles_of(&work);
            let first_row = work.first_row + warpgroup_row;
            let dropout = Dropout::new(&params, work.sequence);
            let key_scale = params.key_scale(work.kv_head);
            let transform =
                ScoreTransform::new(&params, work.sequence, key_scale.filter(|_| !fuses_scales));
            let start_softmax =
                |scores: &Tile<f32>, scores_max: &Tile<f32>, origin: &ScoreOrigin| {
                    if let Some(key_scale) = key_scale.filter(|_| fuses_scales) {
                        device_assert!(
                            key_scale > 0.0,
                            "the scales of 8-bit queries and keys are positive"
                        );
                        softmax.set_scale(key_scale * layer.scale);
                    }
                    set_p(dropout.apply(softmax.start(scores, scores_max), origin));
                };

            let shared_q = smem_q.rows(q_ring.acquire(), warpgroup_row, warpgroup_m);
            let of_q = match is_fp8 {
                true => Distribution::warpgroup_operand(shared_q.shape(), 4),
                false => Distribution::warpgroup_fragment(shared_q.shape()),
            };
            let loaded_q = q_in_registers.then(|| shared_q.load(&of_q));
            let q = loaded_q
                .as_ref()
                .map_or(MmaOperand::Shared(&shared_q), MmaOperand::Registers);

            // `with_pv` says whether there is a P from the step before.
            let issue_mmas = |with_pv: bool| mmas.issue(q, with_pv);
            // Waits for S alone, and gives it scaled and masked.
            let wait_for_scores = |index: Val<u32>, with_pv: bool| {
                let kv_tile = kv_tiles.tile(index);
                mmas.wait_for_first(with_pv);
                // Q's buffer is free after the first step if Q is in registers, and else after the
                // last.
                let q_release_step = if q_in_registers {
                    0.into()
                } else {
                    kv_tiles.count - 1
                };
                if index == q_release_step {
                    q_ring.release();
                }
                let origin = ScoreOrigin::new(acc_s.distribution(), work.head, first_row, kv_tile);
                (transform.apply(&acc_s.get(), &origin, None).values, origin)
            };

            // The first step.
            if has_previous_tile.get() & overlaps_tiles {
                // Its P·V finishes the previous tile's O, so that tile's epilogue is woven into its
                // softmax.
                let previous = softmax.take_and_reset();
                issue_mmas(true);
                decode_next_tile();
                let (stats, scales) = finish_softmax(&previous);
                let (scores, origin) = wait_for_scores(0.into(), true);
                let scores_max = row_max(&scores);
                wait_for_pv();
                // Normalising ends in a branch. It comes first, so that the stores can fill the
                // time between exponentials.
                let o = stats.normalized::<T>(&acc_o.get(), 0, &scales);
                start_softmax(&scores, &scores_max, &origin);
                store_o(&stats, &|window| {
                    epilogue.store(window, &o, &|subtile, _| subtile)
                });
            } else {
                issue_mmas(false);
                decode_next_tile();
                let (scores, origin) = wait_for_scores(0.into(), false);
                start_softmax(&scores, &row_max(&scores), &origin);
            }
            o_rows = OutputRows {
                queries: work.sequence.queries,
                head: work.head,
                first: first_row,
            };
            has_previous_tile = true;

            for index in 1..kv_tiles.count {
                if is_serial {
                    mmas.issue_second();
                    wait_for_pv();
                }
                issue_mmas(!is_serial);
                let (scores, origin) = wait_for_scores(index, !is_serial);
                // `update` always waits for P·V: after the exponentials, and before it rescales O.
                let wait = || _ = (!is_serial).then(wait_for_pv);
                set_p(dropout.apply(softmax.update(&scores, acc_o, &wait), &origin));
                if let Some(promotion) = &promotion {
                    promotion.step([index, kv_tiles.count], acc_o, &softmax, &promoted_level);
                }
            }
            if !overlaps_tiles {
                drain();
            }
        });
        if has_previous_tile.get() & overlaps_tiles {
            drain();
        }
    };

    block.run(|| {
        block.produce(producer);
        block.consume(consumer);
    });
}
