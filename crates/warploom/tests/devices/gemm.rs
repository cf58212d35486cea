//! The GEMM, on both tiers.

use fastrand::Rng;
use warploom::ops::check::{Expected, compare};
use warploom::ops::gemm::reference::Reference;
use warploom::ops::gemm::{Config, epilogue};
use warploom::prelude::*;
use warploom_testing::{Outcome, Suite, add};

use crate::matrix::{LIES, Lie, Matrix};

pub use warploom_testing::TIERS;

pub fn add(suite: &mut Suite) {
    add!(
        suite.targets(&TIERS),
        either_operand_may_be_transposed,
        sizes_around_each_tile_are_right,
        sizes_that_are_no_multiple_of_a_vector_are_right,
        empty_problems_run,
        any_strides_and_alignment_run,
        each_ready_made_epilogue_is_right,
        a_closure_takes_every_kind_of_input,
        the_output_can_be_updated_in_place,
        nan_passes_through_each_activation,
        every_configuration_is_right_or_refused,
        every_configuration_gives_the_same_bits,
        a_warmed_plan_compiles_nothing_and_can_be_captured,
        the_caller_may_own_the_workspace,
    );
    add!(
        suite.targets(&[Target::SM_89, Target::SM_120]),
        fits_a_consumer_card
    );
    add!(suite.both(), mismatched_shapes_are_named);
    for target in TIERS {
        add!(
            suite.gpu(target),
            many_tiles_for_each_block_are_right,
            tensors_past_four_billion_elements_are_right
        );
    }
}

/// A GEMM with a bias, an activation and a residual, or with none of them.
#[derive(Clone, Copy, Debug, Default)]
struct Case {
    size: [usize; 3],
    transposed: [bool; 2],
    fused: Option<Activation>,
    /// Of A, B, the output, and the epilogue's inputs.
    lies: [Lie; 4],
    config: Option<Config>,
}

impl Case {
    fn new(m: usize, n: usize, k: usize) -> Self {
        Self {
            size: [m, n, k],
            transposed: [false, true],
            ..Self::default()
        }
    }

    fn run<T: Half>(self, device: &Device) -> warploom::Result<Vec<T>> {
        let (stream, rng) = (
            &device.stream()?,
            &mut Rng::with_seed(self.size.iter().sum::<usize>() as u64),
        );
        let (
            Self {
                size: [m, n, k],
                transposed,
                lies,
                ..
            },
            stored,
        ) = (
            self,
            |[x, y]: [usize; 2], flip| if flip { [y, x] } else { [x, y] },
        );
        let a = Matrix::<T>::random(stream, stored([m, k], transposed[0]), lies[0], rng);
        let b = Matrix::random(stream, stored([k, n], transposed[1]), lies[1], rng);
        let [bias, residual] =
            [[1, n], [m, n]].map(|shape| Matrix::random(stream, shape, lies[3], rng));
        let mut out = Matrix::poisoned(stream, [m, n], lies[2]);
        let mut gemm = Gemm::<T>::new(n, k)
            .transpose_a(transposed[0])
            .transpose_b(transposed[1]);
        if let Some(config) = self.config {
            gemm = gemm.config(config);
        }
        let mut reference = Reference::product(a.host(transposed[0]), b.host(transposed[1]), k);
        let bias_values = stream.download(bias.vector())?;
        if let Some(activation) = self.fused {
            let plan = gemm
                .epilogue(epilogue::bias_residual(activation))
                .build(device)?;
            plan.run(
                stream,
                a.view(),
                b.view(),
                (bias.vector(), residual.view()),
                out.view_mut(),
            )?;
            reference = Reference {
                bias: Some(&bias_values),
                activation,
                residual: Some(residual.host(false)),
                ..reference
            };
        } else {
            gemm.build(device)?
                .run(stream, a.view(), b.view(), (), out.view_mut())?;
        }
        let got = out.download(stream);
        if m * n > 0 {
            // A large case has all elements checked for poison, and a prime stride of them for
            // their value.
            let stride = if m * n * k > 1 << 25 { 101 } else { 1 };
            let checked = got
                .iter()
                .enumerate()
                .filter(|(index, (_, got))| index % stride == 0 || got.widen().is_nan());
            let error =
                compare(checked.map(|(_, &(at, got))| (at, got, reference.at(at[0], at[1]))));
            assert!(
                error.as_ref().is_ok_and(|&error| error < 4e-3),
                "{self:?}: {error:?}"
            );
        }
        Ok(got.into_iter().map(|(_, got)| got).collect())
    }

