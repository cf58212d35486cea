//! The library's plans of attention.

use std::ops::Range;

use anyhow::Result;
use warploom::ops::attention::{self, Batch, Gradients, Output, Saved};
use warploom::prelude::*;

use super::{Attention, Cache, DENSE, Scores};
use crate::array::Operands;
use crate::bench::{Baseline, Vendor};
use crate::plan::Plan;

fn layer<T: Float + Factor<Product: Float>>(problem: &Attention) -> attention::Attention<T> {
    let [[_, _, heads, size], [_, _, kv_heads, _], [.., value_size]] = problem.shapes;
    let Scores {
        scale,
        soft_cap,
        has_alibi,
        ..
    } = problem.scores;
    let layer = attention::Attention::new(heads, size)
        .kv_heads(kv_heads)
        .value_size(value_size)
        .mask(problem.mask);
    let layer = scale.into_iter().fold(layer, attention::Attention::scale);
    let layer = soft_cap
        .into_iter()
        .fold(layer, attention::Attention::soft_cap);
    let layer = if has_alibi { layer.alibi() } else { layer };
    if problem.is_batch_invariant {
        layer.batch_invariant()
    } else {
        layer
    }
}

fn batch<'a, T: Float, C: Float>(
    operands: &mut Operands<'a>,
    cache: &Cache,
) -> Result<Batch<'a, T, C>> {
    let [q, k] = operands.take();
    let batch = match operands.next_if(!cache.is_latent) {
        Some(v) => Batch::new(q.read()?, k.read()?, v.read()?),
        None => Batch::latent(q.read()?, k.read()?),
    };
    let Some(pages) = &cache.pages else {
        return Ok(batch);
    };
    let [table, lengths] = operands.take();
    let batch = batch.pages(table.read()?).key_lengths(lengths.read()?);
    Ok(match operands.next_if(pages.offsets.is_some()) {
        Some(offsets) => batch.query_offsets(offsets.read()?),
        None => batch,
    })
}

/// The batch with its block-sparse mask, if that is the next operand.
fn masked<'a, T: Float, C: Float>(
    batch: Batch<'a, T, C>,
    operands: &mut Operands<'a>,
    is_sparse: bool,
) -> Result<Batch<'a, T, C>> {
    Ok(match operands.next_if(is_sparse) {
        Some(states) => batch.block_mask(states.read()?),
        None => batch,
    })
}

pub(super) fn forward<T: Float + Factor<Product: Float>, C: Float>(
    problem: &Attention,
    device: &Device,
) -> Result<Plan> {
    if problem.scores.tensors.is_some() {
        return biased::<T>(problem, device);
    }
    let plan = layer::<T>(problem).build(device)?;
    let cache = problem.cache();
    let is_sparse = problem.sparsity.is_some();
    Plan::new(move |stream, mut operands| {
        let batch = masked(
            batch::<T, C>(&mut operands, &cache)?,
            &mut operands,
            is_sparse,
        )?;
        Ok(plan.run(stream, batch, (), operands.next().write()?)?)
    })
}

/// The baseline of a batch with a chunk: the other sequences in one run, and the chunk in another.
pub(super) fn apart<T: Float + Factor<Product: Float>, C: Float>(
    problem: &Attention,
    device: &Device,
) -> Result<Baseline> {
    let plan = layer::<T>(problem).build(device)?;
    let is_latent = problem.cache().is_latent;
    let [[sequences, queries, heads, _], ..] = problem.shapes;
    let run = move |_, stream: &Stream, mut operands: Operands| {
        let [q, k] = operands.take();
        let v = operands
            .next_if(!is_latent)
            .map(|v| v.read::<C, 4>())
            .transpose()?;
        let [table, lengths, _, out] = operands.take();
        let (q, k) = (q.read::<T, 4>()?, k.read::<C, 4>()?);
        let (table, lengths) = (table.read::<u32, 2>()?, lengths.read::<u32, 1>()?);
        let run = |q, rows: Range<usize>, out| {
            let batch = v.map_or(Batch::latent(q, k), |v| Batch::new(q, k, v));
            let batch = batch
                .pages(table.slice(0, rows.clone())?)
                .key_lengths(lengths.slice(0, rows)?);
            plan.run(stream, batch, (), out)
        };
        let cut = sequences * queries;
        let [decoded, prefilled] = out.write::<T::Product, 4>()?.split_at(1, cut)?;
        let [shape, out_shape] =
            [q.shape(), decoded.shape()].map(|[.., size]| [sequences, queries, heads, size]);
        run(
            q.slice(1, ..cut)?.reshape(shape)?,
            0..sequences,
            decoded.reshape(out_shape)?,
        )?;
        Ok(run(
            q.slice(1, cut..)?,
            sequences..sequences + 1,
            prefilled,
        )?)
    };
    Ok(Baseline::Vendor(Vendor::new(
        "its two parts".into(),
        1,
        run,
    )))
}

fn biased<T: Float + Factor<Product: Float>>(problem: &Attention, device: &Device) -> Result<Plan> {
    let place = |at: &attention::Position| [at.sequence, at.head, at.query, at.key];
    let plan = layer::<T>(problem)
        .inputs::<(In<T, 4>, In<u8, 4>)>()
        .score(move |score, at, (bias, _)| score + bias.load(place(at)).cast::<f32>())
        .visible(move |at, (_, mask)| mask.load(place(at)).ne(0))
        .build(device)?;
    let [[sequences, queries, heads, _], [_, keys, ..], _] = problem.shapes;
    let scores = [sequences, heads, queries, keys];
    Plan::new(move |stream, mut operands| {
        let batch = batch::<T, T>(&mut operands, &DENSE)?;
        let [bias, mask, out] = operands.take();
        let inputs = (
            bias.read::<T, 4>()?.broadcast(scores)?,
            mask.read::<u8, 4>()?.broadcast(scores)?,
        );
        Ok(plan.run(stream, batch, inputs, out.write()?)?)
    })
}

pub(super) fn backward<T: Half>(
    problem: &Attention,
    device: &Device,
    in_any_order: bool,
) -> Result<Plan> {
    let plan = layer::<T>(problem).backward(device)?;
    let plan = if in_any_order {
        plan.in_any_order()
    } else {
        plan
    };
    let is_sparse = problem.sparsity.is_some();
    Plan::new(move |stream, mut operands| {
        let batch = batch(&mut operands, &DENSE)?;
        let [out, d_out, log_sum_exp] = operands.take();
        let batch = masked(batch, &mut operands, is_sparse)?;
        let [dq, dk, dv] = operands.take();
        let saved = Saved::new(out.read()?, log_sum_exp.read()?, d_out.read()?);
        Ok(plan.run(
            stream,
            batch,
            (),
            saved,
            Gradients::new(dq.write()?, dk.write()?, dv.write()?),
        )?)
    })
}

/// Runs the forward pass, for the backward pass's inputs.
pub(super) fn run_for_training<T: Half>(
    problem: &Attention,
    device: &Device,
    stream: &Stream,
    mut operands: Operands,
) -> Result<()> {
    let batch = batch::<T, T>(&mut operands, &DENSE)?;
    let [out, _, log_sum_exp] = operands.take();
    let batch = masked(batch, &mut operands, problem.sparsity.is_some())?;
    let output = Output::new(out.write()?).log_sum_exp(log_sum_exp.write()?);
    Ok(layer::<T>(problem)
        .build(device)?
        .run(stream, batch, (), output)?)
}
