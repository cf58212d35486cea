//! Decodes from many threads with one GPT-2, and fails if memory grows or a text changes.

use std::time::Instant;

use anyhow::{Context, Result, ensure};
use clap::Parser;
use warploom::prelude::*;
use warploom_models::Weights;
use warploom_models::generation::Generator;
use warploom_models::gpt2::{Config, Gpt2};

const MIB: f64 = (1 << 20) as f64;
/// The tokens of one text. Each text has a new stream, cache and graph.
const TEXT: usize = 500;
/// The rounds in which pools and allocators may still grow to their working size.
const WARM_ROUNDS: usize = 3;
/// What may be gained after those, in bytes. Over 100,000 steps it is 42 for each.
const SLACK: usize = 4 << 20;

/// Decodes from many threads with one GPT-2 on a GPU, and fails if memory grows or a text changes
#[derive(Parser)]
struct Arguments {
    /// The decode steps of all threads together, after a warm-up
    #[arg(long, default_value_t = 100_000)]
    steps: usize,
    #[arg(long, default_value = "8")]
    threads: std::num::NonZeroUsize,
    #[arg(long, default_value_t = Config::SMALL.n_layer)]
    layers: usize,
}

/// The bytes that the process has resident, that its live tensors take, and that the whole GPU has
/// in use.
fn memory(device: &Device) -> Result<[usize; 3]> {
    let host =
        memory_stats::memory_stats().context("this system does not tell a process's memory")?;
    let context = device.context().context("it needs a GPU")?;
    context.synchronize()?;
    Ok([
        host.physical_mem,
        context.pool_usage()?.used,
        context.device().total_memory - context.free_memory()?,
    ])
}

fn main() -> Result<()> {
    let (
        Arguments {
            steps,
            threads,
            layers,
        },
        device,
    ) = (Arguments::parse(), &Device::gpu(0)?);
    let model = Gpt2::new(
        device,
        Config {
            n_layer: layers,
            ..Config::SMALL
        },
        &Weights::Seeded(0),
    )?;
    let generator = Generator::new(device, model)?;
    let write = |thread: usize| -> Result<Vec<Vec<u32>>> {
        let prompt = vec![thread as u32; 3 + thread % 8];
        // The first token comes from the prompt's pass, and takes no step.
        Ok(generator
            .start(&device.stream()?, &[prompt], TEXT + 1)?
            .collect::<Result<_, _>>()?)
    };
    let alone = (0..threads.get()).map(write).collect::<Result<Vec<_>>>()?;

    let pool = rayon::ThreadPoolBuilder::new()
        .num_threads(threads.get())
        .build()?;
    let round = || {
        let texts = pool
            .broadcast(|thread| write(thread.index()))
            .into_iter()
            .collect::<Result<Vec<_>>>()?;
        ensure!(
            texts == alone,
            "a thread wrote another text beside the others than it did alone"
        );
        memory(device)
    };
    let mut first = [0; 3];
    for _ in 0..WARM_ROUNDS {
        first = round()?;
    }
    let report = |step: usize, bytes: [usize; 3]| {
        let [host, tensors, gpu] = bytes.map(|bytes| bytes as f64 / MIB);
        println!("{step:>7} steps: host {host:.1} MiB, tensors {tensors:.1} MiB, GPU {gpu:.1} MiB");
    };
    report(0, first);

    let (start, each) = (Instant::now(), threads.get() * TEXT);
    let mut last = first;
    for index in 1..=steps.div_ceil(each) {
        last = round()?;
        report(index * each, last);
    }
    println!("{threads} threads on {device} took {:.1?}", start.elapsed());
    ensure!(
        first
            .iter()
            .zip(last)
            .all(|(first, last)| last <= first + SLACK),
        "memory grew"
    );
    Ok(())
}