    fn check<T: Half>(self, device: &Device) {
        self.run::<T>(device)
            .unwrap_or_else(|error| panic!("{self:?}: {error}"));
    }
}

/// One of each kind that the target has.
pub fn configs(device: &Device) -> Vec<Config> {
    let hopper = [
        "128x256x64,stages=4,band=8,warpgroups=2,teams=1,cluster=2x1",
        "128x192x64,stages=5,band=1,warpgroups=1,teams=2,cluster=2x1",
        "128x128x64,stages=6,band=1,warpgroups=2,teams=1,cluster=1x2",
        "64x64x64,stages=12,band=1,warpgroups=1,teams=1,cluster=1x1",
        "16x64x128,stages=4,band=1,warps=1x4,cluster=1x1",
    ];
    let portable = [
        "128x128x32,stages=4,band=8,warps=2x2",
        "64x64x64,stages=4,band=1,warps=2x2",
        "16x64x64,stages=4,band=1,warps=1x4,words",
        "16x32x64,stages=2,band=1,warps=1x4,elements",
    ];
    let tma = [
        "128x128x64,stages=3,band=8,warps=2x2,cluster=1x1",
        "128x128x64,stages=3,band=1,warps=2x4,cluster=1x1",
        "16x64x128,stages=4,band=1,warps=1x4,cluster=1x1",
    ];
    let through_registers = [
        "128x128x32,stages=2,band=8,warps=2x2",
        "64x64x64,stages=3,band=1,warps=2x2",
        "16x64x64,stages=2,band=1,warps=1x2,words",
        "16x32x64,stages=2,band=1,warps=1x2,elements",
    ];
    let texts = match device.target() {
        target if target.has(Feature::Wgmma) => &hopper[..],
        target if target.has(Feature::Tma) => &tma,
        target if target.has(Feature::AsyncCopy) => &portable,
        _ => &through_registers,
    };
    texts.iter().map(|text| text.parse().unwrap()).collect()
}

/// The same and a swap-AB one, which does not take every problem.
fn with_swap_ab(device: &Device) -> Vec<Config> {
    let swap_ab = "128x160x64,stages=5,band=1,warpgroups=2,teams=1,cluster=1x2,elastic"
        .parse()
        .unwrap();
    configs(device)
        .into_iter()
        .chain((device.target().has(Feature::Wgmma)).then_some(swap_ab))
        .collect()
}

fn either_operand_may_be_transposed(device: &Device) -> Outcome {
    for config in configs(device).into_iter().map(Some) {
        for transposed in [[false, false], [false, true], [true, false], [true, true]] {
            let case = Case {
                transposed,
                config,
                ..Case::new(136, 264, 136)
            };
            if transposed[0] {
                case.check::<f16>(device)
            } else {
                case.check::<bf16>(device)
            }
        }
    }
    Ok(())
}

fn sizes_around_each_tile_are_right(device: &Device) -> Outcome {
    for config in with_swap_ab(device) {
        let [m, n, k] = config.tile.map(|side| side as usize);
        for [m, n, k] in [
            [m - 1, n + 1, k],
            [m, n - 1, k + 1],
            [m + 1, n, k - 1],
            [2 * m + 1, n + 8, k * config.stages as usize + 8],
        ] {
            Case {
                config: Some(config),
                ..Case::new(m, n, k)
            }
            .check::<bf16>(device);
        }
    }
    Ok(())
}

