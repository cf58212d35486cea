//! The forward pass in `f32` on Hopper, by products of [planes](super::planes).
//!
//! A [first kernel](super::prepare) has split K and V. Their planes come through one ring, the
//! smallest first, and each is released as soon as its products are done. Each warpgroup splits its
//! own rows of Q, and of P.

use warploom_runtime::lang::{
    Accumulator, Distribution, MmaOperand, NamedBarriers, Order, ReadOnly, SharedTile, Stage,
    Staged, WARPGROUP, bf16, fence_async_proxy, kernel, mma_wait, overlap_launch, unroll,
};

use super::dropout::Dropout;
use super::mask::ScoreOrigin;
use super::outputs::{Launch, Outputs, Results};
use super::params::Params;
use super::planes::{PLANES, PRODUCTS, split};
use super::prepare::KvPlanes;
use super::scores::ScoreTransform;
use super::{mma_dim, smem_dim};
use crate::attention::Config;
use crate::attention::batch::BatchFlags;
use crate::attention::layer::Layer;
use crate::attention::problem::AnyAttention;
use crate::block::MmaBlock;

/// The columns of O that one product gives. For a wide O there are no registers for all.
pub(in crate::attention) fn f32_step_columns(layer: &Layer) -> u32 {
    if layer.has_wide_values() {
        64
    } else {
        mma_dim(layer.head_dims[1])
    }
}

/// It takes the [`Outputs`] of a whole launch, the [`KvPlanes`], and then the [`Params`].
#[kernel]
pub(super) fn attention_forward_f32(
    #[constant] attention: &AnyAttention,
    #[constant] flags: BatchFlags,
    #[constant] config: Config,
) {
    let layer = &attention.layer;
    let outputs = Outputs::<f32>::declare(Launch::Whole, layer, flags, config);
    let kv_planes = KvPlanes::<ReadOnly>::declare(attention);
    let params = &Params::declare(attention, flags);
    let [head_dim, head_dim_v] = layer.head_dims;
    let [block_m, block_n] = config.tile;
    let [warpgroups, _] = config.warp_grid();
    let [warpgroup_m, _] = config.warp_tile();
    let [q, ..] = params.qkv::<f32>();
    let sequences = params.sequences();

    let block = MmaBlock::new(config.mma_grid());
    let ring = block.ring(config.stages);
    let scheduler = outputs.tile_scheduler(&sequences, layer, config);
    let smem_q = [(); PLANES]
        .map(|()| SharedTile::<bf16>::new([block_m, smem_dim(head_dim)], Order::RowMajor));
    let smem_kv = ring.tile::<bf16>(
        [block_n, smem_dim(head_dim.max(head_dim_v))],
        Order::RowMajor,
    );
    let own_barrier = NamedBarriers::new(warpgroups, WARPGROUP);

    let o_columns = mma_dim(head_dim_v);
    let step_columns = f32_step_columns(layer);
    let v_pieces = || (0..o_columns).step_by(step_columns as usize);

    let producer = || {
        let [k_planes, v_planes] = &kv_planes;
        for work in scheduler {
            let kv_tiles = params.kv_tiles(&work, config);
            for step in 0..kv_tiles.count {
                let load = |planes: &KvPlanes<ReadOnly>, column: u32, to: Staged<bf16>| {
                    for plane in unroll(0..PLANES).rev() {
                        let tile = planes.tile(
                            params,
                            &work,
                            plane,
                            kv_tiles.first_token(step),
                            to.shape(),
                        );
                        ring.produce(|stage| stage.copy(&tile.moved_by([0, column]), &to));
                    }
                };
                load(k_planes, 0, smem_kv);
                let smem_v = if step_columns < o_columns {
                    smem_kv.part([0, 0], [block_n, step_columns])
                } else {
                    smem_kv
                };
                v_pieces().for_each(|column| load(v_planes, column, smem_v));
            }
        }
    };

    // Sets an accumulator to the product of A and the ring's next three stages.
    let multiply = |acc: &Accumulator,
                    a: [MmaOperand<bf16>; PLANES],
                    b: &dyn Fn(Stage) -> SharedTile<bf16>| {
        for products in unroll(PRODUCTS.chunk_by(|a, b| a[1].eq(&b[1]))) {
            let b = b(ring.acquire());
            for &planes in unroll(products) {
                acc.mma_or_set(a[planes[0]], &b, (planes != PRODUCTS[0]).into());
            }
            if products[0] != PRODUCTS[0] {
                mma_wait(products.len() as u32);
                ring.release();
            }
        }
        mma_wait(0);
        ring.release();
    };

    let consumer = || {
        let [warpgroup, _] = block.grid().index();
        let own_q = smem_q.map(|plane| {
            plane.part(
                (warpgroup * warpgroup_m, 0),
                [warpgroup_m, smem_dim(head_dim)],
            )
        });
        for work in scheduler {
            let kv_tiles = params.kv_tiles(&work, config);
            let first_row = work.first_row + warpgroup * warpgroup_m;
            let tile = work
                .sequence
                .queries
                .tile(&q, work.head, first_row, own_q[0].shape());
            let loaded = tile.load(&Distribution::coalesced(tile.shape(), WARPGROUP, 4));
            // A warp must not overwrite rows that another's last product still reads.
            own_barrier.sync(warpgroup);
            for (smem, plane) in unroll(own_q.iter().zip(split(&loaded))) {
                smem.store(&plane);
            }
            fence_async_proxy();
            own_barrier.sync(warpgroup);
            let q = own_q.map(|plane| plane.part([0, 0], [warpgroup_m, mma_dim(head_dim)]));

            let transform =
                ScoreTransform::new(params, work.sequence, params.key_scale(work.kv_head));
            let dropout = Dropout::new(params, work.sequence);
            let acc_s = Accumulator::for_warpgroup([warpgroup_m, block_n]);
            let acc_o = Accumulator::for_warpgroup([warpgroup_m, o_columns]);
            let acc_step = Accumulator::for_warpgroup([warpgroup_m, step_columns]);
            let softmax = params.online_softmax(layer.element, acc_s.distribution());
            for step in 0..kv_tiles.count {
                let origin = ScoreOrigin::within(
                    acc_s.distribution(),
                    &work,
                    first_row,
                    kv_tiles.tile(step),
                );
                let part =
                    |stage: Stage, columns| stage.tile(&smem_kv).part([0, 0], [block_n, columns]);
                multiply(&acc_s, q.each_ref().map(MmaOperand::Shared), &|stage| {
                    part(stage, mma_dim(head_dim)).t()
                });
                let scores = transform.apply(&acc_s.get(), &origin, None);
                let p = softmax.update(&scores.values, &acc_o, &|| ());
                let p = split(&dropout.apply(p, &origin));
                for column in unroll(v_pieces()) {
                    multiply(
                        &acc_step,
                        p.each_ref().map(MmaOperand::Registers),
                        &|stage| part(stage, step_columns),
                    );
                    let sums = acc_o.piece([0, column], [warpgroup_m, step_columns]);
                    sums.set(&(sums.get() + acc_step.get()));
                }
            }

            let results = Results {
                softmax: &softmax,
                acc_o: &acc_o,
                has_columns_apart: false,
                origin: [first_row, 0.into()],
                is_first_of_row: true.into(),
                cross_warp: None,
            };
            outputs.store(params, &work, results);
        }
    };

    block.run(|| {
        // SAFETY: every block runs this call.
        unsafe { overlap_launch() };
        block.produce(producer);
        block.consume(consumer);
    });
}
