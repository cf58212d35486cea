//! The collective epilogue: from an accumulator, through the user's closure, to the output.
//!
//! Each warp finishes its part of an accumulator in small pieces, CUTLASS's epilogue subtiles, so
//! that few registers are live at once. It loads a piece's inputs, applies the closure, and sends
//! the result through a staging buffer in shared memory, from which TMA or the warp itself writes
//! whole lines.

use std::cell::{Cell, OnceCell};
use std::collections::VecDeque;

use warploom_runtime::lang::ir::Type;
use warploom_runtime::lang::{
    Accumulator, Distribution, Element, Fragments, Out, Staging, Tile, Val, Var, WARP, WARPGROUP,
    spare_shared_bytes, wave_index, when,
};

use super::{WorkTile, split_k};
use crate::block::MmaBlock;
use crate::gemm::totals::Subtotals;
use crate::gemm::{Config, Fusion, Input, Piece, Region, Signature};

/// The rows of a piece: those that a warp has of one MMA.
const PIECE_ROWS: u32 = 16;
/// The least bytes across a piece that an `mma.sync` warp stages in shared memory, and the same for
/// a warpgroup.
pub(in crate::gemm) const MIN_STAGED_BYTES: u32 = 64;
const MIN_WARPGROUP_STAGED_BYTES: u32 = 32;
/// A thread that has so many neighbours of a row stores them well enough by itself.
const MIN_DIRECT_RUN: u32 = 4;

/// The output of one batch or split-K slice, through any view, and the epilogue's inputs for it.
pub type OutputViews<I, O> = (Out<O, 2>, <I as Input<O>>::Parameter);

/// Applies the epilogue to a piece's sums, a tile for each gate, and stores the result.
type StorePiece<'a, S> = Box<dyn FnOnce(&[Tile<S>]) + 'a>;

/// The shape of the pieces in which a configuration's output is finished.
pub(in crate::gemm) fn piece_shape(config: &Config, gates: u32, output: Type) -> [u32; 2] {
    if config.split_k > 1 {
        split_k::PIECE
    } else if config.is_packed() {
        [piece_columns(config.tile[0], output), PIECE_ROWS]
    } else if !config.uses_mma() {
        [config.tile[0], config.tile[1] / gates]
    } else {
        [
            PIECE_ROWS,
            piece_columns(config.accumulator_shape()[1] / gates, output),
        ]
    }
}

/// The widest that divides so many columns of the output, up to 64 elements and 128 bytes.
fn piece_columns(columns: u32, output: Type) -> u32 {
    (1 << columns.max(1).trailing_zeros())
        .min(128 / output.bytes())
        .min(64)
}

/// The collective epilogue for sums of type `S`: the user's closure, its inputs, and the output.
#[doc(alias = "CollectiveEpilogue")]
pub struct Destination<'a, S> {
    typed: Box<dyn TypedOutput<S> + 'a>,
    signature: Signature,
    aligned: bool,
    takes_vectors: bool,
    is_transposed: bool,
    region: Option<Region>,
    subtotals: Option<Subtotals>,
}

impl<'a, S: Element> Destination<'a, S> {
    /// `aligned` says that the views' rows are known to be contiguous, so that their addresses take
    /// few registers.
    pub fn new<I: Input<O>, O: Element>(
        fusion: &'a Fusion<S, I, O>,
        views: &'a dyn Fn(WorkTile) -> OutputViews<I, O>,
        aligned: bool,
    ) -> Self {
        let typed = Box::new(FusedOutput {
            fusion,
            views,
            staging: OnceCell::new(),
        });
        Self {
            typed,
            signature: fusion.signature(),
            aligned,
            takes_vectors: false,
            is_transposed: false,
            region: None,
            subtotals: None,
        }
    }

    /// Makes each batch a region of the one output, and of the epilogue's inputs.
    #[must_use]
    pub fn with_region(self, region: Region) -> Self {
        Self {
            region: Some(region),
            ..self
        }
    }

    /// Loads aligned inputs of 16 bits as vectors, which lanes then exchange. That gains where many
    /// warps run the epilogue at once, and loses where a few must get through it quickly.
    #[must_use]
    pub fn with_vector_loads(self) -> Self {
        Self {
            takes_vectors: self.aligned,
            ..self
        }
    }

    /// Says whether the product is the output's transpose. The epilogue still sees the output as it
    /// is.
    #[must_use]
    pub fn transposed(self, is_transposed: bool) -> Self {
        Self {
            is_transposed,
            ..self
        }
    }

    pub(in crate::gemm) fn with_subtotals(self, subtotals: Option<Subtotals>) -> Self {
        Self { subtotals, ..self }
    }

    pub(super) fn is_transposed(&self) -> bool {
        self.is_transposed
    }

    /// How many sums go into each element of the output: 2 for a gated epilogue such as SwiGLU, and
    /// else 1.
    pub(super) fn gates(&self) -> u32 {
        self.signature.gates
    }

