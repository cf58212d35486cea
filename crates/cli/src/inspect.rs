//! `warploom inspect`: an operator's kernels as text, or its tile as a picture.

use anyhow::{Result, bail, ensure};
use clap::{Args, ValueEnum};
use serde_json::json;
use warploom::Device;
use warploom::lang::ir::Kernel;

use crate::Report;
use crate::bench::{Operator, Workload};
use crate::device::DeviceOptions;

#[derive(Args)]
pub struct Options {
    #[command(subcommand)]
    operator: Operator,
    /// What to print
    #[arg(long, global = true, default_value = "ir")]
    emit: Emit,
}

#[derive(Clone, Copy, ValueEnum)]
enum Emit {
    /// Warploom's IR, simplified
    Ir,
    /// What the driver is given
    Ptx,
    /// An SVG of which thread and register holds each element of a block's tile
    Layout,
}

impl Options {
    pub fn run(self, device: &DeviceOptions) -> Result<Report> {
        let device = device.for_tracing()?;
        let workload = self.operator.workload(&device);
        let target = device.target().to_string();
        let text: fn(&Kernel) -> String = match self.emit {
            Emit::Ir => Kernel::to_string,
            Emit::Ptx => |kernel| warploom::ptx::lower(kernel).text,
            Emit::Layout => {
                let distribution = match &workload {
                    Workload::Gemm(workload) => workload.distribution(&device)?,
                    Workload::Attention(workload) => {
                        workload.distribution(&Device::simulator().with_target(device.target())?)?
                    }
                    _ => bail!("--emit layout is for an operator that has a tile, such as gemm"),
                };
                let svg = distribution.svg();
                let json = json!({ "target": target, "distribution": distribution.to_string(), "svg": svg });
                return Ok(Report { text: svg, json });
            }
        };
        let mut kernels = match &workload {
            Workload::Gemm(workload) => workload.trace(&device)?,
            // The simulator's memory costs nothing until it is touched.
            Workload::Attention(workload) => workload.trace(&Device::simulator().with_target(device.target())?)?,
            Workload::Conv(workload) => workload.trace(&Device::simulator().with_target(device.target())?)?,
            Workload::Pool(workload) => workload.trace(&Device::simulator().with_target(device.target())?)?,
            Workload::Rows(workload) => workload.trace(&Device::simulator().with_target(device.target())?)?,
        };
        ensure!(!kernels.is_empty(), "the output is empty, so no kernel runs");
        let all: Vec<_> = kernels.iter().map(|kernel| json!({ "name": kernel.name, "text": text(kernel) })).collect();
        // The operator's own kernel comes last. Standard output has it alone, so that it is one module for ptxas.
        let main = kernels.pop();
        for kernel in kernels {
            eprintln!("{} runs first; --json prints it too", kernel.name);
        }
        Ok(Report { text: main.iter().map(text).collect(), json: json!({ "target": target, "kernels": all }) })
    }
}
