//! Graphs: work that is captured once and replayed with one call.

mod builder;
mod conditional;

use std::any::Any;
use std::collections::BTreeMap;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex};
use std::{fmt, mem};

use warploom_sys::driver::{
    CUgraph, CUgraph_st, CUgraphExec, CUgraphExec_st, CUresult, CUstreamCaptureMode,
};

pub use builder::{GraphBuilder, Node};
use conditional::ControlFlow;

use crate::memory::allocation::Memory;
use crate::stream::order::{Mode, hold_for_recording};
use crate::{Access, Allocation, Context, Error, Handle, Result, Status, Stream, lock};

/// The stricter modes forbid allocating and waiting on other streams too; what matters is refused
/// by this crate.
const CAPTURE_MODE: CUstreamCaptureMode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;

/// Something that a graph can hold a share of: any `Arc`, a texture or a surface.
pub trait KeepAlive {
    /// A share that keeps it alive. Only asked for during a capture.
    fn share(&self) -> Arc<dyn Any + Send + Sync>;
}

impl<T: Any + Send + Sync> KeepAlive for Arc<T> {
    fn share(&self) -> Arc<dyn Any + Send + Sync> {
        self.clone()
    }
}

/// What the captured work needs, each thing once, by address.
#[derive(Default)]
pub(crate) struct Capture {
    /// Each allocation, and how many times it is written.
    accesses: BTreeMap<usize, (Arc<Memory>, usize)>,
    shares: BTreeMap<usize, Arc<dyn Any + Send + Sync>>,
    pub flow: ControlFlow,
}

impl Capture {
    pub fn collect<'a>(
        &mut self,
        accesses: &[Access<'_>],
        keep_alive: impl IntoIterator<Item = &'a dyn KeepAlive>,
    ) {
        for &Access { memory, write } in accesses {
            self.accesses
                .entry(Arc::as_ptr(memory).addr())
                .or_insert_with(|| (memory.clone(), 0))
                .1 += usize::from(write);
        }
        self.shares.extend(
            keep_alive
                .into_iter()
                .map(KeepAlive::share)
                .map(|share| (Arc::as_ptr(&share).addr(), share)),
        );
    }

    fn accesses(&self) -> Vec<Access<'_>> {
        self.accesses
            .values()
            .map(|(memory, writes)| Access {
                memory,
                write: *writes > 0,
            })
            .collect()
    }

    fn writes_to(&self, allocation: Allocation) -> usize {
        let entry = self.accesses.get(&Arc::as_ptr(allocation.0).addr());
        entry.map_or(0, |(_, writes)| *writes)
    }

    fn include(&mut self, other: &Self) {
        self.collect(&other.accesses(), []);
        self.shares.extend(other.shares.clone());
    }

    fn conflicts_with(&self, other: &Self) -> bool {
        other.accesses.iter().any(|(key, theirs)| {
            self.accesses
                .get(key)
                .is_some_and(|ours| ours.1 + theirs.1 > 0)
        })
    }
}

/// How a graph was given its new work.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Update {
    /// Only arguments and sizes differed, so the graph was patched, which is cheap.
    InPlace,
    /// The structure differed, or has a loop or a branch, or the old work used a resource that has
    /// been unmapped, so the graph was built anew.
    Rebuilt,
}

/// Captured work. It keeps alive the buffers and kernels that it uses, so they can be dropped in
/// any order.
pub struct Graph {
    context: Context,
    /// The driver's graph objects are not thread-safe.
    raw: Mutex<Handle<CUgraphExec_st>>,
    needs: Capture,
}

impl Stream {
    /// Records what `work` queues on this stream into a graph, without running it.
    ///
    /// Buffers written earlier, on any stream, can be used. Buffers can be allocated and dropped,
    /// and modules loaded. What would wait for the stream is refused. Other streams go on running
    /// their work, while clones of this one are captured, on any thread. A borrowed stream cannot
    /// be captured, though a graph can be replayed on one.
    pub fn capture<E: From<Error>>(
        &self,
        work: impl FnOnce() -> Result<(), E>,
    ) -> Result<Graph, E> {
        let capturing = Capturing::begin(self)?;
        work()?;
        Ok(capturing.finish()?.instantiate()?)
    }

    /// As [`capture`](Self::capture), to replace the work of `graph`. Replays that are already
    /// queued do the old work, and so does the graph after a failure.
    pub fn recapture<E: From<Error>>(
        &self,
        graph: &mut Graph,
        work: impl FnOnce() -> Result<(), E>,
    ) -> Result<Update, E> {
        let capturing = Capturing::begin(self)?;
        work()?;
        Ok(capturing.finish()?.update(graph)?)
    }

