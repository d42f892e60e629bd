//! The IR.

mod functions;
