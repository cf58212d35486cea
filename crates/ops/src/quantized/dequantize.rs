//! Packed weights as floats: all of them, or the rows of an embedding.

use std::marker::PhantomData;

use warploom_runtime::lang::{
    Float, In, Integer, Out, Val, block_index, device, device_assert, kernel, overlap_launch,
    set_block, set_grid, shared, sync_block, target, thread_index, unroll,
};
use warploom_runtime::{Device, Result, Stream, TensorView, TensorViewMut, ensure};

use super::{Bytes, PANEL_ROWS, Packed, PackedWeights, Panels};
use crate::operand::VECTOR_BYTES;
use crate::{Launcher, Operand, Operator, Plan};

const NAME: &str = "dequantize";
/// The neighbours along a row that a thread decodes, and the threads across a block's rows.
const VECTOR: u32 = 8;
const ACROSS: u32 = 16;
const THREADS: u32 = PANEL_ROWS * ACROSS;
/// The tile in which a block puts reordered columns back.
const REORDERED_BYTES: u32 = 32 << 10;

/// Decodes [`PackedWeights`] into `T`s, each rounded once. The rows of several matrices count on from
/// one to the next, and `I` is the type of indices of rows.
///
/// ```
/// use warploom_ops::quantized::{Dequantize, Mx, Packed};
/// use warploom_runtime::Device;
///
/// let device = Device::best()?;
/// let stream = device.stream()?;
/// // Two rows of 1.5s, with scales of 1 and of 4.
/// let tensors = [stream.upload(&[0x33; 32], [32])?, stream.upload(&[127, 129], [2])?];
/// let table = Packed::new(Mx::Fp4, 2, 32)?.pack(&device, &stream, &tensors)?;
///
/// let mut row = stream.alloc([1, 32])?;
/// let plan = Dequantize::<f32>::new(&device, table.format());
/// plan.embedding(&stream, &table, &stream.upload(&[1], [1])?, &mut row)?;
/// assert_eq!(stream.download(&row)?, [6.0; 32]);
/// # Ok::<(), warploom_runtime::Error>(())
/// ```
#[derive(Debug)]
pub struct Dequantize<T: Float, I: Integer = u32>(Plan<DequantizeOperator<T, I>>);

impl<T: Float, I: Integer> Dequantize<T, I> {
    /// A plan for a device.
    pub fn new(device: &Device, format: &Packed) -> Self {
        Self(Plan::new(
            device,
            DequantizeOperator(format.clone(), PhantomData),
        ))
    }

    /// Writes all the rows.
    pub fn run<'a>(
        &self,
        stream: &Stream,
        weights: &'a PackedWeights,
        out: impl Into<TensorViewMut<'a, T, 2>>,
    ) -> Result<()> {
        self.launch(stream, weights, None, out.into())
    }

    /// Writes the rows at these indices. One that is out of range is an error at the next
    /// synchronisation.
    pub fn embedding<'a>(
        &self,
        stream: &Stream,
        table: &'a PackedWeights,
        indices: impl Into<TensorView<'a, I>>,
        out: impl Into<TensorViewMut<'a, T, 2>>,
    ) -> Result<()> {
        self.launch(stream, table, Some(indices.into()), out.into())
    }

    fn launch<'a>(
        &self,
        stream: &Stream,
        weights: &'a PackedWeights,
        indices: Option<TensorView<'a, I>>,
        out: TensorViewMut<'a, T, 2>,
    ) -> Result<()> {
        weights.check(NAME, &self.0.operator().0, self.0.device().target())?;
        self.0.run(
            stream,
            Args {
                weights,
                indices,
                out,
            },
        )
    }
}

struct DequantizeOperator<T, I>(Packed, PhantomData<fn(T, I)>);

struct Args<'a, T, I> {
    weights: &'a PackedWeights,
    indices: Option<TensorView<'a, I>>,
    out: TensorViewMut<'a, T, 2>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Class {
    has_indices: bool,
    /// Whether the output's rows are aligned to 16 bytes.
    is_aligned: bool,
}

