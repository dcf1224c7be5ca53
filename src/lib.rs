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

mod api;
pub mod blockfile;
pub mod checkpoint;
mod codec;
mod cuda;
mod error;
mod ffi;
mod io;
mod layout;
pub mod limits;
mod memory;
mod metrics;
mod numeric;
mod parsing;
mod pipeline;
mod plan;
#[doc(hidden)]
pub mod probe;
pub mod raw;
pub mod remote;
mod routes;
mod schedule;
mod steps;
pub mod store;
mod sync;
mod transfer;

pub use api::cache::Cache;
pub use api::context::{Context, ContextOptions};
pub use api::queue::{Completion, CompletionQueue};
pub use api::request::{CacheCopy, DeviceIds, Ids, Order, Side, TransferOptions};
pub use api::transfer::{Transfer, TransferInfo};
pub use codec::Codec;
pub use cuda::{DeviceInfo, DriverInfo, Stream};
pub use error::{Error, ErrorKind, Result};
pub use layout::{Axis, Dtype, Geometry, Layout, Region, Stride};
pub use memory::{AllocateOptions, BorrowOptions, Buffer, Release, Tier};
pub use metrics::counters::Counter;
pub use metrics::log::{LogLevel, Logger};
pub use metrics::prometheus::prometheus_text;
pub use metrics::snapshot::{Sample, Snapshot};
pub use numeric::pattern::Pattern;
pub use plan::{Route, RouteChoice};

/// The library's version.
pub const VERSION: &str = env!("CARGO_PKG_VERSION");
