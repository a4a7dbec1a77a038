//! The interactive shell. Ctrl-C drops the running query or the half-typed one, and an error never ends it.

use anyhow::{Context, Result};
use rustyline::error::ReadlineError;
use rustyline::{Behavior, Config, DefaultEditor};

use super::split::split;
use super::{Backend, OutputClosed};
use crate::args::Format;

pub async fn run(mut backend: Backend, format: Format) -> Result<()> {
    // Prompts go to the terminal even when results are redirected.
    let config = Config::builder().behavior(Behavior::PreferTerm).build();
    let mut editor = DefaultEditor::with_config(config).context("cannot use the terminal")?;
    eprintln!("Collet {}. End a statement with ';'. Ctrl-C cancels, Ctrl-D exits.", env!("CARGO_PKG_VERSION"));
    loop {
        let input;
        (input, editor) = tokio::task::spawn_blocking(move || (read(&mut editor), editor)).await?;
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
fn read(editor: &mut DefaultEditor) -> Result<Option<String>, ReadlineError> {
    let mut input = String::new();
    loop {
        match editor.readline(if input.is_empty() { "collet> " } else { "   ...> " }) {
            Ok(line) if input.is_empty() && is_exit(&line) => return Ok(None),
            Ok(line) => {
                input += &line;
                if split(&input).unfinished.is_none() {
                    editor.add_history_entry(&input)?;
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
