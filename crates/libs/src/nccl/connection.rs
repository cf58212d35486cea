//! The life of a communicator's handle. Its calls do not block, so its lock is never held for long,
//! and an abort from another thread always gets in.

use std::ffi::CStr;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};
use std::{ptr, thread};

use warploom_cuda::Context;
use warploom_sys::LoadError;
use warploom_sys::nccl::*;

use super::OPERATION;
use crate::error::check;
use crate::handle::lock;
use crate::{Error, Result};

/// A wait spins for this long, and then sleeps for this long between polls.
const POLL: Duration = Duration::from_micros(200);

status!(ncclResult_t, last_error);

fn last_error() -> String {
    // SAFETY: the argument is unused, and the result is a C string that NCCL keeps.
    let text = unsafe {
        ncclGetLastError(ptr::null_mut())
            .ok()
            .filter(|it| !it.is_null())
            .map(|it| CStr::from_ptr(it))
    };
    text.unwrap_or_default().to_string_lossy().trim().to_owned()
}

/// Checks a call that may go on in the background.
pub fn started(call: &'static str, outcome: Result<ncclResult_t, LoadError>) -> Result<()> {
    if let Ok(ncclResult_t::ncclInProgress) = outcome {
        Ok(())
    } else {
        check(call, outcome)
    }
}

#[derive(Debug)]
struct Raw(ncclComm_t);

// SAFETY: NCCL does not tie a communicator to a thread.
unsafe impl Send for Raw {}
// SAFETY: every use of the pointer is unsafe.
unsafe impl Sync for Raw {}

impl Raw {
    /// # Safety
    ///
    /// `release` must be the last call on it.
    unsafe fn end(self, release: unsafe fn(ncclComm_t) -> Result<ncclResult_t, LoadError>) {
        // SAFETY: the handle is ours.
        _ = unsafe { release(self.0) };
    }
}

#[derive(Debug)]
pub struct Connection {
    pub context: Context,
    pub timeout: Duration,
    /// Each graph that captured its work holds a share.
    pub graphs: Arc<()>,
    /// None after an abort.
    raw: Mutex<Option<Raw>>,
}

impl Connection {
    pub fn new(context: &Context, raw: ncclComm_t, timeout: Duration) -> Self {
        Self {
            context: context.clone(),
            timeout,
            graphs: Arc::new(()),
            raw: Mutex::new(Some(Raw(raw))),
        }
    }

    pub fn with<T>(&self, calls: impl FnOnce(ncclComm_t) -> Result<T>) -> Result<T> {
        let raw = lock(&self.raw);
        calls(
            raw.as_ref()
                .ok_or_else(|| incomplete("the communicator has been aborted".into()))?
                .0,
        )
    }

    /// Whether no call is in progress.
    pub fn is_settled(&self) -> Result<bool> {
        let mut state = ncclResult_t::ncclSuccess;
        // SAFETY: the call only writes its output.
        self.with(|raw| unsafe { call!(ncclCommGetAsyncError(raw, &mut state)) })?;
        started("NCCL's background work", Ok(state)).map(|()| state == ncclResult_t::ncclSuccess)
    }

    pub fn settle(&self) -> Result<()> {
        self.poll(self.timeout, || Ok(true))
    }

    /// Waits until it has settled and `is_done`. If NCCL fails or the time runs out, it aborts.
    pub fn poll<E: From<crate::Error>>(
        &self,
        timeout: Duration,
        is_done: impl Fn() -> Result<bool, E>,
    ) -> Result<(), E> {
        let start = Instant::now();
        loop {
            // In this order, work that ended because of a failure is not taken to be done.
            let is_done = is_done()?;
            if self.is_settled().inspect_err(|_| self.abort())? && is_done {
                return Ok(());
            }
            match start.elapsed() {
                waited if waited > timeout => break,
                waited if waited < POLL => thread::yield_now(),
                _ => thread::sleep(POLL),
            }
        }
        self.abort();
        let reason = format!(
            "the other ranks did not answer in {timeout:?}, so the communicator was aborted"
        );
        Err(incomplete(reason).into())
    }

    pub fn abort(&self) {
        let Some(raw) = lock(&self.raw).take() else {
            return;
        };
        // SAFETY: no call on it is under way, and none can follow. NCCL selects its GPU by itself.
        let abort = move || unsafe { raw.end(ncclCommAbort) };
        // NCCL stops its kernels at once, but then waits for every graph to be dropped, which may
        // be this thread's job.
        if Arc::strong_count(&self.graphs) > 1 {
            _ = thread::Builder::new().spawn(abort)
        } else {
            abort()
        }
    }
}

impl Drop for Connection {
    /// Lets queued work finish, unless that fails or takes too long.
    fn drop(&mut self) {
        let _current = self.context.make_current();
        // SAFETY: the handle is alive.
        let finalize =
            self.with(|raw| started("ncclCommFinalize", unsafe { ncclCommFinalize(raw) }));
        if finalize.and_then(|()| self.settle()).is_err() {
            self.abort();
        }
        if let Some(raw) = lock(&self.raw).take() {
            // SAFETY: nothing else has the handle, which owns nothing of the CUDA layer's.
            unsafe {
                self.context
                    .release_when_idle(move || raw.end(ncclCommDestroy))
            };
        }
    }
}

fn incomplete(reason: String) -> Error {
    Error::Incomplete {
        operation: OPERATION,
        reason,
    }
}
