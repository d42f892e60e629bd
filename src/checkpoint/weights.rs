//! Named tensors from disk, and matching them to a model.

use std::panic::{RefUnwindSafe, UnwindSafe};
use std::path::{Path, PathBuf};
use std::sync::Weak;

use indexmap::IndexMap;

use super::layout::{self, Loaded, Metadata, Stored, Unpack};
use super::names::{RESERVED, error};
use super::shards;
use crate::module::{self, Module};
use crate::tensor::Tensor;
use crate::types::Result;

/// How many names an error lists for each kind of mismatch.
const LISTED: usize = 20;

/// The tensors of a checkpoint, to adapt and then load into a model.
///
/// ```no_run
/// # use markstep::{checkpoint::Weights, prelude::*};
/// # let mut model = Linear::new(1, 1);
/// Weights::open("distilgpt2")?
///     .rename(|name| name.strip_prefix("transformer.").map(String::from))
///     .map(|name, tensor| if name.ends_with("c_attn.weight") { tensor.t() } else { tensor })
///     .tie("lm_head.weight", "wte.weight")
///     .load_into(&mut model)?;
/// # Ok::<(), markstep::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Weights {
    path: PathBuf,
    tensors: IndexMap<String, Stored>,
    metadata: Metadata,
    packed: Vec<Weak<Unpack>>,
    /// Names that two tensors were given.
    clashes: Vec<String>,
    allows_missing: bool,
    allows_extra: bool,
}

/// Unpacking a tensor changes nothing that a panic could leave half done.
impl UnwindSafe for Weights {}
impl RefUnwindSafe for Weights {}

impl Weights {
    /// Reads a file of safetensors, GGUF, PyTorch or NumPy, an index of shards (`*.json`), or a model's folder. markstep's own
    /// training state is left out. GGUF's blocks give [quantized](Tensor::quantize) tensors.
    ///
    /// Nothing in a PyTorch file is run. Its nested dictionaries, lists and objects give dotted names, such as
    /// `state_dict.fc.weight`, and whatever is no tensor or array is in the [`metadata`](Weights::metadata).
    ///
    /// A tensor of a dtype that markstep lacks, such as `F8_E4M3`, is among the [`names`](Weights::names) but has no value. It
    /// can be renamed, dropped or left over, and is an error if a model asks for it.
    pub fn open(path: impl AsRef<Path>) -> Result<Weights> {
        let mut weights = Weights::open_with_state(path.as_ref())?;
        weights.take_state();
        Ok(weights)
    }

    pub(super) fn open_with_state(path: &Path) -> Result<Weights> {
        let Loaded { tensors, metadata, packed } = shards::read(path)?;
        let empty = Weights {
            metadata,
            packed,
            path: path.into(),
            tensors: IndexMap::new(),
            clashes: Vec::new(),
            allows_missing: false,
            allows_extra: false,
        };
        Ok(empty.with(tensors))
    }

    /// Removes the training state, and returns it under names without the reserved prefix.
    pub(super) fn take_state(&mut self) -> IndexMap<String, Stored> {
        let state = self.tensors.extract_if(.., |name, _| name.starts_with(RESERVED));
        state.map(|(name, tensor)| (name[RESERVED.len()..].to_owned(), tensor)).collect()
    }

    fn with(mut self, tensors: impl IntoIterator<Item = (String, Stored)>) -> Weights {
        for (name, tensor) in tensors {
            if self.tensors.insert(name.clone(), tensor).is_some() {
                self.clashes.push(name);
            }
        }
        self
    }

    /// What the file says beside its tensors. In GGUF that is the model's sizes and its tokenizer.
    pub fn metadata(&self) -> &serde_json::Map<String, serde_json::Value> {
        &self.metadata
    }

    /// Whether a tensor has this name, even one that markstep cannot hold.
    pub fn contains(&self, name: &str) -> bool {
        self.tensors.contains_key(name)
    }

    /// The names of all tensors, even those that markstep cannot hold.
    pub fn names(&self) -> impl ExactSizeIterator<Item = &str> {
        self.tensors.keys().map(String::as_str)
    }

    /// The tensor with this name, or an error that says why there is none.
    pub fn require(&self, name: &str) -> Result<&Tensor> {
        let stored =
            self.tensors.get(name).ok_or_else(|| error(&self.path, format!("it has no tensor {name}")))?;
        stored.as_ref().map_err(|why| error(&self.path, format!("{name}: {why}")))
    }

    /// The tensor with this name.
    pub fn get(&self, name: &str) -> Option<&Tensor> {
        self.tensors.get(name)?.as_ref().ok()
    }

