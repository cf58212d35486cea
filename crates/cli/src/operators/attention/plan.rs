//! The library's plans of attention.

use anyhow::Result;
use warploom::ops::attention::{self, Batch, Gradients, Output, Saved};
use warploom::prelude::*;

use super::{Attention, Cache, DENSE, Pass, Scores};
use crate::array::Operands;
use crate::plan::Plan;

fn layer<T: Half>(problem: &Attention) -> attention::Attention<T> {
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

fn batch<'a, T: Half, C: Float>(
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

pub(super) fn of<T: Half>(problem: &Attention, device: &Device) -> Result<Plan> {
    match problem.pass {
        _ if problem.scores.tensors.is_some() => biased::<T>(problem, device),
        Pass::Forward(Cache { is_fp8: false, .. }) => forward::<T, T>(problem, device),
        Pass::Forward(Cache { is_fp8: true, .. }) => forward::<T, e4m3>(problem, device),
        Pass::Backward { in_any_order } => backward::<T>(problem, device, in_any_order),
    }
}

fn forward<T: Half, C: Float>(problem: &Attention, device: &Device) -> Result<Plan> {
    let plan = layer::<T>(problem).build(device)?;
    let cache = problem.cache();
    Plan::new(move |stream, mut operands| {
        let batch = batch::<T, C>(&mut operands, &cache)?;
        Ok(plan.run(stream, batch, (), operands.next().write()?)?)
    })
}

fn biased<T: Half>(problem: &Attention, device: &Device) -> Result<Plan> {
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

fn backward<T: Half>(problem: &Attention, device: &Device, in_any_order: bool) -> Result<Plan> {
    let plan = layer::<T>(problem).backward(device)?;
    let plan = if in_any_order {
        plan.in_any_order()
    } else {
        plan
    };
    Plan::new(move |stream, mut operands| {
        let batch = batch(&mut operands, &DENSE)?;
        let [out, d_out, log_sum_exp, dq, dk, dv] = operands.take();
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
    let output = Output::new(out.write()?).log_sum_exp(log_sum_exp.write()?);
    Ok(layer::<T>(problem)
        .build(device)?
        .run(stream, batch, (), output)?)
}
