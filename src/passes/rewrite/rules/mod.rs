//! The rewrite rules, a file for each theme.
//!
//! Ops carry axes and shapes that a rule must compute with, so a rule is a function, not a pattern. It is
//! given a term, or a term with one of its operands, and returns an equal class or `None`.

mod arithmetic;
mod dots;
mod gathers;
mod layout;
mod picks;
mod product;
mod rule;
mod scatters;
mod sums;

use rule::rules;
pub use rule::{Nested, Pattern, RewriteLevel, Rule};

pub use super::egraph::{Class, Term, Terms};

pub fn all() -> impl Iterator<Item = &'static Rule> {
    [
        arithmetic::RULES,
        layout::RULES,
        picks::RULES,
        dots::RULES,
        gathers::RULES,
        sums::RULES,
        scatters::RULES,
    ]
    .into_iter()
    .flatten()
}
