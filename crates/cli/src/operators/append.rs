//! Adding tokens to attention's cache.

use anyhow::{Result, ensure};
use clap::Args;
use warploom::Device;
use warploom::lang::e4m3;
use warploom::lang::ir::Type;
use warploom::ops::attention::{Attention, CacheMut, Rotary, reference};
use warploom::ops::check::Expected;
use warploom::ops::elementwise::RopeStyle;

use crate::array::Spec;
use crate::bench::{Samples, Values, exactly, near};
use crate::dtype::HALVES;
use crate::entry::{Entry, Setting};
use crate::plan::Plan;
use crate::problem::{Fill, NORMAL, Problem, Tensors};
use crate::shape::unravel;

const SAMPLES: usize = 4096;
const EPSILON: f32 = 1e-6;

pub fn entry() -> Entry {
    Entry::new(
        "attention-append",
        "Copies new keys and values to the end of a cache",
        HALVES,
        from_sizes,
    )
    .draws(|draw| {
        let heads = draw.among("kv-heads", &[1, 2, 4, 8, 32]);
        let dim = draw.among("head-dim", &[64, 80, 128, 256]);
        draw.spend(heads * dim);
        let new = draw.factor("q-len", 1..=4096);
        draw.rest("batch");
        let page = if draw.one_in(2) {
            draw.among("page", &[1, 16, 64])
        } else {
            1
        };
        draw.set("kv-len", (2 * new).next_multiple_of(page));
        if draw.one_in(3) {
            draw.among("rope-heads", &[heads, 4 * heads]);
        } else {
            draw.omit("norm");
        }
    })
}

#[derive(Args)]
struct Sizes {
    /// Sequences [default: 32 on a GPU, 2 on the simulator]
    #[arg(long)]
    batch: Option<usize>,
    /// Heads of the keys and values
    #[arg(long, default_value_t = 8)]
    kv_heads: usize,
    /// New tokens of each sequence [default: 1024 on a GPU, 16 on the simulator]
    #[arg(long)]
    q_len: Option<usize>,
    /// Tokens of each sequence, the new ones included [default: --q-len]
    #[arg(long)]
    kv_len: Option<usize>,
    /// The values in one head of one token
    #[arg(long, default_value_t = 128)]
    head_dim: usize,
    /// The cache is in shuffled pages of so many tokens
    #[arg(long, value_name = "TOKENS")]
    page: Option<usize>,
    /// The cache is of e4m3
    #[arg(long)]
    fp8_cache: bool,
    /// Also give RoPE to the keys, and to queries of so many heads
    #[arg(long, value_name = "HEADS")]
    rope_heads: Option<usize>,
    /// Give each of those heads an RMS norm first
    #[arg(long, requires = "rope_heads")]
    norm: bool,
}

struct Append {
    new: Spec,
    /// As if it were not paged.
    cache: Spec,
    page: Option<usize>,
    /// Those that turn. The cosines, the sines, they and any two weights are the last inputs.
    queries: Option<Spec>,
    has_norm: bool,
}

fn from_sizes(sizes: Sizes, setting: Setting) -> Result<Append> {
    let batch = setting.size(sizes.batch, 32, 2);
    let new = setting.size(sizes.q_len, 1024, 16);
    let all = sizes.kv_len.unwrap_or(new);
    let page = sizes.page.unwrap_or(1);
    let ty = setting.dtype.ty();
    ensure!(
        (1..=all).contains(&new),
        "--q-len is {new}, and must be from 1 to --kv-len, which is {all}"
    );
    ensure!(
        all.is_multiple_of(page),
        "{all} keys are not whole pages of {page}"
    );
    let spec = |ty, tokens| Spec::new(ty, &[batch, tokens, sizes.kv_heads, sizes.head_dim]);
    Ok(Append {
        new: spec(ty, new),
        cache: spec(if sizes.fp8_cache { Type::E4M3 } else { ty }, all),
        page: sizes.page,
        queries: (sizes.rope_heads)
            .map(|heads| Spec::new(ty, &[batch, new, heads, sizes.head_dim])),
        has_norm: sizes.norm,
    })
}

impl Append {
    /// What an element of the new keys, or of the queries, should become.
    fn turned(&self, inputs: &[Values], is_query: bool, index: usize) -> Expected {
        let Some(queries) = &self.queries else {
            return exactly(inputs[0].at(index));
        };
        let [cos, sin, q, weights @ ..] = &inputs[3 + usize::from(self.page.is_some())..] else {
            unreachable!("a rotary embedding has its tables and its queries");
        };
        let (values, spec) = if is_query {
            (q, queries)
        } else {
            (&inputs[0], &self.new)
        };
        let at = unravel(&spec.shape, index);
        let size = spec.shape[3];
        let position = self.cache.shape[1] - spec.shape[1] + at[1];
        let row =
            |values: &Values, row: usize, len: usize| values.range(row * len..(row + 1) * len);
        let [cos, sin] = [cos, sin].map(|table| row(table, position, size / 2));
        let weight = (weights.get(usize::from(!is_query))).map(|weight| row(weight, 0, size));
        let norm = weight.as_deref().map(|weight| (weight, EPSILON.into()));
        let head = row(values, index / size, size);
        near(
            reference::rotated(&head, RopeStyle::Halves, [&cos, &sin], norm)[at[3]],
            16.0,
        )
    }
}

