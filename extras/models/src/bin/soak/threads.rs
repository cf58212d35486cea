//! Decodes from many threads with one GPT-2, and fails if memory grows or a text changes.

use std::time::Instant;

use anyhow::{Result, ensure};
use warploom::prelude::*;
use warploom_models::Weights;
use warploom_models::generation::Generator;
use warploom_models::gpt2::{Config, Gpt2};

use crate::Memory;
/// The tokens of one text. Each text has a new stream, cache and graph.
const TEXT: usize = 500;
/// The rounds in which pools and allocators may still grow to their working size.
const WARM_ROUNDS: usize = 3;
pub fn soak(device: &Device, steps: usize, threads: usize, layers: Option<usize>) -> Result<()> {
    let model = Gpt2::new(
        device,
        Config {
            n_layer: layers.unwrap_or(Config::SMALL.n_layer),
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
    let alone = (0..threads).map(write).collect::<Result<Vec<_>>>()?;

    let pool = rayon::ThreadPoolBuilder::new()
        .num_threads(threads)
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
        Memory::of(device)
    };
    for _ in 1..WARM_ROUNDS {
        round()?;
    }
    let first = round()?;
    first.report(0);

    let (start, each) = (Instant::now(), threads * TEXT);
    let mut last = first;
    for index in 1..=steps.div_ceil(each) {
        last = round()?;
        last.report(index * each);
    }
    println!("{threads} threads on {device} took {:.1?}", start.elapsed());
    last.check_since(first)
}
