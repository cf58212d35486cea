//! Attention at its edges: keys that no query sees, values at the end of their range, and dropout
//! in a graph.

use warploom::ops::attention::{Align, Attention, Batch, Config, Gradients, Mask, Output, Saved};
use warploom::prelude::*;
use warploom_testing::{Outcome, Suite, add};

use crate::attention::{CAUSAL, TIERS, prefill, shared_out};
use crate::attention_case::{Case, Pass, Storage};

pub fn add(suite: &mut Suite) {
    add!(
        suite.targets(&TIERS),
        keys_that_the_mask_hides_from_all_may_be_nan,
        pages_before_the_window_may_be_freed,
        keys_that_a_closure_hides_from_all_may_be_nan,
        a_query_that_sees_nothing_gives_zeros_beside_a_nan,
        a_mean_of_extreme_values_is_right,
        huge_scores_that_tie_give_the_mean_of_huge_values,
        gradients_are_finite_where_those_of_the_scores_overflow_f16,
        dropout_in_a_graph_takes_its_seed_from_the_device,
    );
}

fn keys_that_the_mask_hides_from_all_may_be_nan(device: &Device) -> Outcome {
    Case {
        heads: [1, 1],
        sizes: [1; 2],
        mask: Mask::window(Align::BottomRight, 0, 0),
        ..Case::new(1, 2)
    }
    .run(device)?;
    for mask in [
        Mask::window(Align::BottomRight, 21, 2),
        Mask::window(Align::TopLeft, 30, 3),
    ] {
        let case = prefill(
            device,
            Case {
                heads: [1, 1],
                sizes: [16; 2],
                mask,
                ..Case::new(20, 150).trained()
            },
        );
        case.run(device)?;
        Case {
            lengths: vec![[9, 70], [0, 5], [3, 3]],
            storage: [Storage::Packed; 2],
            ..case
        }
        .run(device)?;
    }
    if device.target().has(Feature::Wgmma) {
        let config = Some("128x64,stages=2,band=1,warpgroups=2,buffers=1".parse()?);
        let (mask, backward) = (
            Mask::window(Align::BottomRight, 5, 0),
            Some(Pass {
                in_any_order: true,
                bias: None,
                config,
            }),
        );
        Case {
            heads: [1, 1],
            sizes: [128; 2],
            mask,
            backward,
            ..Case::new(3, 40)
        }
        .run(device)?;
    }
    Ok(())
}

fn pages_before_the_window_may_be_freed(device: &Device) -> Outcome {
    let (mask, storage) = (
        Mask::window(Align::BottomRight, 128, 0),
        [Storage::Dense, Storage::Paged(16)],
    );
    for case in shared_out(
        device,
        Case {
            mask,
            storage,
            sizes: [16; 2],
            ..Case::new(1, 300)
        },
    ) {
        Case {
            backward: None,
            ..case
        }
        .run(device)?;
    }
    Ok(())
}

/// [`trained_on`] a gradient of ones.
fn trained<T: Half>(
    device: &Device,
    attention: Attention<T, In<f32, 4>>,
    qkv: [&[f64]; 3],
    bias: &[f32],
) -> warploom::Result<[Vec<f64>; 4]> {
    trained_on(device, attention, qkv, 1.0, bias)
}

/// The output and the three gradients of one head of `[tokens, size]`, whose output's gradient is
/// `d_out` throughout.
fn trained_on<T: Half>(
    device: &Device,
    attention: Attention<T, In<f32, 4>>,
    [q, k, v]: [&[f64]; 3],
    d_out: f64,
    bias: &[f32],
) -> warploom::Result<[Vec<f64>; 4]> {
    let (stream, [queries, keys]) = (&device.stream()?, [q.len(), k.len()]);
    let upload = |values: &[f64]| {
        let repeated = values.iter().flat_map(|&value| [T::nearest(value); 16]);
        stream.upload(&Vec::from_iter(repeated), [1, values.len(), 1, 16])
    };
    let ([q, k, v], d_out) = (
        [upload(q)?, upload(k)?, upload(v)?],
        upload(&vec![d_out; queries])?,
    );
    let bias = stream.upload(bias, [bias.len()])?;
    let (batch, bias) = (
        Batch::new(&q, &k, &v),
        bias.view().broadcast([1, 1, queries, keys])?,
    );
    let mut results =
        [queries, queries, keys, keys].map(|tokens| upload(&vec![f64::NAN; tokens]).unwrap());
    let ([out, dq, dk, dv], mut logarithms) = (&mut results, stream.alloc([1, 1, queries])?);
    let forward = attention
        .clone()
        .build(device)?
        .with_config(prefill(device, Case::new(0, 0)).config.unwrap());
    forward.run(
        stream,
        batch,
        bias,
        Output::new(&mut *out).log_sum_exp(&mut logarithms),
    )?;
    let saved = Saved::new(&*out, &logarithms, &d_out);
    attention
        .backward(device)?
        .run(stream, batch, bias, saved, Gradients::new(dq, dk, dv))?;
    Ok(results.map(|result| {
        stream
            .download(&result)
            .unwrap()
            .into_iter()
            .step_by(16)
            .map(T::widen)
            .collect()
    }))
}

