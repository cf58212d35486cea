//! How packed weights lie in memory.
//!
//! A *panel* is 16 rows, which are those of one matrix instruction's A. Its bytes are its codes, its
//! records block by block, and the bytes of each row.
//!
//! The codes come in *units* along K, of which each thread of a wave has 32: those of its fragment, in
//! the order of its registers. So it loads them as whole vectors, and moves none to another thread. A
//! code's bits are cut into *planes* of 8, 4, 2 and 1, which fill whole words.

use warploom_runtime::lang::{Distribution, Fragments, Target, Val};

use super::{Codes, Encoding};

pub(crate) const PANEL_ROWS: u32 = 16;
/// The codes that a thread has of a unit.
const CODES: u32 = 32;

/// The layout of a matrix's panels on one target.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Panels {
    pub(crate) encoding: Encoding,
    pub(crate) k: u32,
    fragments: Fragments,
    threads: u32,
}

/// Some bits of every code. A thread has as many words of it as it has bits.
#[derive(Clone, Copy)]
pub(super) struct Plane {
    pub(super) bits: u32,
    /// The lowest of those in a code, and so also the plane's first word among a thread's.
    pub(super) first: u32,
}

impl Panels {
    pub(crate) fn new(encoding: Encoding, k: u32, target: Target) -> Self {
        Self {
            encoding,
            k,
            fragments: Fragments::of(target),
            threads: target.wave_size(),
        }
    }

    /// The columns of a unit.
    pub(crate) fn unit(&self) -> u32 {
        self.threads * CODES / PANEL_ROWS
    }

    /// Which thread and register has each weight of a unit.
    pub(crate) fn distribution(&self) -> Distribution {
        self.fragments.accumulator([PANEL_ROWS, self.unit()])
    }

    /// The bytes of the codes of so many columns, in whole units.
    pub(crate) fn code_bytes(&self, columns: u32) -> u32 {
        columns.div_ceil(self.unit()) * self.threads * 4 * self.encoding.codes.bits()
    }

    /// The bytes from one row's record to the next's.
    pub(crate) fn record_stride(&self) -> u32 {
        if self.encoding.shares_records {
            0
        } else {
            self.encoding.record_bytes
        }
    }

    /// The bytes of the records of so many columns, in whole blocks. Each block's start on a vector.
    pub(crate) fn record_bytes(&self, columns: u32) -> u32 {
        let of_block = (PANEL_ROWS * self.record_stride()).max(self.encoding.record_bytes);
        columns.div_ceil(self.encoding.block) * of_block.next_multiple_of(16)
    }

    /// Where the records start.
    pub(crate) fn records_start(&self) -> u32 {
        self.code_bytes(self.k)
    }

    /// Where a row's record of a block starts, among the records.
    pub(crate) fn record_at(&self, row: Val<u32>, block: Val<u32>) -> Val<u32> {
        block * self.record_bytes(1) + row * self.record_stride()
    }

    /// Where the bytes of one of the rows start.
    pub(crate) fn row_at(&self, row: Val<u32>) -> Val<u32> {
        row * self.row_stride() + (self.records_start() + self.record_bytes(self.k))
    }

    fn row_stride(&self) -> u32 {
        self.encoding.row_bytes.next_multiple_of(4)
    }

    /// All the bytes of a panel.
    pub(crate) fn bytes(&self) -> u32 {
        self.records_start() + self.record_bytes(self.k) + PANEL_ROWS * self.row_stride()
    }

    pub(super) fn planes(&self) -> impl Iterator<Item = Plane> {
        let bits = self.encoding.codes.bits();
        let widths = [8, 4, 2, 1]
            .into_iter()
            .filter(move |width| bits & width != 0);
        widths.map(move |width| Plane {
            bits: width,
            first: bits & !(2 * width - 1),
        })
    }

    /// The rows that a thread has.
    pub(super) fn rows_per_thread(&self) -> u32 {
        PANEL_ROWS * self.fragments.threads_per_row() / self.threads
    }

    /// Where a register's code is among a thread's. Each four of those are of one row.
    pub(super) fn position(&self, register: Val<u32>) -> Val<u32> {
        match self.rows_per_thread() {
            1 => register,
            _ => register & !6 | (register & 2) << 1 | (register & 4) >> 1,
        }
    }

    /// Which of a plane's words has the code at a position, and from which bit on.
    ///
    /// Four neighbours are in the four bytes of a word, where one mask finds them. Those that index a
    /// table are four nibbles, as a permutation of bytes takes them. Two of FP4 are in a word's halves.
    pub(super) fn place(&self, plane: Plane, position: Val<u32>) -> [Val<u32>; 2] {
        let per_word = 32 / plane.bits;
        let within = position % per_word;
        let shift = match self.encoding.codes {
            Codes::DOUBLED_FP4 => within % 2 * 16 + within / 2 % 2 * 8 + within / 4 * 4,
            Codes::Table(_) => within * 4,
            _ => within % 4 * 8 + within / 4 * plane.bits,
        };
        [position / per_word, shift]
    }

    /// Which word of a unit is a thread's word of a plane. Each thread's are vectors, side by side.
    pub(super) fn word_at(&self, plane: Plane, thread: Val<u32>, word: Val<u32>) -> Val<u32> {
        let vector = plane.bits.min(4);
        (word / vector * vector + plane.first) * self.threads + thread * vector + word % vector
    }

    /// The places in a unit of all a thread's words.
    pub(crate) fn words_of(&self, thread: Val<u32>) -> Vec<Val<u32>> {
        let of_plane = |plane: Plane| {
            (0..plane.bits).map(move |word| self.word_at(plane, thread, word.into()))
        };
        self.planes().flat_map(of_plane).collect()
    }
}
