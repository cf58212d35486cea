//! The few kernels of a plan.

use std::fmt;
use std::sync::OnceLock;

use warploom_runtime::{Kernel, Result};

/// What has been compiled so far, by what sets each apart: a list that only grows, so that a run needs no lock to borrow
/// from it.
pub(crate) struct Cache<K, V>(OnceLock<Box<(K, V, Self)>>);

/// Kernels with the parameters `P`.
pub(crate) type Kernels<K, P> = Cache<K, Kernel<P>>;

impl<K: PartialEq, V> Cache<K, V> {
    pub(crate) fn get(&self, key: K, compile: impl FnOnce() -> Result<V>) -> Result<&V> {
        let mut list = self;
        while let Some((own, value, rest)) = list.0.get().map(Box::as_ref) {
            if *own == key {
                return Ok(value);
            }
            list = rest;
        }
        Ok(list.append(Box::new((key, compile()?, Self::default()))))
    }

    /// Other threads may be doing the same.
    fn append(&self, entry: Box<(K, V, Self)>) -> &V {
        let mut entry = Some(entry);
        let (own, first, rest) = &**self.0.get_or_init(|| entry.take().expect("it is taken once"));
        entry.filter(|entry| entry.0 != *own).map_or(first, |entry| rest.append(entry))
    }
}

impl<K, V> Default for Cache<K, V> {
    fn default() -> Self {
        Self(OnceLock::new())
    }
}

impl<K, V> fmt::Debug for Cache<K, V> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Cache").finish_non_exhaustive()
    }
}
