//! A layer's attention: the projections, RoPE, the write to the cache, and the attention itself.

use std::ops::Range;

use anyhow::Result;
use warploom::ops::attention::{self, Align, Append, CacheMut, Mask, Output, Rotary};
use warploom::ops::elementwise::RopeStyle;
use warploom::ops::gemm::epilogue;
use warploom::prelude::*;

use super::buffers::{Activations, Batch, first, first_mut};
use super::linear::Linear;
use super::loader::{Loader, rounded};
use super::parallel::Share;
use crate::checkpoint::{Matrix, Side};

/// The plans that all layers share.
pub struct Plans {
    heads: usize,
    kv_heads: usize,
    head_size: usize,
    norm_eps: f32,
    style: RopeStyle,
    append: Append<bf16>,
    attend: attention::Plan<bf16>,
}

/// One layer's weights.
pub struct Attention {
    /// One GEMM gives the queries, the keys and the values, unless their formats differ.
    qkv: Vec<(Projection, Range<usize>)>,
    /// The weights of the norms of the queries and of the keys.
    norms: Option<[Tensor<bf16>; 2]>,
    out: Linear,
}

enum Projection {
    Plain(Linear),
    Biased(Linear<PerColumn<bf16>>, Tensor<bf16>),
}

impl Plans {
    pub fn new(loader: &Loader, share: &Share) -> Result<Self> {
        let Loader { device, config, .. } = *loader;
        let mut attention = attention::Attention::new(share.heads.len(), config.head_size)
            .kv_heads(share.kv_heads.len())
            .mask(Mask::causal(Align::BottomRight));
        if loader.batch_invariant {
            attention = attention.batch_invariant();
        }
        Ok(Self {
            heads: share.heads.len(),
            kv_heads: share.kv_heads.len(),
            head_size: config.head_size,
            norm_eps: config.norm_eps as f32,
            style: config.rope.style,
            append: attention.append(device)?,
            attend: attention.build(device)?,
        })
    }
}

impl Attention {
    pub fn load(loader: &mut Loader, share: &Share, prefix: &str) -> Result<Self> {
        let config = loader.config;
        let size = config.head_size;
        let values_of = |heads: &Range<usize>| heads.start * size..heads.end * size;
        let parts = [
            ("q", config.heads, &share.heads),
            ("k", config.kv_heads, &share.kv_heads),
            ("v", config.kv_heads, &share.kv_heads),
        ]
        .map(|(of, all, own)| (format!("{prefix}.{of}_proj"), all * size, values_of(own)));

        let mut matrices = Vec::new();
        for (name, all, own) in &parts {
            let shape = [*all, config.width];
            matrices.push(loader.matrix_part(name, shape, Side::Outputs, own.clone())?);
        }
        let biases = parts.map(|(name, all, own)| (name + ".bias", all, own));
        let mut biases = &biases[..];
        let mut qkv = Vec::new();
        let mut column = 0;
        for stack in matrices.chunk_by(Matrix::stacks_on) {
            let own_biases = biases.split_off(..stack.len()).unwrap_or_default();
            let projection = match config.has_qkv_bias {
                true => Projection::Biased(
                    loader.linear(stack, epilogue::bias(Activation::Identity))?,
                    loader.joined(own_biases)?,
                ),
                false => Projection::Plain(loader.linear(stack, rounded)?),
            };
            let start = column;
            column += stack.iter().map(Matrix::outputs).sum::<usize>();
            qkv.push((projection, start..column));
        }

        let norm = |of| loader.vector(&format!("{prefix}.{of}_norm.weight"), size);
        let norms = match config.has_qk_norm {
            true => Some([norm("q")?, norm("k")?]),
            false => None,
        };
        let out = loader.matrix_part(
            &format!("{prefix}.o_proj"),
            [config.width, config.heads * size],
            Side::Inputs,
            values_of(&share.heads),
        )?;
        Ok(Self {
            qkv,
            norms,
            out: loader.linear(&[out], rounded)?,
        })
    }

    /// From `normed` to `update`. The tokens join the cache, and see all that it has of their text.
    pub fn run(
        &self,
        stream: &Stream,
        plans: &Plans,
        batch: Batch,
        ([keys, values], [cos, sin]): (&mut [Tensor<bf16, 4>; 2], &[Tensor<f32, 2>; 2]),
        memory: &mut Activations,
    ) -> warploom::Result<()> {
        let tokens = batch.ids.len();
        let workspace = &mut memory.workspace;
        let x = first(&memory.normed, tokens)?;
        let mut qkv = first_mut(&mut memory.qkv, tokens)?;
        for (projection, columns) in &self.qkv {
            let out = qkv.view_mut().slice(1, columns.clone())?;
            match projection {
                Projection::Plain(linear) => linear.run(workspace, stream, x, (), out),
                Projection::Biased(linear, bias) => linear.run(workspace, stream, x, bias, out),
            }?;
        }

        let Plans {
            heads,
            kv_heads,
            head_size,
            ..
        } = *plans;
        let qkv = qkv.reshape([1, tokens, heads + 2 * kv_heads, head_size])?;
        let [q, kv] = qkv.split_at(2, heads)?;
        let [k, v] = kv.split_at(2, kv_heads)?;
        let mut turned = first_mut(&mut memory.queries, tokens)?.reshape(q.shape())?;
        let mut rotary = Rotary::new(plans.style, cos, sin).queries(q, turned.view_mut());
        if let Some([of_queries, of_keys]) = &self.norms {
            rotary = rotary.rms_norm(of_queries, of_keys, plans.norm_eps);
        }
        let cache = CacheMut::new(&mut *keys, &mut *values, batch.lengths)
            .pages(batch.pages)
            .new_offsets(batch.offsets);
        plans.append.run_rotary(stream, k, v, cache, rotary)?;

        let mut attended = first_mut(&mut memory.attended, tokens)?;
        // A token for each sequence is a plain batch, which spares finding them by their offsets.
        let order = if batch.is_decode {
            [1, 0, 2, 3]
        } else {
            [0, 1, 2, 3]
        };
        let q = turned.view().permute(order)?;
        let mut queries = attention::Batch::new(q, &*keys, &*values)
            .pages(batch.pages)
            .key_lengths(batch.lengths);
        if !batch.is_decode {
            queries = queries.query_offsets(batch.offsets);
        }
        let out =
            Output::new(attended.view_mut().reshape(q.shape())?).workspace_in(&mut *workspace);
        plans.attend.run(stream, queries, (), out)?;

        let update = first_mut(&mut memory.update, tokens)?;
        self.out.run(workspace, stream, attended.view(), (), update)
    }
}
