//! Checking what is timed.

use anyhow::{Result, ensure};
use fastrand::Rng;
use rayon::prelude::*;
use warploom::ops::check::{Expected, compare};
use warploom::prelude::*;

use super::noise::PIECE;
use super::{Contestant, Timer};

/// Each element has its own, tighter bound. That grows with the length of a sum, and this one does not.
const MAX_ERROR: f64 = 1e-2;
/// How many elements are compared with the reference, besides the first and the last.
const SAMPLES: usize = 4096;

/// What some elements of a tensor should be.
pub struct Samples<const R: usize = 2>(pub Vec<([usize; R], Expected)>);

/// NaN, or for integers a number that no result is.
fn poison<T: Element>() -> T {
    T::nearest(if T::TYPE.is_float() { f64::NAN } else { f64::MAX })
}

#[kernel]
fn spoil<T: Element>(out: Out<T>) {
    for index in out.owned_indices() {
        out[index] = poison::<T>();
    }
}

#[kernel]
fn find_poison<T: Element>(out: In<T>, first: InOut<u32>) {
    for index in out.owned_indices() {
        let element = out[index];
        if element.ne(element) || element.eq(poison::<T>()) {
            first.atomic_min(0, index);
        }
    }
}

#[kernel]
fn pick<T: Element>(out: In<T>, indices: In<u32>, picked: Out<T>) {
    for sample in picked.owned_indices() {
        picked[sample] = out[indices[sample]];
    }
}

impl<const R: usize> Samples<R> {
    /// Random elements of a tensor that is not empty. Along each axis, one in eight lies on an edge.
    pub fn of(shape: [usize; R], rng: &mut Rng, expected: impl Fn([usize; R]) -> Expected + Sync) -> Self {
        let mut place =
            |extent: usize| if rng.u8(..8) == 0 { (extent - 1) * rng.usize(..2) } else { rng.usize(..extent) };
        let places = (0..SAMPLES).map(|_| shape.map(&mut place)).chain([[0; R], shape.map(|extent| extent - 1)]);
        Self(Vec::from_iter(places).into_par_iter().map(|at| (at, expected(at))).collect())
    }

    /// The same with room for a baseline that rounds its partial sums.
    pub fn loosened(&self) -> Self {
        Self(self.0.iter().map(|&(at, expected)| (at, Expected { slack: 1.0, ..expected })).collect())
    }

    /// Poisons one of a contestant's outputs, replays it, and gives the relative error.
    pub fn check<T: Element>(&self, timer: &Timer, contestant: &Contestant, out: &mut Tensor<T, R>) -> Result<f64> {
        let (Timer { device, stream, .. }, shape, len) = (timer, out.shape(), out.len());
        let pieces = (0..len).step_by(PIECE).map(|first| first..len.min(first + PIECE));
        for piece in pieces.clone() {
            spoil::compile::<T>(device)?.launch(stream, out.view_mut().reshape([len])?.slice(0, piece)?)?;
        }
        contestant.replay(stream)?;

        let index = |at: [usize; R]| at.iter().zip(shape).fold(0, |index, (at, extent)| index * extent + at);
        let mut compared = Vec::new();
        for piece in pieces {
            let elements = out.view().reshape([len])?.slice(0, piece.clone())?;
            let mut first = stream.upload(&[u32::MAX], [1])?;
            find_poison::compile::<T>(device)?.launch(stream, elements, &mut first)?;
            let first = stream.download(&first)?[0];
            ensure!(first == u32::MAX, "element {} is NaN, or was not written", piece.start + first as usize);

            let samples = Vec::from_iter(self.0.iter().filter(|&&(at, _)| piece.contains(&index(at))));
            let indices = Vec::from_iter(samples.iter().map(|&&(at, _)| (index(at) - piece.start) as u32));
            let (indices, mut picked) = (stream.upload(&indices, [samples.len()])?, stream.alloc([samples.len()])?);
            pick::compile::<T>(device)?.launch(stream, elements, &indices, &mut picked)?;
            let picked = samples.into_iter().zip(stream.download(&picked)?);
            compared.extend(picked.map(|(&(at, expected), got)| (at, got, expected)));
        }
        let error = compare(compared)?;
        ensure!(error < MAX_ERROR, "the relative error is {error:.1e}");
        Ok(error)
    }
}
