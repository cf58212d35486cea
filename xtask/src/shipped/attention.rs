//! Attention's default kernels, for each size of head that changes them, and in each form on one
//! size.

use warploom::ops::attention::{
    Align, Attention, BackwardConfig, Batch, CacheMut, Gradients, Mask, Output, Rotary, Saved,
};
use warploom::ops::elementwise::RopeStyle;
use warploom::ops::{DryRun, warm};
use warploom::prelude::{Device, Target, Tensor, bf16, e4m3, f16};

use warploom::{TensorView, TensorViewMut};

use super::Named;
use crate::Result;

pub(super) fn kernels(device: &Device) -> Result<Named> {
    Ok([all_forms(device)?, f16_gradients(device)?, served(device)?].concat())
}

/// What a server runs: mixed batches and steps of decode, from pages.
fn served(device: &Device) -> Result<Named> {
    let stream = &device.stream()?;
    let layer = |heads, kv_heads, sizes: [usize; 2]| {
        let layer = Attention::<bf16>::new(heads, sizes[0]).kv_heads(kv_heads);
        (
            layer
                .value_size(sizes[1])
                .mask(Mask::causal(Align::BottomRight)),
            [heads, kv_heads],
            sizes,
        )
    };
    let (llama, heads, sizes) = layer(32, 8, [128; 2]);
    let mut layers = vec![
        ("mixed", (llama.clone(), heads, sizes)),
        ("batch-invariant", (llama.batch_invariant(), heads, sizes)),
        ("latent", layer(16, 1, [576, 512])),
        ("latent", layer(128, 1, [576, 512])),
    ];
    if device.target().shared_bytes() > 64 << 10 {
        layers.push(("heads of 512", layer(8, 2, [512; 2])));
    }
    let mut kernels = Vec::new();
    for (name, (layer, [heads, kv_heads], [size, value_size])) in layers {
        let plan = layer.build(device)?;
        let cache = TensorView::<bf16, 4>::placeholder([4096, 16, kv_heads, size])?;
        for [batch, tokens] in [[1, 2080], [33, 1]] {
            let q = TensorView::placeholder([batch, tokens, heads, size])?;
            let out = TensorViewMut::placeholder([batch, tokens, heads, value_size])?;
            let keys = if size == value_size {
                Batch::new(q, cache, cache)
            } else {
                Batch::latent(q, cache)
            };
            let mut keys = keys
                .pages(TensorView::placeholder([33, 512])?)
                .key_lengths(TensorView::placeholder([33])?);
            if batch == 1 {
                keys = keys.query_offsets(TensorView::placeholder([34])?);
            }
            let traced = DryRun::of(stream, || plan.run(stream, keys, (), out))?.kernels;
            kernels.extend(traced.into_iter().map(|kernel| (name.to_owned(), kernel)));
        }
    }
    Ok(kernels)
}

/// The backward pass in `f16`, which scales dS.
fn f16_gradients(device: &Device) -> Result<Named> {
    let mut kernels = Vec::new();
    for size in [64, 96, 128, 256] {
        let stream = &device.stream()?;
        let heads = || Tensor::placeholder([1, 8192, 8, size]);
        let [x, mut dq, mut dk, mut dv] = [heads()?, heads()?, heads()?, heads()?];
        let logarithms = Tensor::placeholder([1, 8, 8192])?;
        let causal = Attention::<f16>::new(8, size).mask(Mask::causal(Align::BottomRight));
        let plan = causal.backward(device)?;
        let gradients = Gradients::new(&mut dq, &mut dk, &mut dv);
        let saved = Saved::new(&x, &logarithms, &x);
        let run = || plan.run(stream, Batch::new(&x, &x, &x), (), saved, gradients);
        let name = |kernel| (format!("f16 heads of {size}"), kernel);
        kernels.extend(DryRun::of(stream, run)?.kernels.into_iter().map(name));
    }
    Ok(kernels)
}

