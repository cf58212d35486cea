//! One problem of attention, with NaN in all that it must not read, checked against the reference.

use std::ops::Range;

use fastrand::Rng;
use warploom::TensorView;
use warploom::ops::attention::reference::{Given, Reference, Sum};
use warploom::ops::attention::{
    Align, Attention, BackwardConfig, Batch, Config, Gradients, MASK_BLOCK, Mask, Output, Saved,
};
use warploom::ops::check::{Expected, compare};
use warploom::prelude::*;

use crate::array::{Array, Lie, coordinates};

/// How the tokens of the queries, or of the keys, lie.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Storage {
    Dense,
    /// One after another, with a few tokens before the first and after the last.
    Packed,
    /// Keys with lengths.
    Padded,
    /// Keys in shuffled pages of so many tokens.
    Paged(usize),
}

/// A table that the closures get, by sequence, head, query and key.
pub type Table = In<f32, 4>;
/// The host's form of a closure: a score and its derivative, from a scaled product, its place and
/// the table's entry.
pub type Change = fn(f64, [usize; 4], f64) -> [f64; 2];

#[derive(Clone, Debug)]
pub struct Case {
    /// The queries and keys of each sequence.
    pub lengths: Vec<[usize; 2]>,
    pub heads: [usize; 2],
    pub sizes: [usize; 2],
    pub storage: [Storage; 2],
    pub mask: Mask,
    pub scale: Option<f32>,
    pub lie: Lie,
    /// Whether the queries, keys and values are −1, 0 or 1, so that products are exact and many are
    /// equal.
    pub is_whole: bool,
    pub has_sinks: bool,
    pub has_scales: bool,
    /// Whether the values are the first of the keys' elements.
    pub is_latent: bool,
    /// The shape of a block-sparse mask, and its states.
    pub block_mask: Option<([usize; 4], Vec<u8>)>,
    pub config: Option<Config>,
    pub backward: Option<Pass>,
    pub change: Option<Change>,
    /// What dropout multiplies each probability by, by sequence, head, query and key.
    pub kept: Option<Vec<f64>>,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Pass {
    pub in_any_order: bool,
    pub config: Option<BackwardConfig>,
    /// For the gradient of the table as a bias: whether it is summed over the sequences, and over the
    /// heads.
    pub bias: Option<[bool; 2]>,
}

/// A type of the queries.
pub trait Input: Float + Factor<Product: Float> {
    /// Runs the backward pass, if the type has one.
    fn backward(
        _: &Device,
        _: Attention<Self, Table>,
        _: Pass,
        _: BackwardRun<Self>,
    ) -> warploom::Result<()> {
        panic!("{} has no backward pass", Self::TYPE)
    }
}

pub struct BackwardRun<'a, T: Factor> {
    stream: &'a Stream,
    batch: Batch<'a, T>,
    table: TensorView<'a, f32, 4>,
    saved: Saved<'a, T::Product>,
    gradients: Gradients<'a, T>,
}

impl<T: Half> BackwardRun<'_, T> {
    fn run(
        self,
        device: &Device,
        attention: Attention<T, Table>,
        pass: Pass,
    ) -> warploom::Result<()> {
        let plan = pass
            .config
            .into_iter()
            .fold(attention.backward(device)?, |plan, config| {
                plan.with_config(config)
            });
        let plan = if pass.in_any_order {
            plan.in_any_order()
        } else {
            plan
        };
        plan.run(
            self.stream,
            self.batch,
            self.table,
            self.saved,
            self.gradients,
        )
    }
}

macro_rules! trained {
    ($($ty:ty),*) => {$(
        impl Input for $ty {
            fn backward(device: &Device, attention: Attention<Self, Table>, pass: Pass, run: BackwardRun<Self>) -> warploom::Result<()> {
                run.run(device, attention, pass)
            }
        }
    )*};
}

trained!(bf16, f16);
impl Input for f32 {}
impl Input for e4m3 {}

pub const SEED: u64 = 0x1234_5678_9abc_def0;

