//! Loads and stores. Elements that the compiler proves to be aligned neighbours move together, whatever the transforms.

use std::collections::HashMap;

use warploom_ir::{Address, Caching, Op, Type, Value};

use super::{Access, Coordinates, Memory, Outside, View, Writable};
use crate::trace::{self, build};
use crate::value::{pack, unpack};
use crate::{Element, IntoVal, Val, Vector, report};

/// The widest access.
const VECTOR_BYTES: u64 = 16;

/// Where one element is, and in which threads it exists.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Place {
    pub(crate) address: Address,
    pub(crate) present: Value,
}

impl Place {
    /// The address or offset alone.
    pub(crate) fn at(self) -> Value {
        let (Address::Global(at) | Address::Shared(at) | Address::Cluster { offset: at, .. }) = self.address;
        at
    }

    /// What it has in common with its neighbours, and its constant distance from there.
    fn split(self) -> ((Value, Value), u64) {
        let (base, displacement) = build(|builder| builder.kernel().split_constant(self.at()));
        ((base, self.present), displacement)
    }
}

/// Whether these elements of `size` bytes are consecutive, aligned to their whole size, and present together.
pub(crate) fn is_vector(places: &[Place], size: usize) -> bool {
    let (group, first) = places[0].split();
    let is_aligned =
        build(|builder| builder.kernel().facts(places[0].at())).is_multiple_of((places.len() * size) as u32);
    is_aligned
        && (0..).zip(places).all(|(index, place)| place.split() == (group, first.wrapping_add(index * size as u64)))
}

/// Covers the places that may be present with as few vectors as it can.
fn vectors(places: &[Place], size: usize) -> Vec<Vec<Place>> {
    let mut groups: Vec<Vec<(u64, Place)>> = Vec::new();
    let mut known = HashMap::new();
    for &place in places.iter().filter(|place| place.present != Value::FALSE) {
        let (group, displacement) = place.split();
        let index = *known.entry(group).or_insert_with(|| {
            groups.push(Vec::new());
            groups.len() - 1
        });
        groups[index].push((displacement, place));
    }
    let mut vectors = Vec::new();
    for mut group in groups {
        group.sort_by_key(|&(displacement, _)| displacement);
        group.dedup();
        let group: Vec<_> = group.into_iter().map(|(_, place)| place).collect();
        let mut rest = &group[..];
        while !rest.is_empty() {
            let mut count = (VECTOR_BYTES as usize / size).min(1 << rest.len().ilog2());
            while count > 1 && !is_vector(&rest[..count], size) {
                count /= 2;
            }
            vectors.push(rest[..count].to_vec());
            rest = &rest[count..];
        }
    }
    vectors
}

impl<T: Element, const R: usize, A: Access> View<T, R, A> {
    /// Where these elements are, in the threads where `wanted` holds. One that is out of range is reported here.
    pub(crate) fn places(
        &self,
        elements: impl IntoIterator<Item = [Val<u32>; R]>,
        edge: Outside,
        wanted: Val<bool>,
    ) -> Vec<Place> {
        self.places_where(elements.into_iter().map(|element| (element, wanted)), edge)
    }

    /// [`Self::places`], where each element has its own condition.
    pub(crate) fn places_where(
        &self,
        elements: impl IntoIterator<Item = ([Val<u32>; R], Val<bool>)>,
        edge: Outside,
    ) -> Vec<Place> {
        let size = size_of::<T>() as u32;
        let mut faults = Vec::new();
        let place = |(coordinates, wanted): ([Val<u32>; R], Val<bool>)| {
            let located = self.layout.locate(coordinates.into(), edge, wanted);
            if !faults.iter().any(|&known| located.faulty.is(known)) {
                faults.push(located.faulty);
                report::fault(located.faulty, format!("an index is out of range for {}", self.name));
            }
            let address = match self.memory {
                Memory::Global { address, .. } => {
                    Address::Global((address + self.layout.wide_offset(&located, size)).ir())
                }
                Memory::Shared { offset, rank } => {
                    let offset = (offset.own_offset() + self.layout.narrow_offset(&located, size)).ir();
                    rank.map_or(Address::Shared(offset), |rank| Address::Cluster { offset, rank: rank.ir() })
                }
            };
            Place { address, present: located.present.ir() }
        };
        elements.into_iter().map(place).collect()
    }

