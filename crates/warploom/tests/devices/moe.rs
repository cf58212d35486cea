//! The mixture of experts in its other forms: packed weights, biases, gates and routers.

use fastrand::Rng;
use warploom::lang::ir::Type;
use warploom::ops::DryRun;
use warploom::ops::moe::{Biases, Moe, Router, Routing, Weights, clamped_swiglu, reference};
use warploom::ops::quantized::{Awq, Dequantize, Mx, Nvfp4, Packed, PackedWeights, gguf};
use warploom::prelude::*;
use warploom_testing::{Outcome, Suite, TIERS, add};

use crate::matrix::Lie;
use crate::moe_case::{Layer, by_sigmoid, by_softmax, logits, normalized, random, upload, widened};
use crate::quantized_formats::{FP8_BLOCKS, GPTQ, Kind, Sample};

pub fn add(suite: &mut Suite) {
    add!(
        suite.targets(&TIERS),
        gpt_oss_is_right,
        qwen3_is_right,
        deepseek_v3_is_right
    );
    add!(
        suite.targets(&[Target::SM_90A, Target::GFX942]),
        the_caller_routes_and_may_leave_slots_out,
        sigmoid_routing_takes_any_groups,
        sigmoid_routing_takes_ties_and_extreme_logits,
    );
    add!(
        suite.both(),
        a_warmed_layer_is_captured_and_tuned,
        a_batch_invariant_layer_gives_a_token_its_own_bits,
        a_few_tokens_take_four_launches,
        a_gate_is_packed_from_either_layout,
        what_does_not_suit_a_layer_is_named,
    );
}

/// Up to eight tokens are dispatched by one kernel, and more by several.
const TOKENS: [usize; 2] = [3, 11];

fn gpt_oss_is_right(device: &Device) -> Outcome {
    let (stream, rng) = (&device.stream()?, &mut Rng::with_seed(1));
    let kinds = [Some(Kind::Mx(Mx::Fp4)); 2];
    let mut layer = Layer::<bf16>::new(device, stream, kinds, [4, 96, 32], true)?;
    let (gate_up_bias, down_bias) = (
        layer.gate_up.add_bias(stream, rng)?,
        layer.down.add_bias(stream, rng)?,
    );
    let plan = Moe::new(4, 2, 96, 32)
        .gate(clamped_swiglu(1.702, 7.0))
        .biased()
        .build_packed::<bf16, bf16>(device, layer.gate_up.format(), layer.down.format())?;
    let weights = layer
        .weights()
        .with_biases(Biases::interleaved(&gate_up_bias, &down_bias)?);
    for tokens in TOKENS {
        let (mut tensors, (given, logits)) = (
            layer.tokens(stream, tokens, Lie::Dense),
            logits(stream, [tokens, 4])?,
        );
        let [x, out] = &mut tensors;
        plan.run(stream, x.view(), &given, weights, out.view_mut())?;
        layer.check(stream, &tensors, |token| by_softmax(&logits[token], 2))?;
    }
    Ok(())
}

/// As in a Q4_K_M file, the two projections differ in format.
fn qwen3_is_right(device: &Device) -> Outcome {
    let stream = &device.stream()?;
    let kinds = [Some(Kind::Gguf("Q4_K")), Some(Kind::Gguf("Q8_0"))];
    let layer = Layer::<bf16>::new(device, stream, kinds, [3, 256, 32], false)?;
    let plan = Moe::new(3, 2, 256, 32).build_packed::<bf16, f32>(
        device,
        layer.gate_up.format(),
        layer.down.format(),
    )?;
    let (mut tensors, (given, logits)) =
        (layer.tokens(stream, 1, Lie::Dense), logits(stream, [1, 3])?);
    let [x, out] = &mut tensors;
    plan.run(stream, x.view(), &given, layer.weights(), out.view_mut())?;
    layer.check(stream, &tensors, |token| by_softmax(&logits[token], 2))
}

