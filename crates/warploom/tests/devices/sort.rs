//! Sorting, and top-k by selection.

use fastrand::Rng;
use warploom::ops::sort::{Sort, SortConfig, TopK, reference};
use warploom::ops::{DryRun, InPlace, Number, warm};
use warploom::prelude::*;
use warploom_testing::{Outcome, Suite, add};

use crate::array::*;

const ORDERS: [SortOrder; 2] = [SortOrder::Ascending, SortOrder::Descending];

pub fn add(suite: &mut Suite) {
    add!(
        suite.both(),
        lines_of_each_length_sort_stably,
        any_axis_of_any_layout_sorts,
        keys_of_each_width_sort_alone_and_with_values,
        segments_of_mixed_lengths_sort,
        top_k_is_the_start_of_the_sorted_line,
        a_small_k_is_found_among_any_ties_and_on_any_axis,
        every_candidate_sorts_and_selects_alike,
        a_warmed_sort_can_be_replayed,
        mistakes_are_named,
    );
    add!(
        suite.targets(&[Target::SM_75]),
        keys_of_each_width_sort_alone_and_with_values
    );
    add!(suite.gpu(Target::SM_75), many_tiles_look_back_at_once);
}

/// Numbers with many ties, among which are NaN, both zeros and both infinities.
fn keys<T: Element, const R: usize>(stream: &Stream, shape: [usize; R], lie: Lie) -> Array<T, R> {
    let special = [f64::NAN, 0.0, -0.0, f64::INFINITY, f64::NEG_INFINITY, 1.0];
    let mut rng = Rng::with_seed(shape.iter().sum::<usize>() as u64);
    Array::new(stream, shape, lie, |_| {
        special
            .get(rng.usize(..400))
            .copied()
            .unwrap_or_else(|| (rng.f64() - 0.5) * 200.0)
    })
}

fn plan<T: Element>(device: &Device, order: SortOrder) -> Sort<T> {
    match order {
        SortOrder::Ascending => Sort::ascending(device),
        SortOrder::Descending => Sort::descending(device),
    }
}

/// Checks that the outputs are the start of each sorted line, to the sign of each zero.
#[track_caller]
fn check_start<T: Element, const R: usize>(
    stream: &Stream,
    x: &Array<T, R>,
    axis: usize,
    order: SortOrder,
    (keys, places): (&Array<T, R>, &Array<i64, R>),
) {
    let got_keys = keys.download(stream);
    let got_places = places.download(stream);
    for (line, targets) in lines(x.shape, &[axis])
        .iter()
        .zip(lines(keys.shape, &[axis]))
    {
        let line = pick(&x.values, line);
        for (rank, (target, place)) in targets
            .into_iter()
            .zip(reference::places(&line, order))
            .enumerate()
        {
            let got = (got_places[target] as usize, got_keys[target].to_bits());
            assert_eq!(
                got,
                (place, line[place].to_bits()),
                "at {rank} in {order:?} {:?} of {}",
                x.shape,
                T::TYPE
            );
        }
    }
}

fn check_sort<T: Element, const R: usize>(
    stream: &Stream,
    (plan, order): (&Sort<T>, SortOrder),
    shape: [usize; R],
    axis: usize,
    lies: [Lie; 2],
) -> Outcome {
    let x = keys::<T, R>(stream, shape, lies[0]);
    let mut sorted = Array::poisoned(stream, shape, lies[1]);
    let mut places = Array::poisoned(stream, shape, lies[0]);
    plan.run_with_places(
        stream,
        x.view(),
        axis as isize,
        sorted.view_mut(),
        places.view_mut(),
    )?;
    check_start(stream, &x, axis, order, (&sorted, &places));
    Ok(())
}

