//! The sizes of a model, and the few ways in which its architectures differ.

use anyhow::{Result, ensure};

use super::Rope;

/// No published model comes near it, and products of two sizes cannot overflow.
const MAX_SIZE: usize = 1 << 24;

/// A Llama, a Qwen2, a Qwen3 or a Qwen3-MoE.
#[derive(Clone, Debug)]
pub struct Config {
    /// The tokens that it knows.
    pub vocabulary: usize,
    /// The values of a token's state.
    pub width: usize,
    /// The hidden units of a dense MLP.
    pub hidden: usize,
    /// Its layers.
    pub layers: usize,
    /// The heads of the queries.
    pub heads: usize,
    /// Those of the keys and values.
    pub kv_heads: usize,
    /// The values of each head.
    pub head_size: usize,
    /// The most tokens of a text.
    pub positions: usize,
    /// What the RMS norms add to a mean square.
    pub norm_eps: f64,
    /// Whether the queries, keys and values have biases, as in Qwen2.
    pub has_qkv_bias: bool,
    /// Whether each head of the queries and keys has a norm, as in Qwen3.
    pub has_qk_norm: bool,
    /// Whether the embeddings are the head's weights too.
    pub ties_embeddings: bool,
    /// How positions turn the queries and keys.
    pub rope: Rope,
    /// What takes the place of the dense MLPs, if anything does.
    pub experts: Option<Experts>,
    /// The tokens that end a text.
    pub stop_tokens: Vec<u32>,
}

/// A mixture of experts in each layer.
#[derive(Clone, Debug)]
pub struct Experts {
    /// How many a layer has.
    pub count: usize,
    /// How many see each token.
    pub chosen: usize,
    /// The hidden units of each.
    pub hidden: usize,
    /// Whether the weights of the chosen add up to one.
    pub renormalizes: bool,
    /// The layers that keep a dense MLP.
    pub dense_layers: Vec<usize>,
}

impl Config {
    /// A layer's experts, unless its MLP is dense.
    pub(crate) fn experts_of(&self, layer: usize) -> Option<&Experts> {
        (self.experts.as_ref()).filter(|experts| !experts.dense_layers.contains(&layer))
    }

    pub(crate) fn check(&self) -> Result<()> {
        let experts = self.experts.as_ref();
        for (name, size) in [
            ("vocabulary", self.vocabulary),
            ("width", self.width),
            ("number of hidden units", self.hidden),
            ("number of layers", self.layers),
            ("number of heads", self.heads),
            ("number of heads of keys", self.kv_heads),
            ("size of a head", self.head_size),
            ("number of experts", experts.map_or(1, |it| it.count)),
            ("size of an expert", experts.map_or(1, |it| it.hidden)),
        ] {
            ensure!(
                (1..=MAX_SIZE).contains(&size),
                "the model's {name} is {size}, and must be 1 to {MAX_SIZE}"
            );
        }
        ensure!(
            self.heads.is_multiple_of(self.kv_heads),
            "{} heads of queries cannot share {} heads of keys",
            self.heads,
            self.kv_heads
        );
        self.rope.check(self.head_size)
    }
}
