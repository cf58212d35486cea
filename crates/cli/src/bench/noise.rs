//! Random inputs that the device draws, and of which the host can tell any element without a copy.

use anyhow::Result;
use fastrand::Rng;
use warploom::prelude::*;

use super::Timer;

/// The elements that one launch takes. A longer tensor goes in such pieces.
pub(super) const PIECE: usize = 1 << 30;
const POOL_BITS: u32 = 16;
const MIXERS: [u64; 2] = [0x9e37_79b9_7f4a_7c15, 0xbf58_476d_1ce4_e5b9];

/// An endless sequence of numbers: each is picked from a pool by a hash of its index.
pub struct Noise<T> {
    pool: Vec<T>,
    widened: Vec<f64>,
    key: u64,
}

/// The hash, for the host's integers and the device's alike.
macro_rules! pick {
    ($index:expr, $times:expr) => {{
        let mixed = $times($index, MIXERS[0]);
        $times(mixed ^ (mixed >> 32), MIXERS[1]) >> (u64::BITS - POOL_BITS)
    }};
}

#[kernel]
fn draw<T: Element>(pool: In<T>, first: Val<u64>, out: Out<T>) {
    for index in out.owned_indices() {
        out[index] = pool[pick!(first + index.cast::<u64>(), std::ops::Mul::mul).cast::<u32>()];
    }
}

impl<T: Element> Noise<T> {
    /// Normally distributed numbers. Zeros would run faster than real data does, and hide errors.
    pub fn normal(deviation: f64, rng: &mut Rng) -> Self {
        let normal = |rng: &mut Rng| (-2.0 * (1.0 - rng.f64()).ln()).sqrt() * (std::f64::consts::TAU * rng.f64()).cos();
        Self::new(rng, |rng| deviation * normal(rng))
    }

    /// Numbers as `draw` gives them.
    pub fn new(rng: &mut Rng, draw: impl Fn(&mut Rng) -> f64) -> Self {
        let pool: Vec<_> = (0..1 << POOL_BITS).map(|_| T::nearest(draw(rng))).collect();
        Self { widened: pool.iter().map(|value| value.widen()).collect(), pool, key: rng.u64(..1 << 63) }
    }

    /// The element with this index in a dense tensor that it has filled.
    pub fn at(&self, index: usize) -> f64 {
        self.widened[pick!(self.key + index as u64, u64::wrapping_mul) as usize]
    }

    /// Fills a tensor. All that it fills get the same elements.
    pub fn fill<const R: usize>(&self, timer: &Timer, tensor: &mut Tensor<T, R>) -> Result<()> {
        self.fill_all(timer, [tensor])
    }

    /// Fills each of these.
    pub fn fill_all<'a, const R: usize>(
        &self,
        timer: &Timer,
        tensors: impl IntoIterator<Item = &'a mut Tensor<T, R>>,
    ) -> Result<()> {
        let (stream, kernel) = (&timer.stream, draw::compile::<T>(&timer.device)?);
        let pool = stream.upload(&self.pool, [self.pool.len()])?;
        for tensor in tensors {
            let len = tensor.len();
            for first in (0..len).step_by(PIECE) {
                let piece = tensor.view_mut().reshape([len])?.slice(0, first..len.min(first + PIECE))?;
                kernel.launch(stream, &pool, self.key + first as u64, piece)?;
            }
        }
        Ok(())
    }
}
