//! Attention and its gradients, on both tiers.

use warploom::ops::attention::{Align, Attention, Batch, Config, Gradients, Mask, Output, Saved};
use warploom::prelude::*;
use warploom_testing::{Outcome, Suite, add};

use crate::array::{LIES, coordinates};
use crate::attention_case::{Case, Change, Pass, SEED, Storage, Table};

pub use warploom_testing::TIERS;
pub const CAUSAL: Mask = Mask {
    align: Align::BottomRight,
    left: None,
    right: Some(0),
};

pub fn add(suite: &mut Suite) {
    add!(
        suite.targets(&TIERS),
        lengths_around_a_tile_are_right,
        any_head_size_is_right,
        any_strides_and_alignment_run,
        masks_are_right,
        masks_agree_with_ck,
        alibi_slopes_agree_with_ck,
        packed_sequences_stay_apart,
        empty_problems_run,
        closures_are_traced_and_differentiated,
        a_closure_may_have_any_slope_where_it_is_hidden,
        a_query_may_have_all_its_keys_under_a_large_bias,
        scaled_products_may_be_huge,
        a_large_log_sum_exp_may_cover_more_keys_than_the_backward_pass_has,
        dropout_is_seeded_and_the_same_backward,
        gradients_may_be_added_in_any_order,
        every_configuration_is_right_or_refused,
    );
    add!(
        suite.targets(&[Target::SM_75, Target::SM_89, Target::GFX1100]),
        the_widest_heads_fit_a_consumer_card
    );
    add!(
        suite.both(),
        later_plans_use_what_was_tuned,
        mistakes_are_named
    );
    for target in TIERS {
        add!(
            suite.gpu(target),
            every_candidate_is_right,
            gradients_have_the_same_bits_each_time,
            long_sequences_need_little_memory
        );
    }
}

/// The case with the tier's own kernel for prefill, which the model would not pick for so few
/// scores.
pub fn prefill(device: &Device, case: Case) -> Case {
    let step = if case.sizes[0] + case.sizes[1] > 256 {
        32
    } else {
        64
    };
    let config = match device.target() {
        target if target.has(Feature::Wgmma) => {
            format!(
                "128x{step},stages=2,band=1,warpgroups=2,buffers={}",
                step / 32
            )
        }
        target if target.shared_bytes() <= 64 << 10 => {
            format!("64x{},stages=2,band=1,warps=4x1,splits=1", step / 2)
        }
        _ => format!("64x{step},stages=2,band=1,warps=4x1,splits=1"),
    };
    Case {
        config: Some(config.parse().unwrap()),
        ..case
    }
}

fn lengths_around_a_tile_are_right(device: &Device) -> Outcome {
    for [queries, keys] in [[1, 1], [127, 65], [129, 63], [64, 129]] {
        prefill(
            device,
            Case {
                heads: [1, 1],
                sizes: [16; 2],
                ..Case::new(queries, keys).trained()
            },
        )
        .run(device)?;
    }
    let grouped = prefill(
        device,
        Case {
            lengths: vec![[20, 70]; 2],
            heads: [6, 2],
            ..Case::new(0, 0).trained()
        },
    );
    grouped.run_as::<f16, f16>(device, grouped.attention().inputs())?;
    Ok(())
}

fn any_head_size_is_right(device: &Device) -> Outcome {
    for sizes in [[80, 96], [128, 128], [192, 72], [256, 256]] {
        prefill(
            device,
            Case {
                heads: [1, 1],
                sizes,
                ..Case::new(9, 70).trained()
            },
        )
        .run(device)?;
    }
    Case {
        sizes: [1, 7],
        ..Case::new(9, 20).trained()
    }
    .run(device)?;
    Ok(())
}

fn the_widest_heads_fit_a_consumer_card(device: &Device) -> Outcome {
    Case {
        heads: [1, 1],
        sizes: [256; 2],
        ..Case::new(40, 20).trained()
    }
    .run(device)?;
    Case {
        sizes: [256; 2],
        ..Case::new(1, 70)
    }
    .run(device)?;
    Ok(())
}

fn any_strides_and_alignment_run(device: &Device) -> Outcome {
    for lie in LIES {
        Case {
            lengths: vec![[19, 21]; 2],
            sizes: [24; 2],
            lie,
            ..Case::new(0, 0).trained()
        }
        .run(device)?;
    }
    Ok(())
}

