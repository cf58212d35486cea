//! The description of an attention layer, and its rules.

use std::f32::consts::LOG2_E;
use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

use warploom_runtime::lang::ir::Type;
use warploom_runtime::lang::{Float, Half, In, Parameter, Val};
use warploom_runtime::{Device, Error, Result, ensure};

use super::score::alibi_slope;
use super::{Append, Backward, Plan, Position, Score};

/// The largest size of a head. Keys and queries may have 64 more, as latent attention's do.
pub const MAX_HEAD_SIZE: usize = 512;
/// The largest whose output one warp can hold, and which has a backward pass.
pub(super) const MAX_NARROW_SIZE: usize = 256;
/// The most tokens along a tensor's axis, or in a cached sequence. Sums of a few positions then fit
/// in an `i32`.
pub const MAX_TOKENS: usize = 1 << 29;
const MAX_HEADS: usize = 1 << 16;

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

type Change<I> = Arc<dyn Fn(Score, &Position, &I) -> Score + Send + Sync>;
type Filter<I> = Arc<dyn Fn(&Position, &I) -> Val<bool> + Send + Sync>;

/// Attention on `T`, whose closures take the inputs `I`. [`build`](Self::build) and
/// [`backward`](Self::backward) make its plans.
#[must_use]
pub struct Attention<T, I = ()> {
    layer: Layer,
    changes: Vec<Change<I>>,
    filters: Vec<Filter<I>>,
    element: PhantomData<T>,
}

/// All of an attention's closures as one, with their inputs bound: FlexAttention's `score_mod`. It
/// gives −∞ for a score that they hide.
pub(super) type ScoreMod = dyn Fn(Score, &Position) -> Score;

/// An [`Attention`] with its types erased.
#[derive(Clone)]
pub(super) struct AnyAttention {
    pub(super) layer: Layer,
    declare_inputs: Arc<dyn Fn() -> Box<ScoreMod> + Send + Sync>,
}

impl AnyAttention {
    /// The closures, for the kernel that is being traced. Their inputs become its last parameters,
    /// so it calls this once.
    pub(super) fn score_mod(&self) -> Box<ScoreMod> {
        (self.declare_inputs)()
    }
}

/// All of an [`Attention`] that is plain numbers.
#[derive(Clone, Copy, Debug)]
pub(super) struct Layer {
    /// The type of the queries and of the output.
    pub(super) element: Type,
    pub(super) heads: usize,
    pub(super) kv_heads: usize,
    /// The size of a head of the queries and keys, and of one of the values.
    pub(super) head_dims: [usize; 2],
    pub(super) scale: f32,
    pub(super) mask: Mask,
    pub(super) dropout: f32,
    /// How many closures change or hide scores.
    pub(super) closures: usize,
    /// Whether one of them may hide a key from every query.
    pub(super) closures_may_hide: bool,
    pub(super) is_batch_invariant: bool,
    /// The first cap that is impossible, which is kept to be refused.
    bad_cap: Option<f32>,
}

impl Layer {
    /// The query heads that share a head of keys.
    pub(super) fn group(&self) -> u32 {
        (self.heads / self.kv_heads) as u32
    }

    /// Whether several warps must split the columns of the output.
    pub(super) fn has_wide_values(&self) -> bool {
        self.head_dims[1] > MAX_NARROW_SIZE
    }

    /// Whether each score takes more than the softmax's own few instructions.
    pub(super) fn modifies_scores(&self) -> bool {
        self.closures > 0 || self.dropout > 0.0
    }

    /// Whether the first keys of a sequence may lie before the window of its first query.
    pub(super) fn skips_first_keys(&self) -> bool {
        self.mask.align == Align::BottomRight && self.mask.left.is_some()
    }

    /// The softmax scale, if it can be left to the FMA before `exp2`. A positive scale keeps the
    /// order of the products, so the row max can be taken without it, unless a closure or a cache's
    /// scale comes between.
    pub(super) fn fused_scale(&self, has_cache_scale: bool) -> Option<f32> {
        (self.closures == 0 && !has_cache_scale && self.scale >= f32::MIN_POSITIVE)
            .then_some(self.scale)
    }

    /// How many of the 2¹⁶ values of a random draw drop a probability.
    pub(super) fn dropout_threshold(&self) -> u32 {
        ((self.dropout * 65536.0).round() as u32).min(65535)
    }

