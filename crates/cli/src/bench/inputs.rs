//! The host's part of a benchmark's data. The device draws random inputs, of which the host can tell
//! any element without a copy.

use std::ops::Range;

use anyhow::Result;
use fastrand::Rng;

use super::Samples;
use crate::array::Spec;
use crate::dtype::{nearest, widen};
use crate::files::HostTensor;
use crate::problem::{Fill, Problem, Tensors};
use crate::shape::Lines;

pub(super) const POOL_BITS: u32 = 16;
/// How many blocks a pool of them has: a power of two, and no more than a pool has of elements.
const POOL_BLOCKS: usize = 1 << 10;
pub(super) const MIXERS: [u64; 2] = [0x9e37_79b9_7f4a_7c15, 0xbf58_476d_1ce4_e5b9];
/// The host does no work for larger tensors until the device has found room for them.
const MAX_BYTES_AHEAD: usize = 4 << 30;

/// The elements of an input, on the host.
pub enum Values {
    /// Each `width` of them are picked together from a pool, by a hash of their place.
    Drawn {
        pool: Vec<f64>,
        width: usize,
        key: u64,
    },
    Listed(HostTensor),
}

/// The hash, for the host's integers and the device's alike.
macro_rules! pick {
    ($index:expr, $times:expr) => {{
        let mixed = $times($index, MIXERS[0]);
        $times(mixed ^ (mixed >> 32), MIXERS[1]) >> (u64::BITS - POOL_BITS)
    }};
}
pub(super) use pick;

impl Values {
    /// `None` for an input that is derived.
    fn new((spec, fill): &(Spec, Fill), rng: &mut Rng) -> Option<Self> {
        let listed = |element: &dyn Fn(usize) -> f64| {
            let elements = (0..spec.count()).map(element);
            Some(Self::Listed(HostTensor::of(spec.ty, &spec.shape, elements)))
        };
        let normal = |rng: &mut Rng| {
            (-2.0 * (1.0 - rng.f64()).ln()).sqrt() * (std::f64::consts::TAU * rng.f64()).cos()
        };
        let next: &dyn Fn(&mut Rng) -> f64 = match fill {
            Fill::Derived => return None,
            Fill::Normal(deviation) => &|rng| *deviation * normal(rng),
            Fill::Uniform(range) => &|rng| range.start + (range.end - range.start) * rng.f64(),
            Fill::Integers(range) => &|rng| rng.i64(range.clone()) as f64,
            Fill::Listed(values) => return listed(&|index| values[index % values.len()]),
            Fill::Computed(element) => return listed(&**element),
            Fill::Blocks(block) => {
                let bytes = (0..POOL_BLOCKS).flat_map(|_| block(rng));
                let pool = Vec::from_iter(bytes.map(f64::from));
                return Some(Self::Drawn {
                    width: pool.len() / POOL_BLOCKS,
                    pool,
                    key: rng.u64(..1 << 63),
                });
            }
            Fill::Shuffled => {
                let mut indices = Vec::from_iter(0..spec.count());
                rng.shuffle(&mut indices);
                return listed(&|index| indices[index] as f64);
            }
        };
        let pool = (0..1 << POOL_BITS).map(|_| widen(nearest(spec.ty, next(rng))));
        Some(Self::Drawn {
            pool: pool.collect(),
            width: 1,
            key: rng.u64(..1 << 63),
        })
    }

    /// Those of each input that is not derived.
    pub(super) fn of(tensors: &Tensors) -> Vec<Option<Self>> {
        let mut rng = Rng::with_seed(0);
        let inputs = tensors.inputs.iter();
        inputs.map(|input| Self::new(input, &mut rng)).collect()
    }

    pub fn at(&self, index: usize) -> f64 {
        match self {
            Self::Drawn {
                pool,
                key,
                width: 1,
            } => pool[pick!(key + index as u64, u64::wrapping_mul) as usize & (pool.len() - 1)],
            Self::Drawn { pool, key, width } => {
                let block = pick!(key + (index / width) as u64, u64::wrapping_mul) as usize;
                pool[block % POOL_BLOCKS * width + index % width]
            }
            Self::Listed(tensor) => tensor.at(index),
        }
    }

    pub fn range(&self, indices: Range<usize>) -> Vec<f64> {
        indices.map(|index| self.at(index)).collect()
    }

    pub fn line(&self, lines: &Lines, line: usize) -> Vec<f64> {
        lines.indices(line).map(|index| self.at(index)).collect()
    }
}

/// A problem's tensors, and as much of their data as can be had with no device.
pub struct Inputs {
    pub(super) tensors: Tensors,
    /// The elements of the inputs, and what the outputs should be.
    pub(super) reference: Option<(Vec<Values>, Vec<Samples>)>,
}

impl Inputs {
    pub(super) fn new(problem: &dyn Problem, tensors: Tensors) -> Result<Self> {
        let bytes = tensors.bytes();
        let values: Option<Vec<_>> = (bytes <= MAX_BYTES_AHEAD)
            .then(|| Values::of(&tensors).into_iter().collect())
            .flatten();
        let samples = values.as_ref().map(|values| problem.expected(values));
        Ok(Self {
            tensors,
            reference: values.zip(samples.transpose()?),
        })
    }
}
