//! `warploom bench pool`: checks a pooling of square images, then times it beside a copy of as many bytes.

use anyhow::{Context, Result, ensure};
use clap::Args;
use fastrand::Rng;
use serde::Deserialize;
use warploom::lang::ir;
use warploom::ops::elementwise::Map;
use warploom::ops::pool::{Config, Pool, reference};
use warploom::ops::{Channels, Real, Sliding, warm};
use warploom::prelude::{Device, Stream, Tensor, Val};

use super::KindName;
use crate::bench::{Noise, Rate, Row, Samples, Timer, first_run};
use crate::conv::fixed;
use crate::rows::{Dtype, with_type};

#[derive(Clone, Debug, Args, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Workload {
    #[arg(skip)]
    pub name: String,
    /// What is made of a window
    #[arg(long, default_value = "max")]
    kind: KindName,
    /// The type of the input and the output
    #[arg(long, default_value = "bf16")]
    dtype: Dtype,
    /// [default: 128 on a GPU, 1 on the simulator]
    #[arg(long)]
    batch: Option<usize>,
    /// They are the last axis
    #[arg(long, default_value_t = 64)]
    channels: usize,
    /// The input's height and width
    #[arg(long, default_value_t = 112)]
    size: usize,
    /// The taps along each axis
    #[arg(long, default_value_t = 2)]
    window: usize,
    /// [default: the window]
    #[arg(long)]
    stride: Option<usize>,
    /// On both sides
    #[arg(long, default_value_t = 0)]
    #[serde(default)]
    padding: usize,
    /// A configuration, as `bench` prints it, in place of the default; `bench` takes several
    #[arg(long = "config", value_name = "CONFIG")]
    #[serde(skip)]
    configs: Vec<Config>,
}

#[derive(Args)]
pub struct Flags {
    #[command(flatten)]
    workload: Workload,
}

impl Flags {
    pub fn workload(&self, device: &Device) -> Workload {
        let Workload { kind, batch, channels, size, window, .. } = self.workload;
        let batch = batch.unwrap_or(if device.context().is_some() { 128 } else { 1 });
        let name = format!("{kind:?}-pool-{batch}x{size}-{channels}-w{window}").to_lowercase();
        Workload { name, batch: Some(batch), ..self.workload.clone() }
    }
}

impl Workload {
    /// A suite's entry, whose `op` names the kind.
    pub fn of_entry(mut entry: serde_json::Map<String, serde_json::Value>) -> serde_json::Result<Self> {
        let kind = if entry.remove("op").is_some_and(|op| op == "max_pool2d") { "max" } else { "avg" };
        entry.insert("kind".into(), kind.into());
        serde_json::from_value(entry.into())
    }

    fn stride(&self) -> usize {
        self.stride.unwrap_or(self.window)
    }

    fn plan<T: Real>(&self, device: &Device, config: Option<Config>) -> Pool<T> {
        let sliding = Sliding::new([self.window]).stride([self.stride()]).padding([self.padding]);
        config
            .into_iter()
            .fold(Pool::new(device, self.kind.into(), sliding).channels(Channels::Last), Pool::with_config)
    }

    /// An input and an output.
    fn set<T: Real>(&self, device: &Device, stream: &Stream) -> Result<(Tensor<T, 4>, Tensor<T, 4>)> {
        let input = [self.batch.unwrap_or(1), self.size, self.size, self.channels];
        let output = self.plan::<T>(device, None).output_shape(&input)?;
        Ok((stream.alloc(input)?, stream.alloc(fixed(&output))?))
    }

    pub fn bench(&self, timer: &Timer) -> Result<Vec<Row>> {
        with_type!(self.dtype, T => self.bench_as::<T>(timer))
    }

