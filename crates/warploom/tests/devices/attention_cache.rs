//! Attention to a cache, and adding to one.

use fastrand::Rng;
use warploom::ops::attention::{Align, Attention, Batch, CacheMut, Mask, Output};
use warploom::prelude::*;
use warploom_testing::{Outcome, Suite, add};

use crate::array::{Array, Lie, coordinates};
use crate::attention::{CAUSAL, TIERS, prefill};
use crate::attention_case::{Case, Storage};

pub fn add(suite: &mut Suite) {
    add!(
        suite.targets(&TIERS),
        pages_of_any_size_are_right,
        split_keys_are_merged,
        a_cache_may_be_8_bit_floats,
        bad_pages_and_lengths_read_nothing,
        new_tokens_go_to_the_end,
        a_step_replays_while_lengths_grow,
        a_cache_past_four_billion_elements_is_right,
    );
    add!(suite.both(), a_warmed_plan_compiles_nothing);
}

fn decode(lengths: &[usize], keys: Storage) -> Case {
    let lengths = lengths.iter().map(|&keys| [1, keys]).collect();
    Case {
        lengths,
        heads: [6, 2],
        storage: [Storage::Dense, keys],
        mask: CAUSAL,
        ..Case::new(0, 0)
    }
}

fn pages_of_any_size_are_right(device: &Device) -> Outcome {
    for keys in [
        Storage::Padded,
        Storage::Paged(8),
        Storage::Paged(21),
        Storage::Paged(256),
    ] {
        decode(&[1, 0, 64, 270], keys).run(device)?;
    }
    Case {
        sizes: [128; 2],
        heads: [40, 2],
        ..decode(&[70], Storage::Paged(16))
    }
    .run(device)?;
    Case {
        lie: Lie::Sparse,
        ..decode(&[70], Storage::Paged(16))
    }
    .run(device)?;
    prefill(device, decode(&[100, 0], Storage::Paged(24))).run(device)?;
    // Chunks of prefill beside steps of decode.
    let (lengths, storage) = (
        vec![[1, 90], [40, 75], [0, 3]],
        [Storage::Packed, Storage::Paged(16)],
    );
    let mixed = Case {
        lengths,
        storage,
        mask: Mask::window(Align::BottomRight, 20, 0),
        ..decode(&[], Storage::Dense)
    };
    mixed.run(device)?;
    prefill(device, mixed).run(device)?;
    Ok(())
}

fn split_keys_are_merged(device: &Device) -> Outcome {
    // Most splits of the short sequences are empty.
    let config = Some("16x32,stages=2,band=0,warps=1x2,splits=35".parse()?);
    let case = Case {
        heads: [2, 1],
        sizes: [16, 24],
        config,
        ..decode(&[1200, 0, 40], Storage::Paged(16))
    };
    case.run(device)?;
    let (lengths, storage) = (vec![[3, 100], [0, 9], [2, 0]], [Storage::Packed; 2]);
    Case {
        lengths,
        storage,
        has_sinks: true,
        ..case
    }
    .run(device)?;
    decode(&[1100], Storage::Dense).run(device)?;
    Ok(())
}

fn a_cache_may_be_8_bit_floats(device: &Device) -> Outcome {
    let case = Case {
        has_scales: true,
        sizes: [64, 48],
        ..decode(&[5, 130], Storage::Paged(16))
    };
    case.run_as::<bf16, e4m3>(device, case.attention().inputs())?;
    prefill(device, case.clone()).run_as::<bf16, e4m3>(device, case.attention().inputs())?;
    let case = Case {
        has_scales: false,
        ..case
    };
    case.run_as::<f16, e5m2>(device, case.attention().inputs())?;
    prefill(
        device,
        Case {
            has_scales: true,
            ..decode(&[5, 70], Storage::Padded)
        },
    )
    .run(device)?;
    Ok(())
}

