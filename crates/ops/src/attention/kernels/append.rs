//! Copies new keys and values to the end of each sequence of a cache.

use warploom_runtime::lang::{
    Distribution, Float, Half, In, Out, block_size, device_assert, kernel, overlap_launch, set_block, unroll,
};

use super::sequences::{Sequences, Side};
use super::work::{Cut, Work};
use super::{declared, stored};
use crate::attention::batch::{DeviceTables, Form};
use crate::attention::problem::Layer;

/// The tokens of a block.
const ROWS: u32 = 8;

/// To its tables, the new tokens are the queries.
#[kernel]
pub(in crate::attention) fn attention_append<T: Half, C: Float>(
    k: In<T, 4>,
    v: In<T, 4>,
    tables: DeviceTables,
    k_cache: Out<C, 4>,
    v_cache: Out<C, 4>,
    #[constant] layer: &Layer,
    #[constant] form: Form,
) {
    set_block([128]);
    let sequences = Sequences::new(&tables, form, k.shape(), k_cache.shape());
    let work =
        Work::streaming(&sequences, Cut { side: Side::Queries, heads: layer.kv_heads as u32, spread: 1, rows: ROWS });
    let pairs = [(k, k_cache, layer.sizes[0]), (v, v_cache, layer.sizes[1])].map(|(new, cache, size)| {
        let cache = declared(cache, [layer.kv_heads, size], form.aligned_outputs);
        let cache = form.page.into_iter().fold(cache, |cache, page| cache.with_extent(1, page));
        let spread = Distribution::coalesced([ROWS, stored(size)], block_size(), 8);
        (declared(new, [layer.kv_heads, size], form.aligned_inputs), cache, spread)
    });

    // SAFETY: no thread has touched global memory yet.
    unsafe { overlap_launch() };
    for item in work {
        let (added, keys) = (item.sequence.queries, item.sequence.keys);
        device_assert!(added.len <= keys.len, "a sequence's length counts its new tokens");
        // A length that the cache cannot hold has been cut, and would put the new tokens over old ones.
        if added.len <= keys.len && keys.len == tables.key_lengths[item.sequence.index] {
            for ((new, cache, spread), scales) in unroll(pairs.iter().zip(&tables.scales)) {
                let tile = added.of(new, [item.head, item.first], spread.shape()).load(spread);
                let tile =
                    if form.has_scales { (tile.cast::<f32>() / scales[item.head]).cast() } else { tile.cast::<C>() };
                sequences
                    .keys(cache, keys, [item.head, keys.len - added.len + item.first], spread.shape())
                    .store(&tile);
            }
        }
    }
}
