//! The best element of each run of a long line.
//!
//! The line's first k lie in the k runs whose best come first, as in Gaihre and others' Dr. Top-k. So
//! all of it is read only by a plain reduction, and a selection sees about `√(k · len)` elements.

use warploom_runtime::Result;
use warploom_runtime::lang::{Element, SortOrder, Val};

use crate::reduce::extreme;
use crate::rows::{Item, Monoid, RowGroup, Values};
use crate::{Launcher, Operand};

/// The most rows that a thread reduces together.
pub(super) const TOGETHER: usize = 8;
const LONG: usize = 64;

/// The elements of a run, for so many of a line. It is a power of two.
pub(super) fn length(k: usize, len: usize) -> usize {
    (len / k).isqrt().next_power_of_two().clamp(16, 256)
}

/// A tensor in the workspace for the best of each run, where `axis` counts the runs and the next is along one.
pub(super) fn bests<'a>(
    launcher: &mut Launcher<'_, 'a>,
    in_runs: &Operand,
    axis: usize,
) -> Result<Operand<'a>> {
    // Contiguous lines are selected from faster. Across rows, each best then takes a sector of its own
    // to store, which only long runs hide.
    let turn = usize::from(in_runs.shape[axis + 1] >= LONG);
    let mut shape = in_runs.shape.clone();
    shape[axis + 1] = 1;
    shape[axis..].rotate_left(turn);
    let mut bests = Operand::in_workspace(launcher, in_runs.ty, &shape)?;
    bests.shape[axis..].rotate_right(turn);
    bests.strides[axis..].rotate_right(turn);
    Ok(bests)
}

/// What no other value comes after.
pub(super) fn worst<W: Element>(order: SortOrder) -> Val<W> {
    match order {
        SortOrder::Ascending if W::TYPE.is_float() => Val::nearest(f64::NAN),
        _ => extreme(order == SortOrder::Ascending),
    }
}

/// The value that comes first. NaN is the greatest of all.
pub(super) fn better<W: Element>(order: SortOrder, a: Val<W>, b: Val<W>) -> Val<W> {
    match order {
        SortOrder::Ascending => (b.lt(a) | a.ne(a)).select(b, a),
        SortOrder::Descending => a.max(b),
    }
}

/// The kernel, whose lines are runs. Its slots are the elements, and each run's best.
pub(super) fn find_best<W: Element>(group: &RowGroup, order: SortOrder) {
    let best = Monoid::new(worst::<W>(order), |a, b| better(order, a, b));
    let of_items = |items: &[Item]| best.of_items(items, &|item| item.read::<W>(0).words());
    let bests = group.reduce(group.all(), &best, &of_items);
    for (row, best) in group.rows().zip(bests.chunks(1)) {
        row.write(1, 0, Val::<W>::of(best));
    }
}
