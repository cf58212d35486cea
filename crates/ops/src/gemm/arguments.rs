//! The arguments of one run of a GEMM, and their checks.

use warploom_runtime::lang::Order;
use warploom_runtime::lang::ir::Type;
use warploom_runtime::{AnyArguments, Result, ensure};

use super::heuristic::Class;
use super::kernels::packed_shape;
use super::matrices::{Strided, widened};
use super::problem::{MAX_SIZE, Problem};
use super::{Extents, NAME, Reads, Signature};
use crate::quantized::Activations;

/// All that the host needs to know of a GEMM to check its arguments.
#[derive(Clone, Copy, Debug)]
pub(super) struct Layout {
    pub(super) problem: Problem,
    /// The types of A and B.
    pub(super) types: [Type; 2],
    /// The orders in which the kernel wants them.
    pub(super) orders: [Order; 2],
    /// The lines of B, and the elements along each, which may hold several weights.
    pub(super) b_shape: [usize; 2],
    /// Whether A's columns are first put in the order that the scales give.
    pub(super) reorders: bool,
    /// What A is then quantised to.
    pub(super) activations: Option<Activations>,
    pub(super) epilogue: Signature,
}

/// A and B, checked, and transposed so that the axis which the kernel wants contiguous is last.
#[derive(Clone, Copy)]
pub(super) struct Factors<'a> {
    pub(super) matrices: [Strided<'a, 3>; 2],
    /// The shape of the packed copy that each needs for vector loads, if it does.
    pub(super) packed: [Option<[usize; 3]>; 2],
    /// The widest loads that spare both their copies, if they need any.
    pub(super) in_place: Option<Reads>,
    pub(super) batches: usize,
    pub(super) m: usize,
}

/// The arguments of a run, checked.
pub(crate) struct Args<'a> {
    pub(super) factors: Factors<'a>,
    pub(super) scales: AnyArguments<'a>,
    /// The epilogue's.
    pub(super) inputs: AnyArguments<'a>,
    pub(super) out: Strided<'a, 3>,
    /// The sizes of the groups, if it is grouped.
    pub(super) sizes: Option<Strided<'a, 1>>,
    /// A table of the groups' tiles that another operator has written, and the height that it is for.
    pub(super) table: Option<(u32, Strided<'a, 2>)>,
    /// Whether the output and the epilogue's inputs have rows that are aligned to 16 bytes.
    pub(super) aligned: bool,
}

/// The widest loads that need no copy of either operand, if their rows are contiguous.
fn reads_in_place(matrices: &[Strided<3>; 2]) -> Option<Reads> {
    let are_contiguous = matrices
        .iter()
        .all(|it| it.shape[2] <= 1 || it.strides[2] == 1);
    let are_words = matrices.iter().all(|it| it.has_aligned_rows(4));
    are_contiguous.then_some(if are_words {
        Reads::Words
    } else {
        Reads::Elements
    })
}

impl Layout {
    /// The columns of the output.
    pub(super) fn columns(&self) -> usize {
        self.problem.n / self.epilogue.gates as usize
    }

    /// Whether a dense output, and dense inputs of the epilogue, have aligned rows.
    pub(super) fn is_dense_aligned(&self) -> bool {
        (self.columns() * self.epilogue.narrowest).is_multiple_of(16)
    }

    /// The M of an A as it is given.
    pub(super) fn rows_of(&self, a: &Strided<3>) -> usize {
        a.shape[if self.problem.transposed[0] { 2 } else { 1 }]
    }

    /// The shapes in which A and B are given.
    fn given_shapes(&self, m: usize) -> [[usize; 2]; 2] {
        let Problem { k, transposed, .. } = self.problem;
        let [n, depth] = self.b_shape;
        [
            if transposed[0] { [k, m] } else { [m, k] },
            if transposed[1] {
                [n, depth]
            } else {
                [depth, n]
            },
        ]
    }

