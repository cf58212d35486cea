//! `warploom bench attention`: checks attention, then times it beside cuDNN.

use std::str::FromStr;
use std::time::Instant;

use anyhow::{Context, Result};
use rayon::prelude::*;
use warploom::lang::ir;
use warploom::ops::attention::{Backward, BackwardConfig, Config, Plan};
use warploom::ops::warm;
use warploom::prelude::{Device, Distribution, Float, Half, Stream, bf16, e4m3, f16};

use super::baseline::{self, Baseline};
use super::data::{Answers, Data, Set};
use super::workload::Direction;
use super::{Dtype, Workload};
use crate::bench::{Rate, Row, Timer};

/// One way to run a workload.
trait Entrant<T, C>: Sized + Send + Sync {
    /// Those that the workload asks for, with the name and the configuration of each.
    fn all(workload: &Workload, device: &Device, set: &Set<T, C>) -> Result<Vec<(Self, Row)>>;

    /// What the tuning file calls the workload.
    fn problem_name(workload: &Workload, device: &Device, set: &Set<T, C>) -> warploom::Result<String>;

    fn run(&self, stream: &Stream, set: &mut Set<T, C>) -> warploom::Result<()>;
}

impl Workload {
    fn backward<T: Half>(&self, device: &Device, in_any_order: bool) -> warploom::Result<Backward<T>> {
        self.attention().backward(device).map(|plan| if in_any_order { plan.in_any_order() } else { plan })
    }

    /// The configurations that it names: none for the default.
    fn chosen<K: FromStr<Err = warploom::Error>>(&self, all: impl Fn() -> warploom::Result<Vec<K>>) -> Result<Vec<K>> {
        let named = self.configs.iter().map(|name| if name == "all" { all() } else { Ok(vec![name.parse()?]) });
        Ok(named.collect::<warploom::Result<Vec<_>>>()?.into_iter().flatten().collect())
    }
}

impl<T: Half, C: Float> Entrant<T, C> for Plan<T> {
    fn all(workload: &Workload, device: &Device, set: &Set<T, C>) -> Result<Vec<(Self, Row)>> {
        let (new, batch) = (|| workload.attention().build(device), set.inputs.batch()?);
        let mut configs = workload.chosen::<Config>(|| new()?.candidates(&batch))?;
        if configs.is_empty() {
            configs.push(new()?.config(&batch)?);
        }
        let entrant = |config| {
            let plan = new()?.with_config(config);
            let config = plan.config(&batch)?.to_string();
            Ok((plan, Row { name: workload.name.clone(), config, ..Row::default() }))
        };
        configs.into_iter().map(entrant).collect()
    }

    fn problem_name(workload: &Workload, device: &Device, set: &Set<T, C>) -> warploom::Result<String> {
        workload.attention().build(device)?.problem_name(&set.inputs.batch()?)
    }

    fn run(&self, stream: &Stream, set: &mut Set<T, C>) -> warploom::Result<()> {
        self.run(stream, set.inputs.batch()?, (), &mut set.out)
    }
}

impl<T: Half> Entrant<T, T> for Backward<T> {
    fn all(workload: &Workload, device: &Device, set: &Set<T, T>) -> Result<Vec<(Self, Row)>> {
        let (asked, batch) = (|| workload.backward(device, workload.any_order), set.inputs.batch()?);
        let any = || workload.backward(device, true);
        let mut configs = workload.chosen::<BackwardConfig>(|| asked()?.candidates(&batch))?;
        if configs.is_empty() {
            configs.push(asked()?.config(&batch)?);
            configs.extend(any()?.candidates(&batch)?.into_iter().find(|config| config.queries.is_none()));
            configs.dedup();
        }
        let entrant = |config: BackwardConfig| {
            let (plan, suffix) = (any()?.with_config(config), if config.queries.is_some() { "" } else { "-any-order" });
            let config = plan.config(&batch)?.to_string();
            Ok((plan, Row { name: format!("{}{suffix}", workload.name), config, ..Row::default() }))
        };
        configs.into_iter().map(entrant).collect()
    }

    fn problem_name(workload: &Workload, device: &Device, set: &Set<T, T>) -> warploom::Result<String> {
        workload.backward(device, workload.any_order)?.problem_name(&set.inputs.batch()?)
    }

    fn run(&self, stream: &Stream, set: &mut Set<T, T>) -> warploom::Result<()> {
        let (inputs, saved, gradients) = set.backward();
        self.run(stream, inputs.batch()?, (), saved, gradients)
    }
}

/// Calls a method with the workload's types, and its kind of plan.
macro_rules! dispatch {
    ($workload:ident.$method:ident($($argument:expr),*), $with:expr, $without:expr) => {
        match $workload.dtype {
            Dtype::Bf16 => dispatch!(@as bf16, $workload.$method($($argument),*), $with, $without),
            Dtype::F16 => dispatch!(@as f16, $workload.$method($($argument),*), $with, $without),
        }
    };
    (@as $t:ty, $workload:ident.$method:ident($($argument:expr),*), $with:expr, $without:expr) => {
        match ($workload.direction, $workload.fp8_cache) {
            (Direction::Backward, _) => $workload.$method::<$t, $t, Backward<$t>>($($argument,)* $with),
            (Direction::Forward, false) => $workload.$method::<$t, $t, Plan<$t>>($($argument,)* $with),
            (Direction::Forward, true) => $workload.$method::<$t, e4m3, Plan<$t>>($($argument,)* $without),
        }
    };
}

