//! Parquet's mix of repeated and bit-packed runs, in which it stores dictionary codes and which rows are NULL.

use arrow::array::BooleanBufferBuilder;
use arrow::buffer::BooleanBuffer;
use bytes::{Buf, Bytes};
use datafusion::common::{Result, exec_datafusion_err, exec_err};

/// Values are packed in groups of this many, so a group is a whole number of bytes.
const GROUP: usize = 8;
/// A group of the widest values, and room for the word that is loaded at its last.
const PADDED_BYTES: usize = 32 + 8;

enum Run {
    Repeated { value: u32, count: usize },
    Packed { groups: usize },
}

fn next_run(data: &mut Bytes, width: usize) -> Result<Run> {
    let cut_short = || exec_datafusion_err!("the file is corrupt: a page ends before its values do");
    let last = data.iter().take(5).position(|byte| byte & 0x80 == 0).ok_or_else(cut_short)?;
    let header = data[..=last].iter().rfold(0, |header, byte| header << 7 | usize::from(byte & 0x7f));
    data.advance(last + 1);
    if header & 1 == 1 {
        return Ok(Run::Packed { groups: header >> 1 });
    }
    let value = data.try_get_uint_le(width.div_ceil(8)).map_err(|_| cut_short())? as u32;
    Ok(Run::Repeated { value, count: header >> 1 })
}

/// Values of one bit, which are already laid out as Arrow has them.
pub fn bits(mut data: Bytes, len: usize) -> Result<BooleanBuffer> {
    let mut bits = BooleanBufferBuilder::new(0);
    while bits.len() < len {
        let left = len - bits.len();
        match next_run(&mut data, 1)? {
            Run::Repeated { value, count } => bits.append_n(count.min(left), value != 0),
            Run::Packed { groups } => {
                let packed = data.split_to(groups.min(data.len()));
                bits.append_packed_range(0..left.min(packed.len() * GROUP), &packed);
            }
        }
    }
    Ok(bits.finish())
}

pub struct Codes {
    data: Bytes,
    width: usize,
    /// What is left of the current run, and of the group before that.
    run: Run,
    spare: Vec<u32>,
}

impl Codes {
    /// `data` starts with the width of a code.
    pub fn new(mut data: Bytes) -> Result<Self> {
        // A page of NULLs may have no data at all.
        let width = data.try_get_u8().unwrap_or(0).into();
        if width > 32 {
            return exec_err!("the file is corrupt: a page has codes of {width} bits");
        }
        Ok(Self { data, width, run: Run::Packed { groups: 0 }, spare: Vec::new() })
    }

    /// Appends the next `count` codes.
    pub fn read(&mut self, count: usize, codes: &mut Vec<u32>) -> Result<()> {
        let end = codes.len() + count;
        codes.reserve(count + GROUP);
        codes.append(&mut self.spare);
        while codes.len() < end {
            let wanted = end - codes.len();
            match &mut self.run {
                Run::Repeated { count: 0, .. } | Run::Packed { groups: 0 } => {
                    self.run = next_run(&mut self.data, self.width)?;
                }
                Run::Repeated { value, count } => {
                    codes.resize(codes.len() + wanted.min(*count), *value);
                    *count -= wanted.min(*count);
                }
                Run::Packed { groups } => {
                    let taken = wanted.div_ceil(GROUP).min(*groups);
                    // Some writers leave out the padding of the last group.
                    if self.data.len() * 8 < (taken * GROUP).min(wanted) * self.width {
                        return exec_err!("the file is corrupt: a page ends before its values do");
                    }
                    let start = codes.len();
                    codes.resize(start + taken * GROUP, 0);
                    UNPACK[self.width](&self.data, codes[start..].as_chunks_mut().0);
                    self.data.advance((taken * self.width).min(self.data.len()));
                    *groups -= taken;
                }
            }
        }
        self.spare.extend(codes.drain(end..));
        Ok(())
    }
}

type Unpack = fn(&[u8], &mut [[u32; GROUP]]);

macro_rules! for_widths {
    ($($width:literal)*) => { [$(unpack::<$width>),*] };
}

/// With the width a constant, every shift and offset is one too.
const UNPACK: [Unpack; 33] =
    for_widths!(0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18 19 20 21 22 23 24 25 26 27 28 29 30 31 32);

fn unpack<const WIDTH: usize>(data: &[u8], groups: &mut [[u32; GROUP]]) {
    let values = |bytes: &[u8; PADDED_BYTES]| {
        std::array::from_fn(|place| {
            let word = bytes[place * WIDTH / 8..].first_chunk().map_or(0, |&word| u64::from_le_bytes(word));
            (word >> (place * WIDTH % 8) & ((1 << WIDTH) - 1)) as u32
        })
    };
    for (index, group) in groups.iter_mut().enumerate() {
        let rest = data.get(index * WIDTH..).unwrap_or_default();
        *group = match rest.first_chunk() {
            Some(bytes) => values(bytes),
            None => values(&std::array::from_fn(|byte| rest.get(byte).copied().unwrap_or(0))),
        };
    }
}
