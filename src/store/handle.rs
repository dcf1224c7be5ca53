//! The handle of an open store.

use std::fmt;
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::path::Path;

use super::binding::Binding;
use super::open::{self, Opened, StoreOptions, Wrap};
use super::scope::Scope;
use super::session::Session;
use super::shared::Shared;
use super::space::{Description, Digest, Shape};
use super::stats::{SpaceInfo, Stats};
use super::verify::{self, Verification};
use super::wishes::Wish;
use super::{MAX_IDENTITY_BYTES, MAX_MEMBERS};
use crate::api::cache::Cache;
use crate::api::context::Context;
use crate::codec::Codec;
use crate::error::{Error, Result, error, require};
use crate::layout::{Axis, Layout};
use crate::memory::Tier;

/// One of the caches that a space has under each key, as this process has it.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Member<'a> {
    name: &'a str,
    layout: &'a Layout,
    cache: Option<&'a Cache>,
    layers: [u64; 2],
    heads: [u64; 2],
}

impl<'a> Member<'a> {
    /// A cache in host or GPU memory, to put blocks from and get them into.
    pub fn of(cache: &'a Cache) -> Self {
        Self { cache: Some(cache), ..Self::like(cache.layout()) }
    }

    /// Only the dtype and the geometry, for a process that does not have the cache, such as a scheduler.
    pub fn like(layout: &'a Layout) -> Self {
        let all = |axis| [0, layout.extent(axis)];
        Self { name: "", layout, cache: None, layers: all(Axis::Layer), heads: all(Axis::Head) }
    }

    /// Tells it from the space's other caches. The default is "".
    pub fn named(self, name: &'a str) -> Self {
        Self { name, ..self }
    }

    /// Says that its layers are those from `first` on, of the model's `total`.
    pub fn layers(self, first: u64, total: u64) -> Self {
        Self { layers: [first, total], ..self }
    }

    /// Likewise for its heads.
    pub fn heads(self, first: u64, total: u64) -> Self {
        Self { heads: [first, total], ..self }
    }

    fn shape(&self, number: u16, context: &Context) -> Result<Shape> {
        let length = self.name.len();
        require!(length <= MAX_IDENTITY_BYTES, "a name has {length} bytes, but the limit is {MAX_IDENTITY_BYTES}");
        if let Some(cache) = self.cache {
            context.engine().check_reach(cache.device(), "cache")?;
            if matches!(cache.tier(), Tier::File | Tier::Remote) || cache.codec() != Codec::None {
                return Err(error!(
                    Unsupported,
                    "a store takes raw caches in memory, not files, remote caches or packed pools"
                ));
            }
        }
        Shape::new(number, self.name, self.layout, self.layers, self.heads)
    }
}

/// Options of [`Store::bind`].
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct BindOptions<'a> {
    /// Whose GPU and threads move the blocks. The default is the store's context.
    pub context: Option<&'a Context>,
    /// The keys of a call are no prefix, as for a sliding window or Mamba's state: each is held and evicted on its own.
    pub no_prefix: bool,
}

/// A folder of KV blocks under keys, and the memory that all its processes share.
///
/// Dropping it flushes. Bindings, holds and transfers keep the store open in this process until they are gone too.
pub struct Store {
    session: Session,
    warnings: Vec<String>,
    refusal: Option<Error>,
}

// A panic undoes what it had begun to change.
impl UnwindSafe for Store {}
impl RefUnwindSafe for Store {}

impl Store {
    /// Opens the store in `folder`, or makes one if that is new or empty. `context` takes its warnings.
    ///
    /// Smaller budgets than before keep the most useful keys. While other processes have it open, theirs stand.
    pub fn open(context: &Context, folder: impl AsRef<Path>, options: &StoreOptions) -> Result<Self> {
        Self::open_through(context, folder.as_ref(), options, &|_, device| device)
    }

    pub(super) fn open_through(
        context: &Context,
        folder: &Path,
        options: &StoreOptions,
        wrap: Wrap<'_>,
    ) -> Result<Self> {
        context.engine().check_process()?;
        let name = format!("store {folder:?}");
        let blame = |cause: Error| cause.within(&name);
        let Opened { index, files, warnings, refusal } = open::open(folder, options, wrap).map_err(blame)?;
        let shared = Shared::new(context, index, files, name.clone(), options.codec != Codec::None).map_err(blame)?;
        warnings.iter().for_each(|warning| shared.warn(format_args!("{warning}")));
        let warnings = warnings.iter().map(|warning| format!("{name}: {warning}")).collect();
        Ok(Self { session: Session::start(shared)?, warnings, refusal: refusal.map(blame) })
    }

