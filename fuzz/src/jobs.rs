//! What the fuzzers share: jobs that are parsed once, in a folder of their own.

use std::num::NonZeroUsize;

use tokenmill::{Command, Context, Finished, Memory, Result};

pub struct Jobs<const N: usize> {
    commands: [Command; N],
    context: Context,
}

impl<const N: usize> Jobs<N> {
    /// Makes a new folder the current one. `rows` stands in for the data.
    pub fn new(lines: [&str; N], rows: Option<&str>) -> Self {
        std::env::set_current_dir(tempfile::tempdir().unwrap().keep()).unwrap();
        let rows = rows.map(|rows| Memory::JsonLines(rows.as_bytes().into()));
        let context = Context { rows, threads: Some(NonZeroUsize::MIN), ..Context::default() };
        Self { commands: lines.map(|line| Command::from_words(line.split(' ')).unwrap()), context }
    }

    pub fn run(&self, index: usize) -> Result<Finished> {
        self.commands[index].run(&self.context)
    }
}