fn bad_pages_and_lengths_read_nothing(device: &Device) -> Outcome {
    let (stream, plan) = (
        &device.stream()?,
        Attention::<bf16>::new(1, 16).build(device)?,
    );
    let plan = plan.with_config(prefill(device, Case::new(0, 0)).config.unwrap());
    // The cache is two pages of ones, between pages of NaN.
    let all = Array::<bf16, 4>::new(stream, [4, 8, 1, 16], Lie::Dense, |[page, ..]| {
        if page % 3 == 0 { f64::NAN } else { 1.0 }
    });
    let (cache, q) = (all.view().slice(0, 1..3)?, stream.zeros([1, 1, 1, 16])?);
    for (pages, length, expected) in [
        ([0, 2], 16, 0.5),
        ([u32::MAX, 1], 16, 0.5),
        ([2, u32::MAX], 64, 0.0),
        ([1, 0], 65, 1.0),
    ] {
        let (pages, lengths, mut out) = (
            stream.upload(&pages.repeat(4), [1, 8])?,
            stream.upload(&[length], [1])?,
            stream.alloc(q.shape())?,
        );
        plan.run(
            stream,
            Batch::new(&q, cache, cache)
                .pages(&pages)
                .key_lengths(&lengths),
            (),
            &mut out,
        )?;
        assert!(matches!(stream.synchronize(), Err(Error::Fault(_))));
        assert_eq!(stream.download(&out)?, [bf16::from_f32(expected); 16]);
    }
    Ok(())
}

fn new_tokens_go_to_the_end(device: &Device) -> Outcome {
    let (stream, rng) = (&device.stream()?, &mut Rng::with_seed(0));
    let append = Attention::<bf16>::new(4, 32)
        .kv_heads(2)
        .value_size(20)
        .append(device)?;
    let new = [32, 20]
        .map(|size| Array::<bf16, 4>::random(stream, [1, 13, 2, size], Lie::Dense, 300.0, rng));
    let mut caches =
        [32, 20].map(|size| Array::<e4m3, 4>::poisoned(stream, [6, 8, 2, size], Lie::Padded));
    let (offsets, pages) = (
        stream.upload(&[1, 12, 12, 13], [4])?,
        stream.upload(&[4, 1, 9, 9, 0, 5], [3, 2])?,
    );
    let (lengths, scales) = (
        stream.upload(&[14, 0, 9], [3])?,
        stream.upload(&[0.5, 4.0], [2])?,
    );
    let [k, v] = &mut caches;
    let cache = CacheMut::new(k.view_mut(), v.view_mut(), &lengths)
        .pages(&pages)
        .scales(&scales, &scales);
    append.run(
        stream,
        new[0].view(),
        new[1].view(),
        cache.new_offsets(&offsets),
    )?;
    for (cache, new) in caches.iter().zip(&new) {
        let expected = coordinates(cache.shape).map(|[page, slot, head, column]| {
            let token = match (page, slot) {
                (4, 3..) => slot - 2,
                (1, ..6) => slot + 6,
                (5, 0) => 12,
                _ => return f64::NAN,
            };
            new.values[(token * 2 + head) * new.shape[3] + column] / [0.5, 4.0][head]
        });
        cache.check(stream, &Vec::from_iter(expected), [0.0; 2], "the cache");
    }

    // Lengths that are too short for the new tokens, or too long for the cache, write nothing.
    for length in [12, 17] {
        let (lengths, [mut k, mut v]) = (
            stream.upload(&[length], [1])?,
            [32, 20].map(|size| stream.zeros::<bf16, 4>([1, 16, 2, size]).unwrap()),
        );
        append.run(
            stream,
            new[0].view(),
            new[1].view(),
            CacheMut::new(&mut k, &mut v, &lengths),
        )?;
        assert!(matches!(stream.synchronize(), Err(Error::Fault(_))));
        assert!(stream.download(&k)?.iter().all(|&x| x == bf16::ZERO));
    }
    Ok(())
}

#[kernel]
fn grow(lengths: InOut<u32>, added: Val<u32>, values: InOut<f16>) {
    set_grid([1]);
    if thread_index() == 0 {
        lengths[0] += added;
    }
    for at in (thread_index()..values.len()).step_by(block_size()) {
        values[at] += f16::ONE;
    }
}

