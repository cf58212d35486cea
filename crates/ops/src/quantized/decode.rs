//! From a thread's words to its weights, two at a time.
//!
//! No code goes through a conversion of integers. Its bits are put where they already are a float: in
//! the low bits of a power of two whose last bit is worth one, or in a subnormal. Every [`Method`] gives
//! the weight of an `f32` decoder, rounded once, and the cheapest that can is used.

use warploom_runtime::lang::ir::Type;
use warploom_runtime::lang::{
    Feature, Float, Half, Val, Vector, bf16, block_coordinates, e4m3, e5m2, f16, target,
};

use super::panels::Plane;
use super::{Codes, Encoding, Group, Panels};

/// That power for an `f32`.
const BASE: f32 = (1 << 23) as f32;
/// A one in each byte.
pub(super) const BYTES: u32 = 0x0101_0101;
/// What an integer in the bits of an `f16` is divided by, as a subnormal.
const F16_SUBNORMAL: f32 = (1 << 24) as f32;
/// Likewise twice an FP4 in the bits of a `bf16`.
const FP4_IN_BF16: f32 = (1u128 << 127) as f32;
/// The greatest integer whose product with what an `f16` has beyond a `bf16` is exact in a `bf16`.
const MAX_SPLIT_CODE: i32 = 85;

/// How codes and a group make weights of a type `T`.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Method {
    /// The scale is a `T`, so pairs are multiplied in `T`.
    Pairs,
    /// The scale is an `f16`, and is the sum of two `bf16`s.
    SplitScale,
    /// One multiply-add in `f32` also takes off the zero point, since its product with the scale is
    /// exact.
    Fused,
    /// Any group, in `f32`.
    Plain,
}

/// A group in the form that a method takes, so that a thread can pass it to others.
pub(super) type GroupWords = [Val<u32>; 3];

/// A constant that `ptxas` cannot see. `prmt` takes only one, and it would else make the other again for
/// each use.
fn in_register(constant: u32) -> Val<u32> {
    // These grids have no third axis.
    let [.., zero] = block_coordinates::<3>();
    zero | constant
}

/// The power of two whose last bit is worth one.
fn base_of<T: Half>() -> f32 {
    if T::TYPE == Type::F16 { 1024.0 } else { 128.0 }
}

fn word_of<T: Half>(halves: [Val<f32>; 2]) -> Val<u32> {
    Vector(halves.map(Val::cast::<T>)).to_word()
}

fn times<T: Half>(pair: Vector<T, 2>, factor: Val<T>) -> Vector<T, 2> {
    pair.pair_mul_add(Vector::splat(factor), Vector::splat(Val::nearest(-0.0)))
}

impl Codes {
    /// What is added to each entry of a table, so that none is negative: a power of two.
    pub(super) fn bias(self) -> u32 {
        match self {
            Self::Table(entries) => {
                u32::from(entries.into_iter().fold(0, i8::min).unsigned_abs()).next_power_of_two()
            }
            _ => 0,
        }
    }

    /// The greatest byte that stands for an integer code, if they are integers.
    fn greatest_byte(self) -> Option<i32> {
        match self {
            Self::Unsigned(bits) => Some((1 << bits) - 1),
            Self::Table(entries) => {
                Some(i32::from(entries.into_iter().fold(0, i8::max)) + self.bias() as i32)
            }
            Self::Float8(_) => None,
        }
    }

    /// The bytes for four codes, which are nibbles if there is a table, and else those bytes.
    fn look_up(self, codes: Val<u32>, shift: u32) -> Val<u32> {
        let Self::Table(entries) = self else {
            return codes;
        };
        let bytes = entries.map(|entry| (entry as u8).wrapping_add(self.bias() as u8));
        let word = |index: usize| in_register(u32::from_le_bytes(bytes.as_chunks().0[index]));
        let [low, high] = [0, 2].map(|index| {
            word(index).permute_bytes(word(index + 1), (codes & 0x7777_7777) >> shift)
        });
        low.permute_bytes(high, (codes >> 1 & 0x4444_4444 | 0x3210_3210) >> shift)
    }

    /// One of four such bytes, less a zero point and the [`BASE`].
    fn value(self, bytes: Val<u32>, index: u32, based_zero: Val<f32>) -> Val<f32> {
        match self {
            Self::Float8(Type::E4M3) => Vector::<e4m3, 4>::from_bytes(bytes)[index as usize].cast(),
            Self::Float8(_) => Vector::<e5m2, 4>::from_bytes(bytes)[index as usize].cast(),
            _ => {
                let based = bytes.permute_bytes(in_register(BASE.to_bits()), 0x7440 | index);
                based.bitcast::<f32>() - based_zero
            }
        }
    }

