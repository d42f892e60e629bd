//! Custom calls, and the attributes of the functions that they stand in for.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::str::FromStr;

use crate::types::{Axes, Type};

/// A custom call. Its operands are row-major.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Kernel {
    pub name: String,
    pub settings: Settings,
    /// They are a tuple unless there is exactly one.
    pub results: Vec<Type>,
    /// For each of the first results, its axes as they lie in memory, outermost first. The others are row-major.
    pub layouts: Vec<Axes>,
}

/// What a kernel is told beside its operands.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Settings {
    /// For a handler of XLA's typed FFI, which gets the words as a constant ahead of the operands.
    Description(Vec<i64>),
    /// For a custom call that XLA knows itself, as its backend config.
    Config(String),
}

impl Kernel {
    /// A call of an FFI handler, with row-major results.
    pub fn described(name: &str, description: Vec<i64>, results: Vec<Type>) -> Kernel {
        Kernel {
            name: name.into(),
            settings: Settings::Description(description),
            results,
            layouts: Vec::new(),
        }
    }
}

/// What a [`Function`](super::Function) says about its body, for a kernel or a pass that does not read that. Names and values
/// are single words.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Attributes(BTreeMap<String, String>);

impl Attributes {
    /// A flag: the leading axes of the operands and the results are a batch that broadcasts. Batching adds one more such
    /// axis to each, of size 1 in an operand that the rows share, and keeps the name and the attributes.
    pub const BROADCASTS: &str = "broadcasts";
    /// The number of a result that the function's kernels sum over each leading axis on which it has size 1. A sum over a batch
    /// then moves into the call.
    pub const SUMMED_RESULT: &str = "summed_result";
    /// A flag: the results keep their true elements when the operands are padded with zeros. Padding then resizes the body,
    /// which may hold no number that follows from a size, and keeps the name and the attributes.
    pub const IGNORES_ZERO_PADDING: &str = "ignores_zero_padding";

    /// The key under which a user's kernel is registered: its name, `#` and a number.
    pub const CUSTOM_KERNEL: &str = "custom_kernel";

    /// A flag of such a kernel: its body only gives the types of its results, and must never run.
    pub const OPAQUE: &str = "opaque";
    /// How many of such a kernel's first operands have independent rows along their leading axes, as all of its results then do.
    pub const ROW_OPERANDS: &str = "row_operands";
    /// How many of those operands' last axes make one row.
    pub const ROW_AXES: &str = "row_axes";

    pub fn with(mut self, name: &str, value: impl Display) -> Attributes {
        self.0.insert(name.into(), value.to_string());
        self
    }

    /// With the flag of this name, if it `is_set`.
    pub fn with_flag(self, name: &str, is_set: bool) -> Attributes {
        if is_set { self.with(name, true) } else { self }
    }

    /// `None` if it is missing, or is not a `T`.
    pub fn get<T: FromStr>(&self, name: &str) -> Option<T> {
        self.0.get(name)?.parse().ok()
    }

    pub fn text(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(String::as_str)
    }

    pub fn has_flag(&self, name: &str) -> bool {
        self.get(name) == Some(true)
    }

    pub fn iter(&self) -> impl Iterator<Item = (&String, &String)> {
        self.0.iter()
    }
}

/// `text` as a string of MLIR, in which backend configs and StableHLO are written.
pub fn mlir_string(text: &str) -> String {
    let escaped = |byte: u8| match byte {
        b' '..=b'~' if byte != b'"' && byte != b'\\' => char::from(byte).to_string(),
        _ => format!("\\{byte:02X}"),
    };
    format!("\"{}\"", String::from_iter(text.bytes().map(escaped)))
}
