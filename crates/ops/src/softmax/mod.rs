//! Softmax, log-softmax, their gradients, and cross-entropy.
//!
//! A line that is all −∞, as a fully masked one is, gives zeros, or −∞ for the logarithm, and a
//! gradient of zeros.

mod cross_entropy;
mod log_sum;
pub mod reference;

use std::marker::PhantomData;

pub use cross_entropy::CrossEntropy;
use warploom_runtime::lang::ir::Type;
use warploom_runtime::lang::{Float, Scalar, Val};
use warploom_runtime::{Device, Result, Stream};

use self::log_sum::{add, log_sum_exp, log_sum_exp_steps, lowest, merge, shift_for, sum_exp_steps};
use crate::reduce::{Steps, TwoPass};
use crate::rows::{Axes, Item, Mode, Pressure, Row, RowKernel, Values, exp};
use crate::source::{Input, Output};
use crate::types::with_type;
use crate::{Real, Sink, Source};

const NAME: &str = "softmax";

/// `gradient − eʸ · sum`, without the cancellation that a probability near 1 would bring.
fn log_softmax_gradient<W: Float>(y: Val<W>, gradient: Val<W>, sum: Val<W>) -> Val<W> {
    let (exp_m1, near) = match W::TYPE {
        Type::F32 => (
            y * y.mul_add(
                y.mul_add(Val::nearest(1.0 / 6.0), Val::nearest(0.5)),
                Val::nearest(1.0),
            ),
            -1.0 / 64.0,
        ),
        _ => (y.exp_m1(), -0.5),
    };
    y.gt(Val::nearest(near)).select(
        exp_m1.mul_add(-sum, gradient - sum),
        exp(y).mul_add(-sum, gradient),
    )
}

/// What a line's exponentials are multiplied by. The greatest element adds 1 to their `sum`, so the
/// bound changes only that of a masked line.
fn scale_for<W: Float>(sum: Val<W>) -> Val<W> {
    sum.max(Val::nearest(1.0)).recip()
}

fn softmax<W: Float>(device: &Device) -> TwoPass {
    let map = |item: Item, (shift, scale): (Val<W>, Val<W>)| {
        item.write(1, exp(item.read::<W>(0) - shift) * scale);
    };
    // Each warp shifts its elements by their own greatest, and corrects for that afterwards, so the
    // warps meet only once.
    let fused = move |row: &Row| {
        let greatest = row.reduce_in_warp(lowest(), Val::max, |item| item.read::<W>(0));
        let shift = shift_for(greatest);
        let term = |item: Item| exp(item.read::<W>(0) - shift);
        let sum = row.reduce_in_warp(Val::default(), |a, b| a + b, term);
        let scale = match row.across_warps((greatest, sum), merge) {
            Some((all, sum)) => exp(greatest - shift_for(all)) * scale_for(sum),
            None => scale_for(sum),
        };
        row.each(|item| map(item, (shift, scale)));
    };
    let fused = RowKernel::filling(NAME, device, Mode::Passes(Pressure::Low), 1, fused);
    let steps = sum_exp_steps::<W>(|row, first, (greatest, sum)| {
        row.set(first + 2, 0, (shift_for(greatest), scale_for(sum)));
    });
    TwoPass::new(fused, 2, steps, map)
}

fn log_softmax<W: Float>(device: &Device) -> TwoPass {
    let map = |item: Item, (shift, log_sum): (Val<W>, Val<W>)| {
        item.write(1, item.read::<W>(0) - shift - log_sum);
    };
    let fused = RowKernel::filling(NAME, device, Mode::Passes(Pressure::Usual), 1, move |row| {
        let (_, summary) = log_sum_exp(row);
        row.each(|item| map(item, summary));
    });
    let steps = log_sum_exp_steps::<W>(|row, first, summary| row.set(first + 2, 0, summary));
    TwoPass::new(fused, 2, steps, map)
}

