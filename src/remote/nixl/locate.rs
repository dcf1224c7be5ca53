//! Where `libnixl_capi.so` may be.

use std::env;
use std::ffi::{CStr, OsStr};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

pub(super) const VARIABLE: &str = "KVFERRY_NIXL_LIB";
pub(super) const FILE: &str = "libnixl_capi.so";

/// What to try, in order: the caller's path, the loader's search path, NVIDIA's prefix, then Python's wheels.
pub(super) fn candidates() -> impl Iterator<Item = PathBuf> {
    let chosen = env::var_os(VARIABLE).filter(|path| !path.is_empty()).map(PathBuf::from);
    let chosen = chosen.map(|path| if path.is_dir() { path.join(FILE) } else { path });
    let installed = std::iter::once_with(|| {
        let system = [format!("lib/{}-linux-gnu", env::consts::ARCH), "lib64".into(), "lib".into()];
        let system = system.map(|lib| Path::new("/opt/nvidia/nvda_nixl").join(lib));
        let wheels = package_folders()
            .into_iter()
            .flat_map(|folder| ["cu12", "cu13"].map(|cuda| folder.join(format!(".nixl_{cuda}.mesonpy.libs"))));
        // A relative entry of PATH or PYTHONPATH must not make us load code from the working directory.
        system.into_iter().chain(wheels).map(|folder| folder.join(FILE)).filter(|f| f.is_absolute() && f.exists())
    });
    chosen.into_iter().chain([PathBuf::from(FILE)]).chain(installed.flatten())
}

/// The folders that pip may have installed into.
fn package_folders() -> Vec<PathBuf> {
    let list = |name| env::var_os(name).map_or_else(Vec::new, |paths| env::split_paths(&paths).collect());
    let mut prefixes = [list("VIRTUAL_ENV"), list("CONDA_PREFIX")].concat();
    prefixes.extend(list("PATH").iter().filter_map(|bin| bin.parent()).map(Path::to_path_buf));
    for home in list("HOME") {
        prefixes.push(home.join(".local"));
        prefixes.extend(children(&home.join(".pyenv/versions")));
    }
    let mut folders: Vec<_> =
        own_path().iter().flat_map(|own| own.ancestors().skip(2).take(2)).map(Into::into).collect();
    folders.extend(list("PYTHONPATH"));
    for lib in prefixes.iter().flat_map(|prefix| children(&prefix.join("lib"))) {
        if lib.file_name().is_some_and(|name| name.as_bytes().starts_with(b"python3")) {
            folders.extend([lib.join("site-packages"), lib.join("dist-packages")]);
        }
    }
    folders.retain(|folder: &PathBuf| !is_open_to_all(folder));
    folders
}

/// Anyone could have planted a library in a folder like `/tmp`.
fn is_open_to_all(folder: &Path) -> bool {
    use std::os::unix::fs::PermissionsExt;
    folder.metadata().is_ok_and(|data| data.permissions().mode() & 0o002 != 0)
}

fn children(folder: &Path) -> Vec<PathBuf> {
    let mut found: Vec<_> = folder.read_dir().into_iter().flatten().flatten().map(|entry| entry.path()).collect();
    found.sort();
    found
}

/// The file that holds this code. In a wheel, NIXL's wheel is its neighbour.
fn own_path() -> Option<PathBuf> {
    // SAFETY: `Dl_info` is plain data, and on success `dli_fname` is NULL or a string that outlives this code.
    unsafe {
        let mut info: libc::Dl_info = std::mem::zeroed();
        let found = libc::dladdr(own_path as *const _, &mut info) != 0 && !info.dli_fname.is_null();
        found.then(|| OsStr::from_bytes(CStr::from_ptr(info.dli_fname).to_bytes()).into())
    }
}
