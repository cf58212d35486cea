//! Packing: from a format's own tensors to [panels](super::panels).

use warploom_runtime::lang::{
    In, Out, Tile, Val, block_index, block_size, device, kernel, set_grid, target, thread_index,
    unroll, wave_index,
};
use warploom_runtime::{Device, Result, Stream, Tensor, TensorView, ensure};

use super::{Bytes, NAME, PANEL_ROWS, Packed, Panels, Scheme, Stored};

/// The most tensors that a scheme has.
const MAX_TENSORS: usize = 6;

/// A format's tensors, and how they hold its rows.
#[derive(Clone, Copy)]
pub(super) enum Source<'a> {
    InOrder(&'a [TensorView<'a, u8>]),
    /// A row of the first half and a row of the second, in turn.
    Interleaved(&'a [TensorView<'a, u8>]),
    /// Each half has tensors of its own.
    Halves([&'a [TensorView<'a, u8>]; 2]),
}

/// The packed bytes, and the order of their columns.
pub(super) fn run(
    whole: &Packed,
    device: &Device,
    stream: &Stream,
    source: Source,
) -> Result<(Tensor<u8, 3>, Tensor<u32>)> {
    let is_interleaved = matches!(source, Source::Interleaved(_));
    let unit = 2 * PANEL_ROWS as usize;
    ensure!(
        matches!(source, Source::InOrder(_)) || whole.shape()[0].is_multiple_of(unit),
        NAME,
        "with a gate, N must be a multiple of {unit}, and the format is {whole}"
    );
    ensure!(
        !is_interleaved || !whole.encoding().shares_records,
        NAME,
        "neighbouring rows of {} share their scales, so they cannot be taken apart",
        whole.name()
    );
    let (format, parts) = match &source {
        Source::InOrder(tensors) | Source::Interleaved(tensors) => {
            (&whole.clone(), std::slice::from_ref(tensors))
        }
        Source::Halves(halves) => (&whole.half()?, &halves[..]),
    };
    let inspect = |tensors: &[TensorView<u8>]| -> Result<_> {
        let matrices = count_matrices(format, tensors)?;
        Ok(match format.encoding().has_group_indices {
            true => (
                matrices,
                columns_by_group(format, &stream.download(tensors[tensors.len() - 1])?)?,
            ),
            false => (matrices, Vec::new()),
        })
    };
    let (matrices, order) = inspect(parts[0])?;
    for up in &parts[1..] {
        let (count, own_order) = inspect(up)?;
        ensure!(
            count == matrices,
            NAME,
            "the gate has {matrices} matrices, and the up projection has {count}"
        );
        ensure!(
            own_order == order,
            NAME,
            "with act-order the gate and the up projection must have the same groups' indices"
        );
    }
    let order = stream.upload(&order, [order.len()])?;

    let [panels, bytes] = whole.packed_shape(device.target());
    let mut packed = stream.zeros([matrices, panels, bytes])?;
    let kernel = pack_weights::compile(device, format, is_interleaved)?;
    for (index, tensors) in parts.iter().enumerate() {
        let mut stored = [tensors[0].slice(0, ..0)?.reshape([matrices, 0])?; MAX_TENSORS];
        for (stored, tensor) in stored.iter_mut().zip(*tensors) {
            *stored = tensor.reshape([matrices, tensor.len() / matrices])?;
        }
        let own = panels / parts.len();
        kernel.launch(
            stream,
            stored,
            &order,
            packed.view_mut().slice(1, index * own..(index + 1) * own)?,
        )?;
    }
    Ok((packed, order))
}

/// Checks the tensors' sizes.
fn count_matrices(format: &Packed, tensors: &[TensorView<u8>]) -> Result<usize> {
    let wanted = format.tensors();
    let names = Vec::from_iter(wanted.iter().map(|(name, _)| *name)).join(", ");
    ensure!(
        tensors.len() == wanted.len() && (1..=MAX_TENSORS).contains(&wanted.len()),
        NAME,
        "{} takes {} tensors ({names}), and {} were given",
        format.name(),
        wanted.len(),
        tensors.len()
    );
    let matrices = (tensors[0].len() / wanted[0].1.max(1)).max(1);
    for (tensor, (name, bytes)) in tensors.iter().zip(wanted) {
        let count = if matrices > 1 {
            format!("{matrices} matrices of ")
        } else {
            String::new()
        };
        ensure!(
            tensor.len() == matrices * bytes,
            NAME,
            "`{name}` has {} bytes, and for {count}{format} it must have {}",
            tensor.len(),
            matrices * bytes
        );
    }
    ensure!(
        matrices == 1 || !format.encoding().has_group_indices,
        NAME,
        "with act-order each matrix has its own order of columns, so {matrices} cannot be packed together"
    );
    Ok(matrices)
}

/// The columns, sorted by the groups that these `i32`s name.
fn columns_by_group(format: &Packed, indices: &[u8]) -> Result<Vec<u32>> {
    let size = format.encoding().group;
    let groups = Vec::from_iter(
        indices
            .as_chunks()
            .0
            .iter()
            .map(|&index| i32::from_le_bytes(index)),
    );
    let mut columns = Vec::from_iter(0..groups.len() as u32);
    columns.sort_by_key(|&column| groups[column as usize]);
    for (place, &column) in (0u32..).zip(&columns) {
        let group = groups[column as usize];
        ensure!(
            group == (place / size) as i32,
            NAME,
            "the groups' indices must give each group {size} columns in turn, and column {column} is in group {group}"
        );
    }
    Ok(columns)
}

