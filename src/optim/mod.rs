//! Optimizers and learning-rate schedules. They give PyTorch's numbers.
//!
//! State follows its parameter, and is kept in at least `f32`. Rates and step counts live on the host and reach the
//! device as data, and state starts as zeros, so every step, the first included, is the same program.
//!
//! ```
//! use markstep::optim::{Average, Group};
//! use markstep::prelude::*;
//!
//! let mut model = Linear::new(4, 1);
//! let biases = Group::new(|name| name.ends_with("bias")).weight_decay(0.0);
//! let mut optimizer = AdamW::new(Schedule::cosine(0.1, 0.0, 3)).group(biases);
//! let mut average = Average::exponential(&model, 0.99);
//! for _ in 0..3 {
//!     let (_, gradients) = value_and_grad(&mut model, |model| model.forward(&Tensor::ones(4)).square().sum(..));
//!     optimizer.step(&mut model, gradients);
//!     average.update(&model);
//!     mark_step()?;
//! }
//! # Ok::<(), markstep::Error>(())
//! ```

mod adam;
mod as_module;
mod average;
mod group;
mod lbfgs;
mod ledger;
mod line_search;
mod muon;
mod optimizer;
mod rule;
mod schedule;
mod sgd;
mod state;
mod stored;
mod streak;
mod update;

pub use adam::{Adam, AdamRule, AdamW};
pub use average::Average;
pub use group::Group;
pub use lbfgs::Lbfgs;
pub use muon::{Muon, MuonRule};
pub use optimizer::Optimizer;
// Programs that implement a rule under this name need no change.
#[doc(no_inline)]
pub use rule::Rule as CustomRule;
pub use rule::{Rule, Step};
pub use schedule::Schedule;
pub use sgd::{Sgd, SgdRule};
pub(crate) use state::{ParameterState, REMAINDER};
pub(crate) use stored::Owners;
