//! Decodes for a long time, and fails if memory grows or a text changes.

mod arrivals;
mod threads;

use std::num::NonZeroUsize;

use anyhow::{Context, Result, ensure};
use clap::Parser;
use warploom::Device;
use warploom_models::checkpoint::Format;
use warploom_models::llama::Preset;

const MIB: f64 = (1 << 20) as f64;
/// The bytes that memory may gain. Over 100,000 steps it is 42 for each.
const SLACK: usize = 4 << 20;

/// Decodes on a GPU with seeded weights, and fails if memory grows or a text changes
#[derive(Parser)]
struct Arguments {
    /// Serves texts that arrive at random, in place of decoding with GPT-2 from many threads
    model: Option<Preset>,
    /// The steps after a warm-up, of all threads together
    #[arg(long, default_value_t = 100_000)]
    steps: usize,
    #[arg(long, default_value = "8", conflicts_with = "model")]
    threads: NonZeroUsize,
    /// So many layers, in place of the model's own
    #[arg(long)]
    layers: Option<usize>,
    /// The format of the layers' weights
    #[arg(long, default_value = "bf16", requires = "model")]
    format: Format,
    /// Gives each text the bits that it has alone, and checks that
    #[arg(long, requires = "model")]
    batch_invariant: bool,
}

/// The bytes that the process has resident, that its live tensors take, and that the whole GPU has
/// in use.
#[derive(Clone, Copy)]
struct Memory([usize; 3]);

impl Memory {
    fn of(device: &Device) -> Result<Self> {
        let host =
            memory_stats::memory_stats().context("this system does not tell a process's memory")?;
        let context = device.context().context("it needs a GPU")?;
        context.synchronize()?;
        Ok(Self([
            host.physical_mem,
            context.pool_usage()?.used,
            context.device().total_memory - context.free_memory()?,
        ]))
    }

    fn report(self, step: usize) {
        let [host, tensors, gpu] = self.0.map(|bytes| bytes as f64 / MIB);
        println!("{step:>7} steps: host {host:.1} MiB, tensors {tensors:.1} MiB, GPU {gpu:.1} MiB");
    }

    fn check_since(self, first: Self) -> Result<()> {
        let is_flat = std::iter::zip(self.0, first.0).all(|(last, first)| last <= first + SLACK);
        ensure!(is_flat, "memory grew");
        Ok(())
    }
}

fn main() -> Result<()> {
    let arguments = Arguments::parse();
    let device = &Device::gpu(0)?;
    match arguments.model {
        Some(preset) => arrivals::soak(device, preset, &arguments),
        None => threads::soak(
            device,
            arguments.steps,
            arguments.threads.get(),
            arguments.layers,
        ),
    }
}
