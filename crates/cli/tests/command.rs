//! The command as its users run it, on the simulator.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use serde_json::Value;
use warploom::lang::f16;

/// A folder to run in.
struct Folder(tempfile::TempDir);

impl Folder {
    /// One with `a.npy`, 2 by 3, and `b.npy`, 3 by 2.
    fn new() -> Self {
        let folder = Self(tempfile::tempdir().unwrap());
        folder.npy("a.npy", "(2, 3)", &[1.0, 2.0, 3.0, 4.0, 5.0, 6.0]);
        folder.npy("b.npy", "(3, 2)", &[1.0, -1.0, 0.0, 2.0, 0.5, 0.0]);
        folder
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn raw_npy(&self, name: &str, descr: &str, fortran: &str, shape: &str, data: &[u8]) {
        let header = format!("{{'descr': '{descr}', 'fortran_order': {fortran}, 'shape': {shape}, }}\n");
        let parts = [b"\x93NUMPY\x01\x00", &(header.len() as u16).to_le_bytes()[..], header.as_bytes(), data];
        fs::write(self.path(name), parts.concat()).unwrap();
    }

    fn npy(&self, name: &str, shape: &str, values: &[f32]) {
        self.raw_npy(name, "<f4", "False", shape, bytemuck::cast_slice(values));
    }

    fn safetensors(&self, name: &str, tensors: &[(&str, &[usize], &[f32])]) {
        let views = tensors.iter().map(|&(name, shape, values)| {
            (name, TensorView::new(Dtype::F32, shape.into(), bytemuck::cast_slice(values)).unwrap())
        });
        fs::write(self.path(name), safetensors::serialize(views, None).unwrap()).unwrap();
    }

    fn command(&self, arguments: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_warploom"));
        command
            .args(arguments.split(' '))
            .env("CUDA_VISIBLE_DEVICES", "")
            .env("WARPLOOM_TUNING_FILE", "t.json")
            .current_dir(&self.0);
        command
    }

    /// Standard output if it succeeds, and else standard error.
    fn run(&self, arguments: &str) -> Result<String, String> {
        let output = self.command(arguments).output().unwrap();
        let [out, error] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        assert!(matches!(output.status.code(), Some(0..=2)), "{arguments}: {}\n{error}", output.status);
        if output.status.success() { Ok(out) } else { Err(error) }
    }

    fn json(&self, arguments: &str) -> Value {
        serde_json::from_str(&self.run(&format!("{arguments} --json")).unwrap()).unwrap()
    }

    /// The shape and the elements of a bf16 GEMM's output.
    fn gemm(&self, flags: &str) -> (Vec<u64>, Vec<f32>) {
        self.output(&format!("gemm --dtype bf16 {flags}"))
    }

    fn output<T: npyz::Deserialize>(&self, arguments: &str) -> (Vec<u64>, Vec<T>) {
        self.run(&format!("run {arguments} --check --out out.npy")).unwrap();
        let file = npyz::NpyFile::new(fs::File::open(self.path("out.npy")).unwrap()).unwrap();
        (file.shape().into(), file.into_vec().unwrap())
    }

    #[track_caller]
    fn refuses(&self, arguments: &str, parts: &[&str]) {
        let error = self.run(arguments).expect_err(arguments);
        assert!(parts.iter().all(|part| error.contains(part)), "{arguments}: {error}");
    }
}

const PRODUCT: [f32; 4] = [2.5, 3.0, 7.0, 6.0];

#[test]
fn the_bias_comes_before_the_activation_and_the_residual_after() {
    let folder = Folder::new();
    folder.safetensors(
        "layer.safetensors",
        &[("fc.bias", &[2], &[-4.0, 1.0]), ("skip", &[2, 2], &[-1.0, 10.0, 20.0, 30.0])],
    );
    assert_eq!(folder.gemm("--a a.npy --b=b.npy"), (vec![2, 2], PRODUCT.into()));
    let flags =
        "--a a.npy --b b.npy --bias layer.safetensors:fc.bias --activation relu --residual layer.safetensors:skip";
    assert_eq!(folder.gemm(flags).1, [-1.0, 14.0, 23.0, 37.0]);
    assert_eq!(folder.gemm("--a b.npy --transpose-a --b a.npy --transpose-b").1, [2.5, 7.0, 3.0, 6.0]);
}

#[test]
fn files_load_in_either_order_of_axes_and_bytes() {
    let folder = Folder::new();
    let columns = [1.0f64, 4.0, 2.0, 5.0, 3.0, 6.0].map(f64::to_be_bytes).concat();
    folder.raw_npy("fortran.npy", ">f8", "True", "(2, 3)", &columns);
    assert_eq!(folder.gemm("--a fortran.npy --b b.npy").1, PRODUCT);
}

#[test]
fn without_dtype_the_first_input_decides_and_is_kept() {
    let folder = Folder::new();
    let halves = [1.0, 2.0, 3.0, 4.0, 5.0, 6.0].map(f16::from_f32);
    folder.raw_npy("half.npy", "<f2", "False", "(2, 3)", bytemuck::cast_slice(&halves));
    folder.run("run gemm --a half.npy --b b.npy --out out.safetensors:y").unwrap();
    let bytes = fs::read(folder.path("out.safetensors")).unwrap();
    let file = SafeTensors::deserialize(&bytes).unwrap();
    let out = file.tensor("y").unwrap();
    assert_eq!((out.dtype(), out.data()), (Dtype::F16, bytemuck::cast_slice(&PRODUCT.map(f16::from_f32))));
    folder.npy("fine.npy", "(1, 1)", &[1.0 + f32::EPSILON]);
    assert_eq!(folder.output::<f32>("gemm --a fine.npy --b fine.npy").1, [1.0 + 2.0 * f32::EPSILON]);
    assert_eq!(folder.output::<f32>("gemm --dtype tf32 --a fine.npy --b fine.npy").1, [1.0]);
}

#[test]
fn batch_axes_broadcast_and_empty_arrays_run() {
    let folder = Folder::new();
    folder.npy("rows.npy", "(2, 1, 1, 2)", &[1.0, 2.0, 3.0, 4.0]);
    folder.npy("columns.npy", "(3, 2, 1)", &[1.0, 0.0, 0.0, 1.0, 1.0, 1.0]);
    folder.npy("one.npy", "(1,)", &[10.0]);
    let expected = (vec![2, 3, 1, 1], vec![11.0, 12.0, 13.0, 13.0, 14.0, 17.0]);
    assert_eq!(folder.gemm("--a rows.npy --b columns.npy --residual one.npy"), expected);
    folder.npy("none.npy", "(0, 3)", &[]);
    assert_eq!(folder.gemm("--a none.npy --b b.npy"), (vec![0, 2], vec![]));
    assert_eq!(folder.gemm("--a none.npy --transpose-a --b none.npy"), (vec![3, 3], vec![0.0; 9]));
}

#[test]
fn bad_input_is_named_and_leaves_the_output_alone() {
    let folder = Folder::new();
    folder.npy("short.npy", "(2, 3)", &[1.0]);
    folder.npy("huge.npy", "(4294967296, 4294967296, 8)", &[1.0]);
    folder.raw_npy("whole.npy", "<i4", "False", "(1, 1)", &[0; 4]);
    fs::write(folder.path("header.npy"), b"\x93NUMPY\x02\x00\xff\xff\xff\xff{").unwrap();
    fs::write(folder.path("empty.npy"), b"").unwrap();
    folder.safetensors("model.safetensors", &[("h.0.weight", &[1], &[1.0]), ("h.1.weight", &[1], &[1.0])]);
    let model = fs::read(folder.path("model.safetensors")).unwrap();
    fs::write(folder.path("cut.safetensors"), &model[..model.len() - 1]).unwrap();
    fs::write(folder.path("out.npy"), b"precious").unwrap();
    let cases: [(&str, &[&str]); 14] = [
        ("--a a.npy --b a.npy", &["[2, 3]", "K is 3 in one and 2 in the other", "--transpose-b"]),
        ("--a a.npy --b b.npy --bias a.npy", &["--bias a.npy has shape [2, 3], and must have [2]"]),
        ("--a a.npy --b b.npy --residual b.npy", &["--residual b.npy has shape [3, 2], and the output has [2, 2]"]),
        ("--a short.npy --b b.npy", &["--a short.npy", "truncated", "only 4 bytes"]),
        ("--a huge.npy --b b.npy", &["--a huge.npy", "truncated"]),
        ("--a header.npy --b b.npy", &["--a header.npy", "truncated"]),
        ("--a empty.npy --b b.npy", &["--a empty.npy", "truncated"]),
        ("--a whole.npy --b b.npy", &["--a whole.npy", "<i4"]),
        ("--a a.npy --b missing.npy", &["--b missing.npy"]),
        ("--a a.npy --b cut.safetensors", &["--b cut.safetensors", "truncated"]),
        ("--a a.npy --b model.safetensors", &["holds 2 tensors", "h.0.weight"]),
        ("--a a.npy --b model.safetensors:h.1.bias", &["no tensor of that name; it has h.1.weight"]),
        ("--a a.npy --b b.csv", &["b.csv", "FILE.npy"]),
        ("--a a.npy --b b.npy --activation swish", &["swish", "--activation", "gelu-tanh"]),
    ];
    for (flags, parts) in cases {
        folder.refuses(&format!("run gemm --dtype bf16 --out out.npy {flags}"), parts);
    }
    assert_eq!(fs::read(folder.path("out.npy")).unwrap(), b"precious");
    folder.refuses("run gemm --dtype bf16 --a a.npy --b b.npy --out model.safetensors:y", &["would lose"]);
    folder.safetensors("one.safetensors", &[("weight", &[1], &[1.0])]);
    folder.refuses("run gemm --dtype bf16 --a a.npy --b b.npy --out one.safetensors:y", &["would lose"]);
    assert_eq!(fs::read(folder.path("model.safetensors")).unwrap(), model);
}

#[test]
fn unknown_devices_targets_and_configurations_are_named() {
    let folder = Folder::new();
    folder.refuses("bench gemm --device tpu", &["tpu", "gpu, gpu:N or sim"]);
    folder.refuses("bench gemm --device gpu", &["--device gpu:0"]);
    folder.refuses("bench gemm --target sm_61", &["sm_61", "sm_90a"]);
    folder.refuses("bench gemm --target sm_75", &["needs sm_80"]);
    folder.refuses("bench gemm --dtype f17", &["f17", "bf16"]);
    folder.refuses("bench gemm --config big", &["`big` is not a configuration"]);
    folder.refuses("bench gemm --m 0", &["nothing to check"]);
    folder.refuses("bench gemm --m 2000000000 --n 8000", &["memory"]);
    folder.refuses("bench gemm --m 3000000000 --n 1 --k 1", &["M is 3000000000, and the limit"]);
    folder.refuses("inspect gemm --m 18446744073709551615 --layout tn", &["and the limit"]);
    folder.refuses("inspect gemm --n 0", &["the output is empty"]);
}

#[test]
fn a_suite_is_checked_and_timed() {
    let folder = Folder::new();
    let suite = r#"[
        {"name": "small", "op": "gemm", "dtype": "f16", "m": 170, "n": 140, "k": 100, "epilogue": "bias_gelu"},
        {"name": "other", "op": "fft", "size": 8}
    ]"#;
    fs::write(folder.path("suite.json"), suite).unwrap();
    let report = folder.json("bench --suite suite.json --target sm_80");
    assert_eq!(report["device"], "CPU simulator (sm_80)");
    let [row] = &report["rows"].as_array().unwrap()[..] else { panic!("{report}") };
    assert!(row["name"] == "small" && row["config"].as_str().unwrap().contains("warps="), "{row}");
    assert!((1e-5..1e-3).contains(&row["error"].as_f64().unwrap()) && row["us"].as_f64().unwrap() > 0.0, "{row}");
    assert_eq!(row.get("speedup"), None);
    folder.refuses("bench --suite suite.json --filter other", &["skipped other", "no workload"]);
}