impl<T: Float, I: Integer> Operator for DequantizeOperator<T, I> {
    type Args<'a> = Args<'a, T, I>;
    type Class = Class;
    type Config = ();

    fn name(&self) -> &'static str {
        NAME
    }

    fn classify(&self, args: &Args<T, I>) -> Result<Class> {
        let [n, k] = self.0.shape();
        let rows = args
            .indices
            .map_or(args.weights.matrices() * n, |indices| indices.len());
        let out = args.out.view();
        ensure!(
            out.shape() == [rows, k],
            NAME,
            "the output has shape {:?}, and must have {:?}",
            out.shape(),
            [rows, k]
        );
        Ok(Class {
            has_indices: args.indices.is_some(),
            is_aligned: crate::gemm::Strided::from(out).has_aligned_rows(16),
        })
    }

    fn candidates(&self, _: &Class, _: &Device) -> Result<Vec<()>> {
        Ok(vec![()])
    }

    fn tensors<'a>(&self, args: &'a mut Args<T, I>) -> Vec<Operand<'a>> {
        vec![args.out.view_mut().into()]
    }

    fn launch(
        &self,
        launcher: &mut Launcher,
        &class: &Class,
        (): &(),
        args: &mut Args<T, I>,
    ) -> Result<()> {
        let tensors = (
            args.weights.bytes(),
            args.weights.order(),
            args.out.view_mut(),
        );
        let (format, is_aligned) = (&self.0, class.is_aligned);
        match args.indices {
            None => launcher.launch(
                class,
                |target| dequantize::trace::<T>(target, format, is_aligned),
                (tensors,),
            ),
            Some(indices) => {
                let trace = |target| dequantize_rows::trace::<T, I>(target, format, is_aligned);
                launcher.launch(class, trace, (tensors, indices))
            }
        }
    }
}

/// The packed bytes, the order of their columns, and the output.
type Tensors<T> = (In<u8, 3>, In<u32>, Out<T, 2>);

#[kernel]
fn dequantize<T: Float>(
    tensors: Tensors<T>,
    #[constant] format: &Packed,
    #[constant] is_aligned: bool,
) {
    write_rows(tensors, format, is_aligned, &|place| place.cast());
}

#[kernel]
fn dequantize_rows<T: Float, I: Integer>(
    tensors: Tensors<T>,
    indices: In<I>,
    #[constant] format: &Packed,
    #[constant] is_aligned: bool,
) {
    write_rows(tensors, format, is_aligned, &|place| {
        indices.load(place).cast()
    });
}

