//! The description of an attention layer.

use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

use warploom_runtime::lang::{Factor, Float, Half, In, Parameter, Scalar, Val};
use warploom_runtime::{Device, Result, ensure};

use super::closures::{Bound, Change, Closures, Filter};
use super::layer::{Layer, MAX_NARROW_SIZE};
use super::score::alibi_slope;
use super::{Append, Backward, MaskBuilder, Merge, Plan, Position, Score};

/// The largest size of a head. Keys and queries may have 64 more, as latent attention's do.
pub const MAX_HEAD_SIZE: usize = 512;
/// The most tokens along a tensor's axis, or in a cached sequence. Sums of a few positions then fit
/// in an `i32`.
pub const MAX_TOKENS: usize = 1 << 29;

/// Which key is level with each query, where a sequence has more of one than of the other.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Align {
    /// The first query is level with the first key, as in PyTorch.
    TopLeft,
    /// The last query is level with the last key, as in FlashAttention, and as decoding needs.
    #[default]
    BottomRight,
}

/// The keys that a query sees, counted from the one that is level with it. The default sees all.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Mask {
    /// Which key is level with a query.
    pub align: Align,
    /// How many before that it sees: `None` for all.
    pub left: Option<usize>,
    /// How many after that it sees: `None` for all.
    pub right: Option<usize>,
}

impl Mask {
    /// Each query sees the key that is level with it, and all before.
    pub fn causal(align: Align) -> Self {
        Self {
            align,
            left: None,
            right: Some(0),
        }
    }

    /// Each query sees the key that is level with it, and so many on either side.
    pub fn window(align: Align, left: usize, right: usize) -> Self {
        Self {
            align,
            left: Some(left),
            right: Some(right),
        }
    }
}

/// Attention on `T`, whose closures take the inputs `I`. [`build`](Self::build) and
/// [`backward`](Self::backward) make its plans.
///
/// `T` is `bf16` or `f16`, or for the forward pass also `f32` or `e4m3`. The last gives `bf16`.
#[must_use]
pub struct Attention<T, I = ()> {
    layer: Layer,
    changes: Vec<Change<I>>,
    filters: Vec<Filter<I>>,
    element: PhantomData<T>,
}

/// An [`Attention`] with its types erased.
#[derive(Clone)]
pub(super) struct AnyAttention {
    pub(super) layer: Layer,
    declare_inputs: Arc<dyn Fn() -> Box<dyn Closures> + Send + Sync>,
}

impl AnyAttention {
    /// The closures, for the kernel that is being traced. Their inputs become its last parameters,
    /// so it calls this once.
    pub(super) fn closures(&self) -> Box<dyn Closures> {
        (self.declare_inputs)()
    }
}

impl<T: Float + Factor<Product: Float>> Attention<T> {
    /// So many heads of this size, with no mask, and a scale of `1 / √head_size`.
    pub fn new(heads: usize, head_size: usize) -> Self {
        let layer = Layer {
            element: T::Product::TYPE,
            input: T::TYPE,
            heads,
            kv_heads: heads,
            head_dims: [head_size; 2],
            scale: (head_size as f64).powf(-0.5) as f32,
            mask: Mask::default(),
            dropout: 0.0,
            changes: 0,
            filters: 0,
            bias: None,
            closures_may_hide: false,
            is_batch_invariant: false,
            bad_cap: None,
        };
        Self {
            layer,
            changes: Vec::new(),
            filters: Vec::new(),
            element: PhantomData,
        }
    }

    /// Gives the closures that follow some inputs: a [`Val`], an [`In`], or a tuple of them. `run`
    /// takes the same.
    pub fn inputs<I: Parameter + 'static>(self) -> Attention<T, I> {
        let change = |change: Change<()>| {
            Arc::new(move |score, at: &Position, _: &I| change(score, at, &())) as _
        };
        let filter =
            |filter: Filter<()>| Arc::new(move |at: &Position, _: &I| filter(at, &())) as _;
        Attention {
            layer: self.layer,
            changes: self.changes.into_iter().map(change).collect(),
            filters: self.filters.into_iter().map(filter).collect(),
            element: PhantomData,
        }
    }

    /// Adds an input of `[sequences, heads, queries, keys]` to the scores. It may be a broadcast
    /// view. A bias of −∞ hides its key, whatever the product is.
    pub fn bias<B: Float>(mut self) -> Attention<T, In<B, 4>> {
        self.layer.bias = Some(self.changes.len());
        self.inputs().score(|score, at, bias: &In<B, 4>| {
            let bias = bias
                .load([at.sequence, at.head, at.query, at.key])
                .cast::<f32>();
            Score {
                value: bias.eq(f32::NEG_INFINITY).select(bias, score.value + bias),
                ..score
            }
        })
    }
}

