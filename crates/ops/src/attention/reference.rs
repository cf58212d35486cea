//! Attention in plain `f64`, a row at a time, for checking.

use warploom_runtime::lang::Float;

use super::{Align, Mask};
use crate::check::Expected;
use crate::elementwise::RopeStyle;

/// What `f32` arithmetic may lose of each term of a sum.
const ARITHMETIC: f64 = 1.0 / 65536.0;

/// The values that each token has in one head.
pub type Rows<'a> = &'a dyn Fn(usize) -> Vec<f64>;

/// One head of the queries of one sequence.
#[derive(Clone, Copy)]
pub struct Reference<'a> {
    /// The queries, the keys and the values.
    pub tensors: [Rows<'a>; 3],
    /// How many queries there are, and how many keys.
    pub lengths: [usize; 2],
    /// The size of a head of the keys, and of the values.
    pub sizes: [usize; 2],
    /// What the products are multiplied by.
    pub scale: f64,
    /// Which keys each query sees.
    pub mask: Mask,
    /// The score for a scaled product, at a query and a key, and its derivative. One of −∞ is
    /// hidden.
    pub change: &'a dyn Fn(f64, [usize; 2]) -> [f64; 2],
    /// What dropout multiplies the probability at a query and a key by.
    pub dropout: &'a dyn Fn([usize; 2]) -> f64,
    /// The sink, or −∞.
    pub sink: f64,
}

/// What the backward pass is given for a head, by query.
#[derive(Clone, Copy)]
pub struct Given<'a> {
    /// The output.
    pub out: Rows<'a>,
    /// Its gradient.
    pub d_out: Rows<'a>,
    /// The log-sum-exp.
    pub log_sum_exp: &'a dyn Fn(usize) -> f64,
}

/// A weighted sum of rows, whose weights an operator rounds to `T`.
#[derive(Clone, Debug)]
pub struct Sum {
    /// For each column: the sum, the sum of the squares of its roundings, and what arithmetic may
    /// lose.
    columns: Vec<[f64; 3]>,
    /// The relative error of a rounding, and the least weight for which that holds.
    precision: [f64; 2],
}

impl Sum {
    /// Zeros. For `e4m3`, the largest weight of a softmax is taken to be scaled up to 256.
    pub fn new<T: Float>(size: usize) -> Self {
        let [one, least] = [T::nearest(1.0).to_constant().bits() + 1, 1]
            .map(|bits| T::from_raw_bits(bits).widen());
        let upscale = if size_of::<T>() == 1 { 256.0 } else { 1.0 };
        Self {
            columns: vec![[0.0; 3]; size],
            precision: [(one - 1.0) / 2.0, least / (one - 1.0) / upscale],
        }
    }

    /// Adds a row, whose weight was worked out from terms as large as `magnitude`.
    fn add(&mut self, weight: f64, magnitude: f64, row: &[f64]) {
        let rounding = self.precision[0] * weight.abs().max(self.precision[1]);
        let loss = ARITHMETIC * magnitude;
        for (column, &value) in self.columns.iter_mut().zip(row) {
            column[0] += weight * value;
            column[1] += rounding * value * rounding * value;
            column[2] += loss * value.abs();
        }
    }

    /// Its elements. Roundings are taken to be independent, and allowed about seven standard
    /// deviations.
    pub fn expected(&self) -> Vec<Expected> {
        self.columns
            .iter()
            .map(|&[value, squares, loss]| Expected {
                value,
                slack: 4.0 * squares.sqrt() + loss,
            })
            .collect()
    }
}

fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).fold(0.0, |sum, (a, b)| sum + a * b)
}

