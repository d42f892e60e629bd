//! A model's gradients, by parameter name.

use std::fmt;
use std::ops::{AddAssign, Index};
use std::sync::Arc;

use compact_str::CompactString;
use rustc_hash::{FxHashMap, FxHashSet};

use super::closed_tape::Reached;
use super::parameters::{Owner, Owners, Parameters};
use crate::module::{Module, Path, Structure};
use crate::tensor::lineage::Identity;
use crate::tensor::{Arguments, LazyArguments, Macro, Tensor, TensorList, lit};
use crate::types::DType;

/// What [`value_and_grad`](crate::value_and_grad) returns and an optimizer consumes. A parameter that the loss
/// does not reach has no entry. Accumulate over batches with `+=`, starting from `Gradients::default()`. A sum of
/// half-precision gradients is `f32`, so that it does not stall. If members move meanwhile, each gradient still reaches its
/// own parameter. Those of a copy of the model, perturbed or not, go by name.
#[derive(Clone, Default)]
pub struct Gradients {
    owners: Arc<Owners>,
    tensors: TensorList,
}

/// The name that each of some parameters has now, with its identity.
type Places<'a> = [(&'a str, Option<*const Identity>)];

impl Gradients {
    /// `tensors` are for the parameters that were `reached`.
    pub(super) fn of(parameters: &Parameters, reached: &Reached, tensors: TensorList) -> Gradients {
        let owners = parameters.owners(reached);
        if owners.by_name.len() == reached.numbers.len() {
            return Gradients { owners, tensors };
        }
        let mut gradients = Gradients::with_unreached(owners.unreached.clone());
        for (&number, tensor) in reached.numbers.iter().zip(tensors.into_vec()) {
            let (name, owner) = parameters.list[number as usize].clone();
            gradients.insert(name, owner, tensor);
        }
        gradients
    }

    fn with_unreached(unreached: Vec<(CompactString, Owner)>) -> Gradients {
        Gradients { owners: Owners { unreached, ..Owners::default() }.into(), tensors: TensorList::default() }
    }

    /// It replaces any of that name.
    fn insert(&mut self, name: CompactString, owner: Owner, tensor: Tensor) {
        match Arc::make_mut(&mut self.owners).by_name.insert_full(name, owner) {
            (position, Some(_)) => self.tensors.to_mut()[position] = tensor,
            (_, None) => self.tensors.to_mut().push(tensor),
        }
    }

    /// Leaves only the list of unreached parameters.
    fn take_all(&mut self) -> impl Iterator<Item = (CompactString, Owner, Tensor)> + use<> {
        let by_name = std::mem::take(&mut Arc::make_mut(&mut self.owners).by_name);
        let tensors = std::mem::take(&mut self.tensors).into_vec();
        by_name.into_iter().zip(tensors).map(|((name, owner), tensor)| (name, owner, tensor))
    }

    /// The gradient of the parameter with this name.
    pub fn get(&self, name: &str) -> Option<&Tensor> {
        Some(&self.tensors.as_slice()[self.position_of(name)?])
    }

