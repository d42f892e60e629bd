//! What a runtime tells its user.

pub mod counts;
pub mod dump;
pub mod explain;
pub mod footprint;
pub mod lines;
pub mod metrics;
pub mod peak;
pub mod profile;
pub mod profiler;
mod timer;
mod units;
