//! Opens a store: joins the processes that have it open, or makes its memory from what its folder holds.

use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant, SystemTime};

use super::budgets::Budgets;
use super::disk::contents::Contents;
use super::disk::files::Files;
use super::disk::folder::{self, Folder, SharedFile, grain_sectors};
use super::disk::format::{
    HEADER_BYTES, MOST_SLOTS, PREAMBLE_BYTES, Record, SECTOR_BYTES, State, has_preamble, seal, unseal,
};
use super::disk::{resize, restore};
use super::index::arena::Head;
use super::index::lock::SharedIndex;
use super::index::root::Division;
use super::presence::{Presence, has_members, try_close_gate};
use super::segment::Segment;
use crate::codec::Codec;
use crate::error::{Error, Result, error};
use crate::io::channel::{Caching, Channel, Device};
use crate::memory::{Tier, check_room};
use crate::sync::UninheritedFile;

/// Changes with any record of the shared memory, since releases that differ in one cannot share it.
const MEMORY_VERSION: u64 = 2;
/// How long another process may take to open the store, beside a second for each so many bytes of its index.
const OPENING: Duration = Duration::from_secs(10);
const INDEX_BYTES_A_SECOND: u64 = 16 << 20;
/// An exiting process loses its memory before its locks.
const EXITING: Duration = Duration::from_secs(3);
const NAP: Duration = Duration::from_millis(2);
/// The disk budget of a store whose own was lost with its header, if its files are smaller.
const LEAST_REPAIRED_BYTES: u64 = 16 << 20;

/// Options of [`super::Store::open`].
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct StoreOptions {
    /// The budget of the memory tier, where 0 turns it off. `None` keeps the store's own, or for a new store means 0.
    pub memory_bytes: Option<u64>,
    /// The same for the disk tier. If both are `None`, the store must exist.
    pub disk_bytes: Option<u64>,
    /// How this process keeps what it puts. It reads both kinds. The default is `Lossless`.
    pub codec: Codec,
    /// Open a store whose index is damaged, with what can be saved of it.
    pub repair: bool,
}

impl Default for StoreOptions {
    fn default() -> Self {
        Self { memory_bytes: None, disk_bytes: None, codec: Codec::Lossless, repair: false }
    }
}

impl StoreOptions {
    /// The defaults, with these budgets.
    pub fn with_budgets(memory_bytes: u64, disk_bytes: u64) -> Self {
        Self { memory_bytes: Some(memory_bytes), disk_bytes: Some(disk_bytes), ..Self::default() }
    }

    fn budgets_over(&self, old: Budgets) -> Budgets {
        Budgets {
            memory_bytes: self.memory_bytes.unwrap_or(old.memory_bytes),
            disk_bytes: self.disk_bytes.unwrap_or(old.disk_bytes),
        }
    }
}

/// Puts something between the store and one of its files, which is named.
pub(super) type Wrap<'a> = &'a dyn Fn(&str, Arc<dyn Device>) -> Arc<dyn Device>;

pub(super) struct Opened {
    pub index: SharedIndex,
    pub files: Files,
    pub warnings: Vec<String>,
    /// Set where the budgets that were asked for hold no block of the store. They were not applied, and binds fail.
    pub refusal: Option<Error>,
}

struct Opener<'a> {
    folder: Folder,
    options: &'a StoreOptions,
    wrap: Wrap<'a>,
    blocks: Arc<UninheritedFile>,
    caching: Caching,
    warnings: Vec<String>,
    refusal: Option<Error>,
}

const NO_BUDGETS: Budgets = Budgets { memory_bytes: 0, disk_bytes: 0 };

fn damaged(what: impl std::fmt::Display) -> Error {
    error!(Corrupt, "it is damaged: {what}; `kvferry store verify --repair` keeps what can be saved")
}

/// Refuses a store that lacks one of its files, or for a repair gives the warning.
fn missing(name: &str, options: &StoreOptions) -> Result<String> {
    match options.repair {
        true => Ok(format!("{name} was missing, so it starts empty")),
        false => Err(damaged(format_args!("{name} is missing"))),
    }
}

