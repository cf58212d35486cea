//! A block's packed weights in the stages of a pipeline, and what decodes them from there.

use warploom_runtime::lang::{
    Dim, Distribution, Element, Filling, Fragments, Half, In, Order, Ring, Stage, Staged, Tile,
    Val, block_size, target, thread_index,
};

use super::decode::Method;
use super::{Bytes, Group, PANEL_ROWS, Packed, Panels};

/// The same run of bytes of several panels, in each stage.
struct Runs {
    staged: Staged<u8>,
    /// The panels, the lines of the shared tile that each has, and the bytes of a line.
    shape: [u32; 3],
}

impl Runs {
    /// A shared tile has a multiple of 8 lines, so the runs of fewer panels are folded.
    fn shape(panels: u32, bytes: u32) -> [u32; 3] {
        let lines = 8 >> panels.trailing_zeros().min(3);
        [panels, lines, bytes.div_ceil(lines).next_multiple_of(32)]
    }

    fn new(ring: &Ring, panels: u32, bytes: u32) -> Self {
        let shape @ [_, lines, line] = Self::shape(panels, bytes);
        let staged = ring.tile([panels * lines, line], Order::RowMajor);
        Self { staged, shape }
    }

    /// Starts to copy them from a panel and a byte on.
    fn copy(&self, stage: &Filling, from: &In<u8, 2>, [panel, start]: [Val<u32>; 2]) {
        let [panels, lines, line] = self.shape;
        let window = match lines {
            1 => from.window((panel, start), [panels, line]),
            _ => {
                // The bounds change nothing, but show the compiler that the slices lie inside.
                let [panel, start] = [panel.min(from.shape()[0]), start.min(from.shape()[1])];
                let folded = from.transform::<2>(|layout| {
                    let padded = layout.pad(0, 0, panels).pad(1, 0, lines * line);
                    let runs = padded.slice(0, panel, panels).slice(1, start, lines * line);
                    runs.unmerge(1, [lines, line]).merge(0..2)
                });
                folded.window([0, 0], self.staged.shape())
            }
        };
        stage.copy(&window, &self.staged);
    }

    /// One panel's run, as `U`s.
    fn of_panel<U: Element>(&self, stage: Stage, panel: Val<u32>) -> In<U> {
        let [panels, lines, _] = self.shape;
        let tile = stage.tile(&self.staged).bitcast::<U>().view().read_only();
        tile.transform(|layout| {
            layout
                .unmerge(0, [panels, lines])
                .freeze(0, panel)
                .merge(0..2)
        })
    }
}

/// The codes and the records of a block's panels of one gate.
pub(crate) struct WeightStrip {
    panels: Panels,
    /// The columns of a stage.
    depth: u32,
    codes: Runs,
    records: Option<Runs>,
}

impl WeightStrip {
    /// Its shared memory in one stage, for so many rows and columns.
    pub(crate) fn bytes(panels: &Panels, rows: u32, depth: u32) -> u32 {
        let of_runs = |bytes| {
            Runs::shape(rows / PANEL_ROWS, bytes)
                .iter()
                .product::<u32>()
        };
        of_runs(panels.code_bytes(depth)) + of_runs(panels.record_bytes(depth))
    }

    pub(crate) fn new(ring: &Ring, panels: Panels, rows: u32, depth: u32) -> Self {
        let runs = |bytes| Runs::new(ring, rows / PANEL_ROWS, bytes);
        Self {
            panels,
            depth,
            codes: runs(panels.code_bytes(depth)),
            records: (panels.record_bytes(depth) > 0).then(|| runs(panels.record_bytes(depth))),
        }
    }

    /// Starts to copy them from a panel and a column on. A stage that is shallower than a block has all
    /// of that block's record.
    pub(crate) fn copy(
        &self,
        stage: &Filling,
        matrix: &In<u8, 2>,
        panel: Val<u32>,
        column: Val<u32>,
    ) {
        let [(codes, first_code), (records, first_record)] = self.sources(matrix, column);
        self.codes.copy(stage, &codes, [panel, first_code]);
        if let Some(runs) = &self.records {
            runs.copy(stage, &records, [panel, first_record]);
        }
    }

    /// The whole block asks for what so many stages will [copy](Self::copy) to be brought into L2.
    pub(crate) fn prefetch(&self, matrix: &In<u8, 2>, [panel, column]: [Val<u32>; 2], stages: u32) {
        let ([panels, ..], depth) = (self.codes.shape, stages * self.depth);
        let bytes = [
            self.panels.code_bytes(depth),
            self.panels.record_bytes(depth),
        ];
        let sources = self.sources(matrix, column).into_iter().zip(bytes);
        for ((source, start), bytes) in sources.filter(|&(_, bytes)| bytes > 0) {
            source
                .window((panel, start), [panels, bytes])
                .prefetch(thread_index(), block_size());
        }
    }

    /// A matrix's codes and its records, each with the byte at which a column's start.
    fn sources(&self, matrix: &In<u8, 2>, column: Val<u32>) -> [(In<u8, 2>, Val<u32>); 2] {
        let panels = &self.panels;
        let codes = matrix.slice(1, 0, panels.records_start());
        let records = matrix.slice(1, panels.records_start(), panels.record_bytes(panels.k));
        let block = column / panels.encoding.block;
        [
            (codes, column / panels.unit() * panels.code_bytes(1)),
            (records, panels.record_at(0.into(), block)),
        ]
    }
}

/// The columns of a stage that a warp multiplies.
#[derive(Clone, Copy)]
pub(crate) struct Span {
    /// The stage's first column of the weights.
    pub(crate) stage_start: Val<u32>,
    /// The warp's first column of the stage, and how many it has.
    pub(crate) first: Val<u32>,
    pub(crate) depth: u32,
}

