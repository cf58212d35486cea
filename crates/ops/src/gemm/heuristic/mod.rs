//! The default configuration of a GEMM's run, and the tuner's candidates.
//!
//! A [`Model`] lists the configurations that suit a product, and estimates the cycles of each. A
//! plan keeps to a small kernel set of them, so that it can be warmed, and gives each class of runs
//! the fastest of that set.

mod cycles;
mod kernel_set;
mod model;
mod packed;
mod rates;
mod simt;
mod space;

use std::collections::BTreeSet;
use std::fmt;
use std::sync::OnceLock;

pub use model::{Arithmetic, Model, Size};
pub use rates::Rates;
use warploom_runtime::{Error, Result, ensure};

use super::arguments::Layout;
use super::problem::Problem;
use super::{Config, NAME, Reads};

/// The most kernels of a kernel set, with those that list groups, pack, and reduce slices or
/// totals.
const MAX_KERNELS: usize = 12;
/// Row counts up to this one have one kernel set, and those past it another.
const SMALL_M: usize = 4096;
/// All row counts from this one on are one class.
pub(super) const MAX_BUCKET: usize = 1 << 18;
/// The batches and rows of the batched runs that the kernel set for a small M must serve too.
const BATCHED_SAMPLES: [[usize; 2]; 2] = [[512, 16], [64, 2048]];
/// The batches of the runs that the kernel set for tiny matrices must serve too.
const MANY_BATCHES: usize = 1 << 17;
/// The groups that a grouped plan's kernel sets are made for.
const USUAL_GROUPS: usize = 8;
/// How many configurations the tuner tries, and how many of them may share a tile.
const CANDIDATES: usize = 24;
const CANDIDATES_PER_TILE: usize = 3;

const UNALIGNED_OUTPUT: &str = " unaligned-output";

/// All that the choice of a configuration depends on. It prints as the end of its problem's name in
/// the tuning file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Class {
    pub(super) batches: usize,
    /// A [bucket](Self::bucket).
    pub(super) m: usize,
    /// Whether the output and the epilogue's inputs have aligned rows.
    pub(super) aligned: bool,
    /// The bytes that must be packed for vector loads: for each row of A, and for each batch of B.
    pub(super) packed_bytes: [usize; 2],
    /// The loads that can do without that, if the operands' rows are contiguous.
    pub(super) in_place: Option<Reads>,
}

impl Class {
    /// The row count that stands for all near it.
    pub(super) fn bucket(m: usize) -> usize {
        match m {
            ..=8 => m.max(1),
            9..=256 => m.next_multiple_of(8),
            _ => m.min(MAX_BUCKET).next_multiple_of(64),
        }
    }

    /// Whether the class that prints as this has an aligned output.
    pub(super) fn names_aligned(name: &str) -> bool {
        !name.contains(UNALIGNED_OUTPUT)
    }

    fn has_unaligned_operands(&self) -> bool {
        self.packed_bytes != [0; 2]
    }
}

impl fmt::Display for Class {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let flags = [
            (!self.aligned, UNALIGNED_OUTPUT),
            (self.has_unaligned_operands(), " unaligned-operands"),
            (
                self.has_unaligned_operands() && self.in_place.is_none(),
                " strided",
            ),
            (self.in_place == Some(Reads::Words), " words"),
        ];
        write!(f, "m={} batches={}", self.m, self.batches)?;
        flags
            .into_iter()
            .filter(|(is_set, _)| *is_set)
            .try_for_each(|(_, flag)| f.write_str(flag))
    }
}

pub(super) struct Heuristic {
    model: Model,
    layout: Layout,
    /// By whether the output is aligned, and whether M is large. In a set, `split_k: 2` stands for
    /// any number of slices.
    kernel_sets: [[OnceLock<Vec<Config>>; 2]; 2],
}

impl Heuristic {
    pub(super) fn new(model: Model, layout: Layout) -> Self {
        Self {
            model: model.for_gemm(layout.problem.is_grouped),
            layout,
            kernel_sets: Default::default(),
        }
    }

