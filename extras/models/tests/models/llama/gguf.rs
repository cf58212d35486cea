//! Writes a tiny model as llama.cpp's converter and quantiser do.

use std::collections::BTreeMap;
use std::f32::consts::TAU;
use std::io::Write;

use anyhow::Result;
use gguf_rs_lib::format::{GGUFTensorType as Type, MetadataValue as Value};
use tempfile::NamedTempFile;
use warploom::prelude::f16;

use super::tiny::{self, GROUP, HEAD, Parameter};

pub struct Gguf {
    pub metadata: BTreeMap<String, Value>,
    /// Each has its type, its shape, and its bytes.
    pub tensors: BTreeMap<String, (Type, Vec<usize>, Vec<u8>)>,
}

/// A parameter's name, without `.weight` or `.bias`.
fn name_of(parts: &[&str]) -> String {
    let of_layer = |parts: &[&str]| match *parts {
        ["input_layernorm"] => "attn_norm".into(),
        ["post_attention_layernorm"] => "ffn_norm".into(),
        ["self_attn", "o_proj"] => "attn_output".into(),
        ["self_attn", part] => format!("attn_{}", part.trim_end_matches("_proj")),
        ["mlp", "gate"] => "ffn_gate_inp".into(),
        ["mlp", part] => format!("ffn_{}", part.trim_end_matches("_proj")),
        ["mlp", "experts", _, part] => format!("ffn_{}_exps", part.trim_end_matches("_proj")),
        _ => unreachable!(),
    };
    match *parts {
        ["model", "embed_tokens"] => "token_embd".into(),
        ["model", "norm"] => "output_norm".into(),
        ["model", "layers", layer, ref rest @ ..] => format!("blk.{layer}.{}", of_layer(rest)),
        _ => "output".into(),
    }
}

fn encode(parameter: &Parameter, ty: Type) -> Vec<u8> {
    let block = |(codes, &scale): (&[u8], &f32)| {
        let codes = match ty {
            Type::Q4_0 => Vec::from_iter((0..16).map(|at| codes[at] | codes[at + 16] << 4)),
            _ => Vec::from_iter(codes.iter().map(|code| code.wrapping_sub(8))),
        };
        [&f16::from_f32(scale).to_le_bytes()[..], &codes].concat()
    };
    let values = parameter.values().into_iter();
    match ty {
        Type::F32 => values.flat_map(f32::to_le_bytes).collect(),
        Type::F16 => values
            .flat_map(|it| f16::from_f32(it).to_le_bytes())
            .collect(),
        _ => (parameter.codes.chunks(GROUP).zip(&parameter.scales))
            .flat_map(block)
            .collect(),
    }
}

/// Takes the rows of each head from its two halves in turn.
fn interleave(bytes: &[u8], rows: usize) -> Vec<u8> {
    let rows = Vec::from_iter(bytes.chunks(bytes.len() / rows));
    let source = |row: usize| row / HEAD * HEAD + row % 2 * HEAD / 2 + row % HEAD / 2;
    (0..rows.len())
        .flat_map(|row| rows[source(row)])
        .copied()
        .collect()
}

/// What Llama 3's scaling divides each pair's frequency by.
fn llama3_divisors() -> Vec<u8> {
    let divisor = |pair: usize| {
        let turns = 32.0 / (TAU * 100f32.powf(2.0 * pair as f32 / HEAD as f32));
        let smooth = ((turns - 1.0) / 3.0).clamp(0.0, 1.0);
        1.0 / ((1.0 - smooth) / 8.0 + smooth)
    };
    (0..HEAD / 2)
        .flat_map(|pair| divisor(pair).to_le_bytes())
        .collect()
}

impl Gguf {
    /// Like a published file, it mixes types, also among matrices that could else be stacked.
    pub fn new(architecture: &str) -> Self {
        let mut tensors = BTreeMap::new();
        for parameter in tiny::parameters(architecture) {
            let (layer, kind) = parameter.name.rsplit_once('.').unwrap();
            let name = name_of(&Vec::from_iter(layer.split('.')));
            let ty = match &*name {
                _ if parameter.shape.len() == 1 || name.ends_with("inp") => Type::F32,
                "output" | "blk.0.attn_v" | "blk.0.ffn_up" => Type::Q8_0,
                "blk.0.attn_output" => Type::F16,
                _ => Type::Q4_0,
            };
            let mut bytes = encode(&parameter, ty);
            if architecture == "llama" && (name.ends_with("attn_q") || name.ends_with("attn_k")) {
                bytes = interleave(&bytes, parameter.shape[0]);
            }
            let experts = name.ends_with("exps").then_some(4);
            let shape = experts.into_iter().chain(parameter.shape).collect();
            let tensor = tensors.entry(format!("{name}.{kind}"));
            tensor.or_insert((ty, shape, Vec::new())).2.extend(bytes);
        }

        let mut keys = vec![
            ("embedding_length", Value::U32(64)),
            ("feed_forward_length", Value::U32(128)),
            ("block_count", Value::U32(2)),
            ("context_length", Value::U32(128)),
            ("attention.head_count", Value::U32(4)),
            ("attention.head_count_kv", Value::U32(2)),
            ("attention.key_length", Value::U32(32)),
            ("attention.layer_norm_rms_epsilon", Value::F32(1e-5)),
            ("rope.freq_base", Value::F32(100.0)),
        ];
        let scaling = |kind: &str, factor| {
            [
                ("rope.scaling.type", Value::String(kind.into())),
                ("rope.scaling.factor", Value::F32(factor)),
                ("rope.scaling.original_context_length", Value::U32(32)),
            ]
        };
        match architecture {
            "llama" => {
                let divisors = (Type::F32, vec![HEAD / 2], llama3_divisors());
                tensors.insert("rope_freqs.weight".into(), divisors);
            }
            "qwen2" => keys.extend(scaling("yarn", 4.0)),
            "qwen3" => keys.extend(scaling("linear", 2.0)),
            _ => keys.extend([
                ("expert_count", Value::U32(4)),
                ("expert_used_count", Value::U32(2)),
                ("expert_feed_forward_length", Value::U32(64)),
            ]),
        }
        let architecture = architecture.replace('_', "");
        let keys = keys
            .into_iter()
            .map(|(key, value)| (format!("{architecture}.{key}"), value));
        let mut metadata = BTreeMap::from_iter(keys);
        metadata.insert("general.architecture".into(), Value::String(architecture));
        Self { metadata, tensors }
    }

    pub fn write(&self) -> Result<NamedTempFile> {
        let count = |count: usize| (count as u64).to_le_bytes();
        let mut header = b"GGUF\x03\0\0\0".to_vec();
        header.extend(
            [self.tensors.len(), self.metadata.len()]
                .map(count)
                .concat(),
        );
        for (key, value) in &self.metadata {
            Value::String(key.clone()).write_to(&mut header)?;
            header.extend((value.value_type() as u32).to_le_bytes());
            value.write_to(&mut header)?;
        }
        let mut data = Vec::new();
        for (name, (ty, shape, bytes)) in &self.tensors {
            data.resize(data.len().next_multiple_of(32), 0);
            Value::String(name.clone()).write_to(&mut header)?;
            header.extend((shape.len() as u32).to_le_bytes());
            header.extend(shape.iter().rev().copied().flat_map(count));
            header.extend((*ty as u32).to_le_bytes());
            header.extend(count(data.len()));
            data.extend(bytes);
        }
        header.resize(header.len().next_multiple_of(32), 0);
        let mut file = NamedTempFile::new()?;
        file.write_all(&[header, data].concat())?;
        Ok(file)
    }
}
