//! Where a view's elements are, and their loads and stores. Those that the compiler proves to be
//! aligned neighbours move together, whatever the transforms.

use std::collections::HashMap;

use warploom_ir::{Address, Caching, Op, Type, Value};

use super::{AnyView, Memory, Outside};
use crate::trace::{self, build};
use crate::value::{pack, unpack};
use crate::{AnyVal, Val, report};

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
        let (Address::Global(at) | Address::Shared(at) | Address::Cluster { offset: at, .. }) =
            self.address;
        at
    }

    /// What it has in common with its neighbours, and its constant distance from there.
    fn split(self) -> ((Value, Value), u64) {
        let (base, displacement) = build(|builder| builder.kernel().split_constant(self.at()));
        ((base, self.present), displacement)
    }
}

/// Whether these elements of `size` bytes are consecutive, aligned to their whole size, and present
/// together.
pub(crate) fn is_vector(places: &[Place], size: usize) -> bool {
    let (group, first) = places[0].split();
    let is_aligned = build(|builder| builder.kernel().facts(places[0].at()))
        .is_multiple_of((places.len() * size) as u32);
    is_aligned
        && (0..)
            .zip(places)
            .all(|(index, place)| place.split() == (group, first.wrapping_add(index * size as u64)))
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

/// The coordinates of an element, and the threads that want it.
pub(crate) type Request = (Vec<Val<u32>>, Val<bool>);

impl AnyView {
    /// Where these elements are, in the threads that want them. One that is out of range is
    /// reported here.
    pub(crate) fn places(
        &self,
        elements: &mut dyn Iterator<Item = Request>,
        edge: Outside,
    ) -> Vec<Place> {
        let size = self.element.bytes();
        let mut faults = Vec::new();
        let place = |(coordinates, wanted): Request| {
            let located = self.layout.locate(coordinates, edge, wanted);
            if !faults.iter().any(|&known| located.faulty.is(known)) {
                faults.push(located.faulty);
                report::fault(
                    located.faulty,
                    &format!("an index is out of range for {}", self.name),
                );
            }
            let address = match self.memory {
                Memory::Global { address, .. } => {
                    Address::Global((address + self.layout.wide_offset(&located, size)).ir())
                }
                Memory::Shared { offset, rank } => {
                    let offset = (offset.get() + self.layout.narrow_offset(&located, size)).ir();
                    rank.map_or(Address::Shared(offset), |rank| Address::Cluster {
                        offset,
                        rank: rank.ir(),
                    })
                }
            };
            Place {
                address,
                present: located.present.ir(),
            }
        };
        elements.map(place).collect()
    }

    /// Where one element is. Out of range, it is a fault.
    pub(super) fn place(&self, at: &[Val<u32>], wanted: Val<bool>) -> Place {
        self.places(&mut std::iter::once((at.to_vec(), wanted)), Outside::Fault)[0]
    }

    /// Where `count` elements along the last axis are.
    pub(super) fn run(&self, first: &[Val<u32>], count: usize, edge: Outside) -> Vec<Place> {
        let element = |index: u32| {
            let mut at = first.to_vec();
            at.last_mut()
                .into_iter()
                .for_each(|last| *last = *last + index);
            (at, true.into())
        };
        self.places(&mut (0..count as u32).map(element), edge)
    }

    pub(crate) fn load_places(&self, places: &[Place]) -> Vec<AnyVal> {
        let element = self.element;
        let caching = if self.is_constant() {
            Caching::ReadOnly
        } else {
            Caching::Plain
        };
        let mut loaded = HashMap::new();
        for vector in vectors(places, element.bytes() as usize) {
            let bits = vector.len() as u32 * element.bits();
            let ty = Type::unsigned(bits.min(32))
                .filter(|word| word.bits() > element.bits())
                .unwrap_or(element);
            let results: Vec<_> = (0..bits / ty.bits())
                .map(|_| build(|builder| builder.result(ty)))
                .collect();
            let Place {
                address,
                present: when,
            } = vector[0];
            trace::push(Op::Load {
                results: results.clone(),
                address,
                when,
                caching,
            });
            loaded.extend(vector.into_iter().zip(unpack(
                results.into_iter().map(Value::from).collect(),
                element,
            )));
        }
        places
            .iter()
            .map(|place| loaded.get(place).copied().unwrap_or(AnyVal::zero(element)))
            .collect()
    }

    /// There is a value for each place.
    pub(crate) fn store_places(&self, places: &[Place], values: &[AnyVal]) {
        self.check_writable();
        let stored: HashMap<_, _> = places.iter().zip(values).collect();
        for vector in vectors(places, self.element.bytes() as usize) {
            let values = pack(&Vec::from_iter(
                vector
                    .iter()
                    .map(|place| stored[place].expect(self.element)),
            ));
            let Place {
                address,
                present: when,
            } = vector[0];
            trace::push(Op::Store {
                address,
                values,
                when,
                caching: Caching::Plain,
            });
        }
    }

    pub(super) fn is_constant(&self) -> bool {
        matches!(self.memory, Memory::Global { constant: true, .. })
    }

    /// An entry of a table of `u32`s. One that nothing writes is read once, so the elements that
    /// share it stay neighbours.
    pub(super) fn entry(&self, at: Val<u32>, wanted: Val<bool>) -> Val<u32> {
        let place = self.place(&[at], wanted);
        let known = trace::with(|tracer| {
            let &(scope, entry) = tracer.entries.get(&place)?;
            tracer.is_within(scope).then_some(entry)
        });
        known.unwrap_or_else(|| {
            let entry = self.load_places(&[place])[0].typed();
            if self.is_constant() {
                trace::with(|tracer| {
                    tracer
                        .entries
                        .insert(place, (tracer.builder.scope(), entry))
                });
            }
            entry
        })
    }
}
