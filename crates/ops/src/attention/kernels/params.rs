//! The parameters that the kernels have in common. They follow those in a kernel's own signature.

use warploom_runtime::lang::{Access, AnyView, Distribution, Element, In, Parameter, Val, View};

use warploom_runtime::lang::ir::Type;

use super::block_sparse::{BLOCK, BlockList};
use super::mask::{SequenceMask, TileRange};
use super::repair::kv_tile_alignment;
use super::sequences::{Sequence, Sequences, Side, bounded, last_at_most};
use super::work_tile::WorkTile;
use crate::attention::batch::BatchFlags;
use crate::attention::closures::Closures;
use crate::attention::layer::Layer;
use crate::attention::problem::AnyAttention;
use crate::attention::{Config, MAX_TOKENS};
use crate::block::OnlineSoftmax;

/// A batch and the layer's closures, as a kernel has them: FlashAttention's `Flash_fwd_params`. A
/// tensor that the flags say the batch lacks is empty.
pub(super) struct Params<'a> {
    pub(super) layer: &'a Layer,
    pub(super) flags: BatchFlags,
    /// `[batch, tokens, heads, head_dim]`.
    pub(super) q: AnyView,
    /// `[batch, tokens, kv_heads, head_dim]`, or `[pages, page_size, kv_heads, head_dim]`. It may
    /// be of 8-bit floats.
    pub(super) k: AnyView,
    /// Likewise, with `head_dim_v`.
    pub(super) v: AnyView,
    pub(super) tables: Tables,
    /// `q_descale`, for each K/V head.
    query_scales: In<f32>,
    /// One more score for each head.
    pub(super) sinks: In<f32>,
    seed: Val<u64>,
    device_seed: In<u64>,
    /// The [`BlockList`]s of the side that the kernel keeps resident.
    block_lists: In<u32, 4>,
    pub(super) closures: Box<dyn Closures>,
}

/// Where each sequence's tokens are, and how they are stored.
pub(super) struct Tables {
    /// `cu_seqlens_q`.
    pub(super) query_offsets: In<u32>,
    /// `cu_seqlens_k`.
    pub(super) key_offsets: In<u32>,
    /// `seqused_k`.
    pub(super) key_lengths: In<u32>,
    /// The page table: `[sequences, pages of a sequence]`.
    pub(super) pages: In<u32, 2>,
    /// `k_descale` and `v_descale`, for each K/V head.
    pub(super) key_scales: In<f32>,
    pub(super) value_scales: In<f32>,
}

impl Parameter for Tables {
    fn declare(_: &str) -> Self {
        Self {
            query_offsets: In::declare("query_offsets"),
            key_offsets: In::declare("key_offsets"),
            key_lengths: In::declare("key_lengths"),
            pages: In::declare("pages"),
            key_scales: In::declare("key_scales"),
            value_scales: In::declare("value_scales"),
        }
    }
}

impl<'a> Params<'a> {
    /// Adds the batch, and then the closures' inputs, to the parameters of the kernel that is being
    /// traced.
    pub(super) fn declare(attention: &'a AnyAttention, flags: BatchFlags) -> Self {
        let layer = &attention.layer;
        let [head_dim, head_dim_v] = layer.head_dims;
        let cache_type = flags.fp8_cache.unwrap_or(layer.element);
        let q = AnyView::declare("q", layer.input, 4, false);
        let k = AnyView::declare("k", cache_type, 4, false);
        let v = AnyView::declare("v", cache_type, 4, false);

        let queries = q.shape()[1];
        let as_cache = |tensor: AnyView, head_dim| {
            let tensor = with_any_heads(tensor, layer.kv_heads, head_dim, flags.aligned_inputs);
            let tensor = with_page_size(tensor, flags);
            // Keys that no query sees are cut off. Where the host knows the end, that must be a
            // slice, for the tensor map to have it. Elsewhere `Sequence::visible_keys` ends each
            // window.
            let Some(lookahead) = layer.lookahead().filter(|_| flags.is_dense()) else {
                return tensor;
            };
            let visible = (bounded(queries) + lookahead).min(tensor.shape()[1]);
            tensor.transform(|layout| layout.slice(1, 0, visible))
        };
        let v = match flags.is_latent {
            true => as_cache(v, head_dim).transform(|layout| layout.slice(3, 0, head_dim_v as u32)),
            false => as_cache(v, head_dim_v),
        };
        Self {
            layer,
            flags,
            k: as_cache(k, head_dim),
            v,
            q: with_any_heads(q, layer.heads, head_dim, flags.aligned_inputs),
            tables: Tables::declare("tables"),
            query_scales: In::declare("query_scales"),
            sinks: In::declare("sinks"),
            seed: Val::declare("seed"),
            device_seed: In::declare("device_seed"),
            block_lists: In::declare("block_lists"),
            closures: attention.closures(),
        }
    }

    /// Q, K and V, where they have one type.
    pub(super) fn qkv<T: Element>(&self) -> [In<T, 4>; 3] {
        [
            self.q.clone().typed(),
            self.k.clone().typed(),
            self.v.clone().typed(),
        ]
    }

