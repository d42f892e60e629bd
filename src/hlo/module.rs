//! Whole modules: their entry computation, and its parameters.

use prost::Message;

use super::builder::Builder;
use super::{instructions, proto};
use crate::ir::Graph;
use crate::target::Target;
use crate::types::Literal;

/// With the CPU's guards, which are right on every device.
#[cfg(any(test, feature = "internals", feature = "xla-rs"))]
pub fn lower(graph: &Graph, donations: &[(usize, usize)]) -> Vec<u8> {
    lower_for(graph, donations, &Target { has_slow_topk_op: false, ..Target::CPU })
}

/// `donations` pairs the number of an input with that of an output which may take over its memory.
pub fn lower_for(graph: &Graph, donations: &[(usize, usize)], target: &Target) -> Vec<u8> {
    let mut builder = Builder::new(target);
    builder.computation("main", &graph.parameter_types(), |builder, parameters| {
        let outputs = instructions::graph(builder, graph, parameters);
        builder.tuple(&outputs)
    });
    encode(builder, donations)
}

/// The computation built last is the entry.
pub fn encode(builder: Builder, donations: &[(usize, usize)]) -> Vec<u8> {
    let alias = |&(input, output): &(usize, usize)| proto::Alias {
        output_shape_index: vec![output as i64],
        parameter_number: input as i64,
        kind: proto::Alias::MAY_ALIAS,
    };
    let entry = builder.computations.last().expect("the entry computation was just built");
    let module = proto::Module {
        name: "markstep".into(),
        entry_computation_id: entry.id,
        entry_computation_name: entry.name.clone(),
        host_program_shape: entry.program_shape.clone(),
        input_output_alias: Some(proto::Aliases { entries: donations.iter().map(alias).collect() }),
        computations: builder.computations,
    };
    module.encode_to_vec()
}

/// Gives the first parameters `names`, and turns the rest into `constants`.
pub fn bind(hlo: &[u8], names: &[String], constants: &[&Literal]) -> Vec<u8> {
    let mut module = proto::Module::decode(hlo).expect("the module is one that markstep lowered");
    let entry = module.computations.last_mut().expect("a module has its entry computation");
    for instruction in entry.instructions.iter_mut().filter(|instruction| instruction.opcode == "parameter") {
        let number = instruction.parameter_number as usize;
        if number >= names.len() {
            let constant = constants[number - names.len()];
            (instruction.opcode, instruction.parameter_number) = ("constant".into(), 0);
            instruction.literal = Some(Box::new(proto::Literal::array(constant.ty(), constant.bits())));
        }
        // An instruction's name must be unique, and a user's could be `add.5`.
        instruction.name = format!("{}.{}", names.get(number).unwrap_or(&instruction.opcode), instruction.id);
    }
    for shape in [&mut entry.program_shape, &mut module.host_program_shape].into_iter().flatten() {
        shape.parameters.truncate(names.len());
        shape.parameter_names = names.to_vec();
    }
    module.encode_to_vec()
}
