//! One run of a GEMM: its checks, what it needs of the workspace, and its launches.

use std::array::from_fn;

use warploom_runtime::lang::{Element, Factor, In, Order, Out, ReadWrite, Scalar, Val, ir};
use warploom_runtime::{Arguments, Device, Error, Kernel, Result, Stream, TensorView, TensorViewMut, ensure};

use super::choice::Situation;
use super::compose::Destination;
use super::grouped::{gemm_groups, table_shape};
use super::kernels::{Operands, Results, gemm, gemm_parts, gemm_sum_parts};
use super::matrices::{Scratch, Strided, widened};
use super::pack::{Packing, copy_shape, gemm_pack};
use super::problem::{MAX_SIZE, Problem};
use super::totals::{Subtotals, gemm_totals};
use super::{Config, Extents, Format, Gemm, Input, Matrices, MatricesMut, Reads, Weights};
use crate::cache::Kernels;

// The parameters of the kernels.
type Pack<A, B> = (Packing<A>, Packing<B>);
type Whole<T, I, O, F> = (Operands<T, F>, Results<I, O>, In<u32, 2>);
type Parts<T, F> = (Operands<T, F>, Out<<T as Factor>::Sum, 4>);
type SumParts<S, I, O> = (In<S, 4>, Results<I, O>);
type Totals<P> = (P, Subtotals, Val<u32>);
type Groups = (In<u32>, Val<u32>, Val<u32>, Out<u32, 2>);

type BoundOperands<'a, A, B, Scales> = (Lines<'a, A, B>, Arguments<'a, Scales>);

/// A GEMM on a device, with the kernels that it has needed so far.
pub(super) struct Launcher<T: Factor, I: Input<O>, O, F: Format<T>> {
    pub(super) gemm: Gemm<T, I, O, F>,
    pub(super) device: Device,
    orders: [Order; 2],
    /// The elements of B along K.
    depth: usize,
    /// For an output that is not aligned, and for one that is.
    whole: [Kernels<Config, Whole<T, I, O, F>>; 2],
    parts: Kernels<Config, Parts<T, F>>,
    sum_parts: Kernels<bool, SumParts<T::Sum, I, O>>,
    pack: Kernels<(), Pack<T, F::B>>,
    totals: Kernels<(), Totals<I::Parameter>>,
    groups: Kernels<(), Groups>,
}

/// A and B with their lines as rows, and the shapes of the copies that they need.
#[derive(Clone, Copy)]
pub(super) struct Lines<'a, A, B> {
    a: Matrices<'a, A>,
    b: Matrices<'a, B>,
    copies: [Option<[usize; 3]>; 2],
    /// The widest reads that spare them their copies, if they need any.
    in_place: Option<Reads>,
    pub(super) batches: usize,
    pub(super) rows: usize,
}

/// The widest reads that need no copy of either operand, if their rows are contiguous.
fn reads_in_place<A: Element, B: Element>(a: Matrices<A>, b: Matrices<B>) -> Option<Reads> {
    let is_contiguous = |columns: usize, stride: usize| columns <= 1 || stride == 1;
    (is_contiguous(a.shape[2], a.strides[2]) && is_contiguous(b.shape[2], b.strides[2]))
        .then(|| if a.has_aligned_rows(4) && b.has_aligned_rows(4) { Reads::Words } else { Reads::Elements })
}

/// The arguments of a run, checked.
pub(super) struct Run<'a, T: Factor, I: Input<O>, O, F: Format<T>> {
    pub(super) lines: Lines<'a, T, F::B>,
    scales: Arguments<'a, F::Scales>,
    inputs: Arguments<'a, I::Parameter>,
    out: Strided<'a, O, 3, ReadWrite>,
    sizes: Option<TensorView<'a, u32>>,
    pub(super) aligned: bool,
}

/// The shapes of what a run keeps in the workspace. What it does without is empty.
#[derive(Default)]
pub(super) struct Needs {
    copies: [[usize; 3]; 2],
    parts: [usize; 4],
    subtotals: [[usize; 3]; 2],
    table: [usize; 2],
}

impl Needs {
    fn packs(&self) -> bool {
        self.copies[0][0] > 0 || self.copies[1][0] > 0
    }
}

