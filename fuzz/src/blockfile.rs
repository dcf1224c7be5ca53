//! Block files of any shape that the format allows, with damage, beside a reader written from `docs/file-format.md`.

use std::fs;
use std::ops::Range;

use arbitrary::Result;
use kvferry::blockfile::{BlockFile, BlockState, OpenOptions};
use kvferry::{Dtype, ErrorKind};
use xxhash_rust::xxh3::xxh3_64;

use super::draw::{self, Input};
use super::model::{self, Window, accepted, check_refusal, coordinates};

const PAGE: usize = 4096;
/// No file that is written here holds more chunks than this.
const MOST_CHUNKS: usize = 96;
const TAGGED: u64 = 1 << 63;

/// A box along layer, kv, token and head.
type Rows = [Range<u64>; 4];

fn word(bytes: &[u8], at: usize) -> u64 {
    u64::from_le_bytes(*bytes[at..].first_chunk().unwrap())
}

/// What a valid header describes.
struct Format {
    id: u64,
    dtype: Dtype,
    extents: [u64; 6],
    part: [u64; 4],
    chunks: Vec<Rows>,
}

fn cut(rows: &Rows, size: [u64; 4]) -> Option<Vec<Rows>> {
    let counts: Rows = std::array::from_fn(|axis| 0..(rows[axis].end - rows[axis].start).div_ceil(size[axis]));
    let tile = |at: [u64; 4]| {
        let start = |axis: usize| rows[axis].start + at[axis] * size[axis];
        std::array::from_fn(|axis| start(axis)..rows[axis].end.min(start(axis).saturating_add(size[axis])))
    };
    let count = counts.iter().fold(1, |count, range| range.end.saturating_mul(count));
    (count <= MOST_CHUNKS as u64).then(|| coordinates(&counts).into_iter().map(tile).collect())
}

impl Format {
    /// `None` if the header is not valid, or describes more than any file here holds.
    fn read(header: &[u8]) -> Option<Self> {
        let numbers: [u64; 12] = std::array::from_fn(|index| word(header, 48 + 8 * index));
        let [blocks, layers, kv, tokens, heads, dim, part_layers, part_heads, chunk @ ..] = numbers;
        let (block, part) = ([layers, kv, tokens, heads], [part_layers, kv, tokens, part_heads]);
        let identity = str::from_utf8(header[1024..3072].get(..word(header, 24) as usize)?).ok()?;
        let dtype: Dtype = str::from_utf8(&header[32..48]).ok()?.trim_end_matches('\0').parse().ok()?;
        let valid = header.starts_with(b"\x89KVFERRY\x01\0\0\0\x01\0\0\0")
            && word(header, PAGE - 8) == xxh3_64(&header[..PAGE - 8])
            && !identity.contains('\0')
            && !numbers.contains(&0)
            && (0..4).all(|axis| chunk[axis] <= part[axis] && part[axis] <= block[axis])
            && numbers[..6].iter().fold(dtype.size(), |bytes, &extent| bytes.saturating_mul(extent))
                <= (MOST_CHUNKS * PAGE) as u64;
        let parts = valid.then(|| cut(&block.map(|extent| 0..extent), part))??;
        let chunks = parts.iter().map(|part| cut(part, chunk)).collect::<Option<Vec<_>>>()?.concat();
        let extents = [blocks, layers, kv, tokens, heads, dim];
        let format = Self { id: word(header, 16), dtype, extents, part, chunks };
        (format.payload(1, 0).start - format.payload(0, 0).start <= MOST_CHUNKS * PAGE / blocks as usize)
            .then_some(format)
    }

    fn row_bytes(&self) -> usize {
        (self.extents[5] * self.dtype.size()) as usize
    }

    fn record_at(&self, block: u64, number: usize) -> usize {
        PAGE + (block as usize * (1 + self.chunks.len()) + number) * 32
    }

    /// A chunk's bytes, with their padding.
    fn payload(&self, block: u64, chunk: usize) -> Range<usize> {
        let count = |rows: &Rows| rows.iter().map(|range| (range.end - range.start) as usize).product::<usize>();
        let stored = |chunks: &[Rows]| -> usize {
            chunks.iter().map(|rows| (count(rows) * self.row_bytes()).next_multiple_of(PAGE)).sum()
        };
        let first = self.record_at(self.extents[0], 0).next_multiple_of(PAGE) + block as usize * stored(&self.chunks);
        first + stored(&self.chunks[..chunk])..first + stored(&self.chunks[..=chunk])
    }

    fn file_bytes(&self) -> usize {
        self.payload(self.extents[0], 0).start
    }