/// The groups of a panel's rows, for each so many columns of a span, in the words of a method.
pub(crate) struct Groups {
    method: Method,
    parts: [Tile<u32>; 3],
    columns: u32,
}

/// What makes a warp's weights of one panel.
pub(crate) struct Decoder<'a> {
    format: &'a Packed,
    strip: &'a WeightStrip,
    /// Which of the strip's panels it is.
    panel: Val<u32>,
    /// That of one column of it.
    rows: Distribution,
    /// The bytes of each of this thread's rows.
    row_bytes: Vec<Bytes<'a>>,
}

impl<'a> Decoder<'a> {
    pub(crate) fn new(
        format: &'a Packed,
        strip: &'a WeightStrip,
        matrix: &In<u8, 2>,
        first: Val<u32>,
        panel: Val<u32>,
    ) -> Self {
        let panels = &strip.panels;
        let rows = panels.distribution().reduced(Dim::Columns);
        let load = |&row: &Val<u32>| {
            Bytes::of_values(matrix.load_padded(
                (first + panel, panels.row_at(row)),
                panels.encoding.row_bytes,
            ))
        };
        let row_bytes = Tile::from_fn(&rows, |[row, _]| row)
            .values()
            .iter()
            .map(load)
            .collect();
        Self {
            format,
            strip,
            panel,
            rows,
            row_bytes,
        }
    }

    /// Which of this thread's rows a register of a distribution is in.
    fn row_of(&self, distribution: &Distribution, register: u32) -> usize {
        let [row, _] = distribution.element(0, register);
        (row * self.rows.elements_per_thread() / PANEL_ROWS) as usize
    }

    /// Decodes the groups of a span. The threads of a row share that work, if there is enough.
    pub(crate) fn groups<T: Half>(&self, stage: Stage, span: Span) -> Groups {
        let Panels { encoding, k, .. } = self.strip.panels;
        let columns = encoding.group.min(span.depth).min(1 << k.trailing_zeros());
        let count = span.depth / columns;
        let fragments = Fragments::current();
        let spread = match count.is_multiple_of(fragments.threads_per_row()) {
            true => fragments.operand([PANEL_ROWS, count], 1),
            false => self.rows.clone().registers(Dim::Columns, count),
        };
        let [rows, indices] = [0, 1].map(|dim| Tile::from_fn(&spread, |at| at[dim]));
        let decode = |(register, (&row, &index)): (u32, (&Val<u32>, &Val<u32>))| {
            let column = span.stage_start + span.first + index * columns;
            let block = (span.first + index * columns) / encoding.block;
            let group = self.format.scheme().group(
                &self.record(stage, row, block),
                &self.row_bytes[self.row_of(&spread, register)],
                column % encoding.block / encoding.group,
            );
            // Past K a weight might be infinite, and would make NaN of the zeros of `x`.
            let is_inside = column.lt(k) | k.is_multiple_of(self.strip.depth);
            Group {
                scale: is_inside.select(group.scale, 0.0),
                offset: is_inside.select(group.offset, 0.0),
                ..group
            }
        };
        let groups = Vec::from_iter(
            (0..)
                .zip(rows.values().iter().zip(indices.values()))
                .map(decode),
        );
        let method = Method::of::<T>(encoding, &groups);
        let prepare = |&group: &Group| method.prepare::<T>(encoding.codes, group);
        let words = Vec::from_iter(groups.iter().map(prepare));
        let part = |part: usize| Tile::from_values(&spread, words.iter().map(|it| it[part]).collect());
        Groups {
            method,
            parts: [0, 1, 2].map(part),
            columns,
        }
    }

    /// The record of one of the stage's blocks.
    fn record(&self, stage: Stage, row: Val<u32>, block: Val<u32>) -> Bytes<'a> {
        let Some(runs) = &self.strip.records else {
            return Bytes::of_values(Vec::new());
        };
        let start = self.strip.panels.record_at(row, block);
        let bytes = Bytes::of_view(runs.of_panel(stage, self.panel), start);
        match self.strip.panels.record_stride().is_multiple_of(2) {
            true => bytes.with_pairs(runs.of_panel(stage, self.panel), start),
            false => bytes,
        }
    }

    /// This thread's weights of the unit so many columns into a span.
    pub(crate) fn unit<T: Half>(
        &self,
        stage: Stage,
        span: Span,
        offset: u32,
        groups: &Groups,
    ) -> Vec<Val<T>> {
        let panels = &self.strip.panels;
        let start = (span.first + offset) / panels.unit() * (panels.code_bytes(1) / 4);
        let places = panels.words_of(thread_index() % target().wave_size());
        let places = Vec::from_iter(places.iter().map(|&place| ([start + place], true.into())));
        let words = self
            .strip
            .codes
            .of_panel::<u32>(stage, self.panel)
            .load_many(&places);

        let first = offset / groups.columns;
        let of_rows = |index| {
            groups
                .parts
                .each_ref()
                .map(|part| match part.values()[0].constant() {
                    Some(constant)
                        if part
                            .values()
                            .iter()
                            .all(|it| it.constant() == Some(constant)) =>
                    {
                        Tile::filled(&self.rows, constant)
                    }
                    _ => part.shuffled([0, index], &self.rows),
                })
        };
        let own =
            Vec::from_iter((first..=(offset + panels.unit() - 1) / groups.columns).map(of_rows));
        let distribution = panels.distribution();
        panels.decode(&words, groups.method, &|register| {
            let [_, column] = distribution.element(0, register);
            let parts = &own[((offset + column) / groups.columns - first) as usize];
            parts.each_ref().map(|part| part.values()[self.row_of(&distribution, register)])
        })
    }
}
