//! `docs/packed-format.md`, a bit at a time. It uses nothing of the library.

/// A dtype's bits in all, and those of its exponent.
pub type Widths = (usize, usize);

pub struct Format {
    bits: usize,
    exponent: usize,
    sheet_values: usize,
    pub values: usize,
    pub packets: usize,
    pub primary: usize,
    pub overflow: usize,
    pub granule: usize,
    /// Of a pool with a budget.
    pub granules: Option<usize>,
}

impl Format {
    /// `None` where a pool keeps the values raw.
    pub fn new(widths: Widths, sheet_values: usize) -> Option<Self> {
        let fewest = sheet_values.div_ceil(if widths.0 == 32 { 1024 } else { 2048 });
        (fewest..=fewest + 8).find_map(|packets| Self::with_packets(widths, sheet_values, packets))
    }

    fn with_packets((bits, exponent): Widths, sheet_values: usize, packets: usize) -> Option<Self> {
        let values = sheet_values.div_ceil(packets).next_multiple_of(32);
        let primary = (values * (bits - exponent + 3) / 8).next_multiple_of(16);
        let (longest, raw) = (4 + values * bits / 8, sheet_values * bits / 8);
        let rest = longest.checked_sub(primary).filter(|_| exponent > 0 && packets * primary < raw)?;
        let chained = |granule: usize| granule * rest.div_ceil(granule - 4);
        let (granule, overflow) = ((64..=128).step_by(4).min_by_key(|&size| chained(size))?, rest.next_multiple_of(16));
        let format = Self { bits, exponent, sheet_values, values, packets, primary, overflow, granule, granules: None };
        (packets * (primary + overflow.max(4 + chained(granule))) * 100 <= raw * 103).then_some(format)
    }

    /// The length of a packet, and its values.
    pub fn decode(&self, packet: &[u8]) -> (usize, Vec<u32>) {
        let (count, bytes) = (self.values, self.bits / 8);
        let (centre, unary_bytes, escapes) = (packet[1] as i32, 4 * packet[2] as usize, packet[3] as usize);
        let (bit_planes, spare) = (4 + (bytes - 1) * count, 8 - self.exponent);
        let unary = bit_planes + (spare + 1) * count / 8;
        let length = unary + unary_bytes + escapes.next_multiple_of(4);
        if packet[0] == 1 {
            let value = |bytes: &[u8]| bytes.iter().rev().fold(0, |value, &byte| value << 8 | u32::from(byte));
            return (4 + count * bytes, packet[4..4 + count * bytes].chunks(bytes).map(value).collect());
        }
        if packet[0] != 2 || length >= 4 + count * bytes {
            return (4, vec![0; count]);
        }
        let bit = |start: usize, index: usize| u64::from(packet[start + index / 8] >> (index % 8) & 1);
        let mut code = (0..8 * unary_bytes).map(|index| bit(unary, index));
        let mut escaped = packet[unary + unary_bytes..][..escapes].iter();
        let value = |index: usize| {
            let distance = code.position(|bit| bit == 1).unwrap_or(0) as i32;
            let exponent = match (distance, bit(bit_planes + spare * count / 8, index)) {
                (7.., _) => escaped.next().map_or(0, |&exponent| exponent as i32),
                (_, 0) => centre + distance,
                _ => centre - 1 - distance,
            };
            let mut turned = (exponent.rem_euclid(1 << self.exponent) as u64) << (self.bits - self.exponent);
            for plane in 0..spare {
                turned |= bit(bit_planes + plane * count / 8, index) << (self.bits - 8 + plane);
            }
            for plane in 0..bytes - 1 {
                turned |= u64::from(packet[4 + plane * count + index]) << (8 * plane);
            }
            (turned >> 1 | (turned & 1) << (self.bits - 1)) as u32
        };
        (length, (0..count).map(value).collect())
    }

    /// Where the granules of packet `number` start, in a pool that has `total` packets.
    pub fn chain(&self, memory: &[u8], total: usize, number: usize) -> impl Iterator<Item = usize> {
        let (first, count, size) = (total * self.primary, self.granules.unwrap(), self.granule);
        let follow = move |link: usize| {
            let granule = u32::from_le_bytes(memory[link..link + 4].try_into().unwrap()) as usize;
            (1..=count).contains(&granule).then(|| first + size * (granule - 1))
        };
        std::iter::successors(follow(first + size * count + 4 * number), move |start| follow(start + size - 4))
    }

    /// Packet `number` of a pool that has `total`, with whatever follows it in its places.
    pub fn packet(&self, memory: &[u8], total: usize, number: usize) -> Vec<u8> {
        let mut packet = memory[number * self.primary..][..self.primary].to_vec();
        if self.granules.is_some() {
            let chained = self.chain(memory, total, number).flat_map(|start| &memory[start..][..self.granule - 4]);
            packet.extend(chained.chain(std::iter::repeat(&0)).take(self.overflow));
        } else {
            packet.extend(&memory[total * self.primary + number * self.overflow..][..self.overflow]);
        }
        packet
    }

    /// The bytes of each of a pool's sheets in turn, and the room that each sheet takes.
    pub fn decode_pool(&self, memory: &[u8], sheets: usize) -> (Vec<u8>, Vec<u64>) {
        let (mut bytes, mut rooms) = (Vec::new(), vec![0; sheets]);
        for (sheet, room) in rooms.iter_mut().enumerate() {
            let mut values = Vec::new();
            for number in sheet * self.packets..(sheet + 1) * self.packets {
                let (length, decoded) = self.decode(&self.packet(memory, sheets * self.packets, number));
                values.extend(decoded);
                let overflow = length.saturating_sub(self.primary);
                let overflow = if self.granules.is_some() {
                    4 + self.granule * overflow.div_ceil(self.granule - 4)
                } else {
                    overflow
                };
                *room += (self.primary + overflow) as u64;
            }
            let values = values.iter().take(self.sheet_values);
            bytes.extend(values.flat_map(|value| value.to_le_bytes().into_iter().take(self.bits / 8)));
        }
        (bytes, rooms)
    }
}
