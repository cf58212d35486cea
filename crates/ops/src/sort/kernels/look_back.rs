//! Merrill and Garland's decoupled look-back: in one pass, each tile learns how many items the tiles
//! before it have, from the counts that they publish.
//!
//! The counters start as zeros. The first word of their first line counts the tiles that have started,
//! and each tile has a later line.

use warploom_runtime::lang::{InOut, Val, Var, device};

/// A status is zero until it is known. With this bit it is the count of its tile and all before it,
/// and without it one more than the tile's own count.
const IS_PREFIX: u32 = 1 << 31;

/// One tile's status, for the items that one column counts.
pub(super) struct Status<'a> {
    pub(super) counters: &'a InOut<u32, 2>,
    pub(super) line: Val<u32>,
    pub(super) column: Val<u32>,
}

impl Status<'_> {
    /// Publishes the tile's own count.
    pub(super) fn publish_count(&self, count: Val<u32>) {
        self.counters
            .atomic_store((self.line, self.column), count + 1);
    }

    /// Publishes that of the tile and all before it.
    pub(super) fn publish_prefix(&self, prefix: Val<u32>) {
        self.counters
            .atomic_store((self.line, self.column), IS_PREFIX | prefix);
    }

    /// The count of the tiles before this one, of which the first publishes a prefix.
    #[device]
    pub(super) fn look_back(&self) -> Val<u32> {
        let line = Var::new(self.line - 1);
        let counted = Var::new(0);
        loop {
            let status = self.counters.atomic_load((line, self.column));
            if status >= IS_PREFIX {
                return status - IS_PREFIX + counted;
            }
            if status > 0 {
                counted += status - 1;
                line -= 1;
            }
        }
    }
}
