//! Which tokens of which texts make a step, and which pages each text has. It knows nothing of a device.

use std::collections::{BTreeMap, VecDeque};

use super::{End, Limits, Request, Sampler, TextId, Token};
use crate::llama::PAGE;

/// What one text brings to a step.
pub struct Row<'a> {
    pub input: Input<'a>,
    /// The tokens that it has in the cache after the step.
    pub length: usize,
    pub pages: &'a [u32],
    pub sampler: Sampler,
}

#[derive(Clone, Copy)]
pub enum Input<'a> {
    /// A chunk of its prompt.
    Prompt(&'a [u32]),
    /// The token that the step before drew for this row, which the host may not have seen yet.
    Drawn(usize),
}

impl Input<'_> {
    pub fn len(self) -> usize {
        match self {
            Self::Prompt(chunk) => chunk.len(),
            Self::Drawn(_) => 1,
        }
    }
}

/// The text that each row of a step draws a token for. A chunk that does not end its prompt has none.
pub type Draws = Vec<Option<TextId>>;

struct Text {
    request: Request,
    pages: Vec<u32>,
    /// The tokens that the steps so far put in the cache.
    cached: usize,
    /// Its row in the latest step that it was in.
    row: usize,
    /// The tokens that it has been given.
    written: usize,
}

/// The tokens that a text puts in the cache: all but its last.
fn cached_at_most(request: &Request) -> usize {
    request.prompt.len() + request.tokens - 1
}

pub struct Scheduler {
    limits: Limits,
    waiting: VecDeque<(TextId, Request)>,
    /// In the order of their arrival, so those that decode come before those with prompts to read.
    running: BTreeMap<TextId, Text>,
    free_pages: Vec<u32>,
    arrivals: u64,
}

impl Scheduler {
    pub fn new(limits: Limits) -> Self {
        Self {
            limits,
            waiting: VecDeque::new(),
            running: BTreeMap::new(),
            free_pages: (0..limits.pages() as u32).collect(),
            arrivals: 0,
        }
    }

    pub fn texts(&self) -> usize {
        self.waiting.len() + self.running.len()
    }

    pub fn add(&mut self, request: Request) -> TextId {
        let id = TextId(self.arrivals);
        self.arrivals += 1;
        self.waiting.push_back((id, request));
        id
    }

    /// A step in flight may still use its pages, but a stream runs that before any step that is given
    /// them.
    pub fn remove(&mut self, id: TextId) {
        self.waiting.retain(|(other, _)| *other != id);
        if let Some(text) = self.running.remove(&id) {
            self.free_pages.extend(text.pages);
        }
    }

    /// A text takes all the pages that it can need at once, so none has to give way later.
    fn admit(&mut self) {
        let pages_of = |request: &Request| cached_at_most(request).div_ceil(PAGE);
        while self.running.len() < self.limits.texts
            && let Some((id, request)) = (self.waiting)
                .pop_front_if(|(_, request)| pages_of(request) <= self.free_pages.len())
        {
            let left = self.free_pages.len() - pages_of(&request);
            let text = Text {
                request,
                pages: self.free_pages.split_off(left),
                cached: 0,
                row: 0,
                written: 0,
            };
            self.running.insert(id, text);
        }
    }

    /// The rows of the next step. Each text that decodes is in every step.
    pub fn next_step(&mut self) -> (Vec<Row<'_>>, Draws) {
        self.admit();
        let mut rows = Vec::new();
        let mut draws = Vec::new();
        let mut room = self.limits.step_tokens;
        for (&id, text) in &mut self.running {
            let request = &text.request;
            if room == 0 || text.cached == cached_at_most(request) {
                continue;
            }
            let input = match request.prompt.get(text.cached..) {
                None | Some([]) => Input::Drawn(text.row),
                Some(unread) => Input::Prompt(&unread[..unread.len().min(room)]),
            };
            room -= input.len();
            text.cached += input.len();
            text.row = rows.len();
            draws.push((text.cached >= request.prompt.len()).then_some(id));
            rows.push(Row {
                input,
                length: text.cached,
                pages: &text.pages,
                sampler: request.sampler,
            });
        }
        (rows, draws)
    }

    /// Gives a text its next token, unless it has ended meanwhile.
    pub fn deliver(&mut self, id: TextId, token: u32) -> Option<Token> {
        let text = self.running.get_mut(&id)?;
        text.written += 1;
        let end = if text.request.stop_tokens.contains(&token) {
            Some(End::Stop)
        } else {
            (text.written == text.request.tokens).then_some(End::Length)
        };
        if end.is_some() {
            self.remove(id);
        }
        Some(Token {
            text: id,
            id: token,
            end,
        })
    }
}
