//! A StableHLO module as the flatbuffer that `jax.export.deserialize` reads. Slots are those of JAX's `serialization.fbs`.

use flatbuffers::{
    FlatBufferBuilder, TableFinishedWIPOffset, VOffsetT, WIPOffset, field_index_to_field_offset,
};

use super::program::Program;
use super::record::check_length;
use super::stablehlo::{Port, Translation};
use crate::types::{DType, Error, Result};

/// The last version with only the fields that are used here. JAX reads all earlier ones.
const SERIALIZATION_VERSION: u16 = 4;
const CALLING_CONVENTION: u16 = 10;

type Table = WIPOffset<TableFinishedWIPOffset>;

/// A `PyTreeDefKind`.
#[derive(Clone, Copy)]
enum Node {
    Leaf = 0,
    Tuple = 2,
    Dict = 4,
}

fn slot(index: VOffsetT) -> VOffsetT {
    field_index_to_field_offset(index)
}

/// It is called with one dict of all its parameters. It gives a tuple of its results, or with caches a pair of that and a dict of those.
pub fn serialize(
    program: &Program,
    Translation { text, parameters, results, state }: &Translation,
) -> Result<Vec<u8>> {
    check_length(text.len() + (1 << 10) * parameters.len())?;
    if u16::try_from(parameters.len()).is_err() {
        return Err(Error::Compile(format!("JAX's format holds at most {} parameters", u16::MAX)));
    }
    let b = &mut FlatBufferBuilder::new();
    let axes = Vec::from_iter(program.axes.iter().map(|axis| axis.name.as_str()));
    let outputs = Vec::from_iter(results.iter().chain(state));

    let arguments = leaves(b, Node::Dict, parameters);
    let positional = tree(b, Node::Tuple, &[arguments], &[]);
    let keywords = tree(b, Node::Dict, &[], &[]);
    let in_tree = tree(b, Node::Tuple, &[positional, keywords], &[]);
    let mut out_tree = leaves(b, Node::Tuple, results);
    if !state.is_empty() {
        let state = leaves(b, Node::Dict, state);
        out_tree = tree(b, Node::Tuple, &[out_tree, state], &[]);
    }
    let in_avals = Vec::from_iter(parameters.iter().map(|port| abstract_value(b, port, &axes)));
    let out_avals = Vec::from_iter(outputs.iter().map(|port| abstract_value(b, port, &axes)));
    // With all of its defaults, this is a sharding that is left open, and also the waiver of the check that the platform is the CPU.
    let start = b.start_table();
    let blank = b.end_table(start);
    let tables = [
        (3, in_avals),
        (5, out_avals),
        (7, vec![blank; parameters.len()]),
        (8, vec![blank; outputs.len()]),
        (12, vec![blank]),
    ]
    .map(|(index, tables)| (index, b.create_vector(&tables)));
    let name = b.create_string("main");
    let platform = b.create_string("cpu");
    let platforms = b.create_vector(&[platform]);
    let module = b.create_vector(text.as_bytes());
    let kept_parameters = b.create_vector_from_iter(0..parameters.len() as u16);

    let start = b.start_table();
    b.push_slot_always(slot(0), SERIALIZATION_VERSION);
    b.push_slot_always(slot(1), name);
    b.push_slot_always(slot(2), in_tree);
    b.push_slot_always(slot(4), out_tree);
    for (index, vector) in tables {
        b.push_slot_always(slot(index), vector);
    }
    let devices = 1i16;
    b.push_slot_always(slot(6), devices);
    b.push_slot_always(slot(9), platforms);
    b.push_slot_always(slot(13), module);
    b.push_slot_always(slot(14), CALLING_CONVENTION);
    b.push_slot_always(slot(15), kept_parameters);
    // With this, JAX refines the shapes before it compiles.
    b.push_slot_always(slot(16), !axes.is_empty());
    let exported = b.end_table(start);
    b.finish_minimal(exported);
    Ok(b.finished_data().to_vec())
}

fn leaves(b: &mut FlatBufferBuilder, node: Node, ports: &[Port]) -> Table {
    let leaf = tree(b, Node::Leaf, &[], &[]);
    tree(b, node, &vec![leaf; ports.len()], &Vec::from_iter(ports.iter().map(|port| port.name.as_str())))
}

fn tree(b: &mut FlatBufferBuilder, node: Node, children: &[Table], names: &[&str]) -> Table {
    let children = b.create_vector(children);
    let names = Vec::from_iter(names.iter().map(|name| b.create_string(name)));
    let names = b.create_vector(&names);
    let start = b.start_table();
    b.push_slot_always(slot(0), node as i8);
    b.push_slot_always(slot(1), children);
    b.push_slot_always(slot(2), names);
    b.end_table(start)
}

fn abstract_value(b: &mut FlatBufferBuilder, port: &Port, axes: &[&str]) -> Table {
    let sizes = Vec::from_iter(port.ty.sizes.iter().map(|size| b.create_string(&size.text(axes))));
    let shape = b.create_vector(&sizes);
    let dtype: i8 = match port.ty.dtype().expect("a parameter or a result has one of markstep's dtypes") {
        DType::Bool => 0,
        DType::I8 => 1,
        DType::I16 => 2,
        DType::I32 => 3,
        DType::I64 => 4,
        DType::U8 => 5,
        DType::U32 => 7,
        DType::U64 => 8,
        DType::F16 => 9,
        DType::F32 => 10,
        DType::F64 => 11,
        DType::BF16 => 14,
    };
    let start = b.start_table();
    b.push_slot_always(slot(1), shape);
    b.push_slot_always(slot(2), dtype);
    b.end_table(start)
}
