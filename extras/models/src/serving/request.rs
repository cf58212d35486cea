//! What goes into an engine, and what comes out.

use anyhow::{Result, ensure};

use crate::llama::PAGE;

/// What an engine has room for. Its memory and its graphs follow from these.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// The texts that are written at once. Others wait.
    pub texts: usize,
    /// The tokens of one step: one for each text that is decoding, and the rest for chunks of prompts.
    pub step_tokens: usize,
    /// The tokens of a text, with its prompt.
    pub context: usize,
    /// The tokens of the cache. A text waits until there is room for all that it may grow to.
    pub cache_tokens: usize,
}

impl Limits {
    /// Room for so many texts, each with the whole context.
    pub fn new(texts: usize, context: usize) -> Self {
        let cache_tokens = texts
            .saturating_mul(context.div_ceil(PAGE))
            .saturating_mul(PAGE);
        Self {
            texts,
            step_tokens: cache_tokens.min(2048).max(texts),
            context,
            cache_tokens,
        }
    }

    pub(super) fn check(self, positions: usize) -> Result<()> {
        let Self {
            texts,
            step_tokens,
            context,
            cache_tokens,
        } = self;
        ensure!(
            (1..=step_tokens).contains(&texts),
            "there is room for {texts} texts, and there must be for 1 to the {step_tokens} tokens of a step"
        );
        ensure!(
            (1..=positions).contains(&context),
            "the context is {context} tokens, and the model takes 1 to {positions}"
        );
        ensure!(
            self.pages() >= self.pages_of_a_text(),
            "a cache of {cache_tokens} tokens cannot hold a context of {context}"
        );
        Ok(())
    }

    pub(super) fn pages(self) -> usize {
        self.cache_tokens.div_ceil(PAGE)
    }

    pub(super) fn pages_of_a_text(self) -> usize {
        self.context.div_ceil(PAGE)
    }
}

/// A text to write.
#[derive(Clone, Debug)]
pub struct Request {
    /// Its first tokens.
    pub prompt: Vec<u32>,
    /// The most tokens to add.
    pub tokens: usize,
    /// The tokens that end it sooner.
    pub stop_tokens: Vec<u32>,
    /// How its tokens are drawn.
    pub sampler: Sampler,
}

/// How tokens are drawn. See [`Sampling`](warploom::ops::sample::Sampling).
#[derive(Clone, Copy, Debug, clap::Args)]
pub struct Sampler {
    /// Divides the logits. At 0 each token is the likeliest
    #[arg(long, default_value_t = Self::GREEDY.temperature)]
    pub temperature: f32,
    /// Keeps so many of the likeliest tokens, or for 0 all
    #[arg(long, default_value_t = Self::GREEDY.top_k)]
    pub top_k: u32,
    /// Keeps the fewest tokens whose probabilities add up to this
    #[arg(long, default_value_t = Self::GREEDY.top_p)]
    pub top_p: f32,
    /// Keeps the tokens with this share of the greatest probability
    #[arg(long, default_value_t = Self::GREEDY.min_p)]
    pub min_p: f32,
    /// The same seed gives the same draws
    #[arg(long, default_value_t = Self::GREEDY.seed)]
    pub seed: u64,
}

impl Sampler {
    /// Always the likeliest token.
    pub const GREEDY: Self = Self {
        temperature: 0.0,
        top_k: 0,
        top_p: 1.0,
        min_p: 0.0,
        seed: 0,
    };

    /// Settings that are usual for chat.
    pub fn chat(seed: u64) -> Self {
        Self {
            temperature: 0.8,
            top_k: 40,
            top_p: 0.95,
            min_p: 0.05,
            seed,
        }
    }

    pub(super) fn check(self) -> Result<()> {
        ensure!(
            self.temperature >= 0.0,
            "the temperature is {}, and must be 0 or more",
            self.temperature
        );
        for (name, share) in [("top-p", self.top_p), ("min-p", self.min_p)] {
            ensure!(
                (0.0..=1.0).contains(&share),
                "{name} is {share}, and must be 0 to 1"
            );
        }
        Ok(())
    }
}

/// Names a text within its engine.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct TextId(pub(super) u64);

/// The next token of a text.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Token {
    /// Whose it is.
    pub text: TextId,
    /// The token.
    pub id: u32,
    /// Why the text ends with it, if it does.
    pub end: Option<End>,
}

/// Why a text ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum End {
    /// Its token is one of the request's stop tokens.
    Stop,
    /// It has as many tokens as were asked for.
    Length,
}
