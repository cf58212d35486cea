//! A checkpoint as Transformers saves it: `config.json`, and one or more `.safetensors` files.

mod config;
mod quantized;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use safetensors::{SafeTensorError, SafeTensors};
use serde_json::Value;
use warploom::prelude::bf16;

use super::directory::{self, Directory, Stored};
use super::{Checkpoint, Format, Matrix, Tensors};

const INDEX: &str = "model.safetensors.index.json";

type Find<'a> = &'a dyn Fn(&str) -> Result<PathBuf>;

struct Shards {
    tensors: Directory,
    quantization: Value,
}

pub fn open(find: Find) -> Result<Checkpoint> {
    let path = find("config.json")?;
    let mut json = read_json(&path)?;
    let mut config = config::read(&json).with_context(|| cannot_read(&path))?;
    if let Ok(path) = find("generation_config.json") {
        let stops = config::stop_tokens(&read_json(&path)?);
        config.stop_tokens.extend(stops);
    }

    let mut tensors = Directory::default();
    for shard in shard_names(find)? {
        let path = find(&shard)?;
        add_shard(&mut tensors, &path).with_context(|| cannot_read(&path))?;
    }
    // Some files keep a copy of the embeddings, or a quantised one, as the head.
    config.ties_embeddings &= ["lm_head.weight", "lm_head.qweight", "lm_head.weight_packed"]
        .iter()
        .all(|head| !tensors.has(head));
    let quantization = json["quantization_config"].take();
    Ok(Checkpoint {
        config,
        tensors: Box::new(Shards {
            tensors,
            quantization,
        }),
    })
}

fn cannot_read(path: &Path) -> String {
    format!("cannot read {}", path.display())
}

fn read_json(path: &Path) -> Result<Value> {
    let read = || anyhow::Ok(serde_json::from_slice(&std::fs::read(path)?)?);
    read().with_context(|| cannot_read(path))
}

fn shard_names(find: Find) -> Result<BTreeSet<String>> {
    let Ok(path) = find(INDEX) else {
        return Ok(["model.safetensors".into()].into());
    };
    let index = read_json(&path)?;
    let map = index["weight_map"].as_object();
    let map = map.with_context(|| format!("{INDEX} has no `weight_map`"))?;
    let names = BTreeSet::from_iter(map.values().filter_map(Value::as_str).map(String::from));
    for name in &names {
        ensure!(
            Path::new(name).file_name() == Some(name.as_ref()),
            "{INDEX} lists `{name}`, which is not beside it"
        );
    }
    Ok(names)
}

fn add_shard(tensors: &mut Directory, path: &Path) -> Result<()> {
    let file = directory::map(path)?;
    let (header_len, header) = SafeTensors::read_metadata(&file).map_err(|error| match error {
        SafeTensorError::HeaderTooSmall
        | SafeTensorError::InvalidHeaderLength
        | SafeTensorError::MetadataIncompleteBuffer => {
            anyhow!("it is truncated, or is not as long as its header says")
        }
        other => anyhow!("it is no .safetensors file: {other}"),
    })?;
    let data = size_of::<u64>() + header_len;
    for (name, info) in header.tensors() {
        let (start, end) = info.data_offsets;
        tensors.insert(Stored {
            name,
            ty: info.dtype.to_string(),
            shape: info.shape.clone(),
            file: file.clone(),
            range: data + start..data + end,
        });
    }
    Ok(())
}

impl Tensors for Shards {
    fn vector(&self, name: &str, len: usize) -> Result<Vec<bf16>> {
        self.tensors.get(name)?.vector(len)
    }

    fn matrix(&self, name: &str, shape: [usize; 2]) -> Result<Matrix<'_>> {
        let layer = quantized::Layer {
            tensors: &self.tensors,
            settings: &self.quantization,
            name,
            shape,
        };
        if let Some(matrix) = layer.read()? {
            return Ok(matrix);
        }
        let weight = self.tensors.get(&format!("{name}.weight"))?;
        Ok(Matrix {
            format: Format::Bf16,
            shape,
            tensors: vec![weight.as_bf16(weight.check_shape(&shape)?.bytes())?],
        })
    }

    fn unread(&self) -> Option<&str> {
        self.tensors.unread()
    }
}
