//! The GPU events that one transfer has not yet seen pass.
//!
//! The events of a stream pass in order, so a poll asks only about the oldest of each.

use std::collections::{BTreeMap, BTreeSet};

use smallvec::SmallVec;

use crate::cuda::{Entered, Event, Origin};
use crate::error::Result;
use crate::transfer::events::{Claim, Gate};

const FIRST: Origin = Origin { stream: (0, 0), serial: 0 };

pub(super) type Claims = SmallVec<[Claim; 1]>;
pub(super) type Events = SmallVec<[Event; 2]>;

/// What an event stands for.
pub(super) enum Meaning {
    Gate(Gate),
    Pieces(Claims),
}

#[derive(Default)]
pub(super) struct Pending {
    /// Kept apart, so that a transfer with one event allocates nothing for it.
    single: Option<(Event, Claim)>,
    events: BTreeMap<Origin, (Event, Meaning)>,
    gates: BTreeMap<Gate, Origin>,
    by_part: BTreeSet<(usize, Origin)>,
}

fn keep_latest(latest: &mut Events, event: &Event) {
    match latest.iter_mut().find(|other| other.origin.stream == event.origin.stream) {
        Some(other) if other.implies(event) => {}
        Some(other) => *other = event.clone(),
        None => latest.push(event.clone()),
    }
}

impl Pending {
    pub fn is_empty(&self) -> bool {
        self.single.is_none() && self.events.is_empty()
    }

    pub fn add_gate(&mut self, gate: Gate, event: Event) {
        self.gates.insert(gate, event.origin);
        self.events.insert(event.origin, (event, Meaning::Gate(gate)));
    }

    pub fn add_pieces(&mut self, claims: Claims, event: Event) {
        if let (None, [claim]) = (&self.single, &claims[..]) {
            self.single = Some((event, claim.clone()));
            return;
        }
        self.by_part.extend(claims.iter().map(|claim| (claim.part, event.origin)));
        self.events.insert(event.origin, (event, Meaning::Pieces(claims)));
    }

    /// The events of those of these gates that are still closed. None is taken to imply another, since a caller may
    /// have destroyed a stream, and got its handle again for a new one.
    pub fn of_gates(&self, gates: impl Iterator<Item = Gate>) -> Events {
        gates.filter_map(|gate| self.gates.get(&gate)).map(|origin| self.events[origin].0.clone()).collect()
    }

    /// The last event on each stream behind the queued pieces of these parts.
    pub fn of_parts(&self, parts: impl Iterator<Item = usize>) -> Events {
        let mut latest = Events::new();
        for part in parts {
            if let Some((event, _)) = self.single.as_ref().filter(|(_, claim)| claim.part == part) {
                keep_latest(&mut latest, event);
            }
            for (_, origin) in self.by_part.range((part, FIRST)..(part + 1, FIRST)) {
                keep_latest(&mut latest, &self.events[origin].0);
            }
        }
        latest
    }

    /// Removes and visits each event that has passed, or has failed.
    pub fn poll(&mut self, gpu: &Entered<'_>, mut visit: impl FnMut(Meaning, Result<()>)) {
        if let Some(answer) = self.single.as_ref().map(|(event, _)| event.is_done(gpu))
            && let Some((_, claim)) = self.single.take_if(|_| answer != Ok(false))
        {
            visit(Meaning::Pieces(Claims::from_buf([claim])), answer.map(drop));
        }
        let mut from = FIRST;
        while let Some((&origin, (event, _))) = self.events.range(from..).next() {
            let answer = event.is_done(gpu);
            if answer == Ok(false) {
                from = Origin { serial: u64::MAX, ..origin };
            } else if let Some((_, meaning)) = self.events.remove(&origin) {
                match &meaning {
                    Meaning::Gate(gate) => _ = self.gates.remove(gate),
                    Meaning::Pieces(claims) => {
                        claims.iter().for_each(|claim| _ = self.by_part.remove(&(claim.part, origin)))
                    }
                }
                visit(meaning, answer.map(drop));
            }
        }
    }
}
