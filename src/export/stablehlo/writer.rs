//! Writes the text of a StableHLO function, op by op, in MLIR's generic form.

use std::fmt::{self, Display, Write};

use rustc_hash::FxHashMap;

use crate::export::formula::{Formula, Term};
use crate::hlo::primitive_type;
use crate::types::{DType, Literal, Number};

#[derive(Clone, PartialEq)]
pub struct TensorType {
    /// XLA's number for it. A sort uses one that is no dtype of ours.
    pub element: i32,
    pub sizes: Vec<Formula>,
}

impl TensorType {
    pub fn fixed(dtype: DType, shape: &[usize]) -> TensorType {
        TensorType {
            element: primitive_type(dtype),
            sizes: shape.iter().map(|&size| Formula::fixed(size as i64)).collect(),
        }
    }

    pub fn dtype(&self) -> Option<DType> {
        DType::ALL.into_iter().find(|&dtype| primitive_type(dtype) == self.element)
    }
}

impl Display for TensorType {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("tensor<")?;
        for size in &self.sizes {
            match size.as_fixed() {
                Some(size) => write!(f, "{size}x")?,
                None => f.write_str("?x")?,
            }
        }
        match self.dtype() {
            Some(DType::Bool) => f.write_str("i1>"),
            Some(dtype @ (DType::U8 | DType::U32 | DType::U64)) => write!(f, "ui{}>", 8 * dtype.size()),
            Some(dtype) => write!(f, "{dtype}>"),
            None => f.write_str("ui16>"),
        }
    }
}

#[derive(Clone)]
pub struct Value {
    pub name: String,
    pub ty: TensorType,
}

pub fn list<T: Display>(items: impl IntoIterator<Item = T>) -> String {
    Vec::from_iter(items.into_iter().map(|item| item.to_string())).join(", ")
}

/// The attribute for a list of `i64`s.
pub fn array(items: &[i64]) -> String {
    if items.is_empty() { "array<i64>".into() } else { format!("array<i64: {}>", list(items)) }
}

/// `None` if one of them varies.
pub fn fixed(numbers: &[Formula]) -> Option<Vec<i64>> {
    numbers.iter().map(Formula::as_fixed).collect()
}

pub fn declared(values: &[Value]) -> String {
    list(values.iter().map(|value| format!("{}: {}", value.name, value.ty)))
}

#[derive(Default)]
pub struct Writer {
    /// The ops of the block that is being written.
    pub block: String,
    /// Those that compute from the variables. They start `main`, so that all of its regions can use them.
    pub prelude: String,
    /// The functions that `main` calls.
    pub functions: String,
    /// An `i64` for each.
    pub variables: Vec<Value>,
    /// What the prelude has, by a description of it.
    computed: FxHashMap<String, Value>,
    names: usize,
}

impl Writer {
    pub fn new_name(&mut self, prefix: &str) -> String {
        self.names += 1;
        format!("{prefix}{}", self.names)
    }

    pub fn new_value(&mut self, ty: TensorType) -> Value {
        Value { name: self.new_name("%v"), ty }
    }

    /// `op` has its dialect's name only if that is not `stablehlo`.
    pub fn ops(
        &mut self,
        op: &str,
        operands: &[Value],
        regions: &[String],
        attributes: &str,
        types: &[TensorType],
    ) -> Vec<Value> {
        let results = Vec::from_iter(types.iter().map(|ty| self.new_value(ty.clone())));
        let names = |values: &[Value]| list(values.iter().map(|value| &value.name));
        let assigned = if results.is_empty() { String::new() } else { names(&results) + " = " };
        let dialect = if op.contains('.') { "" } else { "stablehlo." };
        let regions = if regions.is_empty() { String::new() } else { format!(" ({})", list(regions)) };
        let attributes = if attributes.is_empty() { String::new() } else { format!(" {{{attributes}}}") };
        let operand_types = list(operands.iter().map(|operand| &operand.ty));
        _ = writeln!(
            self.block,
            "  {assigned}\"{dialect}{op}\"({}){regions}{attributes} : ({operand_types}) -> ({})",
            names(operands),
            list(types)
        );
        results
    }

