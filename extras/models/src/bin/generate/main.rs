//! A language model continues a text.

mod gpt2;

use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::Result;
use clap::Parser;
use serde_json::Value;
use warploom_models::processes::{self, Process};
use warploom_models::serving::{End, Engine, Limits, Request, Sampler};
use warploom_models::text::TextStream;
use warploom_models::{Files, Source, save};

/// A Llama, a Qwen or GPT-2 continues a text
#[derive(Parser)]
#[command(mut_arg("model", |model| model.default_value("openai-community/gpt2")))]
struct Arguments {
    prompt: String,
    /// The most tokens to add
    #[arg(long, default_value_t = 30)]
    tokens: usize,
    #[command(flatten)]
    source: Source,
    #[command(flatten)]
    sampler: Sampler,
    /// Writes the ids of the whole text, and the logits of each new token, to a .safetensors file
    #[arg(long)]
    save: Option<PathBuf>,
}

/// Shows a text as it grows.
struct Screen<'a> {
    text: TextStream<'a>,
    out: Box<dyn Write>,
}

impl Screen<'_> {
    fn show(&mut self, text: &str) -> Result<()> {
        self.out.write_all(text.as_bytes())?;
        Ok(self.out.flush()?)
    }

    fn push(&mut self, token: u32) -> Result<()> {
        let added = self.text.push(token)?;
        self.show(&added)
    }
}

impl Arguments {
    fn save(&self, ids: &[u32], logits: &[f32]) -> Result<()> {
        let ids = Vec::from_iter(ids.iter().map(|&id| id as f32));
        let lists = [("ids", &ids[..]), ("logits", logits)];
        self.save.as_ref().map_or(Ok(()), |path| save(path, &lists))
    }
}

fn main() -> Result<()> {
    let arguments = Arguments::parse();
    let is_gpt2 = match &arguments.source.model {
        Files::Gguf(_) => false,
        files => files.config::<Value>()?["model_type"] == "gpt2",
    };
    if is_gpt2 {
        return gpt2::generate(&arguments);
    }
    processes::run(arguments.source.ranks, |process| {
        generate(&arguments, process)
    })
}

fn generate(arguments: &Arguments, process: Process) -> Result<()> {
    let checkpoint = arguments.source.model.checkpoint()?;
    let tokenizer = arguments.source.tokenizer()?;
    let mut ids = tokenizer.encode(&arguments.prompt)?;
    let prompt_len = ids.len();
    let is_first = process.is_first;
    let mut screen = Screen {
        text: tokenizer.stream(&ids),
        out: Box::new(io::sink()),
    };
    if is_first {
        eprintln!("Running on {}", process.device);
        screen.out = Box::new(io::stdout());
    }

    let model = Source::load(&checkpoint, process)?;
    let context = prompt_len.saturating_add(arguments.tokens);
    let mut engine = Engine::new(
        &model,
        Limits::new(1, context.min(model.config().positions)),
    )?;
    engine.add(Request {
        prompt: ids.clone(),
        tokens: arguments.tokens,
        stop_tokens: model.config().stop_tokens.clone(),
        sampler: arguments.sampler,
    })?;
    screen.show(&arguments.prompt)?;
    while !engine.is_idle() {
        for token in engine.step()? {
            if token.end != Some(End::Stop) {
                screen.push(token.id)?;
                ids.push(token.id);
            }
        }
    }
    screen.show("\n")?;

    if arguments.save.is_some() {
        let stream = model.device().stream()?;
        let logits = model.logits(&stream, &ids)?;
        let of_new_tokens = logits.view().slice(0, prompt_len - 1..ids.len() - 1)?;
        if is_first {
            arguments.save(&ids, &stream.download(of_new_tokens)?)?;
        }
    }
    Ok(())
}