/// Where each token of each sequence is in the first two axes of a tensor.
struct Placement {
    extents: [usize; 2],
    places: Vec<Vec<[usize; 2]>>,
    /// The tokens of each sequence that may be read.
    seen: Vec<Range<usize>>,
    offsets: Tensor<u32>,
    lengths: Tensor<u32>,
    pages: Tensor<u32, 2>,
}

impl Placement {
    fn new(
        stream: &Stream,
        storage: Storage,
        lengths: Vec<usize>,
        seen: Vec<Range<usize>>,
        rng: &mut Rng,
    ) -> warploom::Result<Self> {
        let (count, longest) = (lengths.len(), lengths.iter().copied().max().unwrap_or(0));
        let offsets = Vec::from_iter(
            (0..=count).map(|sequence| 3 + lengths[..sequence].iter().sum::<usize>()),
        );
        let page = if let Storage::Paged(page) = storage {
            page
        } else {
            longest + 5
        };
        let width = longest.div_ceil(page) + 1;
        let mut pages = Vec::from_iter(0..count * width);
        rng.shuffle(&mut pages);
        let place = |sequence: usize, token: usize| match storage {
            Storage::Dense | Storage::Padded => [sequence, token],
            Storage::Packed => [0, offsets[sequence] + token],
            Storage::Paged(_) => [pages[sequence * width + token / page], token % page],
        };
        let places = (0..count).map(|sequence| {
            (0..lengths[sequence])
                .map(|token| place(sequence, token))
                .collect()
        });
        // The entries of the table that have no token to read name no page.
        let entry = |at: usize| {
            let (first, seen) = (at % width * page, &seen[at / width]);
            if first < seen.end && first + page > seen.start {
                pages[at]
            } else {
                usize::MAX
            }
        };
        let words = |numbers: &[usize]| {
            stream.upload(
                &Vec::from_iter(numbers.iter().map(|&n| n as u32)),
                [numbers.len()],
            )
        };
        Ok(Self {
            extents: match storage {
                Storage::Dense => [count, longest],
                Storage::Packed => [1, offsets[count] + 2],
                Storage::Padded => [count, page],
                Storage::Paged(_) => [count * width, page],
            },
            places: places.collect(),
            offsets: words(&offsets)?,
            lengths: words(&lengths)?,
            pages: words(&Vec::from_iter((0..count * width).map(entry)))?
                .reshape([count, width])?,
            seen,
        })
    }

    fn shape(&self, heads: usize, size: usize) -> [usize; 4] {
        [self.extents[0], self.extents[1], heads, size]
    }

    /// Random where it has a token that may be read, and NaN elsewhere.
    fn random<T: Element>(
        &self,
        stream: &Stream,
        shape: [usize; 4],
        case: &Case,
        rng: &mut Rng,
    ) -> Array<T, 4> {
        let mut is_used = vec![false; shape[0] * shape[1]];
        let seen = self
            .places
            .iter()
            .zip(&self.seen)
            .flat_map(|(places, seen)| &places[seen.clone()]);
        seen.for_each(|[row, token]| is_used[row * shape[1] + token] = true);
        let mut draw = || {
            if case.is_whole {
                rng.i8(-1..=1).into()
            } else {
                4.0 * rng.f64() - 2.0
            }
        };
        Array::new(stream, shape, case.lie, |at| {
            if is_used[at[0] * shape[1] + at[1]] {
                draw()
            } else {
                f64::NAN
            }
        })
    }

    /// The indices of one head of a token, in a dense tensor.
    fn row(
        &self,
        [_, tokens, heads, size]: [usize; 4],
        [sequence, token, head]: [usize; 3],
    ) -> Range<usize> {
        let [row, token] = self.places[sequence][token];
        let first = ((row * tokens + token) * heads + head) * size;
        first..first + size
    }
}

/// What a result should be. All that no sequence has stays NaN.
struct Answer(Vec<Expected>);

