//! Which files a folder, a variant or a list stands for.

use kvferry::checkpoint::{Checkpoint, MAX_SHARDS, OpenOptions};
use kvferry::{ErrorKind, Result};

use crate::choices::{assert_warns, filled, values};
use crate::files::{Folder, INDEX, index, refused};

const SINGLE: &str = "model.safetensors";
const A: &str = "model-00001-of-00002.safetensors";
const B: &str = "model-00002-of-00002.safetensors";
const STEMS: [&str; 6] = ["model", "diffusion_pytorch_model", "adapter_model", "consolidated", "unet", "llama-3.1"];

type Files = Vec<(String, Vec<u8>)>;

/// The ways in which a model of the tensors "x" and "y" is saved.
#[derive(Clone, Copy, Debug)]
enum Form {
    Single,
    Indexed,
    Unindexed,
    /// As older diffusers put the variant: after the shard's number, and before "index".
    OldIndexed,
    OldUnindexed,
}

const FORMS: [Form; 5] = [Form::Single, Form::Indexed, Form::Unindexed, Form::OldIndexed, Form::OldUnindexed];

/// `variant` is empty, or starts with its dot.
fn saved(stem: &str, variant: &str, form: Form, value: u8) -> Files {
    let (shards, index_name) = match form {
        Form::Single => return file(&format!("{stem}{variant}.safetensors"), &["x", "y"], value),
        Form::Indexed | Form::Unindexed => (
            [1, 2].map(|number| format!("{stem}{variant}-0000{number}-of-00002.safetensors")),
            format!("{stem}.safetensors.index{variant}.json"),
        ),
        Form::OldIndexed | Form::OldUnindexed => (
            [1, 2].map(|number| format!("{stem}-0000{number}-of-00002{variant}.safetensors")),
            format!("{stem}.safetensors{variant}.index.json"),
        ),
    };
    let mut files = [file(&shards[0], &["x"], value), file(&shards[1], &["y"], value)].concat();
    if matches!(form, Form::Indexed | Form::OldIndexed) {
        files.push((index_name, index(&[("x", &shards[0]), ("y", &shards[1])])));
    }
    files
}

fn file(name: &str, tensors: &[&str], value: u8) -> Files {
    vec![(name.into(), filled(tensors, value))]
}

fn other(name: &str, content: &[u8]) -> Files {
    vec![(name.into(), content.into())]
}

fn folder(groups: &[Files]) -> Folder {
    Folder::new(&Vec::from_iter(groups.iter().flatten().map(|(name, content)| (&**name, &**content))))
}

fn asking_for(variant: Option<&str>) -> OpenOptions {
    let mut options = OpenOptions::default();
    options.variant = variant.map(String::from);
    options
}

fn open(folder: &Folder, variant: Option<&str>) -> Result<Checkpoint> {
    Checkpoint::open_with(folder.path(""), &asking_for(variant))
}

#[track_caller]
fn assert_gives(groups: &[Files], variant: Option<&str>, expected: &str, warnings: &[&[&str]]) {
    let (folder, names) = (folder(groups), Vec::from_iter(groups.iter().flatten().map(|(name, _)| name)));
    let checkpoint = open(&folder, variant).unwrap_or_else(|error| panic!("{names:?}: {error}"));
    assert_eq!(values(&checkpoint), expected, "{variant:?} of {names:?}");
    assert_warns(&checkpoint, warnings);
}

#[test]
fn a_variant_is_read_when_asked_for_under_any_stem_and_in_any_form() {
    for stem in STEMS {
        for variant in ["fp16", "non_ema", "my-own"] {
            for plain_form in [Form::Single, Form::Indexed, Form::Unindexed] {
                for form in FORMS {
                    let files = [saved(stem, "", plain_form, 1), saved(stem, &format!(".{variant}"), form, 2)];
                    assert_gives(&files, None, "x=1 y=1", &[]);
                    assert_gives(&files, Some(variant), "x=2 y=2", &[]);
                }
            }
        }
    }
}