fn sizes_that_are_no_multiple_of_a_vector_are_right(device: &Device) -> Outcome {
    for (index, [m, n, k]) in [
        [128, 128, 133],
        [128, 133, 128],
        [133, 128, 128],
        [1, 1, 1],
        [7, 3, 1009],
        [131, 67, 5],
    ]
    .into_iter()
    .enumerate()
    {
        Case {
            transposed: [index % 2 == 0, index % 3 == 0],
            fused: Some(Activation::Relu),
            ..Case::new(m, n, k)
        }
        .check::<f16>(device);
    }
    Ok(())
}

fn empty_problems_run(device: &Device) -> Outcome {
    for [m, n, k] in [[0, 16, 16], [16, 0, 16], [5, 16, 0], [0, 0, 0]] {
        for transposed in [[false, true], [true, false]] {
            Case {
                transposed,
                fused: Some(Activation::Identity),
                ..Case::new(m, n, k)
            }
            .check::<bf16>(device);
        }
    }
    Ok(())
}

fn any_strides_and_alignment_run(device: &Device) -> Outcome {
    for (which, lie) in (0..4).flat_map(|which| LIES.map(|lie| (which, lie))) {
        let lies = std::array::from_fn(|operand| if operand == which { lie } else { Lie::Padded });
        Case {
            lies,
            fused: Some(Activation::Identity),
            ..Case::new(70, 40, 72)
        }
        .check::<bf16>(device);
    }
    Ok(())
}

const ACTIVATIONS: [Activation; 5] = [
    Activation::Identity,
    Activation::Relu,
    Activation::Gelu,
    Activation::GeluTanh,
    Activation::Silu,
];

fn each_ready_made_epilogue_is_right(device: &Device) -> Outcome {
    for activation in ACTIVATIONS {
        Case {
            fused: Some(activation),
            config: Some(configs(device)[0]),
            ..Case::new(150, 280, 40)
        }
        .check::<f16>(device);
    }
    let (stream, rng, [m, n, k], activation) = (
        &device.stream()?,
        &mut Rng::with_seed(1),
        [9, 24, 16],
        Activation::Silu,
    );
    let [a, b, bias, residual] = [[m, k], [k, n], [1, n], [m, n]]
        .map(|shape| Matrix::<bf16>::random(stream, shape, Lie::Dense, rng));
    let [mut plain, mut biased, mut added] =
        [(); 3].map(|()| Matrix::<bf16>::poisoned(stream, [m, n], Lie::Dense));
    let gemm = || Gemm::<bf16>::new(n, k);
    gemm()
        .epilogue(epilogue::activation(activation))
        .build(device)?
        .run(stream, a.view(), b.view(), (), plain.view_mut())?;
    gemm()
        .epilogue(epilogue::bias(activation))
        .build(device)?
        .run(stream, a.view(), b.view(), bias.vector(), biased.view_mut())?;
    gemm()
        .epilogue(epilogue::residual(activation))
        .build(device)?
        .run(
            stream,
            a.view(),
            b.view(),
            residual.view(),
            added.view_mut(),
        )?;
    let base = Reference {
        activation,
        ..Reference::product(a.host(false), b.host(false), k)
    };
    let (bias, residual) = (Some(bias.host(false).elements), Some(residual.host(false)));
    for (out, reference) in [
        (plain, base),
        (biased, Reference { bias, ..base }),
        (added, Reference { residual, ..base }),
    ] {
        compare(
            out.download(stream)
                .into_iter()
                .map(|(at, got)| (at, got, reference.at(at[0], at[1]))),
        )?;
    }
    Ok(())
}