fn keys_that_a_closure_hides_from_all_may_be_nan(device: &Device) -> Outcome {
    let (new, bias, nan) = (
        || Attention::<bf16>::new(1, 16),
        [0.0, f32::NEG_INFINITY, 0.0],
        f64::NAN,
    );
    for attention in [new().bias(), new().inputs().visible(|at, _| at.key.ne(1))] {
        let clean = trained(
            device,
            attention.clone(),
            [&[0.5, 0.0], &[0.25, 0.0, -0.5], &[2.0, 0.0, 6.0]],
            &bias,
        )?;
        let spoiled = trained(
            device,
            attention,
            [&[0.5, 0.0], &[0.25, nan, -0.5], &[2.0, nan, 6.0]],
            &bias,
        )?;
        assert_eq!(clean[0][1], 4.0);
        assert_eq!(spoiled, clean);
    }
    Ok(())
}

fn a_query_that_sees_nothing_gives_zeros_beside_a_nan(device: &Device) -> Outcome {
    let attention = Attention::<f16>::new(1, 16).mask(CAUSAL).inputs();
    let [out, dq, ..] = trained(device, attention, [&[0.0; 2], &[0.0], &[f64::NAN]], &[0.0])?;
    assert!(
        out[0] == 0.0 && dq[0] == 0.0 && out[1].is_nan() && dq[1].is_nan(),
        "{out:?}, {dq:?}"
    );
    Ok(())
}

fn a_mean_of_extreme_values_is_right(device: &Device) -> Outcome {
    fn check<T: Half>(device: &Device, config: Option<Config>, keys: usize, value: f64) -> Outcome {
        let (stream, value) = (&device.stream()?, T::nearest(value));
        // The weights of all keys but the first round up.
        let first =
            |at: usize, value: f64| T::nearest(if at.is_multiple_of(16) { value } else { 0.0 });
        let q = stream.upload(
            &Vec::from_iter((0..16).map(|at| first(at, 1.0))),
            [1, 1, 1, 16],
        )?;
        let k =
            Vec::from_iter((0..keys * 16).map(|at| first(at, if at < 16 { 0.0 } else { -1.0 })));
        let (k, v) = (
            stream.upload(&k, [1, keys, 1, 16])?,
            stream.upload(&vec![value; keys * 16], [1, keys, 1, 16])?,
        );
        let plan = Attention::<T>::new(1, 16).scale(0.6926).build(device)?;
        let (plan, mut out) = (
            config
                .into_iter()
                .fold(plan, |plan, it| plan.with_config(it)),
            stream.alloc(q.shape())?,
        );
        plan.run(stream, Batch::new(&q, &k, &v), (), &mut out)?;
        assert_eq!(
            stream.download(&out)?,
            [value; 16],
            "{keys} keys, with {config:?}"
        );
        Ok(())
    }
    for Case { config, .. } in shared_out(device, Case::new(0, 0)) {
        for keys in [4, 200] {
            [65504.0, f64::INFINITY]
                .into_iter()
                .try_for_each(|value| check::<f16>(device, config, keys, value))?;
            [3e38, -3.389e38, 1e-36]
                .into_iter()
                .try_for_each(|value| check::<bf16>(device, config, keys, value))?;
        }
    }
    Ok(())
}

