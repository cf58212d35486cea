//! The few kernels of a plan.

use std::collections::HashMap;
use std::fmt;
use std::hash::Hash;
use std::sync::{Mutex, PoisonError};

use warploom_runtime::{Kernel, Result};

/// The kernels with the parameters `P` that have been needed so far, by what sets them apart.
pub(crate) struct Kernels<K, P>(Mutex<HashMap<K, Kernel<P>>>);

impl<K: Hash + Eq, P> Kernels<K, P> {
    pub(crate) fn get(&self, key: K, compile: impl FnOnce() -> Result<Kernel<P>>) -> Result<Kernel<P>> {
        let kernels = || self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let known = kernels().get(&key).cloned();
        known.map_or_else(|| compile().map(|kernel| kernels().entry(key).or_insert(kernel).clone()), Ok)
    }
}

impl<K, P> Default for Kernels<K, P> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<K, P> fmt::Debug for Kernels<K, P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Kernels").finish_non_exhaustive()
    }
}
