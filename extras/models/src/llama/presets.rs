//! The sizes of published models, for seeded weights.

use warploom::ops::elementwise::RopeStyle;

use super::{Config, Experts, Rope, Scaling};

/// A published model.
#[derive(Clone, Copy, Debug, clap::ValueEnum)]
#[expect(missing_docs, reason = "their names say it")]
pub enum Preset {
    #[value(name = "llama2-7b")]
    Llama2,
    #[value(name = "llama3-8b")]
    Llama3,
    #[value(name = "llama3.2-1b")]
    SmallLlama3,
    #[value(name = "qwen2.5-7b")]
    Qwen2,
    #[value(name = "qwen3-8b")]
    Qwen3,
    #[value(name = "qwen3-30b-a3b")]
    Qwen3Moe,
}

impl Preset {
    /// Its sizes.
    pub fn config(self) -> Config {
        match self {
            Self::Llama2 => llama2_7b(),
            Self::Llama3 => llama3_8b(),
            Self::SmallLlama3 => llama3_1b(),
            Self::Qwen2 => qwen2_7b(),
            Self::Qwen3 => qwen3_8b(),
            Self::Qwen3Moe => qwen3_30b_a3b(),
        }
    }
}

fn llama2_7b() -> Config {
    Config {
        vocabulary: 32_000,
        width: 4096,
        hidden: 11_008,
        layers: 32,
        heads: 32,
        kv_heads: 32,
        head_size: 128,
        positions: 4096,
        norm_eps: 1e-5,
        has_qkv_bias: false,
        has_qk_norm: false,
        ties_embeddings: false,
        rope: Rope {
            style: RopeStyle::Halves,
            base: 10_000.0,
            scaling: Scaling::None,
        },
        experts: None,
        stop_tokens: vec![2],
    }
}

fn llama3_8b() -> Config {
    let mut config = Config {
        vocabulary: 128_256,
        hidden: 14_336,
        kv_heads: 8,
        positions: 8192,
        stop_tokens: vec![128_001],
        ..llama2_7b()
    };
    config.rope.base = 500_000.0;
    config
}

fn llama3_1b() -> Config {
    let mut config = Config {
        width: 2048,
        hidden: 8192,
        layers: 16,
        head_size: 64,
        positions: 131_072,
        ties_embeddings: true,
        ..llama3_8b()
    };
    config.rope.scaling = Scaling::Llama3 {
        factor: 32.0,
        original_positions: 8192,
        turns: [1.0, 4.0],
    };
    config
}

fn qwen2_7b() -> Config {
    let mut config = Config {
        vocabulary: 152_064,
        width: 3584,
        hidden: 18_944,
        layers: 28,
        heads: 28,
        kv_heads: 4,
        positions: 32_768,
        norm_eps: 1e-6,
        has_qkv_bias: true,
        stop_tokens: vec![151_643],
        ..llama2_7b()
    };
    config.rope.base = 1_000_000.0;
    config
}

fn qwen3_8b() -> Config {
    Config {
        vocabulary: 151_936,
        width: 4096,
        hidden: 12_288,
        layers: 36,
        heads: 32,
        kv_heads: 8,
        has_qkv_bias: false,
        has_qk_norm: true,
        ..qwen2_7b()
    }
}

fn qwen3_30b_a3b() -> Config {
    Config {
        width: 2048,
        hidden: 6144,
        layers: 48,
        kv_heads: 4,
        experts: Some(Experts {
            count: 128,
            chosen: 8,
            hidden: 768,
            renormalizes: true,
            dense_layers: Vec::new(),
        }),
        ..qwen3_8b()
    }
}
