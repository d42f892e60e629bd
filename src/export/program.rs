//! An export as `program.markstep` holds it: a protocol buffer. Its fields, the text form of graphs and the order of a graph's
//! [numbers](super::template) are export format 1.

use super::formula::Formula;
use super::template::{self, Substitution};
use crate::hlo::messages;
use crate::ir::{Graph, Op, Origin};
use crate::types::{DType, Literal, Type};

pub const FORMAT: u32 = 1;

pub const PROGRAM_FILE: &str = "program.markstep";
pub const WEIGHTS_FILE: &str = "weights.safetensors";

pub const RANDOM_KEY: &str = "random_key";
pub const POSITION: &str = "cache.position";
/// What each cache holds, as the last part of a name.
pub const CACHE_PARTS: [&str; 3] = ["keys", "values", "mask"];

messages! {
    /// The graph takes the weights, the inputs, any random key, the tensors of each cache, and the constants. It gives the results, and
    /// with caches then their new position and their new tensors.
    Program {
        1 format: u32 as (uint32),
        2 axes: Vec<Axis> as (message, repeated),
        3 weights: Vec<String> as (string, repeated),
        4 inputs: Vec<Input> as (message, repeated),
        5 takes_key: bool as (bool),
        /// How many tensors each has.
        6 caches: Vec<u32> as (uint32, repeated),
        7 capacity: u64 as (uint64),
        /// The position of the caches after a call.
        8 end: Formula as (message, required),
        /// The little-endian bytes of each.
        9 constants: Vec<Vec<u8>> as (bytes, repeated),
        10 graph: String as (string),
        11 substitutions: Vec<Substitution> as (message, repeated),
        /// The bits of the graph's run-time scalars.
        12 scalars: Vec<u64> as (fixed64, repeated),
        13 scalar_substitutions: Vec<Substitution> as (message, repeated),
        /// The XXH3-64 of the message with 0 here.
        14 checksum: u64 as (fixed64),
    }
    Axis {
        1 name: String as (string),
        2 least: u64 as (uint64),
        3 greatest: u64 as (uint64),
    }
    Input {
        1 name: String as (string),
        /// For each of its axes, the number of the export's axis that it is, or -1.
        2 axes: Vec<i32> as (sint32, repeated),
    }
}

impl Program {
    pub fn checksum(&self) -> u64 {
        xxhash_rust::xxh3::xxh3_64(&prost::Message::encode_to_vec(&Program { checksum: 0, ..self.clone() }))
    }

    pub fn cache_names(&self) -> impl Iterator<Item = String> {
        let names = |(cache, &count): (usize, &u32)| {
            CACHE_PARTS.iter().take(count as usize).map(move |part| format!("cache.{cache}.{part}"))
        };
        self.caches.iter().enumerate().flat_map(names)
    }

    /// Those of the graph's inputs before the constants.
    pub fn parameter_names(&self) -> Vec<String> {
        let inputs = self.inputs.iter().map(|input| input.name.clone());
        let key = self.takes_key.then(|| RANDOM_KEY.into());
        self.weights.iter().cloned().chain(inputs).chain(key).chain(self.cache_names()).collect()
    }

    /// How many of the graph's outputs are the function's own.
    pub fn result_count(&self, graph: &Graph) -> Option<usize> {
        graph.outputs.len().checked_sub(self.cache_names().count() + usize::from(!self.caches.is_empty()))
    }

    /// `None` unless they fill the graph's last inputs.
    pub fn constants(&self, graph: &Graph) -> Option<Vec<Literal>> {
        let types = graph.types_of(graph.inputs().get(self.parameter_names().len()..)?);
        let literal = |(&ty, bytes): (&&Type, &Vec<u8>)| {
            (ty.bytes() == bytes.len()).then(|| Literal::from_bytes(ty.clone(), bytes.clone()))
        };
        (types.len() == self.constants.len()).then_some(())?;
        types.iter().zip(&self.constants).map(literal).collect()
    }

    /// `graph` is the program's own.
    pub fn graph_at(&self, graph: &Graph, point: &[usize]) -> Result<Graph, String> {
        template::instantiate(graph, &self.substitutions, point)
    }

    pub fn scalars_at(&self, graph: &Graph, point: &[usize]) -> Result<Vec<u64>, String> {
        let dtypes = scalar_dtypes(graph);
        let mut scalars = self.scalars.clone();
        for Substitution { number, formula } in &self.scalar_substitutions {
            let (scalar, &(dtype, _)) = scalars
                .get_mut(*number as usize)
                .zip(dtypes.get(*number as usize))
                .ok_or("a scalar is missing")?;
            *scalar = formula.bits_at(point, dtype).ok_or("a number would be out of range")?;
        }
        Ok(scalars)
    }
}

/// That of each run-time scalar, with its origin.
pub fn scalar_dtypes(graph: &Graph) -> Vec<(DType, Option<Origin>)> {
    let mut dtypes = vec![(DType::U64, None); graph.scalar_count()];
    for (_, node) in graph.iter() {
        if let Op::Scalar(number, ty) = &node.op {
            dtypes[*number] = (ty.dtype, node.origin);
        }
    }
    dtypes
}