#[test]
fn a_mistake_in_a_suite_fails_it_and_keeps_what_was_measured() {
    let folder = Folder::new();
    let row =
        |name: &str, rest: &str| format!(r#"{{"name": "{name}", "op": "softmax", "dtype": "f32", "rows": 4, {rest}}}"#);
    fs::write(folder.path("typo.json"), format!("[{}]", row("typo", r#""colums": 8"#))).unwrap();
    folder.refuses("bench --suite typo.json", &["typo", "colums"]);
    fs::write(folder.path("late.json"), format!("[{}, {}]", row("good", r#""cols": 8"#), row("empty", r#""cols": 0"#)))
        .unwrap();
    let output = folder.command("bench --suite late.json").output().unwrap();
    assert!(output.status.code() == Some(1) && String::from_utf8_lossy(&output.stdout).contains("good"), "{output:?}");
}

#[test]
fn a_tuned_suite_is_used_and_a_damaged_file_is_reported() {
    let folder = Folder::new();
    let suite = r#"[{"name": "g", "op": "gemm", "dtype": "f16", "m": 3, "n": 16, "k": 32},
        {"name": "p", "op": "max_pool2d", "dtype": "f32", "channels": 4, "size": 6, "window": 2}]"#;
    fs::write(folder.path("suite.json"), suite).unwrap();
    fs::write(folder.path("t.json"), "{").unwrap();
    let warned = folder.command("bench --suite suite.json").output().unwrap();
    assert!(warned.status.success() && String::from_utf8_lossy(&warned.stderr).contains("t.json: it is damaged"));

    let tuned = folder.json("tune --suite suite.json");
    let mut file = fs::read_to_string(folder.path("t.json")).unwrap();
    // No model picks these.
    let odd = ["32x16x16,stages=5,band=3,warps=2x1", "threads=96,channels=2"];
    for (saved, odd) in tuned["saved"].as_array().unwrap().iter().zip(odd) {
        assert!(saved["us"].as_f64() <= saved["default_us"].as_f64(), "{saved}");
        file = file.replace(saved["config"].as_str().unwrap(), odd);
    }
    fs::write(folder.path("t.json"), file).unwrap();
    let rows = &folder.json("bench --suite suite.json")["rows"];
    assert_eq!([&rows[0]["config"], &rows[1]["config"]], odd);
}

#[test]
fn each_row_operator_is_checked_and_timed() {
    let folder = Folder::new();
    for operator in ["softmax", "layer-norm", "rms-norm", "row-sum", "transpose", "copy"] {
        let report = folder.json(&format!("bench {operator} --rows 33 --cols 601 --check"));
        assert!(
            report["rows"][0]["error"].as_f64().unwrap() < 4e-3 && report["rows"][0]["gb_s"].as_f64().unwrap() > 0.0,
            "{report}"
        );
        assert!(folder.run(&format!("inspect {operator} --emit ptx")).unwrap().contains("ld.global.v4"), "{operator}");
    }
}

#[test]
fn softmax_norms_and_reductions_run_on_files() {
    let folder = Folder::new();
    folder.npy("x.npy", "(2, 2)", &[3.0, 3.0, f32::NEG_INFINITY, 5.0]);
    assert_eq!(folder.output("softmax --x x.npy"), (vec![2, 2], vec![0.5f32, 0.5, 0.0, 1.0]));
    assert_eq!(folder.output::<f32>("softmax --x x.npy --axis -2").1[2], 0.0);
    folder.npy("y.npy", "(2, 2)", &[1.0, 3.0, -4.0, 4.0]);
    folder.npy("w.npy", "(2,)", &[2.0, 3.0]);
    assert_eq!(
        folder.output::<f32>("layer-norm --x y.npy --weight w.npy --bias w.npy --eps 0").1,
        [0.0, 6.0, 0.0, 6.0]
    );
    assert_eq!(folder.output::<f64>("rms-norm --x y.npy --weight w.npy --eps=0 --dtype f64").1[2..], [-2.0, 3.0]);
    assert_eq!(folder.output("reduce --x a.npy --kind sum --axes -1,0"), (vec![], vec![21.0f32]));
    assert_eq!(folder.output("reduce --x b.npy --kind argmax --axes 0"), (vec![2], vec![0i64, 1]));
    folder.npy("nan.npy", "(3,)", &[1.0, f32::NAN, 2.0]);
    assert_eq!(folder.output::<f32>("reduce --x nan.npy --kind mean --axes 0 --ignore-nan").1, [1.5]);
    folder.refuses("run softmax --x a.npy --axis 2 --out o.npy", &["--axis: there is no axis 2", "[2, 3]"]);
    folder.refuses(
        "run layer-norm --x a.npy --weight w.npy --out o.npy",
        &["--weight w.npy has shape [2], and must have [3]"],
    );
    folder.refuses("run reduce --x a.npy --kind max --axes 1,-1 --out o.npy", &["twice"]);
}

#[test]
fn attention_runs_on_files() {
    let folder = Folder::new();
    folder.npy("q.npy", "(1, 2, 1, 1)", &[0.0; 2]);
    folder.npy("v.npy", "(1, 3, 1, 1)", &[2.0, 4.0, 9.0]);
    let run =
        |flags: &str| folder.output::<f32>(&format!("attention --q q.npy --k v.npy --v v.npy --dtype bf16 {flags}"));
    assert_eq!(run("--scale -1"), (vec![1, 2, 1, 1], vec![5.0, 5.0]));
    assert_eq!(run("--causal top-left").1, [2.0, 3.0]);
    assert_eq!(run("--causal bottom-right --window 1,5").1, [3.0, 6.5]);
    assert_eq!(run("--window=0,-1").1, [6.5, 9.0]);
    folder.refuses("run attention --q a.npy --k v.npy --v v.npy --out o.npy", &["--q a.npy", "[2, 3]"]);
    folder.refuses("run attention --q q.npy --k v.npy --v q.npy --out o.npy --dtype f16", &["the shape of v"]);
}

#[test]
fn attention_is_checked_and_timed() {
    let (folder, sizes) = (Folder::new(), "attention --heads 2 --kv-heads 1 --q-len 40 --kv-len 48 --head-dim 64");
    for (flags, rows) in [("--causal", 1), ("--page 16 --fp8-cache", 1), ("--direction backward", 2)] {
        let report = folder.json(&format!("bench {sizes} {flags}"));
        let errors = report["rows"].as_array().unwrap().iter().map(|row| row["error"].as_f64().unwrap());
        assert_eq!(errors.filter(|error| (1e-4..4e-3).contains(error)).count(), rows, "{report}");
    }
    assert!(folder.run("inspect attention --batch 16 --emit ptx").unwrap().contains("wgmma.mma_async"));
    folder.refuses(&format!("bench {sizes} --page 32"), &["not whole pages of 32"]);
}

#[test]
fn a_tuned_attention_is_used_for_like_sizes() {
    let folder = Folder::new();
    let report = |arguments: &str| folder.json(&format!("{arguments} --head-dim 16 --q-len 1 --target sm_89"));
    let saved = report("tune attention --kv-len 100")["saved"][0]["config"].clone();
    // No model picks this one.
    let (file, odd) = (fs::read_to_string(folder.path("t.json")).unwrap(), "16x48,stages=5,band=3,warps=1x3,splits=2");
    fs::write(folder.path("t.json"), file.replace(saved.as_str().unwrap(), odd)).unwrap();
    assert_eq!(report("bench attention --kv-len 120")["rows"][0]["config"], odd);
    assert_ne!(report("bench attention --kv-len 130")["rows"][0]["config"], odd);
}

#[test]
fn images_are_convolved_and_pooled() {
    let folder = Folder::new();
    folder.npy("x.npy", "(1, 2, 4)", &[1.0, 2.0, 3.0, 4.0, 0.0, f32::NAN, 5.0, 1.0]);
    folder.npy("line.npy", "(1, 4, 1)", &[1.0, 2.0, 3.0, 4.0]);
    folder.npy("w.npy", "(2, 2, 1)", &[1.0, 10.0, -1.0, 0.0]);
    folder.npy("bias.npy", "(2,)", &[0.5, 1.0]);
    let conv = "conv --x line.npy --weight w.npy --channels-last --bias bias.npy --activation relu";
    let moved = format!("{conv} --stride 2 --padding 1 --padding-after=0");
    assert_eq!(folder.output::<f32>(&moved), (vec![1, 2, 2], vec![10.5, 1.0, 32.5, 0.0]));
    let pool = "pool --x x.npy --kind max --window 2 --ignore-nan";
    assert_eq!(folder.output::<f32>(pool), (vec![1, 2, 2], vec![2.0, 4.0, 0.0, 5.0]));
    let average = "pool --x line.npy --channels-last --kind avg --window 2 --padding 1";
    assert_eq!(folder.output::<f32>(average), (vec![1, 3, 1], vec![0.5, 2.5, 2.0]));

    folder.refuses(&format!("run {conv} --stride 0 --out out.npy"), &["the stride is [0]"]);
    folder.refuses(&format!("run {conv} --groups 3 --out out.npy"), &["1 input channels", "3 groups"]);
    folder.refuses("run conv --x a.npy --weight w.npy --out out.npy", &["--x a.npy", "3 to 5 axes"]);
    folder.refuses("run pool --x x.npy --kind max --window 5 --out out.npy", &["spans [5]", "[4]"]);
}

#[test]
fn convolutions_are_checked_timed_and_tuned() {
    let folder = Folder::new();
    let sizes = "conv --batch 2 --size 6 --in-channels 4 --out-channels 8 --stride 2 --padding 1";
    for flags in ["forward --dtype i8", "data --groups 2", "weight --channels-first --axes 3"] {
        let row = &folder.json(&format!("bench {sizes} --direction {flags}"))["rows"][0];
        assert!(row["error"].as_f64().unwrap() < 5e-3, "{row}");
    }
    assert_eq!(folder.json("bench pool --size 9 --window 3 --padding 1")["rows"][0]["error"], 0.0);
    assert!(folder.run("inspect conv --emit ptx").unwrap().contains(".im2col"));

    let report = |verb: &str| folder.json(&format!("{verb} {sizes} --groups 4"));
    let saved = report("tune")["saved"][0]["config"].clone();
    let file = fs::read_to_string(folder.path("t.json")).unwrap();
    fs::write(folder.path("t.json"), file.replace(saved.as_str().unwrap(), "direct=1x2")).unwrap();
    assert_eq!(report("bench")["rows"][0]["config"], "direct=1x2");
}

#[test]
fn kernels_print_for_any_target() {
    let folder = Folder::new();
    let ptx =
        |target| folder.run(&format!("inspect gemm --m 4096 --n 4096 --k 4096 --emit ptx --target {target}")).unwrap();
    assert!(["wgmma.mma_async", "multicast::cluster", "setmaxnreg"].iter().all(|part| ptx("sm_90a").contains(part)));
    assert!([".version 7.0", "mma.sync", "cp.async.cg", "ldmatrix"].iter().all(|part| ptx("sm_80").contains(part)));
    assert!(folder.run("inspect gemm --emit ir").unwrap().contains("tma_load"));
    let layout = folder.run("inspect gemm --emit layout --config 32x64x32,stages=3,band=8,warps=2x2").unwrap();
    assert!(layout.starts_with("<svg") && layout.contains("32×64") && layout.contains(">127<"), "{layout}");
}

#[test]
fn the_doctor_succeeds_with_no_gpu() {
    let folder = Folder::new();
    assert!(folder.run("doctor").unwrap().contains("GPUs: none"));
    let report = folder.json("doctor");
    assert!(report["libraries"].as_array().unwrap().iter().any(|library| library["name"] == "cuBLASLt"), "{report}");
}