/// A block packs one panel. Rows and columns past the matrix stay zeros.
#[kernel]
fn pack_weights(
    tensors: [In<u8, 2>; MAX_TENSORS],
    order: In<u32>,
    packed: Out<u8, 3>,
    #[constant] format: &Packed,
    #[constant] is_interleaved: bool,
) {
    let [matrices, panel_count, _] = packed.shape();
    set_grid([matrices * panel_count]);
    let [matrix, panel] = [block_index() / panel_count, block_index() % panel_count];
    let of_matrix = |tensor: &In<u8, 2>| Bytes::of_view(tensor.row(matrix), 0.into());
    let packer = Packer {
        scheme: format.scheme(),
        panels: format.panels(target()),
        stored: Stored {
            shape: format.shape().map(|side| side as u32),
            tensors: tensors[..format.tensors().len()]
                .iter()
                .map(of_matrix)
                .collect(),
        },
        is_interleaved,
        first_row: panel * PANEL_ROWS,
        out: packed
            .with_aligned_rows(16)
            .transform(|layout| layout.freeze(0, matrix).freeze(0, panel)),
    };
    packer.codes(&order);
    packer.records();
    packer.rows();
}

struct Packer<'a> {
    scheme: &'a dyn Scheme,
    panels: Panels,
    stored: Stored<'a>,
    is_interleaved: bool,
    first_row: Val<u32>,
    out: Out<u8>,
}

impl Packer<'_> {
    /// Which of the stored rows a packed one is.
    fn stored_row(&self, row: Val<u32>) -> Val<u32> {
        let half = self.stored.shape[0] / 2;
        if self.is_interleaved {
            row % half * 2 + row / half
        } else {
            row
        }
    }

    /// Each wave takes a unit at a time.
    #[device]
    fn codes(&self, order: &In<u32>) {
        let Self { panels, stored, .. } = self;
        let [n, k] = stored.shape;
        let wave = target().wave_size();
        for unit in (wave_index()..k.div_ceil(panels.unit())).step_by(block_size() / wave) {
            let codes = Tile::from_fn(&panels.distribution(), |[row, column]| {
                let [row, column] = [self.first_row + row, unit * panels.unit() + column];
                let source = match panels.encoding.has_group_indices {
                    true => order.load(column.min(k - 1)),
                    false => column.min(k - 1),
                };
                let code = self
                    .scheme
                    .code(stored, self.stored_row(row.min(n - 1)), source);
                (row.lt(n) & column.lt(k)).select(code, 0)
            });
            let places = panels.words_of(thread_index() % wave);
            for (place, word) in unroll(places.into_iter().zip(self.words(codes.values()))) {
                let bytes = [0, 8, 16, 24].map(|shift: u32| (word >> shift).cast::<u8>());
                self.out
                    .store_clipped(unit * panels.code_bytes(1) + 4 * place, &bytes);
            }
        }
    }

    /// A thread's words, from the code of each of its registers.
    fn words(&self, codes: &[Val<u32>]) -> Vec<Val<u32>> {
        let mut words = vec![Val::from(0); self.panels.encoding.codes.bits() as usize];
        for plane in self.panels.planes() {
            for (register, &code) in (0u32..).zip(codes) {
                let [word, shift] = self
                    .panels
                    .place(plane, self.panels.position(register.into()));
                let word = &mut words[(plane.first + word.constant().unwrap_or_default()) as usize];
                *word = *word | (code >> plane.first & ((1 << plane.bits) - 1)) << shift;
            }
        }
        words
    }

    #[device]
    fn records(&self) {
        let Self { panels, stored, .. } = self;
        let encoding = panels.encoding;
        let rows = if encoding.shares_records {
            1
        } else {
            PANEL_ROWS
        };
        let blocks = stored.shape[1].div_ceil(encoding.block);
        for index in (thread_index()..rows * blocks).step_by(block_size()) {
            let [block, row] = [index / rows, index % rows];
            if self.first_row + row < stored.shape[0] {
                let byte = |byte| {
                    self.scheme
                        .record_byte(stored, self.stored_row(self.first_row + row), block, byte)
                        .cast()
                };
                let record = Vec::from_iter((0..encoding.record_bytes).map(byte));
                self.out.store_clipped(
                    panels.record_at(row, block) + panels.records_start(),
                    &record,
                );
            }
        }
    }

    #[device]
    fn rows(&self) {
        let row = self.first_row + thread_index();
        if thread_index() < PANEL_ROWS && row < self.stored.shape[0] {
            let byte = |byte| {
                self.scheme
                    .row_byte(&self.stored, self.stored_row(row), byte)
                    .cast()
            };
            let bytes = Vec::from_iter((0..self.panels.encoding.row_bytes).map(byte));
            self.out
                .store_clipped(self.panels.row_at(thread_index()), &bytes);
        }
    }
}
