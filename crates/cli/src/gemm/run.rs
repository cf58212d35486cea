//! `warploom run gemm`.

use anyhow::{Context, Result, bail, ensure};
use clap::{Args, ValueEnum};
use warploom::lang::ir::Type;
use warploom::prelude::*;

use super::plans::{Ending, Operands, fused};
use super::workload::Dtype;
use crate::Report;
use crate::device::{DeviceOptions, progress};
use crate::files::{HostTensor, TensorPath};

#[derive(Args)]
#[command(
    after_help = "A TENSOR is FILE.npy, FILE.safetensors or FILE.safetensors:NAME. Leading axes of A and B are batches, and broadcast."
)]
pub struct Run {
    /// [M, K]
    #[arg(long, value_name = "TENSOR")]
    a: TensorPath,
    /// [K, N]
    #[arg(long, value_name = "TENSOR")]
    b: TensorPath,
    /// A is [K, M]
    #[arg(long)]
    transpose_a: bool,
    /// B is [N, K], as a PyTorch linear layer's weight is
    #[arg(long)]
    transpose_b: bool,
    /// [N], added first
    #[arg(long, value_name = "TENSOR")]
    bias: Option<TensorPath>,
    /// Applied after the bias
    #[arg(long)]
    activation: Option<ActivationName>,
    /// Added last; it broadcasts to the output
    #[arg(long, value_name = "TENSOR")]
    residual: Option<TensorPath>,
    /// The type that the inputs are converted to [default: A's]
    #[arg(long)]
    dtype: Option<Dtype>,
    /// [M, N]; in an .npy file bf16 widens to float32
    #[arg(long, value_name = "TENSOR")]
    out: TensorPath,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum ActivationName {
    Relu,
    Gelu,
    GeluTanh,
    Silu,
}

impl From<ActivationName> for Activation {
    fn from(name: ActivationName) -> Self {
        match name {
            ActivationName::Relu => Self::Relu,
            ActivationName::Gelu => Self::Gelu,
            ActivationName::GeluTanh => Self::GeluTanh,
            ActivationName::Silu => Self::Silu,
        }
    }
}

/// A tensor as a batch of matrices.
struct Batch<'a> {
    tensor: &'a HostTensor,
    axes: &'a [usize],
    matrix: [usize; 2],
}

impl<'a> Batch<'a> {
    /// Missing axes count as one.
    fn new(tensor: &'a HostTensor) -> Self {
        let (axes, matrix) = tensor.shape.split_at(tensor.shape.len().saturating_sub(2));
        Self { tensor, axes, matrix: [1, 0].map(|from_end| extent(matrix, from_end)) }
    }

    fn upload<T: Float>(&self, stream: &Stream) -> warploom::Result<Tensor<T, 3>> {
        stream.upload(&self.tensor.to_vec(), [count(self.axes), self.matrix[0], self.matrix[1]])
    }

    /// Its matrix that goes with this one of the output's.
    fn matrix_for<'t, T: Float>(
        &self,
        uploaded: &'t Tensor<T, 3>,
        output: &[usize],
        mut index: usize,
    ) -> warploom::Result<TensorView<'t, T, 2>> {
        let (mut own, mut stride) = (0, 1);
        for (from_end, outer) in output.iter().rev().enumerate() {
            let extent = extent(self.axes, from_end);
            (own, stride, index) = (own + index % outer % extent * stride, stride * extent, index / outer);
        }
        uploaded.view().select(0, own)
    }
}

fn extent(shape: &[usize], from_end: usize) -> usize {
    shape.iter().rev().nth(from_end).copied().unwrap_or(1)
}

fn count(shape: &[usize]) -> usize {
    shape.iter().fold(1, |count, &extent| count.saturating_mul(extent))
}

/// The shape that two broadcast to, by NumPy's rule.
fn broadcast(a: &[usize], b: &[usize]) -> Option<Vec<usize>> {
    let join = |from_end| match (extent(a, from_end), extent(b, from_end)) {
        (1, other) | (other, 1) => Some(other),
        (a, b) => (a == b).then_some(a),
    };
    (0..a.len().max(b.len())).rev().map(join).collect()
}

struct Inputs {
    a: HostTensor,
    b: HostTensor,
    bias: Option<HostTensor>,
    residual: Option<HostTensor>,
}

