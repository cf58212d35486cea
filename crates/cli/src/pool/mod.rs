//! The commands of pooling.

mod bench;

use anyhow::{Result, bail};
pub use bench::{Flags, Workload};
use clap::{Args, ValueEnum};
use serde::Deserialize;
use warploom::ops::Real;
use warploom::ops::pool::{Kind, Pool};

use crate::Report;
use crate::conv::{Movement, count, fixed, with_rank};
use crate::device::DeviceOptions;
use crate::files::{HostTensor, TensorPath};
use crate::rows::{Dtype, with_type};

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum, Deserialize)]
#[serde(rename_all = "lowercase")]
enum KindName {
    /// The greatest, or NaN if there is one
    Max,
    /// The mean, with the padding counted as zeros
    Avg,
}

impl From<KindName> for Kind {
    fn from(name: KindName) -> Self {
        if name == KindName::Max { Self::Max } else { Self::Average }
    }
}

#[derive(Args)]
#[command(after_help = crate::conv::HELP)]
pub struct Run {
    /// [batch, channels, one to three spatial axes]
    #[arg(long, value_name = "TENSOR")]
    x: TensorPath,
    /// What is made of a window
    #[arg(long)]
    kind: KindName,
    /// The taps along each axis
    #[arg(long, value_name = "LIST", value_delimiter = ',', required = true)]
    window: Vec<usize>,
    #[command(flatten)]
    movement: Movement,
    /// A maximum passes over NaN
    #[arg(long)]
    ignore_nan: bool,
    /// The type that the input is converted to [default: its own]
    #[arg(long)]
    dtype: Option<Dtype>,
    /// In an .npy file bf16 widens to float32
    #[arg(long, value_name = "TENSOR")]
    out: TensorPath,
}

impl Run {
    pub fn run(self, device: &DeviceOptions) -> Result<Report> {
        self.out.check_as_output()?;
        let x = self.x.read("--x")?;
        self.movement.split("--x", &self.x, &x)?;
        let kind = match (self.kind, self.ignore_nan) {
            (KindName::Max, true) => Kind::MaxIgnoringNan,
            (KindName::Avg, true) => bail!("--ignore-nan is for --kind max"),
            (name, false) => name.into(),
        };
        let dtype = Dtype::or_of_x(self.dtype, &self.x, &x)?;
        with_type!(dtype, T => self.compute::<T>(device, kind, &x))
    }

    fn compute<T: Real>(&self, device: &DeviceOptions, kind: Kind, x: &HostTensor) -> Result<Report> {
        let device = device.open()?;
        let (stream, sliding) = (&device.stream()?, self.movement.sliding(&self.window, &self.window));
        let plan = Pool::<T>::new(&device, kind, sliding).channels(self.movement.channels());
        let output = plan.output_shape(&x.shape)?;
        let mut out = stream.alloc([count(&output)])?;
        with_rank!(output.len(), R => {
            let x = stream.upload(&x.to_vec(), fixed::<R>(&x.shape))?;
            plan.run(stream, &x, out.view_mut().reshape(fixed(&output))?)?;
        });
        self.out.write(&output, &stream.download(&out)?)
    }
}
