//! The random tensors of a GEMM's benchmark, and what some elements of its output should be.

use anyhow::Result;
use fastrand::Rng;
use warploom::lang::ir::Type;
use warploom::ops::check::Expected;
use warploom::ops::gemm::reference::{Matrix, Reference, error_per_term};
use warploom::prelude::*;

use super::Workload;
use super::plans::{Operands, Scales};
use super::workload::{Dtype, GROUP, WeightsName};
use crate::bench::{Noise, Samples, Timer};

/// The tensors of one run. Those that the workload lacks are empty.
pub(super) struct Set<A, B, O> {
    pub a: Tensor<A, 2>,
    pub b: Tensor<B, 3>,
    pub bias: Tensor<O>,
    pub residual: Tensor<O, 2>,
    of_groups: Tensor<O, 2>,
    of_blocks: [Tensor<f32, 2>; 2],
    sizes: Tensor<u32>,
    pub out: Tensor<O, 2>,
}

impl<A: Element, B: Element, O: Element> Set<A, B, O> {
    fn new(workload: &Workload, stream: &Stream) -> Result<Self> {
        let (&Workload { n, k, weights, .. }, [groups, m], ending) = (workload, workload.size(), workload.ending());
        let depth = if weights == Some(WeightsName::Int4Group128) { k.div_ceil(2) } else { k };
        let [a, b] = workload.transposed();
        let (has_blocks, sizes) = (weights == Some(WeightsName::Block128), workload.m.groups().unwrap_or_default());
        let scales = |rows: usize, is_there: bool| [rows * usize::from(is_there), k.div_ceil(GROUP)];
        Ok(Self {
            a: stream.alloc(if a { [k, m] } else { [m, k] })?,
            b: stream.alloc(if b { [groups, n, depth] } else { [groups, depth, n] })?,
            bias: stream.alloc([n * usize::from(ending.bias)])?,
            residual: stream.alloc([m * usize::from(ending.residual), n])?,
            of_groups: stream.alloc(scales(n, weights.is_some() && !has_blocks))?,
            of_blocks: [stream.alloc(scales(m, has_blocks))?, stream.alloc(scales(n.div_ceil(GROUP), has_blocks))?],
            sizes: stream.upload(sizes, [sizes.len()])?,
            out: stream.alloc([m, if workload.is_gated() { n / 2 } else { n }])?,
        })
    }

    pub(super) fn split(&mut self, workload: &Workload) -> (Operands<'_, A, B, O>, TensorViewMut<'_, O, 2>) {
        let scales = workload.weights.map(|weights| match weights {
            WeightsName::Block128 => Scales::Blocks(self.of_blocks.each_ref().map(Tensor::view)),
            _ => Scales::Groups(self.of_groups.view()),
        });
        let (a, b, bias, residual) = (self.a.view(), self.b.view(), self.bias.view(), self.residual.view());
        (Operands { a, b, bias, residual, scales, sizes: Some(self.sizes.view()) }, self.out.view_mut())
    }
}

/// What fills the tensors.
pub(super) struct Inputs<'a, A, B, O> {
    workload: &'a Workload,
    a: Noise<A>,
    b: Noise<B>,
    /// For the bias and the residual.
    added: Noise<O>,
    of_groups: Noise<O>,
    of_blocks: Noise<f32>,
}

impl<'a, A: Element, B: Element, O: Element> Inputs<'a, A, B, O> {
    pub(super) fn new(workload: &'a Workload) -> Self {
        // B is scaled so that the sums are near 1, where activations bend. Eight bits are too few for that.
        let (rng, small) = (&mut Rng::with_seed(0), (workload.k.max(1) as f64).powf(-0.5));
        fn operand<T: Element>(deviation: f64, rng: &mut Rng) -> Noise<T> {
            match T::TYPE {
                Type::I8 => Noise::new(rng, |rng| rng.i8(..).into()),
                Type::U8 => Noise::new(rng, |rng| rng.u8(..).into()),
                _ => Noise::normal(if size_of::<T>() == 1 { 1.0 } else { deviation }, rng),
            }
        }
        Self {
            workload,
            a: operand(1.0, rng),
            b: operand(small, rng),
            added: Noise::normal(1.0, rng),
            of_groups: Noise::new(rng, |rng| small * (0.1 + 0.1 * rng.f64())),
            of_blocks: Noise::new(rng, |rng| 0.5 + rng.f64()),
        }
    }

