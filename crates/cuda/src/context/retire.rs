//! Releasing what has no stream-ordered release, so that the GPU must be idle first. Waiting for
//! that would ruin a capture, so during one the release is put off.

use std::mem;

use warploom_sys::driver::CUresult;

use crate::stream::callback::in_callback;
use crate::{Context, Error, Result, Status, lock};

/// Driver calls that release something. It runs with the context current, and must not own anything
/// of this crate.
pub(crate) type Release = Box<dyn FnOnce() + Send + Sync>;

#[derive(Default)]
pub(super) struct Captures {
    active: usize,
    deferred: Vec<Release>,
}

impl Context {
    /// Waits for all work in the context, on every stream. Refused while one of them is being
    /// captured.
    pub fn synchronize(&self) -> Result<()> {
        let _current = self.make_current()?;
        let captures = lock(&self.0.captures);
        if captures.active > 0 {
            return Err(Error::Capturing("synchronize"));
        }
        // SAFETY: the context is current.
        unsafe { call!(cuCtxSynchronize()) }
    }

    /// Runs `release`, with the context current, once the GPU is idle: now, after a wait, or when
    /// the captures under way have ended. It is for another library's objects, which queued work
    /// may still use.
    ///
    /// # Safety
    ///
    /// `release` runs under a lock: it must not panic, nor own or use anything of this crate.
    pub unsafe fn release_when_idle(&self, release: impl FnOnce() + Send + Sync + 'static) {
        self.retire(Box::new(release));
    }

    /// Runs `release` once the GPU is idle, after those that were retired before it.
    pub(crate) fn retire(&self, release: Release) {
        if in_callback() {
            return mem::forget(release);
        }
        let mut captures = lock(&self.0.captures);
        captures.deferred.push(release);
        self.release_retired(&mut captures);
    }

    /// Refuses what the driver or a profiler may answer with a wait for the GPU.
    pub(crate) fn refuse_captures(&self, operation: &'static str) -> Result<()> {
        match lock(&self.0.captures).active {
            0 => Ok(()),
            _ => Err(Error::Capturing(operation)),
        }
    }

    pub(crate) fn capture_began(&self) {
        lock(&self.0.captures).active += 1;
    }

    pub(crate) fn capture_ended(&self) {
        let mut captures = lock(&self.0.captures);
        captures.active -= 1;
        self.release_retired(&mut captures);
    }

    /// The same for a part in another library's capture. That goes on, so nothing is released yet.
    pub(crate) fn capture_left(&self) {
        lock(&self.0.captures).active -= 1;
    }

    fn release_retired(&self, captures: &mut Captures) {
        if captures.active > 0 || captures.deferred.is_empty() {
            return;
        }
        let _current = self.enter();
        // SAFETY: the call takes no arguments.
        let status = unsafe { call!(cuCtxSynchronize()) }
            .err()
            .and_then(|error| error.status());
        // Another library's capture makes the wait fail while work goes on. Otherwise the context
        // is idle or lost.
        if status != Some(Status(CUresult::CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED)) {
            captures.deferred.drain(..).for_each(|release| release());
        }
    }
}

impl Drop for Captures {
    /// A release that never became safe may own host memory that the GPU still knows.
    fn drop(&mut self) {
        self.deferred.drain(..).for_each(mem::forget);
    }
}
