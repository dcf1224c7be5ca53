//! A store's folder on simulated disks, which fail on request and lose their power together.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::os::fd::RawFd;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::sync::Arc;

use fastrand::Rng;
use tempfile::TempDir;

use crate::io::channel::Device;
use crate::io::simulated::{Call, SimulatedDisk};
use crate::store::{Store, StoreOptions};
use crate::sync::Mutex;
use crate::{Context, Result};

/// Decides the fate of a call on the named file: an error, or the most bytes that it may move. A flush that may move
/// none does nothing, and says that it succeeded.
type Fault = Arc<dyn Fn(&str, Call) -> io::Result<usize> + Send + Sync>;

/// The real file has what the page cache would, since the store asks it for its length.
struct SimulatedFile {
    name: String,
    real: File,
    disk: Arc<SimulatedDisk>,
    fault: Arc<Mutex<Option<Fault>>>,
}

impl SimulatedFile {
    fn allow(&self, call: Call) -> io::Result<usize> {
        let fault = self.fault.lock().clone();
        fault.map_or(Ok(usize::MAX), |fault| fault(&self.name, call))
    }
}

impl Device for SimulatedFile {
    fn read(&self, bytes: &mut [u8], offset: u64) -> io::Result<usize> {
        let length = bytes.len().min(self.allow(Call::Read { offset, length: bytes.len() })?);
        self.disk.read(&mut bytes[..length], offset)
    }

    fn write(&self, bytes: &[u8], offset: u64) -> io::Result<usize> {
        let length = bytes.len().min(self.allow(Call::Write { offset, length: bytes.len() })?);
        self.real.write_all_at(&bytes[..length], offset)?;
        self.disk.write(&bytes[..length], offset)
    }

    fn sync(&self) -> io::Result<()> {
        let allowed = self.allow(Call::Sync).inspect_err(|cause| {
            // A process that is killed in a flush loses nothing.
            if cause.raw_os_error().is_some() {
                self.disk.state().forget_unflushed();
            }
        });
        if allowed? == 0 { Ok(()) } else { self.disk.sync() }
    }

    fn descriptor(&self) -> Option<RawFd> {
        None
    }
}

pub struct Machine {
    folder: TempDir,
    files: Mutex<BTreeMap<String, Arc<SimulatedFile>>>,
    fault: Arc<Mutex<Option<Fault>>>,
}

impl Machine {
    pub fn new() -> Self {
        Self { folder: tempfile::tempdir().unwrap(), files: Mutex::default(), fault: Arc::default() }
    }

    pub fn open(&self, context: &Context, options: &StoreOptions) -> Result<Store> {
        Store::open_through(context, self.folder.path(), options, &|name, _| self.file(name))
    }

    /// What was not flushed outlives its process. The store replaces and cuts files itself, and that counts as durable.
    fn file(&self, name: &str) -> Arc<SimulatedFile> {
        let path = self.folder.path().join(name);
        let (bytes, real) = (std::fs::read(&path).unwrap(), File::options().write(true).open(&path).unwrap());
        let inode = |file: &File| file.metadata().unwrap().ino();
        let mut files = self.files.lock();
        if let Some(file) = files.get(name).filter(|file| inode(&file.real) == inode(&real)) {
            file.disk.state().truncate(bytes.len());
            assert!(file.disk.state().cached == bytes, "{name} was written past the simulator");
        } else {
            let (disk, fault) = (SimulatedDisk::new(bytes), self.fault.clone());
            files.insert(name.into(), Arc::new(SimulatedFile { name: name.into(), real, disk, fault }));
        }
        files[name].clone()
    }

    pub fn inject(&self, fault: impl Fn(&str, Call) -> io::Result<usize> + Send + Sync + 'static) {
        *self.fault.lock() = Some(Arc::new(fault));
    }

    pub fn heal(&self) {
        *self.fault.lock() = None;
    }

    /// No store may be open. See [`SimulatedDisk::cut_power`].
    pub fn cut_power(&self, rng: &mut Rng, astray: &[isize]) {
        for file in self.files.lock().values() {
            file.disk.state().truncate(file.real.metadata().unwrap().len() as usize);
            file.disk.cut_power(rng, astray);
            let bytes = &file.disk.state().cached;
            file.real.write_all_at(bytes, 0).unwrap();
            file.real.set_len(bytes.len() as u64).unwrap();
        }
    }
}
