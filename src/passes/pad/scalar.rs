//! The run-time scalars of a padded graph, as formulas. The same ones then serve every step in its buckets.

use super::form::Quantity;
use crate::types::{DType, Number};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Term {
    Fixed(usize),
    /// The step's quantity with this number.
    Quantity(usize),
    /// An earlier scalar.
    Scalar(usize),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Scalar {
    /// The exact graph's, with this number.
    Old(usize),
    Plain(Term),
    Sum(Term, Term),
    /// At most the greatest of this dtype.
    Difference(Term, Term, DType),
}

/// The bits of each, for a step with these quantities. An old one is 0 here.
pub fn evaluate(scalars: &[Scalar], quantities: &[Quantity]) -> Vec<u64> {
    let mut values = Vec::with_capacity(scalars.len());
    for &scalar in scalars {
        let value = |term: Term| match term {
            Term::Fixed(size) => size as u64,
            Term::Quantity(number) => quantities[number].bits(),
            Term::Scalar(number) => values[number],
        };
        values.push(match scalar {
            Scalar::Old(_) => 0,
            Scalar::Plain(term) => value(term),
            Scalar::Sum(a, b) => value(a) + value(b),
            Scalar::Difference(a, b, dtype) => {
                let difference = i128::from(value(a)) - i128::from(value(b));
                dtype.encode(Number::Int(difference.min(dtype.bounds().1.as_int())))
            }
        });
    }
    values
}
