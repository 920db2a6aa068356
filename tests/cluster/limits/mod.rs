//! Both sides of the limits in `docs/limits.md`, under a cap on memory.

mod clusters;
mod flows;
mod output;
mod values;
mod watching;
