//! `warploom bench`: which workloads are measured, and how.

mod baseline;
mod check;
mod data;
mod entrant;
mod inputs;
mod measure;
mod random;
mod report;
mod samples;
mod selection;
mod self_test;
mod suite;
mod summary;
mod timer;

use anyhow::Result;
pub use baseline::{Baseline, Rival, Vendor};
pub use check::unwritten;
use clap::Args;
pub use data::Data;
pub use entrant::Entrant;
use inputs::Inputs;
pub use inputs::Values;
pub use measure::measure;
pub use report::{Results, Row};
pub use samples::{Samples, exactly, near, near_in};
pub use selection::Selection;
pub use self_test::self_test;
use serde_json::json;
use summary::Summary;
pub use timer::Timer;

use crate::device::DeviceOptions;
use crate::workload::Workload;
use crate::{Report, parallel, terminal};

/// How many workloads are compiled and given their references together, on all cores. Nothing is
/// timed meanwhile.
const BATCH: usize = 256;

#[derive(Args)]
#[command(arg_required_else_help = true)]
pub struct Options {
    #[command(flatten)]
    selection: Selection,
    /// Take fewer rounds, with shorter pauses: for a first look at many configurations
    #[arg(long, global = true)]
    quick: bool,
    /// Run on the same tensors each time, so that those which fit stay in the L2 cache
    #[arg(long, global = true)]
    cached: bool,
    /// What each is timed beside [default: best, and with --random a copy]
    #[arg(long, global = true)]
    baseline: Option<Rival>,
    /// Print the names of the workloads, and run none
    #[arg(long)]
    list: bool,
}

impl Options {
    pub fn run(self, device: &DeviceOptions) -> Result<(Report, Result<()>)> {
        let is_random = self.selection.is_random();
        let default = if is_random { Rival::Copy } else { Rival::Best };
        let rival = self.baseline.unwrap_or(default);
        let (device, workloads) = self.selection.open(device)?;
        if self.list {
            return Ok((names(&workloads), Ok(())));
        }

        let timer = Timer::new(device.clone(), self.quick)?;
        let timer = if self.cached { timer.cached() } else { timer };
        let results = measure_all(&timer, &workloads, rival);
        let summary = Summary::of(&results.rows).filter(|_| is_random);
        let (mut report, outcome) = results.report(&device)?;
        if let Some(summary) = summary {
            report.text += &format!("\n\n{summary}");
            report.json["summary"] = json!(summary);
        }
        Ok((report, outcome))
    }
}

fn measure_all(timer: &Timer, workloads: &[Workload], rival: Rival) -> Results {
    let mut results = Results::new(workloads.len());
    for batch in workloads.chunks(BATCH) {
        let prepare = |index: usize| {
            report::guarded(|| {
                let workload = &batch[index];
                let entrants = Entrant::all(workload, &timer.device)?;
                Ok((
                    entrants,
                    Inputs::new(&*workload.problem, workload.tensors()?)?,
                ))
            })
        };
        let prepared = terminal::explaining("compiling, and computing the references", || {
            parallel::map(batch.len(), &prepare)
        });
        for (workload, prepared) in batch.iter().zip(prepared) {
            results.record(workload, || {
                let (entrants, inputs) = prepared?;
                let data = Data::of(&*workload.problem, inputs, timer)?;
                measure(workload, entrants, timer, data, rival)
            });
        }
    }
    results
}

fn names(workloads: &[Workload]) -> Report {
    let names = Vec::from_iter(workloads.iter().map(|workload| &*workload.name));
    Report {
        text: names.join("\n"),
        json: json!({ "names": names }),
    }
}
