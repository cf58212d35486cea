//! The cross-entropy of logits with a class for each line.

use std::marker::PhantomData;

use warploom_runtime::lang::ir::Type;
use warploom_runtime::lang::{Float, Integer, Scalar, Val, sync_warp};
use warploom_runtime::{Device, Result, Stream, ensure};

use super::log_sum::{log_sum_exp, log_sum_exp_steps, shift_for};
use crate::reduce::TwoPass;
use crate::rows::{Axes, Item, Mode, Operand, Pressure, Row, RowKernel, exp};
use crate::source::{Input, Output};
use crate::types::with_type;
use crate::{Real, Sink, Source};

const NAME: &str = "cross_entropy";

// The slots.
const LOGITS: usize = 0;
/// The same, with the classes as their free axis.
const BY_CLASS: usize = 1;
const TARGETS: usize = 2;
const LOSSES: usize = 3;
/// The class of each logit.
const CLASSES: usize = 4;
const GRADIENT: usize = 5;
const SLOTS: usize = 6;

/// What a line's gradient is made of: its target, or none, the gradient there, and the shift and the
/// factor of the others' exponentials.
type Summary<W> = (Val<u32>, Val<W>, Val<W>, Val<W>);
const IGNORED: u32 = u32::MAX;

/// The target of a row whose slots start at `first`, and its logit.
fn target<W: Float>(row: &Row, first: usize) -> (Val<u32>, Val<W>) {
    let target = row.read::<i64>(first + TARGETS, 0);
    let is_ignored = target.lt(0) & row.ty(first + TARGETS).is_signed();
    let class = target.bitcast::<u64>().min(u64::from(IGNORED - 1)).cast();
    let picked = row.read::<W>(first + BY_CLASS, is_ignored.select(0, class));
    (is_ignored.select(IGNORED, class), picked)
}

/// Writes the loss, from the [`target`] and the line's log-sum-exp.
fn write_loss<W: Float>(
    row: &Row,
    first: usize,
    (class, picked): (Val<u32>, Val<W>),
    (shift, log_sum): (Val<W>, Val<W>),
) -> Summary<W> {
    let loss = log_sum - (picked - shift);
    let loss = class.eq(IGNORED).select(Val::default(), loss);
    row.write(first + LOSSES, 0, loss);
    (
        class,
        (Val::default() - loss).exp_m1(),
        shift,
        (-log_sum).exp(),
    )
}

fn write_gradient<W: Float>(item: Item, (class, of_target, shift, factor): Summary<W>) {
    let probability = exp(item.read::<W>(LOGITS) - shift) * factor;
    // The gradient at an ignored target is zero, as all of its line's are.
    let is_target = class.eq(item.read::<u32>(CLASSES)) | class.eq(IGNORED);
    item.write(GRADIENT, is_target.select(of_target, probability));
}

fn cross_entropy<W: Float>(device: &Device) -> TwoPass {
    let fused = RowKernel::filling(NAME, device, Mode::Passes(Pressure::Usual), 1, |row| {
        let target = target::<W>(row, 0);
        let (greatest, log_sum) = log_sum_exp(row);
        if !row.has(GRADIENT) {
            return row.in_first_thread(&|| _ = write_loss(row, 0, target, log_sum));
        }
        let (class, of_target, shift, factor) = write_loss(row, 0, target, log_sum);
        // The exponentials of the sum serve again, with their warp's own shift.
        let factor = factor * exp(greatest - shift);
        let summary = (class, of_target, shift_for(greatest), factor);
        // In place, one lane overwrites the logit that all have picked. Shuffles order no memory.
        sync_warp();
        row.each(|item| write_gradient(item, summary));
    });
    let steps = log_sum_exp_steps::<W>(|row, first, log_sum| {
        let summary = write_loss(row, first, target(row, first), log_sum);
        row.set(first + SLOTS, 0, summary);
    });
    TwoPass::new(fused, SLOTS, steps, write_gradient::<W>)
}

fn kernel(device: &Device, wide: Type) -> TwoPass {
    with_type!(wide, W: Real => cross_entropy::<W>(device))
}

fn run<'a>(
    kernel: &TwoPass,
    stream: &Stream,
    [logits, targets]: [Input<'a>; 2],
    axis: isize,
    (losses, workspace): Output<'a>,
    gradient: Option<Operand<'a>>,
) -> Result<()> {
    let logits = match &gradient {
        Some(gradient) => {
            logits
                .or(NAME, gradient)?
                .shaped(NAME, "the tensor of logits", &gradient.shape)?
        }
        None => logits.apart(NAME, "the logits")?,
    };
    let (shape, line) = (
        logits.shape.clone(),
        Axes::new(NAME, &[axis], logits.shape.len())?,
    );
    ensure!(
        line.count(&shape) > 0,
        NAME,
        "logits of shape {shape:?} have no class"
    );
    let targets =
        targets
            .apart(NAME, "the targets")?
            .per_row(NAME, "the tensor of targets", &shape, line)?;
    let losses = losses.per_row(NAME, "the tensor of losses", &shape, line)?;
    let (by_class, classes) = (
        logits.clone().free(line.first(), None),
        Operand::places(&shape, line),
    );
    let slots = [
        Some(logits),
        Some(by_class),
        Some(targets),
        Some(losses),
        Some(classes),
        gradient,
    ];
    kernel.run_with(workspace, stream, &mut |launcher| {
        kernel.launch(launcher, &shape, line, &slots)
    })
}

/// `−ln softmax(logits)[target]` for each line, with targets of type `I`.
///
/// A negative target, such as PyTorch's −100, is ignored: its loss and gradient are zero. One past
/// the last class fails the next synchronisation.
#[derive(Debug)]
pub struct CrossEntropy<T, I>(TwoPass, PhantomData<fn(T, I)>);

impl<T: Real, I: Integer> CrossEntropy<T, I> {
    /// A plan for a device.
    pub fn new(device: &Device) -> Self {
        Self(kernel(device, T::Wide::TYPE), PhantomData)
    }

    /// The loss of each line along `axis`. The targets and the losses have the logits' other axes.
    pub fn run<'a>(
        &self,
        stream: &Stream,
        logits: impl Into<Source<'a, T>>,
        axis: isize,
        targets: impl Into<Source<'a, I>>,
        losses: impl Into<Sink<'a, T::Wide>>,
    ) -> Result<()> {
        run(
            &self.0,
            stream,
            [logits.into().untyped(), targets.into().untyped()],
            axis,
            losses.into().untyped(),
            None,
        )
    }

    /// The losses, and in the same kernel the gradient of their sum, which may take the logits'
    /// place.
    pub fn run_with_gradient<'a>(
        &self,
        stream: &Stream,
        logits: impl Into<Source<'a, T>>,
        axis: isize,
        targets: impl Into<Source<'a, I>>,
        losses: impl Into<Sink<'a, T::Wide>>,
        gradient: impl Into<Sink<'a, T>>,
    ) -> Result<()> {
        let inputs = [logits.into().untyped(), targets.into().untyped()];
        run(
            &self.0,
            stream,
            inputs,
            axis,
            losses.into().untyped(),
            Some(gradient.into().0),
        )
    }
}
