//! CSV as people and spreadsheets save it reads like the clean file, or is refused with the line and an option.

use super::*;

const CLEAN: &str = "name,day,amount\nZoë,2024-01-31,1234.5\n\"Li, W\",2024-02-01,-7\nBo,2024-02-02,\n";

async fn outcome(bytes: &[u8], options: &str) -> String {
    let f = Fixture::new();
    f.write("a.csv", bytes);
    let clause = if options.is_empty() { String::new() } else { format!("OPTIONS ({options})") };
    f.show(f.dump(&format!("STORED AS CSV LOCATION '$' {clause}")).await)
}

fn with_days(first: &str, second: &str, third: &str) -> String {
    CLEAN.replace("2024-01-31", first).replace("2024-02-01", second).replace("2024-02-02", third)
}

fn semicolons(amount: &str) -> String {
    format!("name;day;amount\nZoë;2024-01-31;{amount}\nLi, W;2024-02-01;-7\nBo;2024-02-02;\n")
}

#[tokio::test]
async fn what_the_file_proves_needs_no_option() {
    let clean = outcome(CLEAN.as_bytes(), "").await;
    let rows = "Zoë, 2024-01-31, 1234.5 | Li, W, 2024-02-01, -7.0 | Bo, 2024-02-02, NULL";
    assert_eq!(clean, format!("name Utf8View, day Date32, amount Float64: {rows}"));
    let texts = [
        format!("\u{feff}{CLEAN}"),
        CLEAN.replace('\n', "\r\n"),
        CLEAN.replace('\n', "\r"),
        CLEAN.replace('\n', "\n\n \t\n"),
        CLEAN.replace('\n', ",,\n"),
        CLEAN.replace('\n', ",\n").replacen(",\n", "\n", 1),
        CLEAN.trim_end().to_owned(),
        format!("\n{CLEAN},,\n,,\n"),
        format!("Sales report\n\n{CLEAN}"),
        format!("Sales report\n{CLEAN}"),
        format!("Sales report\nFirst quarter\n{CLEAN}"),
        format!("# Sales, by day\n{CLEAN}"),
        format!("Sales report,,\n,,\n{CLEAN}"),
        format!("Who,,\n{CLEAN}"),
        format!("# Exported: today\n# Source: here\n{CLEAN}"),
        format!("sep=,\n{CLEAN}"),
        format!("sep=~\r\n{}", semicolons("1234.5").replace(';', "~")),
        format!("Bericht\n\n{}", semicolons("1234,5")),
        semicolons("1234.5").replace(';', "\t"),
        semicolons("1234.5").replace(';', "|"),
        semicolons("1.234,5"),
        semicolons("1\u{a0}234,50"),
        semicolons("1'234.5"),
        "name, day, amount\nZoë, 2024-01-31, 1234.5\n\"Li, W\", \"2024-02-01\", -7\nBo, 2024-02-02, \n".to_owned(),
        CLEAN.replace("1234.5", "\"1,234.50\"").replace("-7", "\u{2212}7"),
        CLEAN.replace("02,\n", "02,n/a\n"),
        CLEAN.replace("02,\n", "02,#DIV/0!\n").replace("1234.5", "１２３４．５"),
        CLEAN.replace("1234.5", "\"$1,234.50\"").replace("-7", "-$7"),
        semicolons("1.234,50 €"),
        with_days("31/01/2024", "01/02/2024", "02/02/2024"),
        with_days("1/31/2024", "2/1/2024", "2/2/2024"),
        with_days("31.01.2024", "1.2.2024", "02.02.2024"),
        with_days("2024/01/31", "2024/2/1", "2024-2-2"),
        with_days("31 Jan 2024", "\"February 1, 2024\"", "02-FEB-2024"),
    ];
    for text in texts {
        assert_eq!(outcome(text.as_bytes(), "").await, clean, "{text:?}");
    }
    let utf16 = format!("\u{feff}{CLEAN}");
    for order in [u16::to_le_bytes, u16::to_be_bytes] {
        assert_eq!(outcome(&utf16.encode_utf16().flat_map(order).collect_vec(), "").await, clean);
    }
}

