//! A convolution on a device: its few kernels, its workspace, and its runs.

use std::collections::{BTreeMap, HashMap};
use std::fmt;
use std::sync::{Arc, Mutex, PoisonError};

use rayon::prelude::*;
use warploom_runtime::lang::{Element, Factor, Feature, In, Out};
use warploom_runtime::{
    Argument, Arguments, Device, Kernel, Result, Stream, Tensor, TensorView, TensorViewMut, ensure,
};

use super::choice::Chooser;
use super::direct::{conv_direct, conv_direct_weight, conv_table};
use super::implicit::Implicit;
use super::output::Output;
use super::pack::{Packer, Packing};
use super::product::{conv_gemm, conv_gemm_parts, conv_sum};
use super::shape::Problem;
use super::{Config, Conv, NAME, Pass};
use crate::Channels;
use crate::gemm::{Extents, Input};
use crate::image::{Cache, check_shape};
use crate::tuning::{Outcome, Ranked, TuningFile, rank};
use crate::workspace::Workspace;

/// A [`Conv`] that is ready to run on a device, from any thread and on any of its streams.
///
/// Tensors may have any strides and alignment. It is fastest when they are dense, with the channels last in memory and
/// whole 16-byte vectors. An operand that is not so is first copied to a workspace.
pub struct Plan<T: Factor, I: Input<O> = (), O = T> {
    conv: Conv<T, I, O>,
    problem: Problem,
    device: Device,
    chooser: Chooser,
    /// What the tuning file has for this problem.
    tuned: BTreeMap<String, Config>,
    configs: Mutex<HashMap<Situation, Config>>,
    routes: Cache<(Config, Output), Route<T, I::Parameter, O>>,
    packer: Packer<T>,
    copies: Workspace<T>,
    sums: Workspace<T::Sum>,
}

/// The kernels of one configuration, for an epilogue's parameter `P`.
#[expect(clippy::type_complexity, reason = "each is written once")]
enum Route<T: Factor, P, O> {
    Whole(Kernel<(In<T, 5>, In<T, 5>, P, Out<O, 5>)>),
    Parts(Kernel<(In<T, 5>, In<T, 5>, Out<T::Sum, 4>)>, Kernel<(In<T::Sum, 4>, P, Out<O, 5>)>),
    Table(Kernel<(In<T, 5>, Out<T::Sum, 3>)>, Kernel<(In<T, 5>, In<T::Sum, 3>, P, Out<O, 5>)>),
}

/// A batch's bucket, and whether the output is aligned.
type Situation = (usize, bool);

/// The end of a problem's name in the tuning file.
fn suffix((batch, aligned): Situation) -> String {
    format!("batch={batch}{}", if aligned { "" } else { " unaligned-output" })
}

/// Batches that agree in their first three bits, rounded up, get the same configuration.
fn bucket(batch: usize) -> usize {
    batch.next_multiple_of(1 << batch.max(4).ilog2() >> 2)
}

fn count<const R: usize>(shape: [usize; R]) -> usize {
    shape.into_iter().fold(1, usize::saturating_mul)
}

/// Where the second copy starts in the workspace, and where it ends.
fn places(copies: [Option<[usize; 5]>; 2]) -> [usize; 2] {
    let [first, second] = copies.map(|shape| shape.map_or(0, count).saturating_add(127) & !127);
    [first, first.saturating_add(second)]
}

impl<T: Factor, I: Input<O>, O: Element> Plan<T, I, O> {
    pub(super) fn new(conv: Conv<T, I, O>, device: &Device) -> Result<Self> {
        let (problem, target) = (Problem::new(&conv.shape, conv.pass)?, device.target());
        ensure!(target.has(Feature::Mma), NAME, "it needs sm_80 or later, and the target is {target}");
        ensure!(conv.pass == Pass::Forward || size_of::<T>() > 1, NAME, "{} has the forward pass only", T::TYPE);
        ensure!(conv.pass != Pass::Weight || !conv.has_epilogue, NAME, "the gradient of the weights takes no epilogue");
        ensure!(conv.fusion.gates() == 1 && I::OUTPUTS == 0, NAME, "its epilogue has no gate, and one output");
        let chooser = Chooser::new::<T, I, O>(problem, &conv.fusion, device)?;
        conv.config.map(|config| chooser.check(config)).transpose()?;
        let tuned = TuningFile::default().configs(device, &chooser.name::<T, O>(), |text| chooser.check(text.parse()?));
        let (configs, routes, copies, sums) = Default::default();
        Ok(Self {
            conv,
            problem,
            device: device.clone(),
            chooser,
            tuned,
            configs,
            routes,
            packer: Packer::new(device),
            copies,
            sums,
        })
    }

