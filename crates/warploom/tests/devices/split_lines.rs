//! Row operators on lines that no block holds: long ones, those that lie across rows, and those in
//! short pieces. And on lines so short that a block stages its rows.

use fastrand::Rng;
use warploom::ops::InPlace;
use warploom::ops::elementwise::Map;
use warploom::ops::norm::reference::normalize;
use warploom::ops::norm::{Extras, Gradients, Norm};
use warploom::ops::reduce::{ArgMax, PrefixSum, Reduce, Sum, Variance};
use warploom::ops::softmax::reference::{log_softmax, softmax};
use warploom::ops::softmax::{CrossEntropy, Softmax};
use warploom::prelude::*;
use warploom_testing::{Outcome, Suite, add};

use crate::array::*;

const EPS: f64 = 1e-5;
/// What `f32` arithmetic may lose of values near 1.
const SINGLE: [f64; 2] = [4e-6, 4e-6];

pub fn add(suite: &mut Suite) {
    add!(
        suite.both(),
        softmax_and_its_gradients_go_down_columns,
        cross_entropy_goes_down_columns,
        reductions_go_down_columns,
        prefix_sums_go_down_columns,
        norms_and_their_gradients_take_any_line,
        one_huge_channel_leaves_its_neighbours_alone,
        prefix_sums_of_unaligned_lines_go_either_way,
        many_short_lines_need_no_alignment,
        a_lines_bits_do_not_depend_on_the_number_of_rows,
    );
    add!(
        suite.targets(&[Target::SM_75, Target::SM_90A]),
        a_weights_gradient_is_summed_over_many_rows
    );
    add!(
        suite.targets(&[Target::SM_75]),
        the_tiles_of_many_short_lines_fit_shared_memory
    );
    add!(
        suite.gpu(Target::SM_75),
        a_long_prefix_sum_has_the_same_bits_each_time
    );
}

/// Each has its lines along axis 1. They are held by one thread, by several, and by none; in vectors
/// of each width, and in none.
const COLUMNS: [([usize; 3], Lie); 8] = [
    ([3, 2, 48], Lie::Dense),
    ([2, 21, 66], Lie::Dense),
    ([2, 130, 40], Lie::Padded),
    ([2, 1301, 72], Lie::Dense),
    ([1, 2100, 36], Lie::Dense),
    ([1, 1500, 67], Lie::Shifted),
    ([1, 9001, 8], Lie::Dense),
    ([1, 140_001, 1], Lie::Dense),
];

/// The values with each line replaced by what `f` makes of it, and of the same line of `others`.
fn by_two_lines(
    [values, others]: [&[f64]; 2],
    lines: &[Vec<usize>],
    f: impl Fn(&[f64], &[f64]) -> Vec<f64>,
) -> Vec<f64> {
    let mut result = vec![f64::NAN; values.len()];
    for line in lines {
        for (&index, value) in line.iter().zip(f(&pick(values, line), &pick(others, line))) {
            result[index] = value;
        }
    }
    result
}

fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

fn softmax_gradient(y: &[f64], gradient: &[f64]) -> Vec<f64> {
    let mean = dot(y, gradient);
    Vec::from_iter(y.iter().zip(gradient).map(|(y, g)| y * (g - mean)))
}

fn softmax_and_its_gradients_go_down_columns(device: &Device) -> Outcome {
    let (stream, rng) = (&device.stream()?, &mut Rng::with_seed(1));
    let (plain, log) = (Softmax::<bf16>::new(device), Softmax::<f32>::log(device));
    for (shape, lie) in COLUMNS {
        let lines = lines(shape, &[1]);
        // The first column is masked.
        let mut y = Array::new(stream, shape, lie, |[_, _, column]| match column {
            0 if shape[2] > 1 => f64::NEG_INFINITY,
            _ => 9.0 * rng.f64(),
        });
        plain.run(stream, InPlace, 1, y.view_mut())?;
        let expected = by_line(&y.values, &lines, |line| match line[0].is_finite() {
            true => softmax(line),
            false => vec![0.0; line.len()],
        });
        y.check(stream, &expected, [4e-6, 0.0], shape);

        let mut gradient = Array::random(stream, shape, lie, 1.0, rng);
        plain.backward(stream, y.view(), InPlace, 1, gradient.view_mut())?;
        let expected = by_two_lines(
            [&y.download(stream), &gradient.values],
            &lines,
            softmax_gradient,
        );
        gradient.check(stream, &expected, [0.0, 4e-6 / shape[1] as f64], shape);

        let mut y = Array::random(stream, shape, lie, 6.0, rng);
        log.run(stream, InPlace, 1, y.view_mut())?;
        y.check(
            stream,
            &by_line(&y.values, &lines, log_softmax),
            SINGLE,
            shape,
        );
        let mut gradient = Array::random(stream, shape, lie, 1.0, rng);
        log.backward(stream, y.view(), InPlace, 1, gradient.view_mut())?;
        let expected = by_two_lines([&y.download(stream), &gradient.values], &lines, |y, g| {
            let sum: f64 = g.iter().sum();
            Vec::from_iter(y.iter().zip(g).map(|(y, g)| g - y.exp() * sum))
        });
        gradient.check(stream, &expected, SINGLE, shape);
    }
    Ok(())
}