/// `index_of` gives the row of the weights for one of the output. A block takes a tile of that: unless
/// the columns are reordered, a panel's worth of rows, so that it uses all the bytes that it reads.
#[device]
fn write_rows<T: Float>(
    tensors: Tensors<T>,
    format: &Packed,
    is_aligned: bool,
    index_of: &dyn Fn(Val<u32>) -> Val<i64>,
) {
    let (packed, order, out) = tensors;
    let k = format.shape()[1] as u32;
    let panels = format.panels(target());
    let packed = packed.with_extent(2, panels.bytes()).with_aligned_rows(16);
    let out = if is_aligned {
        out.with_aligned_rows(16)
    } else {
        out
    };
    let size = size_of::<T>() as u32;
    let is_reordered = panels.encoding.has_group_indices;
    let width = match is_reordered {
        true => k.min(REORDERED_BYTES / size),
        false => ACROSS * VECTOR,
    };
    let height = (THREADS * VECTOR).div_ceil(width).min(PANEL_ROWS);
    let [rows, _] = out.shape();
    let across = k.div_ceil(width);
    set_block([THREADS]);
    set_grid([rows.div_ceil(height) * across]);
    let top = block_index() / across * height;
    let left = block_index() % across * width;
    // Each thread's stores would have gaps between them otherwise.
    let is_staged = is_reordered || !is_aligned || size * VECTOR > VECTOR_BYTES;
    let tile = is_staged.then(|| shared::<T, 2>([height, width]));

    // SAFETY: no thread has touched global memory yet.
    unsafe { overlap_launch() };
    // Any of a row's reordered columns may belong to the tile.
    let (first, vectors) = match is_reordered {
        true => (Val::from(0), k / VECTOR),
        false => (left, ACROSS),
    };
    for index in (thread_index()..height * vectors).step_by(THREADS) {
        let row = index / vectors;
        let column = first + index % vectors * VECTOR;
        if top + row < rows && column < k {
            let values = decode_row::<T>(format, &panels, &packed, index_of(top + row), column);
            match &tile {
                None => out.store_clipped((top + row, column), &values),
                Some(tile) if is_reordered => {
                    for (to, value) in
                        unroll(order.load_padded(column, VECTOR).into_iter().zip(values))
                    {
                        tile.store_clipped((row, to - left), &[value]);
                    }
                }
                Some(tile) => tile.store_clipped((row, column - left), &values),
            }
        }
    }
    if let Some(tile) = &tile {
        sync_block();
        let vector = if is_aligned { VECTOR_BYTES / size } else { 1 };
        for index in (thread_index() * vector..height * width).step_by(THREADS * vector) {
            let (row, column) = (index / width, index % width);
            if top + row < rows && left + column < k {
                out.store_clipped(
                    (top + row, left + column),
                    &tile.load_padded((row, column), vector),
                );
            }
        }
    }
}

/// The weights of a row among those of all the matrices, from a column on.
#[device]
fn decode_row<T: Float>(
    format: &Packed,
    panels: &Panels,
    packed: &In<u8, 3>,
    index: Val<i64>,
    column: Val<u32>,
) -> Vec<Val<T>> {
    let n = format.shape()[0] as u32;
    let count = packed.shape()[0].cast::<i64>() * i64::from(n);
    device_assert!(
        index >= 0 && index < count,
        "row {} is not among the table's {}",
        index,
        count
    );
    let index = index.min(count - 1).max(0).cast::<u32>();
    let (matrix, row) = (index / n, index % n);
    let panel = packed.transform(|layout| layout.freeze(0, matrix).freeze(0, row / PANEL_ROWS));
    decode_vector::<T>(format, panels, &panel, [row % PANEL_ROWS, column])
}

/// The weights of a panel's row, from a column on.
fn decode_vector<T: Float>(
    format: &Packed,
    panels: &Panels,
    panel: &In<u8>,
    [row, column]: [Val<u32>; 2],
) -> Vec<Val<T>> {
    let encoding = panels.encoding;
    let record = panels.record_at(row, column / encoding.block) + panels.records_start();
    let group = format.scheme().group(
        &Bytes::of_view(panel.clone(), record),
        &Bytes::of_view(panel.clone(), panels.row_at(row)),
        column % encoding.block / encoding.group,
    );

    let unit = column / panels.unit() * panels.code_bytes(1);
    // Two neighbours are in one thread's word.
    let pair = |offset: u32| {
        let [thread, register] = panels
            .distribution()
            .holder_of([row, column % panels.unit() + offset]);
        let position = panels.position(register);
        let mut codes = [Val::from(0); 2];
        for plane in panels.planes() {
            let [word, _] = panels.place(plane, position);
            let word = panel
                .load_vector::<4>(unit + 4 * panels.word_at(plane, thread, word))
                .to_word();
            for (next, code) in (0u32..).zip(&mut codes) {
                let [_, shift] = panels.place(plane, position + next);
                *code = *code | (word >> shift & ((1 << plane.bits) - 1)) << plane.first;
            }
        }
        codes.map(|code| encoding.codes.decode(code, group))
    };
    (0..VECTOR).step_by(2).flat_map(pair).collect()
}
