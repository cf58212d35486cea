//! Streams: queues of work that runs in order.

pub(crate) mod callback;
mod event;
pub(crate) mod order;
pub(crate) mod per_thread;

use std::fmt;
use std::ops::RangeInclusive;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use warploom_sys::driver::{CUstream, CUstream_flags, CUstream_st};

pub use callback::Completion;
pub use event::Event;

use crate::error::is_ready;
use crate::graph::Capture;
use crate::stream::order::Mode;
use crate::{Access, Context, Error, GreenContext, Handle, KeepAlive, Result};

/// `CU_STREAM_PER_THREAD`: one handle, which names a different stream on each thread.
const PER_THREAD: usize = 2;

/// A queue of work on a GPU. Cheap to clone; the clones are the same stream.
#[derive(Clone)]
pub struct Stream(pub(crate) Arc<Queue>);

/// Each piece of work gets a ticket, counting from one.
pub(crate) struct Queue {
    context: Context,
    raw: Handle<CUstream_st>,
    pub owned: bool,
    /// The multiprocessors that it is kept to.
    pub green: Option<GreenContext>,
    /// Held while work is queued, so that tickets follow the stream's order.
    pub capture: Mutex<Option<Capture>>,
    /// Whether `capture` holds one, for readers that should not wait for the lock.
    pub capturing: AtomicBool,
    /// The last ticket given to the driver.
    pub submitted: AtomicU64,
    /// The last ticket that the host has seen finish.
    pub finished: AtomicU64,
    /// The latest event recorded for other streams to wait on, and the last ticket before it.
    pub marker: Mutex<Option<(u64, Arc<Event>)>>,
}

impl Context {
    /// A new stream. It does not synchronise with the legacy default stream.
    pub fn stream(&self) -> Result<Stream> {
        let _current = self.make_current()?;
        // SAFETY: the context is current.
        let raw = unsafe { get!(cuStreamCreate(_, CUstream_flags::CU_STREAM_NON_BLOCKING.0)) }?;
        Ok(Stream::new(self, raw, true, None))
    }

    /// The priorities that a stream can have. The lowest number is the most urgent, and zero is the
    /// default.
    pub fn stream_priorities(&self) -> Result<RangeInclusive<i32>> {
        let (_current, mut greatest) = (self.make_current()?, 0);
        // SAFETY: the call only writes its outputs.
        let least = unsafe { get!(cuCtxGetStreamPriorityRange(_, &mut greatest)) }?;
        Ok(greatest..=least)
    }

    /// A new stream whose blocks are started before those of streams with a higher number.
    pub fn stream_with_priority(&self, priority: i32) -> Result<Stream> {
        let range = self.stream_priorities()?;
        require!(
            range.contains(&priority),
            "stream",
            "the priority {priority} is not within {range:?}"
        );
        let _current = self.make_current()?;
        // SAFETY: the context is current.
        let raw = unsafe {
            get!(cuStreamCreateWithPriority(
                _,
                CUstream_flags::CU_STREAM_NON_BLOCKING.0,
                priority
            ))
        }?;
        Ok(Stream::new(self, raw, true, None))
    }
}

impl Stream {
    pub(crate) fn new(
        context: &Context,
        raw: CUstream,
        owned: bool,
        green: Option<GreenContext>,
    ) -> Self {
        Self(Arc::new(Queue {
            context: context.clone(),
            raw: Handle(raw),
            owned,
            green,
            capture: Mutex::default(),
            capturing: AtomicBool::new(false),
            submitted: AtomicU64::new(0),
            finished: AtomicU64::new(0),
            marker: Mutex::default(),
        }))
    }

