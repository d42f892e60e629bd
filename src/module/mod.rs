//! Models as plain structs whose tensors can be visited by name, in a fixed order.

mod containers;
mod structure;

use std::fmt::{Display, Write};
use std::hash::BuildHasher;

pub use containers::{Frozen, Setting, Skipped, Trainable};
use rustc_hash::FxBuildHasher;
pub use structure::Structure;

use crate::tensor::Tensor;
use crate::types::DType;

/// Something that holds tensors. Implement it with [`module!`](crate::module!), or with `#[derive(Module)]` and the
/// feature `derive`.
///
/// Tensors, `Vec`s, slices, arrays, tuples, `Option`s, `Box`es and `BTreeMap`s of modules are modules. So are
/// numbers, `bool` and `String`, which hold nothing. A tensor's name is the path of fields and positions that
/// leads to it, such as `layers.0.weight`, as in PyTorch.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a `Module`",
    note = "if it holds tensors, declare it in `module!` or give it `#[derive(Module)]`",
    note = "if it holds none, wrap the field in `Setting`, or mark it `#[module(skip)]` under `#[derive(Module)]`"
)]
pub trait Module {
    /// Calls `visitor` on each tensor.
    fn visit(&self, path: &mut Path, visitor: &mut dyn FnMut(&Path, &Tensor));

    /// As [`visit`](Module::visit), in the same order.
    fn visit_mut(&mut self, path: &mut Path, visitor: &mut dyn FnMut(&Path, &mut Tensor));

    /// Switches dropout and batch norm between training, which they start in, and evaluation.
    fn set_training(&mut self, training: bool);

    /// Tells all that could change what the module computes, but for the values of its tensors: it calls this on each module
    /// inside, and [`Structure::setting`] on any other field. [`module!`](crate::module!) writes it. A loop's carry, a branch's
    /// result and the members of a [`stack`](crate::stack) need it, since only their tensors may differ.
    fn describe(&self, structure: &mut Structure) {
        structure.cannot_describe::<Self>();
        self.visit(&mut Path::default(), &mut |_, tensor| tensor.describe(structure));
    }

    /// A [`Setting`] that can be compared has a method of this name, which `module!` then finds first.
    #[doc(hidden)]
    fn __describe_field(&self, structure: &mut Structure) {
        self.describe(structure);
    }

    /// Every tensor with its name, frozen ones included: PyTorch's `state_dict`.
    fn named_tensors(&self) -> Vec<(String, Tensor)> {
        let mut named = Vec::new();
        self.visit(&mut Path::default(), &mut |path, tensor| named.push((path.name.clone(), tensor.clone())));
        named
    }

    /// Converts every float tensor to `dtype`, but for an optimizer's state.
    fn cast_floats(&mut self, dtype: DType) {
        self.visit_mut(&mut Path::default(), &mut |path, tensor| {
            if tensor.dtype().is_float() && !path.is_optimizer_state {
                *tensor = tensor.cast(dtype);
            }
        });
    }
}

/// Where a visit has got to. A visit starts from `Path::default()`.
#[derive(Clone, Debug, Default)]
pub struct Path {
    name: String,
    is_frozen: bool,
    pub(crate) is_optimizer_state: bool,
    /// Whether the tensor here is a convolution's weight.
    pub(crate) is_kernel: bool,
}

impl Path {
    /// The dotted name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Whether the path leads through a [`Frozen`].
    pub fn is_frozen(&self) -> bool {
        self.is_frozen
    }

    /// Runs `visit` with `part` appended.
    pub fn enter(&mut self, part: impl Display, visit: impl FnOnce(&mut Path)) {
        self.enter_with(|name| _ = write!(name, "{part}"), visit);
    }

    /// As [`enter`](Path::enter), without the prefix of a raw identifier.
    #[doc(hidden)]
    #[inline(always)]
    pub fn enter_field(&mut self, field: &str, visit: impl FnOnce(&mut Path)) {
        self.enter_with(|name| name.push_str(field.strip_prefix("r#").unwrap_or(field)), visit);
    }

    /// As [`enter`](Path::enter), without the cost of a formatter.
    #[inline]
    fn enter_position(&mut self, position: usize, visit: impl FnOnce(&mut Path)) {
        let append = |name: &mut String| match char::from_digit(position.min(10) as u32, 10) {
            Some(digit) => name.push(digit),
            None => name.push_str(itoa::Buffer::new().format(position)),
        };
        self.enter_with(append, visit);
    }

    #[inline(always)]
    fn enter_with(&mut self, append: impl FnOnce(&mut String), visit: impl FnOnce(&mut Path)) {
        let len = self.name.len();
        if len > 0 {
            self.name.push('.');
        }
        append(&mut self.name);
        visit(self);
        self.name.truncate(len);
    }

