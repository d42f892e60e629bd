//! What a model's layers take and give, by name. A layer is known by its weight, so no `forward` need be edited.

use std::any::Any;
use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use indexmap::IndexMap;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use crate::module::{Module, Path};
use crate::tensor::{Effect, Tensor};
use crate::trace::context;
use crate::trace::{self, PartId};

/// How many probes all threads have. Every layer asks.
static PROBES: AtomicUsize = AtomicUsize::new(0);

/// Collects the activations of a model's layers on this thread, with their gradients, until it is [finished](Probe::finish).
///
/// ```
/// # use markstep::{nn::{Probe, TransformerEncoderLayer}, prelude::*};
/// let mut model = vec![TransformerEncoderLayer::new(8, 2, 16)];
/// let x = Tensor::randn([1, 5, 8]);
/// let probe = Probe::attach(&model);
/// _ = value_and_grad(&mut model, |model| model[0].forward(&x, &Attention::new()).square().sum(..));
/// let seen = probe.finish();
/// assert_eq!(seen["0.linear1"].shape(), [1, 5, 16]);
/// assert_eq!(seen["0.self_attn.attention_weights"].shape(), [1, 2, 5, 5]);
/// assert_eq!(seen.gradient("0.linear1").unwrap().shape(), [1, 5, 16]);
/// ```
///
/// | Name | Is |
/// |---|---|
/// | that of a layer with weights, such as `blocks.0.norm` | its result |
/// | `blocks.0.norm.input` | what it was given |
/// | `blocks.0.attention_weights` | the weights of an [`Attention`](super::Attention) before dropout, under the module whose layer ran last |
///
/// It knows the weights that the model has when it is attached, so attach it again after an optimizer's step.
#[must_use = "it collects nothing once it is dropped"]
pub struct Probe(Rc<Observer>);

/// What a [`Probe`] has collected. They are pending like any tensors, so only those that are read or kept are computed.
#[derive(Clone, Debug, Default)]
pub struct Activations(IndexMap<String, Vec<Activation>>);

#[derive(Clone, Debug)]
struct Activation {
    value: Tensor,
    gradient: Option<Tensor>,
}

struct Observer {
    /// The layers that have each weight, with where in memory they have it. Tied weights have several.
    layers: FxHashMap<PartId, Vec<(usize, String)>>,
    /// These keep those ids from being used again.
    weights: Vec<Tensor>,
    /// The module that holds the layer which ran last.
    module: RefCell<String>,
    seen: Arc<Mutex<Activations>>,
}

impl Probe {
    /// Starts to collect those of `model`, and of its clones.
    pub fn attach(model: &(impl Module + ?Sized)) -> Probe {
        let mut observer = Observer {
            layers: FxHashMap::default(),
            weights: Vec::new(),
            module: RefCell::default(),
            seen: Arc::default(),
        };
        model.visit(&mut Path::default(), &mut |path, weight| {
            let layer = (std::ptr::from_ref(weight).addr(), parent(path.name()).to_owned());
            observer.layers.entry(weight.handle().id()).or_default().push(layer);
            observer.weights.push(weight.clone());
        });
        let observer = Rc::new(observer);
        context::with(|context| context.observers.push(observer.clone()));
        PROBES.fetch_add(1, Relaxed);
        Probe(observer)
    }

    /// Stops collecting. Gradients are those of the backward passes so far.
    pub fn finish(self) -> Activations {
        std::mem::take(&mut self.0.seen.lock())
    }
}

impl Drop for Probe {
    fn drop(&mut self) {
        let own: Rc<dyn Any> = self.0.clone();
        context::with(|context| context.observers.retain(|other| !Rc::ptr_eq(other, &own)));
        PROBES.fetch_sub(1, Relaxed);
    }
}

impl Activations {
    /// That of the last call, if there were several.
    pub fn get(&self, name: &str) -> Option<&Tensor> {
        Some(&self.0.get(name)?.last()?.value)
    }

    /// Its gradient. An input has none, and nor has what ran inside `recompute`, `vmap` or a loop on the device.
    pub fn gradient(&self, name: &str) -> Option<&Tensor> {
        self.0.get(name)?.last()?.gradient.as_ref()
    }

    /// The value and the gradient for each call, as of a cell in a loop.
    pub fn calls(&self, name: &str) -> impl Iterator<Item = (&Tensor, Option<&Tensor>)> {
        self.0.get(name).into_iter().flatten().map(|call| (&call.value, call.gradient.as_ref()))
    }

