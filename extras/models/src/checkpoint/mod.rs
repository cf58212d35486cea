//! A language model's configuration and weights on the host, whatever files they are in.
//!
//! The model asks for each tensor by the name that Transformers gives it.

mod directory;
mod format;
mod gguf;
mod matrix;
mod seeded;
mod transformers;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
pub use format::Format;
pub(crate) use format::Side;
pub(crate) use matrix::Matrix;
use warploom::prelude::bf16;

use crate::llama::Config;

/// What [`Llama::load`](crate::llama::Llama::load) reads. Files are mapped into memory, and must not
/// change while it lives.
pub struct Checkpoint {
    /// The model's sizes.
    pub config: Config,
    pub(crate) tensors: Box<dyn Tensors>,
}

/// Named tensors.
pub(crate) trait Tensors {
    /// A norm's weights, or a bias.
    fn vector(&self, name: &str, len: usize) -> Result<Vec<bf16>>;

    /// The weights of a linear layer, or a table of embeddings.
    fn matrix(&self, layer: &str, shape: [usize; 2]) -> Result<Matrix<'_>>;

    /// One that has not been asked for, though the model's results would depend on it.
    fn unread(&self) -> Option<&str> {
        None
    }
}

impl Checkpoint {
    /// That of a GGUF file.
    pub fn gguf(path: &Path) -> Result<Self> {
        gguf::open(path).with_context(|| format!("cannot read {}", path.display()))
    }

    /// One in Transformers' layout. `find` gives the path of each of its files, and may download it.
    pub fn transformers(find: impl Fn(&str) -> Result<PathBuf>) -> Result<Self> {
        transformers::open(&find)
    }

    /// Random weights. The layers have this format. The embeddings and the head have what published
    /// models give them: Q6_K beside GGUF's formats, and else `bf16`.
    pub fn seeded(config: Config, format: Format, seed: u64) -> Result<Self> {
        config.check()?;
        let tensors = Box::new(seeded::Seeded::new(&config, format, seed));
        Ok(Self { config, tensors })
    }
}
