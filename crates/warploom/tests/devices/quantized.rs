//! Packed weights: dequantising, and their GEMM.

use fastrand::Rng;
use warploom::lang::Half;
use warploom::lang::ir::Type;
use warploom::ops::check::{Expected, compare};
use warploom::ops::gemm::reference::{self, Reference};
use warploom::ops::gemm::{ColumnSums, Config, Output, RowSums, epilogue};
use warploom::ops::quantized::{
    self, Activations, CompressedTensors, Dequantize, Gptq, Mx, Packed, gguf,
};
use warploom::prelude::*;
use warploom_testing::{Outcome, Suite, TIERS, add};

use crate::array::{self, Array};
use crate::matrix::{LIES, Lie, Matrix};
use crate::quantized_formats::{FP8_BLOCKS, GPTQ, INT4, Kind, Sample, all};

pub fn add(suite: &mut Suite) {
    add!(
        suite.targets(&[Target::SM_90A, Target::GFX942, Target::GFX1201]),
        each_format_dequantises_to_its_values_rounded_once
    );
    add!(
        suite.targets(&TIERS),
        each_configuration_is_right_at_the_edges,
        a_gate_and_groups_take_packed_weights,
        activations_are_quantised_as_named,
    );
    add!(
        suite.targets(&[Target::SM_80, Target::SM_90A]),
        each_format_is_multiplied_rounded_once,
        totals_and_other_outputs_are_written,
    );
    add!(
        suite.both(),
        activations_may_lie_in_any_way,
        an_embedding_follows_its_indices,
        a_row_of_an_invariant_plan_has_the_same_bits_in_any_batch,
        a_warmed_plan_compiles_nothing_and_is_tuned,
        weights_stay_at_their_own_size,
        what_does_not_fit_is_named,
    );
}

/// Fails at the first that is not the weight rounded to a `T`.
fn assert_rounded<T: Float>(got: impl IntoIterator<Item = T>, sample: &Sample) {
    let mut count = 0;
    for (at, (got, &weight)) in got.into_iter().zip(&sample.weights).enumerate() {
        let expected = T::nearest(weight.into());
        assert_eq!(
            got.widen(),
            expected.widen(),
            "weight {at} of {} as {}",
            sample.format,
            T::TYPE
        );
        count += 1;
    }
    assert_eq!(count, sample.weights.len());
}

fn each_format_dequantises_to_its_values_rounded_once(device: &Device) -> Outcome {
    fn check<T: Float>(device: &Device, kind: Kind, is_extreme: bool) -> Outcome {
        let (stream, sample) = (
            &device.stream()?,
            Sample::new(kind, [1, 37, 512], is_extreme),
        );
        let weights = sample.pack(device, stream)?;
        let plan = Dequantize::<T>::new(device, &sample.format);
        let lie = if is_extreme {
            array::Lie::Dense
        } else {
            array::Lie::Shifted
        };
        let mut out = Array::<T, 2>::poisoned(stream, [37, 512], lie);
        plan.run(stream, &weights, out.view_mut())?;
        assert_rounded(out.download(stream).into_iter().map(T::nearest), &sample);
        Ok(())
    }
    for (index, kind) in all().into_iter().enumerate() {
        check::<f32>(device, kind, true)?;
        match index % 2 {
            0 => check::<bf16>(device, kind, false)?,
            _ => check::<f16>(device, kind, true)?,
        }
    }
    Ok(())
}

