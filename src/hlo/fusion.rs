//! The functions that a pass has made one kernel, as fusions. A config has XLA compile one with Triton.

use serde_json::{Value as Json, json};

use super::builder::{Builder, Value};
use super::guard;
use crate::ir::{Function, Node, PerNode};
use crate::types::Type;

/// A block of threads takes rows until it has this many elements.
const BLOCK_ELEMENTS: usize = 2048;

/// Appends the instructions of a node, given its operands, their types and its graph's parameters.
type LowerNode = fn(&mut Builder, &Node, &[Value], &[&Type], &[Value]) -> Value;

/// `None` for any other function. XLA's simplifier does not look into a fusion, so the ops need no guards against it.
pub fn lower(b: &mut Builder, function: &Function, x: &[Value], lower_node: LowerNode) -> Option<Value> {
    let body = &function.body;
    let config = match function.name.as_str() {
        // The autotuner tries cuBLAS for it too.
        Function::FUSED_PRODUCT => Some(json!({ "kind": "__triton_gemm" })),
        Function::FUSED_ROWS => Some(whole_rows(&body[body.outputs[0]].ty)),
        Function::FUSED_SUM => None,
        _ => return None,
    };
    let config = config.map(|it| json!({ "fusion_backend_config": it }).to_string()).unwrap_or_default();
    let fusion = b.fusion(&function.name, &config, x, &body.parameter_types(), |b, parameters| {
        let mut values = PerNode::<Value>::with_capacity(body.len());
        for (_, node) in body.iter() {
            let operands = Vec::from_iter(node.operands.iter().map(|&operand| values[operand]));
            let sum = guard::disguised_sum(b, body, node, &operands);
            values.push(sum.unwrap_or_else(|| {
                lower_node(b, node, &operands, &body.types_of(&node.operands), parameters)
            }));
        }
        values[body.outputs[0]]
    });
    Some(fusion)
}

/// Each block of threads computes whole rows of the result. A thread has about 8 elements.
fn whole_rows(result: &Type) -> Json {
    let (len, rows) = result.shape.split_last().expect("a row has several elements");
    let len = len.next_power_of_two();
    let rows = rows.first().map(|rows| (BLOCK_ELEMENTS / len).clamp(1, rows.next_power_of_two()));
    let tile = Vec::from_iter(rows.into_iter().chain([len]));
    let warps = (tile.iter().product::<usize>() / (8 * 32)).clamp(1, 16);
    let block =
        json!({ "output_tiles": [{ "sizes": tile }], "num_warps": warps, "num_ctas": 1, "num_stages": 1 });
    json!({ "kind": "__triton", "block_level_fusion_config": block })
}
