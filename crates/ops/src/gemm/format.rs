//! Formats: what a GEMM's operands hold, and so which main loop multiplies them.

use std::sync::Arc;

use warploom_runtime::lang::{
    Accumulator, Distribution, Element, Factor, Order, Parameter, SharedTile, Target, Tile, Val,
    mma_wait,
};
use warploom_runtime::{Arguments, Result};

use super::compose::{Arithmetic, Destination, Direct, KBlock, MainLoop, Product, Swapped, Tiles};
use super::{Config, Matrices};
use crate::block::Batched;

/// How a [`Gemm`](super::Gemm) reads its operands: [`Plain`], [`BlockScaled`](super::BlockScaled),
/// [`Packed`](crate::quantized::Packed) or [`Quantized`](super::Quantized).
pub trait Format<T: Factor>: Clone + Send + Sync + 'static {
    /// What B holds.
    type B: Element;
    /// The kernel's parameter for the scales.
    type Scales: Parameter + Clone;

    /// What the tuning file calls it.
    fn name(&self) -> String;

    /// What it does with operands that lie in these orders, and the orders that it needs them in.
    fn arithmetic(&self, orders: [Order; 2]) -> Arithmetic;

    /// Refuses a B of `n` columns and `k` rows that it cannot hold. A gated epilogue has two
    /// `gates`.
    fn check(&self, _n: usize, _k: usize, _gates: u32) -> Result<()> {
        Ok(())
    }

    /// The rows and columns of the tensor of `B`s that holds a B of `n` by `k`.
    fn b_shape(&self, n: usize, k: usize, _target: Target) -> [usize; 2] {
        [n, k]
    }

    /// Traces the product, in a kernel.
    fn multiply(&self, parts: Parts<T, Self::B>, scales: Self::Scales);
}

/// All of a GEMM's product but its main loop.
pub struct Parts<'a, T: Factor, B> {
    pub(super) loader: Batched<T, B>,
    pub(super) tiles: Tiles,
    pub(super) destination: Destination<'a, T::Sum>,
    pub(super) config: Config,
    /// The batches, or the groups.
    pub batches: Val<u32>,
    /// The length of each sum.
    pub k: Val<u32>,
}

impl<T: Factor, B: Element> Parts<'_, T, B> {
    /// Traces the product with a main loop.
    pub fn run(self, main_loop: &dyn MainLoop<T, B>) {
        let product = Product {
            loader: &self.loader,
            main_loop,
            tiles: self.tiles,
            destination: &self.destination,
        };
        // SAFETY: they are made before any access to global memory.
        unsafe { product.run(self.config) };
    }
}

/// What `run` takes for B in a format: the tensor itself, or a tuple of it and its scales.
pub trait Weights<'a, T: Factor, F: Format<T>> {
    /// B.
    fn matrices(&self) -> Matrices<'a, F::B>;

    /// Refuses weights that are in another format than a plan's.
    fn check(&self, _format: &F, _target: Target) -> Result<()> {
        Ok(())
    }

    /// The scales, checked for so many batches of this M, N and K.
    fn scales(
        self,
        format: &F,
        batches: usize,
        mnk: [usize; 3],
    ) -> Result<Arguments<'a, F::Scales>>;
}

/// A and B with K contiguous in both, which is all that tensor cores take of types that are not 16
/// bits wide.
pub(super) const K_MAJOR: [Order; 2] = [Order::RowMajor, Order::ColumnMajor];

/// A closure on the elements of an operand.
pub(super) type Change<T> = Arc<dyn Fn(Tile<T>) -> Tile<T> + Send + Sync>;

/// Operands that hold their values.
#[derive(Clone)]
pub struct Plain<T> {
    pub(super) tf32: bool,
    pub(super) changes: [Option<Change<T>>; 2],
}

impl<T: Factor> Format<T> for Plain<T> {
    type B = T;
    type Scales = ();

    fn name(&self) -> String {
        let options = [
            (self.tf32, "-tf32"),
            (self.changes[0].is_some(), "-map-a"),
            (self.changes[1].is_some(), "-map-b"),
        ];
        options
            .into_iter()
            .filter(|option| option.0)
            .fold(T::TYPE.to_string(), |name, option| name + option.1)
    }

