//! Which configuration a plan uses for a run: the one that it was given, the tuned one, or the best on its menu.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Mutex, OnceLock, PoisonError};

use warploom_runtime::{Device, Result, ensure};

use super::compose::{Model, Size};
use super::menu::select;
use super::problem::Problem;
use super::{Config, Reads};
use crate::tuning::{Entry, Tuned};

/// The most kernels that go with a menu: its own, and those that list groups, pack, add parts and conclude totals.
const KERNELS: usize = 12;
/// Row counts up to this one have one menu, and those past it another.
const FEW_ROWS: usize = 4096;
/// The batches and rows that the menu for few rows must serve too.
const BATCHED: [[usize; 2]; 2] = [[512, 16], [64, 2048]];
/// All row counts from this one on get the same configuration.
pub(super) const MANY_ROWS: usize = 1 << 18;
/// How many configurations the tuner tries.
const CANDIDATES: usize = 24;

/// In the name of a problem whose output is so.
const UNALIGNED_OUTPUT: &str = " unaligned-output";

/// Compiles a configuration's kernels.
type Compile<'a> = &'a dyn Fn(Config) -> Result<()>;

/// What a choice depends on.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Situation {
    pub(super) batches: usize,
    pub(super) rows: usize,
    /// Whether the output and the epilogue's inputs have aligned rows.
    pub(super) aligned: bool,
    /// The bytes that must be packed for each row of A, and for each batch of B.
    pub(super) unaligned_bytes: [usize; 2],
    /// How those that are not aligned can be read where they are, if their rows are contiguous.
    pub(super) in_place: Option<Reads>,
}

/// The row count that stands for all near it.
pub(super) fn bucket(rows: usize) -> usize {
    match rows {
        ..=8 => rows.max(1),
        9..=256 => rows.next_multiple_of(8),
        _ => rows.min(MANY_ROWS).next_multiple_of(64),
    }
}

#[derive(Debug)]
pub(super) struct Choices {
    model: Model,
    problem: Problem,
    tuned: Tuned<Config>,
    /// For an output that is not aligned and for one that is, each with few rows and with many. A configuration that splits
    /// K does so as far as a run allows.
    menus: [[OnceLock<Vec<Config>>; 2]; 2],
    /// The last choice for each bucket of rows.
    recent: Mutex<BTreeMap<usize, (Situation, Config)>>,
}

impl Choices {
    pub(super) fn new(device: &Device, model: Model, problem: Problem, types: &str) -> Result<Self> {
        let Problem { n, k, transposed, is_grouped, may_split, .. } = problem;
        let kind = match (is_grouped, may_split) {
            (true, _) => "grouped-gemm",
            (false, true) => "gemm",
            (false, false) => "invariant-gemm",
        };
        let layout = String::from_iter(transposed.map(|transposed| if transposed { 't' } else { 'n' }));
        let name = format!("{kind} {types} {layout} n={n} k={k} {} ", model.epilogue_name());
        let check = |config: Config| {
            ensure!(problem.may_split || config.splits == 1, "gemm", "{config}: this plan never splits K");
            ensure!(problem.may_split || !config.is_dots(), "gemm", "{config}: this plan's threads never share K");
            model.check(config)
        };
        problem.config.map(check).transpose()?;
        let tuned = Tuned::read(device, name, |text| check(text.parse()?));
        Ok(Self { model, problem, tuned, menus: Default::default(), recent: Mutex::default() })
    }

    fn size(&self, Situation { batches, rows, unaligned_bytes: [of_row, of_b], .. }: Situation) -> Size {
        let (Problem { n, k, is_grouped, .. }, rows) = (self.problem, bucket(rows));
        // Groups are taken to be uneven: each has its share of the rows, and half a tile more.
        let (batches, rows) =
            if is_grouped { (batches.min(rows), (5 * rows).div_ceil(4 * batches.max(1))) } else { (batches, rows) };
        let unaligned_bytes = batches.saturating_mul(rows.saturating_mul(of_row).saturating_add(of_b));
        Size { unaligned_bytes, is_guess: is_grouped, ..Size::new(batches, [rows, n, k]) }
    }

