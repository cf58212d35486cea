//! A block's packed weights in the stages of a pipeline, and what decodes them from there.

use std::cell::RefCell;
use std::collections::BTreeMap;

use warploom_runtime::lang::{
    Dim, Distribution, Element, Filling, Fragments, Half, In, Order, Ring, Stage, Staged, Tile,
    Val, Vector, block_size, target, thread_index,
};

use super::decode::{GroupWords, Method};
use super::{Bytes, Group, PANEL_ROWS, Packed, Panels};

/// The bytes of a shared tile's shortest line, and what its lines are a multiple of.
const MIN_LINE: u32 = 32;
const LINES: u32 = 8;

/// The rows and columns of the weights in a stage, and whether TMA copies them.
#[derive(Clone, Copy)]
pub(crate) struct StripShape {
    pub(crate) rows: u32,
    pub(crate) depth: u32,
    pub(crate) by_tma: bool,
}

/// The same run of bytes of several panels, in each stage.
struct Runs {
    staged: Staged<u8>,
    /// The panels, the lines of the shared tile that each has, and the bytes of a line.
    shape: [u32; 3],
    by_tma: bool,
}

impl Runs {
    /// For a stage's `bytes` of `all` that a panel has. If the panels are too few, each run is
    /// folded into several lines.
    fn shape(strip: StripShape, [bytes, all]: [u32; 2]) -> [u32; 3] {
        let panels = strip.rows / PANEL_ROWS;
        if !strip.by_tma {
            let lines = LINES >> panels.trailing_zeros().min(3);
            return [
                panels,
                lines,
                bytes.div_ceil(lines).next_multiple_of(MIN_LINE),
            ];
        }
        // TMA sees all of a panel as lines, of which a stage has whole ones.
        let line = (1 << (bytes | all).trailing_zeros())
            .min((bytes / LINES).clamp(MIN_LINE, 128).next_power_of_two());
        match panels >= LINES || line < MIN_LINE {
            true => [
                panels.next_multiple_of(LINES),
                1,
                bytes.next_multiple_of(MIN_LINE),
            ],
            false => [panels, (bytes / line).next_multiple_of(LINES), line],
        }
    }

    fn new(ring: &Ring, strip: StripShape, bytes: [u32; 2]) -> Self {
        let shape @ [panels, lines, line] = Self::shape(strip, bytes);
        Self {
            staged: ring.tile([panels * lines, line], Order::RowMajor),
            shape,
            by_tma: strip.by_tma,
        }
    }