    pub(super) fn sequences(&self) -> Sequences<'_> {
        Sequences::new(&self.tables, self.flags, self.q.shape(), self.k.shape())
    }

    /// The blocks of the other side that go with a token, under a block-sparse mask.
    fn block_list(
        &self,
        sequence: Sequence,
        kv_head: Val<u32>,
        token: Val<u32>,
    ) -> Option<BlockList<'_>> {
        let list = || BlockList::of(&self.block_lists, sequence.index, kv_head, token);
        self.flags.has_block_mask.then(list)
    }

    /// The K/V tiles of a tile of queries, or of its share of them.
    pub(super) fn kv_tiles(&self, work: &WorkTile, config: Config) -> TileRange<'_> {
        let [_, block_n] = config.tile;
        let all = match self.block_list(work.sequence, work.kv_head, work.tokens[0]) {
            Some(list) => TileRange::listed(list, block_n),
            None => self.kv_tiles_in_reach(work, config),
        };
        all.share(work.share)
    }

    /// Those that the layer's mask leaves it.
    pub(super) fn kv_tiles_in_reach(&self, work: &WorkTile, config: Config) -> TileRange<'static> {
        let alignment = kv_tile_alignment(self.layer, self.flags, config);
        SequenceMask::new(self.layer, work.sequence).kv_tiles(
            work.tokens,
            config.tile[1],
            alignment,
        )
    }

    /// The tiles of so many queries that see a tile of keys.
    pub(super) fn q_tiles(&self, work: &WorkTile, size: u32) -> TileRange<'_> {
        match self.block_list(work.sequence, work.kv_head, work.tokens[0]) {
            Some(list) => TileRange::listed(list, size),
            None => SequenceMask::new(self.layer, work.sequence).q_tiles(work.tokens, size),
        }
    }

    /// Whether the masks leave any of a square tile of scores, at a query and a key that are multiples
    /// of its side, and whether the `visible` closures apply to it.
    pub(super) fn sees(
        &self,
        sequence: Sequence,
        kv_head: Val<u32>,
        [query, key]: [Val<u32>; 2],
        side: u32,
    ) -> (Val<bool>, Val<bool>) {
        let tiles = SequenceMask::new(self.layer, sequence).kv_tiles(
            [query, query + (side - 1)],
            side,
            side,
        );
        let is_in_reach = query.lt(sequence.queries.len)
            & ((key - tiles.first_token(0.into())) / side).lt(tiles.count);
        let Some(list) = self.block_list(sequence, kv_head, query) else {
            return (is_in_reach, true.into());
        };
        let (first, is_partial) =
            list.get(last_at_most(list.count, key, &|index| list.get(index).0));
        (is_in_reach & (key - first).lt(BLOCK), is_partial)
    }

    /// For weights that are rounded to a type, and tiles of S in this distribution.
    pub(super) fn online_softmax(&self, weights: Type, scores: &Distribution) -> OnlineSoftmax {
        // The bound on the keys reaches the rounding of P.
        let max_keys = match self.layer.is_batch_invariant {
            true => (MAX_TOKENS as u32).into(),
            false => self.sequences().capacity(Side::Keys),
        };
        OnlineSoftmax::of(
            weights,
            scores,
            max_keys,
            self.layer.fused_scale(self.flags.scales_scores()),
        )
    }

    /// What the products of a head's stored keys and their queries are multiplied by, if anything.
    pub(super) fn key_scale(&self, kv_head: Val<u32>) -> Option<Val<f32>> {
        let of_keys = self.flags.has_scales.then_some(&self.tables.key_scales);
        let of_queries = self.flags.has_query_scales.then_some(&self.query_scales);
        let scales = of_keys.into_iter().chain(of_queries);
        scales
            .map(|scales| scales.load(kv_head))
            .reduce(|a, b| a * b)
    }

    /// What the stored values of a head are multiplied by.
    pub(super) fn value_scale(&self, kv_head: Val<u32>) -> Val<f32> {
        if self.flags.has_scales {
            self.tables.value_scales.load(kv_head)
        } else {
            1.0.into()
        }
    }

    pub(super) fn dropout_seed(&self) -> Val<u64> {
        if self.flags.has_device_seed {
            self.seed + self.device_seed.load(0)
        } else {
            self.seed
        }
    }
}

/// A tensor of `[batch, tokens, heads, head_dim]` whose last two extents are constants, and whose
/// heads the compiler may take to be vectors of 16 bytes if they are `aligned`. Each launch checks
/// that.
pub(super) fn with_heads<T: Element, A: Access>(
    tensor: View<T, 4, A>,
    heads: usize,
    head_dim: usize,
    aligned: bool,
) -> View<T, 4, A> {
    with_any_heads(tensor.into(), heads, head_dim, aligned).typed()
}

/// [`with_heads`] for a tensor of any type.
pub(super) fn with_any_heads(
    tensor: AnyView,
    heads: usize,
    head_dim: usize,
    aligned: bool,
) -> AnyView {
    let tensor = tensor
        .with_extent(2, (heads as u32).into())
        .with_extent(3, (head_dim as u32).into());
    if aligned {
        tensor.with_aligned_rows(16)
    } else {
        tensor
    }
}

/// A cache whose pages, if it has any, have a constant size.
pub(super) fn with_page_size(cache: AnyView, flags: BatchFlags) -> AnyView {
    match flags.page_size {
        Some(page_size) => cache.with_extent(1, page_size.into()),
        None => cache,
    }
}

/// A tensor of `[batch, heads, tokens]`, such as the LSE, as `[batch, tokens, heads, 1]`, so that
/// it is tiled as Q is.
pub(super) fn token_major<A: Access>(per_row: &View<f32, 3, A>) -> View<f32, 4, A> {
    per_row.transform(|layout| layout.permute([0, 2, 1]).insert(3))
}
