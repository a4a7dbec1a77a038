//! The interactive shell. Ctrl-C drops the running query or the half-typed one, and an error never ends it.

use anyhow::{Context, Result};
use rustyline::error::ReadlineError;
use rustyline::{Behavior, Config, DefaultEditor};

use super::split::split;
use super::{Backend, OutputClosed};
use crate::args::Format;

pub async fn run(mut backend: Backend, format: Format) -> Result<()> {
    let mut history = Vec::new();
    eprintln!("Collet {}. End a statement with ';'. Ctrl-C cancels, Ctrl-D exits.", env!("CARGO_PKG_VERSION"));
    loop {
        let input;
        (input, history) = tokio::task::spawn_blocking(move || (read(&mut history), history)).await?;
        let Some(input) = input.context("cannot read the terminal")? else { return Ok(()) };
        for statement in split(&input).complete {
            let outcome = tokio::select! {
                outcome = backend.print(statement.sql, format) => outcome,
                _ = tokio::signal::ctrl_c() => Err(anyhow::anyhow!("cancelled")),
            };
            match outcome {
                Ok(()) => {}
                Err(error) if error.is::<OutputClosed>() => return Err(error),
                Err(error) => {
                    crate::report(&error);
                    break;
                }
            }
        }
    }
}

/// Reads lines until they end with a whole statement. `None` means that the user is done.
///
/// An editor takes over SIGINT for as long as it lives, so none may be alive while a query runs.
fn read(history: &mut Vec<String>) -> Result<Option<String>, ReadlineError> {
    // Prompts go to the terminal even when results are redirected.
    let mut editor = DefaultEditor::with_config(Config::builder().behavior(Behavior::PreferTerm).build())?;
    for entry in history.iter() {
        editor.add_history_entry(entry)?;
    }
    let mut input = String::new();
    loop {
        match editor.readline(if input.is_empty() { "collet> " } else { "   ...> " }) {
            Ok(line) if input.is_empty() && is_exit(&line) => return Ok(None),
            Ok(line) => {
                input += &line;
                if split(&input).unfinished.is_none() {
                    history.push(input.clone());
                    return Ok(Some(input));
                }
                input.push('\n');
            }
            Err(ReadlineError::Interrupted) => input.clear(),
            Err(ReadlineError::Eof) => return Ok(None),
            Err(error) => return Err(error),
        }
    }
}

fn is_exit(line: &str) -> bool {
    matches!(line.trim().trim_end_matches(';').to_lowercase().as_str(), "exit" | "quit" | "\\q")
}
