//! Branches and loops in a graph, which the GPU decides without the host.
//!
//! A node's body is a graph of its own. To record one, the stream's capture is ended, begun again
//! into the body, and afterwards once more into the graph around it. So the work in a body uses the
//! same stream as the rest, and adds to the same sets of reads and writes.

use std::ffi::c_void;
use std::sync::atomic::{AtomicU64, Ordering};
use std::{ptr, slice};

use warploom_sys::driver::{
    CUDA_CONDITIONAL_NODE_PARAMS, CUgraph, CUgraph_st, CUgraphConditionalHandle,
    CUgraphConditionalNodeType as NodeType, CUgraphNode, CUgraphNodeParams, CUgraphNodeType,
};

use super::{CAPTURE_MODE, Capture, Template};
use crate::stream::order::{Mode, hold_for_recording};
use crate::{
    BufferView, BufferViewMut, Error, Function, GreenContext, Handle, KeepAlive, LaunchConfig,
    Result, Stream, Version, lock,
};

/// The CUDA from which a body can hold copies and fills as well as kernels.
const ONE_BODY: Version = Version::new(12, 4);
/// The CUDA that brought `else` and `switch`.
const SEVERAL_BODIES: Version = Version::new(12, 8);

impl Stream {
    /// In a [capture](Self::capture), records `body` as a loop that runs while `condition`, one
    /// value, is not zero. The GPU tests it before each turn. `body` is called once, and is lent
    /// the condition, which it must write. Needs CUDA 12.4.
    ///
    /// Loops and branches nest. If a body fails, so does the whole capture.
    ///
    /// ```no_run
    /// # let stream = warploom_cuda::Context::new(0)?.stream()?;
    /// let mut queue = stream.upload(&[7u32, 8, 0, 9])?;
    /// let mut rest = stream.zeros::<u32>(3)?;
    /// let mut head = stream.upload(&[1u32])?;
    /// // Pops values until it has popped a zero.
    /// let graph = stream.capture(|| {
    ///     stream.repeat_while(&mut head, |head| {
    ///         stream.copy(queue.slice(..1)?, head)?;
    ///         stream.copy(queue.slice(1..)?, &mut rest)?;
    ///         stream.copy(&rest, queue.slice_mut(..3)?)
    ///     })
    /// })?;
    /// stream.replay(&graph)?;
    /// assert_eq!(stream.download(&queue)?[0], 9);
    /// # Ok::<(), warploom_cuda::Error>(())
    /// ```
    pub fn repeat_while<'a, E: From<Error>>(
        &self,
        condition: impl Into<BufferViewMut<'a, u32>>,
        body: impl FnOnce(BufferViewMut<'_, u32>) -> Result<(), E>,
    ) -> Result<(), E> {
        let mut condition = condition.into();
        let kind = NodeType::CU_GRAPH_COND_TYPE_WHILE;
        let node = Conditional::add(self, "repeat_while", kind, 1, condition.view())?;
        node.begin_body(0)?;
        let earlier_writes = node.writes_to(condition.view())?;
        body(condition.view_mut())?;
        require!(
            node.writes_to(condition.view())? > earlier_writes,
            "repeat_while",
            "the body does not write the condition, so the loop would never end"
        );
        node.with_capture(|capture| node.set(capture, condition.view()))?;
        Ok(node.finish()?)
    }

