//! The loops over a sliding window in a pixel kernel: from a tile of places to their pixels, and
//! back.

use warploom_runtime::lang::{DeviceIterator, Slide, Val, range, when};

use super::{Footprint, Period, Pixel, Slides, Tile, box_coordinates, box_offsets};

/// The most taps for each output whose loop is unrolled.
const MAX_UNROLLED: u32 = 27;
/// The most windows over a pixel along a row that are unrolled, where those of other rows are not.
const MAX_UNROLLED_ROW: u32 = 8;
/// The longest side of a window whose rows are shared among those of a tile.
const MAX_SHARED_SIDE: u32 = 1 << 7;
/// The longest stride that the tiles of a gradient are made multiples of.
const MAX_PERIOD: u32 = 4;

/// The box of taps that are unrolled together: the window, one of its rows, or one tap.
fn tap_group(slides: &Slides) -> [u32; 3] {
    let sizes = slides.map(|slide| slide.size);
    let fits = |group: &[u32; 3]| group.iter().product::<u32>() <= MAX_UNROLLED;
    let group = [sizes, [1, 1, sizes[2]]].into_iter().find(fits);
    group.unwrap_or([1; 3])
}

/// How places read pixels.
pub(crate) fn tap_footprints(slides: &Slides) -> [Footprint; 3] {
    let group = tap_group(slides);
    [0, 1, 2].map(|axis| Footprint {
        period: Some(Period {
            outputs: 1,
            inputs: slides[axis].stride,
        }),
        taps: group[axis],
    })
}

/// Runs `body` for each group of the window's taps, in order, with their coordinates in the window.
pub(crate) fn for_each_tap_group(slides: &Slides, body: &dyn Fn(&[Pixel])) {
    let group = tap_group(slides);
    let groups = [0, 1, 2].map(|axis| slides[axis].size / group[axis]);
    let visit = |index: Val<u32>| {
        let first = box_coordinates(index, groups);
        let tap = |offset: [u32; 3]| [0, 1, 2].map(|axis| first[axis] + offset[axis]);
        body(&Vec::from_iter(box_offsets(group).into_iter().map(tap)));
    };
    match groups.into_iter().product::<u32>() {
        1 => visit(0.into()),
        count => range(0, count).for_each(visit),
    }
}

/// Whether a window is unrolled a row at a time, and at least half of those are the next window's too.
pub(crate) fn shares_rows(slides: &Slides) -> bool {
    let rows = slides[1];
    let is_short = slides.iter().all(|slide| slide.size <= MAX_SHARED_SIDE);
    is_short && tap_group(slides)[1] == 1 && rows.dilation == 1 && rows.stride <= rows.size / 2
}

/// How places read pixels in a kernel that uses [`for_each_row`] where it can.
pub(crate) fn window_footprints(slides: &Slides) -> [Footprint; 3] {
    let mut footprints = tap_footprints(slides);
    if shares_rows(slides) {
        footprints[1] = Footprint::SHARED;
    }
    footprints
}

/// Loops over the rows under a tile's windows, in order. For each place of the tile, `body` gets its
/// columns of some of a row's pixels, and whether its window has that row.
pub(crate) fn for_each_row(slides: &Slides, tile: &Tile, body: impl Fn(&[Pixel], &[Val<bool>])) {
    let Slide { size, stride, .. } = slides[1];
    let mut all_rows = *slides;
    all_rows[1].size += (tile.extents()[1] - 1) * stride;
    for_each_tap_group(&all_rows, &|taps| {
        let mut pixels = pixels_under(slides, tile, taps);
        let mut are_in_window = Vec::new();
        for (offset, pixels) in tile.offsets().iter().zip(pixels.chunks_mut(taps.len())) {
            let below = offset[1] * stride;
            pixels.iter_mut().for_each(|at| at[1] = at[1] - below);
            are_in_window.push((taps[0][1] - below).lt(size));
        }
        body(&pixels, &are_in_window);
    });
}

/// For each place of a tile in turn, the pixel under each of some taps. That may be in the padding,
/// where a coordinate has wrapped under zero or is past the extent.
pub(crate) fn pixels_under(slides: &Slides, tile: &Tile, taps: &[Pixel]) -> Vec<Pixel> {
    let under = |offset: [u32; 3], tap: &Pixel| {
        [0, 1, 2].map(|axis| {
            let slide = slides[axis];
            let start = tile.start(axis, tile.extents()[axis].saturating_mul(slide.stride));
            start + offset[axis].wrapping_mul(slide.stride) + tap[axis] * slide.dilation
                - slide.padding[0].cast_unsigned()
        })
    };
    let window = |offset| taps.iter().map(move |tap| under(offset, tap));
    tile.offsets().into_iter().flat_map(window).collect()
}

/// A window that has a tap on a pixel of a tile.
#[derive(Clone, Copy)]
pub(crate) struct Cover {
    /// The pixel's row-major index in the tile.
    pub(crate) pixel: usize,
    /// The window's place, which may be outside the places that there are.
    pub(crate) place: Pixel,
    /// The tap's coordinates in the window.
    pub(crate) tap: Pixel,
}