impl Run {
    pub fn run(self, device: &DeviceOptions) -> Result<Report> {
        self.out.check_as_output()?;
        let optional = |path: &Option<TensorPath>, flag| path.as_ref().map(|path| path.read(flag)).transpose();
        let (a, b) = (self.a.read("--a")?, self.b.read("--b")?);
        let inputs =
            Inputs { a, b, bias: optional(&self.bias, "--bias")?, residual: optional(&self.residual, "--residual")? };
        let (shape, k) = self.output_shape(&inputs)?;
        let job = (device, &inputs, &shape[..], k);
        match (self.dtype, inputs.a.ty) {
            (Some(Dtype::Bf16), _) | (None, Type::BF16) => self.compute::<bf16>(job, |gemm| gemm),
            (Some(Dtype::F16), _) | (None, Type::F16) => self.compute::<f16>(job, |gemm| gemm),
            (Some(Dtype::F32), _) | (None, Type::F32) => self.compute::<f32>(job, |gemm| gemm),
            (Some(Dtype::Tf32), _) => self.compute::<f32>(job, Gemm::tf32),
            (Some(Dtype::F64), _) | (None, Type::F64) => self.compute::<f64>(job, |gemm| gemm),
            (Some(Dtype::E4m3), _) | (None, Type::E4M3) => self.compute::<e4m3>(job, |gemm| gemm),
            (Some(Dtype::E5m2), _) | (None, Type::E5M2) => self.compute::<e5m2>(job, |gemm| gemm),
            _ => bail!("--dtype: `run` multiplies floats, and `bench` has i8 too"),
        }
    }

    /// The output's shape, and K.
    fn output_shape(&self, Inputs { a, b, bias, residual }: &Inputs) -> Result<(Vec<usize>, usize)> {
        let sides = |flag, path, tensor: &HostTensor, transposed| {
            ensure!(
                tensor.shape.len() >= 2,
                "{flag} {path} has shape {:?}, and must have two axes or more",
                tensor.shape
            );
            let [rows, columns] = Batch::new(tensor).matrix;
            Ok(if transposed { [columns, rows] } else { [rows, columns] })
        };
        let ([m, k], [depth, n]) =
            (sides("--a", &self.a, a, self.transpose_a)?, sides("--b", &self.b, b, self.transpose_b)?);
        let shapes = format!("--a {} has shape {:?} and --b {} has shape {:?}", self.a, a.shape, self.b, b.shape);
        let hint = if n == k { "; see --transpose-b" } else { "" };
        ensure!(k == depth, "{shapes}, so K is {k} in one and {depth} in the other{hint}");
        let mut shape = broadcast(Batch::new(a).axes, Batch::new(b).axes)
            .with_context(|| format!("{shapes}, whose batch axes do not broadcast"))?;
        shape.extend([m, n]);
        if let (Some(path), Some(HostTensor { shape: own, .. })) = (&self.bias, bias) {
            let fits = extent(own, 0) == n && own.iter().rev().skip(1).all(|&extent| extent == 1);
            ensure!(fits, "--bias {path} has shape {own:?}, and must have [{n}], one value for each column");
        }
        if let (Some(path), Some(HostTensor { shape: own, .. })) = (&self.residual, residual) {
            ensure!(
                broadcast(own, &shape).as_ref() == Some(&shape),
                "--residual {path} has shape {own:?}, and the output has {shape:?}"
            );
        }
        Ok((shape, k))
    }

    fn compute<T: Float + Factor<Sum: Float, Product: Float>>(
        &self,
        (device, inputs, shape, k): (&DeviceOptions, &Inputs, &[usize], usize),
        adjust: fn(Gemm<T>) -> Gemm<T>,
    ) -> Result<Report> {
        let device = device.open()?;
        let stream = &device.stream()?;
        let (axes, [m, n]) = (&shape[..shape.len() - 2], [extent(shape, 1), extent(shape, 0)]);
        let activation = self.activation.map_or(Activation::Identity, Activation::from);
        let ending = Ending { bias: inputs.bias.is_some(), activation, residual: inputs.residual.is_some() };
        let plan = fused(
            adjust(Gemm::new(n, k).transpose_a(self.transpose_a).transpose_b(self.transpose_b)),
            ending,
            &device,
        )?;

        let (a, b, residual) = (Batch::new(&inputs.a), Batch::new(&inputs.b), inputs.residual.as_ref().map(Batch::new));
        let (all_a, all_b) = (a.upload(stream)?, b.upload(stream)?);
        let all_residuals =
            residual.as_ref().map_or_else(|| stream.alloc([1, 0, 0]), |residual| residual.upload(stream))?;
        let bias = inputs.bias.as_ref().map_or(Vec::new(), HostTensor::to_vec);
        let (bias, mut out) = (stream.upload(&bias, [bias.len()])?, stream.alloc([count(axes), m, n])?);

        let batches = if out.is_empty() { 0 } else { count(axes) };
        let bar = progress(batches);
        for index in bar.wrap_iter(0..batches) {
            let residual = match &residual {
                Some(residual) => residual.matrix_for(&all_residuals, axes, index)?.broadcast([m, n])?,
                None => all_residuals.view().select(0, 0)?,
            };
            let (a, b) = (a.matrix_for(&all_a, axes, index)?, b.matrix_for(&all_b, axes, index)?);
            let b = b.broadcast([1, b.shape()[0], b.shape()[1]])?;
            plan.run(
                stream,
                Operands { a, b, bias: bias.view(), residual, scales: None, sizes: None },
                out.view_mut().select(0, index)?,
            )?;
        }
        self.out.write(shape, &stream.download(&out)?)
    }
}
