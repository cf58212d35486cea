//! A convolution to measure or inspect: from flags, or from a suite.

use clap::{Args, ValueEnum};
use serde::Deserialize;
use serde_json::{Map, Value};
use warploom::Device;
use warploom::ops::conv::{Config, Pass, Shape};
use warploom::ops::{Channels, Sliding};

#[derive(Clone, Copy, Debug, Default, PartialEq, ValueEnum, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Dtype {
    #[default]
    Bf16,
    F16,
    F32,
    I8,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, ValueEnum, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Direction {
    #[default]
    Forward,
    /// The gradient of the input
    Data,
    /// The gradient of the weights
    Weight,
}

/// The sizes that flags and suites share. Each is the same along every spatial axis.
#[derive(Clone, Debug, Args, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Workload {
    #[arg(skip)]
    pub name: String,
    /// The spatial axes
    #[arg(long, default_value_t = 2)]
    axes: usize,
    /// The type of the operands; i8 gives i32
    #[arg(long, default_value = "bf16")]
    pub(super) dtype: Dtype,
    /// [default: 128 on a GPU, 1 on the simulator]
    #[arg(long)]
    batch: Option<usize>,
    /// The channels of the input
    #[arg(long, alias = "in_channels", default_value_t = 256)]
    in_channels: usize,
    /// The input's extent along each axis
    #[arg(long, default_value_t = 14)]
    size: usize,
    /// The number of filters
    #[arg(long, alias = "out_channels", default_value_t = 256)]
    out_channels: usize,
    /// The taps along each axis
    #[arg(long, default_value_t = 3)]
    filter: usize,
    /// The distance between the filter's places
    #[arg(long, default_value_t = 1)]
    #[serde(default = "one")]
    pub(super) stride: usize,
    /// On both sides
    #[arg(long, default_value_t = 0)]
    #[serde(default)]
    pub(super) padding: usize,
    /// The distance between taps
    #[arg(long, default_value_t = 1)]
    #[serde(default = "one")]
    pub(super) dilation: usize,
    /// The parts into which the channels and the filters are split
    #[arg(long, default_value_t = 1)]
    #[serde(default = "one")]
    groups: usize,
    /// What is computed
    #[arg(long, default_value = "forward")]
    #[serde(default)]
    direction: Direction,
    /// Every tensor has its channels first, and any transposes are timed too
    #[arg(long, alias = "channels_first")]
    #[serde(default)]
    channels_first: bool,
    /// A configuration in place of the default, as a row prints it; it may be repeated
    #[arg(long = "config", value_name = "CONFIG")]
    #[serde(skip)]
    pub(super) configs: Vec<Config>,
}

fn one() -> usize {
    1
}

#[derive(Args)]
pub struct Flags {
    #[command(flatten)]
    workload: Workload,
}

impl Flags {
    pub fn workload(&self, device: &Device) -> Workload {
        let Workload { axes, in_channels, size, out_channels, filter, batch, .. } = self.workload;
        let batch = batch.unwrap_or(if device.context().is_some() { 128 } else { 1 });
        let name = format!("conv{axes}d-{batch}x{size}-{in_channels}to{out_channels}-f{filter}");
        Workload { name, batch: Some(batch), ..self.workload.clone() }
    }
}

impl Workload {
    /// A suite's entry, whose `op` names the axes.
    pub fn of_entry(mut entry: Map<String, Value>) -> serde_json::Result<Self> {
        let op = entry.remove("op").unwrap_or_default();
        entry.insert("axes".into(), (1..=3).find(|axes| op == format!("conv{axes}d")).into());
        serde_json::from_value(entry.into())
    }

    pub(super) fn batch(&self) -> usize {
        self.batch.unwrap_or(1)
    }

    pub(super) fn pass(&self) -> Pass {
        match self.direction {
            Direction::Forward => Pass::Forward,
            Direction::Data => Pass::Data,
            Direction::Weight => Pass::Weight,
        }
    }

    pub(super) fn shape(&self) -> Shape {
        let sliding =
            Sliding::new([self.filter]).stride([self.stride]).padding([self.padding]).dilation([self.dilation]);
        Shape {
            groups: self.groups,
            channels: if self.channels_first { Channels::First } else { Channels::Last },
            ..Shape::new(self.in_channels, self.out_channels, vec![self.size; self.axes.min(4)], sliding)
        }
    }
}
