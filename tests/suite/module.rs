//! Modules.

mod derive;
