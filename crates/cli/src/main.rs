//! The `warploom` command: runs, times and inspects Warploom's operators.

mod attention;
mod bench;
mod conv;
mod device;
mod doctor;
mod files;
mod gemm;
mod inspect;
mod pool;
mod rows;
mod tune;

use std::io::{ErrorKind, Write};
use std::process::ExitCode;

use anyhow::Result;
use clap::{Parser, Subcommand};
use warploom::ops::norm::Norm;

use crate::device::DeviceOptions;

/// Runs, times and inspects Warploom's operators, on a GPU or on the CPU simulator.
#[derive(Parser)]
#[command(name = "warploom", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    device: DeviceOptions,
    /// Print one JSON object in place of text
    #[arg(long, global = true)]
    json: bool,
}

#[derive(Subcommand)]
enum Command {
    /// List the driver, the GPUs and NVIDIA's libraries, or why each is missing
    Doctor,
    /// Run an operator on tensors from files
    #[command(subcommand)]
    Run(Run),
    /// Check an operator, then time it beside NVIDIA's library
    Bench(bench::Options),
    /// Check and time an operator's configurations, and save the best for later plans
    Tune(tune::Options),
    /// Print an operator's kernels, with no GPU needed
    Inspect(inspect::Options),
}

#[derive(Subcommand)]
enum Run {
    /// activation(A · B + bias) + residual
    Gemm(gemm::Run),
    /// softmax(scale · q·kᵀ) · v
    Attention(attention::Run),
    /// activation(x ∗ weight + bias), over one to three axes
    Conv(conv::Run),
    /// Max or average pooling, over one to three axes
    Pool(pool::Run),
    /// Softmax along an axis
    Softmax(rows::Softmax),
    /// Layer norm over the last axis
    LayerNorm(rows::Normalize),
    /// RMS norm over the last axis
    RmsNorm(rows::Normalize),
    /// A reduction over some axes
    Reduce(rows::Reduce),
}

/// What a command has to say, in both forms.
struct Report {
    text: String,
    json: serde_json::Value,
}

impl Report {
    fn print(self, json: bool) -> Result<()> {
        let text = if json { serde_json::to_string_pretty(&self.json)? } else { self.text };
        match writeln!(std::io::stdout(), "{}", text.trim_end()) {
            Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
            outcome => Ok(outcome?),
        }
    }
}

fn execute(Cli { command, device, json }: Cli) -> Result<()> {
    // What was measured before a failure is still worth having.
    let partly = |(report, outcome): (Report, Result<()>)| report.print(json).and(outcome);
    let report = match command {
        Command::Doctor => doctor::report(),
        Command::Run(Run::Gemm(options)) => options.run(&device)?,
        Command::Run(Run::Attention(options)) => options.run(&device)?,
        Command::Run(Run::Conv(options)) => options.run(&device)?,
        Command::Run(Run::Pool(options)) => options.run(&device)?,
        Command::Run(Run::Softmax(options)) => options.run(&device)?,
        Command::Run(Run::LayerNorm(options)) => options.run(Norm::layer(), &device)?,
        Command::Run(Run::RmsNorm(options)) => options.run(Norm::rms(), &device)?,
        Command::Run(Run::Reduce(options)) => options.run(&device)?,
        Command::Bench(options) => return partly(options.run(&device)?),
        Command::Tune(options) => return partly(options.run(&device)?),
        Command::Inspect(options) => options.run(&device)?,
    };
    report.print(json)
}

fn main() -> ExitCode {
    execute(Cli::parse()).map_or_else(
        |error| {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}
