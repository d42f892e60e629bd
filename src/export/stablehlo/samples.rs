//! One instruction, as it was lowered at each sample. Any number of it can so be read as a formula.

use super::writer::TensorType;
use crate::export::formula::{Formula, Samples};
use crate::hlo::proto::{Instruction, Shape};

pub type Outcome<T> = Result<T, String>;

pub struct Sampled<'a> {
    pub each: Vec<&'a Instruction>,
    pub samples: &'a Samples,
}

impl<'a> Sampled<'a> {
    /// For what is the same at every sample.
    pub fn first(&self) -> &'a Instruction {
        self.each[0]
    }

    pub fn varies_too_much(&self) -> String {
        format!("`{}` cannot vary with the axes as it does here", self.first().opcode)
    }

    pub fn numbers(&self, read: impl Fn(&Instruction) -> Vec<i64>) -> Outcome<Vec<Formula>> {
        let all = Vec::from_iter(self.each.iter().map(|instruction| read(instruction)));
        let fit = |position: usize| {
            let values: Option<Vec<i64>> = all.iter().map(|numbers| numbers.get(position).copied()).collect();
            values.and_then(|values| self.samples.fit(&values)).ok_or_else(|| self.varies_too_much())
        };
        (0..all[0].len()).map(fit).collect()
    }

    /// That of its array, or of each array of its tuple.
    pub fn types(&self) -> Outcome<Vec<TensorType>> {
        let ty = |(number, shape): (usize, &Shape)| {
            let sizes = self.numbers(|instruction| arrays(&instruction.shape)[number].dimensions.clone())?;
            Ok(TensorType { element: shape.element_type, sizes })
        };
        arrays(&self.first().shape).iter().enumerate().map(ty).collect()
    }
}

/// No tuple holds another.
fn arrays(shape: &Shape) -> &[Shape] {
    if shape.layout.is_some() { std::slice::from_ref(shape) } else { &shape.tuple_shapes }
}