    /// Names and gradients, in the model's order.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&str, &Tensor)> {
        self.owners.by_name.keys().map(CompactString::as_str).zip(self.tensors.as_slice())
    }

    /// As [`iter`](Gradients::iter), to change them.
    pub fn iter_mut(&mut self) -> impl ExactSizeIterator<Item = (&str, &mut Tensor)> {
        self.owners.by_name.keys().map(CompactString::as_str).zip(self.tensors.to_mut())
    }

    /// Drops the gradients whose names fail `keep`, which freezes those parameters for this step. A dropped
    /// gradient is never computed.
    pub fn retain(&mut self, mut keep: impl FnMut(&str) -> bool) {
        let is_kept = Vec::from_iter(self.owners.by_name.keys().map(|name| keep(name)));
        for ((name, owner, tensor), is_kept) in self.take_all().zip(is_kept) {
            if is_kept {
                self.insert(name, owner, tensor);
            } else if owner.0.is_some() {
                Arc::make_mut(&mut self.owners).unreached.push((name, owner));
            }
        }
    }

    /// Multiplies every gradient by `factor`.
    #[track_caller]
    pub fn scale(&mut self, factor: f64) {
        (_, self.tensors) = self.map_with_number("scale", factor, 0, |gradients, factor| {
            let scaled = |gradient: &Tensor| {
                gradient.rounded_once(|it| it * &factor[usize::from(it.dtype() == DType::F64)])
            };
            gradients.iter().map(scaled).collect()
        });
    }

    /// Scales the gradients down, if need be, so that their joint Euclidean norm is at most `max_norm`. Returns
    /// the norm that they had. If the sum of their squares overflows, that is infinite and they become NaN.
    #[track_caller]
    pub fn clip_norm(&mut self, max_norm: f64) -> Tensor {
        let mut norm;
        (norm, self.tensors) = self.map_with_number("clip_norm", max_norm, 1, |gradients, max_norm| {
            let norm = gradients.iter().map(|it| it.widened().square().sum(..)).sum::<Tensor>().sqrt();
            let max_norm = &max_norm[usize::from(norm.dtype() == DType::F64)];
            // A factor of 0 would pass for a result, and scaling the elements first would take another pass over them.
            let factor = (max_norm / (&norm + lit(1e-6))).minimum(lit(1)).nan_unless(&norm.isfinite());
            let scaled = |gradient: &Tensor| gradient.rounded_once(|it| it * factor.cast(it.dtype()));
            std::iter::once(norm).chain(gradients.iter().map(scaled)).collect()
        });
        norm.remove(0)
    }

    /// One macro of the gradients, and of a number in `f32` and in `f64`. After `separate` other results it gives new gradients.
    #[track_caller]
    fn map_with_number(
        &self,
        name: &str,
        number: f64,
        separate: usize,
        body: impl FnOnce(&[Tensor], &[Tensor]) -> Vec<Tensor>,
    ) -> (Vec<Tensor>, TensorList) {
        let mut arguments = Arguments::default();
        arguments.extend(&self.tensors);
        let number = |index: usize| Tensor::run_time_scalar(number, [DType::F32, DType::F64][index]);
        Macro::call(Some(name), arguments, LazyArguments { count: 2, make: &number }, separate, |x| {
            let (gradients, numbers) = x.split_at(x.len() - 2);
            body(gradients, numbers)
        })
    }

    pub(crate) fn owners(&self) -> &Arc<Owners> {
        &self.owners
    }

    pub(crate) fn tensors(&self) -> &TensorList {
        &self.tensors
    }

    pub(crate) fn position_of(&self, name: &str) -> Option<usize> {
        self.owners.by_name.get_index_of(name)
    }

    /// Whether nothing says that the gradient at this position is another parameter's than this one's.
    pub(crate) fn may_be_of(&self, position: usize, parameter: &Tensor) -> bool {
        self.owners.by_name[position].identity().is_none_or(|it| Some(it) == parameter.lineage.identity())
    }

    /// Renames the gradients of parameters that have moved within `model`, and leaves out those of dropped ones.
    pub(crate) fn follow(&mut self, model: &(impl Module + ?Sized)) {
        let mut names = Vec::new();
        model.visit(&mut Path::default(), &mut |path, tensor| {
            let identity = tensor.lineage.identity().or(tensor.lineage.only_source());
            names.push((CompactString::new(path.name()), identity.filter(|_| path.trains(tensor))));
        });
        let places = Vec::from_iter(names.iter().map(|(name, identity)| (name.as_str(), *identity)));
        if self.rename(&places) {
            let places = FxHashMap::from_iter(places);
            for (name, owner, tensor) in self.take_all() {
                if places.contains_key(name.as_str()) || !owner.has_been_dropped() {
                    self.insert(name, owner, tensor);
                }
            }
        }
    }

    /// Gives each gradient its parameter's name among `places`, and returns whether any was found. A gradient whose
    /// parameter is not there may be of a copy of the model, so it keeps its name unless another parameter has moved to that.
    fn rename(&mut self, places: &Places) -> bool {
        let owner_at = FxHashMap::from_iter(places.iter().copied());
        let name_of = FxHashMap::from_iter(places.iter().filter_map(|&(name, owner)| Some((owner?, name))));
        let is_unmoved = |name: &str, owner: Option<_>| owner.is_some() && owner_at.get(name) == Some(&owner);
        let Owners { by_name, unreached } = &*self.owners;
        let is_settled = |name: &str| by_name.get(name).is_some_and(|it| is_unmoved(name, it.identity()));
        let new_name = |name: &CompactString, owner: Option<_>| match is_unmoved(name, owner) {
            true => Some(name.clone()),
            false => name_of.get(&owner?).filter(|name| !is_settled(name)).map(CompactString::new),
        };
        let new_names = Vec::from_iter(by_name.iter().map(|(name, it)| new_name(name, it.identity())));
        let moved =
            unreached.iter().filter_map(|(name, it)| new_name(name, it.identity()).filter(|new| new != name));
        let claimed = FxHashSet::from_iter(new_names.iter().flatten().cloned().chain(moved));
        if claimed.is_empty() {
            return false;
        }
        for ((old, owner, tensor), new) in self.take_all().zip(&new_names) {
            let is_displaced = new.is_none() && claimed.contains(&old);
            let mut name = new.clone().unwrap_or(old);
            // It waits for its parameter under a name that no tensor has.
            if is_displaced {
                name.push('\'');
            }
            while self.owners.by_name.contains_key(&name) {
                name.push('\'');
            }
            self.insert(name, owner, tensor);
        }
        true
    }
}