    /// What is taken off a byte in the low bits of a power of two.
    fn based_zero(self, group: Group, base: f32) -> Val<f32> {
        group.zero + (base + self.bias() as f32)
    }

    /// The weight of one code.
    pub(super) fn decode<T: Float>(self, code: Val<u32>, group: Group) -> Val<T> {
        let value = self.value(self.look_up(code, 0), 0, self.based_zero(group, BASE));
        scaled(value, group.scale, group.offset).cast()
    }
}

fn scaled(value: Val<f32>, scale: Val<f32>, offset: Val<f32>) -> Val<f32> {
    match offset.constant() {
        Some(0.0) => value * scale,
        _ => value.mul_add(scale, offset),
    }
}

impl Method {
    /// The cheapest that suits all these groups.
    pub(super) fn of<T: Half>(encoding: Encoding, groups: &[Group]) -> Self {
        let suits = |method: &Self| {
            groups
                .iter()
                .all(|&group| method.suits::<T>(encoding, group))
        };
        let quick = [Self::Pairs, Self::SplitScale, Self::Fused];
        quick.into_iter().find(suits).unwrap_or(Self::Plain)
    }

    fn suits<T: Half>(self, encoding: Encoding, group: Group) -> bool {
        let Encoding {
            codes, scale_type, ..
        } = encoding;
        let Some(greatest) = codes.greatest_byte() else {
            return false;
        };
        let is_fp4 = codes == Codes::DOUBLED_FP4;
        let has_offset = group.offset.constant() != Some(0.0);
        let has_pairs = T::TYPE == Type::F16 || target().has(Feature::Bf16);
        let is_product = has_pairs && !has_offset && !group.is_multiple;
        match self {
            Self::Pairs if is_fp4 => is_product && [scale_type, T::TYPE] == [Type::BF16; 2],
            Self::Pairs => {
                is_product && scale_type == T::TYPE && (greatest as f32) < base_of::<T>()
            }
            _ if scale_type != Type::F16 || is_fp4 => false,
            Self::SplitScale => is_product && greatest <= MAX_SPLIT_CODE,
            _ => match group.zero.constant().map(|zero| zero as u32 + codes.bias()) {
                Some(0) => true,
                zero => {
                    !has_offset && (!group.is_multiple || zero.is_some_and(u32::is_power_of_two))
                }
            },
        }
    }

    pub(super) fn prepare<T: Half>(self, codes: Codes, group: Group) -> GroupWords {
        let Group { scale, offset, .. } = group;
        let addend = -codes.based_zero(group, base_of::<T>());
        let words = |floats: [Val<f32>; 3]| floats.map(Val::bitcast);
        match self {
            Self::Pairs => [word_of::<T>([scale, addend]), 0.into(), 0.into()],
            Self::SplitScale => {
                let rest = scale - scale.cast::<T>().cast::<f32>();
                [
                    word_of::<T>([scale, rest]),
                    word_of::<T>([addend; 2]),
                    0.into(),
                ]
            }
            Self::Fused => {
                let zero = codes.based_zero(group, 0.0);
                let offset = if zero.constant() == Some(0.0) {
                    offset
                } else {
                    -zero * scale
                };
                words([scale * F16_SUBNORMAL, offset, 0.0.into()])
            }
            Self::Plain => words([scale, offset, codes.based_zero(group, BASE)]),
        }
    }
}

impl Encoding {
    /// About the instructions that make one of its weights a `ty`, those of its group included.
    pub(crate) fn instructions(self, ty: Type) -> f64 {
        let has_multiples = self.block > self.group;
        let is_product = self.scale_type == ty && !has_multiples;
        let of_code = match self.codes {
            _ if ty.bytes() == 1 => 2.0,
            Codes::DOUBLED_FP4 if is_product => 2.6,
            Codes::DOUBLED_FP4 | Codes::Table(_) => 4.5,
            Codes::Unsigned(bits @ ..8) if !has_multiples => {
                0.4 * f64::from(bits.count_ones()) + if is_product { 1.5 } else { 2.2 }
            }
            Codes::Unsigned(bits @ ..8) => 0.4 * f64::from(bits.count_ones()) + 3.0,
            _ => 3.0,
        };
        of_code + if has_multiples { 28.0 } else { 12.0 } / f64::from(self.group)
    }
}

