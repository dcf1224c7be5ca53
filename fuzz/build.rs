//! Builds the C++ of the `calls` target.

fn main() {
    println!("cargo::rerun-if-changed=calls");
    println!("cargo::rerun-if-changed=../include/kvferry.h");
    let sources = ["checkpoints", "features", "memory", "run", "transfers"].map(|name| format!("calls/{name}.cpp"));
    cc::Build::new().cpp(true).std("c++17").include("../include").files(sources).cargo_metadata(false).compile("calls");
    println!("cargo::rustc-link-search=native={}", std::env::var("OUT_DIR").unwrap());
}
