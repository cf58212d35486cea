//! A dense linear layer.

use std::sync::Arc;

use candle_core::{Module, Result, Tensor};
use warploom::ops::gemm::{self, epilogue};
use warploom::prelude::{Activation, Gemm, PerColumn};

use crate::operand::{rows, with_axes_of};
use crate::{Float, Link};

/// `activation(x · weightᵀ + bias)`, in one kernel.
pub struct Linear<T: Float> {
    weight: Tensor,
    bias: Tensor,
    plan: Arc<gemm::Plan<T, PerColumn<T>, T>>,
    link: Arc<Link>,
}

impl<T: Float> Linear<T> {
    /// The layer of a weight of `[outputs, inputs]` and a bias of `[outputs]`, on their device.
    pub fn new(weight: Tensor, bias: Tensor, activation: Activation) -> Result<Self> {
        let link = Link::of(weight.device())?;
        let (n, k) = weight.dims2()?;
        let gemm = Gemm::<T>::linear(n, k).epilogue(epilogue::bias(activation));
        let key = format!("{n} by {k}, {activation:?}");
        Ok(Self {
            weight,
            bias,
            plan: link.plan(key, |device| gemm.build(device))?,
            link,
        })
    }
}

impl<T: Float> Module for Linear<T> {
    /// `x` is `[…, inputs]`. Its leading axes become one, for which candle copies it if there are
    /// several, and it is not contiguous.
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let Self { weight, bias, .. } = self;
        let rows = rows(x)?;
        let out = self.link.output((rows.dim(0)?, weight.dim(0)?), T::DTYPE)?;
        (self.link).run(
            [&rows, weight, bias],
            [&out],
            |run, [x, weight, bias], [out]| {
                self.plan.run_in(
                    run.workspace,
                    run.stream,
                    x.view::<T, 2>()?,
                    weight.view::<T, 2>()?,
                    bias.view::<T, 1>()?,
                    out.view::<T, 2>()?,
                )
            },
        )?;
        with_axes_of(x, out)
    }
}