/// Calls `attempt` until it gives something, or for `patience`.
fn persist<T>(patience: Duration, mut attempt: impl FnMut() -> Result<Option<T>>) -> Result<Option<T>> {
    let start = Instant::now();
    loop {
        match attempt()? {
            None if start.elapsed() < patience => std::thread::sleep(NAP),
            done => return Ok(done),
        }
    }
}

fn random() -> Result<u64> {
    let cause = |failure: getrandom::Error| io::Error::from_raw_os_error(failure.raw_os_error().unwrap_or(libc::EIO));
    getrandom::u64().map_err(|failure| Error::io("cannot draw a random number", cause(failure)))
}

pub(super) fn open(path: &Path, options: &StoreOptions, wrap: Wrap<'_>) -> Result<Opened> {
    let folder = Folder::new(path)?;
    if !folder.has_store()? {
        if options.memory_bytes.is_none() && options.disk_bytes.is_none() {
            let absent = error!(NotFound, "there is none; to make one, give memory_bytes or disk_bytes");
            return Err(absent.with_errno(libc::ENOENT));
        }
        check_budgets(&folder, options.budgets_over(NO_BUDGETS), NO_BUDGETS)?;
        folder.create()?;
    }
    let lock_file = folder.open_lock()?;
    let patience = OPENING + Duration::from_secs(folder.length_of(folder::INDEX)?.unwrap_or(0) / INDEX_BYTES_A_SECOND);
    persist(patience, || Ok(try_close_gate(&lock_file)?.then_some(())))?.ok_or_else(|| {
        error!(Busy, "another process has been opening it for {patience:?}; if that is stopped, continue it or kill it")
    })?;
    let mut warnings = Vec::new();
    if folder.has_store()? && folder.length_of(folder::BLOCKS)?.is_none() {
        // A newer format need not have that file.
        let mut preamble = [0; PREAMBLE_BYTES];
        _ = folder.open_index()?.read_exact_at(&mut preamble, 0);
        has_preamble(&preamble)?;
        warnings.push(missing(folder::BLOCKS, options)?);
    }
    let (blocks, caching) = folder.open_blocks()?;
    let mut opener = Opener { folder, options, wrap, blocks: Arc::new(blocks), caching, warnings, refusal: None };
    let (index, files) = match attach(&lock_file)? {
        Some(segment) => opener.join(lock_file, segment)?,
        None => opener.start(lock_file)?,
    };
    index.presence.open_gate();
    Ok(Opened { index, files, warnings: opener.warnings, refusal: opener.refusal })
}

fn check_budgets(folder: &Folder, new: Budgets, old: Budgets) -> Result<()> {
    new.check()?;
    check_room(new.memory_bytes, Tier::System, None).map_err(|cause| cause.within("memory_bytes"))?;
    folder.check_budget(new.disk_bytes, new.disk_bytes > old.disk_bytes)
}

/// The memory of the processes that have the store open, if there are any.
fn attach(lock_file: &UninheritedFile) -> Result<Option<Segment>> {
    let attempt = || {
        if !has_members(lock_file)? {
            return Ok(Some(None));
        }
        let mut bytes = [0; 40];
        let address = match lock_file.read_exact_at(&mut bytes, 0) {
            Ok(()) => unseal(&bytes),
            Err(cause) if cause.kind() == io::ErrorKind::UnexpectedEof => None,
            Err(cause) => return Err(Error::io(format_args!("cannot read {}", folder::LOCK), cause)),
        };
        let Some([version, id, token @ ..]): Option<[u64; 4]> = address else { return Ok(None) };
        if version != MEMORY_VERSION {
            return Err(error!(
                Unsupported,
                "another release of kvferry has it open, and shares memory in another way; stop that first"
            ));
        }
        let is_theirs = |segment: &Segment| {
            segment.bytes() >= size_of::<Head>() as u64
                && Head::of(segment).token.each_ref().map(|word| word.load(Relaxed)) == token
        };
        match Segment::attach(id as i32) {
            Ok(segment) => Ok(is_theirs(&segment).then_some(Some(segment))),
            // It is gone, or here the id means nothing, or another user's segment.
            Err(cause) if matches!(cause.raw_os_error(), Some(libc::EINVAL | libc::EIDRM | libc::EACCES)) => Ok(None),
            Err(cause) => Err(Error::io("cannot attach its shared memory", cause)),
        }
    };
    persist(EXITING, attempt)?.ok_or_else(|| {
        error!(
            Unsupported,
            "other processes have it open, but this one cannot share their memory; run them all on one machine, as one \
             user, and in one IPC namespace (`--ipc=host` or `--ipc=container:NAME`, or one pod), or give each a folder"
        )
    })
}

