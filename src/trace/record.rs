//! Creates nodes. Each function panics at the caller's line if the operands do not suit the op.

use std::iter::{empty, once};
use std::panic::Location;
use std::sync::Arc;

use super::context::{self, Context};
use super::kind::Operands;
use super::recorder::{Pushed, parts_of};
use super::results::Stored;
use super::{ExtraHandles, Handle, Kind, List, Signature, frame, refuse_outside_its_body, step, stored};
use crate::backend::Producer;
use crate::distributed::Request;
use crate::ir::{Collective, Exchange, Op};
use crate::types::{Error, Literal, Sharding, Type};

const MAX_SHARED_OPS: usize = 256;

pub trait Handles<'a>: ExactSizeIterator<Item = &'a Handle> + Clone {}
impl<'a, I: ExactSizeIterator<Item = &'a Handle> + Clone> Handles<'a> for I {}

/// Where the kind of an op with one result comes from.
#[derive(Clone, Copy)]
pub enum KindSource<'a> {
    Op(&'a Op),
    /// The operands are known to suit it.
    Kind(&'a Arc<Kind>),
    /// That of a composite or a layer, which this thread may not have traced yet.
    Signature(&'a Signature),
}

/// The result, with as many more handles to it as `extras`. `None` for a signature that has not been traced.
#[track_caller]
#[inline(always)]
pub fn record<'a>(
    source: KindSource,
    operands: impl Handles<'a>,
    extras: u32,
) -> Option<(Handle, ExtraHandles)> {
    let site = Location::caller();
    let pushed = context::with(|Context { kinds, recorder, .. }| {
        let kind = match source {
            KindSource::Op(op) => Some(kinds.of_op(op, operands.clone().map(Handle::kind))?),
            KindSource::Kind(kind) => Some(kind),
            KindSource::Signature(signature) => kinds.of_signature(signature),
        };
        Ok(kind.map(|kind| recorder.push(kind, operands, None, extras, site)))
    });
    Some(swept(checked(pushed)?))
}

/// An op with one result, which no tape is to hold.
#[track_caller]
pub fn record_op<'a>(op: &Op, operands: impl Handles<'a>) -> Handle {
    record(KindSource::Op(op), operands, 0).expect("it has no signature").0
}

impl Kind {
    /// The one that this thread's nodes of the op would have. The operands are known to suit it.
    #[track_caller]
    pub fn shared<'a>(op: &Op, operands: impl Operands<'a>) -> Arc<Kind> {
        // The table counts its kinds, not their sizes, so it must not keep a whole backward pass.
        if op.functions().iter().any(|function| function.body.len() > MAX_SHARED_OPS) {
            return checked(Kind::new(op.clone(), operands)).into();
        }
        checked(context::with(|context| context.kinds.of_op(op, operands).cloned()))
    }
}

#[track_caller]
pub fn scalar(bits: u64, ty: &Type) -> Handle {
    let site = Location::caller();
    let pushed = context::with(|Context { kinds, recorder, .. }| {
        let kind = kinds.of_op(&Op::Scalar(0, ty.clone()), empty())?;
        Ok(recorder.push(kind, empty(), Some(bits), 0, site))
    });
    swept(checked(pushed)).0
}

/// The separate results of an op that may be a tuple, and then the listed ones. The operands are known to suit the kind.
#[track_caller]
pub fn record_results<'a>(
    kind: &Arc<Kind>,
    operands: impl Iterator<Item = &'a Handle> + Clone,
) -> (Vec<Handle>, Option<List>) {
    let is_tuple = kind.has_parts();
    if !is_tuple && kind.op.is_tuple() && kind.op.result_type(0).is_none() {
        return (Vec::new(), None);
    }
    let site = Location::caller();
    let pushed = context::with(|context| context.recorder.push(kind, operands, None, 0, site));
    if !is_tuple {
        return (vec![swept(pushed).0], None);
    }
    let parts = parts_of(&pushed.handle);
    drop(swept(pushed));
    parts
}

#[track_caller]
pub fn collective(exchange: Exchange, operand: &Handle, request: &Arc<Request>) -> Handle {
    refuse_outside_its_body(operand);
    let op = Op::Collective(Collective { exchange, ranks: request.ranks.clone() });
    let (mut kind, site) = (checked(Kind::new(op, once(operand.kind()))), Location::caller());
    context::with(|Context { recorder, collectives, .. }| {
        let earlier = recorder.frame.as_ref().map(|frame| frame.collectives.len() as u64);
        kind.number = Some(earlier.unwrap_or_else(|| collectives.next_number(request)));
        kind.request = Some(request.clone());
        // A sweep could evaluate the node before it is queued, so that is left to the next op.
        let Pushed { handle, .. } = recorder.push(&kind.into(), once(operand), None, 0, site);
        match &mut recorder.frame {
            Some(frame) => frame.collectives.push(handle.clone()),
            None => collectives.push(handle.clone()),
        }
        handle
    })
}

#[track_caller]
pub fn host(literal: Literal) -> Handle {
    data(input_kind(literal.ty().clone()), Stored::Host(Arc::new(literal)))
}

#[track_caller]
pub fn deferred(ty: Type, produce: Arc<Producer>) -> Handle {
    data(input_kind(ty), Stored::Deferred(produce))
}

#[track_caller]
pub fn filled(bits: u64, ty: Type) -> Handle {
    data(input_kind(ty), Stored::Filled(bits))
}

/// Whatever reads or uses it gets the error.
#[track_caller]
pub fn failed(error: Error, ty: Type) -> Handle {
    data(input_kind(ty), Stored::Failed(error.into()))
}

/// The value of an array that is not pending. It goes through the host when it is needed, so no device gets more than its shard.
#[track_caller]
pub fn placed(source: &Handle, sharding: Option<Arc<Sharding>>) -> Handle {
    let mut kind = checked(Kind::new(Op::Input(0, source.kind().ty.clone()), empty()));
    kind.sharding = sharding;
    let source = source.clone();
    let produce = move |_: &Type| stored::to_host(&source).map(Arc::unwrap_or_clone);
    data(kind.into(), Stored::Deferred(Arc::new(produce)))
}

/// Stands for a tensor in the body of a function. Having no value, it keeps whatever depends on it from being evaluated.
#[track_caller]
pub fn placeholder(ty: Type, what: &str) -> Handle {
    let error = Error::Read(format!("{what} has no value"));
    let (kind, site) = (input_kind(ty), Location::caller());
    context::with(|Context { recorder, .. }| {
        recorder.clock += 1;
        recorder.push_data(
            &kind,
            Stored::Deferred(Arc::new(move |_| Err(error.clone()))),
            recorder.clock,
            site,
        )
    })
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
fn input_kind(ty: Type) -> Arc<Kind> {
    Kind::shared(&Op::Input(0, ty), empty())
}

#[track_caller]
fn data(kind: Arc<Kind>, stored: Stored) -> Handle {
    let site = Location::caller();
    context::with(|Context { recorder, .. }| {
        recorder.push_data(&kind, stored, recorder.frame.is_some().into(), site)
    })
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
#[inline(always)]
fn swept(Pushed { handle, extras, site, has_strayed, is_sweep_due }: Pushed) -> (Handle, ExtraHandles) {
    if has_strayed {
        frame::refuse_stray_tensor();
    }
    if is_sweep_due {
        step::sweep(site);
    }
    (handle, extras)
}
