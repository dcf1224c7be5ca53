//! Which pieces of a transfer are waiting, running, on a stream, or done.
//!
//! A piece is claimed once, and then either run to its end on the host, or queued on a stream until its event passes.
//! Every event costs time in proportion to what it changes, and none allocates a list.

use std::ops::Range;

use smallvec::SmallVec;

use super::events::{Action, Claim, Event, Gate, Room};
use super::fifo::Fifo;
use super::ledger::{self, Entry};
use super::outcome::Outcome;
use super::parts::{Part, Parts, Role, Work};
use crate::error::{Error, Result, error, require, try_grow};
use crate::metrics::counters::Tally;

/// Up to this much crosses the link without a worker's help, which saves two thread wake-ups. It takes under a
/// millisecond, so priority and cancel lose little.
const EAGER_BYTES: u64 = 32 << 20;

struct Stage {
    number: u32,
    /// Its range of `Machine::links`.
    links: Range<usize>,
    is_held: bool,
    is_needed: bool,
    /// Live parts that have pieces which are not on a stream, and that have pieces which are not done.
    unqueued: usize,
    unfinished: usize,
}

/// A part whose pieces are to be queued: all that are left, or only the first.
#[derive(Clone, Copy)]
struct ToQueue {
    part: u32,
    is_lead: bool,
}

pub(crate) struct Machine<W> {
    parts: SmallVec<[Part; 1]>,
    /// One for each part, until the end.
    work: SmallVec<[W; 1]>,
    stages: SmallVec<[Stage; 1]>,
    /// Each stage with each of its parts, in order.
    links: SmallVec<[(u32, u32); 2]>,
    entries: SmallVec<[Entry; 1]>,
    /// The stage number and the number of each copy that shares a part with others, in order.
    sharers: Vec<(u32, u32)>,
    outcome: Outcome,
    /// Why it never started. It tells the end of a transfer that has no position to fail.
    refusal: Option<Box<Error>>,
    to_queue: Fifo<[ToQueue; 2]>,
    actions: Fifo<[Action; 3]>,
    counts: Counts,
    flags: Flags,
}

#[derive(Default)]
struct Counts {
    /// These three are of live parts.
    unqueued: usize,
    unfinished: usize,
    awaiting_gates: usize,
    held_stages: usize,
    hurried_stages: usize,
}

#[derive(Default)]
struct Flags {
    has_started: bool,
    is_abandoned: bool,
    has_asked_to_hurry: bool,
    has_ended: bool,
    /// Whether a waiter might find something new.
    has_news: bool,
}

impl<W: Work> Machine<W> {
    pub fn new(parts: Parts<W>, held: bool) -> Result<Self> {
        let Parts { mut parts, work, stage_numbers: mut numbers, entries, mut sharers, outcome, .. } = parts;
        numbers.sort_unstable();
        numbers.dedup();
        sharers.sort_unstable();
        let mut links = SmallVec::<[(u32, u32); 2]>::new();
        try_grow(&mut links, parts.iter().map(|part| part.stages.len()).sum(), "stages")?;
        for (index, part) in parts.iter_mut().enumerate() {
            for stage in &mut part.stages {
                *stage = numbers.partition_point(|number| number < stage) as u32;
                links.push((*stage, index as u32));
            }
            part.holds += if held { part.stages.len() as u32 } else { 0 };
        }
        links.sort_unstable();
        let (mut stages, mut first) = (SmallVec::<[Stage; 1]>::new(), 0);
        try_grow(&mut stages, numbers.len(), "stages")?;
        let is_work = |part: &Part| part.is_live() && part.unfinished > 0;
        for (index, &number) in numbers.iter().enumerate() {
            let own = first..first + links[first..].partition_point(|&(stage, _)| stage as usize == index);
            let count = links[own.clone()].iter().filter(|&&(_, part)| is_work(&parts[part as usize])).count();
            first = own.end;
            stages.push(Stage {
                number,
                links: own,
                is_held: held,
                is_needed: false,
                unqueued: count,
                unfinished: count,
            });
        }
        let count = parts.iter().filter(|part| is_work(part)).count();
        let held_stages = if held { stages.len() } else { 0 };
        Ok(Self {
            to_queue: Fifo::new(2 * parts.len())?,
            actions: Fifo::new(parts.len() + stages.len() + 1)?,
            counts: Counts { unqueued: count, unfinished: count, held_stages, ..Counts::default() },
            flags: Flags::default(),
            parts,
            work,
            stages,
            links,
            entries,
            sharers,
            outcome,
            refusal: None,
        })
    }

