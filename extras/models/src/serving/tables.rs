//! All that the device is told of a step, in one tensor, so that it takes one copy.
//!
//! The tensor starts with the tokens that the last step drew, which the copy leaves alone. The step's
//! own tokens follow them, so one gather can take each input from either.

use bytemuck::Pod;
use warploom::Result;
use warploom::ops::sample::Sampling;
use warploom::prelude::*;

use super::scheduler::{Input, Row};
use super::shape::Shape;
use super::{Limits, Sampler};

/// Each table starts on a multiple of so many bytes, which suits any type and the kernels' vectors.
const ALIGNMENT: usize = 16;

/// The bytes that the drawn tokens take.
pub fn drawn_bytes(limits: Limits) -> usize {
    (limits.texts * size_of::<u32>()).next_multiple_of(ALIGNMENT)
}

/// The bytes that follow them, for a step of these rows. [`Tables::new`] reads them in the same order.
pub fn write(limits: Limits, shape: Shape, rows: &[Row]) -> Vec<u8> {
    let first_id = drawn_bytes(limits) / size_of::<u32>();
    let mut ids = Vec::new();
    let mut sources = Vec::new();
    let mut ends = Vec::new();
    for row in rows {
        match row.input {
            Input::Drawn(row) => sources.push(row as u32),
            Input::Prompt(chunk) => {
                let start = (first_id + ids.len()) as u32;
                sources.extend(start..start + chunk.len() as u32);
                ids.extend(chunk);
            }
        }
        ends.push(sources.len() as u32);
    }
    let total = sources.len() as u32;
    let samplers = || rows.iter().map(|row| row.sampler);
    let width = limits.pages_of_a_text();

    let mut out = Writer(Vec::new());
    out.table(ids, shape.tokens, 0u32);
    out.table(sources, shape.tokens, first_id as u32);
    out.table([0].iter().chain(&ends).copied(), shape.rows + 1, total);
    out.table(ends.iter().map(|end| end - 1), shape.rows, 0);
    out.table(rows.iter().map(|row| row.length as u32), shape.rows, 0);
    let greedy = Sampler::GREEDY;
    out.table(samplers().map(|it| it.seed), shape.rows, greedy.seed);
    out.table(
        samplers().map(|it| it.temperature),
        shape.rows,
        greedy.temperature,
    );
    out.table(samplers().map(|it| it.top_k), shape.rows, greedy.top_k);
    out.table(samplers().map(|it| it.top_p), shape.rows, greedy.top_p);
    out.table(samplers().map(|it| it.min_p), shape.rows, greedy.min_p);
    let mut pages = vec![0; shape.rows * width];
    for (entries, row) in pages.chunks_mut(width).zip(rows) {
        entries[..row.pages.len()].copy_from_slice(row.pages);
    }
    out.append(&pages);
    out.0
}

/// A step's tables on the device.
pub struct Tables<'a> {
    /// Where each token is, if the whole tensor is taken as `u32`s.
    pub sources: TensorView<'a, u32>,
    pub offsets: TensorView<'a, u32>,
    /// The index of each row's last token.
    pub lasts: TensorView<'a, u32>,
    pub lengths: TensorView<'a, u32>,
    pub sampling: Sampling<'a>,
    pub pages: TensorView<'a, u32, 2>,
}

impl<'a> Tables<'a> {
    /// From the bytes that [`write`] gave.
    pub fn new(limits: Limits, shape: Shape, bytes: TensorView<'a, u8>) -> Result<Self> {
        let Shape { tokens, rows, .. } = shape;
        let width = limits.pages_of_a_text();
        let mut bytes = Reader(bytes);
        let _ids = bytes.table::<u32>(tokens)?;
        let sources = bytes.table(tokens)?;
        let offsets = bytes.table(rows + 1)?;
        let lasts = bytes.table(rows)?;
        let lengths = bytes.table(rows)?;
        // A draw depends on the text's seed and length, and not on its row.
        let sampling = Sampling::new(bytes.table::<u64>(rows)?)
            .counter(lengths)
            .temperature(bytes.table::<f32>(rows)?)
            .top_k(bytes.table::<u32>(rows)?)
            .top_p(bytes.table::<f32>(rows)?)
            .min_p(bytes.table::<f32>(rows)?);
        Ok(Self {
            sources,
            offsets,
            lasts,
            lengths,
            sampling,
            pages: bytes.table(rows * width)?.reshape([rows, width])?,
        })
    }
}

struct Writer(Vec<u8>);

impl Writer {
    /// Appends the values, and so much padding as makes `len` of them.
    fn table<T: Pod>(&mut self, values: impl IntoIterator<Item = T>, len: usize, padding: T) {
        let mut values = Vec::from_iter(values);
        values.resize(len, padding);
        self.append(&values);
    }

    fn append<T: Pod>(&mut self, values: &[T]) {
        self.0.extend_from_slice(bytemuck::cast_slice(values));
        self.0.resize(self.0.len().next_multiple_of(ALIGNMENT), 0);
    }
}

struct Reader<'a>(TensorView<'a, u8>);

impl<'a> Reader<'a> {
    fn table<T: Element>(&mut self, len: usize) -> Result<TensorView<'a, T>> {
        let bytes = len * size_of::<T>();
        let table = self.0.slice(0, ..bytes)?;
        self.0 = self.0.slice(0, bytes.next_multiple_of(ALIGNMENT)..)?;
        table.cast()
    }
}
