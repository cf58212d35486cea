//! Attention, over whole sequences or over a paged cache.

use std::sync::Arc;

use candle_core::{D, Device, Result, Tensor};
use warploom::ops::attention::{self, Append, Batch, CacheMut, Output};

use crate::{Float, Link, wrap};

/// Fused attention, with any of [`attention::Attention`]'s masks and closures. One serves all layers.
pub struct Attention<T: Float> {
    plan: attention::Plan<T>,
    link: Arc<Link>,
}

impl<T: Float> Attention<T> {
    /// That layer on one of candle's devices.
    pub fn new(device: &Device, attention: attention::Attention<T>) -> Result<Self> {
        let link = Link::of(device)?;
        Ok(Self {
            plan: attention.build(link.device()).map_err(wrap)?,
            link,
        })
    }

    /// Each tensor is `[batch, tokens, heads, size]`, as candle-flash-attn has them. One with its
    /// heads first needs only a `transpose`.
    pub fn forward(&self, q: &Tensor, k: &Tensor, v: &Tensor) -> Result<Tensor> {
        let out = self.output(q, v)?;
        (self.link).run([q, k, v], [&out], |run, [q, k, v], [out]| {
            let batch = Batch::new(q.view::<T, 4>()?, k.view::<T, 4>()?, v.view::<T, 4>()?);
            let out = Output::new(out.view()?).workspace_in(run.workspace);
            self.plan.run(run.stream, batch, (), out)
        })?;
        Ok(out)
    }

    fn output(&self, q: &Tensor, v: &Tensor) -> Result<Tensor> {
        let (batch, tokens, heads, _) = q.dims4()?;
        (self.link).output((batch, tokens, heads, v.dim(D::Minus1)?), T::DTYPE)
    }
}

/// One layer's cache, and where a batch's sequences are in it. Only the device reads the tables, which
/// are of `u32`, so a graph replays as they change.
#[derive(Clone, Copy)]
pub struct Pages<'a> {
    /// `[pages, tokens of a page, heads, size]`.
    pub keys: &'a Tensor,
    /// Likewise, in a storage of their own.
    pub values: &'a Tensor,
    /// Row `s` lists the pages of sequence `s`.
    pub table: &'a Tensor,
    /// The tokens of each sequence, with the new ones.
    pub lengths: &'a Tensor,
    /// If the new tokens are packed as `[1, tokens, heads, size]`, sequence `s` has
    /// `offsets[s]..offsets[s + 1]`.
    pub offsets: Option<&'a Tensor>,
}

/// Attention that adds its keys and values to a paged cache, and sees all that it has. One serves all
/// layers.
pub struct PagedAttention<T: Float> {
    append: Append<T>,
    attention: Attention<T>,
}

impl<T: Float> PagedAttention<T> {
    /// That layer on one of candle's devices.
    pub fn new(device: &Device, attention: attention::Attention<T>) -> Result<Self> {
        let link = Link::of(device)?;
        Ok(Self {
            append: attention.append(link.device()).map_err(wrap)?,
            attention: Attention::new(device, attention)?,
        })
    }

    /// The tensors are those of the new tokens, as `[batch, tokens, heads, size]`.
    pub fn forward(&self, q: &Tensor, k: &Tensor, v: &Tensor, pages: Pages) -> Result<Tensor> {
        let Attention { plan, link } = &self.attention;
        let out = self.attention.output(q, v)?;
        // With no offsets, the lengths stand in for them, and are not used.
        let offsets = pages.offsets.unwrap_or(pages.lengths);
        let inputs = [q, k, v, pages.table, pages.lengths, offsets];
        link.run(
            inputs,
            [pages.keys, pages.values, &out],
            |run, inputs, outputs| {
                let [q, k, v, table, lengths, offsets] = inputs;
                let [keys, values, out] = outputs;
                let table = table.view::<u32, 2>()?;
                let lengths = lengths.view::<u32, 1>()?;
                let offsets = pages
                    .offsets
                    .map(|_| offsets.view::<u32, 1>())
                    .transpose()?;
                let mut keys = keys.view::<T, 4>()?;
                let mut values = values.view::<T, 4>()?;

                let cache = CacheMut::new(keys.view_mut(), values.view_mut(), lengths).pages(table);
                let cache = offsets.into_iter().fold(cache, CacheMut::new_offsets);
                (self.append).run(run.stream, k.view::<T, 4>()?, v.view::<T, 4>()?, cache)?;

                let batch = Batch::new(q.view::<T, 4>()?, keys.view(), values.view());
                let batch = batch.pages(table).key_lengths(lengths);
                let batch = offsets.into_iter().fold(batch, Batch::query_offsets);
                let out = Output::new(out.view()?).workspace_in(run.workspace);
                plan.run(run.stream, batch, (), out)
            },
        )?;
        Ok(out)
    }
}
