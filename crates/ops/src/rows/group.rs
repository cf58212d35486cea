//! The neighbouring rows that a thread has together, and the passes over them. Where rows are nearer
//! in memory than the elements of a line, one vector holds an element of each.

use std::cell::RefCell;
use std::ops::Range;

use warploom_runtime::lang::{DeviceIterator, Val, Vars, WARP, cluster_rank, range};

use super::chunk::Chunk;
use super::geometry::Geometry;
use super::kernel::{Context, Slot, advance, coordinates};
use super::{Item, Monoid, Row, Word, Words};

/// It is given an element, what comes before it, and its own value.
type ScanVisitor<'a> = dyn Fn(Item, &[Word], &[Word]) + 'a;
/// The combination of a *run*: some evenly spaced elements of a line, in their order.
pub(crate) type RunValue<'a> = dyn Fn(&[Item]) -> Words + 'a;

/// The lines of a chunk's rows, or one part of each, shared by some threads.
pub(crate) struct RowGroup<'a> {
    pub(super) context: &'a Context<'a>,
    /// Which part of the lines it has. If they are reversed, the parts count from their end.
    pub(super) part: Val<u32>,
    /// Where its vectors start, in each slot.
    starts: Vec<Val<u64>>,
    /// Where they start in the line, and the elements in them.
    first: Val<u32>,
    count: Val<u32>,
    /// This thread's place among those that share it.
    pub(super) thread: Val<u32>,
    /// Unless it streams, all its chunks; else only the one for the ends of a peeled line.
    held: Vec<Chunk<'a>>,
    /// If it streams in order, that one has only the nearer end, and this the farther.
    last: Option<Chunk<'a>>,
    /// If it streams, the chunks that a thread has of each span.
    streamed: Option<u32>,
    /// The values that each row has one of.
    pub(super) own: Chunk<'a>,
    /// Whether what each of its rows sets is stored.
    pub(super) are_kept: RefCell<Vec<Val<bool>>>,
    pub(super) is_retry: bool,
}

impl<'a> RowGroup<'a> {
    /// A part of the group of this number, or of one row of it to `retry`. A retry has one chunk at a time, so as
    /// to need no more registers than the first try.
    pub(super) fn new(
        context: &'a Context<'a>,
        [number, part]: [Val<u32>; 2],
        exists: Val<bool>,
        retry: Option<Val<u32>>,
    ) -> Self {
        let geometry = context.geometry;
        let [row_axes, line_axes] = geometry.axes;
        let [height, vector] = geometry.chunk;
        let thread = cluster_rank() * geometry.threads + context.thread;
        let mut at = coordinates(number, &context.groups);
        let top = at[row_axes - 1] * height + retry.unwrap_or_default();
        at[row_axes - 1] = top;
        let has_row = |row: u32| match geometry.is_ragged() && row > 0 {
            true => (top + row).lt(context.extents[row_axes - 1]),
            false => true.into(),
        };
        let rows = Vec::from_iter((0..retry.map_or(height, |_| 1)).map(has_row));
        let origin = |slot: &Slot| advance(slot.address, &at, &slot.strides);
        let origins = context.slots.iter().map(|slot| slot.as_ref().map(origin));
        let origins = Vec::from_iter(origins.map(Option::unwrap_or_default));
        let own = Chunk::of_rows(context, origins.clone(), rows, exists);

        let mut first =
            (mirrored(geometry, part, context.parts) * context.length).min(context.width);
        let mut count = exists.select((context.width - first).min(context.length), 0);
        // With one axis in the line, the part's start can go into the addresses once.
        let mut starts = match line_axes {
            1 => context.along(&origins, &[first]),
            _ => origins,
        };
        let (mut held, mut last) = (Vec::new(), None);
        if let (true, Some(lead)) = (geometry.peels, &context.slots[geometry.lead]) {
            let size = lead.class.ty.bytes();
            let to_boundary = (0 - starts[geometry.lead].cast::<u32>()) / size;
            let head = (to_boundary % geometry.peeled_unit(size)).min(count);
            let middle = (count - head) & !(vector - 1);
            let element = |at: Val<u32>, present| {
                own.along_line(context.along(&starts, &[at]), first + at, 1, present)
            };
            if geometry.is_ordered {
                let mut ends = [(0.into(), head), (head + middle, count - head - middle)];
                ends.rotate_left(geometry.is_reversed.into());
                // The first warp has the nearer end, and the last the farther.
                let last_warp = geometry.threads - geometry.threads.min(WARP);
                let end = |(start, len): (Val<u32>, Val<u32>), index: Val<u32>| {
                    element(start + mirrored(geometry, index, len), index.lt(len))
                };
                held.push(end(ends[0], thread));
                last = Some(end(ends[1], thread - last_warp));
            } else {
                let at = thread.lt(head).select(thread, thread + middle);
                held.push(element(at, at.lt(count)));
            }
            starts = context.along(&starts, &[head]);
            first = first + head;
            count = middle;
        }
        if retry.is_none() || height == 1 {
            for (start, slot) in starts.iter_mut().zip(&context.slots) {
                *start = *start & !slot.as_ref().map_or(0, |slot| slot.alignment - 1);
            }
        }
        let streamed = match retry {
            Some(_) => Some(1),
            None => geometry.streams.then_some(geometry.chunks),
        };
        let mut group = Self {
            context,
            part,
            starts,
            first,
            count,
            thread,
            held,
            last,
            streamed,
            are_kept: vec![true.into(); own.height() as usize].into(),
            own,
            is_retry: retry.is_some(),
        };
        if streamed.is_none() {
            let chunks = group.chunks(0.into(), geometry.chunks, false);
            group
                .held
                .extend(chunks.into_iter().chain(group.last.take()));
        }
        group
    }

