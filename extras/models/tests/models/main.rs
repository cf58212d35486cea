//! Tiny models with seeded weights, on the simulator with its checks on, against the same in plain
//! `f64`, or against Transformers.

mod llama;
mod resnet;
mod transformers;

use warploom_models::Weights;

const WEIGHTS: &Weights = &Weights::Seeded(7);

fn parameter(name: &str, shape: &[usize]) -> Vec<f64> {
    WEIGHTS
        .get(name, shape)
        .unwrap()
        .into_iter()
        .map(f64::from)
        .collect()
}

/// `bf16` has 8 bits, and a model rounds to it a few dozen times.
#[track_caller]
fn assert_close(got: impl IntoIterator<Item = impl Into<f64>>, expected: &[f64]) {
    let got = Vec::from_iter(got.into_iter().map(Into::into));
    assert_eq!(got.len(), expected.len());
    let wrong: f64 = got
        .iter()
        .zip(expected)
        .map(|(got, expected)| (got - expected).powi(2))
        .sum();
    let error = (wrong / expected.iter().map(|value| value * value).sum::<f64>()).sqrt();
    assert!(error < 0.02, "the relative error is {error}");
}

#[test]
fn a_wrong_file_of_weights_is_named() {
    let tensor = safetensors::tensor::TensorView::new(
        safetensors::Dtype::BF16,
        vec![2],
        &[0x80, 0x3f, 0, 0xc0],
    );
    let weights =
        Weights::File(safetensors::serialize([("bert.a", tensor.unwrap())], None).unwrap());
    assert_eq!(weights.get("a", &[2]).unwrap(), [1.0, -2.0]);
    let error = |weights: &Weights, name, shape: &[usize]| {
        weights.get(name, shape).unwrap_err().to_string()
    };
    assert_eq!(
        error(&weights, "a", &[1, 2]),
        "`a` has shape [2], and the model needs [1, 2]"
    );
    assert_eq!(error(&weights, "b", &[2]), "the weights have no `b`");
    assert_eq!(
        error(&Weights::File(b"<html>".into()), "a", &[2]),
        "the weights are not a .safetensors file"
    );
}
