//! A store's two files, written from `docs/store-format.md`. Any field may be forged, under a valid check.

use std::ops::Range;

use arbitrary::Result;
use kvferry::Dtype;
use xxhash_rust::xxh3::xxh3_64;

use super::super::decoder::Format;
use super::super::draw::{self, Input};
use super::reader;

pub const IDENTITY: &str = "model";
pub const KEYS: u8 = 3;
pub const MEMORY_BYTES: u64 = 256 << 10;
pub const DISK_BYTES: u64 = 1 << 20;
const SPACE_ID: u64 = 7;
/// Each with the bits of its exponent.
const DTYPES: [(Dtype, usize); 4] = [(Dtype::BF16, 8), (Dtype::F32, 8), (Dtype::F8E4M3, 4), (Dtype::U8, 0)];
/// The first layer, the end of the layers, the first head and the end of the heads of each part of a whole key.
const SHARDINGS: [&[[u64; 4]]; 3] = [&[[0, 2, 0, 2]], &[[0, 2, 0, 1], [0, 2, 1, 2]], &[[0, 1, 0, 2], [1, 2, 0, 2]]];

/// A store of one cache with two layers and two heads.
pub struct Forgery {
    pub dtype: Dtype,
    pub dim: u64,
    pub index: Vec<u8>,
    pub blocks: Vec<u8>,
    /// Whether all but the parts' bytes is as a writer leaves it.
    pub is_honest: bool,
    /// What each key then holds, or `None` if a tail of it is not sound.
    pub values: Vec<Option<Vec<u8>>>,
    format: Option<Format>,
    records: Vec<[u8; 128]>,
}

fn put(record: &mut [u8], place: Range<usize>, value: u64) {
    record[place.clone()].copy_from_slice(&value.to_le_bytes()[..place.len()]);
}

fn sealed_page(numbers: &[u64]) -> Vec<u8> {
    let mut page = Vec::from_iter(numbers.iter().flat_map(|number| number.to_le_bytes()));
    page.extend(xxh3_64(&page).to_le_bytes());
    page.resize(4096, 0);
    page
}

impl Forgery {
    pub fn draw(input: &mut Input<'_>) -> Result<Self> {
        let (&(dtype, exponent_bits), dim) = (input.choose(&DTYPES)?, 32 * input.int_in_range(12..=70)?);
        let format = Format::new((8 * dtype.size() as usize, exponent_bits), dim as usize);
        let (index, blocks, values, records) = Default::default();
        let mut store = Self { dtype, dim, index, blocks, is_honest: draw::rarely(input, 4)?, values, format, records };
        store.add_space(input)?;
        for key in 0..KEYS {
            store.add_key(input, key)?;
        }
        store.add_header(input)?;
        store.add_records(input)?;
        for file in [&mut store.index, &mut store.blocks].into_iter().filter(|_| !store.is_honest) {
            while draw::rarely(input, 12)? {
                let at = file.len() - input.int_in_range(1..=file.len())?;
                file[at] ^= 1;
            }
            file.resize(draw::mostly(input, file.len() as u64)?.min(file.len() as u64 + 999) as usize, 0);
        }
        Ok(store)
    }

    pub fn sheet_bytes(&self) -> usize {
        (self.dim * self.dtype.size()) as usize
    }

    /// `usual`, or in a forged store now and then a number near it, or a wild one.
    fn field(&self, input: &mut Input<'_>, usual: u64) -> Result<u64> {
        match self.is_honest {
            true => Ok(usual),
            false if draw::rarely(input, 48)? => Ok(usual.wrapping_add_signed(*input.choose(&[1, -1, 16, -16, 512])?)),
            false => draw::mostly(input, usual),
        }
    }

    fn add_space(&mut self, input: &mut Input<'_>) -> Result<()> {
        let mut description = reader::digest(IDENTITY, &[("", [self.dtype as u64, 2, 1, 1, 2, self.dim])]).to_vec();
        for usual in [4, 4 * self.sheet_bytes() as u64] {
            description.extend(self.field(input, usual)?.to_le_bytes());
        }
        description.extend(draw::noise(440 - description.len(), input.arbitrary::<u8>()?.into()));
        for (piece, bytes) in (0..).zip(description.chunks(110)) {
            let mut record = [0; 128];
            (record[6], record[7]) = (255, self.field(input, piece)? as u8);
            put(&mut record, 8..16, SPACE_ID);
            record[16..126].copy_from_slice(bytes);
            self.records.push(record);
        }
        Ok(())
    }

