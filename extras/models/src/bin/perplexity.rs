//! How well a language model predicts a text, by llama.cpp's method.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::Parser;
use warploom::ops::softmax::CrossEntropy;
use warploom_models::Source;
use warploom_models::processes::{self, Process};

/// Cuts a text into chunks, and prints a Llama's or a Qwen's perplexity on their second halves
#[derive(Parser)]
struct Arguments {
    /// A file of text
    text: PathBuf,
    /// The tokens of a chunk
    #[arg(long, default_value_t = 512, value_parser = clap::value_parser!(u32).range(4..))]
    context: u32,
    /// The most chunks to take
    #[arg(long)]
    chunks: Option<std::num::NonZeroUsize>,
    #[command(flatten)]
    source: Source,
}

fn main() -> Result<()> {
    let arguments = Arguments::parse();
    processes::run(arguments.source.ranks, |process| {
        measure(&arguments, process)
    })
}

fn measure(arguments: &Arguments, process: Process) -> Result<()> {
    let Arguments { text, source, .. } = arguments;
    let context = arguments.context as usize;
    let text =
        std::fs::read_to_string(text).with_context(|| format!("cannot read {}", text.display()))?;
    let checkpoint = source.model.checkpoint()?;
    let tokenizer = source.tokenizer()?;
    let ids = tokenizer.encode(&text)?;
    let start = tokenizer.encode("")?;
    ensure!(
        ids.len() >= context,
        "the text has {} tokens, and a chunk takes {context}",
        ids.len()
    );

    let is_first = process.is_first;
    let model = Source::load(&checkpoint, process)?;
    let stream = model.device().stream()?;
    let cross_entropy = CrossEntropy::<f32, u32>::new(model.device());
    let chunks = arguments.chunks.map_or(usize::MAX, usize::from);
    let mut all = Vec::new();
    for chunk in ids.chunks_exact(context).take(chunks) {
        // A model that starts each text with a token gets that in place of the chunk's first.
        let mut chunk = chunk.to_vec();
        chunk[0] = start.first().copied().unwrap_or(chunk[0]);
        let logits = model.logits(&stream, &chunk)?;
        let scored = logits.view().slice(0, context / 2..context - 1)?;
        let targets = &chunk[context / 2 + 1..];
        let targets = stream.upload(targets, [targets.len()])?;
        let mut losses = stream.alloc::<f32, 1>(targets.shape())?;
        cross_entropy.run(&stream, scored, -1, &targets, &mut losses)?;
        all.extend(stream.download(&losses)?.into_iter().map(f64::from));
        if is_first {
            let mean = all.iter().sum::<f64>() / all.len() as f64;
            println!("{} tokens: perplexity {:.4}", all.len(), mean.exp());
        }
    }
    Ok(())
}
