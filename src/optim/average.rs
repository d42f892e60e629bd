//! An average of a model's weights over its training.

use super::ledger::{Ledger, Relation};
use crate::module;
use crate::module::{Frozen, Module, Path, tensors_of};
use crate::tensor::lineage::Lineage;
use crate::tensor::{Arguments, LazyArguments, Macro, Tensor, lit};
use crate::trace;
use crate::types::DType;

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
        let _site = trace::attribute_to_caller();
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
        let _site = trace::attribute_to_caller();
        if !self.is_arranged_as(model) {
            self.rearrange(model);
        }
        let mut arguments = Arguments::default();
        arguments.push(&self.n_averaged);
        let mut latest = tensors_of(model).into_iter();
        self.module.0.visit_mut(&mut Path::default(), &mut |path, average| {
            let latest = latest.next().expect("there are as many");
            if path.trains(average) {
                arguments.push(average);
                arguments.push(&latest.detach());
            } else {
                *average = latest;
            }
        });
        let mut own_counts = Vec::new();
        for Place { own_count, .. } in self.places.entries_mut().iter_mut().map(|entry| &mut entry.value) {
            *own_count = own_count.map(|count| count + 1);
            own_counts.push(own_count.filter(|_| self.decay.is_none()));
        }

        // A count of its own is one more number at every update.
        let key = own_counts.iter().all(Option::is_none).then_some(("average", self.decay.is_some()));
        let share = |index: usize| {
            Tensor::run_time_scalar(1.0 - self.decay.unwrap_or(0.0), [DType::F32, DType::F64][index])
        };
        let (count, averages) =
            Macro::call(key, arguments, LazyArguments { count: 2, make: &share }, 1, |x| {
                let [earlier, pairs @ .., narrow_share, wide_share] = x else {
                    unreachable!("they were pushed")
                };
                let is_first = earlier.eq(lit(0));
                let count = earlier + lit(1);
                let blend = |([average, latest], own_count): (&[Tensor; 2], &Option<u64>)| {
                    let latest = latest.widened().cast(average.dtype());
                    let difference = &latest - average;
                    let change = match (self.decay, own_count) {
                        (Some(_), _) if average.dtype() == DType::F64 => difference * wide_share,
                        (Some(_), _) => difference * narrow_share,
                        (None, Some(own_count)) => difference / *own_count as f64,
                        (None, None) => difference / &count,
                    };
                    is_first.if_else(latest, average + change)
                };
                std::iter::once(count.clone())
                    .chain(pairs.as_chunks().0.iter().zip(&own_counts).map(blend))
                    .collect()
            });
        let before = trace::checks_nan().then(|| tensors_of(self));
        *self.n_averaged = count[0].clone();
        let mut averages = averages.into_vec().into_iter();
        self.module.0.visit_mut(&mut Path::default(), &mut |path, average| {
            if path.trains(average) {
                *average = averages.next().expect("each parameter has one");
                average.lineage = Lineage::MIXED;
            }
        });
        if let Some(before) = before {
            let after = tensors_of(self);
            let (new, old): (Vec<_>, Vec<_>) =
                after.iter().zip(&before).filter(|(new, old)| !new.is(old)).unzip();
            trace::note_update(new.into_iter().map(Tensor::handle), old.into_iter().map(Tensor::handle));
        }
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
