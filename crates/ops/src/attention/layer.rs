//! An attention layer as plain numbers, and its rules.

use std::f32::consts::LOG2_E;

use warploom_runtime::lang::ir::Type;
use warploom_runtime::{Error, Result, ensure};

use super::batch::BatchFlags;
use super::kernels::mma_dim;
use super::{Align, MAX_HEAD_SIZE, MAX_TOKENS, Mask};

/// The largest head whose output one warp can hold, and which has a backward pass.
pub(super) const MAX_NARROW_SIZE: usize = 256;
const MAX_HEADS: usize = 1 << 16;

/// All of an [`Attention`](super::Attention) that is plain numbers.
#[derive(Clone, Copy, Debug)]
pub(super) struct Layer {
    /// The type of the output. Unless the queries are 8-bit floats, it is theirs too.
    pub(super) element: Type,
    /// The type of the queries.
    pub(super) input: Type,
    pub(super) heads: usize,
    pub(super) kv_heads: usize,
    /// The size of a head of the queries and keys, and of one of the values.
    pub(super) head_dims: [usize; 2],
    pub(super) scale: f32,
    pub(super) mask: Mask,
    pub(super) dropout: f32,
    /// How many closures change scores, and how many only hide them.
    pub(super) changes: usize,
    pub(super) filters: usize,
    /// Which of the changes adds the bias.
    pub(super) bias: Option<usize>,
    /// Whether one of them may hide a key from every query.
    pub(super) closures_may_hide: bool,
    pub(super) is_batch_invariant: bool,
    /// The first cap that is impossible, which is kept to be refused.
    pub(super) bad_cap: Option<f32>,
}

impl Layer {
    /// The query heads that share a head of keys.
    pub(super) fn group(&self) -> u32 {
        (self.heads / self.kv_heads) as u32
    }

    /// Whether several warps must split the columns of the output.
    pub(super) fn has_wide_values(&self) -> bool {
        let [_, size] = self.head_dims;
        // The planes of `f32`s take the registers of half a head.
        let splits_f32 = self.element == Type::F32
            && size > MAX_NARROW_SIZE / 2
            && mma_dim(size).is_multiple_of(64);
        size > MAX_NARROW_SIZE || splits_f32
    }

    /// Whether some scores take more than the softmax's own few instructions.
    pub(super) fn modifies_scores(&self) -> bool {
        self.changes + self.filters > 0 || self.dropout > 0.0
    }

    /// Whether a batch's K/V tiles must start on multiples of their size, wherever a window does.
    pub(super) fn has_fixed_tiles(&self, flags: BatchFlags) -> bool {
        self.is_batch_invariant || flags.has_block_mask
    }

    /// Whether a key in the midst of those that are loaded may be hidden from every query.
    pub(super) fn may_hide_keys(&self, flags: BatchFlags) -> bool {
        let is_banded = self.mask.left.is_some() || self.mask.right.is_some();
        self.closures_may_hide || flags.has_block_mask && is_banded
    }

    /// Whether the first keys of a sequence may lie before the window of its first query.
    pub(super) fn skips_first_keys(&self) -> bool {
        self.mask.align == Align::BottomRight && self.mask.left.is_some()
    }

    /// The softmax scale, if it can be left to the FMA before `exp2`. A positive scale keeps the
    /// order of the products, so the row max can be taken without it, unless a closure or a cache's
    /// scale comes between.
    pub(super) fn fused_scale(&self, has_cache_scale: bool) -> Option<f32> {
        let keeps_order = self.changes == 0 && !has_cache_scale && self.scale >= f32::MIN_POSITIVE;
        // That FMA rounds away more than an `f32` result may lose.
        (keeps_order && self.element != Type::F32).then_some(self.scale)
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

    pub(super) fn check(&self) -> Result<()> {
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
            matches!(self.input, Type::BF16 | Type::F16 | Type::F32 | Type::E4M3),
            "attention",
            "it takes bf16, f16, f32 or e4m3, not {}",
            self.input
        );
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
