//! The keys and values as `wgmma` needs them where they are not 16-bit floats. A first kernel writes
//! them to the workspace, out of any pages.
//!
//! - `f32` keys and values are split into [planes](super::planes). Each head becomes three.
//! - 8-bit values are transposed, since `wgmma` takes those only along K.

use warploom_runtime::lang::{
    Access, Dim, Distribution, Element, In, Parameter, ReadWrite, Ring, Staged, Tile, Val, View,
    Window, bf16, block_size, e4m3, kernel, overlap_launch, set_block, unroll,
};

use super::paged_kv::KvHead;
use super::params::{Params, with_heads};
use super::planes::{PLANES, split};
use super::scheduler::TileScheduler;
use super::sequences::{Sequence, TokenRange};
use super::smem_dim;
use super::work_tile::{Partition, WorkTile};
use crate::attention::MAX_TOKENS;
use crate::attention::batch::BatchFlags;
use crate::attention::problem::AnyAttention;

/// The keys that a block splits.
const SPLIT_KEYS: u32 = 16;
/// Those of a tile of [`TransposedValues`].
pub(in crate::attention) const TRANSPOSED_KEYS: u32 = 128;

/// The planes of the keys, or of the values: `[batch, tokens, 3 · kv_heads, size]`.
pub(super) struct KvPlanes<A>(View<bf16, 4, A>);

impl<A: Access> KvPlanes<A> {
    /// Those of the keys and of the values, as the kernel's next two parameters.
    pub(super) fn declare(attention: &AnyAttention) -> [Self; 2] {
        let layer = &attention.layer;
        layer.head_dims.map(|size| {
            let planes = View::declare("planes");
            Self(with_heads(
                planes,
                PLANES * layer.kv_heads,
                size.next_multiple_of(8),
                true,
            ))
        })
    }

    /// A tile of one plane of a work tile's K/V head.
    pub(super) fn tile(
        &self,
        params: &Params,
        work: &WorkTile,
        plane: usize,
        first: Val<u32>,
        shape: [u32; 2],
    ) -> Window<bf16, A> {
        let keys = work.sequence.visible_keys(params.layer);
        // Where the host knows the end, it must be the tensor's.
        let planes = match params.flags.is_dense() {
            true => self.0.slice(1, 0, keys.len.min(self.0.shape()[1])),
            false => self.0.clone(),
        };
        keys.tile(
            &planes,
            work.kv_head * PLANES as u32 + plane as u32,
            first,
            shape,
        )
    }
}

/// It takes the [`KvPlanes`], and then the [`Params`].
#[kernel]
pub(super) fn attention_split(#[constant] attention: &AnyAttention, #[constant] flags: BatchFlags) {
    let planes = KvPlanes::declare(attention);
    let params = Params::declare(attention, flags);
    let layer = params.layer;
    let [_, k, v] = params.qkv::<f32>();
    let sequences = params.sequences();
    let scheduler = TileScheduler::single_tile(&sequences, Partition::keys(layer, SPLIT_KEYS));

    // SAFETY: no thread has touched global memory yet.
    unsafe { overlap_launch() };
    for work in scheduler {
        let kv = KvHead::from_first_key(&sequences, layer, &work);
        kv.check_pages(work.first_row, work.first_row + SPLIT_KEYS, k.shape()[0]);
        let load = |(cache, size): (&In<f32, 4>, usize)| {
            let shape = [SPLIT_KEYS, smem_dim(size)];
            kv.tile(cache, work.first_row, shape)
                .load(&Distribution::coalesced(shape, block_size(), 4))
        };
        let tiles = Vec::from_iter([&k, &v].into_iter().zip(layer.head_dims).map(load));
        for (planes, tile) in unroll(planes.iter().zip(tiles)) {
            for (index, plane) in unroll(split(&tile)).enumerate() {
                let window: Window<bf16, ReadWrite> =
                    planes.tile(&params, &work, index, work.first_row, plane.shape());
                window.store(&plane);
            }
        }
    }
}

/// Vᵀ in tiles of `[padded size, 128 keys]`, one below another: `[batch, kv_heads, rows, 128]`. Each
/// varlen sequence starts a tile.
///
/// Each 16 keys are in the order in which [a thread's scores](as_operand) make up an 8-bit operand,
/// so P needs no shuffle.
pub(super) struct TransposedValues<T, A> {
    tensor: View<T, 4, A>,
    /// Those of a tile.
    rows: u32,
}

impl<T: Element, A: Access> TransposedValues<T, A> {
    /// As the kernel's next parameter.
    pub(super) fn declare(attention: &AnyAttention) -> Self {
        let tensor = View::<T, 4, A>::declare("transposed");
        Self {
            tensor: tensor.with_extent(3, TRANSPOSED_KEYS).with_aligned_rows(16),
            rows: smem_dim(attention.layer.head_dims[1]),
        }
    }

