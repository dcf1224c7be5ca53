//! Compiles `host.cpp`.

fn main() {
    println!("cargo::rerun-if-changed=host.cpp");
    println!("cargo::rerun-if-changed=../../kernels");
    cc::Build::new()
        .cpp(true)
        .std("c++17")
        .flag("-fno-exceptions")
        // It uses nothing of the C++ runtime, which a GPU machine then need not have.
        .cpp_link_stdlib(None)
        .include("../../kernels")
        .file("host.cpp")
        .compile("kvferry_host_kernels");
}
