//! What the tuning file has for a layer.

use std::collections::BTreeMap;
use std::str::FromStr;

use warploom_runtime::lang::Half;
use warploom_runtime::{Device, Error, Result};

use super::batch::Form;
use super::problem::Layer;
use super::{Mask, Sizes};
use crate::tuning::TuningFile;

/// A problem is a layer, a form of batch, and sizes that round up to the same powers of two.
pub(super) struct Tuned<C> {
    /// What the names of its problems start with.
    prefix: String,
    configs: BTreeMap<String, C>,
}

fn suffix(Sizes { sequences, queries, keys }: Sizes, form: Form) -> String {
    let [sequences, queries, keys] = [sequences, queries, keys].map(usize::next_power_of_two);
    let flags =
        [(form.packed_queries, " packed"), (form.is_narrow, " fp8-cache"), (!form.aligned_inputs, " unaligned")];
    let name = format!("sequences={sequences} queries={queries} keys={keys} page={}", form.page.unwrap_or(0));
    flags.into_iter().filter(|flag| flag.0).fold(name, |name, flag| name + flag.1)
}

impl<C: Copy + ToString + FromStr<Err = Error>> Tuned<C> {
    pub(super) fn read<T: Half>(device: &Device, pass: &str, layer: &Layer) -> Self {
        let Layer {
            heads, kv_heads, sizes: [key, value], mask: Mask { align, left, right }, closures, dropout, ..
        } = layer;
        let [left, right] = [left, right].map(|side| side.map_or("all".into(), |keys| keys.to_string()));
        let prefix = format!(
            "attention-{pass} {} heads={heads}/{kv_heads} size={key}/{value} sees={left},{right} {align:?} \
             closures={closures} dropout={dropout} ",
            T::TYPE
        );
        // Without a mask, the alignment changes no work.
        let prefix = prefix.replace(&format!("all,all {align:?}"), "all");
        Self { configs: TuningFile::default().configs(device, &prefix, str::parse), prefix }
    }

    pub(super) fn name(&self, sizes: Sizes, form: Form) -> String {
        self.prefix.clone() + &suffix(sizes, form)
    }

    pub(super) fn get(&self, sizes: Sizes, form: Form) -> Option<C> {
        (!self.configs.is_empty()).then(|| self.configs.get(&suffix(sizes, form)).copied())?
    }

    pub(super) fn all(&self) -> impl Iterator<Item = C> {
        self.configs.values().copied()
    }

    /// Keeps a configuration, here and in the file.
    pub(super) fn save(&mut self, device: &Device, sizes: Sizes, form: Form, config: C) -> Result<()> {
        self.configs.insert(suffix(sizes, form), config);
        TuningFile::default().save(device, &self.name(sizes, form), &config.to_string())
    }
}