/// Step `n` adds tokens whose values are `n`, and all scores are equal, so the output is the mean
/// of the steps so far.
fn a_step_replays_while_lengths_grow(device: &Device) -> Outcome {
    let (stream, added, attention) = (&device.stream()?, 100, Attention::<f16>::new(1, 16));
    let (append, plan, grow) = (
        attention.append(device)?,
        attention.build(device)?,
        grow::compile(device)?,
    );
    let [mut k, mut v] =
        [(); 2].map(|()| Array::<f16, 4>::poisoned(stream, [64, 16, 1, 16], Lie::Dense));
    let (pages, mut lengths) = (
        stream.upload(&Vec::from_iter((0..64).rev()), [1, 64])?,
        stream.zeros([1])?,
    );
    let (q, mut new, mut out) = (
        stream.zeros([1, 1, 1, 16])?,
        stream.zeros([added * 16])?,
        stream.alloc([1, 1, 1, 16])?,
    );
    let graph = stream.capture(|| {
        grow.launch(stream, &mut lengths, added as u32, &mut new)?;
        let new = new.view().reshape([1, added, 1, 16])?;
        append.run(
            stream,
            new,
            new,
            CacheMut::new(k.view_mut(), v.view_mut(), &lengths).pages(&pages),
        )?;
        plan.run(
            stream,
            Batch::new(&q, k.view(), v.view())
                .pages(&pages)
                .key_lengths(&lengths),
            (),
            &mut out,
        )
    })?;
    for step in 1..=7u8 {
        stream.replay(&graph)?;
        assert_eq!(
            stream.download(&out)?,
            [f16::from_f32(f32::from(step + 1) / 2.0); 16]
        );
    }
    Ok(())
}

/// The pages that are used lie on both sides of 2³¹ and 2³² elements, and the others are never
/// touched.
fn a_cache_past_four_billion_elements_is_right(device: &Device) -> Outcome {
    let (stream, attention, half) = (&device.stream()?, Attention::<bf16>::new(1, 64), 1 << 21);
    let mut both = stream.alloc::<e4m3, 4>([2 * half + 2, 16, 2, 64])?;
    let pages = [
        0,
        half / 2 - 1,
        half / 2,
        half - 1,
        half,
        2 * half + 1,
        7,
        half + 1,
    ]
    .map(|page| page as u32);
    let (pages, lengths) = (stream.upload(&pages, [1, 8])?, stream.upload(&[128], [1])?);
    let new = stream.upload(
        &Vec::from_iter((0..128 * 64).map(|at| bf16::from((at / 1024) as u8))),
        [1, 128, 1, 64],
    )?;
    let [k, v] = both.view_mut().split_at(2, 1)?;
    attention.append(device)?.run(
        stream,
        &new,
        &new,
        CacheMut::new(k, v, &lengths).pages(&pages),
    )?;
    let (q, mut out) = (stream.zeros([1, 1, 1, 64])?, stream.alloc([1, 1, 1, 64])?);
    let batch = Batch::new(&q, both.view().slice(2, ..1)?, both.view().slice(2, 1..)?);
    attention.build(device)?.run(
        stream,
        batch.pages(&pages).key_lengths(&lengths),
        (),
        &mut out,
    )?;
    assert_eq!(stream.download(&out)?, [bf16::from_f32(3.5); 64]);
    assert_eq!(
        stream.download(both.view().slice(0, 2 * half + 1..)?)?,
        [e4m3::nearest(5.0); 2048]
    );
    Ok(())
}

fn a_warmed_plan_compiles_nothing(device: &Device) -> Outcome {
    // Other tests share the device's cache of kernels, so this one takes its own.
    let device = &device
        .context()
        .map_or(Ok(Device::checked_simulator()), |context| {
            Device::from_context(context.clone())
        })?;
    let (stream, plan) = (
        &device.stream()?,
        Attention::<bf16>::new(2, 16).build(device)?,
    );
    let (x, mut out) = (
        stream.upload(&[bf16::ONE; 2048 * 32], [1, 2048, 2, 16])?,
        stream.alloc([1, 2048, 2, 16])?,
    );
    plan.warm(stream, Batch::new(&x, &x, &x), &mut out)?;
    let compiled = device.compiled_kernels().len();
    for [queries, keys] in [[1, 5], [1, 2048], [30, 700], [300, 70]] {
        let (q, kv) = (x.view().slice(1, ..queries)?, x.view().slice(1, ..keys)?);
        let (batch, mut out) = (Batch::new(q, kv, kv), out.view_mut().slice(1, ..queries)?);
        let mut workspace = stream.alloc([plan.workspace_len(&batch)?])?;
        stream.replay(&stream.capture(|| plan.run(stream, batch, (), out.view_mut()))?)?;
        plan.run(
            stream,
            batch,
            (),
            Output::new(out.view_mut()).workspace(&mut workspace),
        )?;
        assert_eq!(stream.download(out.view())?, vec![bf16::ONE; queries * 32]);
    }
    assert_eq!(device.compiled_kernels().len(), compiled);
    Ok(())
}