fn all_forms(device: &Device) -> Result<Named> {
    // Some cards have sm_80's kernels, but for heads so wide that they need a smaller
    // tile.
    let is_consumer = [Target::SM_89, Target::SM_100, Target::SM_120].contains(&device.target());
    let (stream, mut kernels) = (&device.stream()?, Vec::new());
    for size in [64, 96, 128, 256]
        .into_iter()
        .filter(|&size| !is_consumer || size == 256)
    {
        let (known, shape) = (device.compiled_kernels().len(), [1, 8192, 8, size]);
        let (x, mut logarithms) = (stream.alloc::<bf16, 4>(shape)?, stream.alloc([1, 8, 8192])?);
        let [mut out, mut dq, mut dk, mut dv] = [
            stream.alloc(shape)?,
            stream.alloc(shape)?,
            stream.alloc(shape)?,
            stream.alloc(shape)?,
        ];
        let [mut k_cache, mut v_cache] = [
            stream.alloc::<e4m3, 4>([512, 16, 8, size])?,
            stream.alloc([512, 16, 8, size])?,
        ];
        let (offsets, pages, scales) = (
            stream.alloc([2])?,
            stream.alloc([1, 512])?,
            stream.alloc([8])?,
        );
        let (lengths, paged) = (
            offsets.view().slice(0, ..1)?,
            x.view().reshape([512, 16, 8, size])?,
        );
        let causal = Attention::new(8, size).mask(Mask::causal(Align::BottomRight));

        let mut train = |attention: Attention<bf16>, batch, in_any_order| {
            attention.clone().build(device)?.run(
                stream,
                batch,
                (),
                Output::new(&mut out).log_sum_exp(&mut logarithms),
            )?;
            let (plan, saved) = (attention.backward(device)?, Saved::new(&x, &logarithms, &x));
            let plan = plan.in_any_order();
            let is_wanted = |config: &BackwardConfig| config.queries.is_none() == in_any_order;
            let Some(config) = plan.candidates(&batch)?.into_iter().find(is_wanted) else {
                return Ok(());
            };
            let plan = plan.with_config(config);
            plan.run(
                stream,
                batch,
                (),
                saved,
                Gradients::new(&mut dq, &mut dk, &mut dv),
            )
        };
        warm(stream, || {
            let batch = Batch::new(&x, &x, &x);
            train(causal.clone(), batch, false)?;
            train(causal.clone(), batch, true)?;
            if size == 128 {
                train(
                    causal.clone(),
                    batch.query_offsets(&offsets).key_offsets(&offsets),
                    false,
                )?;
                let window = causal
                    .clone()
                    .mask(Mask::window(Align::BottomRight, 1024, 0));
                train(window.soft_cap(30.0), batch.sinks(&scales), false)?;
                train(causal.clone().visible(|at, ()| at.key.ne(7)), batch, true)?;
            }
            Ok(())
        })?;
        warm(stream, || {
            let (plan, one) = (causal.clone().build(device)?, x.view().slice(1, ..1)?);
            let batch = Batch::new(one, paged, paged)
                .pages(&pages)
                .key_lengths(lengths);
            plan.run(stream, batch, (), out.view_mut().slice(1, ..1)?)?;
            if size == 128 {
                for page in [16, 64] {
                    let cache = x.view().reshape([8192 / page, page, 8, size])?;
                    plan.run(
                        stream,
                        Batch::new(&x, cache, cache)
                            .pages(&pages)
                            .key_lengths(lengths),
                        (),
                        &mut out,
                    )?;
                }
                let cache = CacheMut::new(&mut k_cache, &mut v_cache, lengths)
                    .pages(&pages)
                    .scales(&scales, &scales);
                let append = causal.append(device)?;
                append.run(stream, one, one, cache)?;
                let (angles, weight) = (stream.alloc([8, 64])?, stream.alloc([size])?);
                let rotary = Rotary::new(RopeStyle::Halves, &angles, &angles)
                    .rms_norm(&weight, &weight, 1e-6)
                    .queries(one, out.view_mut().slice(1, ..1)?);
                let cache = CacheMut::new(&mut dk, &mut dv, lengths);
                append.run_rotary(stream, one, one, cache, rotary)?;
                let batch = Batch::new(one, &k_cache, &v_cache)
                    .pages(&pages)
                    .key_lengths(lengths)
                    .scales(&scales, &scales);
                plan.run(stream, batch, (), out.view_mut().slice(1, ..1)?)?;
            }
            Ok(())
        })?;
        let compiled = device.compiled_kernels();
        kernels.extend(
            compiled[known..]
                .iter()
                .map(|kernel| (format!("heads of {size}"), kernel.ir().clone())),
        );
    }
    Ok(kernels)
}