    fn bench_as<T: Real>(&self, timer: &Timer) -> Result<Vec<Row>> {
        let (Timer { device, stream, .. }, rng) = (timer, &mut Rng::with_seed(0));
        let Self { size, window, channels, padding, .. } = *self;
        let mut sets = timer.sets(|| self.set::<T>(device, stream), |(x, _)| size_of::<T>() * x.len())?;
        ensure!(!sets[0].0.is_empty(), "the input is empty, so there is nothing to check");
        let noise = Noise::<T>::normal(1.0, rng);
        sets.iter_mut().try_for_each(|(x, _)| noise.fill(timer, x))?;
        let samples = Samples::of(sets[0].1.shape(), rng, |[n, row, column, c]| {
            let along = |place: usize| {
                let start = place * self.stride();
                start.saturating_sub(padding)..(start + window).saturating_sub(padding).min(size)
            };
            let pixels = along(row).flat_map(|y| along(column).map(move |x| y * size + x));
            let inside =
                Vec::from_iter(pixels.map(|pixel| (pixel, noise.at((n * size * size + pixel) * channels + c))));
            reference::pool(self.kind.into(), &inside, window * window).0
        });

        let run = |plan: &Pool<T>, (x, out): &mut (Tensor<T, 4>, Tensor<T, 4>)| Ok(plan.run(stream, &*x, out)?);
        let (mut rows, mut contestants) = (Vec::new(), Vec::new());
        for config in self.configs.iter().copied().map(Some).chain(self.configs.is_empty().then_some(None)) {
            let (plan, first_ms) = first_run(stream, || Ok(self.plan(device, config)), |plan| run(plan, &mut sets[0]))?;
            let (config, contestant) =
                (plan.config(&sets[0].0)?.to_string(), timer.capture(&mut sets, |set| run(&plan, set))?);
            let error = samples.check(timer, &contestant, &mut sets[0].1).with_context(|| config.clone())?;
            contestants.push(contestant);
            rows.push(Row { name: self.name.clone(), config, error, first_ms, ..Row::default() });
        }

        // The copy reads half of the elements that the pooling moves, and writes the other half.
        let moved = sets[0].0.len() + sets[0].1.len();
        if device.context().is_some() {
            let pair = || {
                let mut from = stream.alloc::<T, 1>([moved / 2])?;
                noise.fill(timer, &mut from)?;
                Ok((from, stream.alloc::<T, 1>([moved / 2])?))
            };
            let (copy, mut pairs) =
                (Map::<Val<T>, Val<T>>::cast(device), timer.sets(pair, |_| size_of::<T>() * moved / 2)?);
            contestants.push(timer.capture(&mut pairs, |(from, to)| Ok(copy.run(stream, &*from, to)?))?);
        }
        let times = timer.medians(&contestants)?;
        let (rate, copy) = (Rate::Bytes(moved * size_of::<T>()), times.get(rows.len()).map(|&us| ("copy".into(), us)));
        Ok(rows.into_iter().zip(times).map(|(row, us)| row.timed(us, rate, copy.clone())).collect())
    }

    /// Gives it the tuner's candidates as its configurations, and says what the tuning file calls it.
    pub fn enlist(&mut self, device: &Device) -> Result<String> {
        with_type!(self.dtype, T => {
            let (plan, (x, _)) = (self.plan::<T>(device, None), self.set::<T>(device, &device.stream()?)?);
            self.configs.splice(0..0, plan.candidates(&x)?);
            Ok(plan.problem_name(&x)?)
        })
    }

    /// The kernel of one run, on a device that has compiled no others.
    pub fn trace(&self, device: &Device) -> Result<Vec<ir::Kernel>> {
        let stream = &device.stream()?;
        with_type!(self.dtype, T => {
            let (x, mut out) = self.set::<T>(device, stream)?;
            warm(stream, || self.plan(device, self.configs.first().copied()).run(stream, &x, &mut out))?;
        });
        Ok(device.compiled_kernels().iter().map(|kernel| kernel.ir().clone()).collect())
    }
}
