//! The standard containers as modules, and the wrappers that change how a field is visited.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::ops::{Deref, DerefMut};

use super::{Module, Path, Structure};
use crate::tensor::{ConvOptions, GridOptions, PoolOptions, ResizeOptions, Tensor};
use crate::types::DType;

/// A part of a model that gets no gradient and no update, but is saved and loaded under its usual names:
/// a frozen layer, or what PyTorch calls a buffer. Gradients still flow through it to its inputs.
#[derive(Clone, Debug, Default)]
pub struct Frozen<M>(pub M);

/// A field of any type that is no part of a model's tensors, such as an enum, a function or a table that can be
/// computed again. In a loop's carry, a branch's result or a [`stack`](crate::stack), it must be a tensor or `PartialEq + Clone`,
/// and a field of a [`module!`](crate::module!) with no type parameters.
#[derive(Clone, Debug, Default)]
pub struct Setting<T>(pub T);

/// Only those tensors of a module that get gradients, under their usual names. Save, load or resume
/// `Trainable(&mut model)` to leave out a frozen base.
#[derive(Clone, Debug, Default)]
pub struct Trainable<M>(pub M);

impl<M: Module> Module for Trainable<M> {
    fn visit(&self, path: &mut Path, visitor: &mut dyn FnMut(&Path, &Tensor)) {
        self.0.visit(path, &mut |path, tensor| _ = path.trains(tensor).then(|| visitor(path, tensor)));
    }

    fn visit_mut(&mut self, path: &mut Path, visitor: &mut dyn FnMut(&Path, &mut Tensor)) {
        self.0.visit_mut(path, &mut |path, tensor| _ = path.trains(tensor).then(|| visitor(path, tensor)));
    }

    fn set_training(&mut self, training: bool) {
        self.0.set_training(training);
    }
}

macro_rules! derefs_to_contents {
    ($($wrapper:ident),*) => {$(
        impl<T> Deref for $wrapper<T> {
            type Target = T;

            fn deref(&self) -> &T {
                &self.0
            }
        }

        impl<T> DerefMut for $wrapper<T> {
            fn deref_mut(&mut self) -> &mut T {
                &mut self.0
            }
        }
    )*};
}
derefs_to_contents!(Frozen, Setting);

/// A field that `#[module(skip)]` marks. It is described as a [`Setting`] is.
#[doc(hidden)]
pub struct Skipped<'a, T: ?Sized>(pub &'a T);

/// It is held, so that no other tensor gets its address.
struct SameTensor(Tensor);

impl PartialEq for SameTensor {
    fn eq(&self, other: &SameTensor) -> bool {
        self.0.is(&other.0)
    }
}

macro_rules! comparable {
    ($([$($generics:tt)*] $wrapper:ty => $compared:path;)*) => {$(
        impl<$($generics)*> $wrapper {
            #[doc(hidden)]
            pub fn __describe_field(&self, structure: &mut Structure) {
                structure.setting($compared(self.0.clone()));
            }
        }
    )*};
}
comparable! {
    [T: PartialEq + Clone + Send + Sync + 'static] Setting<T> => std::convert::identity;
    [T: PartialEq + Clone + Send + Sync + 'static] Skipped<'_, T> => std::convert::identity;
    [] Setting<Tensor> => SameTensor;
    [] Skipped<'_, Tensor> => SameTensor;
}

impl Path {
    pub(crate) fn frozen(&mut self, visit: impl FnOnce(&mut Path)) {
        let was_frozen = std::mem::replace(&mut self.is_frozen, true);
        visit(self);
        self.is_frozen = was_frozen;
    }
}

/// Each line gives a type and one body that serves all four methods: it calls `each!` on every module inside. It may go on
/// to describe what else the type has.
macro_rules! containers {
    ($([$($generics:tt)*] $container:ty => |$this:ident, $path:ident, $each:ident| $body:expr $(, |$structure:ident| $own:expr)?;)*) => {$(
        #[allow(unused_variables, unused_macros)]
        impl<$($generics)*> Module for $container {
            fn visit(&self, $path: &mut Path, visitor: &mut dyn FnMut(&Path, &Tensor)) {
                macro_rules! $each { ($inner:expr, $at:expr) => { $inner.visit($at, visitor) } }
                let $this = self;
                $body
            }

            fn visit_mut(&mut self, $path: &mut Path, visitor: &mut dyn FnMut(&Path, &mut Tensor)) {
                macro_rules! $each { ($inner:expr, $at:expr) => { $inner.visit_mut($at, visitor) } }
                let $this = self;
                $body
            }

            fn set_training(&mut self, training: bool) {
                macro_rules! $each { ($inner:expr, $at:expr) => { $inner.set_training(training) } }
                let ($this, $path) = (self, &mut Path::default());
                $body
            }

            fn describe(&self, structure: &mut Structure) {
                macro_rules! $each { ($inner:expr, $at:expr) => { $inner.describe(structure) } }
                let ($this, $path) = (self, &mut Path::default());
                $(let $structure = &mut *structure; $own;)?
                $body
            }
        }
    )*};
}

containers! {
    [M: Module] Frozen<M> => |this, path, each| path.frozen(|path| each!(this.0, path));
    [M: Module + ?Sized] Box<M> => |this, path, each| each!((**this), path);
    [M: Module + ?Sized] &mut M => |this, path, each| each!((**this), path);
    [M: Module] Option<M> => |this, path, each| if let Some(inner) = this { each!(inner, path) },
        |structure| structure.note(this.is_some());
    [M: Module] Vec<M> => |this, path, each| each!(this[..], path);
    [M: Module, const N: usize] [M; N] => |this, path, each| each!(this[..], path);
    [M: Module] [M] => |this, path, each| for (position, inner) in (0..).zip(this) {
        path.enter_position(position, |path| each!(inner, path));
    }, |structure| structure.note(this.len());
    [K: Display, M: Module] BTreeMap<K, M> => |this, path, each| for (key, inner) in this {
        path.enter(key, |path| each!(inner, path));
    }, |structure| structure.note(Vec::from_iter(this.keys().map(K::to_string)));
    [T] Setting<T> => |this, path, each| {}, |structure| structure.cannot_describe::<Self>();
    [T: ?Sized] Skipped<'_, T> => |this, path, each| {}, |structure| structure.cannot_describe::<T>();
}

macro_rules! tuples {
    ($(($($module:ident $field:tt),*))*) => {
        containers! {$(
            [$($module: Module),*] ($($module,)*) => |this, path, each| {
                $(path.enter_position($field, |path| each!(this.$field, path));)*
            };
        )*}
    };
}
tuples! {
    (A 0, B 1) (A 0, B 1, C 2) (A 0, B 1, C 2, D 3) (A 0, B 1, C 2, D 3, E 4) (A 0, B 1, C 2, D 3, E 4, F 5)
    (A 0, B 1, C 2, D 3, E 4, F 5, G 6) (A 0, B 1, C 2, D 3, E 4, F 5, G 6, H 7)
}

macro_rules! hold_no_tensor {
    ($(|$this:ident, $structure:ident| $own:expr => $($plain:ty),*;)*) => {
        containers! { $($([] $plain => |$this, path, each| {}, |$structure| $own;)*)* }
    };
}
hold_no_tensor! {
    |this, structure| structure.note(this) => (), bool, u8, u32, u64, usize, i32, i64, isize, String, DType;
    |this, structure| structure.note(this.to_bits()) => f32, f64;
    |this, structure| structure.setting(this.clone()) => ConvOptions, GridOptions, PoolOptions, ResizeOptions;
}