    /// In a [capture](Self::capture), records `body` as work that runs only if `condition`, one
    /// value, is not zero by then. Needs CUDA 12.4.
    ///
    /// ```no_run
    /// # let stream = warploom_cuda::Context::new(0)?.stream()?;
    /// let overflowed = stream.upload(&[1u32])?;
    /// let mut gradients = stream.upload(&[f32::INFINITY; 4])?;
    /// let graph = stream.capture(|| stream.run_if(&overflowed, || stream.fill(&mut gradients, 0.0)))?;
    /// # Ok::<(), warploom_cuda::Error>(())
    /// ```
    pub fn run_if<'a, E: From<Error>>(
        &self,
        condition: impl Into<BufferView<'a, u32>>,
        body: impl FnOnce() -> Result<(), E>,
    ) -> Result<(), E> {
        let kind = NodeType::CU_GRAPH_COND_TYPE_IF;
        let condition = condition.into();
        let mut body = Some(body);
        Conditional::add(self, "run_if", kind, 1, condition)?
            .record(condition, |_| body.take().map_or(Ok(()), |body| body()))
    }

    /// As [`run_if`](Self::run_if), with two branches: `branch(true)` records the one for a value
    /// that is not zero, and `branch(false)` the other. One closure records both, so that both can
    /// write the same buffer. Needs CUDA 12.8.
    ///
    /// ```no_run
    /// # let stream = warploom_cuda::Context::new(0)?.stream()?;
    /// # let (is_even, mut sign) = (stream.zeros::<u32>(1)?, stream.zeros::<i32>(1)?);
    /// let graph = stream.capture(|| {
    ///     stream.if_else(&is_even, |even| stream.fill(&mut sign, if even { 1 } else { -1 }))
    /// })?;
    /// # Ok::<(), warploom_cuda::Error>(())
    /// ```
    pub fn if_else<'a, E: From<Error>>(
        &self,
        condition: impl Into<BufferView<'a, u32>>,
        mut branch: impl FnMut(bool) -> Result<(), E>,
    ) -> Result<(), E> {
        let kind = NodeType::CU_GRAPH_COND_TYPE_IF;
        let condition = condition.into();
        Conditional::add(self, "if_else", kind, 2, condition)?
            .record(condition, |index| branch(index == 0))
    }

    /// As [`if_else`](Self::if_else), with `cases` branches, of which `case(n)` records the one that
    /// runs if `index` is `n`. For any other value none runs. Needs CUDA 12.8.
    ///
    /// ```no_run
    /// # let stream = warploom_cuda::Context::new(0)?.stream()?;
    /// # let (level, mut rate) = (stream.zeros::<u32>(1)?, stream.zeros::<f32>(1)?);
    /// let rates = [0.1, 0.01, 0.001];
    /// let graph = stream.capture(|| {
    ///     stream.switch(&level, 3, |level| stream.fill(&mut rate, rates[level as usize]))
    /// })?;
    /// # Ok::<(), warploom_cuda::Error>(())
    /// ```
    pub fn switch<'a, E: From<Error>>(
        &self,
        index: impl Into<BufferView<'a, u32>>,
        cases: u32,
        case: impl FnMut(u32) -> Result<(), E>,
    ) -> Result<(), E> {
        require!(cases > 0, "switch", "there are no cases");
        let kind = NodeType::CU_GRAPH_COND_TYPE_SWITCH;
        let index = index.into();
        Conditional::add(self, "switch", kind, cases, index)?.record(index, case)
    }
}

/// What a capture knows of its conditional nodes.
#[derive(Default)]
pub(crate) struct ControlFlow {
    /// The capture is to become a child graph, which can hold none.
    pub(super) is_child: bool,
    /// The kernel that gives a node its value, loaded for the first.
    setter: Option<Function>,
    /// The outermost graph, once the driver has handed it over.
    root: Option<Handle<CUgraph_st>>,
    /// The nodes whose bodies are being recorded, outermost first.
    open: Vec<u64>,
    /// The driver is between two captures, and would run what it was given.
    is_paused: bool,
    has_failed: bool,
}

impl ControlFlow {
    pub(super) fn has_nodes(&self) -> bool {
        self.setter.is_some()
    }

    /// Refuses to go on with a graph that has half a node.
    pub(crate) fn check(&self, operation: &'static str) -> Result<()> {
        require!(
            !self.has_failed,
            operation,
            "a loop or a branch of this capture has failed"
        );
        Ok(())
    }

    /// Ends the driver's capture, and notes the graph if it is the outermost.
    fn pause(&mut self, stream: &Stream) -> Result<()> {
        let mut graph = CUgraph::default();
        self.is_paused = true;
        // The driver does not say who owns a graph whose capture it has invalidated, so after a
        // failure it is forgotten.
        let root = self.root.take();
        // SAFETY: the stream is alive, and the call only writes its output.
        unsafe { call!(cuStreamEndCapture(stream.raw(), &mut graph)) }?;
        self.root = root.or(Some(Handle(graph)));
        Ok(())
    }

    /// Moves the stream's capture to `graph`, behind some of its nodes.
    fn redirect(&mut self, stream: &Stream, graph: CUgraph, after: &[CUgraphNode]) -> Result<()> {
        self.pause(stream)?;
        let list = after.first().map_or(ptr::null(), |_| after.as_ptr());
        // SAFETY: the graph is the root or one of its bodies, and the nodes are its own.
        unsafe {
            call!(cuStreamBeginCaptureToGraph(
                stream.raw(),
                graph,
                list,
                ptr::null(),
                after.len(),
                CAPTURE_MODE
            ))
        }?;
        self.is_paused = false;
        Ok(())
    }