fn masks_are_right(device: &Device) -> Outcome {
    let masks = [
        CAUSAL,
        Mask::causal(Align::TopLeft),
        Mask::window(Align::BottomRight, 9, 3),
    ];
    // With more queries than keys, whole tiles of them see nothing.
    for (mask, [queries, keys]) in masks.into_iter().zip([[270, 80], [140, 270], [150, 270]]) {
        prefill(
            device,
            Case {
                heads: [1, 1],
                sizes: [16; 2],
                mask,
                ..Case::new(queries, keys).trained()
            },
        )
        .run(device)?;
    }
    Ok(())
}

/// The probabilities, by sequence, head, query and key, where all products are zero and each key's
/// value names it.
fn probabilities(
    device: &Device,
    attention: Attention<f16>,
    shape: [usize; 4],
    seed: u64,
) -> warploom::Result<Vec<f64>> {
    let (stream, [batch, heads, queries, keys]) = (&device.stream()?, shape);
    let size = keys.next_multiple_of(8);
    let identity =
        coordinates([batch, keys, heads, size]).map(|at| f16::from(u8::from(at[1] == at[3])));
    let v = stream.upload(&Vec::from_iter(identity), [batch, keys, heads, size])?;
    let (q, k) = (
        stream.zeros([batch, queries, heads, 8])?,
        stream.zeros([batch, keys, heads, 8])?,
    );
    let mut out = stream.alloc([batch, queries, heads, size])?;
    let plan = attention
        .value_size(size)
        .build(device)?
        .with_config(prefill(device, Case::new(0, 0)).config.unwrap());
    plan.run(stream, Batch::new(&q, &k, &v).seed(seed), (), &mut out)?;
    Ok(stream
        .download(out.view().slice(3, ..keys)?.permute([0, 2, 1, 3])?)?
        .into_iter()
        .map(f64::from)
        .collect())
}

/// From `block_masking.hpp` of Composable Kernel.
fn masks_agree_with_ck(device: &Device) -> Outcome {
    for (mask, visible) in [
        (
            Mask::causal(Align::TopLeft),
            "10000000 11000000 11100000 11110000 11111000",
        ),
        (CAUSAL, "11110000 11111000 11111100 11111110 11111111"),
        (
            Mask::window(Align::TopLeft, 1, 0),
            "10000000 11000000 01100000 00110000 00011000",
        ),
        (
            Mask::window(Align::TopLeft, 1, 3),
            "11110000 11111000 01111100 00111110 00011111",
        ),
        (
            Mask::window(Align::BottomRight, 4, 2),
            "11111100 11111110 01111111 00111111 00011111",
        ),
    ] {
        let got = probabilities(device, Attention::new(1, 8).mask(mask), [1, 1, 5, 8], 0)?;
        let rows = got
            .chunks(8)
            .map(|row| String::from_iter(row.iter().map(|&p| if p > 0.0 { '1' } else { '0' })));
        assert_eq!(Vec::from_iter(rows).join(" "), visible, "{mask:?}");
    }
    Ok(())
}

/// From `position_embedding.cpp` of Composable Kernel, as each slope's power of a half.
fn alibi_slopes_agree_with_ck(device: &Device) -> Outcome {
    let (whole, halves) = (
        Vec::from_iter((1..=8).map(f64::from)),
        Vec::from_iter((1..=16).map(|n| f64::from(n) / 2.0)),
    );
    let (seven, nine) = (
        [2.0, 4.0, 6.0, 8.0, 1.0, 3.0, 5.0],
        [&whole[..], &[0.5]].concat(),
    );
    for powers in [
        &whole[..],
        &halves,
        &[8.0],
        &seven[..5],
        &seven[..6],
        &seven,
        &nine,
    ] {
        // The only key is one before the first of two queries' second, so that query's log-sum-exp
        // is minus the slope.
        let (stream, heads) = (&device.stream()?, powers.len());
        let (q, kv) = (
            stream.zeros::<bf16, 4>([1, 2, heads, 8])?,
            stream.zeros::<bf16, 4>([1, 1, heads, 8])?,
        );
        let (mut out, mut logarithms) = (stream.alloc(q.shape())?, stream.alloc([1, heads, 2])?);
        let plan = Attention::new(heads, 8)
            .mask(Mask::causal(Align::TopLeft))
            .alibi()
            .build(device)?;
        plan.run(
            stream,
            Batch::new(&q, &kv, &kv),
            (),
            Output::new(&mut out).log_sum_exp(&mut logarithms),
        )?;
        for (got, power) in stream.download(&logarithms)?.chunks(2).zip(powers) {
            assert!(
                (f64::from(got[1]) + 0.5f64.powf(*power)).abs() < 1e-6,
                "{got:?} of {heads} heads, for 2^-{power}"
            );
        }
    }
    Ok(())
}

