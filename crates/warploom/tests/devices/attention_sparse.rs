//! Block-sparse masks, merging, the gradients of a bias and of sinks, and very short sequences.

use fastrand::Rng;
use warploom::ops::attention::{
    Align, Attention, Batch, BlockState, Config, Gradients, Mask, Output, Part, Position, Saved,
};
use warploom::prelude::*;
use warploom::{TensorView, TensorViewMut};
use warploom_testing::{Outcome, Suite, add};

use crate::array::{Array, Lie, coordinates};
use crate::attention::{CAUSAL, TIERS, prefill, shared_out};
use crate::attention_case::{Case, Pass, Storage, Table};

pub fn add(suite: &mut Suite) {
    add!(
        suite.targets(&TIERS),
        hidden_blocks_are_skipped,
        a_key_that_blocks_and_a_window_hide_together_may_be_nan,
        the_bias_and_the_sinks_have_gradients
    );
    add!(
        suite.both(),
        a_block_mask_is_made_of_closures,
        parts_of_the_keys_are_merged,
        short_sequences_need_no_tensor_cores,
    );
    add!(
        suite.host(),
        warming_the_backward_pass_serves_short_sequences_too
    );
}

fn hidden_blocks_are_skipped(device: &Device) -> Outcome {
    // The second block of queries sees nothing. No closure says so.
    let case = Case {
        heads: [2, 2],
        sizes: [16; 2],
        block_mask: Some((
            [1, 2, 3, 3],
            vec![1, 0, 2, 0, 0, 0, 0, 7, 1, 0, 2, 0, 0, 0, 0, 1, 1, 0],
        )),
        ..Case::new(270, 300)
    };
    prefill(device, case.clone()).trained().run(device)?;
    let decode = Case {
        lengths: vec![[1, 300], [2, 140]],
        heads: [4, 2],
        storage: [Storage::Packed, Storage::Paged(16)],
        mask: Mask::window(Align::BottomRight, 200, 0),
        block_mask: Some(([2, 1, 1, 3], vec![1, 0, 1, 1, 1, 0])),
        ..case
    };
    shared_out(device, decode)
        .iter()
        .try_for_each(|case| case.run(device).map(drop))?;
    Ok(())
}

/// The second block of queries loads the first block of keys, and sees only its last 16.
fn a_key_that_blocks_and_a_window_hide_together_may_be_nan(device: &Device) -> Outcome {
    let (stream, shape) = (&device.stream()?, [1, 256, 1, 16]);
    let qk = stream.zeros::<bf16, 4>(shape)?;
    let v = Array::<bf16, 4>::new(stream, shape, Lie::Dense, |at| {
        if at[1] == 111 { f64::NAN } else { 1.0 }
    });
    let states = stream.upload(&[0u8, 0, 1, 1], [1, 1, 2, 2])?;
    let mut out = stream.alloc(shape)?;
    let attention = Attention::<bf16>::new(1, 16).mask(Mask::window(Align::TopLeft, 16, 0));
    let batch = Batch::new(&qk, &qk, v.view()).block_mask(&states);
    attention.build(device)?.run(stream, batch, (), &mut out)?;
    let expected = [0.0, 1.0].map(|mean| vec![bf16::from_f32(mean); 128 * 16]);
    assert_eq!(stream.download(&out)?, expected.concat());
    Ok(())
}

