//! `warploom bench conv`: checks a convolution, then times it beside cuDNN.

use anyhow::{Context, Result, ensure};
use fastrand::Rng;
use rayon::prelude::*;
use warploom::lang::ir;
use warploom::ops::conv::reference::Reference;
use warploom::ops::conv::{Config, Conv, Pass, Plan};
use warploom::prelude::*;

use super::baseline::{self, Baseline};
use super::workload::Dtype;
use super::{Workload, count, fixed, with_rank};
use crate::bench::{Noise, Rate, Row, Samples, Timer, first_run};

/// The elements that are compared with the reference: fewer where their sums would have more products than this.
const SAMPLES: usize = 4096;
const PRODUCTS: usize = 1 << 27;

/// The tensors of one run, each as one row.
pub(super) struct Set<T, O> {
    pub a: Tensor<T>,
    pub b: Tensor<T>,
    pub out: Tensor<O>,
}

/// Copies of the same operands, and what some elements of the output should be.
pub(super) struct Data<T, O> {
    pub sets: Vec<Set<T, O>>,
    pub samples: Samples<1>,
}

type Prepare<T, O> = fn(&Workload, &Timer, &mut Data<T, O>) -> Result<Option<Baseline>>;

/// Evaluates an expression with `$t` as a [`Dtype`]'s type, and `$o` as that of its output.
macro_rules! with_types {
    ($dtype:expr, $t:ident, $o:ident => $body:expr) => {
        match $dtype {
            Dtype::Bf16 => with_types!(@as $t = bf16, $o = bf16, $body),
            Dtype::F16 => with_types!(@as $t = f16, $o = f16, $body),
            Dtype::F32 => with_types!(@as $t = f32, $o = f32, $body),
            Dtype::I8 => with_types!(@as $t = i8, $o = i32, $body),
        }
    };
    (@as $t:ident = $factor:ty, $o:ident = $output:ty, $body:expr) => {{
        type $t = $factor;
        type $o = $output;
        $body
    }};
}

impl Workload {
    fn shapes(&self) -> Result<[Vec<usize>; 3]> {
        Ok(self.shape().tensors(self.pass(), self.batch())?)
    }

    fn set<T: Element, O: Element>(&self, stream: &Stream) -> Result<Set<T, O>> {
        let [a, b, out] = self.shapes()?.map(|shape| [count(&shape)]);
        Ok(Set { a: stream.alloc(a)?, b: stream.alloc(b)?, out: stream.alloc(out)? })
    }

    fn plan<T: Factor, O: Element>(&self, device: &Device, config: Option<Config>) -> Result<Plan<T, (), O>> {
        let conv = Conv::<T>::new(self.shape()).pass(self.pass()).output::<O>();
        Ok(config.into_iter().fold(conv, Conv::config).build(device)?)
    }

    fn run<T: Factor, O: Element>(&self, plan: &Plan<T, (), O>, stream: &Stream, set: &mut Set<T, O>) -> Result<()> {
        let shapes = self.shapes()?;
        with_rank!(shapes[0].len(), R => {
            let [a, b, out] = shapes.map(|shape| fixed::<R>(&shape));
            Ok(plan.run(stream, set.a.view().reshape(a)?, set.b.view().reshape(b)?, (), set.out.view_mut().reshape(out)?)?)
        })
    }

    fn data<T: Element, O: Element>(&self, timer: &Timer) -> Result<Data<T, O>> {
        let mut sets = timer.sets(|| self.set(&timer.stream), |set| size_of::<T>() * (set.a.len() + set.b.len()))?;
        let (rng, reference) = (&mut Rng::with_seed(0), Reference::new(&self.shape(), self.pass(), self.batch())?);
        let deviations = if T::TYPE.is_float() { [1.0, (reference.terms() as f64).powf(-0.5)] } else { [40.0; 2] };
        let [a, b] = deviations.map(|deviation| Noise::<T>::normal(deviation, rng));
        for set in &mut sets {
            a.fill(timer, &mut set.a)?;
            b.fill(timer, &mut set.b)?;
        }
        let shape = &self.shapes()?[2];
        let mut place =
            |extent: usize| if rng.u8(..8) == 0 { (extent - 1) * rng.usize(..2) } else { rng.usize(..extent) };
        let indices = (0..(PRODUCTS / reference.terms()).clamp(16, SAMPLES))
            .map(|_| shape.iter().fold(0, |index, &extent| index * extent + place(extent)))
            .chain([0, count(shape) - 1]);
        let expected = |index| ([index], reference.at(index, [&|at| a.at(at), &|at| b.at(at)]));
        Ok(Data { sets, samples: Samples(Vec::from_iter(indices).into_par_iter().map(expected).collect()) })
    }

