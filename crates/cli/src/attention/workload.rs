//! Attention that is described by its sizes: from flags, or from a row of a suite.

use anyhow::{Result, ensure};
use clap::{Args, ValueEnum};
use serde::Deserialize;
use warploom::ops::attention::{Align, Attention, Mask};
use warploom::prelude::{Device, Half};

use super::Dtype;

/// Its tensors are `[batch, length, heads, dim]`. A causal mask is top-left, as cuDNN's is.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Workload {
    pub name: String,
    pub(super) dtype: Dtype,
    pub(super) batch: usize,
    pub(super) heads: usize,
    pub(super) kv_heads: usize,
    pub(super) q_len: usize,
    pub(super) kv_len: usize,
    pub(super) head_dim: usize,
    #[serde(default)]
    pub(super) causal: bool,
    #[serde(default)]
    pub(super) direction: Direction,
    pub(super) page: Option<usize>,
    #[serde(default)]
    pub(super) fp8_cache: bool,
    #[serde(default)]
    pub(super) any_order: bool,
    /// As text, since the two directions have their own.
    #[serde(default)]
    pub(super) configs: Vec<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, ValueEnum, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Direction {
    #[default]
    Forward,
    /// The gradients: a row for the default, and one for adding in any order where that differs
    Backward,
}

#[derive(Args)]
pub struct Flags {
    /// Sequences [default: 4 on a GPU, 1 on the simulator]
    #[arg(long)]
    batch: Option<usize>,
    /// Heads of the queries [default: 32 on a GPU, 2 on the simulator]
    #[arg(long)]
    heads: Option<usize>,
    /// Heads of the keys and values [default: --heads]
    #[arg(long, alias = "kv_heads")]
    kv_heads: Option<usize>,
    /// Queries of each sequence [default: 4096 on a GPU, 512 on the simulator]
    #[arg(long, alias = "q_len")]
    q_len: Option<usize>,
    /// Keys of each sequence [default: --q-len]
    #[arg(long, alias = "kv_len")]
    kv_len: Option<usize>,
    /// The values in one head of one token
    #[arg(long, alias = "head_dim", default_value_t = 128)]
    head_dim: usize,
    /// Query i sees the keys up to i
    #[arg(long, num_args = 0..=1, default_value = "false", default_missing_value = "true", action = clap::ArgAction::Set)]
    causal: bool,
    /// The pass
    #[arg(long, default_value = "forward")]
    direction: Direction,
    /// Take only the backward pass that may add in any order
    #[arg(long)]
    any_order: bool,
    /// Keep the keys and values in shuffled pages of so many tokens; the baseline's stay in order
    #[arg(long, value_name = "TOKENS")]
    page: Option<usize>,
    /// Keep the keys and values as e4m3; there is then no baseline
    #[arg(long)]
    fp8_cache: bool,
    /// The type of the inputs and the output
    #[arg(long, default_value = "bf16")]
    dtype: Dtype,
    /// A configuration, as `bench` prints it, in place of the default; `bench` takes several, or `all` that are worth a
    /// trial
    #[arg(long = "config", value_name = "CONFIG")]
    configs: Vec<String>,
}

impl Flags {
    pub fn workload(self, device: &Device) -> Workload {
        let defaults = if device.context().is_some() { [4, 32, 4096] } else { [1, 2, 512] };
        let [batch, heads, q_len] =
            [0, 1, 2].map(|at| [self.batch, self.heads, self.q_len][at].unwrap_or(defaults[at]));
        let Self { head_dim, causal, direction, page, fp8_cache, any_order, dtype, configs, .. } = self;
        let (kv_heads, kv_len) = (self.kv_heads.unwrap_or(heads), self.kv_len.unwrap_or(q_len));
        let name = format!("attention-{batch}x{q_len}x{kv_len}x{heads}x{head_dim}");
        Workload {
            name,
            dtype,
            batch,
            heads,
            kv_heads,
            q_len,
            kv_len,
            head_dim,
            causal,
            direction,
            page,
            fp8_cache,
            any_order,
            configs,
        }
    }
}

impl Workload {
    pub(super) fn check(&self) -> Result<()> {
        ensure!(self.batch.min(self.q_len).min(self.kv_len) > 0, "there are no scores, so there is nothing to check");
        let is_cache = self.page.is_some() || self.fp8_cache;
        ensure!(!is_cache || self.direction == Direction::Forward, "the backward pass takes no paged or 8-bit cache");
        let page = self.page.unwrap_or(1);
        ensure!(self.kv_len.is_multiple_of(page), "{} keys are not whole pages of {page}", self.kv_len);
        Ok(())
    }

    pub(super) fn mask(&self) -> Mask {
        if self.causal { Mask::causal(Align::TopLeft) } else { Mask::default() }
    }

    pub(super) fn attention<T: Half>(&self) -> Attention<T> {
        Attention::new(self.heads, self.head_dim).kv_heads(self.kv_heads).mask(self.mask())
    }

    /// Those of the queries, and of the keys.
    pub(super) fn shapes(&self) -> [[usize; 4]; 2] {
        [(self.q_len, self.heads), (self.kv_len, self.kv_heads)]
            .map(|(len, heads)| [self.batch, len, heads, self.head_dim])
    }

    /// Of the products for the scores that the mask leaves: two forward, and five backward.
    pub(super) fn operations(&self) -> f64 {
        let (queries, keys) = (self.q_len as f64, self.kv_len as f64);
        let scores = if self.causal { (queries - queries.min(keys) / 2.0) * queries.min(keys) } else { queries * keys };
        let products = if self.direction == Direction::Forward { 2.0 } else { 5.0 };
        2.0 * products * scores * (self.batch * self.heads * self.head_dim) as f64
    }
}
