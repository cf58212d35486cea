//! Pooling, im2col and col2im.

use fastrand::Rng;
use warploom::ops::conv::Columns;
use warploom::ops::pool::{Kind, NO_INDEX, Pool, reference};
use warploom::ops::tuning::TuningFile;
use warploom::ops::{Channels, Real, Sliding, warm, workspace_len};
use warploom::prelude::*;
use warploom_testing::{Outcome, Suite, add};

use crate::array::*;
use crate::images::{Geometry, SINGLE, draw, in_both_tiles};

const KINDS: [Kind; 4] = [
    Kind::Max,
    Kind::MaxIgnoringNan,
    Kind::Average,
    Kind::AverageInside,
];

pub fn add(suite: &mut Suite) {
    add!(
        suite.targets(&[Target::SM_80, Target::SM_90A]),
        nan_and_infinity_come_through
    );
    add!(
        suite.both(),
        random_poolings_are_right,
        rows_of_vectors_are_pooled,
        a_mean_is_finite_though_its_sum_is_not,
        ceil_mode_adds_a_place_that_starts_in_the_image,
        patches_are_copied_and_summed,
        mistakes_are_named
    );
    add!(suite.both(), a_global_pooling_runs_in_the_callers_tensor);
    add!(suite.host(), a_version_one_entry_selects_its_kernel);
    suite.host(
        "pool::global_pooling_compiles_once_for_all_sizes",
        global_pooling_compiles_once_for_all_sizes,
    );
    add!(
        suite.gpu(Target::SM_80),
        a_batch_past_four_gibibytes_is_pooled
    );
}