/// A backward pass, which sums a `term` of each element first. Its slots are the output, its gradient,
/// and that of the input.
fn backward<S: Values + Default>(
    device: &Device,
    term: fn(Item) -> S,
    add: fn(S, S) -> S,
    map: fn(Item, S),
) -> TwoPass {
    let fused = RowKernel::filling(NAME, device, Mode::Passes(Pressure::Usual), 2, move |row| {
        let sum = row.reduce(S::default(), add, term);
        row.each(|item| map(item, sum));
    });
    let steps = Steps::new(S::default, term, add, |row, first, sum| {
        row.set(first + 3, 0, sum)
    });
    TwoPass::new(fused, 3, steps, map)
}

fn softmax_backward<W: Float>(device: &Device) -> TwoPass {
    let term = |item: Item| item.read::<W>(0) * item.read::<W>(1);
    backward(
        device,
        term,
        |a, b| a + b,
        |item, mean| {
            item.write(2, item.read::<W>(0) * (item.read::<W>(1) - mean));
        },
    )
}

fn log_softmax_backward<W: Float>(device: &Device) -> TwoPass {
    let term = |item: Item| (exp(item.read::<W>(0)), item.read::<W>(1));
    backward(device, term, add, |item, (mass, sum)| {
        let gradient = log_softmax_gradient(item.read(0), item.read(1), sum);
        item.write(2, mass.eq(Val::default()).select(mass, gradient));
    })
}

/// The forward and the backward pass, computing in the type `wide`.
fn kernels(device: &Device, wide: Type, is_log: bool) -> [TwoPass; 2] {
    with_type!(wide, W: Real => match is_log {
        true => [log_softmax::<W>(device), log_softmax_backward::<W>(device)],
        false => [softmax::<W>(device), softmax_backward::<W>(device)],
    })
}

/// Runs a kernel on some named inputs of the output's shape.
fn run<'a, const N: usize>(
    kernel: &TwoPass,
    stream: &Stream,
    inputs: [(&str, Input<'a>); N],
    axis: isize,
    (out, workspace): Output<'a>,
) -> Result<()> {
    let (shape, line) = (
        &out.shape.clone(),
        Axes::new(NAME, &[axis], out.shape.len())?,
    );
    let mut slots = [None, None, None];
    for (slot, (name, input)) in slots.iter_mut().zip(inputs) {
        *slot = Some(input.or(NAME, &out)?.shaped(NAME, name, shape)?);
    }
    slots[N] = Some(out);
    kernel.run_with(workspace, stream, &mut |launcher| {
        kernel.launch(launcher, shape, line, &slots[..=N])
    })
}

/// Softmax, or its logarithm, along any axis.
#[derive(Debug)]
pub struct Softmax<T>([TwoPass; 2], PhantomData<fn(T)>);

impl<T: Real> Softmax<T> {
    /// A plan for `exp(x) / Σ exp(x)`.
    pub fn new(device: &Device) -> Self {
        Self(kernels(device, T::Wide::TYPE, false), PhantomData)
    }

    /// A plan for `x − ln Σ exp(x)`.
    pub fn log(device: &Device) -> Self {
        Self(kernels(device, T::Wide::TYPE, true), PhantomData)
    }

    /// Puts a run on a stream.
    pub fn run<'a>(
        &self,
        stream: &Stream,
        x: impl Into<Source<'a, T>>,
        axis: isize,
        out: impl Into<Sink<'a, T>>,
    ) -> Result<()> {
        run(
            &self.0[0],
            stream,
            [("x", x.into().untyped())],
            axis,
            out.into().untyped(),
        )
    }

    /// The gradient with respect to `x`, from the output `y` of a run and the gradient with respect
    /// to that.
    pub fn backward<'a>(
        &self,
        stream: &Stream,
        y: impl Into<Source<'a, T>>,
        gradient: impl Into<Source<'a, T>>,
        axis: isize,
        out: impl Into<Sink<'a, T>>,
    ) -> Result<()> {
        run(
            &self.0[1],
            stream,
            [
                ("y", y.into().untyped()),
                ("the gradient", gradient.into().untyped()),
            ],
            axis,
            out.into().untyped(),
        )
    }
}