fn a_closure_takes_every_kind_of_input(device: &Device) -> Outcome {
    let (stream, rng, [m, n, k]) = (&device.stream()?, &mut Rng::with_seed(2), [140, 272, 48]);
    let [a, b] =
        [[m, k], [k, n]].map(|shape| Matrix::<f16>::random(stream, shape, Lie::Dense, rng));
    let [rows, elements] =
        [[1, m], [m, n]].map(|shape| Matrix::<f32>::random(stream, shape, Lie::Dense, rng));
    let columns = Matrix::<bf16>::random(stream, [1, n], Lie::Dense, rng);
    let product = Reference::product(a.host(false), b.host(false), k);
    for config in with_swap_ab(device) {
        let plan = Gemm::<f16>::new(n, k)
            .epilogue(
                |acc: Tile<f32>,
                 scale: Val<f32>,
                 row: PerRow<f32>,
                 column: PerColumn<bf16>,
                 element: PerElement<f32>| {
                    (acc * scale * row.load() - column.load().cast()).max(element.load())
                },
            )
            .config(config)
            .build(device)?;
        let mut out = Matrix::<f32>::poisoned(stream, [m, n], Lie::Dense);
        plan.run(
            stream,
            a.view(),
            b.view(),
            (0.5, rows.vector(), columns.vector(), elements.view()),
            out.view_mut(),
        )?;
        let expected = |[row, column]: [usize; 2]| {
            let Expected { value, slack } = product.at(row, column);
            let value =
                value * 0.5 * rows.host(false).at(0, row) - columns.host(false).at(0, column);
            Expected {
                value: value.max(elements.host(false).at(row, column)),
                slack,
            }
        };
        let error = compare(
            out.download(stream)
                .into_iter()
                .map(|(at, got)| (at, got, expected(at))),
        )?;
        assert!(error < 1e-6, "{config}: {error}");
    }
    Ok(())
}

fn the_output_can_be_updated_in_place(device: &Device) -> Outcome {
    let (stream, rng, [m, n, k]) = (&device.stream()?, &mut Rng::with_seed(3), [200, 136, 64]);
    let gemm = Gemm::<bf16>::new(n, k)
        .epilogue(|acc: Tile<f32>, old: Current<bf16>| (acc + old.load().cast()).cast::<bf16>());
    // Where tiles overlap, only one of them may add to the output.
    let configs = with_swap_ab(device).into_iter().map(Some).chain([None]);
    for (config, lie) in configs.flat_map(|it| [(it, Lie::Dense), (it, Lie::Shifted)]) {
        let plan = config
            .into_iter()
            .fold(gemm.clone(), Gemm::config)
            .build(device)?;
        let [a, b, mut out] =
            [[m, k], [k, n], [m, n]].map(|shape| Matrix::<bf16>::random(stream, shape, lie, rng));
        plan.run(stream, a.view(), b.view(), (), out.view_mut())?;
        let reference = Reference {
            residual: Some(out.host(false)),
            ..Reference::product(a.host(false), b.host(false), k)
        };
        compare(
            out.download(stream)
                .into_iter()
                .map(|(at, got)| (at, got, reference.at(at[0], at[1]))),
        )?;
    }
    Ok(())
}

fn nan_passes_through_each_activation(device: &Device) -> Outcome {
    let (stream, inputs) = (
        &device.stream()?,
        [f64::NAN, f64::INFINITY, 1e30, -1e30, 20.0, -20.0, -5.0, 0.0],
    );
    let a = Matrix::<bf16>::new(stream, [8, 8], Lie::Dense, |row, depth| {
        if depth == 0 { inputs[row] } else { 0.0 }
    });
    let b = Matrix::<bf16>::new(stream, [8, 8], Lie::Dense, |_, _| 1.0);
    for activation in ACTIVATIONS {
        let mut out = Matrix::<bf16>::new(stream, [8, 8], Lie::Dense, |_, _| 7.0);
        Gemm::new(8, 8)
            .epilogue(epilogue::activation(activation))
            .build(device)?
            .run(stream, a.view(), b.view(), (), out.view_mut())?;
        let reference = Reference {
            activation,
            ..Reference::product(a.host(false), b.host(false), 8)
        };
        compare(
            out.download(stream)
                .into_iter()
                .map(|(at, got)| (at, got, reference.at(at[0], at[1]))),
        )?;
    }
    Ok(())
}

