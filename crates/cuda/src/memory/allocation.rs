//! Allocations with their types erased: what is tracked, and how each kind is freed.

use std::any::Any;
use std::fmt;
use std::sync::{Arc, Mutex, OnceLock};

use warploom_sys::driver::{CUdeviceptr, CUstream};

use crate::context::retire::Release;
use crate::memory::mapped::Slot;
use crate::stream::callback::in_callback;
use crate::stream::order::{History, Use};
use crate::{Context, Result, lock};

/// The driver aligns every allocation to this many bytes.
const ALIGNMENT: usize = 256;

/// The allocation behind a buffer or a view, whatever its element type.
#[derive(Clone, Copy, Debug)]
pub struct Allocation<'a>(pub(crate) &'a Arc<Memory>);

impl<'a> Allocation<'a> {
    /// Says that some work reads it.
    pub fn read(self) -> Access<'a> {
        Access {
            memory: self.0,
            write: false,
        }
    }

    /// Says that some work writes it, and perhaps reads it too.
    pub fn write(self) -> Access<'a> {
        Access {
            memory: self.0,
            write: true,
        }
    }

    /// The context that it belongs to.
    pub fn context(self) -> &'a Context {
        &self.0.context
    }

    /// A reference with no type of this crate in it, for a layer that serves other devices too.
    #[inline]
    pub fn as_any(self) -> &'a (dyn Any + Send + Sync) {
        self.0
    }

    /// The inverse of [`as_any`](Self::as_any).
    #[inline]
    pub fn from_any(any: &'a (dyn Any + Send + Sync)) -> Option<Self> {
        any.downcast_ref().map(Self)
    }
}

/// A statement that a launch reads or writes an [`Allocation`].
#[derive(Clone, Copy, Debug)]
pub struct Access<'a> {
    pub(crate) memory: &'a Arc<Memory>,
    pub(crate) write: bool,
}

/// Shared by a buffer and the graphs that use it.
pub(crate) struct Memory {
    pub context: Context,
    pub history: Mutex<History>,
    /// Unset where there is nothing to free, as for an empty buffer or a borrowed pointer.
    pub owned: OnceLock<Owned>,
    /// What it is a part of, which is released after it.
    _whole: Option<Arc<dyn Any + Send + Sync>>,
}

pub(crate) enum Owned {
    /// From a pool, which is the context's own or not.
    Pooled {
        address: CUdeviceptr,
        own_pool: bool,
    },
    /// What stands in for the context's pool, on a GPU that has none.
    Unpooled(CUdeviceptr),
    Words(Slot),
    Retired(Release),
    /// Another library's, which gets it back when this is dropped.
    Foreign(Box<dyn Any + Send + Sync>),
}

impl Memory {
    /// Whether holding it keeps anything alive.
    pub fn has_owner(&self) -> bool {
        self.owned.get().is_some() || self._whole.is_some()
    }

    pub fn new(context: &Context) -> Arc<Self> {
        Arc::new(Self {
            context: context.clone(),
            history: Mutex::default(),
            owned: OnceLock::new(),
            _whole: None,
        })
    }

    /// An allocation that keeps `whole` alive.
    pub fn within(context: &Context, whole: Arc<dyn Any + Send + Sync>) -> Arc<Self> {
        let _whole = Some(whole);
        Arc::new(Self {
            context: context.clone(),
            history: Mutex::default(),
            owned: OnceLock::new(),
            _whole,
        })
    }

    /// Says how to free it, once the GPU is idle.
    pub fn on_release(&self, release: impl FnOnce() + Send + Sync + 'static) {
        _ = self.owned.set(Owned::Retired(Box::new(release)));
    }

    /// Whether peer access reaches it.
    pub fn peers_see(&self) -> bool {
        matches!(
            self.owned.get(),
            Some(Owned::Pooled { own_pool: true, .. } | Owned::Unpooled(_))
        )
    }

    /// Runs `call` unless the memory has been revoked, which it cannot be meanwhile.
    pub fn while_usable<T>(
        &self,
        operation: &'static str,
        call: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        let history = lock(&self.history);
        history.permit(operation, false).and_then(|()| call())
    }

