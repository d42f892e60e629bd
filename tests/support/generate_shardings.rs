//! Spreads a program over a random mesh. Nothing here changes what it computes.

use std::fmt;
use std::sync::Arc;

use markstep::internals::*;
use markstep::parallel::Mesh;
use markstep::{DType, Runtime};

use super::generate::{Generator, Program};

/// The most that a mesh takes.
pub const DEVICES: usize = 12;
/// Most divide among the devices of most meshes.
pub const MESH_SIZES: &[usize] = &[4, 2, 6, 8, 4, 12, 2, 3, 4, 1, 8, 6, 4, 5, 2, 4, 6, 8, 12, 4, 3, 2, 1, 0];
const NAMES: [&str; 3] = ["p", "q", "r"];
#[rustfmt::skip]
const GRIDS: &[&[usize]] = &[
    &[2, 2], &[2, 2, 2], &[2], &[2, 3], &[4], &[4, 2], &[2, 2], &[2, 2, 2], &[3], &[2, 4], &[3, 2], &[8], &[2, 1, 2], &[2, 3, 2],
];

/// A program, with a sharding for each of its inputs.
#[derive(Clone, Default)]
pub struct Sharded {
    pub program: Program,
    pub shardings: Vec<Arc<Sharding>>,
}

impl Sharded {
    pub fn append(&mut self, other: &Sharded) {
        self.program.append(&other.program);
        self.shardings.extend_from_slice(&other.shardings);
    }

    pub fn run(&self, runtime: &Runtime) -> Vec<Literal> {
        let Program { graph, inputs, scalars } = &self.program;
        run_sharded(runtime, graph, inputs, &self.shardings, scalars)
            .unwrap_or_else(|error| panic!("{error}\n{self}"))
    }
}

impl fmt::Display for Sharded {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        for (number, sharding) in self.shardings.iter().enumerate() {
            writeln!(
                formatter,
                "input {number} has parts {:?} on {:?}",
                sharding.parts(),
                sharding.holders()
            )?;
        }
        self.program.graph.fmt(formatter)
    }
}

impl Generator<'_> {
    /// Of one to three axes, on the current runtime's devices in any order.
    pub fn mesh(&mut self) -> Mesh {
        let grid = self.pick(GRIDS);
        let mut devices = Vec::from_iter(0..DEVICES);
        if self.below(2) == 1 {
            for place in 1..DEVICES {
                devices.swap(place, self.below(place + 1));
            }
        }
        devices.truncate(grid.iter().product());
        Mesh::on(devices, NAMES.into_iter().zip(grid.iter().copied())).unwrap()
    }

    /// `program`, with sharded inputs and with constraints on none, some or all of its values.
    pub fn spread(&mut self, program: &Program, mesh: &Mesh) -> Sharded {
        let mut program = program.clone();
        let eighths = self.pick(&[0, 1, 2, 4, 8]);
        program.graph = self.constrained(&program.graph, mesh, eighths);
        let shardings = program.inputs.iter().map(|input| self.sharding(mesh, input.ty())).collect();
        Sharded { program, shardings }
    }

    /// Offers each axis of the mesh to some axes of the array, and the first that it divides takes it.
    fn sharding(&mut self, mesh: &Mesh, ty: &Type) -> Arc<Sharding> {
        let mut spec = vec![String::from("_"); ty.rank()];
        let fitted =
            |spec: &[String]| sharding_of(mesh, &Vec::from_iter(spec.iter().map(String::as_str)), ty);
        for name in self.permutation(NAMES.len()).iter().map(|axis| NAMES[axis]) {
            let offers = self.pick(&[4, 4, 1, 0]);
            let with_name = |axis: usize| {
                let mut longer = spec.clone();
                longer[axis] = if spec[axis] == "_" { name.into() } else { format!("{}+{name}", spec[axis]) };
                longer
            };
            let taken = self
                .permutation(ty.rank())
                .iter()
                .take(offers)
                .map(with_name)
                .find(|it| fitted(it).is_some());
            spec = taken.unwrap_or(spec);
        }
        fitted(&spec).expect("only what fits was added")
    }

    /// About `eighths` in eight of the values get a constraint, in loops and branches too.
    fn constrained(&mut self, graph: &Graph, mesh: &Mesh, eighths: usize) -> Graph {
        graph.map_nodes(|new, id, renamed| {
            let node = &graph[id];
            let operands = Vec::from_iter(node.operands.iter().map(|&it| renamed[it]));
            if node.op.is_tuple() {
                let op = node.op.map_functions(|it| it.with_body(self.constrained(&it.body, mesh, eighths)));
                return new.push(op, &operands);
            }
            let copy = new.push(node.op.clone(), &operands);
            if self.below(8) < eighths {
                new.push(Op::Shard(self.sharding(mesh, &node.ty)), &[copy])
            } else {
                copy
            }
        })
    }

    /// The whole of `program` as a branch that is taken, or as the body of a scan whose last iteration has its inputs.
    pub fn enclosed(&mut self, program: &Program) -> Program {
        let is_given = |op: &Op| matches!(op, Op::Input(..) | Op::Scalar(..));
        let body = program.graph.map_nodes(|new, id, renamed| match &program.graph[id] {
            node if is_given(&node.op) => new.push_input(node.ty.clone()),
            node => new.push_renamed(node, renamed),
        });
        if body.inputs().is_empty() || body.outputs.is_empty() {
            return program.clone();
        }
        let mut enclosed = Program { graph: Graph::default(), ..program.clone() };
        let given = program.graph.iter().filter(|(_, node)| is_given(&node.op));
        let operands = Vec::from_iter(given.map(|(_, node)| enclosed.graph.push(node.op.clone(), &[])));
        enclosed.graph.outputs = if self.below(2) == 0 {
            as_branch(&mut enclosed, body, &operands)
        } else {
            as_scan(&mut enclosed.graph, body, &operands, self.below(operands.len() + 1))
        };
        enclosed
    }
}

fn as_branch(program: &mut Program, body: Graph, operands: &[Id]) -> Vec<Id> {
    let mut zeros = Graph::default();
    for ty in body.parameter_types() {
        zeros.push_input(ty);
    }
    zeros.outputs = body.output_types().into_iter().map(|ty| zeros.push(Op::Constant(0, ty), &[])).collect();
    let predicate = program.graph.push_input(Type::scalar(DType::Bool));
    program.inputs.push(Literal::from_slice(&[true], &[]));
    let branches = [body, zeros].map(|body| Function::new("branch", body, None).unwrap());
    program.graph.push_results(Op::Cond(branches), &[&[predicate], operands].concat())
}

/// The first `stacks` of the operands are stacked, and the others shared.
fn as_scan(graph: &mut Graph, body: Graph, operands: &[Id], stacks: usize) -> Vec<Id> {
    let length = 2;
    let mut operands = operands.to_vec();
    for operand in &mut operands[..stacks] {
        let shape = graph[*operand].ty.stacked(length).shape;
        *operand = graph.push(Op::Broadcast { axes: (1..shape.len()).collect(), shape }, &[*operand]);
    }
    let rows = body.output_types();
    let scan = Scan { length, carries: 0, stacks, reverse: false };
    let results =
        graph.push_results(Op::Scan(Function::new("iteration", body, None).unwrap(), scan), &operands);
    let last_row = |(stack, row): (Id, Type)| {
        let last = graph.push(Op::Slice { axis: 0, start: length - 1, len: 1, stride: 1 }, &[stack]);
        graph.push(Op::Reshape(row.shape), &[last])
    };
    results.into_iter().zip(rows).map(last_row).collect()
}
