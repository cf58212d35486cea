//! The bodies of the pixel kernel for pooling and its gradient, with sums in `W`. With no slides,
//! the window is the whole image.

use warploom_runtime::lang::ir::{Feature, Type};
use warploom_runtime::lang::{
    AnyVal, DeviceIterator, Float, Half, Val, Var, Vector, bf16, f16, range, target, when,
};

use super::{Kind, NO_INDEX};
use crate::image::{
    Batch, Cover, Pixel, Slides, Tensors, Tile, Variant, for_each_cover_group, for_each_row,
    for_each_tap_group, narrow, pixel_index, pixels_under, shares_rows, widen,
};
use crate::reduce::{mean_of, shrunk};

/// What a pooling makes of its windows.
#[derive(Clone, Copy)]
pub(super) struct Rule {
    pub(super) kind: Kind,
    /// Whether the last window may hang over the padding's edge.
    pub(super) ceil_mode: bool,
}

impl Rule {
    /// What the sum of the window at a place is divided by.
    fn divisor(self, slides: Option<Slides>, place: Pixel, image: Pixel) -> Val<u32> {
        let taps = |axis: usize| {
            let Some(slides) = slides else {
                return image[axis];
            };
            let slide = slides[axis];
            let start = place[axis] * slide.stride;
            let taps_below = |end: Val<u32>| {
                (end - end.min(start))
                    .div_ceil(slide.dilation)
                    .min(slide.size)
            };
            let [before, after] = slide.padding.map(i32::cast_unsigned);
            match self.kind {
                Kind::Average if self.ceil_mode => taps_below(image[axis] + before + after),
                Kind::Average => slide.size.into(),
                _ => taps_below(image[axis] + before) - taps_below(before.into()),
            }
        };
        (taps(0) * taps(1) * taps(2)).max(1)
    }
}

/// An element under a tap.
#[derive(Clone, Copy)]
struct Tap<W: Float> {
    /// Zero in the padding.
    value: Val<W>,
    is_inside: Val<bool>,
    index: Val<u32>,
}

/// What is known of one output so far.
enum Accumulator<W: Float> {
    Sum(Var<W>),
    /// The sum, scaled down so that it cannot overflow.
    ShrunkSum(Var<W>),
    Max(Var<W>),
    /// The maximum and its index.
    ArgMax(Var<W>, Var<u32>),
}

impl<W: Float> Accumulator<W> {
    /// That of a maximum, before any tap.
    fn lowest(kind: Kind, has_indices: bool) -> Self {
        let lowest = Var::new(Val::<W>::nearest(f64::NEG_INFINITY));
        match kind {
            Kind::Max if !has_indices => Self::Max(lowest),
            _ => Self::ArgMax(lowest, Var::new(NO_INDEX)),
        }
    }

    /// Takes in a row of pixels, if it `is_in_window`. Its sum or maximum is found first, because the
    /// windows above and below share that.
    fn add_row(&self, kind: Kind, row: &[Tap<W>], is_in_window: Val<bool>) {
        type Combine<W> = fn(Val<W>, Val<W>) -> Val<W>;
        let merge = |total: &Var<W>, term: &dyn Fn(&Tap<W>) -> Val<W>, combine: Combine<W>| {
            let of_row = row.iter().map(term).reduce(combine);
            let merged = combine(total.get(), of_row.expect("a window has taps"));
            total.set(is_in_window.select(merged, total.get()));
        };
        match self {
            Self::Sum(sum) => merge(sum, &|tap| tap.value, |a, b| a + b),
            Self::ShrunkSum(sum) => merge(sum, &|tap| shrunk(tap.value), |a, b| a + b),
            Self::Max(max) => {
                // Adding −0 changes nothing. An addition has twice the throughput of a selection.
                let [nothing, lowest] = [-0.0, f64::NEG_INFINITY].map(Val::<W>::nearest);
                let masked = |tap: &Tap<W>| tap.value + tap.is_inside.select(nothing, lowest);
                merge(max, &masked, Val::max);
            }
            Self::ArgMax(max, index) => {
                for tap in row {
                    let [old, new] = [max.get(), tap.value];
                    // A NaN replaces a number, unless NaN is ignored, in which case a number
                    // replaces a NaN.
                    let [nan, number] = if kind == Kind::Max {
                        [new, old]
                    } else {
                        [old, new]
                    };
                    let is_better =
                        new.gt(old) | index.get().eq(NO_INDEX) | (nan.is_nan() & !number.is_nan());
                    let wins = is_in_window & tap.is_inside & is_better;
                    max.set(wins.select(new, old));
                    index.set(wins.select(tap.index, index.get()));
                }
            }
        }
    }

