//! Finding names in a list that lies elsewhere.
//!
//! It is a sorted list of hashes. A hash table misses the CPU's cache at each insertion once it is large, so that ten
//! times the tensors take far more than ten times as long (`load_open`).

use std::hash::{BuildHasher, RandomState};

use crate::error::{Result, try_collect, try_push};

/// Each method takes the same `name_at`, which gives the name at a position in the list.
#[derive(Default)]
pub(super) struct Names {
    /// Random, so that no file can make its names collide.
    hasher: RandomState,
    /// 32 bits of a name's hash, above 32 of its position.
    keys: Vec<u64>,
}

const POSITION: u64 = u32::MAX as u64;

fn position(key: &u64) -> usize {
    (key & POSITION) as usize
}

fn same_hash(a: &u64, b: &u64) -> bool {
    a ^ b <= POSITION
}

impl Names {
    pub fn new<'a>(count: usize, name_at: impl Fn(usize) -> &'a str) -> Result<Self> {
        let hasher = RandomState::new();
        let mut keys = try_collect((0..count).map(|at| hasher.hash_one(name_at(at)) & !POSITION | at as u64), "names")?;
        keys.sort_unstable();
        Ok(Self { hasher, keys })
    }

    pub fn find<'a>(&self, name: &str, name_at: impl Fn(usize) -> &'a str) -> Option<usize> {
        let hash = self.hasher.hash_one(name) & !POSITION;
        let from = &self.keys[self.keys.partition_point(|&key| key < hash)..];
        from.iter().take_while(|&&key| key & !POSITION == hash).map(position).find(|&at| name_at(at) == name)
    }

    /// The first two positions of the name that is first to be repeated.
    pub fn repeated<'a>(&self, name_at: impl Fn(usize) -> &'a str) -> Option<[usize; 2]> {
        let repeat_in = |alike: &[u64]| {
            (1..alike.len()).find_map(|count| {
                let later = position(&alike[count]);
                let earlier = alike[..count].iter().map(position).find(|&at| name_at(at) == name_at(later))?;
                Some([earlier, later])
            })
        };
        self.keys.chunk_by(same_hash).filter_map(repeat_in).min_by_key(|both| both[1])
    }

    /// The positions of each name that is repeated. Positions ascend, and so do the names' first ones.
    pub fn copies<'a>(&self, name_at: impl Fn(usize) -> &'a str) -> Result<Vec<Vec<usize>>> {
        let mut all = Vec::new();
        for alike in self.keys.chunk_by(same_hash).filter(|alike| alike.len() > 1) {
            let mut positions = try_collect(alike.iter().map(position), "names")?;
            positions.sort_unstable_by_key(|&at| (name_at(at), at));
            for copies in positions.chunk_by(|&a, &b| name_at(a) == name_at(b)).filter(|copies| copies.len() > 1) {
                try_push(&mut all, try_collect(copies.iter().copied(), "names")?, "names")?;
            }
        }
        all.sort_unstable_by_key(|copies| copies[0]);
        Ok(all)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Among this many, about ten pairs share their 32 bits of hash.
    #[test]
    fn names_whose_hashes_collide_stay_apart() {
        let mut list: Vec<_> = (0..300_000).map(|number| number.to_string()).collect();
        let names = Names::new(list.len(), |at| &list[at]).unwrap();
        assert!(list.iter().enumerate().all(|(at, name)| names.find(name, |at| &list[at]) == Some(at)));
        assert_eq!((names.find("-1", |at| &list[at]), names.repeated(|at| &list[at])), (None, None));
        list.extend(["9", "3", "9"].map(String::from));
        assert_eq!(Names::new(list.len(), |at| &list[at]).unwrap().repeated(|at| &list[at]), Some([9, 300_000]));
        let copies = Names::new(list.len(), |at| &list[at]).unwrap().copies(|at| &list[at]).unwrap();
        assert_eq!(copies, [vec![3, 300_001], vec![9, 300_000, 300_002]]);
    }
}
