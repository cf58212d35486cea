//! A checkpoint in llama.cpp's format.

mod config;
mod header;

use std::path::Path;

use anyhow::{Context, Result, ensure};
use warploom::ops::quantized::gguf;
use warploom::prelude::bf16;

use super::directory::{self, Directory};
use super::{Checkpoint, Format, Matrix, Tensors};

/// The parts of Transformers' names, and GGUF's for them.
const NAMES: [(&str, &str); 18] = [
    ("model.embed_tokens", "token_embd"),
    ("model.norm", "output_norm"),
    ("lm_head", "output"),
    ("model.layers", "blk"),
    ("input_layernorm", "attn_norm"),
    ("self_attn.q_proj", "attn_q"),
    ("self_attn.k_proj", "attn_k"),
    ("self_attn.v_proj", "attn_v"),
    ("self_attn.o_proj", "attn_output"),
    ("self_attn.q_norm", "attn_q_norm"),
    ("self_attn.k_norm", "attn_k_norm"),
    ("post_attention_layernorm", "ffn_norm"),
    ("mlp.experts", "exps"),
    ("gate_proj", "ffn_gate"),
    ("up_proj", "ffn_up"),
    ("down_proj", "ffn_down"),
    ("mlp.gate", "ffn_gate_inp"),
    ("mlp.", ""),
];

fn translate(name: &str) -> String {
    let replace = |name: String, (theirs, own)| name.replace(theirs, own);
    NAMES.into_iter().fold(name.into(), replace)
}

struct Gguf {
    tensors: Directory,
    experts: usize,
}

pub fn open(path: &Path) -> Result<Checkpoint> {
    let (metadata, tensors) = header::read(&directory::map(path)?)?;
    let config = config::read(&metadata, &tensors)?;
    let experts = config.experts.as_ref().map_or(0, |experts| experts.count);
    Ok(Checkpoint {
        config,
        tensors: Box::new(Gguf { tensors, experts }),
    })
}

impl Tensors for Gguf {
    fn vector(&self, name: &str, len: usize) -> Result<Vec<bf16>> {
        self.tensors.get(&translate(name))?.vector(len)
    }

    fn matrix(&self, layer: &str, shape @ [n, k]: [usize; 2]) -> Result<Matrix<'_>> {
        let layer = translate(layer);
        let (tensor, bytes) = match layer.split_once(".exps.") {
            // One tensor has a projection of all the experts.
            Some((block, rest)) => {
                let (expert, projection) = rest.split_once('.').context("no expert is named")?;
                let name = format!("{block}.{projection}_exps.weight");
                let tensor = self.tensors.get(&name)?;
                let all = tensor.check_shape(&[self.experts, n, k])?.bytes();
                let each = all.len() / self.experts;
                (tensor, &all[expert.parse::<usize>()? * each..][..each])
            }
            None => {
                let tensor = self.tensors.get(&format!("{layer}.weight"))?;
                (tensor, tensor.check_shape(&shape)?.bytes())
            }
        };
        let (format, bytes) = match gguf::named(&tensor.ty) {
            Some(blocks) => {
                ensure!(
                    k.is_multiple_of(blocks.weights as usize),
                    "`{}` has rows of {k} weights, which are no whole blocks of {}",
                    tensor.name,
                    tensor.ty
                );
                (Format::Gguf(blocks), bytes.into())
            }
            None => (Format::Bf16, tensor.as_bf16(bytes)?),
        };
        Ok(Matrix {
            format,
            shape,
            tensors: vec![bytes],
        })
    }

    fn unread(&self) -> Option<&str> {
        self.tensors.unread()
    }
}
