//! Axis strings, presets and queries.

use kvferry::{Axis, Cache, CacheCopy, Dtype, Geometry, Layout, Order, Side, Stride, Tier};

use crate::common::cases::{for_seeds, one_of, shape};
use crate::common::oracle::{BLOCK, KV, LAYER, Shape};
use crate::common::pool::{Pool, allocate, assert_same, layout_of, noise, read, submit, write};
use crate::common::rig::{PATIENCE, Rig, host_context, invalid, tiers};

const GEOMETRY: Geometry = Geometry { blocks: 6, layers: 3, kv: 2, tokens: 4, heads: 5, dim: 16 };

fn parse(axes: &str) -> kvferry::Result<Layout> {
    Layout::parse(axes, Dtype::BF16, GEOMETRY)
}

#[test]
fn presets_name_their_axes() {
    for (preset, axes) in [
        ("nhd", "block layer kv / token head dim"),
        ("HND", "block layer kv / head token dim"),
        ("operational", "block layer kv token head dim"),
        ("fully_contiguous", "block layer kv token head dim"),
        ("universal", "block head layer kv token dim"),
        ("layer_separate", "layer / kv block token head dim"),
    ] {
        assert_eq!(parse(preset).unwrap(), layout_of(&Shape::dense(axes, 2, [6, 3, 2, 4, 5, 16])), "{preset}");
    }
}

#[test]
fn a_stride_in_the_string_pads_and_an_extent_splits() {
    let layout = parse("layer / block@2000 token:2 kv head token dim").unwrap();
    let found: Vec<_> = layout.strides().iter().map(|stride| (stride.extent, stride.bytes)).collect();
    assert_eq!(found, [(3, 0), (6, 2000), (2, 640), (2, 320), (5, 64), (2, 32), (16, 2)]);
    assert_eq!((layout.buffer_count(), layout.buffer_bytes(), layout.block_bytes()), (3, 11_280, 3840));
}

#[test]
fn queries_and_text_agree_with_the_oracle() {
    let context = host_context();
    for_seeds(200, 500, |rng| {
        let (extents, element) = ([0; 6].map(|_| one_of(rng, &[1, 2, 3, 4, 6])), one_of(rng, &[1, 2, 4, 8]));
        let shape = shape(rng, element, extents, false);
        let pool = Pool::scattered(&context, Tier::System, shape.clone(), rng);
        let layout = pool.cache.layout();
        let [blocks, layers, kv, tokens, heads, dim] = extents;
        let geometry = Geometry { blocks, layers, kv, tokens, heads, dim };
        assert_eq!((layout.geometry(), layout.buffer_axes()), (geometry, shape.choosers));
        assert_eq!((layout.buffer_count(), layout.buffer_bytes()), (shape.buffers(), shape.span()));
        assert_eq!(layout.block_bytes(), extents[1..].iter().product::<u64>() * element);
        for text in [layout.to_string(), shape.text()] {
            assert_eq!(Layout::parse(&text, layout.dtype(), geometry).as_ref(), Ok(layout), "{text}");
        }
        let [block, layer, kv] = [BLOCK, LAYER, KV].map(|axis| rng.u64(..extents[axis]));
        let ((buffer, offset), region) =
            (shape.locate([block, layer, kv, 0, 0, 0]), layout.locate(block, layer, kv).unwrap());
        assert_eq!((region.buffer, region.offset), (buffer as u64, offset));
        let address = pool.memory.as_ptr().wrapping_add((pool.starts[buffer] + offset) as usize);
        assert_eq!(pool.cache.locate(block, layer, kv), Ok(address));
    });
}

#[test]
fn a_region_outside_the_layout_is_refused() {
    let layout = parse("universal").unwrap();
    invalid(layout.locate(6, 0, 0), &["block is 6", "6 blocks (0 to 5)"]);
    invalid(layout.locate(0, 3, 0), &["layer is 3"]);
    invalid(layout.locate(0, 0, u64::MAX), &["kv is 18446744073709551615"]);
}

#[test]
fn bad_axis_strings_are_refused() {
    for (axes, words) in [
        ("", "no axis"),
        ("block layer kv token heads dim", "\"heads\" is not an axis"),
        ("block layer kv token dim", "head is left out"),
        ("block / layer / kv token head dim", "more than one /"),
        ("head / block layer kv token dim", "head cannot choose a buffer"),
        ("layer@8 / block kv token head dim", "stride must be 0"),
        ("block layer kv token head token dim", "token is split"),
        ("block layer kv token:3 head token dim", "token has extent 4"),
        ("block layer kv token:0 head token dim", "token has extent 4"),
        ("block:5 layer kv token head dim", "block has extent 6"),
        ("block layer kv dim:2 token dim:2 head dim", "more than twice"),
        ("block@-1 layer kv token head dim", "\"-1\" is not a whole number"),
        ("block@18446744073709551615 layer kv token head dim", "overflows"),
        ("block\u{1b}[2J", "\\u{1b}"),
    ] {
        invalid(parse(axes), &[words]);
    }
    invalid(Layout::parse("nhd", Dtype::F16, Geometry { heads: 0, ..GEOMETRY }), &["heads is 0"]);
}