fn packed_sequences_stay_apart(device: &Device) -> Outcome {
    let lengths = vec![[5, 70], [0, 9], [131, 33], [7, 0], [0, 0], [1, 1]];
    let case = Case {
        lengths,
        sizes: [16; 2],
        storage: [Storage::Packed; 2],
        mask: CAUSAL,
        ..Case::new(0, 0).trained()
    };
    prefill(device, case.clone()).run(device)?;
    let padded = Case {
        storage: [Storage::Packed, Storage::Padded],
        mask: Mask::default(),
        has_sinks: true,
        ..case
    };
    prefill(device, padded).run(device)?;
    Ok(())
}

fn empty_problems_run(device: &Device) -> Outcome {
    for lengths in [vec![], vec![[0, 5]], vec![[5, 0]], vec![[0, 0]]] {
        Case {
            lengths,
            ..Case::new(0, 0).trained()
        }
        .run(device)?;
    }
    Ok(())
}

fn closures_are_traced_and_differentiated(device: &Device) -> Outcome {
    let plain = prefill(
        device,
        Case {
            lengths: vec![[21, 70]; 2],
            sizes: [16; 2],
            ..Case::new(0, 0).trained()
        },
    );
    let ready_made = Case {
        change: Some(|score, [_, head, query, key], bias| {
            let (tanh, slope) = ((score / 1.5).tanh(), [1.0 / 16.0, 1.0 / 256.0][head]);
            [
                1.5 * tanh + bias - slope * (query + 49).abs_diff(key) as f64,
                1.0 - tanh * tanh,
            ]
        }),
        ..plain.clone()
    };
    ready_made.run_as::<f16, f16>(device, ready_made.attention().soft_cap(1.5).bias().alibi())?;

    // The fourth query sees nothing.
    let own = Case {
        change: Some(|score, [sequence, _, query, key], entry| {
            match query != 3 && (query + key + sequence) % 3 != 0 {
                true => [
                    score * score * entry / 4.0 - score,
                    score * entry / 2.0 - 1.0,
                ],
                false => [f64::NEG_INFINITY, 0.0],
            }
        }),
        scale: Some(-0.2),
        ..plain
    };
    let attention = (own.attention().inputs::<Table>())
        .score(|score, at, table| {
            score * score * table.load([at.sequence, at.head, at.query, at.key]) / 4.0 - score
        })
        .visible(|at, _| at.query.ne(3) & ((at.query + at.key + at.sequence) % 3).ne(0));
    own.run_as::<bf16, bf16>(device, attention)?;
    Ok(())
}

/// The divisor is zero just past the diagonal. So large a cap changes nothing.
fn a_closure_may_have_any_slope_where_it_is_hidden(device: &Device) -> Outcome {
    let change: Change = |score, [.., query, key], _| {
        let (divisor, square) = (1.0 + query.abs_diff(key) as f64, score * score);
        [
            score / (1.0 + square) / divisor,
            (1.0 - square) / (1.0 + square).powi(2) / divisor,
        ]
    };
    let case = prefill(
        device,
        Case {
            mask: CAUSAL,
            change: Some(change),
            sizes: [16; 2],
            ..Case::new(32, 32).trained()
        },
    );
    let attention = case.attention().inputs::<Table>().soft_cap(1e9);
    let attention = attention
        .score(|score, at, _| score / (score * score + 1.0) / (1.0 - at.distance.cast::<f32>()));
    case.run_as::<f16, f16>(device, attention)?;
    Ok(())
}