    /// The indices of its rows.
    pub(crate) fn all(&self) -> Range<u32> {
        0..self.own.height()
    }

    pub(crate) fn rows(&self) -> impl Iterator<Item = Row<'_>> {
        self.all().map(|index| Row { group: self, index })
    }

    /// So many chunks of this thread, of the span at `offset`, which may be known to be whole.
    fn chunks(&self, offset: Val<u32>, count: u32, is_whole: bool) -> Vec<Chunk<'a>> {
        let geometry = self.context.geometry;
        let vector = geometry.chunk[1];
        // Counted in vectors, the last coordinate stays a known multiple of one.
        let mut extents = self.context.extents[geometry.axes[0]..].to_vec();
        let last = extents.len() - 1;
        extents[last] = extents[last] / vector;
        let lanes = geometry.threads * geometry.cluster / self.context.row_threads().warps();
        let chunk = |index: u32| {
            let in_span = match geometry.is_ordered {
                true => (self.thread / lanes * count + index) * lanes + self.thread % lanes,
                false => self.thread + index * geometry.threads * geometry.cluster,
            };
            let in_order = offset + in_span * vector;
            let place = match geometry.is_reversed {
                true => mirrored(geometry, in_order / vector, self.count / vector) * vector,
                false => in_order,
            };
            let mut at = vec![place];
            if last > 0 {
                at = coordinates((self.first + place) / vector, &extents);
                at[last] = at[last] * vector;
            }
            let present = in_order.lt(self.count) | is_whole;
            let addresses = self.context.along(&self.starts, &at);
            self.own
                .along_line(addresses, self.first + place, vector, present)
        };
        (0..count).map(chunk).collect()
    }

    /// The elements of a line that its threads have at once, with so many chunks each.
    fn span(&self, chunks: u32) -> u32 {
        let geometry = self.context.geometry;
        geometry.span() / geometry.chunks * chunks
    }

    fn visit_span(&self, offset: Val<u32>, count: u32, is_whole: bool, visit: &dyn Fn(&[Chunk])) {
        let chunks = self.chunks(offset, count, is_whole);
        if self.context.geometry.is_ordered {
            // Its threads meet in each span, and no load is then on its way.
            let next = self.chunks(offset + self.span(count), count, false);
            next.iter().for_each(Chunk::prefetch);
        }
        visit(&chunks);
        for chunk in &chunks {
            chunk.flush(&self.are_kept.borrow());
        }
    }

    /// Calls `visit` with the chunks that are held, and then, if it streams, with those of each
    /// span, in a loop that all threads take equally often.
    pub(super) fn spans(&self, visit: &dyn Fn(&[Chunk])) {
        visit(&self.held);
        if let Some(count) = self.streamed {
            range(0, self.context.length)
                .step_by(self.span(count))
                .for_each(|offset| self.visit_span(offset, count, false, visit));
        }
        visit(self.last.as_slice());
    }

    /// Asks for the inputs of a line that is held to be brought into the L2 cache.
    pub(super) fn prefetch(&self) {
        self.held.iter().for_each(Chunk::prefetch);
    }

    /// The same for a `visit` that meets no other thread. Whole spans may have a loop of their own,
    /// with no test of a chunk's presence.
    fn independent_spans(&self, visit: &dyn Fn(&[Chunk])) {
        let is_apart = self.context.geometry.peels_last_span && !self.is_retry;
        let Some(count) = self.streamed.filter(|_| is_apart) else {
            return self.spans(visit);
        };
        visit(&self.held);
        let span = self.span(count);
        let whole = self.count / span * span;
        range(0, whole)
            .step_by(span)
            .for_each(|offset| self.visit_span(offset, count, true, visit));
        // Each chunk of the rest is combined by itself, which takes more registers.
        let few = count.min(4);
        range(whole, self.count)
            .step_by(self.span(few))
            .for_each(|offset| self.visit_span(offset, few, false, visit));
    }

    pub(super) fn flush(&self) {
        for chunk in self.held.iter().chain(&self.last).chain([&self.own]) {
            chunk.flush(&self.are_kept.borrow());
        }
    }

    /// [`Row::reduce`] of some rows in one pass. It gives their results one after another.
    pub(crate) fn reduce(&self, rows: Range<u32>, monoid: &Monoid, value: &RunValue) -> Words {
        let of_rows = monoid.repeated(rows.len());
        let of_warp = self.reduce_in_warp(rows, monoid, value);
        let threads = self.context.row_threads();
        threads.reduce_warps(of_warp, |a, b| of_rows.combine(&a, &b))
    }

    /// Likewise [`Row::reduce_in_warp`].
    pub(super) fn reduce_in_warp(
        &self,
        rows: Range<u32>,
        monoid: &Monoid,
        value: &RunValue,
    ) -> Words {
        let geometry = self.context.geometry;
        let monoid = monoid.repeated(rows.len());
        let of_run = |run: &[Chunk]| {
            let items = |row| Vec::from_iter(run.iter().flat_map(|chunk| chunk.items(row)));
            let own = Vec::from_iter(rows.clone().flat_map(|row| value(&items(row))));
            run[0].present.select_parts(own, monoid.identity.clone())
        };
        let total = Vars::new(monoid.identity.clone());
        self.independent_spans(&|chunks| {
            let Some(first) = chunks.first() else { return };
            let is_one_run = first.present.constant() == Some(true)
                && geometry.chunk[1] == 1
                && geometry.axes[1] == 1;
            let runs = chunks.chunks(if is_one_run { chunks.len() } else { 1 });
            let of_span = monoid.tree(&Vec::from_iter(runs.map(of_run)));
            total.set(monoid.combine(&total.get(), &of_span));
        });
        let warp = self.context.row_threads().warp();
        warp.reduce(total.get(), |a, b| monoid.combine(&a, &b))
    }

    /// Likewise [`Row::scan`], from the `starts` of those rows.
    pub(crate) fn scan(
        &self,
        rows: Range<u32>,
        starts: Words,
        monoid: &Monoid,
        value: &dyn Fn(Item) -> Words,
        visit: &ScanVisitor,
    ) {
        let of_rows = monoid.repeated(rows.len());
        let carried = Vars::new(starts);
        let threads = self.context.row_threads();
        let combine = |a: Words, b: Words| of_rows.combine(&a, &b);
        let identity = || of_rows.identity.clone();
        let of_chunk = |chunk: &Chunk| {
            let of_row = |row| monoid.tree(&Vec::from_iter(self.in_order(chunk, row).map(value)));
            let own = Vec::from_iter(rows.clone().flat_map(of_row));
            chunk.present.select_parts(own, identity())
        };
        self.spans(&|chunks| {
            if chunks.is_empty() {
                return;
            }
            // A warp's chunks are consecutive, so the warps meet only once.
            let mut before = carried.get();
            if threads.warps() > 1 {
                let own = of_rows.tree(&Vec::from_iter(chunks.iter().map(of_chunk)));
                let of_warp = threads.warp().reduce(own, combine);
                let warps = threads.scan_warps(of_warp, identity(), combine);
                self.context.end_exchanges();
                carried.set(combine(before.clone(), warps.total));
                before = combine(before, warps.exclusive);
            }
            for chunk in chunks {
                let lanes = threads.warp().scan(of_chunk(chunk), identity(), combine);
                let starts = combine(before.clone(), lanes.exclusive);
                for (row, start) in rows.clone().zip(starts.chunks(monoid.identity.len())) {
                    self.in_order(chunk, row)
                        .fold(start.to_vec(), |before, item| {
                            let own = value(item);
                            visit(item, &before, &own);
                            monoid.combine(&before, &own)
                        });
                }
                before = combine(before, lanes.total);
            }
            if threads.warps() == 1 {
                carried.set(before);
            }
        });
    }

    /// The elements of one of a chunk's rows, as an ordered pass meets them.
    fn in_order<'c>(&self, chunk: &'c Chunk, row: u32) -> impl Iterator<Item = Item<'c>> {
        let mut items = Vec::from_iter(chunk.items(row));
        if self.context.geometry.is_reversed {
            items.reverse();
        }
        items.into_iter()
    }
}

/// The place, among so many, of what a pass meets `index`th.
fn mirrored(geometry: &Geometry, index: Val<u32>, count: Val<u32>) -> Val<u32> {
    match geometry.is_reversed {
        true => count - 1 - index,
        false => index,
    }
}
