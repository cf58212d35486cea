//! `warploom bench` and `warploom inspect`.

use std::fs;

use crate::Folder;

#[test]
fn each_row_operator_is_checked_and_timed() {
    let folder = Folder::new();
    for operator in [
        "softmax",
        "layer-norm",
        "rms-norm",
        "row-sum",
        "transpose",
        "copy",
    ] {
        let report = folder.json(&format!("bench {operator} --rows 33 --cols 601 --check"));
        assert!(
            report["rows"][0]["error"].as_f64().unwrap() < 4e-3
                && report["rows"][0]["gb_s"].as_f64().unwrap() > 0.0,
            "{report}"
        );
        assert!(
            folder
                .run(&format!("inspect {operator} --emit ptx"))
                .unwrap()
                .contains("ld.global.v4"),
            "{operator}"
        );
    }
}

#[test]
fn attention_is_checked_and_timed() {
    let folder = Folder::new();
    let sizes = "attention --heads 2 --kv-heads 1 --q-len 40 --kv-len 48 --head-dim 64";
    for (flags, rows) in [
        ("--causal", 1),
        ("--page 16 --fp8-cache", 1),
        (
            "--page 32 --batch 3 --min-kv-len 5 --capacity 500 --chunk 70",
            1,
        ),
        ("--value-dim 32 --latent --batch-invariant", 1),
        ("--direction backward", 2),
        ("--direction backward --sparsity 2", 2),
    ] {
        let report = folder.json(&format!("bench {sizes} {flags}"));
        let errors = report["rows"]
            .as_array()
            .unwrap()
            .iter()
            .map(|row| row["error"].as_f64().unwrap());
        assert_eq!(
            errors.filter(|error| (1e-4..4e-3).contains(error)).count(),
            rows,
            "{report}"
        );
    }
    for (dtype, most) in [("f32", 1e-6), ("e4m3", 0.04)] {
        let report = folder.json(&format!("bench {sizes} --dtype {dtype}"));
        assert!(
            report["rows"][0]["error"].as_f64().unwrap() < most,
            "{report}"
        );
    }
    assert!(
        folder
            .run("inspect attention --batch 16 --emit ptx")
            .unwrap()
            .contains("wgmma.mma_async")
    );
    folder.refuses(
        &format!("bench {sizes} --page 32 --capacity 40"),
        &["--capacity are 48, 48 and 40"],
    );
}

#[test]
fn convolutions_are_checked_timed_and_tuned() {
    let folder = Folder::new();
    let sizes = "conv --batch 2 --size 6 --in-channels 4 --out-channels 8 --stride 2 --padding 1";
    for flags in [
        "forward --dtype i8",
        "data --groups 2",
        "weight --channels-first --axes 3",
    ] {
        let row = &folder.json(&format!("bench {sizes} --direction {flags}"))["rows"][0];
        assert!(row["error"].as_f64().unwrap() < 5e-3, "{row}");
    }
    assert_eq!(
        folder.json("bench pool --size 9 --window 3 --padding 1")["rows"][0]["error"],
        0.0
    );
    assert!(
        folder
            .run("inspect conv --emit ptx")
            .unwrap()
            .contains(".im2col")
    );

    let report = |verb: &str| folder.json(&format!("{verb} {sizes} --groups 4"));
    let saved = report("tune")["saved"][0]["config"].clone();
    let file = fs::read_to_string(folder.path("t.json")).unwrap();
    fs::write(
        folder.path("t.json"),
        file.replace(saved.as_str().unwrap(), "direct=1x2"),
    )
    .unwrap();
    assert_eq!(report("bench")["rows"][0]["config"], "direct=1x2");
}

#[test]
fn kernels_print_for_any_target() {
    let folder = Folder::new();
    let ptx = |target| {
        folder
            .run(&format!(
                "inspect gemm --m 4096 --n 4096 --k 4096 --emit ptx --target {target}"
            ))
            .unwrap()
    };
    assert!(
        ["wgmma.mma_async", "multicast::cluster", "setmaxnreg"]
            .iter()
            .all(|part| ptx("sm_90a").contains(part))
    );
    assert!(
        [".version 7.0", "mma.sync", "cp.async.cg", "ldmatrix"]
            .iter()
            .all(|part| ptx("sm_80").contains(part))
    );
    assert!(
        folder
            .run("inspect gemm --emit ir")
            .unwrap()
            .contains("tma_load")
    );
    let layout = folder
        .run("inspect gemm --emit layout --config 32x64x32,stages=3,band=8,warps=2x2")
        .unwrap();
    assert!(
        layout.starts_with("<svg") && layout.contains("32×64") && layout.contains(">127<"),
        "{layout}"
    );
}

