//! Tuning a GEMM.

use rayon::prelude::*;
use warploom_runtime::lang::{Element, Factor};
use warploom_runtime::{Argument, Arguments, Result, Stream, Tensor, TensorView};

use super::{Config, Format, Input, Matrices, Plan, Weights};
use crate::tuning::{Outcome, Ranked, TuningFile, rank};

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

    /// Times the candidates on these tensors and a dense output of its own, and gives them from the fastest on. Each must
    /// first agree with the default. This plan then uses the fastest for such runs, and it is saved for later ones.
    pub fn tune<'a>(
        &mut self,
        stream: &Stream,
        a: impl Into<Matrices<'a, T>>,
        b: impl Weights<'a, T, F>,
        inputs: impl Argument<'a, I::Parameter>,
    ) -> Result<Vec<Ranked<Config>>> {
        let a = a.into();
        self.tune_with(stream, a.shape[0].max(b.matrices().shape[0]), (a, b), Arguments::new(inputs), None)
    }

    pub(super) fn tune_with<'a>(
        &mut self,
        stream: &Stream,
        batches: usize,
        operands: (Matrices<'a, T>, impl Weights<'a, T, F>),
        inputs: Arguments<'a, I::Parameter>,
        sizes: Option<TensorView<'a, u32>>,
    ) -> Result<Vec<Ranked<Config>>> {
        let (launcher, rows) = (&self.launcher, operands.0.t_if(self.launcher.gemm.problem.transposed[0]).shape[1]);
        let mut out: Tensor<O, 3> = stream.alloc([batches, rows, launcher.gemm.columns()])?;
        let (lines, scales) = launcher.bind_operands(operands, sizes.map_or(batches, |sizes| sizes.len()), rows)?;
        let aligned = launcher
            .bind_results(
                lines,
                Arguments::new(scales.clone()),
                Arguments::new(inputs.clone()),
                (&mut out).into(),
                sizes,
            )?
            .aligned;
        let situation = launcher.situation(lines, aligned);
        let candidates = self.choices.candidates(situation, &self.usual())?;
        candidates.par_iter().try_for_each(|&config| launcher.compile(config, aligned, None).map(drop))?;

        let run = |&config: &Config, out: &mut Tensor<O, 3>| {
            self.launch(
                stream,
                config,
                launcher.bind_results(
                    lines,
                    Arguments::new(scales.clone()),
                    Arguments::new(inputs.clone()),
                    out.into(),
                    sizes,
                )?,
            )
        };
        let mut outcome = Outcome::new();
        let ranking =
            rank(&launcher.device, stream, candidates, &mut out, run, |out, run| outcome.check(stream, out, run))?;
        TuningFile::default().save(
            &launcher.device,
            &self.choices.problem_name(situation),
            &ranking[0].config.to_string(),
        )?;
        self.choices.prefer(situation, ranking[0].config);
        Ok(ranking)
    }
}
