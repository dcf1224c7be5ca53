//! Which positions of a transfer did not arrive, and why.
//!
//! Recording a failure cannot itself fail, and takes a few bytes a position beside a bounded number of messages.

use std::ops::Range;

use smallvec::SmallVec;

use crate::error::{Error, ErrorKind, Result, error, require, try_collect, try_grow, try_push, try_vec};
use crate::metrics::flows::Verdict;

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
    verdict: Verdict,
}

struct CopyOutcome {
    /// How many destination ids it has.
    positions: usize,
    /// Where its ids were sorted, the caller's position of each.
    order: Option<Vec<u32>>,
    losses: Option<Box<Losses>>,
}

#[derive(Default)]
pub(crate) struct Outcome {
    copies: SmallVec<[CopyOutcome; 1]>,
    messages: Vec<Error>,
}

fn is_cancel(error: &Error) -> bool {
    error.kind() == ErrorKind::Cancelled
}

fn verdict_of(error: &Error) -> Verdict {
    match error.kind() {
        ErrorKind::Cancelled => Verdict::Cancelled,
        _ if error.is_miss() => Verdict::Missed,
        _ => Verdict::Failed,
    }
}

impl Losses {
    fn add(&mut self, positions: impl ExactSizeIterator<Item = usize>, total: usize, cause: Cause) {
        if self.count == 0 {
            match (positions.len() < total).then(|| try_vec(total, "failures").ok()).flatten() {
                Some(causes) => self.causes = causes,
                // With no memory to tell positions apart, none counts as arrived.
                None => return (self.of_all, self.count) = (Some(cause), total),
            }
            self.causes.resize(total, None);
        }
        if self.of_all.is_some() {
            return;
        }
        for position in positions {
            self.count += usize::from(self.causes[position].is_none());
            self.causes[position].get_or_insert(cause);
        }
    }
}

impl CopyOutcome {
    fn cause_at(&self, position: usize) -> Option<Cause> {
        self.losses.as_ref().and_then(|losses| losses.causes.get(position).map_or(losses.of_all, |cause| *cause))
    }
}

impl Outcome {
    pub fn of_one(positions: usize) -> Self {
        Self {
            copies: SmallVec::from_buf([CopyOutcome { positions, order: None, losses: None }]),
            messages: Vec::new(),
        }
    }

    /// Adds a copy, and gives its number.
    pub fn add_copy(&mut self, positions: usize) -> Result<usize> {
        try_grow(&mut self.copies, 1, "copies")?;
        self.copies.push(CopyOutcome { positions, order: None, losses: None });
        Ok(self.copies.len() - 1)
    }

    pub fn copies(&self) -> Range<usize> {
        0..self.copies.len()
    }

    /// Says that the copy's ids were sorted: what [`Self::fail`] calls position `n` is the caller's `order[n]`.
    pub fn reorder(&mut self, copy: usize, order: Vec<u32>) {
        self.copies[copy].order = Some(order);
    }

    pub fn fail(&mut self, copy: usize, positions: Range<usize>, error: Error) {
        let (cause, verdict) = (self.remember(&error), verdict_of(&error));
        let CopyOutcome { positions: total, order, losses } = &mut self.copies[copy];
        let callers = |position: usize| order.as_ref().map_or(position, |order| order[position] as usize);
        let lost = (positions.start.min(*total)..positions.end.min(*total)).map(callers);
        let lowest = if order.is_some() { lost.clone().min() } else { None };
        let first = (lowest.unwrap_or(positions.start), error);
        let losses = losses.get_or_insert_with(|| {
            Box::new(Losses { causes: Vec::new(), of_all: None, count: 0, first: first.clone(), fault: None, verdict })
        });
        losses.verdict = losses.verdict.max(verdict);
        if losses.fault.is_none() && verdict == Verdict::Failed {
            losses.fault = Some(first.clone());
        }
        if (is_cancel(&first.1), first.0) < (is_cancel(&losses.first.1), losses.first.0) {
            losses.first = first;
        }
        losses.add(lost, *total, cause);
    }

    fn remember(&mut self, error: &Error) -> Cause {
        let kept = self.messages.last() == Some(error)
            || self.messages.len() < MOST_MESSAGES && try_push(&mut self.messages, error.clone(), "errors").is_ok();
        Cause { kind: error.kind(), message: kept.then(|| (self.messages.len() - 1) as u16), is_miss: error.is_miss() }
    }

    /// One error for the failures of these copies: the first by position, a cancellation only if alone.
    pub fn summary(&self, copies: impl Iterator<Item = usize> + Clone) -> Result<()> {
        let counted = || copies.clone().map(|number| (number, &self.copies[number]));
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

    pub fn verdict(&self, copy: usize) -> Verdict {
        self.copies[copy].losses.as_ref().map_or(Verdict::Arrived, |losses| losses.verdict)
    }

    fn copy(&self, copy: usize) -> Result<&CopyOutcome> {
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
        let summary = outcome.summary(0..2).unwrap_err();
        assert_eq!(summary.message(), "early (copy 1, position 1; 4 of 8 positions did not arrive)");
        assert_eq!(outcome.summary(0..copy), Ok(()));
    }

    #[test]
    fn failures_of_sorted_ids_show_at_the_callers_positions() {
        let mut outcome = Outcome::default();
        let copy = outcome.add_copy(4).unwrap();
        outcome.reorder(copy, vec![2, 3, 0, 1]);
        outcome.fail(copy, 1..3, error!(Cuda, "lost"));
        assert_eq!(outcome.statuses(copy).unwrap(), [Some(ErrorKind::Cuda), None, None, Some(ErrorKind::Cuda)]);
        assert!(outcome.summary(0..1).unwrap_err().message().contains("position 0; 2 of 4"));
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
