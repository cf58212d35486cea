//! Attention's default kernels, for each size of head that changes them, and in each form on one
//! size.

use warploom::ops::attention::{
    Align, Attention, BackwardConfig, Batch, CacheMut, Gradients, Mask, Output, Part, Rotary, Saved,
};
use warploom::ops::elementwise::RopeStyle;
use warploom::ops::{DryRun, warm};
use warploom::prelude::{Device, Factor, Float, In, Stream, Target, Tensor, bf16, e4m3, f16};

use warploom::{TensorView, TensorViewMut};

use super::Named;
use crate::Result;

pub(super) fn kernels(device: &Device) -> Result<Named> {
    let mut kernels = [all_forms(device)?, f16_gradients(device)?].concat();
    // For the other forms, Blackwell has the kernels of sm_80 or of sm_89.
    if [Target::SM_100, Target::SM_120].contains(&device.target()) {
        return Ok(kernels);
    }
    kernels.extend([served(device)?, sparse(device)?].concat());
    for size in [64, 128, 256] {
        if size < 256 || device.target().shared_bytes() > 64 << 10 {
            kernels.extend(of_type::<f32>(device, size)?);
        }
        if device.target() == Target::SM_90A || size == 128 {
            kernels.extend(of_type::<e4m3>(device, size)?);
        }
    }
    Ok(kernels)
}

fn traced(
    stream: &Stream,
    name: &str,
    run: impl FnOnce() -> warploom::Result<()>,
) -> Result<Named> {
    let kernels = DryRun::of(stream, run)?.kernels;
    Ok(kernels
        .into_iter()
        .map(|kernel| (name.to_owned(), kernel))
        .collect())
}

/// Prefill and decode in a type that has no backward pass.
fn of_type<T: Float + Factor<Product: Float>>(device: &Device, size: usize) -> Result<Named> {
    let stream = &device.stream()?;
    let plan = Attention::<T>::new(8, size)
        .mask(Mask::causal(Align::BottomRight))
        .build(device)?;
    traced(stream, &format!("{} heads of {size}", T::TYPE), || {
        let kv = TensorView::<T, 4>::placeholder([1, 8192, 8, size])?;
        let scales = TensorView::placeholder([8])?;
        for queries in [8192, 1] {
            let mut batch = Batch::new(kv.slice(1, ..queries)?, kv, kv);
            if size_of::<T>() == 1 {
                batch = batch.scales(scales, scales).query_scales(scales);
            }
            plan.run(
                stream,
                batch,
                (),
                TensorViewMut::placeholder([1, queries, 8, size])?,
            )?;
        }
        Ok(())
    })
}

/// Both passes under a mask of documents, with a bias, and of very short sequences.
fn sparse(device: &Device) -> Result<Named> {
    let stream = &device.stream()?;
    // With heads of 128, the dQ kernel under such a mask spills on RDNA.
    let size = if device.target().register_overhead() > 0 {
        64
    } else {
        128
    };
    let layer = Attention::<bf16>::new(8, size);
    let documents = layer.clone().inputs::<In<u32>>();
    let documents =
        documents.visible(|at, document| document.load(at.query).eq(document.load(at.key)));
    let tensors = |shape @ [batch, tokens, heads, _]: [usize; 4]| {
        let x = TensorView::<bf16, 4>::placeholder(shape)?;
        let lse = TensorView::placeholder([batch, heads, tokens])?;
        let out = || TensorViewMut::placeholder(shape);
        let gradients = Gradients::new(out()?, out()?, out()?);
        Ok::<_, warploom::Error>((
            Batch::new(x, x, x),
            out()?,
            Saved::new(x, lse, x),
            gradients,
            Part::new(x, lse),
        ))
    };
    let mut kernels = traced(stream, "a bias", || {
        let (batch, _, saved, gradients, _) = tensors([1, 512, 8, size])?;
        let scores = [1, 8, 512, 512];
        let gradients = gradients
            .bias(TensorViewMut::<bf16, 4>::placeholder(scores)?)
            .sinks(TensorViewMut::placeholder([8])?);
        let biased = layer.clone().bias::<bf16>().backward(device)?;
        let batch = batch.sinks(TensorView::placeholder([8])?);
        biased.run(
            stream,
            batch,
            TensorView::placeholder(scores)?,
            saved,
            gradients,
        )
    })?;
    // Only the kernels of those two gradients. With a bias, dQ's spills on Turing and on RDNA.
    kernels.retain(|(_, kernel)| kernel.name.ends_with("bias") || kernel.name.ends_with("sinks"));
    kernels.extend(traced(stream, "other forms", || {
        let (batch, out, saved, gradients, _) = tensors([1, 8192, 8, size])?;
        let document = TensorView::placeholder([8192])?;
        let states = [1, 1, 64, 64];
        documents.mask_builder(device)?.run(
            stream,
            batch,
            document,
            TensorViewMut::placeholder(states)?,
        )?;
        let batch = batch.block_mask(TensorView::placeholder(states)?);
        documents
            .clone()
            .build(device)?
            .run(stream, batch, document, out)?;
        documents
            .backward(device)?
            .run(stream, batch, document, saved, gradients)?;

        let (_, out, .., part) = tensors([1, 512, 8, size])?;
        layer.merge(device)?.run(stream, &[part; 2], out)?;

        for tokens in [2, 16] {
            let (batch, out, saved, gradients, _) = tensors([4096, tokens, 8, size])?;
            layer.clone().build(device)?.run(stream, batch, (), out)?;
            layer
                .clone()
                .backward(device)?
                .run(stream, batch, (), saved, gradients)?;
        }
        Ok(())
    })?);
    Ok(kernels)
}

/// What a server runs: mixed batches and steps of decode, from pages.
fn served(device: &Device) -> Result<Named> {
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
    for (name, layer) in &layers {
        kernels.extend(from_pages::<bf16>(device, name, layer)?);
        if device.target() == Target::SM_90A {
            kernels.extend(from_pages::<e4m3>(
                device,
                &format!("{name} in fp8"),
                layer,
            )?);
        }
    }
    Ok(kernels)
}

/// A layer with its heads and its K/V heads, and the sizes of its keys and values.
type Served = (Attention<bf16>, [usize; 2], [usize; 2]);

fn from_pages<C: Float>(device: &Device, name: &str, served: &Served) -> Result<Named> {
    let (layer, [heads, kv_heads], [size, value_size]) = served.clone();
    let stream = &device.stream()?;
    let plan = layer.build(device)?;
    let cache = TensorView::<C, 4>::placeholder([4096, 16, kv_heads, size])?;
    traced(stream, name, || {
        for [rows, tokens] in [[1, 2080], [33, 1]] {
            let q = TensorView::placeholder([rows, tokens, heads, size])?;
            let out = TensorViewMut::placeholder([rows, tokens, heads, value_size])?;
            let batch = if size == value_size {
                Batch::new(q, cache, cache)
            } else {
                Batch::latent(q, cache)
            };
            let mut batch = batch
                .pages(TensorView::placeholder([33, 512])?)
                .key_lengths(TensorView::placeholder([33])?);
            if rows == 1 {
                batch = batch.query_offsets(TensorView::placeholder([34])?);
            }
            plan.run(stream, batch, (), out)?;
        }
        Ok(())
    })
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
        kernels.extend(traced(stream, &format!("f16 heads of {size}"), run)?);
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
        stream.dry_run(|| -> warploom::Result<()> {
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
