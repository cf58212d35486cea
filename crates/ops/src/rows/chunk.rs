//! Chunks: the neighbouring elements that a thread loads and stores together.

use std::cell::RefCell;
use std::collections::BTreeMap;

use warploom_runtime::lang::ir::Type;
use warploom_runtime::lang::{AnyVal, Element, In, InOut, Layout, Val, fail, when};

use super::geometry::Step;
use super::kernel::{Context, Slot};
use super::values::with_bits;
use super::{Values, Word, Words};

/// An element's coordinates in a chunk's view, and whether to touch it.
type Place = ([Val<u32>; 3], Val<bool>);
/// A row, a place in it, and the bits that go there.
type Store = (usize, Place, Val<u64>);

pub(super) struct Chunk<'a> {
    context: &'a Context<'a>,
    /// Of its first element, in each slot.
    addresses: Vec<Val<u64>>,
    /// Whether each of its rows exists, if the first does.
    rows: Vec<Val<bool>>,
    pub(super) width: u32,
    /// That of its first element, in the line.
    pub(super) place: Val<u32>,
    pub(super) present: Val<bool>,
    loaded: RefCell<BTreeMap<usize, Vec<Val<u64>>>>,
    /// For each slot, what is still to be stored.
    unstored: RefCell<BTreeMap<usize, Vec<Store>>>,
}

/// One element of a row, in all the slots.
#[derive(Clone, Copy)]
pub struct Item<'a> {
    chunk: &'a Chunk<'a>,
    index: u32,
}

impl<'a> Chunk<'a> {
    /// One element of each of some rows. It starts to load what is the same all along a line.
    pub(super) fn of_rows(
        context: &'a Context<'a>,
        addresses: Vec<Val<u64>>,
        rows: Vec<Val<bool>>,
        present: Val<bool>,
    ) -> Self {
        let chunk = Self {
            context,
            addresses,
            rows,
            width: 1,
            place: 0.into(),
            present,
            loaded: RefCell::default(),
            unstored: RefCell::default(),
        };
        for slot in 0..context.slots.len() {
            if context.slot(slot).is_some_and(|it| it.class.is_per_row) {
                chunk.bits(slot, 0);
            }
        }
        chunk
    }

    /// So many elements of the same rows as [one](Self::of_rows). It starts to load the inputs that are
    /// read in full.
    pub(super) fn along_line(
        &self,
        addresses: Vec<Val<u64>>,
        place: Val<u32>,
        width: u32,
        present: Val<bool>,
    ) -> Self {
        let mut loaded = self.loaded.borrow().clone();
        loaded.retain(|&slot, _| self.slot(slot).class.is_per_row);
        for bits in loaded.values_mut() {
            *bits = Vec::from_iter(bits.iter().flat_map(|&bits| vec![bits; width as usize]));
        }
        let chunk = Self {
            context: self.context,
            addresses,
            rows: self.rows.clone(),
            width,
            place,
            present,
            loaded: loaded.into(),
            unstored: RefCell::default(),
        };
        for slot in 0..self.context.inputs {
            if self.context.slot(slot).is_some() {
                chunk.bits(slot, 0);
            }
        }
        chunk
    }

    pub(super) fn height(&self) -> u32 {
        self.rows.len() as u32
    }

