//! The command line: a thin layer over the public API of `ringmail`.

mod arrays;
mod bench;
mod failure;
mod flags;
#[cfg(feature = "generate")]
mod generate;
mod inspect;
mod list;
mod load;
mod made_up;
mod outputs;
mod plan;
mod report;
mod run;
#[cfg(feature = "serve")]
mod serve;
mod summary;
mod terminal;
mod trace;
mod worker;

use std::io::{self, BufWriter, Write};
use std::process::ExitCode;

use clap::{CommandFactory, Parser};
use clap_complete::Shell;

use crate::failure::Outcome;
use crate::flags::Command;

fn main() -> ExitCode {
    let command = Command::parse();
    terminal::start_logging();
    execute(command).map_or_else(|failure| failure.report(), |()| ExitCode::SUCCESS)
}

fn execute(command: Command) -> Outcome {
    let out = &mut BufWriter::new(io::stdout());
    match command {
        Command::Run(flags) => run::run(&flags, out),
        Command::Inspect(flags) => inspect::inspect(&flags, out),
        Command::Plan(flags) => plan::plan(&flags, out),
        Command::Bench(flags) => bench::bench(&flags, out),
        #[cfg(feature = "generate")]
        Command::Generate(flags) => generate::generate(&flags, out),
        #[cfg(feature = "serve")]
        Command::Serve(flags) => serve::serve(&flags, out),
        Command::Report(flags) => report::report(&flags, out),
        Command::Worker(flags) => worker::worker(&flags, out),
        Command::Ops(flags) => list::ops(&flags, out),
        Command::Devices(flags) => list::devices(&flags, out),
        Command::Completions { shell } => completions(shell, out),
    }?;
    Ok(out.flush()?)
}

fn completions(shell: Shell, out: &mut impl Write) -> Outcome {
    // The generator panics if it cannot write, so it is not given standard output.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Command::command(), "ringmail", &mut script);
    Ok(out.write_all(&script)?)
}