#[tokio::test]
async fn a_doubt_names_its_line_and_the_option_that_settles_it() {
    let cases: [(Vec<u8>, usize, &str, &str); 13] = [
        (format!("{CLEAN}Total,,1227.5\n").into(), 5, "skip_footer", "1"),
        (format!("{CLEAN}\n3 rows\n").replace('\n', "\r").into(), 6, "skip_footer", "1"),
        (CLEAN.replacen('\n', "\r\n,,EUR\r\n", 1).into(), 2, "skip_after_header", "1"),
        (format!("Sales, by day\n{CLEAN}").into(), 1, "skip_rows", "1"),
        (format!("Who,,What\n{CLEAN}").into(), 1, "skip_rows", "1"),
        (format!("\"Q1\" report\n{CLEAN}").into(), 1, "quote", ""),
        (CLEAN.replace("1234.5", "\"1234,5\"").into(), 2, "decimal_separator", ","),
        (with_days("31/01/24", "01/02/24", "02/02/24").into(), 2, "date_order", "DMY"),
        (with_days("31-Jan-24", "1-Feb-24", "2-Feb-24").into(), 2, "date_order", "DMY"),
        (with_days("2024-01-31", "02/01/2024", "02/02/2024").into(), 3, "date_order", "MDY"),
        (encoding_rs::WINDOWS_1252.encode(CLEAN).0.into(), 2, "encoding", "latin1"),
        (CLEAN.encode_utf16().flat_map(u16::to_le_bytes).collect(), 2, "encoding", "utf-16le"),
        (format!("{CLEAN}{CLEAN}").into(), 5, "has_header", ""),
    ];
    let clean = outcome(CLEAN.as_bytes(), "").await;
    for (bytes, line, option, value) in cases {
        let (text, refusal) = (String::from_utf8_lossy(&bytes), outcome(&bytes, "").await);
        let start = format!("error: cannot read $/a.csv: line {line}: ");
        assert!(refusal.starts_with(&start) && refusal.contains(option), "{text:?}: {refusal}");
        if !value.is_empty() {
            assert_eq!(outcome(&bytes, &format!("'{option}' '{value}'")).await, clean, "{text:?}");
        }
    }
}

