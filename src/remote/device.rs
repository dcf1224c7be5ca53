//! Device memory of another process on this machine.
//!
//! CUDA leaves it undefined what an importer sees once the exporter frees the memory, and PyTorch would give it to
//! another tensor. So a lease travels with every export. It also tells an importer that the exporter is gone, when
//! an IPC handle could otherwise open whatever its successor has allocated.

use std::os::fd::{BorrowedFd, OwnedFd};

use super::descriptor::{Allocation, Memory, OnDevice, Part, Span};
use super::files::{self, Lease};
use super::session::merged;
use crate::api::cache::Cache;
use crate::api::context::Context;
use crate::cuda::ipc::{Imported, IpcHandle};
use crate::cuda::{Device, Entered};
use crate::error::{Error, ErrorKind, Result, error, try_collect, try_push, try_vec};
use crate::memory::{BorrowOptions, Buffer, Tier};

pub(super) fn export(cache: &Cache, spans: &[Span]) -> Result<(Memory, Vec<OwnedFd>, Lease<Cache>)> {
    let device = Device::open(cache.device().unwrap_or_default())?;
    let gpu = device.enter()?;
    let (lease, end) = Lease::new(cache.clone())?;
    let (mut wholes, mut allocations, mut files) = (Vec::<Span>::new(), Vec::new(), vec![end]);
    for span in merged(spans)? {
        let mut at = span.start;
        while at < span.end() {
            let last = wholes.last_mut().zip(allocations.last_mut());
            at = match last {
                Some((whole, _)) if at < whole.end() => whole.end(),
                // A buffer that runs on into the next mapping needs both side by side.
                Some((whole, Allocation::Mapped(sizes))) if at > span.start => {
                    let next = gpu.allocation_at(at).map_err(refusal)?;
                    files.push(gpu.export_mapping(at).map_err(refusal)?);
                    sizes.push(next.end - at);
                    whole.len = next.end - whole.start;
                    next.end
                }
                _ => {
                    let (whole, allocation) = export_at(&gpu, at, &mut files).map_err(refusal)?;
                    try_push(&mut wholes, whole, "allocations")?;
                    try_push(&mut allocations, allocation, "allocations")?;
                    whole.end()
                }
            };
        }
    }
    let part = |span: &Span| {
        let whole = wholes.partition_point(|whole| whole.end() <= span.start);
        Part { whole, span: Span { start: span.start - wholes[whole].start, ..*span } }
    };
    let buffers = try_collect(spans.iter().map(part), "buffers")?;
    let memory = OnDevice { lease: files::identify(&files[0])?, allocations, buffers };
    Ok((Memory::Device(memory), files, lease))
}

/// Exports the whole allocation or mapping that holds `address`.
fn export_at(gpu: &Entered<'_>, address: u64, files: &mut Vec<OwnedFd>) -> Result<(Span, Allocation)> {
    let range = gpu.allocation_at(address)?;
    let whole = Span { start: range.start, len: range.end - range.start };
    if gpu.pointee(address)?.is_some_and(|found| found.closed) {
        return Ok((whole, Allocation::Ipc(gpu.export_allocation(whole.start)?.0)));
    }
    files.push(gpu.export_mapping(whole.start)?);
    Ok((whole, Allocation::Mapped(vec![whole.len])))
}

/// The driver has many codes for memory of the wrong kind, but running out of something is not one of them.
fn refusal(cause: Error) -> Error {
    if cause.kind() == ErrorKind::OutOfMemory {
        return cause;
    }
    error!(
        Unsupported,
        "this device memory cannot be exported ({cause}); allocate it with kvferry, with cudaMalloc (PyTorch's \
         default allocator), or with cuMemCreate and CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, or export it through \
         an agent"
    )
}

/// Opens each allocation.
pub(super) fn import(
    context: &Context,
    memory: &OnDevice,
    fds: &[BorrowedFd<'_>],
    writable: bool,
) -> Result<Vec<Buffer>> {
    let lease = files::expect(fds, 0, memory.lease)?;
    let exporter_lives = || match files::hung_up(lease, Some(&Default::default())) {
        true => Err(error!(Remote, "the process that exported this device memory has exited; get a new descriptor")),
        false => Ok(()),
    };
    exporter_lives()?;
    let (gpu, held) = (context.engine().enter()?, std::sync::Arc::new(files::duplicate(lease)?));
    let mut rest = fds[1..].iter().copied();
    let mut open = |allocation: &Allocation| -> Result<Imported> {
        match allocation {
            Allocation::Ipc(handle) => gpu.import_allocation(IpcHandle(*handle)),
            Allocation::Mapped(sizes) => {
                let pieces: Vec<_> = sizes.iter().zip(&mut rest).map(|(&size, file)| (file, size)).collect();
                gpu.import_mappings(&pieces, writable)
            }
        }
    };
    let mut wholes = try_vec(memory.allocations.len(), "allocations")?;
    for allocation in &memory.allocations {
        let imported = open(allocation)
            .map_err(|cause| cause.within("the importer must be another process that can reach the exporter's GPU"))?;
        let options = BorrowOptions { tier: Some(Tier::Device), read_only: !writable, ..Default::default() };
        let (address, bytes) = (imported.address, imported.bytes);
        // SAFETY: the owner keeps the memory mapped, and lets go of the lease only after unmapping it.
        wholes.push(unsafe { Buffer::borrow(Some(&gpu), address, bytes, options, (imported, held.clone())) }?);
    }
    exporter_lives().map(|()| wholes)
}
