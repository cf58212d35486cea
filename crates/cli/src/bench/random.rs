//! Random problems of every operator, from a seed.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::RangeInclusive;

use anyhow::{Context, Result, ensure};
use bytesize::ByteSize;
use clap::Args;
use fastrand::Rng;
use warploom::Device;

use crate::draw::Draw;
use crate::entry::Entry;
use crate::workload::{self, Request, Workload};
use crate::{operators, parallel};

/// How many problems are drawn to find one that is valid and of the right size.
const ATTEMPTS: usize = 1000;
/// How often each is drawn again at another scale.
const CORRECTIONS: usize = 3;
/// With more operations than this for each byte, one problem would take the time of a hundred.
const MAX_INTENSITY: f64 = 1500.0;

#[derive(Args)]
pub struct Random {
    /// So many random problems, of each operator in turn
    #[arg(id = "random", long, value_name = "COUNT", group = "many")]
    pub count: Option<usize>,
    /// What they are drawn from
    #[arg(long, default_value_t = 0, requires = "random")]
    seed: u64,
    /// The least that one must move [default: 16MiB on a GPU, 64KiB on the simulator]
    #[arg(long, value_name = "SIZE", requires = "random")]
    min_bytes: Option<ByteSize>,
    /// The most [default: eight times the least]
    #[arg(long, value_name = "SIZE", requires = "random")]
    max_bytes: Option<ByteSize>,
}

impl Random {
    /// So many of each operator, which move at least so many bytes.
    pub fn of_each_operator(count: usize, min_bytes: ByteSize) -> Self {
        Self {
            count: Some(count * operators::TABLE.len()),
            seed: 0,
            min_bytes: Some(min_bytes),
            max_bytes: None,
        }
    }

    /// The problems of the operators whose names are wanted. An operator's are the same whichever
    /// others are.
    pub fn workloads(
        &self,
        device: &Device,
        is_wanted: &dyn Fn(&str) -> bool,
    ) -> Result<Vec<Workload>> {
        let default = match device.is_gpu() {
            true => ByteSize::mib(16),
            false => ByteSize::kib(64),
        };
        let least = self.min_bytes.unwrap_or(default);
        let most = self
            .max_bytes
            .unwrap_or(ByteSize(least.0.saturating_mul(8)));
        ensure!(
            ByteSize(0) < least && least < most,
            "--min-bytes is {least}, and must be more than nothing and less than --max-bytes, which is {most}"
        );
        let entries = Vec::from_iter(operators::TABLE.iter().filter(|it| is_wanted(it.name)));
        ensure!(!entries.is_empty(), "no operator matches --filter");
        let workload = |index: usize| {
            let entry = entries[index % entries.len()];
            let mut seed = DefaultHasher::new();
            (self.seed, entry.name, index / entries.len()).hash(&mut seed);
            let mut rng = Rng::with_seed(seed.finish());
            let bytes = least.0 as f64..=most.0 as f64;
            let found = (0..ATTEMPTS).find_map(|_| attempt(entry, device, &bytes, &mut rng));
            found.with_context(|| {
                format!(
                    "--min-bytes: no problem of {} moves {least} to {most}",
                    entry.name
                )
            })
        };
        let workloads = parallel::map(self.count.unwrap_or(0), &workload);
        workloads.into_iter().collect()
    }
}

/// A problem that moves so many bytes, unless the flags that are drawn do not go together.
fn attempt(
    entry: &'static Entry,
    device: &Device,
    range: &RangeInclusive<f64>,
    rng: &mut Rng,
) -> Option<Workload> {
    let alias = (entry.name, &[][..]);
    let command = workload::command(entry, alias).no_binary_name(true);
    let wanted = range.start() * (range.end() / range.start()).powf(rng.f64());
    let seed = rng.u64(..);
    let mut elements = wanted / 4.0;
    for _ in 0..CORRECTIONS {
        let mut draw = Draw::new(seed, elements);
        (entry.draw)(&mut draw);
        let arguments = draw.finish(&command);
        let quoted = |argument: &String| match argument.contains('>') {
            true => format!("'{argument}'"),
            false => argument.clone(),
        };
        let line = Vec::from_iter(arguments.iter().map(quoted)).join(" ");
        let matches = command.clone().try_get_matches_from(&arguments).ok()?;
        let mut request = Request::new(entry, alias, matches).ok()?;
        request.name = Some(format!("{} {line}", entry.name));
        let workload = request.workload(device).ok()?;
        let tensors = workload.tensors_to_check().ok()?;
        let bytes = workload.problem.bytes(&tensors) as f64;
        if range.contains(&bytes) {
            let held = tensors.bytes();
            let operations = workload.problem.operations().unwrap_or(0.0);
            let is_modest = held as f64 <= 8.0 * range.end() && operations <= MAX_INTENSITY * bytes;
            return is_modest.then_some(workload);
        }
        elements *= wanted / bytes;
    }
    None
}
