//! `kvferry verify`.

#[derive(clap::Args)]
pub struct Args {}

pub fn run(_: &Args, _json: bool) -> crate::Result {
    Err("not built yet".into())
}
