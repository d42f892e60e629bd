//! Numbers that follow from an export's variables: the sizes of its axes, and then the position of its caches if it has any.

use std::fmt::Write;

use crate::hlo::messages;
use crate::types::{DType, Number};

messages! {
    /// A polynomial with whole coefficients, or one over that.
    Formula {
        1 terms: Vec<Term> as (message, repeated),
        2 is_reciprocal: bool as (bool),
    }
    Term {
        1 coefficient: i64 as (sint64),
        /// The variables that it multiplies, by their numbers. A square has one twice.
        2 factors: Vec<u32> as (uint32, repeated),
    }
}

impl Formula {
    pub fn fixed(number: i64) -> Formula {
        Formula { terms: vec![Term { coefficient: number, factors: Vec::new() }], is_reciprocal: false }
    }

    pub fn as_fixed(&self) -> Option<i64> {
        self.terms.iter().all(|term| term.factors.is_empty()).then(|| self.at(&[])).flatten()
    }

    pub fn uses(&self, variable: usize) -> bool {
        self.terms.iter().any(|term| term.factors.contains(&(variable as u32)))
    }

    /// The polynomial's value, unless that overflows or a variable is missing.
    pub fn at(&self, point: &[usize]) -> Option<i64> {
        let value = |term: &Term| {
            let factor =
                |product: i64, &variable: &u32| product.checked_mul(*point.get(variable as usize)? as i64);
            term.factors.iter().try_fold(term.coefficient, factor)
        };
        self.terms.iter().try_fold(0, |sum: i64, term| sum.checked_add(value(term)?))
    }

    /// As an element of `dtype`.
    pub fn bits_at(&self, point: &[usize], dtype: DType) -> Option<u64> {
        let whole = self.at(point)?;
        Some(dtype.encode(if self.is_reciprocal {
            Number::Float(1.0 / whole as f64)
        } else {
            Number::Int(whole.into())
        }))
    }

    /// Such as `0 + 2*batch*length - 1`.
    pub fn text(&self, names: &[&str]) -> String {
        let mut text = String::from("0");
        for Term { coefficient, factors } in &self.terms {
            _ = write!(text, " {} {}", if *coefficient < 0 { '-' } else { '+' }, coefficient.unsigned_abs());
            factors.iter().for_each(|&variable| _ = write!(text, "*{}", names[variable as usize]));
        }
        text
    }
}

/// The points at which a function is recorded: a grid, which decides each formula, and then others that test it.
#[derive(Clone, Debug)]
pub struct Samples {
    /// For each variable, its first value in the grid, and whether it has three there or two. With three it may be squared.
    axes: Vec<(usize, bool)>,
    pub points: Vec<Vec<usize>>,
}

impl Samples {
    pub fn new(axes: Vec<(usize, bool)>, tests: Vec<Vec<usize>>) -> Samples {
        let mut points = vec![Vec::new()];
        for &(first, has_square) in &axes {
            let values = first..first + 2 + usize::from(has_square);
            let longer = |point: Vec<usize>| values.clone().map(move |value| [&point[..], &[value]].concat());
            points = points.into_iter().flat_map(longer).collect();
        }
        for test in tests {
            if !points.contains(&test) {
                points.push(test);
            }
        }
        Samples { axes, points }
    }

    /// The formula that gives these values, one for each point.
    pub fn fit(&self, values: &[i64]) -> Option<Formula> {
        if values.iter().all(|&value| value == values[0]) {
            return Some(Formula::fixed(values[0]));
        }
        let formula = self.interpolate(values)?;
        self.points
            .iter()
            .zip(values)
            .all(|(point, &value)| formula.at(point) == Some(value))
            .then_some(formula)
    }

    /// Likewise for the elements of `dtype` with these bits.
    pub fn fit_elements(&self, bits: &[u64], dtype: DType) -> Option<Formula> {
        [false, true].into_iter().find_map(|is_reciprocal| {
            let whole = |&bits: &u64| match dtype.decode(bits) {
                Number::Int(number) => number as i64,
                Number::Float(number) => if is_reciprocal { number.recip() } else { number }.round() as i64,
            };
            let formula =
                Formula { is_reciprocal, ..self.interpolate(&Vec::from_iter(bits.iter().map(whole)))? };
            let fits = |(point, &bits): (&Vec<usize>, &u64)| formula.bits_at(point, dtype) == Some(bits);
            self.points.iter().zip(bits).all(fits).then_some(formula)
        })
    }

    /// Through the grid. Along one axis after another, values become the coefficients of that variable's powers.
    fn interpolate(&self, values: &[i64]) -> Option<Formula> {
        let counts = Vec::from_iter(self.axes.iter().map(|&(_, has_square)| 2 + usize::from(has_square)));
        let mut grid =
            Vec::from_iter(values[..counts.iter().product()].iter().map(|&value| i128::from(value)));
        for (axis, &(first, has_square)) in self.axes.iter().enumerate() {
            let x = first as i128;
            let stride: usize = counts[axis + 1..].iter().product();
            for start in (0..grid.len()).filter(|offset| (offset / stride).is_multiple_of(counts[axis])) {
                let rise = grid[start + stride] - grid[start];
                let mut square = 0;
                if has_square {
                    square = (grid[start + 2 * stride] - grid[start + stride] - rise) / 2;
                    grid[start + 2 * stride] = square;
                }
                let linear = rise - square.checked_mul(2 * x + 1)?;
                grid[start + stride] = linear;
                grid[start] -= (linear + square * x).checked_mul(x)?;
            }
        }
        let mut terms = Vec::new();
        for (offset, &coefficient) in
            grid.iter().enumerate().rev().filter(|&(_, &coefficient)| coefficient != 0)
        {
            let powers = crate::types::position_at(&counts, offset);
            let factors = (0..)
                .zip(powers)
                .flat_map(|(variable, power)| std::iter::repeat_n(variable, power))
                .collect();
            terms.push(Term { coefficient: coefficient.try_into().ok()?, factors });
        }
        Some(Formula { terms, is_reciprocal: false })
    }
}
