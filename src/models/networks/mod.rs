//! The networks themselves: tensors in, tensors out. Each is built from a `config.json`, and knows the published names of its tensors.

pub mod bert;
pub mod block;
pub mod gpt2;
pub mod llama;
pub mod projection;
pub mod resnet;
pub mod rotary;
pub mod vit;
pub mod whisper;

/// Makes an enum of networks a module. A tensor's name has no part for the variant.
macro_rules! module_of_variants {
    ($name:ident: $($variant:ident),+) => {
        impl $crate::Module for $name {
            fn visit(&self, path: &mut $crate::nn::Path, visitor: &mut dyn FnMut(&$crate::nn::Path, &$crate::Tensor)) {
                match self { $($name::$variant(network) => network.visit(path, visitor)),+ }
            }

            fn visit_mut(&mut self, path: &mut $crate::nn::Path, visitor: &mut dyn FnMut(&$crate::nn::Path, &mut $crate::Tensor)) {
                match self { $($name::$variant(network) => network.visit_mut(path, visitor)),+ }
            }

            fn set_training(&mut self, training: bool) {
                match self { $($name::$variant(network) => network.set_training(training)),+ }
            }

            fn describe(&self, structure: &mut $crate::nn::Structure) {
                match self { $($name::$variant(network) => network.describe(structure)),+ }
            }
        }
    };
}
pub(super) use module_of_variants;
