//! The gradient of the bias, on any target. A block has one tile of it, and works out S and dP again
//! for each sequence and head that share the tile. So its sums have one order, and need no atomics.

use warploom_runtime::lang::ir::Type;
use warploom_runtime::lang::{
    Accumulator, AnyView, DeviceIterator, Dim, Distribution, Half, In, Order, Out, SharedTile,
    Tile, TileVar, Val, Window, bf16, block_index, block_size, e4m3, e5m2, f16, kernel,
    overlap_launch, range, set_grid, sync_block,
};

use super::backward_stats::{BackwardStats, may_have_large_lse};
use super::dropout::Dropout;
use super::mask::ScoreOrigin;
use super::params::{Params, token_major, with_heads};
use super::score_blocks::{count_of, covered, unravel};
use super::scores::{LargeLse, ScoreTransform};
use super::sequences::bounded;
use super::smem_dim;
use crate::attention::batch::BatchFlags;
use crate::attention::problem::AnyAttention;
use crate::block::{MmaBlock, MmaGrid, warp_any};
use crate::types::with_type;

/// The queries of a tile, and its keys.
const SIDE: u32 = 64;
/// Those of a warp.
const WARP_M: u32 = 16;
const WARP_N: u32 = 32;
/// The most columns of a head that are in shared memory at a time.
const DEPTH: u32 = 128;

/// After `stats` it takes `d_bias`, of this type, and then the [`Params`].
#[kernel]
pub(super) fn attention_backward_bias<T: Half>(
    d_out: In<T, 4>,
    lse: In<f32, 3>,
    stats: In<f32, 4>,
    #[constant] attention: &AnyAttention,
    #[constant] flags: BatchFlags,
    #[constant] element: Type,
) {
    let d_bias = AnyView::declare("d_bias", element, 4, true);
    let params = Params::declare(attention, flags);
    let layer = params.layer;
    let [q, k, v] = params.qkv::<T>();
    let d_out = with_heads(d_out, layer.heads, layer.head_dims[1], flags.aligned_inputs);
    let stats = BackwardStats::new(stats, flags);
    let sequences = params.sequences();

    let block = MmaBlock::new(MmaGrid::Warps([SIDE / WARP_M, SIDE / WARP_N]));
    let shape = d_bias.shape();
    let tiles = [
        shape[0],
        shape[1],
        shape[2].div_ceil(SIDE),
        shape[3].div_ceil(SIDE),
    ];
    set_grid([count_of(&tiles)]);
    let at = unravel(block_index(), tiles);
    let [first_sequence, end_sequence] = covered(at[0], shape[0], sequences.count());
    let [first_head, end_head] = covered(at[1], shape[1], (layer.heads as u32).into());
    let [first_query, first_key] = [at[2], at[3]].map(|tile| bounded(tile * SIDE));
    let warp_origin @ [warp_row, warp_key] = block.grid().origin_in([SIDE; 2]);
    let first_row = first_query + warp_row;
    let products = Products::<T>::new(warp_origin);
    let fragment = Distribution::warp_fragment([WARP_M, WARP_N]);
    let per_row = fragment.reduced(Dim::Columns);

    // SAFETY: no thread has touched global memory yet.
    unsafe { overlap_launch() };
    let sums = TileVar::new(&Tile::filled(&fragment, 0.0f32));
    for index in first_sequence..end_sequence {
        let sequence = sequences.get(index);
        let queries = sequence.queries;
        let keys = sequence.visible_keys(layer);
        let transform = ScoreTransform::new(&params, sequence, None)
            .masking_padded_rows(true)
            .by_bias();
        let dropout = Dropout::new(&params, sequence);
        for head in first_head..end_head {
            let kv_head = head / layer.group();
            let (is_seen, is_partial) =
                params.sees(sequence, kv_head, [first_query, first_key], SIDE);
            if !is_seen {
                continue;
            }
            let product = |rows: &In<T, 4>, columns: &In<T, 4>, head_dim| {
                let shape = [SIDE, smem_dim(head_dim)];
                products.of(
                    &queries.tile(rows, head, first_query, shape),
                    &keys.tile(columns, kv_head, first_key, shape),
                )
            };
            let [lse_log2, delta] = stats
                .columns(&sequence, head, first_row, WARP_M)
                .map(|column| column.load(&per_row));
            let s = product(&q, &k, layer.head_dims[0]);
            let dp = product(&d_out, &v, layer.head_dims[1]);

            let origin = ScoreOrigin::new(
                &fragment,
                head,
                first_row,
                (first_key + warp_key, is_partial),
            );
            let large_lse = LargeLse {
                is_present: warp_any(&lse_log2.map(may_have_large_lse)),
                load: &|| {
                    queries
                        .tile(&token_major(&lse), head, first_row, [WARP_M, 1])
                        .load(&per_row)
                },
            };
            let scores = transform.apply(&s, &origin, Some(large_lse));
            let p = scores.probabilities(&lse_log2);
            let ds = scores.gradients(
                &p,
                &dropout.apply(dp, &origin),
                layer.dropout_scale(),
                &delta,
            );
            sums.set(&(sums.get() + ds));
        }
    }

    let matrix = d_bias.transform(|layout| layout.freeze(1, at[1]).freeze(0, at[0]));
    with_type!(element, B: [bf16, f16, f32, f64, e4m3, e5m2] => {
        let matrix: Out<B, 2> = matrix.typed();
        matrix.window([first_row, first_key + warp_key], [WARP_M, WARP_N]).store(&sums.get().cast());
    });
}

/// Shared memory for the factors of a tile of `A·Bᵀ`. The blocks are small, so that others run while
/// one loads.
struct Products<T> {
    factors: [SharedTile<T>; 2],
    warp_origin: [Val<u32>; 2],
}

impl<T: Half> Products<T> {
    fn new(warp_origin: [Val<u32>; 2]) -> Self {
        Self {
            factors: [(); 2].map(|()| SharedTile::new([SIDE, DEPTH], Order::RowMajor)),
            warp_origin,
        }
    }

    /// This warp's part of the product.
    fn of(&self, a: &Window<T>, b: &Window<T>) -> Tile<f32> {
        let acc = Accumulator::for_warp([WARP_M, WARP_N]);
        let [row, column] = self.warp_origin;
        let [_, columns] = a.shape();
        for first in (0..columns).step_by(DEPTH as usize) {
            let shape @ [_, depth] = [SIDE, DEPTH.min(columns - first)];
            let coalesced = Distribution::coalesced(shape, block_size(), 8);
            let loaded = [a, b].map(|window| window.part([0, first], shape).load(&coalesced));
            let [a, b] = self.factors.map(|tile| tile.part([0, 0], shape));
            sync_block();
            a.store(&loaded[0]);
            b.store(&loaded[1]);
            sync_block();
            range(0, depth / 32).for_each(|index: Val<u32>| {
                let a = a.part([row, 32 * index], [WARP_M, 32]);
                acc.mma(&a, &b.part([column, 32 * index], [WARP_N, 32]).t());
            });
        }
        acc.get()
    }
}
