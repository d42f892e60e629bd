//! Convolution layers.

use super::activations::observed;
use super::{for_input, init, optional_for_input};
use crate::ir::Fingerprint;
use crate::module::{Module, Path, Structure};
use crate::tensor::{Autocast, ConvOptions, Tensor, one_op};

/// A convolution over as many spatial axes as its kernel has: PyTorch's `Conv1d`, `Conv2d`, `Conv3d` and
/// their transposes.
///
/// ```
/// # use markstep::prelude::*;
/// let conv = Conv::new(3, 16, [3, 3], ConvOptions::new().stride(2).padding(1));
/// assert_eq!(conv.forward(&Tensor::zeros([8, 3, 32, 32])).shape(), [8, 16, 16, 16]);
/// ```
#[derive(Clone, Debug)]
pub struct Conv {
    /// `[outputs, inputs / groups, kernel..]`, or `[inputs, outputs / groups, kernel..]` if transposed.
    pub weight: Tensor,
    /// `[outputs]`
    pub bias: Option<Tensor>,
    options: ConvOptions,
    is_transposed: bool,
}

/// Written out so that the path says which tensor is a kernel. By its shape, that could be a stack of matrices.
impl Module for Conv {
    fn visit(&self, path: &mut Path, visitor: &mut dyn FnMut(&Path, &Tensor)) {
        enter_kernel(path, |path| visitor(path, &self.weight));
        path.enter_field("bias", |path| self.bias.visit(path, visitor));
    }

    fn visit_mut(&mut self, path: &mut Path, visitor: &mut dyn FnMut(&Path, &mut Tensor)) {
        enter_kernel(path, |path| visitor(path, &mut self.weight));
        path.enter_field("bias", |path| self.bias.visit_mut(path, visitor));
    }

    fn set_training(&mut self, _: bool) {}

    fn describe(&self, structure: &mut Structure) {
        structure.enter_type::<Conv>();
        self.weight.describe(structure);
        self.bias.describe(structure);
        self.options.describe(structure);
        self.is_transposed.describe(structure);
    }
}

fn enter_kernel(path: &mut Path, visit: impl FnOnce(&mut Path)) {
    path.is_kernel = true;
    path.enter_field("weight", visit);
    path.is_kernel = false;
}

impl Conv {
    /// A convolution with a bias.
    #[track_caller]
    pub fn new<const N: usize>(
        inputs: usize,
        outputs: usize,
        kernel: [usize; N],
        options: ConvOptions,
    ) -> Conv {
        Conv::build([outputs, inputs], &kernel, options, false)
    }

    /// A transposed convolution with a bias.
    #[track_caller]
    pub fn transposed<const N: usize>(
        inputs: usize,
        outputs: usize,
        kernel: [usize; N],
        options: ConvOptions,
    ) -> Conv {
        Conv::build([inputs, outputs], &kernel, options, true)
    }

    #[track_caller]
    fn build(channels: [usize; 2], kernel: &[usize], options: ConvOptions, is_transposed: bool) -> Conv {
        let groups = options.groups;
        let divides = groups > 0 && channels.iter().all(|count| count % groups == 0);
        assert!(divides, "Conv: {channels:?} channels do not divide into {groups} groups");
        let shape = [&[channels[0], channels[1] / groups], kernel].concat();
        let fan_in = shape[1..].iter().fold(1usize, |count, &size| count.saturating_mul(size));
        let weight = init::for_fan_in(shape, fan_in);
        let bias = Some(init::for_fan_in(channels[usize::from(is_transposed)], fan_in));
        Conv { weight, bias, options, is_transposed }
    }

    /// The layer without its bias.
    pub fn without_bias(self) -> Conv {
        Conv { bias: None, ..self }
    }

    /// From `[batch, inputs, spatial..]` to `[batch, outputs, spatial..]`.
    #[track_caller]
    pub fn forward(&self, x: &Tensor) -> Tensor {
        let Conv { options, is_transposed, .. } = self;
        let y = one_op!(
            weight: self.weight,
            (Fingerprint::of(options), is_transposed),
            [x, weight = self.weight],
            [bias = self.bias.as_ref()],
            {
                let x = &Autocast::Half.apply(x);
                let weight = for_input("Conv", weight, x);
                let bias = optional_for_input("Conv", bias, x);
                if *is_transposed {
                    x.conv_transpose(&weight, bias.as_ref(), options)
                } else {
                    x.conv(&weight, bias.as_ref(), options)
                }
            }
        );
        observed(&self.weight, x, y)
    }
}