    /// Stands for the name, in a key that has the tensor's identity too.
    #[inline]
    pub(crate) fn name_hash(&self) -> u64 {
        FxBuildHasher.hash_one(&self.name)
    }

    /// Whether the tensor here gets a gradient.
    #[inline]
    pub(crate) fn trains(&self, tensor: &Tensor) -> bool {
        !self.is_frozen && tensor.dtype().is_float()
    }
}

impl Module for Tensor {
    fn visit(&self, path: &mut Path, visitor: &mut dyn FnMut(&Path, &Tensor)) {
        visitor(path, self);
    }

    fn visit_mut(&mut self, path: &mut Path, visitor: &mut dyn FnMut(&Path, &mut Tensor)) {
        visitor(path, self);
    }

    fn set_training(&mut self, _: bool) {}

    fn describe(&self, structure: &mut Structure) {
        structure.note(self.kind().type_key);
    }
}

pub(crate) fn tensors_of(module: &(impl Module + ?Sized)) -> Vec<Tensor> {
    let mut tensors = Vec::new();
    module.visit(&mut Path::default(), &mut |_, tensor| tensors.push(tensor.clone()));
    tensors
}

/// Takes as many of `tensors` as the module has. One that has been through a loop or a collective stays the parameter that it was.
pub(crate) fn replaced<M: Module>(mut module: M, tensors: impl IntoIterator<Item = Tensor>) -> M {
    let mut tensors = tensors.into_iter();
    module.visit_mut(&mut Path::default(), &mut |_, tensor| {
        let new = tensors.next().expect("every visit meets the same tensors");
        if new.lineage.is_mixed() && new.shape() == tensor.shape() {
            tensor.assign(new);
        } else {
            *tensor = new;
        }
    });
    module
}

/// Declares structs and implements [`Module`] for them. Every field is visited, so none can be forgotten; wrap a
/// field of any other type in [`Setting`]. Type parameters must be modules too. Structs need named fields, and
/// can have no bounds, lifetimes or const parameters; derive the trait for those, and for enums.
///
/// ```
/// use markstep::prelude::*;
///
/// module! {
///     #[derive(Clone)]
///     pub struct Tower { layers: Vec<Linear>, head: Option<Linear>, temperature: f64 }
/// }
///
/// let tower = Tower { layers: vec![Linear::new(4, 8)], head: None, temperature: 2.0 };
/// let names: Vec<String> = tower.named_tensors().into_iter().map(|(name, _)| name).collect();
/// assert_eq!(names, ["layers.0.weight", "layers.0.bias"]);
/// ```
#[macro_export]
macro_rules! module {
    (@describe $this:ident $structure:ident [] $($field:ident)*) => {
        $($this.$field.__describe_field($structure);)*
    };
    // A setting's type may then borrow, which the compiler would notice only after it had chosen that method.
    (@describe $this:ident $structure:ident [$($parameter:ident)+] $($field:ident)*) => {
        $($crate::Module::describe(&$this.$field, $structure);)*
    };
    ($(
        $(#[$attribute:meta])*
        $visibility:vis struct $name:ident $(<$($parameter:ident),+>)? {
            $($(#[$field_attribute:meta])* $field_visibility:vis $field:ident: $type:ty),* $(,)?
        }
    )+) => {$(
        $(#[$attribute])*
        $visibility struct $name $(<$($parameter),+>)? {
            $($(#[$field_attribute])* $field_visibility $field: $type),*
        }

        #[allow(unused_variables)]
        impl $(<$($parameter: $crate::Module),+>)? $crate::Module for $name $(<$($parameter),+>)? {
            fn visit(&self, path: &mut $crate::nn::Path, visitor: &mut dyn FnMut(&$crate::nn::Path, &$crate::Tensor)) {
                $(path.enter_field(stringify!($field), |path| {
                    $crate::Module::visit(&self.$field, path, visitor)
                });)*
            }

            fn visit_mut(
                &mut self,
                path: &mut $crate::nn::Path,
                visitor: &mut dyn FnMut(&$crate::nn::Path, &mut $crate::Tensor),
            ) {
                $(path.enter_field(stringify!($field), |path| {
                    $crate::Module::visit_mut(&mut self.$field, path, visitor)
                });)*
            }

            fn set_training(&mut self, training: bool) {
                $($crate::Module::set_training(&mut self.$field, training);)*
            }

            fn describe(&self, structure: &mut $crate::nn::Structure) {
                structure.enter_type::<Self>();
                $crate::module!(@describe self structure [$($($parameter)+)?] $($field)*);
            }
        }
    )+};
}