    fn seal(&self, block: u64, number: usize, [generation, tag, hash]: [u64; 3]) -> u64 {
        xxh3_64([self.id, block, number as u64, generation, tag, hash].map(u64::to_le_bytes).as_flattened())
    }

    /// A record's three fields, or the error that a read gets for it.
    fn record(&self, file: &[u8], block: u64, number: usize) -> Result<[u64; 3], ErrorKind> {
        match [0, 8, 16, 24].map(|at| word(file, self.record_at(block, number) + at)) {
            [0, 0, 0, 0] => Err(ErrorKind::NotFound),
            [generation, tag, ..] if generation < TAGGED && tag != 0 => Err(ErrorKind::Corrupt),
            [fields @ .., seal] if seal == self.seal(block, number, fields) => Ok(fields),
            _ => Err(ErrorKind::Corrupt),
        }
    }

    /// The block's tag and the chunk's hash, if the chunk belongs to the block's present version.
    fn proof(&self, file: &[u8], block: u64, chunk: usize) -> Option<(Option<u64>, u64)> {
        let ([generation, tag, _], own) =
            (self.record(file, block, 0).ok()?, self.record(file, block, 1 + chunk).ok()?);
        (own[..2] == [generation, tag]).then_some(((generation & TAGGED != 0).then_some(tag), own[2]))
    }

    /// The bytes of a window, if every chunk that it touches may be accepted.
    fn window(&self, file: &[u8], window: &Window, expected: Option<u64>) -> Option<Vec<u8>> {
        let [block, rows @ .., _] = &window.0;
        let (mut bytes, mut proved) = (Vec::new(), vec![false; self.chunks.len()]);
        for row in coordinates(rows) {
            let holds = |rows: &Rows| rows.iter().zip(&row).all(|(range, at)| range.contains(at));
            let chunk = self.chunks.iter().position(holds).unwrap();
            let stored = &file[self.payload(block.start, chunk)];
            if !std::mem::replace(&mut proved[chunk], true) {
                let (tag, hash) = self.proof(file, block.start, chunk)?;
                (hash == xxh3_64(stored) && (expected.is_none() || expected == tag)).then_some(())?;
            }
            let along = self.chunks[chunk].iter().zip(row);
            let index = along.fold(0, |index, (range, at)| index * (range.end - range.start) + at - range.start);
            bytes.extend(&stored[index as usize * self.row_bytes()..][..self.row_bytes()]);
        }
        Some(bytes)
    }
}

fn draw_header(input: &mut Input<'_>) -> Result<Vec<u8>> {
    let mut numbers = Vec::new();
    for most in [2, 3, 2, 3, 3, 200] {
        numbers.push(draw::extent(input, most)?);
    }
    // The extents of a part, and then of a chunk, each within the one before.
    for within in [1, 4, 6, 2, 3, 7] {
        let usual = numbers[within] - input.int_in_range(0..=numbers[within].saturating_sub(1))?;
        numbers.push(draw::mostly(input, usual)?);
    }
    let mut header = b"\x89KVFERRY\x01\0\0\0\x01\0\0\0".to_vec();
    header.extend([7, draw::mostly(input, 5)?].map(u64::to_le_bytes).as_flattened());
    header.extend(draw::dtype(input)?.name().as_bytes());
    header.resize(48, 0);
    header.extend(numbers.into_iter().flat_map(u64::to_le_bytes));
    header.resize(1024, 0);
    header.extend(b"model");
    header.resize(PAGE - 8, 0);
    while draw::rarely(input, 8)? {
        let (start, count) = *input.choose(&[(0, 144), (1024, 8), (0, PAGE - 8)])?;
        header[start + input.choose_index(count)?] = input.arbitrary()?;
    }
    header.extend(xxh3_64(&header).to_le_bytes());
    Ok(header)
}

fn draw_file(input: &mut Input<'_>) -> Result<Vec<u8>> {
    let mut file = draw_header(input)?;
    let Some(format) = Format::read(&file) else {
        file.resize(input.int_in_range(0..=4 * PAGE)?, 0);
        return Ok(file);
    };
    file.resize(format.payload(0, 0).start, 0);
    file.extend(draw::noise(format.file_bytes() - file.len(), 0));
    for block in 0..format.extents[0] {
        let version = *input.choose(&[[TAGGED | 1, 5], [1, 0], [TAGGED, 0], [0, 0]])?;
        for number in 0..=format.chunks.len() {
            let hash = number.checked_sub(1).map_or(0, |chunk| xxh3_64(&file[format.payload(block, chunk)]));
            let fields =
                [draw::mostly(input, version[0])?, draw::mostly(input, version[1])?, draw::mostly(input, hash)?];
            let seal = format.seal(draw::mostly(input, block)?, number, fields);
            let record = if draw::rarely(input, 32)? { [0; 4] } else { [fields[0], fields[1], fields[2], seal] };
            file[format.record_at(block, number)..][..32].copy_from_slice(record.map(u64::to_le_bytes).as_flattened());
        }
    }
    while draw::rarely(input, 6)? {
        let at = input.choose_index(file.len())?;
        file[at] ^= 1;
    }
    file.resize(draw::mostly(input, file.len() as u64)?.min(file.len() as u64 + 99) as usize, 0);
    Ok(file)
}

