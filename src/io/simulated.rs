//! For tests: a file in memory that remembers what has not been flushed, and fails on request.

use std::io;
use std::os::fd::RawFd;
use std::sync::Arc;

use fastrand::Rng;

use super::channel::Device;
use crate::sync::{Mutex, MutexGuard};

const SECTOR: usize = 512;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Call {
    Read { offset: u64, length: usize },
    Write { offset: u64, length: usize },
    Sync,
    LeaveDirect,
}

/// Decides a call's fate: an error, or the most bytes that it may move.
pub type Fault = Box<dyn FnMut(Call) -> io::Result<usize> + Send>;

pub struct State {
    /// What a running process sees.
    pub cached: Vec<u8>,
    durable: Vec<u8>,
    unflushed: Vec<(usize, Vec<u8>)>,
    pub fault: Option<Fault>,
}

pub struct SimulatedDisk(Mutex<State>);

impl SimulatedDisk {
    pub fn new(bytes: Vec<u8>) -> Arc<Self> {
        Arc::new(Self(Mutex::new(State { cached: bytes.clone(), durable: bytes, unflushed: Vec::new(), fault: None })))
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock()
    }

    pub fn inject(&self, fault: impl FnMut(Call) -> io::Result<usize> + Send + 'static) {
        self.state().fault = Some(Box::new(fault));
    }

    /// Cuts the power. Unflushed writes land in any order, and each may be dropped or torn, by sector or by byte. With
    /// `astray`, one may also land at the place of another, or that many bytes away from its own. A growing file
    /// ends anywhere from its durable length on.
    pub fn cut_power(&self, rng: &mut Rng, astray: &[isize]) {
        let state = &mut *self.state();
        let mut writes = std::mem::take(&mut state.unflushed);
        let (old, new) = (state.durable.len(), state.cached.len());
        if new > old {
            let lengths = [old, new, new, rng.usize(old..=new)];
            state.durable.resize(lengths[rng.usize(..lengths.len())], 0);
        }
        if rng.bool() {
            rng.shuffle(&mut writes);
        }
        let harm = rng.f32();
        for (offset, bytes) in &writes {
            let (mut offset, mut grain, mut kept) = (*offset, bytes.len(), 1.0);
            match (rng.f32() < harm).then(|| rng.u8(0..5)) {
                Some(0) => continue,
                Some(1) => (grain, kept) = (SECTOR, 0.7),
                Some(2) => (grain, kept) = (rng.usize(1..=bytes.len()), 0.7),
                Some(3) if !astray.is_empty() => offset = writes[rng.usize(..writes.len())].0,
                Some(4) if !astray.is_empty() => {
                    offset = offset.saturating_add_signed(astray[rng.usize(..astray.len())])
                }
                _ => {}
            }
            let end = state.durable.len().min(offset + bytes.len());
            let Some(target) = state.durable.get_mut(offset..end) else { continue };
            for (target, source) in target.chunks_mut(grain).zip(bytes.chunks(grain)) {
                if rng.f32() < kept {
                    target.copy_from_slice(&source[..target.len()]);
                }
            }
        }
        state.cached.clone_from(&state.durable);
    }
}

fn place(file: &mut Vec<u8>, offset: usize, bytes: &[u8]) {
    file.resize(file.len().max(offset + bytes.len()), 0);
    file[offset..][..bytes.len()].copy_from_slice(bytes);
}

impl State {
    /// Durably cuts the file short, which flushes nothing of what is left.
    pub fn truncate(&mut self, length: usize) {
        self.cached.truncate(length);
        self.durable.truncate(length);
        self.unflushed.retain(|(offset, _)| *offset < length);
        self.unflushed.iter_mut().for_each(|(offset, bytes)| bytes.truncate(length - *offset));
    }

    /// Does as Linux does after a failed flush: the writes can still be read, but no later flush makes them durable.
    pub fn forget_unflushed(&mut self) {
        self.unflushed.clear();
    }

    fn allow(&mut self, call: Call) -> io::Result<usize> {
        self.fault.as_mut().map_or(Ok(usize::MAX), |fault| fault(call))
    }
}

impl Device for SimulatedDisk {
    fn read(&self, bytes: &mut [u8], offset: u64) -> io::Result<usize> {
        let mut state = self.state();
        let limit = state.allow(Call::Read { offset, length: bytes.len() })?;
        let rest = state.cached.get(offset as usize..).unwrap_or_default();
        let length = bytes.len().min(limit).min(rest.len());
        bytes[..length].copy_from_slice(&rest[..length]);
        Ok(length)
    }

    fn write(&self, bytes: &[u8], offset: u64) -> io::Result<usize> {
        let mut state = self.state();
        let length = bytes.len().min(state.allow(Call::Write { offset, length: bytes.len() })?);
        if length > 0 {
            place(&mut state.cached, offset as usize, &bytes[..length]);
            state.unflushed.push((offset as usize, bytes[..length].to_vec()));
        }
        Ok(length)
    }

    fn sync(&self) -> io::Result<()> {
        let state = &mut *self.state();
        state.allow(Call::Sync)?;
        state.durable.resize(state.cached.len(), 0);
        for (offset, bytes) in state.unflushed.drain(..) {
            place(&mut state.durable, offset, &bytes);
        }
        Ok(())
    }

    fn leave_direct(&self) -> io::Result<()> {
        self.state().allow(Call::LeaveDirect).map(drop)
    }

    fn descriptor(&self) -> Option<RawFd> {
        None
    }
}
