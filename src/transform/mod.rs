//! Graph in, graph out, with no regard for any device.

mod batch;
mod batch_ops;
mod checks;
mod ending;
mod expand;
mod inline;
mod outline;
mod prune;
mod rows;
mod sum_rows;

pub use batch::batch;
pub use checks::{Legend, bad_element, lower_checks, spoil_results_of_bad_data, without_checks};
pub use ending::deciding_inputs;
pub use expand::expand_macros;
pub use inline::inline;
pub use outline::calls_between_collectives;
pub use prune::prune;
pub use rows::with_rows;
