//! RMS norm and layer norm.

use std::sync::Arc;

use candle_core::{Module, Result, Tensor, WithDType, bail};
use warploom::ops::norm::{self, Extras};
use warploom::ops::{Real, Sink};

use crate::operand::{rows, with_axes_of};
use crate::{Input, Link, Output, Run};

/// A norm over the last axis, for any of candle's floats.
pub struct Norm<T> {
    weight: Tensor,
    bias: Option<Tensor>,
    plan: Arc<norm::Plan<T>>,
    link: Arc<Link>,
}

impl<T: Real + WithDType> Norm<T> {
    /// `x / √(mean(x²) + eps) · weight`.
    pub fn rms(weight: Tensor, eps: f64) -> Result<Self> {
        Self::new(norm::Norm::rms().eps(eps), weight, None)
    }

    /// `(x − mean) / √(variance + eps) · weight + bias`.
    pub fn layer(weight: Tensor, bias: Tensor, eps: f64) -> Result<Self> {
        Self::new(norm::Norm::layer().eps(eps), weight, Some(bias))
    }

    fn new(norm: norm::Norm, weight: Tensor, bias: Option<Tensor>) -> Result<Self> {
        let link = Link::of(weight.device())?;
        Ok(Self {
            weight,
            bias,
            plan: link.plan(format!("{norm:?}"), |device| norm.build(device))?,
            link,
        })
    }

    /// The norm of `x + residual`, and that sum, from one kernel.
    pub fn forward_with_residual(&self, x: &Tensor, residual: &Tensor) -> Result<(Tensor, Tensor)> {
        if x.dims() != residual.dims() {
            bail!(
                "x is {:?}, and the residual {:?}",
                x.dims(),
                residual.dims()
            )
        }
        let [weight, bias] = self.parameters();
        let inputs = [&rows(x)?, weight, bias, &rows(residual)?];
        let out = self.link.output(inputs[0].shape(), T::DTYPE)?;
        let sum = self.link.output(inputs[0].shape(), T::DTYPE)?;
        (self.link).run(
            inputs,
            [&out, &sum],
            |run, [x, weight, bias, residual], [out, sum]| {
                let extras = Extras::new()
                    .residual(residual.view::<T, 2>()?)
                    .sum(sum.view::<T, 2>()?);
                self.queue(run, [x, weight, bias], extras, out)
            },
        )?;
        Ok((with_axes_of(x, out)?, with_axes_of(x, sum)?))
    }

    /// With no bias, the weight stands in for it, and is not used.
    fn parameters(&self) -> [&Tensor; 2] {
        [&self.weight, self.bias.as_ref().unwrap_or(&self.weight)]
    }

    fn queue<'a>(
        &self,
        run: Run<'a>,
        [x, weight, bias]: [Input<'a>; 3],
        extras: Extras<'a, T>,
        out: Output<'a>,
    ) -> warploom::Result<()> {
        let mut extras = extras.weight(weight.view::<T, 1>()?);
        if self.bias.is_some() {
            extras = extras.bias(bias.view::<T, 1>()?);
        }
        let out = Sink::from(out.view::<T, 2>()?).workspace(run.workspace);
        self.plan.run(run.stream, x.view::<T, 2>()?, extras, out)
    }
}

impl<T: Real + WithDType> Module for Norm<T> {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let [weight, bias] = self.parameters();
        let rows = rows(x)?;
        let out = self.link.output(rows.shape(), T::DTYPE)?;
        (self.link).run([&rows, weight, bias], [&out], |run, inputs, [out]| {
            self.queue(run, inputs, Extras::new(), out)
        })?;
        with_axes_of(x, out)
    }
}