/// Benchmarks each, which fails if its result is wrong, and prints its kernel.
fn check(operator: &str, variants: &[&str]) {
    let folder = Folder::new();
    for flags in variants {
        let arguments = format!("{operator} {flags}");
        let row = &folder.json(&format!("bench {arguments}"))["rows"][0];
        let rate = row["gb_s"].as_f64().or(row["tflops"].as_f64());
        assert!(rate.is_some_and(|rate| rate > 0.0), "{arguments}: {row}");
        assert!(
            folder
                .run(&format!("inspect {arguments} --emit ptx"))
                .unwrap()
                .contains(".entry"),
            "{arguments}"
        );
    }
}

#[test]
fn products_of_every_form_are_checked() {
    let forms = [
        "--batch 3 --layout nn",
        "--epilogue bias_residual --dtype f32",
        "--epilogue swiglu --layout tt",
        "--weights int4-group128",
        "--weights int8-group128 --dtype f16",
        "--weights block128 --dtype e4m3",
        "--dtype i8",
    ];
    check("gemm --m 9 --n 32 --k 256", &forms);
    check("grouped-gemm --n 16 --k 32", &["--rows 5,0,9"]);
    check(
        "einsum",
        &[
            "--formula acbd,dfce->abef --extents 2,3,4,5,6,7",
            "--formula bik,bkj->bij --dtype f32",
        ],
    );
    check("moe --experts 4 --width 32 --hidden 16", &["--tokens 9"]);
    check(
        "moe --experts 3 --width 64 --hidden 32",
        &[
            "--tokens 2 --weights nvfp4",
            "--tokens 9 --weights q4_0 --dtype f16",
        ],
    );
}

#[test]
fn lines_along_any_axis_are_checked_with_their_gradients() {
    let backward = ["--direction backward", "--direction backward --dtype f32"];
    check(
        "softmax --shape 3,37,5 --axis 1",
        &[
            "--log --dtype f32",
            backward[1],
            "--direction backward --log",
        ],
    );
    check("cross-entropy --shape 5,37", &["--axis 0", backward[1]]);
    check(
        "cumsum --shape 37,5",
        &[
            "--axis 0 --dtype f32",
            "--exclusive",
            "--reverse",
            "--reverse --exclusive --axis 0",
        ],
    );
    check(
        "top-k --shape 37,50 --k 3",
        &["--axis 0", "--smallest --dtype f32"],
    );
    check("top-k --shape 2,9000 --k 70", &["--dtype f32"]);
    check(
        "sort --shape 37,50",
        &["--axis 0", "--descending --dtype f32"],
    );
    check(
        "sample --rows 5 --vocabulary 700",
        &[
            "--top-k 0 --top-p 1",
            "--temperature 0.6 --min-p 0.1 --dtype f32",
        ],
    );
    check("layer-norm --shape 3,5,37", &backward);
    check("rms-norm --shape 7,37", &backward);
    check(
        "group-norm --shape 2,6,5,6 --groups 3",
        &[
            "--channels-last --dtype f32",
            backward[1],
            "--channels-last --direction backward",
        ],
    );
    check(
        "batch-norm --shape 2,6,5,7",
        &["--channels-last --dtype f32", "--inference", backward[1]],
    );
}

#[test]
fn every_reduction_is_checked() {
    let kinds = [
        "product",
        "mean",
        "variance --correction 1",
        "min",
        "max",
        "abs-max",
        "l1",
        "l2",
        "argmin",
        "argmax",
    ];
    check(
        "reduce --shape 7,3,11 --axes 0,2 --dtype f32 --kind",
        &kinds,
    );
}

#[test]
fn elementwise_operators_are_checked() {
    check("copy --shape 7,33", &["--dtype f32 --to f16"]);
    check("transpose --shape 2,3,5,7", &["--order 0,3,1,2"]);
    check("gated --shape 7,34", &["--activation gelu --dtype f32"]);
    for operator in ["gather", "scatter", "scatter-add"] {
        check(
            &format!("{operator} --shape 9,13"),
            &[
                "--dtype f32",
                "--axis 0 --count 5 --slices",
                "--count 40 --distinct 2",
            ],
        );
    }
    check(
        "select --shape 9,13",
        &["--dtype u8", "--share 0.2 --indices"],
    );
    check("rope --shape 5,3,16", &["--dtype f32", "--interleaved"]);
    check(
        "quantize --shape 20,50",
        &[
            "--per tensor",
            "--per row --to i8",
            "--block 8,16 --to e5m2",
        ],
    );
    check(
        "attention-append --kv-heads 2 --head-dim 16 --q-len 3 --kv-len 16",
        &[
            "--dtype f16",
            "--page 4 --fp8-cache",
            "--page 4 --rope-heads 4 --norm",
        ],
    );
}

