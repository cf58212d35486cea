//! Times a whole model's forward pass on seeded weights, and how long it takes to be ready.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use warploom::Graph;
use warploom::ops::tuning::Stopwatch;
use warploom::prelude::*;
use warploom_models::Weights;
use warploom_models::bert::{self, Bert};
use warploom_models::gpt2::{self, Gpt2};
use warploom_models::resnet::{self, Architecture, ResNet};
use warploom_models::transformer::Tokens;

#[derive(Clone, Copy, ValueEnum)]
pub enum Model {
    /// 128 images of 224 × 224
    Resnet50,
    /// 32 sequences of 512 tokens
    BertBase,
    /// 8 sequences of 1,024 tokens, with all their logits
    Gpt2,
}

fn random_tokens(stream: &Stream, batch: usize, length: usize) -> Result<Tokens> {
    let sequence = |_| Vec::from_iter((0..length).map(|_| fastrand::u32(..30_000)));
    Tokens::new(stream, &Vec::from_iter((0..batch).map(sequence)), length)
}

/// Captures a forward pass and replays it once. Gives the graph and its output.
fn first_run<T>(stream: &Stream, forward: impl FnOnce() -> Result<T>) -> Result<(Graph, T)> {
    let mut output = None;
    let graph = stream.capture(|| forward().map(|made| output = Some(made)))?;
    stream.replay(&graph)?;
    stream.synchronize()?;
    Ok((graph, output.context("the capture did not run")?))
}

pub fn time(model: Model, rounds: usize) -> Result<()> {
    let start = Instant::now();
    let (device, weights) = (&Device::gpu(0)?, &Weights::Seeded(0));
    let stream = &device.stream()?;
    fastrand::seed(0);
    let opened = start.elapsed();

    let (name, loaded, graph, ready, last_row) = match model {
        Model::Resnet50 => {
            let config = resnet::Config {
                architecture: Architecture::Resnet50,
                num_classes: 1000,
            };
            let model = ResNet::new(device, config, weights, [224, 224])?;
            let pixels = Vec::from_iter(
                (0..128 * 224 * 224 * 3).map(|_| bf16::from_f32(4.0 * fastrand::f32() - 2.0)),
            );
            let (images, loaded) = (stream.upload(&pixels, [128, 224, 224, 3])?, start.elapsed());
            model.compile(128)?;
            let (graph, logits) = first_run(stream, || model.logits(stream, &images))?;
            (
                "resnet50 batch 128",
                loaded,
                graph,
                start.elapsed(),
                stream.download(logits.view().slice(0, 127..)?)?,
            )
        }
        Model::BertBase => {
            let model = Bert::new(device, bert::Config::base(), weights)?;
            let (tokens, loaded) = (random_tokens(stream, 32, 512)?, start.elapsed());
            let (graph, means) = first_run(stream, || model.embed(stream, &tokens))?;
            (
                "bert-base 32x512",
                loaded,
                graph,
                start.elapsed(),
                stream.download(means.view().slice(0, 31..)?)?,
            )
        }
        Model::Gpt2 => {
            let model = Gpt2::new(device, gpt2::Config::SMALL, weights)?;
            let (tokens, loaded) = (random_tokens(stream, 8, 1024)?, start.elapsed());
            let (graph, logits) = first_run(stream, || model.logits(stream, &tokens))?;
            let (ready, last) = (
                start.elapsed(),
                stream.download(logits.view().slice(0, 8191..)?)?,
            );
            (
                "gpt2 8x1024, all logits",
                loaded,
                graph,
                ready,
                last.into_iter().map(bf16::to_f32).collect(),
            )
        }
    };
    let is_sane = last_row.iter().all(|value| value.is_finite())
        && last_row.iter().any(|&value| value != last_row[0]);
    ensure!(is_sane, "{name}: the output is constant, or is not finite");

    let time =
        Stopwatch::new(device, stream)?.medians(&[&graph], rounds, Duration::from_millis(30))?[0];
    println!(
        "{name} on {device}: {time:.2?}, ready in {ready:.1?} ({opened:.1?} to open the GPU, {:.1?} for the weights, {:.1?} to compile and run)",
        loaded - opened,
        ready - loaded
    );
    Ok(())
}