    pub fn op(&mut self, op: &str, operands: &[Value], attributes: &str, ty: &TensorType) -> Value {
        self.ops(op, operands, &[], attributes, std::slice::from_ref(ty)).remove(0)
    }

    pub fn convert(&mut self, x: Value, dtype: DType) -> Value {
        let ty = TensorType { element: primitive_type(dtype), ..x.ty.clone() };
        if ty == x.ty { x } else { self.op("convert", &[x], "", &ty) }
    }

    pub fn element(&mut self, bits: u64, ty: &TensorType) -> Value {
        let text = match ty.dtype().map(|dtype| (dtype, dtype.decode(bits))) {
            Some((DType::Bool, _)) => (bits != 0).to_string(),
            Some((dtype, Number::Float(_))) => format!("0x{bits:0digits$X}", digits = 2 * dtype.size()),
            Some((_, Number::Int(number))) => number.to_string(),
            None => bits.to_string(),
        };
        self.op("constant", &[], &format!("value = dense<{text}> : {ty}"), ty)
    }

    pub fn literal(&mut self, literal: &Literal) -> Value {
        // Versions of MLIR differ on how they pack bits.
        let dtype = literal.ty().dtype;
        let ty = TensorType::fixed(if dtype == DType::Bool { DType::U8 } else { dtype }, &literal.ty().shape);
        let mut digits = String::with_capacity(2 * literal.bytes().len());
        literal.bytes().iter().for_each(|byte| _ = write!(digits, "{byte:02X}"));
        let stored = self.op("constant", &[], &format!("value = dense<\"0x{digits}\"> : {ty}"), &ty);
        self.convert(stored, dtype)
    }

    /// What `write` adds to the prelude, the first time that it is asked for by this description.
    pub fn in_prelude(&mut self, description: String, write: impl FnOnce(&mut Writer) -> Value) -> Value {
        if let Some(known) = self.computed.get(&description) {
            return known.clone();
        }
        let outer = std::mem::take(&mut self.block);
        let value = write(self);
        self.prelude += &std::mem::replace(&mut self.block, outer);
        self.computed.insert(description, value.clone());
        value
    }

    /// The formula's polynomial, as an `i64`.
    pub fn number(&mut self, formula: &Formula) -> Value {
        let ty = TensorType::fixed(DType::I64, &[]);
        self.in_prelude(format!("{:?}", formula.terms), |writer| {
            let mut sum = writer.element(0, &ty);
            for Term { coefficient, factors } in &formula.terms {
                let mut product = writer.element(*coefficient as u64, &ty);
                for &variable in factors {
                    product = writer.op(
                        "multiply",
                        &[product, writer.variables[variable as usize].clone()],
                        "",
                        &ty,
                    );
                }
                sum = writer.op("add", &[sum, product], "", &ty);
            }
            sum
        })
    }

    /// A vector of `i64`s.
    pub fn numbers(&mut self, formulas: &[Formula]) -> Value {
        let parts = Vec::from_iter(formulas.iter().map(|formula| self.number(formula)));
        self.in_prelude(format!("[{}]", list(parts.iter().map(|part| &part.name))), |writer| {
            writer.vector(&parts)
        })
    }

    /// Of single integers, as `i64`s.
    pub fn vector(&mut self, numbers: &[Value]) -> Value {
        let mut parts = Vec::new();
        for number in numbers {
            let number = self.convert(number.clone(), DType::I64);
            parts.push(self.op("reshape", &[number], "", &TensorType::fixed(DType::I64, &[1])));
        }
        self.op("concatenate", &parts, "dimension = 0 : i64", &TensorType::fixed(DType::I64, &[parts.len()]))
    }
}
