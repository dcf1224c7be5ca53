//! Contexts for each tier, and moving bytes in and out of their buffers.

use std::ops::ControlFlow;

use kvferry::checkpoint::{Cast, Checkpoint, Entry, Tensor, Tensors, Upload, UploadOptions};
use kvferry::{Buffer, Context, ContextOptions, ErrorKind, Order, Result, Tier};

use crate::files::{Folder, Stored, encode};

pub const MIB: u64 = 1 << 20;
pub const POISON: u8 = 0xa5;
pub const FILE: &str = "model.safetensors";

/// A context with the least staging, and the tier that it loads into.
pub struct Rig {
    pub context: Context,
    pub tier: Tier,
}

/// One folder with one file, opened.
pub fn stored(tensors: &[Stored]) -> (Folder, Checkpoint) {
    let folder = Folder::new(&[(FILE, &encode(tensors))]);
    let checkpoint = Checkpoint::open(folder.path("")).unwrap();
    (folder, checkpoint)
}

pub fn quietly(_: u64, _: u64) -> ControlFlow<()> {
    ControlFlow::Continue(())
}

impl Rig {
    fn new(device: Option<u32>, tier: Tier) -> Result<Self> {
        let mut options = ContextOptions::default();
        (options.staging_bytes, options.threads) = (MIB, 3);
        Ok(Self { context: Context::new(device, &options)?, tier })
    }

    pub fn host() -> Self {
        Self::new(None, Tier::System).unwrap()
    }

    pub fn gpu() -> Option<Self> {
        match Self::new(Some(0), Tier::Device) {
            Err(error) if error.kind() == ErrorKind::NoGpu && std::env::var_os("KVFERRY_REQUIRE_GPU").is_none() => {
                println!("skipped on the GPU: {error}");
                None
            }
            rig => Some(rig.unwrap()),
        }
    }

    pub fn all() -> Vec<Self> {
        let on_gpu = Self::gpu().map(|rig| [Self { context: rig.context.clone(), tier: Tier::Pinned }, rig]);
        [Self::host()].into_iter().chain(on_gpu.into_iter().flatten()).collect()
    }

    pub fn options(&self) -> UploadOptions {
        let mut options = UploadOptions::default();
        options.tier = Some(self.tier);
        options
    }

    pub fn upload(&self, checkpoint: &Checkpoint, entries: &[Entry<'_>]) -> Result<Upload> {
        let upload = Upload::new(&self.context, checkpoint);
        entries.iter().try_for_each(|entry| upload.enqueue(entry)).map(|()| upload)
    }

    pub fn load(&self, checkpoint: &Checkpoint, entries: &[Entry<'_>]) -> Result<Tensors> {
        self.upload(checkpoint, entries)?.finish(&self.options(), quietly)
    }

    pub fn load_all(&self, checkpoint: &Checkpoint, cast: Cast) -> Result<Tensors> {
        let upload = self.upload(checkpoint, &[])?;
        upload.enqueue_all(cast)?;
        upload.finish(&self.options(), quietly)
    }

    pub fn poisoned(&self, bytes: u64) -> Buffer {
        let buffer = self.context.allocate(bytes, self.tier, &Default::default()).unwrap();
        let set = self.context.memset_buffer((&buffer, 0), POISON, bytes, Order::Unordered, &Default::default());
        set.unwrap().wait(None).unwrap();
        buffer
    }

    pub fn read(&self, buffer: &Buffer, offset: u64, bytes: u64) -> Vec<u8> {
        let host = self.context.allocate(bytes.max(1), Tier::System, &Default::default()).unwrap();
        let copy = self.context.copy_buffer((buffer, offset), (&host, 0), bytes, Order::Unordered, &Default::default());
        copy.unwrap().wait(None).unwrap();
        // SAFETY: the buffer has this many bytes, and the copy into it has ended.
        unsafe { std::slice::from_raw_parts(host.as_ptr(), bytes as usize) }.to_vec()
    }

    /// The bytes of a dense tensor.
    pub fn bytes(&self, tensor: &Tensor) -> Vec<u8> {
        self.read(tensor.buffer(), tensor.offset(), tensor.bytes())
    }

    #[track_caller]
    pub fn assert_holds(&self, tensors: &Tensors, expected: &[Stored]) {
        assert_eq!(tensors.all().len(), expected.len());
        for Stored { name, dtype, shape, data } in expected {
            let tensor = tensors.get(name).unwrap();
            assert_eq!((tensor.dtype().name(), tensor.shape()), (*dtype, &shape[..]), "{name}");
            assert!(self.bytes(tensor) == *data, "{name} has wrong bytes in {} memory", self.tier);
        }
    }
}

/// Takes a file out of the page cache, and says whether it can then be read with direct I/O.
pub fn evict(folder: &Folder, name: &str) -> bool {
    use rustix::fs::{Advice, Mode, OFlags};
    let file = std::fs::File::open(folder.path(name)).unwrap();
    file.sync_all().unwrap();
    rustix::fs::fadvise(&file, 0, None, Advice::DontNeed).unwrap();
    rustix::fs::fstatfs(&file).unwrap().f_type != libc::TMPFS_MAGIC
        && rustix::fs::open(folder.path(name), OFlags::DIRECT, Mode::empty()).is_ok()
}
