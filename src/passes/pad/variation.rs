//! Which of a form's quantities vary, and which vary together. It is all that padding learns from earlier steps.
//!
//! Quantities are in one class while they have been equal in every step. So axes that must be equal always are, and a class can
//! only split, or start to vary.

use indexmap::IndexSet;
use rustc_hash::FxBuildHasher;

use super::form::Quantity;

#[derive(Clone, PartialEq)]
pub struct Variation {
    /// For each quantity. Classes are numbered in the order of their first members.
    pub class_of: Vec<u32>,
    pub classes: Vec<Class>,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Class {
    /// In the form's first step.
    pub first: Quantity,
    pub varies: bool,
}

impl Variation {
    /// Of a form's first step.
    pub fn new(quantities: &[Quantity]) -> Variation {
        let mut values = IndexSet::<_, FxBuildHasher>::default();
        let class_of = quantities.iter().map(|&quantity| values.insert_full(quantity).0 as u32).collect();
        let classes = values.into_iter().map(|first| Class { first, varies: false }).collect();
        Variation { class_of, classes }
    }

    /// After one more step, or `None` if that fits it as it is.
    pub fn refined(&self, quantities: &[Quantity]) -> Option<Variation> {
        let mut parts = IndexSet::<_, FxBuildHasher>::default();
        let mut class_of = Vec::with_capacity(quantities.len());
        for (&number, &quantity) in self.class_of.iter().zip(quantities) {
            let old = self.classes[number as usize];
            let class = Class { varies: old.varies || quantity != old.first, ..old };
            // Each setting that varies becomes a scalar of its own, so it does not matter which are equal.
            let size = quantity.size();
            class_of.push(parts.insert_full((number, class, size)).0 as u32);
        }
        let classes = parts.into_iter().map(|(_, class, _)| class).collect();
        Some(Variation { class_of, classes }).filter(|refined| refined != self)
    }

    /// Whether these are the quantities of the form's first step.
    pub fn is_first(&self, quantities: &[Quantity]) -> bool {
        let firsts = self.class_of.iter().map(|&number| self.classes[number as usize].first);
        firsts.eq(quantities.iter().copied())
    }

    pub fn has_any(&self) -> bool {
        self.classes.iter().any(|class| class.varies)
    }
}
