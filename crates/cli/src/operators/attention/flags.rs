//! Attention's flags.

use std::num::NonZeroUsize;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use clap::{ArgAction, Args, ValueEnum};
use warploom::lang::ir::Type;
use warploom::ops::attention::{Align, Mask};

use super::pages::{Layout, Pages};
use super::{Attention, Cache, PLAIN, Pass, Scores};
use crate::entry::Setting;
use crate::files::TensorPath;
use crate::operators::flags::DirectionFlag;
use crate::run::Files;
use crate::shape;

#[derive(Args)]
pub struct Sizes {
    /// Sequences [default: 4 on a GPU, 1 on the simulator]
    #[arg(long)]
    batch: Option<usize>,
    /// Heads of the queries [default: 32 on a GPU, 2 on the simulator]
    #[arg(long)]
    heads: Option<usize>,
    /// Heads of the keys and values [default: --heads]
    #[arg(long)]
    kv_heads: Option<usize>,
    /// Queries of each sequence [default: 4096 on a GPU, 512 on the simulator]
    #[arg(long)]
    q_len: Option<usize>,
    /// Keys of each sequence [default: --q-len]
    #[arg(long)]
    kv_len: Option<usize>,
    /// The values in one head of one token
    #[arg(long, default_value_t = 128)]
    head_dim: usize,
    /// Those in one head of the values and the output [default: --head-dim]
    #[arg(long)]
    value_dim: Option<usize>,
    /// The values are the first of the keys' elements, as in latent attention (MLA)
    #[arg(long)]
    latent: bool,
    /// Query i sees the keys up to i
    #[arg(long, num_args = 0..=1, default_value = "false", default_missing_value = "true", action = ArgAction::Set)]
    causal: bool,
    #[command(flatten)]
    direction: DirectionFlag,
    /// The backward pass may add in any order; `bench` has a row for that anyway, where it differs
    #[arg(long)]
    any_order: bool,
    /// Keep the keys and values in shuffled pages of so many tokens; the baseline's stay in order
    #[arg(long, value_name = "TOKENS")]
    page: Option<usize>,
    /// Spread the sequences' lengths from this up to --kv-len, evenly on a logarithmic scale
    #[arg(long, value_name = "TOKENS", requires = "page")]
    min_kv_len: Option<usize>,
    /// The keys that each row of the page table has room for [default: --kv-len]
    #[arg(long, value_name = "TOKENS", requires = "page")]
    capacity: Option<usize>,
    /// Add a sequence of so many new tokens; all queries are then packed, and causal as in decoding
    #[arg(long, value_name = "TOKENS", requires = "page")]
    chunk: Option<usize>,
    /// A block-sparse mask keeps one in so many blocks of 128 × 128 scores, along diagonals
    #[arg(long, value_name = "BLOCKS", conflicts_with = "page")]
    sparsity: Option<NonZeroUsize>,
    /// A query's bits depend on nothing else in the batch
    #[arg(long)]
    batch_invariant: bool,
    /// Keep the keys and values as e4m3; there is then no baseline
    #[arg(long)]
    fp8_cache: bool,
}

#[derive(Args)]
pub struct Paths {
    /// [batch, queries, heads, dim]
    #[arg(long, value_name = "TENSOR")]
    q: TensorPath,
    /// [batch, keys, kv heads, dim]
    #[arg(long, value_name = "TENSOR")]
    k: TensorPath,
    /// [batch, keys, kv heads, value dim]
    #[arg(long, value_name = "TENSOR")]
    v: TensorPath,
    /// A query sees no key after the one that is level with it; this says which that is
    #[arg(long, value_name = "ALIGNMENT")]
    causal: Option<Alignment>,
    /// The keys that a query sees on each side of the one level with it, or -1 for all; without
    /// --causal, the last query is level with the last key
    #[arg(long, value_name = "LEFT,RIGHT", allow_hyphen_values = true, value_parser = window)]
    window: Option<[Option<usize>; 2]>,
    /// What the products are multiplied by [default: 1/√dim]
    #[arg(long, allow_negative_numbers = true)]
    scale: Option<f32>,
    /// Replace each score by CAP · tanh(score / CAP)
    #[arg(long, value_name = "CAP", allow_negative_numbers = true)]
    soft_cap: Option<f32>,
    /// Add ALiBi's penalty for distance, after the cap
    #[arg(long)]
    alibi: bool,
    /// Added to the scores last; it broadcasts to [batch, heads, queries, keys]
    #[arg(long, value_name = "TENSOR")]
    bias: Option<TensorPath>,
    /// Bools, true where a query sees a key; it broadcasts likewise
    #[arg(long, value_name = "TENSOR")]
    mask: Option<TensorPath>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Alignment {
    /// The first query and the first key, as in PyTorch
    TopLeft,
    /// The last query and the last key, as in FlashAttention
    BottomRight,
}

fn window(text: &str) -> Result<[Option<usize>; 2], &'static str> {
    let side = |text: &str| {
        if text == "-1" {
            Some(None)
        } else {
            text.parse().ok().map(Some)
        }
    };
    let (left, right) = text.split_once(',').unwrap_or((text, text));
    side(left)
        .zip(side(right))
        .map(Into::into)
        .ok_or("expected LEFT,RIGHT, each a count of keys or -1")
}

