//! Tuning a GEMM.

use rayon::prelude::*;
use warploom_runtime::lang::{Element, Factor, Scalar};
use warploom_runtime::{Argument, Arguments, Result, Stream, Tensor, TensorView};

use super::audit::FurtherOutputs;
use super::launch::{Launcher, Lines, Run};
use super::problem::Problem;
use super::{Config, Format, Fusion, Gemm, Input, Matrices, Plan, Weights};
use crate::tuning::{Observed, Outcome, Ranked, rank};

impl<T: Factor, I: Input<O>, O: Element, F: Format<T>> Plan<T, I, O, F> {
    /// The configurations that are worth timing for dense tensors of so many batches, and `m` rows. The first is the
    /// model's own choice.
    pub fn candidates(&self, batches: usize, m: usize) -> Result<Vec<Config>> {
        self.choices.candidates(self.dense(batches, m)?, &self.usual())
    }

    /// What the tuning file calls that problem.
    pub fn problem_name(&self, batches: usize, m: usize) -> Result<String> {
        Ok(self.choices.problem_name(self.dense(batches, m)?))
    }

    /// Times the candidates on these tensors and a dense output of its own with so many batches, and gives them from the
    /// fastest on. Each must first agree with the default, in every output. This plan then uses the fastest for such runs,
    /// and it is saved for later ones. A plan that was given a [configuration](Gemm::config) keeps that.
    pub fn tune<'a>(
        &mut self,
        stream: &Stream,
        batches: usize,
        a: impl Into<Matrices<'a, T>>,
        b: impl Weights<'a, T, F>,
        inputs: impl Argument<'a, I::Parameter>,
    ) -> Result<Vec<Ranked<Config>>> {
        self.tune_with(stream, batches, (a.into(), b), Arguments::new(inputs), None)
    }

    pub(super) fn tune_with<'a>(
        &mut self,
        stream: &Stream,
        batches: usize,
        operands: (Matrices<'a, T>, impl Weights<'a, T, F>),
        inputs: Arguments<'a, I::Parameter>,
        sizes: Option<TensorView<'a, u32>>,
    ) -> Result<Vec<Ranked<Config>>> {
        let (launcher @ Launcher { gemm, device, .. }, rows) = (&self.launcher, self.launcher.rows(operands.0));
        let (lines, scales) = launcher.bind_operands(operands, sizes.map_or(batches, |sizes| sizes.len()), rows)?;
        let product = Product { stream, lines, scales, sizes };
        let mut out = stream.alloc([batches, rows, gemm.columns()])?;
        let situation = launcher.situation(&lines, product.bind(self, &inputs, &mut out)?.aligned);
        let candidates = self.choices.candidates(situation, &self.usual())?;
        candidates.par_iter().try_for_each(|&config| launcher.compile(config, situation.aligned, None).map(drop))?;

        let further = FurtherOutputs::new::<I, O>(device, inputs.clone())?;
        let observe = |out: &mut Tensor<O, 3>, run: &dyn Fn(&mut Tensor<O, 3>) -> Result<()>| {
            let main = Observed::after(stream, out, run)?;
            further.take(stream).map(|further| [main].into_iter().chain(further).collect())
        };
        further.take(stream)?;
        let (mut outcome, mut sums) = (Outcome::of([T::Sum::TYPE]), stream.zeros([batches, rows, gemm.problem.n])?);
        product.run(&self.with_fusion(Fusion::<_, (), T::Sum>::plain())?, None, &Arguments::new(()), &mut sums)?;
        for shift in Observed::new(stream.download(&sums)?).shifts() {
            let plan = self.with_fusion(gemm.fusion.shifted(shift))?;
            outcome.allow(observe(&mut out, &|out| product.run(&plan, None, &inputs, out))?);
        }

        let run = |&config: &Config, out: &mut _| product.run(self, Some(config), &inputs, out);
        let ranking = rank(device, stream, candidates, &mut out, run, |out, run| outcome.compare(observe(out, run)?))?;
        self.choices.save(device, situation, ranking[0].config)?;
        Ok(ranking)
    }

    fn with_fusion<J: Input<P>, P: Element>(&self, fusion: Fusion<T::Sum, J, P>) -> Result<Plan<T, J, P, F>> {
        let Launcher { gemm: Gemm { problem, format, .. }, device, .. } = &self.launcher;
        Plan::new(Gemm { problem: Problem { config: None, ..*problem }, format: format.clone(), fusion }, device)
    }
}

/// Checked operands, which plans with any epilogue can multiply.
struct Product<'a, 's, T: Factor, F: Format<T>> {
    stream: &'s Stream,
    lines: Lines<'a, T, F::B>,
    scales: Arguments<'a, F::Scales>,
    sizes: Option<TensorView<'a, u32>>,
}

impl<'a, T: Factor, F: Format<T>> Product<'a, '_, T, F> {
    fn bind<'b, I: Input<O>, O: Element>(
        &'b self,
        plan: &Plan<T, I, O, F>,
        inputs: &Arguments<'a, I::Parameter>,
        out: &'b mut Tensor<O, 3>,
    ) -> Result<Run<'b, T, I, O, F>> {
        let (scales, inputs) = (Arguments::new(self.scales.clone()), Arguments::new(inputs.clone()));
        plan.launcher.bind_results(self.lines, scales, inputs, out.into(), self.sizes)
    }

    /// With this configuration, or else the plan's own.
    fn run<I: Input<O>, O: Element>(
        &self,
        plan: &Plan<T, I, O, F>,
        config: Option<Config>,
        inputs: &Arguments<'a, I::Parameter>,
        out: &mut Tensor<O, 3>,
    ) -> Result<()> {
        let run = self.bind(plan, inputs, out)?;
        plan.launch(self.stream, config.map_or_else(|| plan.pick(&run.lines, run.aligned), Ok)?, &run, None)
    }
}
