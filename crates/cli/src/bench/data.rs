//! A benchmark's tensors on the device.

use std::ops::Range;

use anyhow::Result;
use warploom::prelude::*;

use super::inputs::{Inputs, MIXERS, POOL_BITS, Values, pick};
use super::{Samples, Timer, check};
use crate::array::{self, Array, Operands, Spec};
use crate::files::HostTensor;
use crate::problem::{Problem, Tensors};

/// The elements that one launch takes.
const PIECE: usize = 1 << 30;

/// Copies of the same inputs, enough to keep each other out of the cache, and what the outputs
/// should be.
pub struct Data {
    pub sets: Vec<Vec<Array>>,
    samples: Vec<Samples>,
    is_partly_written: bool,
    max_error: f64,
}

/// The ranges in which a tensor is launched over.
pub fn pieces(len: usize) -> impl Iterator<Item = Range<usize>> {
    (0..len)
        .step_by(PIECE)
        .map(move |first| first..len.min(first + PIECE))
}

#[kernel]
fn draw<T: Element>(
    pool: In<T>,
    key: Val<u64>,
    first: Val<u64>,
    out: Out<T>,
    #[constant] blocks: u32,
    #[constant] width: u32,
) {
    for index in out.owned_indices() {
        let place = first + index.cast::<u64>();
        let block = pick!(key + place / u64::from(width), std::ops::Mul::mul).cast::<u32>();
        out[index] = pool[block % blocks * width + (place % u64::from(width)).cast::<u32>()];
    }
}

fn draw_all<T: Element>(
    timer: &Timer,
    pool: &mut Array,
    key: u64,
    arrays: Vec<&mut Array>,
) -> Result<()> {
    let [blocks, width] = [0, 1].map(|axis| pool.spec.shape[axis] as u32);
    let kernel = draw::compile::<T>(&timer.device, blocks, width)?;
    let pool = pool.flat::<T>()?;
    for array in arrays {
        for piece in pieces(array.spec.count()) {
            kernel.launch(
                &timer.stream,
                pool.view(),
                key,
                piece.start as u64,
                array.flat()?.slice(0, piece)?,
            )?;
        }
    }
    Ok(())
}

/// Gives one input the same elements in each set.
fn fill(timer: &Timer, sets: &mut Sets, input: usize, values: &Values) -> Result<()> {
    let stream = &timer.stream;
    let ty = sets[0][input].spec.ty;
    let mut arrays = sets.iter_mut().map(|set| &mut set[input]);
    match values {
        Values::Listed(tensor) => arrays.try_for_each(|array| array.upload(stream, tensor)),
        Values::Drawn { pool, key, width } => {
            let shape = [pool.len() / width, *width];
            let mut uploaded = Array::alloc(stream, &Spec::new(ty, &shape))?;
            uploaded.upload(stream, &HostTensor::of(ty, &shape, pool.iter().copied()))?;
            with_type!(ty, T in bits => draw_all::<T>(timer, &mut uploaded, *key, arrays.collect()))
        }
    }
}

type Sets = Vec<Vec<Array>>;

/// Enough sets of tensors to keep each other out of the cache, if so many bytes of each count.
fn alloc(tensors: &Tensors, timer: &Timer, footprint: usize) -> Result<Sets> {
    (0..timer.set_count(footprint))
        .map(|_| tensors.alloc(&timer.stream))
        .collect()
}

/// The same, with the elements of each input that is not derived.
pub fn filled_sets(
    tensors: &Tensors,
    timer: &Timer,
    footprint: usize,
) -> Result<(Sets, Vec<Option<Values>>)> {
    let mut sets = alloc(tensors, timer, footprint)?;
    let values = Values::of(tensors);
    for (input, values) in values.iter().enumerate() {
        if let Some(values) = values {
            fill(timer, &mut sets, input, values)?;
        }
    }
    Ok((sets, values))
}

impl Data {
    pub fn new(problem: &dyn Problem, tensors: Tensors, timer: &Timer) -> Result<Self> {
        let Timer { device, stream, .. } = timer;
        let (mut sets, values) = filled_sets(&tensors, timer, problem.footprint(&tensors))?;
        sets.iter_mut()
            .try_for_each(|set| problem.derive(device, stream, Operands::new(set)))?;
        let known = |(values, array): (Option<_>, &Array)| {
            values.map_or_else(|| array.download(stream).map(Values::Listed), Ok)
        };
        let values = values
            .into_iter()
            .zip(&sets[0])
            .map(known)
            .collect::<Result<Vec<_>>>()?;
        Self::from_parts(problem, &tensors, sets, problem.expected(&values)?, timer)
    }

    /// The same, from what the host has prepared.
    pub(super) fn of(problem: &dyn Problem, inputs: Inputs, timer: &Timer) -> Result<Self> {
        let tensors = inputs.tensors;
        let Some((values, samples)) = inputs.reference else {
            return Self::new(problem, tensors, timer);
        };
        let mut sets = alloc(&tensors, timer, problem.footprint(&tensors))?;
        for (input, values) in values.iter().enumerate() {
            fill(timer, &mut sets, input, values)?;
        }
        Self::from_parts(problem, &tensors, sets, samples, timer)
    }

    fn from_parts(
        problem: &dyn Problem,
        tensors: &Tensors,
        mut sets: Sets,
        samples: Vec<Samples>,
        timer: &Timer,
    ) -> Result<Self> {
        for set in &mut sets {
            array::pack(set, &timer.device, &timer.stream)?;
        }
        assert_eq!(
            samples.len(),
            tensors.outputs.len(),
            "each output has samples"
        );
        Ok(Self {
            sets,
            samples,
            is_partly_written: tensors.is_partly_written,
            max_error: problem.max_error(),
        })
    }

    /// The same with room for a baseline that rounds its partial sums.
    pub fn loosened(mut self) -> Self {
        self.samples
            .iter_mut()
            .flat_map(|samples| &mut samples.0)
            .for_each(|(_, expected)| expected.slack = 1.0);
        self
    }

    /// Poisons the outputs of the first set, has `run` write them, and gives the largest of their
    /// relative errors.
    pub fn check(
        &mut self,
        timer: &Timer,
        run: &mut dyn FnMut(&mut Self) -> Result<()>,
    ) -> Result<f64> {
        let inputs = self.sets[0].len() - self.samples.len();
        self.sets[0][inputs..]
            .iter_mut()
            .try_for_each(|output| check::poison(timer, output))?;
        run(self)?;
        let mut worst = 0f64;
        for (output, samples) in self.sets[0][inputs..].iter_mut().zip(&self.samples) {
            if !self.is_partly_written {
                check::all_written(timer, output)?;
            }
            worst = worst.max(check::error(timer, output, samples, self.max_error)?);
        }
        Ok(worst)
    }
}
