//! The few kernels of a plan.

use std::collections::HashMap;
use std::fmt;
use std::hash::Hash;
use std::sync::{Arc, Mutex, PoisonError};

use warploom_runtime::{Kernel, Result};

/// What has been compiled so far, by what sets each apart.
pub(crate) struct Cache<K, V>(Mutex<HashMap<K, Arc<V>>>);

/// Kernels with the parameters `P`.
pub(crate) type Kernels<K, P> = Cache<K, Kernel<P>>;

impl<K: Hash + Eq, V> Cache<K, V> {
    pub(crate) fn get(&self, key: K, compile: impl FnOnce() -> Result<V>) -> Result<Arc<V>> {
        let entries = || self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let known = entries().get(&key).cloned();
        known.map_or_else(|| compile().map(|value| entries().entry(key).or_insert(value.into()).clone()), Ok)
    }
}

impl<K, V> Default for Cache<K, V> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<K, V> fmt::Debug for Cache<K, V> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Cache").finish_non_exhaustive()
    }
}