/// The product with the identity is the weights, if none is infinite.
fn each_format_is_multiplied_rounded_once(device: &Device) -> Outcome {
    fn check<T: Half>(device: &Device, kind: Kind, config: &str) -> Outcome {
        let (stream, [n, k]) = (&device.stream()?, [24, 256]);
        // A power of two of any size overflows either type.
        let is_extreme =
            T::TYPE == Type::BF16 && !matches!(kind, Kind::Mx(_) | Kind::Gguf("MXFP4"));
        let sample = Sample::new(kind, [1, n, k], is_extreme);
        let identity = Vec::from_iter((0..k * k).map(|at| T::nearest(f64::from(at / k == at % k))));
        let mut out = stream.alloc::<T, 2>([n, k])?;
        let plan = Gemm::<T>::linear_packed(&sample.format)
            .config(config.parse()?)
            .build(device)?;
        let weights = sample.pack(device, stream)?;
        plan.run(
            stream,
            &stream.upload(&identity, [k, k])?,
            &weights,
            (),
            out.view_mut().t(),
        )?;
        assert_rounded(stream.download(&out)?, &sample);
        Ok(())
    }
    let configs = match device.target().has(Feature::Wgmma) {
        true => [
            "128x128x64,stages=3,band=8,warpgroups=2,packed",
            "64x128x256,stages=3,band=8,warpgroups=2,packed",
        ],
        false => [
            "64x32x64,stages=3,band=8,warps=2x1,packed",
            "32x32x256,stages=3,band=8,warps=2x2,packed",
        ],
    };
    for (index, kind) in all().into_iter().enumerate() {
        check::<bf16>(device, kind, configs[index % 2])?;
        check::<f16>(device, kind, configs[1 - index % 2])?;
    }
    Ok(())
}

/// A matrix's weights as the kernels multiply them.
fn rounded<T: Half>(sample: &Sample) -> Vec<T> {
    sample
        .weights
        .iter()
        .map(|&weight| T::nearest(weight.into()))
        .collect()
}

fn product<'a, T: Half>(
    x: &'a Matrix<T>,
    weights: &'a [T],
    [n, k]: [usize; 2],
) -> Reference<'a, T> {
    Reference::product(
        x.host(false),
        reference::Matrix::dense(weights, [k, n], true),
        k,
    )
}

fn check_linear<T: Half>(
    device: &Device,
    sample: &Sample,
    m: usize,
    lie: Lie,
    config: Option<Config>,
) -> Outcome {
    let (stream, rng, [n, k]) = (
        &device.stream()?,
        &mut Rng::with_seed(1),
        sample.format.shape(),
    );
    let x = Matrix::<T>::random(stream, [m, k], lie, rng);
    let bias = Matrix::<T>::random(stream, [1, n], Lie::Dense, rng);
    let mut out = Matrix::<T>::poisoned(stream, [m, n], lie);
    let gemm =
        Gemm::<T>::linear_packed(&sample.format).epilogue(epilogue::bias::<T>(Activation::Relu));
    let plan = config.into_iter().fold(gemm, Gemm::config).build(device)?;
    plan.run(
        stream,
        x.view(),
        &sample.pack(device, stream)?,
        bias.vector(),
        out.view_mut(),
    )?;

    let weights = rounded(sample);
    let reference = Reference {
        bias: Some(bias.host(false).elements),
        activation: Activation::Relu,
        ..product(&x, &weights, [n, k])
    };
    let results = out.download(stream).into_iter();
    compare(results.map(|(at, got)| (at, got, reference.at(at[0], at[1]))))
        .map_err(|error| format!("{} by {config:?}: {error}", sample.format))?;
    Ok(())
}

