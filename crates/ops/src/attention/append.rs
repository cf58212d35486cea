//! Adding tokens to a cache of keys and values.

use std::marker::PhantomData;

use warploom_runtime::lang::Float;
use warploom_runtime::{Device, Result, Stream, TensorView, TensorViewMut};

use super::Rotary;
use super::batch::Tables;
use super::operator::append::{AnyAppend, Args};
use super::problem::AnyAttention;

/// Copies new keys and values in `T` to a cache. [`Attention::append`](super::Attention::append)
/// makes one, and [`warm`](crate::warm) compiles it ahead of time.
#[derive(Debug)]
pub struct Append<T> {
    any: AnyAppend,
    element: PhantomData<T>,
}

/// A cache for writing, as a [`Batch`](super::Batch) describes it for reading.
#[derive(Debug)]
#[must_use]
pub struct CacheMut<'a, C> {
    k: TensorViewMut<'a, C, 4>,
    /// A latent cache has none.
    v: Option<TensorViewMut<'a, C, 4>>,
    tables: Tables<'a>,
}

impl<'a, C> CacheMut<'a, C> {
    /// The `lengths` count the new tokens, which become the last of each sequence. So the attention
    /// that follows takes the same tensor.
    pub fn new(
        k: impl Into<TensorViewMut<'a, C, 4>>,
        v: impl Into<TensorViewMut<'a, C, 4>>,
        lengths: impl Into<TensorView<'a, u32>>,
    ) -> Self {
        Self {
            v: Some(v.into()),
            ..Self::latent(k, lengths)
        }
    }

    /// The one cache of [latent attention](super::Batch::latent). The new `v` fills the first elements
    /// of each head, and the new `k` has only the rest, which are those that RoPE turns.
    pub fn latent(
        kv: impl Into<TensorViewMut<'a, C, 4>>,
        lengths: impl Into<TensorView<'a, u32>>,
    ) -> Self {
        Self {
            k: kv.into(),
            v: None,
            tables: Tables {
                key_lengths: Some(lengths.into()),
                ..Tables::default()
            },
        }
    }

    /// See [`Batch::pages`](super::Batch::pages).
    pub fn pages(mut self, table: impl Into<TensorView<'a, u32, 2>>) -> Self {
        self.tables.pages = Some(table.into());
        self
    }

    /// What the keys, and the values, of each head are divided by before they are rounded. An 8-bit
    /// float saturates.
    pub fn scales(
        mut self,
        keys: impl Into<TensorView<'a, f32>>,
        values: impl Into<TensorView<'a, f32>>,
    ) -> Self {
        self.tables.scales = Some([keys.into(), values.into()]);
        self
    }

    /// Packs the new tokens, as [`Batch::query_offsets`](super::Batch::query_offsets) does their
    /// queries.
    pub fn new_offsets(mut self, offsets: impl Into<TensorView<'a, u32>>) -> Self {
        self.tables.query_offsets = Some(offsets.into());
        self
    }
}

impl<'a, C: Float> CacheMut<'a, C> {
    fn into_args<T: Float>(
        self,
        k: TensorView<'a, T, 4>,
        v: TensorView<'a, T, 4>,
        rotary: Option<Rotary<'a, T>>,
    ) -> Args<'a> {
        Args {
            k: k.into(),
            v: v.into(),
            k_cache: self.k.into(),
            v_cache: self.v.map(Into::into),
            tables: self.tables,
            rotary: rotary.map(|rotary| rotary.any),
        }
    }
}

impl<T: Float> Append<T> {
    pub(super) fn new(attention: AnyAttention, device: &Device) -> Self {
        Self {
            any: AnyAppend::new(attention, device),
            element: PhantomData,
        }
    }

    /// Puts the copy of `k` and `v`, which are `[batch, new tokens, heads, size]`, on a stream.
    pub fn run<'a, C: Float>(
        &self,
        stream: &Stream,
        k: impl Into<TensorView<'a, T, 4>>,
        v: impl Into<TensorView<'a, T, 4>>,
        cache: CacheMut<C>,
    ) -> Result<()> {
        self.any
            .run(stream, cache.into_args(k.into(), v.into(), None))
    }

    /// The same in one kernel with the rotary embedding of the keys, and of any queries.
    pub fn run_rotary<'a, C: Float>(
        &self,
        stream: &Stream,
        k: impl Into<TensorView<'a, T, 4>>,
        v: impl Into<TensorView<'a, T, 4>>,
        cache: CacheMut<C>,
        rotary: Rotary<T>,
    ) -> Result<()> {
        self.any
            .run(stream, cache.into_args(k.into(), v.into(), Some(rotary)))
    }
}
