//! Sampling from logits.

use fastrand::Rng;
use warploom::ops::sample::reference::{Settings, point, probabilities, token_at};
use warploom::ops::sample::{Sample, SampleConfig, Sampling};
use warploom::ops::warm;
use warploom::prelude::*;
use warploom_testing::{Outcome, Suite, add};

use crate::array::*;

pub fn add(suite: &mut Suite) {
    add!(
        suite.both(),
        each_row_draws_by_its_own_settings,
        a_small_top_k_draws_the_same_however_its_tokens_are_found,
        the_ends_of_an_unaligned_row_can_be_drawn,
        a_counter_takes_the_place_of_the_rows_number,
        draws_pass_a_chi_squared_test,
        infinities_and_nan_have_their_rules,
        a_graph_draws_anew_from_a_seed_on_the_device,
    );
    add!(
        suite.targets(&[Target::SM_75]),
        each_row_draws_by_its_own_settings
    );
}

fn settings(temperature: f32, top_k: u32, top_p: f32, min_p: f32) -> Settings {
    Settings {
        temperature,
        top_k,
        top_p,
        min_p,
    }
}

fn each_row_draws_by_its_own_settings(device: &Device) -> Outcome {
    fn check<T: Float>(
        device: &Device,
        vocabulary: usize,
        lie: Lie,
        config: Option<SampleConfig>,
    ) -> Outcome {
        let stream = &device.stream()?;
        let all = [
            settings(1.0, 0, 1.0, 0.0),
            settings(0.0, 5, 0.5, 0.0),
            settings(0.7, 50, 1.0, 0.0),
            settings(1.3, 0, 0.8, 0.0),
            settings(2.0, 40, 0.6, 0.0),
            settings(1.0, 0, 1.0, 0.3),
            settings(0.5, 1, 1.0, 0.0),
            settings(1.0, 700, 0.95, 0.0),
            settings(0.02, 0, 0.9, 0.0),
            settings(0.02, 0, 0.99, 0.2),
            settings(1.0, 1 << 30, 0.0, 2.0),
        ];
        let rows = all.len();
        let logits =
            Array::<T, 2>::random(stream, [rows, vocabulary], lie, 6.0, &mut Rng::with_seed(3));
        let upload = |setting: fn(Settings) -> f32| stream.upload(&all.map(setting), [rows]);
        let temperatures = upload(|settings| settings.temperature)?;
        let top_ps = upload(|settings| settings.top_p)?;
        let min_ps = upload(|settings| settings.min_p)?;
        let top_ks = stream.upload(&all.map(|settings| settings.top_k), [rows])?;
        let plan = config
            .into_iter()
            .fold(Sample::<T, i64>::new(device), Sample::with_config);
        for seed in [1, u64::MAX] {
            let sampling = Sampling::new(seed)
                .temperature(&temperatures)
                .top_k(&top_ks)
                .top_p(&top_ps)
                .min_p(&min_ps);
            let mut tokens = Array::poisoned(stream, [rows], Lie::Sparse);
            plan.run(stream, logits.view(), sampling, tokens.view_mut())?;
            for (row, token) in tokens.download(stream).into_iter().enumerate() {
                let chances =
                    probabilities(&logits.values[row * vocabulary..][..vocabulary], all[row]);
                let [first, last] =
                    [-1e-5, 1e-5].map(|error| token_at(&chances, point(seed, row as u32) + error));
                let token = token as usize;
                assert!(
                    (first..=last).contains(&token) && chances[token] > 0.0,
                    "{token} is not {first} of {vocabulary}: {:?}",
                    all[row]
                );
            }
        }
        Ok(())
    }
    let cluster = device.target().max_cluster().min(3);
    check::<f32>(device, 1, Lie::Dense, None)?;
    check::<f32>(device, 1003, Lie::Reversed, None)?;
    check::<f32>(device, 2, Lie::Shifted, None)?;
    check::<bf16>(device, 5003, Lie::Padded, None)?;
    check::<f16>(
        device,
        5001,
        Lie::Shifted,
        Some(SampleConfig {
            threads: 64,
            cluster,
        }),
    )
}

/// One warp is too few to compare all pairs of 40 tokens, or to list 200, and the last row has too many ties for any block.
fn a_small_top_k_draws_the_same_however_its_tokens_are_found(device: &Device) -> Outcome {
    const SHAPE: [usize; 2] = [6, 4096];
    let stream = &device.stream()?;
    let rng = &mut Rng::with_seed(4);
    let logits = Array::<bf16, 2>::new(stream, SHAPE, Lie::Dense, |[row, token]| match row {
        0 => token as f64 / -64.0,
        1 => 400.0 * rng.f64(),
        5 => f64::from(rng.bool()),
        _ => 8.0 * rng.f64().powi(8),
    });
    let cluster = device.target().max_cluster().min(2);
    let [of_warp, of_block, of_cluster] =
        [(32, 1), (256, 1), (128, cluster)].map(|(threads, cluster)| {
            let plan =
                Sample::<bf16, u32>::new(device).with_config(SampleConfig { threads, cluster });
            let draw = |seed: u64| {
                let mut tokens = stream.alloc([SHAPE[0]])?;
                let sampling = Sampling::new(seed)
                    .top_k([40, 200, 0][seed as usize % 3])
                    .top_p([1.0, 0.8][seed as usize % 2]);
                plan.run(stream, logits.view(), sampling, &mut tokens)?;
                stream.download(&tokens)
            };
            (0..6).map(draw).collect::<Result<Vec<_>, _>>()
        });
    let of_warp = of_warp?;
    assert_eq!(of_block?, of_warp);
    assert_eq!(of_cluster?, of_warp);
    Ok(())
}