    /// A transfer of one copy whose one piece is claimed already. It is the state that [`Self::new`], a start and a
    /// claim lead to, reached in a tenth of the instructions and with no allocation.
    #[inline(always)]
    pub fn of_one_claimed(work: W, entry: Entry, stage: u32, positions: usize) -> (Self, Claim) {
        let part = Part {
            unclaimed: 1..1,
            holds: 0,
            ..Part::new(
                &work,
                Role::Plain,
                SmallVec::from_buf_and_len([0; 2], 1),
                SmallVec::from_buf_and_len([0; 2], 1),
            )
        };
        let stage = Stage { number: stage, links: 0..1, is_held: false, is_needed: false, unqueued: 1, unfinished: 1 };
        let machine = Self {
            parts: SmallVec::from_buf([part]),
            work: SmallVec::from_buf([work]),
            stages: SmallVec::from_buf([stage]),
            links: SmallVec::from_buf_and_len([(0, 0); 2], 1),
            entries: SmallVec::from_buf([entry]),
            sharers: Vec::new(),
            outcome: Outcome::of_one(positions),
            refusal: None,
            to_queue: Fifo::default(),
            actions: Fifo::default(),
            counts: Counts { unqueued: 1, unfinished: 1, ..Counts::default() },
            flags: Flags { has_started: true, ..Flags::default() },
        };
        (machine, Claim { part: 0, pieces: 0..1 })
    }

    pub fn apply(&mut self, event: Event) {
        match event {
            Event::Started(room) => self.start(room),
            Event::Released { stage, room } => self.release(stage, room),
            Event::GateClosed(gate) => self.close_gate(gate),
            Event::GateOpened(gate) => self.open_gate(gate),
            Event::Needed(stage) => self.need(stage),
            Event::Hurried => self.hurry(),
            Event::Queued(claim) => {
                self.count_queued(&claim);
                // A waiter that was asleep now has an event to poll.
                self.flags.has_news = true;
            }
            Event::Passed(claim, result) => self.finish(claim, result),
            Event::Finished(claim, result) => {
                self.count_queued(&claim);
                self.finish(claim, result);
            }
            Event::Missed { part, job, positions, error } => {
                self.parts[part].may_have_failed = true;
                self.outcome.fail(self.parts[part].copies[job] as usize, positions, error);
            }
            Event::Abandoned(error) => self.abandon(&error),
            Event::Orphaned(room) => self.cancel_held(room),
        }
        if self.counts.unfinished == 0 && (self.flags.has_started || self.flags.is_abandoned) && !self.flags.has_ended {
            self.flags.has_ended = true;
            self.actions.push(Action::End);
        }
    }

    pub fn next_action(&mut self) -> Option<Action> {
        self.actions.pop()
    }

    /// Takes a part's next piece for a worker.
    pub fn claim_piece(&mut self, part: usize) -> Option<Claim> {
        self.parts[part].unclaimed.next().map(|piece| Claim { part, pieces: piece..piece + 1 })
    }

    /// Takes pieces that this thread is to put on a stream. With `beside`, only those that can share that part's event.
    pub fn claim_to_queue(&mut self, beside: Option<usize>, suits: impl Fn(&W) -> bool) -> Option<Claim> {
        while let Some(ToQueue { part, is_lead }) = self.to_queue.front() {
            let part = part as usize;
            let Range { start, end } = self.parts[part].unclaimed;
            let fits = |other: usize| self.parts[other].stages == self.parts[part].stages && suits(&self.work[part]);
            if start < end && !beside.is_none_or(fits) {
                return None;
            }
            self.to_queue.pop();
            if start < end {
                let pieces = start..if is_lead { start + 1 } else { end };
                self.parts[part].unclaimed.start = pieces.end;
                return Some(Claim { part, pieces });
            }
        }
        None
    }

