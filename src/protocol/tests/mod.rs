//! The state machines against each other, with made-up processes and time.

mod channel;
mod membership;
mod pool;
mod probes;
mod world;
