//! cuBLASLt at its best: the fastest of its suggestions, with a large workspace and its own fused epilogue.
//!
//! For quantised weights it multiplies plain ones of the same shape. For SwiGLU a kernel of ours applies the gate after it.

use anyhow::{Context, Result};
use warploom::libs::cublaslt::{self, CublasLt, Problem};
use warploom::ops::elementwise::Map;
use warploom::prelude::*;

use super::Workload;
use super::data::{Inputs, Set};
use super::workload::Dtype;
use crate::bench::{Contestant, Samples, Timer};

pub(super) struct Baseline {
    pub name: String,
    pub finalists: Vec<Contestant>,
}

/// A type that cuBLASLt knows too.
pub(super) trait Baselined: Element {
    /// `None` on the simulator, where cuBLASLt is missing, and for what it cannot do. `samples` are the workload's.
    fn baseline(workload: &Workload, timer: &Timer, samples: &Samples) -> Result<Option<Baseline>>;
}

macro_rules! types {
    ($($factor:ty),*) => {$(
        impl Baselined for $factor {
            fn baseline(workload: &Workload, timer: &Timer, samples: &Samples) -> Result<Option<Baseline>> {
                problem::<Self>(workload).map_or(Ok(None), |problem| prepare::<Self, <Self as Factor>::Product>(workload, &problem, timer, samples))
            }
        }
    )*};
}

types!(bf16, f16, f32, f64, e4m3, e5m2, i8);

fn problem<T>(workload: &Workload) -> Option<Problem> {
    let (&Workload { n, k, dtype, .. }, ending, transposed) = (workload, workload.ending(), workload.transposed());
    let activation = match ending.activation {
        Activation::Identity => cublaslt::Activation::None,
        Activation::Relu if dtype != Dtype::F64 => cublaslt::Activation::Relu,
        Activation::GeluTanh if dtype != Dtype::F64 => cublaslt::Activation::GeluTanh,
        _ => return None,
    };
    let suits_bytes = transposed == [false, true] && n.is_multiple_of(16) && k.is_multiple_of(16);
    let is_known = !matches!(dtype, Dtype::Tf32 | Dtype::E5m2) && (size_of::<T>() > 1 || suits_bytes);
    (is_known && k > 0 && workload.m.groups().is_none()).then(|| Problem {
        transpose_a: transposed[0],
        transpose_b: transposed[1],
        bias: ending.bias,
        activation,
        beta: if ending.residual { 1.0 } else { 0.0 },
        rounded_partial_sums: true,
        ..Problem::new(workload.m.total(), n, k)
    })
}

fn prepare<T: Element + cublaslt::Element, O: Element + cublaslt::Element>(
    workload: &Workload,
    problem: &Problem,
    timer: &Timer,
    samples: &Samples,
) -> Result<Option<Baseline>> {
    let (Timer { device, stream, .. }, is_gated) = (timer, workload.is_gated());
    let Some(cuda) = stream.cuda() else { return Ok(None) };
    let Ok(version) = CublasLt::version() else {
        eprintln!("there is no baseline, as cuBLASLt is missing; `warploom doctor` says why");
        return Ok(None);
    };
    let mut plain = workload.clone();
    let is_quantized = plain.weights.take().is_some();
    let inputs = Inputs::<T, T, O>::new(&plain);
    let (mut sets, samples) =
        (inputs.sets(timer)?, if is_quantized { inputs.samples().loosened() } else { samples.loosened() });
    let mut matmul = CublasLt::new(cuda.context())?.mixed_matmul::<T, T, O>(cuda, problem)?;
    let gate =
        Map::new(device, |(gate, up): (Val<O>, Val<O>)| (gate.cast::<f32>().silu() * up.cast::<f32>()).cast::<O>());
    let mut halves = stream.alloc::<O, 2>([problem.m * usize::from(is_gated), problem.n])?;

    let mut suggestions = Vec::new();
    for algorithm in 0..matmul.algorithm_count() {
        matmul.select_algorithm(algorithm)?;
        let mut run = |set: &mut Set<T, T, O>| {
            let out = if is_gated { halves.buffer_mut() } else { set.out.buffer_mut() };
            let buffers = (set.a.buffer(), set.b.buffer(), set.bias.buffer(), set.residual.buffer(), out);
            let (Some(a), Some(b), Some(bias), Some(residual), Some(out)) = buffers else {
                anyhow::bail!("the tensors are not on a GPU")
            };
            let inputs =
                if problem.bias { cublaslt::Inputs::new(a, b).bias(bias) } else { cublaslt::Inputs::new(a, b) };
            matmul.run(cuda, if problem.beta == 0.0 { inputs } else { inputs.c(residual) }, out)?;
            if is_gated {
                let half = problem.n / 2;
                gate.run(stream, (halves.view().slice(1, ..half)?, halves.view().slice(1, half..)?), &mut set.out)?;
            }
            Ok(())
        };
        run(&mut sets[0])?;
        suggestions.push(timer.capture(&mut sets, run)?);
    }
    let finalists = timer.finalists(suggestions)?;
    for finalist in &finalists {
        samples.check(timer, finalist, &mut sets[0].out).context("cuBLASLt")?;
    }
    let remark = if is_gated {
        " and a gate"
    } else if is_quantized {
        ", not quantised"
    } else {
        ""
    };
    Ok(Some(Baseline { name: format!("cuBLASLt {version}{remark}"), finalists }))
}