fn a_block_mask_is_made_of_closures(device: &Device) -> Outcome {
    let stream = &device.stream()?;
    // Documents end after 140 tokens, and the second head also sees the last key.
    let is_visible = |at: &Position, _: &Table| {
        at.query.lt(140).eq(at.key.lt(140)) | at.head.eq(1) & at.key.eq(389)
    };
    let case = Case {
        heads: [2, 2],
        sizes: [16; 2],
        change: Some(|score, [_, head, query, key], _| {
            let is_visible = (query < 140) == (key < 140) || head == 1 && key == 389;
            [if is_visible { score } else { f64::NEG_INFINITY }, 1.0]
        }),
        ..Case::new(260, 390)
    };
    let attention = case.attention::<bf16>().inputs().visible(is_visible);
    let builder = attention.mask_builder(device)?;
    let q = stream.zeros([1, 260, 2, 16])?;
    let kv = stream.zeros::<bf16, 4>([1, 390, 2, 16])?;
    let table = stream.zeros([0; 4])?;
    let build = |shape: [usize; 4]| {
        let mut states = stream.alloc(shape)?;
        builder.run(stream, Batch::new(&q, &kv, &kv), &table, &mut states)?;
        stream.download(&states)
    };
    let [h, p, v] =
        [BlockState::Hidden, BlockState::Partial, BlockState::Visible].map(|state| state as u8);
    let first = [v, p, h, h, p, p, p, p, h, p, v, v];
    let second = [v, p, h, p, p, p, p, p, h, p, v, v];
    assert_eq!(build([1, 2, 3, 4])?, [first, second].concat());
    assert_eq!(build([1, 1, 3, 4])?, second);
    let refusal = build([1, 1, 3, 3]).unwrap_err().to_string();
    assert!(refusal.contains("must be [1, 1, 3, 4]"), "{refusal}");

    let block_mask = Some(([1, 2, 3, 4], [first, second].concat()));
    prefill(device, Case { block_mask, ..case })
        .trained()
        .run_as::<bf16, bf16>(device, attention)?;
    Ok(())
}

fn the_bias_and_the_sinks_have_gradients(device: &Device) -> Outcome {
    let case = Case {
        lengths: vec![[70, 75], [3, 9]],
        heads: [2, 1],
        sizes: [24, 16],
        storage: [Storage::Packed; 2],
        mask: CAUSAL,
        has_sinks: true,
        // A cap follows the bias.
        change: Some(|score, _, bias| {
            let tanh = ((score + bias) / 4.0).tanh();
            [4.0 * tanh, 1.0 - tanh * tanh]
        }),
        ..Case::new(0, 0)
    };
    for summed in [[false; 2], [true, false], [true; 2]] {
        let backward = Some(Pass {
            bias: Some(summed),
            ..Pass::default()
        });
        let attention = case.attention().bias::<f32>().soft_cap(4.0);
        Case {
            backward,
            ..case.clone()
        }
        .run_as::<bf16, bf16>(device, attention)?;
    }
    Ok(())
}

fn parts_of_the_keys_are_merged(device: &Device) -> Outcome {
    let (stream, rng) = (&device.stream()?, &mut Rng::with_seed(3));
    for (size, lie) in [(64, Lie::Dense), (21, Lie::Sparse)] {
        let shape = [2, 3, 2, size];
        let merge = Attention::<bf16>::new(2, size).merge(device)?;
        // No part saw a key of the first query, and the last part saw none of the second.
        let is_empty = |part: usize, token: usize| token == 0 || token == 1 && part == 2;
        let parts = [0, 1, 2].map(|part| {
            let mut draw = |token, none| {
                if is_empty(part, token) {
                    none
                } else {
                    6.0 * rng.f64() - 3.0
                }
            };
            let out = Array::<bf16, 4>::new(stream, shape, lie, |at| draw(at[1], f64::NAN));
            let lse = Array::<f32, 3>::new(stream, [2, 2, 3], lie, |at| {
                500.0 + draw(at[2], f64::NEG_INFINITY)
            });
            (out, lse)
        });
        let mut out = Array::<bf16, 4>::poisoned(stream, shape, lie);
        let mut lse = Array::<f32, 3>::poisoned(stream, [2, 2, 3], lie);
        let views = parts
            .each_ref()
            .map(|(out, lse)| Part::new(out.view(), lse.view()));
        merge.run(
            stream,
            &views,
            Output::new(out.view_mut()).log_sum_exp(lse.view_mut()),
        )?;

        let total = |row: usize| {
            parts
                .iter()
                .map(|(_, lse)| lse.values[row].exp())
                .sum::<f64>()
        };
        let mean = |(index, [batch, token, head, _]): (usize, [usize; 4])| {
            let row = (batch * 2 + head) * 3 + token;
            let seen = parts.iter().filter(|(_, lse)| lse.values[row].is_finite());
            seen.map(|(out, lse)| out.values[index] * lse.values[row].exp() / total(row))
                .sum()
        };
        let expected = Vec::from_iter(coordinates(shape).enumerate().map(mean));
        out.check(stream, &expected, [0.0, 1e-5], "the output");
        let expected = Vec::from_iter((0..12).map(|row| total(row).ln()));
        lse.check(stream, &expected, [1e-6, 0.0], "the log-sum-exp");

        let refusal = merge
            .run(stream, &[], out.view_mut())
            .unwrap_err()
            .to_string();
        assert!(refusal.contains("1 to 16 parts, not 0"), "{refusal}");
    }
    Ok(())
}