/// The case with one warp for each query's keys, with four, and with several blocks.
pub fn shared_out(device: &Device, case: Case) -> [Case; 3] {
    let with = |splits: u32| {
        let config = format!("16x64,stages=2,band=1,warps=1x4,splits={splits}")
            .parse()
            .unwrap();
        Case {
            config: Some(config),
            backward: None,
            ..case.clone()
        }
    };
    [prefill(device, case.clone()), with(1), with(3)]
}

/// Each query has one of the biases on its keys, and every other one of them only on the first
/// tiles.
fn a_query_may_have_all_its_keys_under_a_large_bias(device: &Device) -> Outcome {
    const BIASES: [f32; 7] = [0.0, -1e4, -3e6, -1e9, f32::MIN, 2e5, f32::MAX];
    let change: Change = |score, [.., query, key], _| {
        [
            f64::from(
                score as f32
                    + if query % 2 == 0 || key < 130 {
                        BIASES[query % 7]
                    } else {
                        0.0
                    },
            ),
            1.0,
        ]
    };
    let plain = Case {
        sizes: [16; 2],
        is_whole: true,
        change: Some(change),
        ..Case::new(21, 150).trained()
    };
    let (lengths, storage) = (vec![[70, 20], [3, 140]], [Storage::Packed; 2]);
    let packed = Case {
        lengths,
        storage,
        mask: CAUSAL,
        has_sinks: true,
        ..plain.clone()
    };
    for case in shared_out(device, plain)
        .into_iter()
        .chain([prefill(device, packed)])
    {
        let attention = case.attention().inputs::<Table>().score(|score, at, _| {
            let pick = |own: Val<f32>, (index, bias): (u32, f32)| {
                (at.query % 7).eq(index).select(bias, own)
            };
            score
                + ((at.query % 2).eq(0) | at.key.lt(130))
                    .select((0..).zip(BIASES).fold(0.0.into(), pick), 0.0)
        });
        case.run_as::<f16, f16>(device, attention)?;
    }
    Ok(())
}

fn scaled_products_may_be_huge(device: &Device) -> Outcome {
    for scale in [300.0, 1.3e9, 7e30] {
        let case = Case {
            sizes: [8, 16],
            is_whole: true,
            scale: Some(scale),
            ..Case::new(21, 150).trained()
        };
        for case in shared_out(device, case) {
            case.run(device)?;
        }
    }
    // Products that are not exact must have the same bits in each kernel.
    let inexact = Case {
        heads: [1, 1],
        sizes: [64, 16],
        scale: Some(1.3e9),
        ..Case::new(130, 70).trained()
    };
    prefill(device, inexact.clone()).run(device)?;
    Case {
        config: Some("16x64,stages=2,band=1,warps=1x4,splits=2".parse()?),
        ..inexact
    }
    .run(device)?;
    let narrow = Case {
        is_whole: true,
        scale: Some(1.3e7),
        ..Case::new(3, 70)
    };
    narrow.run_as::<f16, f16>(device, narrow.attention().inputs())?;
    Ok(())
}

/// As in ring attention: each of four equal keys has a quarter of the weight, though the pass has
/// only one.
fn a_large_log_sum_exp_may_cover_more_keys_than_the_backward_pass_has(device: &Device) -> Outcome {
    let (stream, shape) = (&device.stream()?, [1, 1, 1, 16]);
    let (x, logarithm) = (
        stream.upload(&[f16::ONE; 16], shape)?,
        stream.upload(&[2048.0 + 4f32.ln()], [1; 3])?,
    );
    let [mut dq, mut dk, mut dv] = [
        stream.alloc(shape)?,
        stream.alloc(shape)?,
        stream.alloc(shape)?,
    ];
    let (plan, saved) = (
        Attention::new(1, 16).scale(128.0).backward(device)?,
        Saved::new(&x, &logarithm, &x),
    );
    plan.run(
        stream,
        Batch::new(&x, &x, &x),
        (),
        saved,
        Gradients::new(&mut dq, &mut dk, &mut dv),
    )?;
    assert!(
        stream
            .download(&dv)?
            .iter()
            .all(|got| (got.to_f32() - 0.25).abs() < 3e-4)
    );
    Ok(())
}