    fn value(&self) -> Val<W> {
        let (Self::Sum(value) | Self::ShrunkSum(value) | Self::Max(value) | Self::ArgMax(value, _)) =
            self;
        value.get()
    }

    fn index(&self) -> Option<AnyVal> {
        match self {
            Self::ArgMax(_, index) => Some(index.get().into()),
            _ => None,
        }
    }
}

/// A pixel under a tap, and its elements in a tile's channels.
type Loaded<'a> = (&'a Pixel, Vec<AnyVal>);

/// Loads the windows of a tile. `visit` gets the index of a place in the tile, some pixels of one row,
/// and whether they are in that place's window.
fn for_each_window_row(
    variant: Variant,
    (x, tile): (&Batch, &Tile),
    visit: impl Fn(usize, &[Loaded], Val<bool>),
) {
    let places = tile.pixels().len();
    // It takes as many pixels for each place.
    let add_where = |pixels: &[Pixel], are_in_window: &[Val<bool>]| {
        let loaded = Vec::from_iter(pixels.iter().zip(x.load(tile, pixels)));
        for (place, window) in loaded.chunks(pixels.len() / places).enumerate() {
            for row in window.chunks(variant.footprints[2].taps as usize) {
                visit(place, row, are_in_window[place]);
            }
        }
    };
    let add = |pixels: &[Pixel]| add_where(pixels, &vec![true.into(); places]);
    let along = |axis: usize| range(0, x.image()[axis]);
    match &variant.slides {
        Some(slides) if shares_rows(slides) => for_each_row(slides, tile, add_where),
        Some(slides) => for_each_tap_group(slides, &|taps| add(&pixels_under(slides, tile, taps))),
        None => along(0).for_each(|d| {
            along(1).for_each(|h| along(2).for_each(|w| add(&vec![[d, h, w]; places])))
        }),
    }
}

/// Takes the windows of a tile into an accumulator for each of its elements.
fn accumulate<W: Float>(
    kind: Kind,
    variant: Variant,
    (x, tile): (&Batch, &Tile),
    new: &dyn Fn() -> Accumulator<W>,
) -> Vec<Accumulator<W>> {
    let outputs = tile.each_element(new);
    for_each_window_row(variant, (x, tile), |place, row, is_in_window| {
        for (channel, output) in outputs[place].iter().enumerate() {
            let taps = Vec::from_iter(row.iter().map(|(pixel, elements)| Tap {
                value: widen(elements[channel]),
                is_inside: x.contains(**pixel),
                index: pixel_index(**pixel, x.image()),
            }));
            output.add_row(kind, &taps, is_in_window);
        }
    });
    outputs.into_iter().flatten().collect()
}

/// The maxima of a tile's windows, two channels to an instruction, and with no conversion.
fn maxima_of_pairs<T: Half>(variant: Variant, (x, tile): (&Batch, &Tile)) -> Vec<AnyVal> {
    let lowest = Vector([Val::<T>::nearest(f64::NEG_INFINITY); 2]).to_word();
    let greater = |a, b| {
        Vector::<T, 2>::from_word(a)
            .pair_max(Vector::from_word(b))
            .to_word()
    };
    let pairs = tile.channels().len() / 2;
    let maxima = Vec::from_iter((0..tile.pixels().len() * pairs).map(|_| Var::new(lowest)));
    for_each_window_row(variant, (x, tile), |place, row, is_in_window| {
        for (pair, max) in maxima[place * pairs..][..pairs].iter().enumerate() {
            let words = row.iter().map(|(pixel, elements)| {
                let both = Vector([0, 1].map(|half| elements[2 * pair + half].typed::<T>()));
                x.contains(**pixel).select(both.to_word(), lowest)
            });
            let of_row = words.reduce(greater).expect("a window has taps");
            max.set(is_in_window.select(greater(max.get(), of_row), max.get()));
        }
    });
    let halves = |max: &Var<u32>| Vector::<T, 2>::from_word(max.get()).0.map(AnyVal::from);
    maxima.iter().flat_map(halves).collect()
}

/// `sum / divisor`, for a finite sum. The corrected product with a reciprocal, which channels share,
/// takes a third of a division's instructions, and no branch.
fn quotient<W: Float>(sum: Val<W>, divisor: Val<W>) -> Val<W> {
    let reciprocal = Val::nearest(1.0) / divisor;
    let estimate = sum * reciprocal;
    let remainder = (-estimate).mul_add(divisor, sum);
    remainder.mul_add(reciprocal, estimate)
}

