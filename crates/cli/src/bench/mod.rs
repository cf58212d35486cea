//! `warploom bench`: its flags, suites and report.

mod check;
mod noise;
mod suite;
mod timer;

use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Context, Result, bail, ensure};
pub use check::Samples;
use clap::Args;
use comfy_table::{CellAlignment, Table, presets};
pub use noise::Noise;
use serde::Serialize;
use serde_json::json;
pub use suite::{Operator, Workload};
pub use timer::{Contestant, Timer};
use warploom::Stream;

use crate::Report;
use crate::device::{DeviceOptions, progress};

#[derive(Args)]
#[command(arg_required_else_help = true)]
pub struct Options {
    #[command(flatten)]
    selection: Selection,
    /// Take fewer rounds, with shorter pauses: for a first look at many configurations
    #[arg(long, global = true)]
    quick: bool,
}

/// The workloads to measure.
#[derive(Args)]
pub struct Selection {
    #[command(subcommand)]
    operator: Option<Operator>,
    /// A JSON list of workloads, such as bench/workloads.json
    #[arg(long, value_name = "FILE")]
    suite: Option<PathBuf>,
    /// Only the suite's workloads whose names contain this; it may be repeated
    #[arg(long, value_name = "TEXT", requires = "suite")]
    filter: Vec<String>,
}

/// One checked and timed kernel.
#[derive(Default, Serialize)]
pub struct Row {
    pub name: String,
    pub config: String,
    /// Relative to the `f64` reference.
    pub error: f64,
    /// The baseline's, on the same inputs.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub baseline_error: Option<f64>,
    /// From a new plan to its first result: tracing, compiling and one run.
    pub first_ms: f64,
    pub us: f64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tflops: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub gb_s: Option<f64>,
    #[serde(flatten)]
    pub comparison: Option<Comparison>,
}

#[derive(Serialize)]
pub struct Comparison {
    baseline: String,
    baseline_us: f64,
    speedup: f64,
}

/// The work of one run.
#[derive(Clone, Copy)]
pub enum Rate {
    Operations(f64),
    Bytes(usize),
}

impl Row {
    /// The row with its time, and its baseline's name and time.
    pub fn timed(self, us: f64, rate: Rate, baseline: Option<(String, f64)>) -> Self {
        let comparison =
            baseline.map(|(baseline, baseline_us)| Comparison { baseline, baseline_us, speedup: baseline_us / us });
        match rate {
            Rate::Operations(count) => Self { us, tflops: Some(count / us / 1e6), comparison, ..self },
            Rate::Bytes(count) => Self { us, gb_s: Some(count as f64 / us / 1e3), comparison, ..self },
        }
    }
}

/// A new plan after its first run, and the milliseconds until that had ended.
pub fn first_run<P>(
    stream: &Stream,
    plan: impl FnOnce() -> Result<P>,
    run: impl FnOnce(&P) -> Result<()>,
) -> Result<(P, f64)> {
    let (start, plan) = (Instant::now(), plan()?);
    run(&plan)?;
    stream.synchronize()?;
    Ok((plan, 1e3 * start.elapsed().as_secs_f64()))
}

impl Options {
    pub fn run(self, device: &DeviceOptions) -> Result<(Report, Result<()>)> {
        self.selection.measure(device, self.quick, |workload, timer| workload.bench(timer))
    }
}

impl Selection {
    /// The rows that `measure` gives, up to the first workload that fails, and how that did.
    pub fn measure(
        self,
        device: &DeviceOptions,
        is_quick: bool,
        mut measure: impl FnMut(&mut Workload, &Timer) -> Result<Vec<Row>>,
    ) -> Result<(Report, Result<()>)> {
        let suite = self
            .suite
            .as_ref()
            .map(|path| suite::read(path, &self.filter).with_context(|| format!("--suite {}", path.display())));
        let (suite, device) = (suite.transpose()?, device.open()?);
        let (mut workloads, skipped) = match (self.operator, suite) {
            (Some(operator), None) => (vec![operator.workload(&device)], Vec::new()),
            (None, Some(suite)) => suite,
            _ => bail!("give an operator or --suite, and not both"),
        };
        skipped.iter().for_each(|reason| eprintln!("skipped {reason}"));
        ensure!(
            !workloads.is_empty(),
            "no workload that can run {}",
            if self.filter.is_empty() { "is in the suite" } else { "matches --filter" }
        );
        let (timer, bar, mut rows) = (Timer::new(device.clone(), is_quick)?, progress(workloads.len()), Vec::new());
        let outcome = bar.wrap_iter(workloads.iter_mut()).try_for_each(|workload| {
            bar.set_message(workload.name().to_owned());
            measure(workload, &timer).map(|measured| rows.extend(measured))
        });
        let outcome = if rows.is_empty() { Ok(outcome?) } else { outcome };
        Ok((
            Report {
                text: table(&rows),
                json: json!({ "device": device.to_string(), "rows": rows, "skipped": skipped }),
            },
            outcome,
        ))
    }
}

fn table(rows: &[Row]) -> String {
    let header = ["name", "config", "error", "first ms", "µs", "rate", "baseline", "its µs", "speedup"];
    let columns = if rows.iter().any(|row| row.comparison.is_some()) { header.len() } else { 6 };
    let mut table = Table::new();
    table.load_preset(presets::NOTHING).set_header(&header[..columns]);
    for Row { name, config, error, baseline_error, first_ms, us, tflops, gb_s, comparison } in rows {
        let rates = [(tflops, "TFLOP/s"), (gb_s, "GB/s")]
            .into_iter()
            .filter_map(|(rate, unit)| rate.map(|rate| format!("{rate:.*} {unit}", if rate < 10.0 { 3 } else { 0 })));
        let own = [
            name.clone(),
            config.clone(),
            baseline_error.map_or(format!("{error:.1e}"), |theirs| format!("{error:.1e} (its {theirs:.1e})")),
            format!("{first_ms:.0}"),
            format!("{us:.1}"),
            rates.collect(),
        ];
        let theirs = comparison
            .iter()
            .flat_map(|it| [it.baseline.clone(), format!("{:.1}", it.baseline_us), format!("{:.3}", it.speedup)]);
        table.add_row(own.into_iter().chain(theirs));
    }
    table.column_iter_mut().skip(2).for_each(|column| column.set_cell_alignment(CellAlignment::Right));
    table.trim_fmt()
}
