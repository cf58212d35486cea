//! NCCL: collectives, and messages between GPUs.
//!
//! Every rank must queue the same collectives in the same order, with the same types and lengths.
//! One rank cannot check that, and otherwise the results are wrong or never come. Wait with
//! [`Communicator::wait`], which turns a peer's death into an error: a plain
//! [`Stream::synchronize`] would wait for ever.
//!
//! Communicators on one GPU can deadlock each other, unless one thread at a time queues their work,
//! in the same order on every rank.
//!
//! ```no_run
#![doc = include_str!("../../examples/nccl.rs")]
//! ```

mod connection;
mod operation;

use std::sync::atomic::{AtomicPtr, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;
use std::{mem, ptr};

use bytemuck::{Pod, Zeroable};
use warploom_cuda::{Buffer, Context, Stream};
use warploom_sys::Version;
use warploom_sys::nccl::*;

use crate::Result;
use crate::handle::{lock, same_context};
use connection::{Connection, started};

pub use operation::{Operation, Reduction};

const OPERATION: &str = "nccl";

/// The version of the library, which is loaded if need be.
pub fn version() -> Result<Version> {
    Ok(LIBRARY.version()?)
}

/// Where the ranks of a communicator meet. One makes it, and sends its bytes to the others by any
/// means.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(transparent)]
pub struct UniqueId(pub [u8; 128]);

impl UniqueId {
    /// A new one. This process listens for the ranks, and must live until they have all joined.
    pub fn new() -> Result<Self> {
        // SAFETY: the call only writes its output.
        let id: ncclUniqueId = unsafe { get!(ncclGetUniqueId(_)) }?;
        Ok(Self(bytemuck::cast(id.internal)))
    }
}

/// One rank's end of a set of GPUs. No call blocks for longer than its timeout, and any thread can
/// [`abort`](Self::abort) it meanwhile.
#[derive(Debug)]
pub struct Communicator {
    connection: Arc<Connection>,
    /// NCCL takes one thread's calls at a time, until they are no longer in progress.
    turn: Mutex<()>,
    /// Empty. Every operation writes it, which holds them to one order across streams and graphs.
    order: Buffer<u8>,
    rank: usize,
    size: usize,
}

impl Communicator {
    /// Joins as `rank` of `size`, and waits for the others. The context must be a primary one.
    pub fn new(
        context: &Context,
        id: UniqueId,
        rank: usize,
        size: usize,
        timeout: Duration,
    ) -> Result<Self> {
        require!(
            rank < size && size <= i32::MAX as usize,
            OPERATION,
            "there is no rank {rank} among {size}"
        );
        // NCCL's threads select the GPU through the runtime API.
        let is_primary = *context == Context::new(context.device().ordinal)?;
        require!(
            is_primary,
            OPERATION,
            "it needs the primary context, which `Context::new` gives"
        );
        let (_current, mut raw) = (context.make_current()?, ptr::null_mut());
        let id = ncclUniqueId {
            internal: bytemuck::cast(id.0),
        };
        // SAFETY: the configuration is whole, and the handle is written before the call returns.
        let outcome = unsafe {
            ncclCommInitRankConfig(&mut raw, size as i32, id, rank as i32, &mut nonblocking())
        };
        started("ncclCommInitRankConfig", outcome)?;
        Self::connect(context, raw, timeout)
    }

    fn connect(context: &Context, raw: ncclComm_t, timeout: Duration) -> Result<Self> {
        let connection = Arc::new(Connection::new(context, raw, timeout));
        connection.settle()?;
        let (mut rank, mut size) = (0, 0);
        // SAFETY: the communicator is ready, and the calls only write their outputs.
        let ask = |raw| unsafe {
            call!(ncclCommUserRank(raw, &mut rank)).and(call!(ncclCommCount(raw, &mut size)))
        };
        connection.with(ask)?;
        let order = context.stream()?.alloc(0)?;
        Ok(Self {
            connection,
            turn: Mutex::new(()),
            order,
            rank: rank as usize,
            size: size as usize,
        })
    }

    /// This rank's number, from 0.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.size
    }

    /// The library's handle, which is dead after an abort. Its calls do not block, and may be left
    /// in progress.
    pub fn raw(&self) -> Result<ncclComm_t> {
        self.connection.with(Ok)
    }

    /// Queues one operation. It can be captured.
    pub fn run(&self, stream: &Stream, operation: Operation<'_>) -> Result<()> {
        self.group(stream, [operation])
    }

    /// Queues operations that make progress together, as a send and a receive must when two ranks
    /// exchange buffers.
    pub fn group<'a>(
        &self,
        stream: &Stream,
        operations: impl IntoIterator<Item = Operation<'a>>,
    ) -> Result<()> {
        let (connection, operations) = (&self.connection, Vec::from_iter(operations));
        operations
            .iter()
            .try_for_each(|operation| operation.check(self.rank, self.size))?;
        same_context(&connection.context, stream)?;
        let accesses = operations
            .iter()
            .flat_map(Operation::accesses)
            .chain([self.order.allocation().write()]);
        let (accesses, _turn) = (Vec::from_iter(accesses), lock(&self.turn));
        // SAFETY: each operation's buffers are as long as it says, and are among the accesses. Once
        // the communicator has settled, all its work is on the stream.
        unsafe {
            stream.submit(&accesses, &[connection, &connection.graphs], |stream| {
                let queued = connection.with(|raw| {
                    call!(ncclGroupStart())?;
                    let queued = operations
                        .iter()
                        .try_for_each(|it| it.queue(self.rank, self.size, raw, stream));
                    queued.and(started("ncclGroupEnd", ncclGroupEnd()))
                });
                queued.and(connection.settle())
            })
        }
    }

    /// Makes a communicator of the ranks that give each `color`, in the order of their `key`s.
    /// Every rank must call it; one with no colour joins none. [Wait](Self::wait) for queued
    /// operations first, or NCCL may deadlock.
    pub fn split(&self, color: Option<u16>, key: i32) -> Result<Option<Self>> {
        let (parent, _turn) = (&self.connection, lock(&self.turn));
        let _current = parent.context.make_current()?;
        // One of NCCL's threads writes it, perhaps even after a failure.
        let child = mem::ManuallyDrop::new(Box::new(AtomicPtr::default()));
        let group = color.map_or(NCCL_SPLIT_NOCOLOR, i32::from);
        // SAFETY: the place for the handle lives until it has been written. The child takes its
        // parent's configuration.
        let split =
            |raw| unsafe { ncclCommSplit(raw, group, key, child.as_ptr(), ptr::null_mut()) };
        parent.with(|raw| started("ncclCommSplit", split(raw)))?;
        parent.poll::<crate::Error>(parent.timeout, || {
            Ok(color.is_none() || !child.load(Ordering::Acquire).is_null())
        })?;
        let raw = mem::ManuallyDrop::into_inner(child).into_inner();
        color
            .map(|_| Self::connect(&parent.context, raw, parent.timeout))
            .transpose()
    }

    /// The error, such as a peer's death, that NCCL has met in the background, if there is one.
    pub fn check(&self) -> Result<()> {
        self.connection.is_settled().map(drop)
    }

    /// Waits for the stream. If NCCL fails, or the time runs out, it [aborts](Self::abort), and
    /// says why.
    pub fn wait(&self, stream: &Stream, timeout: Duration) -> Result<()> {
        self.wait_until(timeout, || Ok(stream.is_done()?))
    }

    /// The same for any condition: that an event is done, say, while later work goes on.
    pub fn wait_until<E>(
        &self,
        timeout: Duration,
        is_done: impl Fn() -> Result<bool, E>,
    ) -> Result<(), E>
    where
        E: From<crate::Error>,
    {
        self.connection.poll(timeout, is_done)
    }

    /// Ends its work on the GPU, whose results are then meaningless, and makes every later call an
    /// error.
    ///
    /// NCCL frees it only once the graphs that captured its work have been dropped.
    pub fn abort(&self) {
        self.connection.abort();
    }
}

/// The header's `NCCL_CONFIG_INITIALIZER`, but for calls that do not block.
fn nonblocking() -> ncclConfig_t {
    const UNSET: i32 = i32::MIN;
    ncclConfig_t {
        size: size_of::<ncclConfig_t>(),
        magic: 0xcafe_beef,
        version: NCCL_VERSION_CODE,
        blocking: 0,
        cgaClusterSize: UNSET,
        minCTAs: UNSET,
        maxCTAs: UNSET,
        netName: ptr::null(),
        splitShare: UNSET,
        trafficClass: UNSET,
        commName: ptr::null(),
        collnetEnable: UNSET,
        CTAPolicy: UNSET,
        shrinkShare: UNSET,
        nvlsCTAs: UNSET,
        nChannelsPerNetPeer: UNSET,
        nvlinkCentricSched: UNSET,
        graphUsageMode: UNSET,
        numRmaCtx: UNSET,
        maxP2pPeers: UNSET,
        graphStreamOrdering: UNSET,
        launchOrderImplicit: UNSET,
        numRmaSig: UNSET,
        rmaEagerInit: UNSET,
        hostCftMode: UNSET,
        nvlsHostMode: UNSET,
    }
}
