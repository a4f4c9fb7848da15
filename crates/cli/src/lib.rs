//! The `tokenmill` command: flags, signals, progress and exit codes. The Python package installs it too.
//! This crate is no public API.

mod flags;
mod help;
mod signals;

use std::ffi::OsString;
use std::io::Write;
use std::num::NonZeroUsize;
use std::sync::Arc;

use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};
use tokenmill::compat::Compat;
use tokenmill::job::Job;
use tokenmill::{Context, Error, Finished, Loaded, Peak, ProgressBar, printable};

const FAILED: u8 = 1;
const WRONG_CALL: u8 = 2;

/// Tokens, packed rows, rewards, embeddings and similarity scores from a dataset, with no row lost
#[derive(Parser)]
#[command(name = "tokenmill", bin_name = "tokenmill", version, max_term_width = 120)]
struct Arguments {
    #[command(subcommand)]
    action: Action,
    #[command(flatten)]
    running: Running,
}

#[derive(clap::Args)]
struct Running {
    /// How many threads work, up to 32 for each core [default: one for each core]
    #[arg(long, global = true, value_name = "N", help_heading = "Running", hide_short_help = true, value_parser = threads)]
    threads: Option<NonZeroUsize>,
    /// Print the summary as JSON on standard output
    #[arg(long, global = true, help_heading = "Running", hide_short_help = true)]
    json: bool,
    /// Show no progress and no summary
    #[arg(long, short, global = true, help_heading = "Running", hide_short_help = true)]
    quiet: bool,
    #[arg(skip)]
    loaded: Arc<Loaded>,
}

#[derive(Subcommand)]
enum Action {
    #[command(flatten)]
    Job(Box<flags::Command>),
    /// A research script's job, with its own flags and files
    #[command(
        after_help = "Example:\n  tokenmill compat ches --model allenai/OLMo-1B-hf --dataset pairs.json --output_dir outputs"
    )]
    Compat(Box<Compat>),
    /// A shell's completions for this command
    #[command(
        after_help = "Example:\n  tokenmill completions bash > ~/.local/share/bash-completion/completions/tokenmill"
    )]
    Completions { shell: clap_complete::Shell },
    /// The fastest CPU kernel, and the most multiply-add operations a second that it can do, as JSON
    Peak,
}

fn threads(text: &str) -> Result<NonZeroUsize, &'static str> {
    text.parse().ok().filter(|count: &NonZeroUsize| count.get() <= 4096).ok_or("expected a number from 1 to 4096")
}

/// Runs a command line, whose first word is the program's name, and returns its exit code.
pub fn main(words: impl IntoIterator<Item = OsString>, loaded: Loaded) -> u8 {
    let matches = help::arranged(Arguments::command()).try_get_matches_from(words);
    let mut arguments = match matches.and_then(|mut matches| Arguments::from_arg_matches_mut(&mut matches)) {
        Ok(arguments) => arguments,
        Err(error) => {
            _ = error.print();
            return error.exit_code() as u8;
        }
    };
    arguments.running.loaded = loaded.for_one_job().into();
    let error = match arguments.run() {
        Ok(()) => return 0,
        Err(error) => error,
    };
    let hint = if matches!(error, Error::Interrupted) { ". The same command carries on from here" } else { "" };
    _ = writeln!(anstream::stderr(), "error: {}{hint}", printable(&error.to_string()));
    if error.is_usage() { WRONG_CALL } else { FAILED }
}

/// Each flag of a command with its help, for the Python package's docstrings.
pub fn describe_flags(command: &str) -> Vec<(String, String)> {
    let program = help::arranged(Arguments::command());
    program.find_subcommand(command).into_iter().chain([&program]).flat_map(help::describe_flags).collect()
}

impl Arguments {
    fn run(self) -> Result<(), Error> {
        let Self { action, running } = self;
        match action {
            Action::Job(command) => {
                let job = Job::from(*command);
                if job.output().is_some_and(|output| output.out.is_none()) {
                    return Err(Error::Usage("`--out` is required".into()));
                }
                running.run_and_show(|context| job.run(context))
            }
            Action::Compat(script) => running.run_and_show(|context| script.run(context)),
            Action::Peak => print(&format!("{:#}\n", serde_json::json!(Peak::measure(&running.context())?))),
            Action::Completions { shell } => {
                let mut script = Vec::new();
                clap_complete::generate(shell, &mut Self::command(), "tokenmill", &mut script);
                print(&String::from_utf8_lossy(&script))
            }
        }
    }
}

impl Running {
    fn context(&self) -> Context {
        Context { threads: self.threads, loaded: self.loaded.clone(), ..Context::default() }
    }

    fn run_and_show(&self, run: impl FnOnce(&Context) -> Result<Finished, Error>) -> Result<(), Error> {
        let mut context = self.context();
        let bar = if self.quiet { None } else { Some(ProgressBar::attach(&mut context)) };
        signals::stop_on_signal(context.stop.clone());
        let finished = run(&context);
        drop(bar);
        // Freeing a model's weights takes longer than leaving them to the end of the process.
        std::mem::forget(context);
        self.show(finished?)
    }

    fn show(&self, Finished { summary, text, .. }: Finished) -> Result<(), Error> {
        let wrote_a_file = summary.output.is_some();
        if wrote_a_file && !self.quiet {
            _ = write!(anstream::stderr(), "{summary}");
        }
        if self.json {
            print(&inert_json(&format!("{:#}\n", serde_json::json!(summary))))
        } else if wrote_a_file && self.quiet {
            Ok(())
        } else {
            print(&text.unwrap_or_default())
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

/// The same JSON, with escapes for the characters that a terminal would act on.
fn inert_json(json: &str) -> String {
    let mut inert = String::with_capacity(json.len());
    for character in json.chars() {
        let text = character.to_string();
        if printable(&text) == text {
            inert.push(character)
        } else {
            inert += &format!("\\u{:04x}", u32::from(character))
        }
    }
    inert
}