    /// Makes the host wait for the work on it that is `wanted`.
    pub fn wait_for(&self, wanted: impl Fn(&Use) -> bool) {
        self.for_pending(|work| {
            if wanted(work) {
                work.event()?.synchronize()
            } else {
                Ok(())
            }
        });
    }

    /// Makes `stream`, whose context is current, wait for all work on it.
    pub fn enqueue_wait(&self, stream: CUstream) {
        self.for_pending(|work| work.event()?.enqueue_wait(stream));
    }

    /// Where `wait` fails, the host waits for that work's whole context.
    fn for_pending(&self, wait: impl Fn(&Use) -> Result<()>) {
        // Nothing is released from a callback, and a copy that is waiting for one may hold the
        // history.
        if in_callback() {
            return;
        }
        let last_uses = lock(&self.history).before_write().to_vec();
        for work in last_uses
            .iter()
            .filter(|work| !work.is_finished() && wait(work).is_err())
        {
            let _current = work.stream.context().enter();
            // SAFETY: the call takes no arguments.
            _ = unsafe { call!(cuCtxSynchronize()) };
        }
    }

    /// Frees pooled memory after all the work that touched it, without making the host wait.
    fn free(&self, address: CUdeviceptr) {
        let _current = self.context.enter();
        let history = lock(&self.history);
        let last_uses = history.before_write();

        // A free on the stream that used it needs no event, and lets that stream reuse the memory
        // at once. That stream must not be capturing, and a drop never waits for its lock.
        if let Some(stream) = last_uses.last().map(|last| &last.stream)
            && stream.0.owned
            && *stream.context() == self.context
            && last_uses.iter().all(|work| work.precedes(stream))
            && let Ok(capture) = stream.0.capture.try_lock()
            && capture.is_none()
        {
            // SAFETY: the memory is ours, and all work on it comes before this point of the stream.
            _ = unsafe { call!(cuMemFreeAsync(address, stream.raw())) };
            return;
        }

        drop(history);
        self.enqueue_wait(self.context.cleanup_stream());
        // SAFETY: the memory is ours, and either the stream or the host waits for all work on it.
        _ = unsafe { call!(cuMemFreeAsync(address, self.context.cleanup_stream())) };
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        match self.owned.take() {
            Some(Owned::Pooled { address, .. }) => self.free(address),
            Some(Owned::Words(_)) if in_callback() => {}
            Some(Owned::Words(slot)) => {
                let _current = self.context.enter();
                self.enqueue_wait(self.context.cleanup_stream());
                lock(self.context.slab()).retired.push(slot);
            }
            Some(Owned::Foreign(owner)) if in_callback() => std::mem::forget(owner),
            Some(Owned::Foreign(owner)) => {
                self.wait_for(|_| true);
                drop(owner);
            }
            owned => {
                // A release waits for its own context alone.
                self.wait_for(|work| *work.stream.context() != self.context);
                match owned {
                    Some(Owned::Retired(release)) => self.context.retire(release),
                    Some(Owned::Unpooled(address)) => {
                        self.context.retire(Box::new(move || {
                            // SAFETY: the memory is ours, and the GPU is idle by then.
                            _ = unsafe { call!(cuMemFree_v2(address)) }
                        }));
                    }
                    _ => {}
                }
            }
        }
    }
}

impl fmt::Debug for Memory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Memory")
            .field("context", &self.context)
            .finish_non_exhaustive()
    }
}

/// The size of an allocation of `len` values of `T`.
pub(crate) fn byte_size<T>(operation: &'static str, len: usize) -> Result<usize> {
    require!(
        align_of::<T>() <= ALIGNMENT,
        operation,
        "an alignment of {} is above {ALIGNMENT}",
        align_of::<T>()
    );
    let bytes = len
        .checked_mul(size_of::<T>())
        .filter(|&bytes| isize::try_from(bytes).is_ok());
    bytes.ok_or_else(|| {
        invalid!(
            operation,
            "{len} values of {} bytes overflow the address space",
            size_of::<T>()
        )
    })
}

/// The number of values of `T` in an allocation of `bytes`.
pub(crate) fn whole_values<T>(operation: &'static str, bytes: usize) -> Result<usize> {
    let size = byte_size::<T>(operation, 1)?;
    require!(
        size > 0 && bytes.is_multiple_of(size),
        operation,
        "{bytes} bytes do not divide into values of {size}"
    );
    Ok(bytes / size)
}