    /// All that suit some situations, and those of them that can split K once more, marked so.
    fn space(&self, aligned: bool, situations: &[Situation]) -> Vec<Config> {
        let (model, Problem { n, may_split, .. }) =
            (self.model.with_aligned(aligned).with_depth(self.problem.k), self.problem);
        let in_place = BTreeSet::from_iter(situations.iter().filter_map(|situation| situation.in_place));
        let mut whole = model.candidates(n);
        whole.retain(|config| !config.is_elastic || situations.iter().all(|it| it.rows <= FEW_ROWS));
        whole.extend(in_place.iter().flat_map(|&reads| model.unaligned(n, reads)));
        if !may_split {
            return whole;
        }
        whole.extend(in_place.into_iter().chain([Reads::Vectors]).flat_map(|reads| model.dots(reads)));
        // Dot products that could have more warps for K need no more blocks for it.
        let split = whole.iter().filter(|config| !config.is_dots() || config.warps() == 16);
        let split = split.map(|&config| Config { splits: 2, ..config }).filter(|&config| model.check(config).is_ok());
        whole.iter().copied().chain(split).collect()
    }

    /// A configuration as it would run, if it can, and its cycles.
    fn timed(&self, config: Config, situation: Situation) -> Option<(f64, Config)> {
        let (model, size) = (self.model.with_aligned(situation.aligned), self.size(situation));
        (config.reads == Reads::Vectors || Some(config.reads) <= situation.in_place).then_some(())?;
        let config = if config.splits > 1 { model.split(config, size)? } else { config };
        Some((model.cycles(&config, size), config))
    }

    /// The few configurations that together come nearest to the best, for `many` rows or for few. `dense` gives the
    /// situation of dense tensors.
    fn menu(&self, aligned: bool, many: bool, dense: &dyn Fn(usize) -> Situation) -> &[Config] {
        self.menus[usize::from(aligned)][usize::from(many)].get_or_init(|| {
            // Four counts for each doubling, every other one odd. Powers of two are the most usual, and count twice.
            let steps = (0..60).chain((0..=72).step_by(4));
            let count = |step: u32| bucket(2f64.powf(f64::from(step) / 4.0).round() as usize);
            let rows = steps.map(|step| count(step) - usize::from(step > 16 && step % 2 == 1));
            let rows = rows.filter(|&rows| (rows > FEW_ROWS) == many);
            let batched = BATCHED.into_iter().filter(|_| !many && !self.problem.is_grouped);
            let batched = batched.map(|[batches, rows]| Situation { batches, ..dense(rows) });
            let samples = Vec::from_iter(rows.map(dense).chain(batched).map(|sample| Situation { aligned, ..sample }));
            let costs = |config| {
                let cost = |&sample| self.timed(config, sample).map_or(f64::INFINITY, |timed| timed.0);
                (config, Vec::from_iter(samples.iter().map(cost)))
            };
            let (space, packs) = (self.space(aligned, &samples), samples.iter().any(|it| it.unaligned_bytes != [0; 2]));
            let others = [self.problem.may_split, self.problem.is_grouped, packs, self.model.has_other_outputs()];
            let room = KERNELS - others.into_iter().filter(|&is_needed| is_needed).count();
            select(space.into_iter().map(costs).collect(), room)
        })
    }

    /// All that a run of up to so many rows can be given, with K split as far as it allows where `splits` is not one.
    pub(super) fn all(
        &self,
        aligned: bool,
        max_rows: usize,
        dense: &dyn Fn(usize) -> Situation,
        compile: Compile,
    ) -> Vec<Config> {
        let tuned = self.tuned.all().filter(|(name, _)| name.contains(UNALIGNED_OUTPUT) != aligned);
        let tuned = tuned.filter_map(|(_, entry)| self.usable(entry, compile));
        let own = || {
            let mut all = self.menu(aligned, false, dense).to_vec();
            let many = if max_rows > FEW_ROWS { self.menu(aligned, true, dense) } else { &[] };
            for config in many.iter().copied().chain(tuned) {
                all.extend((!all.contains(&config)).then_some(config));
            }
            all
        };
        self.problem.config.map_or_else(own, |config| vec![config])
    }

