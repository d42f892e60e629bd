//! A language model's dense layer, which may have an adapter.

use crate::module;
use crate::module::{Module, Path, Structure};
use crate::nn::Linear;
use crate::tensor::Tensor;
use crate::types::DType;

/// The part that the names of an adapter's tensors have.
pub const ADAPTER: &str = "lora";

module! {
    /// A change of low rank (Hu and others, 2021).
    #[derive(Clone, Debug)]
    struct Adapter { down: Linear, up: Linear }
}

#[derive(Clone, Debug)]
pub struct Projection {
    base: Linear,
    adapter: Option<Adapter>,
}

impl Projection {
    pub fn new(inputs: usize, outputs: usize, has_bias: bool) -> Projection {
        let base = Linear::new(inputs, outputs);
        Projection { base: if has_bias { base } else { base.without_bias() }, adapter: None }
    }

    pub fn forward(&self, x: &Tensor) -> Tensor {
        let y = self.base.forward(x);
        match &self.adapter {
            Some(Adapter { down, up }) => y + up.forward(&down.forward(x)),
            None => y,
        }
    }

    /// It changes nothing at first.
    pub fn add_adapter(&mut self, rank: usize) {
        let [outputs, inputs] = self.base.weight.dims();
        let down = Linear::new(inputs, rank).without_bias();
        let mut up = Linear::new(rank, outputs).without_bias();
        up.weight = up.weight.zeros_like();
        self.adapter = Some(Adapter { down, up });
    }

    /// The weight becomes `f32`, since the change may be smaller than a step of its format.
    pub fn merge_adapter(&mut self) {
        if let Some(Adapter { down, up }) = self.adapter.take() {
            self.base.weight = self.base.weight.cast(DType::F32) + up.weight.precise_matmul(&down.weight);
        }
    }
}

/// The base's tensors have the names of a plain layer's.
impl Module for Projection {
    fn visit(&self, path: &mut Path, visitor: &mut dyn FnMut(&Path, &Tensor)) {
        self.base.visit(path, visitor);
        path.enter_field(ADAPTER, |path| self.adapter.visit(path, visitor));
    }

    fn visit_mut(&mut self, path: &mut Path, visitor: &mut dyn FnMut(&Path, &mut Tensor)) {
        self.base.visit_mut(path, visitor);
        path.enter_field(ADAPTER, |path| self.adapter.visit_mut(path, visitor));
    }

    fn set_training(&mut self, _: bool) {}

    fn describe(&self, structure: &mut Structure) {
        self.base.describe(structure);
        self.adapter.describe(structure);
    }
}