#[test]
fn overflowing_layouts_are_refused() {
    let most = kvferry::limits::MAX_EXTENT;
    let huge = Geometry { blocks: most, layers: most, kv: most, tokens: most, heads: most, dim: most };
    invalid(Layout::parse("universal", Dtype::F64, huge), &["overflows"]);
    invalid(Layout::parse("universal", Dtype::U8, Geometry { blocks: u64::MAX, ..GEOMETRY }), &["block has extent"]);
    invalid(Layout::parse("nhd", Dtype::U8, Geometry { blocks: most, ..GEOMETRY }), &["buffers"]);
    let stride = |extent, bytes| Stride { axis: Axis::Block, extent, bytes };
    invalid(Layout::from_strides(&[stride(3, 1 << 63)], Dtype::U8, 0), &["overflows"]);
    invalid(Layout::from_strides(&[stride(1 << 32, 0), stride(1 << 32, 0)], Dtype::U8, 0), &["block has extent"]);
    invalid(Layout::from_strides(&[stride(0, 1)], Dtype::U8, 0), &["extent 0"]);
    invalid(Layout::from_strides(&[stride(2, 0)], Dtype::U8, 2), &["buffer_axes is 2"]);
}

#[test]
fn arbitrary_text_is_refused_or_parses_back() {
    let words = ["block", "layer", "kv", "token", "head", "dim", "/", ":", "@", "0", "2", "4294967296", " ", " ", "é"];
    for_seeds(201, 5000, |rng| {
        let text: String = (0..rng.usize(..14)).map(|_| one_of(rng, &words)).collect();
        let geometry = Geometry { blocks: rng.u64(1..3), layers: 1, kv: 1, tokens: 1, heads: 1, dim: rng.u64(1..3) };
        match Layout::parse(&text, Dtype::F32, geometry) {
            Ok(layout) => assert_eq!(Layout::parse(&layout.to_string(), Dtype::F32, geometry), Ok(layout), "{text}"),
            refusal => invalid(refusal, &["axes"]),
        }
    });
}

#[test]
fn every_dtype_has_its_size_and_moves_bit_for_bit() {
    let rig = Rig::shared();
    let floats = [("F16", 2), ("BF16", 2), ("F32", 4), ("F64", 8), ("F8_E4M3", 1), ("F8_E5M2", 1)];
    let integers = [("U8", 1), ("I8", 1), ("U16", 2), ("I16", 2), ("U32", 4), ("I32", 4), ("U64", 8), ("I64", 8)];
    for (name, size) in floats.into_iter().chain(integers) {
        let dtype: Dtype = name.parse().unwrap();
        assert_eq!((dtype.name(), dtype.size(), Dtype::try_from(dtype as u32)), (name, size, Ok(dtype)));
        let geometry = Geometry { blocks: 1, layers: 1, kv: 1, tokens: 32, heads: 1, dim: 64 };
        let (bytes, tier) = (noise(2048 * size as usize), *tiers().last().unwrap());
        let buffers = [0, 1].map(|_| allocate(&rig, tier, bytes.len() as u64));
        write(&buffers[0], 0, &bytes);
        let [src, dst] = [("token dim", &buffers[0]), ("dim token", &buffers[1])].map(|(axes, buffer)| {
            Cache::bind(&Layout::parse(axes, dtype, geometry).unwrap(), &[(buffer.clone(), 0)]).unwrap()
        });
        let copy = CacheCopy::new(Side::blocks(&src, &[0]), Side::blocks(&dst, &[0]));
        submit(&rig, &[copy], Order::Unordered).unwrap().wait(PATIENCE).unwrap();
        let element = |index: usize| &bytes[(index % 32 * 64 + index / 32) * size as usize..][..size as usize];
        assert_same(
            &read(&buffers[1], 0, bytes.len() as u64),
            &(0..2048).flat_map(element).copied().collect::<Vec<_>>(),
            name,
        );
    }
}

#[test]
fn unknown_enumerators_are_refused() {
    for value in [0, 99, u32::MAX] {
        let words = &[&*value.to_string()];
        invalid(Dtype::try_from(value), words);
        invalid(Axis::try_from(value), words);
        invalid(Tier::try_from(value), words);
        invalid(kvferry::Route::try_from(value), words);
        invalid(kvferry::Counter::try_from(value), words);
    }
    invalid("bfloat16".parse::<Dtype>(), &["\"bfloat16\"", "BF16"]);
}
