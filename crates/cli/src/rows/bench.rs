//! `warploom bench` of an operator over the rows of a matrix, beside a copy of as many bytes.

use anyhow::{Context, Result, ensure};
use clap::Args;
use fastrand::Rng;
use rayon::prelude::*;
use serde::Deserialize;
use warploom::lang::ir;
use warploom::ops::check::Expected;
use warploom::ops::elementwise::Map;
use warploom::ops::norm::reference::normalize;
use warploom::ops::norm::{Extras, Norm};
use warploom::ops::reduce::{Reduce, Sum};
use warploom::ops::softmax::Softmax;
use warploom::ops::softmax::reference::softmax;
use warploom::ops::tuning::{RowConfig, RowSurvey};
use warploom::ops::{Real, warm};
use warploom::prelude::{Device, Stream, Tensor, Val};

use super::{Dtype, with_type};
use crate::bench::{Noise, Rate, Row, Samples, Timer, first_run};

/// At least so many elements are compared with the reference, in whole rows.
const SAMPLES: usize = 8192;
const EPS: f64 = 1e-5;

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    Softmax,
    LayerNorm,
    RmsNorm,
    RowSum,
    Transpose,
    Copy,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Workload {
    pub name: String,
    op: Kind,
    dtype: Dtype,
    rows: usize,
    cols: usize,
    /// None for the default.
    #[serde(skip)]
    configs: Vec<RowConfig>,
}

#[derive(Args)]
pub struct Flags {
    /// [default: 32768 on a GPU, 256 on the simulator]
    #[arg(long)]
    rows: Option<usize>,
    /// The elements of a row
    #[arg(long, default_value_t = 4096)]
    cols: usize,
    /// The type of the input and the output
    #[arg(long, default_value = "bf16")]
    dtype: Dtype,
    /// A configuration, as `bench` prints it, in place of the default; `bench` takes several
    #[arg(long = "config", value_name = "CONFIG")]
    configs: Vec<RowConfig>,
}

impl Flags {
    pub fn workload(self, op: Kind, device: &Device) -> Workload {
        let (rows, cols) = (self.rows.unwrap_or(if device.context().is_some() { 32_768 } else { 256 }), self.cols);
        Workload {
            name: format!("{op:?}-{rows}x{cols}").to_lowercase(),
            op,
            dtype: self.dtype,
            rows,
            cols,
            configs: self.configs,
        }
    }
}

/// The tensors of one run.
struct Set<T> {
    x: Tensor<T, 2>,
    weight: Tensor<T>,
    bias: Tensor<T>,
    out: Tensor<T, 2>,
}

type Run<'a, T> = Box<dyn Fn(&mut Set<T>) -> warploom::Result<()> + 'a>;

impl Workload {
    fn set<T: Real>(&self, stream: &Stream) -> warploom::Result<Set<T>> {
        let Self { rows, cols, .. } = *self;
        let out = stream.alloc(match self.op {
            Kind::RowSum => [rows, 1],
            Kind::Transpose => [cols, rows],
            _ => [rows, cols],
        })?;
        let weights = if matches!(self.op, Kind::LayerNorm | Kind::RmsNorm) { cols } else { 0 };
        Ok(Set {
            x: stream.alloc([rows, cols])?,
            weight: stream.alloc([weights])?,
            bias: stream.alloc([weights])?,
            out,
        })
    }

