//! `warploom run` of softmax, the norms and the reductions.

use anyhow::{Context, Result, ensure};
use clap::{Args, ValueEnum};
use warploom::ops::norm::{Extras, Norm};
use warploom::ops::reduce::{self, IgnoreNan, Reduction};
use warploom::ops::{InPlace, Real, softmax};
use warploom::prelude::{Device, Element, Stream, Tensor};

use super::{Dtype, with_type};
use crate::Report;
use crate::device::DeviceOptions;
use crate::files::{HostTensor, TensorPath};

/// Tensors of any rank get this one, by ones in front.
const RANK: usize = 8;

#[derive(Args)]
struct Files {
    /// The input: FILE.npy, FILE.safetensors or FILE.safetensors:NAME
    #[arg(long, value_name = "TENSOR")]
    x: TensorPath,
    /// The type that the inputs are converted to [default: that of --x]
    #[arg(long)]
    dtype: Option<Dtype>,
    /// The output; in an .npy file bf16 widens to float32
    #[arg(long, value_name = "TENSOR")]
    out: TensorPath,
}

#[derive(Args)]
pub struct Softmax {
    #[command(flatten)]
    files: Files,
    /// The axis that sums to one
    #[arg(long, default_value_t = -1, allow_negative_numbers = true)]
    axis: isize,
    /// Give the logarithm
    #[arg(long)]
    log: bool,
}

#[derive(Args)]
pub struct Normalize {
    #[command(flatten)]
    files: Files,
    /// One factor for each place along the last axis
    #[arg(long, value_name = "TENSOR")]
    weight: Option<TensorPath>,
    /// Added after the weight
    #[arg(long, value_name = "TENSOR")]
    bias: Option<TensorPath>,
    /// Added to the variance
    #[arg(long, default_value_t = 1e-5, allow_negative_numbers = true)]
    eps: f64,
}

#[derive(Args)]
pub struct Reduce {
    #[command(flatten)]
    files: Files,
    /// The reduction
    #[arg(long)]
    kind: Kind,
    /// The axes to reduce, separated by commas
    #[arg(long, required = true, value_delimiter = ',', allow_hyphen_values = true)]
    axes: Vec<isize>,
    /// Leave NaN out
    #[arg(long)]
    ignore_nan: bool,
    /// For the variance: 0 for a population, as in NumPy, or 1 for a sample, as in PyTorch
    #[arg(long, default_value_t = 0)]
    correction: u32,
}

#[derive(Clone, Copy, ValueEnum)]
enum Kind {
    Sum,
    #[value(alias = "prod")]
    Product,
    Mean,
    #[value(alias = "var")]
    Variance,
    Min,
    Max,
    #[value(alias = "absmax")]
    AbsMax,
    L1,
    L2,
    Argmin,
    Argmax,
}

fn padded(shape: &[usize]) -> [usize; RANK] {
    std::array::from_fn(|axis| (axis + shape.len()).checked_sub(RANK).map_or(1, |own| shape[own]))
}

/// An input, and where to work on it.
struct Job {
    x: HostTensor,
    dtype: Dtype,
    device: Device,
    stream: Stream,
}

impl Files {
    fn open(&self, device: &DeviceOptions) -> Result<Job> {
        self.out.check_as_output()?;
        let x = self.x.read("--x")?;
        ensure!(x.shape.len() <= RANK, "--x {} has {} axes, and the limit is {RANK}", self.x, x.shape.len());
        let dtype = Dtype::or_of_x(self.dtype, &self.x, &x)?;
        let device = device.open()?;
        Ok(Job { x, dtype, stream: device.stream()?, device })
    }
}

impl Job {
    fn upload<T: Real>(&self) -> warploom::Result<Tensor<T, RANK>> {
        self.stream.upload(&self.x.to_vec(), padded(&self.x.shape))
    }

    /// An axis of the input, counted from its end, which is the same in the padded shape.
    fn axis(&self, flag: &str, axis: isize) -> Result<isize> {
        let rank = self.x.shape.len() as isize;
        ensure!(
            (-rank..rank).contains(&axis),
            "{flag}: there is no axis {axis} in a tensor of shape {:?}",
            self.x.shape
        );
        Ok(if axis < 0 { axis } else { axis - rank })
    }
}