    /// How a dense output lies, if the epilogue's inputs are aligned.
    fn dense_output(&self) -> Output {
        let [_, extents @ .., channels] = self.problem.lifted(1)[2];
        Output::dense::<O>(self.problem.order, count(extents), channels)
    }

    /// What the model's choice, and the tuner's, depend on.
    fn situation(&self, batch: usize, output: Output) -> Situation {
        (bucket(batch.min(self.problem.max_batch())), output.is_aligned())
    }

    fn choose(&self, batch: usize, output: Output) -> Config {
        let situation @ (batch, aligned) = self.situation(batch, output);
        let pick = || {
            self.tuned.get(&suffix(situation)).copied().unwrap_or_else(|| self.chooser.candidates(batch, aligned)[0])
        };
        let picked =
            || *self.configs.lock().unwrap_or_else(PoisonError::into_inner).entry(situation).or_insert_with(pick);
        self.conv.config.filter(|_| batch > 0).unwrap_or_else(picked)
    }

    /// The configuration that it uses for a batch of dense tensors.
    pub fn config(&self, batch: usize) -> Config {
        self.choose(batch, self.dense_output())
    }

    /// The configurations that are worth timing for a batch of dense tensors. The first is the model's own choice.
    pub fn candidates(&self, batch: usize) -> Vec<Config> {
        let (batch, aligned) = self.situation(batch, self.dense_output());
        self.chooser.candidates(batch, aligned)
    }

    /// What the tuning file calls that problem.
    pub fn problem_name(&self, batch: usize) -> String {
        self.chooser.name::<T, O>() + &suffix(self.situation(batch, self.dense_output()))
    }

