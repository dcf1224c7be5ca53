//! What a test asks of a peer, and what that answers.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::values::Shard;

/// How a peer opens a store.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Setup {
    pub folder: PathBuf,
    pub memory_bytes: u64,
    pub disk_bytes: u64,
    pub packs: bool,
    pub is_on_gpu: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Call {
    /// Gives the warnings.
    Open(Setup),
    /// Ends the peer's holds too.
    Close,
    /// Gives the failure of each key, if any. The number is the version.
    Put(Shard, Vec<u32>, u32),
    /// Puts the first layer, and leaves the others until `FinishPut`.
    BeginPut(Shard, Vec<u32>, u32),
    FinishPut,
    /// Gives the versions of each key's cells, or its failure.
    Get(Shard, Vec<u32>),
    Prefetch(Shard, Vec<u32>),
    Match(usize, Vec<u32>),
    Contains(usize, Vec<u32>),
    /// Gives the count. The hold lasts until `Release`.
    Hold {
        space: usize,
        keys: Vec<u32>,
        in_memory: bool,
    },
    Release,
    Remove(usize, Vec<u32>),
    /// One space, or all.
    Clear(Option<usize>),
    Flush,
    Stats,
    /// Puts and holds new keys of a space until there is no room, and gives their count. They stay held.
    Fill(usize),
    /// Makes random calls until the next call comes, and gives a [`Tally`].
    Churn {
        seed: u64,
    },
    Levels,
    /// Gives the id of a child that was refused the store, and that lives for as long as the test listens.
    Fork,
    /// Has the kernel send the peer a signal, this many microseconds into a call.
    Signalled {
        signal: i32,
        micros: u64,
        call: Box<Call>,
    },
}

/// An error of the library's.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Failure {
    pub kind: String,
    pub message: String,
}

impl From<kvferry::Error> for Failure {
    fn from(error: kvferry::Error) -> Self {
        Self { kind: format!("{:?}", error.kind()), message: error.to_string() }
    }
}

pub type Answer = Result<serde_json::Value, Failure>;
/// For each key of a transfer, the versions that a get found.
pub type Outcomes = Vec<Result<Vec<u32>, Failure>>;
pub type Stats = BTreeMap<String, u64>;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Tally {
    pub calls: u64,
    pub checked_bytes: u64,
    /// Calls and keys that failed with `Busy` or `Timeout`.
    pub stalls: u64,
}

/// What a peer holds.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Levels {
    pub heap_kib: u64,
    /// Without the store's memory.
    pub resident_kib: u64,
    pub threads: u64,
    pub descriptors: u64,
    pub mappings: u64,
    /// The id and the size of its System V segment.
    pub segment: Option<[u64; 2]>,
}
