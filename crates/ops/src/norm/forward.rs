//! A norm's forward pass.

use std::marker::PhantomData;

use warploom_runtime::lang::ir::Type;
use warploom_runtime::lang::{Element, Float, Scalar, Val};
use warploom_runtime::{Device, Result, Stream, ensure};

use super::extras::Exchanged::{Given, Wanted};
use super::extras::Tensors;
use super::statistics::{Statistics, WORDS};
use super::{Extras, NAME, Norm};
use crate::elementwise::{quantize, scale_of};
use crate::reduce::{Reducer, SecondPass};
use crate::rows::{Item, Mode, Operand, Pressure, Problem, RowKernel};
use crate::source::{Input, Output};
use crate::types::with_type;
use crate::{Launcher, Real, Sink, Source};

// The slots.
const X: usize = 0;
const RESIDUAL: usize = 1;
const WEIGHT: usize = 2;
const BIAS: usize = 3;
const OUT: usize = 4;
const SUM: usize = 5;
const GIVEN_SCALE: usize = 6;
const SCALES: usize = 7;
/// The mean, and then the variance.
const GIVEN_STATISTICS: usize = 8;
/// The [`Statistics`] that an earlier kernel has found.
const FOUND: usize = 10;
/// The mean and the variance that the caller wants.
const STATISTICS: usize = FOUND + WORDS;
const SLOTS: usize = STATISTICS + 2;

/// A [`Norm`] from `T`s to `O`s on a device.
#[derive(Debug)]
pub struct Plan<T, O = T>(Kernels, PhantomData<fn(T, O)>);

#[derive(Debug)]
struct Kernels {
    norm: Norm,
    /// The type that sums are in.
    wide: Type,
    /// For lines whose statistics or scales it must find itself.
    by_line: RowKernel,
    /// Lines that do not stay on the chip are reduced across the device, and then go element by
    /// element.
    moments: Reducer,
    by_element: SecondPass,
}

fn input<W: Float>(item: Item) -> Val<W> {
    item.optional::<W>(RESIDUAL)
        .into_iter()
        .fold(item.read::<W>(X), |x, residual| x + residual)
}

impl Norm {
    /// The output before it is rounded.
    fn result<W: Float>(self, item: Item, statistics: Statistics<W>) -> Val<W> {
        let normalized = self.normalized(input::<W>(item), statistics);
        self.activation.of(
            match (item.optional::<W>(WEIGHT), item.optional::<W>(BIAS)) {
                (Some(weight), Some(bias)) => normalized.mul_add(weight, bias),
                (Some(weight), None) => normalized * weight,
                (None, bias) => bias.map_or(normalized, |bias| normalized + bias),
            },
        )
    }

    fn write<W: Float>(
        self,
        item: Item,
        statistics: Statistics<W>,
        scale: Option<Val<f32>>,
        out: Type,
    ) {
        let (result, scale) = (
            self.result(item, statistics),
            scale.or_else(|| item.optional(GIVEN_SCALE)),
        );
        item.write(SUM, input::<W>(item));
        match scale {
            Some(scale) => item.write(OUT, quantize(out, result.cast(), scale)),
            None => item.write(OUT, result),
        }
    }

    /// A plan for its forward pass. `O` is `T` unless the output is quantised or widened.
    pub fn build<T: Real, O: Element>(self, device: &Device) -> Result<Plan<T, O>> {
        Ok(Plan(self.forward(device, T::Wide::TYPE)?, PhantomData))
    }

    fn forward(self, device: &Device, wide: Type) -> Result<Kernels> {
        self.validate(wide)?;
        Ok(with_type!(wide, W: Real => self.forward_in::<W>(device)))
    }

    fn forward_in<W: Float>(self, device: &Device) -> Kernels {
        let by_line = RowKernel::filling(
            NAME,
            device,
            Mode::Passes(Pressure::Retrying),
            2,
            move |row| {
                let statistics = if row.has(GIVEN_STATISTICS) {
                    self.given(row.get(GIVEN_STATISTICS, 0))
                } else if row.has(FOUND) {
                    row.get(FOUND, 0)
                } else {
                    let moments = self.moments(row, input::<W>);
                    row.set(
                        STATISTICS,
                        0,
                        (moments.mean(), moments.unscaled_variance(0)),
                    );
                    self.statistics(moments)
                };
                let scale = row.has(SCALES).then(|| {
                    scale_of(
                        row.ty(OUT),
                        row.reduce(0.0.into(), Val::max, |item| {
                            self.result::<W>(item, statistics).abs().cast()
                        }),
                    )
                });
                scale
                    .into_iter()
                    .for_each(|scale| row.set(SCALES, 0, scale));
                row.each(|item| self.write(item, statistics, scale, row.ty(OUT)));
            },
        );
        let by_element = SecondPass::new(NAME, device, 2, move |row| {
            let given = |item: Item| {
                if row.has(FOUND) {
                    item.get(FOUND)
                } else {
                    self.given(item.get(GIVEN_STATISTICS))
                }
            };
            row.each(|item| self.write::<W>(item, given(item), None, row.ty(OUT)));
        });
        Kernels {
            norm: self,
            wide: W::TYPE,
            by_line,
            moments: self.reducer(device, input::<W>),
            by_element,
        }
    }
}

