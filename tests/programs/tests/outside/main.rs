//! Whole programs, watched from outside.

#[path = "../../../support/programs.rs"]
mod programs;
#[path = "../../../support/mod.rs"]
mod support;

mod examples;
mod hosts;
mod launchers;
mod leaders;
mod released;
mod watching;

use programs::{Running, command, run};