fn deepseek_v3_is_right(device: &Device) -> Outcome {
    let stream = &device.stream()?;
    let layer = Layer::<bf16>::new(
        device,
        stream,
        [Some(Kind::Fp8(FP8_BLOCKS)); 2],
        [9, 144, 16],
        false,
    )?;
    let plan = Moe::new(8, 3, 144, 16)
        .router(Router::Sigmoid {
            groups: 4,
            chosen_groups: 2,
            renormalizes: true,
        })
        .scale(2.5)
        .shared_experts(1)
        .build_packed::<bf16, f32>(device, layer.gate_up.format(), layer.down.format())?;
    let bias = random::<f32>(&mut Rng::with_seed(3), 8, 0.5);
    let shifts = stream.upload(&bias, [8])?;
    for tokens in TOKENS {
        let (mut tensors, (given, logits)) = (
            layer.tokens(stream, tokens, Lie::Dense),
            logits(stream, [tokens, 8])?,
        );
        let [x, out] = &mut tensors;
        let routing = Routing::Biased {
            logits: given.view(),
            bias: shifts.view(),
        };
        plan.run(stream, x.view(), routing, layer.weights(), out.view_mut())?;
        layer.check(stream, &tensors, |token| {
            let routed = normalized(by_sigmoid(&logits[token], &widened(&bias), [4, 2, 3]));
            routed
                .into_iter()
                .map(|(expert, weight)| (expert, 2.5 * weight))
                .chain([(8, 1.0)])
                .collect()
        })?;
    }
    Ok(())
}

/// With 32 slots for each token, one expert has several tiles.
fn the_caller_routes_and_may_leave_slots_out(device: &Device) -> Outcome {
    let (stream, rng) = (&device.stream()?, &mut Rng::with_seed(4));
    let layer = Layer::<f16>::new(device, stream, [None; 2], [33, 13, 8], false)?;
    let plan = Moe::new(32, 31, 13, 8)
        .router(Router::Caller)
        .shared_experts(1)
        .build::<f16, f32>(device)?;
    for (tokens, lie) in [(8, Lie::Sparse), (9, Lie::Shifted)] {
        let pool = [0, 5, 5, 5, 5, 5, 5, 5, 5, 5, 5, 5, 31, 32, u32::MAX];
        let experts = Vec::from_iter((0..tokens * 31).map(|_| pool[rng.usize(..pool.len())]));
        let weights = Vec::from_iter(
            experts
                .iter()
                .map(|&it| if it < 32 { rng.f32() - 0.3 } else { f32::NAN }),
        );
        let given = (
            stream.upload(&experts, [tokens, 31])?,
            stream.upload(&weights, [tokens, 31])?,
        );
        let routing = Routing::Given {
            experts: given.0.view(),
            weights: given.1.view(),
        };
        let mut tensors = layer.tokens(stream, tokens, lie);
        let [x, out] = &mut tensors;
        plan.run(stream, x.view(), routing, layer.weights(), out.view_mut())?;
        layer.check(stream, &tensors, |token| {
            let slots = (token * 31..(token + 1) * 31).filter(|&slot| experts[slot] < 32);
            // Equal experts round alike, so their errors are not independent.
            let mut totals = [0.0; 33];
            slots.for_each(|slot| totals[experts[slot] as usize] += f64::from(weights[slot]));
            totals[32] = 1.0;
            totals.into_iter().enumerate().collect()
        })?;
    }
    Ok(())
}