    /// The tensors that markstep can hold, with their names.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&str, &Tensor)> {
        let held =
            self.tensors.iter().filter_map(|(name, stored)| Some((name.as_str(), stored.as_ref().ok()?)));
        held.collect::<Vec<_>>().into_iter()
    }

    /// Gives each tensor a new name, or drops it if `rename` returns `None`.
    pub fn rename(mut self, mut rename: impl FnMut(&str) -> Option<String>) -> Weights {
        let tensors = std::mem::take(&mut self.tensors);
        self.with(tensors.into_iter().filter_map(|(name, tensor)| Some((rename(&name)?, tensor))))
    }

    /// Replaces each tensor, for example by its transpose.
    pub fn map(mut self, mut change: impl FnMut(&str, Tensor) -> Tensor) -> Weights {
        for (name, stored) in &mut self.tensors {
            if let Ok(tensor) = stored {
                *tensor = change(name, tensor.clone());
            }
        }
        self
    }

    /// If there is no tensor called `name`, uses the one called `source` for it. Files leave out tied weights.
    pub fn tie(mut self, name: &str, source: &str) -> Weights {
        if let Some(tensor) = self.tensors.get(source).cloned() {
            self.tensors.entry(name.into()).or_insert(tensor);
        }
        self
    }

    /// Lets the model keep those of its tensors that are not here.
    pub fn allow_missing(self) -> Weights {
        Weights { allows_missing: true, ..self }
    }

    /// Ignores tensors that the model does not have.
    pub fn allow_extra(self) -> Weights {
        Weights { allows_extra: true, ..self }
    }

    /// Replaces the model's tensors. Each keeps its sharding and its dtype, so `bf16` weights load into an `f32` model.
    /// Quantized ones stay so in an `f32` model.
    ///
    /// # Errors
    /// Lists by name the tensors that are missing, extra, of the wrong shape, or of a dtype that
    /// does not convert: floats convert only to floats, and integers only to wider integers. The model is then unchanged.
    #[track_caller]
    pub fn load_into(mut self, model: &mut (impl Module + ?Sized)) -> Result<()> {
        let wanted = self.check(model)?;
        self.tensors.retain(|name, _| wanted.contains_key(name));
        layout::unpack(&self.packed).map_err(|why| error(&self.path, why))?;
        for (name, stored) in &mut self.tensors {
            if let Ok(tensor) = stored {
                *tensor = tensor.cast(wanted[name].dtype());
                if let Some(sharding) = wanted[name].sharding() {
                    *tensor = tensor.sharded(&sharding);
                    // One at a time, since each device gets the whole of a tensor that has to be cast or transposed.
                    Tensor::evaluate([&*tensor], "loading")?;
                }
            }
        }
        // Casts and transposes run now, so that the model's first step is like its second.
        Tensor::evaluate(self.tensors.values().flatten(), "loading")?;
        model.visit_mut(&mut module::Path::default(), &mut |path, tensor| {
            if let Some(loaded) = self.get(path.name()) {
                tensor.assign(loaded.clone());
            }
        });
        Ok(())
    }

    /// The model's tensors, if these match them.
    pub(crate) fn check(&self, model: &(impl Module + ?Sized)) -> Result<IndexMap<String, Tensor>> {
        let wanted: IndexMap<String, Tensor> = model.named_tensors().into_iter().collect();
        let missing = wanted.keys().filter(|name| !self.allows_missing && !self.tensors.contains_key(*name));
        let extra = self.tensors.keys().filter(|name| !self.allows_extra && !wanted.contains_key(*name));
        let misfits = wanted.iter().filter_map(|(name, own)| {
            let stored = match self.tensors.get(name)? {
                Ok(stored) => stored,
                Err(why) => return Some(format!("{name} ({why})")),
            };
            let converts = if own.dtype().is_float() {
                stored.dtype().is_float()
            } else {
                own.dtype().holds(stored.dtype())
            };
            let fits = stored.shape() == own.shape() && converts;
            (!fits).then(|| format!("{name} ({} in the file, {} in the model)", stored.ty(), own.ty()))
        });
        let kinds: [(&str, Vec<String>); 4] = [
            ("missing", missing.cloned().collect()),
            ("extra", extra.cloned().collect()),
            ("wrong shape or dtype", misfits.collect()),
            ("named twice", self.clashes.clone()),
        ];
        let describe = |(kind, names): &(&str, Vec<String>)| match names.split_at_checked(LISTED) {
            Some((listed, rest)) if !rest.is_empty() => {
                format!("\n  {kind}: {} and {} more", listed.join(", "), rest.len())
            }
            _ => format!("\n  {kind}: {}", names.join(", ")),
        };
        let problems: String = kinds.iter().filter(|(_, names)| !names.is_empty()).map(describe).collect();
        if problems.is_empty() {
            Ok(wanted)
        } else {
            Err(error(&self.path, format!("it does not match the model{problems}")))
        }
    }
}
