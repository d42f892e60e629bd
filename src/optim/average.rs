//! An average of a model's weights over its training.

use super::ledger::{Ledger, Relation};
use crate::module;
use crate::module::{Frozen, Module, Path, tensors_of};
use crate::tensor::lineage::Lineage;
use crate::tensor::{Tensor, lit};

module! {
    /// A copy of a model whose parameters are the average of those that it has been shown: PyTorch's `AveragedModel`. They are kept
    /// in at least `f32`, and its other tensors are the latest. To resume it, save it in a tuple with the model.
    #[derive(Clone, Debug)]
    pub struct Average<M> {
        /// The averaged model.
        pub module: Frozen<M>,
        n_averaged: Frozen<Tensor>,
        decay: Option<f64>,
        places: Ledger<Place>,
    }
}

/// Where a parameter's average is.
#[derive(Clone, Debug, Default)]
struct Place {
    /// Among all tensors of the module.
    position: usize,
    /// How many values are in it, if the parameter came after the first update.
    own_count: Option<u64>,
}

/// A value of a parameter as an average holds it. It is not that parameter, but may take the place of one.
fn held(parameter: &Tensor) -> Tensor {
    let mut average = parameter.detach().widened();
    average.lineage = Lineage::MIXED;
    average
}

impl<M: Module + Clone> Average<M> {
    /// Each update counts the same, as in stochastic weight averaging.
    #[track_caller]
    pub fn equal(model: &M) -> Average<M> {
        let _site = crate::trace::attribute_to_caller();
        let (module, places) = Average::arranged(model, |_, parameter| (held(parameter), None));
        Average { module: Frozen(module), n_averaged: Frozen(Tensor::new(0i64)), decay: None, places }
    }

    /// Each update after the first keeps `decay` of the average.
    #[track_caller]
    pub fn exponential(model: &M, decay: f64) -> Average<M> {
        assert!((0.0..=1.0).contains(&decay), "Average: the decay must be from 0 to 1, got {decay}");
        Average { decay: Some(decay), ..Average::equal(model) }
    }

    /// Adds the model as it is now. If its members have moved, come or gone, `module` becomes a new clone of it, in which each
    /// parameter has its own average so far.
    #[track_caller]
    pub fn update(&mut self, model: &M) {
        let _site = crate::trace::attribute_to_caller();
        if !self.is_arranged_as(model) {
            self.rearrange(model);
        }
        let is_first = self.n_averaged.eq(lit(0));
        let count = &*self.n_averaged + lit(1);
        let mut latest = tensors_of(model).into_iter();
        let mut places = self.places.entries_mut().iter_mut();
        self.module.0.visit_mut(&mut Path::default(), &mut |path, average| {
            let latest = latest.next().expect("there are as many");
            if !path.trains(average) {
                return *average = latest;
            }
            let own_count = &mut places.next().expect("each parameter has one").value.own_count;
            *own_count = own_count.map(|count| count + 1);
            let latest = held(&latest).cast(average.dtype());
            let difference = &latest - &*average;
            let change = match (self.decay, *own_count) {
                (Some(decay), _) => difference * (1.0 - decay),
                (None, Some(own_count)) => difference / own_count as f64,
                (None, None) => difference / &count,
            };
            *average = is_first.if_else(latest, &*average + change);
        });
        *self.n_averaged = count;
    }

    /// Whether the model has the tensors that it had, in the same places.
    fn is_arranged_as(&self, model: &M) -> bool {
        let mut own = tensors_of(&self.module).into_iter();
        let mut places = self.places.entries().iter();
        let mut is_same = true;
        model.visit(&mut Path::default(), &mut |path, tensor| {
            is_same &= own.next().is_some_and(|own| own.shape() == tensor.shape());
            if path.trains(tensor) {
                is_same &= places.next().is_some_and(|it| it.name == path.name() && it.is_owned_by(tensor));
            }
        });
        is_same && own.next().is_none() && places.next().is_none()
    }

    fn rearrange(&mut self, model: &M) {
        let averages = tensors_of(&self.module);
        let fits = |place: &Place, parameter: &Tensor| {
            averages.get(place.position).is_some_and(|average| average.shape() == parameter.shape())
        };
        let mut matches = self.places.locate(model, Path::trains, fits);
        if matches.iter().flatten().all(|found| found.relation == Relation::Successor) {
            // This is another model altogether, as when several runs are averaged.
            self.places.forget_owners();
            matches = self.places.locate(model, Path::trains, fits);
        }
        let (module, places) = Average::arranged(model, |position, parameter| {
            match matches[position].map(|found| &self.places.entries()[found.entry].value) {
                Some(place) if fits(place, parameter) => (averages[place.position].clone(), place.own_count),
                _ => (held(parameter), Some(0)),
            }
        });
        // If only identities have changed, the module keeps its settings, such as its training mode.
        let name = |(name, tensor): (String, Tensor)| (name, tensor.ty().shape.clone());
        let has_moved = matches.iter().enumerate().any(|(position, found)| {
            found.is_some_and(|found| self.places.entries()[found.entry].value.position != position)
        });
        let has_new_member = places.entries().iter().any(|place| place.value.own_count == Some(0));
        let names = |module: &M| module.named_tensors().into_iter().map(name);
        if has_moved || has_new_member || names(&module).ne(names(&self.module)) {
            self.module.0 = module;
        }
        self.places = places;
    }

    /// A clone of the model with the average and the count that `find` gives for each parameter, which is told its position.
    fn arranged(model: &M, find: impl Fn(usize, &Tensor) -> (Tensor, Option<u64>)) -> (M, Ledger<Place>) {
        let mut module = model.clone();
        let mut places = Ledger::default();
        let mut position = 0;
        module.visit_mut(&mut Path::default(), &mut |path, tensor| {
            if path.trains(tensor) {
                let (average, own_count) = find(position, tensor);
                places.push(path.name(), &tensor.lineage, Place { position, own_count });
                *tensor = average;
            }
            position += 1;
        });
        (module, places)
    }
}