impl<'a> Reference<'a> {
    /// Plain attention, with a scale of `1 / √size`.
    pub fn new(tensors: [Rows<'a>; 3], lengths: [usize; 2], sizes: [usize; 2], mask: Mask) -> Self {
        let scale = (sizes[0] as f64).powf(-0.5);
        Self {
            tensors,
            lengths,
            sizes,
            scale,
            mask,
            change: &|score, _| [score, 1.0],
            dropout: &|_| 1.0,
            sink: f64::NEG_INFINITY,
        }
    }

    /// The score and its derivative, unless it is hidden.
    fn score(
        &self,
        at @ [query, key]: [usize; 2],
        product: impl FnOnce() -> f64,
    ) -> Option<[f64; 2]> {
        let [queries, keys] = if self.mask.align == Align::TopLeft {
            [0; 2]
        } else {
            self.lengths
        };
        // Both are raised by the count of queries, so that neither is negative.
        let level = query + keys;
        let key = key + queries;
        let is_seen = self
            .mask
            .left
            .is_none_or(|left| level.saturating_sub(key) <= left)
            && self
                .mask
                .right
                .is_none_or(|right| key.saturating_sub(level) <= right);
        is_seen
            .then(|| (self.change)(self.scale * product(), at))
            .filter(|&[score, _]| score != f64::NEG_INFINITY)
    }

    /// A query's output, and its log-sum-exp.
    pub fn output<T: Float>(&self, query: usize) -> (Sum, f64) {
        let [q, k, v] = self.tensors;
        let mut sum = Sum::new::<T>(self.sizes[1]);
        let q = q(query);
        let scored = |key| Some((key, self.score([query, key], || dot(&q, &k(key)))?[0]));
        let scores = Vec::from_iter((0..self.lengths[1]).filter_map(scored));
        let all = || scores.iter().map(|&(_, score)| score).chain([self.sink]);
        let highest = all().fold(f64::MIN, f64::max);
        let total: f64 = all().map(|score| (score - highest).exp()).sum();
        for &(key, score) in &scores {
            let weight = (score - highest).exp() / total * (self.dropout)([query, key]);
            sum.add(weight, weight, &v(key));
        }
        (sum, highest + total.ln())
    }

    /// A probability after dropout, the gradient of its product, and the size of that gradient's
    /// terms.
    fn gradient(&self, given: &Given, at @ [query, key]: [usize; 2]) -> Option<[f64; 3]> {
        let [q, k, v] = self.tensors;
        let [score, slope] = self.score(at, || dot(&q(query), &k(key)))?;
        let p = (score - (given.log_sum_exp)(query)).exp();
        let dropout = (self.dropout)(at);
        let d_out = (given.d_out)(query);
        let dp = dropout * dot(&d_out, &v(key));
        let delta = dot(&d_out, &(given.out)(query));
        let magnitude = p * self.scale.abs() * (dp.abs() + delta.abs() + 1.0);
        Some([
            p * dropout,
            p * (dp - delta) * slope * self.scale,
            magnitude,
        ])
    }

    /// A query's gradient.
    pub fn query_gradient<T: Float>(&self, given: &Given, query: usize) -> Sum {
        let mut sum = Sum::new::<T>(self.sizes[0]);
        for key in 0..self.lengths[1] {
            if let Some([_, weight, magnitude]) = self.gradient(given, [query, key]) {
                sum.add(weight, magnitude, &self.tensors[1](key));
            }
        }
        sum
    }

    /// Adds to one sum for each key the gradient of a query's scaled product, which is also that of a
    /// bias that is added to it first.
    pub fn add_score_gradients(&self, given: &Given, query: usize, sums: &mut [Sum]) {
        for (key, sum) in sums[..self.lengths[1]].iter_mut().enumerate() {
            if let Some([_, weight, magnitude]) = self.gradient(given, [query, key]) {
                sum.add(weight, magnitude, &[self.scale.recip()]);
            }
        }
    }

    /// Adds a query's part to the gradient of the sink.
    pub fn add_sink_gradient(&self, given: &Given, query: usize, sum: &mut Sum) {
        let p = (self.sink - (given.log_sum_exp)(query)).exp();
        let delta = dot(&(given.d_out)(query), &(given.out)(query));
        sum.add(-p * delta, p * (delta.abs() + 1.0), &[1.0]);
    }

    /// Adds this head's part to the gradients of a key and of its value.
    pub fn add_key_gradients(&self, given: &Given, key: usize, [dk, dv]: &mut [Sum; 2]) {
        for query in 0..self.lengths[0] {
            if let Some([probability, weight, magnitude]) = self.gradient(given, [query, key]) {
                dk.add(weight, magnitude, &self.tensors[0](query));
                dv.add(probability, probability, &(given.d_out)(query));
            }
        }
    }
}

/// A head after an RMS norm with these weights and this epsilon, if it has one, and then a turn by
/// the angles of these cosines and sines.
pub fn rotated(
    head: &[f64],
    style: RopeStyle,
    [cos, sin]: [&[f64]; 2],
    norm: Option<(&[f64], f64)>,
) -> Vec<f64> {
    let mut head = head.to_vec();
    if let Some((weights, epsilon)) = norm {
        let rms = (dot(&head, &head) / head.len() as f64 + epsilon).sqrt();
        for (value, weight) in head.iter_mut().zip(weights) {
            *value *= weight / rms;
        }
    }
    for pair in 0..cos.len() {
        let [first, second] = match style {
            RopeStyle::Halves => [pair, pair + cos.len()],
            RopeStyle::Interleaved => [2 * pair, 2 * pair + 1],
        };
        let [a, b] = [head[first], head[second]];
        head[first] = a * cos[pair] - b * sin[pair];
        head[second] = b * cos[pair] + a * sin[pair];
    }
    head
}
