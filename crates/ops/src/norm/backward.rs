//! A norm's backward pass. The statistics are found again from `x`, so the forward pass saves
//! nothing.

use std::marker::PhantomData;

use warploom_runtime::lang::Scalar;
use warploom_runtime::lang::ir::Type;
use warploom_runtime::{Device, Result, Stream, ensure};

use super::backward_kernels::{
    ALONG_X, COMOMENTS, GRADIENT, Kernels, OUT, PARAMETERS, PROJECTIONS, SLOTS, STATISTICS, WEIGHT,
    X,
};
use super::problem::{Kind, Lines};
use super::{NAME, Norm};
use crate::rows::{Axes, Dims, Operand, Problem};
use crate::source::{Input, Output};
use crate::types::with_type;
use crate::{Activation, Launcher, Real, Sink, Source};

/// Where the parameters' gradients take a second pass anyway, a longer line gains nothing by being held.
const LONG_LINE: usize = 4096;

/// Where the gradients go.
#[must_use]
pub struct Gradients<'a, T> {
    x: Sink<'a, T>,
    weight: Option<Sink<'a, T>>,
    bias: Option<Sink<'a, T>>,
}

impl<'a, T> Gradients<'a, T> {
    /// The one with respect to `x`, which is also that with respect to a residual.
    pub fn new(x: impl Into<Sink<'a, T>>) -> Self {
        Self {
            x: x.into(),
            weight: None,
            bias: None,
        }
    }

    /// The one with respect to the weight.
    pub fn weight(self, weight: impl Into<Sink<'a, T>>) -> Self {
        Self {
            weight: Some(weight.into()),
            ..self
        }
    }

    /// The one with respect to the bias.
    pub fn bias(self, bias: impl Into<Sink<'a, T>>) -> Self {
        Self {
            bias: Some(bias.into()),
            ..self
        }
    }
}

type Slots<'a> = [Option<Operand<'a>>; SLOTS];

/// The backward pass of a [`Norm`] on a device.
#[derive(Debug)]
pub struct Backward<T>(Kernels, PhantomData<fn(T)>);

impl Norm {
    /// A plan for its backward pass. It must have no activation, whose gradient the caller applies
    /// first.
    pub fn backward<T: Real>(self, device: &Device) -> Result<Backward<T>> {
        Ok(Backward(
            self.gradients(device, T::Wide::TYPE)?,
            PhantomData,
        ))
    }

    fn gradients(self, device: &Device, wide: Type) -> Result<Kernels> {
        self.validate(wide)?;
        ensure!(
            self.activation == Activation::Identity,
            NAME,
            "the backward pass does not go through {:?}",
            self.activation
        );
        Ok(with_type!(wide, W: Real => Kernels::new::<W>(self, device)))
    }
}

impl<T: Real> Backward<T> {
    /// Puts a run on a stream. `x` and `weight` are the forward pass's, with any residual added,
    /// and `gradient` is with respect to its output. That may be [`InPlace`](crate::InPlace) in the
    /// gradient of `x`.
    pub fn run<'a>(
        &self,
        stream: &Stream,
        x: impl Into<Source<'a, T>>,
        weight: Option<Source<'a, T>>,
        gradient: impl Into<Source<'a, T>>,
        out: Gradients<'a, T>,
    ) -> Result<()> {
        let (inputs, parameters) = (
            [x.into(), gradient.into()].map(Source::untyped),
            [out.weight, out.bias],
        );
        let parameters = parameters.map(|sink| sink.map(|sink| sink.0));
        self.0.run(
            stream,
            inputs,
            weight.map(Source::untyped),
            out.x.untyped(),
            parameters,
        )
    }
}