pub fn run(data: &[u8]) -> Result<bool> {
    let input = &mut Input::new(data);
    let (mut bytes, stored) = (draw_file(input)?, tempfile::NamedTempFile::new().unwrap());
    fs::write(&stored, &bytes).unwrap();
    let format = bytes.get(..PAGE).and_then(Format::read).filter(|format| {
        let padding = format.record_at(format.extents[0], 0)..format.payload(0, 0).start;
        bytes.len() >= format.file_bytes() && bytes[padding].iter().all(|&byte| byte == 0)
    });
    let mut options = OpenOptions::default();
    options.buffered = true;
    let (file, format) = match (accepted(BlockFile::open(&stored, &options)), format) {
        (Some(file), Some(format)) => (file, format),
        (None, None) => return Ok(false),
        (file, _) => panic!("the format and the library disagree on whether the file opens: {file:?}"),
    };
    assert_eq!((file.layout().dtype(), model::extents(file.layout())), (format.dtype, format.extents));
    for _ in 0..2 {
        check_reads(input, &file, &format, &bytes)?;
        let (window, mut new, tag) = draw_write(input, &file, &format)?;
        window.copy(&file, &mut new, true, Some(&[tag])).unwrap();
        let before = std::mem::replace(&mut bytes, fs::read(&stored).unwrap());
        assert!(format.window(&bytes, &window, Some(tag)) == Some(new), "{window:?} was not stored");
        assert!(before.len() == bytes.len() && before[..PAGE] == bytes[..PAGE]);
        for other in (0..format.extents[0]).filter(|&other| other != window.0[0].start) {
            let records = format.record_at(other, 0)..format.record_at(other + 1, 0);
            let payloads = format.payload(other, 0).start..format.payload(other + 1, 0).start;
            assert!([records, payloads].into_iter().all(|range| before[range.clone()] == bytes[range]));
        }
    }
    Ok(true)
}

fn check_reads(input: &mut Input<'_>, file: &BlockFile, format: &Format, bytes: &[u8]) -> Result<()> {
    for (block, state) in (0..).zip(file.list(0..format.extents[0]).unwrap()) {
        let records: Vec<_> = (0..=format.chunks.len()).map(|number| format.record(bytes, block, number)).collect();
        let proofs: Option<Vec<_>> = (0..format.chunks.len()).map(|chunk| format.proof(bytes, block, chunk)).collect();
        match proofs {
            _ if records.contains(&Err(ErrorKind::Corrupt)) => assert_eq!(state, BlockState::Damaged),
            _ if records.iter().all(Result::is_err) => assert_eq!(state, BlockState::Empty),
            Some(proofs) => assert_eq!(state, BlockState::Complete(proofs[0].0)),
            None => assert!(matches!(state, BlockState::Incomplete(_)), "{state:?}"),
        }
    }
    let (window, tag) = (Window::draw(input, format.extents)?, *input.choose(&[None, None, Some(5), Some(0)])?);
    let read = window.read(file, tag.as_ref().map(std::slice::from_ref)).inspect_err(check_refusal);
    assert!(read.as_ref().ok() == format.window(bytes, &window, tag).as_ref(), "{window:?}: {:?}", read.err());
    Ok(())
}

/// One part of one block.
fn draw_write(input: &mut Input<'_>, file: &BlockFile, format: &Format) -> Result<(Window, Vec<u8>, u64)> {
    let [blocks, block @ .., dim] = format.extents;
    let parts = cut(&block.map(|extent| 0..extent), format.part).unwrap();
    let ([layers, kv, tokens, heads], block) = (input.choose(&parts)?.clone(), input.int_in_range(0..=blocks - 1)?);
    let window = Window([block..block + 1, layers, kv, tokens, heads, 0..dim]);
    let new = draw::noise(window.bytes(file.layout()), 1);
    Ok((window, new, *input.choose(&[5, 0, 6])?))
}