type Prepare<T, C> = fn(&Workload, &Timer, &mut [Set<T, C>], &Answers) -> Result<Option<Baseline>>;

impl Workload {
    /// One row for each configuration, or for the default.
    pub fn bench(&self, timer: &Timer) -> Result<Vec<Row>> {
        self.check()?;
        dispatch!(self.bench_as(timer), baseline::prepare, |_, _, _, _| Ok(None))
    }

    /// Gives it the tuner's candidates as its configurations, and says what the tuning file calls it.
    pub fn enlist(&mut self, device: &Device) -> Result<String> {
        self.check()?;
        self.configs.insert(0, "all".into());
        dispatch!(self.name_as(device), (), ())
    }

    fn name_as<T: Half, C: Float, E: Entrant<T, C>>(&self, device: &Device, (): ()) -> Result<String> {
        Ok(E::problem_name(self, device, &Set::new(self, &device.stream()?, &self.pages())?)?)
    }

    /// The kernels of one run. The device is a simulator, whose memory costs nothing until it is touched.
    pub fn trace(&self, device: &Device) -> Result<Vec<ir::Kernel>> {
        self.check()?;
        dispatch!(self.trace_as(device), (), ())?;
        let mut kernels = Vec::from_iter(device.compiled_kernels().iter().map(|kernel| kernel.ir().clone()));
        // The longest does the operator's own work, and comes last.
        kernels.sort_by_key(|kernel| kernel.locals.len());
        Ok(kernels)
    }

    /// Who holds each score of a block's tile. The device is a simulator.
    pub fn distribution(&self, device: &Device) -> Result<Distribution> {
        self.check()?;
        let config = dispatch!(self.trace_as(device), (), ())?;
        Ok(config.parse::<BackwardConfig>()?.keys.distribution(device.target())?)
    }

    /// Compiles the first configuration's kernels, and gives its text.
    fn trace_as<T: Half, C: Float, E: Entrant<T, C>>(&self, device: &Device, (): ()) -> Result<String> {
        let stream = &device.stream()?;
        let mut set = Set::new(self, stream, &self.pages())?;
        let (entrant, row) = E::all(self, device, &set)?.swap_remove(0);
        warm(stream, || entrant.run(stream, &mut set))?;
        Ok(row.config)
    }

    fn bench_as<T: Half, C: Float, E: Entrant<T, C>>(
        &self,
        timer: &Timer,
        baseline: Prepare<T, C>,
    ) -> Result<Vec<Row>> {
        let Timer { device, stream, .. } = timer;
        // What a plan refuses is refused before any data is made.
        self.attention::<T>().build(device)?;
        let mut data = Data::<T, C>::new(self, timer)?;
        let mut entrants = E::all(self, device, &data.sets[0])?;

        // Each compiles its kernels in a thread of its own, for tensors of its own that are never used.
        let small = Self { batch: 1, ..self.clone() };
        entrants.par_iter_mut().try_for_each(|(entrant, row)| {
            let (start, stream) = (Instant::now(), &device.stream()?);
            let mut set = Set::new(&small, stream, &small.pages())?;
            warm(stream, || entrant.run(stream, &mut set)).with_context(|| row.config.clone())?;
            row.first_ms = 1e3 * start.elapsed().as_secs_f64();
            anyhow::Ok(())
        })?;

        let (mut answers, mut contestants) = (data.answers(stream, true)?, Vec::new());
        for (entrant, row) in &mut entrants {
            entrant.run(stream, &mut data.sets[0])?;
            let contestant = timer.capture(&mut data.sets, |set| Ok(entrant.run(stream, set)?))?;
            row.error = answers.check(timer, &contestant, &mut data.sets[0]).with_context(|| row.config.clone())?;
            contestants.push(contestant);
        }
        if self.page.is_some() {
            answers = data.answers(stream, false)?;
        }
        let baseline = baseline(self, timer, &mut data.sets, &answers)?;
        contestants.extend(baseline.iter().flat_map(|baseline| baseline.finalists.iter().cloned()));

        let times = timer.medians(&contestants)?;
        let (baseline_error, theirs) = (baseline.as_ref().map(|baseline| baseline.error), &times[entrants.len()..]);
        let baseline = baseline.map(|baseline| (baseline.name, theirs.iter().copied().fold(f64::INFINITY, f64::min)));
        // With few queries for each key, it is the cache's bytes that take the time.
        let rate = match self.q_len * self.heads <= 64 * self.kv_heads {
            true => Rate::Bytes(2 * size_of::<C>() * data.sets[0].inputs.k.len()),
            false => Rate::Operations(self.operations()),
        };
        let rows = entrants.into_iter().map(|(_, row)| Row { baseline_error, ..row });
        Ok(rows.zip(times).map(|(row, us)| row.timed(us, rate, baseline.clone())).collect())
    }
}