    /// The window of a work tile's K/V head at a column of V and a key, all in one tile.
    fn window(
        &self,
        params: &Params,
        work: &WorkTile,
        [row, key]: [Val<u32>; 2],
        shape: [u32; 2],
    ) -> Window<T, A> {
        let Sequence { index, .. } = work.sequence;
        let keys = work.sequence.visible_keys(params.layer);
        let rows_of = |tiles: Val<u32>| tiles.min(2 * MAX_TOKENS as u32 / self.rows) * self.rows;
        let first_tile = if params.flags.varlen_k {
            keys.start / TRANSPOSED_KEYS + index
        } else {
            0.into()
        };
        let rows = TokenRange {
            start: rows_of(first_tile),
            len: rows_of(keys.len.div_ceil(TRANSPOSED_KEYS)),
            ..keys
        };
        // Where the host knows the end, it must be the tensor's.
        let tensor = match params.flags.is_dense() {
            true => self
                .tensor
                .slice(2, 0, rows.len.min(self.tensor.shape()[2])),
            false => self.tensor.clone(),
        };
        let matrix: View<T, 2, A> =
            tensor.transform(|layout| layout.freeze(1, work.kv_head).freeze(0, keys.batch));
        let window = rows.window(&matrix, rows_of(key / TRANSPOSED_KEYS) + row, shape);
        window.moved_by((0, key % TRANSPOSED_KEYS / shape[1] * shape[1]))
    }

    /// Has the producers fill a ring's next stage, with the tile from its `first` key.
    pub(super) fn load_by_tma(
        &self,
        params: &Params,
        work: &WorkTile,
        first: Val<u32>,
        ring: &Ring,
        to: Staged<T>,
    ) {
        let [rows, keys] = to.shape();
        let shape = [rows / ring.producers(), keys];
        let row = ring.producer_index() * shape[0];
        let window = self.window(params, work, [row, first], shape);
        ring.produce(|stage| stage.copy(&window, &to.part((row, 0), shape)));
    }
}

/// Of 16 keys, the one at each place of an 8-bit operand.
fn key_at(place: usize) -> usize {
    place / 4 * 2 + place % 2 + place / 2 % 2 * 8
}

/// P in an accumulator's distribution, as the A of an MMA with [`TransposedValues`]. No element moves.
pub(super) fn as_operand<T: Element>(p: &Tile<T>) -> Tile<T> {
    // Of two rows, two neighbours from each of two groups of eight keys.
    let of_sixteen = |values: &[Val<T>]| [0, 1, 4, 5, 2, 3, 6, 7].map(|index| values[index]);
    let values = p.values().chunks(8).flat_map(of_sixteen).collect();
    Tile::from_values(&Distribution::warpgroup_operand(p.shape(), 4), values)
}

/// It takes the [`TransposedValues`], and then the [`Params`]. A thread has 4 columns of 16 keys.
#[kernel]
pub(super) fn attention_transpose(
    #[constant] attention: &AnyAttention,
    #[constant] flags: BatchFlags,
) {
    let transposed = TransposedValues::<e4m3, ReadWrite>::declare(attention);
    let params = Params::declare(attention, flags);
    let layer = params.layer;
    let [.., v] = params.qkv::<e4m3>();
    let sequences = params.sequences();
    let columns = transposed.rows;
    set_block([2 * columns]);
    let scheduler = TileScheduler::single_tile(&sequences, Partition::keys(layer, TRANSPOSED_KEYS));
    let over_threads = |own: Distribution| {
        own.lanes(Dim::Columns, 8)
            .lanes(Dim::Rows, 4)
            .warps(Dim::Rows, 2)
            .warps(Dim::Columns, columns / 32)
    };
    let by_keys = over_threads(
        Distribution::new()
            .registers(Dim::Columns, 4)
            .registers(Dim::Rows, 16),
    );
    let by_columns = over_threads(
        Distribution::new()
            .registers(Dim::Rows, 16)
            .registers(Dim::Columns, 4),
    );

    // SAFETY: no thread has touched global memory yet.
    unsafe { overlap_launch() };
    for work in scheduler {
        let kv = KvHead::from_first_key(&sequences, layer, &work);
        kv.check_pages(
            work.first_row,
            work.first_row + TRANSPOSED_KEYS,
            v.shape()[0],
        );
        let loaded = kv.tile(&v, work.first_row, by_keys.shape()).load(&by_keys);
        let values = (0..64).map(|index| loaded.values()[key_at(index % 16) * 4 + index / 16]);
        let tile = Tile::from_values(&by_columns, values.collect()).t();
        transposed
            .window(&params, &work, [0.into(), work.first_row], tile.shape())
            .store(&tile);
    }
}