fn huge_scores_that_tie_give_the_mean_of_huge_values(device: &Device) -> Outcome {
    let stream = &device.stream()?;
    let filled = |value: f64, tokens| {
        stream.upload(&vec![bf16::nearest(value); tokens * 16], [1, tokens, 1, 16])
    };
    let v = filled(3e38, 40)?;
    for Case { config, .. } in shared_out(device, Case::new(0, 0)) {
        let plan = Attention::<bf16>::new(1, 16).build(device)?;
        let plan = config
            .into_iter()
            .fold(plan, |plan, it| plan.with_config(it));
        for query in [1e7, 3e7, -4.1e7, 1e9, -1e15, 1e36] {
            let mut out = filled(f64::NAN, 1)?;
            let [q, k] = [filled(query, 1)?, filled(1.0, 40)?];
            plan.run(stream, Batch::new(&q, &k, &v), (), &mut out)?;
            let out = stream.download(&out)?;
            // The weights are rounded to 8 bits, and so is the result.
            let is_near = |value: &bf16| (value.to_f64() / 3e38 - 1.0).abs() < 1.0 / 128.0;
            assert!(out.iter().all(is_near), "{query}, with {config:?}: {out:?}");
        }
    }
    Ok(())
}

fn gradients_are_finite_where_those_of_the_scores_overflow_f16(device: &Device) -> Outcome {
    // The queries sum to 2⁻¹⁰ and the keys differ by as little, so every weight is 1/256 to f16's
    // precision. dS is ±2⁶ for the first keys, and then ±2²⁰.
    let small = 2f64.powi(-10);
    let signs = (0..256).map(|key| if key % 2 == 0 { 1.0 } else { -1.0 });
    let k = Vec::from_iter(signs.clone().map(|sign| sign * small));
    let sizes = (0..256).map(|key| if key < 192 { 2.0 } else { 32768.0 });
    let v = Vec::from_iter(signs.zip(sizes).map(|(sign, size)| sign * size));
    let d_out = 512.0;
    let attention = Attention::<f16>::new(1, 16).scale(1.0 / 16.0).inputs();
    let [_, dq, dk, _] = trained_on(device, attention, [&[small], &k, &v], d_out, &[0.0])?;

    let ds = Vec::from_iter(v.iter().map(|v| 16.0 * d_out * v / 256.0));
    let expected_dq: f64 = ds.iter().zip(&k).map(|(ds, k)| ds * k / 16.0).sum();
    let is_near = |got: f64, expected: f64| (got / expected - 1.0).abs() < 2e-3;
    assert!(is_near(dq[0], expected_dq), "{dq:?}, not {expected_dq}");
    for (dk, ds) in dk.into_iter().zip(ds) {
        assert!(is_near(dk, ds * small / 16.0), "{dk} for a dS of {ds}");
    }
    Ok(())
}

fn dropout_in_a_graph_takes_its_seed_from_the_device(device: &Device) -> Outcome {
    let (stream, plan) = (
        &device.stream()?,
        Attention::<f16>::new(1, 16).dropout(0.5).build(device)?,
    );
    let x = stream.upload(
        &Vec::from_iter((0..256u16).map(|at| f16::from_f32(f32::from(at % 7)))),
        [1, 16, 1, 16],
    )?;
    let (q, mut seed, mut out) = (
        stream.zeros(x.shape())?,
        stream.zeros([1])?,
        stream.alloc(x.shape())?,
    );
    let batch = Batch::new(&q, &x, &x).seed(5);
    let refusal = stream
        .capture(|| plan.run(stream, batch, (), &mut out))
        .unwrap_err()
        .to_string();
    assert!(refusal.contains("`device_seed`"), "{refusal}");
    warploom::ops::warm(stream, || plan.run(stream, batch, (), &mut out))?;

    let (graph, mut steps) = (
        stream.capture(|| plan.run(stream, batch.device_seed(&seed), (), &mut out))?,
        Vec::new(),
    );
    for step in 0..2 {
        stream.copy_from_host(&[step], &mut seed)?;
        stream.replay(&graph)?;
        steps.push(stream.download(&out)?);
        plan.run(stream, batch.seed(5 + step), (), &mut out)?;
        assert_eq!(steps.last(), Some(&stream.download(&out)?));
    }
    assert_ne!(steps[0], steps[1]);
    Ok(())
}