/// So that gradients can go wherever a model's tensors can: into a collective, or a file.
impl Module for Gradients {
    fn visit(&self, path: &mut Path, visitor: &mut dyn FnMut(&Path, &Tensor)) {
        self.iter().for_each(|(name, gradient)| path.enter(name, |path| visitor(path, gradient)));
    }

    fn visit_mut(&mut self, path: &mut Path, visitor: &mut dyn FnMut(&Path, &mut Tensor)) {
        self.iter_mut().for_each(|(name, gradient)| path.enter(name, |path| visitor(path, gradient)));
    }

    fn set_training(&mut self, _: bool) {}

    fn describe(&self, structure: &mut Structure) {
        structure.note(self.owners.by_name.len());
        for (name, gradient) in self.iter() {
            structure.note(name);
            gradient.describe(structure);
        }
    }
}

impl FromIterator<(String, Tensor)> for Gradients {
    fn from_iter<I: IntoIterator<Item = (String, Tensor)>>(named: I) -> Gradients {
        let mut gradients = Gradients::default();
        for (name, tensor) in named {
            gradients.insert(name.into(), Owner(None), tensor);
        }
        gradients
    }
}

impl fmt::Debug for Gradients {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_map().entries(self.iter()).finish()
    }
}

impl Index<&str> for Gradients {
    type Output = Tensor;

    #[track_caller]
    fn index(&self, name: &str) -> &Tensor {
        match self.get(name) {
            Some(gradient) => gradient,
            None => panic!("there is no gradient for {name:?}"),
        }
    }
}

impl AddAssign for Gradients {
    #[track_caller]
    fn add_assign(&mut self, mut other: Gradients) {
        if self.owners.by_name.is_empty() {
            *self = other;
        } else if self.owners.are(&other.owners) {
            let mut arguments = Arguments::default();
            arguments.extend(&self.tensors);
            arguments.extend(&other.tensors);
            let count = self.owners.by_name.len();
            (_, self.tensors) = Macro::call(Some("accumulate"), arguments, LazyArguments::NONE, 0, |x| {
                let (sums, terms) = x.split_at(count);
                sums.iter().zip(terms).map(|(sum, term)| sum.widened() + term.widened()).collect()
            });
        } else {
            self.align_with(&other.owners);
            for (name, mut owner, mut tensor) in other.take_all() {
                if let Some(position) = self.position_of(&name) {
                    tensor = self.tensors.as_slice()[position].widened() + tensor.widened();
                    owner.0 = owner.0.or_else(|| self.owners.by_name[position].0.clone());
                }
                self.insert(name, owner, tensor);
            }
        }
    }
}

impl Gradients {
    /// Takes the names that the parameters have among later gradients.
    fn align_with(&mut self, later: &Owners) {
        if !later.by_name.iter().all(|(name, owner)| self.owners.by_name.get(name) == Some(owner)) {
            let unreached = later.unreached.iter().map(|(name, owner)| (name, owner));
            let places =
                unreached.chain(&later.by_name).map(|(name, owner)| (name.as_str(), owner.identity()));
            self.rename(&Vec::from_iter(places));
        }
        Arc::make_mut(&mut self.owners).unreached.clone_from(&later.unreached);
    }
}
