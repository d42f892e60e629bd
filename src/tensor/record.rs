//! Records single ops, in the thread's log and on the tapes that watch their operands.

use std::sync::Arc;

use super::Tensor;
use super::handle::Marks;
use super::lineage::Lineage;
use super::tape::{self, Watchers};
use super::tape_contents::GradientRule;
use crate::distributed::Request;
use crate::ir::{Exchange, Op};
use crate::trace::{self, Kind, KindSource, Signature};
use crate::types::{DType, Number, Type};

/// Evaluates `$record` with `$operands` as they are known in the body that is being recorded, if any, and tapes its results under `$rule`.
macro_rules! taped {
    ($operands:ident, $rule:expr, $record:expr) => {{
        let imported = Tensor::imported_operands($operands);
        let borrowed = Vec::from_iter(imported.iter().flatten());
        let $operands: &[&Tensor] = if imported.is_some() { &borrowed } else { $operands };
        let mut results = $record;
        if $operands.iter().any(|operand| operand.is_watched()) {
            tape::record_rule(&$rule, $operands.iter().map(|operand| operand.as_argument()), &mut results);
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
        let stop = || trace::record_op(&Op::StopGradient, [&self.handle].into_iter());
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
        Tensor::record(KindSource::Op(&op), x).expect("it has no signature")
    }

    /// The operands are known to suit the kind.
    #[track_caller]
    pub(crate) fn apply_kind(kind: &Arc<Kind>, x: &[&Tensor]) -> Tensor {
        Tensor::record(KindSource::Kind(kind), x).expect("it has no signature")
    }

    /// `None` if this thread has not traced the composite.
    #[track_caller]
    pub(super) fn apply_known(signature: &Signature, x: &[&Tensor]) -> Option<Tensor> {
        Tensor::record(KindSource::Signature(signature), x)
    }

    /// Nearly every op of a warm step comes this way.
    #[track_caller]
    #[inline(always)]
    fn record(source: KindSource, x: &[&Tensor]) -> Option<Tensor> {
        let mut watchers = Watchers::default();
        watchers.add_those_of(x.iter().map(|it| it.as_argument()));
        if watchers.count() > 0 && trace::is_tracing() {
            return Tensor::record_in_a_body(source, x);
        }
        Tensor::record_for(&watchers, source, x)
    }

    #[track_caller]
    #[inline(never)]
    fn record_in_a_body(source: KindSource, x: &[&Tensor]) -> Option<Tensor> {
        let imported = Vec::from_iter(x.iter().map(|operand| operand.imported()));
        let x = Vec::from_iter(&imported);
        let mut watchers = Watchers::default();
        watchers.add_those_of(x.iter().map(|it| it.as_argument()));
        Tensor::record_for(&watchers, source, &x)
    }

    #[track_caller]
    #[inline(always)]
    fn record_for(watchers: &Watchers, source: KindSource, x: &[&Tensor]) -> Option<Tensor> {
        let (handle, mut extras) =
            trace::record(source, x.iter().map(|it| &it.handle), watchers.count() as u32)?;
        let mut result = Tensor::from_handle(handle, x);
        watchers.record_op(x.iter().map(|it| it.as_argument()), &mut result, &mut extras);
        Some(result)
    }

    /// What stands for each in the body that is being recorded, unless they stand for themselves.
    pub(super) fn imported_operands(x: &[&Tensor]) -> Option<Vec<Tensor>> {
        let may_be_outside = x.iter().any(|operand| operand.is_watched()) && trace::is_tracing();
        may_be_outside.then(|| x.iter().map(|operand| operand.imported()).collect())
    }

    /// Each array of a tuple.
    #[track_caller]
    pub(crate) fn apply_tuple(op: Op, x: &[&Tensor]) -> Result<Vec<Tensor>, String> {
        let kind = Kind::new(op, x.iter().map(|operand| operand.kind()))?;
        Ok(Tensor::apply_tuple_kind(&kind.into(), x))
    }

    /// The operands are known to suit the kind.
    #[track_caller]
    pub(crate) fn apply_tuple_kind(kind: &Arc<Kind>, x: &[&Tensor]) -> Vec<Tensor> {
        taped!(x, GradientRule::Of(kind.clone()), {
            let (results, _) = trace::record_results(kind, x.iter().map(|it| &it.handle));
            // Nothing says which operand a result comes from.
            let result = |handle| Tensor { handle, marks: Marks::default(), lineage: Lineage::MIXED };
            Vec::from_iter(results.into_iter().map(result))
        })
    }

    /// A run-time scalar in every element.
    #[track_caller]
    pub(crate) fn splat(bits: u64, ty: &Type) -> Tensor {
        Tensor::plain(trace::scalar(bits, ty))
    }

    #[track_caller]
    pub(crate) fn run_time_scalar(number: f64, dtype: DType) -> Tensor {
        Tensor::splat(dtype.encode(Number::Float(number)), &Type::scalar(dtype))
    }

    /// This rank's part in a collective among `request.ranks`.
    #[track_caller]
    pub(crate) fn exchanged(&self, exchange: Exchange, request: &Arc<Request>) -> Tensor {
        match exchange {
            _ if request.ranks.len() > 1 => {
                let x = &[self][..];
                let kind;
                let [y] = taped!(x, GradientRule::Of(kind), {
                    let result = trace::collective(exchange, &x[0].handle, request);
                    kind = result.shared_kind();
                    [Tensor::from_handle(result, x)]
                });
                y
            }
            Exchange::AllReduce(_) | Exchange::Broadcast { .. } | Exchange::AllToAll => self.clone(),
            Exchange::AllGather => self.with_axes_resized(0..0, &[1]),
            Exchange::ReduceScatter => self.with_axes_resized(0..1, &[]),
        }
    }
}