    /// In the order in which they first ran.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.0.keys().map(String::as_str)
    }

    /// Returns the number of the call.
    fn push(&mut self, name: &str, value: Tensor) -> usize {
        let calls = self.0.entry(name.into()).or_default();
        calls.push(Activation { value, gradient: None });
        calls.len() - 1
    }
}

impl std::ops::Index<&str> for Activations {
    type Output = Tensor;

    #[track_caller]
    fn index(&self, name: &str) -> &Tensor {
        match self.get(name) {
            Some(value) => value,
            None => {
                let examples = Vec::from_iter(self.names().take(4));
                panic!("there is no activation {name:?}; names are like {examples:?}")
            }
        }
    }
}

fn parent(name: &str) -> &str {
    name.rsplit_once('.').map_or("", |(parent, _)| parent)
}

fn child(name: &str, part: &str) -> String {
    if name.is_empty() { part.into() } else { format!("{name}.{part}") }
}

#[inline]
pub(super) fn may_be_observed() -> bool {
    PROBES.load(Relaxed) > 0
}

fn observers() -> impl Iterator<Item = Rc<Observer>> {
    context::with(|context| context.observers.clone()).into_iter().filter_map(|it| it.downcast().ok())
}

/// `result`, for the layer with this `weight` to give in its place.
#[track_caller]
#[inline]
pub(super) fn observed(weight: &Tensor, input: &Tensor, result: Tensor) -> Tensor {
    if may_be_observed() { shown_to_observers(weight, input, result) } else { result }
}

#[track_caller]
#[cold]
fn shown_to_observers(weight: &Tensor, input: &Tensor, mut result: Tensor) -> Tensor {
    for observer in observers() {
        let Some(layer) = observer.layer_with(weight) else { continue };
        observer.module.replace(parent(layer).into());
        observer.keep(&child(layer, "input"), input);
        result = observer.keep_with_gradient(layer, &result, result.clone(), Tensor::clone);
    }
    result
}

/// Says that the attention which comes next is that of the layer with this weight.
#[inline]
pub(super) fn enter_layer(weight: &Tensor) {
    for observer in may_be_observed().then(observers).into_iter().flatten() {
        if let Some(layer) = observer.layer_with(weight) {
            observer.module.replace(layer.into());
        }
    }
}

/// `attended`, for attention to give in its place. `gradient_of_weights` is given its gradient.
#[track_caller]
pub(super) fn observed_attention(
    mut attended: Tensor,
    weights: impl Fn() -> Tensor,
    gradient_of_weights: impl Fn(&Tensor) -> Tensor + Clone + Send + Sync + 'static,
) -> Tensor {
    for observer in observers() {
        let name = child(&observer.module.borrow(), "attention_weights");
        attended = observer.keep_with_gradient(&name, &weights(), attended, gradient_of_weights.clone());
    }
    attended
}

impl Observer {
    fn layer_with(&self, weight: &Tensor) -> Option<&str> {
        let layers = self.layers.get(&weight.handle().id())?;
        let own = layers.iter().find(|(address, _)| *address == std::ptr::from_ref(weight).addr());
        own.or(layers.first()).map(|(_, name)| name.as_str())
    }

    /// Inside a transform, the value is kept as it comes out of that: with an axis for its rows or its iterations.
    fn keep(&self, name: &str, value: &Tensor) {
        let name = name.to_owned();
        let seen = self.seen.clone();
        Effect::Handover(Rc::new(move |value| _ = seen.lock().push(&name, value)), value.clone()).emit();
    }

    /// Gives `result` with a rule that keeps the gradient of `value`, which `derive` finds from its own.
    #[track_caller]
    fn keep_with_gradient(
        &self,
        name: &str,
        value: &Tensor,
        result: Tensor,
        derive: impl Fn(&Tensor) -> Tensor + Send + Sync + 'static,
    ) -> Tensor {
        if trace::is_tracing() || !result.is_watched() {
            self.keep(name, value);
            return result;
        }
        let call = self.seen.lock().push(name, value.clone());
        let name = name.to_owned();
        let seen = Arc::downgrade(&self.seen);
        result.with_rule(&[&result], move |gradient, _| {
            // A `jvp` traces the rule, and takes no gradient.
            if let Some(seen) = seen.upgrade().filter(|_| !trace::is_tracing()) {
                let derived = derive(gradient);
                if let Some(calls) = seen.lock().0.get_mut(&name) {
                    calls[call].gradient = Some(derived);
                }
            }
            vec![Some(gradient.clone())]
        })
    }
}