    /// Where the second gate's sums lie from the first's in an accumulator, and the shape of each.
    fn split_by_gates(&self, [rows, columns]: [u32; 2]) -> [[u32; 2]; 2] {
        let gates = self.gates();
        match self.is_transposed {
            true => [[rows / gates, 0], [rows / gates, columns]],
            false => [[0, columns / gates], [rows, columns / gates]],
        }
    }

    /// That of the pieces which a product's own kernel finishes.
    pub(in crate::gemm) fn piece_shape(&self, config: &Config) -> [u32; 2] {
        piece_shape(
            &Config {
                split_k: 1,
                ..*config
            },
            self.gates(),
            self.signature.output,
        )
    }

    /// Makes staging buffers for a block's tiles of this shape, if their pieces are wide enough to gain
    /// by them. They take the shared memory that is left, so this comes after all other tiles.
    pub fn reserve_staging(&self, block: &MmaBlock, tile: [u32; 2]) {
        if Fragments::current().run() >= MIN_DIRECT_RUN {
            return;
        }
        let [_, [rows, columns]] = self.split_by_gates(block.grid().share_of(tile));
        let height = PIECE_ROWS;
        let width = piece_columns(columns, self.signature.output);
        let element = self.signature.output.bytes();
        // An `mma.sync` warp has few results, or shares its SM with other blocks, so one buffer
        // will do.
        let (wanted, min_bytes) = match block.grid().is_asynchronous() {
            true => (rows / 64 * columns / width, MIN_WARPGROUP_STAGED_BYTES),
            false => (1, MIN_STAGED_BYTES),
        };
        let room = spare_shared_bytes() / 1024 * 1024 / (block.warps() * height * width * element);
        let shape = if self.is_transposed {
            [width, height]
        } else {
            [height, width]
        };
        if shape[1] * element >= min_bytes && room.min(wanted) > 0 {
            self.typed
                .reserve_staging(block.warps(), room.min(wanted), shape);
        }
    }

    /// Loads the inputs of the piece at `origin`, and gives what finishes it.
    pub(super) fn fetch(
        &self,
        tile: WorkTile,
        origin: [Val<u32>; 2],
        distribution: &Distribution,
    ) -> StorePiece<'_, S> {
        // With every stride a run-time value, the compiler would keep an address for each element
        // of the tile. Passed through a variable, the origin makes it compute each where it is
        // used.
        let [row, column] = if self.aligned {
            origin
        } else {
            origin.map(|at| Var::new(at).get())
        };
        if !self.is_transposed {
            return self.typed.fetch(self, tile, [row, column], distribution);
        }
        let store = self
            .typed
            .fetch(self, tile, [column, row], &distribution.t());
        Box::new(|sums| store(&Vec::from_iter(sums.iter().map(Tile::t))))
    }

    /// Brings the inputs that each element has, such as a residual, into the L2 cache for the sums that
    /// will start at `origin`. The registers hold too few loads to cover the latency of DRAM.
    pub fn prefetch_to_l2(&self, tile: WorkTile, origin: [Val<u32>; 2], sums: &Distribution) {
        let has_rows = self.aligned && !self.is_transposed && self.gates() == 1;
        if has_rows && self.signature.bytes_per_element > 0 {
            self.typed.prefetch(self, tile, origin, sums);
        }
    }

    /// Begins the epilogue of an accumulator that starts at `origin`, and may still be in use. It
    /// loads the inputs of as many pieces as fit in `registers`, so that they arrive while the
    /// tensor cores finish.
    pub fn prefetch<'e>(
        &'e self,
        tile: WorkTile,
        origin: [Val<u32>; 2],
        acc: &'e Accumulator<S>,
        registers: u32,
    ) -> PendingEpilogue<'e, S> {
        let [_, [rows, columns]] = self.split_by_gates(acc.distribution().shape());
        // The warps of a warpgroup have a piece each, one below another.
        let pieces = if acc.is_asynchronous() {
            WARPGROUP / WARP
        } else {
            1
        };
        let width = piece_columns(columns, self.signature.output);
        let shape = [PIECE_ROWS * pieces, width];
        let warp_row = wave_index() % pieces * PIECE_ROWS;
        let offsets = (0..rows / shape[0]).flat_map(|row| {
            (0..columns / shape[1]).map(move |column| [row * shape[0], column * shape[1]])
        });
        let mut epilogue = PendingEpilogue {
            destination: self,
            tile,
            origin: [origin[0] + warp_row, origin[1]],
            acc,
            shape,
            distribution: Distribution::warp_fragment([PIECE_ROWS, width]),
            unfetched: offsets.collect(),
            fetched: VecDeque::new(),
        };

        // Of each 8 columns, a thread has 2 in each of 2 rows.
        let bytes_per_8_columns =
            2 * self.signature.bytes_per_column + 4 * self.signature.bytes_per_element;
        let registers_per_piece = (bytes_per_8_columns * shape[1] / 8).div_ceil(4);
        let early = if self.aligned {
            registers / registers_per_piece.max(1)
        } else {
            0
        };
        (0..early).for_each(|_| epilogue.fetch_next());
        epilogue
    }
}