#[test]
fn a_lone_variant_opens_unasked_and_two_need_a_choice() {
    for stem in STEMS {
        for form in FORMS {
            assert_gives(&[saved(stem, ".fp16", form, 1)], None, "x=1 y=1", &[]);
            let both = [saved(stem, ".fp16", form, 1), saved(stem, ".bf16", Form::Single, 2)];
            refused(open(&folder(&both), None), &["\"bf16\", \"fp16\"", "ask for one variant"]);
            assert_gives(&both, Some("bf16"), "x=2 y=2", &[]);
        }
    }
}

#[test]
fn a_variant_is_not_mixed_in_even_if_its_tensors_have_other_names() {
    let files = [file("unet.safetensors", &["x"], 1), file("unet.ema.safetensors", &["ema.x"], 2)];
    assert_gives(&files, None, "x=1", &[]);
}

#[test]
fn a_file_beside_a_model_is_read_or_named() {
    let vision = || file("consolidated.vision.safetensors", &["z"], 2);
    let single = saved("consolidated", "", Form::Single, 1);
    assert_gives(&[single, vision()], None, "x=1 y=1 z=2", &[&["together with", "consolidated.vision"]]);
    let indexed = saved("consolidated", "", Form::Indexed, 1);
    assert_gives(&[indexed, vision()], None, "x=1 y=1", &[&["not \"consolidated.vision"]]);

    let parts = [saved("unet", ".fp16", Form::Indexed, 1), file("vae.fp16.safetensors", &["z"], 2)];
    assert_gives(&parts, None, "x=1 y=1 z=2", &[&["together with", "vae.fp16"]]);
    assert_gives(&parts, Some("fp16"), "x=1 y=1", &[&["not \"vae.fp16"]]);

    let stems = [("diffusion_pytorch_model", 1), ("diffusion_pytorch_model_promax", 2)];
    assert_gives(&stems.map(|(stem, value)| saved(stem, "", Form::Single, value)), None, "x=1 y=1", &[&["promax"]]);
}

#[test]
fn shards_that_an_index_names_are_no_rivals_of_it() {
    for stem in STEMS {
        let index = other(&format!("{stem}.safetensors.index.json"), &index(&[("x", A), ("y", B)]));
        assert_gives(&[index, saved("model", "", Form::Unindexed, 1)], None, "x=1 y=1", &[]);
    }
}

#[test]
fn an_extension_before_a_shards_number_is_no_variant() {
    let shards = || saved(SINGLE, "", Form::Unindexed, 1);
    assert_gives(&[shards()], None, "x=1 y=1", &[]);
    assert_gives(&[shards(), file(SINGLE, &["x"], 2)], None, "x=2", &[&["not \"model.safetensors-00001"]]);
    assert!(refused(open(&folder(&[shards()]), Some("fp16")), &[]).to_string().ends_with("ask for none"));
}

#[test]
fn an_index_that_lists_nothing_warns() {
    let files = [other(INDEX, &index(&[])), saved("model", "", Form::Unindexed, 1)];
    assert_gives(&files, None, "", &[&[INDEX, "lists no tensor"]]);
}

#[test]
fn a_missing_shard_is_named_without_padding_if_the_others_have_none() {
    let shards = Vec::from_iter((2..=12).map(|number| file(&format!("model-{number}-of-12.safetensors"), &[], 1)));
    refused(open(&folder(&shards), None), &["\"model-1-of-12.safetensors\" is missing"]);
}

#[test]
fn a_variant_that_is_not_there_is_refused_with_those_that_are() {
    let folder = folder(&[saved("model", "", Form::Single, 1), saved("model", ".non_ema", Form::Indexed, 2)]);
    assert_eq!(refused(open(&folder, Some("ema")), &["\"ema\"", "for \"non_ema\""]).kind(), ErrorKind::NotFound);
    refused(open(&folder, Some("../x\n")), &["no variant"]);
    refused(open(&folder, Some("")), &["empty"]);
    refused(Checkpoint::open_with(folder.path(SINGLE), &asking_for(Some("non_ema"))), &["pass its folder"]);
}

