//! Tuning the operators that are built on the row kernel, all in one way: by watching a run.

use std::cell::RefCell;

use warploom_runtime::lang::Element;
use warploom_runtime::lang::ir::Type;
use warploom_runtime::{Device, Error, Result, Stream, Tensor};

use super::RowConfig;
use crate::tuning::{Outcome, Ranked, TuningFile, rank};

/// The largest row kernel of some work: of a softmax, a norm, a reduction or an elementwise operator.
#[derive(Clone, Debug)]
pub struct RowSurvey {
    /// What the tuning file calls it.
    pub problem: String,
    /// The configuration that it has now.
    pub config: RowConfig,
    /// Those worth timing, of which the first is the default.
    pub candidates: Vec<RowConfig>,
    pub(super) elements: usize,
    /// Those of its operands.
    pub(super) types: Vec<Type>,
}

/// What the tuner wants of the launches on this thread.
pub(super) enum Watch {
    Survey(Option<RowSurvey>),
    Force(String, RowConfig),
}

thread_local! {
    pub(super) static WATCH: RefCell<Option<Watch>> = const { RefCell::new(None) };
}

fn watching<R>(watch: Watch, work: impl FnOnce() -> R) -> (R, Option<Watch>) {
    struct Restore(Option<Watch>);
    impl Drop for Restore {
        fn drop(&mut self) {
            WATCH.set(self.0.take());
        }
    }
    let _before = Restore(WATCH.replace(Some(watch)));
    (work(), WATCH.take())
}

impl RowSurvey {
    /// That of the runs in `work`, which are not run.
    pub fn of(stream: &Stream, work: impl FnOnce() -> Result<()>) -> Result<Self> {
        match watching(Watch::Survey(None), || crate::warm(stream, work)) {
            (outcome, Some(Watch::Survey(Some(survey)))) => outcome.map(|()| survey),
            (outcome, _) => outcome.and(Err(Error::invalid("tuning", "the work launches no row kernel"))),
        }
    }

    /// Does `work`, in which that kernel has this configuration.
    pub fn with<R>(&self, config: RowConfig, work: impl FnOnce() -> R) -> R {
        watching(Watch::Force(self.problem.clone(), config), work).0
    }
}

/// Times the candidates for the largest row kernel of `run`, which writes `out`, and gives them from the fastest on.
/// Each must first agree with the default. The fastest is saved, for the plans that are made from then on.
pub fn tune_rows<T: Element, const R: usize>(
    device: &Device,
    stream: &Stream,
    out: &mut Tensor<T, R>,
    run: impl Fn(&mut Tensor<T, R>) -> Result<()>,
) -> Result<Vec<Ranked<RowConfig>>> {
    let survey = RowSurvey::of(stream, || run(out))?;
    let mut outcome = Outcome::of(survey.types.iter().copied());
    let run = |&config: &RowConfig, out: &mut _| survey.with(config, || run(out));
    let ranking =
        rank(device, stream, survey.candidates.clone(), out, run, |out, run| outcome.check(stream, out, run))?;
    TuningFile::default().save(device, &survey.problem, &ranking[0].config.to_string())?;
    Ok(ranking)
}
