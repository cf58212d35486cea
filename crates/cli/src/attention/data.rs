//! A workload's tensors, and what some rows of its results should be.

use anyhow::Result;
use fastrand::Rng;
use rayon::prelude::*;
use warploom::ops::attention::reference::{Given, Reference, Sum};
use warploom::ops::attention::{Batch, Gradients, Output, Saved};
use warploom::prelude::{Float, Half, Stream, Tensor};

use super::Workload;
use super::workload::Direction;
use crate::bench::{Contestant, Noise, Samples, Timer};

/// How many elements of each result are compared with the reference, at least. They are whole heads of some tokens.
const SAMPLES: usize = 4096;

/// The tensors of one run. Those that its direction lacks are empty.
pub(super) struct Set<T, C> {
    pub inputs: Inputs<T, C>,
    pub out: Tensor<T, 4>,
    pub log_sum_exp: Tensor<f32, 3>,
    pub d_out: Tensor<T, 4>,
    pub gradients: [Tensor<T, 4>; 3],
}

pub(super) struct Inputs<T, C> {
    pub q: Tensor<T, 4>,
    pub k: Tensor<C, 4>,
    pub v: Tensor<C, 4>,
    /// The tokens of a page, the table, and the lengths.
    paging: Option<(usize, Tensor<u32, 2>, Tensor<u32>)>,
}

/// Copies of the same inputs.
pub(super) struct Data<'a, T, C> {
    workload: &'a Workload,
    pub sets: Vec<Set<T, C>>,
    /// The queries, and the gradient of the output.
    queries: [Noise<T>; 2],
    cache: [Noise<C>; 2],
    pages: Vec<u32>,
}

/// What the output should be, or each gradient.
pub(super) struct Answers(Vec<Samples<4>>);

impl<T: Half, C: Float> Inputs<T, C> {
    pub fn batch(&self) -> warploom::Result<Batch<'_, T, C>> {
        let Some((page, table, lengths)) = &self.paging else { return Ok(Batch::new(&self.q, &self.k, &self.v)) };
        let [_, _, heads, size] = self.k.shape();
        let [k, v] = [&self.k, &self.v].map(|cache| cache.view().reshape([table.len(), *page, heads, size]));
        Ok(Batch::new(&self.q, k?, v?).pages(table).key_lengths(lengths))
    }
}

impl<T: Half, C: Float> Set<T, C> {
    /// With undefined elements.
    pub fn new(workload: &Workload, stream: &Stream, pages: &[u32]) -> Result<Self> {
        let [queries @ [batch, q_len, heads, _], keys] = workload.shapes();
        let trained = batch * usize::from(workload.direction == Direction::Backward);
        let gradient = |[_, len, heads, size]: [usize; 4]| stream.alloc([trained, len, heads, size]);
        let (q, k, v) = (stream.alloc(queries)?, stream.alloc(keys)?, stream.alloc(keys)?);
        let paging = workload.page.map(|page| {
            let lengths = stream.upload(&vec![workload.kv_len as u32; batch], [batch])?;
            anyhow::Ok((page, stream.upload(pages, [batch, workload.kv_len / page])?, lengths))
        });
        Ok(Self {
            inputs: Inputs { q, k, v, paging: paging.transpose()? },
            out: stream.alloc(queries)?,
            log_sum_exp: stream.alloc([trained, heads, q_len])?,
            d_out: gradient(queries)?,
            gradients: [gradient(queries)?, gradient(keys)?, gradient(keys)?],
        })
    }

    pub fn backward(&mut self) -> (&Inputs<T, C>, Saved<'_, T>, Gradients<'_, T>) {
        let [dq, dk, dv] = &mut self.gradients;
        (&self.inputs, Saved::new(&self.out, &self.log_sum_exp, &self.d_out), Gradients::new(dq, dk, dv))
    }
}

impl Workload {
    /// The pages of all sequences, in a random order.
    pub(super) fn pages(&self) -> Vec<u32> {
        let count = self.page.map_or(0, |page| self.batch.saturating_mul(self.kv_len / page).min(1 << 28));
        let mut pages = Vec::from_iter(0..count as u32);
        Rng::with_seed(0).shuffle(&mut pages);
        pages
    }
}

/// The values of one head of one token, of a dense tensor whose elements are `at` their index.
fn row([_, tokens, heads, size]: [usize; 4], [batch, token, head]: [usize; 3], at: impl Fn(usize) -> f64) -> Vec<f64> {
    let first = ((batch * tokens + token) * heads + head) * size;
    (first..first + size).map(at).collect()
}

/// Random heads of tokens, among them the first and the last, with the sums that `expected` gives for each.
fn sampled<const N: usize>(shape: [usize; 4], expected: impl Fn([usize; 3]) -> [Sum; N] + Sync) -> [Samples<4>; N] {
    let (rng, [batch, tokens, heads, size]) = (&mut Rng::with_seed(1), shape);
    let places = (0..SAMPLES.div_ceil(size)).map(|_| [batch, tokens, heads].map(|extent| rng.usize(..extent)));
    let places = Vec::from_iter(places.chain([[0; 3], [batch - 1, tokens - 1, heads - 1]]));
    let rows: Vec<_> = places.into_par_iter().map(|at| (at, expected(at))).collect();
    std::array::from_fn(|index| {
        let elements = |&([batch, token, head], ref sums): &([usize; 3], [Sum; N])| {
            (0..size).map(move |column| [batch, token, head, column]).zip(sums[index].expected())
        };
        Samples(rows.iter().flat_map(elements).collect())
    })
}

