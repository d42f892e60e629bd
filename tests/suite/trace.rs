//! Recording.

mod dynamic;
mod growth;
mod macros;
