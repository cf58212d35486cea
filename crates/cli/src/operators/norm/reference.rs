//! What a benchmark of a norm should give. It always has a weight.

use warploom::ops::check::Expected;

use super::{Kind, Norm};
use crate::bench::{Samples, Values, near};
use crate::shape::{self, Lines};

/// The channels whose weight's and bias's gradients are compared: each is a sum over the whole
/// batch.
const CHANNELS_CHECKED: usize = 64;

/// A line's `x̂` is `(x − mean) · scale`.
#[derive(Clone, Copy)]
struct Statistics {
    mean: f64,
    scale: f64,
}

impl Statistics {
    fn normalize(self, x: f64) -> f64 {
        (x - self.mean) * self.scale
    }

    /// The size of the numbers whose roundings `x̂` has. The mean is of values near 1.
    fn size(self, kind: Kind, x: f64) -> f64 {
        self.normalize(x).abs() + if kind == Kind::Rms { 0.0 } else { 1.0 }
    }
}

impl Norm {
    /// The elements that share a mean.
    pub(super) fn lines(&self) -> Lines {
        let shape = &self.shape;
        let axis = self.channel_axis;
        let all_but = |shape: &[usize], outer: &[usize]| {
            Lines::new(
                shape,
                &Vec::from_iter((0..shape.len()).filter(|axis| !outer.contains(axis))),
            )
        };
        match self.kind {
            Kind::Layer | Kind::Rms => Lines::new(shape, &[axis]),
            Kind::Batch => all_but(shape, &[axis]),
            Kind::Group(groups) => all_but(
                &[
                    &shape[..axis],
                    &[groups, shape[axis] / groups],
                    &shape[axis + 1..],
                ]
                .concat(),
                &[0, axis],
            ),
        }
    }

    /// From an element's index to its channel.
    fn channel_of(&self) -> impl Fn(usize) -> usize {
        let stride = shape::strides(&self.shape)[self.channel_axis];
        let channels = self.channels();
        move |index| index / stride % channels
    }

    fn statistics(&self, x: &[f64]) -> Statistics {
        let count = x.len() as f64;
        let mean = if self.kind == Kind::Rms {
            0.0
        } else {
            x.iter().sum::<f64>() / count
        };
        let variance = x.iter().map(|x| (x - mean).powi(2)).sum::<f64>() / count;
        Statistics {
            mean,
            scale: (variance + self.eps).sqrt().recip(),
        }
    }
}

pub fn forward(norm: &Norm, inputs: &[Values]) -> Samples {
    let lines = &norm.lines();
    let channel_of = norm.channel_of();
    Samples::of_lines(lines, &|line| {
        let x = inputs[0].line(lines, line);
        let statistics = match inputs {
            [.., mean, variance] if norm.has_statistics => Statistics {
                mean: mean.at(line),
                scale: (variance.at(line) + norm.eps).sqrt().recip(),
            },
            _ => norm.statistics(&x),
        };
        let element = |(index, x): (usize, f64)| {
            let channel = channel_of(index);
            let weight = inputs[1].at(channel);
            let bias = if norm.has_bias {
                inputs[2].at(channel)
            } else {
                0.0
            };
            near(
                statistics.normalize(x) * weight + bias,
                statistics.size(norm.kind, x) * weight.abs() + bias.abs(),
            )
        };
        lines.indices(line).zip(x).map(element).collect()
    })
}

/// The gradients of `x`, of the weight, and perhaps of the bias.
pub fn backward(norm: &Norm, inputs: &[Values]) -> Vec<Samples> {
    let [x, weight, dy] = inputs else {
        unreachable!("the backward pass has three inputs")
    };
    let lines = &norm.lines();
    let channel_of = norm.channel_of();
    let statistics =
        crate::parallel::map(lines.count(), &|line| norm.statistics(&x.line(lines, line)));

    let dx = Samples::of_lines(lines, &|line| {
        let statistics = statistics[line];
        // Each element's x, and the gradient of its x̂.
        let pairs = Vec::from_iter(
            lines
                .indices(line)
                .map(|at| (x.at(at), dy.at(at) * weight.at(channel_of(at)))),
        );
        let mean = |term: &dyn Fn(f64, f64) -> f64| {
            pairs.iter().map(|&(x, g)| term(x, g)).sum::<f64>() / pairs.len() as f64
        };
        let shift = if norm.kind == Kind::Rms {
            0.0
        } else {
            mean(&|_, g| g)
        };
        let slope = mean(&|x, g| g * statistics.normalize(x));
        let size = mean(&|x, g| g.abs() * (1.0 + statistics.size(norm.kind, x)));
        let element = |&(x, g): &(f64, f64)| {
            let size = g.abs() + size * (1.0 + statistics.size(norm.kind, x));
            near(
                statistics.scale * (g - shift - statistics.normalize(x) * slope),
                statistics.scale * size,
            )
        };
        pairs.iter().map(element).collect()
    });

    let others = Vec::from_iter((0..norm.shape.len()).filter(|&axis| axis != norm.channel_axis));
    let channels = Lines::new(&norm.shape, &others);
    let summed = |term: &(dyn Fn(usize) -> [f64; 2] + Sync)| {
        Samples::up_to(
            CHANNELS_CHECKED,
            &[norm.channels()],
            &|channel| -> Expected {
                let [sum, size] = channels
                    .indices(channel)
                    .map(term)
                    .fold([0.0; 2], |a, b| [a[0] + b[0], a[1] + b[1]]);
                near(sum, size)
            },
        )
    };
    let d_weight = summed(&|at| {
        let statistics = statistics[lines.containing(at)];
        let x = x.at(at);
        let dy = dy.at(at);
        [
            dy * statistics.normalize(x),
            dy.abs() * statistics.size(norm.kind, x),
        ]
    });
    let d_bias = norm
        .has_bias
        .then(|| summed(&|at| [dy.at(at), dy.at(at).abs()]));
    [dx, d_weight].into_iter().chain(d_bias).collect()
}
