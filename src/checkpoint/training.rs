//! Checkpoints from which training continues bit for bit.

use std::fmt::Display;
use std::path::Path;

use indexmap::IndexMap;

use super::layout::Stored;
use super::names::{RESERVED, error, model_tensors};
use super::{Weights, file, variations};
use crate::module::Module;
use crate::optim::{Optimizer, Owners, ParameterState, REMAINDER, Rule};
use crate::tensor::{Tensor, keys};
use crate::trace::{self, Generator, context};
use crate::types::{DType, Result, Type};

const RANDOM: &str = "random";
const STEPS: &str = "steps";
/// The metadata key of the [`Owners`], as JSON. Releases that do not know it ignore it.
const OWNERS: &str = "markstep_owners";
/// Likewise, that of the [`variations`].
const SIZES: &str = "markstep_sizes";

fn state_name(parameter: &str, part: &str) -> String {
    format!("optimizer.{parameter}.{part}")
}

/// The parameter whose count of steps has this name.
fn counted_parameter(name: &str) -> Option<&str> {
    name.strip_prefix("optimizer.")?.strip_suffix(STEPS)?.strip_suffix('.')
}

/// Stands for a part that the next step will start, as after momentum is turned on.
fn not_started() -> Tensor {
    Tensor::from_slice::<u8>(&[], &[0])
}

/// Writes the model, the optimizer's state and this thread's random state to `path`. If the optimizer steps several models, pass
/// them all, as a tuple.
#[track_caller]
pub fn save_training(
    path: impl AsRef<Path>,
    model: &(impl Module + ?Sized),
    optimizer: &Optimizer<impl Rule>,
) -> Result<()> {
    let Generator { seed, initialisations, samples, .. } = context::generator(|it| it.clone());
    let mut state = vec![
        (RANDOM.into(), Tensor::new([seed, initialisations, samples])),
        (STEPS.into(), Tensor::new(optimizer.steps())),
    ];
    let (named_state, owners) = optimizer.named_state(model);
    for (parameter, ParameterState { steps, tensors, remainder }) in &named_state {
        state.push((state_name(parameter, STEPS), Tensor::new(*steps)));
        state.extend(remainder.iter().map(|it| (state_name(parameter, REMAINDER), it.clone())));
        let tensors = tensors.iter().cloned().chain(std::iter::repeat_with(not_started));
        let parts = optimizer.rule().__state_names().iter().zip(tensors);
        state.extend(parts.map(|(part, tensor)| (state_name(parameter, part), tensor)));
    }
    let mut tensors = model_tensors(path.as_ref(), model)?;
    tensors.extend(state.into_iter().map(|(name, tensor)| (format!("{RESERVED}{name}"), tensor)));
    let owners = serde_json::to_string(&owners).expect("they are only strings");
    // A pending step may be the first of its form, or show that more sizes vary.
    Tensor::evaluate(tensors.iter().map(|(_, tensor)| tensor), "saving")?;
    let sizes = variations::to_text(&trace::variations());
    file::write(path.as_ref(), tensors, &[(OWNERS, &owners), (SIZES, &sizes)])
}

/// Restores what [`save_training`] wrote. The optimizer keeps its own settings, such as its schedule, and
/// [`Optimizer::steps`] then says how far the run had got.
///
/// # Errors
/// If the file does not match the model or the kind of optimizer. Nothing has changed then.
#[track_caller]
pub fn resume(
    path: impl AsRef<Path>,
    model: &mut (impl Module + ?Sized),
    optimizer: &mut Optimizer<impl Rule>,
) -> Result<()> {
    let mut weights = Weights::open_with_state(path.as_ref())?;
    let mut stored = State { path: path.as_ref(), tensors: weights.take_state() };
    if stored.tensors.is_empty() {
        return Err(error(stored.path, "it holds a model but no training state; use checkpoint::load"));
    }
    let random = stored.take(RANDOM, &Type::new(DType::U64, &[3]))?.to_vec::<u64>()?;
    let steps = stored.count(STEPS)?;
    let parameters: Vec<_> =
        stored.tensors.keys().filter_map(|name| counted_parameter(name).map(String::from)).collect();
    let mut state = Vec::new();
    for name in parameters {
        let parameter_state = stored.parameter(&name, optimizer.rule().__state_names())?;
        state.push((name, parameter_state));
    }
    let owners = weights.metadata().get(OWNERS).and_then(|owners| owners.as_str());
    let owners = owners.map(serde_json::from_str::<Owners>).transpose();
    let owners = owners.map_err(|cause| error(stored.path, format!("its {OWNERS} is damaged: {cause}")))?;
    let sizes =
        weights.metadata().get(SIZES).and_then(|sizes| sizes.as_str()).map(variations::from_text).transpose();
    let sizes = sizes.map_err(|cause| error(stored.path, format!("its {SIZES} is damaged: {cause}")))?;
    weights.check(model)?;
    if let Some((name, _)) = stored.tensors.first() {
        let problem = format!("this optimizer has no use for {RESERVED}{name}; it was saved by another kind");
        return Err(error(stored.path, problem));
    }
    weights.load_into(model)?;
    optimizer.restore(model, steps, state, owners.as_ref());
    let generator = Generator { initialisations: random[1], samples: random[2], ..Generator::new(random[0]) };
    keys::install(generator, steps);
    trace::resume_variations(sizes.unwrap_or_default());
    Ok(())
}

struct State<'a> {
    path: &'a Path,
    tensors: IndexMap<String, Stored>,
}

impl State<'_> {
    fn take_if(&mut self, name: &str, what: impl Display, fits: &dyn Fn(&Tensor) -> bool) -> Result<Tensor> {
        let question = "was it saved with another optimizer?";
        let missing = || error(self.path, format!("it has no {what} called {RESERVED}{name}; {question}"));
        self.tensors.swap_remove(name).and_then(Result::ok).filter(fits).ok_or_else(missing)
    }

    fn take(&mut self, name: &str, ty: &Type) -> Result<Tensor> {
        self.take_if(name, ty, &|tensor| tensor.ty() == ty)
    }

    fn count(&mut self, name: &str) -> Result<u64> {
        self.take(name, &Type::scalar(DType::U64))?.item()
    }

    fn parameter(&mut self, name: &str, parts: &[&str]) -> Result<ParameterState> {
        let is_started = |tensor: &Tensor| tensor.ty() != not_started().ty();
        let mut tensors: Vec<Tensor> = Vec::new();
        for part in parts.iter().map(|part| state_name(name, part)) {
            let fits = |it: &Tensor| it.dtype().is_float() || !is_started(it);
            tensors.push(self.take_if(&part, "float tensor", &fits)?);
        }
        tensors.truncate(tensors.iter().take_while(|part| is_started(part)).count());
        let remainder = state_name(name, REMAINDER);
        let fits = |it: &Tensor| it.dtype() == DType::F32;
        let remainder = self
            .tensors
            .contains_key(&remainder)
            .then(|| self.take_if(&remainder, "f32 tensor", &fits))
            .transpose()?;
        Ok(ParameterState { steps: self.count(&state_name(name, STEPS))?, tensors, remainder })
    }
}
