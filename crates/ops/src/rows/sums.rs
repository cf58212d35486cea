//! Sums down the columns, beside the work along the lines, as a norm's weight has for its gradient.
//!
//! Each block loops over many rows, and each thread keeps the sums of its own columns in shared memory.
//! A slot's free axis has an element for each block, or cluster, and another kernel adds those up.

use warploom_runtime::lang::{
    AnyVal, AnyView, DeviceIterator, Element, InOut, Layout, Val, Var, block_size, cluster_rank,
    range, sync_block, thread_index, when,
};

use super::geometry::Geometry;
use super::kernel::{Context, Slot};
use super::{Item, Row};
use crate::operand::VECTOR_BYTES;
use crate::types::with_type;

/// A block's sums, as `[chunk, thread, element]`, and the slot of each.
pub(super) struct Sums {
    arrays: Vec<(usize, AnyView)>,
    count: Option<Val<u32>>,
}

impl Sums {
    /// Zeros for each slot that is a sum.
    pub(super) fn new(geometry: &Geometry, slots: &[Option<Slot>]) -> Self {
        let slots = slots
            .iter()
            .enumerate()
            .skip(geometry.first_sum.unwrap_or(usize::MAX));
        let slots = Vec::from_iter(slots.filter_map(|(index, slot)| Some((index, slot.as_ref()?))));
        let [_, width] = geometry.chunk;
        let zeros = |&(index, slot): &(usize, &Slot)| {
            let ty = slot.class.ty;
            // Neighbouring threads have neighbouring vectors, and so different banks.
            let vector = width.min(VECTOR_BYTES / ty.bytes());
            let shape = [geometry.chunks, width / vector, block_size(), vector];
            let array =
                AnyView::shared(ty, &shape).transform(|it| it.permute([0, 2, 1, 3]).merge(2..4));
            for chunk in 0..geometry.chunks {
                let at = [chunk.into(), thread_index(), 0.into()];
                array.store_clipped(&at, &vec![AnyVal::nearest(ty, 0.0); width as usize]);
            }
            (index, array)
        };
        Self {
            arrays: slots.iter().map(zeros).collect(),
            count: slots.first().map(|(_, slot)| slot.free_extent),
        }
    }

    /// The blocks or clusters that share the rows, if there are sums.
    pub(super) fn count(&self) -> Option<Val<u32>> {
        self.count
    }
}

impl Row<'_> {
    /// A pass that adds a term of each element to its column's sum, unless the slot is empty.
    pub(crate) fn sum_over_rows<W: Element>(&self, slot: usize, term: impl Fn(Item) -> Val<W>) {
        let Context { geometry, sums, .. } = self.context();
        let Some((_, array)) = sums.arrays.iter().find(|(own, _)| *own == slot) else {
            return;
        };
        let array: InOut<W, 3> = array.clone().typed();
        let is_kept = self.group.are_kept.borrow()[self.index as usize];
        self.group.spans(&|chunks| {
            for (index, chunk) in (0..).zip(chunks) {
                let index = match self.is_retry() {
                    true => chunk.place / (geometry.span() / geometry.chunks),
                    false => Val::from(index),
                };
                let at = [index, thread_index(), 0.into()];
                let sums = array.load_padded(at, chunk.width);
                let added = sums
                    .iter()
                    .zip(chunk.items(self.index))
                    .map(|(&sum, item)| sum + term(item));
                let added = Vec::from_iter(added);
                when(chunk.present & is_kept, || array.store_clipped(at, &added));
            }
        });
    }
}

impl Context<'_> {
    /// Adds up the sums of the rows that the block has side by side, and stores them at an index of
    /// their free axis.
    pub(super) fn store_sums(&self, index: Val<u32>) {
        sync_block();
        for (slot, array) in &self.sums.arrays {
            let slot = self.slot(*slot).expect("a sum has a slot");
            with_type!(array.element(), W: Real => self.store_sum::<W>(slot, &array.clone().typed(), index));
        }
    }

    fn store_sum<W: Element>(&self, slot: &Slot, array: &InOut<W, 3>, index: Val<u32>) {
        let &Geometry {
            chunk: [_, width],
            chunks,
            threads,
            cluster,
            rows,
            ..
        } = self.geometry;
        let strides = [slot.free_stride, slot.strides[slot.strides.len() - 1]];
        let layout = Layout::strided(
            [slot.free_extent, self.width],
            strides.map(|bytes| bytes / size_of::<W>() as u64),
        );
        // SAFETY: these are the operand's elements, which do not depend on the row.
        let partials = unsafe { InOut::<W, 2>::from_raw_parts(slot.address, layout) };
        let own = range(thread_index(), chunks * threads * width).step_by(block_size());
        own.for_each(|own| {
            let [chunk, thread, element] =
                [own / width / threads, own / width % threads, own % width];
            let sum = Var::new(Val::<W>::default());
            range(0, rows).for_each(|side| {
                sum.set(sum.get() + array.load([chunk, side * threads + thread, element]));
            });
            let vector = (chunk * cluster + cluster_rank()) * threads + thread;
            partials.store_clipped([index, vector * width + element], &[sum.get()]);
        });
    }
}
