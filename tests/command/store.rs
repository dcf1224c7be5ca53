//! `kvferry store`. The test's own process is the server. Offsets here come from `docs/store-format.md`.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::Read;
use std::os::fd::{FromRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::ptr::{null, null_mut};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use kvferry::store::{Binding, KeyedBlocks, Member, Store, StoreOptions};
use kvferry::{Cache, Context, Dtype, Geometry, Layout, Order, Pattern, Side, Tier};
use serde_json::{Value, json};

use crate::{Output, assert_fails_calmly_into_a_closed_pipe, kvferry};

const MEMORY_BYTES: u64 = 16 << 20;
const DISK_BYTES: u64 = 32 << 20;
const BLOCK_BYTES: u64 = 32 << 10;
const HEADER_BYTES: u64 = 3 * 4096;
const KEYS: [&str; 3] = ["first", "second", "third"];

struct Server {
    context: Context,
    store: Store,
}

impl Server {
    fn open(folder: &Path) -> Self {
        let context = Context::new(None, &Default::default()).unwrap();
        let store = Store::open(&context, folder, &StoreOptions::with_budgets(MEMORY_BYTES, DISK_BYTES)).unwrap();
        Self { context, store }
    }

    /// Binds a cache of this name, whose blocks hold one value and so pack well.
    fn bind(&self, identity: &str, name: &str) -> Binding {
        let geometry = Geometry { blocks: 4, layers: 2, kv: 2, tokens: 16, heads: 2, dim: 128 };
        let layout = Layout::parse("universal", Dtype::BF16, geometry).unwrap();
        let cache = Cache::allocate(&self.context, &layout, Tier::System, &Default::default()).unwrap();
        let blocks = Side::blocks(&cache, &[0, 1, 2, 3]);
        let fill = self.context.fill(&blocks, Pattern::Constant(0x3f), Order::Unordered, &Default::default());
        fill.unwrap().wait(None).unwrap();
        self.store.bind(identity, &[Member::of(&cache).named(name)], &Default::default()).unwrap()
    }

    /// Makes a space that has all of `KEYS`, on disk too.
    fn fill(&self, identity: &str, name: &str) -> Binding {
        let binding = self.bind(identity, name);
        put(&binding, &KEYS);
        self.store.flush().unwrap();
        binding
    }
}

fn put(binding: &Binding, keys: &[impl AsRef<[u8]>]) {
    let blocks = KeyedBlocks::new(keys, &[0, 1, 2][..keys.len()]);
    binding.put(&blocks, Order::Unordered, &Default::default()).unwrap().wait(None).unwrap();
}

/// A store that no process has open, with one space.
fn closed_store() -> tempfile::TempDir {
    let folder = tempfile::tempdir().unwrap();
    Server::open(folder.path()).fill("model@1", "");
    folder
}

fn store(arguments: &str, folder: &Path) -> Output {
    Output::of(kvferry(&format!("store {arguments}")).arg(folder))
}

/// What a run prints that must succeed with no warning.
fn text(arguments: &str, folder: &Path) -> String {
    let output = store(arguments, folder);
    assert_eq!((output.status, output.stderr.as_str()), (Some(0), ""), "{output:?}");
    output.stdout
}

fn report(arguments: &str, folder: &Path) -> Value {
    serde_json::from_str(&text(&format!("{arguments} --json"), folder)).unwrap()
}

fn clear(folder: &Path, space: &str) -> Output {
    Output::of(kvferry("store clear --json").arg(folder).arg(format!("--space={space}")))
}

fn error_of(output: &Output) -> String {
    assert_eq!(output.status, Some(1), "{output:?}");
    output.objects()[0]["error"].as_str().unwrap().into()
}

fn flip(path: PathBuf, offset: u64) {
    let (file, mut byte) = (File::options().read(true).write(true).open(path).unwrap(), [0]);
    file.read_exact_at(&mut byte, offset).unwrap();
    file.write_all_at(&[!byte[0]], offset).unwrap();
    file.sync_all().unwrap();
}

/// Where the index has the record of a key.
fn offset_of_record(folder: &Path, key: &str) -> u64 {
    let index = fs::read(folder.join("kvferry.index")).unwrap();
    index.windows(key.len()).position(|bytes| bytes == key.as_bytes()).unwrap() as u64
}

/// The samples of a Prometheus page by their names and labels, each of which must come under its header.
fn samples(page: &str) -> HashMap<&str, f64> {
    let (mut samples, mut metric) = (HashMap::new(), "");
    for line in page.lines().filter(|line| !line.starts_with("# HELP ")) {
        let (start, end) = line.rsplit_once(' ').unwrap();
        if let Some(name) = start.strip_prefix("# TYPE ") {
            metric = name;
        } else {
            assert_eq!(start.split('{').next(), Some(metric), "{page}");
            assert_eq!(samples.insert(start, end.parse().unwrap()), None, "{page}");
        }
    }
    samples
}

#[test]
fn info_shows_what_a_running_server_did_and_the_same_after_it_ends() {
    let folder = tempfile::tempdir().unwrap();
    let server = Server::open(folder.path());
    let binding = server.fill("model@1", "");
    assert_eq!(binding.matched(&["first", "second", "other", "third"]).unwrap(), 2);
    let get = binding.get(&KeyedBlocks::new(&["first", "other"], &[0, 1]), Order::Unordered, &Default::default());
    get.unwrap().wait(None).unwrap_err();
    let (id, running) = (binding.space(), report("info", folder.path()));
    drop((binding, server));

    // The third run shows that the second left the budgets alone.
    for info in [&running, &report("info", folder.path()), &report("info", folder.path())] {
        let expected = json!({
            "memory_budget_bytes": MEMORY_BYTES, "disk_budget_bytes": DISK_BYTES, "spaces": 1, "keys": 3,
            "raw_bytes": 3 * BLOCK_BYTES, "asked_keys": 4, "matched_keys": 2, "memory_hits": 1, "misses": 1,
            "stored_keys": 3, "evictions": 0,
        });
        for (name, value) in expected.as_object().unwrap() {
            assert_eq!(&info["stats"][name], value, "{name} in {info}");
        }
        let stored = info["stats"]["stored_bytes"].as_u64().unwrap();
        let ratio = info["packing_ratio"].as_f64().unwrap();
        assert!(ratio > 1.3 && (ratio * stored as f64).round() as u64 == 3 * BLOCK_BYTES, "{info}");
        let space = json!({
            "id": id, "identity": "model@1", "geometry": "BF16 layers=2 kv=2 tokens=16 heads=2 dim=128", "keys": 3,
            "block_bytes": BLOCK_BYTES, "stored_bytes": stored, "disk_bytes": stored,
            "memory_bytes": if info == &running { stored } else { 0 },
        });
        assert_eq!([&info["spaces"], &info["warnings"]], [&json!([space]), &json!([])]);
    }
    let text = text("info", folder.path());
    for words in ["of 16.00 MiB", "of 32.00 MiB", "2 of 4 keys (50.0%)", "1 hits in memory", "\"model@1\": 3 keys"] {
        assert!(text.contains(words), "{words} in {text}");
    }
}

#[test]
fn the_prometheus_page_has_every_figure_of_the_json() {
    let folder = closed_store();
    let (info, page) = (report("info", folder.path()), text("info --prometheus", folder.path()));
    let mut samples = samples(&page);
    let mut take = |name: String| samples.remove(name.as_str()).or_else(|| samples.remove(&*format!("{name}_total")));
    for (name, value) in info["stats"].as_object().unwrap() {
        assert_eq!(take(format!("kvferry_store_{name}")), value.as_f64(), "{name} in {page}");
    }
    let ratio = take("kvferry_store_packing_ratio".into()).unwrap();
    assert!((ratio - info["packing_ratio"].as_f64().unwrap()).abs() < 1e-9, "{page}");
    let space = &info["spaces"][0];
    for name in ["keys", "stored_bytes", "memory_bytes", "disk_bytes"] {
        let sample = format!("kvferry_store_space_{name}{{space={},identity=\"model@1\"}}", space["id"]);
        assert_eq!(take(sample), space[name].as_f64(), "{name} in {page}");
    }
    assert!(samples.is_empty() && page.ends_with('\n'), "{page}");
}

#[test]
fn no_command_makes_a_store() {
    let folder = tempfile::tempdir().unwrap();
    let at = |name: &str| folder.path().join(name);
    fs::create_dir(at("empty")).unwrap();
    fs::create_dir(at("other")).unwrap();
    fs::write(at("other/notes"), "").unwrap();
    for command in ["info", "verify", "verify --repair", "clear --all"] {
        for (name, cause) in
            [("missing", "no store"), ("empty", "no store"), ("other", "no store"), ("other/notes", "is a file")]
        {
            let message = error_of(&store(&format!("{command} --json"), &at(name)));
            assert!(message.contains(cause) && message.contains(name), "{message}");
        }
    }
    let count = |name| fs::read_dir(at(name)).unwrap().count();
    assert_eq!([count(""), count("empty"), count("other")], [2, 0, 1]);
}

#[test]
fn flags_that_conflict_exit_with_2() {
    let folder = closed_store();
    for arguments in ["store info --prometheus --json", "--json store info --prometheus", "store clear --all --space x"]
    {
        let output = Output::of(kvferry(arguments).arg(folder.path()));
        assert!(output.status == Some(2) && output.stdout.is_empty(), "{output:?}");
        assert!(output.stderr.contains("cannot be used with"), "{output:?}");
    }
    assert_eq!(report("info", folder.path())["stats"]["keys"], 3);
}

#[test]
fn verify_fails_on_a_damaged_block_until_it_is_repaired() {
    for is_running in [false, true] {
        let folder = closed_store();
        let _server = is_running.then(|| Server::open(folder.path()));
        let sound = report("verify", folder.path());
        let bytes = &report("info", folder.path())["stats"]["disk_block_bytes"];
        let mut expected = json!({
            "folder": folder.path(), "parts": 3, "bytes": bytes, "damaged_parts": 0, "damaged_records": 0,
            "repaired": false, "warnings": [],
        });
        assert_eq!(sound, expected);

        flip(folder.path().join("kvferry.blocks"), 100);
        expected["damaged_parts"] = 1.into();
        let output = store("verify --json", folder.path());
        assert_eq!((output.status, output.objects()), (Some(1), vec![expected.clone()]), "{output:?}");
        let output = store("verify", folder.path());
        assert!(output.status == Some(1) && output.stderr.contains("--repair"), "{output:?}");

        expected["repaired"] = true.into();
        assert_eq!(report("verify --repair", folder.path()), expected);
        assert!(text("verify", folder.path()).ends_with("result    no damage\n"));
        assert_eq!(report("info", folder.path())["stats"]["keys"], 2);
    }
}

#[test]
fn a_repair_opens_an_index_that_nothing_else_does() {
    let folder = closed_store();
    flip(folder.path().join("kvferry.index"), offset_of_record(folder.path(), "third"));
    for command in ["info", "verify", "clear --all"] {
        let message = error_of(&store(&format!("{command} --json"), folder.path()));
        assert!(message.contains("kvferry store verify --repair"), "{message}");
    }
    let output = store("verify --repair --json", folder.path());
    let warning = output.objects()[0]["warnings"][0].as_str().unwrap().to_owned();
    assert!(output.status == Some(0) && warning.contains("damaged"), "{output:?}");
    assert_eq!(output.stderr, format!("kvferry: warning: {warning}\n"));

    let stats = &report("info", folder.path())["stats"];
    assert_eq!([&stats["memory_budget_bytes"], &stats["disk_budget_bytes"]], [MEMORY_BYTES, DISK_BYTES]);
    assert_eq!(Server::open(folder.path()).bind("model@1", "").contains(&KEYS).unwrap(), [true, true, false]);
}

#[test]
fn a_repair_keeps_the_keys_of_an_index_whose_header_is_lost() {
    let folder = closed_store();
    let index = File::options().write(true).open(folder.path().join("kvferry.index")).unwrap();
    index.write_all_at(&[0; HEADER_BYTES as usize], 0).unwrap();
    let output = store("verify --repair", folder.path());
    assert!(output.status == Some(0) && output.stderr.contains("header was damaged"), "{output:?}");
    assert_eq!(Server::open(folder.path()).bind("model@1", "").matched(&KEYS).unwrap(), 3);
}

#[test]
fn a_repair_beside_a_server_mends_the_index_from_memory() {
    let folder = closed_store();
    let server = Server::open(folder.path());
    flip(folder.path().join("kvferry.index"), offset_of_record(folder.path(), "third"));
    let output = store("verify --json", folder.path());
    assert!(output.status == Some(1) && output.objects()[0]["damaged_records"] == 1, "{output:?}");
    assert_eq!(report("verify --repair", folder.path())["repaired"], true);
    assert_eq!(report("verify", folder.path())["damaged_records"], 0);
    drop(server);
    assert_eq!(report("info", folder.path())["stats"]["keys"], 3);
}

#[test]
fn verify_draws_a_bar_on_a_terminal() {
    let folder = closed_store();
    let (mut screen, mut terminal) = (0, 0);
    // SAFETY: both outputs are valid, and the other arguments may be null.
    assert_eq!(unsafe { libc::openpty(&mut screen, &mut terminal, null_mut(), null(), null()) }, 0);
    // SAFETY: the descriptors are new, and nothing else owns them.
    let (mut screen, terminal) = unsafe { (File::from_raw_fd(screen), OwnedFd::from_raw_fd(terminal)) };
    let output = Output::of(kvferry("store verify").arg(folder.path()).env("TERM", "xterm").stderr(terminal));
    assert_eq!(output.status, Some(0), "{output:?}");
    rustix::io::ioctl_fionbio(&screen, true).unwrap();
    let mut drawn = Vec::new();
    // A terminal has no end of file, only an error after its last byte.
    screen.read_to_end(&mut drawn).unwrap_err();
    assert!(String::from_utf8_lossy(&drawn).contains(" left"), "{drawn:?}");
}

#[test]
fn clear_takes_an_id_its_start_or_an_identity_and_a_server_sees_it() {
    let folder = tempfile::tempdir().unwrap();
    let server = Server::open(folder.path());
    let bindings = ["a", "b", "c", "d", "e"].map(|identity| server.fill(identity, ""));
    let matches = || bindings.each_ref().map(|binding| binding.matched(&KEYS).unwrap());
    let mut expected = [3; 5];
    for (number, name) in [bindings[0].space(), bindings[1].space()[..4].to_uppercase(), "c".into()].iter().enumerate()
    {
        let output = clear(folder.path(), name);
        let cleared = &output.objects()[0]["cleared"];
        assert!(cleared[0]["id"] == bindings[number].space() && cleared[1].is_null(), "{output:?}");
        expected[number] = 0;
        assert_eq!(matches(), expected);
    }
    assert_eq!(text("clear --all", folder.path()).matches(": 3 keys").count(), 2);
    assert_eq!(matches(), [0; 5]);
    assert_eq!(report("clear --all", folder.path())["cleared"], json!([]));
    put(&bindings[0], &KEYS);
    assert_eq!(matches(), [3, 0, 0, 0, 0]);
}

#[test]
fn a_clear_of_a_closed_store_lasts() {
    let folder = closed_store();
    Server::open(folder.path()).fill("model@2", "");
    assert_eq!(clear(folder.path(), "model@1").status, Some(0));
    let server = Server::open(folder.path());
    assert_eq!(["model@1", "model@2"].map(|identity| server.bind(identity, "").matched(&KEYS).unwrap()), [0, 3]);
}

#[test]
fn a_clear_that_names_no_one_space_lists_the_choices_and_removes_nothing() {
    let folder = tempfile::tempdir().unwrap();
    let server = Server::open(folder.path());
    let long = "x".repeat(300);
    let mut ids = [("hybrid", "full"), ("hybrid", "window"), (&long, "")]
        .map(|(identity, name)| server.fill(identity, name).space())
        .to_vec();
    ids.push(server.fill(&ids[0][..8], "").space());
    ids.push(server.fill(&ids[2], "").space());
    let listed = |message: &str| (0..ids.len()).filter(|&at| message.contains(&format!("\n  {} ", ids[at]))).collect();

    let all = vec![0, 1, 2, 3, 4];
    for (output, words, choices) in [
        (store("clear --json", folder.path()), "give --all", all.clone()),
        (clear(folder.path(), "hybri"), "there is no space \"hybri\"", all.clone()),
        (clear(folder.path(), ""), "there is no space", all.clone()),
        (clear(folder.path(), &ids[1][..3]), "there is no space", all.clone()),
        (clear(folder.path(), &long), "give the space's id", all.clone()),
        (clear(folder.path(), "hybrid"), "names 2 spaces", vec![0, 1]),
        (clear(folder.path(), &ids[0][..8]), "names 2 spaces", vec![0, 3]),
    ] {
        let message = error_of(&output);
        assert_eq!((message.contains(words), listed(&message)), (true, choices), "{message}");
    }
    assert_eq!(server.store.stats().unwrap().keys, 15);
    // One space's id is another's identity.
    assert_eq!(clear(folder.path(), &ids[2]).objects()[0]["cleared"][0]["id"], ids[2]);
}

#[test]
fn paths_identities_and_names_stay_text() {
    let parent = tempfile::tempdir().unwrap();
    let folder = parent.path().join(OsStr::from_bytes(b"a\x1b[2J\n\xff"));
    let identity = "b\x1b]0;\u{9b}\r\n\\\"} 1\u{e9}";
    let id = Server::open(&folder).fill(identity, "c\x1b[2J\n").space();

    let page = text("info --prometheus", &folder);
    let labels = format!(r#"{{space="{id}",identity="b\\u{{1b}}]0;\\u{{9b}}\\u{{d}}\n\\\"}} 1é"}}"#);
    assert_eq!(samples(&page).get(&*format!("kvferry_store_space_keys{labels}")), Some(&3.0), "{page}");
    assert!(!page.replace('\n', "").contains(char::is_control), "{page:?}");
    let info = report("info", &folder);
    assert_eq!([&info["folder"], &info["spaces"][0]["identity"]], [&*folder.to_string_lossy(), identity]);

    let (described, refusal) = (text("info", &folder), store("clear", &folder).stderr);
    flip(folder.join("kvferry.index"), offset_of_record(&folder, "third"));
    let (damaged, repair) = (store("info", &folder).stderr, store("verify --repair", &folder));
    let cleared = Output::of(kvferry("store clear").arg(&folder).args(["--space", identity])).stdout;
    for (text, lines) in
        [(described, 10), (refusal, 2), (damaged, 1), (repair.stdout, 3), (repair.stderr, 1), (cleared, 1)]
    {
        assert!(text.lines().count() == lines && !text.replace('\n', "").contains(char::is_control), "{text:?}");
    }
}

#[test]
fn every_command_runs_beside_a_server_that_puts_and_evicts() {
    let folder = tempfile::tempdir().unwrap();
    let server = Server::open(folder.path());
    let (binding, done) = (server.bind("busy", ""), AtomicBool::new(false));
    let mut keys = (0u64..).map(u64::to_le_bytes);
    while server.store.stats().unwrap().evictions == 0 {
        put(&binding, &[keys.next().unwrap()]);
    }
    let outputs: Vec<_> = std::thread::scope(|scope| {
        scope.spawn(|| keys.take_while(|_| !done.load(Relaxed)).for_each(|key| put(&binding, &[key])));
        let commands = ["info --json", "verify", "verify --repair", "verify", "clear --all", "verify"];
        let outputs = commands.iter().map(|command| store(command, folder.path())).collect();
        done.store(true, Relaxed);
        outputs
    });
    assert!(outputs.iter().all(|output| output.status == Some(0) && output.stderr.is_empty()), "{outputs:?}");
    assert!(outputs[0].objects()[0]["stats"]["evictions"].as_u64() > Some(0), "{outputs:?}");
    assert_eq!(server.store.stats().unwrap().damaged_keys, 0);
}

#[test]
fn a_closed_pipe_is_no_panic() {
    let folder = closed_store();
    for arguments in ["info", "info --prometheus", "info --json", "verify", "clear --all"] {
        assert_fails_calmly_into_a_closed_pipe(kvferry(&format!("store {arguments}")).arg(folder.path()));
    }
}