    /// Borrows another library's stream, or the legacy or per-thread default one. It is never
    /// destroyed, and work on it is ordered like any other, at the cost of an event each time.
    ///
    /// # Safety
    ///
    /// Whenever the result or a clone of it is used, `raw` must be a live stream of `context` that
    /// is not being captured, but within [`join_capture`](Self::join_capture). Its owner may destroy it after that, even while buffers that it
    /// worked on live.
    pub unsafe fn borrow_raw(context: &Context, raw: CUstream) -> Self {
        Self::new(context, raw, false, None)
    }

    /// The context that the stream belongs to.
    pub fn context(&self) -> &Context {
        &self.0.context
    }

    /// The driver's handle. Work queued on it directly is not tracked: [`submit`](Self::submit) is
    /// the tracked way.
    pub fn raw(&self) -> CUstream {
        self.0.raw.0
    }

    /// Whether it is another library's, from [`borrow_raw`](Self::borrow_raw).
    pub fn is_borrowed(&self) -> bool {
        !self.0.owned
    }

    /// Whether work on this stream is being [captured](Self::capture), rather than run.
    #[inline]
    pub fn is_capturing(&self) -> bool {
        self.0.capturing.load(Ordering::Acquire)
    }

    /// Waits for the work queued so far. Refused in a capture.
    pub fn synchronize(&self) -> Result<()> {
        if self.is_capturing() {
            return Err(Error::Capturing("synchronize"));
        }
        let ticket = self.0.submitted.load(Ordering::Acquire);
        let _current = self.context().make_current()?;
        self.finish(ticket)
    }

    /// Whether the work queued so far is done. Refused in a capture.
    pub fn is_done(&self) -> Result<bool> {
        if self.is_capturing() {
            return Err(Error::Capturing("query"));
        }
        let _current = self.context().make_current()?;
        // SAFETY: the stream is alive.
        is_ready(unsafe { call!(cuStreamQuery(self.raw())) })
    }

    /// Its priority: see [`Context::stream_priorities`].
    pub fn priority(&self) -> Result<i32> {
        let (_current, mut priority) = (self.context().make_current()?, 0);
        // SAFETY: the stream is alive.
        unsafe { call!(cuStreamGetPriority(self.raw(), &mut priority)) }.map(|()| priority)
    }

    /// Queues work through raw calls, such as a library's, in order with everything else that
    /// touches `accesses`.
    ///
    /// `work` gets the stream's handle, with the context current. If the stream is being captured,
    /// the graph keeps `accesses` and `keep_alive` alive.
    ///
    /// # Safety
    ///
    /// What `work` queues must be on that stream, and may touch memory from this crate only as
    /// `accesses` says. `work` runs under locks: it must not panic, nor use this crate's streams or
    /// buffers.
    pub unsafe fn submit<T, E: From<Error>>(
        &self,
        accesses: &[Access<'_>],
        keep_alive: &[&dyn KeepAlive],
        work: impl FnOnce(CUstream) -> Result<T, E>,
    ) -> Result<T, E> {
        self.enqueue(
            "submit",
            Mode::Kernel,
            accesses,
            keep_alive.iter().copied(),
            work,
        )
    }

    /// Waits for the stream, whose work up to `ticket` has been queued. The context must be
    /// current.
    pub(crate) fn finish(&self, ticket: u64) -> Result<()> {
        // SAFETY: the stream is alive.
        unsafe { call!(cuStreamSynchronize(self.raw())) }?;
        if self.is_sequential() {
            self.0.finished.fetch_max(ticket, Ordering::AcqRel);
        }
        Ok(())
    }

    /// Whether all work through this handle runs in the order of its tickets.
    pub(crate) fn is_sequential(&self) -> bool {
        self.raw().addr() != PER_THREAD
    }
}

impl PartialEq for Stream {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Stream {}

impl fmt::Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Stream").field(&self.raw()).finish()
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        if self.owned {
            let _current = self.context.enter();
            // SAFETY: the stream is ours, no allocation remembers it, and the driver finishes its
            // pending work.
            _ = unsafe { call!(cuStreamDestroy_v2(self.raw.0)) };
        }
    }
}