    pub(crate) fn load_places(&self, places: &[Place]) -> Vec<Val<T>> {
        let caching = if matches!(self.memory, Memory::Global { constant: true, .. }) {
            Caching::ReadOnly
        } else {
            Caching::Plain
        };
        let mut loaded = HashMap::new();
        for vector in vectors(places, size_of::<T>()) {
            let bits = vector.len() as u32 * T::TYPE.bits();
            let ty = Type::unsigned(bits.min(32)).filter(|word| word.bits() > T::TYPE.bits()).unwrap_or(T::TYPE);
            let results: Vec<_> = (0..bits / ty.bits()).map(|_| build(|builder| builder.result(ty))).collect();
            let Place { address, present: when } = vector[0];
            trace::push(Op::Load { results: results.clone(), address, when, caching });
            loaded.extend(vector.into_iter().zip(unpack::<T>(results.into_iter().map(Value::from).collect())));
        }
        places.iter().map(|place| loaded.get(place).copied().unwrap_or_default()).collect()
    }

    /// The element at these coordinates: `view[at]` in a kernel.
    #[track_caller]
    pub fn load(&self, at: impl Coordinates<R>) -> Val<T> {
        self.load_where(at, true)
    }

    /// The element at these coordinates where `wanted` holds, and elsewhere zero, whatever the coordinates.
    #[track_caller]
    pub fn load_where(&self, at: impl Coordinates<R>, wanted: impl IntoVal<bool>) -> Val<T> {
        let _line = trace::line();
        self.load_places(&self.places([at.coordinates()], Outside::Fault, wanted.into_val()))[0]
    }

    /// `N` elements along the last axis, from these coordinates, in as few accesses as the compiler can prove right.
    /// [`Self::with_aligned_rows`] gives it the proof for a tensor.
    #[track_caller]
    pub fn load_vector<const N: usize>(&self, from: impl Coordinates<R>) -> Vector<T, N> {
        let _line = trace::line();
        let values = self.load_places(&self.run(from, N, Outside::Fault));
        Vector(std::array::from_fn(|index| values[index]))
    }

    /// `count` elements along the last axis, as [`Self::load_vector`] gives them. As in a window, whatever lies outside
    /// the view is padding.
    #[track_caller]
    pub fn load_padded(&self, from: impl Coordinates<R>, count: u32) -> Vec<Val<T>> {
        let _line = trace::line();
        self.load_places(&self.run(from, count as usize, Outside::Padding))
    }

    /// Writes what [`Self::load_padded`] reads.
    #[track_caller]
    pub fn store_clipped(&self, from: impl Coordinates<R>, values: &[Val<T>])
    where
        A: Writable,
    {
        let _line = trace::line();
        self.store_places(&self.run(from, values.len(), Outside::Padding), values);
    }

    fn run(&self, from: impl Coordinates<R>, count: usize, edge: Outside) -> Vec<Place> {
        const { assert!(R > 0, "a scalar has no last axis") };
        let first = from.coordinates();
        let element = |index: u32| std::array::from_fn(|axis| first[axis] + if axis + 1 == R { index } else { 0 });
        self.places((0..count as u32).map(element), edge, true.into())
    }

    pub(crate) fn store_places(&self, places: &[Place], values: &[Val<T>])
    where
        A: Writable,
    {
        let stored: HashMap<_, _> = places.iter().zip(values).collect();
        for vector in vectors(places, size_of::<T>()) {
            let values = pack(&vector.iter().map(|place| *stored[place]).collect::<Vec<_>>());
            trace::push(Op::Store {
                address: vector[0].address,
                values,
                when: vector[0].present,
                caching: Caching::Plain,
            });
        }
    }

    /// Writes the element at these coordinates: `view[at] = value` in a kernel.
    #[track_caller]
    pub fn store(&self, at: impl Coordinates<R>, value: impl IntoVal<T>)
    where
        A: Writable,
    {
        let _line = trace::line();
        self.store_places(&self.places([at.coordinates()], Outside::Fault, true.into()), &[value.into_val()]);
    }

    /// Writes what [`Self::load_vector`] reads.
    #[track_caller]
    pub fn store_vector<const N: usize>(&self, from: impl Coordinates<R>, vector: Vector<T, N>)
    where
        A: Writable,
    {
        let _line = trace::line();
        self.store_places(&self.run(from, N, Outside::Fault), &vector.0);
    }
}

impl View<u32> {
    /// An entry of a table. One that nothing writes is read once, so the elements that share it stay neighbours.
    pub(super) fn entry(&self, at: Val<u32>, wanted: Val<bool>) -> Val<u32> {
        let place = self.places([[at]], Outside::Fault, wanted)[0];
        let known = trace::with(|tracer| {
            let &(scope, entry) = tracer.entries.get(&place)?;
            tracer.is_within(scope).then_some(entry)
        });
        known.unwrap_or_else(|| {
            let entry = self.load_places(&[place])[0];
            if matches!(self.memory, Memory::Global { constant: true, .. }) {
                trace::with(|tracer| tracer.entries.insert(place, (tracer.builder.scope(), entry)));
            }
            entry
        })
    }
}