    fn usable(&self, entry: &Entry<Config>, compile: Compile) -> Option<Config> {
        entry.compiled(|config| compile(self.clamped(config)))
    }

    /// The end of a problem's name in the tuning file.
    fn suffix(Situation { batches, rows, aligned, unaligned_bytes, in_place }: Situation) -> String {
        let flags = [
            (!aligned, UNALIGNED_OUTPUT),
            (unaligned_bytes != [0; 2], " unaligned-operands"),
            (unaligned_bytes != [0; 2] && in_place.is_none(), " strided"),
            (in_place == Some(Reads::Words), " words"),
        ];
        flags
            .into_iter()
            .filter(|flag| flag.0)
            .fold(format!("m={} batches={batches}", bucket(rows)), |name, flag| name + flag.1)
    }

    pub(super) fn problem_name(&self, situation: Situation) -> String {
        self.tuned.name(Self::suffix(situation))
    }

    /// From now on, this plan and later ones use this configuration in this situation.
    pub(super) fn save(&mut self, device: &Device, situation: Situation, config: Config) -> Result<()> {
        self.recent = Mutex::default();
        self.tuned.save(device, Self::suffix(situation), config)
    }

    /// The model's own choice.
    fn default(&self, situation: Situation, dense: &dyn Fn(usize) -> Situation) -> Result<Config> {
        let menu = self.menu(situation.aligned, situation.rows > FEW_ROWS, dense);
        let timed = menu.iter().filter_map(|&config| self.timed(config, situation));
        let best = timed.min_by(|a, b| a.0.total_cmp(&b.0));
        best.map(|(_, config)| config)
            .ok_or_else(|| warploom_runtime::Error::invalid("gemm", "no configuration suits this problem"))
    }

    pub(super) fn pick(
        &self,
        situation: Situation,
        dense: &dyn Fn(usize) -> Situation,
        compile: Compile,
    ) -> Result<Config> {
        let situation = Situation { rows: bucket(situation.rows), ..situation };
        let mut recent = self.recent.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(&(_, config)) = recent.get(&situation.rows).filter(|(known, _)| *known == situation) {
            return Ok(config);
        }
        let tuned = || self.usable(self.tuned.get(|| Self::suffix(situation))?, compile);
        let given = self.problem.config.or_else(tuned).map(|config| self.clamped(config));
        let config = given.map_or_else(|| self.default(situation, dense), Ok)?;
        recent.insert(situation.rows, (situation, config));
        Ok(config)
    }

    /// The same with no more splits than K has steps.
    pub(super) fn clamped(&self, config: Config) -> Config {
        Config { splits: config.splits.min(self.problem.k.div_ceil(config.tile[2] as usize).max(1) as u32), ..config }
    }

    /// What the tuner tries: the model's own choice, and then those that it rates best, with no tile too often.
    pub(super) fn candidates(&self, situation: Situation, dense: &dyn Fn(usize) -> Situation) -> Result<Vec<Config>> {
        let space =
            self.space(situation.aligned, &[situation]).into_iter().filter_map(|config| self.timed(config, situation));
        let (model, size) = (self.model.with_aligned(situation.aligned), self.size(situation));
        let halved = |(cycles, config): (f64, Config)| {
            let half = Config { splits: config.splits / 2, ..config };
            [Some((cycles, config)), (half.splits > 1).then(|| (model.cycles(&half, size), half))]
        };
        let mut timed = Vec::from_iter(space.flat_map(halved).flatten());
        timed.sort_by(|a, b| a.0.total_cmp(&b.0));
        let mut candidates = vec![self.default(situation, dense)?];
        for (_, config) in timed {
            let alike = candidates.iter().filter(|other| other.tile == config.tile).count();
            if candidates.len() < CANDIDATES && alike < 3 && !candidates.contains(&config) {
                candidates.push(config);
            }
        }
        Ok(candidates)
    }
}
