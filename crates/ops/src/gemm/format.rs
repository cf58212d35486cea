//! Formats: what a GEMM's operands hold, and so which main loop multiplies them.

use std::cell::OnceCell;
use std::sync::Arc;

use warploom_runtime::lang::{
    Accumulator, Dim, Distribution, Element, Factor, In, Order, Parameter, SharedTile, Target,
    Tile, Val,  mma_wait,
};
use warploom_runtime::{Arguments, Result, ensure};

use super::compose::{Arithmetic, Destination, Direct, KBlock, MainLoop, Product, Swapped, Tiles};
use super::{Config, Matrices};
use crate::block::{Batched, promoted};

/// How a [`Gemm`](super::Gemm) reads its operands: [`Plain`], [`BlockScaled`],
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

/// 8-bit floats with an `f32` scale for each 128 places along K: in each row of A, and in each 128
/// columns of B.
///
/// For B, `run` takes `(b, scales of A, scales of B)`, of `[m, ⌈k / 128⌉]` and `[⌈n / 128⌉, ⌈k /
/// 128⌉]`.
#[derive(Clone, Copy, Debug)]
pub struct BlockScaled;

const BLOCK: u32 = 128;

impl<T: Factor<Sum = f32>> Format<T> for BlockScaled {
    type B = T;
    type Scales = (In<f32, 3>, In<f32, 3>);

    fn name(&self) -> String {
        format!("{}-block{BLOCK}", T::TYPE)
    }

    fn arithmetic(&self, _: [Order; 2]) -> Arithmetic {
        Arithmetic {
            block: Some(BLOCK),
            is_plain: false,
            ..Arithmetic::of::<T>(K_MAJOR)
        }
    }

    fn check(&self, n: usize, _: usize, gates: u32) -> Result<()> {
        ensure!(
            size_of::<T>() == 1,
            "gemm",
            "block scales are for 8-bit floats, not for {}",
            T::TYPE
        );
        let is_whole = gates == 1 || n.is_multiple_of(2 * BLOCK as usize);
        ensure!(
            is_whole,
            "gemm",
            "with a gate, each half of B must be whole blocks of {BLOCK} columns, and N is {n}"
        );
        Ok(())
    }

    fn multiply(&self, parts: Parts<T, T>, (a, b): Self::Scales) {
        let scales = [a, b].map(|scales| scales.with_extent(0, parts.batches));
        parts.run(&Scaling(scales));
    }
}

impl<'a, T: Factor<Sum = f32>, B, X, Y> Weights<'a, T, BlockScaled> for (B, X, Y)
where
    B: Into<Matrices<'a, T>> + Copy,
    X: Into<Matrices<'a, f32>>,
    Y: Into<Matrices<'a, f32>>,
{
    fn matrices(&self) -> Matrices<'a, T> {
        self.0.into()
    }

    fn scales(
        self,
        _: &BlockScaled,
        batches: usize,
        [m, n, k]: [usize; 3],
    ) -> Result<Arguments<'a, (In<f32, 3>, In<f32, 3>)>> {
        let [columns, depth] = [n, k].map(|size| size.div_ceil(BLOCK as usize));
        let of_a = self
            .1
            .into()
            .checked("the tensor of A's scales", batches, [m, depth])?;
        let of_b = self
            .2
            .into()
            .checked("the tensor of B's scales", batches, [columns, depth])?;
        Ok(Arguments::new((of_a, of_b)))
    }
}

/// The main loop of [`BlockScaled`]: each K block is one block of scales, and its partial sums are
/// scaled as they are added.
struct Scaling([In<f32, 3>; 2]);

/// How many of an accumulator's columns are sure to share a scale, since it starts on a multiple of its
/// width.
fn shared_columns(sums: &Distribution) -> u32 {
    1 << (sums.shape()[1] | BLOCK).trailing_zeros()
}

impl<T: Factor<Sum = f32>> MainLoop<T> for Scaling {
    fn multiply(&self, acc: &Accumulator, a: &SharedTile<T>, b: &SharedTile<T>, k_block: KBlock) {
        let scales = MainLoop::<T>::fetch(self, acc.distribution(), k_block);
        self.multiply_fetched(acc, (a, b), k_block, &scales);
    }

    /// The scales of this thread's rows, and then those of the columns.
    fn fetch(&self, sums: &Distribution, k_block: KBlock) -> Vec<Val<f32>> {
        let KBlock { batch, origin: [row, column], index, .. } = k_block;
        let of_batch = |scales: &In<f32, 3>| scales.transform::<2>(|layout| layout.freeze(0, batch));
        let [of_a, of_b] = self.0.each_ref().map(of_batch);
        let rows = Tile::from_fn(&sums.reduced(Dim::Columns), |[offset, _]| row + offset);
        let columns = (0..sums.shape()[1]).step_by(shared_columns(sums) as usize);
        let of_rows = rows.values().iter().map(|&row| (&of_a, row));
        let of_columns = columns.map(|offset| (&of_b, (column + offset) / BLOCK));
        let load = |(scales, at): (&In<f32, 2>, Val<u32>)| scales.load_padded((at, index), 1)[0];
        of_rows.chain(of_columns).map(load).collect()
    }

    fn multiply_fetched(
        &self,
        acc: &Accumulator,
        (a, b): (&SharedTile<T>, &SharedTile<T>),
        k_block: KBlock,
        scales: &[Val<f32>],
    ) -> Vec<Val<f32>> {
        let rows = acc.distribution().reduced(Dim::Columns);
        let unit = shared_columns(acc.distribution());
        let (of_rows, of_columns) = scales.split_at(rows.elements_per_thread() as usize);
        let of_rows = Tile::from_values(&rows, of_rows.into()).broadcast(acc.distribution());
        let scale = |(register, &of_row): (u32, &Val<f32>)| {
            let [_, column] = acc.distribution().element(0, register);
            of_row * of_columns[(column / unit) as usize]
        };
        let scales = Vec::from_iter((0..).zip(of_rows.values()).map(scale));
        let scales = Tile::from_values(acc.distribution(), scales);
        let next = OnceCell::new();
        let fetch_next = || {
            let index = k_block.index + 1;
            MainLoop::<T>::fetch(self, acc.distribution(), KBlock { index, ..k_block })
        };
        promoted(acc, a, b, |origin, piece| {
            next.get_or_init(fetch_next);
            let scales = scales.piece(origin, piece.shape());
            move |sums: Tile<f32>, partial: Tile<f32>| partial.mul_add(&scales, &sums)
        });
        next.into_inner().unwrap_or_default()
    }
}
