//! Where `libnixl_capi.so` may be.

use std::env;
use std::ffi::{CStr, OsStr};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

pub(super) const VARIABLE: &str = "KVFERRY_NIXL_LIB";
pub(super) const FILE: &str = "libnixl_capi.so";
/// Where NVIDIA's own packages install NIXL.
const NVIDIA_PREFIX: &str = "/opt/nvidia/nvda_nixl";
/// Where NIXL's wheels keep their libraries, inside a folder of Python packages.
const WHEEL_FOLDERS: [&str; 2] = [".nixl_cu12.mesonpy.libs", ".nixl_cu13.mesonpy.libs"];

/// What to try, in order: the variable's path, the caller's, the loader's search path, and then guesses.
pub(super) fn candidates(callers: Option<&Path>) -> impl Iterator<Item = PathBuf> {
    let mut named = Vec::new();
    if let Some(path) = env::var_os(VARIABLE).filter(|path| !path.is_empty()) {
        named.push(library_at(Path::new(&path)));
    }
    named.extend(callers.map(library_at));
    named.push(PathBuf::from(FILE));
    // No folder is searched unless all of those fail.
    named.into_iter().chain(std::iter::once_with(guesses).flatten())
}

/// A user may name the library or its folder.
pub(super) fn library_at(path: &Path) -> PathBuf {
    if path.is_dir() { path.join(FILE) } else { path.to_owned() }
}

/// The copies under NVIDIA's prefix and in wheels. They serve programs that have no Python to ask.
fn guesses() -> Vec<PathBuf> {
    let mut files = Vec::new();
    for lib in [&format!("lib/{}-linux-gnu", env::consts::ARCH), "lib64", "lib"] {
        files.push(Path::new(NVIDIA_PREFIX).join(lib).join(FILE));
    }
    for packages in package_folders() {
        if !is_open_to_all(&packages) {
            files.extend(WHEEL_FOLDERS.map(|wheel| packages.join(wheel).join(FILE)));
        }
    }
    // A relative entry of PATH or PYTHONPATH must not make us load code from the working directory.
    files.retain(|file| file.is_absolute() && file.exists());
    files
}

/// The folders that pip may have installed into, the likeliest first.
fn package_folders() -> Vec<PathBuf> {
    let mut folders = Vec::new();
    if let Some(own) = own_path() {
        // If this code came in a wheel, it lies one or two folders below the packages, beside NIXL's.
        folders.extend(own.ancestors().skip(2).take(2).map(Path::to_owned));
    }
    folders.extend(paths_in("PYTHONPATH"));
    for prefix in python_prefixes() {
        for lib in children(&prefix.join("lib")) {
            if lib.file_name().is_some_and(|name| name.as_bytes().starts_with(b"python3")) {
                folders.extend([lib.join("site-packages"), lib.join("dist-packages")]);
            }
        }
    }
    folders
}

/// Where a Python may be installed: the active environment, beside each folder of programs, and the user's home.
fn python_prefixes() -> Vec<PathBuf> {
    let mut prefixes = paths_in("VIRTUAL_ENV");
    prefixes.extend(paths_in("CONDA_PREFIX"));
    for programs in paths_in("PATH") {
        prefixes.extend(programs.parent().map(Path::to_owned));
    }
    for home in paths_in("HOME") {
        prefixes.push(home.join(".local"));
        prefixes.extend(children(&home.join(".pyenv/versions")));
    }
    prefixes
}

fn paths_in(variable: &str) -> Vec<PathBuf> {
    match env::var_os(variable) {
        Some(paths) => env::split_paths(&paths).collect(),
        None => Vec::new(),
    }
}

/// Anyone could have planted a library in a folder like `/tmp`.
fn is_open_to_all(folder: &Path) -> bool {
    folder.metadata().is_ok_and(|data| data.permissions().mode() & 0o002 != 0)
}

/// The entries of a folder, sorted, or none if it cannot be read.
fn children(folder: &Path) -> Vec<PathBuf> {
    let Ok(entries) = folder.read_dir() else { return Vec::new() };
    let mut found: Vec<_> = entries.flatten().map(|entry| entry.path()).collect();
    found.sort();
    found
}

/// The file that holds this code.
fn own_path() -> Option<PathBuf> {
    // SAFETY: `Dl_info` is plain data, and on success `dli_fname` is NULL or a string that outlives this code.
    unsafe {
        let mut info: libc::Dl_info = std::mem::zeroed();
        let found = libc::dladdr(own_path as *const _, &mut info) != 0 && !info.dli_fname.is_null();
        found.then(|| OsStr::from_bytes(CStr::from_ptr(info.dli_fname).to_bytes()).into())
    }
}
