//! `warploom run conv`.

use anyhow::{Result, ensure};
use clap::Args;
use warploom::ops::conv::{Conv, Pass, Shape};
use warploom::prelude::{Activation, Factor, Float, PerColumn, Tile};

use super::{Movement, count, fixed, with_rank};
use crate::Report;
use crate::device::DeviceOptions;
use crate::files::{HostTensor, TensorPath};
use crate::gemm::ActivationName;
use crate::rows::{Dtype, with_type};

#[derive(Args)]
#[command(after_help = super::HELP)]
pub struct Run {
    /// [batch, channels, one to three spatial axes]
    #[arg(long, value_name = "TENSOR")]
    x: TensorPath,
    /// [filters, channels / groups, taps along each axis]
    #[arg(long, value_name = "TENSOR")]
    weight: TensorPath,
    /// [filters]
    #[arg(long, value_name = "TENSOR")]
    bias: Option<TensorPath>,
    /// Applied after the bias
    #[arg(long)]
    activation: Option<ActivationName>,
    #[command(flatten)]
    movement: Movement,
    /// The parts into which the channels and the filters are split
    #[arg(long, default_value_t = 1)]
    groups: usize,
    /// The type that the inputs are converted to [default: x's]
    #[arg(long)]
    dtype: Option<Dtype>,
    /// In an .npy file bf16 widens to float32
    #[arg(long, value_name = "TENSOR")]
    out: TensorPath,
}

impl Run {
    pub fn run(self, device: &DeviceOptions) -> Result<Report> {
        self.out.check_as_output()?;
        let (x, w) = (self.x.read("--x")?, self.weight.read("--weight")?);
        let bias = self.bias.as_ref().map(|path| path.read("--bias")).transpose()?;
        let (batch, image, in_channels) = self.movement.split("--x", &self.x, &x)?;
        let (out_channels, filter, _) = self.movement.split("--weight", &self.weight, &w)?;
        let given =
            format!("--x {} has shape {:?} and --weight {} has shape {:?}", self.x, x.shape, self.weight, w.shape);
        ensure!(filter.len() == image.len(), "{given}, and they must have as many axes");
        let shape = Shape {
            groups: self.groups,
            channels: self.movement.channels(),
            ..Shape::new(in_channels, out_channels, image, self.movement.sliding(filter, &[1]))
        };
        let [_, wanted, output] = shape.tensors(Pass::Forward, batch)?;
        ensure!(w.shape == wanted, "{given}, and with --groups {} the weight must have {wanted:?}", self.groups);
        if let (Some(path), Some(HostTensor { shape, .. })) = (&self.bias, &bias) {
            ensure!(shape[..] == [out_channels], "--bias {path} has shape {shape:?}, and must have [{out_channels}]");
        }
        let dtype = Dtype::or_of_x(self.dtype, &self.x, &x)?;
        with_type!(dtype, T => self.compute::<T>(device, shape, [&x, &w], bias.as_ref(), &output))
    }

    fn compute<T: Factor<Sum: Float> + Float>(
        &self,
        device: &DeviceOptions,
        shape: Shape,
        [x, w]: [&HostTensor; 2],
        bias: Option<&HostTensor>,
        output: &[usize],
    ) -> Result<Report> {
        let device = device.open()?;
        let stream = &device.stream()?;
        let bias = bias.map_or_else(|| vec![T::nearest(-0.0); shape.out_channels], HostTensor::to_vec);
        let activation = self.activation.map_or(Activation::Identity, Activation::from);
        let epilogue = move |acc: Tile<T::Sum>, bias: PerColumn<T>| {
            (acc + bias.load().cast::<T::Sum>()).map(|sum| activation.of(sum)).cast::<T>()
        };
        let plan = Conv::<T>::new(shape).epilogue(epilogue).build(&device)?;
        let (bias, mut out) = (stream.upload(&bias, [bias.len()])?, stream.alloc([count(output)])?);
        with_rank!(output.len(), R => {
            let [x, w] = [x, w].map(|tensor| stream.upload(&tensor.to_vec(), fixed::<R>(&tensor.shape)));
            plan.run(stream, &x?, &w?, &bias, out.view_mut().reshape(fixed(output))?)?;
        });
        self.out.write(output, &stream.download(&out)?)
    }
}
