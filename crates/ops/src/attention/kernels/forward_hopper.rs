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
//! Unlike FlashAttention-3, it takes the K/V tiles from first to last, and its one loop masks under
//! a run-time branch. The row max is lazy: see [`softmax`](crate::block::softmax). A ring's `acquire` and
//! `release` are CUTLASS's `consumer_wait` and `consumer_release`.

use warploom_runtime::lang::{
    Dim, Distribution, Eviction, Half, Merge, MmaOperand, ReadWrite, Tile, Val, Var, Vars, Window,
    kernel, overlap_launch,
};

use super::dropout::Dropout;
use super::epilogue::Epilogue;
use super::mask::ScoreOrigin;
use super::mma_dim;
use super::outputs::{Launch, Outputs};
use super::paged_kv::{KvHead, producers, tma_box_rows};
use super::params::{Params, token_major};
use super::pipeline::{BlockPipeline, HeadTiles};
use super::scheduler::WorkTile;
use super::scores::ScoreTransform;
use super::sequences::{TokenRange, bounded};
use crate::attention::batch::BatchFlags;
use crate::attention::problem::AnyAttention;
use crate::attention::{Config, Tier};
use crate::block::softmax::{SoftmaxStats, UnreducedStats, row_max};
use crate::block::{ChainMmas, MmaBlock};

/// The registers that a producer needs to look many pages up, or varlen sequences too.
const PAGED_PRODUCER_REGISTERS: u32 = 72;
/// Those that a consumer needs beside O, S, P and Q.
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