    fn start(&mut self, room: Room) {
        debug_assert!(!self.flags.has_started, "a transfer starts once");
        self.flags.has_started = true;
        self.parts.iter_mut().for_each(|part| part.holds -= 1);
        self.dispatch(0..self.links.len(), true, room);
    }

    fn release(&mut self, stage: usize, room: Room) {
        debug_assert!(self.stages[stage].is_held, "a stage is let go once");
        self.stages[stage].is_held = false;
        self.counts.held_stages -= 1;
        let links = self.stages[stage].links.clone();
        links.clone().for_each(|link| self.parts[self.links[link].1 as usize].holds -= 1);
        self.dispatch(links, false, room);
    }

    /// Sends on the parts of these links that have just lost their last hold. With `has_repeats`, a part may be among
    /// them for each of its stages.
    fn dispatch(&mut self, links: Range<usize>, has_repeats: bool, room: Room) {
        let freed = |machine: &Self, link: usize| {
            let (stage, index) = machine.links[link];
            let part = &machine.parts[index as usize];
            let is_free = part.holds == 0 && part.is_live() && !part.unclaimed.is_empty();
            (is_free && (!has_repeats || part.stages[0] == stage)).then_some(index as usize)
        };
        let on_gpu = links.clone().filter_map(|link| self.parts[freed(self, link)?].link_bytes);
        let (count, link_bytes) = on_gpu.fold((0, 0u64), |(count, sum), bytes| (count + 1, sum.saturating_add(bytes)));
        let (has_room, mut may_lead) = match room {
            Room::Unlimited => (true, false),
            Room::Limited { parts, is_idle } => (count <= parts, is_idle),
        };
        for link in links {
            let Some(index) = freed(self, link) else { continue };
            let part = &self.parts[index];
            let is_small = has_room && (link_bytes <= EAGER_BYTES || part.link_bytes == Some(0));
            let queue = |is_lead| ToQueue { part: index as u32, is_lead };
            if part.link_bytes.is_none() {
                self.offer_when_open(index);
            } else if room == Room::Unlimited || part.is_hurried || is_small && part.role != Role::InOrder {
                self.to_queue.push(queue(false));
            } else if part.role == Role::InOrder {
                if !std::mem::replace(&mut self.flags.has_asked_to_hurry, true) {
                    self.actions.push(Action::HurryAll);
                }
            } else {
                // The GPU then works while the workers wake. Behind a gate, the piece could not be cancelled.
                if part.closed_gates == 0 && std::mem::take(&mut may_lead) {
                    self.to_queue.push(queue(true));
                }
                self.offer_when_open(index);
            }
        }
    }

    fn offer_when_open(&mut self, part: usize) {
        if self.parts[part].closed_gates == 0 {
            self.actions.push(Action::Offer(part));
        } else {
            self.parts[part].awaits_gates = true;
            self.counts.awaiting_gates += 1;
        }
    }

    /// The `index`th of the parts that must follow a gate.
    fn part_behind(&self, gate: Gate, index: usize) -> Option<usize> {
        match gate {
            Gate::Start => (index < self.parts.len()).then_some(index),
            Gate::Stage(stage) => self.links[self.stages[stage].links.clone()].get(index).map(|link| link.1 as usize),
        }
    }

    fn close_gate(&mut self, gate: Gate) {
        for index in 0.. {
            let Some(part) = self.part_behind(gate, index) else { return };
            debug_assert!(self.parts[part].holds > 0, "a gate closes before its parts are let go");
            self.parts[part].closed_gates += 1;
        }
    }

    fn open_gate(&mut self, gate: Gate) {
        for index in 0.. {
            let Some(part) = self.part_behind(gate, index) else { return };
            self.parts[part].closed_gates -= 1;
            if self.parts[part].closed_gates == 0 && std::mem::take(&mut self.parts[part].awaits_gates) {
                self.counts.awaiting_gates -= 1;
                if self.has_unclaimed(part) {
                    self.actions.push(Action::Offer(part));
                }
            }
        }
    }