#[test]
fn image_operators_are_checked_with_their_gradients() {
    let pools = [
        "--channels-first",
        "--direction backward",
        "--kind avg --exclude-padding --direction backward",
        "--kind avg --ceil --padding-after 0",
        "--kind avg --ceil --padding-after 0 --direction backward",
    ];
    check(
        "pool --size 7,9 --channels 3 --window 3 --stride 2 --padding 1",
        &pools,
    );
    check(
        "resize --size 5,7 --channels 3",
        &[
            "--mode nearest --channels-first",
            "--out-size 9,4 --align-corners --dtype f32",
            "--out-size 2,3 --mode cubic --antialias",
            "--mode cubic --direction backward",
        ],
    );
    for operator in ["im2col", "col2im"] {
        check(
            &format!("{operator} --size 6,7 --channels 3"),
            &["--stride 2,1 --padding 1 --dilation 1,2"],
        );
    }
}

#[test]
fn a_gradient_that_is_truly_zero_passes() {
    let folder = Folder::new();
    for flags in [
        "--q-len 1",
        "--q-len 1 --kv-len 40 --causal",
        "--q-len 9 --kv-len 1",
    ] {
        folder.json(&format!(
            "bench attention --direction backward --head-dim 32 {flags}"
        ));
    }
}

#[test]
fn a_rate_counts_only_the_bytes_that_are_read() {
    let folder = Folder::new();
    let bytes = |arguments: &str| {
        let row = &folder.json(&format!("bench {arguments}"))["rows"][0];
        (1e3 * row["gb_s"].as_f64().unwrap() * row["us"].as_f64().unwrap()).round()
    };
    // Two each of queries, keys, values and outputs, of 16 elements; and a ninth of the image with
    // as large an output.
    assert_eq!(
        bytes("attention --heads 1 --head-dim 16 --q-len 2 --kv-len 512 --causal"),
        256.0
    );
    assert_eq!(
        bytes("pool --size 9 --channels 1 --window 1 --stride 3"),
        36.0
    );
}

#[test]
fn inspecting_allocates_no_tensor() {
    let folder = Folder::new();
    // Each has a tensor of a terabyte or more.
    for sizes in [
        "attention --batch 64 --heads 64 --q-len 1048576",
        "gemm --m 1048576 --n 1048576",
        "softmax --shape 1073741824,1024",
    ] {
        assert!(
            folder
                .run(&format!("inspect {sizes} --emit ptx"))
                .unwrap()
                .contains(".entry"),
            "{sizes}"
        );
    }
}

#[test]
fn a_line_too_long_for_the_reference_to_sort_is_checked() {
    let folder = Folder::new();
    folder.json("bench sort --shape 270000 --descending");
    folder.json("bench top-k --shape 270000 --k 40");
}

#[test]
fn integers_and_fp8_are_checked() {
    let kinds = [
        "sum", "product", "min", "max", "abs-max", "l1", "argmin", "argmax",
    ];
    check("reduce --shape 7,30 --dtype i32 --kind", &kinds);
    for operator in ["cumsum", "sort", "top-k"] {
        check(&format!("{operator} --shape 3,50 --dtype"), &["i32", "i64"]);
    }
    for operator in ["gather", "scatter"] {
        check(
            &format!("{operator} --shape 9,13 --dtype"),
            &["u8", "i16", "e4m3"],
        );
    }
    let folder = Folder::new();
    folder.json("bench softmax --shape 5,40 --dtype e4m3");
    folder.refuses(
        "bench reduce --dtype i32 --kind mean",
        &["is for floats", "i32"],
    );
}

#[test]
fn a_line_of_several_pieces_is_checked() {
    check(
        "cumsum --shape 140000 --dtype i32",
        &["--exclusive", "--reverse"],
    );
    check(
        "reduce --shape 140000 --dtype f32 --kind",
        &["variance", "argmin"],
    );
    check("select --shape 140000", &["--indices"]);
}
