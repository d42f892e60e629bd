//! Ops with their types. A model records the same few hundred at every step, so each thread checks and stores each once,
//! and a node only points to it. That keeps nodes small, and lets a step be hashed from numbers alone.

use std::any::Any;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;

use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use crate::distributed::Request;
use crate::ir::{Digest, Fingerprint, Function, Op, infer};
use crate::types::{Sharding, Type};

/// No layer gives more.
const MAX_LAYER_RESULTS: usize = 4;

type Derived = (Vec<bool>, Arc<dyn Any + Send + Sync>);

/// An op with the type of its result. `Input` and `Scalar` ops are all numbered 0.
pub struct Kind {
    pub op: Op,
    pub ty: Type,
    /// For a tuple, a kind for each of its arrays, of which only the type and the sharding count. A macro with one result has
    /// none: it is a tuple only in the IR, and `ty` is that of its result.
    pub results: Vec<Arc<Kind>>,
    /// The results from this one on are handed out as one [list](super::List).
    pub first_listed: usize,
    /// Stands for the types of those.
    pub listed_types: Fingerprint,

    /// For a collective, what the user asked for.
    pub request: Option<Arc<Request>>,
    /// For a collective, how many its group, or the function that it is in, had recorded before it.
    pub number: Option<u64>,
    /// How the value is to be spread, if that is known before it is computed.
    pub sharding: Option<Arc<Sharding>>,
    /// For a layer or an update, it stands for the types of the weights.
    pub weights: Option<Fingerprint>,
    /// For a macro.
    pub is_backward_pass: bool,
    /// The kind that its one node was recorded with, if that has been given other work since.
    pub(super) replaced: Option<Arc<Kind>>,
    pub(super) has_checks: bool,
    /// Covers the op and the types of its operands.
    pub key: Fingerprint,
    /// Covers the type alone.
    pub type_key: Fingerprint,
    derived: Mutex<Vec<Derived>>,
    /// The address of the first log that had a node of this kind, or 0.
    pub(super) home: AtomicUsize,
    /// How many it has now. Its lock guards this, so no access is an atomic update.
    pub(super) uses_at_home: AtomicUsize,
}

impl Kind {
    /// Fails as [`infer`] does.
    #[cold]
    pub fn new<'a>(op: Op, operands: impl Iterator<Item = &'a Kind>) -> Result<Kind, String> {
        let operands = SmallVec::<[&Kind; 4]>::from_iter(operands);
        let ty = infer(&op, &operands.iter().map(|operand| &operand.ty).collect::<SmallVec<[_; 4]>>())?;
        let key = Fingerprint::of(&(&op, types_key(operands.iter().copied())));
        let results = result_kinds(&op, usize::MAX);
        Ok(Kind { key, first_listed: results.len(), results, ..Kind::of_type(op, ty) })
    }

    /// A call of a [macro](Function::MACRO) that hands out its first `separate` results one by one, and the next `listed` as a list.
    pub fn of_macro(function: Arc<Function>, separate: usize, listed: usize) -> Kind {
        let op = Op::Call(function);
        if (separate, listed) == (1, 0) {
            // A node with one array is the cheapest.
            let ty = op.result_type(0).expect("it has a result");
            let (key, sharding) = (Fingerprint::of(&(&op, 1usize)), op.sharding(0).cloned());
            return Kind { key, sharding, ..Kind::of_type(op, ty) };
        }
        let results = result_kinds(&op, separate + listed);
        Kind {
            key: Fingerprint::of(&(&op, results.len())),
            listed_types: Kind::key_of_types(results[separate..].iter().map(Arc::as_ref)),
            first_listed: separate,
            results,
            ..Kind::of_type(op, Type::tuple())
        }
    }

    fn of_type(op: Op, ty: Type) -> Kind {
        let type_key = Fingerprint::of(&ty);
        Kind {
            has_checks: op.has_checks(),
            sharding: if op.is_tuple() { None } else { op.sharding(0).cloned() },
            op,
            ty,
            results: Vec::new(),
            first_listed: 0,
            listed_types: Fingerprint(0),

            request: None,
            number: None,
            weights: None,
            is_backward_pass: false,
            replaced: None,
            key: type_key,
            type_key,
            derived: Mutex::default(),
            home: AtomicUsize::new(0),
            uses_at_home: AtomicUsize::new(0),
        }
    }

    /// Stands for the types of any number of arrays.
    pub fn key_of_types<'a>(kinds: impl Iterator<Item = &'a Kind>) -> Fingerprint {
        let mut digest = Digest::default();
        kinds.for_each(|kind| digest.add(kind.type_key));
        digest.fingerprint()
    }

    /// The op, in a graph that has `first` run-time scalars before it.
    pub(super) fn op_with_scalars_from(&self, first: usize) -> Op {
        match self.op {
            Op::Scalar(..) => Op::Scalar(first, self.ty.clone()),
            _ => self.op.clone(),
        }
    }

    /// Whether its nodes are tuples.
    #[inline]
    pub fn has_parts(&self) -> bool {
        !self.results.is_empty()
    }

    /// Whether it is a macro over many parameters, such as an update.
    pub fn is_bulk(&self) -> bool {
        self.op.as_macro().is_some() && self.results.len() > MAX_LAYER_RESULTS
    }

    /// Whether it involves other devices.
    pub fn is_spread(&self) -> bool {
        self.op.is_collective()
            || matches!(self.op, Op::Shard(_))
            || self.op.functions().iter().any(|it| it.has_meshes())
    }

    pub fn has_type_of(&self, other: &Kind) -> bool {
        self.type_key == other.type_key
    }

    /// What `derive` gave for this choice of operands the first time. It is freed with the kind.
    pub fn derived<T: Any + Send + Sync>(&self, chosen: &[bool], derive: impl FnOnce() -> T) -> Arc<T> {
        let find = |(key, it): &Derived| (key == chosen).then(|| it.clone().downcast().ok())?;
        let known = self.derived.lock().iter().find_map(find);
        known.unwrap_or_else(|| {
            let new = Arc::new(derive());
            self.derived.lock().push((chosen.to_vec(), new.clone()));
            new
        })
    }
}

/// For the first `count` results of a tuple. Those that are alike share one, so that thousands of parameters read few cache lines.
fn result_kinds(op: &Op, count: usize) -> Vec<Arc<Kind>> {
    let mut shared = FxHashMap::default();
    let kind = |number| {
        let (ty, sharding) = (op.result_type(number)?, op.sharding(number).cloned());
        let new = |(ty, sharding): &(Type, Option<Arc<Sharding>>)| {
            Arc::new(Kind {
                sharding: sharding.clone(),
                ..Kind::of_type(Op::Result(0, ty.clone()), ty.clone())
            })
        };
        Some(shared.entry((ty, sharding)).or_insert_with_key(new).clone())
    };
    (0..count).map_while(kind).collect()
}

pub trait Operands<'a>: ExactSizeIterator<Item = &'a Kind> + Clone {}
impl<'a, I: ExactSizeIterator<Item = &'a Kind> + Clone> Operands<'a> for I {}

/// Stands for the types of some operands. Keys are random, so rotating them apart mixes a few well enough.
#[inline]
pub(super) fn types_key<'a>(operands: impl Operands<'a>) -> u128 {
    match operands.len() {
        len @ ..16 => operands.fold(len as u128, |key, operand| key.rotate_left(1) ^ operand.type_key.0),
        _ => Kind::key_of_types(operands).0,
    }
}