fn short_sequences_need_no_tensor_cores(device: &Device) -> Outcome {
    let simt = "1x1,stages=1,band=0,threads=256";
    let config: Option<Config> = Some(simt.parse()?);
    let backward = Some(Pass {
        config: Some(format!("{simt}/{simt}").parse()?),
        ..Pass::default()
    });
    let case = Case {
        lengths: vec![[2, 9], [3, 1], [0, 2], [1, 0]],
        heads: [6, 2],
        sizes: [40, 24],
        storage: [Storage::Packed; 2],
        mask: Mask::window(Align::BottomRight, 4, 0),
        has_sinks: true,
        config,
        backward,
        ..Case::new(0, 0)
    };
    case.run(device)?;
    let dense = Case {
        lengths: vec![[2, 7]; 3],
        storage: [Storage::Dense; 2],
        mask: Mask::causal(Align::TopLeft),
        has_sinks: false,
        ..case
    };
    Case {
        lie: Lie::Sparse,
        ..dense.clone()
    }
    .run(device)?;
    // So large a bias leaves the log-sum-exp too few bits.
    let biased = Case {
        storage: [Storage::Dense, Storage::Padded],
        change: Some(|_, [.., key], _| [if key == 0 { f64::NEG_INFINITY } else { -1e9 }, 1.0]),
        mask: Mask::default(),
        ..dense.clone()
    };
    let attention = biased
        .attention()
        .inputs()
        .score(|score, _, _| score - 1e9)
        .visible(|at, _| at.key.ne(0));
    biased.run_as::<bf16, bf16>(device, attention)?;
    let paged = Case {
        storage: [Storage::Dense, Storage::Paged(4)],
        mask: CAUSAL,
        has_scales: true,
        backward: None,
        ..dense
    };
    paged.run_as::<f16, e4m3>(device, paged.attention().inputs())?;
    Ok(())
}

fn warming_the_backward_pass_serves_short_sequences_too() -> Outcome {
    let device = &Device::simulator();
    let stream = &device.stream()?;
    let plan = Attention::<bf16>::new(12, 32).backward(device)?;
    let run = |queries, keys| {
        let [q, kv] = [queries, keys].map(|tokens| [979, tokens, 12, 32]);
        let input = TensorView::placeholder;
        let output = TensorViewMut::placeholder;
        let batch = Batch::new(input(q)?, input(kv)?, input(kv)?);
        let saved = Saved::new(
            input(q)?,
            TensorView::placeholder([979, 12, queries])?,
            input(q)?,
        );
        plan.run(
            stream,
            batch,
            (),
            saved,
            Gradients::new(output(q)?, output(kv)?, output(kv)?),
        )
    };
    warploom::ops::warm(stream, || run(40, 70))?;
    let compiled = device.compiled_kernels().len();
    for [queries, keys] in [[1, 16], [20, 20], [20, 70]] {
        stream.dry_run(|| run(queries, keys))?;
    }
    assert_eq!(device.compiled_kernels().len(), compiled);
    Ok(())
}
