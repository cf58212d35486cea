//! The kernels of a sort. Each reads some keys and values and writes others, whose types are tags.

mod look_back;
mod onesweep;
mod segments;
mod tiles;

pub(super) use onesweep::{DIGIT_BITS, RADIX, counters_shape};
use warploom_runtime::Result;
use warploom_runtime::lang::{self, AnyVal, AnyView, Parameter, SortOrder, Val, overlap_launch};

use super::SortConfig;
use super::operator::Pairs;
use crate::{Launcher, Operand};

/// How keys are compared: by so many low bits of their radix keys.
#[derive(Clone, Copy, Hash)]
pub(super) struct Keys {
    pub(super) order: SortOrder,
    pub(super) bits: u32,
}

#[derive(Clone, Copy, Hash)]
pub(super) enum Kernel {
    Sort(SortConfig, Keys),
    Select(SortConfig, SortOrder),
    Histogram(Keys),
    Onesweep(SortConfig, SortOrder),
    FindSegments,
    Gather,
}

impl Kernel {
    fn name(self) -> &'static str {
        match self {
            Self::Sort(..) => "sort_rows",
            Self::Select(..) => "sort_select",
            Self::Histogram(_) => "sort_histogram",
            Self::Onesweep(..) => "sort_onesweep",
            Self::FindSegments => "sort_find_segments",
            Self::Gather => "sort_gather",
        }
    }
}

/// Launches a kernel from some pairs to others. Those that need it take `counters`, and a `number`:
/// how many to select, or which pass it is.
pub(super) fn launch(
    launcher: &mut Launcher,
    kernel: Kernel,
    [from, to]: [&Pairs<Operand>; 2],
    counters: Option<&Operand>,
    number: u32,
) -> Result<()> {
    let from = from.map(|tensor| tensor.clone().read_only());
    let tensors = || from.iter().chain(to.iter()).chain(counters);
    let trace = |target| {
        let program = lang::trace(kernel.name(), target, &[], |()| {
            let [from, to] = [(&from, "the input"), (to, "the output")]
                .map(|(pairs, name)| Pairs::declare(pairs, name));
            let counters = counters.map(|counters| declare(counters, "the counters"));
            let number = Val::declare("number");
            // SAFETY: every thread is here.
            unsafe { overlap_launch() };
            match (kernel, counters) {
                (Kernel::Sort(config, keys), _) => tiles::sort(&from, &to, config, keys),
                (Kernel::Select(config, order), _) => {
                    tiles::select(&from, &to, number, config, order)
                }
                (Kernel::Histogram(keys), _) => {
                    onesweep::histogram(&from.keys, &to.keys.typed(), keys)
                }
                (Kernel::Onesweep(config, order), Some(counters)) => {
                    onesweep::pass(&from, &to, &counters.typed(), number, config, order)
                }
                (Kernel::Onesweep(..), None) => lang::fail("a pass needs its counters"),
                (Kernel::FindSegments, _) => segments::find(&from.keys.typed(), &to),
                (Kernel::Gather, _) => segments::gather(&from, &to),
            }
        });
        Ok(program?.into_ir())
    };
    let types = [&from, to].map(|pairs| (pairs.keys.ty, pairs.values.as_ref().map(Operand::ty)));
    // SAFETY: the language checks every access against the tensors that are declared, which these are.
    // A kernel and their types decide their ranks and which are written.
    unsafe {
        launcher.launch_ir((kernel, types), &trace, &mut |binder| {
            tensors().try_for_each(|tensor| tensor.bind(binder))?;
            binder.scalar(number);
            Ok(())
        })
    }
}

fn declare(tensor: &Operand, name: &str) -> AnyView {
    let view = tensor.declare(name);
    if tensor.shape.len() > 1 {
        view.with_contiguous_rows()
    } else {
        view
    }
}

/// A key, and any value.
type Item = Vec<AnyVal>;

/// A row and a column. Past the ends there is only padding.
type At = [Val<u32>; 2];

fn items(keys: &[AnyVal], values: &[Item]) -> Vec<Item> {
    let item = |(&key, value): (&AnyVal, &Item)| [&[key], &value[..]].concat();
    keys.iter().zip(values).map(item).collect()
}

impl Pairs<AnyView> {
    fn declare(tensors: &Pairs<Operand>, name: &str) -> Self {
        let Self { keys, values } = tensors.map(|tensor| declare(tensor, name));
        Self {
            values: values.map(|values| values.with_shape(keys.shape())),
            keys,
        }
    }

    fn shape(&self) -> [Val<u32>; 2] {
        [0, 1].map(|axis| self.keys.shape()[axis])
    }

    /// The keys at some places of the tile that starts there, with the last of all keys as padding.
    fn load_keys(&self, [row, first]: At, places: &[Val<u32>], order: SortOrder) -> Vec<AnyVal> {
        let [rows, len] = self.shape();
        let last = order.last(self.keys.element());
        let load = |&place: &Val<u32>| {
            let column = first + place;
            let key = self.keys.load_padded(&[row, column], 1)[0];
            AnyVal::select(row.lt(rows) & column.lt(len), key, last)
        };
        places.iter().map(load).collect()
    }

    /// The value, if any, that `to` wants with each of those keys.
    fn load_values(&self, [row, first]: At, places: &[Val<u32>], to: &Self) -> Vec<Item> {
        // This changes no tile. It has ptxas compute the columns again, where it would keep those of
        // the keys in registers.
        let first = first.min(self.shape()[1]);
        let load = |&place: &Val<u32>| match (&self.values, &to.values) {
            (_, None) => Vec::new(),
            (Some(values), _) => values.load_padded(&[row, first + place], 1),
            (None, _) => vec![(first + place).into()],
        };
        places.iter().map(load).collect()
    }

    /// Writes an item, except in padding. A column becomes the type of the values.
    fn store(&self, at: At, item: &Item) {
        for (view, part) in self.iter().zip(item) {
            view.store_clipped(&at, &[part.cast(view.element())]);
        }
    }
}
