//! The process's limit on the size of files, which memory files obey too.

use rustix::process::{Resource, getrlimit};

use crate::error::{Result, error};

/// Writing past the process's limit would raise `SIGXFSZ`, which kills it.
pub(crate) fn check_size_limit(bytes: u64) -> Result<()> {
    match getrlimit(Resource::Fsize).current {
        Some(limit) if bytes > limit => {
            Err(error!(Io, "it needs {bytes} bytes, but this process may write files of {limit}; raise `ulimit -f`"))
        }
        _ => Ok(()),
    }
}
