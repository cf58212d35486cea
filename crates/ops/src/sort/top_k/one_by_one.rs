//! Very few of a very short line: a pass over registers for each.

use warploom_runtime::lang::{Integer, SortOrder, Val, Var};

use super::{X, choose};
use crate::rows::{Item, Row};

const PLACE_BITS: u32 = 8;

/// Whether it suits so many of a line of elements of so many bytes.
pub(super) fn suits(k: usize, len: usize, bytes: usize) -> bool {
    bytes <= 4 && matches!((k, len), (..=2, ..=256) | (..=8, ..=64))
}

pub(super) fn select(row: &Row, order: SortOrder) {
    match row.ty(X).bits() {
        ..=16 => select_as::<u32>(row, order),
        _ => select_as::<u64>(row, order),
    }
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
