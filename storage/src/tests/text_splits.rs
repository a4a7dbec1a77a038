//! A text file gives the same rows, or the same error, however it is split.

use super::*;

/// The rows of each split read by itself, and how many splits there were.
async fn split_up(f: &Fixture, format: &str, options: &str) -> (String, usize) {
    let table = match f.open(&format!("STORED AS {format} LOCATION '$' OPTIONS ({options})")).await {
        Ok(table) => table,
        Err(error) => return (f.show(Err(error)), 0),
    };
    let columns = (0..table.schema().fields().len()).collect_vec();
    let splits = table.splits(&columns, None).unwrap();
    let mut batches = Vec::new();
    for split in splits.chunks(1) {
        match f.read(&table, split, &columns).await {
            Ok(read) => batches.extend(read),
            Err(error) => return (f.show(Err(error)), splits.len()),
        }
    }
    (rows(&batches), splits.len())
}

#[tokio::test]
async fn quoted_line_breaks_may_fall_anywhere() {
    const PIECES: [&str; 8] = ["\n", "\r\n", "\"", ",", "é", "7,x\n", "\n8,\"y\"\n", "word"];
    for seed in 0..60 {
        let mut random = fastrand::Rng::with_seed(seed);
        let (quoted_share, end) = (random.f32(), if random.bool() { "\n" } else { "\r\n" });
        let (mut text, mut expected) = (format!("k,s{end}"), Vec::new());
        for k in 0..40 {
            let value = (0..random.usize(1..5)).map(|_| PIECES[random.usize(..PIECES.len())]).join("");
            let (value, written) = match (random.f32() < quoted_share, random.bool()) {
                (true, _) => (value.as_str(), format!("\"{}\"", value.replace('"', "\"\""))),
                (false, true) => ("5\" pipe", "5\" pipe".to_owned()),
                (false, false) => ("NULL", "\"\"".to_owned()),
            };
            text += &format!("{k},{written}{}", end.repeat(random.usize(1..3)));
            expected.push(format!("{k}, {value}"));
        }
        let f = Fixture::new();
        f.write("a", &text);
        let (found, splits) = split_up(&f, "CSV", &format!("'split_bytes' '{}'", random.usize(1..150))).await;
        assert!(splits > 1);
        assert_eq!(found, expected.join(" | "), "seed {seed}: {text:?}");
    }
}

#[tokio::test]
async fn blank_lines_and_escapes_in_one_column_may_fall_anywhere() {
    const CELLS: [(&str, &str); 4] = [("", "NULL"), ("", "NULL"), ("x", "x"), ("\"a\\\"\n\nb\"", "a\"\n\nb")];
    for seed in 0..30 {
        let mut random = fastrand::Rng::with_seed(seed);
        let (end, keeps_last) = (if random.bool() { "\n" } else { "\r\n" }, random.bool());
        let cells = (0..60).map(|_| CELLS[random.usize(..CELLS.len())]).chain([CELLS[2]]).collect_vec();
        let f = Fixture::new();
        f.write("a", format!("s{end}{}{}", cells.iter().map(|cell| cell.0).join(end), end.repeat(21)));
        let keep = if keeps_last { ", 'keep_empty_rows' 'true'" } else { "" };
        let options = format!(r"'escape' '\', 'split_bytes' '{}'{keep}", random.usize(1..40));
        let (found, splits) = split_up(&f, "CSV", &options).await;
        let last = " | NULL".repeat(if keeps_last { 20 } else { 0 });
        assert!(splits > 1);
        assert_eq!(found, cells.iter().map(|cell| cell.1).join(" | ") + &last, "seed {seed}");
    }
}

#[tokio::test]
async fn an_object_may_span_lines_and_splits() {
    let f = Fixture::new();
    f.write("a", (0..30).map(|k| format!("{{\"k\": {k}, \"l\": [\n{{\"a\": 1}},\n{{\"a\": 2}}\n]}}\r\n")).join(""));
    let expected = (0..30).map(|k| format!("{k}, [{{a: 1}}, {{a: 2}}]")).join(" | ");
    for bytes in [7, 50, 333] {
        let (found, splits) = split_up(&f, "JSON", &format!("'split_bytes' '{bytes}'")).await;
        assert!(splits > 1 && found == expected, "{splits}: {found}");
    }
}