fn activations_are_quantised_as_named(device: &Device) -> Outcome {
    fn check<T: Half>(
        device: &Device,
        activations: Activations,
        kind: Kind,
        m: usize,
        lie: Lie,
    ) -> Outcome {
        let [n, k] = [136, 416];
        let (stream, sample) = (&device.stream()?, Sample::new(kind, [1, n, k], false));
        let x = Matrix::<T>::random(stream, [m, k], lie, &mut Rng::with_seed(2));
        let mut out = Matrix::<T>::poisoned(stream, [m, n], lie);
        let gemm = Gemm::<T>::linear_packed(&sample.format.with_activations(activations)?);
        // With many rows, the kernel of many more.
        let config = gemm.clone().build(device)?.config(1, m * m * m)?;
        let split_k = 1 + u32::from(!matches!(lie, Lie::Dense));
        let plan = gemm.config(Config { split_k, ..config }).build(device)?;
        plan.run(
            stream,
            x.view(),
            &sample.pack(device, stream)?,
            (),
            out.view_mut(),
        )?;

        let given = x.host(false);
        let token = |row| Vec::from_iter((0..k).map(|column| given.at(row, column).widen() as f32));
        let quantized = |row| quantized::reference::quantized_activations(activations, &token(row));
        let x = Vec::from_iter((0..m).flat_map(quantized));
        let weights = Vec::from_iter(sample.weights.iter().map(
            |&weight| match activations.factor() {
                Some(_) => f64::from(weight),
                None => T::nearest(weight.into()).widen(),
            },
        ));
        let [x, weights] = [(&x, [m, k], false), (&weights, [k, n], true)].map(
            |(values, shape, is_transposed)| reference::Matrix::dense(values, shape, is_transposed),
        );
        let reference = Reference {
            error_per_term: reference::error_per_term(
                activations
                    .factor()
                    .filter(|it| it.is_float())
                    .unwrap_or(T::TYPE),
                k,
                false,
            ),
            ..Reference::product(x, weights, k)
        };
        let results = out.download(stream).into_iter();
        compare(results.map(|(at, got)| (at, got, reference.at(at[0], at[1]))))
            .map_err(|error| format!("{} by {activations}, {config}: {error}", sample.format))?;
        Ok(())
    }
    let reordered = Kind::Gptq(Gptq {
        act_order: true,
        group: Some(32),
        ..GPTQ
    });
    check::<bf16>(device, Activations::Fp8, Kind::Gptq(GPTQ), 40, Lie::Dense)?;
    check::<f16>(device, Activations::Fp8, Kind::Mx(Mx::Fp4), 3, Lie::Shifted)?;
    check::<f16>(device, Activations::Int8, reordered, 2, Lie::Dense)?;
    check::<bf16>(
        device,
        Activations::Int8,
        Kind::Gguf("IQ4_NL"),
        17,
        Lie::Padded,
    )?;
    check::<f16>(device, Activations::MxFp8, reordered, 2, Lie::Shifted)?;
    let refusals = [
        (Packed::new(gguf::Q4_K, 16, 256)?, "offsets"),
        (Packed::new(gguf::Q2_K, 16, 256)?, "groups of 32"),
        (Packed::new(gguf::Q8_0, 16, 256)?, "does not hold"),
    ];
    for (format, cause) in refusals {
        let error = format
            .with_activations(Activations::Fp8)
            .err()
            .ok_or(cause)?;
        assert!(error.to_string().contains(cause), "{error}");
    }
    check::<f16>(
        device,
        Activations::MxFp4,
        Kind::Mx(Mx::Fp4),
        2,
        Lie::Shifted,
    )
}

fn each_configuration_is_right_at_the_edges(device: &Device) -> Outcome {
    // K ends within a stage, and for GPTQ within a group and a unit.
    let kinds = [
        (Kind::Gguf("Q4_K"), 768),
        (Kind::Gptq(GPTQ), 208),
        (Kind::Gguf("MXFP4"), 672),
        (Kind::Fp8(FP8_BLOCKS), 336),
    ];
    let samples = kinds.map(|(kind, k)| Sample::new(kind, [1, 136, k], false));
    let mut seen = Vec::new();
    for (turn, m) in [1, 12, 40, 2000].into_iter().enumerate() {
        for index in 0..3 {
            let sample = &samples[(turn + index) % 4];
            let plan = Gemm::<f16>::linear_packed(&sample.format).build(device)?;
            let is_new =
                |config: &Config| !seen.contains(&(config.tile[..2].to_vec(), config.kernel));
            let Some(config) = plan.candidates(1, m)?.into_iter().find(is_new) else {
                continue;
            };
            seen.push((config.tile[..2].to_vec(), config.kernel));
            let split_k = 1 + index as u32 % 2;
            check_linear::<f16>(
                device,
                sample,
                m.min(config.tile[0] as usize + 1),
                Lie::Dense,
                Some(Config { split_k, ..config }),
            )?;
        }
    }
    assert!(seen.len() >= 5, "{seen:?}");
    check_linear::<bf16>(device, &samples[2], 9, Lie::Dense, None)
}