fn cross_entropy_goes_down_columns(device: &Device) -> Outcome {
    let (stream, rng) = (&device.stream()?, &mut Rng::with_seed(2));
    let plan = CrossEntropy::<bf16, i32>::new(device);
    for (shape @ [batch, classes, columns], lie) in COLUMNS {
        let mut logits = Array::random(stream, shape, lie, 4.0, rng);
        let targets = Array::new(stream, [batch, columns], lie, |[_, column]| match column {
            3 => -100.0,
            _ => rng.usize(..classes) as f64,
        });
        let mut losses = Array::poisoned(stream, targets.shape, Lie::Dense);
        let (of_targets, of_losses) = (targets.view(), losses.view_mut());
        plan.run_with_gradient(stream, InPlace, 1, of_targets, of_losses, logits.view_mut())?;

        let mut gradient = vec![0.0; logits.values.len()];
        let mut expected = vec![0.0; targets.values.len()];
        for (row, line) in lines(shape, &[1]).iter().enumerate() {
            if let Ok(target) = usize::try_from(targets.values[row] as i64) {
                let logarithms = log_softmax(&pick(&logits.values, line));
                expected[row] = -logarithms[target];
                for (class, &index) in line.iter().enumerate() {
                    gradient[index] = logarithms[class].exp() - f64::from(class == target);
                }
            }
        }
        losses.check(stream, &expected, SINGLE, shape);
        logits.check(stream, &gradient, [4e-6, 0.0], shape);
    }
    Ok(())
}

fn reductions_go_down_columns(device: &Device) -> Outcome {
    let (stream, rng) = (&device.stream()?, &mut Rng::with_seed(3));
    let sum = Reduce::<bf16, f32>::new(device, Sum);
    let variance = Reduce::<bf16, f32>::new(device, Variance { correction: 0 });
    let arg_max = Reduce::<bf16, i64>::new(device, ArgMax);
    let down = COLUMNS.map(|(shape, lie)| (shape, lie, &[1][..]));
    let in_pieces = [([700, 5, 12], Lie::Dense, &[0, 2][..])];
    for (shape, lie, axes) in down.into_iter().chain(in_pieces) {
        // Whole numbers have exact sums, and many ties.
        let x = Array::new(stream, shape, lie, |_| rng.i8(-40..=40).into());
        let lines = lines(shape, axes);
        let of_each = |f: fn(&[f64]) -> f64| {
            Vec::from_iter(lines.iter().map(|line| f(&pick(&x.values, line))))
        };
        let kept: [usize; 3] =
            std::array::from_fn(|axis| if axes.contains(&axis) { 1 } else { shape[axis] });
        let axes = Vec::from_iter(axes.iter().map(|&axis| axis as isize));
        let mut out = Array::poisoned(stream, kept, lie);
        sum.run(stream, x.view(), &axes, out.view_mut())?;
        out.check(stream, &of_each(|line| line.iter().sum()), [0.0; 2], shape);

        variance.run(stream, x.view(), &axes, out.view_mut())?;
        let expected = of_each(|line| {
            let count = line.len() as f64;
            dot(line, line) / count - (line.iter().sum::<f64>() / count).powi(2)
        });
        out.check(stream, &expected, SINGLE, shape);

        let mut places = Array::poisoned(stream, kept, lie);
        arg_max.run(stream, x.view(), &axes, places.view_mut())?;
        let expected = of_each(|line| {
            let greatest = line.iter().copied().fold(f64::MIN, f64::max);
            line.iter().take_while(|&&x| x < greatest).count() as f64
        });
        places.check(stream, &expected, [0.0; 2], shape);
    }
    Ok(())
}

