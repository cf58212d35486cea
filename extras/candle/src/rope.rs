//! Rotary position embedding.

use std::sync::Arc;

use candle_core::{DType, Result, Tensor, WithDType};
use warploom::ops::Real;
use warploom::ops::elementwise::{self, Angles, RopeStyle};

use crate::Link;

/// Turns the pairs of each head by the angles of its token's position.
pub struct Rope<T> {
    cos: Tensor,
    sin: Tensor,
    plan: Arc<elementwise::Rope<T>>,
    link: Arc<Link>,
}

impl<T: Real<Wide = f32> + WithDType> Rope<T> {
    /// The tables are `[positions, pairs]`. `Halves` is candle-nn's `rope`, and `Interleaved` its
    /// `rope_i`.
    pub fn new(style: RopeStyle, cos: &Tensor, sin: &Tensor) -> Result<Self> {
        let link = Link::of(cos.device())?;
        let build = |device: &_| Ok(elementwise::Rope::new(device, style));
        Ok(Self {
            cos: cos.to_dtype(DType::F32)?,
            sin: sin.to_dtype(DType::F32)?,
            plan: link.plan(format!("{style:?}"), build)?,
            link,
        })
    }

    /// `x` is `[batch, tokens, heads, size]`, and the positions are `u32`s of `[tokens]` or `[batch,
    /// tokens]`.
    pub fn forward(&self, x: &Tensor, positions: &Tensor) -> Result<Tensor> {
        let (batch, tokens, ..) = x.dims4()?;
        let inputs = [
            x,
            &self.cos,
            &self.sin,
            &positions.broadcast_as((batch, tokens))?,
        ];
        let out = self.link.output(x.shape(), T::DTYPE)?;
        (self.link).run(inputs, [&out], |run, [x, cos, sin, positions], [out]| {
            let angles = Angles::new(cos.view::<f32, 2>()?, sin.view::<f32, 2>()?)
                .at(positions.view::<u32, 2>()?);
            (self.plan).run(run.stream, x.view::<T, 4>()?, angles, out.view::<T, 4>()?)
        })?;
        Ok(out)
    }
}