    /// A forced or tuned configuration with no more slices than K has blocks, or why it cannot run.
    pub(super) fn check(&self, config: Config) -> Result<Config> {
        let Problem { k, may_split, .. } = self.layout.problem;
        ensure!(
            may_split || config.split_k == 1,
            NAME,
            "{config}: this plan never splits K"
        );
        ensure!(
            may_split || !config.is_gemv(),
            NAME,
            "{config}: this plan's threads never share K"
        );
        ensure!(
            may_split || !config.is_simt(),
            NAME,
            "{config}: this plan takes only kernels that add in the tensor cores' order"
        );
        ensure!(
            self.layout.problem.may_share_k || !config.shares_k(),
            NAME,
            "{config}: this plan's warps never share K"
        );
        self.model.check(config)?;
        let k_blocks = k.div_ceil(config.tile[2] as usize).max(1);
        Ok(Config {
            split_k: config.split_k.min(k_blocks as u32),
            ..config
        })
    }

    /// The fastest of the kernel set.
    pub(super) fn choose(&self, class: &Class) -> Result<Config> {
        let kernel_set = self.kernel_set(class.aligned, class.m > SMALL_M);
        let estimates = kernel_set
            .iter()
            .filter_map(|&config| self.estimate(config, class));
        let best = estimates.min_by(|a, b| a.0.total_cmp(&b.0));
        best.map(|(_, config)| config)
            .ok_or_else(|| Error::invalid(NAME, "no configuration suits this problem"))
    }

    /// What the tuner tries: the default, and then the fastest of all by the model, with no tile
    /// too often.
    pub(super) fn candidates(&self, class: &Class) -> Result<Vec<Config>> {
        let (model, size) = self.model_of(class);
        let mut estimates = Vec::new();
        for estimate in self
            .space(&[*class])
            .into_iter()
            .filter_map(|config| self.estimate(config, class))
        {
            let fewer_slices = Config {
                split_k: estimate.1.split_k / 2,
                ..estimate.1
            };
            estimates.push(estimate);
            if fewer_slices.split_k > 1 {
                estimates.push((model.cycles(&fewer_slices, size), fewer_slices));
            }
        }
        estimates.sort_by(|a, b| a.0.total_cmp(&b.0));

        let mut candidates = vec![self.choose(class)?];
        for (_, config) in estimates {
            let alike = candidates
                .iter()
                .filter(|other| other.tile == config.tile)
                .count();
            if candidates.len() < CANDIDATES
                && alike < CANDIDATES_PER_TILE
                && !candidates.contains(&config)
            {
                candidates.push(config);
            }
        }
        Ok(candidates)
    }

    /// All that a run of up to so many rows can be given by default.
    pub(super) fn kernel_sets(&self, aligned: bool, max_m: usize) -> Vec<Config> {
        let small = self.kernel_set(aligned, false);
        let large = if max_m > SMALL_M {
            self.kernel_set(aligned, true)
        } else {
            &[]
        };
        small
            .iter()
            .chain(large.iter().filter(|config| !small.contains(config)))
            .copied()
            .collect()
    }

    pub(super) fn model_of(&self, class: &Class) -> (Model, Size) {
        let Problem {
            n, k, is_grouped, ..
        } = self.layout.problem;
        // Groups are taken to be uneven: each has its share of the rows, and a quarter more for its
        // partial tile.
        let (batches, m) = match is_grouped {
            true => (
                class.batches.min(class.m),
                (5 * class.m).div_ceil(4 * class.batches.max(1)),
            ),
            false => (class.batches, class.m),
        };
        let [per_row, per_b] = class.packed_bytes;
        let unaligned_bytes =
            batches.saturating_mul(m.saturating_mul(per_row).saturating_add(per_b));
        let size = Size {
            unaligned_bytes,
            is_guess: is_grouped,
            ..Size::new(batches, [m, n, k])
        };
        (self.model.with_aligned(class.aligned), size)
    }

    /// The cycles of a configuration, and the configuration with its best number of slices, if it
    /// can serve the class.
    fn estimate(&self, config: Config, class: &Class) -> Option<(f64, Config)> {
        if config.reads() != Reads::Vectors && Some(config.reads()) > class.in_place {
            return None;
        }
        let (model, size) = self.model_of(class);
        let config = if config.split_k > 1 {
            model.split(config, size)?
        } else {
            config
        };
        Some((model.cycles(&config, size), config))
    }

