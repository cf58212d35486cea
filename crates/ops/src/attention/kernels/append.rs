//! Copies new keys and values to the end of each sequence of a cache.

use warploom_runtime::lang::{
    AnyView, Distribution, Float, Half, In, Out, bf16, block_size, device_assert, e4m3, e5m2, f16,
    kernel, overlap_launch, set_block,
};

use super::paged_kv::KvHead;
use super::params::{Tables, with_any_heads, with_page_size};
use super::scheduler::{Partition, TileScheduler, WorkTile};
use super::sequences::{Sequences, Side};
use super::smem_dim;
use crate::attention::batch::BatchFlags;
use crate::attention::problem::Layer;
use crate::types::with_type;

/// The new tokens of a block.
const BLOCK_M: u32 = 8;
const THREADS: u32 = 128;

/// The copy of the keys, or of the values.
struct Transfer<'a> {
    new: AnyView,
    cache: AnyView,
    /// What each head is divided by.
    scales: Option<&'a In<f32>>,
    coalesced: Distribution,
}

/// After the tables it takes `k`, `v`, `k_cache` and `v_cache`. To the tables, the new tokens are
/// the queries.
#[kernel]
pub(super) fn attention_append(
    tables: Tables,
    #[constant] layer: &Layer,
    #[constant] flags: BatchFlags,
) {
    let cache_type = flags.fp8_cache.unwrap_or(layer.element);
    let [k, v] = ["k", "v"].map(|name| AnyView::declare(name, layer.element, 4, false));
    let [k_cache, v_cache] =
        ["k_cache", "v_cache"].map(|name| AnyView::declare(name, cache_type, 4, true));

    set_block([THREADS]);
    let sequences = Sequences::new(&tables, flags, k.shape(), k_cache.shape());
    let partition = Partition {
        side: Side::Queries,
        heads: layer.kv_heads,
        rows_per_token: 1,
        block_m: BLOCK_M,
    };
    let scheduler = TileScheduler::single_tile(&sequences, partition);
    // Without vectors, neighbouring threads must write neighbouring elements.
    let vector = if flags.aligned_outputs { 8 } else { 1 };
    let transfer = |new, cache, scales, head_dim| Transfer {
        cache: with_page_size(
            with_any_heads(cache, layer.kv_heads, head_dim, flags.aligned_outputs),
            flags,
        ),
        new: with_any_heads(new, layer.kv_heads, head_dim, flags.aligned_inputs),
        scales: flags.has_scales.then_some(scales),
        coalesced: Distribution::coalesced([BLOCK_M, smem_dim(head_dim)], block_size(), vector),
    };
    let [head_dim, head_dim_v] = layer.head_dims;
    let keys = transfer(k, k_cache, &tables.key_scales, head_dim);
    let values = transfer(v, v_cache, &tables.value_scales, head_dim_v);

    // SAFETY: no thread has touched global memory yet.
    unsafe { overlap_launch() };
    for work in scheduler {
        let added = work.sequence.queries.len;
        let len = work.sequence.keys.len;
        device_assert!(added <= len, "a sequence's length counts its new tokens");
        // A length that the cache cannot hold has been cut, and would put the new tokens over old
        // ones.
        if added <= len && len == tables.key_lengths[work.sequence.index] {
            keys.copy(&sequences, &work);
            values.copy(&sequences, &work);
        }
    }
}

impl Transfer<'_> {
    fn copy(&self, sequences: &Sequences, work: &WorkTile) {
        with_type!(self.new.element(), T: [bf16, f16] => {
            with_type!(self.cache.element(), C: [T, e4m3, e5m2] => self.copy_as::<T, C>(sequences, work))
        })
    }

    fn copy_as<T: Half, C: Float>(&self, sequences: &Sequences, work: &WorkTile) {
        let new: In<T, 4> = self.new.clone().typed();
        let cache: Out<C, 4> = self.cache.clone().typed();
        let WorkTile {
            sequence,
            head,
            first_row,
            ..
        } = *work;
        let shape = self.coalesced.shape();

        let tile = sequence
            .queries
            .tile(&new, head, first_row, shape)
            .load(&self.coalesced);
        let tile = match self.scales {
            Some(scales) => (tile.cast::<f32>() / scales.load(head)).cast(),
            None => tile.cast::<C>(),
        };
        let first_slot = sequence.keys.len - sequence.queries.len + first_row;
        KvHead {
            sequences,
            keys: sequence.keys,
            head,
        }
        .tile(&cache, first_slot, shape)
        .store(&tile);
    }
}