    fn need(&mut self, stage: usize) {
        if !std::mem::replace(&mut self.stages[stage].is_needed, true) {
            self.split_groups(stage, Room::Limited { parts: 0, is_idle: false });
        }
    }

    /// Replaces the groups of this stage that have not been let go with their spares.
    fn split_groups(&mut self, stage: usize, room: Room) {
        for link in self.stages[stage].links.clone() {
            let group = self.links[link].1 as usize;
            let Part { role, holds, ref unclaimed, ref stages, .. } = self.parts[group];
            if role != Role::Group || holds == 0 || unclaimed.is_empty() {
                continue;
            }
            let spares = group + 1..group + 1 + stages.len();
            self.parts[group].role = Role::Replaced;
            self.counts.unqueued += spares.len() - 1;
            self.counts.unfinished += spares.len() - 1;
            for spare in spares {
                debug_assert_eq!(self.parts[spare].role, Role::Spare);
                self.parts[spare].role = Role::Plain;
                let link = self.links.partition_point(|&link| link < (self.parts[spare].stages[0], spare as u32));
                self.dispatch(link..link + 1, false, room);
            }
        }
    }

    fn hurry(&mut self) {
        let stage = self.counts.hurried_stages;
        self.counts.hurried_stages += 1;
        for link in self.stages[stage].links.clone() {
            let index = self.links[link].1;
            let part = &mut self.parts[index as usize];
            let is_new = part.link_bytes.is_some() && !std::mem::replace(&mut part.is_hurried, true);
            if is_new && part.holds == 0 && part.is_live() {
                self.to_queue.push(ToQueue { part: index, is_lead: false });
            }
        }
    }

    fn count_queued(&mut self, claim: &Claim) {
        let part = &mut self.parts[claim.part];
        part.unqueued -= claim.pieces.len();
        if part.unqueued == 0 {
            part.stages.iter().for_each(|&stage| self.stages[stage as usize].unqueued -= 1);
            self.counts.unqueued -= 1;
            self.flags.has_news = true;
        }
    }

    fn finish(&mut self, claim: Claim, result: Result<()>) {
        if let Err(error) = &result {
            self.fail(&claim, error);
        }
        self.count_finished(&claim);
        if let Err(error) = &result {
            self.abandon(error);
        }
    }

    fn count_finished(&mut self, claim: &Claim) {
        let part = &mut self.parts[claim.part];
        part.unfinished -= claim.pieces.len();
        debug_assert!(part.unfinished >= part.unqueued, "a piece is queued before it is done");
        if part.unfinished > 0 {
            return;
        }
        for &index in &part.stages {
            let stage = &mut self.stages[index as usize];
            stage.unfinished -= 1;
            if stage.unfinished == 0 && stage.is_needed {
                self.actions.push(Action::StageEnded(index as usize));
            }
        }
        self.counts.unfinished -= 1;
        self.flags.has_news = true;
    }

    fn fail(&mut self, claim: &Claim, error: &Error) {
        let part = &mut self.parts[claim.part];
        part.may_have_failed = true;
        for (job, &copy) in part.copies.iter().enumerate() {
            self.outcome.fail(copy as usize, self.work[claim.part].positions(job, claim.pieces.clone()), error.clone());
        }
    }

    fn drop_unclaimed(&mut self, part: usize, error: &Error) {
        if self.parts[part].is_live() && !self.parts[part].unclaimed.is_empty() {
            let claim = Claim { part, pieces: std::mem::take(&mut self.parts[part].unclaimed) };
            self.fail(&claim, error);
            self.count_queued(&claim);
            self.count_finished(&claim);
        }
    }

    fn abandon(&mut self, error: &Error) {
        if !std::mem::replace(&mut self.flags.is_abandoned, true) {
            self.refusal = (!self.flags.has_started).then(|| Box::new(error.clone()));
            (0..self.parts.len()).for_each(|part| self.drop_unclaimed(part, error));
        }
    }

    fn cancel_held(&mut self, room: Room) {
        // What was let go must still arrive.
        for stage in 0..self.stages.len() {
            if !self.stages[stage].is_held {
                self.split_groups(stage, room);
            }
        }
        let error = error!(Cancelled, "the transfer was freed with stages held");
        for link in 0..self.links.len() {
            let (stage, part) = self.links[link];
            if self.stages[stage as usize].is_held {
                self.drop_unclaimed(part as usize, &error);
            }
        }
    }
}