/// Groups that are as wide as a warp, wider, and across its edges; and none.
fn sigmoid_routing_takes_any_groups(device: &Device) -> Outcome {
    let stream = &device.stream()?;
    for (experts, rule @ [groups, chosen_groups, chosen]) in [
        (256, [8, 4, 8]),
        (80, [2, 1, 2]),
        (96, [32, 2, 6]),
        (5, [1, 1, 2]),
    ] {
        let layer = Layer::<f16>::new(device, stream, [None; 2], [experts, 8, 8], false)?;
        let moe = Moe::new(experts, chosen, 8, 8).router(Router::Sigmoid {
            groups,
            chosen_groups,
            renormalizes: false,
        });
        let (mut tensors, (given, logits)) = (
            layer.tokens(stream, 2, Lie::Dense),
            logits::<f32>(stream, [2, experts])?,
        );
        let [x, out] = &mut tensors;
        moe.build(device)?
            .run(stream, x.view(), &given, layer.weights(), out.view_mut())?;
        let choices = |token: usize| by_sigmoid(&logits[token], &vec![0.0; experts], rule);
        layer.check(stream, &tensors, choices)?;
        assert_eq!(reference::route(&moe, &logits[0], &[]), choices(0));
    }
    Ok(())
}

/// The tokens have equal logits, very low ones, all −∞, and a NaN in the worst group.
fn sigmoid_routing_takes_ties_and_extreme_logits(device: &Device) -> Outcome {
    let stream = &device.stream()?;
    let layer = Layer::<f16>::new(device, stream, [None; 2], [6, 8, 8], false)?;
    let router = Router::Sigmoid {
        groups: 3,
        chosen_groups: 2,
        renormalizes: true,
    };
    let plan = Moe::new(6, 3, 8, 8).router(router).build(device)?;
    let logits = [
        [1.0; 6],
        [-33.0, -31.0, -30.0, -32.0, -35.0, -30.5],
        [f32::NEG_INFINITY; 6],
        [2.0, 2.0, 1.0, 1.0, -9.0, f32::NAN],
    ];
    let mut tensors = layer.tokens(stream, 4, Lie::Dense);
    let [x, out] = &mut tensors;
    let given = stream.upload(logits.as_flattened(), [4, 6])?;
    plan.run(stream, x.view(), &given, layer.weights(), out.view_mut())?;
    layer.check(stream, &tensors, |token| match token {
        3 => vec![(5, f64::NAN)],
        _ => normalized(by_sigmoid(&widened(&logits[token]), &[0.0; 6], [3, 2, 3])),
    })
}

/// One projection is packed, and the other dense.
fn a_warmed_layer_is_captured_and_tuned(device: &Device) -> Outcome {
    let (stream, rng) = (&device.stream()?, &mut Rng::with_seed(5));
    let mut layer = Layer::<f16>::new(
        device,
        stream,
        [Some(Kind::Gguf("Q4_0")), None],
        [3, 32, 16],
        true,
    )?;
    let (gate_up_bias, down_bias) = (
        layer.gate_up.add_bias(stream, rng)?,
        layer.down.add_bias(stream, rng)?,
    );
    let weights = layer
        .weights()
        .with_biases(Biases::interleaved(&gate_up_bias, &down_bias)?);
    let moe = Moe::new(3, 1, 32, 16)
        .gate(clamped_swiglu(1.702, 7.0))
        .biased();
    let plan = moe.build_packed::<f16, f32>(device, layer.gate_up.format(), None)?;
    plan.warm(stream, 9)?;
    // Other tests share a GPU.
    device.refuse_compiles(!device.is_gpu());
    for (tokens, lie) in [(1, Lie::Shifted), (8, Lie::Dense), (9, Lie::Dense)] {
        let (mut tensors, (given, logits)) = (
            layer.tokens(stream, tokens, lie),
            logits(stream, [tokens, 3])?,
        );
        let [x, out] = &mut tensors;
        let mut workspace = stream.alloc([plan.workspace_len(tokens, weights)?])?;
        let graph = stream.capture(|| match tokens {
            9 => plan.run(stream, x.view(), &given, weights, out.view_mut()),
            _ => plan.run_in(
                &mut workspace,
                stream,
                x.view(),
                &given,
                weights,
                out.view_mut(),
            ),
        })?;
        stream.replay(&graph)?;
        layer.check(stream, &tensors, |token| by_softmax(&logits[token], 1))?;
    }
    device.refuse_compiles(false);

    let (mut tensors, (given, logits)) =
        (layer.tokens(stream, 2, Lie::Dense), logits(stream, [2, 3])?);
    let [x, out] = &mut tensors;
    let rankings = plan.tune(stream, x.view(), &given, weights)?;
    assert!(rankings.iter().all(|ranking| ranking.len() > 1));
    plan.run(stream, x.view(), &given, weights, out.view_mut())?;
    layer.check(stream, &tensors, |token| by_softmax(&logits[token], 1))
}