impl<'a, T: Half, C: Float> Data<'a, T, C> {
    /// For the backward pass, it runs the forward pass too.
    pub fn new(workload: &'a Workload, timer: &Timer) -> Result<Self> {
        let (stream, pages, rng) = (&timer.stream, workload.pages(), &mut Rng::with_seed(0));
        let bytes = |set: &Set<T, C>| size_of::<T>() * set.inputs.q.len() + 2 * size_of::<C>() * set.inputs.k.len();
        let mut sets = timer.sets(|| Set::new(workload, stream, &pages), bytes)?;
        let (queries, cache) = ([(); 2].map(|()| Noise::normal(1.0, rng)), [(); 2].map(|()| Noise::normal(1.0, rng)));
        let forward = workload.attention::<T>().build(&timer.device)?;
        for Set { inputs, out, log_sum_exp, d_out, .. } in &mut sets {
            queries[0].fill(timer, &mut inputs.q)?;
            queries[1].fill(timer, d_out)?;
            cache[0].fill(timer, &mut inputs.k)?;
            cache[1].fill(timer, &mut inputs.v)?;
            if workload.direction == Direction::Backward {
                forward.run(stream, inputs.batch()?, (), Output::new(out).log_sum_exp(log_sum_exp))?;
            }
        }
        Ok(Self { workload, sets, queries, cache, pages })
    }

    /// With `is_paged` the keys go through the table of pages, if there is one. The gradients are those for the output
    /// and the log-sum-exp that the device has.
    pub fn answers(&self, stream: &Stream, is_paged: bool) -> Result<Answers> {
        let (Self { workload, queries: [q, d_out], cache, pages, .. }, [queries, keys]) =
            (self, self.workload.shapes());
        let (group, size) = (workload.heads / workload.kv_heads, workload.head_dim);
        let stored = |batch: usize, key: usize| match workload.page.filter(|_| is_paged) {
            Some(page) => pages[(batch * workload.kv_len + key) / page] as usize * page + key % page,
            None => batch * workload.kv_len + key,
        };
        let with_head = |[batch, head]: [usize; 2], work: &mut dyn FnMut(Reference)| {
            let q = |query| row(queries, [batch, query, head], |at| q.at(at));
            let [k, v] = cache
                .each_ref()
                .map(|noise| move |key| row(keys, [0, stored(batch, key), head / group], |at| noise.at(at)));
            work(Reference::new([&q, &k, &v], [workload.q_len, workload.kv_len], [size; 2], workload.mask()));
        };
        if workload.direction == Direction::Forward {
            return Ok(Answers(Vec::from(sampled(queries, |[batch, query, head]| {
                let mut sum = Sum::new::<T>(size);
                with_head([batch, head], &mut |reference| sum = reference.output::<T>(query).0);
                [sum]
            }))));
        }

        let (out, logarithms) = (stream.download(&self.sets[0].out)?, stream.download(&self.sets[0].log_sum_exp)?);
        let with_given = |[batch, head]: [usize; 2], work: &mut dyn FnMut(Reference, &Given)| {
            let given = Given {
                out: &|query| row(queries, [batch, query, head], |at| out[at].widen()),
                d_out: &|query| row(queries, [batch, query, head], |at| d_out.at(at)),
                log_sum_exp: &|query| logarithms[(batch * workload.heads + head) * workload.q_len + query].into(),
            };
            with_head([batch, head], &mut |reference| work(reference, &given));
        };
        let [dq] = sampled(queries, |[batch, query, head]| {
            let mut sum = Sum::new::<T>(size);
            with_given([batch, head], &mut |reference, given| sum = reference.query_gradient::<T>(given, query));
            [sum]
        });
        let [dk, dv] = sampled(keys, |[batch, key, shared]| {
            let mut sums = [size; 2].map(Sum::new::<T>);
            for head in shared * group..(shared + 1) * group {
                with_given([batch, head], &mut |reference, given| reference.add_key_gradients(given, key, &mut sums));
            }
            sums
        });
        Ok(Answers(vec![dq, dk, dv]))
    }
}

impl Answers {
    /// The same with room for a baseline that rounds its partial sums.
    pub fn loosened(&self) -> Self {
        Self(self.0.iter().map(Samples::loosened).collect())
    }

    /// The largest relative error of a contestant's results.
    pub fn check<T: Half, C>(&self, timer: &Timer, contestant: &Contestant, set: &mut Set<T, C>) -> Result<f64> {
        let results = if self.0.len() == 1 { std::slice::from_mut(&mut set.out) } else { &mut set.gradients };
        self.0
            .iter()
            .zip(results)
            .try_fold(0.0, |worst, (samples, result)| Ok(samples.check(timer, contestant, result)?.max(worst)))
    }
}
