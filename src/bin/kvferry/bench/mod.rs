//! `kvferry bench`: each case beside its limit, measured in the same run. `docs/performance.md` has the method.

mod baseline;
mod file;
mod guest;
mod layers;
mod layouts;
mod packed;
mod pool;
mod primitives;
mod remote;
mod routes;
mod store;
mod timing;
mod trace;

use std::collections::BTreeMap;
use std::path::PathBuf;

use baseline::Baseline;
use kvferry::{Context, ContextOptions, Tier};
pub use packed::Trip;
pub use pool::{LAYER_SEPARATE, Pool, Shape, UNIVERSAL};
pub use routes::compare;
use serde::Serialize;
use serde_json::{Value, json};

use crate::{Result, info, say};

#[derive(clap::Args)]
pub struct Args {
    /// Run only this case; may be repeated
    #[arg(long, value_name = "NAME")]
    case: Vec<String>,
    /// Blocks that a case moves
    #[arg(long, default_value_t = Shape::REFERENCE.blocks, value_parser = clap::value_parser!(u64).range(1..=1 << 16))]
    blocks: u64,
    /// A real cache's BF16 values for the packed cases, 2048 of one head at a time
    #[arg(long, value_name = "FILE")]
    sample: Option<PathBuf>,
    #[command(flatten)]
    replay: trace::Replay,
    /// List the cases
    #[arg(long)]
    list: bool,
    /// Say what each case measures, or those that --case names, and run nothing
    #[arg(long, conflicts_with = "list")]
    describe: bool,
}

type Run = fn(&Bench) -> Result<Vec<Line>>;

pub struct Case {
    name: &'static str,
    /// What is timed, in words for `--describe`.
    measures: &'static str,
    /// What it is compared with, likewise.
    limit: &'static str,
    needs_gpu: bool,
    /// Whether it runs only when it is named.
    on_request: bool,
    run: Run,
}

impl Case {
    const fn gpu(name: &'static str, measures: &'static str, limit: &'static str, run: Run) -> Self {
        assert!(!measures.is_empty() && !limit.is_empty(), "a case must say what it measures, and against what");
        Self { name, measures, limit, needs_gpu: true, on_request: false, run }
    }

    const fn host(name: &'static str, measures: &'static str, limit: &'static str, run: Run) -> Self {
        Self { needs_gpu: false, ..Self::gpu(name, measures, limit, run) }
    }

    const fn on_request(self) -> Self {
        Self { on_request: true, ..self }
    }

    fn describe(&self, json: bool) -> Result {
        let Self { name, measures, limit, needs_gpu, on_request, .. } = *self;
        if json {
            return say(json!({
                "case": name, "measures": measures, "limit": limit, "needs_gpu": needs_gpu, "on_request": on_request,
            }));
        }
        let conditions = match (needs_gpu, on_request) {
            (true, true) => " (needs a GPU; runs only when named)",
            (true, false) => " (needs a GPU)",
            (false, true) => " (runs only when named)",
            (false, false) => "",
        };
        say(format_args!("{name}{conditions}\n  {measures}\n  Limit: {limit}"))
    }
}

/// One result.
#[derive(Clone, Default, Serialize)]
pub struct Line {
    pub case: String,
    pub gbps: Option<f64>,
    pub limit_gbps: Option<f64>,
    pub ratio: Option<f64>,
    pub wrong_bytes: u64,
    #[serde(flatten)]
    pub notes: BTreeMap<&'static str, Value>,
}

impl Line {
    /// `bytes` moved in `seconds`, where the limit took `limit_seconds`.
    fn new(case: &str, bytes: u64, seconds: f64, limit_seconds: f64, wrong_bytes: u64) -> Self {
        let [gbps, limit_gbps] = [seconds, limit_seconds].map(|seconds| Some(bytes as f64 / seconds / 1e9));
        Self {
            case: case.into(),
            gbps,
            limit_gbps,
            ratio: Some(limit_seconds / seconds),
            wrong_bytes,
            notes: BTreeMap::new(),
        }
    }

    fn note(mut self, name: &'static str, value: impl Into<Value>) -> Self {
        self.notes.insert(name, value.into());
        self
    }

    /// The one with the lower ratio, and the wrong bytes of both.
    fn worse(self, other: Self) -> Self {
        let wrong_bytes = self.wrong_bytes + other.wrong_bytes;
        Self { wrong_bytes, ..if other.ratio < self.ratio { other } else { self } }
    }

