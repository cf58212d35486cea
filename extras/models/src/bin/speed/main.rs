//! Times whole models on seeded weights.

mod forward;
mod serving;

use anyhow::Result;
use clap::{Parser, ValueEnum};
use warploom_models::llama::Preset;

#[derive(Clone, Copy)]
enum Model {
    Forward(forward::Model),
    Served(Preset),
}

/// Times a model with seeded weights on a GPU
#[derive(Parser)]
struct Arguments {
    /// One forward pass of resnet50, bert-base or gpt2, or the steps of llama2-7b, llama3-8b,
    /// llama3.2-1b, qwen2.5-7b, qwen3-8b or qwen3-30b-a3b
    #[arg(value_parser = model)]
    model: Model,
    /// The times whose median is taken
    #[arg(long, default_value_t = 15, value_parser = clap::value_parser!(u16).range(1..))]
    rounds: u16,
    #[command(flatten, next_help_heading = "For Llama and Qwen")]
    serving: serving::Arguments,
}

fn model(name: &str) -> Result<Model, &'static str> {
    let forward = forward::Model::from_str(name, true).map(Model::Forward);
    let any = forward.or(Preset::from_str(name, true).map(Model::Served));
    any.map_err(|_| "there is no such model, and --help lists them")
}

fn main() -> Result<()> {
    let arguments = Arguments::parse();
    let rounds = arguments.rounds.into();
    match arguments.model {
        Model::Forward(model) => forward::time(model, rounds),
        Model::Served(preset) => serving::time(preset, &arguments.serving, rounds),
    }
}