/// How many windows lie over a pixel along each axis, on average and rounded up, if they are few
/// enough to unroll.
fn unrolled_covers(slides: &Slides) -> Option<[u32; 3]> {
    let covers = slides.map(|slide| slide.size.div_ceil(slide.stride));
    let has_short_strides = slides.iter().all(|slide| slide.stride <= MAX_PERIOD);
    (has_short_strides && covers.iter().product::<u32>() <= MAX_UNROLLED).then_some(covers)
}

/// How pixels read the places over them.
pub(crate) fn cover_footprints(slides: &Slides) -> [Footprint; 3] {
    let covers = unrolled_covers(slides);
    [0, 1, 2].map(|axis| Footprint {
        period: covers.map(|_| Period {
            outputs: slides[axis].stride,
            inputs: 1,
        }),
        taps: covers.map_or(1, |covers| covers[axis]),
    })
}

/// Runs `body` for groups of the windows over a tile's pixels. Each pixel gets its own in order.
pub(crate) fn for_each_cover_group(
    slides: &Slides,
    places: Pixel,
    tile: &Tile,
    body: &dyn Fn(&[Cover]),
) {
    let has_whole_strides =
        (0..3).all(|axis| tile.extents()[axis].is_multiple_of(slides[axis].stride));
    if has_whole_strides && unrolled_covers(slides).is_some() {
        return body(&constant_covers(slides, tile));
    }
    for (pixel, at) in tile.pixels().into_iter().enumerate() {
        let along = |axis: usize, inner: &dyn Fn(Val<u32>, Val<u32>)| {
            for_each_cover(slides[axis], places[axis], at[axis], inner)
        };
        along(0, &|depth, t| {
            along(1, &|row, r| {
                for_each_cover_row(slides[2], places[2], at[2], &|columns| {
                    let cover = |&(column, s): &_| Cover {
                        pixel,
                        place: [depth, row, column],
                        tap: [t, r, s],
                    };
                    body(&Vec::from_iter(columns.iter().map(cover)));
                });
            });
        });
    }
}

/// A place of the window, and its tap on a coordinate.
type PlaceAndTap = (Val<u32>, Val<u32>);

/// [`for_each_cover`] with all the places at once if they are few, so that their loads are on their way
/// together. Those that have no tap on the coordinate are outside.
fn for_each_cover_row(
    slide: Slide,
    places: Val<u32>,
    coordinate: Val<u32>,
    body: &dyn Fn(&[PlaceAndTap]),
) {
    let reach = (slide.size - 1) * slide.dilation;
    if reach / slide.stride >= MAX_UNROLLED_ROW {
        return for_each_cover(slide, places, coordinate, &|place, tap| {
            body(&[(place, tap)])
        });
    }
    let at = coordinate + slide.padding[0].cast_unsigned();
    let cover = |back: u32| {
        let distance = at % slide.stride + back * slide.stride;
        let has_tap = distance.le(reach) & (distance % slide.dilation).eq(0);
        let place = has_tap.select(at / slide.stride - back, u32::MAX);
        (place, distance.min(reach) / slide.dilation)
    };
    body(&Vec::from_iter((0..=reach / slide.stride).rev().map(cover)));
}

/// The windows over a tile of whole strides, whose places lie at constant distances.
fn constant_covers(slides: &Slides, tile: &Tile) -> Vec<Cover> {
    let place = |axis: usize, offset: u32, tap: u32| {
        let slide = slides[axis];
        let stride = i64::from(slide.stride);
        let distance =
            i64::from(offset) + i64::from(slide.padding[0]) - i64::from(tap * slide.dilation);
        let start = tile.start(axis, tile.extents()[axis] / slide.stride);
        (distance % stride == 0).then(|| start + (distance / stride) as u32)
    };
    let taps = box_offsets(slides.map(|slide| slide.size));
    let mut covers = Vec::new();
    for (pixel, offset) in tile.offsets().into_iter().enumerate() {
        // A later tap belongs to an earlier place.
        for tap in taps.iter().rev() {
            if let [Some(depth), Some(row), Some(column)] =
                [0, 1, 2].map(|axis| place(axis, offset[axis], tap[axis]))
            {
                covers.push(Cover {
                    pixel,
                    place: [depth, row, column],
                    tap: tap.map(Val::from),
                });
            }
        }
    }
    covers
}

/// Loops over the places along an axis that have a tap on a coordinate, and gives `body` both.
fn for_each_cover(
    slide: Slide,
    places: Val<u32>,
    coordinate: Val<u32>,
    body: &dyn Fn(Val<u32>, Val<u32>),
) {
    let Slide {
        size,
        stride,
        dilation,
        padding: [before, _],
    } = slide;
    if places.constant() == Some(1) && size == 1 && stride == 1 {
        return body(0.into(), 0.into());
    }
    let at = coordinate + before.cast_unsigned();
    let first = (at - at.min((size - 1) * dilation)).div_ceil(stride);
    range(first, (at / stride + 1).min(places)).for_each(|place| {
        let distance = at - place * stride;
        when((distance % dilation).eq(0), || {
            body(place, distance / dilation)
        });
    });
}
