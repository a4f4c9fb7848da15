//! The `tokenmill` command: flags, signals, progress and exit codes. The Python package installs it too.

mod progress;

use std::ffi::OsString;
use std::io::Write;
use std::num::NonZeroUsize;
use std::sync::atomic::Ordering;

use clap::{CommandFactory, Parser, Subcommand};
pub use progress::Bar;
use tokenmill::{Command, Context, Error, Finished, Peak};

const FAILED: u8 = 1;
const WRONG_CALL: u8 = 2;

/// Tokens, packed rows, rewards, embeddings and similarity scores from a dataset, with no row lost
#[derive(Parser)]
#[command(name = "tokenmill", bin_name = "tokenmill", version, max_term_width = 120)]
struct Arguments {
    #[command(subcommand)]
    action: Action,
    /// How many threads work [default: one for each core]
    #[arg(long, global = true, value_name = "N", help_heading = "Running", value_parser = threads)]
    threads: Option<NonZeroUsize>,
    /// Print the summary as JSON on standard output
    #[arg(long, global = true, help_heading = "Running")]
    json: bool,
    /// Show no progress and no summary
    #[arg(long, short, global = true, help_heading = "Running")]
    quiet: bool,
}

#[derive(Subcommand)]
enum Action {
    #[command(flatten)]
    Job(Box<Command>),
    /// A shell's completions for this command
    #[command(
        after_help = "Example:\n  tokenmill completions bash > ~/.local/share/bash-completion/completions/tokenmill"
    )]
    Completions { shell: clap_complete::Shell },
    /// The CPU kernel in use, and the most operations a second that it can do, as JSON
    Peak,
}

fn threads(text: &str) -> Result<NonZeroUsize, &'static str> {
    text.parse().ok().filter(|count: &NonZeroUsize| count.get() <= 4096).ok_or("expected a number from 1 to 4096")
}

/// Runs a command line, whose first word is the program's name, and returns its exit code.
pub fn main(words: impl IntoIterator<Item = OsString>) -> u8 {
    let arguments = match Arguments::try_parse_from(words) {
        Ok(arguments) => arguments,
        Err(error) => {
            _ = error.print();
            return error.exit_code() as u8;
        }
    };
    let error = match arguments.run() {
        Ok(()) => return 0,
        Err(error) => error,
    };
    let hint = if matches!(error, Error::Interrupted) { ". The same command carries on from here" } else { "" };
    _ = writeln!(anstream::stderr(), "error: {error}{hint}");
    if error.is_usage() { WRONG_CALL } else { FAILED }
}

impl Arguments {
    fn run(&self) -> Result<(), Error> {
        let mut context = Context { threads: self.threads, ..Context::default() };
        let command = match &self.action {
            Action::Job(command) => command,
            Action::Peak => return print(&format!("{:#}\n", serde_json::json!(Peak::measure(&context)?))),
            Action::Completions { shell } => {
                let mut script = Vec::new();
                clap_complete::generate(*shell, &mut Self::command(), "tokenmill", &mut script);
                return print(&String::from_utf8_lossy(&script));
            }
        };
        if command.output().is_some_and(|output| output.out.is_none()) {
            return Err(Error::Usage("`--out` is required".into()));
        }
        let bar = (!self.quiet).then(|| Bar::attach(&mut context));
        let stop = context.stop.clone();
        // A second signal does not wait for the work to be saved.
        _ = ctrlc::set_handler(move || {
            _ = stop.swap(true, Ordering::Relaxed).then(|| std::process::exit(FAILED.into()))
        });
        let finished = command.run(&context);
        drop(bar);
        // Freeing a model's weights takes longer than leaving them to the end of the process.
        std::mem::forget(context);
        self.show(finished?)
    }

    fn show(&self, Finished { summary, text, .. }: Finished) -> Result<(), Error> {
        if summary.output.is_some() && !self.quiet {
            _ = write!(anstream::stderr(), "{summary}");
        }
        if self.json {
            print(&format!("{:#}\n", serde_json::json!(summary)))
        } else {
            print(&text.filter(|_| !self.quiet || summary.output.is_none()).unwrap_or_default())
        }
    }
}

/// A reader such as `head` may stop early, which is no fault.
fn print(text: &str) -> Result<(), Error> {
    match anstream::stdout().write_all(text.as_bytes()).and_then(|()| std::io::stdout().flush()) {
        Err(error) if error.kind() != std::io::ErrorKind::BrokenPipe => {
            Err(Error::Failed(format!("standard output: {error}")))
        }
        _ => Ok(()),
    }
}