    /// Those of one of its rows.
    pub(super) fn items(&self, row: u32) -> impl DoubleEndedIterator<Item = Item<'_>> {
        (row * self.width..(row + 1) * self.width).map(|index| Item { chunk: self, index })
    }

    /// After a mistake, tracing goes on with the first slot that has an operand.
    pub(super) fn slot(&self, slot: usize) -> &Slot {
        self.context.slot(slot).unwrap_or_else(|| {
            fail(format!("slot {slot} is used, and has no operand"));
            self.context
                .slots
                .iter()
                .flatten()
                .next()
                .expect("a problem has an operand")
        })
    }

    fn address(&self, slot: usize) -> Val<u64> {
        self.addresses.get(slot).copied().unwrap_or_default()
    }

    /// The strides, in bytes, of a slot along its free axis, and along the chunk's rows and line.
    fn strides(&self, slot: usize) -> [Val<u64>; 3] {
        let (
            Slot {
                free_stride,
                strides,
                ..
            },
            row_axes,
        ) = (self.slot(slot), self.context.geometry.axes[0]);
        [
            *free_stride,
            strides[row_axes - 1],
            strides[strides.len() - 1],
        ]
    }

    /// A slot's elements, by their place along its free axis, their row, and their column.
    pub(super) fn view<T: Element>(&self, slot: usize) -> InOut<T, 3> {
        if let Some(tile) = &self.slot(slot).tile {
            return tile.chunk(self.address(slot), self.width).typed();
        }
        let shape = [
            self.slot(slot).free_extent,
            self.height().into(),
            self.width.into(),
        ];
        let strides = self
            .strides(slot)
            .map(|bytes| bytes / size_of::<T>() as u64);
        // SAFETY: these are elements of the operand wherever the chunk is present, and it is
        // touched nowhere else.
        unsafe { InOut::from_raw_parts(self.address(slot), Layout::strided(shape, strides)) }
    }

    fn place(&self, slot: usize, index: u32, free: Option<Val<u32>>, wanted: Val<bool>) -> Place {
        let chosen = self.slot(slot).class.chooser.map(|chooser| {
            let (bits, ty) = (self.bits(chooser, index), self.slot(chooser).class.ty);
            // A negative index, like any that is too large, is out of the view's range.
            let is_negative = (bits >> (ty.bits() - 1)).ne(0) & ty.is_signed();
            is_negative.select(u32::MAX, bits.min(u64::from(u32::MAX)).cast())
        });
        let (row, column) = (index / self.width, index % self.width);
        let at = [
            free.or(chosen).unwrap_or_default(),
            row.into(),
            column.into(),
        ];
        (at, self.present & self.rows[row as usize] & wanted)
    }

    fn load(&self, slot: usize, places: &[Place]) -> Vec<Val<u64>> {
        let class = self.slot(slot).class;
        if !class.has_memory {
            return places
                .iter()
                .map(|(at, _)| super::kernel::advance(self.address(slot), at, &self.strides(slot)))
                .collect();
        }
        with_bits!(class.ty, Bits => self.view::<Bits>(slot).load_many(places).into_iter().map(Val::cast).collect())
    }

    fn bits(&self, slot: usize, index: u32) -> Val<u64> {
        if !self.loaded.borrow().contains_key(&slot) {
            let class = self.slot(slot).class;
            let rows_are_alike = class.steps[0] == Step::Zero && class.chooser.is_none();
            let distinct = if rows_are_alike { 1 } else { self.height() };
            let place = |index| self.place(slot, index, None, true.into());
            let bits = self.load(slot, &Vec::from_iter((0..distinct * self.width).map(place)));
            let bits = bits.repeat((self.height() / distinct) as usize);
            self.loaded.borrow_mut().insert(slot, bits);
        }
        self.loaded.borrow()[&slot][index as usize]
    }

    /// Asks for its elements of the inputs that are read in full to be brought into the L2 cache.
    pub(super) fn prefetch(&self) {
        for slot in (0..self.context.inputs).filter(|&slot| self.context.slot(slot).is_some()) {
            let layout = Layout::dense([self.present.cast::<u32>(), 1.into()]);
            // SAFETY: the byte is the operand's if the chunk is present, and else the view is empty.
            let first = unsafe { In::<u8, 2>::from_raw_parts(self.address(slot), layout) };
            first.window([0, 0], [1, 1]).prefetch(0.into(), 1);
        }
    }

    /// Stores all that was set in the rows that are kept, and drops the rest.
    pub(super) fn flush(&self, are_kept: &[Val<bool>]) {
        let unstored = self.unstored.take();
        let all_are_kept = are_kept.iter().fold(Val::from(true), |all, &it| all & it);
        self.store(&unstored, &|_| all_are_kept);
        // The rows share vectors, which only the rare case takes apart.
        if are_kept.len() > 1 && !unstored.is_empty() {
            when(!all_are_kept, || {
                self.store(&unstored, &|row| are_kept[row])
            });
        }
    }

    fn store(&self, slots: &BTreeMap<usize, Vec<Store>>, is_kept: &dyn Fn(usize) -> Val<bool>) {
        for (&slot, elements) in slots {
            let place = |&(row, (at, wanted), _): &Store| (at, wanted & is_kept(row));
            let places = Vec::from_iter(elements.iter().map(place));
            with_bits!(self.slot(slot).class.ty, Bits => {
                let bits = Vec::from_iter(elements.iter().map(|(.., bits)| bits.cast()));
                self.view::<Bits>(slot).store_many(&places, &bits);
            });
        }
    }

    fn check(&self, slot: usize, ty: Type) {
        if self.slot(slot).class.ty != ty {
            fail(format!(
                "operand {slot} holds {}, and is used as {ty}",
                self.slot(slot).class.ty
            ));
        }
    }

    fn check_written(&self, slot: usize, ty: Type) {
        self.check(slot, ty);
        if !self.slot(slot).class.is_written {
            fail(format!(
                "operand {slot} is written, and is borrowed only for reading"
            ));
        }
    }

    /// The values in the slots from `first` on, each at an index of its free axis.
    pub(super) fn get_at(&self, first: usize, index: u32, types: &[Type], free: Val<u32>) -> Words {
        let word = |(slot, &ty): (usize, &Type)| {
            self.check(slot, ty);
            Word::new(
                self.load(slot, &[self.place(slot, index, Some(free), true.into())])[0],
                ty,
            )
        };
        (first..).zip(types).map(word).collect()
    }

    pub(super) fn set(
        &self,
        first: usize,
        index: u32,
        free: Option<Val<u32>>,
        words: &[Word],
        wanted: Val<bool>,
    ) {
        for (slot, &Word { bits, ty }) in (first..)
            .zip(words)
            .filter(|&(slot, _)| self.context.slot(slot).is_some())
        {
            self.check_written(slot, ty);
            let place = self.place(slot, index, free, wanted);
            self.unstored.borrow_mut().entry(slot).or_default().push((
                (index / self.width) as usize,
                place,
                bits,
            ));
        }
    }
}