fn lines_of_each_length_sort_stably(device: &Device) -> Outcome {
    let stream = &device.stream()?;
    let many = device.sm_count() as usize + 3;
    let shapes = [
        [5, 0],
        [0, 5],
        [3, 1],
        [many, 3],
        [many, 50],
        [many, 101],
        [2, 200],
        [3, 1031],
        [1, 8192],
        [2, 19_001],
    ];
    for (shape, &order) in shapes.into_iter().zip(ORDERS.iter().cycle()) {
        check_sort::<f32, 2>(
            stream,
            (&plan(device, order), order),
            shape,
            1,
            [Lie::Shifted, Lie::Padded],
        )?;
    }
    Ok(())
}

fn any_axis_of_any_layout_sorts(device: &Device) -> Outcome {
    let stream = &device.stream()?;
    let order = SortOrder::Descending;
    let plan = plan::<bf16>(device, order);
    for (index, lie) in LIES.into_iter().enumerate() {
        for axis in 0..3 {
            check_sort(
                stream,
                (&plan, order),
                [5, 7, 37],
                axis,
                [lie, LIES[(index + axis) % LIES.len()]],
            )?;
        }
    }
    Ok(())
}

fn keys_of_each_width_sort_alone_and_with_values(device: &Device) -> Outcome {
    fn check<T: Element, V: Element>(device: &Device, order: SortOrder) -> Outcome {
        let stream = &device.stream()?;
        let plan = plan::<T>(device, order);
        for shape in [[2, 300], [1, 8300]] {
            let x = keys::<T, 2>(stream, shape, Lie::Dense);
            let values =
                Array::<V, 2>::random(stream, shape, Lie::Padded, 100.0, &mut Rng::with_seed(1));
            let [mut alone, mut sorted] =
                [(); 2].map(|()| Array::poisoned(stream, shape, Lie::Dense));
            let mut moved = Array::poisoned(stream, shape, Lie::Dense);
            plan.run(stream, x.view(), -1, alone.view_mut())?;
            plan.run_with_values(
                stream,
                (x.view(), values.view()),
                -1,
                (sorted.view_mut(), moved.view_mut()),
            )?;
            let in_order = |line: &Vec<usize>| {
                reference::places(&pick(&x.values, line), order)
                    .into_iter()
                    .map(|place| line[place])
                    .collect::<Vec<_>>()
            };
            let sources = Vec::from_iter(lines(shape, &[1]).iter().flat_map(in_order));
            alone.check(stream, &pick(&x.values, &sources), EXACT, "keys alone");
            sorted.check(stream, &pick(&x.values, &sources), EXACT, "keys");
            moved.check(stream, &pick(&values.values, &sources), EXACT, "values");
        }
        Ok(())
    }
    check::<i8, f64>(device, SortOrder::Ascending)?;
    check::<f16, u8>(device, SortOrder::Descending)?;
    check::<u32, f32>(device, SortOrder::Descending)?;
    check::<f64, i64>(device, SortOrder::Ascending)
}

fn segments_of_mixed_lengths_sort(device: &Device) -> Outcome {
    let stream = &device.stream()?;
    let order = SortOrder::Descending;
    let plan = plan::<f16>(device, order);
    let many = Vec::from_iter((0..300).map(|index| index * index / 100));
    for (len, offsets) in [
        (9000, vec![0, 1, 1, 40, 8500, 9000]),
        (1000, many),
        (10, vec![]),
        (10, vec![4, 99]),
    ] {
        let x = keys::<f16, 1>(stream, [len], Lie::Sparse);
        let mut sorted = Array::poisoned(stream, [len], Lie::Dense);
        let mut places = Array::<i32, 1>::poisoned(stream, [len], Lie::Sparse);
        plan.run_segments(
            stream,
            x.view(),
            &stream.upload(&offsets, [offsets.len()])?,
            sorted.view_mut(),
            places.view_mut(),
        )?;
        let cuts = Vec::from_iter(
            [0].into_iter()
                .chain(offsets.iter().map(|&offset| len.min(offset as usize)))
                .chain([len]),
        );
        let in_order = |cut: &[usize]| {
            let start = cut[0];
            reference::places(&x.values[start..cut[1]], order)
                .into_iter()
                .map(move |place| start + place)
        };
        let sources = Vec::from_iter(cuts.windows(2).flat_map(in_order));
        sorted.check(stream, &pick(&x.values, &sources), EXACT, &offsets);
        places.check(
            stream,
            &Vec::from_iter(sources.iter().map(|&source| source as f64)),
            EXACT,
            &offsets,
        );
    }
    Ok(())
}

