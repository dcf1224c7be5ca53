//! Which positions of a transfer did not arrive, and why.
//!
//! Recording a failure cannot itself fail, and takes a few bytes a position beside a bounded number of messages.

use std::ops::Range;

use crate::error::{Error, ErrorKind, Result, error, require, try_collect, try_push, try_vec};

/// Past this many different errors in one transfer, a position keeps only its kind.
const MOST_MESSAGES: usize = 65_536;

/// Why a position did not arrive: the error's kind, and its place among the messages.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Cause {
    kind: ErrorKind,
    message: Option<u16>,
    is_miss: bool,
}

/// The failures of one copy. A position keeps the first that it met.
struct Losses {
    /// One for each position, or none where all have the cause `of_all`.
    causes: Vec<Option<Cause>>,
    of_all: Option<Cause>,
    count: usize,
    /// What a summary tells: the first failure by position, a cancellation only if alone.
    first: (usize, Error),
    /// What the log tells: one that is neither a cancellation nor a miss.
    fault: Option<(usize, Error)>,
}

struct Tally {
    /// How many destination ids it has.
    positions: usize,
    losses: Option<Box<Losses>>,
}

#[derive(Default)]
pub(super) struct Outcome {
    copies: Vec<Tally>,
    messages: Vec<Error>,
}

fn is_cancel(error: &Error) -> bool {
    error.kind() == ErrorKind::Cancelled
}

impl Losses {
    fn add(&mut self, positions: Range<usize>, total: usize, cause: Cause) {
        if self.count == 0 {
            match (positions.len() < total).then(|| try_vec(total, "failures").ok()).flatten() {
                Some(causes) => self.causes = causes,
                // With no memory to tell positions apart, none counts as arrived.
                None => return (self.of_all, self.count) = (Some(cause), total),
            }
            self.causes.resize(total, None);
        }
        for place in self.causes.get_mut(positions).into_iter().flatten().filter(|place| place.is_none()) {
            *place = Some(cause);
            self.count += 1;
        }
    }
}

impl Tally {
    fn cause_at(&self, position: usize) -> Option<Cause> {
        self.losses.as_ref().and_then(|losses| losses.causes.get(position).map_or(losses.of_all, |cause| *cause))
    }
}

impl Outcome {
    /// Adds a copy, and gives its number.
    pub fn add_copy(&mut self, positions: usize) -> Result<usize> {
        try_push(&mut self.copies, Tally { positions, losses: None }, "copies")?;
        Ok(self.copies.len() - 1)
    }

    pub fn fail(&mut self, copy: usize, positions: Range<usize>, error: Error) {
        let cause = self.remember(&error);
        let Tally { positions: total, losses } = &mut self.copies[copy];
        let first = (positions.start, error);
        let losses = losses.get_or_insert_with(|| {
            Box::new(Losses { causes: Vec::new(), of_all: None, count: 0, first: first.clone(), fault: None })
        });
        if losses.fault.is_none() && !is_cancel(&first.1) && !first.1.is_miss() {
            losses.fault = Some(first.clone());
        }
        if (is_cancel(&first.1), first.0) < (is_cancel(&losses.first.1), losses.first.0) {
            losses.first = first;
        }
        losses.add(positions.start.min(*total)..positions.end.min(*total), *total, cause);
    }

    fn remember(&mut self, error: &Error) -> Cause {
        let kept = self.messages.last() == Some(error)
            || self.messages.len() < MOST_MESSAGES && try_push(&mut self.messages, error.clone(), "errors").is_ok();
        Cause { kind: error.kind(), message: kept.then(|| (self.messages.len() - 1) as u16), is_miss: error.is_miss() }
    }

