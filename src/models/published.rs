//! Moves tensors between a network and files that name them as `transformers` does.

use std::collections::BTreeMap;
use std::path::Path;

use serde_json::json;

use super::documents::Documents;
use crate::checkpoint::{self, Weights};
use crate::module::{self, Module};
use crate::tensor::Tensor;
use crate::types::{DType, Result};

/// For parts of a network's dotted names, what the files have in their place. That may be several parts, or none.
pub type Parts = [(&'static str, &'static str)];

/// By the first of `tables` that has each part.
pub fn renamed(name: &str, tables: &[&Parts]) -> String {
    let published =
        |part| tables.iter().copied().flatten().find(|entry| entry.0 == part).map_or(part, |entry| entry.1);
    Vec::from_iter(name.split('.').map(published).filter(|part| !part.is_empty())).join(".")
}

/// A network with a head has its body under one of these, and the body alone has not.
const BODIES: [&str; 7] = ["model.", "transformer.", "bert.", "roberta.", "distilbert.", "vit.", "resnet."];

/// A file's tensors, to fill a network with.
pub struct WeightFile {
    weights: Weights,
    keeps_half_precision: bool,
}

impl WeightFile {
    pub fn new(weights: Weights) -> WeightFile {
        // The first BERTs have TensorFlow's names for these.
        let current = |name: &str| {
            name.replace("LayerNorm.gamma", "LayerNorm.weight").replace("LayerNorm.beta", "LayerNorm.bias")
        };
        let weights = weights.rename(|name| Some(current(name))).allow_extra();
        WeightFile { weights, keeps_half_precision: false }
    }

    /// Leaves matrices in the dtype that they have. All other floats become `f32`.
    pub fn keeping_half_precision(self) -> WeightFile {
        WeightFile { keeps_half_precision: true, ..self }
    }

    pub fn contains(&self, name: &str) -> bool {
        self.find(name).is_some()
    }

    pub fn get(&self, name: &str) -> Option<&Tensor> {
        self.weights.get(&self.find(name)?)
    }

    /// The file's own name for a tensor, which may or may not start with that of the body.
    fn find(&self, name: &str) -> Option<String> {
        let without = BODIES.iter().filter_map(|body| name.strip_prefix(body)).map(String::from);
        let with = BODIES.iter().map(|body| format!("{body}{name}"));
        [name.to_owned()].into_iter().chain(without).chain(with).find(|name| self.weights.contains(name))
    }

    /// Replaces each tensor for which `name_of` gives a name, and sets the network to evaluation.
    ///
    /// [`Weights::load_into`] would cast every tensor to the network's dtype, and compile a program to do so.
    pub fn fill(&self, network: &mut impl Module, name_of: impl Fn(&str) -> Option<String>) -> Result<()> {
        let stored_name = |own_name: &str| self.name_to_load(name_of(own_name)?);
        let named = network.named_tensors().into_iter();
        let mut tensors =
            BTreeMap::from_iter(named.filter_map(|(name, own)| Some((stored_name(&name)?, own))));
        self.weights.check(&tensors)?;
        for (name, tensor) in &mut tensors {
            *tensor = self.converted(self.weights.require(name)?, tensor.dtype())?;
        }
        network.visit_mut(&mut module::Path::default(), &mut |path, tensor| {
            if let Some(name) = stored_name(path.name()) {
                tensor.assign(tensors[&name].clone());
            }
        });
        network.set_training(false);
        Ok(())
    }

    /// As [`find`](WeightFile::find), but a tensor that must be there keeps its name, to be reported as missing.
    fn name_to_load(&self, name: String) -> Option<String> {
        // Files often leave out this count, which changes no result.
        let is_required = !name.ends_with("num_batches_tracked");
        self.find(&name).or(is_required.then_some(name))
    }

    fn converted(&self, stored: &Tensor, dtype: DType) -> Result<Tensor> {
        match stored.dtype() {
            DType::F16 | DType::BF16 if self.keeps_half_precision && stored.rank() == 2 => Ok(stored.clone()),
            DType::F16 | DType::BF16 => widened(stored),
            _ => Ok(stored.cast(dtype)),
        }
    }
}

/// As plain `f32`s. It is done on the host, which compiles nothing.
pub fn widened(tensor: &Tensor) -> Result<Tensor> {
    if tensor.dtype() == DType::F32 && tensor.quantization().is_none() {
        return Ok(tensor.clone());
    }
    Ok(Tensor::from_slice(&tensor.to_vec::<f32>()?, tensor.shape()))
}

pub fn save(
    folder: &Path,
    documents: &Documents,
    tensors: impl IntoIterator<Item = (String, Tensor)>,
) -> Result<()> {
    documents.check_destination(folder)?;
    let tensors = BTreeMap::from_iter(tensors);
    // `transformers` casts every tensor to the dtype that the config names.
    let matrices = Vec::from_iter(tensors.values().filter(|tensor| tensor.rank() > 1).map(Tensor::dtype));
    let dtype = match matrices[0] {
        first if matrices.iter().any(|&dtype| dtype != first) => "float32",
        DType::BF16 => "bfloat16",
        DType::F16 => "float16",
        _ => "float32",
    };
    let mut documents = documents.clone();
    if documents.config()?["model_type"].is_string() {
        documents.change_config(json!({ "dtype": dtype, "torch_dtype": dtype }))?;
    }
    checkpoint::save(folder.join("model.safetensors"), &tensors)?;
    documents.write(folder)
}

/// The tensors of `network`, under the names that `name_of` gives.
pub fn tensors(network: &impl Module, name_of: impl Fn(&str) -> String) -> Vec<(String, Tensor)> {
    network.named_tensors().into_iter().map(|(name, tensor)| (name_of(&name), tensor)).collect()
}
