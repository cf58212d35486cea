//! The end of a GEMM's kernel: from an accumulator, through the epilogue, to the output.

use std::cell::{Cell, OnceCell};
use std::collections::VecDeque;

use warploom_runtime::lang::{
    Accumulator, Distribution, Element, Out, Staging, Tile, Val, Var, WARP, WARPGROUP, fail, spare_shared_bytes, when,
};

use super::Work;
use super::parts::PIECE as SUMMED_PIECE;
use crate::gemm::epilogue::Fusion;
use crate::gemm::totals::Subtotals;
use crate::gemm::{Config, Input, Piece, Region, Tier};

/// The rows of the pieces that a warp finishes one after another, so that few registers are in use at once.
pub(super) const PIECE_ROWS: u32 = 16;
/// The bytes across a piece from which a warp that multiplies by itself sends it through shared memory.
pub(super) const STAGED_LINE: u32 = 64;

/// What is left to do once the sums are ready.
type Rest<'a, S> = Box<dyn FnOnce(&Accumulator<S>) + 'a>;

/// What a kernel asks of a [`Destination`], whatever its types.
pub trait Finish<S> {
    /// How many sums go into each element: two if the epilogue is gated.
    fn gates(&self) -> u32;

    /// Takes of the shared memory that is left, for results to leave by TMA, or at least in whole lines.
    fn reserve(&self, config: Config);

    /// Begins the part of the output that an accumulator has. As many of its inputs as fit in `registers` are loaded at
    /// once, so that they arrive while the tensor cores finish. The closure does the rest.
    fn begin<'a>(&'a self, work: Work, origin: [Val<u32>; 2], sums: &Distribution, registers: u32) -> Rest<'a, S>;

    /// Does all of a tile that one warp has, with sums for each gate.
    fn finish(&self, work: Work, sums: &[Tile<S>]);
}

/// The output of one batch or part, through any view, and the epilogue's inputs for it.
pub type Outlet<I, O> = (Out<O, 2>, <I as Input<O>>::Parameter);

/// An epilogue, its inputs, and the output.
pub struct Destination<'a, S, I: Input<O>, O> {
    pub(super) fusion: &'a Fusion<S, I, O>,
    outlet: &'a dyn Fn(Work) -> Outlet<I, O>,
    aligned: bool,
    region: Option<Region>,
    is_transposed: bool,
    subtotals: Option<Subtotals>,
    staging: OnceCell<Staging<O>>,
}

/// A piece of the output whose inputs are on their way.
pub(super) struct Fetched<I, O> {
    piece: Piece<O>,
    inputs: I,
}

impl<'a, S: Element, I: Input<O>, O: Element> Destination<'a, S, I, O> {
    /// `aligned` says that the views' rows are known to be contiguous, so that their addresses take few registers.
    pub fn new(fusion: &'a Fusion<S, I, O>, outlet: &'a dyn Fn(Work) -> Outlet<I, O>, aligned: bool) -> Self {
        Self { fusion, outlet, aligned, region: None, is_transposed: false, subtotals: None, staging: OnceCell::new() }
    }

    /// Makes each batch a region of the outlet's output, and of its inputs.
    #[must_use]
    pub fn with_region(self, region: Region) -> Self {
        Self { region: Some(region), ..self }
    }

    /// Says whether the product is the output's transpose. The epilogue still sees the output as it is.
    #[must_use]
    pub fn transposed(self, is_transposed: bool) -> Self {
        Self { is_transposed, ..self }
    }

    pub(in crate::gemm) fn with_subtotals(self, subtotals: Subtotals) -> Self {
        Self { subtotals: Some(subtotals), ..self }
    }

    /// The shape of the pieces that a configuration's output is finished in.
    pub(in crate::gemm) fn piece_of(fusion: &Fusion<S, I, O>, config: Config) -> [u32; 2] {
        match config.tier {
            _ if config.splits > 1 => SUMMED_PIECE,
            Tier::Dots { .. } => [config.tile[0], config.tile[1] / fusion.gates()],
            _ => Self::piece_shape(fusion, config.accumulator()[1]),
        }
    }

    /// That of the pieces that a product's own kernel finishes.
    pub(in crate::gemm) fn piece(&self, config: Config) -> [u32; 2] {
        Self::piece_shape(self.fusion, config.accumulator()[1])
    }

    /// That for an accumulator that has so many columns: up to 128 bytes wide.
    fn piece_shape(fusion: &Fusion<S, I, O>, columns: u32) -> [u32; 2] {
        let columns = (columns / fusion.gates()).max(1);
        [PIECE_ROWS, (128 / size_of::<O>() as u32).min(1 << columns.trailing_zeros()).min(64)]
    }

