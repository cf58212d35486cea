//! The first k of a line, for little more than two comparisons of each element.
//!
//! The line is cut into at least 2k pieces. If k pieces have an element within some bound, so has the
//! line, and few more than k elements are. Those are listed in shared memory, and every pair is compared.
//! Where ties overfill the list, its own k-th is a tighter bound, and it is gathered again.

use warploom_runtime::lang::{
    Element, InOut, Integer, SortOrder, Val, Var, block_size, device, shared, shared_scope, unroll,
    when,
};

use super::entry::Entry;
use super::runs::{better, worst};
use super::{BESTS_BY_RANK, RUN_LENGTH, RUNS, RUNS_BY_RANK, X, X_BY_PLACE, choose};
use crate::rows::{Item, Problem, Row};

/// The entries of a vector.
const BATCH: u32 = 4;

/// The entries of the list for up to `most` elements. A row has a thread for each.
pub(super) fn capacity(most: usize) -> usize {
    2 * most.max(2 * BATCH as usize)
}

/// Whether lines are long enough to hide the comparisons of all pairs, and are still read in whole
/// sectors with so many threads for each.
pub(super) fn suits(most: usize, lines: &Problem) -> bool {
    lines.width() >= most * (most / 2).max(8) && (most <= 16 || !lines.lies_across_rows())
}

/// An array for each of the block's rows, of which this is the thread's own. Their vectors alternate, so
/// that rows in one warp reach different banks.
fn array<T: Element>(row: &Row, len: u32) -> InOut<T> {
    let threads = row.threads();
    let all = shared::<T, 3>([len.div_ceil(BATCH), block_size() / threads.threads(), BATCH]);
    all.transform(|layout| layout.freeze(1, threads.group()).merge(0..2))
}

struct List<'a, K> {
    row: &'a Row<'a>,
    capacity: u32,
    keys: InOut<K>,
    places: InOut<u32>,
}

impl<'a, K: Integer> List<'a, K> {
    fn new(row: &'a Row<'a>, capacity: u32) -> Self {
        Self {
            row,
            capacity,
            keys: array(row, capacity),
            places: array(row, capacity),
        }
    }

    fn load(&self, first: Val<u32>, count: u32) -> Vec<Entry<K>> {
        let keys = self.keys.load_padded(first, count);
        let both = keys.into_iter().zip(self.places.load_padded(first, count));
        both.map(|(key, place)| Entry { key, place }).collect()
    }

    fn store(&self, index: Val<u32>, entry: Entry<K>) {
        self.keys.store_clipped(index, &[entry.key]);
        self.places.store_clipped(index, &[entry.place]);
    }

    /// Fills it with what precedes nothing.
    fn clear(&self) {
        self.store(self.row.threads().thread(), Entry::last());
    }

    /// Visits this thread's entry, if it is among the first so many, with its rank.
    #[device]
    fn rank(&self, count: Val<u32>, visit: &dyn Fn(Entry<K>, Val<u32>)) {
        let index = self.row.threads().thread();
        if index < count {
            let own = self.load(index, 1)[0];
            let rank = Var::new(0);
            for first in (0..count).step_by(4 * BATCH) {
                for other in unroll(self.load(first, 4 * BATCH)) {
                    rank += other.precedes(own).cast::<u32>();
                }
            }
            visit(own, rank.get());
        }
    }
}

/// Selects up to `most` elements, a power of two. They are compared as `W`s, whose radix keys are `K`s.
pub(super) fn select<W: Element, K: Integer>(row: &Row, order: SortOrder, most: usize) {
    shared_scope(|| {
        let bound = List::<K>::new(row, 1);
        let list = List::new(row, capacity(most) as u32);
        let count = array::<u32>(row, 1);
        let empty = || {
            list.clear();
            count.store_clipped(row.threads().thread() * BATCH, &[0.into()]);
        };
        empty();
        let coarse = match row.has(RUNS) {
            true => bound_of_runs::<W, K>(row, order, &bound),
            false => bound_of_pieces(row, order, list.capacity, &bound),
        };
        gather(row, order, coarse, [&bound, &list], &count, &empty);
    });
}

fn key_of<W: Element, K: Integer>(order: SortOrder, value: Val<W>) -> Val<K> {
    order.radix_key(value).typed()
}