fn prefix_sums_go_down_columns(device: &Device) -> Outcome {
    let (stream, rng) = (&device.stream()?, &mut Rng::with_seed(4));
    let plan = PrefixSum::<bf16, f32>::inclusive(device);
    for (shape, lie) in COLUMNS {
        let x = Array::new(stream, shape, lie, |_| rng.i8(-9..=9).into());
        let mut out = Array::poisoned(stream, shape, lie);
        plan.run(stream, x.view(), 1, out.view_mut())?;
        out.check(
            stream,
            &by_line(&x.values, &lines(shape, &[1]), running_sums),
            EXACT,
            shape,
        );
    }
    Ok(())
}

fn running_sums(line: &[f64]) -> Vec<f64> {
    let add = |sum: &mut f64, x: &f64| {
        *sum += x;
        Some(*sum)
    };
    line.iter().scan(0.0, add).collect()
}

fn prefix_sums_of_unaligned_lines_go_either_way(device: &Device) -> Outcome {
    let (stream, rng) = (&device.stream()?, &mut Rng::with_seed(8));
    let forward = PrefixSum::<i16>::inclusive(device);
    let backward = PrefixSum::<i16>::inclusive(device).reversed();
    // A warp holds a line, or a block does, or it streams, or it is cut into parts.
    for shape in [[9, 601], [3, 2501], [40, 20_003], [2, 50_001]] {
        let lines = lines(shape, &[1]);
        let x = Array::new(stream, shape, Lie::Shifted, |_| rng.i8(-9..=9).into());
        let mut out = Array::poisoned(stream, shape, Lie::Shifted);
        forward.run(stream, x.view(), 1, out.view_mut())?;
        out.check(
            stream,
            &by_line(&x.values, &lines, running_sums),
            EXACT,
            shape,
        );

        let reversed = Vec::from_iter(
            lines
                .into_iter()
                .map(|line| line.into_iter().rev().collect()),
        );
        backward.run(stream, x.view(), 1, out.view_mut())?;
        out.check(
            stream,
            &by_line(&x.values, &reversed, running_sums),
            EXACT,
            shape,
        );
    }
    Ok(())
}

fn many_short_lines_need_no_alignment(device: &Device) -> Outcome {
    let (stream, rng) = (&device.stream()?, &mut Rng::with_seed(11));
    // One thread has a line, or two do. The last block is not full, and ends within a vector.
    for (width, lie) in [
        (3, Lie::Dense),
        (8, Lie::Shifted),
        (10, Lie::Dense),
        (37, Lie::Shifted),
    ] {
        let shape = [3, 1367, width];
        let lines = lines(shape, &[2]);
        let mut y = Array::<bf16, 3>::random(stream, shape, lie, 4.0, rng);
        Softmax::new(device).run(stream, InPlace, 2, y.view_mut())?;
        y.check(
            stream,
            &by_line(&y.values, &lines, softmax),
            [4e-6, 0.0],
            shape,
        );

        let x = Array::<i16, 3>::new(stream, shape, lie, |_| rng.i8(-9..=9).into());
        let mut sums = Array::<i32, 3>::poisoned(stream, shape, lie);
        PrefixSum::inclusive(device).run(stream, x.view(), 2, sums.view_mut())?;
        sums.check(
            stream,
            &by_line(&x.values, &lines, running_sums),
            EXACT,
            shape,
        );

        let bias = Array::<f32, 1>::new(stream, [width], Lie::Dense, |[column]| column as f64);
        let mut y = Array::<f32, 3>::poisoned(stream, shape, lie);
        Map::new(device, |(x, bias): (Val<i16>, Val<f32>)| {
            x.cast::<f32>() + bias
        })
        .run(stream, (x.view(), bias.view()), y.view_mut())?;
        let biased = x
            .values
            .iter()
            .zip(bias.values.iter().cycle())
            .map(|(x, bias)| x + bias);
        y.check(stream, &Vec::from_iter(biased), EXACT, shape);

        // Some lines need a second try.
        let x = Array::<f32, 3>::new(stream, shape, lie, |[_, row, column]| {
            (column as f64 + rng.f64() / 2.0) * if row % 101 == 5 { 1e30 } else { 1.0 }
        });
        check_norm(device, (Norm::layer(), 2), &x, &lines)?;
    }
    Ok(())
}

