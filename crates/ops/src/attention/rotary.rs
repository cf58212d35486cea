//! What a layer does to its new queries and keys before attention: a norm, and RoPE.

use std::fmt;
use std::marker::PhantomData;

use warploom_runtime::lang::Float;
use warploom_runtime::{TensorView, TensorViewMut};

use super::operator::append::AnyRotary;
use crate::elementwise::RopeStyle;

/// Rotary position embedding of the new keys and queries, which
/// [`Append::run_rotary`](super::Append::run_rotary) does as it writes the cache.
///
/// The arithmetic is in `f32`, and each result is rounded once.
#[must_use]
pub struct Rotary<'a, T> {
    pub(super) any: AnyRotary<'a>,
    element: PhantomData<T>,
}

impl<'a, T: Float> Rotary<'a, T> {
    /// The tables are `[positions, pairs]`. If a head has more pairs, the rest of it does not turn.
    /// A token's position is its index in its sequence.
    pub fn new(
        style: RopeStyle,
        cos: impl Into<TensorView<'a, f32, 2>>,
        sin: impl Into<TensorView<'a, f32, 2>>,
    ) -> Self {
        let any = AnyRotary {
            style,
            tables: [cos.into().into(), sin.into().into()],
            positions: None,
            norm: None,
            queries: None,
        };
        Self {
            any,
            element: PhantomData,
        }
    }

    /// Other positions for the new tokens, as `[batch, new tokens]`.
    pub fn positions(mut self, positions: impl Into<TensorView<'a, u32, 2>>) -> Self {
        self.any.positions = Some(positions.into().into());
        self
    }

    /// Also turns the new tokens' queries, of `[batch, new tokens, heads, size]`, into `out`.
    pub fn queries(
        mut self,
        q: impl Into<TensorView<'a, T, 4>>,
        out: impl Into<TensorViewMut<'a, T, 4>>,
    ) -> Self {
        self.any.queries = Some([q.into().into(), out.into().into()]);
        self
    }

    /// First gives each head of the queries and of the keys an RMS norm, with these weights of
    /// `[size]`, as Qwen 3 and Gemma 3 do.
    pub fn rms_norm(
        mut self,
        q_weight: impl Into<TensorView<'a, T>>,
        k_weight: impl Into<TensorView<'a, T>>,
        epsilon: f32,
    ) -> Self {
        self.any.norm = Some(([q_weight.into().into(), k_weight.into().into()], epsilon));
        self
    }
}

impl<T> fmt::Debug for Rotary<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Rotary").field(&self.any.style).finish()
    }
}