/// A causal mask is top-left, as cuDNN's is.
pub(super) fn from_sizes(sizes: Sizes, setting: Setting) -> Result<Attention> {
    let batch = setting.size(sizes.batch, 4, 1);
    let heads = setting.size(sizes.heads, 32, 2);
    let queries = setting.size(sizes.q_len, 4096, 512);
    let keys = sizes.kv_len.unwrap_or(queries);
    ensure!(
        batch.min(queries).min(keys) > 0,
        "there are no scores, so there is nothing to check"
    );

    let Sizes {
        page, fp8_cache, ..
    } = sizes;
    let pass = if sizes.direction.is_backward() {
        ensure!(
            page.is_none() && !fp8_cache && !sizes.latent,
            "the backward pass takes no paged or 8-bit cache, and no latent one"
        );
        ensure!(
            setting.dtype.ty().bytes() == 2,
            "the backward pass takes bf16 or f16, not {}",
            setting.dtype
        );
        Pass::Backward {
            in_any_order: sizes.any_order,
        }
    } else {
        let layout = page.map(|size| Layout {
            size,
            sequences: batch,
            queries,
            keys: [sizes.min_kv_len.unwrap_or(keys), keys],
            capacity: sizes.capacity.unwrap_or(keys),
            chunk: sizes.chunk,
        });
        Pass::Forward(Cache {
            pages: layout.map(Pages::new).transpose()?.map(Arc::new),
            is_fp8: fp8_cache,
            is_latent: sizes.latent,
        })
    };
    let cache = |size| [batch, keys, sizes.kv_heads.unwrap_or(heads), size];
    let shapes = [
        [batch, queries, heads, sizes.head_dim],
        cache(sizes.head_dim),
        cache(sizes.value_dim.unwrap_or(sizes.head_dim)),
    ];
    let mask = if sizes.chunk.is_some() {
        Mask::causal(Align::BottomRight)
    } else if sizes.causal {
        Mask::causal(Align::TopLeft)
    } else {
        Mask::default()
    };
    Ok(Attention {
        ty: setting.dtype.ty(),
        shapes,
        mask,
        scores: Scores::default(),
        sparsity: sizes.sparsity.map(NonZeroUsize::get),
        is_batch_invariant: sizes.batch_invariant,
        pass,
    })
}

pub(super) fn from_files(paths: Paths, files: &mut Files) -> Result<Attention> {
    let mut read = |flag, path| {
        let input = files.read(flag, path)?;
        let shape = <[usize; 4]>::try_from(input.shape()).ok();
        shape.with_context(|| {
            format!(
                "{}, and must have [batch, length, heads, dim]",
                input.described()
            )
        })
    };
    let shapes = [
        read("--q", &paths.q)?,
        read("--k", &paths.k)?,
        read("--v", &paths.v)?,
    ];
    let [[batch, queries, heads, _], [_, keys, ..], _] = shapes;

    let mut read = |flag, path: &Option<TensorPath>, neutral| {
        let Some(path) = path else {
            return files.repeat(neutral, &[1; 4]).map(|()| vec![1; 4]);
        };
        let input = files.read(flag, path)?;
        input.check_broadcast(
            "[batch, heads, queries, keys]",
            &[batch, heads, queries, keys],
        )?;
        let ty = input.tensor.ty;
        ensure!(
            flag != "--mask" || ty == Type::Bool,
            "{} holds {ty}, and must hold bools; see --bias",
            input.name
        );
        ensure!(
            flag != "--bias" || ty != Type::Bool,
            "{} holds bools, and must hold numbers; see --mask",
            input.name
        );
        Ok(shape::padded(&input.tensor.shape, 4))
    };
    let has_tensors = paths.bias.is_some() || paths.mask.is_some();
    let tensors = if has_tensors {
        Some([
            read("--bias", &paths.bias, 0.0)?,
            read("--mask", &paths.mask, 1.0)?,
        ])
    } else {
        None
    };
    let scores = Scores {
        scale: paths.scale,
        soft_cap: paths.soft_cap,
        has_alibi: paths.alibi,
        tensors,
    };

    let [left, right] = paths.window.unwrap_or_default();
    let mask = match paths.causal {
        None => Mask {
            left,
            right,
            ..Mask::default()
        },
        Some(Alignment::TopLeft) => Mask {
            left,
            ..Mask::causal(Align::TopLeft)
        },
        Some(Alignment::BottomRight) => Mask {
            left,
            ..Mask::causal(Align::BottomRight)
        },
    };
    Ok(Attention {
        ty: files.dtype()?.ty(),
        shapes,
        mask,
        scores,
        sparsity: None,
        is_batch_invariant: false,
        pass: PLAIN,
    })
}