    /// Adds what `work` queues on a [borrowed](Self::borrow_raw) stream to the capture that the
    /// stream's owner has begun. As in a [capture](Self::capture), what would wait is refused. `needs`
    /// then holds the buffers and kernels that it uses.
    ///
    /// # Safety
    ///
    /// The owner must be capturing the stream until this returns. `needs` and any borrowed memory must
    /// outlive the replays, and the caller must order those with all other uses of the buffers.
    pub unsafe fn join_capture<T, E: From<Error>>(
        &self,
        needs: &mut GraphNeeds,
        work: impl FnOnce() -> Result<T, E>,
    ) -> Result<T, E> {
        let _joined = Joined::begin(self, needs)?;
        work()
    }

    /// Whether something keeps an allocation alive besides its owner and this stream's capture: a
    /// graph, say.
    pub fn shares(&self, allocation: Allocation) -> bool {
        let (capture, key) = (lock(&self.0.capture), Arc::as_ptr(allocation.0).addr());
        let is_captured = capture
            .as_ref()
            .is_some_and(|capture| capture.accesses.contains_key(&key));
        Arc::strong_count(allocation.0) > 1 + usize::from(is_captured)
    }

    /// Queues a graph's work, ordered like one launch that makes all its reads and writes.
    pub fn replay(&self, graph: &Graph) -> Result<()> {
        let (theirs, ours) = (&graph.context, self.context());
        require!(
            theirs == ours,
            "replay",
            "a graph of {theirs:?} cannot run on a stream of {ours:?}"
        );
        self.enqueue(
            "replay",
            Mode::Uncaptured,
            &graph.needs.accesses(),
            [],
            |stream| {
                // SAFETY: the graph holds all that its work uses, and `accesses` is the sum of that
                // work's.
                unsafe { call!(cuGraphLaunch(lock(&graph.raw).0, stream)) }
            },
        )
    }
}

/// The driver's description of a graph, which cannot run yet.
struct Template {
    context: Context,
    raw: Handle<CUgraph_st>,
    needs: Capture,
}

impl Template {
    fn new(context: &Context, raw: CUgraph, needs: Capture) -> Self {
        Self {
            context: context.clone(),
            raw: Handle(raw),
            needs,
        }
    }

    fn instantiate(mut self) -> Result<Graph> {
        let _current = self.context.make_current()?;
        let held = hold_for_recording("graph", &self.needs.accesses())?;
        // SAFETY: the template is ours alone, its memory is alive, and the executable graph does
        // not refer to it.
        let raw = unsafe { get!(cuGraphInstantiateWithFlags(_, self.raw.0, 0)) }?;
        drop(held);
        Ok(Graph {
            context: self.context.clone(),
            raw: Mutex::new(Handle(raw)),
            needs: mem::take(&mut self.needs),
        })
    }

    fn update(mut self, graph: &mut Graph) -> Result<Update> {
        let (theirs, ours) = (&graph.context, &self.context);
        require!(
            theirs == ours,
            "update",
            "a graph of {theirs:?} cannot take work of {ours:?}"
        );
        if self.patch(graph)? {
            mem::swap(&mut graph.needs, &mut self.needs);
            return Ok(Update::InPlace);
        }
        *graph = self.instantiate()?;
        Ok(Update::Rebuilt)
    }

    /// Gives whether `graph` took this work in place.
    fn patch(&self, graph: &Graph) -> Result<bool> {
        // A kernel that sets a condition names a node of its own graph.
        if self.needs.flow.has_nodes() || graph.needs.flow.has_nodes() {
            return Ok(false);
        }
        let (_current, mut both) = (self.context.make_current()?, Capture::default());
        [&self.needs, &graph.needs]
            .into_iter()
            .for_each(|needs| both.include(needs));
        // The driver compares the new work with the old, so neither may name what has been
        // unmapped.
        let Ok(_held) = hold_for_recording("update", &both.accesses()) else {
            return Ok(false);
        };
        // SAFETY: both graphs are ours alone. What the old work needs is released after its
        // replays, as on a drop.
        match unsafe {
            call!(cuGraphExecUpdate_v2(
                graph.raw(),
                self.raw.0,
                &mut Default::default()
            ))
        } {
            Err(error)
                if error.status()
                    == Some(Status(CUresult::CUDA_ERROR_GRAPH_EXEC_UPDATE_FAILURE)) =>
            {
                Ok(false)
            }
            outcome => outcome.map(|()| true),
        }
    }
}