impl<T: Real, O: Element> Plan<T, O> {
    /// Puts a run on a stream.
    pub fn run<'a>(
        &self,
        stream: &Stream,
        x: impl Into<Source<'a, T>>,
        extras: Extras<'a, T>,
        out: impl Into<Sink<'a, O>>,
    ) -> Result<()> {
        self.0
            .run(stream, x.into().untyped(), extras.0, out.into().untyped())
    }
}

impl Kernels {
    fn run<'a>(
        &self,
        stream: &Stream,
        x: Input<'a>,
        extras: Tensors<'a>,
        (out, workspace): Output<'a>,
    ) -> Result<()> {
        let (
            Tensors {
                weight,
                bias,
                residual,
                sum,
                statistics,
                scale,
            },
            ty,
        ) = (extras, out.ty);
        ensure!(
            scale.is_some() || ty.is_float(),
            NAME,
            "an output of {ty} needs `scales` or `given_scale`"
        );
        let suits = !matches!(scale, Some(Wanted(_))) || ty.bytes() == 1;
        ensure!(suits, NAME, "`scales` is for an output of 8 bits, not {ty}");
        let lines = self.norm.lines(&out.shape)?;
        let mut slots: [Option<Operand>; SLOTS] = Default::default();
        slots[X] = Some(lines.full("x", x.or(NAME, &out)?)?);
        slots[RESIDUAL] = residual
            .map(|residual| {
                lines.full(
                    "the residual",
                    residual.or(NAME, sum.as_ref().unwrap_or(&out))?,
                )
            })
            .transpose()?;
        for (slot, name, given) in [(WEIGHT, "the weight", weight), (BIAS, "the bias", bias)] {
            slots[slot] = given
                .map(|given| lines.weights(name, given.apart(NAME, name)?))
                .transpose()?;
        }
        slots[SUM] = sum.map(|sum| lines.full("the sum", sum)).transpose()?;
        match scale {
            Some(Given(scale)) => {
                slots[GIVEN_SCALE] = Some(
                    lines.full(
                        "the scale",
                        scale
                            .apart(NAME, "the scale")?
                            .broadcast(NAME, "the scale", &out.shape)?,
                    )?,
                )
            }
            Some(Wanted(scales)) => {
                slots[SCALES] = Some(lines.per_line("the tensor of scales", scales)?)
            }
            None => {}
        }
        slots[OUT] = Some(lines.full("the output", out)?);
        let (first, pair) = match statistics {
            Some(Given(pair)) => (
                GIVEN_STATISTICS,
                pair.into_iter()
                    .map(|given| given.apart(NAME, "a statistic"))
                    .collect::<Result<_>>()?,
            ),
            Some(Wanted(pair)) => (STATISTICS, pair.into()),
            None => (STATISTICS, Vec::new()),
        };
        for (slot, statistic) in (first..).zip(pair) {
            slots[slot] = Some(lines.per_line("a tensor of statistics", statistic)?);
        }

        let (shape, line) = (&lines.shape, lines.line);
        let finish = |launcher: &mut Launcher, slots: &[Option<Operand>]| match slots[SCALES] {
            None => self.by_element.launch(launcher, shape, line, OUT, slots),
            Some(_) => self.by_line.launch_rows(launcher, shape, line, slots),
        };
        self.by_line.run_with(workspace, stream, &mut |launcher| {
            if slots[GIVEN_STATISTICS].is_some() {
                return finish(launcher, &slots);
            }
            let problem = Problem::new(NAME, shape, Some(line), 0, &slots)?;
            if self.norm.is_fused(&self.by_line, &problem) {
                return self.by_line.launch_parts(launcher, problem, 1);
            }
            let mut slots = slots.clone();
            for slot in &mut slots[FOUND..STATISTICS] {
                *slot = Some(Operand::in_workspace(
                    launcher,
                    self.wide,
                    &line.without(shape),
                )?);
            }
            self.moments
                .launch(launcher, shape, line, &slots[..WEIGHT], &slots[FOUND..])?;
            finish(launcher, &slots[..STATISTICS])
        })
    }
}
