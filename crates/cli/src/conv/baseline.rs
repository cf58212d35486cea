//! cuDNN at its best: the fastest of its suggestions, with a large workspace, and free to be nondeterministic.

use anyhow::{Context, Result};
use warploom::libs::cudnn::{Convolution, Cudnn, Layout, Options, Window};
use warploom::libs::{Float, operands};
use warploom::ops::Channels;
use warploom::ops::conv::Pass;
use warploom::prelude::Element;

use super::Workload;
use super::bench::{Data, Set};
use crate::bench::{Contestant, Timer};

const SUGGESTIONS: usize = 16;

pub(super) struct Baseline {
    pub name: String,
    pub finalists: Vec<Contestant>,
}

/// `None` on the simulator, and where cuDNN is missing.
pub(super) fn prepare<T: Element + Float>(
    workload: &Workload,
    timer: &Timer,
    data: &mut Data<T, T>,
) -> Result<Option<Baseline>> {
    let Some(cuda) = timer.stream.cuda() else { return Ok(None) };
    let Ok(version) = Cudnn::version() else {
        eprintln!("there is no baseline, as cuDNN is missing; `warploom doctor` says why");
        return Ok(None);
    };
    // cuDNN has the channels first whatever the strides, and at least two spatial axes.
    let shape = workload.shape();
    let (order, is_line) = (shape.channels, shape.image.len() == 1);
    let [x, w, _] = warploom::ops::conv::Shape { channels: Channels::First, ..shape.clone() }
        .tensors(Pass::Forward, workload.batch())?;
    let layout = |mut extents: Vec<usize>| {
        if is_line {
            extents.insert(2, 1);
        }
        if order == Channels::First { Layout::row_major(&extents) } else { Layout::channels_last(&extents) }
    };
    let each = |value, neutral| if is_line { vec![neutral, value] } else { vec![value; shape.image.len()] };
    let window = Window {
        strides: each(workload.stride, 1),
        padding: each(workload.padding, 0),
        dilation: each(workload.dilation, 1),
    };
    let options = Options {
        nondeterministic: true,
        rounded_partial_sums: true,
        max_algorithms: SUGGESTIONS,
        ..Options::default()
    };
    let conv = Convolution { input: layout(x)?, filter: layout(w)?, window, options };
    let graph = match workload.pass() {
        Pass::Forward => conv.forward::<T>(),
        Pass::Data => conv.backward_data::<T>(),
        Pass::Weight => conv.backward_filter::<T>(),
    };
    let mut plan = Cudnn::new(cuda.context())?.plan(cuda, &graph?)?;

    let mut suggestions = Vec::new();
    for algorithm in 0..plan.algorithm_count() {
        plan.select_algorithm(algorithm)?;
        let run = |set: &mut Set<T, T>| {
            let (Some(a), Some(b), Some(out)) = (set.a.buffer(), set.b.buffer(), set.out.buffer_mut()) else {
                anyhow::bail!("the tensors are not on a GPU")
            };
            Ok(plan.run(cuda, operands![a, b, out])?)
        };
        run(&mut data.sets[0])?;
        suggestions.push(timer.capture(&mut data.sets, run)?);
    }
    let (finalists, samples) = (timer.finalists(suggestions)?, data.samples.loosened());
    for finalist in &finalists {
        samples.check(timer, finalist, &mut data.sets[0].out).context("cuDNN")?;
    }
    Ok(Some(Baseline { name: format!("cuDNN {version}"), finalists }))
}
