//! Each fuzz target on seeded random bytes. `make fuzz` runs the same code under libFuzzer.

#[path = "../../fuzz/src/lib.rs"]
mod targets;

const CASES: u64 = 500;

/// Names the case that a panic came from.
struct Seed(u64);

impl Drop for Seed {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("the seed was {}", self.0);
        }
    }
}

fn try_seeds(run: fn(&[u8]) -> arbitrary::Result<bool>) {
    let accepts = |seed: &Seed| {
        let mut data = [0; 1024];
        fastrand::Rng::with_seed(seed.0).fill(&mut data);
        run(&data) == Ok(true)
    };
    let accepted = (0..CASES).map(Seed).filter(accepts).count() as u64;
    assert!((CASES / 25..CASES).contains(&accepted), "{accepted} of {CASES} inputs were accepted, which tests little");
}

#[test]
fn layouts() {
    try_seeds(targets::layout::run);
}

#[test]
fn checkpoints() {
    try_seeds(targets::checkpoint::run);
}

#[test]
fn block_files() {
    try_seeds(targets::blockfile::run);
}

#[test]
fn descriptors() {
    try_seeds(targets::descriptor::run);
}

#[test]
fn packed_pools() {
    try_seeds(targets::packed::run);
}

#[test]
fn stores() {
    try_seeds(targets::store::run);
}