impl Kernels {
    fn run<'a>(
        &self,
        stream: &Stream,
        [x, gradient]: [Input<'a>; 2],
        weight: Option<Input<'a>>,
        (of_x, workspace): Output<'a>,
        [of_weight, of_bias]: [Option<Operand<'a>>; 2],
    ) -> Result<()> {
        let (x, is_in_place) = (x.apart(NAME, "x")?, gradient.is_in_place());
        let lines = self.norm.lines(&x.shape)?;
        let mut slots: Slots = Default::default();
        slots[X] = Some(lines.full("x", x)?);
        slots[GRADIENT] = Some(lines.full("the gradient", gradient.or(NAME, &of_x)?)?);
        slots[WEIGHT] = weight
            .map(|weight| lines.weights("the weight", weight.apart(NAME, "the weight")?))
            .transpose()?;
        slots[OUT] = Some(lines.full("the gradient of x", of_x)?);
        let of_weight = of_weight
            .map(|it| lines.weights("the gradient of the weight", it))
            .transpose()?;
        let of_bias = of_bias
            .map(|it| lines.weights("the gradient of the bias", it))
            .transpose()?;
        let parameters = [of_weight, of_bias];
        self.by_line.run_with(workspace, stream, &mut |launcher| {
            let problem = Problem::new(NAME, &lines.shape, Some(lines.line), 0, &slots)?;
            let is_by_column = matches!(self.norm.kind, Kind::Layer | Kind::Rms);
            let partial_sums = self.by_line.partial_sums(&problem);
            if !self.norm.is_fused(&self.by_line, &problem) {
                self.in_passes(launcher, &lines, &slots, &parameters)
            } else if parameters.iter().all(Option::is_none) {
                self.by_line.launch_parts(launcher, problem, 1)
            } else if let Some(count) = partial_sums.filter(|_| is_by_column) {
                self.in_one_pass(launcher, &lines, &slots, &parameters, count)
            } else if problem.width() > LONG_LINE {
                self.in_passes(launcher, &lines, &slots, &parameters)
            } else {
                self.by_lines(launcher, &lines, &slots, &parameters, is_in_place)
            }
        })
    }

    fn reserve<'a, 'w: 'a>(
        &self,
        launcher: &mut Launcher<'_, 'w>,
        slots: &mut [Option<Operand<'a>>],
        shape: &[usize],
    ) -> Result<()> {
        for slot in slots {
            *slot = Some(Operand::in_workspace(launcher, self.wide, shape)?);
        }
        Ok(())
    }

    /// One kernel takes each line whole, and leaves so many partial sums of the `parameters`' gradients.
    fn in_one_pass(
        &self,
        launcher: &mut Launcher,
        lines: &Lines,
        slots: &Slots,
        parameters: &[Option<Operand>; 2],
        count: usize,
    ) -> Result<()> {
        let mut shape = lines.line.only(&lines.shape);
        shape.insert(0, count);
        let mut partials = [None, None];
        let mut slots = slots.clone();
        for index in (0..2).filter(|&index| parameters[index].is_some()) {
            let partial = Operand::in_workspace(launcher, self.wide, &shape)?;
            slots[PARAMETERS + index] = Some(partial.clone().free(0, None).squeeze(0));
            partials[index] = Some(partial);
        }
        let mut problem = Problem::new(NAME, &lines.shape, Some(lines.line), 0, &slots)?;
        problem.first_sum = Some(PARAMETERS);
        self.by_line.launch_parts(launcher, problem, 1)?;

        let [of_weight, of_bias] = partials;
        let mut terms = vec![of_weight.clone().or(of_bias.clone()), of_bias.or(of_weight)];
        terms.resize(WEIGHT, None);
        let first = Axes::from_fn(1, |_| true);
        self.sums
            .launch(launcher, &shape, first, &terms, parameters)
    }

    /// One kernel takes each line whole, and saves its statistics for the gradients of the `parameters`.
    fn by_lines(
        &self,
        launcher: &mut Launcher,
        lines: &Lines,
        slots: &Slots,
        parameters: &[Option<Operand>; 2],
        is_in_place: bool,
    ) -> Result<()> {
        let (shape, line) = (&lines.shape[..], lines.line);
        let mut slots = slots.clone();
        // An empty tensor may have any number of lines, none of which needs its statistics.
        let is_empty = shape.contains(&0);
        let per_line = line.without(shape).into_iter();
        let per_line = Dims::from_iter(per_line.map(|extent| if is_empty { 1 } else { extent }));
        self.reserve(launcher, &mut slots[STATISTICS..WEIGHT], &per_line)?;
        if !is_empty {
            // In place, the gradient is needed once more, so only the statistics are written yet.
            let mut first = slots.clone();
            first[OUT].take_if(|_| is_in_place);
            self.by_line.launch_rows(launcher, shape, line, &first)?;
        }
        self.sums.launch(
            launcher,
            shape,
            lines.unweighted(),
            &slots[..WEIGHT],
            parameters,
        )?;
        match is_in_place && !is_empty {
            true => self.by_line.launch_rows(launcher, shape, line, &slots),
            false => Ok(()),
        }
    }

    /// The lines are reduced across the device, and then go element by element.
    fn in_passes(
        &self,
        launcher: &mut Launcher,
        lines: &Lines,
        slots: &Slots,
        parameters: &[Option<Operand>; 2],
    ) -> Result<()> {
        let (shape, line, unweighted) = (&lines.shape[..], lines.line, lines.unweighted());
        // A group is first reduced by channel, which also serves the parameters.
        let by_channel = Axes::from_fn(shape.len(), |axis| {
            line.contains(axis) && unweighted.contains(axis)
        });
        let is_grouped = matches!(self.norm.kind, Kind::Group(_));
        let reduced = if is_grouped { by_channel } else { line };
        let summaries = reduced.without(shape);
        let mut slots = slots.clone();
        self.reserve(launcher, &mut slots[STATISTICS..WEIGHT], &summaries)?;
        self.reserve(launcher, &mut slots[PROJECTIONS..COMOMENTS], &summaries)?;

        let mut inputs = slots[..OUT].to_vec();
        inputs[STATISTICS..WEIGHT].fill(None);
        let mut outputs = slots.clone();
        outputs[..STATISTICS].fill(None);
        outputs[WEIGHT..PROJECTIONS].fill(None);
        let has_parameters = parameters.iter().any(Option::is_some);
        match self.norm.kind {
            Kind::Batch => {
                inputs[WEIGHT] = None;
                outputs[PARAMETERS..].clone_from_slice(parameters);
                self.comoments
                    .launch(launcher, shape, line, &inputs, &outputs)?;
            }
            Kind::Layer | Kind::Rms => {
                self.comoments
                    .launch(launcher, shape, line, &inputs, &outputs)?;
                if has_parameters {
                    let inputs = &slots[..COMOMENTS];
                    return self
                        .by_column
                        .launch(launcher, shape, unweighted, inputs, parameters);
                }
            }
            Kind::Group(_) => {
                outputs[WEIGHT] = inputs[WEIGHT].take();
                self.reserve(launcher, &mut outputs[COMOMENTS..PARAMETERS], &summaries)?;
                let mut of_channels = Slots::default();
                of_channels[COMOMENTS..ALONG_X].clone_from_slice(&outputs[COMOMENTS..ALONG_X]);
                self.comoments
                    .launch(launcher, shape, by_channel, &inputs, &of_channels)?;
                // Any slot of theirs can lead.
                outputs[X] = outputs[COMOMENTS].clone();
                self.by_group
                    .launch_rows(launcher, &summaries, line, &outputs)?;
                if has_parameters {
                    let mut terms = vec![outputs[ALONG_X].clone(), outputs[COMOMENTS].clone()];
                    terms.resize(WEIGHT, None);
                    self.sums
                        .launch(launcher, &summaries, unweighted, &terms, parameters)?;
                }
            }
        }
        self.by_element
            .launch(launcher, shape, reduced, OUT, &slots)
    }
}
