//! The flags that choose a device, and progress on a terminal.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use clap::Args;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use warploom::Device;
use warploom::lang::Target;
use warploom::ops::tuning::TuningFile;

#[derive(Args)]
#[command(next_help_heading = "Common options")]
pub struct DeviceOptions {
    /// gpu, gpu:N or sim [default: the best there is]
    #[arg(long, global = true, value_parser = parse_choice)]
    device: Option<Choice>,
    /// The instruction set, such as sm_80 or sm_90a [default: the device's best]
    #[arg(long, global = true)]
    target: Option<Target>,
    /// Run on the simulator, looking for races, missing waits and uninitialised reads
    #[arg(long, global = true)]
    check: bool,
}

#[derive(Clone, Copy)]
enum Choice {
    Gpu(usize),
    Simulator,
}

fn parse_choice(text: &str) -> Result<Choice, &'static str> {
    match text {
        "sim" => Ok(Choice::Simulator),
        "gpu" => Ok(Choice::Gpu(0)),
        _ => text
            .strip_prefix("gpu:")
            .and_then(|ordinal| ordinal.parse().ok())
            .map(Choice::Gpu)
            .ok_or("expected gpu, gpu:N or sim"),
    }
}

impl DeviceOptions {
    fn choose(&self, choice: Option<Choice>) -> Result<Device> {
        let device = match (choice, self.check) {
            (Some(Choice::Gpu(_)), true) => bail!("--check is the simulator's, and --device asks for a GPU"),
            (Some(Choice::Gpu(ordinal)), false) => {
                Device::gpu(ordinal).with_context(|| format!("--device gpu:{ordinal}"))?
            }
            (_, true) => Device::checked_simulator(),
            (Some(Choice::Simulator), false) => Device::simulator(),
            (None, false) => Device::best()?,
        };
        Ok(device.with_target(self.target.unwrap_or(device.target()))?)
    }

    /// The device to run on, which it names on standard error.
    pub fn open(&self) -> Result<Device> {
        let device = self.choose(self.device)?;
        let is_fallback = self.device.is_none() && !self.check && device.context().is_none();
        eprintln!(
            "device: {device}{}",
            if is_fallback { ", as there is no GPU; `warploom doctor` says why" } else { "" }
        );
        if let Err(error) = TuningFile::default().read(&device) {
            eprintln!("warning: {error}, so it is ignored");
        }
        Ok(device)
    }

    /// A device to trace for. A target that is asked for needs no GPU that has it.
    pub fn for_tracing(&self) -> Result<Device> {
        self.choose(self.device.or(self.target.map(|_| Choice::Simulator)))
    }
}

/// A bar of so many steps, which shows only on a terminal and leaves nothing behind.
pub fn progress(steps: usize) -> ProgressBar {
    let style =
        ProgressStyle::with_template("{spinner} {bar:30} {pos}/{len} {elapsed} {msg}").expect("the template is valid");
    let bar = ProgressBar::new(steps as u64).with_style(style).with_finish(ProgressFinish::AndClear);
    bar.enable_steady_tick(Duration::from_millis(200));
    bar
}