#[derive(Clone, Copy, Debug)]
enum Mode {
    Floor,
    /// With how far the last place hangs over the padding along each axis.
    Ceil(&'static [usize]),
    Global,
}

fn check_random_pooling<T: Real, const R: usize>(
    device: &Device,
    kind: Kind,
    mode: Mode,
    rng: &mut Rng,
) -> Outcome {
    let geometry = Geometry::random(R - 2, rng);
    check_pooling::<T, R>(device, (kind, mode), geometry, draw(rng), rng)
}

fn check_pooling<T: Real, const R: usize>(
    device: &Device,
    (kind, mode): (Kind, Mode),
    mut geometry: Geometry,
    (lie, channels): (Lie, usize),
    rng: &mut Rng,
) -> Outcome {
    let stream = &device.stream()?;
    let plan = match mode {
        Mode::Floor => Pool::<T>::new(device, kind, geometry.sliding()),
        Mode::Ceil(_) => Pool::new(device, kind, geometry.sliding().ceil_mode(true)),
        Mode::Global => {
            let Geometry {
                image, channels, ..
            } = geometry;
            geometry = Geometry {
                size: image.clone(),
                image,
                channels,
                ..Geometry::even(R - 2, [1, 1, 1, 0])
            };
            Pool::global(device, kind)
        }
    };
    let plan = plan.channels(geometry.channels);
    // The same windows over an image that has the padding as pixels.
    let mut padded = geometry.clone();
    for axis in 0..R - 2 {
        let overhang = if let Mode::Ceil(each) = mode {
            each[axis]
        } else {
            0
        };
        padded.image[axis] += geometry.padding[0][axis] + geometry.padding[1][axis];
        [padded.padding[0][axis], padded.padding[1][axis]] = [0, overhang];
        geometry.padding[1][axis] += overhang;
    }
    let counts = Vec::from_iter(
        padded
            .pixels()
            .iter()
            .map(|taps| taps.iter().flatten().count()),
    );
    let what = (kind, mode, &geometry, lie);
    let [input, output] =
        [&geometry.image, &geometry.places()].map(|extents| geometry.batch(2, extents, channels));
    // Few values make ties, which the first must win.
    let x = Array::new(stream, input.shape::<R>(), lie, |_| {
        if rng.u8(..20) == 0 {
            f64::NAN
        } else {
            rng.i8(-4..4).into()
        }
    });
    let dy = Array::<T, R>::random(stream, output.shape(), lie, 1.0, rng);

    let mut values = vec![0.0; output.len()];
    let mut indices = vec![0.0; output.len()];
    let mut gradients = vec![0.0; input.len()];
    for (place, taps) in geometry.pixels().iter().enumerate() {
        for [n, c] in coordinates([2, channels]) {
            let inside = Vec::from_iter(
                taps.iter()
                    .flatten()
                    .map(|&pixel| (pixel, x.values[input.index(n, pixel, c)])),
            );
            let at = output.index(n, place, c);
            let (expected, index) = reference::pool(kind, &inside, counts[place]);
            (values[at], indices[at]) = (expected.value, index.into());
            for &(pixel, _) in &inside {
                gradients[input.index(n, pixel, c)] += match kind {
                    Kind::Average => dy.values[at] / counts[place] as f64,
                    Kind::AverageInside => dy.values[at] / inside.len() as f64,
                    _ => dy.values[at] * f64::from(pixel == index as usize),
                };
            }
        }
    }

    let tolerance = if kind.is_max() { EXACT } else { SINGLE };
    if let Mode::Global = mode {
        let mut out = Array::poisoned(stream, output.shape(), lie);
        plan.run(stream, x.view(), out.view_mut())?;
        out.check(stream, &values, tolerance, what);
    } else {
        in_both_tiles(
            (stream, output.shape(), lie),
            |out| plan.run(stream, x.view(), out),
            |out, config| out.check(stream, &values, tolerance, (what, config)),
        )?;
    }
    let mut winners = Array::poisoned(stream, output.shape(), lie);
    if kind.is_max() {
        let mut out = Array::poisoned(stream, output.shape(), lie);
        plan.run_with_indices(stream, x.view(), out.view_mut(), winners.view_mut())?;
        out.check(stream, &values, EXACT, what);
        winners.check(stream, &indices, EXACT, what);
    }
    in_both_tiles(
        (stream, input.shape(), lie),
        |dx| plan.backward(stream, dy.view(), kind.is_max().then(|| winners.view()), dx),
        |dx, config| dx.check(stream, &gradients, SINGLE, (what, config)),
    )
}

fn random_poolings_are_right(device: &Device) -> Outcome {
    let rng = &mut Rng::with_seed(1);
    for round in 0..if device.context().is_some() { 4 } else { 2 } {
        for kind in KINDS {
            let mode = if round == 1 {
                Mode::Global
            } else {
                Mode::Floor
            };
            check_random_pooling::<f32, 3>(device, kind, Mode::Floor, rng)?;
            check_random_pooling::<bf16, 4>(device, kind, mode, rng)?;
            check_random_pooling::<f16, 5>(device, kind, Mode::Floor, rng)?;
        }
    }
    Ok(())
}

/// Planes, or pixels of a few channels, in rows that are wide enough for vectors. The last windows
/// are too large to unroll whole.
fn rows_of_vectors_are_pooled(device: &Device) -> Outcome {
    let rng = &mut Rng::with_seed(4);
    for (kind, window, order, channels) in [
        (Kind::Max, [16, 3, 2, 1], Channels::First, 2),
        (Kind::Max, [16, 3, 2, 1], Channels::Last, 3),
        (Kind::AverageInside, [8, 3, 1, 1], Channels::First, 9),
        (Kind::Max, [9, 6, 1, 2], Channels::Last, 8),
        (Kind::MaxIgnoringNan, [16, 7, 3, 3], Channels::Last, 3),
        (Kind::Average, [8, 7, 1, 3], Channels::First, 1),
    ] {
        let geometry = Geometry {
            channels: order,
            ..Geometry::even(2, window)
        };
        check_pooling::<bf16, 4>(
            device,
            (kind, Mode::Floor),
            geometry,
            (Lie::Dense, channels),
            rng,
        )?;
    }
    Ok(())
}

fn ceil_mode_adds_a_place_that_starts_in_the_image(device: &Device) -> Outcome {
    let rng = &mut Rng::with_seed(5);
    for (kind, window, overhang) in [
        (Kind::Max, [6, 3, 2, 0], &[1]),
        (Kind::Average, [6, 3, 2, 1], &[1]),
        (Kind::AverageInside, [6, 3, 2, 1], &[1]),
        // One more place would start in the padding.
        (Kind::Average, [5, 2, 2, 1], &[0]),
        // The only place hangs over.
        (Kind::Average, [2, 3, 2, 0], &[1]),
    ] {
        let geometry = Geometry::even(1, window);
        check_pooling::<f32, 3>(
            device,
            (kind, Mode::Ceil(overhang)),
            geometry,
            (Lie::Dense, 4),
            rng,
        )?;
    }
    Ok(())
}

fn a_mean_is_finite_though_its_sum_is_not(device: &Device) -> Outcome {
    let stream = &device.stream()?;
    let line = [f32::MAX, f32::MAX, 1.0, 2.0, f32::INFINITY, 1.0, 4.0, 6.0];
    let mut out = stream.alloc([1, 1, 4])?;
    let pool = Pool::new(device, Kind::Average, Sliding::new([2]).stride([2]));
    pool.run(stream, &stream.upload(&line, [1, 1, 8])?, &mut out)?;
    assert_eq!(stream.download(&out)?, [f32::MAX, 1.5, f32::INFINITY, 5.0]);
    Ok(())
}

fn nan_and_infinity_come_through(device: &Device) -> Outcome {
    let stream = &device.stream()?;
    let [nan, low] = [f64::NAN, f64::NEG_INFINITY];
    // Two channels, which one instruction may take together.
    let x = Array::<bf16, 3>::of(
        stream,
        [1, 2, 10],
        &[nan, 1.0, 2.0, 3.0, 4.0, nan, low, low, nan, nan].repeat(2),
    );
    let sliding = Sliding::new([2]).stride([2]).padding_after([2]);
    for (kind, values, indices) in [
        (
            Kind::Max,
            [nan, 3.0, nan, low, nan, low],
            [0, 3, 5, 6, 8, NO_INDEX],
        ),
        (
            Kind::MaxIgnoringNan,
            [1.0, 3.0, 4.0, low, nan, low],
            [1, 3, 4, 6, 8, NO_INDEX],
        ),
    ] {
        let plan = Pool::new(device, kind, sliding.clone());
        let mut out = Array::of(stream, [1, 2, 6], &[9.0; 12]);
        warm(stream, || plan.run(stream, x.view(), out.view_mut()))?;
        plan.run(stream, x.view(), out.view_mut())?;
        out.check(stream, &values.repeat(2), EXACT, kind);
        let mut winners = stream.alloc([1, 2, 6])?;
        plan.run_with_indices(stream, x.view(), out.view_mut(), &mut winners)?;
        assert_eq!(stream.download(&winners)?, indices.repeat(2));
    }
    Ok(())
}

fn global_pooling_compiles_once_for_all_sizes() -> Outcome {
    let device = &Device::checked_simulator();
    let stream = &device.stream()?;
    let [max, mean] = [Kind::Max, Kind::Average].map(|kind| Pool::global(device, kind));
    for width in 30..34 {
        let mut x = Array::<f32, 3>::new(stream, [1, 1, width], Lie::Dense, |[.., at]| at as f64);
        let mut out = stream.alloc([1; 3])?;
        let mut winner = stream.alloc([1; 3])?;
        max.run_with_indices(stream, x.view(), &mut out, &mut winner)?;
        assert_eq!(stream.download(&winner)?, [width as u32 - 1]);
        mean.backward(stream, &out, None, x.view_mut())?;
        x.check(
            stream,
            &vec![(width - 1) as f64 / width as f64; width],
            SINGLE,
            width,
        );
    }
    assert_eq!(device.compiled_kernels().len(), 2);
    Ok(())
}

fn a_global_pooling_runs_in_the_callers_tensor(device: &Device) -> Outcome {
    const WIDTH: usize = 1 << 16;
    let stream = &device.stream()?;
    let pool = Pool::global(device, Kind::Average);
    let x = stream.upload(&vec![3.0f32; WIDTH], [1, 1, WIDTH])?;
    let mut mean = stream.alloc([1; 3])?;
    let len = workspace_len(stream, || pool.run(stream, &x, &mut mean))?;
    assert!(
        pool.run_in(&mut stream.alloc([len - 1])?, stream, &x, &mut mean)
            .is_err()
    );
    pool.run_in(&mut stream.alloc([len])?, stream, &x, &mut mean)?;
    assert_eq!(stream.download(&mean)?, [3.0]);
    Ok(())
}

fn a_version_one_entry_selects_its_kernel() -> Outcome {
    let device = &Device::simulator();
    let problem =
        "pool bf16 Max windows=1/1/1,3/2/1,3/2/1 image=[1, 56, 56] channels=64-last batch=16";
    let config = "threads=128,channels=4";
    TuningFile::default().save(device, problem, config)?;
    let pool = Pool::<bf16>::new(
        device,
        Kind::Max,
        Sliding::new([3]).stride([2]).padding([1]),
    )
    .channels(Channels::Last);
    let x = TensorView::placeholder([16, 56, 56, 64])?;
    assert_eq!(
        [pool.problem_name(x)?, pool.config(x)?.to_string()],
        [problem, config]
    );
    Ok(())
}

fn patches_are_copied_and_summed(device: &Device) -> Outcome {
    fn check_random<T: Real, const R: usize>(device: &Device, rng: &mut Rng) -> Outcome {
        let geometry = Geometry::random(R - 2, rng);
        check::<T, R>(device, geometry, draw(rng), rng)
    }
    fn check<T: Real, const R: usize>(
        device: &Device,
        geometry: Geometry,
        (lie, channels): (Lie, usize),
        rng: &mut Rng,
    ) -> Outcome {
        let stream = &device.stream()?;
        let plan = Columns::<T>::new(device, geometry.sliding()).channels(geometry.channels);
        let batch = geometry.batch(2, &geometry.image, channels);
        let pixels = geometry.pixels();
        let x = Array::<T, R>::random(stream, batch.shape(), lie, 1.0, rng);
        let shape = plan.shape(&batch.shape::<R>())?;
        let source = |[n, place, tap, c]: [usize; 4]| {
            pixels[place][tap].map(|pixel| batch.index(n, pixel, c))
        };

        let mut patches = Array::poisoned(stream, shape, lie);
        plan.im2col(stream, x.view(), patches.view_mut())?;
        let expected = Vec::from_iter(
            coordinates(shape).map(|at| source(at).map_or(0.0, |index| x.values[index])),
        );
        patches.check(stream, &expected, EXACT, &geometry);

        let patches = Array::random(stream, shape, lie, 1.0, rng);
        let mut sums = vec![0.0; batch.len()];
        for (at, value) in coordinates(shape).zip(&patches.values) {
            source(at)
                .into_iter()
                .for_each(|index| sums[index] += value);
        }
        let mut images = Array::poisoned(stream, x.shape, lie);
        plan.col2im(stream, patches.view(), images.view_mut())?;
        images.check(stream, &sums, SINGLE, &geometry);
        Ok(())
    }
    let rng = &mut Rng::with_seed(3);
    for (order, channels) in [
        (Channels::First, 16),
        (Channels::First, 19),
        (Channels::First, 3),
        (Channels::Last, 3),
    ] {
        let geometry = Geometry {
            channels: order,
            ..Geometry::even(2, [8, 3, 1, 1])
        };
        check::<bf16, 4>(device, geometry, (Lie::Dense, channels), rng)?;
    }
    (0..3).try_for_each(|_| {
        check_random::<f32, 3>(device, rng)
            .and(check_random::<bf16, 4>(device, rng))
            .and(check_random::<f16, 5>(device, rng))
    })
}

fn mistakes_are_named(device: &Device) -> Outcome {
    let stream = &device.stream()?;
    let x = stream.zeros::<f32, 4>([1, 2, 4, 4])?;
    let mut out = stream.zeros([1, 2, 2, 2])?;
    for (sliding, cause) in [
        (Sliding::new([2]).stride([2, 0]), "the stride is [2, 0]"),
        (
            Sliding::new([7, 2]).padding([1]),
            "spans [7, 2] does not fit an image of [4, 4], which is [6, 6]",
        ),
        (
            Sliding::new([2, 2, 2]),
            "one for each axis of the image [4, 4]",
        ),
        (
            Sliding::new([2]),
            "has shape [1, 2, 2, 2], and must have [1, 2, 3, 3]",
        ),
    ] {
        let error = Pool::new(device, Kind::Max, sliding)
            .run(stream, &x, &mut out)
            .unwrap_err()
            .to_string();
        assert!(error.contains(cause), "`{error}` does not say `{cause}`");
    }
    let none = x.view().slice(0, ..0)?;
    Ok(Pool::new(device, Kind::Max, Sliding::new([3])).run(
        stream,
        none,
        out.view_mut().slice(0, ..0)?,
    )?)
}

fn a_batch_past_four_gibibytes_is_pooled(device: &Device) -> Outcome {
    // With one channel for each thread, their numbers pass 31 bits too.
    let stream = &device.stream()?;
    let shape @ [images, width, channels] = [1 << 20, 701, 3];
    let mut x = stream.zeros::<f16, 3>(shape)?;
    let mut out = stream.alloc(shape)?;
    let last = Array::<f16, 3>::new(stream, [1, width, channels], Lie::Dense, |[_, at, c]| {
        (at + c) as f64
    });
    warploom::ops::elementwise::Map::<Val<f16>, Val<f16>>::cast(device).run(
        stream,
        last.view(),
        x.view_mut().slice(0, images - 1..)?,
    )?;
    Pool::new(device, Kind::Max, Sliding::new([3]).padding([1]))
        .channels(Channels::Last)
        .with_config("threads=256,channels=1".parse()?)
        .run(stream, &x, &mut out)?;
    let expected = coordinates([2, width, channels])
        .map(|[n, at, c]| f16::from_f32((n * ((at + 1).min(width - 1) + c)) as f32));
    assert!(
        stream
            .download(out.view().slice(0, images - 2..)?)?
            .into_iter()
            .eq(expected)
    );
    Ok(())
}
