//! A model's configuration, from a GGUF file's metadata.

use anyhow::{Context, Result, bail, ensure};
use gguf_rs_lib::format::MetadataValue;
use warploom::ops::elementwise::RopeStyle;

use super::header::Metadata;
use crate::checkpoint::directory::Directory;
use crate::llama::{Config, Experts, Rope, Scaling};

/// The tokens that end an answer in the chat templates of these models. A file names only one.
const ENDS: [&str; 5] = [
    "<|endoftext|>",
    "<|end_of_text|>",
    "<|eom_id|>",
    "<|eot_id|>",
    "<|im_end|>",
];

/// The keys that start with the architecture's name.
struct Keys<'a> {
    metadata: &'a Metadata,
    architecture: &'a str,
}

impl Keys<'_> {
    fn find(&self, key: &str) -> Option<&MetadataValue> {
        self.metadata.get(&format!("{}.{key}", self.architecture))
    }

    fn get<T>(&self, key: &str, read: impl Fn(&MetadataValue) -> Option<T>) -> Result<T> {
        let value = self.find(key).and_then(read);
        value.with_context(|| format!("it has no number for `{}.{key}`", self.architecture))
    }

    fn count(&self, key: &str) -> Result<usize> {
        self.get(key, |value| value.as_u64()?.try_into().ok())
    }

    fn real(&self, key: &str) -> Result<f64> {
        self.get(key, MetadataValue::as_f64)
    }

    /// What `read` makes of a key, if it is there.
    fn optional<T>(&self, key: &str, read: fn(&Self, &str) -> Result<T>) -> Result<Option<T>> {
        self.find(key).map(|_| read(self, key)).transpose()
    }
}

pub fn read(metadata: &Metadata, tensors: &Directory) -> Result<Config> {
    let architecture = (metadata.get("general.architecture"))
        .and_then(MetadataValue::as_str)
        .context("it has no `general.architecture`")?;
    ensure!(
        ["llama", "qwen2", "qwen3", "qwen3moe"].contains(&architecture),
        "its architecture is `{architecture}`, and must be llama, qwen2, qwen3 or qwen3moe"
    );
    let parts = metadata.get("split.count").and_then(MetadataValue::as_u64);
    if let Some(parts @ 2..) = parts {
        bail!("it is one of {parts} parts: join them with `llama-gguf-split --merge`");
    }
    let keys = Keys {
        metadata,
        architecture,
    };
    let width = keys.count("embedding_length")?;
    let heads = keys.count("attention.head_count")?;
    let count_or = |key, default| anyhow::Ok(keys.optional(key, Keys::count)?.unwrap_or(default));
    let head_size = count_or("attention.key_length", width / heads.max(1))?;
    let positions = keys.count("context_length")?;
    let window = count_or("attention.sliding_window", 0)?;
    ensure!(
        window == 0 || window >= positions,
        "`attention.sliding_window` is not supported"
    );
    let growth = keys.optional("rope.scaling.attn_factor", Keys::real)?;
    ensure!(
        growth.is_none_or(|growth| growth == 1.0),
        "`rope.scaling.attn_factor` is not supported"
    );
    let turned = count_or("rope.dimension_count", head_size)?;
    ensure!(
        turned == head_size,
        "RoPE turns {turned} of a head's {head_size} values, and must turn all"
    );
    let embeddings = tensors.get("token_embd.weight")?;
    Ok(Config {
        vocabulary: embeddings.shape.first().copied().unwrap_or(0),
        width,
        hidden: keys.count("feed_forward_length")?,
        layers: keys.count("block_count")?,
        heads,
        kv_heads: count_or("attention.head_count_kv", heads)?,
        head_size,
        positions,
        norm_eps: keys.real("attention.layer_norm_rms_epsilon")?,
        has_qkv_bias: architecture == "qwen2",
        has_qk_norm: architecture.starts_with("qwen3"),
        ties_embeddings: !tensors.has("output.weight"),
        rope: Rope {
            // llama.cpp's converter permutes a Llama's queries and keys.
            style: match architecture {
                "llama" => RopeStyle::Interleaved,
                _ => RopeStyle::Halves,
            },
            base: (keys.optional("rope.freq_base", Keys::real)?).unwrap_or(10_000.0),
            scaling: scaling(&keys, tensors)?,
        },
        experts: experts(&keys, tensors)?,
        stop_tokens: stop_tokens(metadata),
    })
}

fn scaling(keys: &Keys, tensors: &Directory) -> Result<Scaling> {
    if let Some(divisors) = tensors.find("rope_freqs.weight") {
        ensure!(divisors.ty == "F32", "`rope_freqs.weight` must be F32");
        let divisors = bytemuck::pod_collect_to_vec(divisors.bytes());
        return Ok(Scaling::Divisors(divisors));
    }
    let kind = keys.find("rope.scaling.type").and_then(|it| it.as_str());
    let older = keys.optional("rope.scale_linear", Keys::real)?;
    let factor = keys.optional("rope.scaling.factor", Keys::real)?.or(older);
    Ok(match kind {
        Some("none") => Scaling::None,
        // To llama.cpp, a factor of 0 is none.
        None | Some("linear") => match factor.filter(|&factor| factor != 0.0) {
            Some(factor) => Scaling::Linear { factor },
            None => Scaling::None,
        },
        Some("yarn") => Scaling::Yarn {
            factor: keys.real("rope.scaling.factor")?,
            original_positions: keys.count("rope.scaling.original_context_length")?,
        },
        Some(other) => bail!("its RoPE is scaled by `{other}`, which is not supported"),
    })
}

fn experts(keys: &Keys, tensors: &Directory) -> Result<Option<Experts>> {
    let Some(count @ 1..) = keys.optional("expert_count", Keys::count)? else {
        return Ok(None);
    };
    let hidden = keys.count("expert_feed_forward_length");
    let is_dense = |layer: &usize| tensors.has(&format!("blk.{layer}.ffn_down.weight"));
    let layers = keys.count("block_count")?.min(tensors.len());
    Ok(Some(Experts {
        count,
        chosen: keys.count("expert_used_count")?,
        hidden: hidden.or(keys.count("feed_forward_length"))?,
        renormalizes: true,
        dense_layers: (0..layers).filter(is_dense).collect(),
    }))
}

fn stop_tokens(metadata: &Metadata) -> Vec<u32> {
    let named = (metadata.get("tokenizer.ggml.eos_token_id")).and_then(MetadataValue::as_u64);
    let mut stops = Vec::from_iter(named.map(|id| id as u32));
    if let Some(MetadataValue::Array(tokens)) = metadata.get("tokenizer.ggml.tokens") {
        let is_end = |token: &MetadataValue| token.as_str().is_some_and(|it| ENDS.contains(&it));
        let ends = (0..).zip(tokens.iter()).filter(|(_, token)| is_end(token));
        stops.extend(ends.map(|(id, _)| id));
    }
    stops
}