    fn text(&self) -> String {
        let figure = |value: Option<f64>, digits| value.map_or("-".into(), |value| format!("{value:.digits$}"));
        let (gbps, limit, ratio) = (figure(self.gbps, 1), figure(self.limit_gbps, 1), figure(self.ratio, 3));
        let notes: Vec<_> = self.notes.iter().map(|(name, value)| format!("{name}: {value}")).collect();
        format!("{:<20} {gbps:>8} {limit:>8} {ratio:>7} {:>6}  {}", self.case, self.wrong_bytes, notes.join(", "))
    }
}

/// What the cases share.
pub struct Bench {
    /// On the first GPU, if there is one.
    pub context: Context,
    /// The driver's own calls, or why there is no GPU.
    pub gpu: std::result::Result<Baseline, String>,
    pub machine: String,
    pub shape: Shape,
    /// A real cache's values.
    pub sample: Option<Vec<u8>>,
    pub trace: Option<trace::Trace>,
}

impl Bench {
    pub fn new(shape: Shape) -> Result<Self> {
        let (found, cores) = (info::first_gpu(), format!("{} cores", info::cores()));
        let context = Context::new(found.is_ok().then_some(0), &ContextOptions::default())?;
        let (gpu, machine) = match found {
            Ok(gpu) => (Ok(Baseline::new()?), format!("{}, {cores}", gpu.name)),
            Err(error) => (Err(error.to_string()), cores),
        };
        Ok(Self { context, gpu, machine, shape, sample: None, trace: None })
    }

    fn baseline(&self) -> Result<&Baseline> {
        self.gpu.as_ref().map_err(|reason| reason.as_str().into())
    }

    /// A pool of this run's shape.
    pub fn pool(&self, axes: &str, tier: Tier) -> Result<Pool> {
        Pool::new(&self.context, axes, self.shape, tier)
    }
}

pub fn run(args: &Args, json: bool) -> Result {
    let groups = [
        routes::CASES,
        layers::CASES,
        packed::CASES,
        layouts::CASES,
        guest::CASES,
        primitives::CASES,
        file::CASES,
        remote::CASES,
        store::CASES,
        trace::CASES,
    ];
    let all: Vec<_> = groups.into_iter().flatten().collect();
    let names: Vec<_> = all.iter().map(|case| case.name).collect();
    if args.list {
        return say(if json { serde_json::to_string(&names)? } else { names.join("\n") });
    }
    if let Some(unknown) = args.case.iter().find(|name| !names.contains(&name.as_str())) {
        let (known, others) =
            (names.join(", "), "Those that need a peer, such as one_block and load_*, are in benches/");
        return Err(format!("there is no case {unknown:?}; the cases are {known}. {others}").into());
    }
    let is_named = |case: &Case| args.case.iter().any(|name| name == case.name);
    if args.describe {
        for case in all.into_iter().filter(|case| args.case.is_empty() || is_named(case)) {
            case.describe(json)?;
        }
        return Ok(());
    }
    let sample = args.sample.as_deref().map(packed::read_sample).transpose()?;
    let trace = args.replay.read()?;
    let bench = Bench { sample, trace, ..Bench::new(Shape { blocks: args.blocks, ..Shape::REFERENCE })? };
    if !json {
        say(format_args!(
            "{}\n{:<20} {:>8} {:>8} {:>7} {:>6}",
            bench.machine, "case", "GB/s", "limit", "ratio", "wrong"
        ))?;
    }
    let wanted = |case: &&Case| match &bench.trace {
        _ if !args.case.is_empty() => is_named(case),
        Some(_) => case.name == trace::CASE,
        None => !case.on_request,
    };
    let mut failed = Vec::new();
    for case in all.into_iter().filter(wanted) {
        let blank = Line { case: case.name.into(), ..Line::default() };
        let lines = match &bench.gpu {
            Err(reason) if case.needs_gpu => vec![blank.note("skipped", format!("it needs a GPU: {reason}"))],
            _ => (case.run)(&bench).unwrap_or_else(|error| vec![blank.note("error", error.to_string())]),
        };
        if lines.iter().any(|line| line.wrong_bytes > 0 || line.notes.contains_key("error")) {
            failed.push(case.name);
        }
        for line in lines {
            say(if json {
                serde_json::to_string(&line.note("machine", bench.machine.as_str()))?
            } else {
                line.text()
            })?;
        }
    }
    if failed.is_empty() { Ok(()) } else { Err(format!("these cases failed: {}", failed.join(", ")).into()) }
}