    /// One error for the failures of the copies that `counts`: the first by position, a cancellation only if alone.
    pub fn summary(&self, counts: impl Fn(usize) -> bool) -> Result<()> {
        let counted = || self.copies.iter().enumerate().filter(|&(number, _)| counts(number));
        let failed = || counted().filter_map(|(number, copy)| Some((number, copy.losses.as_deref()?)));
        let Some((copy, Losses { first: (position, error), .. })) =
            failed().min_by_key(|(_, losses)| is_cancel(&losses.first.1))
        else {
            return Ok(());
        };
        let lost: usize = failed().map(|(_, losses)| losses.count).sum();
        let total: usize = counted().map(|(_, copy)| copy.positions).sum();
        let place = format!("copy {copy}, position {position}");
        Err(error.clone().followed_by(format_args!(" ({place}; {lost} of {total} positions did not arrive)")))
    }

    /// A failure that is neither a cancellation nor a miss.
    pub fn fault(&self) -> Option<Error> {
        self.copies.iter().enumerate().find_map(|(copy, tally)| {
            let (position, error) = tally.losses.as_ref()?.fault.clone()?;
            Some(error.followed_by(format_args!(" (copy {copy}, position {position})")))
        })
    }

    pub fn has_arrived(&self, copy: usize, position: usize) -> bool {
        self.copies[copy].cause_at(position).is_none()
    }

    pub fn is_miss(&self, copy: usize, position: usize) -> bool {
        self.copies[copy].cause_at(position).is_some_and(|cause| cause.is_miss)
    }

    pub fn has_failed(&self, copy: usize) -> bool {
        self.copies[copy].losses.is_some()
    }

    fn copy(&self, copy: usize) -> Result<&Tally> {
        let copies = self.copies.len();
        self.copies.get(copy).ok_or_else(|| error!(InvalidArgument, "copy is {copy}, but the transfer has {copies}"))
    }

    pub fn statuses(&self, copy: usize) -> Result<Vec<Option<ErrorKind>>> {
        let copy = self.copy(copy)?;
        try_collect((0..copy.positions).map(|position| Some(copy.cause_at(position)?.kind)), "statuses")
    }

    pub fn reason(&self, copy: usize, position: usize) -> Result<Option<Error>> {
        let found = self.copy(copy)?;
        let count = found.positions;
        require!(position < count, "position is {position}, but copy {copy} has {count} destination ids");
        Ok(found.cause_at(position).map(|Cause { kind, message, .. }| match message {
            Some(index) => self.messages[usize::from(index)].clone(),
            None => Error::new(kind, format!("position {position} failed after too many others to keep its message")),
        }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_position_keeps_its_first_failure_and_a_summary_prefers_a_real_one() {
        let mut outcome = Outcome::default();
        let [_, copy] = [3, 5].map(|positions| outcome.add_copy(positions).unwrap());
        outcome.fail(copy, 0..2, error!(Cancelled, "stopped"));
        outcome.fail(copy, 3..4, error!(Io, "late"));
        outcome.fail(copy, 1..3, error!(Corrupt, "early"));
        let [cancelled, corrupt, io] = [ErrorKind::Cancelled, ErrorKind::Corrupt, ErrorKind::Io].map(Some);
        assert_eq!(outcome.statuses(copy).unwrap(), [cancelled, cancelled, corrupt, io, None]);
        let summary = outcome.summary(|_| true).unwrap_err();
        assert_eq!(summary.message(), "early (copy 1, position 1; 4 of 8 positions did not arrive)");
        assert_eq!(outcome.summary(|each| each != copy), Ok(()));
    }

    #[test]
    fn messages_are_bounded_and_kinds_are_not() {
        let mut outcome = Outcome::default();
        let copy = outcome.add_copy(MOST_MESSAGES + 2).unwrap();
        (0..=MOST_MESSAGES).for_each(|at| outcome.fail(copy, at..at + 1, error!(NotFound, "block {at}")));
        let reason = |position| outcome.reason(copy, position).unwrap();
        assert_eq!(reason(MOST_MESSAGES - 1), Some(error!(NotFound, "block 65535")));
        assert_eq!(reason(MOST_MESSAGES).map(|error| error.kind()), Some(ErrorKind::NotFound));
        assert_eq!((reason(MOST_MESSAGES + 1), outcome.messages.len()), (None, MOST_MESSAGES));
    }
}
