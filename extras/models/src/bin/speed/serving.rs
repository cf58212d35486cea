//! Times an engine's steps by the host's clock, with their copies and their sampling.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use clap::ValueEnum;
use warploom::Device;
use warploom_models::checkpoint::{Checkpoint, Format};
use warploom_models::llama::{Llama, Options, Preset};
use warploom_models::serving::{Engine, Limits, Request, Sampler};

/// The steps of one round of decoding.
const STEPS: usize = 2;
/// The steps before the first round, in which the last graph is captured.
const SETTLING: usize = 4;

#[derive(clap::Args)]
#[group(id = "serving")]
pub struct Arguments {
    /// The formats of the layers' weights: bf16, gptq, awq, int4, fp8, or one of GGUF's
    #[arg(long, value_delimiter = ',', default_value = "bf16")]
    format: Vec<Format>,
    /// The numbers of texts that decode together
    #[arg(long, value_delimiter = ',', default_value = "1")]
    batch: Vec<usize>,
    /// The numbers of tokens that each has at first
    #[arg(long, value_delimiter = ',', default_value = "128")]
    context: Vec<usize>,
    /// Also times prompts of these lengths, up to their first new token
    #[arg(long, value_delimiter = ',')]
    prefill: Vec<usize>,
    /// First times the warming of an engine for so many texts of 4,096 tokens
    #[arg(long, value_name = "TEXTS")]
    warm: Option<usize>,
    /// Gives each text the bits that it has alone
    #[arg(long)]
    batch_invariant: bool,
}

pub fn time(preset: Preset, arguments: &Arguments, rounds: usize) -> Result<()> {
    let device = Device::gpu(0)?;
    let name = preset.to_possible_value().unwrap_or_default();
    for &format in &arguments.format {
        let checkpoint = Checkpoint::seeded(preset.config(), format, 0)?;
        let options = Options {
            batch_invariant: arguments.batch_invariant,
            ..Options::default()
        };
        let start = Instant::now();
        let model = Llama::load(&device, &checkpoint, options, || ())?;
        println!(
            "{} in {} on {device}, loaded in {:.1?}",
            name.get_name(),
            format.name(),
            start.elapsed()
        );
        if let Some(texts) = arguments.warm {
            warm(&model, texts)?;
        }
        for &context in &arguments.context {
            for &batch in &arguments.batch {
                let time = decode(&model, batch, context, rounds)?;
                let rate = batch as f64 / time.as_secs_f64();
                println!("  decode {batch} × {context}: {time:.3?}, {rate:.0} tokens/s");
            }
        }
        for &tokens in &arguments.prefill {
            let time = prefill(&model, tokens, rounds)?;
            let rate = tokens as f64 / time.as_secs_f64();
            println!("  prefill {tokens}: {time:.2?}, {rate:.0} tokens/s");
        }
    }
    Ok(())
}

fn request(model: &Llama, prompt: usize, tokens: usize) -> Request {
    let token = |_| fastrand::u32(..model.config().vocabulary as u32);
    Request {
        prompt: (0..prompt).map(token).collect(),
        tokens,
        stop_tokens: Vec::new(),
        sampler: Sampler::chat(fastrand::u64(..)),
    }
}

fn median(rounds: usize, mut round: impl FnMut() -> Result<()>) -> Result<Duration> {
    let mut times = Vec::new();
    for _ in 0..rounds {
        let start = Instant::now();
        round()?;
        times.push(start.elapsed());
    }
    times.sort();
    Ok(times[rounds / 2])
}

fn warm(model: &Llama, texts: usize) -> Result<()> {
    let kernels = || model.device().compiled_kernels().len();
    let before = kernels();
    let start = Instant::now();
    let limits = Limits {
        cache_tokens: 32_768,
        ..Limits::new(texts, 4096)
    };
    Engine::new(model, limits)?.warm()?;
    let compiled = kernels() - before;
    println!("  warm: {:.2?}, {compiled} kernels", start.elapsed());
    Ok(())
}

fn decode(model: &Llama, batch: usize, context: usize, rounds: usize) -> Result<Duration> {
    // The first texts already decode while the last prompts are read.
    let step_tokens = context.saturating_mul(batch).min(8192).max(2 * batch);
    let joining = (batch * context).div_ceil(step_tokens - batch);
    let tokens = joining + SETTLING + rounds * STEPS + 2;
    let limits = Limits {
        step_tokens,
        ..Limits::new(batch, context.saturating_add(tokens))
    };
    let mut engine = Engine::new(model, limits)?;
    for _ in 0..batch {
        engine.add(request(model, context, tokens))?;
    }
    for _ in 0..joining + SETTLING {
        engine.step()?;
    }
    let mut drawn = Vec::new();
    let time = median(rounds, || {
        (0..STEPS).try_for_each(|_| engine.step().map(|tokens| drawn.extend(tokens)))
    })?;
    ensure!(
        drawn.len() == rounds * STEPS * batch,
        "some texts were not decoding"
    );
    ensure!(
        drawn.iter().any(|token| token.id != 0),
        "the logits are not numbers"
    );
    Ok(time / STEPS as u32)
}

fn prefill(model: &Llama, tokens: usize, rounds: usize) -> Result<Duration> {
    let mut engine = Engine::new(model, Limits::new(1, tokens.saturating_add(1)))?;
    let request = request(model, tokens, 1);
    let mut read = || {
        engine.add(request.clone())?;
        while !engine.is_idle() {
            engine.step()?;
        }
        Ok(())
    };
    read()?;
    median(rounds, read)
}