    /// Starts to copy them from a panel and a byte on.
    fn copy(&self, stage: &Filling, from: &In<u8, 2>, [panel, start]: [Val<u32>; 2]) {
        let [panels, lines, line] = self.shape;
        let window = match lines {
            1 => from.window((panel, start), [panels, line]),
            _ if self.by_tma => {
                let folded = from.transform::<3>(|layout| {
                    layout.unmerge(1, [from.shape()[1] / line, line.into()])
                });
                // In a loop on the device, each would take the producer a hundred cycles.
                for index in 0..panels {
                    let panel = (panel + index).min(from.shape()[0] - 1);
                    let run = folded.transform::<2>(|layout| layout.freeze(0, panel));
                    let place = self.staged.part((index * lines, 0), [lines, line]);
                    stage.copy(&run.window((start / line, 0), [lines, line]), &place);
                }
                return;
            }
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
    shape: StripShape,
    codes: Runs,
    records: Option<Runs>,
}

impl WeightStrip {
    /// The bytes of a panel's codes and of its records: in a stage, and in all.
    fn runs(panels: &Panels, shape: StripShape) -> [[u32; 2]; 2] {
        let columns = [shape.depth, panels.k];
        [
            columns.map(|it| panels.code_bytes(it)),
            columns.map(|it| panels.record_bytes(it)),
        ]
    }

    /// Its shared memory in one stage.
    pub(crate) fn bytes(panels: &Panels, shape: StripShape) -> u32 {
        let of_runs = |bytes| Runs::shape(shape, bytes).iter().product::<u32>();
        Self::runs(panels, shape)
            .into_iter()
            .filter(|bytes| bytes[0] > 0)
            .map(of_runs)
            .sum()
    }

    pub(crate) fn new(ring: &Ring, panels: Panels, shape: StripShape) -> Self {
        let [codes, records] = Self::runs(&panels, shape);
        Self {
            panels,
            shape,
            codes: Runs::new(ring, shape, codes),
            records: (records[0] > 0).then(|| Runs::new(ring, shape, records)),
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
        let (panels, depth) = (self.shape.rows / PANEL_ROWS, stages * self.shape.depth);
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

/// The groups of a panel's rows, for each so many columns of a span, in the words of a method. A part has
/// a column for each group of each row of a thread.
pub(crate) struct Groups {
    method: Method,
    parts: [Tile<u32>; 3],
    /// Those that this thread has fetched, by their column.
    shuffled: RefCell<BTreeMap<u32, GroupWords>>,
    columns: u32,
}

impl Groups {
    /// Those that each serves.
    pub(crate) fn columns(&self) -> u32 {
        self.columns
    }
}

/// What makes a warp's weights of one panel.
pub(crate) struct Decoder<'a> {
    format: &'a Packed,
    strip: &'a WeightStrip,
    /// Which of the strip's panels it is.
    panel: Val<u32>,
    /// That of one column of it.
    rows: Distribution,
    /// Threads that have the same rows share the decoding of their groups. This thread's are of this row,
    /// and start with this one.
    row: Val<u32>,
    first_group: Val<u32>,
    row_bytes: Bytes<'a>,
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
        let count = rows.elements_per_thread();
        let [top, sharer] =
            [0, 1].map(|dim| Tile::from_fn(&Self::spread(1), |at| at[dim]).values()[0]);
        let row = top + sharer % count * (PANEL_ROWS / count);
        let row_bytes = matrix.load_padded(
            (first + panel, panels.row_at(row)),
            panels.encoding.row_bytes,
        );
        Self {
            format,
            strip,
            panel,
            rows,
            row,
            first_group: sharer / count,
            row_bytes: Bytes::of_values(row_bytes),
        }
    }

    /// That of a tile in whose rows each thread has so many columns.
    fn spread(each: u32) -> Distribution {
        let fragments = Fragments::current();
        fragments.operand([PANEL_ROWS, each * fragments.threads_per_row()], 1)
    }

    /// Decodes the groups of a span, for weights that become `T`s.
    pub(crate) fn groups<T: Half>(&self, stage: Stage, span: Span) -> Groups {
        let (encoding, (groups, columns)) =
            (self.strip.panels.encoding, self.own_groups(stage, span));
        let method = Method::of::<T>(encoding, &groups);
        let prepare = |group| method.prepare::<T>(encoding.codes, group);
        Self::shared(
            method,
            Vec::from_iter(groups.into_iter().map(prepare)),
            columns,
        )
    }

    /// The same for [codes of 8 bits](Self::narrow_unit).
    pub(crate) fn narrow_groups(&self, stage: Stage, span: Span) -> Groups {
        let (groups, columns) = self.own_groups(stage, span);
        Self::shared(
            Method::Plain,
            Vec::from_iter(groups.into_iter().map(Group::for_narrow)),
            columns,
        )
    }

    /// This thread's share of them, and the columns that each serves.
    fn own_groups(&self, stage: Stage, span: Span) -> (Vec<Group>, u32) {
        let Panels { encoding, k, .. } = self.strip.panels;
        let columns = encoding.group.min(span.depth).min(1 << k.trailing_zeros());
        let count = span.depth / columns;
        let step = Fragments::current().threads_per_row() / self.rows.elements_per_thread();
        let decode = |turn: u32| {
            let start = span.first + (self.first_group + turn * step) % count * columns;
            let column = span.stage_start + start;
            let group = self.format.scheme().group(
                &self.record(stage, start / encoding.block),
                &self.row_bytes,
                column % encoding.block / encoding.group,
            );
            // Past K a weight might be infinite, and would make NaN of the zeros of `x`.
            let is_inside = column.lt(k) | k.is_multiple_of(self.strip.shape.depth);
            Group {
                scale: is_inside.select(group.scale, 0.0),
                offset: is_inside.select(group.offset, 0.0),
                ..group
            }
        };
        ((0..count.div_ceil(step)).map(decode).collect(), columns)
    }

    fn shared(method: Method, words: Vec<GroupWords>, columns: u32) -> Groups {
        let spread = Self::spread(words.len() as u32);
        let turn_of =
            |register| spread.element(0, register)[1] / Fragments::current().threads_per_row();
        let part = |part: usize| {
            let registers = 0..spread.elements_per_thread();
            Tile::from_values(
                &spread,
                registers
                    .map(|it| words[turn_of(it) as usize][part])
                    .collect(),
            )
        };
        Groups {
            method,
            parts: [0, 1, 2].map(part),
            shuffled: RefCell::default(),
            columns,
        }
    }

    /// The record of one of the stage's blocks.
    fn record(&self, stage: Stage, block: Val<u32>) -> Bytes<'a> {
        let Some(runs) = &self.strip.records else {
            return Bytes::of_values(Vec::new());
        };
        let start = self.strip.panels.record_at(self.row, block);
        let bytes = Bytes::of_view(runs.of_panel(stage, self.panel), start);
        match self.strip.panels.record_stride().is_multiple_of(2) {
            true => bytes.with_pairs(runs.of_panel(stage, self.panel), start),
            false => bytes,
        }
    }

    /// The group at a row and a column of a span, which are the first thread's.
    pub(crate) fn group(&self, groups: &Groups, [row, column]: [u32; 2]) -> GroupWords {
        let rows = self.rows.elements_per_thread();
        let index = column / groups.columns * rows + row * rows / PANEL_ROWS;
        let word = |part: &Tile<u32>| match part.values().iter().all(|it| it.constant().is_some()) {
            true => part.values()[0],
            false => part.shuffled([0, index], &self.rows).values()[0],
        };
        *groups
            .shuffled
            .borrow_mut()
            .entry(index)
            .or_insert_with(|| groups.parts.each_ref().map(word))
    }

    /// This thread's words of the unit so many columns into a span.
    fn words(&self, stage: Stage, span: Span, offset: u32) -> Vec<Val<u32>> {
        let panels = &self.strip.panels;
        let start = (span.first + offset) / panels.unit() * (panels.code_bytes(1) / 4);
        let places = panels.words_of(thread_index() % target().wave_size());
        let places = Vec::from_iter(places.iter().map(|&place| ([start + place], true.into())));
        self.strip
            .codes
            .of_panel::<u32>(stage, self.panel)
            .load_many(&places)
    }

    /// Its weights of that unit.
    pub(crate) fn unit<T: Half>(
        &self,
        stage: Stage,
        span: Span,
        offset: u32,
        groups: &Groups,
    ) -> Vec<Val<T>> {
        let panels = &self.strip.panels;
        let distribution = panels.distribution();
        panels.decode(
            &self.words(stage, span, offset),
            groups.method,
            &|register| {
                let [row, column] = distribution.element(0, register);
                self.group(groups, [row, offset + column])
            },
        )
    }

    /// Its codes of that unit as `Q`s, from left to right, by the first thread's rows.
    pub(crate) fn narrow_unit<Q: Element>(
        &self,
        stage: Stage,
        span: Span,
        offset: u32,
        groups: &Groups,
    ) -> BTreeMap<u32, Vec<Val<Q>>> {
        let (panels, words) = (&self.strip.panels, self.words(stage, span, offset));
        let distribution = panels.distribution();
        let mut rows = BTreeMap::<_, Vec<_>>::new();
        for first in (0..distribution.elements_per_thread()).step_by(4) {
            // Positions and registers are each other's.
            let register = panels.position(first.into()).constant().unwrap_or_default();
            let [row, column] = distribution.element(0, register);
            let [_, zeros, _] = self.group(groups, [row, offset + column]);
            let codes = Vector::<Q, 4>::from_bytes(panels.narrow(Q::TYPE, &words, first, zeros));
            rows.entry(row).or_default().extend(codes.0);
        }
        rows
    }
}