impl Item<'_> {
    /// The values in the slots from `first` on.
    pub fn get<V: Values>(self, first: usize) -> V {
        V::of(&self.words(first, &V::types()))
    }

    pub(crate) fn words(self, first: usize, types: &[Type]) -> Words {
        let word = |(slot, &ty): (usize, &Type)| {
            self.chunk.check(slot, ty);
            self.word(slot)
        };
        (first..).zip(types).map(word).collect()
    }

    fn word(self, slot: usize) -> Word {
        Word::new(
            self.chunk.bits(slot, self.index),
            self.chunk.slot(slot).class.ty,
        )
    }

    /// The value in a slot, in the slot's type.
    pub(crate) fn any(self, slot: usize) -> AnyVal {
        self.word(slot).into()
    }

    /// Whether the line has it. A pass also visits elements past the line's end, which write nothing.
    pub(crate) fn is_present(self) -> Val<bool> {
        self.chunk.present
    }

    /// Its place in the line.
    pub(crate) fn place(self) -> Val<u32> {
        self.chunk.place + self.index % self.chunk.width
    }

    /// The value in a slot of any type, converted.
    pub fn read<W: Element>(self, slot: usize) -> Val<W> {
        self.word(slot).cast()
    }

    /// Likewise, for a slot that may be empty.
    pub fn optional<W: Element>(self, slot: usize) -> Option<Val<W>> {
        self.chunk.context.slot(slot).map(|_| self.read(slot))
    }

    /// Whether the index that chooses a slot's element is in range.
    pub fn is_in_range(self, slot: usize) -> Val<bool> {
        let ([chosen, ..], _) = self.chunk.place(slot, self.index, None, true.into());
        chosen.lt(self.chunk.slot(slot).free_extent)
    }

    /// Writes the slots from `first` on, but for those that are empty.
    pub fn set(self, first: usize, values: impl Values) {
        self.chunk
            .set(first, self.index, None, &values.words(), true.into());
    }

    /// Writes a value, converted to the slot's type, unless the slot is empty.
    pub fn write<W: Element>(self, slot: usize, value: Val<W>) {
        self.write_where(true.into(), slot, value);
    }

    /// [`Self::write`], where a condition holds.
    pub fn write_where<W: Element>(self, wanted: Val<bool>, slot: usize, value: Val<W>) {
        if let Some(Slot { class, .. }) = self.chunk.context.slot(slot) {
            self.chunk.set(
                slot,
                self.index,
                None,
                &[Word::converted(value, class.ty)],
                wanted,
            );
        }
    }

    /// Copies the bits in one slot to another of the same type.
    pub fn copy(self, from: usize, to: usize) {
        self.copy_where(true.into(), from, to);
    }

    /// [`Self::copy`], where a condition holds.
    pub fn copy_where(self, wanted: Val<bool>, from: usize, to: usize) {
        self.chunk
            .set(to, self.index, None, &[self.word(from)], wanted);
    }

    /// Raises a `u64` that other threads may be raising too.
    pub fn atomic_max(self, slot: usize, value: Val<u64>) {
        self.chunk.check_written(slot, Type::U64);
        let (at, present) = self.chunk.place(slot, self.index, None, true.into());
        when(present, || _ = self.chunk.view(slot).atomic_max(at, value));
    }
}