#[tokio::test]
async fn no_guess_changes_a_value() {
    let cases = [
        ("k,v\na,\"1,234\"\n", "", "line 2: column v: '1,234' can be read in two ways"),
        ("k,v\na,\"1,234\"\n", "'decimal_separator' '.'", "v Int64: a, 1234"),
        ("k,v\na,\"1,234\"\n", "'decimal_separator' ','", "v Float64: a, 1.234"),
        ("k,v\n0.5,\"1,234\"\n", "", "v Int64: 0.5, 1234"),
        ("k,v\na,1.234\n", "", "v Float64: a, 1.234"),
        ("k;v\na;1.234\n", "", "line 2: column v: '1.234' can be read in two ways"),
        ("k;v\n0,5;1.234\n", "", "v Int64: 0.5, 1234"),
        ("k;v\n1.2;1,234\n", "", "line 2: column v: '1,234' can be read in two ways"),
        ("k,v\n13/01/2024,01/02/2024\n", "", "v Date32: 2024-01-13, 2024-02-01"),
        ("k,v\na,1/31/2024 1:05 PM\nb,2/1/2024 12:00:01 am\n", "", "2024-01-31T13:05:00 | b, 2024-02-01T00:00:01"),
        ("k,v,w\na,$5,5%\nb,€6,6%\n", "", "w Utf8View: a, $5, 5% | b, €6, 6%"),
        ("k,v\na,(5)\n", "", "line 2: column v: '(5)' may be a negative number"),
        ("k,v,w,x\n007,10.100.200,1.2.10,+4930123456\n", "", "x Utf8View: 007, 10.100.200, 1.2.10, +4930123456"),
        ("k,v\nNA,\"1,2,3\"\nDE,\"1,2\"\n", "", "v Utf8View: NA, 1,2,3 | DE, 1,2"),
        ("k,v\na,1\nTotal,1\n", "'skip_footer' '0'", "a, 1 | Total, 1"),
        ("k,v\n,\n\"\",\n", "", "v Utf8View: NULL, NULL"),
        ("k,v\n,\n\n", "'keep_empty_rows' 'true'", "v Utf8View: NULL, NULL"),
        ("k,v\n\na,b,\nc,d,\n", "", "k Utf8View, v Utf8View: a, b | c, d"),
        ("#id,name\nann,x\nbo,y\n", "", "#id Utf8View, name Utf8View: ann, x | bo, y"),
        ("k,v\n1,\"Big\" Joe\n", "", "line 2: a quoted value goes on after its closing quote"),
        ("k,v\n1,\"Big\" Joe\n", "'quote' 'none'", "1, \"Big\" Joe"),
        ("tags\nred;blue\nsize;10\nx;y\n", "", "line 1: it may be a title or the header"),
        ("tags\nred;blue\nsize;10\nx;y\n", "'delimiter' ','", "tags Utf8View: red;blue | size;10 | x;y"),
        ("name\nSmith, Ann\nUnit, 5\n", "", "line 1: it may be a title or the header"),
        ("name,address\nAnn,Main St,Boston\nBob,12,Elm St\n", "", "line 1: it may be a title or the header"),
        ("name,amount\nAnn,,\nBob,x,late\nCy,7,late\nDi,8,x\n", "", "line 1: it may be a title or the header"),
        ("name,\nann,\nbob,x\ncat,5\n", "", "line 1: it may be a title or the header"),
        ("name,\nann,\nbob,x\ncat,5\ndan,6\n", "", "line 1: it may be a title or the header"),
        ("name,\nann,\nbob,x\ncat,5\n", "'skip_rows' '0'", "ann, NULL | bob, x | cat, 5"),
        ("k,v\n1,\"x\"y\"\n", "", "line 2: a quoted value goes on after its closing quote, or has a quote that is not"),
        ("k,v\n1,\"said \\\"hi\\\" ok\"\n", "", "line 2: a quoted value goes on"),
        ("k,v\n1,\"said \\\"hi\\\" ok\"\n", "", r"set OPTIONS ('escape' '\')"),
        ("k,v\n1,\"5\\\"\"\n", "", r"set OPTIONS ('escape' '\')"),
        ("k,v\n1,\"\\\"a\\\", \\\\ C:\\d\"\n2,\"\"\n", r"'escape' '\'", r#"1, "a", \ C:\d | 2, NULL"#),
        ("k,v\n1,\"C:\\\"\n", "", r"1, C:\"),
        ("a\n1\n\n3\n\n", "", "a Int64: 1 | NULL | 3"),
        ("\r\na\r\n\r\n1\r\n\r\n", "'keep_empty_rows' 'true'", "a Int64: NULL | 1 | NULL"),
        ("a\n1\n\n3\n", "'keep_empty_rows' 'false'", "a Int64: 1 | 3"),
        ("\r1\r\r3", "'has_header' 'false'", "Int64: NULL | 1 | NULL | 3"),
        ("Report\n\namount\n1\n2\n", "", "line 3: it looks like units or a second header"),
        ("k,v\n123E456,1e-999\n5,5\n", "", "k Utf8View, v Utf8View: 123E456, 1e-999 | 5, 5"),
        ("k,v,w\nNan,Inf,NaN\nNone,Nan,0e9\n", "", "v Utf8View, w Float64: Nan, Inf, NaN | None, Nan, 0.0"),
        ("k,v;w\n1,2;3\n", "", "line 1: its fields may be separated by ';' or ','"),
    ];
    for (text, options, expected) in cases {
        let found = outcome(text.as_bytes(), options).await;
        assert!(
            if expected.starts_with("line") { found.contains(expected) } else { found.ends_with(expected) },
            "{found}"
        );
    }
}

#[tokio::test]
async fn declared_columns_take_any_spelling_and_each_file_has_its_own() {
    let f = Fixture::new();
    f.write("a.csv", "d;x;t\n31.01.2024;1.234,56;1,5\n");
    f.write("b.csv", "T,X,D\n01/02/2024,(7.50),1/31/2024\n");
    let found = f.show(f.dump("(d DATE, x DECIMAL(9,2), t TEXT) STORED AS CSV LOCATION '$'").await);
    assert!(found.ends_with(": 2024-01-31, 1234.56, 1,5 | 2024-01-31, -7.50, 01/02/2024"), "{found}");
    f.write("a.csv", "x\n$5\n");
    f.write("b.csv", "x\n£5\n");
    assert_eq!(f.show(f.dump("$").await), "error: column x is in $ in $/a.csv but in £ in $/b.csv; declare it TEXT");
}

#[tokio::test]
async fn no_file_assumes_a_spelling_that_another_contradicts() {
    let cases = [
        ("a\t1.234,5", "b\t1.234", "has the decimal_separator ',' in $/1.csv, but in $/2.csv it may be that or '.'"),
        ("a\t1.5", "0,5\t1.234", "has the decimal_separator '.' in $/1.csv, but in $/2.csv it may be that or ','"),
        ("a\t31/01/2024", "1/31/2024\t01/02/2024", "column v has the date_order 'DMY' in $/1.csv"),
        ("a\t1.234,5", "b\t7", "a, 1234.5 | b, 7.0"),
        ("a\t1.234,5", "b\t1.25", "a, 1234.5 | b, 1.25"),
    ];
    let f = Fixture::new();
    let write = |first: &str, second: &str| {
        f.write("1.csv", format!("k\tv\n{first}\n"));
        f.write("2.csv", format!("k\tv\n{second}\n"));
    };
    for (first, second, expected) in cases {
        write(first, second);
        let found = f.show(f.dump("$").await);
        assert!(found.contains(expected), "{found}");
    }
    write("a\t1.234,5", "b\t1.234");
    let found = f.show(f.dump("STORED AS CSV LOCATION '$' OPTIONS ('decimal_separator' ',')").await);
    assert!(found.ends_with("a, 1234.5 | b, 1234.0"), "{found}");
}

#[tokio::test]
async fn a_definition_stored_with_fewer_options_still_opens() {
    let f = Fixture::new();
    f.write("a", "1;x\n");
    let mut stored = serde_json::to_value(TableDefinition::from_path(&f.path("a")).unwrap()).unwrap();
    stored["kind"] = "Csv".into();
    stored["options"] =
        serde_json::json!({ "has_header": false, "delimiter": b';', "compression": null, "sample_bytes": 100 });
    let table = f.storage.open(&serde_json::from_value(stored).unwrap()).await.unwrap();
    assert_eq!(rows(&f.read(&table, &table.splits(&[1], None).unwrap(), &[1]).await.unwrap()), "x");
}
