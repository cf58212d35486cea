//! The instructions of a matrix product, and which registers each takes.

use std::collections::{BTreeMap, HashMap};

use warploom_ir::{self as ir, Expr, Op, Type, Value, WaveMma, WgmmaA};

use super::products::AnyOperand;
use super::{AnySharedTile, AnyTile};
use crate::value::pack;
use crate::{AnyVal, AnyVar, Distribution, Fragments, Order, Val, trace};

/// The rows of one `wgmma`.
const WGMMA_ROWS: u32 = 64;

/// A thread's sums, by their offset from its first.
pub(super) type Sums = HashMap<[u32; 2], AnyVar>;

/// The four sums of a 16×8 piece.
fn quad(sums: &Sums, [row, column]: [u32; 2]) -> Option<[ir::Var; 4]> {
    let [a, b, c, d] = [[0, 0], [0, 1], [8, 0], [8, 1]]
        .map(|[down, across]| sums.get(&[row + down, column + across]));
    Some([a?, b?, c?, d?].map(|sum| sum.register()))
}

/// A thread's elements of each row, from left to right.
fn rows(tile: &AnyTile) -> BTreeMap<u32, Vec<AnyVal>> {
    let mut rows = BTreeMap::<_, Vec<_>>::new();
    for ([row, _], value) in BTreeMap::from_iter(tile.by_offset()) {
        rows.entry(row).or_default().push(value);
    }
    rows
}

/// The same in 32-bit words, of which an instruction takes two from each row.
fn words(tile: &AnyTile) -> BTreeMap<u32, Vec<Value>> {
    let size = tile.element().bytes() as usize;
    let words = |values: &[AnyVal]| match size {
        8 => [0, 1]
            .map(|half| {
                Val::<u32>::of(Expr::Extract(
                    Val::<u64>::of(Expr::Bitcast(values[0].ir())).ir(),
                    half,
                ))
                .ir()
            })
            .into(),
        4 => values
            .iter()
            .map(|value| Val::<u32>::of(Expr::Bitcast(value.ir())).ir())
            .collect(),
        _ => pack(values),
    };
    let pairs = |values: Vec<_>| values.chunks_exact(8 / size).flat_map(words).collect();
    rows(tile)
        .into_iter()
        .map(|(row, values)| (row, pairs(values)))
        .collect()
}

/// The registers of A for the 16 rows from `row` on, and the pair of words from `word` on.
fn fragment(words: &BTreeMap<u32, Vec<Value>>, row: u32, word: usize) -> Option<[Value; 4]> {
    let (upper, lower) = (
        words.get(&row)?.get(word..word + 2)?,
        words.get(&(row + 8))?.get(word..word + 2)?,
    );
    Some([upper[0], lower[0], upper[1], lower[1]])
}

pub(super) fn steps(end: u32, step: u32) -> impl DoubleEndedIterator<Item = u32> + Clone {
    (0..end / step).map(move |index| index * step)
}

/// By fused multiply-adds, into the sums from the `first` column on. Each thread has whole rows of A
/// and of the transpose of B.
pub(super) fn by_fma(sums: &Sums, first: u32, a: &AnyTile, b: &AnyTile) {
    let (k, a, b) = (a.shape()[1] as usize, rows(a), rows(b));
    for depth in 0..k {
        for (index, (&column, b)) in b.iter().enumerate() {
            let mut a = Vec::from_iter(&a);
            if index % 2 == 1 {
                a.reverse();
            }
            for (&row, a) in a {
                let sum = sums[&[row, first + column]];
                let total = Expr::Fma(a[depth].ir(), b[depth].ir(), sum.get().ir());
                sum.set(AnyVal::of(total, a[depth].ty()));
            }
        }
    }
}

/// The same by MFMA or WMMA, which takes each factor for the other, as [`Fragments`] says.
pub(super) fn by_wave(
    sums: &Sums,
    first: u32,
    instruction: WaveMma,
    a: &AnyTile,
    b: &AnyTile,
) -> Option<()> {
    let input = a.element();
    let count = instruction.words(input)? as usize;
    let (a, b) = (words(a), words(b));
    for word in (0..a.get(&0)?.len()).step_by(count) {
        let step = |words: &Vec<Value>| words.get(word..word + count).map(<[Value]>::to_vec);
        for (&column, b) in &b {
            for (&row, a) in &a {
                let sum = |across| Some(sums.get(&[row, first + column + across])?.register());
                trace::push(Op::WaveMma {
                    input,
                    accumulators: (0..instruction.sums()).map(sum).collect::<Option<_>>()?,
                    a: step(b)?,
                    b: step(a)?,
                });
            }
        }
    }
    Some(())
}

/// By `mma.sync`, given A and the transpose of B.
pub(super) fn by_warp(sums: &Sums, a: &AnyTile, b: &AnyTile) -> Option<()> {
    let input = a.element();
    let [step_m, step_n] = Fragments::MMA_SYNC.shape();
    let ([m, k], [n, _], a, b) = (a.shape(), b.shape(), words(a), words(b));
    for word in (0..(k * input.bytes() / 16) as usize).step_by(2) {
        for column in steps(n, step_n) {
            // Going back and forth, each product shares an operand with the last.
            let is_backward = column / step_n % 2 == 1;
            for row in steps(m, step_m).map(|row| if is_backward { m - step_m - row } else { row })
            {
                let b = *b.get(&column)?.get(word..)?.first_chunk()?;
                trace::push(Op::Mma {
                    input,
                    accumulators: quad(sums, [row, column])?,
                    a: fragment(&a, row, word)?,
                    b,
                });
            }
        }
    }
    Some(())
}

pub(super) fn by_warpgroup(
    sums: &Sums,
    input: Type,
    a: AnyOperand,
    b: AnyOperand,
    accumulate: Val<bool>,
) -> Option<()> {
    let AnyOperand::Shared(b) = b else {
        return None;
    };
    let ([m, k], [_, n], step) = (a.shape(), b.shape(), 32 / input.bytes());
    let descriptor = |tile: &AnySharedTile, corner, rows| {
        (input.bytes() == 2 || tile.order == Order::RowMajor)
            .then(|| tile.descriptor(corner, rows))?
    };
    let mut products = Vec::new();
    for depth in steps(k, step) {
        for row in steps(m, WGMMA_ROWS) {
            let a = match a {
                AnyOperand::Shared(a) => WgmmaA::Shared(descriptor(a, [row, depth], WGMMA_ROWS)?),
                AnyOperand::Registers(a) => {
                    let held = match input.bytes() {
                        1 => Distribution::warpgroup_operand([m, k], 4),
                        2 => Distribution::warpgroup_fragment([m, k]),
                        _ => return None,
                    };
                    let a = a.broadcast(&held).piece([row, depth], [WGMMA_ROWS, step]);
                    WgmmaA::Registers(fragment(&words(&a), 0, 0)?)
                }
            };
            let accumulators = steps(n, 8)
                .map(|column| quad(sums, [row, column]))
                .collect::<Option<Vec<_>>>()?
                .concat();
            let accumulate = if depth > 0 {
                Value::TRUE
            } else {
                accumulate.ir()
            };
            products.push(Op::Wgmma {
                input,
                accumulators,
                a,
                b: descriptor(&b.t(), [0, depth], n)?,
                accumulate,
            });
        }
    }
    [Op::WgmmaFence]
        .into_iter()
        .chain(products)
        .chain([Op::WgmmaCommit])
        .for_each(trace::push);
    Some(())
}