    /// Checks A and B as they are given, for an output of so many batches and rows.
    #[inline(always)]
    pub(super) fn factors<'a>(
        &self,
        given: [Strided<'a, 3>; 2],
        batches: usize,
        m: usize,
    ) -> Result<Factors<'a>> {
        let Problem { n, k, .. } = self.problem;
        for ((name, given), wanted) in ["A", "B"].into_iter().zip(&given).zip(self.given_shapes(m))
        {
            let given = given.matrix();
            ensure!(
                given == wanted,
                NAME,
                "{name} has shape {given:?}, and with M = {m}, N = {n} and K = {k} it must have {wanted:?}"
            );
        }
        self.padded_factors(given, batches, m)
    }

    /// The same for an A and a B of any shapes. What the kernel finds missing from one counts as zeros.
    #[inline(always)]
    pub(super) fn padded_factors<'a>(
        &self,
        given: [Strided<'a, 3>; 2],
        batches: usize,
        m: usize,
    ) -> Result<Factors<'a>> {
        let transposed = self.problem.transposed;
        ensure!(m <= MAX_SIZE, NAME, "M is {m}, and the limit is {MAX_SIZE}");
        ensure!(
            batches <= MAX_SIZE,
            NAME,
            "there are {batches} batches, and the limit is {MAX_SIZE}"
        );

        let needs_transpose =
            |operand: usize| transposed[operand] != (self.orders[operand] == Order::ColumnMajor);
        let a = given[0].for_batches("A", batches)?.t_if(needs_transpose(0));
        let b = given[1].for_batches("B", batches)?.t_if(needs_transpose(1));
        let matrices = [a, b];
        let packed = [packed_shape(a), packed_shape(b)];
        let in_place = if packed == [None; 2] {
            None
        } else {
            reads_in_place(&matrices)
        };
        Ok(Factors {
            matrices,
            packed,
            in_place,
            batches,
            m,
        })
    }

    /// A and B as dense placeholders, in the shapes in which they are given. Batches share them,
    /// but each group has a B.
    pub(super) fn placeholders(&self, batches: usize, m: usize) -> [Strided<'static, 3>; 2] {
        let [a, b] = self.given_shapes(m);
        let groups = if self.problem.is_grouped { batches } else { 1 };
        [
            Strided::placeholder(self.types[0], [1, a[0], a[1]]),
            Strided::placeholder(self.types[1], [groups, b[0], b[1]]),
        ]
    }

    pub(super) fn dense_factors(&self, batches: usize, m: usize) -> Result<Factors<'static>> {
        self.factors(self.placeholders(batches, m), batches, m)
    }

    /// Checks the shape of an output, and gives the batches, or groups, and the M of its run.
    #[inline]
    pub(super) fn extent_of(
        &self,
        a: &Strided<3>,
        out: &Strided<3>,
        sizes: Option<Strided<1>>,
    ) -> Result<[usize; 2]> {
        let n = self.problem.n;
        let shape = out.matrix();
        let halved = if self.columns() == n {
            ""
        } else {
            ", which its gate halves"
        };
        ensure!(
            shape[1] == self.columns(),
            NAME,
            "the output has shape {shape:?}, and the plan has N = {n}{halved}"
        );
        let Some(sizes) = sizes else {
            return Ok([out.shape[0], shape[0]]);
        };
        ensure!(
            a.shape[0] == 1 && out.shape[0] == 1,
            NAME,
            "the A and the output of a grouped GEMM have no batches"
        );
        Ok([sizes.shape[0], shape[0]])
    }

    /// Checks the epilogue's inputs, for an output that has passed [`Self::extent_of`].
    ///
    /// # Safety
    /// The tensors must have the types of the GEMM's kernels, the output must be borrowed for
    /// writing, and the scales and inputs must have been bound for the kernels' parameters.
    #[inline(always)]
    pub(super) unsafe fn args<'a>(
        &self,
        factors: Factors<'a>,
        [scales, inputs]: [AnyArguments<'a>; 2],
        out: Strided<'a, 3>,
        sizes: Option<Strided<'a, 1>>,
    ) -> Result<Args<'a>> {
        let out = out.for_batches("the output", factors.batches)?;
        let extents = Extents {
            shape: widened(out.shape),
            is_grouped: sizes.is_some(),
        };
        let aligned = (self.epilogue.check)(&inputs, extents)? && out.has_aligned_rows(16);
        Ok(Args {
            factors,
            scales,
            inputs,
            out,
            sizes,
            table: None,
            aligned,
        })
    }

    /// Arguments with no output, scales or inputs, which only a dry run may be given.
    pub(super) fn dry_args<'a>(&self, factors: Factors<'a>, aligned: bool) -> Args<'a> {
        Args {
            factors,
            scales: AnyArguments::default(),
            inputs: AnyArguments::default(),
            out: Strided::placeholder(
                self.epilogue.output,
                [factors.batches, factors.m, self.columns()],
            ),
            sizes: self
                .problem
                .is_grouped
                .then(|| Strided::placeholder(Type::U32, [factors.batches])),
            table: None,
            aligned,
        }
    }

    pub(super) fn class(&self, factors: &Factors, aligned: bool) -> Class {
        let (k, [n, b_depth]) = (self.problem.k, self.b_shape);
        let [a_size, b_size] = self.types.map(|ty| ty.bytes() as usize);
        let bytes = [k * a_size, (n * b_size).saturating_mul(b_depth)];
        Class {
            batches: factors.batches,
            m: Class::bucket(factors.m),
            aligned,
            packed_bytes: [0, 1]
                .map(|operand| factors.packed[operand].map_or(0, |_| bytes[operand].max(1))),
            in_place: factors.in_place,
        }
    }
}
