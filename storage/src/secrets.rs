//! Keeps secrets out of text that is shown.

const MASK: &str = "***";
/// Parts of the names of options that hold secrets, however the rest is spelt.
const SIGNS: [&str; 9] = ["aws", "gcp", "azure", "http.", "secret", "token", "password", "credential", "_key"];

/// `text` without any of `secrets`.
pub fn hide(text: &str, secrets: &[String]) -> String {
    secrets.iter().fold(text.to_owned(), |text, secret| text.replace(secret, MASK))
}

/// Judged from the text alone, since a statement that does not parse must not be repeated either.
pub fn may_hold_secret(sql: &str) -> bool {
    let sql = sql.to_ascii_lowercase();
    let has = |words: &[&str]| words.iter().any(|word| sql.contains(word));
    (has(&["option", "location", "copy", "create", "alter", "attach", "set "]) && has(&SIGNS))
        || (has(&["://"]) && has(&["@", "?"]))
}