/// The epilogue of one accumulator, some of whose inputs are on their way.
#[must_use]
pub struct PendingEpilogue<'e, S> {
    destination: &'e Destination<'e, S>,
    tile: WorkTile,
    /// That of this warp's first piece in the output.
    origin: [Val<u32>; 2],
    acc: &'e Accumulator<S>,
    /// That of a piece for each of the accumulator's warps, and one warp's distribution of it.
    shape: [u32; 2],
    distribution: Distribution,
    /// The offsets in the accumulator of the pieces whose inputs are yet to be loaded.
    unfetched: VecDeque<[u32; 2]>,
    fetched: VecDeque<FetchedPiece<'e, S>>,
}

struct FetchedPiece<'e, S> {
    offset: [u32; 2],
    /// False past the end of a narrow swap-AB tile.
    is_needed: Val<bool>,
    store: StorePiece<'e, S>,
}

impl<S: Element> PendingEpilogue<'_, S> {
    fn fetch_next(&mut self) {
        let Some(offset) = self.unfetched.pop_front() else {
            return;
        };
        let origin = self
            .tile
            .store_origin([0, 1].map(|dim| self.origin[dim] + offset[dim]));
        let end_column = self.tile.end_row.filter(|_| self.destination.is_transposed);
        let is_needed = end_column.map_or(true.into(), |end| origin[1].lt(end));
        let store = self
            .destination
            .fetch(self.tile, origin, &self.distribution);
        self.fetched.push_back(FetchedPiece {
            offset,
            is_needed,
            store,
        });
    }

    /// Finishes each piece. The accumulator's products must be complete.
    pub fn store(mut self) {
        let sums = self.acc.get();
        let gates = self.destination.gates();
        let [[down, across], _] = self.destination.split_by_gates(sums.shape());
        self.fetch_next();
        while let Some(FetchedPiece {
            offset: [row, column],
            is_needed,
            store,
        }) = self.fetched.pop_front()
        {
            let of_gate = |gate| {
                let piece = sums.piece([row + gate * down, column + gate * across], self.shape);
                Tile::from_values(&self.distribution, piece.values().to_vec())
            };
            // A branch is traced once, but takes an `Fn`.
            let store = Cell::new(Some(store));
            when(is_needed, || {
                store
                    .take()
                    .into_iter()
                    .for_each(|store| store(&Vec::from_iter((0..gates).map(of_gate))))
            });
            // The sums just used have freed registers for the inputs of a later piece.
            self.fetch_next();
        }
    }
}

/// The part of a [`Destination`] that depends on the types of the epilogue's inputs and output.
trait TypedOutput<S> {
    fn reserve_staging(&self, warps: u32, buffers: u32, shape: [u32; 2]);

    fn prefetch(
        &self,
        destination: &Destination<S>,
        tile: WorkTile,
        origin: [Val<u32>; 2],
        distribution: &Distribution,
    );

    fn fetch(
        &self,
        destination: &Destination<S>,
        tile: WorkTile,
        origin: [Val<u32>; 2],
        distribution: &Distribution,
    ) -> StorePiece<'_, S>;
}

struct FusedOutput<'a, S, I: Input<O>, O> {
    fusion: &'a Fusion<S, I, O>,
    views: &'a dyn Fn(WorkTile) -> OutputViews<I, O>,
    staging: OnceCell<Staging<O>>,
}

impl<S: Element, I: Input<O>, O: Element> FusedOutput<'_, S, I, O> {
    fn piece(
        &self,
        destination: &Destination<S>,
        tile: WorkTile,
        origin: [Val<u32>; 2],
        distribution: &Distribution,
    ) -> (Piece<O>, I::Parameter) {
        let (out, parameter) = (self.views)(tile);
        let mut piece = Piece::new(
            out,
            tile,
            origin,
            distribution,
            destination.subtotals.clone(),
        );
        piece.region.clone_from(&destination.region);
        piece.takes_vectors = destination.takes_vectors;
        (piece, parameter)
    }
}

impl<S: Element, I: Input<O>, O: Element> TypedOutput<S> for FusedOutput<'_, S, I, O> {
    fn prefetch(
        &self,
        destination: &Destination<S>,
        tile: WorkTile,
        origin: [Val<u32>; 2],
        distribution: &Distribution,
    ) {
        let (piece, parameter) = self.piece(destination, tile, origin, distribution);
        I::prefetch(&parameter, &piece);
    }
    fn reserve_staging(&self, warps: u32, buffers: u32, shape: [u32; 2]) {
        self.staging
            .get_or_init(|| Staging::new(warps, buffers, shape));
    }

    fn fetch(
        &self,
        destination: &Destination<S>,
        tile: WorkTile,
        origin: [Val<u32>; 2],
        distribution: &Distribution,
    ) -> StorePiece<'_, S> {
        let (piece, parameter) = self.piece(destination, tile, origin, distribution);
        let inputs = I::fetch(&parameter, &piece);
        Box::new(move |sums| {
            let result = self
                .fusion
                .apply(sums, inputs)
                .broadcast(piece.distribution());
            let window = piece.window(piece.out());
            match self.staging.get() {
                Some(staging) => staging.store(&window, &result),
                None => window.store(&result),
            }
        })
    }
}