    /// One row for each configuration, or one for the default.
    pub fn bench(&self, timer: &Timer) -> Result<Vec<Row>> {
        ensure!(self.batch() > 0, "the batch is empty, so there is nothing to check");
        match self.dtype {
            Dtype::Bf16 => self.bench_as::<bf16, bf16>(timer, baseline::prepare),
            Dtype::F16 => self.bench_as::<f16, f16>(timer, baseline::prepare),
            Dtype::F32 => self.bench_as::<f32, f32>(timer, baseline::prepare),
            Dtype::I8 => self.bench_as::<i8, i32>(timer, |_, _, _| Ok(None)),
        }
    }

    fn bench_as<T: Factor, O: Element>(&self, timer: &Timer, baseline: Prepare<T, O>) -> Result<Vec<Row>> {
        let Timer { device, stream, .. } = timer;
        let configs =
            if self.configs.is_empty() { vec![None] } else { self.configs.iter().copied().map(Some).collect() };
        // What a plan refuses is refused before any data is made. The device keeps the kernels of a sweep.
        configs.par_iter().try_for_each(|&config| {
            let plan = self.plan::<T, O>(device, config)?;
            if configs.len() > 1 {
                plan.compile(self.batch())?;
            }
            anyhow::Ok(())
        })?;
        let mut data = self.data::<T, O>(timer)?;

        let (mut rows, mut contestants) = (Vec::new(), Vec::new());
        for config in configs {
            let (plan, first_ms) =
                first_run(stream, || self.plan(device, config), |plan| self.run(plan, stream, &mut data.sets[0]))?;
            let config = plan.config(self.batch()).to_string();
            let contestant = timer.capture(&mut data.sets, |set| self.run(&plan, stream, set))?;
            let error =
                data.samples.check(timer, &contestant, &mut data.sets[0].out).with_context(|| config.clone())?;
            contestants.push(contestant);
            rows.push(Row { name: self.name.clone(), config, error, first_ms, ..Row::default() });
        }

        let baseline = baseline(self, timer, &mut data)?;
        contestants.extend(baseline.iter().flat_map(|baseline| baseline.finalists.iter().cloned()));
        let times = timer.medians(&contestants)?;
        let baseline =
            baseline.map(|baseline| (baseline.name, times[rows.len()..].iter().copied().fold(f64::INFINITY, f64::min)));
        let [_, w, y] = self.shape().tensors(Pass::Forward, self.batch())?;
        let operations = Rate::Operations(2.0 * count(&y) as f64 * count(&w[1..]) as f64);
        Ok(rows.into_iter().zip(times).map(|(row, us)| row.timed(us, operations, baseline.clone())).collect())
    }

    /// Makes the tuner's candidates its configurations, and says what the tuning file calls it.
    pub fn enlist(&mut self, device: &Device) -> Result<String> {
        with_types!(self.dtype, T, O => {
            let plan = self.plan::<T, O>(device, None)?;
            self.configs = plan.candidates(self.batch());
            Ok(plan.problem_name(self.batch()))
        })
    }

    /// The kernels of one run, with the convolution's own last, on a device that has compiled no others.
    pub fn trace(&self, device: &Device) -> Result<Vec<ir::Kernel>> {
        let config = self.configs.first().copied();
        with_types!(self.dtype, T, O => self.plan::<T, O>(device, config)?.compile(self.batch()))?;
        let mut kernels = Vec::from_iter(device.compiled_kernels().iter().map(|kernel| kernel.ir().clone()));
        kernels.sort_by_key(|kernel| !matches!(&*kernel.name, "conv_pack" | "conv_table" | "conv_sum"));
        Ok(kernels)
    }
}