impl<T: Factor, I: Input<O>, O: Element, F: Format<T>> Launcher<T, I, O, F> {
    pub(super) fn new(gemm: Gemm<T, I, O, F>, device: &Device) -> Self {
        let arithmetic = gemm.arithmetic();
        Self {
            device: device.clone(),
            orders: arithmetic.orders,
            depth: gemm.problem.k.div_ceil((F::B::TYPE.bits() / arithmetic.b_bits) as usize),
            gemm,
            whole: Default::default(),
            parts: Kernels::default(),
            sum_parts: Kernels::default(),
            pack: Kernels::default(),
            totals: Kernels::default(),
            groups: Kernels::default(),
        }
    }

    /// The shapes in which A and B are given.
    fn given_shapes(&self, m: usize) -> [[usize; 2]; 2] {
        let Problem { n, k, transposed: [a, b], .. } = self.gemm.problem;
        [if a { [k, m] } else { [m, k] }, if b { [n, self.depth] } else { [self.depth, n] }]
    }

    /// Operands as they are given, for an output of so many batches and rows.
    #[inline(always)]
    pub(super) fn lines<'a>(
        &self,
        a: Matrices<'a, T>,
        b: Matrices<'a, F::B>,
        batches: usize,
        rows: usize,
    ) -> Result<Lines<'a, T, F::B>> {
        let Problem { n, k, transposed, .. } = self.gemm.problem;
        let check = |name: &str, given: [usize; 2], wanted: [usize; 2]| {
            ensure!(
                given == wanted,
                "gemm",
                "{name} has shape {given:?}, and with M = {rows}, N = {n} and K = {k} it must have {wanted:?}"
            );
            Ok::<_, Error>(())
        };
        let wanted = self.given_shapes(rows);
        check("A", a.matrix(), wanted[0])?;
        check("B", b.matrix(), wanted[1])?;
        ensure!(rows <= MAX_SIZE, "gemm", "M is {rows}, and the limit is {MAX_SIZE}");
        ensure!(batches <= MAX_SIZE, "gemm", "there are {batches} batches, and the limit is {MAX_SIZE}");
        let turns = |operand: usize| transposed[operand] != (self.orders[operand] == Order::ColumnMajor);
        let (a, b) = (a.for_batches("A", batches)?.t_if(turns(0)), b.for_batches("B", batches)?.t_if(turns(1)));
        let copies = [copy_shape(a), copy_shape(b)];
        let in_place = if copies == [None; 2] { None } else { reads_in_place(a, b) };
        Ok(Lines { a, b, copies, in_place, batches, rows })
    }

    /// Dense operands, with no memory behind them.
    pub(super) fn dense_lines(&self, batches: usize, rows: usize) -> Result<Lines<'static, T, F::B>> {
        let [a, b] = self.given_shapes(rows);
        self.lines(Matrices::imagined(a), Matrices::imagined(b), batches, rows)
    }

    /// Checks a run's arguments. A grouped one has the sizes of its groups.
    #[inline(always)]
    pub(super) fn bind<'a>(
        &self,
        operands: (Matrices<'a, T>, impl Weights<'a, T, F>),
        inputs: Arguments<'a, I::Parameter>,
        out: MatricesMut<'a, O>,
        sizes: Option<TensorView<'a, u32>>,
    ) -> Result<Run<'a, T, I, O, F>> {
        let (n, shape, wanted) = (self.gemm.problem.n, out.0.matrix(), self.gemm.columns());
        let halved = if wanted == n { "" } else { ", which its gate halves" };
        ensure!(shape[1] == wanted, "gemm", "the output has shape {shape:?}, and the plan has N = {n}{halved}");
        let (lines, scales) =
            self.bind_operands(operands, sizes.map_or(out.0.shape[0], |sizes| sizes.len()), shape[0])?;
        self.bind_results(lines, scales, inputs, out, sizes)
    }

    /// The rows of an A as it is given.
    pub(super) fn rows(&self, a: Matrices<T>) -> usize {
        a.t_if(self.gemm.problem.transposed[0]).shape[1]
    }

    /// The first half of [`Self::bind`].
    #[inline(always)]
    pub(super) fn bind_operands<'a>(
        &self,
        (a, b): (Matrices<'a, T>, impl Weights<'a, T, F>),
        batches: usize,
        rows: usize,
    ) -> Result<BoundOperands<'a, T, F::B, F::Scales>> {
        let Problem { n, k, .. } = self.gemm.problem;
        Ok((self.lines(a, b.matrices(), batches, rows)?, b.scales(&self.gemm.format, batches, [rows, n, k])?))
    }

    /// The second half, for an output of the right rows and columns.
    #[inline(always)]
    pub(super) fn bind_results<'a>(
        &self,
        lines: Lines<'a, T, F::B>,
        scales: Arguments<'a, F::Scales>,
        inputs: Arguments<'a, I::Parameter>,
        out: MatricesMut<'a, O>,
        sizes: Option<TensorView<'a, u32>>,
    ) -> Result<Run<'a, T, I, O, F>> {
        let out = out.0.for_batches("the output", lines.batches)?;
        let extents = Extents { shape: widened(out.shape), is_grouped: sizes.is_some() };
        let aligned = I::check(&mut inputs.tensors(), extents)? && out.has_aligned_rows(16);
        Ok(Run { lines, scales, inputs, out, sizes, aligned })
    }

    pub(super) fn situation(&self, lines: &Lines<T, F::B>, aligned: bool) -> Situation {
        let (&Lines { ref copies, batches, rows, .. }, Problem { n, k, .. }) = (lines, self.gemm.problem);
        let bytes = [k * size_of::<T>(), (n * size_of::<F::B>()).saturating_mul(self.depth)];
        Situation {
            batches,
            rows,
            aligned,
            unaligned_bytes: from_fn(|operand| copies[operand].map_or(0, |_| bytes[operand].max(1))),
            in_place: lines.in_place,
        }
    }

    pub(super) fn needs(&self, lines: &Lines<T, F::B>, config: Config) -> Needs {
        let (&Lines { batches, rows, .. }, columns, is_split) = (lines, self.gemm.columns(), config.splits > 1);
        let is_in_place = Some(config.reads) <= lines.in_place;
        let parts = [batches, config.splits as usize, rows, self.gemm.problem.n.next_multiple_of(4)];
        let subtotals = from_fn(|axis| {
            if I::TOTALS[axis] == 0 {
                return [0; 3];
            }
            let piece = Destination::piece_of(&self.gemm.fusion, config);
            let (lines, length) = ([rows, columns][axis], [rows, columns][1 - axis]);
            [batches * I::TOTALS[axis] as usize, length.div_ceil(piece[1 - axis] as usize), lines]
        });
        if [batches, rows, columns].contains(&0) {
            return Needs { subtotals, ..Needs::default() };
        }
        Needs {
            copies: from_fn(|operand| lines.copies[operand].filter(|_| !is_in_place).unwrap_or([0; 3])),
            parts: if is_split { parts } else { [0; 4] },
            subtotals,
            table: if self.gemm.problem.is_grouped { table_shape(rows, batches, config) } else { [0; 2] },
        }
    }

    /// The bytes of workspace that they take.
    pub(super) fn workspace_len(&self, needs: &Needs) -> usize {
        let Needs { copies: [a, b], parts, subtotals: [rows, columns], table } = needs;
        let operands = [Scratch::bytes::<T>(a), Scratch::bytes::<F::B>(b), Scratch::bytes::<T::Sum>(parts)];
        let words = [Scratch::bytes::<u32>(rows), Scratch::bytes::<u32>(columns), Scratch::bytes::<u32>(table)];
        [operands, words].as_flattened().iter().copied().fold(0, usize::saturating_add)
    }

    /// The operands, or where a shape is not empty their copies of that shape.
    fn packed<'a>(
        &self,
        stream: &Stream,
        &Lines { a, b, batches, .. }: &Lines<'a, T, F::B>,
        shapes: [[usize; 3]; 2],
        scratch: &mut Scratch<'a>,
    ) -> Result<(Matrices<'a, T>, Matrices<'a, F::B>)> {
        let (of_a, of_b) = (scratch.take(shapes[0])?, scratch.take(shapes[1])?);
        self.pack()?.launch(stream, (a.distinct(), of_a), (b.distinct(), of_b))?;
        Ok((
            if shapes[0][0] > 0 { of_a.read_only().for_batches("the copy", batches)? } else { a },
            if shapes[1][0] > 0 { of_b.read_only().for_batches("the copy", batches)? } else { b },
        ))
    }

    pub(super) fn launch(
        &self,
        stream: &Stream,
        run: &Run<T, I, O, F>,
        config: Config,
        needs: &Needs,
        workspace: Option<TensorViewMut<u8>>,
    ) -> Result<()> {
        let (&Run { ref lines, ref scales, ref inputs, ref out, sizes, aligned }, scratch) =
            (run, &mut Scratch::new(workspace));
        let subtotals = (&scratch.take(needs.subtotals[0])?, &scratch.take(needs.subtotals[1])?);

        if !out.shape.contains(&0) {
            let table = scratch.take(needs.table)?;
            if let Some(sizes) = sizes {
                let kernel = self.groups()?;
                kernel.launch(stream, sizes, lines.rows as u32, config.cluster_rows(), table)?;
            }
            let (a, b) =
                if needs.packs() { self.packed(stream, lines, needs.copies, scratch)? } else { (lines.a, lines.b) };
            let turns = |operand: usize| self.orders[operand] == Order::ColumnMajor;
            let (operands, results) =
                ((&a.t_if(turns(0)), &b.t_if(turns(1)), scales, self.gemm.problem.k as u32), (inputs, out, subtotals));
            if config.splits == 1 {
                self.whole(config, aligned)?.launch(stream, operands, results, table.read_only())?;
            } else {
                let sums = scratch.take(needs.parts)?;
                self.parts(config)?.launch(stream, operands, sums)?;
                self.sum_parts(aligned)?.launch(stream, sums.read_only(), results)?;
            }
        }
        if I::TOTALS != [0; 2] && lines.batches > 0 {
            self.totals()?.launch(stream, inputs, subtotals, lines.batches as u32)?;
        }
        Ok(())
    }

    fn groups(&self) -> Result<&Kernel<Groups>> {
        self.groups.get((), || gemm_groups::compile(&self.device))
    }

    fn pack(&self) -> Result<&Kernel<Pack<T, F::B>>> {
        self.pack.get((), || gemm_pack::compile(&self.device))
    }

    fn whole(&self, config: Config, aligned: bool) -> Result<&Kernel<Whole<T, I, O, F>>> {
        self.whole[usize::from(aligned)].get(config, || gemm::compile(&self.device, &self.gemm, config, aligned))
    }

    fn parts(&self, config: Config) -> Result<&Kernel<Parts<T, F>>> {
        let config = Config { splits: 1, ..config };
        self.parts.get(config, || gemm_parts::compile(&self.device, &self.gemm.format, self.gemm.arithmetic(), config))
    }

    fn sum_parts(&self, aligned: bool) -> Result<&Kernel<SumParts<T::Sum, I, O>>> {
        self.sum_parts.get(aligned, || gemm_sum_parts::compile(&self.device, &self.gemm.fusion, aligned))
    }

    fn totals(&self) -> Result<&Kernel<Totals<I::Parameter>>> {
        self.totals.get((), || gemm_totals::compile::<I, O>(&self.device))
    }

    /// Compiles the kernels that a configuration can need, and gives them in the order of their launches. With `lines`
    /// it is only those that these need.
    pub(super) fn compile(
        &self,
        config: Config,
        aligned: bool,
        lines: Option<&Lines<T, F::B>>,
    ) -> Result<Vec<ir::Kernel>> {
        let packs = lines.is_none_or(|lines| self.needs(lines, config).packs());
        let kernels = [
            self.gemm.problem.is_grouped.then(|| self.groups().map(ir_of)),
            packs.then(|| self.pack().map(ir_of)),
            (config.splits == 1).then(|| self.whole(config, aligned).map(ir_of)),
            (config.splits > 1).then(|| self.parts(config).map(ir_of)),
            (config.splits > 1).then(|| self.sum_parts(aligned).map(ir_of)),
            (I::TOTALS != [0; 2]).then(|| self.totals().map(ir_of)),
        ];
        kernels.into_iter().flatten().collect()
    }
}

fn ir_of<P>(kernel: &Kernel<P>) -> ir::Kernel {
    kernel.compiled().ir().clone()
}
