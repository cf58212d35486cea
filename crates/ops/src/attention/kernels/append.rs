//! Copies new keys and values to the end of each sequence of a cache. On the way it may
//! [normalise and turn](super::rotary) the keys, and in further blocks the queries.
//!
//! The heads of all new tokens are divided evenly among the blocks, whatever sequences they belong
//! to. A thread loads its part of them before it looks up where they go.

use warploom_runtime::lang::{
    AnyVal, AnyView, In, MAX_EXTENT, Val, block_index, device_assert, kernel, overlap_launch,
    require, set_block, set_grid, thread_index, unroll,
};

use super::head_lanes::{HeadAt, HeadLanes, widened};
use super::params::{Tables, with_any_heads, with_page_size};
use super::rotary::{RotaryFlags, Rotation};
use super::sequences::{Sequences, Side};
use crate::attention::batch::BatchFlags;
use crate::attention::problem::Layer;

const THREADS: u32 = 256;
/// The columns of a tensor that a thread has in flight.
const COLUMNS_IN_FLIGHT: u32 = 16;

/// After the tables it takes `k`, `v`, `k_cache` and `v_cache`, and with a rotary embedding `q`,
/// `q_out` and the [`Rotation`]. To the tables, the new tokens are the queries.
#[kernel]
pub(super) fn attention_append(
    tables: Tables,
    #[constant] layer: &Layer,
    #[constant] flags: BatchFlags,
    #[constant] rotary: Option<RotaryFlags>,
) {
    let [key_size, value_size] = layer.appended_dims(flags.is_latent);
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
    let k = declare("k", layer.element, [layer.kv_heads, key_size], false);
    let v = declare("v", layer.element, [layer.kv_heads, value_size], false);
    let [k_cache, v_cache] =
        [("k_cache", key_size), ("v_cache", value_size)].map(|(name, size)| {
            with_page_size(
                declare(name, cache_type, [layer.kv_heads, size], true),
                flags,
            )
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
    let kv_heads = NewHeads::of(&k, lanes);
    let query_lanes = HeadLanes::new(key_size, is_aligned);
    let q_heads = queries.as_ref().map(|[q, _]| NewHeads::of(q, query_lanes));
    set_block([THREADS]);
    set_grid([kv_heads.blocks() + q_heads.map_or(0.into(), NewHeads::blocks)]);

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
        (slot_of(&sequences, &new, sequence, index), keys, values)
    };
    for (slot, keys, values) in unroll(Vec::from_iter(heads.iter().zip(loaded).map(prepare))) {
        slot.store(&k_cache, &key_columns, keys);
        slot.store(&v_cache, &value_columns, values);
    }
}

/// All the heads of all the tokens of a tensor, in order.
#[derive(Clone, Copy)]
struct NewHeads {
    count: Val<u32>,
    tokens: Val<u32>,
    heads: Val<u32>,
    lanes: HeadLanes,
}

impl NewHeads {
    fn of(tensor: &AnyView, lanes: HeadLanes) -> Self {
        let [batch, tokens, heads] = [0, 1, 2].map(|axis| tensor.shape()[axis]);
        let limit = u64::from(MAX_EXTENT / 2);
        let count =
            (batch.cast::<u64>() * tokens.cast::<u64>()).min(limit + 1) * heads.cast::<u64>();
        require(
            count.le(limit),
            "the new tokens have more than {} heads",
            &[&limit],
        );
        Self {
            count: count.min(limit).cast(),
            tokens: tokens.max(1),
            heads,
            lanes,
        }
    }

    fn per_thread(self) -> u32 {
        COLUMNS_IN_FLIGHT.div_ceil(self.lanes.per_lane().max(4))
    }

    fn per_block(self) -> u32 {
        THREADS / self.lanes.lanes * self.per_thread()
    }

    fn blocks(self) -> Val<u32> {
        self.count.div_ceil(self.per_block())
    }

    /// Those that this thread has a part of, in one of the [blocks](Self::blocks).
    fn of_block(self, block: Val<u32>) -> Vec<HeadAt> {
        let first = block.min(MAX_EXTENT / 2 / self.per_block()) * self.per_block();
        let head = |round: u32| {
            let index = first + (round * THREADS + thread_index()) / self.lanes.lanes;
            let token = index / self.heads;
            HeadAt {
                at: [token / self.tokens, token % self.tokens, index % self.heads],
                is_present: index.lt(self.count),
            }
        };
        (0..self.per_thread()).map(head).collect()
    }
}

/// A new head, which is absent if its token has no place, its sequence, and its token's index there.
fn locate(sequences: &Sequences, new: &HeadAt) -> (HeadAt, Val<u32>, Val<u32>) {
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
        index,
        len - added + among_new,
    )
}

/// Where a new head goes in the cache.
fn slot_of(sequences: &Sequences, new: &HeadAt, sequence: Val<u32>, index: Val<u32>) -> HeadAt {
    let [.., head] = new.at;
    let at = sequences
        .flags
        .page_size
        .map_or([sequence, index, head], |page_size| {
            let table = &sequences.tables.pages;
            let page = table.load_where([sequence, index / page_size], new.is_present);
            [page, index % page_size, head]
        });
    HeadAt { at, ..*new }
}

/// A head's values divided by its scale, if it has one.
fn descaled(values: Vec<AnyVal>, scales: Option<&In<f32>>, head: &HeadAt) -> Vec<AnyVal> {
    let Some(scales) = scales else { return values };
    let inverse = scales.load(head.at[2]).recip();
    let divide = |value: Val<f32>| (value * inverse).into();
    widened(&values).into_iter().map(divide).collect()
}
