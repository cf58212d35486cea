//! Copies new keys and values to the end of each sequence of a cache. On the way it may
//! [normalise and turn](super::rotary) the keys, and in further blocks the queries.
//!
//! The heads of all new tokens are divided evenly among the blocks, whatever sequences they belong
//! to. A thread loads its part of them before it looks up where they go.

use warploom_runtime::lang::{
    AnyVal, AnyView, In, Val, block_index, device_assert, kernel, overlap_launch, set_block,
    set_grid, unroll,
};

use super::head_lanes::{AllHeads, HeadAt, HeadLanes, THREADS, widened};
use super::params::{Tables, with_any_heads, with_page_size};
use super::rotary::{RotaryFlags, Rotation};
use super::sequences::{Sequence, Sequences, Side};
use crate::attention::batch::BatchFlags;
use crate::attention::layer::Layer;

/// The columns of a tensor that a thread has in flight.
const COLUMNS_IN_FLIGHT: u32 = 16;

/// After the tables it takes `k`, `v`, `k_cache` and `v_cache`, and with a rotary embedding `q`,
/// `q_out` and the [`Rotation`]. To the tables, the new tokens are the queries. So many neighbouring
/// heads of the tensors have been `joined` into one.
#[kernel]
pub(super) fn attention_append(
    tables: Tables,
    #[constant] layer: &Layer,
    #[constant] flags: BatchFlags,
    #[constant] rotary: Option<RotaryFlags>,
    #[constant] joined: usize,
) {
    let kv_heads = layer.kv_heads / joined;
    let [key_size, value_size] = layer
        .appended_dims(flags.is_latent)
        .map(|size| joined * size);
    let is_aligned = flags.aligned_inputs;
    let cache_type = flags.fp8_cache.unwrap_or(layer.element);
    let declare = |name, element, [heads, size]: [usize; 2], is_written| {
        with_any_heads(
            AnyView::declare(name, element, 4, is_written),
            heads,
            size,
            is_aligned,
        )
    };
    let k = declare("k", layer.element, [kv_heads, key_size], false);
    let v = declare("v", layer.element, [kv_heads, value_size], false);
    let [k_cache, v_cache] =
        [("k_cache", key_size), ("v_cache", value_size)].map(|(name, size)| {
            with_page_size(declare(name, cache_type, [kv_heads, size], true), flags)
        });
    let queries = rotary.filter(|rotary| rotary.has_queries).map(|_| {
        [("q", false), ("q_out", true)].map(|(name, is_written)| {
            declare(name, layer.element, [layer.heads, key_size], is_written)
        })
    });
    let rotation =
        rotary.map(|rotary| Rotation::declare(rotary, layer.element, key_size, is_aligned));

    let sequences = Sequences::new(&tables, flags, k.shape(), k_cache.shape());
    let lanes = HeadLanes::new(key_size.max(value_size), is_aligned);
    let [key_lanes, value_lanes] = [key_size, value_size].map(|size| lanes.resized(size));
    let kv_heads = AllHeads::of(&k, lanes).with_columns(COLUMNS_IN_FLIGHT);
    let query_lanes = HeadLanes::new(key_size, is_aligned);
    let q_heads = queries
        .as_ref()
        .map(|[q, _]| AllHeads::of(q, query_lanes).with_columns(COLUMNS_IN_FLIGHT));
    set_block([THREADS]);
    set_grid([kv_heads.blocks() + q_heads.map_or(0.into(), AllHeads::blocks)]);

    // SAFETY: no thread has touched global memory yet.
    unsafe { overlap_launch() };
    if let (Some([q, q_out]), Some(q_heads), Some(rotation)) = (&queries, q_heads, &rotation) {
        if block_index() >= kv_heads.blocks() {
            let columns = query_lanes.columns();
            let heads = q_heads.of_block(block_index() - kv_heads.blocks());
            let loaded = Vec::from_iter(heads.iter().map(|new| new.load(q, &columns)));
            let turn = |(new, values): (&HeadAt, &Vec<AnyVal>)| {
                let (new, _, index) = locate(&sequences, new);
                let source = (q, &rotation.weights[0]);
                let position = rotation.position(&new, index);
                (
                    new,
                    rotation.apply(source, &new, query_lanes, widened(values), position),
                )
            };
            for (new, turned) in unroll(Vec::from_iter(heads.iter().zip(&loaded).map(turn))) {
                new.store(q_out, &columns, turned);
            }
            return;
        }
    }

    let [key_columns, value_columns] = [key_lanes, value_lanes].map(HeadLanes::columns);
    let heads = kv_heads.of_block(block_index());
    let load = |new: &HeadAt| [new.load(&k, &key_columns), new.load(&v, &value_columns)];
    let loaded = Vec::from_iter(heads.iter().map(load));
    let prepare = |(new, [keys, values]): (&HeadAt, [Vec<AnyVal>; 2])| {
        let (new, sequence, index) = locate(&sequences, new);
        let keys = rotation.as_ref().map_or(keys.clone(), |rotation| {
            let source = (&k, &rotation.weights[1]);
            let position = rotation.position(&new, index);
            let turned = rotation.apply(source, &new, key_lanes, widened(&keys), position);
            turned.into_iter().map(AnyVal::from).collect()
        });
        let scaled = |values, scales| descaled(values, flags.has_scales.then_some(scales), &new);
        let keys = scaled(keys, &tables.key_scales);
        let values = scaled(values, &tables.value_scales);
        (new.in_cache(&sequences, sequence, index), keys, values)
    };
    for (slot, keys, values) in unroll(Vec::from_iter(heads.iter().zip(loaded).map(prepare))) {
        slot.store(&k_cache, &key_columns, keys);
        slot.store(&v_cache, &value_columns, values);
    }
}

/// A new head, which is absent if its token has no place, its sequence, and its token's index there.
fn locate(sequences: &Sequences, new: &HeadAt) -> (HeadAt, Sequence, Val<u32>) {
    let [batch, token, _] = new.at;
    let index = sequences.of_token(Side::Queries, batch.min(sequences.count() - 1), token);
    let sequence = sequences.get(index);
    let added = sequence.queries.len;
    let len = sequence.keys.len;
    device_assert!(added.le(len), "a sequence's length counts its new tokens");
    // A length that the cache cannot hold has been cut, and would put the new tokens over old ones.
    let has_room = added.le(len) & len.eq(sequences.tables.key_lengths.load(index));
    let among_new = token - sequence.queries.start;
    let is_present = new.is_present & has_room & among_new.lt(added);
    (
        HeadAt { is_present, ..*new },
        sequence,
        len - added + among_new,
    )
}

/// A head's values divided by its scale, if it has one.
fn descaled(values: Vec<AnyVal>, scales: Option<&In<f32>>, head: &HeadAt) -> Vec<AnyVal> {
    let Some(scales) = scales else { return values };
    let inverse = scales.load(head.at[2]).recip();
    let divide = |value: Val<f32>| (value * inverse).into();
    widened(&values).into_iter().map(divide).collect()
}
