//! Drawing a token from each row of logits, with a temperature, top-k, top-p and min-p.

mod kernel;
mod operator;
pub mod reference;

use std::marker::PhantomData;

pub use operator::SampleConfig;
use operator::{Args, SampleOperator};
use warploom_runtime::lang::{Element, Float, Integer};
use warploom_runtime::{Device, Result, Stream, ensure};

use crate::source::{Input, Output};
use crate::{Plan, Sink, Source, is_for_replay};

const NAME: &str = "sample";

/// Draws an `I` for each row of logits of type `T`.
///
/// A row's probabilities are the softmax of its logits over its temperature. Top-k cuts them first,
/// and then top-p and min-p cut what is left, as in Hugging Face's `generate`. Each keeps the tokens
/// that tie with the last that it keeps, or are within three millionths of its probability.
///
/// A NaN is never drawn. A row whose greatest logit is infinite gives the first such token.
///
/// ```
/// use warploom_ops::sample::{Sample, Sampling};
/// use warploom_runtime::Device;
///
/// let device = Device::best()?;
/// let stream = device.stream()?;
/// let logits = stream.upload(&[0.0f32, 3.0, 1.0, 9.0, 0.0, 0.0], [2, 3])?;
/// let seed = stream.upload(&[42u64], [1])?;
/// let temperatures = stream.upload(&[0.0, 0.7], [2])?;
/// let mut tokens = stream.alloc::<u32, 1>([2])?;
/// let sampling = Sampling::new(&seed).temperature(&temperatures).top_p(0.9);
/// Sample::new(&device).run(&stream, &logits, sampling, &mut tokens)?;
/// assert_eq!(stream.download(&tokens)?, [1, 0]);
/// # Ok::<(), warploom_runtime::Error>(())
/// ```
#[derive(Debug)]
pub struct Sample<T, I>(Plan<SampleOperator>, PhantomData<fn(T, I)>);

/// How to draw. Each setting is one number, or a tensor with one for each row or for all.
#[derive(Clone)]
#[must_use]
pub struct Sampling<'a> {
    seed: Source<'a, u64>,
    temperature: Source<'a, f32>,
    top_k: Source<'a, u32>,
    top_p: Source<'a, f32>,
    min_p: Source<'a, f32>,
    counter: Option<Source<'a, u32>>,
}

impl<'a> Sampling<'a> {
    /// A draw from the plain softmax, which depends on the seed and the row's number. For a graph the
    /// seed must be a tensor, which you change between replays.
    pub fn new(seed: impl Into<Source<'a, u64>>) -> Self {
        Self {
            seed: seed.into(),
            temperature: 1.0.into(),
            top_k: 0.into(),
            top_p: 1.0.into(),
            min_p: 0.0.into(),
            counter: None,
        }
    }

    /// Takes the place of the row's number. With a seed for each text and the position of its next
    /// token here, a draw does not depend on where in a batch the text is.
    pub fn counter(self, counter: impl Into<Source<'a, u32>>) -> Self {
        Self {
            counter: Some(counter.into()),
            ..self
        }
    }

    /// Divides the logits by this. At 0 or less, the token is the first of the greatest.
    pub fn temperature(self, temperature: impl Into<Source<'a, f32>>) -> Self {
        Self {
            temperature: temperature.into(),
            ..self
        }
    }

    /// Keeps so many of the likeliest tokens, or for 0 all.
    pub fn top_k(self, k: impl Into<Source<'a, u32>>) -> Self {
        Self {
            top_k: k.into(),
            ..self
        }
    }

    /// Keeps the fewest of the likeliest tokens whose probabilities add up to this, and at least one.
    pub fn top_p(self, p: impl Into<Source<'a, f32>>) -> Self {
        Self {
            top_p: p.into(),
            ..self
        }
    }

    /// Keeps the tokens with at least this share of the likeliest one's probability.
    pub fn min_p(self, p: impl Into<Source<'a, f32>>) -> Self {
        Self {
            min_p: p.into(),
            ..self
        }
    }
}

impl<T: Float, I: Integer> Sample<T, I> {
    /// A plan for a device.
    pub fn new(device: &Device) -> Self {
        Self(
            Plan::new(
                device,
                SampleOperator {
                    device: device.clone(),
                },
            ),
            PhantomData,
        )
    }

    /// The plan with one configuration for every run, in place of the default and the tuner's.
    #[must_use]
    pub fn with_config(self, config: SampleConfig) -> Self {
        Self(self.0.with_config(config), PhantomData)
    }

    /// Puts a run on a stream. The logits are `[rows, vocabulary]`, and the tokens `[rows]`.
    pub fn run<'a>(
        &self,
        stream: &Stream,
        logits: impl Into<Source<'a, T>>,
        sampling: Sampling<'a>,
        tokens: impl Into<Sink<'a, I>>,
    ) -> Result<()> {
        run(
            &self.0,
            stream,
            logits.into().untyped(),
            sampling,
            tokens.into().untyped(),
        )
    }
}

fn run<'a>(
    plan: &Plan<SampleOperator>,
    stream: &Stream,
    logits: Input<'a>,
    sampling: Sampling<'a>,
    (tokens, _): Output<'a>,
) -> Result<()> {
    fn for_rows<'a, T: Element>(
        name: &str,
        setting: Source<'a, T>,
        rows: usize,
    ) -> Result<crate::Operand<'a>> {
        setting
            .untyped()
            .apart(NAME, name)?
            .broadcast(NAME, name, &[rows])
    }
    let logits = logits.apart(NAME, "the tensor of logits")?;
    let shape = logits.shape.clone();
    ensure!(
        shape.len() == 2,
        NAME,
        "the logits have shape {shape:?}, and must have two axes"
    );
    let rows = shape[0];
    let counts_rows = sampling.counter.is_none();
    let settings = [
        for_rows("the seed", sampling.seed, rows)?,
        for_rows("the temperature", sampling.temperature, rows)?,
        for_rows("top-k", sampling.top_k, rows)?,
        for_rows("top-p", sampling.top_p, rows)?,
        for_rows("min-p", sampling.min_p, rows)?,
        for_rows("the counter", sampling.counter.unwrap_or(0.into()), rows)?,
    ];
    ensure!(
        settings[0].memory.is_some() || !is_for_replay(stream),
        NAME,
        "every replay of this capture would draw alike: give the seed as a tensor, and change it between replays"
    );
    let tokens = tokens.shaped(NAME, "the tensor of tokens", &[rows])?;
    plan.run(
        stream,
        Args {
            logits,
            settings,
            counts_rows,
            tokens,
        },
    )
}
