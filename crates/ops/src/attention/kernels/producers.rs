//! How the producers of a warp-specialised kernel fill its stages from a K/V cache. TMA copies a box
//! for each page, and an 8-bit cache goes through the registers of warps that convert it.

use std::collections::VecDeque;

use warploom_runtime::lang::ir::Type;
use warploom_runtime::lang::{
    AnyView, Distribution, Element, Filling, In, Peers, Pipeline, Ring, Staged, Val, WARP,
    WARPGROUP, Window, device, device_assert, e4m3, e5m2, lane_index, sync_warp, thread_index,
    unroll,
};

use super::paged_kv::KvHead;
use super::sequences::{TokenRange, bounded};
use crate::attention::batch::BatchFlags;
use crate::attention::layer::Layer;
use crate::types::with_type;

/// The most rows of a K/V tile that never cross from one page into the next.
pub(in crate::attention) fn tma_box_rows(page_size: u32, block_n: u32) -> u32 {
    (1..=block_n)
        .rev()
        .find(|&rows| page_size.is_multiple_of(rows) && block_n.is_multiple_of(rows))
        .unwrap_or(1)
}

/// The registers of producers that look many pages up, and of those that convert.
const BUSY_REGISTERS: u32 = 72;
const CONVERTING_REGISTERS: u32 = 88;

/// The loads that a warp which converts has on their way.
const PIECES_IN_FLIGHT: usize = 6;

/// Who fills the stages of a warp-specialised kernel.
#[derive(Clone, Copy)]
pub(in crate::attention) struct Producers {
    count: u32,
    /// The TMA boxes that each has of a tile.
    pub(in crate::attention) boxes: u32,
    /// Whether they are warps that convert an 8-bit cache, which `wgmma` cannot take beside 16 bits.
    pub(in crate::attention) converts: bool,
}

impl Producers {
    /// For K/V tiles of so many keys. One thread cannot issue the copies of small pages as fast as
    /// they are used.
    pub(in crate::attention) fn new(layer: &Layer, flags: BatchFlags, block_n: u32) -> Self {
        let converts = flags.fp8_cache.is_some() && layer.input.bytes() == 2;
        let boxes = flags
            .page_size
            .map_or(1, |page_size| block_n / tma_box_rows(page_size, block_n));
        let count = if converts {
            4
        } else {
            1 << boxes.trailing_zeros().min(2)
        };
        Self {
            count,
            boxes: if converts { 0 } else { boxes / count },
            converts,
        }
    }

    /// Gives them to a pipeline with so many warpgroups of consumers, and says whether they need more
    /// registers than usual. They do if they have much to do, or `look_up` more than pages.
    pub(super) fn set(&self, pipeline: &Pipeline, look_up: bool, warpgroups: u32) -> bool {
        match self.converts {
            true => pipeline.set_producer_warps(self.count),
            false => pipeline.set_producers(self.count),
        }
        let is_busy = self.converts || self.boxes > 2 || look_up;
        if is_busy && warpgroups == 2 {
            pipeline.set_producer_registers(if self.converts {
                CONVERTING_REGISTERS
            } else {
                BUSY_REGISTERS
            });
        }
        is_busy
    }
}

