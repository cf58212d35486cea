//! Selecting as an [`Operator`].

use serde::{Deserialize, Serialize};
use warploom_runtime::lang::WARP;
use warploom_runtime::lang::ir::{Facts, Type};
use warploom_runtime::{Device, Result, ensure};

use super::NAME;
use super::kernels::{self, Constants, STEP};
use crate::copier::Copier;
use crate::plan::config_text;
use crate::rows::MAX_LINE;
use crate::{Launcher, Operand, Operator, Plan};

const MAX_THREADS: u32 = 512;

/// The most runs for each multiprocessor: enough for several waves, and so few that each block can add
/// up the counts of all before it.
const MAX_RUNS: usize = 256;

/// The elements that a block moves at a time.
///
/// It prints as, and parses from, `threads=256,items=16`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct SelectConfig {
    /// The threads.
    pub threads: u32,
    /// The elements of each.
    pub items: u32,
}

config_text!(SelectConfig, NAME);

pub(super) struct SelectOperator {
    copier: Copier,
}

pub(super) struct Args<'a> {
    pub(super) mask: Operand<'a>,
    /// `x`, which has the mask's shape, and where its elements go.
    pub(super) values: Option<[Operand<'a>; 2]>,
    pub(super) places: Option<Operand<'a>>,
    pub(super) count: Operand<'a>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Class {
    /// Those of the wider of an element and its mask.
    bytes: u32,
    /// Whether large blocks would leave most multiprocessors idle.
    is_short: bool,
}

impl Class {
    /// So many fit in a thread's registers.
    fn max_items(self) -> u32 {
        if self.bytes > 4 { 8 } else { 16 }
    }
}

impl SelectOperator {
    pub(super) fn plan(device: &Device) -> Plan<Self> {
        let copier = Copier::new(device);
        Plan::new(device, Self { copier })
    }
}

impl Operator for SelectOperator {
    type Args<'a> = Args<'a>;
    type Class = Class;
    type Config = SelectConfig;

    fn name(&self) -> &'static str {
        NAME
    }

    fn classify(
        &self,
        Args {
            mask,
            values,
            places,
            count,
        }: &Args,
    ) -> Result<Class> {
        let len = mask.len();
        let values = values.as_ref().map(|[_, values]| values);
        ensure!(
            len <= MAX_LINE,
            NAME,
            "it selects from {len} elements, and the limit is {MAX_LINE}"
        );
        for Operand { shape, .. } in values.into_iter().chain(places) {
            ensure!(
                shape.len() == 1,
                NAME,
                "an output has shape {shape:?}, and must have one axis"
            );
        }
        ensure!(
            count.len() == 1,
            NAME,
            "the count has shape {:?}, and must be one element",
            count.shape
        );
        if let Some(Operand { ty, .. }) = places {
            ensure!(
                len as i128 <= Facts::any(*ty).max + 1,
                NAME,
                "{ty} cannot number {len} places"
            );
        }
        Ok(Class {
            bytes: mask
                .ty
                .bytes()
                .max(values.map_or(0, |values| values.ty.bytes())),
            is_short: len <= 1 << 18,
        })
    }

    fn class_name(&self, Class { bytes, is_short }: &Class) -> String {
        format!(
            "{} items of {bytes} bytes",
            if *is_short { "few" } else { "many" }
        )
    }

    fn candidates(&self, class: &Class, _: &Device) -> Result<Vec<SelectConfig>> {
        let most = class.max_items();
        let threads = if class.is_short { 64 } else { 256 };
        let tiles = [
            (threads, most),
            (threads, most / 2),
            (threads / 2, most),
            (2 * threads, most),
        ];
        Ok(tiles
            .map(|(threads, items)| SelectConfig { threads, items })
            .into())
    }

    fn check(&self, class: &Class, config: SelectConfig) -> Result<SelectConfig> {
        let SelectConfig { threads, items } = config;
        ensure!(
            (WARP..=MAX_THREADS).contains(&threads) && threads.is_multiple_of(WARP),
            NAME,
            "`threads` is {threads}, and must be whole warps, up to {MAX_THREADS}"
        );
        let most = class.max_items();
        ensure!(
            (1..=most).contains(&items),
            NAME,
            "`items` is {items}, and must be 1 to {most}"
        );
        Ok(config)
    }

    fn tensors<'a>(&self, args: &'a mut Args) -> Vec<Operand<'a>> {
        let values = args.values.iter().flatten();
        values
            .chain(&args.places)
            .chain([&args.mask, &args.count])
            .cloned()
            .collect()
    }

    fn launch(
        &self,
        launcher: &mut Launcher,
        _: &Class,
        &config: &SelectConfig,
        args: &mut Args,
    ) -> Result<()> {
        let all_axes = [args.mask.shape.len()];
        let mask = self.copier.merge(launcher, &args.mask, &all_axes)?;
        let count = args
            .count
            .merged(&[args.count.shape.len()])
            .expect("one element is a vector");
        let x = args
            .values
            .as_ref()
            .map(|[x, _]| self.copier.merge(launcher, x, &all_axes))
            .transpose()?;
        let values = args.values.as_ref().map(|[_, values]| values);
        let optional = [
            ("x", x.as_ref()),
            ("values", values),
            ("places", args.places.as_ref()),
        ];
        let mut operands = Vec::new();
        operands.extend(
            optional
                .into_iter()
                .filter_map(|(name, operand)| Some((name, operand?))),
        );
        let is_dense = mask.strides[0] == 1 && operands.iter().all(|(_, it)| it.strides[0] == 1);
        let constants = Constants { config, is_dense };

        let most_runs = MAX_RUNS * launcher.device().sm_count() as usize;
        let steps = mask.len().div_ceil(STEP as usize).max(1);
        let run = steps.div_ceil(most_runs);
        let warps = (config.threads / WARP) as usize;
        let blocks = steps.div_ceil(run * warps);
        // A shorter mask may have more blocks, and must not need more workspace.
        let room = steps.min(most_runs).div_ceil(warps);
        let totals = Operand::in_workspace(launcher, Type::U32, &[room])?.slice(0, 0..blocks);
        let starts = Operand::in_workspace(launcher, Type::U32, &[room, warps])?;
        let bits = Operand::in_workspace(launcher, Type::U32, &[steps * WARP as usize])?;
        let run = Operand::number(run);
        let counted = [
            ("mask", &mask),
            ("steps", &run),
            ("bits", &bits),
            ("totals", &totals),
            ("starts", &starts),
        ];
        launcher.launch_operands("select_count", constants, &counted, &|parameters| {
            kernels::count(parameters, constants)
        })?;

        let [bits, totals, starts] = [bits, totals, starts].map(Operand::read_only);
        operands.extend([
            ("steps", &run),
            ("bits", &bits),
            ("totals", &totals),
            ("starts", &starts),
            ("count", &count),
        ]);
        launcher.launch_operands(NAME, constants, &operands, &|parameters| {
            kernels::select(parameters, constants)
        })
    }
}
