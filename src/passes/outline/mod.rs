//! The one search for repetition, be it of members, layers or time steps. It knows nothing of the target.
//!
//! A step is read as a [`listing`] of statements. The [`search`] finds the stretches of it that recur, and [`loops`] picks out those that
//! run back to back and whose [`wiring`] is that of iterations. What becomes of each is for [`choose`](super::choose) to say.

pub mod listing;
pub mod loops;
pub mod search;
mod sums;
pub mod wiring;
