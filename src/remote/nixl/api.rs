//! NIXL's C API as a table of functions, resolved at run time.

use std::ffi::{c_char, c_int, c_uint, c_void};
use std::path::Path;

use libloading::Library;
use libloading::os::unix;

use super::locate;
use crate::error::{Result, error};
use crate::sync::{Mutex, Startup};

pub(super) type Handle = *mut c_void;

pub(super) const SUCCESS: c_int = 0;
pub(super) const IN_PROGRESS: c_int = 1;

/// `nixl_capi_agent_config_t`.
#[repr(C)]
#[derive(Default)]
pub(super) struct Config {
    pub progress_thread: bool,
    pub listen_thread: bool,
    pub listen_port: c_int,
    pub thread_sync: c_int,
    pub workers: c_uint,
    pub progress_delay_us: u64,
    pub listen_delay_us: u64,
    pub telemetry: bool,
}

macro_rules! functions {
    ($($name:ident($($argument:ty),*);)+) => {
        pub(super) struct Api {
            $(pub $name: unsafe extern "C" fn($($argument),*) -> c_int,)+
            /// Releases what NIXL hands over. Releases that lack `nixl_capi_mem_free` use malloc.
            pub free: unsafe extern "C" fn(*mut c_void),
        }

        impl Api {
            fn resolve(library: &Library) -> Result<Self, String> {
                // SAFETY: the type is the one that NIXL's header declares for this name.
                let free = unsafe { library.get("nixl_capi_mem_free") }.map_or(libc::free as _, |free| *free);
                Ok(Self {free, $($name: {
                    let name = concat!("nixl_capi_", stringify!($name));
                    // SAFETY: the type is the one that NIXL's header declares for this name.
                    *unsafe { library.get(name) }.map_err(|_| format!("it has no {name}, so it is too old or not NIXL"))?
                },)+})
            }
        }
    };
}

functions! {
    create_configured_agent(*const c_char, *const Config, *mut Handle);
    destroy_agent(Handle);
    create_params(*mut Handle);
    params_add(Handle, *const c_char, *const c_char);
    destroy_params(Handle);
    create_backend(Handle, *const c_char, Handle, *mut Handle);
    destroy_backend(Handle);
    create_reg_dlist(c_int, *mut Handle);
    reg_dlist_add_desc(Handle, u64, u64, u64, *const c_void, usize);
    destroy_reg_dlist(Handle);
    register_mem(Handle, Handle, Handle);
    get_local_partial_md(Handle, Handle, *mut *mut c_void, *mut usize, Handle);
    load_remote_md(Handle, *const u8, usize, *mut *mut c_char);
    invalidate_remote_md(Handle, *const c_char);
    create_xfer_dlist(c_int, *mut Handle);
    xfer_dlist_add_desc(Handle, u64, u64, u64);
    destroy_xfer_dlist(Handle);
    create_xfer_req(Handle, c_int, Handle, Handle, *const c_char, *mut Handle, Handle);
    post_xfer_req(Handle, Handle, Handle);
    get_xfer_status(Handle, Handle);
    release_xfer_req(Handle, Handle);
    destroy_xfer_req(Handle);
    gen_notif(Handle, *const c_char, *const u8, usize, Handle);
    get_notifs(Handle, Handle, Handle);
    create_notif_map(*mut Handle);
    destroy_notif_map(Handle);
    notif_map_size(Handle, *mut usize);
    notif_map_get_agent_at(Handle, usize, *mut *const c_char);
    notif_map_get_notifs_size(Handle, *const c_char, *mut usize);
    notif_map_get_notif(Handle, *const c_char, usize, *mut *const u8, *mut usize);
}

fn forked() -> crate::error::Error {
    error!(Unsupported, "NIXL cannot be used after a fork; start the process with exec or spawn")
}