    /// Ends the capture for good. Gives the outermost graph, if there is one to destroy, and
    /// whether it is whole.
    pub(super) fn end(&mut self, stream: &Stream) -> (Option<Template>, Result<()>) {
        self.has_failed |= !self.open.is_empty();
        let ended = if self.is_paused {
            Ok(())
        } else {
            self.pause(stream)
        };
        let adopt = |root: Handle<_>| Template::new(stream.context(), root.0, Capture::default());
        let template = self.root.take().map(adopt);
        (template, ended.and(self.check("capture")))
    }
}

/// A node whose bodies are being recorded. Dropped unfinished, it fails its capture.
struct Conditional<'a> {
    stream: &'a Stream,
    operation: &'static str,
    /// Tells it from the nodes of clones of the stream, and of later captures.
    id: u64,
    handle: CUgraphConditionalHandle,
    parent: CUgraph,
    raw: CUgraphNode,
    bodies: Vec<CUgraph>,
}

impl<'a> Conditional<'a> {
    /// Adds the node to the capture, behind a kernel that gives it the value of `condition`.
    fn add(
        stream: &'a Stream,
        operation: &'static str,
        kind: NodeType,
        bodies: u32,
        condition: BufferView<u32>,
    ) -> Result<Self> {
        static NODES: AtomicU64 = AtomicU64::new(0);
        let context = stream.context();
        let driver = context.device().driver_version;
        let is_simple = bodies == 1 && kind != NodeType::CU_GRAPH_COND_TYPE_SWITCH;
        let needed = if is_simple { ONE_BODY } else { SEVERAL_BODIES };
        require!(
            driver >= needed,
            operation,
            "it needs a driver for CUDA {needed} or later, and this one is for {driver}"
        );
        require!(
            condition.len() == 1,
            operation,
            "the condition has {} values, not one",
            condition.len()
        );
        stream.check_reach(operation, Mode::Kernel, &[condition.allocation().read()])?;

        let _current = context.make_current()?;
        // Declared before the lock, which its drop takes.
        let mut node;
        let mut capture = lock(&stream.0.capture);
        let Some(capture) = &mut *capture else {
            return Err(invalid!(
                operation,
                "it is a node of a graph: call it inside `Stream::capture`"
            ));
        };
        require!(
            !capture.flow.is_child,
            operation,
            "a builder's node cannot hold a loop or a branch: use `Stream::capture`"
        );
        require!(
            !stream.is_borrowed(),
            operation,
            "another library's capture cannot be given a loop or a branch"
        );
        capture.flow.check(operation)?;
        node = Self {
            stream,
            operation,
            id: NODES.fetch_add(1, Ordering::Relaxed),
            handle: 0,
            parent: ptr::null_mut(),
            raw: ptr::null_mut(),
            bodies: Vec::new(),
        };
        capture.flow.open.push(node.id);
        node.create(capture, kind, bodies, condition)
            .inspect_err(|_| capture.flow.has_failed = true)?;
        Ok(node)
    }

    fn create(
        &mut self,
        capture: &mut Capture,
        kind: NodeType,
        bodies: u32,
        condition: BufferView<u32>,
    ) -> Result<()> {
        let green = self.stream.0.green.as_ref();
        let context = green.map_or(self.stream.context().raw(), GreenContext::raw);
        (self.parent, _) = self.frontier()?;
        // SAFETY: the graph is being captured, under the lock that the caller holds.
        self.handle = unsafe {
            get!(cuGraphConditionalHandleCreate(
                _,
                self.parent,
                context,
                0,
                0
            ))
        }?;
        self.set(capture, condition)?;

        let (_, after) = self.frontier()?;
        let mut parameters = CUgraphNodeParams {
            type_: CUgraphNodeType::CU_GRAPH_NODE_TYPE_CONDITIONAL,
            ..Default::default()
        };
        parameters.__bindgen_anon_1.conditional = CUDA_CONDITIONAL_NODE_PARAMS {
            handle: self.handle,
            type_: kind,
            size: bodies,
            phGraph_out: ptr::null_mut(),
            ctx: context,
        };
        // SAFETY: the nodes and the handle are the graph's. The driver answers with a list of as
        // many bodies as were asked for.
        unsafe {
            self.raw = get!(cuGraphAddNode(
                _,
                self.parent,
                after.as_ptr(),
                after.len(),
                &mut parameters
            ))?;
            let list = parameters.__bindgen_anon_1.conditional.phGraph_out;
            self.bodies = slice::from_raw_parts(list, bodies as usize).to_vec();
        }
        Ok(())
    }

