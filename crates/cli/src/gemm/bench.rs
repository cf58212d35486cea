//! `warploom bench gemm`: checks a GEMM, then times it beside cuBLASLt.

use anyhow::{Context, Result};
use rayon::prelude::*;
use warploom::ops::gemm::Config;
use warploom::prelude::{Device, Element};

use super::Workload;
use super::baseline::Baselined;
use super::data::{Inputs, Set};
use super::plans::{Boxed, Described, Planned};
use crate::bench::{Rate, Row, Timer, first_run};

/// A workload's way to a plan, whatever its types.
pub(super) trait Subject {
    fn describe(&self, workload: &Workload, device: &Device, config: Option<Config>) -> Result<Box<dyn Described>>;
    fn bench(&self, workload: &Workload, timer: &Timer) -> Result<Vec<Row>>;
}

pub(super) struct Typed<A, B, O>(pub Build<A, B, O>);

type Build<A, B, O> = fn(&Workload, &Device, Option<Config>) -> Boxed<A, B, O>;

impl<A: Baselined, B: Element, O: Element> Subject for Typed<A, B, O> {
    fn describe(&self, workload: &Workload, device: &Device, config: Option<Config>) -> Result<Box<dyn Described>> {
        Ok(self.0(workload, device, config)?)
    }

    fn bench(&self, workload: &Workload, timer: &Timer) -> Result<Vec<Row>> {
        let (Timer { device, stream, .. }, build, size @ [_, m]) = (timer, self.0, workload.size());
        let configs =
            if workload.configs.is_empty() { vec![None] } else { workload.configs.iter().copied().map(Some).collect() };
        // What a plan refuses is refused before any data is made. Several kernels are compiled side by side.
        let prepare = |&config| {
            let plan = build(workload, device, config)?;
            plan.config(size)?;
            (configs.len() > 1).then(|| plan.kernels(size).map(|_| plan)).transpose()
        };
        let compiled = configs.par_iter().map(prepare).collect::<warploom::Result<Vec<_>>>()?;
        let inputs = Inputs::<A, B, O>::new(workload);
        let (mut sets, samples) = (inputs.sets(timer)?, inputs.samples());

        let (mut rows, mut contestants) = (Vec::new(), Vec::new());
        for (config, compiled) in configs.into_iter().zip(compiled) {
            let run = |plan: &dyn Planned<A, B, O>, set: &mut Set<A, B, O>| {
                let (operands, out) = set.split(workload);
                Ok(plan.run(stream, operands, out)?)
            };
            let (plan, first_ms) = first_run(
                stream,
                || Ok(compiled.map_or_else(|| build(workload, device, config), Ok)?),
                |plan| run(&**plan, &mut sets[0]),
            )?;
            let (config, contestant) =
                (plan.config(size)?.to_string(), timer.capture(&mut sets, |set| run(&*plan, set))?);
            let error = samples.check(timer, &contestant, &mut sets[0].out).with_context(|| config.clone())?;
            contestants.push(contestant);
            rows.push(Row { name: workload.name.clone(), config, error, first_ms, ..Row::default() });
        }

        let baseline = A::baseline(workload, timer, &samples)?;
        contestants.extend(baseline.iter().flat_map(|baseline| baseline.finalists.iter().cloned()));
        let times = timer.medians(&contestants)?;
        let baseline =
            baseline.map(|baseline| (baseline.name, times[rows.len()..].iter().copied().fold(f64::INFINITY, f64::min)));
        let operations = Rate::Operations(2.0 * m as f64 * workload.n as f64 * workload.k as f64);
        Ok(rows.into_iter().zip(times).map(|(row, us)| row.timed(us, operations, baseline.clone())).collect())
    }
}
