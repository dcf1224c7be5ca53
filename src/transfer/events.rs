//! What goes into a transfer's machine, and what comes out.

use std::ops::Range;

use crate::error::{Error, Result};

/// Pieces of a part that one thread has taken.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Claim {
    pub part: usize,
    pub pieces: Range<usize>,
}

/// An event on a caller's stream that parts must follow.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Gate {
    Start,
    Stage(usize),
}

/// How much the thread that lets parts go may queue on streams by itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Room {
    /// They run on the caller's stream, so all of them.
    Unlimited,
    /// Small transfers of up to this many parts. On an idle GPU, the first piece of a large one too.
    Limited { parts: usize, is_idle: bool },
}

#[derive(Debug)]
pub(crate) enum Event {
    /// The transfer may begin.
    Started(Room),
    /// A held stage is let go.
    Released {
        stage: usize,
        room: Room,
    },
    /// Parts that have not begun must follow a gate.
    GateClosed(Gate),
    GateOpened(Gate),
    /// Somebody waits for this stage, so it must not depend on a stage that is held.
    Needed(usize),
    /// The GPU pieces of the next stage that was not hurried yet are to be queued now.
    Hurried,
    /// Claimed pieces are on a stream.
    Queued(Claim),
    /// Queued pieces are done. An error abandons the transfer.
    Passed(Claim, Result<()>),
    /// Claimed pieces ran on the host, or could not be queued. An error abandons the transfer.
    Finished(Claim, Result<()>),
    /// Positions of the part's `job`th copy did not arrive. The rest goes on.
    Missed {
        part: usize,
        job: usize,
        positions: Range<usize>,
        error: Error,
    },
    /// Every piece that is not claimed fails.
    Abandoned(Error),
    /// Nobody is left who could let the held stages go.
    Orphaned(Room),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Action {
    /// Let the workers claim this part's pieces.
    Offer(usize),
    /// Have a worker hurry every stage.
    HurryAll,
    /// A stage that was needed has ended.
    StageEnded(usize),
    /// Nothing is left. It comes once, and last.
    End,
}