impl Opener<'_> {
    fn open_files(&self) -> Result<Files> {
        let index_file = Arc::new(self.folder.open_index()?);
        let device = |name, file: &Arc<UninheritedFile>| (self.wrap)(name, Arc::new(SharedFile(file.clone())));
        Ok(Files {
            index: Channel::new(device(folder::INDEX, &index_file), Caching::Buffered),
            blocks: Arc::new(Channel::new(device(folder::BLOCKS, &self.blocks), self.caching)),
            index_file,
        })
    }

    fn enter(&self, lock_file: UninheritedFile, segment: Segment) -> Result<SharedIndex> {
        let member = Head::of(&segment).members.fetch_add(1, Relaxed) + 1;
        Ok(SharedIndex::new(segment, Presence::enter(lock_file, self.blocks.clone(), member)?))
    }

    fn join(&mut self, lock_file: UninheritedFile, segment: Segment) -> Result<(SharedIndex, Files)> {
        let (files, index) = (self.open_files()?, self.enter(lock_file, segment)?);
        let theirs @ Budgets { memory_bytes, disk_bytes } = index.lock()?.budgets();
        if self.options.budgets_over(theirs) != theirs {
            self.warnings.push(format!(
                "other processes have it open, so their budgets stand: memory_bytes={memory_bytes}, \
                 disk_bytes={disk_bytes}"
            ));
        }
        Ok((index, files))
    }

    fn start(&mut self, lock_file: UninheritedFile) -> Result<(SharedIndex, Files)> {
        persist(OPENING, || Ok((!has_members(&self.blocks)?).then_some(())))?.ok_or_else(|| {
            error!(Busy, "a process that has ended still has writes in flight; try again once its disk answers")
        })?;
        if self.folder.length_of(folder::INDEX)?.is_none() {
            self.create_index()?;
        }
        let (files, state, records, contents) = self.load()?;
        let segment = Segment::create(Division::of(state.budgets).bytes, self.folder.owner())?;
        let token = [random()?, random()?];
        Head::of(&segment).token.iter().zip(token).for_each(|(word, value)| word.store(value, Relaxed));
        let address = seal(&[MEMORY_VERSION, segment.id() as u64, token[0], token[1]]);
        let shared = self.enter(lock_file, segment)?;

        let index = shared.lock_unshared();
        // Cursors of the feed must differ from those of earlier runs, none of which had an event each nanosecond.
        let first_event = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as u64;
        index.format(state.budgets, grain_sectors(&self.blocks), random()?, first_event + 1);
        restore::restore(&index, (&state, &records), &contents, self.file_sectors()?)?;
        drop(index);
        let written = shared.presence.lock_file().write_all_at(&address, 0);
        written.map_err(|cause| Error::io(format_args!("cannot write {}", folder::LOCK), cause))?;
        Ok((shared, files))
    }

    fn file_sectors(&self) -> Result<u64> {
        Ok(self.folder.length_of(folder::BLOCKS)?.unwrap_or(0) / SECTOR_BYTES)
    }

    /// The budgets of a store whose header is lost, unless they are given.
    fn guessed_budgets(&self) -> Result<Budgets> {
        let bytes = self.file_sectors()? * SECTOR_BYTES + self.folder.length_of(folder::INDEX)?.unwrap_or(0);
        Ok(Budgets { memory_bytes: 0, disk_bytes: (bytes + bytes / 8).max(LEAST_REPAIRED_BYTES) })
    }

    fn create_index(&mut self) -> Result<()> {
        let mut old = NO_BUDGETS;
        if self.folder.has_store()? {
            self.warnings.push(missing(folder::INDEX, self.options)?);
            old = self.guessed_budgets()?;
        }
        let state = State::new(self.checked_budgets(old)?);
        self.folder.replace_index(&State { settled_slots: Some(0), ..state }, &[])
    }

    /// It also says whether the header is whole.
    fn read_state(&mut self, files: &Files) -> Result<(State, bool)> {
        let header = files.read_header()?;
        let has_preamble = has_preamble(&header)? && header.len() as u64 == HEADER_BYTES;
        match State::newest(&header) {
            Some(state) if has_preamble => Ok((state, true)),
            _ if !self.options.repair => Err(damaged(format_args!("{} has no valid header", folder::INDEX))),
            state => {
                self.warnings.push("its header was damaged, and is written anew".into());
                Ok((state.unwrap_or(State::new(self.guessed_budgets()?)), false))
            }
        }
    }

    /// Refuses what no crash leaves behind, unless this is a repair, and warns of whatever is dropped.
    fn check_damage(&mut self, state: &State, slots: u64, contents: &Contents) -> Result<()> {
        let &Contents { damaged: invalid, past_the_end, .. } = contents;
        let findings = [
            (state.is_cut_to(slots), true, format!("{} is cut short", folder::INDEX)),
            (invalid > 0, state.settled_slots.is_some(), format!("{invalid} records are not valid")),
            (past_the_end > 0, true, format!("{past_the_end} records name bytes that {} lacks", folder::BLOCKS)),
        ];
        for (_, is_damage, what) in findings.into_iter().filter(|finding| finding.0) {
            if is_damage && !self.options.repair {
                return Err(damaged(what));
            }
            let cause = if is_damage { "it was damaged" } else { "it was not closed" };
            self.warnings.push(format!("{cause}: {what}, so some keys may be lost"));
        }
        Ok(())
    }

    /// Reads the folder, and brings it in line with the budgets. Nothing is changed before all checks have passed.
    fn load(&mut self) -> Result<(Files, State, Vec<Record>, Contents)> {
        let mut files = self.open_files()?;
        let (old, has_header) = self.read_state(&files)?;
        let (mut records, mut contents) = self.read_contents(&files)?;
        self.check_damage(&old, records.len() as u64, &contents)?;
        let budgets = self.choose_budgets(old.budgets, &contents)?;
        let must_shrink = !resize::fits(&records, &contents, self.file_sectors()?, budgets);
        // A killed writer's last changes may be only in the page cache, and all that follows takes them for durable.
        files.flush_index()?;
        self.folder.remove_draft();
        let is_whole = has_header && contents.junk.is_empty() && !old.is_cut_to(records.len() as u64);
        if budgets == old.budgets && is_whole && !must_shrink {
            return Ok((files, old, records, contents));
        }

        let state = State { generation: old.generation + 1, budgets, settled_slots: None, ..old };
        if must_shrink {
            let keys = contents.keys.len();
            resize::shrink(&self.folder, &files, &state, &records, &contents)?;
            files = self.open_files()?;
            (records, contents) = self.read_contents(&files)?;
            let lost = keys - contents.keys.len();
            self.warnings.extend(
                (lost > 0).then(|| format!("{lost} of its {keys} keys do not fit the budgets, and are dropped")),
            );
        } else {
            if has_header { files.write_state(&state) } else { files.write_index(&state.to_header(), 0) }?;
            files.flush_index()?;
        }
        files.erase_records(contents.junk.iter().map(|&slot| slot.into()))?;
        files.flush_index()?;
        Ok((files, state, records, contents))
    }

    fn read_contents(&self, files: &Files) -> Result<(Vec<Record>, Contents)> {
        let records = files.read_records(files.slots()?.min(MOST_SLOTS))?;
        Contents::of(&records, self.file_sectors()?).map(|contents| (records, contents))
    }

    fn checked_budgets(&self, old: Budgets) -> Result<Budgets> {
        let new = self.options.budgets_over(old);
        if self.options.memory_bytes.is_some() || self.options.disk_bytes.is_some() {
            check_budgets(&self.folder, new, old)?;
        }
        Ok(new)
    }

    /// A budget that holds no block of the store is a mistake, such as a missing unit, and must not empty it.
    fn choose_budgets(&mut self, old: Budgets, contents: &Contents) -> Result<Budgets> {
        let new = self.checked_budgets(old)?;
        let smallest = contents.spaces.values().map(|space| space.description.block_bytes()).min();
        self.refusal = smallest.filter(|_| new != old).and_then(|bytes| new.check_block(bytes).err());
        self.warnings.extend(self.refusal.as_ref().map(|refusal| format!("its budgets stay as they were: {refusal}")));
        Ok(if self.refusal.is_some() { old } else { new })
    }
}