    fn add_key(&mut self, input: &mut Input<'_>, key: u8) -> Result<()> {
        let (sheet_bytes, mut shares) = (self.sheet_bytes(), input.choose(&SHARDINGS)?.to_vec());
        if !self.is_honest && draw::rarely(input, 4)? {
            shares.push(input.choose(&SHARDINGS)?[0]);
        }
        let mut block = Some(vec![0; 4 * sheet_bytes]);
        for share @ [first_layer, end_layer, first_head, end_head] in shares {
            let cells =
                (first_layer..end_layer).flat_map(|layer| (first_head..end_head).map(move |head| 2 * layer + head));
            let (cells, is_packed) = (Vec::from_iter(cells), input.int_in_range(0..=2)? > 0);
            let format = self.format.as_ref().filter(|_| is_packed);
            let (primary, tail) = match format {
                Some(format) => draw_packets(input, format, cells.len() * format.packets)?,
                None => (draw::noise(cells.len() * sheet_bytes, input.arbitrary::<u8>()?.into()), Vec::new()),
            };
            let sheets = format.map_or(Some(primary.clone()), |format| reader::unpack(format, &primary, &tail));
            block = block.zip(sheets).map(|(mut block, sheets)| {
                for (&cell, sheet) in cells.iter().zip(sheets.chunks(sheet_bytes)) {
                    block[cell as usize * sheet_bytes..][..sheet_bytes].copy_from_slice(sheet);
                }
                block
            });
            self.add_part(input, (key, share), format.is_some(), [primary, tail])?;
        }
        self.values.push(block);
        Ok(())
    }

    fn add_part(
        &mut self,
        input: &mut Input<'_>,
        (key, share): (u8, [u64; 4]),
        is_packed: bool,
        [primary, tail]: [Vec<u8>; 2],
    ) -> Result<()> {
        let (mut record, mut bytes) = ([0; 128], [&primary[..], &tail].concat());
        let [primary_bytes, tail_bytes] =
            [self.field(input, primary.len() as u64)?, self.field(input, tail.len() as u64)?];
        // Forged sizes get bytes and a checksum that agree with them.
        bytes.resize((primary_bytes as u32).saturating_add(tail_bytes as u32).min(1 << 17) as usize, 0);
        let ages = [(117..125, key.into()), (125..126, 0)];
        let shares = (32..).step_by(2).zip([0].into_iter().chain(share)).map(|(at, number)| (at..at + 2, number));
        let names = [(6..7, 1), (7..8, is_packed.into()), (8..16, SPACE_ID), (53..54, key.into())];
        for (place, usual) in names.into_iter().chain(shares).chain(ages) {
            put(&mut record, place, self.field(input, usual)?);
        }
        let age_check = xxh3_64(&record[117..126]);
        for (place, value) in
            [(16..24, xxh3_64(&bytes)), (24..28, primary_bytes), (28..32, tail_bytes), (126..128, age_check)]
        {
            put(&mut record, place, value);
        }
        bytes.resize(bytes.len().max(1).next_multiple_of(512), 0);
        let sectors = (bytes.len() / 512).div_ceil(input.int_in_range(1..=3)?);
        for (offset, extent) in (0..).step_by(sectors).zip(bytes.chunks(512 * sectors)) {
            self.blocks.resize(self.blocks.len() + 512 * input.int_in_range(0..=2)?, 0);
            for (place, usual) in [(42..47, self.blocks.len() / 512), (47..50, extent.len() / 512), (50..53, offset)] {
                put(&mut record, place, self.field(input, usual as u64)?);
            }
            self.blocks.extend(extent);
            self.records.push(record);
        }
        Ok(())
    }

    fn add_header(&mut self, input: &mut Input<'_>) -> Result<()> {
        self.index = sealed_page(&[reader::number(b"KVFSTORE"), self.field(input, 1)?]);
        for generation in [2, 3] {
            let slots = *input.choose(&[self.records.len() as u64, u64::MAX])?;
            let mut state = vec![generation, *input.choose(&[0, MEMORY_BYTES])?, DISK_BYTES, slots];
            for number in &mut state {
                *number = self.field(input, *number)?;
            }
            state.extend([self.field(input, 0)?; 24]);
            self.index.extend(sealed_page(&state));
        }
        Ok(())
    }

    fn add_records(&mut self, input: &mut Input<'_>) -> Result<()> {
        while !self.is_honest && draw::rarely(input, 4)? {
            let mut copy = *input.choose(&self.records)?;
            copy[input.choose_index(128)?] ^= input.arbitrary::<u8>()?;
            self.records.push(copy);
        }
        draw::shuffle(input, &mut self.records)?;
        for (slot, record) in (0..).zip(&mut self.records) {
            let check = reader::check(record, slot);
            put(record, 0..6, check);
            self.index.extend(*record);
        }
        Ok(())
    }
}

/// Primary places with any headers, and a tail that mostly has room for each packet's overflow.
fn draw_packets(input: &mut Input<'_>, format: &Format, packets: usize) -> Result<(Vec<u8>, Vec<u8>)> {
    let (seed, directory) = (input.arbitrary::<u8>()?.into(), (4 * packets).next_multiple_of(16));
    let mut primary = draw::noise(packets * format.primary, seed);
    let mut tail = draw::noise(directory + packets * format.overflow, seed + 256);
    for (packet, place) in primary.chunks_mut(format.primary).enumerate() {
        (place[0], place[2]) = (*input.choose(&[1, 2, 2, 0, 3])?, input.arbitrary()?);
        let usual = directory + packet * format.overflow;
        let offset = if draw::rarely(input, 32)? { 4 * input.int_in_range(0..=tail.len() / 4)? } else { usual };
        put(&mut tail, 4 * packet..4 * packet + 4, draw::mostly(input, offset as u64)?);
    }
    if draw::rarely(input, 8)? {
        tail.truncate(tail.len() - input.int_in_range(0..=tail.len())?);
    }
    Ok((primary, tail))
}
