//! All tests that need no outside data, in one binary. Its modules mirror those of `src`. Unless a test says otherwise, it runs on XLA.

#[path = "../support/mod.rs"]
mod support;

mod architecture;
mod autodiff;
mod backend;
mod checkpoint;
mod data;
mod distributions;
mod export;
mod func;
mod helpers;
mod hlo;
mod ir;
mod linalg;
mod manual;
mod models;
mod module;
mod nn;
mod optim;
mod parallel;
mod passes;
mod properties;
mod runtime;
mod scenarios;
mod tensor;
mod tensorboard;
mod trace;
mod workloads;