    fn arithmetic(&self, orders: [Order; 2]) -> Arithmetic {
        let [changes_a, changes_b] = self.changes.each_ref().map(Option::is_some);
        Arithmetic {
            tf32: self.tf32,
            is_plain: !(self.tf32 || changes_a || changes_b),
            b_instructions: (changes_b || changes_a && size_of::<T>() != 2)
                .then_some(if changes_b { 4.0 } else { 0.0 }),
            ..Arithmetic::of::<T>(if size_of::<T>() == 1 || self.tf32 {
                K_MAJOR
            } else {
                orders
            })
        }
    }

    fn multiply(&self, parts: Parts<T, T>, (): ()) {
        if !parts.config.is_swap_ab() {
            let k = parts.k;
            return parts.run(&Changing { format: self, k });
        }
        let product = Product {
            loader: &Swapped(&parts.loader),
            main_loop: &Direct::default(),
            tiles: parts.tiles,
            destination: &parts.destination.transposed(true),
        };
        // SAFETY: they are made before any access to global memory.
        unsafe { product.run(parts.config) };
    }
}

impl<'a, T: Factor, B: Into<Matrices<'a, T>> + Copy> Weights<'a, T, Plain<T>> for B {
    fn matrices(&self) -> Matrices<'a, T> {
        (*self).into()
    }

    fn scales(self, _: &Plain<T>, _: usize, _: [usize; 3]) -> Result<Arguments<'a, ()>> {
        Ok(Arguments::new(()))
    }
}

/// The main loop of [`Plain`]: operands that have a closure pass through registers.
struct Changing<'a, T> {
    format: &'a Plain<T>,
    k: Val<u32>,
}

impl<T: Factor> Changing<'_, T> {
    /// A slice of A or of B, whose K starts at `first`, after its closure.
    fn changed(&self, operand: usize, tile: Tile<T>, first: Val<u32>) -> Tile<T> {
        let Some(change) = &self.format.changes[operand] else {
            return tile;
        };
        // The padding past K must stay zero.
        let is_inside = Tile::from_fn(tile.distribution(), |at| {
            (first + at[1 - operand]).lt(self.k)
        });
        is_inside.zip(&change(tile), |is_inside, value| {
            is_inside.select(value, Val::default())
        })
    }
}

impl<T: Factor> MainLoop<T> for Changing<'_, T> {
    fn is_single_mma(&self) -> bool {
        self.format.changes.iter().all(Option::is_none)
            && MainLoop::<T>::is_single_mma(&Direct::default())
    }

    fn multiply(
        &self,
        acc: &Accumulator<T::Sum>,
        a: &SharedTile<T>,
        b: &SharedTile<T>,
        k_block: KBlock,
    ) {
        let (Plain { tf32, changes }, [rows, depth]) = (self.format, a.shape());
        if changes.iter().all(Option::is_none) {
            return Direct { tf32: *tf32 }.multiply(acc, a, b, k_block);
        }
        if acc.is_asynchronous() {
            acc.mma(
                &self.changed(
                    0,
                    a.load(&Distribution::warpgroup_fragment([rows, depth])),
                    k_block.index * depth,
                ),
                b,
            );
            return mma_wait(0);
        }
        let acc = if *tf32 { &acc.tf32() } else { acc };
        let [of_a, of_b] = acc.operands::<T>(depth);
        for at in (0..depth).step_by(of_a.shape()[1] as usize) {
            let a = self.changed(
                0,
                a.part([0, at], of_a.shape()).load(&of_a),
                k_block.index * depth + at,
            );
            let b = self.changed(
                1,
                b.part([at, 0], of_b.shape()).load(&of_b),
                k_block.index * depth + at,
            );
            if T::TYPE.is_float() && size_of::<T>() == 1 {
                let partial = Accumulator::zeros(acc.distribution());
                partial.mma(&a, &b);
                acc.set(&(acc.get() + partial.get()));
            } else {
                acc.mma(&a, &b);
            }
        }
    }
}
