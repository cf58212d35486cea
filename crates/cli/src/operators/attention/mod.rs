//! Attention over tensors of `[batch, length, heads, dim]`, and its gradients.

mod baseline;
mod flags;
mod pages;
mod plan;
mod reference;

use std::sync::Arc;

use anyhow::Result;
use warploom::lang::ir::Type;
use warploom::lang::{Distribution, Target, bf16, e4m3, f16};
use warploom::ops::attention::{Align, BackwardConfig, MASK_BLOCK, Mask};
use warploom::{Device, Stream};

use self::pages::Pages;
use crate::array::{Operands, Spec};
use crate::bench::{Baseline, Samples, Values};
use crate::dtype::{Dtype, product};
use crate::entry::Entry;
use crate::plan::Plan;
use crate::problem::{Fill, MAX_ERROR, NORMAL, Problem, Tensors};

pub fn entry() -> Entry {
    Entry::new(
        "attention",
        "softmax(scale · q·kᵀ) · v",
        &[Dtype::BF16, Dtype::F16, Dtype::F32, Dtype::E4M3],
        flags::from_sizes,
    )
    .runs(flags::from_files)
    .draws(|draw| {
        let kv_heads = draw.among("kv-heads", &[1, 2, 8, 12]);
        draw.among("heads", &[1, 4, 8].map(|group| group * kv_heads));
        let dim = draw.among("head-dim", &[32, 64, 80, 96, 128, 128, 256]);
        draw.spend(kv_heads * dim);
        let keys = draw.factor("kv-len", 16..=32_768);
        draw.among("q-len", &[1, keys.div_ceil(16), keys]);
        draw.rest("batch");
        ["any-order", "latent", "batch-invariant"]
            .into_iter()
            .for_each(|flag| draw.omit(flag));
    })
}

#[derive(Clone)]
struct Attention {
    ty: Type,
    /// The shapes of q, k and v, as if the cache were not paged.
    shapes: [[usize; 4]; 3],
    mask: Mask,
    scores: Scores,
    /// A block-sparse mask, which is the last input, keeps one in so many blocks of each row.
    sparsity: Option<usize>,
    is_batch_invariant: bool,
    pass: Pass,
}

/// What changes the scores, in this order.
#[derive(Clone, Default)]
struct Scores {
    scale: Option<f32>,
    soft_cap: Option<f32>,
    has_alibi: bool,
    /// The shapes of a bias and of a mask, which follow v.
    tensors: Option<[Vec<usize>; 2]>,
}

#[derive(Clone)]
enum Pass {
    Forward(Cache),
    /// The output, its gradient and the log-sum-exp follow v.
    Backward {
        in_any_order: bool,
    },
}

/// How the forward pass has its keys and values.
#[derive(Clone)]
struct Cache {
    /// Their tensors follow v.
    pages: Option<Arc<Pages>>,
    is_fp8: bool,
    /// Whether the values are a part of the keys, and there is no v.
    is_latent: bool,
}

const DENSE: Cache = Cache {
    pages: None,
    is_fp8: false,
    is_latent: false,
};
const PLAIN: Pass = Pass::Forward(DENSE);

/// Whether a benchmark's block-sparse mask keeps the block at a row and a column.
fn keeps_block(sparsity: Option<usize>, [row, column]: [usize; 2]) -> bool {
    sparsity.is_none_or(|period| row % period == column % period)
}

impl Attention {
    fn cache(&self) -> Cache {
        match &self.pass {
            Pass::Forward(cache) => cache.clone(),
            Pass::Backward { .. } => DENSE,
        }
    }

    fn cache_type(&self) -> Type {
        if self.cache().is_fp8 {
            Type::E4M3
        } else {
            self.ty
        }
    }

    /// The shapes that q, k, v and the output have in memory.
    fn stored_shapes(&self) -> [[usize; 4]; 4] {
        let [mut q, mut k, mut v] = self.shapes;
        if let Some(pages) = self.cache().pages {
            [k, v] = [k, v].map(|[.., heads, size]| [pages.count, pages.size, heads, size]);
            if let Some(&[.., tokens]) = pages.offsets.as_deref() {
                q = [1, tokens, q[2], q[3]];
            }
        }
        [q, k, v, [q[0], q[1], q[2], v[3]]]
    }

    /// The sum over the sequences of a function of their queries, and of the keys that those see. A
    /// benchmark's mask is causal, or none.
    fn total(&self, of_sequence: impl Fn(f64, f64) -> f64) -> f64 {
        let each = |[queries, keys]: [usize; 2]| {
            let is_cut = self.mask == Mask::causal(Align::TopLeft);
            of_sequence(
                queries as f64,
                if is_cut { keys.min(queries) } else { keys } as f64,
            )
        };
        let [[batch, queries, ..], [_, keys, ..], _] = self.shapes;
        match self.cache().pages {
            Some(pages) => pages.lengths.iter().copied().map(each).sum(),
            None => batch as f64 * each([queries, keys]),
        }
    }

    /// The inputs that hold the keys and the values.
    fn cache_inputs(&self) -> std::ops::Range<usize> {
        1..3 - usize::from(self.cache().is_latent)
    }
}

