//! A model's configuration, from Transformers' `config.json`.

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use serde_json::Value;
use warploom::ops::elementwise::RopeStyle;

use crate::llama::{Config, Experts, Rope, Scaling};

#[derive(Deserialize)]
struct File {
    vocab_size: usize,
    hidden_size: usize,
    intermediate_size: usize,
    num_hidden_layers: usize,
    num_attention_heads: usize,
    num_key_value_heads: Option<usize>,
    head_dim: Option<usize>,
    max_position_embeddings: usize,
    rms_norm_eps: f64,
    hidden_act: Option<String>,
    #[serde(default)]
    attention_bias: bool,
    #[serde(default)]
    tie_word_embeddings: bool,
    #[serde(default)]
    use_sliding_window: bool,
    partial_rotary_factor: Option<f64>,
    rope_theta: Option<f64>,
    rope_scaling: Option<RopeFile>,
    /// Since Transformers 5, it takes the place of both.
    rope_parameters: Option<RopeFile>,
}

#[derive(Default, Deserialize)]
struct RopeFile {
    rope_type: Option<String>,
    /// Its older name.
    r#type: Option<String>,
    rope_theta: Option<f64>,
    factor: Option<f64>,
    low_freq_factor: Option<f64>,
    high_freq_factor: Option<f64>,
    original_max_position_embeddings: Option<usize>,
    #[serde(flatten)]
    others: serde_json::Map<String, Value>,
}

#[derive(Deserialize)]
struct ExpertsFile {
    #[serde(alias = "num_local_experts")]
    num_experts: usize,
    num_experts_per_tok: usize,
    moe_intermediate_size: usize,
    #[serde(default)]
    norm_topk_prob: bool,
    decoder_sparse_step: Option<usize>,
    mlp_only_layers: Option<Vec<usize>>,
}

pub fn read(json: &Value) -> Result<Config> {
    let architecture = json["model_type"].as_str();
    let architecture = architecture.context("it has no `model_type`")?;
    ensure!(
        ["llama", "qwen2", "qwen3", "qwen3_moe"].contains(&architecture),
        "its architecture is `{architecture}`, and must be llama, qwen2, qwen3 or qwen3_moe"
    );
    let file = File::deserialize(json)?;
    if let Some(other) = file.hidden_act.filter(|activation| activation != "silu") {
        bail!("its activation is `{other}`, and must be silu");
    }
    ensure!(
        !file.use_sliding_window,
        "`use_sliding_window` is not supported"
    );
    ensure!(
        file.partial_rotary_factor.is_none_or(|share| share == 1.0),
        "`partial_rotary_factor` is not supported"
    );
    let heads = file.num_attention_heads;
    let rope = (file.rope_parameters.or(file.rope_scaling)).unwrap_or_default();
    let mut config = Config {
        vocabulary: file.vocab_size,
        width: file.hidden_size,
        hidden: file.intermediate_size,
        layers: file.num_hidden_layers,
        heads,
        kv_heads: file.num_key_value_heads.unwrap_or(heads),
        head_size: file.head_dim.unwrap_or(file.hidden_size / heads.max(1)),
        positions: file.max_position_embeddings,
        norm_eps: file.rms_norm_eps,
        has_qkv_bias: architecture == "qwen2" || file.attention_bias,
        has_qk_norm: architecture.starts_with("qwen3"),
        ties_embeddings: file.tie_word_embeddings,
        rope: Rope {
            style: RopeStyle::Halves,
            base: rope.rope_theta.or(file.rope_theta).unwrap_or(10_000.0),
            scaling: rope.scaling(file.max_position_embeddings)?,
        },
        experts: None,
        stop_tokens: stop_tokens(json),
    };
    config.check()?;
    if architecture == "qwen3_moe" {
        config.experts = Some(ExpertsFile::deserialize(json)?.experts(config.layers));
    }
    Ok(config)
}

/// Those of `config.json`, or of `generation_config.json`.
pub fn stop_tokens(json: &Value) -> Vec<u32> {
    let ids = &json["eos_token_id"];
    let ids = ids.as_array().map_or(std::slice::from_ref(ids), |ids| ids);
    let ids = ids.iter().filter_map(Value::as_u64);
    ids.map(|id| id as u32).collect()
}

impl RopeFile {
    fn scaling(&self, positions: usize) -> Result<Scaling> {
        // Qwen2.5's files say that they were `finetuned`, which changes nothing.
        let mut others = self.others.iter();
        if let Some((key, _)) = others.find(|(key, value)| *key != "finetuned" && !value.is_null())
        {
            bail!("RoPE's `{key}` is not supported");
        }
        let given = |value: Option<f64>, key| value.with_context(|| format!("RoPE has no `{key}`"));
        let factor = given(self.factor, "factor");
        let original_positions = self.original_max_position_embeddings.unwrap_or(positions);
        Ok(match self.rope_type.as_deref().or(self.r#type.as_deref()) {
            None | Some("default") => Scaling::None,
            Some("linear") => Scaling::Linear { factor: factor? },
            Some("llama3") => Scaling::Llama3 {
                factor: factor?,
                original_positions,
                turns: [
                    given(self.low_freq_factor, "low_freq_factor")?,
                    given(self.high_freq_factor, "high_freq_factor")?,
                ],
            },
            Some("yarn") => Scaling::Yarn {
                factor: factor?,
                original_positions,
            },
            Some(other) => bail!("its RoPE is scaled by `{other}`, which is not supported"),
        })
    }
}

impl ExpertsFile {
    fn experts(self, layers: usize) -> Experts {
        let step = self.decoder_sparse_step.unwrap_or(1);
        let skipped = (0..layers).filter(|layer| !(layer + 1).is_multiple_of(step));
        let listed = self.mlp_only_layers.unwrap_or_default();
        Experts {
            count: self.num_experts,
            chosen: self.num_experts_per_tok,
            hidden: self.moe_intermediate_size,
            renormalizes: self.norm_topk_prob,
            dense_layers: skipped.chain(listed).collect(),
        }
    }
}
