//! Ops with their types. A model records the same few hundred at every step, so each thread checks and stores each once,
//! and a node only points to it. That keeps nodes small, and lets a step be hashed from numbers alone.

use std::any::{Any, TypeId};
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use indexmap::{Equivalent, IndexMap};
use parking_lot::Mutex;
use rustc_hash::{FxBuildHasher, FxHashMap};
use smallvec::SmallVec;

use crate::distributed::Request;
use crate::ir::{Digest, Fingerprint, Function, Op, PerNode, infer};
use crate::types::{Sharding, Site, Type};

/// A table first drops the kinds that no node uses at this size, and after that whenever it has doubled.
const FIRST_EVICTION: usize = 1 << 12;

type Derived = (Vec<bool>, Arc<dyn Any + Send + Sync>);

/// An op with the type of its result. `Input` and `Scalar` ops are all numbered 0.
pub struct Kind {
    pub op: Op,
    pub ty: Type,
    /// For a tuple, a kind for each of its arrays, of which only the type and the sharding count.
    pub results: Vec<Arc<Kind>>,
    /// The results from this one on are handed out as one [list](super::List).
    pub first_listed: usize,
    /// Stands for the types of those.
    pub listed_types: Fingerprint,
    /// For a macro in a dry run, the line that each node of its body is charged to.
    pub sites: PerNode<Site>,
    /// For a collective, what the user asked for.
    pub request: Option<Arc<Request>>,
    /// For a collective, how many its group, or the function that it is in, had recorded before it.
    pub number: Option<u64>,
    /// How the value is to be spread, if that is known before it is computed.
    pub sharding: Option<Arc<Sharding>>,
    pub(super) has_checks: bool,
    /// Covers the op and the types of its operands.
    pub key: Fingerprint,
    /// Covers the type alone.
    pub type_key: Fingerprint,
    derived: Mutex<Vec<Derived>>,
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
            sites: PerNode::new(),
            request: None,
            number: None,
            key: type_key,
            type_key,
            derived: Mutex::default(),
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
fn types_key<'a>(operands: impl Operands<'a>) -> u128 {
    match operands.len() {
        len @ ..16 => operands.fold(len as u128, |key, operand| key.rotate_left(1) ^ operand.type_key.0),
        _ => Kind::key_of_types(operands).0,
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
