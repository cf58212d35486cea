//! What orders the elements of a line.

use warploom_runtime::lang::{Integer, Val};

/// An element's radix key and its place, so no two are equal.
#[derive(Clone, Copy)]
pub(super) struct Entry<K> {
    pub(super) key: Val<K>,
    pub(super) place: Val<u32>,
}

impl<K: Integer> Entry<K> {
    pub(super) fn last() -> Self {
        Self {
            key: Val::from(u64::MAX).cast(),
            place: u32::MAX.into(),
        }
    }

    pub(super) fn precedes(self, other: Self) -> Val<bool> {
        if size_of::<K>() == 4 {
            let [a, b] =
                [self, other].map(|it| it.key.cast::<u64>() << 32 | it.place.cast::<u64>());
            return a.lt(b);
        }
        self.key.lt(other.key) | self.key.eq(other.key) & self.place.lt(other.place)
    }
}