fn dropout_is_seeded_and_the_same_backward(device: &Device) -> Outcome {
    let shape @ [_, heads, queries, keys] = [2, 2, 40, 72];
    let kept = |seed| {
        let probabilities =
            probabilities(device, Attention::new(heads, 8).dropout(0.25), shape, seed)?;
        Ok::<_, Error>(Vec::from_iter(
            probabilities
                .iter()
                .map(|&p| if p > 0.0 { 4.0 / 3.0 } else { 0.0 }),
        ))
    };
    let (kept, other) = (kept(SEED)?, kept(SEED + 1)?);
    // A quarter are dropped, and a sixteenth together with any one neighbour, or under another
    // seed.
    let dropped = |other: &[f64]| {
        kept.iter()
            .zip(other)
            .filter(|(a, b)| **a + **b == 0.0)
            .count() as f64
            / other.len() as f64
    };
    assert!(
        (dropped(&kept) - 0.25).abs() < 0.02,
        "{} are dropped",
        dropped(&kept)
    );
    for other in [1, 8, keys, 8 * keys, queries * keys, heads * queries * keys]
        .map(|step| &kept[step..])
        .into_iter()
        .chain([&other[..]])
    {
        assert!(
            (dropped(other) - 0.0625).abs() < 0.015,
            "{} are dropped together",
            dropped(other)
        );
    }
    let case = Case {
        lengths: vec![[queries, keys]; 2],
        sizes: [16; 2],
        kept: Some(kept),
        ..Case::new(0, 0).trained()
    };
    case.run_as::<bf16, bf16>(device, case.attention().dropout(0.25).inputs())?;
    Ok(())
}

fn gradients_may_be_added_in_any_order(device: &Device) -> Outcome {
    let adding = |tile: &str| {
        let config = format!("{tile},stages=2,band=3,warpgroups=2,buffers=1")
            .parse()
            .unwrap();
        Some(Pass {
            in_any_order: true,
            bias: None,
            config: (device.target().has(Feature::Wgmma)).then_some(config),
        })
    };
    let backward = adding("128x64");
    Case {
        heads: [1, 1],
        sizes: [128, 32],
        mask: CAUSAL,
        backward,
        ..Case::new(70, 140)
    }
    .run(device)?;
    let backward = adding("128x128");
    Case {
        lengths: vec![[9, 130], [131, 5]],
        storage: [Storage::Packed; 2],
        backward,
        ..Case::new(0, 0)
    }
    .run(device)?;
    Ok(())
}

fn every_configuration_is_right_or_refused(device: &Device) -> Outcome {
    let is_hopper = device.target().has(Feature::Wgmma);
    for (heads, text, refusal) in [
        (1, "32x48,stages=3,band=0,warps=1x3,splits=2", None),
        (2, "128x16,stages=4,band=1,warps=4x1,splits=3", None),
        (
            1,
            "64x80,stages=3,band=0,warpgroups=1,buffers=1",
            (!is_hopper).then_some("needs sm_90a"),
        ),
        (
            2,
            "192x32,stages=2,band=1,warpgroups=3,buffers=2",
            (!is_hopper).then_some("needs sm_90a"),
        ),
        (
            1,
            "24x64,stages=2,band=1,warps=1x4,splits=1",
            Some("must be a multiple of [16, 64]"),
        ),
        (
            1,
            "16x64,stages=1,band=1,warps=1x4,splits=1",
            Some("stages 2 to 8"),
        ),
        (
            1,
            "16x64,stages=2,band=1,warps=1x4,splits=0",
            Some("splits are 1 to 256"),
        ),
        (
            1,
            "256x256,stages=2,band=1,warps=1x1,splits=1",
            Some("registers"),
        ),
        (
            1,
            "16x256,stages=8,band=1,warps=1x8,splits=1",
            Some("bytes of shared memory"),
        ),
    ] {
        let config: Config = text.parse()?;
        let case = Case {
            heads: [heads, 1],
            sizes: [16; 2],
            mask: CAUSAL,
            config: Some(config),
            ..Case::new(200, 170)
        };
        match (case.run(device), refusal) {
            (Err(error), Some(cause)) => {
                assert!(error.to_string().contains(cause), "{text}: {error}")
            }
            (outcome, _) => assert!(
                outcome.is_ok() && refusal.is_none(),
                "{text}: {:?}",
                outcome.err()
            ),
        }
    }
    assert!("128x128".parse::<Config>().is_err());
    Ok(())
}

