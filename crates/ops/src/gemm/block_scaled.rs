//! 8-bit floats with a scale for each block, as DeepSeek's models have them.

use std::cell::OnceCell;

use warploom_runtime::lang::{
    Accumulator, Dim, Distribution, Factor, In, Order, SharedTile, Tile, Val,
};
use warploom_runtime::{Arguments, Result, ensure};

use super::compose::{Arithmetic, KBlock, MainLoop};
use super::format::K_MAJOR;
use super::{Format, Matrices, Parts, Weights};
use crate::block::promoted;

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
        let KBlock {
            batch,
            origin: [row, column],
            index,
            ..
        } = k_block;
        let of_batch =
            |scales: &In<f32, 3>| scales.transform::<2>(|layout| layout.freeze(0, batch));
        let [of_a, of_b] = self.0.each_ref().map(of_batch);
        let rows = Tile::from_fn(&sums.reduced(Dim::Columns), |[offset, _]| row + offset);
        let columns = (0..sums.shape()[1]).step_by(shared_columns(sums) as usize);
        let of_row = |&row: &Val<u32>| of_a.load_padded((row, index), 1)[0];
        let of_column = |offset| of_b.load_padded(((column + offset) / BLOCK, index), 1)[0];
        rows.values()
            .iter()
            .map(of_row)
            .chain(columns.map(of_column))
            .collect()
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