    /// The graph that the stream is being captured into, and the nodes that its next one follows.
    fn frontier(&self) -> Result<(CUgraph, Vec<CUgraphNode>)> {
        let mut status = Default::default();
        let mut graph = CUgraph::default();
        let mut nodes = ptr::null();
        let mut count = 0;
        // Unless it is asked for the edges, the driver may refuse to answer after a dependent launch.
        let mut edges = ptr::null();
        // SAFETY: the call only writes its outputs. The list lasts until the stream's next call.
        let nodes = unsafe {
            call!(cuStreamGetCaptureInfo_v3(
                self.stream.raw(),
                &mut status,
                ptr::null_mut(),
                &mut graph,
                &mut nodes,
                &mut edges,
                &mut count
            ))?;
            Vec::from_iter((0..count).map(|index| *nodes.add(index)))
        };
        require!(
            !graph.is_null(),
            self.operation,
            "the driver has invalidated the capture"
        );
        Ok((graph, nodes))
    }

    /// Records the kernel that gives the node its value. That kernel faults outside its graph, so
    /// it is launched under the lock that shows the capture to be this node's.
    fn set(&self, capture: &mut Capture, condition: BufferView<u32>) -> Result<()> {
        let setter = match &mut capture.flow.setter {
            Some(setter) => setter.clone(),
            empty => {
                let ptx = include_str!("set_condition.ptx");
                let module = self.stream.context().load_ptx(ptx)?;
                let setter = module.unchecked_function("set_condition")?;
                empty.insert(setter).clone()
            }
        };
        let accesses = [condition.allocation().read()];
        let _held = hold_for_recording(self.operation, &accesses)?;
        capture.collect(&accesses, [&setter.module().loaded as &dyn KeepAlive]);
        let mut values = [self.handle, condition.address()];
        let mut parameters = values
            .each_mut()
            .map(|value| ptr::from_mut(value).cast::<c_void>());
        // SAFETY: the kernel takes a handle of this graph, and the address of a value that it reads.
        LaunchConfig::new([1; 3], [1; 3]).with_raw(self.stream.raw(), |config| unsafe {
            call!(cuLaunchKernelEx(
                config,
                setter.raw(),
                parameters.as_mut_ptr(),
                ptr::null_mut()
            ))
        })
    }

    /// Runs `step` if this is the innermost open node of a sound capture, which a failure spoils.
    fn with_capture<T>(&self, step: impl FnOnce(&mut Capture) -> Result<T>) -> Result<T> {
        let _current = self.stream.context().make_current()?;
        let mut capture = lock(&self.stream.0.capture);
        let is_innermost = |capture: &&mut Capture| capture.flow.open.last() == Some(&self.id);
        let Some(capture) = capture.as_mut().filter(is_innermost) else {
            return Err(invalid!(
                self.operation,
                "a node inside it has failed, or another thread has cut across it"
            ));
        };
        capture.flow.check(self.operation)?;
        step(capture).inspect_err(|_| capture.flow.has_failed = true)
    }

    /// How many pieces of the capture have written the allocation of `condition`.
    fn writes_to(&self, condition: BufferView<u32>) -> Result<usize> {
        self.with_capture(|capture| Ok(capture.writes_to(condition.allocation())))
    }

    fn begin_body(&self, index: u32) -> Result<()> {
        let body = self.bodies[index as usize];
        self.with_capture(|capture| capture.flow.redirect(self.stream, body, &[]))
    }

    /// Records each body of a branch.
    fn record<E: From<Error>>(
        self,
        condition: BufferView<u32>,
        mut body: impl FnMut(u32) -> Result<(), E>,
    ) -> Result<(), E> {
        for index in 0..self.bodies.len() as u32 {
            self.begin_body(index)?;
            body(index)?;
            // The driver does not promise to run an empty body, so one gets a kernel that changes
            // nothing.
            self.with_capture(|capture| match self.frontier()?.1[..] {
                [] => self.set(capture, condition),
                _ => Ok(()),
            })?;
        }
        Ok(self.finish()?)
    }

    /// Goes on with the graph around it.
    fn finish(self) -> Result<()> {
        self.with_capture(|capture| {
            capture
                .flow
                .redirect(self.stream, self.parent, &[self.raw])?;
            capture.flow.open.pop();
            Ok(())
        })
    }
}

impl Drop for Conditional<'_> {
    fn drop(&mut self) {
        if let Some(capture) = &mut *lock(&self.stream.0.capture) {
            capture.flow.has_failed |= capture.flow.open.contains(&self.id);
        }
    }
}