    pub(super) fn fetch(&self, work: Work, mut origin: [Val<u32>; 2], distribution: &Distribution) -> Fetched<I, O> {
        if !self.aligned {
            // With every stride a run-time value, the compiler would keep an address for each element of the tile.
            // Passed through a variable, the origin makes it compute each where it is used.
            origin = origin.map(|coordinate| Var::new(coordinate).get());
        }
        let (out, parameter) = (self.outlet)(work);
        let (origin, distribution) =
            if self.is_transposed { ([origin[1], origin[0]], &distribution.t()) } else { (origin, distribution) };
        let mut piece = Piece::new(out, work, origin, distribution, self.subtotals.clone());
        piece.region.clone_from(&self.region);
        Fetched { inputs: I::fetch(&parameter, &piece), piece }
    }

    /// Applies the epilogue to a piece's sums, and stores the result.
    pub(super) fn store(&self, Fetched { piece, inputs }: Fetched<I, O>, sums: &[Tile<S>]) {
        let sums = &Vec::from_iter(sums.iter().map(|sums| if self.is_transposed { sums.t() } else { sums.clone() }));
        let result = self.fusion.apply(sums, inputs).broadcast(piece.distribution());
        match (self.staging.get(), piece.window(piece.out())) {
            (Some(staging), window) => staging.store(&window, &result),
            (None, window) => window.store(&result),
        }
    }
}

impl<S: Element, I: Input<O>, O: Element> Finish<S> for Destination<'_, S, I, O> {
    fn gates(&self) -> u32 {
        self.fusion.gates()
    }

    fn finish(&self, work: Work, sums: &[Tile<S>]) {
        self.store(self.fetch(work, work.origin, sums[0].distribution()), sums);
    }

    fn reserve(&self, config: Config) {
        if config.is_elastic && !self.is_transposed {
            fail("elastic tiles need a transposed destination");
        }
        let [rows, columns] = config.accumulator();
        let shape @ [height, width] = Self::piece_shape(self.fusion, columns);
        let (line, pieces) = (width * size_of::<O>() as u32, rows / 64 * columns / self.gates() / width);
        // A warp that multiplies by itself has few results, or shares its multiprocessor with other blocks.
        let (pieces, least) = if config.warps_per_accumulator() > 1 { (pieces, 32) } else { (1, STAGED_LINE) };
        let slots = (spare_shared_bytes() / 1024 * 1024 / (config.warps() * height * line)).min(pieces);
        let shape = if self.is_transposed { [width, height] } else { shape };
        if shape[1] * size_of::<O>() as u32 >= least && slots > 0 {
            self.staging.get_or_init(|| Staging::new(config.warps(), slots, shape));
        }
    }

    fn begin<'a>(&'a self, work: Work, origin: [Val<u32>; 2], sums: &Distribution, registers: u32) -> Rest<'a, S> {
        let ([rows, columns], gates) = (sums.shape(), self.gates());
        let [_, width] = Self::piece_shape(self.fusion, columns);
        // The warps of a warpgroup have a piece each, one below another.
        let (shape, columns) = ([PIECE_ROWS * sums.threads() / WARP, width], columns / gates);
        let fragment =
            if sums.threads() == WARPGROUP { Distribution::warpgroup_fragment } else { Distribution::warp_fragment };
        let (own, [down, _]) = Tile::filled(&fragment(shape), false).of_warp();
        let mut unfetched = (0..rows / shape[0])
            .flat_map(move |row| (0..columns / width).map(move |column| [row * shape[0], column * width]));
        let mut fetch = move || {
            let at @ [row, column] = unfetched.next()?;
            let origin = work.unless_shared([origin[0] + down + row, origin[1] + column]);
            // Much of an elastic tile may be unused.
            let is_used = work.end.filter(|_| self.is_transposed).map_or(true.into(), |end| origin[1].lt(end));
            Some((at, is_used, self.fetch(work, origin, own.distribution())))
        };

        // Of each 8 columns, a thread has 2 in each of 2 rows.
        let each = ((2 * I::BYTES_PER_COLUMN + 4 * I::BYTES_PER_ELEMENT) * width / 8).div_ceil(4);
        let early = if self.aligned { registers / each.max(1) } else { 0 };
        let mut fetched = VecDeque::from_iter((0..early).map_while(|_| fetch()));
        Box::new(move |acc| {
            let sums = acc.get();
            fetched.extend(fetch());
            while let Some(([row, column], is_used, piece)) = fetched.pop_front() {
                let of_gate = |gate| sums.piece([row, gate * columns + column], shape).of_warp().0;
                let store = |piece| self.store(piece, &Vec::from_iter((0..gates).map(of_gate)));
                // A branch is traced once, but takes an `Fn`.
                let piece = Cell::new(Some(piece));
                when(is_used, || piece.take().into_iter().for_each(store));
                // The sums just used have freed registers for the inputs of a later piece.
                fetched.extend(fetch());
            }
        })
    }
}