impl Problem for Append {
    fn tensors(&self) -> Result<Tensors> {
        let Self {
            new, cache, page, ..
        } = self;
        let [batch, tokens, _, size] = cache.shape[..].try_into()?;
        let tensors = Tensors::default()
            .input(new.ty, &new.shape, NORMAL)
            .input(new.ty, &new.shape, NORMAL)
            .input(Type::U32, &[batch], Fill::Listed(vec![tokens as f64]))
            .input_if(
                page.is_some(),
                Type::U32,
                &[batch, tokens / page.unwrap_or(1)],
                Fill::Shuffled,
            )
            .output(cache.ty, &cache.shape)
            .output(cache.ty, &cache.shape)
            .partly_written();
        let Some(queries) = &self.queries else {
            return Ok(tensors);
        };
        Ok(tensors
            .input(Type::F32, &[tokens, size / 2], Fill::Uniform(-1.0..1.0))
            .input(Type::F32, &[tokens, size / 2], Fill::Uniform(-1.0..1.0))
            .input(new.ty, &queries.shape, NORMAL)
            .input_if(self.has_norm, new.ty, &[size], NORMAL)
            .input_if(self.has_norm, new.ty, &[size], NORMAL)
            .output(new.ty, &queries.shape))
    }

    fn plan(&self, device: &Device) -> Result<Plan> {
        let [batch, tokens, heads, size] = self.cache.shape[..].try_into()?;
        let page = self.page.unwrap_or(tokens);
        let stored = [batch.saturating_mul(tokens / page), page, heads, size];
        let is_paged = self.page.is_some();
        let has_norm = self.has_norm;
        let q_heads = self.queries.as_ref().map(|queries| queries.shape[2]);
        with_type!(self.new.ty, T in halves => with_type!(self.cache.ty, C in [T, e4m3] => {
            let layer = Attention::<T>::new(q_heads.unwrap_or(heads), size).kv_heads(heads);
            let plan = layer.append(device)?;
            Plan::new(move |stream, mut operands| {
                let [k, v, lengths] = operands.take();
                let table = operands.next_if(is_paged);
                let turned = q_heads.map(|_| operands.take::<3>());
                let weights = has_norm.then(|| operands.take::<2>());
                let [keys, values] = operands.take().map(|cache| cache.reshape(&stored).write::<C, 4>());
                let mut cache = CacheMut::new(keys?, values?, lengths.read()?);
                if let Some(table) = table {
                    cache = cache.pages(table.read()?);
                }
                let Some([cos, sin, q]) = turned else {
                    return Ok(plan.run(stream, k.read()?, v.read()?, cache)?);
                };
                let mut rotary = Rotary::new(RopeStyle::Halves, cos.read()?, sin.read()?)
                    .queries(q.read()?, operands.next().write()?);
                if let Some([q_weight, k_weight]) = weights {
                    rotary = rotary.rms_norm(q_weight.read()?, k_weight.read()?, EPSILON);
                }
                Ok(plan.run_rotary(stream, k.read()?, v.read()?, cache, rotary)?)
            })
        }))
    }

    fn expected(&self, inputs: &[Values]) -> Result<Vec<Samples>> {
        let new = self.new.shape[1];
        let all = self.cache.shape[1];
        let row = self.new.shape[2] * self.new.shape[3];
        let place = |sequence: usize, token: usize, column: usize| {
            let slot = sequence * all + token;
            self.page.map_or(slot, |page| {
                inputs[3].at(slot / page) as usize * page + slot % page
            }) * row
                + column
        };
        let samples = |expected: &(dyn Fn(usize) -> Expected + Sync)| {
            Samples::gather(Samples::choose(&self.new.shape, SAMPLES), &|index| {
                let at = unravel(&self.new.shape, index);
                let column = index % row;
                let written = (place(at[0], all - new + at[1], column), expected(index));
                // The token before the new ones keeps its poison.
                let kept =
                    (all > new).then(|| (place(at[0], all - new - 1, column), exactly(f64::NAN)));
                [written].into_iter().chain(kept).collect()
            })
        };
        let keys = samples(&|index| self.turned(inputs, false, index));
        let values = samples(&|index| exactly(inputs[1].at(index)));
        let queries = (self.queries.as_ref())
            .map(|queries| Samples::of(&queries.shape, &|index| self.turned(inputs, true, index)));
        Ok([keys, values].into_iter().chain(queries).collect())
    }

    fn bytes(&self, _: &Tensors) -> usize {
        let queries = self.queries.as_ref().map_or(0, Spec::bytes);
        2 * (self.new.bytes() + Spec::new(self.cache.ty, &self.new.shape).bytes() + queries)
    }
}