impl<T: Float + Factor<Product: Float>, I: Parameter + 'static> Attention<T, I> {
    /// The heads of the keys and values. Each serves a run of `heads / kv_heads` heads of the
    /// queries.
    pub fn kv_heads(mut self, kv_heads: usize) -> Self {
        self.layer.kv_heads = kv_heads;
        self
    }

    /// The size of a head of the values and the output, if it is not that of the queries and keys.
    pub fn value_size(mut self, size: usize) -> Self {
        self.layer.head_dims[1] = size;
        self
    }

    /// What the products of queries and keys are multiplied by.
    pub fn scale(mut self, scale: f32) -> Self {
        self.layer.scale = scale;
        self
    }

    /// Hides keys by their position. Tiles that it hides wholly are neither loaded nor multiplied.
    pub fn mask(mut self, mask: Mask) -> Self {
        self.layer.mask = mask;
        self
    }

    /// Drops each probability with this chance, rounded to a multiple of 2⁻¹⁶, and scales up the
    /// others. Which are dropped depends on the batch's [seed](super::Batch::seed) and their
    /// positions alone. A graph takes its seed [from the device](super::Batch::device_seed).
    pub fn dropout(mut self, chance: f32) -> Self {
        self.layer.dropout = chance;
        self
    }

    /// Adds up each query's keys in one order, and never splits them. Its output then has the same
    /// bits whatever else is in the batch, and whether it comes in a prefill, a chunk or a step of
    /// decode. A few long sequences decode more slowly.
    pub fn batch_invariant(mut self) -> Self {
        self.layer.is_batch_invariant = true;
        self
    }

    /// Traces a change of each scaled score into the kernels, after those given before. The
    /// backward pass differentiates it.
    pub fn score(
        mut self,
        change: impl Fn(Score, &Position, &I) -> Score + Send + Sync + 'static,
    ) -> Self {
        self.layer.closures_may_hide = true;
        self.change(change)
    }

    fn change(
        mut self,
        change: impl Fn(Score, &Position, &I) -> Score + Send + Sync + 'static,
    ) -> Self {
        self.changes.push(Arc::new(change));
        self.layer.changes += 1;
        self
    }

    /// Traces a condition into the kernels. A query sees only the keys for which it holds, of those
    /// that the [mask](Self::mask) leaves.
    pub fn visible(
        mut self,
        condition: impl Fn(&Position, &I) -> Val<bool> + Send + Sync + 'static,
    ) -> Self {
        self.filters.push(Arc::new(condition));
        self.layer.closures_may_hide = true;
        self.layer.filters += 1;
        self
    }

    /// Replaces each score by `cap · tanh(score / cap)`.
    pub fn soft_cap(mut self, cap: f32) -> Self {
        self.layer.bad_cap = self
            .layer
            .bad_cap
            .or((!cap.is_normal() || cap < 0.0).then_some(cap));
        self.change(move |score, _, _| {
            let ratio = score * cap.recip();
            // The quick tangent has an absolute error, which the cap multiplies.
            if cap <= 1024.0 {
                return ratio.tanh() * cap;
            }
            let tanh = ratio.value.tanh();
            ratio.chain(tanh, tanh.mul_add(-tanh, 1.0)) * cap
        })
    }

    /// Lowers each score by its head's ALiBi slope times the [distance](Position::distance) of its
    /// key.
    pub fn alibi(self) -> Self {
        let heads = self.layer.heads as u32;
        self.change(move |score, at, _| {
            score - alibi_slope(at.head, heads) * at.distance.cast::<f32>().abs()
        })
    }

    /// The forward pass on a device. Kernels are compiled when first needed, or by [`Plan::warm`].
    pub fn build(self, device: &Device) -> Result<Plan<T, I>> {
        self.layer.check()?;
        Ok(Plan::new(self, device))
    }

    /// The backward pass on a device.
    pub fn backward(self, device: &Device) -> Result<Backward<T, I>>
    where
        T: Half,
    {
        self.layer.check()?;
        let [size, value_size] = self.layer.head_dims;
        ensure!(
            size.max(value_size) <= MAX_NARROW_SIZE,
            "attention",
            "the backward pass takes heads of up to {MAX_NARROW_SIZE}, not {size} and {value_size}"
        );
        Ok(Backward::new(self, device))
    }

    /// The kernel that adds tokens to its cache on a device.
    pub fn append(&self, device: &Device) -> Result<Append<T::Product>> {
        self.layer.check()?;
        Ok(Append::new(self.clone().into_any(), device))
    }

    /// The kernel that merges its results for parts of the keys.
    pub fn merge(&self, device: &Device) -> Result<Merge<T::Product>> {
        self.layer.check()?;
        Ok(Merge::new(self.clone().into_any(), device))
    }

    /// The kernel that makes a block-sparse mask of its [`visible`](Self::visible) closures.
    pub fn mask_builder(&self, device: &Device) -> Result<MaskBuilder<T, I>> {
        self.layer.check()?;
        Ok(MaskBuilder::new(self.clone().into_any(), device))
    }

    pub(super) fn into_any(self) -> AnyAttention {
        let Self {
            layer,
            changes,
            filters,
            ..
        } = self;
        let declare_inputs = move || -> Box<dyn Closures> {
            Box::new(Bound {
                changes: changes.clone(),
                filters: filters.clone(),
                inputs: I::declare("inputs"),
            })
        };
        AnyAttention {
            layer,
            declare_inputs: Arc::new(declare_inputs),
        }
    }
}

impl<T, I> Clone for Attention<T, I> {
    fn clone(&self) -> Self {
        Self {
            changes: self.changes.clone(),
            filters: self.filters.clone(),
            ..*self
        }
    }
}

impl<T, I> fmt::Debug for Attention<T, I> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Attention").field(&self.layer).finish()
    }
}
