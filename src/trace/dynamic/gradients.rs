//! A machine's launches, backwards. Each register has a total of its gradient. A launch computes its cell again, and adds to those.

use rustc_hash::FxHashMap;

use super::dataflow::Source;
use super::launch::{Launch, Register, Turns};
use super::machine::{Machine, Taped};
use super::nodes;
use crate::ir::Graph;
use crate::trace::Handle;
use crate::trace::memo::{Remembered, remembered};
use crate::trace::results::Stored;
use crate::types::{Error, Result};

/// Takes a graph, and which of its inputs and of its outputs are watched. Gives a graph from the inputs, and then the gradients of those
/// outputs, to the gradients of some inputs, and says of which.
pub type Pullback<'a> = &'a dyn Fn(&Graph, &[bool], &[bool]) -> (Graph, Vec<usize>);

struct Backward(Result<(Graph, Vec<usize>), String>);

impl Remembered for Backward {
    fn size(&self) -> usize {
        self.0.as_ref().map_or(0, |(graph, _)| graph.len())
    }
}

impl Machine<'_> {
    /// Given that of the value `seed`, the gradient of each value from outside that has one, in at least `f32`.
    pub fn gradients(
        &mut self,
        seed: usize,
        gradient: Handle,
        pullback: Pullback,
    ) -> Result<Vec<(usize, Handle)>> {
        let mut totals = FxHashMap::from_iter([(self.whole(seed)?, self.registers.push(gradient))]);
        for taped in self.tape.take().into_iter().flatten().rev() {
            self.go_back(taped, &mut totals, pullback)?;
        }
        let outside =
            (0..self.flow.values.len()).filter(|&value| self.flow.values[value].source == Source::Outside);
        let gradient =
            |value: usize| Some((value, self.registers.get(*totals.get(&self.wholes[value]?)?).clone()));
        Ok(outside.filter_map(gradient).collect())
    }

    fn go_back(
        &mut self,
        taped: Taped,
        totals: &mut FxHashMap<Register, Register>,
        pullback: Pullback,
    ) -> Result<()> {
        let Taped { callee, mut reads, results, turns } = taped;
        let watched =
            Vec::from_iter(results.iter().zip(&callee.watched_outputs).filter(|it| *it.1).map(|it| *it.0));
        if callee.watched_inputs.contains(&true)
            && watched.iter().any(|(register, _)| totals.contains_key(register))
        {
            let backward = remembered(callee.key, || {
                Backward(
                    (callee.graph)()
                        .map(|graph| pullback(&graph, &callee.watched_inputs, &callee.watched_outputs)),
                )
            });
            let (graph, sides) = backward.0.as_ref().map_err(|limit| Error::Compile(limit.clone()))?;
            let writes =
                Vec::from_iter(sides.iter().map(|&side| (self.total(reads[side].0, totals), reads[side].1)));
            reads
                .extend(watched.into_iter().map(|(register, access)| (self.total(register, totals), access)));
            let turns = turns
                .as_ref()
                .map(|it| Turns { width: it.width, rows: it.rows.iter().rev().cloned().collect() });
            let graph = &|| Ok(graph.clone());
            let launch = Launch {
                key: callee.key,
                site: callee.site,
                graph,
                reads: &reads,
                writes: &writes,
                adds: true,
                turns: turns.as_ref(),
            };
            if !writes.is_empty() {
                self.registers.launch(&launch)?;
            }
        }
        // Whatever reads a whole result has been gone back through.
        for (register, _) in results.into_iter().filter(|_| turns.is_none()) {
            for register in [Some(register), totals.remove(&register)].into_iter().flatten() {
                self.registers.arrays[register] = None;
            }
        }
        Ok(())
    }

    /// The register with the gradient of this one, which starts as zeros.
    fn total(&mut self, register: Register, totals: &mut FxHashMap<Register, Register>) -> Register {
        *totals.entry(register).or_insert_with(|| {
            let ty = &self.registers.get(register).kind().ty;
            let zeros = nodes::data(Stored::Filled(0), ty.with_dtype(ty.dtype.widened()), self.site());
            self.registers.push(zeros)
        })
    }
}