fn the_ends_of_an_unaligned_row_can_be_drawn(device: &Device) -> Outcome {
    const SHAPE: [usize; 2] = [16, 1001];
    let stream = &device.stream()?;
    let is_likely = |token: usize| !(3..SHAPE[1] - 3).contains(&token);
    let logits = Array::<bf16, 2>::new(stream, SHAPE, Lie::Dense, |[_, token]| {
        40.0 * f64::from(is_likely(token))
    });
    let plan = Sample::<bf16, u32>::new(device);
    let point_of = |row: usize| (point(9, row as u32) * 6.0) as usize;
    let expected = (0..SHAPE[0]).map(|row| [0, 1, 2, 998, 999, 1000][point_of(row)]);
    let mut tokens = stream.alloc([SHAPE[0]])?;
    for k in [0, 6] {
        plan.run(
            stream,
            logits.view(),
            Sampling::new(9).top_k(k),
            &mut tokens,
        )?;
        assert_eq!(stream.download(&tokens)?, Vec::from_iter(expected.clone()));
    }
    Ok(())
}

fn draws_pass_a_chi_squared_test(device: &Device) -> Outcome {
    const ROWS: usize = 1500;
    let stream = &device.stream()?;
    let line = [2.0f32, -1.0, 0.5, 1.0, 1.5, -3.0, 0.0, 0.25, -0.5, 1.0];
    let logits = stream.upload(&line.repeat(ROWS), [ROWS, line.len()])?;
    let mut tokens = stream.alloc::<u8, 1>([ROWS])?;
    let sampling = Sampling::new(7).temperature(1.5).top_k(8).top_p(0.9);
    Sample::new(device).run(stream, &logits, sampling, &mut tokens)?;
    let tokens = stream.download(&tokens)?;
    // Top-k leaves out two tokens, and top-p one more.
    let weights = line.map(|logit| {
        if logit >= 0.0 {
            (f64::from(logit) / 1.5).exp()
        } else {
            0.0
        }
    });
    let term = |(token, weight): (u8, f64)| {
        let expected = weight / weights.iter().sum::<f64>() * ROWS as f64;
        let excess = tokens.iter().filter(|&&drawn| drawn == token).count() as f64 - expected;
        if excess == 0.0 {
            0.0
        } else {
            excess * excess / expected
        }
    };
    let statistic: f64 = (0..).zip(weights).map(term).sum();
    // With six degrees of freedom, one fair trial in a thousand is above this.
    assert!(statistic < 22.46, "{statistic}");
    Ok(())
}

fn infinities_and_nan_have_their_rules(device: &Device) -> Outcome {
    let stream = &device.stream()?;
    let [nan, inf] = [f32::NAN, f32::INFINITY];
    let rows = [
        [nan, -inf, 1.0, nan],
        [1.0, inf, nan, inf],
        [nan, -inf, -inf, nan],
        [nan; 4],
        [-3e38, 3e38, 0.0, -inf],
    ];
    let logits = stream.upload(&rows.concat(), [5, 4])?;
    let plan = Sample::<f32, u32>::new(device);
    for (seed, temperature) in [(0, 1.0), (1, 1e-40), (2, 100.0), (3, 0.0)] {
        let mut tokens = stream.alloc([5])?;
        plan.run(
            stream,
            &logits,
            Sampling::new(seed)
                .temperature(temperature)
                .top_k(3)
                .top_p(0.99),
            &mut tokens,
        )?;
        assert_eq!(
            stream.download(&tokens)?,
            [2, 1, 1, 0, 1],
            "at {temperature}"
        );
    }
    let refusal = plan.run(
        stream,
        &logits,
        Sampling::new(0).top_k(&stream.zeros([4])?),
        &mut stream.alloc([5])?,
    );
    assert_eq!(
        refusal.unwrap_err().to_string(),
        "sample: top-k has shape [4], which does not broadcast to [5]"
    );
    Ok(())
}

fn a_graph_draws_anew_from_a_seed_on_the_device(device: &Device) -> Outcome {
    let stream = &device.stream()?;
    let plan = Sample::<f32, u32>::new(device);
    let logits = stream.zeros([1, 1024])?;
    let mut seed = stream.zeros([1])?;
    let mut token = stream.zeros([1])?;
    warm(stream, || {
        plan.run(stream, &logits, Sampling::new(&seed), &mut token)
    })?;
    let frozen = stream.capture(|| plan.run(stream, &logits, Sampling::new(1), &mut token));
    assert!(
        frozen
            .unwrap_err()
            .to_string()
            .contains("give the seed as a tensor")
    );
    let graph = stream.capture(|| plan.run(stream, &logits, Sampling::new(&seed), &mut token))?;
    for value in [5, 6] {
        stream.copy_from_host(&[value], &mut seed)?;
        stream.replay(&graph)?;
        assert_eq!(
            stream.download(&token)?,
            [(point(value, 0) * 1024.0) as u32]
        );
    }
    Ok(())
}

fn a_counter_takes_the_place_of_the_rows_number(device: &Device) -> Outcome {
    let stream = &device.stream()?;
    let logits = stream.zeros::<f32, 2>([4, 1000])?;
    let plan = Sample::<f32, u32>::new(device);
    let draw = |sampling| {
        let mut tokens = stream.alloc([4])?;
        plan.run(stream, &logits, sampling, &mut tokens)?;
        stream.download(&tokens)
    };
    let by_row = draw(Sampling::new(5))?;
    assert_ne!(by_row[0], by_row[3]);
    let order = [3, 0, 3, 1];
    let counters = stream.upload(&order, [4])?;
    let by_counter = draw(Sampling::new(5).counter(&counters))?;
    assert_eq!(by_counter, order.map(|row| by_row[row as usize]));
    Ok(())
}
