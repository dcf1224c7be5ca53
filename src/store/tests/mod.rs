//! Tests below the public API, where simulated disks stand between a store and its files.

mod crashes;
mod faults;
mod machine;

use std::time::Duration;

use super::{Binding, KeyedBlocks, Member, Store};
use crate::{Cache, Context, Dtype, ErrorKind, Geometry, Layout, Order, Result};

const PATIENCE: Option<Duration> = Some(Duration::from_secs(60));

/// A space whose blocks have two heads.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Space {
    /// Its blocks end in the middle of a sector.
    Raw,
    /// Its blocks differ in size.
    Packed,
}

impl Space {
    const ALL: [Self; 2] = [Self::Raw, Self::Packed];

    fn layout(self, heads: u64) -> Layout {
        let (dtype, dim) = if self == Self::Raw { (Dtype::U8, 700) } else { (Dtype::BF16, 1024) };
        let geometry = Geometry { blocks: 1, layers: 1, kv: 1, tokens: 1, heads, dim };
        Layout::parse("block head dim", dtype, geometry).unwrap()
    }

    fn bind(self, store: &Store, member: Member<'_>) -> Binding {
        store.bind(&format!("{self:?}"), &[member], &Default::default()).unwrap()
    }

    /// For calls that move no block.
    fn scheduler(self, store: &Store) -> Binding {
        self.bind(store, Member::like(&self.layout(2)))
    }

    /// Noise, and then zeros.
    fn block(self, content: u64) -> Vec<u8> {
        let (mut bytes, mut rng) = (vec![0; self.layout(2).block_bytes() as usize], fastrand::Rng::with_seed(content));
        let noisy = rng.usize(8..=bytes.len());
        rng.fill(&mut bytes[..noisy]);
        bytes
    }

    /// Binds `bytes` as a block of some heads, from `first_head` on, for as long as `work` runs.
    fn over<T>(
        self,
        (context, store): (&Context, &Store),
        (bytes, first_head): (&mut [u8], u64),
        work: impl FnOnce(Binding) -> T,
    ) -> T {
        let (length, pointers) = (bytes.len() as u64, [bytes.as_mut_ptr()]);
        let layout = self.layout(length / self.layout(1).block_bytes());
        // SAFETY: `work` waits for its transfers.
        let cache = unsafe { Cache::borrow(context, &layout, &pointers, length, Default::default()) }.unwrap();
        work(self.bind(store, Member::of(&cache).heads(first_head, 2)))
    }

    /// Puts one head of a block, or with `None` both.
    fn put(self, on: (&Context, &Store), key: u8, content: u64, head: Option<u64>) -> Result<()> {
        let mut block = self.block(content);
        let head_bytes = block.len() / 2;
        let bytes = match head {
            Some(head) => &mut block[head as usize * head_bytes..][..head_bytes],
            None => &mut block[..],
        };
        self.over(on, (bytes, head.unwrap_or(0)), |kv| {
            kv.put(&KeyedBlocks::new(&[[key]], &[0]), Order::Unordered, &Default::default())?.wait(PATIENCE)
        })
    }

    fn get(self, on: (&Context, &Store), key: u8) -> Result<Vec<u8>, ErrorKind> {
        let mut block = vec![0xa5; self.layout(2).block_bytes() as usize];
        let arrived = self.over(on, (&mut block, 0), |kv| {
            kv.get(&KeyedBlocks::new(&[[key]], &[0]), Order::Unordered, &Default::default())?.wait(PATIENCE)
        });
        arrived.map(|()| block).map_err(|cause| cause.kind())
    }
}
