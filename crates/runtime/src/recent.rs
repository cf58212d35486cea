//! What a kernel remembers of its launches.

use std::hash::BuildHasher;

use foldhash::fast::RandomState;
use smallvec::SmallVec;

/// A model's layers make about so many launches of one kernel, again and again.
const CAPACITY: usize = 128;

/// Values by the bits of some arguments. Once it is full a new one takes an old one's place, so that memory stays flat
/// however many threads take turns at it.
#[derive(Debug)]
pub(crate) struct Recent<V> {
    hasher: RandomState,
    hashes: Vec<u64>,
    entries: Vec<(SmallVec<[u64; 64]>, V)>,
}

impl<V> Recent<V> {
    pub(crate) fn new() -> Self {
        Self {
            hasher: RandomState::default(),
            hashes: Vec::with_capacity(CAPACITY),
            entries: Vec::with_capacity(CAPACITY),
        }
    }

    pub(crate) fn get(&self, arguments: &[u64]) -> Option<&V> {
        let hash = self.hasher.hash_one(arguments);
        let (own, value) = &self.entries[self.hashes.iter().position(|&other| other == hash)?];
        (own[..] == *arguments).then_some(value)
    }

    pub(crate) fn insert(&mut self, arguments: &[u64], value: V) {
        let (hash, entry) = (self.hasher.hash_one(arguments), (SmallVec::from_slice(arguments), value));
        if self.entries.len() < CAPACITY {
            self.hashes.push(hash);
            self.entries.push(entry);
        } else {
            // Were it the oldest that went, a cycle of one launch more would never find any.
            let place = hash as usize % CAPACITY;
            (self.hashes[place], self.entries[place]) = (hash, entry);
        }
    }
}

#[test]
fn it_finds_only_what_it_was_given_and_stays_bounded() {
    let (mut recent, all) = (Recent::new(), 0..4 * CAPACITY as u64);
    for key in all.clone() {
        assert_eq!(recent.get(&[7, key]), None);
        recent.insert(&[7, key], key);
        assert_eq!(recent.get(&[7, key]), Some(&key));
    }
    assert_eq!(
        all.filter(|&key| recent.get(&[7, key]).inspect(|&&found| assert_eq!(found, key)).is_some()).count(),
        CAPACITY
    );
}