    /// What the open did otherwise than it was asked, or had to drop. The context has logged the same.
    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }

    /// The keys of one model. `identity` names all that the values depend on, such as the weights.
    ///
    /// It and the members' names, dtypes and whole geometry make the space. Layouts, shards and the members' order do
    /// not. The first bind of a cache on a GPU pins the memory tier, and any other is cheap.
    pub fn bind(&self, identity: &str, members: &[Member<'_>], options: &BindOptions<'_>) -> Result<Binding> {
        let (session, length, count) = (&self.session, identity.len(), members.len());
        require!(length > 0, "identity is empty; name the model and its weights, so that no other gets these blocks");
        require!(length <= MAX_IDENTITY_BYTES, "identity has {length} bytes, but the limit is {MAX_IDENTITY_BYTES}");
        require!((1..=MAX_MEMBERS).contains(&count), "there are {count} caches, but a space has 1 to {MAX_MEMBERS}");
        let own_context = session.context()?;
        let context = options.context.unwrap_or(&own_context);
        let mut members = members.to_vec();
        members.sort_by_key(|member| member.name);
        if let Some(pair) = members.windows(2).find(|pair| pair[0].name == pair[1].name) {
            return Err(error!(InvalidArgument, "two caches are named {:?}; name them apart", pair[0].name));
        }
        let shape = |(number, member): (u16, &Member<'_>)| {
            let blame =
                |cause: Error| if count == 1 { cause } else { cause.within(format_args!("cache {:?}", member.name)) };
            member.shape(number, context).map_err(blame)
        };
        let shapes = (0..).zip(&members).map(shape).collect::<Result<Vec<_>>>()?;
        self.refusal.clone().map_or(Ok(()), Err)?;
        let block_bytes = shapes.iter().map(|shape| shape.most_bytes(&shape.whole, session.packs)).sum();
        session.budgets.check_block(block_bytes).map_err(|cause| session.blame(cause))?;

        let caches: Vec<_> = members.iter().map(|member| member.cache.cloned()).collect();
        if caches.iter().flatten().any(|cache| cache.tier() == Tier::Device) {
            session.pin_memory(context);
        }
        session.local.lock().is_active = true;
        let description = Description::new(identity, &shapes);
        let scope = Scope { description, shapes, caches, is_prefix: !options.no_prefix, session: session.clone() };
        Ok(Binding::new(scope, context.clone()))
    }

    /// Makes durable what any process has put, as far as the store still has it.
    ///
    /// It fails with `Io` if the disk does, and with `Timeout` once that has been stalled for 10 seconds.
    pub fn flush(&self) -> Result<()> {
        self.session.ask(self.session.lock()?, Wish::Flush)
    }

    /// Reads every figure.
    pub fn stats(&self) -> Result<Stats> {
        Ok(Stats::read(&self.session.lock()?))
    }

    /// The spaces that have any part of a key, the newest first.
    pub fn spaces(&self) -> Result<Vec<SpaceInfo>> {
        Ok(SpaceInfo::list(&self.session.lock()?))
    }

    /// Durably removes all keys of the space with this [`SpaceInfo::id`], or with `None` of every space.
    pub fn clear(&self, space: Option<&str>) -> Result<()> {
        let mut digest = Digest::default();
        if let Some(id) = space {
            let refusal = |_| error!(InvalidArgument, "space is {id:?}, but its id is 32 hexadecimal digits");
            hex::decode_to_slice(id, &mut digest).map_err(refusal)?;
        }
        self.session.clear(space.map(|_| &digest))
    }

    /// Reads and checks every block on disk, and the index file. With `repair`, it drops or mends what is damaged.
    ///
    /// `progress` is told the bytes that are done, and about how many there are. Others may use the store meanwhile.
    pub fn verify(&self, repair: bool, mut progress: impl FnMut(u64, u64)) -> Result<Verification> {
        verify::run(&self.session, repair, &mut progress)
    }

    /// Drops it, and says whether the flush succeeded.
    pub fn close(self) -> Result<()> {
        self.session.flush_to_close()
    }
}

impl Drop for Store {
    fn drop(&mut self) {
        // The last to go flushes anyway.
        if !self.session.is_last() {
            _ = self.session.flush_to_close();
        }
    }
}

impl fmt::Debug for Store {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Store").field(&self.session.name).finish()
    }
}

impl Shared {
    /// Clears one space, or all.
    pub(super) fn clear(&self, digest: Option<&Digest>) -> Result<()> {
        let index = self.lock()?;
        while let Some(space) = digest.map_or_else(|| index.spaces().next(), |digest| index.space(digest)) {
            index.clear_space(space);
        }
        self.ask(index, Wish::Erasure).inspect(|()| self.wake_writer())
    }
}