fn activations_may_lie_in_any_way(device: &Device) -> Outcome {
    for kind in [
        Kind::Gguf("Q8_0"),
        Kind::Gptq(Gptq {
            group: Some(32),
            act_order: true,
            ..GPTQ
        }),
    ] {
        let sample = Sample::new(kind, [1, 21, 96], false);
        for lie in LIES {
            check_linear::<bf16>(device, &sample, 5, lie, None)?;
        }
    }
    Ok(())
}

fn a_gate_and_groups_take_packed_weights(device: &Device) -> Outcome {
    let (stream, rng, [n, k]) = (&device.stream()?, &mut Rng::with_seed(2), [96, 128]);
    let sizes = [3, 0, 70, 1];
    let m = sizes.iter().sum::<u32>() as usize;
    let sample = Sample::new(Kind::Mx(Mx::Fp4), [sizes.len(), n, k], false);
    let (packed, weights) = (sample.pack(device, stream)?, rounded::<f16>(&sample));
    let x = Matrix::<f16>::random(stream, [m, k], Lie::Dense, rng);
    let group_of = Vec::from_iter(
        (0..)
            .zip(sizes)
            .flat_map(|(group, size)| vec![group; size as usize]),
    );
    let gated = Gemm::<f16>::linear_packed(&sample.format)
        .epilogue(epilogue::gated::<f16>(Activation::Silu));
    let plan = gated.clone().build_grouped(device)?;
    for config in [plan.config(4, 4)?, plan.config(4, 100_000)?] {
        let mut out = Matrix::<f16>::poisoned(stream, [m, n / 2], Lie::Dense);
        let plan = gated.clone().config(config).build_grouped(device)?;
        plan.run(
            stream,
            x.view(),
            &packed,
            &stream.upload(&sizes, [sizes.len()])?,
            (),
            out.view_mut(),
        )?;
        let expected = |[row, column]: [usize; 2]| {
            let product = product(&x, &weights[group_of[row] * n * k..], [n, k]);
            product
                .at(row, column)
                .gating(Activation::Silu, product.at(row, n / 2 + column))
        };
        compare(
            out.download(stream)
                .into_iter()
                .map(|(at, got)| (at, got, expected(at))),
        )
        .map_err(|error| format!("{config}: {error}"))?;
    }
    Ok(())
}

fn totals_and_other_outputs_are_written(device: &Device) -> Outcome {
    let (stream, rng, [m, n, k]) = (&device.stream()?, &mut Rng::with_seed(3), [75, 152, 128]);
    let sample = Sample::new(Kind::Integers(INT4), [1, n, k], false);
    let (packed, weights) = (sample.pack(device, stream)?, rounded::<bf16>(&sample));
    let x = Matrix::<bf16>::random(stream, [m, k], Lie::Dense, rng);
    let product = product(&x, &weights, [n, k]);
    let gemm = Gemm::<bf16>::linear_packed(&sample.format).epilogue(
        |acc: Tile<f32>, rows: RowSums, columns: ColumnSums, copy: Output<f32>| {
            rows.of(&acc);
            columns.of(&acc);
            copy.store(&acc);
            acc.cast::<bf16>()
        },
    );
    let plan = gemm.clone().build(device)?;
    for config in [plan.config(1, 1)?, plan.config(1, 100_000)?] {
        let (mut rows, mut columns) = (stream.alloc::<f32, 1>([m])?, stream.alloc::<f32, 1>([n])?);
        let mut copy = Matrix::<f32>::poisoned(stream, [m, n], Lie::Dense);
        let mut out = stream.alloc([m, n])?;
        let plan = gemm.clone().config(config).build(device)?;
        plan.run(
            stream,
            x.view(),
            &packed,
            (&mut rows, &mut columns, copy.view_mut()),
            &mut out,
        )?;
        compare(
            copy.download(stream)
                .into_iter()
                .map(|(at, got)| (at, got, product.at(at[0], at[1]))),
        )?;
        let sum = |places: &mut dyn Iterator<Item = [usize; 2]>| {
            let zero = Expected {
                value: 0.0,
                slack: 0.0,
            };
            places
                .map(|[row, column]| product.at(row, column))
                .fold(zero, |sum, term| Expected {
                    value: sum.value + term.value,
                    slack: sum.slack + term.slack,
                })
        };
        let rows = stream.download(&rows)?.into_iter().enumerate();
        compare(rows.map(|(row, got)| ([row], got, sum(&mut (0..n).map(|column| [row, column])))))?;
        let columns = stream.download(&columns)?.into_iter().enumerate();
        compare(
            columns.map(|(column, got)| ([column], got, sum(&mut (0..m).map(|row| [row, column])))),
        )?;
    }
    Ok(())
}

