//! Seeded schedules of writers, flushes, kills and power cuts, judged by a model that knows nothing of the format.
//!
//! `KVFERRY_SCHEDULES` sets how many run, and `KVFERRY_SEED` replays one.

use std::io;
use std::ops::Range;

use fastrand::Rng;

use super::*;
use crate::blockfile::volume::{BlockState, Check};

const BLOCKS: u64 = 3;
const PARTS: [(u64, u64); 4] = [(0, 0), (0, 1), (1, 0), (1, 1)];
/// Few, so that a slot often returns to a tag that it had before. Each tag is also its content.
const TAGS: u64 = 3;

/// What the promises allow and demand of one block.
#[derive(Clone, Default)]
struct Expected {
    /// The contents that it may return: what it held at the last flush, and all that was written since.
    allowed: Vec<u64>,
    /// Its content for a running process, and which parts of that are surely there.
    present: Option<u64>,
    written: [bool; 4],
    /// The parts that were flushed and not written again.
    durable: [bool; 4],
}

#[derive(Default, Debug)]
struct Tally {
    arrived: u64,
    refused: u64,
    demanded: u64,
}

struct Schedule {
    rng: Rng,
    blocks: Vec<Expected>,
    /// The latest untagged content.
    fresh: u64,
}

impl Schedule {
    /// Does one thing to the file. An error means that the process has died.
    fn step(&mut self, volume: &Volume) -> Result<()> {
        let block = self.rng.u64(..BLOCKS);
        let tag = self.rng.u64(..TAGS);
        match self.rng.u8(..12) {
            0..2 => {
                self.fresh += 1;
                self.write(volume, whole(volume, block, None), self.fresh, 0..4)
            }
            2 => self.write(volume, whole(volume, block, Some(tag)), tag, 0..4),
            3..9 => {
                // Most partial writers go on with the block's tag, so that blocks do get completed.
                let present = self.blocks[block as usize].present.filter(|&content| content < TAGS);
                let tag = present.filter(|_| self.rng.u8(..4) > 0).unwrap_or(tag);
                let index = self.rng.usize(..4);
                let mut access = part(block, PARTS[index].0, PARTS[index].1, Some(tag));
                if index.is_multiple_of(2) && self.rng.bool() {
                    access.region.0[3] = 0..2;
                    return self.write(volume, access, tag, index..index + 2);
                }
                self.write(volume, access, tag, index..index + 1)
            }
            9 => {
                let expected = &mut self.blocks[block as usize];
                (expected.written, expected.durable) = Default::default();
                volume.discard([block].into_iter())?;
                expected.present = None;
                Ok(())
            }
            _ => {
                volume.flush()?;
                for expected in &mut self.blocks {
                    expected.durable = expected.written;
                    if expected.written.contains(&true) || expected.present.is_none() {
                        expected.allowed = Vec::from_iter(expected.present);
                    }
                }
                Ok(())
            }
        }
    }

    fn write(&mut self, volume: &Volume, access: Access, content: u64, parts: Range<usize>) -> Result<()> {
        let expected = &mut self.blocks[access.block as usize];
        let voided = if expected.present == Some(content) { parts.clone() } else { 0..4 };
        expected.written[voided.clone()].fill(false);
        expected.durable[voided].fill(false);
        expected.allowed.push(content);
        expected.present = Some(content);
        write(volume, &access, content)?;
        expected.written[parts].fill(true);
        Ok(())
    }

