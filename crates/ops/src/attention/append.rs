//! Adding tokens to a cache of keys and values.

use std::marker::PhantomData;

use warploom_runtime::lang::{Float, Half};
use warploom_runtime::{Device, Result, Stream, TensorView, TensorViewMut};

use super::batch::{Form, Tables, check_shape, is_aligned};
use super::compiled::Compiled;
use super::kernels::attention_append;
use super::problem::Layer;

/// Copies new keys and values in `T` to a cache. [`Attention::append`](super::Attention::append) makes one, and
/// [`warm`](crate::warm) compiles it ahead of time.
#[derive(Debug)]
pub struct Append<T> {
    layer: Layer,
    compiled: Compiled,
    element: PhantomData<T>,
}

/// A cache for writing, as a [`Batch`](super::Batch) describes it for reading.
#[derive(Debug)]
#[must_use]
pub struct CacheMut<'a, C> {
    k: TensorViewMut<'a, C, 4>,
    v: TensorViewMut<'a, C, 4>,
    tables: Tables<'a>,
}

impl<'a, C> CacheMut<'a, C> {
    /// The `lengths` count the new tokens, which become the last of each sequence. So the attention that follows takes
    /// the same tensor.
    pub fn new(
        k: impl Into<TensorViewMut<'a, C, 4>>,
        v: impl Into<TensorViewMut<'a, C, 4>>,
        lengths: impl Into<TensorView<'a, u32>>,
    ) -> Self {
        Self { k: k.into(), v: v.into(), tables: Tables { key_lengths: Some(lengths.into()), ..Tables::default() } }
    }

    /// See [`Batch::pages`](super::Batch::pages).
    pub fn pages(mut self, table: impl Into<TensorView<'a, u32, 2>>) -> Self {
        self.tables.pages = Some(table.into());
        self
    }

    /// What the keys, and the values, of each head are divided by before they are rounded. An 8-bit float saturates.
    pub fn scales(mut self, keys: impl Into<TensorView<'a, f32>>, values: impl Into<TensorView<'a, f32>>) -> Self {
        self.tables.scales = Some([keys.into(), values.into()]);
        self
    }

    /// Packs the new tokens, as [`Batch::query_offsets`](super::Batch::query_offsets) does their queries.
    pub fn new_offsets(mut self, offsets: impl Into<TensorView<'a, u32>>) -> Self {
        self.tables.query_offsets = Some(offsets.into());
        self
    }
}

impl<T: Half> Append<T> {
    pub(super) fn new(layer: Layer, device: &Device) -> Self {
        Self { layer, compiled: Compiled::new(device), element: PhantomData }
    }

    /// Puts the copy of `k` and `v`, which are `[batch, new tokens, heads, size]`, on a stream.
    pub fn run<'a, C: Float>(
        &self,
        stream: &Stream,
        k: impl Into<TensorView<'a, T, 4>>,
        v: impl Into<TensorView<'a, T, 4>>,
        cache: CacheMut<C>,
    ) -> Result<()> {
        let (k, v, Layer { kv_heads, sizes: [key_size, value_size], .. }) = (k.into(), v.into(), self.layer);
        let ([batch, tokens, ..], [rows, slots, ..]) = (k.shape(), cache.k.shape());
        check_shape("k", k.shape(), [batch, tokens, kv_heads, key_size])?;
        check_shape("v", v.shape(), [batch, tokens, kv_heads, value_size])?;
        check_shape("the cache of keys", cache.k.shape(), [rows, slots, kv_heads, key_size])?;
        check_shape("the cache of values", cache.v.shape(), [rows, slots, kv_heads, value_size])?;
        let (sizes, form) = cache.tables.check::<T, C>(k.shape(), cache.k.shape())?;
        if k.is_empty() || sizes.sequences == 0 {
            return Ok(());
        }
        let aligned_outputs = is_aligned(cache.k.view()) && is_aligned(cache.v.view());
        let form = Form { aligned_inputs: is_aligned(k) && is_aligned(v), aligned_outputs, ..form };
        let kernel = self
            .compiled
            .get("append", None, form, |target| attention_append::trace::<T, C>(target, &self.layer, form))?;
        kernel.launch(stream, k, v, cache.tables, cache.k, cache.v)
    }
}
