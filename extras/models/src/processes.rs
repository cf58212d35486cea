//! Runs a program as several ranks on one machine, with a process for each.

use std::env;
use std::io::{self, Read, Write};
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use warploom::Device;
use warploom::cuda::device_count;
use warploom::libs::nccl::{Communicator, UniqueId};

use crate::llama::Ranks;

/// Tells a process which rank it is.
const RANK: &str = "WARPLOOM_MODELS_RANK";
const MAX_RANKS: usize = 64;
const TIMEOUT: Duration = Duration::from_secs(60);

/// One process's part.
pub struct Process {
    /// Its GPU, or if it is alone, perhaps the simulator.
    pub device: Device,
    /// All the processes, unless it is alone.
    pub ranks: Option<Box<dyn Ranks>>,
    /// Whether it is the one that should print.
    pub is_first: bool,
}

/// Calls `work` in each of so many processes, which run this program again with the same arguments.
/// With more ranks than GPUs, they share them.
pub fn run(ranks: usize, work: impl FnOnce(Process) -> Result<()>) -> Result<()> {
    ensure!(
        (1..=MAX_RANKS).contains(&ranks),
        "there may be 1 to {MAX_RANKS} ranks"
    );
    if ranks == 1 {
        return work(Process {
            device: Device::best()?,
            ranks: None,
            is_first: true,
        });
    }
    match env::var(RANK).ok().map(|rank| rank.parse()).transpose()? {
        // Rank 0 is a new process too, because NCCL reads its settings from the environment.
        None => {
            Device::gpu(0).context("several ranks need a GPU")?;
            finish(spawn(0, ranks)?)
        }
        Some(0) => {
            let others = (1..ranks).map(|rank| spawn(rank, ranks));
            let mut others = others.collect::<Result<Vec<_>>>()?;
            let id = UniqueId::new()?;
            for pipe in others.iter_mut().flat_map(|child| &mut child.stdin) {
                pipe.write_all(&id.0)?;
            }
            let outcome = join(id, 0, ranks).and_then(work);
            if outcome.is_err() {
                others.iter_mut().for_each(|child| _ = child.kill());
            }
            others.into_iter().map(finish).fold(outcome, Result::and)
        }
        Some(rank) => {
            let mut id = UniqueId([0; 128]);
            io::stdin().read_exact(&mut id.0)?;
            work(join(id, rank, ranks)?)
        }
    }
}

fn spawn(rank: usize, ranks: usize) -> Result<Child> {
    let mut command = Command::new(env::current_exe()?);
    command
        .args(env::args_os().skip(1))
        .env(RANK, rank.to_string())
        .env("NCCL_SOCKET_IFNAME", "lo")
        .stdin(Stdio::piped());
    if ranks > device_count()? {
        // NCCL lets ranks share a GPU only if they claim different hosts.
        command
            .env("NCCL_HOSTID", format!("host-{rank}"))
            .envs([("NCCL_NET", "Socket"), ("NCCL_RAS_ENABLE", "0")]);
    }
    Ok(command.spawn()?)
}

fn join(id: UniqueId, rank: usize, ranks: usize) -> Result<Process> {
    let device = Device::gpu(rank % device_count()?)?;
    let context = device.context().context("NCCL needs NVIDIA's GPUs")?;
    let communicator = Communicator::new(context, id, rank, ranks, TIMEOUT)?;
    Ok(Process {
        device,
        ranks: Some(Box::new(communicator)),
        is_first: rank == 0,
    })
}

fn finish(mut child: Child) -> Result<()> {
    ensure!(child.wait()?.success(), "a rank failed");
    Ok(())
}