fn a_few_tokens_take_four_launches(device: &Device) -> Outcome {
    let stream = &device.stream()?;
    let plan = Moe::new(128, 8, 2048, 768).build::<bf16, f32>(device)?;
    let (gate_up, down) = (
        Tensor::placeholder([128, 1536, 2048])?,
        Tensor::placeholder([128, 2048, 768])?,
    );
    let [x, logits] = [[8, 2048], [8, 128]];
    let (mut out, x, logits) = (
        Tensor::placeholder(x)?,
        Tensor::placeholder(x)?,
        Tensor::placeholder(logits)?,
    );
    let run = DryRun::of(stream, || {
        plan.run(stream, &x, &logits, Weights::new(&gate_up, &down), &mut out)
    })?;
    let names = Vec::from_iter(run.kernels.iter().map(|kernel| kernel.name.to_string()));
    assert_eq!(names, ["moe_dispatch", "gemm", "gemm", "moe_combine"]);
    Ok(())
}

/// These formats' tensors cannot be joined by their bytes: they lie by columns, or have a scale for all.
fn a_gate_is_packed_from_either_layout(device: &Device) -> Outcome {
    let stream = &device.stream()?;
    let awq = Kind::Awq(Awq {
        group: Some(64),
        scales: Type::F16,
    });
    for kind in [Kind::Gptq(GPTQ), awq, Kind::Nvfp4(Nvfp4 { divides: false })] {
        let sample = Sample::new(kind, [2, 32, 128], false);
        let tensors = upload(stream, &sample)?;
        let decoded = |weights: &PackedWeights| -> warploom::Result<_> {
            let mut out = stream.alloc::<f32, 2>(weights.format().shape())?;
            Dequantize::<f32>::new(device, weights.format()).run(stream, weights, &mut out)?;
            stream.download(&out)
        };
        let half = |index: usize| {
            let of = |tensor: &Tensor<u8>| index * tensor.len() / 2..(index + 1) * tensor.len() / 2;
            tensors
                .iter()
                .map(|tensor| tensor.view().slice(0, of(tensor)))
                .collect::<Result<Vec<_>, _>>()
        };
        let joined = Packed::from_box(kind.scheme(), 64, 128)?.pack_gated(
            device,
            stream,
            half(0)?,
            half(1)?,
        )?;
        assert_eq!(decoded(&joined)?, sample.weights, "{kind:?}");

        let rows = |first: usize| {
            sample
                .weights
                .chunks(128)
                .take(32)
                .skip(first)
                .step_by(2)
                .flatten()
                .copied()
        };
        let sorted = sample.format.pack_interleaved(device, stream, half(0)?)?;
        assert_eq!(
            decoded(&sorted)?,
            Vec::from_iter(rows(0).chain(rows(1))),
            "{kind:?}"
        );
    }
    Ok(())
}