fn every_candidate_is_right(device: &Device) -> Outcome {
    let (stream, case) = (
        device.stream()?,
        Case {
            heads: [1, 1],
            sizes: [64; 2],
            mask: CAUSAL,
            ..Case::new(200, 230)
        },
    );
    let large = stream.alloc::<bf16, 4>([256, 1024, 1, 64])?;
    let (batch, attention) = (Batch::new(&large, &large, &large), case.attention::<bf16>());
    let forward = attention.clone().build(device)?.candidates(&batch)?;
    let backward = attention
        .backward(device)?
        .in_any_order()
        .candidates(&batch)?;
    let cases = (0..forward.len().max(backward.len())).map(|index| Case {
        config: forward.get(index).copied(),
        backward: backward.get(index).map(|&config| Pass {
            in_any_order: true,
            bias: None,
            config: Some(config),
        }),
        ..case.clone()
    });
    std::thread::scope(|scope| {
        cases.for_each(|case| _ = scope.spawn(move || case.run(device).unwrap()))
    });
    Ok(())
}

fn later_plans_use_what_was_tuned(device: &Device) -> Outcome {
    let (stream, shape) = (&device.stream()?, [1, 20, 1, 40]);
    let x = stream.upload(
        &Vec::from_iter((0..800).map(|at| f16::from_f64(f64::from(at).sin()))),
        shape,
    )?;
    let (attention, batch) = (Attention::new(1, 40), Batch::new(&x, &x, &x));
    let (forward, backward) = (
        attention.clone().build(device)?,
        attention.clone().backward(device)?,
    );
    let fastest = forward.tune(stream, batch, ())?[0].config;
    assert_eq!(
        [
            forward.config(&batch)?,
            attention.clone().build(device)?.config(&batch)?
        ],
        [fastest; 2]
    );

    let (mut out, mut logarithms) = (stream.alloc(shape)?, stream.alloc([1, 1, 20])?);
    forward.run(
        stream,
        batch,
        (),
        Output::new(&mut out).log_sum_exp(&mut logarithms),
    )?;
    let ranking = backward.tune(stream, batch, (), Saved::new(&out, &logarithms, &x))?;
    assert_eq!(ranking.len(), backward.candidates(&batch)?.len());
    assert_eq!(
        [
            backward.config(&batch)?,
            attention.backward(device)?.config(&batch)?
        ],
        [ranking[0].config; 2]
    );
    Ok(())
}

/// The output and the gradients of causal attention on one sequence, whose tensors repeat a few
/// rows.
fn repeating(device: &Device, tokens: usize, heads: usize) -> warploom::Result<[Vec<bf16>; 4]> {
    let (stream, shape) = (&device.stream()?, [1, tokens, heads, 64]);
    let rows = Vec::from_iter((0..64 * 61).map(|at| bf16::from_f64(f64::from(at).sin())));
    let x = stream.upload(
        &rows.repeat(tokens * heads / 61 + 1)[..tokens * heads * 64],
        shape,
    )?;
    let (attention, mut logarithms) = (
        Attention::new(heads, 64).mask(CAUSAL),
        stream.alloc([1, heads, tokens])?,
    );
    let [mut out, mut dq, mut dk, mut dv] = [
        stream.alloc(shape)?,
        stream.alloc(shape)?,
        stream.alloc(shape)?,
        stream.alloc(shape)?,
    ];
    let (batch, forward, backward) = (
        Batch::new(&x, &x, &x),
        attention.clone().build(device)?,
        attention.backward(device)?,
    );
    assert!(forward.workspace_len(&batch)? + backward.workspace_len(&batch)? <= 2 * tokens * heads);
    forward.run(
        stream,
        batch,
        (),
        Output::new(&mut out).log_sum_exp(&mut logarithms),
    )?;
    backward.run(
        stream,
        batch,
        (),
        Saved::new(&out, &logarithms, &x),
        Gradients::new(&mut dq, &mut dk, &mut dv),
    )?;
    Ok([
        stream.download(&out)?,
        stream.download(&dq)?,
        stream.download(&dk)?,
        stream.download(&dv)?,
    ])
}

fn gradients_have_the_same_bits_each_time(device: &Device) -> Outcome {
    let first = repeating(device, 4096, 8)?;
    (0..3).try_for_each(|_| repeating(device, 4096, 8).map(|again| assert!(again == first)))?;
    Ok(())
}

