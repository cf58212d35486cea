//! Asynchronous copies from a window of any view to a shared tile, by `cp.async`.

use warploom_ir::{Address, Op};

use crate::view::is_vector;
use crate::{Access, Distribution, Element, Order, SharedTile, Window, block_size, trace};

/// Both sides of a copy, with the shared tile's contiguous axis last.
pub(super) fn row_major<T: Element, A: Access>(
    window: &Window<T, A>,
    tile: &SharedTile<T>,
) -> (Window<T, A>, SharedTile<T>) {
    window.fits(tile.shape());
    if tile.order == Order::RowMajor { (window.clone(), *tile) } else { (window.t(), tile.t()) }
}

/// Has all threads of the block copy a window. What cannot be proved to be vectors of global memory goes through registers.
pub(crate) fn copy_async<T: Element, A: Access>(from: &Window<T, A>, to: &SharedTile<T>) {
    let (from, to) = row_major(from, to);
    let (size, vector) = (size_of::<T>(), 16 / size_of::<T>());
    let distribution = Distribution::coalesced(to.shape(), block_size(), vector as u32);
    let (coordinates, target) = (distribution.coordinates(), to.window());
    crate::when(distribution.is_first_holder(), || {
        let (sources, targets) =
            (from.places(coordinates.clone(), true.into()), target.places(coordinates.clone(), true.into()));
        let is_width = |&count: &usize| {
            matches!(sources[0].address, Address::Global(_))
                && sources.len().is_multiple_of(count)
                && sources.chunks(count).chain(targets.chunks(count)).all(|places| is_vector(places, size))
        };
        let widths = [16, 8, 4].into_iter().filter(|&bytes| bytes >= size).map(|bytes| bytes / size);
        let Some(count) = widths.into_iter().find(is_width) else {
            return target.view.store_places(&targets, &from.view.load_places(&sources));
        };
        for (source, target) in sources.iter().zip(&targets).step_by(count) {
            trace::push(Op::CopyAsync {
                shared: target.at(),
                global: source.at(),
                bytes: (count * size) as u32,
                when: source.present,
            });
        }
    });
}
