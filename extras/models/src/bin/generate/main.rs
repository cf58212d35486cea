//! GPT-2 continues a text.

use std::io::Write;
use std::path::PathBuf;

use anyhow::{Error, Result};
use clap::Parser;
use tokenizers::DecodeOptions;
use warploom::Device;
use warploom_models::generation::Generator;
use warploom_models::gpt2::Gpt2;
use warploom_models::{Files, encode, save};

/// GPT-2 continues a text, always with the likeliest token
#[derive(Parser)]
struct Arguments {
    prompt: String,
    /// The most tokens to add
    #[arg(long, default_value_t = 30)]
    tokens: usize,
    /// A folder, or a repository on Hugging Face
    #[arg(long, default_value = "openai-community/gpt2")]
    model: Files,
    /// Writes the ids of the whole text, and the logits of each new token, to a .safetensors file
    #[arg(long)]
    save: Option<PathBuf>,
}

fn main() -> Result<()> {
    let Arguments {
        prompt,
        tokens,
        model: files,
        save: path,
    } = Arguments::parse();
    let tokenizer = files.tokenizer()?;
    let (prompts, end) = (
        encode(&tokenizer, &[&prompt])?,
        encode(&tokenizer, &["<|endoftext|>"])?.concat(),
    );

    let device = Device::best()?;
    eprintln!("Running on {device}");
    let stream = device.stream()?;
    let generator = Generator::new(
        &device,
        Gpt2::new(&device, files.config()?, &files.weights()?)?,
    )?;
    let mut generation = generator.start(&stream, &prompts, tokens)?;

    let (mut ids, mut logits, mut out) = (prompts.concat(), Vec::new(), std::io::stdout());
    let mut text = tokenizer.decode_stream(ids.clone(), DecodeOptions::default());
    write!(out, "{prompt}")?;
    while let Some(token) = generation.next().transpose()?.filter(|token| *token != end) {
        // A token may end in the middle of a character, which then waits for the next.
        write!(
            out,
            "{}",
            text.step(&token)
                .map_err(Error::from_boxed)?
                .unwrap_or_default()
        )?;
        out.flush()?;
        ids.extend(token);
        if path.is_some() {
            logits.extend(stream.download(generation.logits())?);
        }
    }
    writeln!(out)?;
    let ids = Vec::from_iter(ids.into_iter().map(|id| id as f32));
    path.map_or(Ok(()), |path| {
        save(&path, &[("ids", &ids), ("logits", &logits)])
    })
}
