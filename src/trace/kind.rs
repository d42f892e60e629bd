//! Ops with their types. A model records the same few hundred at every step, so each thread checks and stores each once,
//! and a node only points to it. That keeps nodes small, and lets a step be hashed from numbers alone.

use std::any::{Any, TypeId};
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use indexmap::{Equivalent, IndexMap};
use parking_lot::Mutex;
use rustc_hash::FxBuildHasher;
use smallvec::SmallVec;

use crate::distributed::Request;
use crate::ir::{Fingerprint, Op, infer};
use crate::types::{Sharding, Type};

/// A table first drops the kinds that no node uses at this size, and after that whenever it has doubled.
const FIRST_EVICTION: usize = 1 << 12;

type Derived = (Vec<bool>, Arc<dyn Any + Send + Sync>);

/// An op with the type of its result. `Input` and `Scalar` ops are all numbered 0.
pub struct Kind {
    pub op: Op,
    pub ty: Type,
    /// For a tuple, the kind that reads each of its arrays.
    pub results: Vec<Arc<Kind>>,
    /// For a collective, what the user asked for.
    pub request: Option<Arc<Request>>,
    /// For a collective, how many its group, or the function that it is in, had recorded before it.
    pub number: Option<u64>,
    /// How the value is to be spread, if that is known before it is computed.
    pub sharding: Option<Arc<Sharding>>,
    pub(super) has_checks: bool,
    pub(super) key: Fingerprint,
    /// Covers the type alone, and is no kind's key.
    pub type_key: Fingerprint,
    derived: Mutex<Vec<Derived>>,
}

impl Kind {
    /// Fails as [`infer`] does.
    #[cold]
    pub fn new<'a>(op: Op, operands: impl Iterator<Item = &'a Kind>) -> Result<Kind, String> {
        let ty = infer(&op, &operands.map(|operand| &operand.ty).collect::<SmallVec<[_; 4]>>())?;
        Ok(Kind::of_type(op, ty))
    }

    fn of_type(op: Op, ty: Type) -> Kind {
        let [key, type_key] = [Some(&op), None].map(|op| Fingerprint::of(&(op, &ty)));
        let result = |number| {
            let kind = op.result_type(number).map(|ty| Kind::of_type(Op::Result(number, ty.clone()), ty))?;
            Some(Kind { sharding: op.sharding(number).cloned(), ..kind }.into())
        };
        let results = (0..).map_while(result).collect();
        let sharding = if op.is_tuple() { None } else { op.sharding(0).cloned() };
        Kind {
            has_checks: op.has_checks(),
            op,
            ty,
            results,
            request: None,
            number: None,
            sharding,
            key,
            type_key,
            derived: Mutex::default(),
        }
    }

    /// The op, in a graph that has `first` run-time scalars before it.
    pub(super) fn op_with_scalars_from(&self, first: usize) -> Op {
        match self.op {
            Op::Scalar(..) => Op::Scalar(first, self.ty.clone()),
            _ => self.op.clone(),
        }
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

pub trait Operands<'a>: ExactSizeIterator<Item = &'a Kind> + Clone {}
impl<'a, I: ExactSizeIterator<Item = &'a Kind> + Clone> Operands<'a> for I {}

/// Stands for the types of some operands. Keys are random, so rotating them apart mixes a few well enough.
#[inline]
fn types_key<'a>(operands: impl Operands<'a>) -> u128 {
    match operands.len() {
        len @ ..16 => operands.fold(len as u128, |key, operand| key.rotate_left(1) ^ operand.type_key.0),
        _ => Fingerprint::of(&operands.map(|operand| operand.type_key).collect::<Vec<_>>()).0,
    }
}

/// An op with its operands' types. It is looked up with the op borrowed.
#[derive(PartialEq, Eq, Hash)]
struct Use<O>(O, u128);

impl Equivalent<Use<Op>> for Use<&Op> {
    #[inline]
    fn equivalent(&self, key: &Use<Op>) -> bool {
        self.1 == key.1 && *self.0 == key.0
    }
}

/// All that decides what a composite's closure records: its type, its setting and its operands' types.
#[derive(PartialEq, Eq, Hash)]
pub struct Signature(TypeId, Setting, u128);

/// The very bytes that a small value writes to a hasher, and their number.
#[derive(Default, PartialEq, Eq, Hash)]
struct Setting([u64; 3], usize);

impl Hasher for Setting {
    #[inline]
    fn write(&mut self, bytes: &[u8]) {
        let free = bytemuck::bytes_of_mut(&mut self.0).get_mut(self.1..self.1 + bytes.len());
        free.expect("a composite's settings hash at most 24 bytes").copy_from_slice(bytes);
        self.1 += bytes.len();
    }

    fn finish(&self) -> u64 {
        self.0[0]
    }
}

impl Signature {
    #[inline]
    pub fn new<'a>(closure: TypeId, setting: impl Hash, operands: impl Operands<'a>) -> Signature {
        let mut bytes = Setting::default();
        setting.hash(&mut bytes);
        Signature(closure, bytes, types_key(operands))
    }
}

#[derive(Default)]
pub struct Kinds {
    ops: IndexMap<Use<Op>, Arc<Kind>, FxBuildHasher>,
    composites: IndexMap<Signature, Arc<Kind>, FxBuildHasher>,
    /// How many the last eviction left.
    kept: usize,
}

impl Kinds {
    /// Fails as [`infer`] does.
    #[inline]
    pub fn of_op<'a>(&mut self, op: &Op, operands: impl Operands<'a>) -> Result<&Arc<Kind>, String> {
        let types = types_key(operands.clone());
        if let Some(index) = self.ops.get_index_of(&Use(op, types)) {
            return Ok(&self.ops[index]);
        }
        let kind = Kind::new(op.clone(), operands)?;
        self.evict();
        Ok(self.ops.entry(Use(op.clone(), types)).or_insert(kind.into()))
    }

    #[inline]
    pub fn of_composite(&self, signature: &Signature) -> Option<Arc<Kind>> {
        self.composites.get(signature).cloned()
    }

    pub fn add_composite(&mut self, signature: Signature, kind: Kind) -> Arc<Kind> {
        self.evict();
        self.composites.entry(signature).or_insert(kind.into()).clone()
    }

    fn evict(&mut self) {
        if self.ops.len() + self.composites.len() >= FIRST_EVICTION.max(2 * self.kept) {
            self.ops.retain(|_, kind| Arc::strong_count(kind) > 1);
            self.composites.retain(|_, kind| Arc::strong_count(kind) > 1);
            self.kept = self.ops.len() + self.composites.len();
        }
    }
}
