//! Timing graphs against one another.

use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use warploom_runtime::lang::{InOut, Var, kernel, set_block, set_grid};
use warploom_runtime::{Device, Graph, Kernel, Result, Stream, Tensor};

/// Times graphs by the GPU's clock, or on the simulator by the host's.
#[derive(Debug)]
pub struct Stopwatch {
    stream: Stream,
    delay: Kernel<(InOut<f32>,)>,
    delayed: Mutex<Tensor<f32>>,
}

/// Keeps one thread busy for some tens of microseconds. The GPU is then not idle, and the clock not yet running, while the
/// host hands it a graph.
#[kernel]
fn delay(state: InOut<f32>) {
    set_block([1]);
    set_grid([1]);
    let value = Var::new(state[0]);
    for _ in 0..20_000 {
        value = value.get().mul_add(0.5, 1.0);
    }
    state[0] = value;
}

impl Stopwatch {
    /// One that replays on this stream.
    pub fn new(device: &Device, stream: &Stream) -> Result<Self> {
        Ok(Self { stream: stream.clone(), delay: delay::compile(device)?, delayed: Mutex::new(stream.zeros([1])?) })
    }

    fn time(&self, graph: &Graph, pause: Duration) -> Result<Duration> {
        let stream = &self.stream;
        let Some(cuda) = stream.cuda() else {
            let start = Instant::now();
            return stream.replay(graph).and_then(|()| stream.synchronize()).map(|()| start.elapsed());
        };
        std::thread::sleep(pause);
        self.delay.launch(stream, &mut *self.delayed.lock().unwrap_or_else(PoisonError::into_inner))?;
        let start = cuda.record()?;
        stream.replay(graph)?;
        let end = cuda.record()?;
        stream.synchronize()?;
        Ok(end.elapsed_since(&start)?)
    }

    /// The median time of each, over rounds in which they take turns. Sustained work meets the power limit, so a GPU
    /// rests for `pause` before each replay.
    pub fn medians(&self, graphs: &[&Graph], rounds: usize, pause: Duration) -> Result<Vec<Duration>> {
        let mut times = vec![Vec::new(); graphs.len()];
        for _ in 0..rounds.max(1) {
            for (graph, times) in graphs.iter().zip(&mut times) {
                times.push(self.time(graph, pause)?);
            }
        }
        Ok(times.iter_mut().map(|times| *times.select_nth_unstable(rounds / 2).1).collect())
    }
}
