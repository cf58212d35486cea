//! Checking and ranking candidates.

use std::time::Duration;

use warploom_runtime::lang::{Element, InOut, kernel};
use warploom_runtime::{Device, Error, Result, Stream, Tensor, ensure};

use super::Stopwatch;

const ROUNDS: usize = 7;
const PAUSE: Duration = Duration::from_millis(10);
const RUNS: u32 = 4;

/// A configuration that gave the right result, and how long one run of it takes.
#[derive(Clone, Debug)]
pub struct Ranked<C> {
    /// The configuration.
    pub config: C,
    /// From a cold cache.
    pub time: Duration,
}

#[kernel]
fn crowd_out(filler: InOut<u64>) {
    for index in filler.owned_indices() {
        if filler[index] != 0 {
            filler[index] = 0;
        }
    }
}

/// Checks each candidate, then times it, and gives them all from the fastest on.
///
/// `run` puts one run on the stream. `check` is given a closure that does so, and says whether its result is right. A
/// wrong one is an error that names the candidate.
pub fn rank<C: std::fmt::Display, S>(
    device: &Device,
    stream: &Stream,
    candidates: Vec<C>,
    state: &mut S,
    run: impl Fn(&C, &mut S) -> Result<()>,
    mut check: impl FnMut(&mut S, &dyn Fn(&mut S) -> Result<()>) -> Result<()>,
) -> Result<Vec<Ranked<C>>> {
    let is_gpu = device.context().is_some();
    let (runs, rounds) = if is_gpu { (RUNS, ROUNDS) } else { (1, 1) };
    let (kernel, mut filler) =
        (crowd_out::compile(device)?, stream.zeros([if is_gpu { device.l2_bytes() / 4 } else { 0 }])?);
    let mut capture = |run: &mut dyn FnMut() -> Result<()>| {
        stream.capture(|| (0..runs).try_for_each(|_| kernel.launch(stream, &mut filler).and_then(|()| run())))
    };
    let mut graphs = vec![capture(&mut || Ok(()))?];
    for candidate in &candidates {
        check(state, &|state| run(candidate, state))
            .map_err(|error| Error::invalid("tuning", format!("{candidate}: {error}")))?;
        graphs.push(capture(&mut || run(candidate, state))?);
    }
    let times = Stopwatch::new(device, stream)?.medians(&Vec::from_iter(&graphs), rounds, PAUSE)?;
    let ranked = |(config, time): (C, &Duration)| Ranked { config, time: time.saturating_sub(times[0]) / runs };
    let mut ranking = Vec::from_iter(candidates.into_iter().zip(&times[1..]).map(ranked));
    ranking.sort_by_key(|ranked| ranked.time);
    Ok(ranking)
}

/// What an output holds after a run of the first candidate, which is the default. The others must agree with it.
pub(crate) struct Outcome<T>(Option<Vec<T>>);

impl<T: Element> Outcome<T> {
    pub(crate) fn new() -> Self {
        Self(None)
    }

    pub(crate) fn check<const R: usize>(
        &mut self,
        stream: &Stream,
        out: &mut Tensor<T, R>,
        run: &dyn Fn(&mut Tensor<T, R>) -> Result<()>,
    ) -> Result<()> {
        // An output may be read as well, so it starts as a number, and one that is unlikely to be the result.
        stream.copy_from_host(&vec![T::nearest(113.0); out.len()], out)?;
        run(out)?;
        let got = stream.download(&*out)?;
        let expected = self.0.get_or_insert_with(|| got.clone());
        let pairs = got.iter().zip(&*expected).map(|(got, expected)| (got.widen(), expected.widen()));
        let largest =
            pairs.clone().map(|(_, expected)| expected.abs()).filter(|size| size.is_finite()).fold(0.0, f64::max);
        // Another order of a sum may round the other way, and short sums of 8-bit floats keep 14 bits.
        let tolerance = 2.0 * crate::check::spacing::<T>(largest) + largest / 512.0;
        for (index, (got, expected)) in pairs.enumerate() {
            let agrees = got == expected || (got - expected).abs() <= tolerance || got.is_nan() && expected.is_nan();
            ensure!(agrees, "check", "element {index} is {got}, and with the default configuration it is {expected}");
        }
        Ok(())
    }
}
