//! The norm, the rotary embedding and the write to a cache in one kernel.

use fastrand::Rng;
use warploom::ops::attention::{Attention, CacheMut, Rotary, reference};
use warploom::ops::elementwise::RopeStyle;
use warploom::prelude::*;
use warploom_testing::{Outcome, Suite, add};

use crate::array::{Array, Lie, coordinates};

pub fn add(suite: &mut Suite) {
    add!(
        suite.both(),
        new_heads_are_normalised_and_turned,
        a_wrong_rotary_is_named
    );
}

fn new_heads_are_normalised_and_turned(device: &Device) -> Outcome {
    for style in [RopeStyle::Halves, RopeStyle::Interleaved] {
        turned::<bf16>(device, style, [128, 64], Lie::Dense, true)?;
        turned::<e4m3>(device, style, [80, 16], Lie::Padded, false)?;
        turned::<bf16>(device, style, [21, 7], Lie::Shifted, true)?;
    }
    Ok(())
}

/// Two packed sequences, with a token before them that belongs to neither. Without a norm, they have
/// positions of their own.
fn turned<C: Float>(
    device: &Device,
    style: RopeStyle,
    [size, pairs]: [usize; 2],
    lie: Lie,
    has_norm: bool,
) -> Outcome {
    let (stream, rng) = (&device.stream()?, &mut Rng::with_seed(size as u64));
    let append = Attention::<bf16>::new(6, size).kv_heads(2).append(device)?;
    let [q, k, v] =
        [6, 2, 2].map(|heads| Array::<bf16, 4>::random(stream, [1, 8, heads, size], lie, 2.0, rng));
    let weights = [(); 2].map(|()| Array::<bf16, 1>::random(stream, [size], lie, 2.0, rng));
    let [cos, sin] = [(); 2].map(|()| Array::<f32, 2>::random(stream, [9, pairs], lie, 1.0, rng));
    let mut q_out = Array::<bf16, 4>::poisoned(stream, q.shape, lie);
    let [mut k_cache, mut v_cache] =
        [(); 2].map(|()| Array::<C, 4>::poisoned(stream, [4, 4, 2, size], lie));
    let offsets = stream.upload(&[1, 7, 8], [3])?;
    let lengths = stream.upload(&[8, 3], [2])?;
    let pages = stream.upload(&[3, 0, 1, 99], [2, 2])?;
    let given = [99, 8, 0, 1, 1, 5, 4, 3];
    let positions = stream.upload(&given, [1, 8])?;

    let rotary = Rotary::new(style, cos.view(), sin.view()).queries(q.view(), q_out.view_mut());
    let rotary = match has_norm {
        true => rotary.rms_norm(weights[0].view(), weights[1].view(), 0.25),
        false => rotary.positions(&positions),
    };
    let cache = CacheMut::new(k_cache.view_mut(), v_cache.view_mut(), &lengths);
    let cache = cache.pages(&pages).new_offsets(&offsets);
    append.run_rotary(stream, k.view(), v.view(), cache, rotary)?;

    let head_of = |tensor: &Array<bf16, 4>, token: usize, head: usize| {
        tensor.values[(token * tensor.shape[2] + head) * size..][..size].to_vec()
    };
    let turned = |tensor, weight: &Array<bf16, 1>, token: usize, head| {
        let position = match has_norm {
            true => [0, 2, 3, 4, 5, 6, 7, 2][token],
            false => given[token] as usize,
        };
        let angles = [&cos, &sin].map(|table| &table.values[position * pairs..][..pairs]);
        let norm = has_norm.then_some((&weight.values[..], 0.25));
        reference::rotated(&head_of(tensor, token, head), style, angles, norm)
    };
    let expected = coordinates(q.shape).map(|[_, token, head, column]| match token {
        0 => f64::NAN,
        _ => turned(&q, &weights[0], token, head)[column],
    });
    q_out.check(
        stream,
        &Vec::from_iter(expected),
        [1e-6, 1e-5],
        "the queries",
    );

    let cached = |head_at: &dyn Fn(usize, usize) -> Vec<f64>| {
        let element = |[page, slot, head, column]: [usize; 4]| match (page, slot) {
            (3, 2..) => head_at(slot - 1, head)[column],
            (0, _) => head_at(slot + 3, head)[column],
            (1, 2) => head_at(7, head)[column],
            _ => f64::NAN,
        };
        Vec::from_iter(coordinates(k_cache.shape).map(element))
    };
    let keys = cached(&|token, head| turned(&k, &weights[1], token, head));
    k_cache.check(stream, &keys, [1e-6, 1e-5], "the keys");
    let values = cached(&|token, head| head_of(&v, token, head));
    v_cache.check(stream, &values, [0.0; 2], "the values");
    Ok(())
}

fn a_wrong_rotary_is_named(device: &Device) -> Outcome {
    let stream = &device.stream()?;
    let append = Attention::<f16>::new(1, 16).append(device)?;
    let new = stream.zeros([1, 3, 1, 16])?;
    let lengths = stream.upload(&[3], [1])?;
    let run = |shape: [usize; 2]| {
        let table = stream.zeros(shape)?;
        let mut k = stream.zeros::<f16, 4>([1, 4, 1, 16])?;
        let mut v = stream.zeros([1, 4, 1, 16])?;
        let rotary = Rotary::new(RopeStyle::Halves, &table, &table);
        append.run_rotary(
            stream,
            &new,
            &new,
            CacheMut::new(&mut k, &mut v, &lengths),
            rotary,
        )?;
        stream.synchronize()
    };
    run([3, 8])?;
    let refusal = run([3, 9]).unwrap_err().to_string();
    assert!(refusal.contains("has only 8 pairs"), "{refusal}");
    assert!(matches!(run([2, 8]), Err(Error::Fault(_))));
    Ok(())
}