fn every_configuration_is_right_or_refused(device: &Device) -> Outcome {
    let rng = &mut Rng::with_seed(4);
    let (mut right, mut refused) = (0, 0);
    // Each takes the simulator seconds.
    let wanted = if device.is_gpu() { 16 } else { 6 };
    while right < wanted {
        let mut pick = |options: &[u32]| options[rng.usize(..options.len())];
        let (m, n, k) = (
            pick(&[16, 48, 64, 128, 192, 256]),
            pick(&[8, 16, 48, 64, 96, 128, 160, 256, 320]),
            pick(&[16, 32, 40, 48, 64, 128]),
        );
        let tier = if device.target().has(Feature::Wgmma) {
            format!(
                "warpgroups={},teams={},cluster={}x{}",
                pick(&[0, 1, 1, 2, 3]),
                pick(&[1, 2, 3]),
                pick(&[1, 2, 3]),
                pick(&[1, 2])
            )
        } else {
            format!("warps={}x{}", pick(&[1, 2, 3, 4]), pick(&[0, 1, 2, 4]))
        };
        let config = format!(
            "{m}x{n}x{k},stages={},band={},{tier}",
            pick(&[1, 2, 3, 5]),
            pick(&[0, 1, 2, 3, 8])
        )
        .parse()?;
        let case = Case {
            config: Some(config),
            transposed: [rng.bool(), rng.bool()],
            fused: Some(Activation::Relu),
            ..Case::new(400, 344, 104)
        };
        match case.run::<bf16>(device) {
            Ok(_) => right += 1,
            Err(Error::Invalid { .. } | Error::Kernel(_)) => refused += 1,
            Err(error) => panic!("{case:?}: {error}"),
        }
    }
    assert!(refused > 0);
    Ok(())
}

fn every_configuration_gives_the_same_bits(device: &Device) -> Outcome {
    let results = with_swap_ab(device).into_iter().map(|config| {
        Case {
            config: Some(config),
            ..Case::new(100, 72, 520)
        }
        .run::<bf16>(device)
    });
    let results = results.collect::<Result<Vec<_>, _>>()?;
    assert!(results.len() > 1 && results.iter().all(|result| *result == results[0]));
    Ok(())
}

fn a_warmed_plan_compiles_nothing_and_can_be_captured(device: &Device) -> Outcome {
    // Other tests share the GPU's kernel cache, and this one counts it.
    let device = &device.context().map_or(Ok(device.clone()), |context| {
        Device::from_context(context.clone())?.with_target(device.target())
    })?;
    let (stream, rng, [n, k]) = (&device.stream()?, &mut Rng::with_seed(5), [64, 21]);
    let plan = Gemm::<bf16>::linear(n, k).build(device)?;
    plan.warm(stream, 300)?;
    let (compiled, b) = (
        device.compiled_kernels().len(),
        Matrix::random(stream, [n, k], Lie::Dense, rng),
    );
    for (m, lie) in [(1, Lie::Dense), (65, Lie::Shifted), (300, Lie::Dense)] {
        let (a, mut out) = (
            Matrix::random(stream, [m, k], Lie::Dense, rng),
            Matrix::poisoned(stream, [m, n], lie),
        );
        let graph = stream.capture(|| plan.run(stream, a.view(), b.view(), (), out.view_mut()))?;
        assert!(
            out.download(stream).iter().all(|(_, got)| got.is_nan()),
            "a capture must not run"
        );
        device.stream()?.replay(&graph)?;
        let reference = Reference::product(a.host(false), b.host(true), k);
        compare(
            out.download(stream)
                .into_iter()
                .map(|(at, got)| (at, got, reference.at(at[0], at[1]))),
        )?;
    }
    assert_eq!(device.compiled_kernels().len(), compiled);
    Ok(())
}

fn the_caller_may_own_the_workspace(device: &Device) -> Outcome {
    let (stream, rng, [m, n, k]) = (&device.stream()?, &mut Rng::with_seed(6), [10, 9, 11]);
    let [a, b] =
        [[m, k], [k, n]].map(|shape| Matrix::<f16>::random(stream, shape, Lie::Dense, rng));
    let (plan, mut out) = (
        Gemm::new(n, k).config(configs(device)[0]).build(device)?,
        Matrix::poisoned(stream, [m, n], Lie::Dense),
    );
    let mut workspace = stream.alloc([plan.workspace_len(1, a.view(), b.view())?])?;
    assert_eq!(plan.workspace_len(1, a.view().slice(0, ..0)?, b.view())?, 0);
    let short = plan.run_in(
        workspace.view_mut().slice(0, 8..)?,
        stream,
        a.view(),
        b.view(),
        (),
        out.view_mut(),
    );
    assert_eq!(
        short.unwrap_err().to_string(),
        "gemm: the workspace has 760 bytes, and this run needs 768"
    );
    plan.run_in(
        &mut workspace,
        stream,
        a.view(),
        b.view(),
        (),
        out.view_mut(),
    )?;
    let reference = Reference::product(a.host(false), b.host(false), k);
    compare(
        out.download(stream)
            .into_iter()
            .map(|(at, got)| (at, got, reference.at(at[0], at[1]))),
    )?;
    Ok(())
}

