//! BERT turns sentences into vectors, whose cosines say how alike their meanings are.

use std::path::PathBuf;

use anyhow::Result;
use clap::Parser;
use warploom::prelude::*;
use warploom_models::bert::{Bert, Config};
use warploom_models::transformer::Tokens;
use warploom_models::{Files, save};

/// BERT embeds sentences, and prints the cosine of each pair
#[derive(Parser)]
struct Arguments {
    #[arg(required = true)]
    sentences: Vec<String>,
    /// A folder, or a repository on Hugging Face
    #[arg(long, default_value = "sentence-transformers/all-MiniLM-L6-v2")]
    model: Files,
    /// Writes the embeddings to a .safetensors file
    #[arg(long)]
    save: Option<PathBuf>,
}

fn cosine(a: &[f32], b: &[f32]) -> f32 {
    let dot = |a: &[f32], b: &[f32]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f32>();
    dot(a, b) / (dot(a, a) * dot(b, b)).sqrt()
}

fn main() -> Result<()> {
    let Arguments {
        sentences,
        model: files,
        save: path,
    } = Arguments::parse();
    let config: Config = files.config()?;
    let tokenizer = files.tokenizer()?;
    let ids = sentences.iter().map(|sentence| tokenizer.encode(sentence));
    let ids = ids.collect::<Result<Vec<_>>>()?;

    let device = Device::best()?;
    eprintln!("Running on {device}");
    let stream = device.stream()?;
    let tokens = Tokens::new(&stream, &ids, config.max_position_embeddings)?;
    let model = Bert::new(&device, config.clone(), &files.weights()?)?;
    let embeddings = stream.download(&model.embed(&stream, &tokens)?)?;

    let rows = embeddings.chunks(config.hidden_size);
    for (row, sentence) in rows.clone().zip(&sentences) {
        rows.clone()
            .for_each(|other| print!("{:6.3} ", cosine(row, other)));
        println!(" {sentence}");
    }
    path.map_or(Ok(()), |path| save(&path, &[("embeddings", &embeddings)]))
}
