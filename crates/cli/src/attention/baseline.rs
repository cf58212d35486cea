//! cuDNN at its best: the fastest of its algorithms, those that add in any order or round partial sums included.

use anyhow::{Context, Result};
use warploom::libs::cudnn::{self, Cudnn, Operand, Options};
use warploom::prelude::{Half, Tensor};

use super::Workload;
use super::data::{Answers, Set};
use super::workload::Direction;
use crate::bench::{Contestant, Timer};

/// How many of its suggestions are tried.
const ALGORITHMS: usize = 8;

pub(super) struct Baseline {
    pub name: String,
    pub finalists: Vec<Contestant>,
    /// The least of the finalists'.
    pub error: f64,
}

fn operands<T: Half + warploom::libs::Float>(set: &mut Set<T, T>, direction: Direction) -> Option<Vec<Operand<'_>>> {
    let Set { inputs, out, log_sum_exp, d_out, gradients } = set;
    let mut operands = vec![inputs.q.buffer()?.into(), inputs.k.buffer()?.into(), inputs.v.buffer()?.into()];
    if direction == Direction::Forward {
        operands.push(out.buffer_mut()?.into());
        return Some(operands);
    }
    operands.extend([out.buffer()?.into(), d_out.buffer()?.into(), log_sum_exp.buffer()?.into()]);
    operands.extend(gradients.iter_mut().filter_map(Tensor::buffer_mut).map(Operand::from));
    Some(operands)
}

/// `None` on the simulator, where cuDNN is missing, and for what it cannot do.
pub(super) fn prepare<T: Half + warploom::libs::Float>(
    workload: &Workload,
    timer: &Timer,
    sets: &mut [Set<T, T>],
    answers: &Answers,
) -> Result<Option<Baseline>> {
    let Some(cuda) = timer.stream.cuda() else { return Ok(None) };
    let Ok(version) = Cudnn::version() else {
        eprintln!("there is no baseline, as cuDNN is missing; `warploom doctor` says why");
        return Ok(None);
    };
    let &Workload { batch, heads, kv_heads, q_len, kv_len, head_dim, causal, direction, .. } = workload;
    let options = Options {
        nondeterministic: true,
        rounded_partial_sums: true,
        max_algorithms: ALGORITHMS,
        ..Options::default()
    };
    let plain = cudnn::Attention::new(batch, heads, q_len, head_dim);
    let problem = cudnn::Attention { kv_heads, keys: kv_len, causal, token_major: true, options, ..plain };
    let graph = if direction == Direction::Forward { problem.forward::<T>(false) } else { problem.backward::<T>() };
    let mut plan = match graph.and_then(|graph| Cudnn::new(cuda.context())?.plan(cuda, &graph)) {
        Ok(plan) => plan,
        Err(error) => {
            eprintln!("{} has no baseline: {error}", workload.name);
            return Ok(None);
        }
    };

    let mut suggestions = Vec::new();
    for algorithm in 0..plan.algorithm_count() {
        plan.select_algorithm(algorithm)?;
        let run = |set: &mut Set<T, T>| {
            Ok(plan.run(cuda, &operands(set, direction).context("the tensors are not on a GPU")?)?)
        };
        run(&mut sets[0])?;
        suggestions.push(timer.capture(sets, run)?);
    }
    let (finalists, answers, mut error) = (timer.finalists(suggestions)?, answers.loosened(), f64::INFINITY);
    for finalist in &finalists {
        error = error.min(answers.check(timer, finalist, &mut sets[0]).context("cuDNN")?);
    }
    Ok(Some(Baseline { name: format!("cuDNN {version}"), finalists, error }))
}