impl Answer {
    fn new<T, const R: usize>(result: &Array<T, R>, unused: f64) -> Self {
        Self(vec![
            Expected {
                value: unused,
                slack: 0.0
            };
            result.values.len()
        ])
    }

    fn check<T: Element, const R: usize>(
        self,
        stream: &Stream,
        result: &Array<T, R>,
        name: &str,
        case: &Case,
    ) -> Vec<f64> {
        let got = result.download(stream);
        let elements = coordinates(result.shape)
            .zip(&got)
            .zip(self.0)
            .map(|((at, &got), expected)| (at, T::nearest(got), expected));
        if let (Err(error), false) = (compare(elements), got.is_empty()) {
            panic!(
                "{name} of {} in {:?}: {error}",
                T::TYPE,
                Case {
                    kept: None,
                    ..case.clone()
                }
            );
        }
        got
    }
}

impl Case {
    /// One sequence, of two heads of 32 that share their keys.
    pub fn new(queries: usize, keys: usize) -> Self {
        Self {
            lengths: vec![[queries, keys]],
            heads: [2, 1],
            sizes: [32; 2],
            storage: [Storage::Dense; 2],
            mask: Mask::default(),
            scale: None,
            lie: Lie::Dense,
            is_whole: false,
            has_sinks: false,
            has_scales: false,
            is_latent: false,
            block_mask: None,
            config: None,
            backward: None,
            change: None,
            kept: None,
        }
    }

    /// The keys that the mask shows to any of so many queries.
    fn seen_keys(&self, [queries, keys]: [usize; 2]) -> Range<usize> {
        match self.mask {
            Mask {
                align: Align::TopLeft,
                right: Some(right),
                ..
            } => 0..keys.min(queries.saturating_add(right)),
            Mask {
                align: Align::BottomRight,
                left: Some(left),
                ..
            } => keys.saturating_sub(queries.saturating_add(left))..keys,
            _ => 0..keys,
        }
    }

    /// Whether the block-sparse mask hides the score at a sequence, a K/V head, a query and a key.
    fn hides_block(&self, [sequence, head, query, key]: [usize; 4]) -> bool {
        self.block_mask.as_ref().is_some_and(|(shape, states)| {
            let at = [sequence, head, query / MASK_BLOCK, key / MASK_BLOCK];
            let index = at
                .iter()
                .zip(shape)
                .fold(0, |index, (at, extent)| index * extent + at % extent);
            states[index] == 0
        })
    }

    /// The same with its gradients too.
    pub fn trained(self) -> Self {
        Self {
            backward: Some(Pass::default()),
            ..self
        }
    }

    pub fn attention<T: Float + Factor<Product: Float>>(&self) -> Attention<T> {
        let attention = Attention::new(self.heads[0], self.sizes[0])
            .kv_heads(self.heads[1])
            .value_size(self.sizes[1]);
        self.scale
            .into_iter()
            .fold(attention.mask(self.mask), Attention::scale)
    }

    /// Checks it in `bf16`, and gives the output and then any gradients.
    pub fn run(&self, device: &Device) -> warploom::Result<Vec<Vec<f64>>> {
        self.run_as::<bf16, bf16>(device, self.attention().inputs())
    }

