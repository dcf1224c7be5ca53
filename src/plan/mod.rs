//! Checks a request, reduces it to loop nests, cuts it into tiles and chooses its route. Pure: no I/O, no driver.

mod layers;
mod nest;
mod race;
mod route;
mod selection;
mod spans;
mod tile;
pub(crate) mod transpose;
mod walk;

pub(crate) use layers::GroupSizes;
pub(crate) use nest::{DST, Nest, Nesting, SRC, nests};
pub(crate) use race::{Access, check_race_of_one, check_races};
pub(crate) use route::{Direction, Facts, Packing, Setting, choose, choose_admitted, choose_stored};
pub use route::{Route, RouteChoice};
pub(crate) use selection::{IdList, Selection, Window};
pub(crate) use spans::{Spans, host_order, row_loop};
pub(crate) use tile::Tiling;
pub(crate) use walk::{Runs, each_run};
