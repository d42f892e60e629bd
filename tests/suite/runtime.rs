//! Caches, errors and diagnostics.

mod bad_data;
mod caching;
mod debugging;
mod disk_cache;
mod errors;
