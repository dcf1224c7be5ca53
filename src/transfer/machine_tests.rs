//! The machine under random events, against a plain record of what was let go, run and failed.

use std::collections::{BTreeSet, VecDeque};
use std::iter::once;
use std::ops::Range;

use super::events::{Action, Claim, Event, Gate, Room};
use super::machine::Machine;
use super::parts::{Parts, Role, Work};
use crate::error::error;

const LAYERS: u32 = 7;

/// Each piece writes one position of these layers.
struct Layers {
    layers: Range<u32>,
    pieces: usize,
    link_bytes: Option<u64>,
}

impl Work for Layers {
    fn pieces(&self) -> usize {
        self.pieces
    }

    fn positions(&self, _: usize, pieces: Range<usize>) -> Range<usize> {
        pieces
    }

    fn link_bytes(&self) -> Option<u64> {
        self.link_bytes
    }
}

/// One copy that goes by layer, and everything that a scheduler would keep for it.
struct Run {
    machine: Machine<Layers>,
    rng: fastrand::Rng,
    pieces: usize,
    held: BTreeSet<usize>,
    gates: VecDeque<Gate>,
    offered: Vec<usize>,
    running: Vec<Claim>,
    queued: Vec<Claim>,
    /// Each layer and position that was written.
    written: BTreeSet<(u32, usize)>,
    ended_stages: BTreeSet<usize>,
    has_ended: bool,
}

impl Run {
    fn new(seed: u64) -> Self {
        let mut rng = fastrand::Rng::with_seed(seed);
        let (held, pieces, mut parts) = (rng.bool(), rng.usize(1..4), Parts::new());
        let link_bytes = [None, Some(0), Some(1 << 20), Some(64 << 20)][rng.usize(..4)];
        parts.add_copy(0..LAYERS, pieces).unwrap();
        let mut add = |layers: Range<u32>, role| {
            parts.add_part(Layers { layers: layers.clone(), pieces, link_bytes }, role, once(0), layers).unwrap();
        };
        for group in [0..1, 1..3, 3..LAYERS] {
            let has_spares = held && group.len() > 1;
            add(
                group.clone(),
                if has_spares {
                    Role::Group
                } else if held {
                    Role::Plain
                } else {
                    Role::InOrder
                },
            );
            group.filter(|_| has_spares).for_each(|layer| add(layer..layer + 1, Role::Spare));
        }
        let mut run = Self {
            machine: Machine::new(parts, held).unwrap(),
            rng,
            pieces,
            held: (0..LAYERS as usize).filter(|_| held).collect(),
            gates: VecDeque::new(),
            offered: Vec::new(),
            running: Vec::new(),
            queued: Vec::new(),
            written: BTreeSet::new(),
            ended_stages: BTreeSet::new(),
            has_ended: false,
        };
        run.perhaps_close(Gate::Start);
        let room = run.room();
        run.apply(Event::Started(room));
        run
    }

    fn room(&mut self) -> Room {
        Room::Limited { parts: self.rng.usize(..8), is_idle: self.rng.bool() }
    }

    fn perhaps_close(&mut self, gate: Gate) {
        if self.rng.bool() {
            self.machine.apply(Event::GateClosed(gate));
            self.gates.push_back(gate);
        }
    }

    fn layers(&self, part: usize) -> Range<u32> {
        self.machine.work(part).unwrap().layers.clone()
    }

    fn apply(&mut self, event: Event) {
        self.machine.apply(event);
        while let Some(claim) = self.machine.claim_to_queue(None, |_| true) {
            assert!(self.layers(claim.part).all(|layer| !self.held.contains(&(layer as usize))), "queued while held");
            self.machine.apply(Event::Queued(claim.clone()));
            self.queued.push(claim);
        }
        while let Some(action) = self.machine.next_action() {
            assert!(!self.has_ended, "{action:?} came after the end");
            match action {
                Action::Offer(part) => self.offered.push(part),
                Action::HurryAll => {
                    (self.machine.hurried_stages()..LAYERS as usize).for_each(|_| self.apply(Event::Hurried));
                }
                Action::StageEnded(stage) => assert!(self.ended_stages.insert(stage), "stage {stage} ended twice"),
                Action::End => self.has_ended = true,
            }
        }
    }

    fn release(&mut self, stage: usize) {
        if self.held.remove(&stage) {
            self.perhaps_close(Gate::Stage(stage));
            let room = self.room();
            self.apply(Event::Released { stage, room });
        }
    }

    fn write(&mut self, claim: &Claim) {
        for layer in self.layers(claim.part) {
            claim.pieces.clone().for_each(|piece| assert!(self.written.insert((layer, piece)), "written twice"));
        }
    }

