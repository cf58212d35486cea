//! One row, as an operator's closure sees it.

use std::ops::Range;

use warploom_runtime::lang::ir::Type;
use warploom_runtime::lang::{
    Block, DeviceIterator, Element, Val, Var, range, sync_block, sync_warp,
};

use super::kernel::Context;
use super::{Item, Monoid, RowGroup, Values, Word};

/// A line, or one part of it, shared by some threads. All of them must make the same calls.
pub struct Row<'a> {
    pub(super) group: &'a RowGroup<'a>,
    pub(super) index: u32,
}

impl Row<'_> {
    pub(super) fn context(&self) -> &Context<'_> {
        self.group.context
    }

    fn alone(&self) -> Range<u32> {
        self.index..self.index + 1
    }

    /// Whether a slot has an operand.
    pub fn has(&self, slot: usize) -> bool {
        self.context().slot(slot).is_some()
    }

    /// The type of a slot's operand.
    pub fn ty(&self, slot: usize) -> Type {
        self.group.own.slot(slot).class.ty
    }

    /// The elements of the whole line.
    pub fn width(&self) -> Val<u32> {
        self.context().width
    }

    /// Which part of the line this is.
    pub fn part(&self) -> Val<u32> {
        self.group.part
    }

    /// A pass that reads and writes each element.
    pub fn each(&self, visit: impl Fn(Item)) {
        self.group.spans(&|chunks| {
            let items = chunks.iter().flat_map(|chunk| chunk.items(self.index));
            items.for_each(&visit);
        });
    }

    /// A pass that combines a value of each element, by an associative and commutative operation
    /// with an identity. All the row's threads get the result.
    pub fn reduce<V: Values>(
        &self,
        identity: V,
        combine: impl Fn(V, V) -> V,
        value: impl Fn(Item) -> V,
    ) -> V {
        let monoid = Monoid::new(identity, combine);
        let of_run = |items: &[Item]| monoid.of_items(items, &|item| value(item).words());
        V::of(&self.group.reduce(self.alone(), &monoid, &of_run))
    }

    /// The first half of [`Self::reduce`]: it covers this warp's elements, and waits for no other
    /// warp. Where lines lie across rows, a warp has so few of those that this is all of it.
    pub fn reduce_in_warp<V: Values>(
        &self,
        identity: V,
        combine: impl Fn(V, V) -> V,
        value: impl Fn(Item) -> V,
    ) -> V {
        if self.context().geometry.across_rows {
            return self.reduce(identity, combine, value);
        }
        let monoid = Monoid::new(identity, combine);
        let of_run = |items: &[Item]| monoid.of_items(items, &|item| value(item).words());
        V::of(&self.group.reduce_in_warp(self.alone(), &monoid, &of_run))
    }

    /// The combination of this thread's elements alone.
    pub(crate) fn reduce_in_thread<W: Element>(
        &self,
        identity: Val<W>,
        combine: impl Fn(Val<W>, Val<W>) -> Val<W>,
        value: impl Fn(Item) -> Val<W>,
    ) -> Val<W> {
        let total = Var::new(identity);
        self.group.spans(&|chunks| {
            for chunk in chunks {
                let own = chunk
                    .items(self.index)
                    .map(&value)
                    .fold(total.get(), &combine);
                total.set(chunk.present.select(own, total.get()));
            }
        });
        total.get()
    }

    /// The second half, if there is one.
    pub fn across_warps<V: Values>(&self, of_warp: V, combine: impl Fn(V, V) -> V) -> Option<V> {
        let threads = self.context().row_threads();
        let monoid = Monoid::new(of_warp, combine);
        (threads.warps() > 1 && !self.context().geometry.across_rows)
            .then(|| V::of(&threads.reduce_warps(of_warp.words(), |a, b| monoid.combine(&a, &b))))
    }

    /// Whether a condition on a reduction's result holds in any of the row's threads, whose
    /// roundings may differ.
    pub fn any(&self, condition: Val<bool>) -> Val<bool> {
        if condition.constant().is_some() {
            return condition;
        }
        self.context().row_threads().warp().any(condition)
    }

    /// A pass that gives each element the combination of `start` with the values before it, and its
    /// own value. It takes [`Mode::Ordered`](super::Mode::Ordered).
    pub fn scan<V: Values>(
        &self,
        start: V,
        identity: V,
        combine: impl Fn(V, V) -> V,
        value: impl Fn(Item) -> V,
        visit: impl Fn(Item, V, V),
    ) {
        let visit =
            |item: Item, before: &[Word], own: &[Word]| visit(item, V::of(before), V::of(own));
        let monoid = Monoid::new(identity, combine);
        let value = |item: Item| value(item).words();
        self.group
            .scan(self.alone(), start.words(), &monoid, &value, &visit);
    }

    /// Runs `turn` so many times in a device loop. It may reduce, and set what the row has one of.
    pub fn repeat(&self, count: Val<u32>, turn: impl Fn(Val<u32>)) {
        range(0, count).for_each(|index| {
            turn(index);
            self.group.own.flush(&self.group.are_kept.borrow());
            self.context().end_exchanges();
        });
    }

    /// Whether this is a row's [second try](Self::retry_if).
    pub fn is_retry(&self) -> bool {
        self.group.is_retry
    }

    /// Where a quick way has failed: the row then writes nothing, and the closure runs for it again
    /// when all else is done. That costs the other rows only a vote. It must come before any pass
    /// that writes, and outside of any loop.
    pub fn retry_if(&self, has_failed: Val<bool>) {
        let is_kept = !(has_failed & self.group.own.present);
        self.group.are_kept.borrow_mut()[self.index as usize] = is_kept;
    }

    /// The extent of a slot's free axis.
    pub fn free_extent(&self, slot: usize) -> Val<u32> {
        self.context()
            .slot(slot)
            .map_or(0.into(), |slot| slot.free_extent)
    }

    /// The row's own values in the slots from `first` on, at an index of their free axis.
    pub fn get<V: Values>(&self, first: usize, index: impl Into<Val<u32>>) -> V {
        let own = &self.group.own;
        V::of(&own.get_at(first, self.index, &V::types(), index.into()))
    }

    /// The row's own value in one slot, converted.
    pub fn read<W: Element>(&self, slot: usize, index: impl Into<Val<u32>>) -> Val<W> {
        let own = &self.group.own;
        own.get_at(slot, self.index, &[self.ty(slot)], index.into())[0].cast()
    }

    /// Writes what [`Self::read`] reads, converted to the slot's type, unless the slot is empty.
    pub fn write<W: Element>(&self, slot: usize, index: impl Into<Val<u32>>, value: Val<W>) {
        if self.has(slot) {
            self.set_words(slot, index.into(), &[Word::converted(value, self.ty(slot))]);
        }
    }

    /// Writes what [`Self::get`] reads, but for the slots that are empty.
    pub fn set(&self, first: usize, index: impl Into<Val<u32>>, values: impl Values) {
        self.set_words(first, index.into(), &values.words());
    }

    /// Copies the row's own value in one slot to another, at once and in this thread alone. Each has an
    /// index of its free axis.
    pub(crate) fn copy_now(&self, (from, source): (usize, Val<u32>), to: (usize, Val<u32>)) {
        let own = &self.group.own;
        self.store_now(
            to,
            own.get_at(from, self.index, &[self.ty(from)], source)[0],
        );
    }

    /// Likewise [`Self::write`].
    pub(crate) fn write_now<W: Element>(&self, to: (usize, Val<u32>), value: Val<W>) {
        self.store_now(to, Word::converted(value, self.ty(to.0)));
    }

    fn store_now(&self, (slot, index): (usize, Val<u32>), word: Word) {
        let own = &self.group.own;
        own.set(slot, self.index, Some(index), &[word], true.into());
        own.flush(&self.group.are_kept.borrow());
    }

    /// See [`RowGroup::in_first_thread`].
    pub(crate) fn in_first_thread(&self, finish: &dyn Fn()) {
        self.group.in_first_thread(finish);
    }

    /// The threads that share it.
    pub(crate) fn threads(&self) -> Block {
        self.context().row_threads()
    }

    /// Whether a condition holds for any row whose threads [wait](Self::sync) with these.
    pub(crate) fn any_row(&self, condition: Val<bool>) -> Val<bool> {
        self.context().any_row(condition)
    }

    /// Waits for its threads, and orders their accesses to shared memory.
    pub(crate) fn sync(&self) {
        match self.threads().warps() {
            1 => sync_warp(),
            _ => sync_block(),
        }
    }

    pub(crate) fn set_words(&self, first: usize, index: Val<u32>, words: &[Word]) {
        let RowGroup { own, thread, .. } = self.group;
        own.set(first, self.index, Some(index), words, thread.eq(0));
    }
}