fn the_tiles_of_many_short_lines_fit_shared_memory(device: &Device) -> Outcome {
    let (stream, rng) = (&device.stream()?, &mut Rng::with_seed(13));
    let shape = [32_769, 3];
    let y = Array::<f64, 2>::random(stream, shape, Lie::Dense, 1.0, rng);
    let mut gradient = Array::random(stream, shape, Lie::Dense, 1.0, rng);
    Softmax::new(device).backward(stream, y.view(), InPlace, 1, gradient.view_mut())?;
    let expected = by_two_lines(
        [&y.values, &gradient.values],
        &lines(shape, &[1]),
        softmax_gradient,
    );
    gradient.check(stream, &expected, [0.0, 1e-15], shape);
    Ok(())
}

fn a_lines_bits_do_not_depend_on_the_number_of_rows(device: &Device) -> Outcome {
    let stream = &device.stream()?;
    let norm = Norm::layer().build::<f32, f32>(device)?;
    let softmax = Softmax::<f32>::new(device);
    for (width, many) in [(19, 5000), (2048, 300)] {
        let first_line = |rows: usize| {
            let x = Array::random(
                stream,
                [rows, width],
                Lie::Dense,
                3.0,
                &mut Rng::with_seed(12),
            );
            let mut y = Array::poisoned(stream, x.shape, Lie::Dense);
            norm.run(stream, x.view(), Extras::new(), y.view_mut())?;
            softmax.run(stream, InPlace, 1, y.view_mut())?;
            Ok::<_, warploom::Error>(y.download(stream)[..width].to_vec())
        };
        assert_eq!(first_line(1)?, first_line(many)?);
    }
    Ok(())
}

fn a_long_prefix_sum_has_the_same_bits_each_time(device: &Device) -> Outcome {
    let (stream, rng) = (&device.stream()?, &mut Rng::with_seed(9));
    let plan = PrefixSum::<f32>::inclusive(device);
    for shape in [[10_000_001, 1], [500_000, 12]] {
        let x = Array::new(stream, shape, Lie::Dense, |_| rng.f64());
        let mut out = Array::poisoned(stream, shape, Lie::Dense);
        plan.run(stream, x.view(), 0, out.view_mut())?;
        let expected = by_line(&x.values, &lines(shape, &[0]), running_sums);
        out.check(stream, &expected, [1e-6, 0.0], shape);
        let first = out.download(stream);
        for _ in 0..3 {
            plan.run(stream, x.view(), 0, out.view_mut())?;
            assert!(out.download(stream) == first);
        }
    }
    Ok(())
}

fn a_weights_gradient_is_summed_over_many_rows(device: &Device) -> Outcome {
    let (stream, rng) = (&device.stream()?, &mut Rng::with_seed(10));
    // A thread holds a line, or a few do, or a block, or two. Some lines need a second try.
    for shape in [
        [7, 1301, 4],
        [3, 700, 36],
        [2, 35, 1001],
        [1, 45, 4096],
        [1, 21, 8000],
    ] {
        let x = Array::<f32, 3>::new(stream, shape, Lie::Dense, |[_, row, _]| match row % 13 {
            5 => 1e30 * rng.f64(),
            _ => rng.f64(),
        });
        for norm in [Norm::layer(), Norm::rms()] {
            check_norm(device, (norm, 2), &x, &lines(shape, &[2]))?;
        }
    }
    Ok(())
}

