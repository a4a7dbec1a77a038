//! Turns the ranges that a reader wants into requests: near ones merged, and large ones divided among connections.

use std::ops::Range;

use bytes::Bytes;
use itertools::Itertools;

/// At 30 ms to the first byte and 50 MiB/s, this adds a third to a request that a decoder is waiting for.
const URGENT_BYTES: u64 = 512 << 10;
/// Beyond this, a larger request is hardly cheaper for each byte.
const LARGEST_BYTES: u64 = 8 << 20;
/// A core decodes about this many times as fast as one connection delivers.
const DECODING_SPEED: u64 = 5;
/// For a reader that does not know its lead. Gives requests of 2 MiB, which take twice as long as empty ones.
pub const ORDINARY_LEAD: u64 = ((2 << 20) - URGENT_BYTES) * DECODING_SPEED;
/// Requests run side by side, so bridging a gap saves a request but no time. Only a narrow one is worth its bytes.
const GAP_BYTES: u64 = 256 << 10;

/// Disjoint ranges, in order, that cover `wanted`. Each can arrive in about the time that `lead` bytes take to decode.
pub fn requests(wanted: &[Range<u64>], lead: u64) -> Vec<Range<u64>> {
    let most = LARGEST_BYTES.min(URGENT_BYTES + lead / DECODING_SPEED);
    let sorted = wanted.iter().filter(|range| !range.is_empty()).cloned().sorted_by_key(|range| range.start);
    let merged = sorted.coalesce(|last, next| {
        let is_near = next.start <= last.end + GAP_BYTES && next.end - last.start <= most;
        if is_near || next.start < last.end { Ok(last.start..last.end.max(next.end)) } else { Err((last, next)) }
    });
    let divide = |whole: Range<u64>| {
        let length = whole.end - whole.start;
        let step = length.div_ceil(length.div_ceil(most));
        whole.clone().step_by(step as usize).map(move |start| start..whole.end.min(start + step))
    };
    merged.flat_map(divide).collect()
}

/// One of the wanted ranges, from the answers to [`requests`]. It is copied only if it was divided.
pub fn assemble(wanted: &Range<u64>, requests: &[Range<u64>], answers: &[Bytes]) -> Bytes {
    let first = requests.partition_point(|request| request.end <= wanted.start);
    let overlapping = requests.iter().zip(answers).skip(first).take_while(|(request, _)| request.start < wanted.end);
    let mut parts = overlapping
        .map(|(request, answer)| {
            let (start, end) = (wanted.start.max(request.start), wanted.end.min(request.end));
            answer.slice((start - request.start) as usize..(end - request.start) as usize)
        })
        .collect_vec();
    if parts.len() == 1 { parts.swap_remove(0) } else { parts.concat().into() }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn near_ranges_share_a_request_and_a_large_one_takes_several() {
        const MIB: u64 = 1 << 20;
        let planned = requests(&[900..1000, 0..100, MIB..MIB + 10, 2 * MIB..5 * MIB, 7..7], ORDINARY_LEAD);
        assert_eq!(planned, [0..1000, MIB..MIB + 10, 2 * MIB..7 * MIB / 2, 7 * MIB / 2..5 * MIB]);
        assert_eq!([0, 99 * MIB].map(|lead| requests(&[0..MIB, MIB..4 * MIB], lead).len()), [8, 1]);
    }

    #[test]
    fn any_ranges_come_back_as_they_are_in_the_file() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut file = vec![0; 8 << 20];
        random.fill(&mut file);
        let file = Bytes::from(file);
        let part = |range: &Range<u64>| file.slice(range.start as usize..range.end as usize);
        for _ in 0..200 {
            let range = |_| {
                let (start, longest) = (random.u64(..4 << 20), 1 << random.u32(..=22));
                start..start + random.u64(..longest)
            };
            let wanted = (0..6).map(range).collect_vec();
            let planned = requests(&wanted, 0);
            assert!(planned.iter().all(|request| (1..=URGENT_BYTES).contains(&(request.end - request.start))));
            let answers = planned.iter().map(part).collect_vec();
            assert!(wanted.iter().all(|range| assemble(range, &planned, &answers) == part(range)), "{wanted:?}");
        }
    }
}