impl Softmax {
    pub fn run(self, device: &DeviceOptions) -> Result<Report> {
        let job = self.files.open(device)?;
        let axis = job.axis("--axis", self.axis)?;
        with_type!(job.dtype, T => {
            let (plan, mut x) = (if self.log { softmax::Softmax::<T>::log } else { softmax::Softmax::new }(&job.device), job.upload::<T>()?);
            plan.run(&job.stream, InPlace, axis, &mut x)?;
            self.files.out.write(&job.x.shape, &job.stream.download(&x)?)
        })
    }
}

impl Normalize {
    pub fn run(self, norm: Norm, device: &DeviceOptions) -> Result<Report> {
        let job = self.files.open(device)?;
        let width =
            *job.x.shape.last().with_context(|| format!("--x {} is a scalar, and must have an axis", self.files.x))?;
        let read = |flag, path: &TensorPath| {
            let tensor = path.read(flag)?;
            ensure!(tensor.shape == [width], "{flag} {path} has shape {:?}, and must have [{width}]", tensor.shape);
            Ok(tensor)
        };
        let [weight, bias] = [("--weight", &self.weight), ("--bias", &self.bias)]
            .map(|(flag, path)| path.as_ref().map(|path| read(flag, path)).transpose());
        with_type!(job.dtype, T => {
            let [weight, bias] = [weight?, bias?].map(|given| given.map(|given| job.stream.upload(&given.to_vec::<T>(), [width])).transpose());
            let (weight, bias, mut x) = (weight?, bias?, job.upload::<T>()?);
            let extras = bias.iter().fold(weight.iter().fold(Extras::new(), Extras::weight), Extras::bias);
            norm.eps(self.eps).build::<T, T>(&job.device)?.run(&job.stream, InPlace, extras, &mut x)?;
            self.files.out.write(&job.x.shape, &job.stream.download(&x)?)
        })
    }
}

impl Reduce {
    pub fn run(self, device: &DeviceOptions) -> Result<Report> {
        let job = &self.files.open(device)?;
        with_type!(job.dtype, T => match self.kind {
            Kind::Sum => self.reduce::<T, T>(job, reduce::Sum),
            Kind::Product => self.reduce::<T, T>(job, reduce::Product),
            Kind::Mean => self.reduce::<T, T>(job, reduce::Mean),
            Kind::Variance => self.reduce::<T, T>(job, reduce::Variance { correction: self.correction }),
            Kind::Min => self.reduce::<T, T>(job, reduce::Min),
            Kind::Max => self.reduce::<T, T>(job, reduce::Max),
            Kind::AbsMax => self.reduce::<T, T>(job, reduce::AbsMax),
            Kind::L1 => self.reduce::<T, T>(job, reduce::L1),
            Kind::L2 => self.reduce::<T, T>(job, reduce::L2),
            Kind::Argmin => self.reduce::<T, i64>(job, reduce::ArgMin),
            Kind::Argmax => self.reduce::<T, i64>(job, reduce::ArgMax),
        })
    }

    fn reduce<T: Real, O: Element>(&self, job: &Job, reduction: impl Reduction<T, O>) -> Result<Report> {
        let (axes, shape) =
            (self.axes.iter().map(|&axis| job.axis("--axes", axis)).collect::<Result<Vec<_>>>()?, &job.x.shape);
        let is_kept = |axis: &usize| !axes.contains(&(*axis as isize - shape.len() as isize));
        let kept: Vec<_> = (0..shape.len()).filter(is_kept).map(|axis| shape[axis]).collect();
        ensure!(kept.len() + axes.len() == shape.len(), "--axes {:?} names an axis twice", self.axes);
        let with_ones: Vec<_> = (0..shape.len()).map(|axis| if is_kept(&axis) { shape[axis] } else { 1 }).collect();
        let plan = if self.ignore_nan {
            reduce::Reduce::new(&job.device, IgnoreNan(reduction))
        } else {
            reduce::Reduce::new(&job.device, reduction)
        };
        let mut out = job.stream.alloc::<O, RANK>(padded(&with_ones))?;
        plan.run(&job.stream, &job.upload::<T>()?, &axes, &mut out).with_context(|| format!("--x {}", self.files.x))?;
        self.files.out.write(&kept, &job.stream.download(&out)?)
    }
}