fn an_embedding_follows_its_indices(device: &Device) -> Outcome {
    let (stream, [n, k]) = (&device.stream()?, [50, 256]);
    let sample = Sample::new(Kind::Gguf("Q6_K"), [2, n, k], false);
    let (table, plan) = (
        sample.pack(device, stream)?,
        Dequantize::<f32, i64>::new(device, &sample.format),
    );
    let indices = [99, 0, 49, 50, 17, 17];
    let mut out = stream.alloc([indices.len(), k])?;
    plan.embedding(
        stream,
        &table,
        &stream.upload(&indices, [indices.len()])?,
        &mut out,
    )?;
    let row = |index: i64| sample.weights[index as usize * k..][..k].to_vec();
    assert_eq!(stream.download(&out)?, indices.map(row).concat());

    for outside in [100, -1, 1 << 32] {
        plan.embedding(
            stream,
            &table,
            &stream.upload(&[outside; 6], [6])?,
            &mut out,
        )?;
        let error = stream.synchronize().unwrap_err().to_string();
        assert!(error.contains("not among the table's 100"), "{error}");
    }
    Ok(())
}

fn a_row_of_an_invariant_plan_has_the_same_bits_in_any_batch(device: &Device) -> Outcome {
    let (stream, [m, n, k]) = (&device.stream()?, [70, 128, 1024]);
    let sample = Sample::new(Kind::Gguf("Q5_K"), [1, n, k], false);
    let weights = sample.pack(device, stream)?;
    let x = Matrix::<bf16>::random(stream, [m, k], Lie::Dense, &mut Rng::with_seed(4));
    let gemm = Gemm::<bf16>::linear_packed(&sample.format)
        .batch_invariant()
        .epilogue(|acc: Tile<f32>| acc);
    let plan = gemm.clone().build(device)?;
    let mut results = Vec::new();
    for (rows, config) in [(1, plan.config(1, 1)?), (m, plan.config(1, 100_000)?)] {
        let mut out = stream.alloc::<f32, 2>([rows, n])?;
        let plan = gemm.clone().config(config).build(device)?;
        plan.run(stream, x.view().slice(0, ..rows)?, &weights, (), &mut out)?;
        results.push(stream.download(&out)?[..n].to_vec());
    }
    assert_eq!(results[0], results[1]);
    Ok(())
}