    /// Does one thing that needs no caller, and says whether there was any.
    fn step(&mut self, may_fail: bool) -> bool {
        let result = if may_fail && self.rng.usize(..30) == 0 { Err(error!(Io, "planned")) } else { Ok(()) };
        let mut choices = [0, 1, 2, 3];
        self.rng.shuffle(&mut choices);
        let counts = [self.gates.len(), self.offered.len(), self.running.len(), self.queued.len()];
        let Some(choice) = choices.into_iter().find(|&choice| counts[choice] > 0) else { return false };
        let at = self.rng.usize(..counts[choice]);
        match choice {
            0 => {
                let gate = self.gates.remove(at).unwrap();
                self.apply(Event::GateOpened(gate));
            }
            1 => match self.machine.claim_piece(self.offered[at]) {
                Some(claim) => {
                    let stages = || self.layers(claim.part).map(|layer| layer as usize);
                    assert!(stages().all(|stage| !self.held.contains(&stage)), "ran while held");
                    assert!(stages().map(Gate::Stage).chain([Gate::Start]).all(|gate| !self.gates.contains(&gate)));
                    self.running.push(claim);
                }
                None => _ = self.offered.swap_remove(at),
            },
            _ => {
                let claim = if choice == 2 { self.running.swap_remove(at) } else { self.queued.swap_remove(at) };
                result.iter().for_each(|()| self.write(&claim));
                self.apply(if choice == 2 { Event::Finished(claim, result) } else { Event::Passed(claim, result) });
            }
        }
        true
    }

    fn has_arrived(&self, layer: u32) -> bool {
        (0..self.pieces).all(|piece| self.written.contains(&(layer, piece)))
    }
}

fn for_seeds(check: impl Fn(&mut Run)) {
    for seed in 0..3000 {
        let checked = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| check(&mut Run::new(seed))));
        assert!(checked.is_ok(), "seed {seed}");
    }
}

#[test]
fn every_piece_runs_at_most_once_and_the_end_tells_the_truth() {
    for_seeds(|run| {
        while !run.has_ended {
            let stage = run.rng.usize(..LAYERS as usize);
            match run.rng.usize(..100) {
                0 => run.apply(Event::Abandoned(error!(Cancelled, "planned"))),
                1..5 => run.apply(Event::Needed(stage)),
                5..10 if run.machine.hurried_stages() < LAYERS as usize => run.apply(Event::Hurried),
                10..40 => run.release(stage),
                _ => _ = run.step(true),
            }
        }
        assert!(run.running.is_empty() && run.queued.is_empty());
        for position in 0..run.pieces {
            let is_whole = (0..LAYERS).all(|layer| run.written.contains(&(layer, position)));
            assert_eq!(run.machine.outcome().has_arrived(0, position), is_whole);
        }
        (0..LAYERS)
            .for_each(|layer| assert_eq!(run.machine.result(Some(layer as usize)).is_ok(), run.has_arrived(layer)));
    });
}

#[test]
fn a_stage_that_is_let_go_and_needed_ends_though_its_neighbours_are_held() {
    for_seeds(|run| {
        let stage = run.rng.usize(..LAYERS as usize);
        let is_needed_first = run.rng.bool();
        if is_needed_first {
            run.apply(Event::Needed(stage));
        }
        run.release(stage);
        run.apply(Event::Needed(stage));
        while run.step(false) {}
        assert!(run.has_arrived(stage as u32) && run.ended_stages.contains(&stage));
    });
}

#[test]
fn a_transfer_with_nothing_to_move_still_tells_that_it_never_started() {
    let mut machine = Machine::new(Parts::<Layers>::new(), false).unwrap();
    machine.apply(Event::Abandoned(error!(Cancelled, "planned")));
    assert_eq!((machine.next_action(), machine.result(None)), (Some(Action::End), Err(error!(Cancelled, "planned"))));
}

#[test]
fn copies_that_share_a_part_fail_only_their_own_stages() {
    let mut parts = Parts::new();
    [7, 3].into_iter().for_each(|stage| _ = parts.add_copy(once(stage), 1).unwrap());
    parts
        .add_part(Layers { layers: 0..1, pieces: 1, link_bytes: None }, Role::Plain, 0..2, [7, 3].into_iter())
        .unwrap();
    let mut machine = Machine::new(parts, false).unwrap();
    machine.apply(Event::Missed { part: 0, job: 1, positions: 0..1, error: error!(Corrupt, "planned") });
    let result_of = |number| machine.result(Some(machine.stage(number).unwrap()));
    assert_eq!(result_of(7), Ok(()));
    assert_eq!(result_of(3), Err(error!(Corrupt, "planned (copy 1, position 0; 1 of 1 positions did not arrive)")));
}

#[test]
fn what_was_let_go_arrives_when_the_rest_is_orphaned() {
    for_seeds(|run| {
        (0..4)
            .map(|_| run.rng.usize(..LAYERS as usize))
            .collect::<Vec<_>>()
            .into_iter()
            .for_each(|stage| run.release(stage));
        let room = run.room();
        run.apply(Event::Orphaned(room));
        while run.step(false) {}
        assert!(run.has_ended);
        (0..LAYERS).for_each(|layer| assert_eq!(run.has_arrived(layer), !run.held.contains(&(layer as usize))));
    });
}
