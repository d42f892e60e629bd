//! Creates nodes. Each function panics at the caller's line if the operands do not suit the op.

use std::iter::{empty, once};
use std::panic::Location;
use std::sync::Arc;

use super::context::{self, Context, Scope};
use super::kind::Operands;
use super::node::{Node, State, Work};
use super::results::Stored;
use super::{Handle, Kind, List, refuse_outside_its_body, step, stored};
use crate::backend::Producer;
use crate::distributed::Request;
use crate::ir::{Collective, Exchange, Op};
use crate::types::{Error, Literal, Sharding, Site, Type};

pub trait Handles<'a>: ExactSizeIterator<Item = &'a Handle> + Clone {}
impl<'a, I: ExactSizeIterator<Item = &'a Handle> + Clone> Handles<'a> for I {}

/// The op has one result.
#[track_caller]
#[inline]
pub fn record<'a>(op: &Op, operands: impl Handles<'a>) -> Handle {
    let site = Location::caller();
    Handle::of_single(swept(checked(context::with(|Context { kinds, recorder, .. }| {
        let kind = kinds.of_op(op, operands.clone().map(|operand| &**operand.kind()))?;
        Ok(recorder.push(kind.clone(), Work::of(operands), site))
    }))))
}

/// The kind has one result, and the operands are known to suit it.
#[track_caller]
#[inline]
pub fn record_kind<'a>(kind: Arc<Kind>, operands: impl Handles<'a>) -> Handle {
    let site = Location::caller();
    Handle::of_single(swept(context::with(|context| context.recorder.push(kind, Work::of(operands), site))))
}

impl Kind {
    /// The one that this thread's nodes of the op would have. The operands are known to suit it.
    pub fn shared<'a>(op: &Op, operands: impl Operands<'a>) -> Arc<Kind> {
        checked(context::with(|context| context.kinds.of_op(op, operands).cloned()))
    }
}

#[track_caller]
pub fn scalar(bits: u64, ty: Type) -> Handle {
    let site = Location::caller();
    Handle::of_single(swept(checked(context::with(|Context { kinds, recorder, .. }| {
        let kind = kinds.of_op(&Op::Scalar(0, ty), empty())?;
        Ok(recorder.push(kind.clone(), Work::Scalar(bits), site))
    }))))
}

/// The separate results of an op that may be a tuple, and then the listed ones. The operands are known to suit the kind.
#[track_caller]
pub fn record_results(kind: Arc<Kind>, operands: Vec<Handle>) -> (Vec<Handle>, Option<List>) {
    if kind.op.is_tuple() && kind.results.is_empty() {
        return (Vec::new(), None);
    }
    let site = Location::caller();
    let node = swept(context::with(|context| context.recorder.push(kind, Work::Op(operands.into()), site)));
    if node.kind.op.is_tuple() { Handle::of_tuple(node) } else { (vec![Handle::of_single(node)], None) }
}

#[track_caller]
pub fn collective(exchange: Exchange, operand: &Handle, request: &Arc<Request>) -> Handle {
    refuse_outside_its_body(operand.node());
    let op = Op::Collective(Collective { exchange, ranks: request.ranks.clone() });
    let (mut kind, site) = (checked(Kind::new(op, once(&**operand.kind()))), Location::caller());
    context::with(|Context { recorder, collectives, .. }| {
        let earlier = recorder.frame.as_ref().map(|frame| frame.collectives.len() as u64);
        kind.number = Some(earlier.unwrap_or_else(|| collectives.next_number(request)));
        kind.request = Some(request.clone());
        // A sweep could evaluate the node before it is queued, so that is left to the next op.
        let (node, _) = recorder.push(kind.into(), Work::of(once(operand)), site);
        match &mut recorder.frame {
            Some(frame) => frame.collectives.push(Handle::of_single(node.clone())),
            None => collectives.push(node.clone()),
        }
        Handle::of_single(node)
    })
}

#[track_caller]
pub fn host(literal: Literal) -> Handle {
    leaf(literal.ty().clone(), Stored::Host(Arc::new(literal))).into()
}

#[track_caller]
pub fn deferred(ty: Type, produce: Arc<Producer>) -> Handle {
    leaf(ty, Stored::Deferred(produce)).into()
}

/// The value of an array that is not pending. It goes through the host when it is needed, so no device gets more than its shard.
#[track_caller]
pub fn placed(source: &Handle, sharding: Option<Arc<Sharding>>) -> Handle {
    let (ty, source) = (source.kind().ty.clone(), source.clone());
    let mut kind = checked(Kind::new(Op::Input(0, ty.clone()), empty()));
    kind.sharding = sharding;
    let produce = move |_: &Type| stored::to_host(&source).map(Arc::unwrap_or_clone);
    let mut node = leaf(ty, Stored::Deferred(Arc::new(produce)));
    node.kind = kind.into();
    node.into()
}

/// Stands for a tensor in the body of a function. Having no value, it keeps whatever depends on it from being evaluated.
#[track_caller]
pub fn placeholder(ty: Type, what: &str) -> Handle {
    let error = Error::Read(format!("{what} has no value"));
    let mut node = leaf(ty, Stored::Deferred(Arc::new(move |_| Err(error.clone()))));
    node.clock = context::with(|context| {
        context.recorder.clock += 1;
        context.recorder.clock
    });
    node.into()
}

/// Until the result is dropped, reports name the caller's line as the origin of whatever this thread records.
#[track_caller]
pub fn attribute_to_caller() -> Scope<Option<Site>> {
    let site = context::with(|context| context.recorder.site).unwrap_or(Location::caller());
    context::scoped(|context| &mut context.recorder.site, Some(site))
}

/// As [`attribute_to_caller`], but to the line that made `node`.
pub fn attribute_to_maker(node: &Node) -> Scope<Option<Site>> {
    context::scoped(|context| &mut context.recorder.site, Some(node.site))
}

/// If a panic drops the result, it is as if the collectives that were recorded meanwhile and have not run never were.
pub fn discard_collectives_on_panic() -> impl Drop {
    struct Since(u64);
    impl Drop for Since {
        fn drop(&mut self) {
            if std::thread::panicking() {
                context::with(|context| context.collectives.discard_after(self.0));
            }
        }
    }
    Since(context::with(|context| context.recorder.clock))
}

#[track_caller]
fn leaf(ty: Type, stored: Stored) -> Node {
    let site = Location::caller();
    checked(context::with(|Context { kinds, recorder, .. }| {
        let kind = kinds.of_op(&Op::Input(0, ty), empty())?;
        let clock = recorder.frame.is_some().into();
        Ok(Node::new(kind.clone(), recorder.site.unwrap_or(site), clock, State::Single(stored)))
    }))
}

#[track_caller]
#[inline]
pub fn checked<T>(outcome: Result<T, String>) -> T {
    match outcome {
        Ok(value) => value,
        Err(message) => panic!("{message}"),
    }
}

#[track_caller]
#[inline]
fn swept((node, is_due): (Arc<Node>, bool)) -> Arc<Node> {
    refuse_outside_its_body(&node);
    if is_due {
        step::sweep(node.site);
    }
    node
}
