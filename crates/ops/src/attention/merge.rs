//! Merging the attentions of the same queries to different keys.

use std::marker::PhantomData;

use warploom_runtime::lang::Float;
use warploom_runtime::{Device, Result, Stream, TensorView};

use super::Output;
use super::operator::merge::{AnyMerge, Args};
use super::problem::AnyAttention;

/// The most parts of one [merge](Merge::run).
pub const MAX_PARTS: usize = 16;

/// Gives the attention to all of some keys from those to parts of them, such as a prefix that
/// sequences share, or each GPU's share of a context.
/// [`Attention::merge`](super::Attention::merge) makes one.
#[derive(Debug)]
pub struct Merge<T> {
    any: AnyMerge,
    element: PhantomData<T>,
}

/// What a forward pass gave for some of the keys.
#[derive(Clone, Copy, Debug)]
pub struct Part<'a, T> {
    out: TensorView<'a, T, 4>,
    log_sum_exp: TensorView<'a, f32, 3>,
}

impl<'a, T> Part<'a, T> {
    /// An output of `[batch, queries, heads, value size]`, and its log-sum-exp of `[batch, heads,
    /// queries]`, with any strides.
    pub fn new(
        out: impl Into<TensorView<'a, T, 4>>,
        log_sum_exp: impl Into<TensorView<'a, f32, 3>>,
    ) -> Self {
        Self {
            out: out.into(),
            log_sum_exp: log_sum_exp.into(),
        }
    }
}

impl<T: Float> Merge<T> {
    pub(super) fn new(attention: AnyAttention, device: &Device) -> Self {
        Self {
            any: AnyMerge::new(attention, device),
            element: PhantomData,
        }
    }

    /// Puts the merge of 1 to [`MAX_PARTS`] parts on a stream. A part whose log-sum-exp is −∞ adds
    /// nothing. Only one of them should have had the sinks.
    pub fn run<'a>(
        &self,
        stream: &Stream,
        parts: &[Part<'a, T>],
        output: impl Into<Output<'a, T>>,
    ) -> Result<()> {
        let (out, lse) = output.into().into_tensors();
        let erased = |part: &Part<'a, T>| [part.out.into(), part.log_sum_exp.into()];
        let parts = parts.iter().map(erased).collect();
        self.any.run(stream, Args { parts, out, lse })
    }
}
