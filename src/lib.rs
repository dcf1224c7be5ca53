//! Moves an LLM's KV cache and weights between GPU memory, host memory, files and processes, changing layout on the
//! way.
//!
//! ```
//! use kvferry::{Cache, CacheCopy, Context, Dtype, Geometry, Layout, Order, Pattern, Side, Tier};
//!
//! let context = Context::new(None, &Default::default())?;
//! let geometry = Geometry { blocks: 8, layers: 4, kv: 2, tokens: 16, heads: 8, dim: 64 };
//! let cache = |axes| {
//!     let layout = Layout::parse(axes, Dtype::BF16, geometry)?;
//!     Cache::allocate(&context, &layout, Tier::System, &Default::default())
//! };
//! let (engine, pool) = (cache("layer / kv block token head dim")?, cache("universal")?);
//! let (src, dst) = (Side::blocks(&engine, &[5, 2]), Side::blocks(&pool, &[0, 1]));
//!
//! context.fill(&src, Pattern::Random(7), Order::Unordered, &Default::default())?.wait(None)?;
//! let copy = CacheCopy::new(src.clone(), dst.clone());
//! context.submit(&[copy], Order::Unordered, &Default::default())?.wait(None)?;
//! assert_eq!(context.checksum(&dst, Order::Unordered)?, context.checksum(&src, Order::Unordered)?);
//! # Ok::<(), kvferry::Error>(())
//! ```

pub mod blockfile;
pub mod checkpoint;
mod cuda;
mod error;
mod exec;
mod ffi;
mod layout;
pub mod limits;
mod memory;
mod numeric;
mod parsing;
mod plan;
pub mod raw;
pub mod remote;
mod sync;

pub use cuda::{DeviceInfo, DriverInfo, Stream};
pub use error::{Error, ErrorKind, Result};
pub use exec::{
    Cache, CacheCopy, Context, ContextOptions, Counter, DeviceIds, Ids, LogLevel, Logger, Order, Side, Transfer,
    TransferOptions,
};
pub use layout::{Axis, Dtype, Geometry, Layout, Region, Stride};
pub use memory::{AllocateOptions, BorrowOptions, Buffer, Release, Tier};
pub use numeric::pattern::Pattern;
pub use plan::{Route, RouteChoice};

/// The library's version.
pub const VERSION: &str = env!("CARGO_PKG_VERSION");