fn check_top_k<T: Number>(
    stream: &Stream,
    (plan, order): (&TopK<T, i64>, SortOrder),
    x: &Array<T, 2>,
    axis: usize,
    k: usize,
) -> Outcome {
    let mut few = x.shape;
    few[axis] = k;
    let mut values = Array::poisoned(stream, few, Lie::Padded);
    let mut places = Array::poisoned(stream, few, Lie::Dense);
    plan.run(
        stream,
        x.view(),
        axis as isize,
        values.view_mut(),
        places.view_mut(),
    )?;
    check_start(stream, x, axis, order, (&values, &places));
    Ok(())
}

fn top_k_is_the_start_of_the_sorted_line(device: &Device) -> Outcome {
    fn check<T: Number>(
        device: &Device,
        order: SortOrder,
        cases: &[([usize; 2], usize, usize)],
    ) -> Outcome {
        let stream = &device.stream()?;
        let plan = if order == SortOrder::Ascending {
            TopK::least(device)
        } else {
            TopK::greatest(device)
        };
        cases.iter().try_for_each(|&(shape, axis, k)| {
            check_top_k::<T>(
                stream,
                (&plan, order),
                &keys(stream, shape, Lie::Shifted),
                axis,
                k,
            )
        })
    }
    let many = device.sm_count() as usize + 3;
    // One selection or two, a last tile with fewer than k, and a k too large to select.
    let cases = [
        ([many, 130], 1, 9),
        ([2, 16_390], 1, 50),
        ([1, 40_000], 1, 2048),
        ([1500, 3], 0, 20),
        ([1, 11_000], 1, 4100),
    ];
    check::<bf16>(device, SortOrder::Descending, &cases)?;
    check::<f32>(device, SortOrder::Ascending, &cases[..2])?;
    check::<i64>(device, SortOrder::Descending, &cases[1..2])?;

    Ok(())
}

fn a_small_k_is_found_among_any_ties_and_on_any_axis(device: &Device) -> Outcome {
    fn check<T: Number>(device: &Device, order: SortOrder) -> Outcome {
        let stream = &device.stream()?;
        let plan = match order {
            SortOrder::Ascending => TopK::least(device),
            SortOrder::Descending => TopK::greatest(device),
        };
        // Passes over registers, one shortlist, and two or three in turn, along rows and down columns.
        let cases = [
            ([70, 6], 1, 2),
            ([4099, 11], 1, 3),
            ([9, 200], 1, 13),
            ([40, 70], 0, 7),
            ([70, 264], 1, 3),
            ([3, 9000], 1, 128),
            ([1, 32_775], 1, 50),
            ([530, 36], 0, 11),
            ([18_000, 33], 0, 4),
        ];
        for (shape, axis, k) in cases {
            let rng = &mut Rng::with_seed(9);
            let mut fills: [&mut dyn FnMut([usize; 2]) -> f64; 4] = [
                &mut |_| rng.f64() * 100.0,
                &mut |at| at[axis] as f64,
                &mut |at| {
                    if at[axis] == 5 {
                        1.0
                    } else {
                        f64::NEG_INFINITY
                    }
                },
                &mut |at| if at[axis] == 5 { 1.0 } else { f64::NAN },
            ];
            for (fill, lie) in fills.iter_mut().zip([Lie::Dense, Lie::Shifted].repeat(2)) {
                let x = Array::new(stream, shape, lie, fill);
                check_top_k::<T>(stream, (&plan, order), &x, axis, k)?;
            }
        }
        Ok(())
    }
    check::<bf16>(device, SortOrder::Descending)?;
    check::<f32>(device, SortOrder::Ascending)?;
    check::<i32>(device, SortOrder::Descending)?;
    check::<f64>(device, SortOrder::Ascending)
}

