//! `warploom bench gemm`: checks a GEMM, then times it beside cuBLASLt.

use anyhow::{Context, Result, ensure};
use fastrand::Rng;
use warploom::libs::cublaslt;
use warploom::ops::gemm::Config;
use warploom::ops::gemm::reference::{Matrix, Reference};
use warploom::prelude::{Half, Stream, Tensor, bf16, f16};

use super::{Dtype, Fused, Operands, Workload, baseline};
use crate::bench::{Noise, Rate, Row, Samples, Timer, first_run};

/// The tensors of one run. An input that the epilogue lacks is empty.
pub(super) struct Set<T> {
    pub a: Tensor<T, 2>,
    pub b: Tensor<T, 2>,
    pub bias: Tensor<T>,
    pub residual: Tensor<T, 2>,
    pub out: Tensor<T, 2>,
}

/// Copies of the same inputs, and what some elements of the output should be.
pub(super) struct Data<T> {
    pub sets: Vec<Set<T>>,
    pub samples: Samples,
}

impl<T: Half> Data<T> {
    fn new(workload: &Workload, stream: &Stream, timer: &Timer) -> Result<Self> {
        let (&Workload { m, n, k, .. }, fusion, transposed) = (workload, workload.fusion(), workload.transposed());
        let stored =
            |[rows, columns]: [usize; 2], transposed| if transposed { [columns, rows] } else { [rows, columns] };
        let new_set = || {
            let (a, b) = (stream.alloc(stored([m, k], transposed[0]))?, stream.alloc(stored([k, n], transposed[1]))?);
            let (bias, residual) =
                (stream.alloc([n * usize::from(fusion.bias)])?, stream.alloc([m * usize::from(fusion.residual), n])?);
            anyhow::Ok(Set { a, b, bias, residual, out: stream.alloc([m, n])? })
        };
        // The device refuses a problem that is too large before the host draws its numbers.
        let lengths = |set: &Set<T>| [set.a.len(), set.b.len(), set.bias.len(), set.residual.len()];
        let mut sets = timer.sets(new_set, |set| size_of::<T>() * lengths(set).iter().sum::<usize>())?;

        // B is scaled so that the sums are near 1, where activations bend.
        let (rng, scales) = (&mut Rng::with_seed(0), [1.0, (k.max(1) as f64).powf(-0.5), 1.0, 1.0]);
        let [a, b, bias, residual] = scales.map(|deviation| Noise::<T>::normal(deviation, rng));
        for set in &mut sets {
            a.fill(timer, &mut set.a)?;
            b.fill(timer, &mut set.b)?;
            bias.fill(timer, &mut set.bias)?;
            residual.fill(timer, &mut set.residual)?;
        }
        let expected = |[row, column]: [usize; 2]| {
            let a = Vec::from_iter((0..k).map(|at| a.at(if transposed[0] { at * m + row } else { row * k + at })));
            let b =
                Vec::from_iter((0..k).map(|at| b.at(if transposed[1] { column * k + at } else { at * n + column })));
            let (bias, residual) = ([bias.at(column)], [residual.at(row * n + column)]);
            let reference = Reference {
                bias: fusion.bias.then_some(&bias),
                activation: fusion.activation,
                residual: fusion.residual.then(|| Matrix::dense(&residual, [1, 1], false)),
                ..Reference::product(Matrix::dense(&a, [1, k], false), Matrix::dense(&b, [k, 1], false), k)
            };
            reference.at(0, 0)
        };
        Ok(Self { sets, samples: Samples::of([m, n], rng, expected) })
    }
}

impl Workload {
    /// One row for each configuration, or one for the default.
    pub fn bench(&self, timer: &Timer, configs: &[Config]) -> Result<Vec<Row>> {
        ensure!(self.m > 0 && self.n > 0, "the output is empty, so there is nothing to check");
        match self.dtype {
            Dtype::Bf16 => self.bench_as::<bf16>(timer, configs),
            Dtype::F16 => self.bench_as::<f16>(timer, configs),
        }
    }

    fn bench_as<T: Half + cublaslt::Element>(&self, timer: &Timer, configs: &[Config]) -> Result<Vec<Row>> {
        let Timer { device, stream, .. } = timer;
        let configs = if configs.is_empty() { vec![None] } else { configs.iter().copied().map(Some).collect() };
        // What a plan refuses is refused before any data is made.
        configs.iter().try_for_each(|&config| self.trace(device, config).map(drop))?;
        let mut data = Data::<T>::new(self, stream, timer)?;

        let (mut rows, mut contestants) = (Vec::new(), Vec::new());
        for config in configs {
            let run = |plan: &Fused<T>, Set { a, b, bias, residual, out }: &mut Set<T>| {
                Ok(plan.run(
                    stream,
                    Operands { a: a.view(), b: b.view(), bias: bias.view(), residual: residual.view() },
                    out.view_mut(),
                )?)
            };
            let (plan, first_ms) =
                first_run(stream, || Ok(self.plan(device, config)?), |plan| run(plan, &mut data.sets[0]))?;
            let (config, contestant) =
                (plan.config(self.m).to_string(), timer.capture(&mut data.sets, |set| run(&plan, set))?);
            let error =
                data.samples.check(timer, &contestant, &mut data.sets[0].out).with_context(|| config.clone())?;
            contestants.push(contestant);
            rows.push(Row { name: self.name.clone(), config, error, first_ms, ..Row::default() });
        }

        let baseline = baseline::prepare(self, stream, timer, &mut data)?;
        contestants.extend(baseline.iter().flat_map(|baseline| baseline.finalists.iter().cloned()));
        let times = timer.medians(&contestants)?;
        let baseline =
            baseline.map(|baseline| (baseline.name, times[rows.len()..].iter().copied().fold(f64::INFINITY, f64::min)));
        let operations = Rate::Operations(2.0 * self.m as f64 * self.n as f64 * self.k as f64);
        Ok(rows.into_iter().zip(times).map(|(row, us)| row.timed(us, operations, baseline.clone())).collect())
    }
}
