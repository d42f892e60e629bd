//! What an op requires of its data, which only the device can see.

use std::ops::RangeInclusive;

use crate::types::Site;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Check {
    /// The user's name for the op that needs the data.
    pub op: &'static str,
    pub requirement: Requirement,
    /// The user's line, inside a function. Outside one it is no part of the step, so that two lines share a plan.
    pub site: Option<Site>,
}

/// What each element must be.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Requirement {
    /// In `0..size`.
    Index {
        size: usize,
    },
    /// In `-size..size`.
    SignedIndex {
        size: usize,
    },
    /// Where `len` elements fit in `size`. A negative start counts from the end.
    Start {
        size: usize,
        len: usize,
    },
    /// In `0..classes`, or `ignored`.
    Label {
        classes: usize,
        ignored: i64,
    },
    /// In `0..=most`. `noun` says what it is.
    UpTo {
        noun: &'static str,
        most: usize,
    },
    /// An integer other than 0.
    Divisor,
    /// 0 or 1.
    Mask,
    /// From 0 to 1.
    Probability,
    /// The greatest of a row of logits, which can be sampled unless this is NaN or `-inf`.
    GreatestLogit,
    /// A normal `f32` above 0, or an infinity.
    Positive,
    NotNegative,
}

impl Requirement {
    /// Those of its numbers that are sizes.
    pub fn sizes_mut(&mut self) -> Vec<&mut usize> {
        match self {
            Requirement::Index { size } | Requirement::SignedIndex { size } => vec![size],
            Requirement::Start { size, len } => vec![size, len],
            Requirement::Label { classes: size, .. } | Requirement::UpTo { most: size, .. } => vec![size],
            Requirement::Divisor
            | Requirement::Mask
            | Requirement::Probability
            | Requirement::Positive
            | Requirement::NotNegative
            | Requirement::GreatestLogit => Vec::new(),
        }
    }

    /// An element is good if it lies in any of these.
    pub fn ranges(self) -> Vec<RangeInclusive<f64>> {
        let below = |size: usize| 0.0..=size as f64 - 1.0;
        match self {
            Requirement::Index { size } => vec![below(size)],
            Requirement::SignedIndex { size } => vec![-(size as f64)..=size as f64 - 1.0],
            Requirement::Start { size, len } => {
                vec![0.0..=size as f64 - len as f64, -(size as f64)..=-(len.max(1) as f64)]
            }
            Requirement::Label { classes, ignored } => {
                vec![below(classes), ignored as f64..=ignored as f64]
            }
            Requirement::UpTo { most, .. } => vec![0.0..=most as f64],
            Requirement::Divisor => vec![f64::MIN..=-1.0, 1.0..=f64::MAX],
            Requirement::Mask => vec![0.0..=0.0, 1.0..=1.0],
            Requirement::Probability => vec![0.0..=1.0],
            Requirement::Positive => vec![f32::MIN_POSITIVE.into()..=f64::INFINITY],
            Requirement::NotNegative => vec![0.0..=f64::INFINITY],
            Requirement::GreatestLogit => vec![f64::MIN..=f64::INFINITY],
        }
    }

    /// Says what is wrong with an element.
    pub fn complaint(self, value: f64) -> String {
        let value = shown(value);
        match self {
            Requirement::Index { size } | Requirement::SignedIndex { size } => {
                format!("index {value} is out of range for size {size}")
            }
            Requirement::Start { size, len } => {
                format!("{len} elements from {value} do not fit in size {size}")
            }
            Requirement::Label { classes, .. } => {
                format!("label {value} is out of range for {classes} classes")
            }
            Requirement::UpTo { noun, most } => format!("{noun} must be from 0 to {most}, got {value}"),
            Requirement::Divisor => format!("an integer cannot be divided by {value}"),
            Requirement::Mask => format!("a mask must hold only 0 and 1, got {value}"),
            Requirement::Probability => format!("a probability must be from 0 to 1, got {value}"),
            Requirement::Positive => format!("needs a number above 0, got {value}"),
            Requirement::NotNegative => format!("needs a number of at least 0, got {value}"),
            Requirement::GreatestLogit => format!("cannot sample from a row whose greatest logit is {value}"),
        }
    }
}

/// An element reaches the host as an `f64`. It is shown without the digits that this has added, or may have changed.
fn shown(value: f64) -> String {
    let holds_every_integer = value.abs() < 2f64.powi(f64::MANTISSA_DIGITS as i32);
    if value.is_finite() && !holds_every_integer {
        format!("{value:.6e}")
    } else if value.fract() != 0.0 && f64::from(value as f32) == value {
        (value as f32).to_string()
    } else {
        value.to_string()
    }
}