/// Leaves in `bound` the last entry that the k-th run's best element can have, and gives its value.
fn bound_of_runs<W: Element, K: Integer>(row: &Row, order: SortOrder, bound: &List<K>) -> Val<W> {
    let last = super::k(row) - 1;
    let value = row.read::<W>(BESTS_BY_RANK, last);
    let end = (row.read::<u32>(RUNS_BY_RANK, last) + 1) * row.read::<u32>(RUN_LENGTH, 0);
    let entry = Entry {
        key: key_of(order, value),
        place: end - 1,
    };
    bound.store(row.threads().thread() * BATCH, entry);
    row.sync();
    value
}

/// Likewise for the k-th among the best elements of so many pieces, each of some threads' elements.
#[device]
fn bound_of_pieces<W: Element, K: Integer>(
    row: &Row,
    order: SortOrder,
    pieces: u32,
    bound: &List<K>,
) -> Val<W> {
    let threads = row.threads();
    let better = |a, b| better::<W>(order, a, b);
    let own = row.reduce_in_thread(worst(order), better, |item| item.read(X));
    let together = (threads.threads() / pieces).min(threads.threads() / threads.warps());
    let fold = |best: Val<W>, bit: u32| better(best, threads.warp().shuffle_xor(best, 1 << bit));
    let best = (0..together.ilog2()).fold(own, fold);

    // A piece with no element has the worst value, which bounds nothing.
    let list = List::<K>::new(row, threads.threads() / together);
    let values = array::<W>(row, list.capacity + 1);
    if threads.thread() % together == 0 {
        let place = threads.thread() / together;
        let key = key_of(order, best);
        list.store(place, Entry { key, place });
        values[place] = best;
    }
    row.sync();
    list.rank(list.capacity.into(), &|entry, rank| {
        if rank + 1 == super::k(row) {
            let place = Entry::<K>::last().place;
            bound.store(0.into(), Entry { place, ..entry });
            values[list.capacity] = values[entry.place];
        }
    });
    row.sync();
    values[list.capacity]
}

/// Visits each of this thread's candidates, with a way to find its place.
#[device]
fn each_candidate<W: Element>(row: &Row, visit: impl Fn(Val<W>, Val<bool>, &dyn Fn() -> Val<u32>)) {
    let length = || row.read::<u32>(RUN_LENGTH, 0);
    let place = |item: Item| match row.has(RUNS) {
        true => item.read::<u32>(RUNS) * length() + (item.place() & (length() - 1)),
        false => item.place(),
    };
    row.each(|item| visit(item.read(X), item.is_present(), &|| place(item)));
    if row.has(RUNS) {
        let threads = row.threads();
        let len = row.free_extent(X_BY_PLACE);
        let whole = len & !(length() - 1);
        for place in (whole + threads.thread()..len).step_by(threads.threads()) {
            visit(row.read(X_BY_PLACE, place), true.into(), &|| place);
        }
    }
}

/// Lists the elements within the bound, none of which is worse than `coarse`, and chooses the first k.
#[device]
fn gather<W: Element, K: Integer>(
    row: &Row,
    order: SortOrder,
    coarse: Val<W>,
    [bound, list]: [&List<K>; 2],
    count: &InOut<u32>,
    empty: &dyn Fn(),
) {
    let k = super::k(row);
    loop {
        let last = bound.load(0.into(), 1)[0];
        each_candidate::<W>(row, |value, is_present, place| {
            let is_worse = match order {
                SortOrder::Ascending => value > coarse,
                SortOrder::Descending => value < coarse,
            };
            when(!is_worse & is_present, || {
                let entry = Entry {
                    key: key_of(order, value),
                    place: place(),
                };
                if !last.precedes(entry) {
                    list.store(count.atomic_add(0, 1), entry);
                }
            });
        });
        row.sync();
        let is_whole = count[0] <= list.capacity;
        list.rank(count[0].min(list.capacity), &|entry, rank| {
            choose(row, is_whole & (rank < k), rank, entry.place);
            if rank + 1 == k {
                bound.store(0.into(), entry);
            }
        });
        if !row.any_row(!is_whole) {
            break;
        }
        row.sync();
        empty();
        row.sync();
    }
}