fn fits_a_consumer_card(device: &Device) -> Outcome {
    for config in configs(device).into_iter().map(Some) {
        Case {
            config,
            fused: Some(Activation::Gelu),
            ..Case::new(130, 136, 264)
        }
        .check::<bf16>(device);
    }
    Ok(())
}

fn mismatched_shapes_are_named(device: &Device) -> Outcome {
    let stream = &device.stream()?;
    let plan = Gemm::<bf16>::linear(16, 32)
        .epilogue(epilogue::bias::<bf16>(Activation::Relu))
        .build(device)?;
    let refusal = |x, w, bias, out| {
        let (x, w, bias) = (stream.zeros(x)?, stream.zeros(w)?, stream.zeros([bias])?);
        plan.run(stream, &x, &w, &bias, &mut stream.zeros(out)?)
    };
    let cases = [
        (
            refusal([4, 31], [16, 32], 16, [4, 16]),
            "A has shape [4, 31], and with M = 4, N = 16 and K = 32 it must have [4, 32]",
        ),
        (
            refusal([4, 32], [32, 16], 16, [4, 16]),
            "B has shape [32, 16], and with M = 4, N = 16 and K = 32 it must have [16, 32]",
        ),
        (
            refusal([4, 32], [16, 32], 15, [4, 16]),
            "the per-column input has shape [15], and the output needs [16]",
        ),
        (
            refusal([4, 32], [16, 32], 16, [4, 17]),
            "the output has shape [4, 17], and the plan has N = 16",
        ),
    ];
    for (outcome, reason) in cases {
        assert_eq!(outcome.unwrap_err().to_string(), format!("gemm: {reason}"));
    }
    Ok(())
}

fn many_tiles_for_each_block_are_right(device: &Device) -> Outcome {
    for config in with_swap_ab(device).into_iter().map(Some) {
        Case {
            config,
            fused: Some(Activation::GeluTanh),
            ..Case::new(3001, 4104, 328)
        }
        .check::<bf16>(device);
    }
    Ok(())
}

#[kernel]
fn write_pattern(out: Out<bf16, 2>) {
    let [rows, columns] = out.shape();
    set_grid([rows]);
    for column in (thread_index()..columns).step_by(block_size()) {
        out[(block_index(), column)] = ((block_index() + column) % 5).cast();
    }
}

fn tensors_past_four_billion_elements_are_right(device: &Device) -> Outcome {
    let (stream, m, width) = (&device.stream()?, (1 << 23) + 3, 512);
    let (mut a, mut out) = (stream.alloc([m, width])?, stream.zeros([m, width])?);
    write_pattern::compile(device)?.launch(stream, &mut a)?;
    // B moves each column one place along, and the residual is A itself.
    let b = Matrix::new(stream, [width, width], Lie::Dense, |row, column| {
        f64::from(row == (column + 1) % width)
    });
    Gemm::new(width, width)
        .epilogue(epilogue::residual::<bf16>(Activation::Identity))
        .build(device)?
        .run(stream, &a, b.view(), &a, &mut out)?;
    for row in [0, (1 << 21) + 1, (1 << 22) + 2, (1 << 23) - 1, m - 1] {
        let expected: Vec<_> = (0..width)
            .map(|column| {
                bf16::from_f32(((row + (column + 1) % width) % 5 + (row + column) % 5) as f32)
            })
            .collect();
        assert_eq!(
            stream.download(out.view().select::<1>(0, row)?)?,
            expected,
            "row {row}"
        );
    }
    Ok(())
}
