//! Log lines, and who takes them.

use std::sync::Arc;

/// How much a log line matters. Each value is also the C ABI's constant for it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum LogLevel {
    /// A transfer failed, other than by a miss or a cancel.
    Error = 1,
    /// A slower way was taken.
    #[default]
    Warning = 2,
    /// A transfer was submitted, or has ended.
    Debug = 3,
}

/// Takes log lines, on any thread. It must not wait for a transfer.
pub type Logger = Arc<dyn Fn(LogLevel, &str) + Send + Sync>;
