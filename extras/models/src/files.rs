//! The files of a pretrained model, and those of a program's results.

use std::path::{Path, PathBuf};
use std::str::FromStr;

use crate::Weights;
use crate::checkpoint::Checkpoint;
use crate::llama::{Llama, Options};
use crate::processes::Process;
use crate::text::Tokenizer;
use anyhow::{Context, Result, bail, ensure};
use indicatif::{ProgressBar, ProgressStyle};
use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde::de::DeserializeOwned;

/// Where a model's files are.
#[derive(Clone, Debug)]
pub enum Files {
    /// In a folder.
    Folder(PathBuf),
    /// In a repository on Hugging Face. Each is downloaded to the usual cache when first needed.
    Hub(String),
    /// All in one GGUF file.
    Gguf(PathBuf),
}

/// A folder or a file if there is one of that name, or else a repository.
impl FromStr for Files {
    type Err = anyhow::Error;

    fn from_str(name: &str) -> Result<Self> {
        if Path::new(name).is_dir() {
            return Ok(Self::Folder(name.into()));
        }
        if Path::new(name).is_file() {
            return Ok(Self::Gguf(name.into()));
        }
        ensure!(!name.ends_with(".gguf"), "there is no such file");
        ensure!(!name.starts_with(['/', '.']), "there is no such folder");
        Ok(Self::Hub(name.into()))
    }
}

impl Files {
    fn path(&self, file: &str) -> Result<PathBuf> {
        match self {
            Self::Folder(folder) => {
                let path = folder.join(file);
                ensure!(path.exists(), "there is no {}", path.display());
                Ok(path)
            }
            Self::Gguf(path) => bail!("{} is one file, with no {file}", path.display()),
            #[cfg(feature = "hub")]
            Self::Hub(name) => crate::hub::download(name, file)
                .with_context(|| format!("`{name}` is no folder, and its {file} did not download")),
            #[cfg(not(feature = "hub"))]
            Self::Hub(name) => {
                bail!("`{name}` is no folder, and downloading needs the `hub` feature")
            }
        }
    }

    /// Its `config.json`.
    pub fn config<T: DeserializeOwned>(&self) -> Result<T> {
        let path = self.path("config.json")?;
        let text = std::fs::read_to_string(&path)
            .with_context(|| format!("cannot read {}", path.display()))?;
        serde_json::from_str(&text)
            .with_context(|| format!("{} is not of this kind of model", path.display()))
    }

    /// Its `model.safetensors`.
    pub fn weights(&self) -> Result<Weights> {
        Weights::read(&self.path("model.safetensors")?)
    }

    /// Its `tokenizer.json`, or a GGUF file's own.
    pub fn tokenizer(&self) -> Result<Tokenizer> {
        match self {
            Self::Gguf(path) => Tokenizer::gguf(path),
            _ => Tokenizer::json(&self.path("tokenizer.json")?),
        }
    }

    /// Those of a Llama or a Qwen.
    pub fn checkpoint(&self) -> Result<Checkpoint> {
        match self {
            Self::Gguf(path) => Checkpoint::gguf(path),
            _ => Checkpoint::transformers(|file| self.path(file)),
        }
    }
}

/// The flags that say which language model a program runs, and in how many processes.
#[derive(clap::Args)]
pub struct Source {
    /// A GGUF file, a folder, or a repository on Hugging Face
    #[arg(long, default_value = "HuggingFaceTB/SmolLM2-135M-Instruct")]
    pub model: Files,
    /// A tokenizer.json, in place of the model's own
    #[arg(long)]
    pub tokenizer: Option<PathBuf>,
    /// The processes that share the model, each on a GPU of its own if there are so many
    #[arg(long, default_value_t = 1)]
    pub ranks: usize,
}

impl Source {
    /// The one that was given, or the model's own.
    pub fn tokenizer(&self) -> Result<Tokenizer> {
        (self.tokenizer.as_deref()).map_or_else(|| self.model.tokenizer(), Tokenizer::json)
    }

    /// Loads a process's share of a checkpoint, and shows how far it is.
    pub fn load(checkpoint: &Checkpoint, process: Process) -> Result<Llama> {
        let bar = match process.is_first {
            true => ProgressBar::new(checkpoint.config.layers as u64),
            false => ProgressBar::hidden(),
        };
        bar.set_style(ProgressStyle::with_template(
            "Loading {wide_bar} {pos} of {len} layers",
        )?);
        bar.tick();
        let options = Options {
            ranks: process.ranks,
            ..Options::default()
        };
        let model = Llama::load(&process.device, checkpoint, options, || bar.inc(1));
        bar.finish_and_clear();
        model
    }
}

/// Writes named lists of numbers to a `.safetensors` file, for comparing with another
/// implementation.
pub fn save(path: &Path, lists: &[(&str, &[f32])]) -> Result<()> {
    let view = |&(name, list): &(_, _)| {
        Ok((
            name,
            TensorView::new(
                Dtype::F32,
                vec![<[f32]>::len(list)],
                bytemuck::cast_slice(list),
            )?,
        ))
    };
    let views = lists.iter().map(view).collect::<Result<Vec<_>>>()?;
    safetensors::serialize_to_file(views, None, path)
        .with_context(|| format!("cannot write {}", path.display()))
}
