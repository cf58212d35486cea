//! The forward pass on Hopper for heads whose O is too wide for one warpgroup: latent attention, and
//! heads of 512. It follows the first FlashMLA.
//!
//! A tile is 64 rows of the heads that share a K/V head (PackGQA). Each of two warpgroups has half of
//! O's columns. The *leader* also works out S and the softmax, and hands P to the *follower* through
//! shared memory.

use warploom_runtime::lang::{
    Accumulator, Distribution, Half, NamedBarriers, Order, ReadWrite, SharedTile, Tile, TileVar,
    WARPGROUP, Window, device, fence_async_proxy, kernel, mma_wait, overlap_launch, shared,
    sync_block,
};

use super::dropout::Dropout;
use super::mask::ScoreOrigin;
use super::outputs::{Launch, Outputs, Results};
use super::paged_kv::{KvHead, producers};
use super::params::Params;
use super::pipeline::HeadTiles;
use super::scores::ScoreTransform;
use super::{mma_dim, smem_dim};
use crate::attention::Config;
use crate::attention::batch::BatchFlags;
use crate::attention::problem::AnyAttention;
use crate::block::{MmaBlock, warp_any};

/// Those that a producer needs for a balanced schedule and for pages.
const PRODUCER_REGISTERS: u32 = 56;

/// It takes the [`Outputs`] of its launch, and then the [`Params`].
#[kernel]
pub(super) fn attention_forward_wide<T: Half>(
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
    let o_columns = mma_dim(head_dim_v) / 2;
    let group = layer.group();

    let [q, k, v] = params.qkv::<T>();
    let sequences = params.sequences();

    let block = MmaBlock::new(config.mma_grid());
    let k_ring = block.ring(config.stages);
    let v_ring = if flags.is_latent {
        k_ring
    } else {
        block.ring(config.stages)
    };
    block.pipeline().set_producers(producers(flags, block_n));
    block.pipeline().set_producer_registers(PRODUCER_REGISTERS);
    let scheduler = outputs.scheduler(&sequences, layer, config);
    let smem_q = SharedTile::<T>::new([block_m, smem_dim(head_dim)], Order::RowMajor);
    let smem_k = HeadTiles::new(k_ring, block_n, head_dim);
    let smem_v = if flags.is_latent {
        smem_k
    } else {
        HeadTiles::new(v_ring, block_n, head_dim_v)
    };
    let mailbox = Mailbox::<T>::new(config.tile);

    let producer = || {
        for work in scheduler {
            let kv_tiles = params.kv_tiles(&work, config);
            let kv = KvHead::new(&sequences, layer, work.sequence, work.head);
            for step in 0..kv_tiles.count {
                kv.load_by_tma(&k, kv_tiles.first_token(step), k_ring, smem_k);
                if !flags.is_latent {
                    kv.load_by_tma(&v, kv_tiles.first_token(step), v_ring, smem_v);
                }
            }
        }
    };

    let consumer = || {
        let [half, _] = block.grid().index();
        let is_leader = half == 0;
        if !is_leader {
            mailbox.open();
        }
        for work in scheduler {
            let kv_tiles = params.kv_tiles(&work, config);
            // TMA cannot pack a group's heads into rows. The last tile's S is done, since both
            // warpgroups have had its statistics.
            let queries = work.sequence.queries;
            let tile =
                queries.packed_gqa_tile(&q, group, work.head, work.first_row, smem_q.shape());
            smem_q.store(&tile.load(&Distribution::coalesced(tile.shape(), 2 * WARPGROUP, 8)));
            fence_async_proxy();
            sync_block();

            let acc_s = Accumulator::for_warpgroup(config.tile);
            let acc_o = Accumulator::for_warpgroup([block_m, o_columns]);
            let softmax = params.online_softmax::<T>(acc_s.distribution());
            let [row_max, row_sum] = softmax.state();
            // O += P·V, for one half of the columns.
            let add_weighted = |p: &Tile<T>, stage, half: u32| {
                let v = smem_v
                    .all(stage)
                    .part([0, half * o_columns], [block_n, o_columns]);
                acc_o.mma(p, &v);
                mma_wait(0);
                v_ring.release();
            };
            // With values of their own, the keys' stage is free once S is done.
            let stage_of_values = |key_stage| {
                if flags.is_latent {
                    key_stage
                } else {
                    k_ring.release();
                    v_ring.acquire()
                }
            };

            if is_leader {
                let transform =
                    ScoreTransform::new(params, work.sequence, params.key_scale(work.head));
                let dropout = Dropout::new(params, work.sequence);
                for step in 0..kv_tiles.count {
                    let stage = k_ring.acquire();
                    acc_s.set_product(&smem_q, &smem_k.all(stage).t());
                    mma_wait(0);
                    let stage = stage_of_values(stage);
                    let origin = ScoreOrigin {
                        distribution: acc_s.distribution(),
                        head: work.head * group,
                        row: work.first_row,
                        key: kv_tiles.first_token(step),
                        rows_per_query: group,
                    };
                    let scores = transform.apply(&acc_s.get(), &origin, None);
                    let (p, correction) = softmax.update_apart(&scores.values);
                    let p = dropout.apply(p, &origin).cast::<T>();
                    mailbox.send(&|| {
                        mailbox.p.store(&p);
                        mailbox.per_row.store(&correction);
                    });
                    rescale(&acc_o, &correction);
                    add_weighted(&p, stage, 0);
                }
                mailbox.send(&|| {
                    mailbox.per_row.store(&row_max.get());
                    mailbox.sums(row_sum).store(&row_sum.get());
                });
            } else {
                for _ in 0..kv_tiles.count {
                    let stage = stage_of_values(k_ring.acquire());
                    let (p, correction) = mailbox.receive(|| {
                        let correction = mailbox.per_row.load(row_max.distribution());
                        (mailbox.p.load(acc_s.distribution()), correction)
                    });
                    rescale(&acc_o, &correction);
                    add_weighted(&p, stage, 1);
                }
                mailbox.receive(|| {
                    row_max.set(&mailbox.per_row.load(row_max.distribution()));
                    row_sum.set(&mailbox.sums(row_sum).load(row_sum.distribution()));
                });
            }

            let results = Results {
                softmax: &softmax,
                acc_o: &acc_o,
                has_columns_apart: false,
                origin: [work.first_row, half * o_columns],
                is_first_of_row: is_leader,
                cross_warp: None,
            };
            outputs.store(params, &work, results);
        }
        if is_leader {
            mailbox.close();
        }
    };

    block.run(|| {
        // SAFETY: every block runs this call.
        unsafe { overlap_launch() };
        block.produce(producer);
        block.consume(consumer);
    });
}

