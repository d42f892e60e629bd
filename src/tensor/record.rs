//! Records single ops, on the thread's list and on the tapes that watch their operands.

use std::sync::Arc;

use smallvec::SmallVec;

use super::Tensor;
use super::lineage::Lineage;
use super::tape;
use super::taped::Rule;
use crate::distributed::Request;
use crate::ir::{Exchange, Op};
use crate::trace::{self, Kind};
use crate::types::{DType, Number, Type};

/// Evaluates `$record` with `$operands` as they are known in the body that is being recorded, if any, and tapes the op.
macro_rules! taped {
    ($operands:ident, $rule:expr, $record:expr) => {{
        let is_watched = $operands.iter().any(|operand| operand.is_watched());
        let (imported, borrowed): (Vec<Tensor>, SmallVec<[&Tensor; 4]>);
        let $operands: &[&Tensor] = if is_watched && trace::is_tracing() {
            imported = $operands.iter().map(|operand| operand.imported()).collect();
            borrowed = imported.iter().collect();
            &borrowed
        } else {
            $operands
        };
        let mut results = $record;
        if is_watched {
            tape::record($rule, $operands, &mut results);
        }
        results
    }};
}
pub(super) use taped;

impl Tensor {
    /// The same value, through which no gradient flows.
    #[track_caller]
    pub fn detach(&self) -> Tensor {
        // A function is differentiated only after it has been traced, so its body must say where gradients stop.
        let stop = || trace::record(&Op::StopGradient, [&self.handle].into_iter());
        Tensor::from_handle(if self.is_traced() { stop() } else { self.handle.clone() }, &[self])
    }

    /// Whether this is a float in the body of a function, through which a gradient may be taken later.
    #[track_caller]
    pub(crate) fn is_traced(&self) -> bool {
        trace::refuse_outside_its_body(&self.handle);
        self.dtype().is_float() && trace::is_tracing()
    }

    #[track_caller]
    pub(crate) fn apply(op: Op, x: &[&Tensor]) -> Tensor {
        let [result] = taped!(
            x,
            Rule::OfMaker,
            [Tensor::from_handle(trace::record(&op, x.iter().map(|it| &it.handle)), x)]
        );
        result
    }

    /// The operands are known to suit the kind.
    #[track_caller]
    #[inline]
    pub(crate) fn apply_kind(kind: Arc<Kind>, x: &[&Tensor]) -> Tensor {
        let [y] = taped!(
            x,
            Rule::OfMaker,
            [Tensor::from_handle(trace::record_kind(kind, x.iter().map(|it| &it.handle)), x)]
        );
        y
    }

    /// Each array of a tuple.
    #[track_caller]
    pub(crate) fn apply_tuple(op: Op, x: &[&Tensor]) -> Result<Vec<Tensor>, String> {
        let kind = Kind::new(op, x.iter().map(|operand| operand.kind()))?;
        Ok(Tensor::apply_tuple_kind(kind.into(), x))
    }

    /// The operands are known to suit the kind.
    #[track_caller]
    pub(crate) fn apply_tuple_kind(kind: Arc<Kind>, x: &[&Tensor]) -> Vec<Tensor> {
        taped!(x, Rule::Of(kind), {
            let (results, _) = trace::record_results(kind.clone(), x.iter().map(|it| &it.handle));
            // Nothing says which operand a result comes from.
            let result = |handle| Tensor { handle, marks: None, lineage: Lineage::MIXED };
            Vec::from_iter(results.into_iter().map(result))
        })
    }

    /// A run-time scalar in every element.
    #[track_caller]
    pub(crate) fn splat(bits: u64, ty: Type) -> Tensor {
        Tensor::plain(trace::scalar(bits, ty))
    }

    #[track_caller]
    pub(crate) fn run_time_scalar(number: f64, dtype: DType) -> Tensor {
        Tensor::splat(dtype.encode(Number::Float(number)), Type::scalar(dtype))
    }

    /// This rank's part in a collective among `request.ranks`.
    #[track_caller]
    pub(crate) fn exchanged(&self, exchange: Exchange, request: &Arc<Request>) -> Tensor {
        match exchange {
            _ if request.ranks.len() > 1 => {
                let x = &[self][..];
                let [y] = taped!(
                    x,
                    Rule::OfMaker,
                    [Tensor::from_handle(trace::collective(exchange, &x[0].handle, request), x)]
                );
                y
            }
            Exchange::AllReduce(_) | Exchange::Broadcast { .. } | Exchange::AllToAll => self.clone(),
            Exchange::AllGather => self.with_axes_resized(0..0, &[1]),
            Exchange::ReduceScatter => self.with_axes_resized(0..1, &[]),
        }
    }
}