/// Checks a norm of `x` with a weight along an axis, and its three gradients.
fn check_norm<T: warploom::ops::Real>(
    device: &Device,
    (norm, weighted): (Norm, usize),
    x: &Array<T, 3>,
    lines: &[Vec<usize>],
) -> Outcome {
    let (stream, rng) = (&device.stream()?, &mut Rng::with_seed(5));
    let (shape, is_centered) = (x.shape, norm != Norm::rms());
    let weight = Array::random(stream, [shape[weighted]], Lie::Dense, 1.0, rng);
    let channels = Vec::from_iter(coordinates(shape).map(|at| at[weighted]));
    let weigh = |values: &[f64]| {
        let pairs = values.iter().zip(&channels);
        Vec::from_iter(pairs.map(|(value, &channel)| value * weight.values[channel]))
    };
    let mut out = Array::<T, 3>::poisoned(stream, shape, Lie::Dense);
    let extras = Extras::new().weight(weight.view());
    norm.build(device)?
        .run(stream, x.view(), extras, out.view_mut())?;
    let normalized = by_line(&x.values, lines, |line| normalize(line, is_centered, EPS));
    out.check(stream, &weigh(&normalized), SINGLE, norm);

    let mut gradient = Array::random(stream, shape, Lie::Dense, 1.0, rng);
    let [mut of_weight, mut of_bias] =
        [(); 2].map(|()| Array::poisoned(stream, weight.shape, Lie::Dense));
    let out = Gradients::new(gradient.view_mut())
        .weight(of_weight.view_mut())
        .bias(of_bias.view_mut());
    norm.backward(device)?
        .run(stream, x.view(), Some(weight.view().into()), InPlace, out)?;
    let expected = by_two_lines([&x.values, &weigh(&gradient.values)], lines, |x, g| {
        let count = x.len() as f64;
        let mean = |values: &[f64]| values.iter().sum::<f64>() / count * f64::from(is_centered);
        let center = mean(x);
        let variance = x.iter().map(|x| (x - center).powi(2)).sum::<f64>() / count;
        let y = normalize(x, is_centered, EPS);
        let (along_y, along_mean) = (dot(&y, g) / count, mean(g));
        let projected = y.iter().zip(g).map(|(y, g)| g - along_mean - y * along_y);
        Vec::from_iter(projected.map(|g| g / (variance + EPS).sqrt()))
    });
    gradient.check(stream, &expected, SINGLE, norm);
    let [mut by_weight, mut by_bias] = [(); 2].map(|()| vec![0.0; shape[weighted]]);
    for ((&channel, g), y) in channels.iter().zip(&gradient.values).zip(&normalized) {
        by_weight[channel] += g * y;
        by_bias[channel] += g;
    }
    let terms = (channels.len() / shape[weighted]) as f64;
    let of_a_sum = [SINGLE[0], SINGLE[1] * terms.sqrt()];
    of_weight.check(stream, &by_weight, of_a_sum, norm);
    of_bias.check(stream, &by_bias, of_a_sum, norm);
    Ok(())
}

fn norms_and_their_gradients_take_any_line(device: &Device) -> Outcome {
    let (stream, rng) = (&device.stream()?, &mut Rng::with_seed(6));
    let mut random = |shape| Array::new(stream, shape, Lie::Dense, |_| 3.0 + 4.0 * rng.f64());
    let long = random([1, 2, 270_000]);
    for norm in [Norm::layer(), Norm::rms()] {
        check_norm::<bf16>(device, (norm, 2), &long, &lines(long.shape, &[2]))?;
    }
    check_norm(
        device,
        (Norm::group(1), 1),
        &long,
        &lines(long.shape, &[1, 2]),
    )?;
    let by_group = lines([2, 6555, 4, 10], &[1, 3]);
    let last = Norm::group(4).channel_axis(-1);
    check_norm(device, (last, 2), &random([2, 6555, 40]), &by_group)?;
    let in_threes = lines([2, 3001, 4, 3], &[1, 3]);
    check_norm(device, (last, 2), &random([2, 3001, 12]), &in_threes)?;
    let small_images = random([90, 8, 49]);
    let by_channel = lines(small_images.shape, &[0, 2]);
    check_norm(device, (Norm::batch(), 1), &small_images, &by_channel)
}

fn one_huge_channel_leaves_its_neighbours_alone(device: &Device) -> Outcome {
    let (stream, rng) = (&device.stream()?, &mut Rng::with_seed(7));
    let x = Array::<f32, 3>::new(stream, [3, 1001, 24], Lie::Dense, |at| match at {
        [_, _, 5] => 1e30 * rng.f64(),
        [_, _, 6] => 1e4 + rng.f64(),
        [0, 0, 7] => 100.0,
        _ => rng.f64(),
    });
    let norm = Norm::batch().channel_axis(-1);
    check_norm(device, (norm, 2), &x, &lines(x.shape, &[0, 1]))
}