impl KvHead<'_> {
    /// This producer's first row of a tile of so many keys, and the rows and the count of its boxes.
    fn own_boxes(&self, ring: &Ring, block_n: u32) -> (Val<u32>, [u32; 2]) {
        let page_size = self.sequences.flags.page_size;
        let rows = page_size.map_or(block_n, |page_size| tma_box_rows(page_size, block_n));
        let count = block_n / rows / ring.producers();
        (ring.producer_index() * (count * rows), [rows, count])
    }

    /// Whether so many keys from the `first` are all among those that may be read.
    fn has_all(&self, first: Val<u32>, count: u32) -> Val<bool> {
        (first + count).le(self.keys.len) & self.start.map_or(true.into(), |start| first.ge(start))
    }

    /// Has the [`Producers`] fill a ring's next stage with the keys from the `first`. Each of its tiles
    /// has the columns from the one that it is given with.
    pub(super) fn produce<T: Element>(
        &self,
        cache: &AnyView,
        first: Val<u32>,
        ring: &Ring,
        tiles: &[(u32, Staged<T>)],
    ) {
        match cache.element() {
            element if element == T::TYPE => {
                self.load_by_tma(&cache.clone().typed(), first, ring, tiles)
            }
            Type::E4M3 => self.convert::<e4m3, T>(&cache.clone().typed(), first, ring, tiles),
            _ => self.convert::<e5m2, T>(&cache.clone().typed(), first, ring, tiles),
        }
    }

    /// Each warp loads the first of its columns before it waits for the stage.
    fn convert<C: Element, T: Element>(
        &self,
        cache: &In<C, 4>,
        first: Val<u32>,
        ring: &Ring,
        tiles: &[(u32, Staged<T>)],
    ) {
        let rows = tiles[0].1.shape()[0] / ring.producers();
        let own_row = ring.producer_index() * rows;
        let first = first + own_row;
        if let Some(page_size) = self.sequences.flags.page_size {
            let key = first + lane_index() % rows;
            let is_used = self.has_all(key, 1);
            let page = self
                .sequences
                .tables
                .pages
                .load_where([self.keys.batch, key / page_size], is_used);
            device_assert!(
                !is_used | page.lt(cache.shape()[0]),
                "a page is within the cache"
            );
        }
        // A piece is a vector in each lane.
        let pieces_of = |row: u32, &(column, tile): &(u32, Staged<T>)| {
            let [_, columns] = tile.shape();
            let width = 64.min(1 << columns.trailing_zeros());
            let piece = move |at: u32| {
                (
                    [row, column + at],
                    tile.part((own_row + row, at), [8, width]),
                )
            };
            (0..columns).step_by(width as usize).map(piece)
        };
        let pieces = (0..rows)
            .step_by(8)
            .flat_map(|row| tiles.iter().flat_map(move |tile| pieces_of(row, tile)));
        let mut loads = pieces.map(|(offset, to)| {
            let window = self.tile(cache, first, to.shape()).moved_by(offset);
            (
                window.load(&Distribution::coalesced(
                    to.shape(),
                    WARP,
                    to.shape()[1] / 4,
                )),
                to,
            )
        });
        let mut loaded = VecDeque::from_iter(loads.by_ref().take(PIECES_IN_FLIGHT));
        ring.produce(|stage| {
            while let Some((piece, to)) = loaded.pop_front() {
                stage.store(&piece.cast(), &to);
                // The next loads must not be hoisted, for want of registers.
                sync_warp();
                loaded.extend(loads.next());
            }
        });
    }

    #[device]
    fn load_by_tma<T: Element>(
        &self,
        cache: &In<T, 4>,
        first: Val<u32>,
        ring: &Ring,
        tiles: &[(u32, Staged<T>)],
    ) {
        let (own_row, [rows, count]) = self.own_boxes(ring, tiles[0].1.shape()[0]);
        let first = first + own_row;
        let copy = |stage: &Filling, index: Val<u32>, source: &Window<T>| {
            for (column, tile) in unroll(tiles) {
                let shape = [rows, tile.shape()[1]];
                stage.copy(
                    &source.part([0, *column], shape),
                    &tile.part((own_row + index * rows, 0), shape),
                );
            }
        };
        if self.sequences.flags.page_size.is_some() && self.has_all(first, count * rows) {
            let boxes = self.whole_boxes(cache, first, count, [rows, 1]);
            ring.produce(|stage| {
                (0u32..)
                    .zip(&boxes)
                    .for_each(|(index, source)| copy(stage, index.into(), source))
            });
        } else {
            let source = |index: Val<u32>| self.clipped_box(cache, first + index * rows, [rows, 1]);
            ring.produce(|stage| {
                stage.repeat(count, |stage, index| copy(stage, index, &source(index)))
            });
        }
    }

    /// Has them bring what they will [produce](Self::produce) into the L2 cache.
    pub(super) fn prefetch<T: Element>(
        &self,
        cache: &AnyView,
        first: Val<u32>,
        ring: &Ring,
        tiles: &[(u32, Staged<T>)],
    ) {
        if cache.element() == T::TYPE {
            return self.prefetch_by_tma(&cache.clone().typed(), first, ring, tiles);
        }
        let shape = [
            tiles[0].1.shape()[0],
            tiles.iter().map(|(_, tile)| tile.shape()[1]).sum(),
        ];
        with_type!(cache.element(), C: [e4m3, e5m2] => {
            let tile = self.tile::<C>(&cache.clone().typed(), first, shape);
            tile.prefetch(thread_index() % WARPGROUP, WARPGROUP)
        });
    }

    /// It leaves out a tile in which the sequence ends.
    #[device]
    fn prefetch_by_tma<T: Element>(
        &self,
        cache: &In<T, 4>,
        first: Val<u32>,
        ring: &Ring,
        tiles: &[(u32, Staged<T>)],
    ) {
        let (own_row, [rows, count]) = self.own_boxes(ring, tiles[0].1.shape()[0]);
        let first = first + own_row;
        if self.has_all(first, count * rows) {
            let boxes = match self.sequences.flags.page_size {
                Some(_) => self.whole_boxes(cache, first, count, [rows, 1]),
                None => vec![self.clipped_box(cache, first, [rows, 1])],
            };
            for source in unroll(&boxes) {
                for (column, tile) in unroll(tiles) {
                    let shape = [rows, tile.shape()[1]];
                    tile.part([0, 0], shape)
                        .prefetch(&source.part([0, *column], shape), Peers::alone());
                }
            }
        }
    }

    /// So many boxes that lie wholly within the sequence. They take far fewer instructions than
    /// clipped ones, and their pages are looked up together.
    fn whole_boxes<T: Element>(
        &self,
        cache: &In<T, 4>,
        first: Val<u32>,
        count: u32,
        shape: [u32; 2],
    ) -> Vec<Window<T>> {
        let page_size = self.sequences.flags.page_size.unwrap_or(1);
        let table = &self.sequences.tables.pages;
        let tokens = Vec::from_iter((0..count).map(|index| bounded(first) + index * shape[0]));
        let pages = Vec::from_iter(
            tokens
                .iter()
                .map(|&token| table.load([self.keys.batch, token / page_size])),
        );
        let highest = pages
            .iter()
            .fold(Val::from(0), |highest, &page| highest.max(page));
        device_assert!(highest.lt(cache.shape()[0]), "a page is within the cache");

        let mut boxes = Vec::new();
        for (page, token) in pages.into_iter().zip(tokens) {
            let row = if page_size == shape[0] {
                0.into()
            } else {
                token % page_size
            };
            let matrix = TokenRange {
                batch: page,
                ..self.keys
            }
            .head_matrix(cache.clone().into(), self.head);
            let matrix: In<T, 2> = matrix.typed();
            boxes.push(matrix.window((row, 0), shape));
        }
        boxes
    }

    /// A box that ends with the sequence, so that TMA gives zeros for the rest. One wholly past the
    /// end looks up no page.
    fn clipped_box<T: Element>(
        &self,
        cache: &In<T, 4>,
        first: Val<u32>,
        shape: [u32; 2],
    ) -> Window<T> {
        let Self {
            sequences,
            keys,
            start,
            head,
        } = *self;
        let Some(page_size) = sequences.flags.page_size else {
            return keys.tile(cache, head, first, shape);
        };
        let is_used =
            first.lt(keys.len) & start.map_or(true.into(), |start| start.lt(first + shape[0]));
        let page = sequences
            .tables
            .pages
            .load_where([keys.batch, first / page_size], is_used);
        device_assert!(
            !is_used | page.lt(cache.shape()[0]),
            "a page is within the cache"
        );
        let rest = TokenRange {
            batch: page,
            start: first % page_size,
            len: bounded(is_used.select(keys.len - first, 0)),
        };
        rest.tile(cache, head, 0.into(), shape)
    }
}
