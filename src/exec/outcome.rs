//! Which positions of a transfer did not arrive, and why.

use std::ops::Range;

use crate::error::{Error, ErrorKind, Result, error, require, try_vec};

struct Failure {
    copy: usize,
    positions: Range<usize>,
    error: Error,
}

#[derive(Default)]
pub(super) struct Outcome {
    /// How many destination ids each copy has.
    positions: Vec<usize>,
    failures: Vec<Failure>,
}

impl Outcome {
    /// Adds a copy, and gives its number.
    pub fn add_copy(&mut self, positions: usize) -> usize {
        self.positions.push(positions);
        self.positions.len() - 1
    }

    pub fn fail(&mut self, copy: usize, positions: Range<usize>, error: Error) {
        match self.failures.last_mut() {
            Some(last)
                if last.copy == copy
                    && last.error == error
                    && (last.positions.start..=last.positions.end).contains(&positions.start) =>
            {
                last.positions.end = last.positions.end.max(positions.end);
            }
            _ => self.failures.push(Failure { copy, positions, error }),
        }
    }

    /// One error for the failures of the copies that `counts`: the first by position, a cancellation only if alone.
    pub fn summary(&self, counts: impl Fn(usize) -> bool) -> Result<()> {
        let mut failures: Vec<_> = self.failures.iter().filter(|failure| counts(failure.copy)).collect();
        failures.sort_by_key(|failure| (failure.copy, failure.positions.start));
        let Some(first) = failures.iter().min_by_key(|failure| failure.error.kind() == ErrorKind::Cancelled) else {
            return Ok(());
        };
        let (mut lost, mut reached) = (0, (0, 0));
        for Failure { copy, positions, .. } in &failures {
            let start = if reached.0 == *copy { reached.1.max(positions.start) } else { positions.start };
            lost += positions.end.saturating_sub(start);
            reached = (*copy, start.max(positions.end));
        }
        let total: usize =
            self.positions.iter().enumerate().filter(|&(copy, _)| counts(copy)).map(|(_, count)| count).sum();
        let place = format!("copy {}, position {}", first.copy, first.positions.start);
        Err(Error::new(
            first.error.kind(),
            format!("{} ({place}; {lost} of {total} positions did not arrive)", first.error),
        ))
    }

    /// Whether each copy has a failure.
    pub fn failed_copies(&self) -> Vec<bool> {
        let mut failed = vec![false; self.positions.len()];
        self.failures.iter().for_each(|failure| failed[failure.copy] = true);
        failed
    }

    fn count(&self, copy: usize) -> Result<usize> {
        let copies = self.positions.len();
        self.positions
            .get(copy)
            .copied()
            .ok_or_else(|| error!(InvalidArgument, "copy is {copy}, but the transfer has {copies}"))
    }

    pub fn statuses(&self, copy: usize) -> Result<Vec<Option<ErrorKind>>> {
        let count = self.count(copy)?;
        let mut statuses = try_vec(count, "statuses")?;
        statuses.resize(count, None);
        for failure in self.failures.iter().rev().filter(|failure| failure.copy == copy) {
            statuses[failure.positions.start.min(count)..failure.positions.end.min(count)]
                .fill(Some(failure.error.kind()));
        }
        Ok(statuses)
    }

    pub fn error_at(&self, copy: usize, position: usize) -> Result<Option<Error>> {
        let count = self.count(copy)?;
        require!(position < count, "position is {position}, but copy {copy} has {count} destination ids");
        let found = self.failures.iter().find(|failure| failure.copy == copy && failure.positions.contains(&position));
        Ok(found.map(|failure| failure.error.clone()))
    }
}
