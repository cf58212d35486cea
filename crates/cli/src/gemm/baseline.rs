//! cuBLASLt at its best: the fastest of its suggestions, with a large workspace and its own fused epilogue.

use anyhow::{Context, Result};
use warploom::libs::cublaslt::{self, CublasLt, Inputs, Problem};
use warploom::prelude::{Activation, Half, Stream};

use super::Workload;
use super::bench::{Data, Set};
use crate::bench::{Contestant, Timer};

pub(super) struct Baseline {
    pub name: String,
    pub finalists: Vec<Contestant>,
}

/// `None` on the simulator, where cuBLASLt is missing, and for what it cannot do.
pub(super) fn prepare<T: Half + cublaslt::Element>(
    workload: &Workload,
    stream: &Stream,
    timer: &Timer,
    data: &mut Data<T>,
) -> Result<Option<Baseline>> {
    let (fusion, [transpose_a, transpose_b]) = (workload.fusion(), workload.transposed());
    let activation = match fusion.activation {
        Activation::Identity => cublaslt::Activation::None,
        Activation::Relu => cublaslt::Activation::Relu,
        Activation::GeluTanh => cublaslt::Activation::GeluTanh,
        Activation::Gelu | Activation::Silu => return Ok(None),
    };
    let (Some(cuda), 1..) = (stream.cuda(), workload.k) else { return Ok(None) };
    let Ok(version) = CublasLt::version() else {
        eprintln!("there is no baseline, as cuBLASLt is missing; `warploom doctor` says why");
        return Ok(None);
    };
    let problem = Problem {
        transpose_a,
        transpose_b,
        bias: fusion.bias,
        activation,
        beta: if fusion.residual { 1.0 } else { 0.0 },
        rounded_partial_sums: true,
        ..Problem::new(workload.m, workload.n, workload.k)
    };
    let mut matmul = CublasLt::new(cuda.context())?.matmul::<T>(cuda, &problem)?;

    let mut suggestions = Vec::new();
    for algorithm in 0..matmul.algorithm_count() {
        matmul.select_algorithm(algorithm)?;
        let run = |set: &mut Set<T>| {
            let buffers =
                (set.a.buffer(), set.b.buffer(), set.bias.buffer(), set.residual.buffer(), set.out.buffer_mut());
            let (Some(a), Some(b), Some(bias), Some(residual), Some(out)) = buffers else {
                anyhow::bail!("the tensors are not on a GPU")
            };
            let inputs = if fusion.bias { Inputs::new(a, b).bias(bias) } else { Inputs::new(a, b) };
            Ok(matmul.run(cuda, if fusion.residual { inputs.c(residual) } else { inputs }, out)?)
        };
        run(&mut data.sets[0])?;
        suggestions.push(timer.capture(&mut data.sets, run)?);
    }
    let (finalists, samples) = (timer.finalists(suggestions)?, data.samples.loosened());
    for finalist in &finalists {
        samples.check(timer, finalist, &mut data.sets[0].out).context("cuBLASLt")?;
    }
    Ok(Some(Baseline { name: format!("cuBLASLt {version}"), finalists }))
}