impl Panels {
    /// The weights of a thread's [words](Self::words_of), given the group of each register.
    pub(super) fn decode<T: Half>(
        &self,
        words: &[Val<u32>],
        method: Method,
        group_of: &dyn Fn(u32) -> GroupWords,
    ) -> Vec<Val<T>> {
        let registers = self.distribution().elements_per_thread();
        let pair = |register: u32| {
            let first = self
                .position(register.into())
                .constant()
                .unwrap_or_default();
            match self.encoding.codes {
                Codes::DOUBLED_FP4 => self.fp4_pair::<T>(words, first, method, group_of(register)),
                _ => self.pair::<T>(words, first, method, group_of(register)),
            }
        };
        (0..registers).step_by(2).flat_map(pair).collect()
    }

    /// For each plane, the word that has the code at a position, and its lowest bit there.
    fn fields(
        &self,
        words: &[Val<u32>],
        position: u32,
    ) -> impl Iterator<Item = (Plane, Val<u32>, u32)> {
        self.planes().map(move |plane| {
            let place = self.place(plane, position.into());
            let [word, shift] = place.map(|at| at.constant().unwrap_or_default());
            (plane, words[(plane.first + word) as usize], shift)
        })
    }

    /// The bytes for the codes at four positions, from the `first`.
    pub(super) fn four_bytes(&self, words: &[Val<u32>], first: u32) -> Val<u32> {
        let codes = self.encoding.codes;
        self.fields(words, first)
            .fold(0.into(), |bytes: Val<u32>, (plane, word, shift)| {
                if let Codes::Table(_) = codes {
                    return codes.look_up(word, shift);
                }
                let moved = match shift.checked_sub(plane.first) {
                    Some(down) => word >> down,
                    None => word << (plane.first - shift),
                };
                bytes | moved & ((((1 << plane.bits) - 1) << plane.first) * BYTES)
            })
    }

    /// The weights at two positions, from the `first`.
    fn pair<T: Half>(
        &self,
        words: &[Val<u32>],
        first: u32,
        method: Method,
        group: GroupWords,
    ) -> [Val<T>; 2] {
        let bytes = self.four_bytes(words, first / 4 * 4);
        let index = first % 4;
        let under = |high: Val<u32>| bytes.permute_bytes(high, 0x5150 + index * 0x101);
        let integers = |addend: Val<T>| {
            let base = T::nearest(base_of::<T>().into()).to_constant().bits() as u32;
            let [one, addend] = [Val::nearest(1.0), addend].map(Vector::splat);
            Vector::from_word(under(in_register(base))).pair_mul_add(one, addend)
        };
        let [scale, offset, based_zero] = group.map(Val::bitcast::<f32>);
        match method {
            Method::Pairs => {
                let [scale, addend] = Vector::from_word(group[0]).0;
                times(integers(addend), scale).0
            }
            Method::SplitScale => {
                let [high, low] = Vector::from_word(group[0]).0;
                let integers = integers(Vector::from_word(group[1])[0]);
                integers
                    .pair_mul_add(Vector::splat(high), times(integers, low))
                    .0
            }
            Method::Fused => {
                let subnormals = Vector::<f16, 2>::from_word(under(0.into()));
                subnormals
                    .0
                    .map(|code| scaled(code.cast(), scale, offset).cast())
            }
            Method::Plain => [index, index + 1].map(|index| {
                scaled(
                    self.encoding.codes.value(bytes, index, based_zero),
                    scale,
                    offset,
                )
                .cast()
            }),
        }
    }

    /// Likewise for FP4, whose three bits of magnitude are those of a tiny `bf16`.
    fn fp4_pair<T: Half>(
        &self,
        words: &[Val<u32>],
        first: u32,
        method: Method,
        group: GroupWords,
    ) -> [Val<T>; 2] {
        let (_, word, shift) = self.fields(words, first).next().expect("a code has bits");
        let codes = word >> (shift & 8) & 0x000f_000f << (shift % 8);
        // One copy has the magnitude in its place, and the other the sign.
        let copies = codes * in_register((1 << 6 | 1 << 12) >> (shift % 8));
        let tiny = Vector::<bf16, 2>::from_word(copies & 0x81c0_81c0);
        let values = || times(tiny, Val::nearest(FP4_IN_BF16.into()));
        if method == Method::Pairs {
            let [scale, _] = Vector::from_word(group[0]).0;
            return times(values(), scale).0.map(Val::cast);
        }
        let values = match target().has(Feature::Bf16) {
            true => values().0.map(Val::cast::<f32>),
            false => tiny.0.map(|tiny| tiny.cast::<f32>() * FP4_IN_BF16),
        };
        values.map(|value| scaled(value, group[0].bitcast(), group[1].bitcast()).cast())
    }
}