/// Multiplies each row of O by its correction, in the few steps where one is not 1.
#[device]
fn rescale(acc_o: &Accumulator, correction: &Tile<f32>) {
    if warp_any(&correction.map(|factor| factor != 1.0)) {
        acc_o.set(&(acc_o.get() * correction));
    }
}

/// What the leader hands to the follower, one message at a time.
struct Mailbox<T> {
    p: SharedTile<T>,
    /// A float for each row.
    per_row: Window<f32, ReadWrite>,
    barriers: NamedBarriers,
}

impl<T: Half> Mailbox<T> {
    const EMPTY: u32 = 0;
    const FULL: u32 = 1;

    fn new(tile: [u32; 2]) -> Self {
        Self {
            p: SharedTile::new(tile, Order::RowMajor),
            per_row: shared([tile[0], 1]).window([0, 0], [tile[0], 1]),
            barriers: NamedBarriers::new(2, 2 * WARPGROUP),
        }
    }

    /// After the last step, P's place holds the row sums.
    fn sums(&self, like: &TileVar<f32>) -> SharedTile<f32> {
        self.p.bitcast().part([0, 0], like.distribution().shape())
    }

    /// The follower calls this first.
    fn open(&self) {
        self.barriers.arrive(Self::EMPTY);
    }

    fn send(&self, write: &dyn Fn()) {
        self.barriers.sync(Self::EMPTY);
        write();
        self.barriers.arrive(Self::FULL);
    }

    fn receive<R>(&self, read: impl FnOnce() -> R) -> R {
        self.barriers.sync(Self::FULL);
        let message = read();
        self.barriers.arrive(Self::EMPTY);
        message
    }

    /// The leader calls this last, so that no barrier is left half full.
    fn close(&self) {
        self.barriers.sync(Self::EMPTY);
    }
}