fn every_candidate_sorts_and_selects_alike(device: &Device) -> Outcome {
    let stream = &device.stream()?;
    let order = SortOrder::Descending;
    for (len, k) in [(700, 700), (8300, 8300), (3000, 140)] {
        let x = keys::<i8, 2>(stream, [1, len], Lie::Dense);
        let dry_run = DryRun::of(stream, || {
            let plan = TopK::<i8, i64>::greatest(device);
            plan.run(
                stream,
                x.view(),
                1,
                &mut Tensor::placeholder([1, k])?,
                &mut Tensor::placeholder([1, k])?,
            )
        })?;
        let problem = dry_run
            .problems
            .iter()
            .find(|problem| problem.name.contains(" items of "))
            .ok_or("no problem")?;
        assert!(problem.candidates.len() > 3, "{problem:?}");
        for config in &problem.candidates {
            check_top_k(
                stream,
                (&TopK::greatest(device).with_config(config.parse()?), order),
                &x,
                1,
                k,
            )?;
        }
    }
    Ok(())
}

fn a_warmed_sort_can_be_replayed(device: &Device) -> Outcome {
    let stream = &device.stream()?;
    let plan = Sort::<u16>::ascending(device);
    let mut x = stream.zeros([8300])?;
    let mut sorted = stream.zeros([8300])?;
    warm(stream, || plan.run(stream, &x, 0, &mut sorted))?;
    let graph = stream.capture(|| plan.run(stream, &x, 0, &mut sorted))?;
    for seed in 0..2 {
        let mut rng = Rng::with_seed(seed);
        let mut keys = Vec::from_iter((0..8300).map(|_| rng.u16(..)));
        stream.copy_from_host(&keys, &mut x)?;
        stream.replay(&graph)?;
        keys.sort_unstable();
        assert_eq!(stream.download(&sorted)?, keys);
    }
    Ok(())
}

fn mistakes_are_named(device: &Device) -> Outcome {
    let stream = &device.stream()?;
    let plan = Sort::<f32>::ascending(device);
    let x = stream.zeros([2, 300])?;
    let mut out = stream.zeros([2, 300])?;
    let forced =
        |threads, items| Sort::ascending(device).with_config(SortConfig { threads, items });
    let refusals = [
        (
            plan.run(stream, InPlace, 1, &mut out),
            "x cannot be in place",
        ),
        (plan.run(stream, &x, 2, &mut out), "there is no axis 2"),
        (
            plan.run(stream, &x, 1, &mut stream.zeros([2, 299])?),
            "the output has shape [2, 299]",
        ),
        (
            plan.run_with_places(
                stream,
                &x,
                1,
                &mut out,
                &mut stream.zeros::<u8, 2>([2, 300])?,
            ),
            "u8 cannot number 300 places",
        ),
        (
            plan.run_segments(
                stream,
                &x,
                &stream.zeros([1])?,
                &mut out,
                &mut stream.zeros::<u32, 2>([2, 300])?,
            ),
            "one axis each",
        ),
        (forced(32, 2).run(stream, &x, 1, &mut out), "holds 64 items"),
        (
            forced(48, 8).run(stream, &x, 1, &mut out),
            "`threads` is 48",
        ),
    ];
    for (outcome, expected) in refusals {
        let error = outcome.unwrap_err().to_string();
        assert!(
            error.starts_with("sort: ") && error.contains(expected),
            "{error}"
        );
    }
    Ok(())
}

fn many_tiles_look_back_at_once(device: &Device) -> Outcome {
    let stream = &device.stream()?;
    let order = SortOrder::Descending;
    for shape in [[1, 10_000_019], [64, 128_256]] {
        check_sort::<f32, 2>(
            stream,
            (&plan(device, order), order),
            shape,
            1,
            [Lie::Dense; 2],
        )?;
    }
    check_top_k::<f32>(
        stream,
        (&TopK::greatest(device), order),
        &keys(stream, [3, 1_000_003], Lie::Dense),
        1,
        2048,
    )
}
