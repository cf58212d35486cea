//! The tensors of files that are mapped into memory.

use std::borrow::Cow;
use std::cell::Cell;
use std::collections::BTreeMap;
use std::fs::File;
use std::ops::Range;
use std::path::Path;
use std::rc::Rc;

use anyhow::{Context, Result, bail, ensure};
use memmap2::Mmap;
use rayon::prelude::*;
use warploom::prelude::{bf16, f16};

/// Tensors that no result depends on: RoPE's frequencies, which follow from the configuration, and
/// the scales of activations and of a cache, which stay in 16 bits here.
const UNUSED: [&str; 6] = [
    ".inv_freq",
    ".input_scale",
    ".k_scale",
    ".v_scale",
    ".kv_scale",
    ".weight_shape",
];

pub(super) fn map(path: &Path) -> Result<Rc<Mmap>> {
    // SAFETY: a checkpoint's files must not change while it lives.
    Ok(Rc::new(unsafe { Mmap::map(&File::open(path)?) }?))
}

/// A tensor of a file.
pub(super) struct Stored {
    pub name: String,
    /// As the file's format names it.
    pub ty: String,
    /// With the fastest axis last.
    pub shape: Vec<usize>,
    pub file: Rc<Mmap>,
    pub range: Range<usize>,
}

impl Stored {
    pub fn bytes(&self) -> &[u8] {
        &self.file[self.range.clone()]
    }

    pub fn check_shape(&self, shape: &[usize]) -> Result<&Self> {
        ensure!(
            self.shape == shape,
            "`{}` has shape {:?}, and the model needs {shape:?}",
            self.name,
            self.shape
        );
        Ok(self)
    }

    /// Some of its bytes as those of `bf16`s.
    pub fn as_bf16<'a>(&self, bytes: &'a [u8]) -> Result<Cow<'a, [u8]>> {
        let rounded = |value: f32| bf16::from_f32(value).to_le_bytes();
        let values: Vec<_> = match &*self.ty {
            "BF16" => return Ok(bytes.into()),
            "F16" => (bytes.as_chunks().0.par_iter())
                .map(|&half| rounded(f16::from_le_bytes(half).to_f32()))
                .collect(),
            "F32" => (bytes.as_chunks().0.par_iter())
                .map(|&word| rounded(f32::from_le_bytes(word)))
                .collect(),
            other => bail!("`{}` is of type {other}, which is not supported", self.name),
        };
        Ok(values.into_flattened().into())
    }

    pub fn vector(&self, len: usize) -> Result<Vec<bf16>> {
        let bytes = self.check_shape(&[len])?.as_bf16(self.bytes())?;
        Ok(bytemuck::pod_collect_to_vec(&bytes))
    }
}

/// Tensors by their names, with whether each has been asked for.
#[derive(Default)]
pub(super) struct Directory(BTreeMap<String, (Stored, Cell<bool>)>);

impl Directory {
    pub fn insert(&mut self, tensor: Stored) {
        self.0.insert(tensor.name.clone(), (tensor, false.into()));
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn has(&self, name: &str) -> bool {
        self.0.contains_key(name)
    }

    pub fn find(&self, name: &str) -> Option<&Stored> {
        let (tensor, is_read) = self.0.get(name)?;
        is_read.set(true);
        Some(tensor)
    }

    pub fn get(&self, name: &str) -> Result<&Stored> {
        self.find(name)
            .with_context(|| format!("the weights have no `{name}`"))
    }

    /// See [`Tensors::unread`](super::Tensors::unread).
    pub fn unread(&self) -> Option<&str> {
        // AutoGPTQ gives every layer a bias, of zeros if the model has none.
        let is_idle = |tensor: &Stored| {
            UNUSED.iter().any(|end| tensor.name.ends_with(end))
                || tensor.name.ends_with(".bias") && tensor.bytes().iter().all(|&byte| byte == 0)
        };
        let mut tensors = self.0.values();
        let (tensor, _) = tensors.find(|(tensor, is_read)| !is_read.get() && !is_idle(tensor))?;
        Some(&tensor.name)
    }
}