/// It takes the [`Outputs`] of a whole launch, and then the [`Params`].
#[kernel]
pub(super) fn attention_forward_hopper<T: Half>(
    #[constant] attention: &AnyAttention,
    #[constant] flags: BatchFlags,
    #[constant] config: Config,
) {
    let layer = &attention.layer;
    let outputs = Outputs::<T>::declare(Launch::Whole, layer, flags, config);
    let (out, lse) = outputs.finals();
    let params = Params::declare(attention, flags);
    let [head_dim, head_dim_v] = layer.head_dims;
    let [block_m, block_n] = config.tile;
    let [warpgroups, _] = config.warp_grid();
    let [warpgroup_m, _] = config.warp_tile();
    let o_columns = mma_dim(head_dim_v);

    let [q, k, v] = params.qkv::<T>();
    let sequences = params.sequences();

    // K and V have a ring each, so that a stage of K is released as soon as its S is done.
    let block = MmaBlock::new(config.mma_grid());
    let pipeline = BlockPipeline::new(&block, config);
    let producers = producers(flags, block_n);
    block.pipeline().set_producers(producers);
    let boxes = flags
        .page_size
        .map_or(1, |page_size| block_n / tma_box_rows(page_size, block_n));
    let is_producer_busy = boxes / producers > 2 || flags.page_size.is_some() && flags.varlen_q;
    if is_producer_busy && warpgroups == 2 {
        block
            .pipeline()
            .set_producer_registers(PAGED_PRODUCER_REGISTERS);
    }
    let q_ring = pipeline.resident;
    let k_ring = pipeline.streamed;
    let v_ring = block.ring(config.stages);
    let scheduler = outputs.tile_scheduler(&sequences, layer, config);
    let smem_q = HeadTiles::new(q_ring, block_m, head_dim);
    let smem_k = HeadTiles::new(k_ring, block_n, head_dim);
    let smem_v = HeadTiles::new(v_ring, block_n, head_dim_v);
    let epilogue = Epilogue::<T>::new(config, &[o_columns]);
    let ping_pong = block.ping_pong();

    // Q stays in registers if they have room, and its buffer is then free for the next tile's.
    // Closures on the scores and dropout need the spare registers, and many pages give them to the
    // producer.
    let f32_columns = o_columns + block_n; // O and S
    let half_columns = block_n + mma_dim(head_dim); // P and Q
    let spare = SPARE_REGISTERS + if flags.has_lse { LSE_REGISTERS } else { 0 };
    let registers = config.registers_for(f32_columns + half_columns / 2) + spare;
    let q_in_registers =
        registers <= config.registers() && !layer.modifies_scores() && !is_producer_busy;
    // For that the next tile's Q must arrive before this tile ends, so it needs a free buffer.
    let overlaps_tiles = q_in_registers || matches!(config.tier, Tier::Hopper { buffers: 2, .. });

    // Queries that see no key still take one step, in which all is masked.
    let kv_tiles_of = |work: &WorkTile| params.kv_tiles(work, config).at_least_one();

    let producer = || {
        // Programmatic dependent launch: wait for the kernel before, and let the next one start.
        // SAFETY: every block runs this call.
        unsafe { overlap_launch() };
        for work in scheduler {
            let kv_tiles = kv_tiles_of(&work);
            let kv = KvHead::new(&sequences, layer, work.sequence, work.head / layer.group());

            // In the order of their use: K(0) and Q, and then K(j + 1) before V(j).
            kv.load_by_tma(&k, kv_tiles.first_token(0.into()), k_ring, smem_k);
            q_ring.produce(|stage| {
                let shape = [block_m / producers, smem_q.shape[1]];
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
                    kv.load_by_tma(&k, kv_tiles.first_token(step + 1), k_ring, smem_k);
                }
                kv.load_by_tma(&v, kv_tiles.first_token(step), v_ring, smem_v);
            }
        }
    };

    let consumer = || {
        // SAFETY: every block runs this call.
        unsafe { overlap_launch() };
        let [warpgroup_row, _] = pipeline.warp_origin();
        let kv_tiles = [(k_ring, smem_k.operands().t()), (v_ring, smem_v.operands())];
        let mmas = ChainMmas::<T>::new(warpgroup_m, kv_tiles, ping_pong);
        let acc_s = &mmas.sums; // [64, block_n]
        let acc_o = &mmas.output; // [64, head_dim_v]
        // The last step's P, which awaits its MMA.
        let p = &mmas.middle;
        let softmax = params.online_softmax::<T>(acc_s.distribution());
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
            let transform = ScoreTransform::new(
                &params,
                work.sequence,
                params.key_scale(work.head / layer.group()),
            );

            let shared_q = smem_q.rows(q_ring.acquire(), warpgroup_row, warpgroup_m);
            let loaded_q = q_in_registers
                .then(|| shared_q.load(&Distribution::warpgroup_fragment(shared_q.shape())));
            let q = loaded_q
                .as_ref()
                .map_or(MmaOperand::Shared(&shared_q), MmaOperand::Registers);

            // `with_pv` says whether there is a P from the step before.
            let issue_mmas = |with_pv: bool| mmas.issue(q, with_pv);
            // Waits for S alone, and gives it scaled and masked.
            let wait_for_scores = |index: Val<u32>, with_pv: bool| {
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
                let origin = ScoreOrigin::new(
                    acc_s.distribution(),
                    work.head,
                    first_row,
                    kv_tiles.first_token(index),
                );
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
                p.set(
                    &dropout
                        .apply(softmax.start(&scores, &scores_max), &origin)
                        .cast(),
                );
                store_o(&stats, &|window| {
                    epilogue.store(window, &o, &|subtile, _| subtile)
                });
            } else {
                issue_mmas(false);
                decode_next_tile();
                let (scores, origin) = wait_for_scores(0.into(), false);
                p.set(
                    &dropout
                        .apply(softmax.start(&scores, &row_max(&scores)), &origin)
                        .cast(),
                );
            }
            o_rows = OutputRows {
                queries: work.sequence.queries,
                head: work.head,
                first: first_row,
            };
            has_previous_tile = true;

            for index in 1..kv_tiles.count {
                issue_mmas(true);
                let (scores, origin) = wait_for_scores(index, true);
                // `update` always waits for P·V: after the exponentials, and before it rescales O.
                p.set(
                    &dropout
                        .apply(softmax.update(&scores, acc_o, &wait_for_pv), &origin)
                        .cast(),
                );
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
