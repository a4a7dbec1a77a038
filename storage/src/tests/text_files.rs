//! CSV and JSON Lines are read rightly, or refused with the reason.

use bytes::Bytes;
use datafusion::datasource::file_format::file_compression_type::FileCompressionType;
use expect_test::expect;
use futures::StreamExt;

use super::*;

async fn check_file(name: &str, bytes: impl AsRef<[u8]>, expected: Expect) {
    let f = Fixture::new();
    f.write(name, bytes);
    f.check("$", expected).await;
}

#[tokio::test]
async fn a_guessed_type_keeps_every_value() {
    let text = "i,f,b,d,t,zip,big,none\n1,1,true,2020-01-02,9999-12-31 01:02:03.5,01234,12345678901234567890,\n\
                -2,2.5,FALSE,,2020-01-02,98765,1,\n";
    check_file("a.csv", text, expect!["i Int64, f Float64, b Boolean, d Date32, t Timestamp(µs), zip Utf8View, big Utf8View, none Utf8View: 1, 1.0, true, 2020-01-02, 9999-12-31T01:02:03.500, 01234, 12345678901234567890, NULL | -2, 2.5, false, NULL, 2020-01-02T00:00:00, 98765, 1, NULL"]).await;
}

#[tokio::test]
async fn ordinary_spellings_of_csv_are_read() {
    check_file(
        "a.csv",
        "\u{feff}k, s\r\n1,\"a,\"\"b\"\"\nc\"\r\n\r\n2,d",
        expect![[r#"
        k Int64, s Utf8View: 1, a,"b"
        c | 2, d"#]],
    )
    .await;
    check_file("a.tsv", "k\ts\n1\ta,b\n", expect!["k Int64, s Utf8View: 1, a,b"]).await;
    check_file("a.tbl.1", "1|a, b, c, d|\n2|b|\n", expect!["column_1 Int64, column_2 Utf8View: 1, a, b, c, d | 2, b"])
        .await;
    check_file("a.csv", ",k\n0,5\n", expect!["column_1 Int64, k Int64: 0, 5"]).await;
    check_file("a.csv", "k,s\n", expect!["k Utf8View, s Utf8View: "]).await;
}

#[tokio::test]
async fn csv_that_the_defaults_would_misread_is_refused() {
    check_file("a.csv", "1,a\n2,b\n", expect!["error: cannot read $/a.csv: line 1: it looks like data, not a header; set the option has_header to say which"]).await;
    check_file("a.csv", "k,s\n1,a\n2\n", expect!["error: cannot read $/a.csv: line 3: it has 1 fields where the first row has 2; check the option delimiter, or set skip_rows for a title or skip_footer for closing lines"]).await;
    check_file("a.csv", "k,s\n1,\"a\n2,b\n", expect!["error: cannot read $/a.csv: line 2: a quote is opened and never closed; if quotes are ordinary characters in this file, set OPTIONS ('quote' 'none')"])
        .await;
    check_file("a.csv", "k,\"s\n1,a\n", expect!["error: cannot read $/a.csv: line 1: a quote is opened and never closed; if quotes are ordinary characters in this file, set OPTIONS ('quote' 'none')"])
        .await;
    check_file("a.csv", "1,a\n", expect!["error: cannot read $/a.csv: line 1: it looks like data, not a header; set the option has_header to say which"]).await;
    check_file("a.csv", "k,k\n1,2\n", expect!["error: cannot read $/a.csv: more than one column is named k"]).await;
    check_file("a.csv", b"k\n\xe9\n", expect!["error: cannot read $/a.csv: line 2: it is not UTF-8 text; set the option encoding, as in OPTIONS ('encoding' 'windows-1252'), or the option compression"]).await;
    check_file("a.csv", b"k\0\n\x001\0", expect!["error: cannot read $/a.csv: line 1: it is not UTF-8 text; set the option encoding, as in OPTIONS ('encoding' 'windows-1252'), or the option compression"]).await;
}

#[tokio::test]
async fn options_and_declarations_override_the_defaults() {
    let f = Fixture::new();
    f.write("a", "1;01;\n2;02;\n");
    let options = "STORED AS CSV LOCATION '$' OPTIONS ('delimiter' ';', 'format.has_header' 'false')";
    f.check(options, expect!["column_1 Int64, column_2 Utf8View: 1, 01 | 2, 02"]).await;
    f.check(&format!("(k INT, m INT) {options}"), expect!["k Int32, m Int32: 1, 1 | 2, 2"]).await;
    f.check(
        &format!("(k INT, m INT, s TEXT) {options}"),
        expect!["k Int32, m Int32, s Utf8View: 1, 1, NULL | 2, 2, NULL"],
    )
    .await;
    f.check(
        &format!("(k INT) {options}"),
        expect!["error: cannot read $/a: line 1: it has 2 fields, but the table declares 1"],
    )
    .await;
}

#[tokio::test]
async fn files_are_matched_by_header() {
    let f = Fixture::new();
    f.write("a.csv", "a,b\n1,2\n");
    f.write("b.csv", "B,a,c\nx,4.5,\n");
    f.check("$", expect!["a Float64, b Utf8View, c Utf8View: 1.0, 2, NULL | 4.5, x, NULL"]).await;
    f.check(
        "(b TEXT, a DECIMAL(3,1)) STORED AS CSV LOCATION '$'",
        expect!["b Utf8View, a Decimal128(3, 1): 2, 1.0 | x, 4.5"],
    )
    .await;
}

#[tokio::test]
async fn a_late_row_that_does_not_fit_is_an_error() {
    let cases = [
        ("CSV", "k\n", "1\n", "1.5\n"),
        ("CSV", "k\n", "1\n", "007\n"),
        ("CSV", "k\n", "2020-01-02\n", "2020-01-02 03:04:05\n"),
        ("CSV", "k,\n", "1,\n", "1,x\n"),
        ("JSON", "", "{\"k\":1}\n", "{\"k\":1.5}\n"),
        ("JSON", "", "{\"k\":[{\"a\":1}]}\n", "{\"k\":[{\"a\":1.5}]}\n"),
        ("JSON", "", "{\"k\":1}\n", "{\"k\":1,\"new\":2}\n"),
    ];
    for (format, header, early, late) in cases {
        let f = Fixture::new();
        f.write("a", [header, &early.repeat(50), late].concat());
        let source = format!("STORED AS {format} LOCATION '$'");
        let outcome = f.show(f.dump(&format!("{source} OPTIONS ('sample_bytes' '40')")).await);
        assert!(outcome.starts_with("error: cannot read $/a: ") && outcome.ends_with("sample_bytes"), "{outcome}");
        f.dump(&source).await.unwrap();
    }
}

#[tokio::test]
async fn json_lines_are_read_or_refused() {
    check_file("a.json", "\u{feff}{\"k\":1,\"o\":{\"l\":[true]}}\r\n\n{\"k\":2.5,\"s\":\"x\",\"z\":null}", expect![[r#"k Float64, o Struct("l": List(Boolean)), s Utf8View, z Utf8View: 1.0, {l: [true]}, NULL, NULL | 2.5, NULL, x, NULL"#]])
        .await;
    check_file("a.json", "{\"k\":1}\n{\"k\":\"one\"}\n", expect!["k Utf8View: 1 | one"]).await;
    check_file("a.json", "[{\"k\":1}]", expect!["error: cannot read $/a.json: line 1: expected JSON Lines, with one object on each line; `jq -c '.[]'` converts an array"]).await;
    check_file(
        "a.json",
        "{\"k\":1}\n{\"k\":",
        expect!["error: cannot read $/a.json: line 2: the file ends in the middle of an object"],
    )
    .await;
    let f = Fixture::new();
    f.write("a.json", "{\"K\":1,\"d\":\"2020-01-02\",\"other\":[]}");
    f.check("(k INT, d DATE) STORED AS JSON LOCATION '$'", expect!["k Int32, d Date32: 1, 2020-01-02"]).await;
}

#[tokio::test]
async fn long_files_are_read_whole_compressed_or_not() {
    let padding = "x".repeat(100);
    let csv = format!("k,s\n{}", (0..20_000).map(|k| format!("{k},\"{padding}\n\"")).join("\n"));
    let json = (0..20_000).map(|k| format!("{{\"k\":{k},\n\"s\":\"{padding}\"}}")).join("\n");
    for (name, text) in [("a.csv", csv), ("a.json", json)] {
        let f = Fixture::new();
        f.write(name, &text);
        let plain = futures::stream::iter([Ok(Bytes::from(text))]).boxed();
        let packed: Vec<_> =
            FileCompressionType::GZIP.convert_to_compress_stream(plain).unwrap().try_collect().await.unwrap();
        let packed = packed.concat();
        f.write(&format!("{name}.gz"), &packed);
        let table = f.open("$").await.unwrap();
        let batches = f.read(&table, &table.splits(&[0], None).unwrap(), &[0]).await.unwrap();
        assert!(rows(&batches) == (0..20_000).chain(0..20_000).join(" | "), "{name}");

        f.write(&format!("{name}.gz"), &packed[..packed.len() - 20]);
        let outcome = f.show(f.dump("$").await);
        assert!(outcome.starts_with(&format!("error: cannot read $/{name}.gz: ")), "{outcome:.200}");
    }
}