    pub fn run_as<T: Input, C: Float>(
        &self,
        device: &Device,
        attention: Attention<T, Table>,
    ) -> warploom::Result<Vec<Vec<f64>>> {
        let (stream, rng) = (
            &device.stream()?,
            &mut Rng::with_seed(self.lengths.concat().iter().sum::<usize>() as u64),
        );
        let (
            &Self {
                heads: [heads, kv_heads],
                sizes,
                lie,
                ..
            },
            group,
        ) = (self, self.heads[0] / self.heads[1]);
        let lengths =
            [0, 1].map(|side| Vec::from_iter(self.lengths.iter().map(|lengths| lengths[side])));
        let [most_queries, most_keys] = lengths
            .each_ref()
            .map(|lengths| lengths.iter().copied().fold(1, usize::max));
        let seen = |side: usize| {
            self.lengths
                .iter()
                .map(|&both| [0..both[0], self.seen_keys(both)][side].clone())
                .collect()
        };
        let [queries, keys] = [0, 1].map(|side| {
            Placement::new(
                stream,
                self.storage[side],
                lengths[side].clone(),
                seen(side),
                rng,
            )
        });
        let (queries, keys) = (queries?, keys?);

        let q = queries.random::<T>(stream, queries.shape(heads, sizes[0]), self, rng);
        let d_out = queries.random::<T::Product>(stream, queries.shape(heads, sizes[1]), self, rng);
        let [k, v] =
            sizes.map(|size| keys.random::<C>(stream, keys.shape(kv_heads, size), self, rng));
        let sinks = Array::<f32, 1>::random(stream, [heads], Lie::Sparse, 4.0, rng);
        let scales = [(); 2]
            .map(|()| Array::<f32, 1>::new(stream, [kv_heads], Lie::Dense, |_| 0.5 + rng.f64()));
        let tabled = [
            self.lengths.len() * usize::from(self.change.is_some()),
            heads,
            most_queries,
            most_keys,
        ];
        let table = Array::<f32, 4>::random(stream, tabled, Lie::Dense, 2.0, rng);
        let mut out = Array::<T::Product, 4>::poisoned(stream, d_out.shape, lie);
        let mut logarithms =
            Array::<f32, 3>::poisoned(stream, [q.shape[0], heads, q.shape[1]], lie);

        let batch = match self.is_latent {
            true => Batch::latent(q.view(), k.view()),
            false => Batch::new(q.view(), k.view(), v.view()),
        };
        let states = self
            .block_mask
            .as_ref()
            .map(|(shape, states)| stream.upload(states, *shape));
        let states = states.transpose()?;
        let mut batch = self.described(batch, [&queries, &keys], &sinks, states.as_ref());
        if self.has_scales {
            batch = batch.scales(scales[0].view(), scales[1].view());
        }
        // 8-bit queries have the values' scales.
        let has_query_scales = self.has_scales && size_of::<T>() == 1;
        if has_query_scales {
            batch = batch.query_scales(scales[1].view());
        }
        let plan = self
            .config
            .into_iter()
            .fold(attention.clone().build(device)?, |plan, config| {
                plan.with_config(config)
            });
        plan.run(
            stream,
            batch,
            table.view(),
            Output::new(out.view_mut()).log_sum_exp(logarithms.view_mut()),
        )?;

        let each_head = |work: &mut dyn FnMut([usize; 2], Reference)| {
            for [sequence, head] in coordinates([self.lengths.len(), heads]) {
                let scale = if has_query_scales {
                    scales[1].values[head / group]
                } else {
                    1.0
                };
                let q = |query| {
                    let stored = &q.values[queries.row(q.shape, [sequence, query, head])];
                    stored.iter().map(|x| x * scale).collect()
                };
                let v = if self.is_latent { &k } else { &v };
                let caches = [(&k, &scales[0], sizes[0]), (v, &scales[1], sizes[1])];
                let [k, v] = caches.map(|(cache, scales, size)| {
                    let (scale, keys) = (
                        if self.has_scales {
                            scales.values[head / group]
                        } else {
                            1.0
                        },
                        &keys,
                    );
                    move |key| {
                        cache.values[keys.row(cache.shape, [sequence, key, head / group])][..size]
                            .iter()
                            .map(|x| x * scale)
                            .collect()
                    }
                });
                let entry = |[query, key]: [usize; 2]| {
                    ((sequence * heads + head) * most_queries + query) * most_keys + key
                };
                let change = |score, at: [usize; 2]| {
                    if self.hides_block([sequence, head / group, at[0], at[1]]) {
                        return [f64::NEG_INFINITY, 1.0];
                    }
                    self.change.map_or([score, 1.0], |change| {
                        change(
                            score,
                            [sequence, head, at[0], at[1]],
                            table.values[entry(at)],
                        )
                    })
                };
                let plain = Reference::new([&q, &k, &v], self.lengths[sequence], sizes, self.mask);
                let reference = Reference {
                    scale: self.scale.map_or(plain.scale, f64::from),
                    change: &change,
                    dropout: &|at| self.kept.as_ref().map_or(1.0, |kept| kept[entry(at)]),
                    sink: if self.has_sinks {
                        sinks.values[head]
                    } else {
                        f64::NEG_INFINITY
                    },
                    ..plain
                };
                work([sequence, head], reference);
            }
        };
        let logarithm = |[sequence, query, head]: [usize; 3]| {
            let [row, token] = queries.places[sequence][query];
            (row * heads + head) * q.shape[1] + token
        };
        let mut answers = (
            Answer::new(&out, f64::NAN),
            Answer::new(&logarithms, f64::NAN),
        );
        each_head(&mut |[sequence, head], reference| {
            for at @ [_, query, _] in (0..reference.lengths[0]).map(|query| [sequence, query, head])
            {
                let (sum, value) = reference.output::<T>(query);
                answers.0.0[queries.row(out.shape, at)].copy_from_slice(&sum.expected());
                answers.1.0[logarithm(at)] = Expected {
                    value,
                    // Tensor cores keep 14 bits of a sum of 8-bit products.
                    slack: if size_of::<T>() == 1 {
                        4e-3
                    } else {
                        1e-4f64.max(1e-6 * value.abs())
                    },
                };
            }
        });
        let outputs = answers.0.check(stream, &out, "the output", self);
        let log_sum_exps = answers
            .1
            .check(stream, &logarithms, "the log-sum-exp", self);
        let Some(pass @ Pass { bias, .. }) = self.backward else {
            return Ok(vec![outputs]);
        };

        let [k, v] = [&k, &v].map(|cache| {
            let mut values = cache.values.iter();
            Array::<T, 4>::new(stream, cache.shape, lie, |_| *values.next().unwrap())
        });
        let [mut dq, mut dk, mut dv] =
            [q.shape, k.shape, v.shape].map(|shape| Array::<T, 4>::poisoned(stream, shape, lie));
        let mut d_sinks = Array::<f32, 1>::poisoned(stream, [heads], lie);
        let mut d_bias = bias.map(|is_summed| {
            let [sequences, heads] =
                [0, 1].map(|axis| if is_summed[axis] { 1 } else { tabled[axis] });
            Array::<f32, 4>::poisoned(stream, [sequences, heads, most_queries, most_keys], lie)
        });
        let mut gradients = Gradients::new(dq.view_mut(), dk.view_mut(), dv.view_mut());
        if self.has_sinks {
            gradients = gradients.sinks(d_sinks.view_mut());
        }
        if let Some(d_bias) = &mut d_bias {
            gradients = gradients.bias(d_bias.view_mut());
        }
        let batch = Batch::new(q.view(), k.view(), v.view());
        let run = BackwardRun {
            stream,
            batch: self.described(batch, [&queries, &keys], &sinks, states.as_ref()),
            table: table.view(),
            saved: Saved::new(out.view(), logarithms.view(), d_out.view()),
            gradients,
        };
        T::backward(device, attention, pass, run)?;

        let unused = if self.storage[1] == Storage::Padded {
            0.0
        } else {
            f64::NAN
        };
        let (mut answers, mut sums) = (
            [
                Answer::new(&dq, f64::NAN),
                Answer::new(&dk, unused),
                Answer::new(&dv, unused),
            ],
            Vec::new(),
        );
        let mut sink_sums = vec![Sum::new::<f32>(1); heads];
        let mut bias_sums =
            vec![Sum::new::<f32>(1); d_bias.as_ref().map_or(0, |d_bias| d_bias.values.len())];
        each_head(&mut |[sequence, head], reference| {
            let row = |query| queries.row(out.shape, [sequence, query, head]);
            // A large log-sum-exp has lost its last bits, even in `f64`. Scores less their level
            // have a small one.
            let given_of = |query| log_sum_exps[logarithm([sequence, query, head])];
            let level = |query| match given_of(query).abs() {
                1e3..f64::INFINITY => reference.output::<T>(query).1,
                _ => 0.0,
            };
            let levels = Vec::from_iter((0..reference.lengths[0]).map(level));
            let lowered = |product, at: [usize; 2]| {
                let [score, slope] = (reference.change)(product, at);
                [score - levels[at[0]], slope]
            };
            let reference = Reference {
                change: &lowered,
                ..reference
            };
            let small = |(query, &level): (usize, &f64)| match level {
                0.0 => given_of(query),
                _ => {
                    Reference {
                        sink: reference.sink - level,
                        ..reference
                    }
                    .output::<T>(query)
                    .1
                }
            };
            let small = Vec::from_iter(levels.iter().enumerate().map(small));
            let given = &Given {
                out: &|query| outputs[row(query)].to_vec(),
                d_out: &|query| d_out.values[row(query)].to_vec(),
                log_sum_exp: &|query| small[query],
            };
            for (query, level) in levels.iter().enumerate() {
                let sink = reference.sink - level;
                Reference { sink, ..reference }.add_sink_gradient(
                    given,
                    query,
                    &mut sink_sums[head],
                );
                if let Some(Array {
                    shape: [sequences, heads, ..],
                    ..
                }) = &d_bias
                {
                    let row = (sequence % sequences * heads + head % heads) * most_queries + query;
                    reference.add_score_gradients(given, query, &mut bias_sums[row * most_keys..]);
                }
                let sum = reference.query_gradient::<T>(given, query);
                answers[0].0[queries.row(q.shape, [sequence, query, head])]
                    .copy_from_slice(&sum.expected());
            }
            if head % group == 0 {
                sums = vec![sizes.map(Sum::new::<T>); reference.lengths[1]];
            }
            for (key, sums) in sums.iter_mut().enumerate() {
                reference.add_key_gradients(given, key, sums);
                for (answer, (sum, shape)) in answers[1..]
                    .iter_mut()
                    .zip(sums.iter().zip([k.shape, v.shape]))
                {
                    answer.0[keys.row(shape, [sequence, key, head / group])]
                        .copy_from_slice(&sum.expected());
                }
            }
        });
        let answer = |sums: Vec<Sum>| Answer(sums.iter().flat_map(Sum::expected).collect());
        if self.has_sinks {
            answer(sink_sums).check(stream, &d_sinks, "the sinks' gradient", self);
        }
        if let Some(d_bias) = &d_bias {
            answer(bias_sums).check(stream, d_bias, "the bias's gradient", self);
        }
        let gradients = answers
            .into_iter()
            .zip([(dq, "dq"), (dk, "dk"), (dv, "dv")]);
        let gradients =
            gradients.map(|(answer, (result, name))| answer.check(stream, &result, name, self));
        Ok([outputs].into_iter().chain(gradients).collect())
    }

    fn described<'a, T: Float, C: Float>(
        &self,
        batch: Batch<'a, T, C>,
        [queries, keys]: [&'a Placement; 2],
        sinks: &'a Array<f32, 1>,
        states: Option<&'a Tensor<u8, 4>>,
    ) -> Batch<'a, T, C> {
        let batch = states.into_iter().fold(batch, Batch::block_mask);
        let batch = if self.has_sinks {
            batch.sinks(sinks.view())
        } else {
            batch
        }
        .seed(SEED);
        let batch = if self.storage[0] == Storage::Packed {
            batch.query_offsets(&queries.offsets)
        } else {
            batch
        };
        match self.storage[1] {
            Storage::Dense => batch,
            Storage::Packed => batch.key_offsets(&keys.offsets),
            Storage::Padded => batch.key_lengths(&keys.lengths),
            Storage::Paged(_) => batch.key_lengths(&keys.lengths).pages(&keys.pages),
        }
    }
}
