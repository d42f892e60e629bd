//! Runs one graph on a machine's registers, as a step of its own. It is then compiled, padded, cached and checked as any step is.

use std::sync::Arc;

use indexmap::IndexSet;

use super::nodes;
use crate::ir::{Fingerprint, Function, Graph, Op};
use crate::passes::turns::{Access, Connections};
use crate::trace::memo::{Remembered, remembered};
use crate::trace::{Handle, Kind};
use crate::types::{Error, Literal, Result, Site};

/// A longer run takes several launches.
const MAX_TURNS: usize = 64;

/// Queues these arrays as one step.
pub type Evaluate<'a> = &'a dyn Fn(&[Handle]) -> Result<()>;

/// Holds a table, a value that lies in none, or the gradient of either.
pub type Register = usize;

/// Some turns of one width. Each has its row of [their matrix](crate::passes::turns).
#[derive(Clone)]
pub struct Turns {
    pub width: usize,
    pub rows: Vec<Vec<i32>>,
}

pub struct Launch<'a> {
    /// Covers the graph.
    pub key: Fingerprint,
    pub site: Site,
    pub graph: &'a dyn Fn() -> Result<Graph, String>,
    pub reads: &'a [(Register, Access)],
    /// If there are none, each output gets a new register.
    pub writes: &'a [(Register, Access)],
    pub adds: bool,
    pub turns: Option<&'a Turns>,
}

struct Program(Result<Arc<Kind>, String>);

impl Remembered for Program {
    fn size(&self) -> usize {
        let functions = self.0.iter().flat_map(|kind| kind.op.functions());
        functions.flat_map(|function| function.body.callees().chain([function])).map(|it| it.body.len()).sum()
    }
}

pub struct Registers<'a> {
    /// `None` once it is no longer needed.
    pub arrays: Vec<Option<Handle>>,
    pub evaluate: Evaluate<'a>,
}

impl Registers<'_> {
    pub fn push(&mut self, array: Handle) -> Register {
        self.arrays.push(Some(array));
        self.arrays.len() - 1
    }

    pub fn get(&self, register: Register) -> &Handle {
        self.arrays[register].as_ref().expect("a register is freed after its last use")
    }

    /// Gives the new registers.
    pub fn launch(&mut self, launch: &Launch) -> Result<Vec<Register>> {
        let Some(Turns { rows, .. }) = launch.turns else { return self.launch_once(launch, None) };
        for rows in rows.chunks(MAX_TURNS) {
            let columns = rows[0].len();
            let mut matrix = rows.concat();
            matrix.resize((MAX_TURNS + 1) * columns, 0);
            self.launch_once(
                launch,
                Some(nodes::host(Literal::from_slice(&matrix, &[MAX_TURNS + 1, columns]), launch.site)),
            )?;
        }
        Ok(Vec::new())
    }

    fn launch_once(&mut self, launch: &Launch, matrix: Option<Handle>) -> Result<Vec<Register>> {
        let mut used = IndexSet::<Register>::new();
        let writes = Vec::from_iter(
            launch.writes.iter().map(|&(register, access)| (used.insert_full(register).0, access)),
        );
        let updated = used.len();
        let reads =
            launch.reads.iter().map(|&(register, access)| (used.insert_full(register).0, access)).collect();
        let operands = Vec::from_iter(used.iter().map(|&register| self.get(register)).chain(&matrix));
        let arrays = operands.iter().map(|array| array.kind().ty.clone()).collect();
        let width = launch.turns.map(|turns| turns.width);
        let connections = Connections { arrays, updated, reads, writes, adds: launch.adds, width };
        let program = remembered(Fingerprint::of(&(launch.key, &connections)), || {
            let function =
                (launch.graph)().and_then(|graph| Function::new("cell", connections.program(&graph)?, None));
            let kind =
                function.and_then(|it| Kind::new(Op::Call(it), operands.iter().map(|array| array.kind())));
            Program(kind.map(Arc::new))
        });
        let kind = program.0.as_ref().map_err(|limit| Error::Compile(limit.clone()))?;
        let results = nodes::call(kind, operands.into_iter(), launch.site);
        drop(matrix);
        // With no other handle to it, a table is updated in place.
        let mut registers = Vec::new();
        for (position, result) in results.iter().cloned().enumerate() {
            match used.get_index(position).filter(|_| position < updated) {
                Some(&register) => self.arrays[register] = Some(result),
                None => registers.push(self.push(result)),
            }
        }
        (self.evaluate)(&results).map(|()| registers)
    }
}