impl Problem for Attention {
    fn tensors(&self) -> Result<Tensors> {
        let [q @ [batch, queries, heads, _], k, v, out] = self.stored_shapes();
        let ty = self.ty;
        let mut tensors = Tensors::default()
            .input(ty, &q, NORMAL)
            .input(self.cache_type(), &k, NORMAL)
            .input_if(!self.cache().is_latent, self.cache_type(), &v, NORMAL);
        if let Some([bias, mask]) = &self.scores.tensors {
            tensors = tensors
                .input(ty, bias, NORMAL)
                .input(Type::U8, mask, Fill::Integers(0..2));
        }
        if let Some(pages) = self.cache().pages {
            tensors = pages.add_inputs(tensors);
        }
        let tensors = match self.pass {
            Pass::Forward(_) => tensors.output(product(ty), &out),
            Pass::Backward { .. } => tensors
                .input(ty, &out, Fill::Derived)
                .input(ty, &out, NORMAL)
                .input(Type::F32, &[batch, heads, queries], Fill::Derived)
                .output(ty, &q)
                .output(ty, &k)
                .output(ty, &v),
        };
        let [rows, columns] = [0, 1].map(|side| self.shapes[side][1].div_ceil(MASK_BLOCK));
        let sparsity = self.sparsity;
        let state =
            move |index| f64::from(keeps_block(sparsity, [index / columns, index % columns]));
        Ok(tensors.input_if(
            sparsity.is_some(),
            Type::U8,
            &[1, 1, rows, columns],
            Fill::Computed(Arc::new(state)),
        ))
    }

    fn plan(&self, device: &Device) -> Result<Plan> {
        match self.pass {
            Pass::Forward(_) => with_type!(self.ty, T in [bf16, f16, f32, e4m3] => {
                with_type!(self.cache_type(), C in [T, e4m3] => plan::forward::<T, C>(self, device))
            }),
            Pass::Backward { in_any_order } => {
                with_type!(self.ty, T in halves => plan::backward::<T>(self, device, in_any_order))
            }
        }
    }

    fn derive(&self, device: &Device, stream: &Stream, operands: Operands) -> Result<()> {
        let Pass::Backward { .. } = self.pass else {
            return Ok(());
        };
        with_type!(self.ty, T in halves => plan::run_for_training::<T>(self, device, stream, operands))
    }

    fn expected(&self, inputs: &[Values]) -> Result<Vec<Samples>> {
        with_type!(self.ty, T in [bf16, f16, f32, e4m3] => Ok(reference::expected::<T>(self, inputs)))
    }

    /// Of the keys and values only those that are seen, and of a page table nothing.
    fn bytes(&self, tensors: &Tensors) -> usize {
        let of_token = |input: usize| {
            let (spec, _) = &tensors.inputs[input];
            Spec::new(spec.ty, &spec.shape[2..]).bytes()
        };
        let seen =
            self.total(|_, keys| keys) as usize * self.cache_inputs().map(of_token).sum::<usize>();
        let others = tensors.inputs[self.cache_inputs().end..]
            .iter()
            .filter(|(spec, _)| spec.ty != Type::U32);
        let read = tensors.inputs[..1]
            .iter()
            .chain(others)
            .map(|(spec, _)| spec.bytes());
        seen + read.sum::<usize>() + tensors.output_bytes()
    }

    /// Of the products for the scores that the mask leaves: two forward, and five backward.
    fn operations(&self) -> Option<f64> {
        let [
            [_, queries, heads, size],
            [_, _, kv_heads, _],
            [.., value_size],
        ] = self.shapes.map(|shape| shape.map(|it| it as f64));
        let hidden = |queries: f64, keys: f64| match self.mask.right {
            Some(_) => queries.min(keys).powi(2) / 2.0,
            None => 0.0,
        };
        let scores = self.total(|queries, keys| queries * keys - hidden(queries, keys))
            / self.sparsity.unwrap_or(1) as f64;
        let columns = match self.pass {
            Pass::Forward(_) => size + value_size,
            Pass::Backward { .. } => 3.0 * size + 2.0 * value_size,
        };
        // With few queries for each key, it is the cache's bytes that take the time.
        (queries * heads > 64.0 * kv_heads).then_some(2.0 * scores * heads * columns)
    }

    fn baseline(&self, device: &Device, stream: &warploom::cuda::Stream) -> Result<Baseline> {
        if self
            .cache()
            .pages
            .is_some_and(|pages| pages.offsets.is_some())
        {
            return with_type!(self.ty, T in [bf16, f16, f32, e4m3] => {
                with_type!(self.cache_type(), C in [T, e4m3] => plan::apart::<T, C>(self, device))
            });
        }
        baseline::cudnn(self, stream)
    }

    /// Probabilities in `e4m3` are each off by 2.5% on average.
    fn max_error(&self) -> f64 {
        if self.ty == Type::E4M3 {
            4e-2
        } else {
            MAX_ERROR
        }
    }

    fn footprint(&self, tensors: &Tensors) -> usize {
        tensors.inputs[..self.cache_inputs().end]
            .iter()
            .fold(0, |bytes, (spec, _)| bytes.saturating_add(spec.bytes()))
    }

    fn sizes(&self, _: &Tensors) -> Vec<usize> {
        let [[batch, queries, heads, size], [_, keys, ..], _] = self.shapes;
        vec![batch, queries, keys, heads, size]
    }

    fn variant(&self) -> Option<Box<dyn Problem>> {
        let Pass::Backward { .. } = self.pass else {
            return None;
        };
        Some(Box::new(Self {
            pass: Pass::Backward { in_any_order: true },
            ..self.clone()
        }))
    }

    fn needs_variant(&self, config: &str) -> Option<&'static str> {
        let Pass::Backward { .. } = self.pass else {
            return None;
        };
        config
            .parse()
            .is_ok_and(|config: BackwardConfig| config.queries.is_none())
            .then_some("-any-order")
    }

    fn distribution(&self, config: &str, target: Target) -> Result<Distribution> {
        Ok(config
            .parse::<BackwardConfig>()?
            .keys
            .distribution(target)?)
    }
}