#[tokio::test]
async fn long_stretches_without_a_quote_are_split_or_refused() {
    let f = Fixture::new();
    let plain = (0..9000).map(|k| format!("{k},{}\n", "x".repeat(100))).join("");
    let prose = "a line with no comma\n".repeat(40_000);
    for text in [format!("k,s\n{plain}"), format!("k,s\n0,x\n1,\"{prose}\"\n2,y\n")] {
        f.write("a", text);
        let (found, splits) = split_up(&f, "CSV", "'split_bytes' '250000'").await;
        assert!(splits > 2 && found == split_up(&f, "CSV", "'split_bytes' '9000000'").await.0, "{found:.200}");
    }
    f.write("a", format!("k,s\n0,x\n1,\"{plain}\"\n"));
    let (refusal, _) = split_up(&f, "CSV", "'split_bytes' '250000'").await;
    assert!(refusal.contains("set the option split_bytes"), "{refusal:.200}");
}

#[tokio::test]
async fn a_fault_in_any_split_has_its_line_in_the_file() {
    let cases = [
        ("CSV", "k,s\n", "1,\"a\nb\"\n", "1,2,3\n", 202),
        ("CSV", "k,s\n", "1,a\n", "x,a\n", 102),
        ("CSV", "k,s\n", "1,a\n", "1,\"a\n", 102),
        ("JSON", "", "{\"k\":1,\"s\":2}\n", "{\"k\":1.5}\n", 101),
        ("JSON", "", "{\"k\":1,\"s\":2}\n", "{\"k\":}\n", 101),
    ];
    for (format, header, good, bad, line) in cases {
        let f = Fixture::new();
        f.write("a", [header, &good.repeat(100), bad, &good.repeat(50)].concat());
        for bytes in [60, 1 << 20] {
            let (found, _) = split_up(&f, format, &format!("'sample_bytes' '40', 'split_bytes' '{bytes}'")).await;
            assert!(found.starts_with(&format!("error: cannot read $/a: line {line}: ")), "{found}");
        }
    }
}

/// A panic while sampling or reading would be reported as a corrupt file.
#[tokio::test]
async fn damaged_text_has_one_outcome_and_causes_no_panic() {
    const SCRAPS: [&str; 16] =
        ["\"", ",", ";", "\n", "\r", " ", "\t", "é", "\u{feff}", "\u{2212}", "€", ":", "/", "{", "}", "sep="];
    let json = "{\"k\":1,\"l\":[{\"é\":\"x\"}]}\n".repeat(6);
    let csv = format!("s,d,x\n{}", "Zoë,1/31/2024 1:05 PM,\"$1,234.5\"\n\"a\nb\",1 Feb 2024,-7\n".repeat(3));
    let mut random = fastrand::Rng::with_seed(1);
    for round in 0..300 {
        let (format, mut text) = if round % 4 == 0 { ("JSON", json.clone()) } else { ("CSV", csv.clone()) };
        for _ in 0..random.usize(1..4) {
            let start = text.floor_char_boundary(random.usize(..=text.len()));
            let end = text.floor_char_boundary(start + random.usize(..4));
            text.replace_range(start..end, SCRAPS[random.usize(..SCRAPS.len())]);
        }
        let f = Fixture::new();
        f.write("a", &text);
        let sample = format!("'sample_bytes' '{}'", if round % 3 == 0 { 60 } else { 1000 });
        let (whole, _) = split_up(&f, format, &sample).await;
        assert!(!whole.contains("corrupt"), "{text:?}: {whole}");
        assert_eq!(split_up(&f, format, &format!("{sample}, 'split_bytes' '30'")).await.0, whole, "{text:?}");
    }
}