fn long_sequences_need_little_memory(device: &Device) -> Outcome {
    let (tokens, row) = (128 << 10, |token: usize| {
        (0..64).map(move |at| bf16::from_f64(((token % 61 * 64 + at) as f64).sin()).to_f64())
    });
    let [out, dq, dk, dv] = repeating(device, tokens, 1)?;
    // The last query sees each of the 61 rows so many times.
    let weight = |key: usize| {
        (tokens - key).div_ceil(61) as f64
            * (row(tokens - 1)
                .zip(row(key))
                .map(|(a, b)| a * b)
                .sum::<f64>()
                / 8.0)
                .exp()
    };
    let total: f64 = (0..61).map(weight).sum();
    for (column, got) in out[(tokens - 1) * 64..].iter().enumerate() {
        let expected: f64 = (0..61)
            .map(|key| weight(key) / total * row(key).nth(column).unwrap())
            .sum();
        assert!(
            (got.to_f64() - expected).abs() < 0.008,
            "column {column} is {got}, and should be {expected}"
        );
    }
    // Each query's probabilities sum to one, so the values' gradients sum to the output's.
    for column in 0..64 {
        let [got, expected] = [
            dv.iter()
                .skip(column)
                .step_by(64)
                .map(|x| x.to_f64())
                .sum::<f64>(),
            (0..tokens)
                .map(|token| row(token % 61).nth(column).unwrap())
                .sum(),
        ];
        assert!(
            (got - expected).abs() < 1e-3 * tokens as f64,
            "column {column} of dv sums to {got}, not {expected}"
        );
    }
    assert!(dq.iter().chain(&dk).all(|x| x.is_finite()));
    Ok(())
}

fn mistakes_are_named(device: &Device) -> Outcome {
    let refused = |outcome: warploom::Result<()>, cause: &str| {
        let error = outcome.expect_err(cause).to_string();
        assert!(error.contains(cause), "`{error}` does not say `{cause}`");
    };
    let new = Attention::<bf16>::new;
    for (attention, cause) in [
        (new(0, 64), "heads, not 0"),
        (
            new(6, 64).kv_heads(4),
            "6 heads cannot be split into 4 groups",
        ),
        (new(6, 64).kv_heads(0), "into 0 groups"),
        (new(1, 64).value_size(513), "not 513"),
        (new(1, 64).scale(f32::NAN), "scale is NaN"),
        (new(1, 64).dropout(1.0), "dropout is 1"),
        (new(1, 64).scale(3e38), "below 2e38"),
        (new(1, 64).soft_cap(0.0).soft_cap(30.0), "soft cap is 0"),
    ] {
        refused(attention.build(device).map(drop), cause);
    }

    let (stream, plan) = (&device.stream()?, new(2, 8).build(device)?);
    let (x, wide, words) = (
        stream.zeros([2, 3, 2, 8])?,
        stream.zeros::<f32, 4>([2, 3, 2, 8])?,
        stream.zeros([3])?,
    );
    let (plain, mut out) = (Batch::new(&x, &x, &x), stream.alloc(x.shape())?);
    for (batch, cause) in [
        (
            Batch::new(&x, &x, x.view().slice(1, 1..)?),
            "the shape of v is [2, 2, 2, 8], and must be [2, 3, 2, 8]",
        ),
        (
            Batch::new(x.view().slice(0, 1..)?, &x, &x),
            "1 sequences of queries, and 2 of keys",
        ),
        (plain.query_offsets(&words), "the first axis has 2"),
        (plain.key_lengths(&words), "the shape of the lengths is [3]"),
        (
            plain.pages(words.view().reshape([3, 1])?),
            "needs its `key_lengths`",
        ),
    ] {
        refused(plan.run(stream, batch, (), &mut out), cause);
    }
    refused(
        plan.run(stream, Batch::new(&x, &wide, &wide), (), &mut out),
        "e4m3 or e5m2, not f32",
    );
    refused(
        plan.run(stream, plain, (), out.view_mut().slice(1, 1..)?),
        "the shape of the output",
    );
    let adding = "128x128,stages=2,band=1,warpgroups=2,buffers=1".parse()?;
    refused(
        new(2, 8)
            .backward(device)?
            .with_config(adding)
            .config(&plain)
            .map(drop),
        "which was not allowed",
    );
    Ok(())
}
