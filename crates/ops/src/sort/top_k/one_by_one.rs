//! Very few of a very short line: a pass over registers for each.

use warploom_runtime::lang::{Integer, SortOrder, Val, Var};

use super::entry::Entry;
use super::{X, choose};
use crate::rows::{Carried, Item, Row};

const PLACE_BITS: u32 = 8;

/// Whether it suits so many of a line of elements of so many bytes.
pub(super) fn suits(k: usize, len: usize, bytes: usize) -> bool {
    let most = if bytes <= 2 { 16 } else { 8 };
    len <= 1 << PLACE_BITS && k <= most && k * len <= 128 * most
}

pub(super) fn select(row: &Row, order: SortOrder) {
    match row.ty(X).bits() {
        ..=16 => select_as::<u32>(row, order),
        32 => select_as::<u64>(row, order),
        _ => select_wide(row, order),
    }
}

/// For keys that leave no room for a place.
fn select_wide(row: &Row, order: SortOrder) {
    type Pair = (Val<u64>, Val<u32>);
    let precedes = |a: Pair, b: Pair| {
        let [a, b] = [a, b].map(|(key, place)| Entry { key, place });
        a.precedes(b)
    };
    let Entry { key, place } = Entry::last();
    let last = (key, place);
    let least = Carried::<Pair>::new(Default::default());
    row.repeat(super::k(row), |rank| {
        let unless_found = |item: Item| {
            let own = (order.radix_key(item.any(X)).typed(), item.place());
            crate::rows::select(precedes(own, least.get()), last, own)
        };
        let first = |a, b| crate::rows::select(precedes(b, a), b, a);
        let (key, place) = row.reduce(last, first, unless_found);
        choose(row, row.threads().thread().eq(0), rank, place);
        least.set((key, place + 1));
    });
}

/// An `E` holds an element's radix key above its place, so no two are equal.
fn select_as<E: Integer>(row: &Row, order: SortOrder) {
    let entry = |item: Item| {
        let key = order.radix_key(item.any(X)).cast(E::TYPE).typed::<E>();
        key << PLACE_BITS | item.place().cast::<E>()
    };
    let least = Var::new(Val::<E>::default());
    row.repeat(super::k(row), |rank| {
        // Those that have been found wrap around to the end.
        let distance = |item: Item| entry(item) - least.get();
        let next = least.get() + row.reduce(Val::from(u64::MAX).cast(), Val::min, distance);
        let is_writer = row.threads().thread().eq(0);
        choose(row, is_writer, rank, next.cast::<u32>() % (1 << PLACE_BITS));
        least.set(next + Val::nearest(1.0));
    });
}
