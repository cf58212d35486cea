//! The start of a GGUF file: its metadata, and the list of its tensors.
//!
//! The crate's reader of whole files refuses version 2, and any file with one tensor of a type that it
//! does not know. So this uses its readers of values.

use std::collections::HashMap;
use std::rc::Rc;

use anyhow::{Context, Result, anyhow, ensure};
use gguf_rs_lib::GGUFError;
use gguf_rs_lib::format::endian::{read_u32, read_u64};
use gguf_rs_lib::format::{GGUF_DEFAULT_ALIGNMENT, GGUFTensorType, GGUFValueType, MetadataValue};
use memmap2::Mmap;

use crate::checkpoint::directory::{Directory, Stored};

pub type Metadata = HashMap<String, MetadataValue>;

struct Entry {
    name: String,
    /// From the fastest axis on.
    extents: Vec<u64>,
    ty: u32,
    offset: u64,
}

fn read_text(bytes: &mut &[u8]) -> Result<String, GGUFError> {
    let text = MetadataValue::read_from(bytes, GGUFValueType::String)?;
    Ok(text.as_str().unwrap_or_default().into())
}

fn read_pair(bytes: &mut &[u8]) -> Result<(String, MetadataValue), GGUFError> {
    let key = read_text(bytes)?;
    let ty = GGUFValueType::from_u32(read_u32(bytes)?)?;
    Ok((key, MetadataValue::read_from(bytes, ty)?))
}

fn read_entry(bytes: &mut &[u8]) -> Result<Entry, GGUFError> {
    let name = read_text(bytes)?;
    let axes = read_u32(bytes)?;
    Ok(Entry {
        name,
        extents: (0..axes)
            .map(|_| read_u64(bytes))
            .collect::<Result<_, _>>()?,
        ty: read_u32(bytes)?,
        offset: read_u64(bytes)?,
    })
}

fn read_lists(bytes: &mut &[u8]) -> Result<(Metadata, Vec<Entry>), GGUFError> {
    let tensors = read_u64(bytes)?;
    let keys = read_u64(bytes)?;
    let metadata = (0..keys).map(|_| read_pair(bytes));
    let metadata = metadata.collect::<Result<_, _>>()?;
    let entries = (0..tensors).map(|_| read_entry(bytes));
    Ok((metadata, entries.collect::<Result<_, _>>()?))
}

impl Entry {
    /// The tensor, in a file whose tensors start at `data`.
    fn locate(self, file: &Rc<Mmap>, data: u64) -> Result<Stored> {
        let Self { name, extents, .. } = self;
        let ty = GGUFTensorType::from_u32(self.ty)
            .map_err(|_| anyhow!("`{name}` is of type {}, which is unknown", self.ty))?;
        let count = (extents.iter()).try_fold(1u64, |count, &extent| count.checked_mul(extent));
        let bytes = count.and_then(|count| ty.checked_calculate_size(count));
        let start = data.saturating_add(self.offset);
        let end = start.saturating_add(bytes.with_context(|| format!("`{name}` is too large"))?);
        ensure!(
            end <= file.len() as u64,
            "it is truncated: `{name}` ends at byte {end}, and the file has {}",
            file.len()
        );
        Ok(Stored {
            name,
            ty: ty.name().into(),
            shape: extents.iter().rev().map(|&it| it as usize).collect(),
            file: file.clone(),
            range: start as usize..end as usize,
        })
    }
}

pub fn read(file: &Rc<Mmap>) -> Result<(Metadata, Directory)> {
    let mut rest = file.strip_prefix(b"GGUF").context("it is no GGUF file")?;
    let damaged = |error| match error {
        GGUFError::Io(_) | GGUFError::UnexpectedEof => anyhow!("its header is truncated"),
        other => anyhow!("its header is damaged: {other}"),
    };
    let version = read_u32(&mut rest).map_err(damaged)?;
    ensure!(
        [2, 3].contains(&version),
        "its version is {version}, and must be 2 or 3, in little-endian"
    );
    let (metadata, entries) = read_lists(&mut rest).map_err(damaged)?;
    let alignment = metadata.get("general.alignment").and_then(|it| it.as_u64());
    let data = ((file.len() - rest.len()) as u64)
        .checked_next_multiple_of(alignment.unwrap_or(GGUF_DEFAULT_ALIGNMENT as u64))
        .context("its header is damaged: the alignment is 0")?;
    let mut directory = Directory::default();
    for entry in entries {
        directory.insert(entry.locate(file, data)?);
    }
    Ok((metadata, directory))
}
