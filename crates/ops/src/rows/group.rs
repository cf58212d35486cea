//! The neighbouring rows that a thread has together, and the loops over their chunks. Where rows are nearer
//! in memory than the elements of a line, one vector holds an element of each.

use std::cell::RefCell;
use std::ops::Range;

use warploom_runtime::lang::{DeviceIterator, Val, WARP, cluster_rank, range, when};

use super::Row;
use super::chunk::Chunk;
use super::geometry::Geometry;
use super::kernel::{Context, Slot, advance, coordinates};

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
        let in_block = number % (geometry.rows * geometry.repeats);
        let origin = |slot: &Slot| match slot.tile {
            Some(_) => (in_block * context.width * slot.class.ty.bytes()).cast(),
            None => advance(slot.address, &at, &slot.strides),
        };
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
            let chunks = group.chunks(0.into(), geometry.chunks, None);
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

    /// So many chunks of this thread, of the span at `offset`, and whether they are present, if
    /// that is known to be the same for all.
    fn chunks(
        &self,
        offset: Val<u32>,
        count: u32,
        are_present: Option<Val<bool>>,
    ) -> Vec<Chunk<'a>> {
        let geometry = self.context.geometry;
        let vector = geometry.chunk[1];
        // Counted in vectors, the last coordinate stays a known multiple of one.
        let mut extents = self.context.extents[geometry.axes[0]..].to_vec();
        let last = extents.len() - 1;
        extents[last] = extents[last] / vector;
        let lanes = geometry.threads * geometry.cluster / self.context.row_threads().warps();
        let chunk = |index: u32| {
            let in_span = match geometry.is_ordered {
                true if geometry.is_blocked => self.thread * count + index,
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
            let present = are_present.unwrap_or_else(|| in_order.lt(self.count));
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

    fn visit_and_flush(&self, chunks: &[Chunk], visit: &dyn Fn(&[Chunk])) {
        visit(chunks);
        for chunk in chunks {
            chunk.flush(&self.are_kept.borrow());
        }
    }

    fn visit_span(&self, offset: Val<u32>, count: u32, is_whole: bool, visit: &dyn Fn(&[Chunk])) {
        let chunks = self.chunks(offset, count, is_whole.then(|| true.into()));
        if self.context.geometry.is_ordered {
            // Its threads meet in each span, and no load is then on its way.
            let next = self.chunks(offset + self.span(count), count, None);
            next.iter().for_each(Chunk::prefetch);
        }
        self.visit_and_flush(&chunks, visit);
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
    pub(super) fn independent_spans(&self, visit: &dyn Fn(&[Chunk])) {
        let is_apart = self.context.geometry.is_reduction && !self.is_retry;
        let Some(count) = self.streamed.filter(|_| is_apart) else {
            return self.spans(visit);
        };
        visit(&self.held);
        if self.context.geometry.has_runs() {
            return self.runs(count, visit);
        }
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

    /// Visits this thread's elements in runs of so many, and then the rest all at once, in runs of powers
    /// of two.
    fn runs(&self, count: u32, visit: &dyn Fn(&[Chunk])) {
        let step = self.span(1);
        let own = (self.count + (step - 1) - self.thread) / step;
        let whole = own / count * count;
        range(0, whole * step)
            .step_by(self.span(count))
            .for_each(|offset| self.visit_span(offset, count, true, visit));
        let rest = own - whole;
        let run = |bit: u32| {
            let length = 1 << bit;
            let first = whole + (rest & !(2 * length - 1));
            self.chunks(first * step, length, Some((rest & length).ne(0)))
        };
        let bits = 0..count.next_power_of_two().ilog2();
        when(rest.ne(0), || {
            self.visit_and_flush(&Vec::from_iter(bits.clone().rev().flat_map(run)), visit)
        });
    }

    pub(super) fn flush(&self) {
        for chunk in self.held.iter().chain(&self.last).chain([&self.own]) {
            chunk.flush(&self.are_kept.borrow());
        }
    }
}

/// The place, among so many, of what a pass meets `index`th.
fn mirrored(geometry: &Geometry, index: Val<u32>, count: Val<u32>) -> Val<u32> {
    match geometry.is_reversed {
        true => count - 1 - index,
        false => index,
    }
}