#[test]
fn an_index_wins_over_a_single_file_only_if_all_its_shards_exist() {
    for stem in STEMS {
        for (suffix, variant, form) in
            [("", None, Form::Indexed), (".fp16", Some("fp16"), Form::Indexed), (".v", Some("v"), Form::OldIndexed)]
        {
            let (single, sharded) = (saved(stem, suffix, Form::Single, 1), saved(stem, suffix, form, 2));
            let both = [&*single[0].0, &*sharded[2].0];
            assert_gives(&[single.clone(), sharded.clone()], variant, "x=2 y=2", &[&both]);
            for kept in [&sharded[1..], &sharded[2..]] {
                let warning = [both[0], both[1], &sharded[0].0, "stale"];
                assert_gives(&[single.clone(), kept.to_vec()], variant, "x=1 y=1", &[&warning]);
                refused(open(&folder(&[kept.to_vec()]), variant), &[&sharded[0].0, "missing"]);
            }
        }
    }
}

#[test]
fn a_single_file_wins_over_a_useless_index_and_over_shards_with_none() {
    let single = || saved("model", "", Form::Single, 1);
    assert_gives(&[single(), other(INDEX, b"{\"weight")], None, "x=1 y=1", &[&[INDEX, "truncated"]]);
    assert_gives(&[single(), other(INDEX, &index(&[]))], None, "x=1 y=1", &[&[INDEX, "no tensor"]]);
    assert_gives(&[single(), other(INDEX, &index(&[("x", SINGLE), ("y", SINGLE)]))], None, "x=1 y=1", &[]);
    assert_gives(&[single(), saved("model", "", Form::Unindexed, 2)], None, "x=1 y=1", &[&[SINGLE, A]]);
}

#[test]
fn of_two_spellings_of_an_index_the_present_one_is_tried_first() {
    let (new, old) = (saved("unet", ".fp16", Form::Indexed, 1), saved("unet", ".fp16", Form::OldIndexed, 2));
    assert_gives(&[new.clone(), old.clone()], Some("fp16"), "x=1 y=1", &[]);
    assert_gives(&[new[2..].to_vec(), old], Some("fp16"), "x=2 y=2", &[]);
}

#[test]
fn a_missing_shard_is_named_in_every_form() {
    for form in &FORMS[1..] {
        let mut files = saved("unet", ".fp16", *form, 1);
        let (missing, _) = files.remove(1);
        for variant in [None, Some("fp16")] {
            let error = refused(open(&folder(std::slice::from_ref(&files)), variant), &[&missing, "missing"]);
            assert_eq!(error.kind(), ErrorKind::NotFound);
        }
    }
    let only_indexes = ["unet", "vae"].map(|stem| saved(stem, ".fp16", Form::Indexed, 1)[2..].to_vec());
    refused(open(&folder(&only_indexes), None), &["several indexes"]);
    let only_the_variant = [other(INDEX, &index(&[("x", A)])), saved("model", ".fp16", Form::Single, 1)];
    refused(open(&folder(&only_the_variant), None), &[A, "missing", "ask for a variant", "model.fp16.safetensors"]);
}

#[test]
fn two_models_are_never_read_as_one() {
    let shards = || saved("model", "", Form::Unindexed, 1);
    for rival in ["model-00001-of-00001", "vision-00001-of-00001", "consolidated", "adapter_model"] {
        let files = [shards(), file(&format!("{rival}.safetensors"), &["z"], 2)];
        refused(open(&folder(&files), None), &["several complete sets", A, rival]);
    }
    let diffusers = || file("diffusion_pytorch_model.safetensors", &["d"], 3);
    assert_gives(&[diffusers(), file("lora.safetensors", &["z"], 2)], None, "d=3", &[&["not \"lora.safetensors\""]]);
    assert_gives(&[diffusers(), file(SINGLE, &["x"], 1)], None, "x=1", &[&["not \"diffusion_pytorch_model"]]);
    let mistral = [saved("model", "", Form::Indexed, 1), saved("consolidated", "", Form::Indexed, 2)];
    assert_gives(&mistral, None, "x=1 y=1", &[]);
}