/// What can be asked without changing anything.
impl<W> Machine<W> {
    /// The place of the stage with this number.
    pub fn stage(&self, number: u32) -> Result<usize> {
        let found = self.stages.binary_search_by_key(&number, |stage| stage.number);
        found.map_err(|_| error!(InvalidArgument, "stage is {number}, but no copy of the transfer is in that stage"))
    }

    /// The same for a stage that must be held.
    pub fn held_stage(&self, number: u32) -> Result<usize> {
        let stage = self.stage(number)?;
        require!(
            self.stages[stage].is_held,
            "stage {number} is not held: it was let go already, or the transfer holds no stages"
        );
        Ok(stage)
    }

    pub fn stage_count(&self) -> usize {
        self.stages.len()
    }

    pub fn hurried_stages(&self) -> usize {
        self.counts.hurried_stages
    }

    pub fn has_held_stages(&self) -> bool {
        self.counts.held_stages > 0
    }

    pub fn is_abandoned(&self) -> bool {
        self.flags.is_abandoned
    }

    pub fn awaits_gates(&self) -> bool {
        self.counts.awaiting_gates > 0
    }

    /// Whether every piece of one stage, or of all, is done or on a stream.
    pub fn is_queued(&self, stage: Option<usize>) -> bool {
        stage.map_or(self.counts.unqueued, |stage| self.stages[stage].unqueued) == 0
    }

    pub fn has_stage_ended(&self, stage: usize) -> bool {
        self.stages[stage].unfinished == 0
    }

    pub fn has_unclaimed(&self, part: usize) -> bool {
        !self.parts[part].unclaimed.is_empty()
    }

    pub fn part_count(&self) -> usize {
        self.parts.len()
    }

    pub fn parts_of(&self, stage: usize) -> impl Iterator<Item = usize> + Clone {
        self.links[self.stages[stage].links.clone()].iter().map(|&(_, part)| part as usize)
    }

    pub fn stages_of(&self, part: usize) -> impl Iterator<Item = usize> {
        self.parts[part].stages.iter().map(|&stage| stage as usize)
    }

    /// A part's work, for as long as it has pieces that are not done.
    pub fn work(&self, part: usize) -> Option<&W> {
        self.work.get(part)
    }

    pub fn entries(&self) -> &[Entry] {
        &self.entries
    }

    pub fn outcome(&self) -> &Outcome {
        &self.outcome
    }

    /// What is known so far about one stage, or about all.
    pub fn result(&self, stage: Option<usize>) -> Result<()> {
        let Some(stage) = stage else {
            self.outcome.summary(self.outcome.copies())?;
            return self.refusal.as_deref().cloned().map_or(Ok(()), Err);
        };
        let parts = self.parts_of(stage).map(|part| &self.parts[part]);
        if !parts.clone().any(|part| part.may_have_failed) {
            return Ok(());
        }
        let mut last = None;
        let alone = parts.filter(|part| part.copies.len() == 1).map(|part| part.copies[0]);
        let alone = alone.filter(move |&copy| last.replace(copy) != Some(copy));
        let number = self.stages[stage].number;
        let sharers = self.sharers[self.sharers.partition_point(|sharer| sharer.0 < number)..].iter();
        let sharers = sharers.take_while(|sharer| sharer.0 == number).map(|sharer| sharer.1);
        self.outcome.summary(alone.chain(sharers).map(|copy| copy as usize))
    }

    /// Says whether waiters should look again, once for each change.
    pub fn take_news(&mut self) -> bool {
        std::mem::take(&mut self.flags.has_news)
    }

    /// After [`Action::End`]: what the copies came to, and the work, which holds their memory.
    pub fn wind_up(&mut self) -> (SmallVec<[Tally; 1]>, SmallVec<[W; 1]>) {
        debug_assert!(self.flags.has_ended && self.counts.unqueued == 0);
        (ledger::tally(&self.entries, &self.outcome), std::mem::take(&mut self.work))
    }
}
