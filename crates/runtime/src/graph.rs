//! Graphs: work that is captured once and replayed.

use std::sync::Arc;

use crate::fault::GraphRecord;
use crate::lang::{Element, ir};
use crate::sim::{Memory, Simulator};
use crate::stream::Queue;
use crate::view::Elements;
use crate::{Error, Result, Stream, Tensor, cuda, lock};

/// Captured work. It keeps alive the tensors and kernels that it uses.
#[derive(Debug)]
pub struct Graph(Recording);

#[derive(Debug)]
enum Recording {
    Gpu { graph: cuda::Graph, record: Arc<GraphRecord> },
    Simulated(Vec<Step>),
}

/// A piece of the simulator's work.
#[derive(Clone, Debug)]
pub(crate) enum Step {
    Launch { simulator: Simulator, kernel: Arc<ir::Kernel>, arguments: Vec<u64>, memory: Vec<Memory> },
    Clear(Memory),
}

impl Step {
    fn memory(&self) -> &[Memory] {
        match self {
            Self::Launch { memory, .. } => memory,
            Self::Clear(memory) => std::slice::from_ref(memory),
        }
    }

    pub(crate) fn run(&self) -> Result<()> {
        match self {
            Self::Launch { simulator, kernel, arguments, memory } => {
                simulator.run(&kernel.prepare(arguments, simulator.resident_blocks(kernel))?, memory)?;
            }
            Self::Clear(memory) => memory.write(0, &vec![0; memory.len()]),
        }
        Ok(())
    }
}

/// Forgets what a stream holds for a capture, also if its work panics.
struct Capturing<'a>(&'a Queue);

impl Drop for Capturing<'_> {
    fn drop(&mut self) {
        match self.0 {
            Queue::Gpu(queue) => *lock(&queue.capture_record) = None,
            Queue::Simulated(queue) => lock(queue).capture = None,
        }
    }
}

/// The caller's error, which the driver's converts to by way of ours.
struct Failure<E>(E);

impl<E: From<Error>> From<cuda::Error> for Failure<E> {
    fn from(error: cuda::Error) -> Self {
        Self(Error::from(error).into())
    }
}

impl Stream {
    /// Records what `work` puts on this stream, without running it. Copies with the host, replays and
    /// synchronisation are refused.
    pub fn capture<E: From<Error>>(&self, work: impl FnOnce() -> Result<(), E>) -> Result<Graph, E> {
        Ok(Graph(match &*self.0 {
            Queue::Gpu(queue) => {
                let words = queue.stream.context().mapped_words(1).map_err(Error::from)?;
                let graph = queue.stream.capture(|| {
                    *lock(&queue.capture_record) = Some(words.clone());
                    let _capturing = Capturing(&self.0);
                    work().map_err(Failure)
                });
                Recording::Gpu { graph: graph.map_err(|Failure(error)| error)?, record: GraphRecord::new(words) }
            }
            Queue::Simulated(queue) => {
                self.check_not_capturing("capture")?;
                lock(queue).capture = Some(Vec::new());
                let _capturing = Capturing(&self.0);
                work()?;
                Recording::Simulated(lock(queue).capture.take().unwrap_or_default())
            }
        }))
    }

    /// Whether a tensor is used by a graph, other than one that this stream is still capturing. Memory that carries
    /// results from one launch to the next must not be, if another thread may replay that graph between them.
    pub fn shares_with_a_graph<T: Element, const R: usize>(&self, tensor: &Tensor<T, R>) -> bool {
        match (&*self.0, tensor.view().elements) {
            (Queue::Gpu(queue), Elements::Gpu(buffer)) => queue.stream.shares(buffer.allocation()),
            (Queue::Simulated(queue), Elements::Simulated(memory)) => {
                let queue = lock(queue);
                let captured = queue.capture.iter().flatten().flat_map(Step::memory);
                memory.owners() > 1 + captured.filter(|it| it.address() == memory.address()).count()
            }
            _ => false,
        }
    }

    /// Runs a graph, which any stream of the same device may have captured.
    ///
    /// A fault in it is the error of this stream's next synchronisation. On a GPU, another stream that has replayed the
    /// same graph and not yet synchronised may get that error too.
    pub fn replay(&self, graph: &Graph) -> Result<()> {
        self.check_not_capturing("replay")?;
        match (&*self.0, &graph.0) {
            (Queue::Gpu(queue), Recording::Gpu { graph, record }) => {
                let (watch, mut replayed) = (record.watch(), lock(&queue.replayed));
                queue.stream.replay(graph)?;
                if !replayed.iter().any(|known| Arc::ptr_eq(&known.record, record)) {
                    replayed.push(watch);
                }
                Ok(())
            }
            (Queue::Simulated(queue), Recording::Simulated(steps)) => {
                steps.iter().try_for_each(|step| lock(queue).submit(step))
            }
            _ => Err(Error::invalid("replay", "the graph was captured on another device")),
        }
    }
}
