//! Work that a guest does. Each part checks its bytes, and passes on the library's errors.

use std::ops::ControlFlow;
use std::path::{Path, PathBuf};

use kvferry::blockfile::{BlockFile, CreateOptions};
use kvferry::checkpoint::{Cast, Checkpoint, Tensors, Upload};
use kvferry::remote::{self, Access};
use kvferry::{Cache, CacheCopy, Context, Order, Result, Side, Tier};

use crate::common::pool::{assert_same, noise, read, run, submit};
use crate::common::rig::PATIENCE;
use crate::support::{Pair, mebibytes};

/// Two caches whose copy takes several workers, a checkpoint, and a folder for files.
pub struct Work {
    pub pair: Pair,
    weights: Vec<u8>,
    folder: PathBuf,
}

impl Work {
    pub fn new(context: &Context, tiers: [Tier; 2], folder: &Path) -> Self {
        let (weights, bytes) = (noise(3 << 20), 3 << 20);
        let header = format!(r#"{{"w":{{"dtype":"U8","shape":[{bytes}],"data_offsets":[0,{bytes}]}}}}"#);
        let file = [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &weights].concat();
        std::fs::write(folder.join("model.safetensors"), file).unwrap();
        Self { pair: Pair::new(context, tiers, mebibytes(3)), weights, folder: folder.into() }
    }

    /// Moves the source's blocks to the destination by way of `first` and `second`, which hold the same blocks.
    fn relay(&mut self, context: &Context, first: &Cache, second: impl FnOnce() -> Result<Cache>) -> Result<()> {
        self.pair.dst.scramble();
        let ((src, dst), ids) = (self.pair.sides(), &self.pair.ids[0]);
        run(context, src, Side::blocks(first, ids))?;
        run(context, Side::blocks(&second()?, ids), dst)?;
        self.pair.check_arrived("by way of another cache");
        Ok(())
    }

    pub fn copy(&mut self, context: &Context) -> Result<()> {
        self.pair.dst.scramble();
        let (src, dst) = self.pair.sides();
        let transfer = submit(context, &[CacheCopy::new(src, dst)], Order::Unordered)?;
        let descriptor = transfer.event_fd();
        transfer.wait(PATIENCE)?;
        self.pair.check_arrived("directly");
        descriptor.map(drop)
    }

    pub fn through_a_file(&mut self, context: &Context) -> Result<()> {
        let (path, mut options) = (self.folder.join("cache.kvf"), CreateOptions::default());
        options.overwrite = true;
        let file = BlockFile::create(&path, self.pair.dst.cache.layout(), &options)?;
        self.relay(context, &file, || {
            file.close(PATIENCE)?;
            BlockFile::open(&path, &Default::default()).map(Cache::from)
        })
    }

    pub fn through_a_shared_pool(&mut self, context: &Context) -> Result<()> {
        let pool = remote::allocate_shared(context, self.pair.dst.cache.layout(), Tier::System)?;
        let export = remote::export(&pool, None, Access::ReadOnly)?;
        self.relay(context, &pool, || remote::import(context, None, export.bytes(), &export.fds()))
    }

    pub fn upload(&self, context: &Context) -> Result<Upload> {
        let upload = Upload::new(context, &Checkpoint::open(self.folder.join("model.safetensors"))?);
        upload.enqueue_all(Cast::default()).map(|()| upload)
    }

    pub fn check_loaded(&self, tensors: &Tensors) {
        let tensor = tensors.get("w").unwrap();
        assert_same(&read(tensor.buffer(), tensor.offset(), tensor.bytes()), &self.weights, "the weights");
    }

    pub fn load(&mut self, context: &Context) -> Result<()> {
        self.check_loaded(&self.upload(context)?.finish(&Default::default(), |_, _| ControlFlow::Continue(()))?);
        Ok(())
    }
}

pub type Part = fn(&mut Work, &Context) -> Result<()>;

pub const PARTS: [(&str, Part); 4] = [
    ("a copy", Work::copy),
    ("a file", Work::through_a_file),
    ("a shared pool", Work::through_a_shared_pool),
    ("a checkpoint", Work::load),
];

/// The ids of this process's threads whose names start with `prefix`.
pub fn threads_named(prefix: &str) -> Vec<i32> {
    let tasks = std::fs::read_dir("/proc/self/task").unwrap().flatten();
    tasks
        .filter(|task| std::fs::read_to_string(task.path().join("comm")).is_ok_and(|name| name.starts_with(prefix)))
        .map(|task| task.file_name().to_string_lossy().parse().unwrap())
        .collect()
}