    /// Copies of the same tensors, enough to keep each other out of the cache.
    pub(super) fn sets(&self, timer: &Timer) -> Result<Vec<Set<A, B, O>>> {
        let bytes = |set: &Set<A, B, O>| {
            size_of::<A>() * set.a.len()
                + size_of::<B>() * set.b.len()
                + size_of::<O>() * (set.residual.len() + set.out.len())
        };
        let mut sets = timer.sets(|| Set::new(self.workload, &timer.stream), bytes)?;
        self.a.fill_all(timer, sets.iter_mut().map(|set| &mut set.a))?;
        self.b.fill_all(timer, sets.iter_mut().map(|set| &mut set.b))?;
        self.added.fill_all(timer, sets.iter_mut().map(|set| &mut set.bias))?;
        self.added.fill_all(timer, sets.iter_mut().map(|set| &mut set.residual))?;
        self.of_groups.fill_all(timer, sets.iter_mut().map(|set| &mut set.of_groups))?;
        self.of_blocks.fill_all(timer, sets.iter_mut().flat_map(|set| &mut set.of_blocks))?;
        Ok(sets)
    }

    /// What an element of A stands for.
    fn a(&self, m: usize, row: usize, at: usize) -> f64 {
        let Workload { k, weights, .. } = *self.workload;
        let scale = weights
            .filter(|&weights| weights == WeightsName::Block128)
            .map(|_| self.of_blocks.at(row * k.div_ceil(GROUP) + at / GROUP));
        self.a.at(if self.workload.transposed()[0] { at * m + row } else { row * k + at }) * scale.unwrap_or(1.0)
    }

    /// What an element of B stands for.
    fn b(&self, group: usize, column: usize, at: usize) -> f64 {
        let Workload { n, k, weights, .. } = *self.workload;
        let stored =
            || self.b.at(group * n * k + if self.workload.transposed()[1] { column * k + at } else { at * n + column });
        let scaled =
            |weight: f64| O::nearest(weight * self.of_groups.at(column * k.div_ceil(GROUP) + at / GROUP)).widen();
        match weights {
            None => stored(),
            Some(WeightsName::Block128) => {
                stored() * self.of_blocks.at(column / GROUP * k.div_ceil(GROUP) + at / GROUP)
            }
            Some(WeightsName::Int8Group128) => scaled(stored()),
            Some(WeightsName::Int4Group128) => {
                scaled(f64::from(self.b.at(column * k.div_ceil(2) + at / 2) as u8 >> (at % 2 * 4) & 15) - 8.0)
            }
        }
    }

    fn expected(&self, m: usize, [row, column]: [usize; 2]) -> Expected {
        let (&Workload { n, k, dtype, .. }, ending) = (self.workload, self.workload.ending());
        let sizes = self.workload.m.groups().unwrap_or_default();
        let group = (1..sizes.len()).take_while(|&count| sizes[..count].iter().sum::<u32>() as usize <= row).count();
        let (a, b) = (
            Vec::from_iter((0..k).map(|at| self.a(m, row, at))),
            Vec::from_iter((0..k).map(|at| self.b(group, column, at))),
        );
        let (bias, residual) = ([self.added.at(column)], [self.added.at(row * n + column)]);
        let reference = Reference {
            bias: ending.bias.then_some(&bias),
            activation: ending.activation,
            residual: ending.residual.then(|| Matrix::dense(&residual, [1, 1], false)),
            error_per_term: error_per_term(A::TYPE, k, dtype == Dtype::Tf32),
            ..Reference::product(Matrix::dense(&a, [1, k], false), Matrix::dense(&b, [k, 1], false), k)
        };
        reference.at(0, 0)
    }

    pub(super) fn samples(&self) -> Samples {
        let (m, n, rng) = (self.workload.m.total(), self.workload.n, &mut Rng::with_seed(1));
        if !self.workload.is_gated() {
            return Samples::of([m, n], rng, |at| self.expected(m, at));
        }
        Samples::of([m, n / 2], rng, |[row, column]| {
            self.expected(m, [row, column]).gating(Activation::Silu, self.expected(m, [row, column + n / 2]))
        })
    }
}
