//! What the transfer tests share: an oracle, random cases, mirrored caches and driver calls of their own.

pub mod cases;
pub mod driver;
pub mod oracle;
pub mod pool;
pub mod rig;