/// Stores the means of a tile's windows. If a sum is not finite it may have overflowed, and the
/// windows are summed again, scaled down: one at a time, so that this takes no more registers.
fn average<W: Float>(rule: Rule, variant: Variant, [x, out]: [&Batch; 2], tile: &Tile) {
    let sums_of = |tile: &Tile, sum: fn(Var<W>) -> Accumulator<W>| {
        let zero = || sum(Var::new(Val::default()));
        let sums = accumulate(rule.kind, variant, (x, tile), &zero);
        Vec::from_iter(sums.iter().map(Accumulator::value))
    };
    // `mean` takes the index of an element, and its divisor.
    let store = |tile: &Tile, mean: &dyn Fn(usize, Val<W>) -> Val<W>| {
        let divisor = |place| rule.divisor(variant.slides, place, x.image()).cast::<W>();
        let each_channel = |place| vec![divisor(place); tile.channels().len()];
        let divisors = tile.pixels().into_iter().flat_map(each_channel).enumerate();
        let means = divisors.map(|(index, divisor)| narrow(mean(index, divisor), out));
        out.store(tile, &Vec::from_iter(means));
    };

    let sums = sums_of(tile, Accumulator::Sum);
    let are_finite = sums
        .iter()
        .fold(Val::from(true), |all, sum| all & sum.is_finite());
    when(are_finite, || {
        store(tile, &|index, divisor| quotient(sums[index], divisor));
    });
    when(!are_finite, || {
        tile.for_each_pixel(&|pixel| {
            let sums = sums_of(pixel, Accumulator::Sum);
            let shrunk = sums_of(pixel, Accumulator::ShrunkSum);
            store(pixel, &|index, divisor| {
                mean_of([sums[index], shrunk[index]], divisor)
            });
        });
    });
}

pub(super) fn forward<W: Float>(rule: Rule, variant: Variant, tensors: Tensors<Batch>) {
    let Tensors {
        input: x,
        output: out,
        indices,
    } = tensors;
    variant.tiling.for_each_tile(&out, &|tile| {
        if !rule.kind.is_max() {
            return average::<W>(rule, variant, [&x, &out], tile);
        }
        let has_pairs = tile.channels().len() % 2 == 0 && target().has(Feature::Bf16);
        if rule.kind == Kind::Max && indices.is_none() && has_pairs {
            match x.element() {
                Type::F16 => return out.store(tile, &maxima_of_pairs::<f16>(variant, (&x, tile))),
                Type::BF16 => {
                    return out.store(tile, &maxima_of_pairs::<bf16>(variant, (&x, tile)));
                }
                _ => {}
            }
        }
        let new = || Accumulator::<W>::lowest(rule.kind, indices.is_some());
        let outputs = accumulate(rule.kind, variant, (&x, tile), &new);
        let maxima = outputs.iter().map(|output| narrow(output.value(), &out));
        out.store(tile, &Vec::from_iter(maxima));
        if let Some(indices) = &indices {
            indices.store(
                tile,
                &Vec::from_iter(outputs.iter().filter_map(Accumulator::index)),
            );
        }
    });
}

pub(super) fn backward<W: Float>(rule: Rule, variant: Variant, tensors: Tensors<Batch>) {
    let Tensors {
        input: dy,
        output: dx,
        indices,
    } = tensors;
    let image = dx.image();

    variant.tiling.for_each_tile(&dx, &|tile| {
        let pixels = tile.pixels();
        let sums = tile.each_element(|| Var::new(Val::<W>::default()));
        let accumulate = |covers: &[Cover]| {
            let places = Vec::from_iter(covers.iter().map(|cover| cover.place));
            let gradients = dy.load(tile, &places);
            let winners = indices.as_ref().map(|it| it.load(tile, &places));
            for (window, cover) in covers.iter().enumerate() {
                for (channel, sum) in sums[cover.pixel].iter().enumerate() {
                    let gradient = widen::<W>(gradients[window][channel]);
                    sum.set(match &winners {
                        Some(winners) => {
                            let winner = winners[window][channel].typed::<u32>();
                            let has_won = winner.eq(pixel_index(pixels[cover.pixel], image));
                            has_won.select(sum.get() + gradient, sum.get())
                        }
                        None => {
                            let divisor = rule.divisor(variant.slides, cover.place, image);
                            gradient.mul_add(Val::nearest(1.0) / divisor.cast::<W>(), sum.get())
                        }
                    });
                }
            }
        };
        match &variant.slides {
            Some(slides) => for_each_cover_group(slides, dy.image(), tile, &accumulate),
            None => accumulate(&Vec::from_iter((0..pixels.len()).map(|pixel| Cover {
                pixel,
                place: [0.into(); 3],
                tap: pixels[pixel],
            }))),
        }
        dx.store_sums(tile, &sums);
    });
}