    fn plan<'a, T: Real>(&self, device: &Device, stream: &'a Stream) -> warploom::Result<Run<'a, T>> {
        let op = self.op;
        Ok(match op {
            Kind::Softmax => {
                let plan = Softmax::<T>::new(device);
                Box::new(move |set| plan.run(stream, &set.x, -1, &mut set.out))
            }
            Kind::LayerNorm | Kind::RmsNorm => {
                let plan =
                    if op == Kind::LayerNorm { Norm::layer() } else { Norm::rms() }.eps(EPS).build::<T, T>(device)?;
                Box::new(move |set| {
                    let extras = Extras::new().weight(&set.weight);
                    plan.run(
                        stream,
                        &set.x,
                        if op == Kind::LayerNorm { extras.bias(&set.bias) } else { extras },
                        &mut set.out,
                    )
                })
            }
            Kind::RowSum => {
                let plan = Reduce::<T>::new(device, Sum);
                Box::new(move |set| plan.run(stream, &set.x, &[-1], &mut set.out))
            }
            Kind::Transpose | Kind::Copy => {
                let plan = Map::<Val<T>, Val<T>>::cast(device);
                Box::new(move |set| {
                    plan.run(stream, if op == Kind::Copy { set.x.view() } else { set.x.view().t() }, &mut set.out)
                })
            }
        })
    }

    /// What the output should have for one row of the input.
    fn expected(&self, row: usize, [x, weight, bias]: [&[f64]; 3]) -> Vec<([usize; 2], Expected)> {
        // Sixteen roundings in `f32`, of numbers of this size.
        let near = |value: f64, size: f64| Expected { value, slack: 16.0 * f64::from(f32::EPSILON) * size };
        let values: Vec<_> = match self.op {
            Kind::Softmax => softmax(x).into_iter().map(|y| near(y, 2.0 * y)).collect(),
            Kind::LayerNorm => normalize(x, true, EPS)
                .iter()
                .zip(weight)
                .zip(bias)
                .map(|((x, w), b)| near(x * w + b, (x.abs() + 1.0) * w.abs() + b.abs()))
                .collect(),
            Kind::RmsNorm => {
                normalize(x, false, EPS).iter().zip(weight).map(|(x, w)| near(x * w, (x * w).abs())).collect()
            }
            Kind::RowSum => vec![near(x.iter().sum(), x.iter().map(|x| x.abs()).sum())],
            Kind::Transpose | Kind::Copy => x.iter().map(|&x| near(x, 0.0)).collect(),
        };
        (0..)
            .zip(values)
            .map(|(column, value)| (if self.op == Kind::Transpose { [column, row] } else { [row, column] }, value))
            .collect()
    }

    pub fn bench(&self, timer: &Timer) -> Result<Vec<Row>> {
        ensure!(self.rows > 0 && self.cols > 0, "the input is empty, so there is nothing to check");
        with_type!(self.dtype, T => self.bench_as::<T>(timer))
    }

    fn bench_as<T: Real>(&self, timer: &Timer) -> Result<Vec<Row>> {
        let (Timer { device, stream, .. }, rng) = (timer, &mut Rng::with_seed(0));
        let mut sets = timer.sets(|| Ok(self.set::<T>(stream)?), |set| size_of::<T>() * set.x.len())?;
        let [x, weight, bias] = [(); 3].map(|()| Noise::<T>::normal(1.0, rng));
        for set in &mut sets {
            x.fill(timer, &mut set.x)?;
            weight.fill(timer, &mut set.weight)?;
            bias.fill(timer, &mut set.bias)?;
        }
        let line =
            |noise: &Noise<T>, row: usize| Vec::from_iter((0..self.cols).map(|at| noise.at(row * self.cols + at)));
        let (weight, bias, per_row) =
            (line(&weight, 0), line(&bias, 0), if self.op == Kind::RowSum { 2 } else { self.cols });
        let checked =
            (0..SAMPLES.div_ceil(per_row).min(self.rows)).map(|_| rng.usize(..self.rows)).chain([0, self.rows - 1]);
        let expected = Vec::from_iter(checked)
            .into_par_iter()
            .flat_map(|row| self.expected(row, [&line(&x, row), &weight, &bias]));
        let samples = Samples(expected.collect());

        let (run, first_ms) = first_run(stream, || Ok(self.plan::<T>(device, stream)?), |run| Ok(run(&mut sets[0])?))?;
        let survey = RowSurvey::of(stream, || run(&mut sets[0]))?;
        // Several kernels are compiled side by side.
        self.configs.par_iter().try_for_each(|&config| self.warm::<T>(device, Some(config)))?;
        let (mut rows, mut contestants) = (Vec::new(), Vec::new());
        for &config in if self.configs.is_empty() { std::slice::from_ref(&survey.config) } else { &self.configs } {
            let contestant = survey.with(config, || timer.capture(&mut sets, |set| Ok(run(set)?)))?;
            let error = samples.check(timer, &contestant, &mut sets[0].out).with_context(|| config.to_string())?;
            contestants.push(contestant);
            rows.push(Row { name: self.name.clone(), config: config.to_string(), error, first_ms, ..Row::default() });
        }

        // The copy reads half of the elements that the operator moves, from the same inputs, and writes the other half.
        let moved = sets[0].x.len() + sets[0].out.len();
        if device.context().is_some() {
            let (copy, count) = (Map::<Val<T>, Val<T>>::cast(device), moved / 2);
            let mut pairs = sets
                .iter()
                .map(|set| {
                    Ok((set.x.view().reshape([set.x.len()])?.slice(0, ..count)?, stream.alloc::<T, 1>([count])?))
                })
                .collect::<Result<Vec<_>>>()?;
            contestants.push(timer.capture(&mut pairs, |(from, to)| Ok(copy.run(stream, *from, to)?))?);
        }
        let times = timer.medians(&contestants)?;
        let (bytes, copy) =
            (Rate::Bytes(moved * size_of::<T>()), times.get(rows.len()).map(|&us| ("copy".to_owned(), us)));
        Ok(rows.into_iter().zip(times).map(|(row, us)| row.timed(us, bytes, copy.clone())).collect())
    }

    fn survey<T: Real>(&self, device: &Device) -> warploom::Result<RowSurvey> {
        let stream = &device.stream()?;
        let (run, mut set) = (self.plan::<T>(device, stream)?, self.set(stream)?);
        RowSurvey::of(stream, || run(&mut set))
    }

    /// Compiles the kernels of one run.
    fn warm<T: Real>(&self, device: &Device, config: Option<RowConfig>) -> warploom::Result<()> {
        let stream = &device.stream()?;
        let (run, mut set) = (self.plan::<T>(device, stream)?, self.set(stream)?);
        let mut work = || warm(stream, || run(&mut set));
        match config {
            // The simulator's memory costs nothing until it is touched, and its kernels are not the device's.
            Some(config) => self.survey::<T>(&Device::simulator().with_target(device.target())?)?.with(config, work),
            None => work(),
        }
    }

    /// Gives it the tuner's candidates as its configurations, and says what the tuning file calls it.
    pub fn enlist(&mut self, device: &Device) -> Result<String> {
        let survey = with_type!(self.dtype, T => self.survey::<T>(device))?;
        self.configs.splice(0..0, survey.candidates);
        Ok(survey.problem)
    }

    /// The kernels of one run, on a device that has compiled no others.
    pub fn trace(&self, device: &Device) -> Result<Vec<ir::Kernel>> {
        with_type!(self.dtype, T => self.warm::<T>(device, self.configs.first().copied()))?;
        Ok(device.compiled_kernels().iter().map(|kernel| kernel.ir().clone()).collect())
    }
}