#[test]
fn files_of_any_names_are_the_parts_of_one_model() {
    for labels in [["layer0", "layer1"], ["model.0", "model.1"], ["llama-3.1", "llama-3.2"], ["net.head", "net"]] {
        let [first, second] = labels.map(|label| format!("{label}.safetensors"));
        assert_gives(&[file(&first, &["x"], 1), file(&second, &["y"], 2)], None, "x=1 y=2", &[]);
    }
    for extra in ["mtp.safetensors", "model.mtp.safetensors"] {
        let files = [saved("model", "", Form::Unindexed, 1), file(extra, &["z"], 2)];
        assert_gives(&files, None, "x=1 y=1 z=2", &[&[A, "together with", extra]]);
    }
    for stray in ["model.safetensors.index.fp16.json", "model.safetensors.index.old.json"] {
        let stray = || other(stray, &index(&[("x", "gone.safetensors")]));
        assert_gives(&[file("weights.safetensors", &["x"], 1), stray()], None, "x=1", &[]);
        assert_gives(&[saved("model", "", Form::Unindexed, 1), stray()], None, "x=1 y=1", &[]);
    }

    let parts =
        [file("a.safetensors", &["x"], 1), file("a.fp16.safetensors", &["x"], 2), file("b.safetensors", &["y"], 3)];
    assert_gives(&parts, None, "x=1 y=3", &[]);
    assert_gives(&parts, Some("fp16"), "x=2", &[&["not read: \"b.safetensors\""]]);
}

#[test]
fn a_pipelines_root_is_refused_with_its_components() {
    let marker = || other("model_index.json", b"{}");
    let components = || {
        let weights = ["unet/diffusion_pytorch_model.fp16.safetensors", "text_encoder/model.safetensors"];
        [file(weights[0], &["x"], 1), file(weights[1], &["y"], 1), other("scheduler/config.json", b"{}")].concat()
    };
    let (copy, lora) = (|| file("sd.safetensors", &["x"], 2), || file("lora.safetensors", &["z"], 3));
    for variant in [None, Some("fp16")] {
        refused(open(&folder(&[marker(), components()]), variant), &["pipeline", "(\"text_encoder\", \"unet\")"]);
        refused(open(&folder(&[marker(), components(), copy()]), variant), &["pipeline", "\"unet\""]);
    }
    refused(open(&folder(&[marker(), components(), copy()]), None), &["sd.safetensors"]);
    refused(open(&folder(&[marker(), copy(), lora()]), None), &["pipeline", "lora.safetensors"]);
    assert_gives(&[marker(), copy()], None, "x=2", &[]);
    refused(open(&folder(&[components()]), None), &["no .safetensors", "\"text_encoder\", \"unet\""]);
}

#[test]
fn the_configuration_may_name_the_weights() {
    let with = |name: &str| {
        let config = other("config.json", format!(r#"{{"a": [1], "transformers_weights": "{name}"}}"#).as_bytes());
        [config, file(SINGLE, &["x"], 1), saved("consolidated", "", Form::Indexed, 2), file("w.safetensors", &["x"], 3)]
    };
    assert_gives(&with("consolidated.safetensors.index.json"), None, "x=2 y=2", &[]);
    assert_gives(&with("w.safetensors"), None, "x=3", &[]);
    for bad in ["absent.safetensors", "sub/../w.safetensors", "config.json"] {
        assert_gives(&with(bad), None, "x=1", &[&["config.json names", bad]]);
    }
}

#[test]
fn a_list_is_read_in_its_order_and_repeats_no_name() {
    let folder = folder(&[saved("model", "", Form::Unindexed, 1), file(SINGLE, &["y"], 2)]);
    let list = |names: &[&str]| Checkpoint::open_files(&Vec::from_iter(names.iter().map(|name| folder.path(name))));
    assert_eq!(values(&list(&[B, A]).unwrap()), "y=1 x=1");
    assert_eq!(values(&list(&[A]).unwrap()), "x=1");
    refused(list(&[A, B, SINGLE]), &["\"y\"", B, SINGLE]);
    refused(list(&[A, A]), &[A, "listed twice"]);
    refused(list(&[A, "absent"]), &["absent", "missing"]);
    refused(list(&[A, ""]), &["not a regular file"]);
    refused(list(&[]), &["empty"]);
    refused(list(&vec![A; MAX_SHARDS + 1]), &["limit"]);
}