fn what_does_not_suit_a_layer_is_named(device: &Device) -> Outcome {
    let stream = &device.stream()?;
    let (moe, format) = (Moe::new(6, 4, 32, 16), Packed::new(gguf::Q4_0, 32, 32)?);
    let grouped = |groups, chosen_groups| {
        moe.router(Router::Sigmoid {
            groups,
            chosen_groups,
            renormalizes: true,
        })
    };
    let refusal = |moe: Moe| moe.build::<f16, f32>(device).unwrap_err();

    let (x, logits, bias) = (
        stream.zeros([1, 32])?,
        stream.zeros([1, 6])?,
        stream.zeros([6])?,
    );
    let (gate_up, down) = (stream.zeros([6, 32, 32])?, stream.zeros([6, 32, 16])?);
    let (dense, packed) = (
        Weights::new(&gate_up, &down),
        format.placeholder(device, 5)?,
    );
    let run =
        |plan: warploom::ops::moe::Plan<f16>, routing: Routing<f32>, weights: Weights<f16>| {
            plan.run(
                stream,
                &x,
                routing,
                weights,
                &mut stream.zeros([1, 32]).unwrap(),
            )
            .unwrap_err()
        };
    let (plain, for_packed) = (Routing::from(&logits), || {
        moe.build_packed(device, &format, None)
    });
    let biased = Routing::Biased {
        logits: logits.view(),
        bias: bias.view(),
    };
    let blocks = Sample::new(Kind::Fp8(FP8_BLOCKS), [1, 32, 16], false);
    let refusals = [
        (
            refusal(grouped(4, 2)),
            "6 experts cannot be split into 4 groups",
        ),
        (refusal(grouped(3, 1)), "for 4 experts 2 to 3 may be"),
        (
            refusal(grouped(6, 5)),
            "a group is rated by its two best experts",
        ),
        (refusal(moe.shared_experts(29)), "the limit is 32 in all"),
        (
            moe.build_packed::<f16, f32>(device, None, &format)
                .unwrap_err(),
            "the format of down is 32 by 32 in Q4_0, and must be 32 by 16",
        ),
        (
            run(for_packed()?, plain, dense),
            "gate_up is dense, and the plan is for 32 by 32 in Q4_0",
        ),
        (
            run(for_packed()?, plain, Weights::new(&packed, &down)),
            "gate_up has 5 matrices, and the layer has 6 experts",
        ),
        (
            run(moe.build(device)?, plain, Weights::new(&packed, &down)),
            "give `build_packed` that format",
        ),
        (
            run(moe.biased().build(device)?, plain, dense),
            "give them to `Weights::with_biases`",
        ),
        (
            run(moe.build(device)?, biased, dense),
            "only `Router::Sigmoid` takes a selection bias",
        ),
        (
            run(moe.router(Router::Caller).build(device)?, plain, dense),
            "`Routing::Given` goes with `Router::Caller`",
        ),
        (
            blocks
                .format
                .pack_interleaved(device, stream, &upload(stream, &blocks)?)
                .unwrap_err(),
            "share their scales",
        ),
    ];
    for (refusal, wanted) in refusals {
        assert!(refusal.to_string().contains(wanted), "{refusal}");
    }
    Ok(())
}

fn a_batch_invariant_layer_gives_a_token_its_own_bits(device: &Device) -> Outcome {
    let (stream, rng) = (&device.stream()?, &mut Rng::with_seed(9));
    let [tokens, experts, width, hidden] = [70, 4, 512, 64];
    let gate_up = Sample::new(Kind::Gguf("Q4_0"), [experts, 2 * hidden, width], false);
    let gate_up = gate_up.pack(device, stream)?;
    let down = random::<bf16>(rng, experts * width * hidden, 1.0);
    let down = stream.upload(&down, [experts, width, hidden])?;
    let x = stream.upload(&random::<bf16>(rng, tokens * width, 1.0), [tokens, width])?;
    let logits = stream.upload(
        &random::<f32>(rng, tokens * experts, 2.0),
        [tokens, experts],
    )?;
    let plan = Moe::new(experts, 2, width, hidden)
        .batch_invariant()
        .build_packed::<bf16, f32>(device, gate_up.format(), None)?;
    let last = |count: usize| {
        let mut out = stream.alloc([count, width])?;
        let x = x.view().slice(0, tokens - count..)?;
        let logits = logits.view().slice(0, tokens - count..)?;
        plan.run(stream, x, logits, Weights::new(&gate_up, &down), &mut out)?;
        stream.download(out.view().slice(0, count - 1..)?)
    };
    let alone = last(1)?;
    assert!(alone.iter().any(|value| value.to_f32().abs() > 0.0));
    for count in [8, tokens] {
        assert_eq!(last(count)?, alone);
    }
    Ok(())
}
