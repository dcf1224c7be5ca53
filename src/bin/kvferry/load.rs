//! `kvferry load`.

use std::io::Write;
use std::ops::ControlFlow;
use std::path::PathBuf;
use std::time::Instant;

use indicatif::{DecimalBytes, ProgressBar, ProgressStyle};
use kvferry::checkpoint::{Cast, Checkpoint, OpenOptions, TensorDtype, Upload, UploadOptions};
use kvferry::{Context, ContextOptions, Counter, ErrorKind};
use serde_json::json;

use crate::{Result, say, size};

#[derive(clap::Args)]
pub struct Args {
    /// A .safetensors file, an index, or a model's folder
    path: PathBuf,
    /// Further .safetensors files, which make one checkpoint with the first
    files: Vec<PathBuf>,
    /// Read this variant of a folder's weights, such as fp16
    #[arg(long)]
    variant: Option<String>,
    /// Print the tensors, and load nothing
    #[arg(long)]
    list: bool,
    /// cpu, cuda or cuda:N [default: the first GPU if there is one]
    #[arg(long, value_parser = parse_device)]
    device: Option<Device>,
    /// Convert F16, BF16 and F32 tensors to this type, apart from a quantization's scales
    #[arg(long, value_parser = |name: &str| name.to_uppercase().parse::<TensorDtype>())]
    dtype: Option<TensorDtype>,
    /// The most staging memory: a number of MiB, or a size with its unit, such as 1.5GiB
    #[arg(long = "staging-mib", value_name = "SIZE", value_parser = parse_staging, allow_hyphen_values = true)]
    staging_bytes: Option<u64>,
    /// Drop the files from the page cache as they are read
    #[arg(long)]
    release_page_cache: bool,
    /// Read what the page cache lacks with direct I/O, which leaves the cache as it was
    #[arg(long)]
    bypass_page_cache: bool,
}

#[derive(Clone, Copy)]
struct Device(Option<u32>);

fn parse_device(text: &str) -> Result<Device> {
    let gpu = text.strip_prefix("cuda:").and_then(|number| number.parse().ok());
    match (text, gpu) {
        ("cpu", _) => Ok(Device(None)),
        ("cuda", _) => Ok(Device(Some(0))),
        (_, Some(_)) => Ok(Device(gpu)),
        _ => Err("use cpu, cuda or cuda:N".into()),
    }
}

fn parse_staging(text: &str) -> Result<u64> {
    // The flag's name gives the unit of a bare number.
    let is_bare = text.trim_end().ends_with(|last: char| last.is_ascii_digit());
    let bytes = if is_bare { size::parse(&format!("{text} MiB"))? } else { size::parse(text)? };
    if bytes < 1 << 20 {
        return Err(format!("it is {}, but the least is 1 MiB", size::show(bytes)).into());
    }
    Ok(bytes)
}

pub fn run(args: &Args, json: bool) -> Result {
    let start = Instant::now();
    let checkpoint = open(args)?;
    if args.list {
        return list(&checkpoint, json);
    }
    let opening = start.elapsed();
    // Starting CUDA is not part of the load: a server has done it already.
    let context = context(args)?;

    let start = Instant::now();
    let upload = Upload::new(&context, &checkpoint);
    upload.enqueue_all(args.dtype.map_or(Cast::None, Cast::FloatsExceptScales))?;
    let mut options = UploadOptions::default();
    options.release_page_cache = args.release_page_cache;
    options.bypass_page_cache = args.bypass_page_cache;
    let bar = if json { ProgressBar::hidden() } else { ProgressBar::no_length() };
    bar.set_style(ProgressStyle::with_template("{wide_bar} {decimal_bytes} of {decimal_total_bytes}, {eta} left")?);
    let tensors = upload.finish(&options, |done, total| {
        bar.set_length(total);
        bar.set_position(done);
        ControlFlow::Continue(())
    });
    let seconds = (opening + start.elapsed()).as_secs_f64();
    bar.finish_and_clear();

    let tensors = tensors?;
    let (count, bytes) = (tensors.all().len(), tensors.all().iter().map(|tensor| tensor.bytes()).sum::<u64>());
    let gbps = bytes as f64 / seconds / 1e9;
    let device = context.device().map_or("cpu".into(), |number| format!("cuda:{number}"));
    if !json {
        let size = DecimalBytes(bytes);
        return say(format_args!("loaded {}, {size}, to {device} in {seconds:.3} s ({gbps:.2} GB/s)", counted(count)));
    }
    say(json!({
        "tensors": count, "bytes": bytes, "device": device, "seconds": seconds, "gbps": gbps,
        "direct_io_bytes": context.counter(Counter::DirectIoBytes, None),
        "staging_peak_bytes": context.counter(Counter::StagingPeakBytes, None),
        "warnings": Vec::from_iter(checkpoint.warnings()),
    }))
}

fn open(args: &Args) -> Result<Checkpoint> {
    let mut options = OpenOptions::default();
    options.variant = args.variant.clone();
    let paths = Vec::from_iter(std::iter::once(&args.path).chain(&args.files));
    let checkpoint = Checkpoint::open_paths(&paths, &options)?;
    for line in checkpoint.warnings() {
        _ = writeln!(std::io::stderr(), "kvferry: warning: {line}");
    }
    Ok(checkpoint)
}

fn context(args: &Args) -> Result<Context> {
    let mut options = ContextOptions::default();
    options.staging_bytes = args.staging_bytes.unwrap_or(0);
    Ok(match Context::new(args.device.map_or(Some(0), |device| device.0), &options) {
        Err(error) if args.device.is_none() && error.kind() == ErrorKind::NoGpu => Context::new(None, &options)?,
        context => context?,
    })
}

fn counted(tensors: usize) -> String {
    format!("{tensors} tensor{}", if tensors == 1 { "" } else { "s" })
}

fn list(checkpoint: &Checkpoint, json: bool) -> Result {
    for tensor in checkpoint.tensors() {
        let (name, dtype, shape, bytes) = (tensor.name(), tensor.dtype(), tensor.shape(), tensor.bytes());
        if json {
            say(json!({ "name": name, "dtype": dtype.name(), "shape": shape, "bytes": bytes }))?;
        } else {
            let (shape, size) = (format!("{shape:?}"), DecimalBytes(bytes).to_string());
            say(format_args!("{dtype:<11} {shape:<20} {size:>9}  {}", name.escape_debug()))?;
        }
    }
    let (count, bytes) = (checkpoint.tensors().len(), checkpoint.tensors().iter().map(|tensor| tensor.bytes()).sum());
    if json {
        let metadata: serde_json::Value = checkpoint.metadata().collect();
        let warnings = Vec::from_iter(checkpoint.warnings());
        return say(json!({ "tensors": count, "bytes": bytes, "metadata": metadata, "warnings": warnings }));
    }
    checkpoint.metadata().try_for_each(|(key, value)| say(format_args!("metadata {key:?}: {value:?}")))?;
    say(format_args!("{}, {}", counted(count), DecimalBytes(bytes)))
}
