//! The device's side of an engine: its memory, and a graph for each shape of step.

use std::collections::HashMap;

use anyhow::Result;
use warploom::ops::elementwise::Gather;
use warploom::ops::sample::Sample;
use warploom::prelude::*;
use warploom::{Event, Graph, Staging, ops};

use super::Limits;
use super::scheduler::Row;
use super::shape::Shape;
use super::tables::{self, Tables};
use crate::llama::{Activations, Batch, Cache, Llama, first, first_mut};

/// All that a step reads and writes. Every graph has these same tensors.
struct Step<'a> {
    model: &'a Llama,
    limits: Limits,
    cache: Cache,
    activations: Activations,
    /// See [`tables`].
    tables: Tensor<u8>,
    ids: Tensor<u32>,
    logits: Tensor<f32, 2>,
    gather: Gather<u32, u32>,
    sample: Sample<f32, u32>,
}

impl Step<'_> {
    /// Puts one on a stream: from the tables to a drawn token for each row.
    fn run(&mut self, stream: &Stream, shape: Shape) -> warploom::Result<()> {
        let drawn_bytes = tables::drawn_bytes(self.limits);
        let all = self.tables.view();
        let tables = Tables::new(self.limits, shape, all.slice(0, drawn_bytes..)?)?;
        let ids = first_mut(&mut self.ids, shape.tokens)?;
        (self.gather).run(stream, all.cast::<u32>()?, 0, tables.sources, ids)?;

        let batch = Batch {
            ids: first(&self.ids, shape.tokens)?,
            offsets: tables.offsets,
            lengths: tables.lengths,
            pages: tables.pages,
            is_decode: shape.is_decode,
        };
        let chosen = (!shape.is_decode).then_some(tables.lasts);
        let mut logits = first_mut(&mut self.logits, shape.rows)?;
        self.model.forward(
            stream,
            batch,
            &mut self.cache,
            &mut self.activations,
            chosen,
            logits.view_mut(),
        )?;

        let [drawn, rest] = self.tables.view_mut().split_at(0, drawn_bytes)?;
        let Tables { sampling, .. } = Tables::new(self.limits, shape, rest.view())?;
        let drawn = drawn.cast::<u32>()?.slice(0, ..shape.rows)?;
        self.sample.run(stream, logits.view(), sampling, drawn)
    }

    fn run_each(&mut self, stream: &Stream, shapes: &[Shape]) -> warploom::Result<()> {
        shapes.iter().try_for_each(|&shape| self.run(stream, shape))
    }
}

/// The host's memory for one step's two copies.
struct Copies {
    tables: Staging<u8>,
    drawn: Staging<u32>,
}

/// Names a step in flight.
pub struct Ticket {
    turn: usize,
    mark: Option<Event>,
}

pub struct Runner<'a> {
    stream: Stream,
    step: Step<'a>,
    graphs: HashMap<Shape, Graph>,
    /// Two steps may be in flight, and they take these in turn.
    copies: [Copies; 2],
    turn: usize,
}

impl<'a> Runner<'a> {
    pub fn new(model: &'a Llama, limits: Limits) -> Result<Self> {
        let device = model.device();
        let stream = device.stream()?;
        let shapes = Shape::all(limits);
        let table_bytes = shapes
            .iter()
            .map(|&it| tables::write(limits, it, &[]).len());
        let table_bytes = table_bytes.max().unwrap_or(0);
        let mut step = Step {
            model,
            limits,
            cache: model.cache(&stream, limits.pages(), limits.context)?,
            activations: model.activations(&stream, limits.step_tokens)?,
            tables: stream.zeros([tables::drawn_bytes(limits) + table_bytes])?,
            ids: stream.alloc([limits.step_tokens])?,
            logits: stream.alloc([limits.texts, model.config().vocabulary])?,
            gather: Gather::new(device),
            sample: Sample::new(device),
        };
        let workspace_len = ops::workspace_len(&stream, || step.run_each(&stream, &shapes))?;
        step.activations.workspace = stream.alloc([workspace_len])?;
        let copies = || {
            anyhow::Ok(Copies {
                tables: stream.staging(table_bytes)?,
                drawn: stream.staging(limits.texts)?,
            })
        };
        Ok(Self {
            copies: [copies()?, copies()?],
            turn: 0,
            graphs: HashMap::new(),
            step,
            stream,
        })
    }

    /// Captures those of the shapes that have no graph yet. Their kernels are compiled first, on all
    /// cores.
    fn capture(&mut self, mut shapes: Vec<Shape>) -> Result<()> {
        let Self { stream, step, .. } = self;
        shapes.retain(|shape| !self.graphs.contains_key(shape));
        ops::warm(stream, || step.run_each(stream, &shapes))?;
        for shape in shapes {
            let graph = stream.capture(|| step.run(stream, shape))?;
            self.graphs.insert(shape, graph);
        }
        Ok(())
    }

    pub fn warm(&mut self) -> Result<()> {
        self.capture(Shape::all(self.step.limits))?;
        // A driver gives a graph its memory at the first replay. On the simulator that gains nothing.
        if self.step.model.device().is_gpu() {
            for shape in Shape::all(self.step.limits) {
                let ticket = self.replay(shape, &[])?;
                self.drawn(ticket)?;
            }
        }
        self.synchronize(None)
    }

    /// Queues a step, and does not wait for it.
    pub fn queue(&mut self, rows: &[Row]) -> Result<Ticket> {
        let shape = Shape::of(self.step.limits, rows);
        if !self.graphs.contains_key(&shape) {
            self.capture(vec![shape])?;
        }
        self.replay(shape, rows)
    }

    fn replay(&mut self, shape: Shape, rows: &[Row]) -> Result<Ticket> {
        let Self { stream, step, .. } = self;
        self.turn = (self.turn + 1) % self.copies.len();
        let copies = &mut self.copies[self.turn];
        let bytes = tables::write(step.limits, shape, rows);
        let drawn_bytes = tables::drawn_bytes(step.limits);
        let [drawn, rest] = step.tables.view_mut().split_at(0, drawn_bytes)?;

        stream.upload_async(&bytes, &mut copies.tables, rest.slice(0, ..bytes.len())?)?;
        stream.replay(&self.graphs[&shape])?;
        let drawn = drawn.view().cast()?.slice(0, ..rows.len())?;
        stream.download_async(drawn, &mut copies.drawn)?;
        Ok(Ticket {
            turn: self.turn,
            mark: step.model.mark(stream)?,
        })
    }

    /// Waits for one of the last two steps, and gives the token that each of its rows drew.
    pub fn drawn(&self, ticket: Ticket) -> Result<Vec<u32>> {
        self.step.model.wait_for_ranks(ticket.mark.as_ref())?;
        Ok(self.copies[ticket.turn].drawn.wait()?)
    }

    /// Reports any fault of the kernels so far. It waits for them all, and so for a step that is `queued`.
    pub fn synchronize(&self, queued: Option<&Ticket>) -> Result<()> {
        let mark = queued.and_then(|ticket| ticket.mark.as_ref());
        self.step.model.wait_for_ranks(mark)?;
        Ok(self.stream.synchronize()?)
    }
}