    /// Times the candidates on these operands and a dense output of its own, and gives them from the fastest on. Each must
    /// first agree with the default. This plan then uses the fastest for such runs, and it is saved for later ones.
    pub fn tune<'a, const R: usize>(
        &mut self,
        stream: &Stream,
        first: impl Into<TensorView<'a, T, R>>,
        second: impl Into<TensorView<'a, T, R>>,
        inputs: impl Argument<'a, I::Parameter>,
    ) -> Result<Vec<Ranked<Config>>> {
        let (first, second, inputs, order) = (first.into(), second.into(), Arguments::new(inputs), self.problem.order);
        let (batch, [.., shape]) = (first.shape()[0], self.problem.tensors(first.shape()[0]));
        self.check_shapes([&first.shape(), &second.shape(), &shape])?;
        let (operands, mut out) =
            ([order.lift(first)?, order.lift(second)?], stream.alloc(std::array::from_fn(|axis| shape[axis]))?);
        let output = self.output(order.lift::<O, R>(out.view())?, &inputs)?;
        let situation = self.situation(batch, output);
        let candidates = self.chooser.candidates(situation.0, situation.1);
        candidates.par_iter().try_for_each(|&config| self.route(config, output).map(drop))?;

        let run = |&config: &Config, out: &mut Tensor<O, R>| {
            self.launch(stream, (config, output), operands, inputs.clone(), order.lift_mut(out.view_mut())?)
        };
        let mut outcome = Outcome::new();
        let ranking =
            rank(&self.device, stream, candidates, &mut out, run, |out, run| outcome.check(stream, out, run))?;
        let name = self.chooser.name::<T, O>() + &suffix(situation);
        TuningFile::default().save(&self.device, &name, &ranking[0].config.to_string())?;
        self.configs.get_mut().unwrap_or_else(PoisonError::into_inner).insert(situation, ranking[0].config);
        Ok(ranking)
    }

    /// How a configuration wants each operand, if it does not take it as it is.
    fn packings(&self, config: Config) -> [Option<Packing>; 2] {
        let [source, other] = self.problem.direct_packings();
        match config {
            Config::Gemm(config, form) => {
                Implicit::new(self.problem, size_of::<T>() as u32, &config, form).packings().map(Some)
            }
            Config::Direct(_) if self.problem.pass == Pass::Weight => [Some(other), Some(source)],
            Config::Direct(_) => [Some(source), None],
        }
    }

    fn route(&self, config: Config, output: Output) -> Result<Arc<Route<T, I::Parameter, O>>> {
        let (device, problem, fusion) = (&self.device, self.problem, &self.conv.fusion);
        let sum = |implicit, parts| conv_sum::compile(device, fusion, problem, implicit, parts, output);
        self.routes.get((config, output), || match config {
            Config::Gemm(config, form) => {
                let implicit = Implicit::new(problem, size_of::<T>() as u32, &config, form);
                Ok(match config.splits {
                    1 => Route::Whole(conv_gemm::compile(device, fusion, implicit, config, output)?),
                    _ => Route::Parts(
                        conv_gemm_parts::compile(device, implicit, config)?,
                        sum(Some(implicit), config.splits)?,
                    ),
                })
            }
            Config::Direct(direct) if problem.pass == Pass::Weight => {
                Ok(Route::Parts(conv_direct_weight::compile(device, problem, direct)?, sum(None, u32::MAX)?))
            }
            Config::Direct(direct) => Ok(Route::Table(
                conv_table::compile(device, problem)?,
                conv_direct::compile(device, fusion, problem, direct, output)?,
            )),
        })
    }

    fn table_shape(&self) -> [usize; 3] {
        self.problem.table_shape().map(|extent| extent as usize)
    }

    /// Compiles the kernels for a batch of dense tensors, and gives the elements that it needs of each workspace.
    fn prepare(&self, batch: usize) -> Result<[usize; 2]> {
        self.problem.check_batch(batch)?;
        let (config, shapes) = (self.config(batch), self.problem.lifted(batch));
        let sums = match *self.route(config, self.dense_output())? {
            Route::Table(..) => count(self.table_shape()),
            _ => self.chooser.parts(config, batch).map_or(0, count),
        };
        let mut copies = [None; 2];
        for ((packing, [images, extents @ .., channels]), copy) in
            self.packings(config).into_iter().zip(shapes).zip(&mut copies)
        {
            let is_planar = self.problem.order == Channels::First && channels > 1 && count(extents) > 1;
            if let Some(packing) = packing.filter(|packing| is_planar || packing.adds_zeros()) {
                self.packer.kernel(packing, is_planar)?;
                *copy = Some(packing.shape(images));
            }
        }
        Ok([places(copies)[1], sums])
    }

    /// Compiles the kernels for one batch of dense tensors.
    pub fn compile(&self, batch: usize) -> Result<()> {
        self.prepare(batch).map(drop)
    }

    /// Compiles the kernels and reserves the workspace for dense tensors of up to `max_batch` images. After it such a run
    /// does not compile, allocate or synchronise. For other layouts there is [`warm`](crate::warm).
    pub fn warm(&self, stream: &Stream, max_batch: usize) -> Result<()> {
        self.problem.check_batch(max_batch)?;
        let next = |&batch: &usize| (batch < max_batch).then(|| bucket(batch + 1).min(max_batch));
        let most =
            |most: [usize; 2], batch| self.prepare(batch).map(|needs| [0, 1].map(|kind| most[kind].max(needs[kind])));
        let [copies, sums] = std::iter::successors(next(&0), next).try_fold([0; 2], most)?;
        self.copies.lend(stream, copies, |_| Ok(()))?;
        self.sums.lend(stream, sums, |_| Ok(()))
    }

    /// Puts a run on a stream. The operands and the output are `x`, `w` and `y` for the forward pass, and as its
    /// [`Pass`] says for another. `inputs` is `()`, the epilogue's one input, or a tuple of them.
    pub fn run<'a, const R: usize>(
        &self,
        stream: &Stream,
        first: impl Into<TensorView<'a, T, R>>,
        second: impl Into<TensorView<'a, T, R>>,
        inputs: impl Argument<'a, I::Parameter>,
        out: impl Into<TensorViewMut<'a, O, R>>,
    ) -> Result<()> {
        let (first, second, out, order) = (first.into(), second.into(), out.into(), self.problem.order);
        self.check_shapes([&first.shape(), &second.shape(), &out.shape()])?;
        let (operands, inputs, out) =
            ([order.lift(first)?, order.lift(second)?], Arguments::new(inputs), order.lift_mut(out)?);
        let output = self.output(out.view(), &inputs)?;
        self.launch(stream, (self.choose(operands[0].shape()[0], output), output), operands, inputs, out)
    }

    fn check_shapes(&self, given: [&[usize]; 3]) -> Result<()> {
        let names = match self.problem.pass {
            Pass::Forward => ["x", "w", "y"],
            Pass::Data => ["dy", "w", "dx"],
            Pass::Weight => ["dy", "x", "dw"],
        };
        let wanted = self.problem.tensors(given[0][0]);
        (0..3).try_for_each(|index| check_shape(NAME, names[index], given[index], &wanted[index]))?;
        self.problem.check_batch(given[0][0])
    }

    /// Checks the epilogue's inputs, and says how an output lies.
    fn output(&self, out: TensorView<O, 5>, inputs: &Arguments<I::Parameter>) -> Result<Output> {
        let [rows @ .., columns] = out.shape();
        let extents = Extents { shape: [1, count(rows) as u64, columns as u64], is_grouped: false };
        Output::of(out, I::check(&mut inputs.tensors(), extents)?)
    }

    fn launch(
        &self,
        stream: &Stream,
        (config, output): (Config, Output),
        operands: [TensorView<T, 5>; 2],
        inputs: Arguments<I::Parameter>,
        out: TensorViewMut<O, 5>,
    ) -> Result<()> {
        let [batch, ..] = operands[0].shape();
        if out.view().is_empty() {
            return Ok(());
        }
        let (route, packings) = (self.route(config, output)?, self.packings(config));
        let launch = |[a, b]: [TensorView<T, 5>; 2]| match &*route {
            Route::Whole(kernel) => kernel.launch(stream, a, b, inputs, out),
            Route::Parts(parts, sum) => {
                self.with_sums(stream, self.chooser.parts(config, batch).unwrap_or_default(), |mut sums| {
                    parts.launch(stream, a, b, sums.view_mut())?;
                    sum.launch(stream, sums.view(), inputs, out)
                })
            }
            Route::Table(widen, kernel) => self.with_sums(stream, self.table_shape(), |mut table| {
                widen.launch(stream, b, table.view_mut())?;
                kernel.launch(stream, a, table.view(), inputs, out)
            }),
        };

        let copies = [0, 1].map(|index| packings[index].and_then(|packing| packing.copy_shape(operands[index])));
        if copies == [None; 2] {
            return launch(operands);
        }
        let [middle, end] = places(copies);
        self.copies.lend(stream, end, |mut workspace| {
            let copies = (0..2).filter_map(|index| Some((index, packings[index]?, copies[index]?, middle * index)));
            for (index, packing, shape, start) in copies.clone() {
                let copy = workspace.view_mut().slice(0, start..start + count(shape))?.reshape(shape)?;
                self.packer.run(stream, packing, operands[index], copy)?;
            }
            let mut packed = operands;
            for (index, _, shape, start) in copies {
                packed[index] = workspace.view().slice(0, start..start + count(shape))?.reshape(shape)?;
            }
            launch(packed)
        })
    }

    fn with_sums<const R: usize>(
        &self,
        stream: &Stream,
        shape: [usize; R],
        work: impl FnOnce(TensorViewMut<T::Sum, R>) -> Result<()>,
    ) -> Result<()> {
        self.sums.lend(stream, count(shape), |sums| work(sums.slice(0, ..count(shape))?.reshape(shape)?))
    }
}

impl<T: Factor, I: Input<O>, O> fmt::Debug for Plan<T, I, O> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Plan").field("conv", &self.conv).field("device", &self.device).finish_non_exhaustive()
    }
}
