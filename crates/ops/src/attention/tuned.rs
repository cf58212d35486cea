//! What the tuning file calls a problem: a layer, a form of batch, and sizes that round up to the same powers of two.

use std::fmt::Display;
use std::str::FromStr;

use warploom_runtime::lang::Half;
use warploom_runtime::{Device, Error};

use super::batch::Form;
use super::problem::Layer;
use super::{Mask, Sizes};
use crate::tuning::Tuned;

/// The end of a problem's name.
pub(super) fn suffix(Sizes { sequences, queries, keys }: Sizes, form: Form) -> String {
    let [sequences, queries, keys] = [sequences, queries, keys].map(usize::next_power_of_two);
    let flags =
        [(form.packed_queries, " packed"), (form.is_narrow, " fp8-cache"), (!form.aligned_inputs, " unaligned")];
    let name = format!("sequences={sequences} queries={queries} keys={keys} page={}", form.page.unwrap_or(0));
    flags.into_iter().filter(|flag| flag.0).fold(name, |name, flag| name + flag.1)
}

/// What the file has for one pass of a layer.
pub(super) fn read<T: Half, C: Copy + Display + FromStr<Err = Error>>(
    device: &Device,
    pass: &str,
    layer: &Layer,
) -> Tuned<C> {
    let Layer { heads, kv_heads, sizes: [key, value], mask: Mask { align, left, right }, closures, dropout, .. } =
        layer;
    let [left, right] = [left, right].map(|side| side.map_or("all".into(), |keys| keys.to_string()));
    let prefix = format!(
        "attention-{pass} {} heads={heads}/{kv_heads} size={key}/{value} sees={left},{right} {align:?} \
             closures={closures} dropout={dropout} ",
        T::TYPE
    );
    // Without a mask, the alignment changes no work.
    Tuned::read(device, prefix.replace(&format!("all,all {align:?}"), "all"), str::parse)
}
