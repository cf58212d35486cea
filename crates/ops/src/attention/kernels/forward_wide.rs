//! The forward pass on Hopper for heads whose O is too wide for one warpgroup: latent attention, and
//! heads of 512. It follows the first FlashMLA.
//!
//! A tile is 64 rows of the heads that share a K/V head (PackGQA). Each of two warpgroups has half of
//! O's columns. The *leader* also works out S and the softmax, and hands P to the *follower* through
//! shared memory. It does so one step late, so that the follower's P·V runs during the next softmax.
//!
//! There is room for only two stages, so they are cut in two rings. What only the leader reads is
//! refilled without waiting for the follower: the keys, or of a latent cache all but the follower's half.

use std::ops::Range;
use std::slice::from_ref;

use warploom_runtime::lang::{
    Accumulator, Distribution, Half, NamedBarriers, Order, ReadWrite, Ring, SharedTile, Stage,
    Staged, Tile, TileVar, Val, WARPGROUP, Window, device, fence_async_proxy, kernel, mma_wait,
    overlap_launch, shared, sync_block, unroll,
};

use super::dropout::Dropout;
use super::mask::ScoreOrigin;
use super::outputs::{Launch, Outputs, Results};
use super::paged_kv::KvHead;
use super::params::Params;
use super::producers::Producers;
use super::scores::ScoreTransform;
use super::{mma_dim, smem_dim};
use crate::attention::Config;
use crate::attention::batch::BatchFlags;
use crate::attention::problem::AnyAttention;
use crate::block::{MmaBlock, warp_any};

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

    let sequences = params.sequences();

    let block = MmaBlock::new(config.mma_grid());
    let leader_ring = block.ring(config.stages);
    let shared_ring = block.ring(config.stages);
    let producers = Producers::new(layer, flags, block_n);
    producers.set(block.pipeline(), true, 2);
    let scheduler = outputs.scheduler(&sequences, layer, config);
    let smem_q = SharedTile::<T>::new([block_m, smem_dim(head_dim)], Order::RowMajor);
    // Each ring's tiles, with the column of the cache at which each starts.
    let tiles_of = |ring: &Ring, columns: &[Range<u32>]| {
        let tile = |columns: &Range<u32>| {
            (
                columns.start,
                ring.tile::<T>([block_n, columns.len() as u32], Order::RowMajor),
            )
        };
        Vec::from_iter(
            columns
                .iter()
                .filter(|columns| !columns.is_empty())
                .map(tile),
        )
    };
    let [all_keys, all_values] = layer.head_dims.map(|dim| 0..smem_dim(dim));
    let [leader_tiles, shared_tiles] = match flags.is_latent {
        true => [
            tiles_of(leader_ring, &[0..o_columns, all_values.end..all_keys.end]),
            tiles_of(shared_ring, from_ref(&(o_columns..all_values.end))),
        ],
        false => [
            tiles_of(leader_ring, &[all_keys]),
            tiles_of(shared_ring, &[all_values]),
        ],
    };
    let all_tiles = [&leader_tiles[..], &shared_tiles].concat();
    let mailbox = Mailbox::<T>::new(config.tile);

    let producer = || {
        for work in scheduler {
            let kv_tiles = params.kv_tiles(&work, config);
            let kv = KvHead::new(&sequences, layer, &work);
            for step in 0..kv_tiles.count {
                let first_key = kv_tiles.first_token(step);
                kv.produce(&params.k, first_key, leader_ring, &leader_tiles);
                // A latent cache's shared stage comes free too late to wait for memory. Warps that
                // convert cannot wait for it at all.
                if flags.is_latent && producers.converts {
                    kv.prefetch(
                        &params.k,
                        kv_tiles.first_token(step + 1),
                        shared_ring,
                        &all_tiles,
                    );
                } else if flags.is_latent {
                    kv.prefetch(&params.k, first_key, shared_ring, &shared_tiles);
                }
                let values = if flags.is_latent {
                    &params.k
                } else {
                    &params.v
                };
                kv.produce(values, first_key, shared_ring, &shared_tiles);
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
            let tile = work.queries::<T>(&params.q, smem_q.shape());
            smem_q.store(&tile.load(&Distribution::coalesced(tile.shape(), 2 * WARPGROUP, 8)));
            fence_async_proxy();
            sync_block();

            let acc_s = Accumulator::for_warpgroup(config.tile);
            let acc_o = Accumulator::for_warpgroup([block_m, o_columns]);
            let softmax = params.online_softmax(T::TYPE, acc_s.distribution());
            let [row_max, row_sum] = softmax.state();
            let half_of = |stage: Stage, tiles: &[(u32, Staged<T>)], half: u32| {
                stage
                    .tile(&tiles[0].1)
                    .part([0, half * o_columns], [block_n, o_columns])
            };
            // S (+)= Q·Kᵀ, over the columns that a ring's tiles have.
            let multiply = |stage: Stage, tiles: &[(u32, Staged<T>)]| {
                for &(column, tiles) in unroll(tiles) {
                    let q = smem_q.part([0, column], [block_m, tiles.shape()[1]]);
                    acc_s.mma_or_set(&q, &stage.tile(&tiles).t(), (column > 0).into());
                }
            };

            if is_leader {
                let transform =
                    ScoreTransform::new(params, work.sequence, params.key_scale(work.kv_head));
                let dropout = Dropout::new(params, work.sequence);
                for step in 0..kv_tiles.count {
                    let origin = ScoreOrigin::within(
                        acc_s.distribution(),
                        &work,
                        work.first_row,
                        kv_tiles.tile(step),
                    );
                    let own_stage = leader_ring.acquire();
                    multiply(own_stage, &leader_tiles);
                    if flags.is_latent {
                        multiply(shared_ring.acquire(), &shared_tiles);
                    }
                    mma_wait(0);
                    if step > 0 {
                        mailbox.post();
                    }
                    let [keys_ring, values_ring] = match flags.is_latent {
                        true => [shared_ring, leader_ring],
                        false => [leader_ring, shared_ring],
                    };
                    keys_ring.release();

                    let scores = transform.apply(&acc_s.get(), &origin, None);
                    let (p, correction) = softmax.update_apart(&scores.values);
                    let p = dropout.apply(p, &origin).cast::<T>();
                    rescale(&acc_o, &correction);
                    let v = match flags.is_latent {
                        true => half_of(own_stage, &leader_tiles, 0),
                        false => half_of(shared_ring.acquire(), &shared_tiles, 0),
                    };
                    acc_o.mma(&p, &v);
                    mailbox.write(&|| {
                        mailbox.p.store(&p);
                        mailbox.per_row.store(&correction);
                    });
                    mma_wait(0);
                    values_ring.release();
                }
                if kv_tiles.count > 0 {
                    mailbox.post();
                }
                mailbox.write(&|| {
                    mailbox.per_row.store(&row_max.get());
                    mailbox.sums(row_sum).store(&row_sum.get());
                });
                mailbox.post();
            } else {
                let pass_leader_stage = |step: Val<u32>| {
                    if step < kv_tiles.count {
                        leader_ring.acquire();
                        leader_ring.release();
                    }
                };
                pass_leader_stage(0.into());
                for step in 0..kv_tiles.count {
                    pass_leader_stage(step + 1);
                    let v = half_of(
                        shared_ring.acquire(),
                        &shared_tiles,
                        u32::from(!flags.is_latent),
                    );
                    let (p, correction) = mailbox.receive(|| {
                        let correction = mailbox.per_row.load(row_max.distribution());
                        (mailbox.p.load(acc_s.distribution()), correction)
                    });
                    rescale(&acc_o, &correction);
                    acc_o.mma(&p, &v);
                    mma_wait(0);
                    shared_ring.release();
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

    fn write(&self, write: &dyn Fn()) {
        self.barriers.sync(Self::EMPTY);
        write();
    }

    /// Lets the follower have what was written.
    fn post(&self) {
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
