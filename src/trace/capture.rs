//! Reads pending nodes as a graph, and runs nothing.

use rustc_hash::{FxHashMap, FxHashSet};

use super::handle::{Handle, Recipe};
use super::node::PartId;
use crate::ir::Origin;
use crate::ir::{Graph, Id, Op, Operands};

#[derive(Default)]
pub struct Captured {
    /// In recorded order. Its inputs are the parameters, and then `arrays`.
    pub graph: Graph,
    /// Those at which the walk stopped: the ones with a value, and the boundary.
    pub arrays: Vec<Handle>,
    pub scalars: Vec<u64>,
}

/// The graph holds `effects` too, whether or not an output needs them.
pub fn capture(
    parameters: &[&Handle],
    outputs: &[&Handle],
    effects: &[Handle],
    keeps_origins: bool,
    is_boundary: impl Fn(&Handle) -> bool,
) -> Captured {
    let mut builder = Builder { keeps_origins, ..Builder::default() };
    for parameter in parameters {
        builder.push_input(parameter);
    }
    let mut seen = FxHashSet::from_iter(builder.ids.keys().copied());
    // Each op's recipe is copied, since another thread may evaluate it at any time. It goes with those of its arrays that are needed.
    let mut ops = FxHashMap::<PartId, (Recipe, Vec<Handle>)>::default();
    let mut stack: Vec<Handle> = outputs.iter().copied().chain(effects).cloned().collect();
    let mut order = Vec::new();
    while let Some(array) = stack.pop() {
        if !seen.insert(array.id()) || is_boundary(&array) {
            continue;
        }
        let (op, _) = array.producer();
        if let Some((_, arrays)) = ops.get_mut(&op) {
            arrays.push(array);
        } else if let Some(recipe) = array.recipe() {
            stack.extend(recipe.operands.iter().filter(|it| !seen.contains(&it.id())).cloned());
            order.push((recipe.clock, op));
            ops.insert(op, (recipe, vec![array]));
        }
    }
    order.sort_by_key(|&(clock, _)| clock);

    for (_, op) in order {
        let (recipe, arrays) = ops.get_mut(&op).expect("it was inserted");
        let operands: Operands = recipe.operands.iter().map(|operand| builder.id_of(operand)).collect();
        let op = recipe.kind.op_with_scalars_from(builder.captured.scalars.len());
        builder.captured.scalars.extend(recipe.scalar);
        let whole = builder.push(op, &operands, recipe.origin);
        arrays.sort_by_key(|array| array.producer().1);
        for array in arrays {
            let result = Op::Result(array.producer().1, array.kind().ty.clone());
            let id =
                if recipe.kind.op.is_tuple() { builder.push(result, &[whole], recipe.origin) } else { whole };
            builder.ids.insert(array.id(), id);
        }
    }
    builder.captured.graph.outputs = outputs.iter().map(|output| builder.id_of(output)).collect();
    builder.captured
}

#[derive(Default)]
struct Builder {
    captured: Captured,
    ids: FxHashMap<PartId, Id>,
    keeps_origins: bool,
}

impl Builder {
    fn push(&mut self, op: Op, operands: &[Id], origin: Origin) -> Id {
        self.captured.graph.attribute_to(self.keeps_origins.then_some(origin));
        self.captured.graph.push(op, operands)
    }

    fn push_input(&mut self, array: &Handle) -> Id {
        let input = Op::Input(self.captured.graph.inputs().len(), array.kind().ty.clone());
        let id = self.push(input, &[], array.origin());
        self.ids.insert(array.id(), id);
        id
    }

    /// An array that has no node yet becomes an input.
    fn id_of(&mut self, array: &Handle) -> Id {
        self.ids.get(&array.id()).copied().unwrap_or_else(|| {
            self.captured.arrays.push(array.clone());
            self.push_input(array)
        })
    }
}