    /// What dropout multiplies the probabilities that it keeps by.
    pub(super) fn dropout_scale(&self) -> f32 {
        65536.0 / (65536 - self.dropout_threshold()) as f32
    }

    /// How many more keys than queries a sequence can have before its last keys are hidden from all
    /// its queries.
    pub(super) fn lookahead(&self) -> Option<u32> {
        let right = self
            .mask
            .right
            .filter(|&keys| self.mask.align == Align::TopLeft && keys < MAX_TOKENS);
        right.map(|keys| keys as u32)
    }

    /// The sizes of the new keys and values that go to a cache.
    pub(super) fn appended_dims(&self, is_latent: bool) -> [usize; 2] {
        let [key_size, value_size] = self.head_dims;
        [
            key_size - if is_latent { value_size } else { 0 },
            value_size,
        ]
    }

    /// Refuses values that cannot be a part of the keys.
    pub(super) fn check_latent(&self) -> Result<()> {
        let [key_size, value_size] = self.head_dims;
        ensure!(
            value_size <= key_size,
            "attention",
            "latent values of {value_size} do not fit in keys of {key_size}"
        );
        Ok(())
    }

    fn check(&self) -> Result<()> {
        let Self {
            heads,
            kv_heads,
            head_dims,
            scale,
            dropout,
            bad_cap,
            ..
        } = *self;
        ensure!(
            (1..=MAX_HEADS).contains(&heads),
            "attention",
            "it takes 1 to {MAX_HEADS} heads, not {heads}"
        );
        ensure!(
            heads.is_multiple_of(kv_heads),
            "attention",
            "{heads} heads cannot be split into {kv_heads} groups"
        );
        let limits = [("keys", MAX_HEAD_SIZE + 64), ("values", MAX_HEAD_SIZE)];
        for (size, (name, most)) in head_dims.into_iter().zip(limits) {
            ensure!(
                (1..=most).contains(&size),
                "attention",
                "a head of the {name} has 1 to {most} elements, not {size}"
            );
        }
        ensure!(
            (scale * LOG2_E).is_finite(),
            "attention",
            "the scale is {scale}, and must be finite, and below 2e38"
        );
        ensure!(
            (0.0..1.0).contains(&dropout),
            "attention",
            "dropout is {dropout}, and must be from 0 to below 1"
        );
        let refusal = |cap| {
            Error::invalid(
                "attention",
                format!("the soft cap is {cap}, and must be positive and finite"),
            )
        };
        bad_cap.map(refusal).map_or(Ok(()), Err)
    }
}

impl<T: Half> Attention<T> {
    /// So many heads of this size, with no mask, and a scale of `1 / √head_size`.
    pub fn new(heads: usize, head_size: usize) -> Self {
        let layer = Layer {
            element: T::TYPE,
            heads,
            kv_heads: heads,
            head_dims: [head_size; 2],
            scale: (head_size as f64).powf(-0.5) as f32,
            mask: Mask::default(),
            dropout: 0.0,
            closures: 0,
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
    pub fn bias<B: Float>(self) -> Attention<T, In<B, 4>> {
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

impl<T: Half, I: Parameter + 'static> Attention<T, I> {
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
        self.layer.closures += 1;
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
        self.layer.closures += 1;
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
    pub fn backward(self, device: &Device) -> Result<Backward<T, I>> {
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
    pub fn append(&self, device: &Device) -> Result<Append<T>> {
        self.layer.check()?;
        Ok(Append::new(self.clone().into_any(), device))
    }

    pub(super) fn into_any(self) -> AnyAttention {
        let Self {
            layer,
            changes,
            filters,
            ..
        } = self;
        let declare_inputs = move || -> Box<ScoreMod> {
            let inputs = I::declare("inputs");
            let changes = changes.clone();
            let filters = filters.clone();
            Box::new(move |score, at| {
                let score = changes
                    .iter()
                    .fold(score, |score, change| change(score, at, &inputs));
                let is_visible = filters
                    .iter()
                    .fold(Val::from(true), |all, filter| all & filter(at, &inputs));
                Score {
                    value: is_visible.select(score.value, f32::NEG_INFINITY),
                    ..score
                }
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
