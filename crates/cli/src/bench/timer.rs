//! Timing: graphs that rotate through input sets, replayed in turn, with a pause between, and their
//! medians.

use std::rc::Rc;
use std::time::Duration;

use anyhow::Result;
use warploom::Graph;
use warploom::ops::tuning::Stopwatch;
use warploom::prelude::*;

use crate::array::Array;

const MIN_LAUNCHES: usize = 10;

/// How long a measurement takes.
#[derive(Clone, Copy)]
struct Effort {
    pause: Duration,
    rounds: usize,
    /// The most sets of inputs.
    sets: usize,
    /// In a trial among a baseline's suggestions: the rounds, and how many go on.
    trial_rounds: usize,
    finalists: usize,
}

const FULL: Effort = Effort {
    pause: Duration::from_millis(30),
    rounds: 15,
    sets: 1024,
    trial_rounds: 3,
    finalists: 3,
};
const QUICK: Effort = Effort {
    pause: Duration::from_millis(5),
    rounds: 5,
    sets: 128,
    trial_rounds: 1,
    finalists: 2,
};
const SIMULATED: Effort = Effort { rounds: 3, ..QUICK };

pub struct Timer {
    pub device: Device,
    pub stream: Stream,
    effort: Effort,
    /// `None` on the simulator.
    l2_bytes: Option<usize>,
    stopwatch: Stopwatch,
}

/// Some launches of one kernel, ready to replay.
#[derive(Clone)]
pub struct Contestant {
    graph: Rc<Graph>,
    launches: usize,
}

impl Contestant {
    pub fn replay(&self, stream: &Stream) -> warploom::Result<()> {
        stream.replay(&self.graph)
    }
}

impl Timer {
    pub fn new(device: Device, is_quick: bool) -> Result<Self> {
        let stream = device.stream()?;
        let l2_bytes = device.is_gpu().then(|| device.l2_bytes());
        let effort = l2_bytes.map_or(SIMULATED, |_| if is_quick { QUICK } else { FULL });
        Ok(Self {
            stopwatch: Stopwatch::new(&device, &stream)?,
            device,
            stream,
            effort,
            l2_bytes,
        })
    }

    /// The same with one set of tensors, which then stay in the cache if they fit.
    pub fn cached(mut self) -> Self {
        self.effort.sets = 1;
        self
    }

    /// How many sets of tensors of so many bytes keep each other out of the cache.
    pub fn set_count(&self, bytes: usize) -> usize {
        self.l2_bytes.map_or(1, |l2_bytes| {
            (2 * l2_bytes)
                .div_ceil(bytes.max(1))
                .max(2)
                .min(self.effort.sets)
        })
    }

    pub fn capture(
        &self,
        sets: &mut [Vec<Array>],
        run: &mut dyn FnMut(&mut [Array]) -> Result<()>,
    ) -> Result<Contestant> {
        let launches = self
            .l2_bytes
            .map_or(1, |_| MIN_LAUNCHES)
            .next_multiple_of(sets.len());
        let graph = self
            .stream
            .capture(|| (0..launches).try_for_each(|launch| run(&mut sets[launch % sets.len()])))?;
        Ok(Contestant {
            graph: Rc::new(graph),
            launches,
        })
    }

    fn medians_of(&self, contestants: &[Contestant], rounds: usize) -> Result<Vec<f64>> {
        let graphs = Vec::from_iter(contestants.iter().map(|contestant| &*contestant.graph));
        let times = self.stopwatch.medians(&graphs, rounds, self.effort.pause)?;
        Ok(times
            .iter()
            .zip(contestants)
            .map(|(time, it)| 1e6 * time.as_secs_f64() / it.launches as f64)
            .collect())
    }

    /// The median microseconds of one launch of each.
    pub fn medians(&self, contestants: &[Contestant]) -> Result<Vec<f64>> {
        self.medians_of(contestants, self.effort.rounds)
    }

    /// The few that are fastest in a short trial.
    pub fn finalists(&self, contestants: Vec<Contestant>) -> Result<Vec<Contestant>> {
        let times = self.medians_of(&contestants, self.effort.trial_rounds)?;
        let mut timed: Vec<_> = times.into_iter().zip(contestants).collect();
        timed.sort_by(|a, b| a.0.total_cmp(&b.0));
        Ok(timed
            .into_iter()
            .take(self.effort.finalists)
            .map(|(_, contestant)| contestant)
            .collect())
    }
}
