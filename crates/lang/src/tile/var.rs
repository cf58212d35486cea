//! Tiles that change.

use std::marker::PhantomData;

use warploom_ir::Type;

use super::AnyTile;
use crate::value::{pack, unpack};
use crate::{AnyVal, AnyVar, Distribution, Element, Scalar, Tile, Val, trace};

/// A [`Tile`] of variables, which carries its elements round a loop.
///
/// A clone keeps the present elements, and cannot be changed. A reference names the same variables.
#[derive(Debug)]
pub struct TileVar<T> {
    pub(super) any: AnyTileVar,
    marker: PhantomData<T>,
}

impl<T: Scalar> TileVar<T> {
    pub(super) fn from_any(any: AnyTileVar) -> Self {
        Self {
            any,
            marker: PhantomData,
        }
    }

    /// One that starts as `tile`, and keeps its distribution.
    #[track_caller]
    pub fn new(tile: &Tile<T>) -> Self {
        Self::from_any(AnyTileVar::new(&tile.any))
    }

    /// Who holds which element.
    pub fn distribution(&self) -> &Distribution {
        &self.any.distribution
    }

    /// The same variables as [`Tile::piece`] picks.
    #[track_caller]
    pub fn piece(&self, origin: [u32; 2], shape: [u32; 2]) -> Self {
        Self::from_any(self.any.piece(origin, shape))
    }

    /// Its elements now.
    #[track_caller]
    pub fn get(&self) -> Tile<T> {
        Tile::from_any(self.any.get())
    }

    /// Changes its elements: `var = tile` in a kernel.
    #[track_caller]
    pub fn set(&self, tile: &Tile<T>) {
        self.any.set(&tile.any);
    }

    #[doc(hidden)]
    #[track_caller]
    pub fn warploom_assign(&self, tile: Tile<T>) {
        self.set(&tile);
    }
}

impl<T: Scalar> Clone for TileVar<T> {
    #[track_caller]
    fn clone(&self) -> Self {
        Self::from_any(self.any.snapshot())
    }
}

/// A [`TileVar`] of 16-bit or 8-bit elements, two or four to a register, as tensor cores take them.
#[derive(Debug)]
pub struct PackedVar<T> {
    /// It has a variable for each word.
    words: AnyTileVar,
    marker: PhantomData<T>,
}

impl<T: Element> PackedVar<T> {
    /// One that starts as `tile`, of which each thread holds whole words.
    #[track_caller]
    pub fn new(tile: &Tile<T>) -> Self {
        Self {
            words: AnyTileVar::packed(&tile.any),
            marker: PhantomData,
        }
    }

    /// Its elements now.
    #[track_caller]
    pub fn get(&self) -> Tile<T> {
        Tile::from_any(self.words.get_packed(T::TYPE))
    }

    /// Changes its elements.
    #[track_caller]
    pub fn set(&self, tile: &Tile<T>) {
        self.words.set_packed(&tile.any);
    }
}

impl<T> Clone for PackedVar<T> {
    #[track_caller]
    fn clone(&self) -> Self {
        Self {
            words: self.words.snapshot(),
            marker: PhantomData,
        }
    }
}

/// The variables of a tile of any type. A clone names the same ones.
#[derive(Clone, Debug)]
pub(super) struct AnyTileVar {
    pub(super) distribution: Distribution,
    pub(super) vars: Vec<AnyVar>,
}

impl AnyTileVar {
    fn undefined(distribution: &Distribution, ty: Type, count: usize) -> Self {
        Self {
            distribution: distribution.clone(),
            vars: (0..count).map(|_| AnyVar::undefined(ty)).collect(),
        }
    }

    #[track_caller]
    pub(super) fn new(tile: &AnyTile) -> Self {
        let _line = trace::line();
        let var = Self::undefined(&tile.distribution, tile.element(), tile.values.len());
        var.set(tile);
        var
    }

    #[track_caller]
    fn snapshot(&self) -> Self {
        let _line = trace::line();
        Self {
            distribution: self.distribution.clone(),
            vars: self.vars.iter().map(|var| var.snapshot()).collect(),
        }
    }

    #[track_caller]
    fn piece(&self, origin: [u32; 2], shape: [u32; 2]) -> Self {
        let registers = (0..self.vars.len() as u32).map(Val::from).collect();
        let piece = Tile::from_values(&self.distribution, registers).piece(origin, shape);
        let vars = piece
            .values()
            .iter()
            .filter_map(|register| Some(self.vars[register.constant()? as usize]))
            .collect();
        Self {
            distribution: piece.any.distribution,
            vars,
        }
    }

    #[track_caller]
    fn get(&self) -> AnyTile {
        let _line = trace::line();
        AnyTile {
            distribution: self.distribution.clone(),
            values: self.vars.iter().map(|var| var.get()).collect(),
        }
    }

    #[track_caller]
    pub(super) fn set(&self, tile: &AnyTile) {
        let _line = trace::line();
        self.vars
            .iter()
            .zip(tile.broadcast(&self.distribution).values)
            .for_each(|(var, value)| var.set(value));
    }

    #[track_caller]
    fn packed(tile: &AnyTile) -> Self {
        let (_line, count) = (trace::line(), tile.values.len());
        let per_word = per_word(tile);
        trace::check(per_word > 1 && count.is_multiple_of(per_word), || {
            format!(
                "a thread's {count} elements of {} cannot be packed in words",
                tile.element()
            )
        });
        let var = Self::undefined(&tile.distribution, Type::U32, count.div_ceil(per_word));
        var.set_packed(tile);
        var
    }

    #[track_caller]
    fn get_packed(&self, element: Type) -> AnyTile {
        let _line = trace::line();
        AnyTile::new(
            element,
            &self.distribution,
            &unpack(
                self.vars.iter().map(|word| word.get().ir()).collect(),
                element,
            ),
        )
    }

    #[track_caller]
    fn set_packed(&self, tile: &AnyTile) {
        let _line = trace::line();
        let values = tile.broadcast(&self.distribution).values;
        for (var, word) in self.vars.iter().zip(values.chunks_exact(per_word(tile))) {
            var.set(AnyVal::from_ir(pack(word)[0]));
        }
    }
}

/// The elements of a tile that fill a word, or 1 if they are wider.
fn per_word(tile: &AnyTile) -> usize {
    (4 / tile.element().bytes()).max(1) as usize
}
