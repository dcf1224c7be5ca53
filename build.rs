//! Names the shared library, and builds the kernels' address arithmetic for the host.

fn main() {
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libkvferry.so.0");
    // Workers may outlive a dlclose, so the code must stay mapped.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
    for source in ["host.cpp", "walk.cuh", "numeric.cuh"] {
        println!("cargo::rerun-if-changed=kernels/{source}");
    }
    // Only the unit tests link this, and a C compiler alone must be enough to build the library.
    let built = cc::Build::new()
        .cpp(true)
        .std("c++17")
        .flag("-fno-exceptions")
        .cargo_metadata(false)
        .cargo_warnings(false)
        .file("kernels/host.cpp")
        .try_compile("kvferry_host_kernels");
    if let (Ok(()), Ok(out)) = (built, std::env::var("OUT_DIR")) {
        println!("cargo::rustc-link-search=native={out}");
    }
}
