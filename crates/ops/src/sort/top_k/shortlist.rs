//! The first k of a part of a line, for little more than two comparisons of each element.
//!
//! The part is cut into at least 2k runs. If k runs have an element within some bound, so has the part,
//! and few more than k elements are. Those are listed in shared memory, and every pair is compared.
//! Where ties overfill the list, its own k-th is a tighter bound, and it is gathered again.

use warploom_runtime::lang::{
    Element, InOut, Integer, SortOrder, Val, Var, block_size, device, shared, shared_scope, unroll,
    when,
};

use super::{X, choose};
use crate::reduce::extreme;
use crate::rows::Row;

/// The others that an entry is compared with at a time.
const BATCH: u32 = 4;

/// An element's radix key and its place, which order it among the others.
#[derive(Clone, Copy)]
struct Entry<K> {
    key: Val<K>,
    place: Val<u32>,
}

impl<K: Integer> Entry<K> {
    fn last() -> Self {
        Self {
            key: Val::from(u64::MAX).cast(),
            place: u32::MAX.into(),
        }
    }

    fn precedes(self, other: Self) -> Val<bool> {
        if size_of::<K>() == 4 {
            let [a, b] = [self, other].map(|it| it.key.cast::<u64>() << 32 | it.place.cast::<u64>());
            return a.lt(b);
        }
        self.key.lt(other.key) | self.key.eq(other.key) & self.place.lt(other.place)
    }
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
        let threads = self.row.threads();
        for first in (0..self.capacity).step_by(threads.threads() as usize) {
            self.store(threads.thread() + first, Entry::last());
        }
    }

    /// Visits this thread's share of the first so many entries, with their indices and their ranks.
    #[device]
    fn rank(&self, count: Val<u32>, visit: &dyn Fn(Entry<K>, Val<u32>, Val<u32>)) {
        let threads = self.row.threads();
        for index in (threads.thread()..count).step_by(threads.threads()) {
            let own = self.load(index, 1)[0];
            let rank = Var::new(0);
            for first in (0..count).step_by(BATCH) {
                for other in unroll(self.load(first, BATCH)) {
                    rank += other.precedes(own).cast::<u32>();
                }
            }
            visit(own, index, rank.get());
        }
    }
}

/// Selects up to `most` elements, a power of two. They are compared as `W`s, whose radix keys are `K`s.
pub(super) fn select<W: Element, K: Integer>(row: &Row, order: SortOrder, most: u32) {
    shared_scope(|| {
        let bound = List::<K>::new(row, 1);
        let list = List::new(row, 2 * most.max(2 * BATCH));
        let count = array::<u32>(row, 1);
        let empty = || {
            list.clear();
            count.store_clipped(row.threads().thread() * BATCH, &[0.into()]);
        };
        empty();
        let coarse = first_bound::<W, K>(row, order, 2 * most, &bound);
        gather(row, order, coarse, [&bound, &list], &count, &empty);
    });
}

fn key_of<W: Element, K: Integer>(order: SortOrder, value: Val<W>) -> Val<K> {
    order.radix_key(value).typed()
}

/// Finds the k-th among the best elements of so many runs. It leaves its entry in `bound`, and gives
/// its value.
#[device]
fn first_bound<W: Element, K: Integer>(
    row: &Row,
    order: SortOrder,
    runs: u32,
    bound: &List<K>,
) -> Val<W> {
    let threads = row.threads();
    let worst = extreme::<W>(order == SortOrder::Ascending);
    // NaN is the greatest of all.
    let better = |best: Val<W>, other: Val<W>| match order {
        SortOrder::Ascending => (other < best).select(other, best),
        SortOrder::Descending => best.max(other),
    };
    let own_runs = (runs / threads.threads()).max(1);
    let bests = row.reduce_in_thread(own_runs, worst, better, |item| item.read(X));
    let lanes = threads.threads() / threads.warps();
    let together = (threads.threads() / runs).clamp(1, lanes);
    let fold = |best: Val<W>, bit: u32| better(best, threads.warp().shuffle_xor(best, 1 << bit));

    let list = List::<K>::new(row, (own_runs * threads.threads() / together).max(BATCH));
    let values = array::<W>(row, list.capacity + 1);
    for (run, best) in unroll((0u32..).zip(bests)) {
        let best = (0..together.ilog2()).fold(best, fold);
        let index = (run * threads.threads() + threads.thread()) / together;
        // A run with nothing better may have nothing, and so bounds nothing.
        let key = (best == worst).select(Entry::last().key, key_of(order, best));
        if threads.thread() % together == 0 {
            list.store(index, Entry { key, place: index });
            values[index] = best;
        }
    }
    row.sync();
    list.rank(list.capacity.into(), &|entry, index, rank| {
        if rank + 1 == super::k(row) {
            let place = Entry::<K>::last().place;
            bound.store(0.into(), Entry { place, ..entry });
            values[list.capacity] = values[index];
        }
    });
    row.sync();
    values[list.capacity]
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
        row.each(|item| {
            let value = item.read::<W>(X);
            let is_worse = match order {
                SortOrder::Ascending => value > coarse,
                SortOrder::Descending => value < coarse,
            };
            when(!is_worse & item.is_present(), || {
                let entry = Entry {
                    key: key_of(order, value),
                    place: item.place(),
                };
                if !last.precedes(entry) {
                    list.store(count.atomic_add(0, 1), entry);
                }
            });
        });
        row.sync();
        let is_whole = count[0] <= list.capacity;
        list.rank(count[0].min(list.capacity), &|entry, _, rank| {
            choose(row, is_whole & (rank < k), row.part() * k + rank, entry.place);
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
