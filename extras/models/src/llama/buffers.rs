//! The memory of a forward pass. It is allocated once, so every graph can share it.

use anyhow::Result;
use warploom::prelude::*;

use super::Llama;

/// The tokens of a page of the cache.
pub const PAGE: usize = 16;

/// The tokens of one forward pass, packed end to end. Any that follow the last sequence are padding,
/// and so is a sequence with no tokens.
#[derive(Clone, Copy)]
pub(crate) struct Batch<'a> {
    /// The tokens.
    pub ids: TensorView<'a, u32>,
    /// Sequence `s` is `offsets[s]..offsets[s + 1]`.
    pub offsets: TensorView<'a, u32>,
    /// The tokens that each sequence has in the cache, with these.
    pub lengths: TensorView<'a, u32>,
    /// The pages of each sequence.
    pub pages: TensorView<'a, u32, 2>,
    /// Whether token `s` is all that sequence `s` has here.
    pub is_decode: bool,
}

/// What texts keep from one pass to the next.
pub(crate) struct Cache {
    /// The keys and the values of each layer, as `[pages, tokens of a page, heads, size]`.
    pub(super) layers: Vec<[Tensor<bf16, 4>; 2]>,
    /// RoPE's cosines and sines.
    pub(super) angles: [Tensor<f32, 2>; 2],
}

/// What a pass needs between its kernels. Each tensor has a row for each token.
pub(crate) struct Activations {
    pub(super) residual: Tensor<bf16, 2>,
    /// The residual stream after a norm: a block's input, and at last the final states.
    pub(super) normed: Tensor<bf16, 2>,
    /// A block's output, which the next norm adds to the residual stream.
    pub(super) update: Tensor<bf16, 2>,
    pub(super) qkv: Tensor<bf16, 2>,
    /// The queries after RoPE.
    pub(super) queries: Tensor<bf16, 2>,
    pub(super) attended: Tensor<bf16, 2>,
    pub(super) hidden: Tensor<bf16, 2>,
    pub(super) routing: Tensor<f32, 2>,
    /// The states whose logits are wanted.
    pub(super) chosen: Tensor<bf16, 2>,
    /// The workspace of every operator. A graph would keep a plan's own to itself.
    pub(crate) workspace: Tensor<u8>,
}

impl Llama {
    /// A cache of so many pages, for texts of up to `context` tokens.
    pub(crate) fn cache(&self, stream: &Stream, pages: usize, context: usize) -> Result<Cache> {
        let size = self.config.head_size;
        let pool = || stream.alloc([pages, PAGE, self.share.kv_heads.len(), size]);
        let layers = self.layers.iter().map(|_| Ok([pool()?, pool()?]));
        Ok(Cache {
            layers: layers.collect::<Result<_>>()?,
            angles: self.config.rope.tables(stream, [context, size / 2])?,
        })
    }

    /// Room for passes of up to so many tokens, but with an empty workspace.
    pub(crate) fn activations(&self, stream: &Stream, tokens: usize) -> Result<Activations> {
        let Self { config, share, .. } = self;
        let queries = share.heads.len() * config.head_size;
        let keys = share.kv_heads.len() * config.head_size;
        let experts = config.experts.as_ref().map_or(0, |experts| experts.count);
        // Padding is computed on like any token, so it starts as numbers.
        let rows = |width| stream.zeros([tokens, width]);
        Ok(Activations {
            residual: rows(config.width)?,
            normed: rows(config.width)?,
            update: rows(config.width)?,
            qkv: rows(queries + 2 * keys)?,
            queries: rows(queries)?,
            attended: rows(queries)?,
            hidden: rows(share.hidden.len())?,
            routing: stream.zeros([tokens, experts])?,
            chosen: rows(config.width)?,
            workspace: stream.alloc([0])?,
        })
    }
}

/// The first rows of a tensor.
pub(crate) fn first<T: Element, const R: usize>(
    tensor: &Tensor<T, R>,
    rows: usize,
) -> warploom::Result<TensorView<'_, T, R>> {
    tensor.view().slice(0, ..rows)
}

/// The same for writing.
pub(crate) fn first_mut<T: Element, const R: usize>(
    tensor: &mut Tensor<T, R>,
    rows: usize,
) -> warploom::Result<TensorViewMut<'_, T, R>> {
    tensor.view_mut().slice(0, ..rows)
}
