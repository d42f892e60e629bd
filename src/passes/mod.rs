//! Graph in, graph or segments out. [`pipeline`] lists the passes in order. None may change a result beyond what the
//! rewrite level allows, reorder collectives or break the parameter limit.

pub mod alarm;
pub mod canonicalize;
mod choose;
pub mod donate;
pub mod epilogue;
mod flow;
mod fusion;
pub mod grouped;
pub mod hoist;
pub mod in_place;
pub mod members;
mod outline;
pub mod pad;
pub mod picture;
pub mod pipeline;
pub mod quotients;
pub mod rematerialize;
pub mod rewrite;
pub mod roll;
pub mod rows;
pub mod schedule;
pub mod segment;
pub mod select;
pub mod split;
mod stages;
pub mod step;
pub mod storage;
pub mod tile;
pub mod turns;
pub mod vectorize;