/// The table. `callers` is where the caller expects NIXL to be. A failed search is not remembered, so installing NIXL
/// helps a running process.
pub(super) fn get(callers: Option<&Path>) -> Result<&'static Api> {
    static API: Startup<Api> = Startup::new();
    API.get(forked, || {
        let (mut tried, mut callers_refusal) = (Vec::new(), None);
        for path in locate::candidates(callers) {
            if let Err(refusal) = refuse_other_protobuf(&path) {
                // Python passes its wheel unasked, which must not hide a NIXL that is installed for the whole system.
                if callers_refusal.is_none() && callers.is_some_and(|callers| locate::library_at(callers) == path) {
                    callers_refusal = Some(refusal);
                    continue;
                }
                return Err(refusal);
            }
            match open(&path) {
                Ok(api) => return Ok(api),
                Err(cause) => tried.push(format!("{path:?}: {}", cause.escape_debug())),
            }
        }
        if let Some(refusal) = callers_refusal {
            return Err(refusal);
        }
        Err(error!(
            Unsupported,
            "NIXL is not installed: run `pip install --no-deps nixl-cu12`, and if it is still not found set {} to \
             the path of its {} (tried {})",
            locate::VARIABLE,
            locate::FILE,
            tried.join("; ")
        ))
    })
}

/// A table in protobuf's parser that the loader keeps once for the whole process, whatever flags `dlopen` is given.
const PROTOBUF_TABLE: &str = "_ZZN6google8protobuf8internal8TcParser9MiniParseILb0EEEPKcPNS0_11MessageLiteES5_PNS1_12\
                              ParseContextENS1_11TcFieldDataEPKNS1_16TcParseTableBaseEmE15kMiniParseTable";

/// NIXL's wheel brings its own protobuf, which crashes as it starts if another one has put that table there first.
fn refuse_other_protobuf(nixl: &Path) -> Result<()> {
    // SAFETY: with this flag nothing is loaded, so no code runs.
    let loaded = |path: &Path| unsafe { unix::Library::open(Some(path), unix::RTLD_LAZY | libc::RTLD_NOLOAD) }.ok();
    let from_wheel = nixl.canonicalize().is_ok_and(|path| path.to_string_lossy().contains(".mesonpy.libs/"));
    if !from_wheel || loaded(&nixl.with_file_name("libnixl.so")).is_some() {
        return Ok(());
    }
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap_or_default();
    let files = maps.lines().filter_map(|line| line.find('/').map(|start| &line[start..]));
    // SAFETY: the symbol is only looked up.
    let has_table = |library: unix::Library| unsafe { library.get::<*const c_void>(PROTOBUF_TABLE) }.is_ok();
    match files.filter(|file| file.contains("/libprotobuf")).find(|file| loaded(file.as_ref()).is_some_and(has_table)) {
        None => Ok(()),
        Some(other) => Err(error!(
            Unsupported,
            "NIXL's wheel would crash beside {other:?}, which is already loaded; create the first agent before \
             importing what loads that (conda's PyTorch does)"
        )),
    }
}

fn open(path: &Path) -> Result<Api, String> {
    // SAFETY: this is NIXL, whose initializers have no preconditions, or a library that the user named as NIXL.
    let library = unsafe { Library::new(path) }
        .map_err(|cause| std::error::Error::source(&cause).map_or_else(|| cause.to_string(), ToString::to_string))?;
    let api = Api::resolve(&library)?;
    // UCX starts threads and patches the allocator, so it can never be unloaded.
    std::mem::forget(library);
    Ok(api)
}

/// Runs `start`, and then takes back the signal handlers that UCX installs when it is loaded. They would turn a
/// Go program's nil dereference into a crash, and a server's SIGHUP into debug logging.
pub(super) fn keeping_signal_handlers<T>(start: impl FnOnce() -> Result<T>) -> Result<T> {
    static ONE_AT_A_TIME: Startup<Mutex<()>> = Startup::new();
    let _turn = ONE_AT_A_TIME.get(forked, || Ok(Mutex::new(())))?.lock();
    let current = |signal| {
        // SAFETY: `sigaction` is plain data, and a NULL new action only reads.
        unsafe {
            let mut action: libc::sigaction = std::mem::zeroed();
            libc::sigaction(signal, std::ptr::null(), &mut action);
            action
        }
    };
    let saved = [libc::SIGHUP, libc::SIGILL, libc::SIGBUS, libc::SIGFPE, libc::SIGSEGV].map(|s| (s, current(s)));
    let result = start();
    for (signal, action) in saved {
        if current(signal).sa_sigaction != action.sa_sigaction {
            // SAFETY: this action was in force a moment ago.
            unsafe { libc::sigaction(signal, &action, std::ptr::null_mut()) };
        }
    }
    result
}