    /// Reads each block whole and by parts. All that arrives must be one content that the model allows.
    fn judge(&mut self, volume: &Volume, tally: &mut Tally) -> Result<(), String> {
        for (block, expected) in (0..).zip(&self.blocks) {
            let mut accesses = PARTS.map(|(layer, head)| part(block, layer, head, None)).to_vec();
            accesses.extend([whole(volume, block, None), whole(volume, block, Some(self.rng.u64(..TAGS)))]);
            let results = read_all(volume, &accesses);
            let found: Vec<_> = results.iter().flatten().collect();
            let content = expected.allowed.iter().copied().find(|&content| found.iter().all(|found| found.is(content)));
            if !found.is_empty() && content.is_none() {
                return Err(format!("block {block} is wrong: it is none of {:?}", expected.allowed));
            }
            if results[5].is_ok() && content != accesses[5].tag {
                return Err(format!("block {block} is wrong: {content:?} passed for {:?}", accesses[5].tag));
            }
            let listed = BlockState::Complete(content.filter(|&content| content < TAGS));
            if results[4].is_ok() && volume.list(block..block + 1).unwrap() != [listed] {
                return Err(format!("block {block} can be read, but is not listed as {listed:?}"));
            }
            for index in (0..4).filter(|&index| expected.written[index]) {
                tally.demanded += 1;
                if results[index].is_err() || content != expected.present {
                    return Err(format!("part {index} of block {block} is lost: {:?}", results[index].as_ref().err()));
                }
            }
            tally.arrived += found.len() as u64;
            tally.refused += (results.len() - found.len()) as u64;
        }
        Ok(())
    }
}

fn simulate(seed: u64, without: Option<Check>, tally: &mut Tally) -> Result<(), String> {
    let disk = format_disk(small(BLOCKS));
    let mut schedule =
        Schedule { rng: Rng::with_seed(seed), blocks: vec![Expected::default(); BLOCKS as usize], fresh: TAGS };
    // A write that lands elsewhere can destroy anything, or bring back what an earlier one left there.
    let misdirects = seed.is_multiple_of(3);
    let astray: &[isize] = if misdirects { &[32, -32, 288, -288, 4096, -4096, 32768, -32768] } else { &[] };
    for life in 0..5 {
        let mut volume = match mount(&disk, schedule.rng.u64(..)) {
            Ok(volume) => volume,
            Err(_) if misdirects => return Ok(()),
            Err(cause) => return Err(format!("the file does not open: {cause}")),
        };
        volume.without = without;
        schedule.judge(&volume, tally).map_err(|cause| format!("after {life} crashes, {cause}"))?;
        if life == 4 {
            break;
        }
        // The process dies at some call, perhaps partway through a write.
        let (mut calls, last) = (schedule.rng.u32(1..100), schedule.rng.usize(..5000));
        disk.inject(move |_| {
            calls = calls.saturating_sub(1);
            match calls {
                0 => Err(io::Error::other("killed")),
                1 => Ok(last),
                _ => Ok(usize::MAX),
            }
        });
        while schedule.step(&volume).is_ok() {}
        disk.state().fault = None;
        if schedule.rng.u8(..4) > 0 {
            disk.cut_power(&mut schedule.rng, astray);
            for expected in &mut schedule.blocks {
                expected.written = if misdirects { [false; 4] } else { expected.durable };
                expected.durable = expected.written;
                // Nothing says which content survived, so nothing more is known until the block is written again.
                if !expected.written.contains(&true) {
                    expected.present = Some(u64::MAX);
                }
            }
        }
    }
    Ok(())
}

fn seeds() -> Range<u64> {
    let number = |name| std::env::var(name).ok().map(|text| text.parse::<u64>().unwrap());
    number("KVFERRY_SEED").map_or(0..number("KVFERRY_SCHEDULES").unwrap_or(500), |seed| seed..seed + 1)
}

#[test]
fn no_schedule_returns_a_wrong_block_or_loses_a_flushed_one() {
    let mut tally = Tally::default();
    for seed in seeds() {
        simulate(seed, None, &mut tally).unwrap_or_else(|cause| panic!("KVFERRY_SEED={seed}: {cause}"));
    }
    println!("{} schedules: {tally:?}", seeds().count());
    assert!(tally.arrived.min(tally.refused).min(tally.demanded) >= seeds().count() as u64 - 1, "{tally:?}");
}

#[test]
fn the_simulator_finds_wrong_blocks_when_a_check_is_taken_out() {
    for check in [Check::Payload, Check::Version] {
        let failures = (0..100).filter_map(|seed| simulate(seed, Some(check), &mut Tally::default()).err());
        let wrong = failures.filter(|cause| cause.contains("is wrong")).count();
        assert!(wrong >= 20, "without the check of the {check:?}, only {wrong} of 100 schedules went wrong");
    }
}