impl Drop for Template {
    fn drop(&mut self) {
        let _current = self.context.enter();
        // SAFETY: the template is ours alone.
        _ = unsafe { call!(cuGraphDestroy(self.raw.0)) };
    }
}

/// A capture under way. Dropping it, after an error or a panic, gives the stream back and discards
/// the work.
struct Capturing<'a>(&'a Stream);

impl<'a> Capturing<'a> {
    fn begin(stream: &'a Stream) -> Result<Self> {
        Self::begin_as(stream, false)
    }

    fn begin_child(stream: &'a Stream) -> Result<Self> {
        Self::begin_as(stream, true)
    }

    fn begin_as(stream: &'a Stream, is_child: bool) -> Result<Self> {
        require!(
            stream.0.owned,
            "capture",
            "a borrowed stream cannot be captured: capture an owned one"
        );
        let _current = stream.context().make_current()?;
        let mut capture = lock(&stream.0.capture);
        if capture.is_some() {
            return Err(Error::Capturing("capture"));
        }
        stream.marker_after(stream.0.submitted.load(Ordering::Acquire))?;
        stream.context().capture_began();
        // SAFETY: the stream is alive.
        unsafe { call!(cuStreamBeginCapture_v2(stream.raw(), CAPTURE_MODE)) }
            .inspect_err(|_| stream.context().capture_ended())?;
        let needs = capture.insert(Capture::default());
        needs.flow.is_child = is_child;
        needs.collect(&[], stream.0.green.iter().map(|green| &green.0 as _));
        stream.0.capturing.store(true, Ordering::Release);
        Ok(Self(stream))
    }

    fn finish(self) -> Result<Template> {
        let _current = self.0.context().make_current()?;
        mem::ManuallyDrop::new(self).end()
    }

    fn end(&self) -> Result<Template> {
        let stream = self.0;
        let mut capture = lock(&stream.0.capture);
        let mut needs = capture.take().unwrap_or_default();
        let (template, outcome) = needs.flow.end(stream);
        stream.0.capturing.store(false, Ordering::Release);
        drop(capture);
        stream.context().capture_ended();
        outcome?;
        let mut template = template.expect("a capture that ends well has a graph");
        template.needs = needs;
        Ok(template)
    }
}

impl Drop for Capturing<'_> {
    fn drop(&mut self) {
        let _current = self.0.context().enter();
        _ = self.end();
    }
}

/// Keeps alive what another library's graphs use. See [`Stream::join_capture`].
#[derive(Default)]
pub struct GraphNeeds(Capture);

impl fmt::Debug for GraphNeeds {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("GraphNeeds").finish_non_exhaustive()
    }
}

/// A part in another library's capture, which ends when this is dropped.
struct Joined<'a>(&'a Stream, &'a mut GraphNeeds);

impl<'a> Joined<'a> {
    fn begin(stream: &'a Stream, needs: &'a mut GraphNeeds) -> Result<Self> {
        require!(
            stream.is_borrowed(),
            "join_capture",
            "the stream is not borrowed: call `capture`"
        );
        let mut capture = lock(&stream.0.capture);
        if capture.is_some() {
            return Err(Error::Capturing("join_capture"));
        }
        stream.context().capture_began();
        *capture = Some(Capture::default());
        stream.0.capturing.store(true, Ordering::Release);
        Ok(Self(stream, needs))
    }
}

impl Drop for Joined<'_> {
    fn drop(&mut self) {
        let Self(stream, GraphNeeds(needs)) = self;
        let mut used = lock(&stream.0.capture).take().unwrap_or_default();
        stream.0.capturing.store(false, Ordering::Release);
        used.accesses.retain(|_, (memory, _)| memory.has_owner());
        needs.include(&used);
        stream.context().capture_left();
    }
}

impl Graph {
    /// The driver's handle. A launch of it that does not go through [`Stream::replay`] is not
    /// tracked.
    pub fn raw(&self) -> CUgraphExec {
        lock(&self.raw).0
    }
}

impl fmt::Debug for Graph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Graph").field(&self.raw()).finish()
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        let _current = self.context.enter();
        // SAFETY: the graph is ours, and the driver lets a replay in flight finish.
        _ = unsafe { call!(cuGraphExecDestroy(self.raw())) };
    }
}
