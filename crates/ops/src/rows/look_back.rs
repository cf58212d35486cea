//! A look-back in which each part of a line learns the total of those before it, in one pass.
//!
//! Merrill and Garland's takes whichever prefix is ready first, so a sum of floats would differ from
//! run to run. Here the parts are the leaves of a fixed tree. A part publishes its total, and adds up
//! its earlier siblings'. The last of some siblings publishes the total of them all, one level up.

use warploom_runtime::Result;
use warploom_runtime::lang::ir::Type;
use warploom_runtime::lang::{
    InOut, Layout, Val, Var, Vars, device, shared, sync_block, thread_index, unroll,
};

use super::kernel::Slot;
use super::{Monoid, RowGroup, Word, Words};
use crate::{Launcher, Operand};

/// The fewest children of a node. It has one for each of a row's threads.
const MIN_CHILDREN: u32 = 4;
/// A status is zero until it is known, and then has this bit, above 32 of a total.
const IS_KNOWN: u64 = 1 << 32;

/// Blocks take their work in the order in which they start, so none waits for one that has no room to
/// run. The first counter starts as zero.
#[device]
pub(crate) fn take_ticket(counters: &InOut<u32>) -> Val<u32> {
    let ticket = shared::<u32, 1>([1]);
    if thread_index() == 0 {
        ticket[0] = counters.atomic_add(0, 1);
    }
    sync_block();
    ticket[0]
}

/// Room for the statuses of the lines along an axis of `shape`, whose parts have a total of this
/// type. The caller zeroes them, and makes them a kernel's last slot, with that axis free.
pub(crate) fn statuses<'w>(
    launcher: &mut Launcher<'_, 'w>,
    shape: &[usize],
    axis: usize,
    parts: usize,
    total: Type,
) -> Result<Operand<'w>> {
    let levels = std::iter::successors(Some(parts), |&nodes| {
        (nodes > 1).then(|| nodes.div_ceil(MIN_CHILDREN as usize))
    });
    let mut shape = shape.to_vec();
    // The first counts the blocks that have started.
    shape[axis] = 1 + levels.sum::<usize>() * halves(total) as usize;
    Operand::in_workspace(launcher, Type::U64, &shape)
}

/// The statuses that a value of a type takes.
fn halves(ty: Type) -> u32 {
    ty.bytes().div_ceil(4)
}

impl Slot {
    pub(super) fn first_word(&self) -> InOut<u32> {
        // SAFETY: statuses are written, and have at least one element.
        unsafe { InOut::from_raw_parts(self.address, Layout::dense([1])) }
    }
}

impl RowGroup<'_> {
    /// Given each row's total of this part, gives that of the earlier parts. A total is one word.
    #[device]
    pub(crate) fn look_back(&self, monoid: &Monoid, totals: Words) -> Words {
        let of_rows = monoid.repeated(totals.len());
        let combine = |a: Words, b: Words| of_rows.combine(&a, &b);
        let threads = self.context.row_threads();
        let children = threads.threads().max(MIN_CHILDREN);

        let before = Vars::new(of_rows.identity.clone());
        let own = Vars::new(totals);
        // This part's ancestor at each level in turn, the level's first node, and its size.
        let index = Var::new(self.part);
        let first = Var::new(0);
        let nodes = Var::new(self.context.parts);
        // Whether it is that ancestor's last leaf.
        let is_last = Var::new(true);
        while index > 0 || is_last {
            if is_last && self.thread == 0 && self.own.present {
                self.publish(first + index, &own.get());
            }
            let earlier = index % children;
            let mut found = Vec::new();
            for child in unroll((0..children).step_by(threads.threads() as usize)) {
                let sibling = self.thread + child;
                let node = first + index - earlier + sibling;
                let is_wanted = (sibling < earlier) & self.own.present;
                found.push(self.await_totals(node, is_wanted, &of_rows.identity));
            }
            let siblings = threads.reduce(of_rows.tree(&found), combine);
            self.context.end_exchanges();
            before.set(combine(siblings.clone(), before.get()));
            own.set(combine(siblings, own.get()));
            is_last = is_last & (earlier == children - 1);
            first += nodes;
            nodes = nodes.get().div_ceil(children);
            index /= children;
        }
        before.get()
    }

    fn statuses(&self) -> InOut<u64, 3> {
        self.own.view(self.context.slots.len() - 1)
    }

    fn publish(&self, node: Val<u32>, totals: &[Word]) {
        for (row, total) in (0..).zip(totals) {
            for (half, at) in (0..).zip(places(node, row, total.ty)) {
                let bits = (total.bits >> (32 * half)) % IS_KNOWN;
                self.statuses().atomic_store(at, bits | IS_KNOWN);
            }
        }
    }

    /// A node's totals, once they are known, or `otherwise`.
    #[device]
    fn await_totals(&self, node: Val<u32>, is_wanted: Val<bool>, otherwise: &Words) -> Words {
        let totals = Vars::new(otherwise.clone());
        let is_pending = Var::new(is_wanted);
        while is_pending {
            let (mut read, mut are_known) = (Vec::new(), vec![Val::from(true)]);
            for (row, &Word { ty, .. }) in unroll((0..).zip(otherwise)) {
                let statuses = places(node, row, ty).map(|at| self.statuses().atomic_load(at));
                let statuses = Vec::from_iter(statuses);
                are_known.extend(statuses.iter().map(|status| status.ge(IS_KNOWN)));
                let join = |high: Val<u64>, &status: &Val<u64>| (high << 32) | (status % IS_KNOWN);
                read.push(Word::new(statuses.iter().rfold(0.into(), join), ty));
            }
            totals.set(read);
            is_pending = !are_known
                .into_iter()
                .fold(Val::from(true), |all, it| all & it);
        }
        totals.get()
    }
}

/// Where a row's total of a node is among the statuses.
fn places(node: Val<u32>, row: u32, ty: Type) -> impl Iterator<Item = [Val<u32>; 3]> {
    (0..halves(ty)).map(move |half| [1 + node * halves(ty) + half, row.into(), 0.into()])
}
