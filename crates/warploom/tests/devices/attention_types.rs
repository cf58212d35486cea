//! Attention in `f32`, and on 8-bit tensor cores.

use fastrand::Rng;
use warploom::ops::attention::reference::Reference;
use warploom::ops::attention::{Align, Attention, Batch, Config, Mask};
use warploom::ops::check::compare;
use warploom::prelude::*;
use warploom_testing::{Outcome, Suite, add};

use crate::array::{Array, Lie};
use crate::attention::{CAUSAL, TIERS};
use crate::attention_case::{Case, Storage};

pub fn add(suite: &mut Suite) {
    add!(
        suite.targets(&TIERS),
        f32_keeps_all_its_bits,
        e4m3_queries_have_scales
    );
    add!(suite.both(), a_long_sum_of_e4m3_products_stays_accurate);
    add!(suite.host(), other_types_are_refused);
}

/// The default, and on Hopper its own kernel, which the model would not pick for so few scores.
fn configs(device: &Device, hopper: &str) -> Vec<Option<Config>> {
    let hopper = device
        .target()
        .has(Feature::Wgmma)
        .then(|| hopper.parse().ok());
    [None].into_iter().chain(hopper).collect()
}

/// Dense, packed and paged keys, under masks that cut off the last and the first of them.
fn cases(config: Option<Config>) -> [Case; 3] {
    let dense = Case {
        sizes: [48, 32],
        mask: Mask::causal(Align::TopLeft),
        config,
        ..Case::new(70, 200)
    };
    let packed = Case {
        lengths: vec![[3, 140], [2, 0], [20, 20]],
        storage: [Storage::Packed; 2],
        mask: CAUSAL,
        has_sinks: true,
        ..dense.clone()
    };
    let paged = Case {
        lengths: vec![[5, 170], [5, 9]],
        storage: [Storage::Dense, Storage::Paged(16)],
        mask: Mask::window(Align::BottomRight, 60, 0),
        has_scales: true,
        ..dense.clone()
    };
    [dense, packed, paged]
}

fn f32_keeps_all_its_bits(device: &Device) -> Outcome {
    let (stream, rng) = (&device.stream()?, &mut Rng::with_seed(4));
    for config in configs(device, "128x64,stages=4,band=1,warpgroups=2,buffers=1") {
        for case in cases(config) {
            case.run_as::<f32, f32>(device, case.attention().inputs())?;
        }

        let [q, k, v] = [16, 300, 300].map(|tokens| {
            Array::<f32, 4>::random(stream, [1, tokens, 1, 64], Lie::Dense, 2.0, rng)
        });
        let plan = config.into_iter().fold(
            Attention::<f32>::new(1, 64).build(device)?,
            |plan, config| plan.with_config(config),
        );
        let mut out = stream.alloc(q.shape)?;
        plan.run(
            stream,
            Batch::new(q.view(), k.view(), v.view()),
            (),
            &mut out,
        )?;
        let [q, k, v] = [&q, &k, &v]
            .map(|tensor| move |token: usize| tensor.values[token * 64..][..64].to_vec());
        let reference = Reference::new([&q, &k, &v], [16, 300], [64; 2], Mask::default());
        let expected = (0..16).flat_map(|query| reference.output::<f32>(query).0.expected());
        let pairs = stream.download(&out)?.into_iter().zip(expected);
        let error = compare(pairs.map(|(got, expected)| ([0], got, expected)))?;
        assert!(error < 1e-6, "{error} with {config:?}");
    }
    for config in configs(device, "64x64,stages=4,band=1,warpgroups=1,buffers=1") {
        let wide = Case {
            sizes: [16, 192],
            config,
            ..Case::new(5, 70)
        };
        wide.run_as::<f32, f32>(device, wide.attention().inputs())?;
    }
    let odd = Case {
        sizes: [5, 130],
        lie: Lie::Sparse,
        ..Case::new(3, 20)
    };
    odd.run_as::<f32, f32>(device, odd.attention().inputs().visible(|_, _| true.into()))?;
    Ok(())
}

fn e4m3_queries_have_scales(device: &Device) -> Outcome {
    for config in configs(device, "192x128,stages=2,band=1,warpgroups=3,buffers=2") {
        for case in cases(config) {
            let case = Case {
                has_scales: true,
                ..case
            };
            case.run_as::<e4m3, e4m3>(device, case.attention().inputs())?;
        }
    }
    Ok(())
}

/// The scores rise once, by a factor of two in the weights, so the output is a mean of exact terms.
fn a_long_sum_of_e4m3_products_stays_accurate(device: &Device) -> Outcome {
    let stream = &device.stream()?;
    let keys = if device.context().is_some() {
        1 << 17
    } else {
        6400
    };
    let q = Array::<e4m3, 4>::new(stream, [1, 1, 1, 32], Lie::Dense, |[.., column]| {
        f64::from(column == 0)
    });
    let k = Array::<e4m3, 4>::new(stream, [1, keys, 1, 32], Lie::Dense, |[_, key, ..]| {
        f64::from(key >= keys / 2)
    });
    let v = Array::<e4m3, 4>::new(stream, k.shape, Lie::Dense, |[_, key, ..]| {
        if key < keys / 2 { 3.75 } else { 1.875 }
    });
    let config = configs(device, "64x128,stages=2,band=1,warpgroups=1,buffers=1")
        .pop()
        .flatten();
    let plan = Attention::<e4m3>::new(1, 32)
        .scale(std::f32::consts::LN_2)
        .build(device)?;
    let plan = config
        .into_iter()
        .fold(plan, |plan, config| plan.with_config(config));
    let mut out = stream.alloc(q.shape)?;
    plan.run(
        stream,
        Batch::new(q.view(), k.view(), v.view()),
        (),
        &mut out,
    )?;
    // Tensor cores still truncate within a period, which may cost the last bit.
    let out = stream.download(&out)?;
    assert!(
        out.iter()
            .all(|mean| (mean.to_f32() - 2.5).abs() <= 1.0 / 64.0),
        "{out:?}"
    );
    Ok(())
}

fn other_types_are_refused() -> Outcome {
    let refusal = Attention::<f64>::new(1, 16)
        .build(&Device::simulator())
        .unwrap_err()
        .to_string();
    assert!(refusal.contains("f32 or e4m3, not f64"), "{refusal}");
    Ok(())
}
