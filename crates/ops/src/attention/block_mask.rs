//! Block-sparse masks, whose hidden blocks are neither loaded nor multiplied.

use std::fmt;
use std::marker::PhantomData;

use warploom_runtime::lang::{Float, Parameter};
use warploom_runtime::{Argument, Arguments, Device, Result, Stream, TensorViewMut};

use super::Batch;
use super::operator::block_mask::{AnyMaskBuilder, Args};
use super::problem::AnyAttention;

/// The queries of a block of a [block-sparse mask](Batch::block_mask), and its keys.
pub const MASK_BLOCK: usize = 128;

/// What a byte of a [block-sparse mask](Batch::block_mask) says of its block. Any other value means
/// [`Partial`](Self::Partial).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(u8)]
pub enum BlockState {
    /// It is skipped.
    Hidden = 0,
    /// Its queries see the keys that the [`visible`](super::Attention::visible) closures leave: all,
    /// if there are none.
    Partial = 1,
    /// Those closures are not asked.
    Visible = 2,
}

/// Makes the [block-sparse mask](Batch::block_mask) of a layer's `visible` closures.
/// [`Attention::mask_builder`](super::Attention::mask_builder) gives one.
pub struct MaskBuilder<T, I = ()> {
    any: AnyMaskBuilder,
    types: PhantomData<fn(T, I)>,
}

impl<T: Float, I: Parameter + 'static> MaskBuilder<T, I> {
    pub(super) fn new(attention: AnyAttention, device: &Device) -> Self {
        Self {
            any: AnyMaskBuilder::new(attention, device),
            types: PhantomData,
        }
    }

    /// Puts the making of a batch's mask on a stream. It reads only the batch's lengths, and the
    /// closures' `inputs`. Where one state stands for several sequences or heads, it suits them all.
    pub fn run<'a, C: Float>(
        &self,
        stream: &Stream,
        batch: Batch<'a, T, C>,
        inputs: impl Argument<'a, I>,
        states: impl Into<TensorViewMut<'a, u8, 4>>,
    ) -> Result<()> {
        let args = Args {
            batch: batch.into_any(),
            inputs: &Arguments::new(inputs).into_any(),
            states: states.into().into(),
        };
        self.any.run(stream, args)
    }
}

impl<T, I> fmt::Debug for MaskBuilder<T, I> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.any.fmt(f)
    }
}
