//! Keeps secrets out of text that is shown or recorded.

const MASK: &str = "***";

/// `text` without any of `secrets`.
pub fn hide(text: &str, secrets: &[String]) -> String {
    secrets.iter().fold(text.to_owned(), |text, secret| text.replace(secret, MASK))
}