    /// All that suit some classes of one alignment. Those that can split K are there twice, once
    /// with `split_k: 2`.
    fn space(&self, classes: &[Class]) -> Vec<Config> {
        let Problem {
            n,
            k,
            may_split,
            may_share_k,
            ..
        } = self.layout.problem;
        let model = self.model.with_aligned(classes[0].aligned).with_depth(k);
        let narrow_reads = BTreeSet::from_iter(classes.iter().filter_map(|class| class.in_place));
        let is_small = classes.iter().all(|class| class.m <= SMALL_M);

        let mut configs = model.candidates(n);
        configs.retain(|config| is_small || !config.is_swap_ab());
        configs.retain(|config| may_share_k || !config.shares_k());
        let is_packed = model.arithmetic.packed.is_some();
        if !is_packed {
            configs.extend(
                narrow_reads
                    .iter()
                    .flat_map(|&reads| model.unaligned(n, reads)),
            );
        }
        if !may_split {
            return configs;
        }
        if !is_packed {
            let reads = narrow_reads.into_iter().chain([Reads::Vectors]);
            configs
                .extend(reads.flat_map(|reads| [model.gemv(reads), model.simt(n, reads)].concat()));
        }
        // A GEMV that could have more warps for K needs no more blocks for it.
        let splittable = configs
            .iter()
            .filter(|config| !config.is_gemv() || config.warps() == 16);
        let split = splittable.map(|&config| Config {
            split_k: 2,
            ..config
        });
        configs
            .iter()
            .copied()
            .chain(split.filter(|&config| model.check(config).is_ok()))
            .collect()
    }

    /// The classes of dense runs that a kernel set is made for.
    fn samples(&self, aligned: bool, is_large: bool) -> Vec<Class> {
        let is_grouped = self.layout.problem.is_grouped;
        let dense = |batches, m| {
            let factors = self
                .layout
                .dense_factors(batches, m)
                .expect("the samples are within the limits");
            self.layout.class(&factors, aligned)
        };
        // Four row counts for each doubling, every other one odd. Powers of two are the most usual,
        // and count twice.
        let count = |step: u32| {
            let bucket = Class::bucket(2f64.powf(f64::from(step) / 4.0).round() as usize);
            bucket - usize::from(step > 16 && step % 2 == 1)
        };
        let counts = (0..60)
            .chain((0..=72).step_by(4))
            .map(count)
            .filter(|&m| (m > SMALL_M) == is_large);
        let mut samples =
            Vec::from_iter(counts.map(|m| dense(if is_grouped { USUAL_GROUPS } else { 1 }, m)));
        if !is_large && !is_grouped {
            samples.extend(BATCHED_SAMPLES.map(|[batches, m]| dense(batches, m)));
            let Problem { n, k, .. } = self.layout.problem;
            if self.model.with_depth(k).is_tiny(n) {
                samples.extend([1, n.max(k)].map(|m| dense(MANY_BATCHES, m)));
            }
        }
        samples
    }

    /// The few configurations that together come nearest to the best for all samples.
    fn kernel_set(&self, aligned: bool, is_large: bool) -> &[Config] {
        self.kernel_sets[usize::from(aligned)][usize::from(is_large)].get_or_init(|| {
            let samples = self.samples(aligned, is_large);
            let rated = |config| {
                let cycles = |class| {
                    self.estimate(config, class)
                        .map_or(f64::INFINITY, |(cycles, _)| cycles)
                };
                (config, Vec::from_iter(samples.iter().map(cycles)))
            };
            let Problem {
                may_split,
                is_grouped,
                ..
            } = self.layout.problem;
            let packs = samples.iter().any(Class::has_unaligned_operands);
            let helpers = [
                may_split,
                is_grouped,
                packs,
                self.layout.reorders,
                self.layout.activations.is_some(),
                self.model.has_other_outputs(),
            ];
            let room = MAX_KERNELS - helpers.into_iter().filter(|&is_needed| is_needed).count();
            kernel_set::select(self.space(&samples).into_iter().map(rated).collect(), room)
        })
    }
}