fn a_warmed_plan_compiles_nothing_and_is_tuned(device: &Device) -> Outcome {
    let (stream, [n, k]) = (&device.stream()?, [32, 128]);
    let sample = Sample::new(
        Kind::Integers(CompressedTensors {
            act_order: true,
            ..INT4
        }),
        [1, n, k],
        false,
    );
    let weights = sample.pack(device, stream)?;
    let x = Matrix::<bf16>::random(stream, [40, k], Lie::Dense, &mut Rng::with_seed(5));
    let plan = Gemm::<bf16>::linear_packed(&sample.format).build(device)?;
    plan.warm(stream, 40)?;
    let mut out = stream.alloc::<bf16, 2>([40, n])?;
    let compiled = device.compiled_kernels().len();
    for m in [1, 9, 40] {
        let (x, out) = (x.view().slice(0, ..m)?, out.view_mut().slice(0, ..m)?);
        plan.run(stream, x, &weights, (), out)?;
    }
    assert_eq!(device.compiled_kernels().len(), compiled);
    assert!(
        plan.tune(stream, 1, x.view().slice(0, ..2)?, &weights, ())?
            .len()
            > 1
    );
    Ok(())
}

fn weights_stay_at_their_own_size(device: &Device) -> Outcome {
    for kind in all() {
        let format = Packed::from_box(kind.scheme(), 4096, 4096)?;
        let stored: usize = format.tensors().iter().map(|(_, bytes)| bytes).sum();
        let packed = format.placeholder(device, 1)?.byte_len();
        // A zero point takes a whole byte.
        assert!(
            packed as f64 <= 1.05 * stored as f64,
            "{format}: {packed} for {stored}"
        );
    }
    Ok(())
}

fn what_does_not_fit_is_named(device: &Device) -> Outcome {
    fn refused<T>(result: warploom::Result<T>, cause: &str) {
        let error = result.map(drop).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
    let stream = &device.stream()?;
    let bytes = |count| stream.zeros::<u8, 1>([count]);
    refused(
        Packed::new(gguf::Q4_K, 8, 576),
        "Q4_K has blocks of 256 weights, which do not divide a K of 576",
    );
    refused(Packed::new(Mx::Fp4, 8, 40), "K a multiple of 16");
    refused(
        Packed::new(Gptq { bits: 3, ..GPTQ }, 8, 128),
        "2, 4 or 8 bits, not 3",
    );
    refused(
        Packed::new(
            Gptq {
                group: Some(96),
                ..GPTQ
            },
            8,
            192,
        ),
        "groups of 96",
    );
    refused(
        Packed::new(
            Gptq {
                scales: Type::I8,
                ..GPTQ
            },
            8,
            128,
        ),
        "not i8",
    );
    refused(Packed::new(Mx::Fp8(Type::F16), 8, 128), "or an 8-bit float");

    let format = Packed::new(gguf::Q4_0, 16, 32)?;
    refused(
        format.pack(device, stream, [&bytes(287)?]),
        "`blocks` has 287 bytes, and for 16 by 32 in Q4_0 it must have 288",
    );
    refused(
        format.pack(device, stream, [&bytes(288)?, &bytes(1)?]),
        "takes 1 tensors (blocks), and 2",
    );
    let mut shuffled = Sample::new(
        Kind::Gptq(Gptq {
            group: Some(32),
            act_order: true,
            ..GPTQ
        }),
        [1, 8, 64],
        false,
    );
    shuffled.tensors[3][0] = 7;
    refused(
        shuffled.pack(device, stream),
        "must give each group 32 columns",
    );

    // These have the same bytes.
    let other = Packed::new(gguf::IQ4_NL, 16, 32)?.pack(device, stream, [&bytes(288)?])?;
    let (x, mut out) = (
        stream.zeros::<f16, 2>([1, 32])?,
        stream.alloc::<f16, 2>([1, 16])?,
    );
    let linear = Gemm::<f16>::linear_packed(&format);
    refused(
        linear
            .clone()
            .build(device)?
            .run(stream, &x, &other, (), &mut out),
        "the weights are 16 by 32 in IQ4_NL, and the plan is for 16 by 32 in Q4_0",
    );
    refused(
        linear
            .clone()
            .epilogue(epilogue::gated::<f16>(Activation::Silu))
            .build(device),
        "a multiple of 32",
    );
    refused(
        linear
            .config("64x64x64,stages=4,band=1,warps=2x2".parse()?)
            .build(device),
        "ends in `packed`",
    );
    Ok(())
}
