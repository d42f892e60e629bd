//! Runs a schedule. The instances of a turn read and write the rows of tables, of which there is one for each type. An instance that runs
//! alone takes and gives whole arrays. A value moves between the two forms when it is needed in the other.

use std::rc::Rc;

use rustc_hash::FxHashMap;
use smallvec::smallvec;

use super::cells::{Cell, Cells, Work};
use super::dataflow::{Dataflow, Source};
use super::joins::{How, Join, MAX_SMALL_BYTES, passes_gradient};
use super::launch::{Evaluate, Launch, Register, Registers, Turns};
use super::memory::Memory;
use super::nodes;
use super::schedule::{Layout, Run, Schedule};
use crate::ir::{Fingerprint, Graph};
use crate::passes::turns::{Access, concatenation, signed_sum, with_lanes};
use crate::runtime::Runtime;
use crate::trace::results::{SharedStored, Stored};
use crate::trace::stored;
use crate::types::{Error, Literal, Result, Site, Type};

/// A sum's terms are padded to this many, or to the next power of it.
const SUM_BUCKET: usize = 16;

/// What a launch computes.
#[derive(Clone)]
pub struct Callee<'a> {
    /// Covers the graph, and which of its inputs and outputs have gradients.
    pub key: Fingerprint,
    pub site: Site,
    pub graph: Rc<dyn Fn() -> Result<Graph, String> + 'a>,
    pub watched_inputs: Vec<bool>,
    pub watched_outputs: Vec<bool>,
}

/// A launch that has been made, for its gradient.
pub struct Taped<'a> {
    pub callee: Callee<'a>,
    pub reads: Vec<(Register, Access)>,
    pub results: Vec<(Register, Access)>,
    pub turns: Option<Turns>,
}

struct Table {
    register: Register,
    /// How many rows have been given out.
    used: usize,
}

pub struct Machine<'a> {
    pub flow: &'a Dataflow,
    cells: &'a Cells,
    schedule: &'a Schedule,
    pub registers: Registers<'a>,
    /// By the numbers of their rows' types.
    tables: FxHashMap<usize, Table>,
    /// Where each value is. It may be in both.
    rows: Vec<Option<usize>>,
    pub wholes: Vec<Option<Register>>,
    /// `None` if no gradient will be taken.
    pub tape: Option<Vec<Taped<'a>>>,
}

impl<'a> Machine<'a> {
    pub fn new(
        flow: &'a Dataflow,
        cells: &'a Cells,
        schedule: &'a Schedule,
        memory: &mut Memory,
        evaluate: Evaluate<'a>,
        has_tape: bool,
    ) -> Result<Machine<'a>> {
        let mut machine = Machine {
            flow,
            cells,
            schedule,
            registers: Registers { arrays: Vec::new(), evaluate },
            tables: FxHashMap::default(),
            rows: vec![None; flow.values.len()],
            wholes: vec![None; flow.values.len()],
            tape: has_tape.then(Vec::new),
        };
        let mut by_type = indexmap::IndexMap::<usize, Vec<usize>>::new();
        machine.tabled().for_each(|value| by_type.entry(flow.values[value].ty).or_default().push(value));
        // A turn writes all of its lanes, in use or not.
        let spare = schedule.layouts.iter().flatten().map(|layout| layout.width).max().unwrap_or(0);
        for (number, values) in by_type {
            let ty = flow.ty(values[0]);
            machine.make_table(number, ty.stacked(memory.capacity(ty, values.len() + spare)), &values)?;
        }
        Ok(machine)
    }

    /// Each value that will have a row, in order.
    fn tabled(&self) -> impl Iterator<Item = usize> + use<> {
        let mut has_row = vec![false; self.flow.values.len()];
        for (number, instance) in self.cells.instances.iter().enumerate() {
            let operands = self.cells.operands(number);
            match instance.work {
                Work::Join(..) => operands.iter().for_each(|&value| has_row[value] = true),
                Work::Cell(cell) => {
                    let Some(layout) = &self.schedule.layouts[cell] else { continue };
                    operands
                        .iter()
                        .zip(&layout.has_lanes)
                        .for_each(|(&value, has_lanes)| has_row[value] |= has_lanes);
                    self.cells.results(number).iter().for_each(|&value| has_row[value] = true);
                }
            }
        }
        (0..has_row.len()).filter(move |&value| has_row[value])
    }

    /// Those of `values` that are data go up together, as its first rows.
    fn make_table(&mut self, number: usize, ty: Type, values: &[usize]) -> Result<()> {
        ty.check_limits().map_err(Error::Compile)?;
        let row_bytes = ty.row().bytes();
        let data = Vec::from_iter(
            values.iter().filter(|&&value| row_bytes <= MAX_SMALL_BYTES && self.flow.is_data(value)),
        );
        let mut stored = Stored::Filled(0);
        if !data.is_empty() {
            let mut table = Literal::zeros(ty.clone())?;
            for (row, &&value) in data.iter().enumerate() {
                table.bytes_mut()[row * row_bytes..][..row_bytes]
                    .copy_from_slice(self.flow.literal(value)?.bytes());
                self.rows[value] = Some(row);
            }
            stored = Stored::Host(table.into());
        }
        let register = self.registers.push(nodes::data(stored, ty, self.site()));
        self.tables.insert(number, Table { register, used: data.len() });
        Ok(())
    }

    /// For what no line of the user's has made.
    pub fn site(&self) -> Site {
        self.flow.statements[0].site
    }

    pub fn run(&mut self) -> Result<()> {
        let cells = self.cells;
        let schedule = self.schedule;
        let mut uses = vec![0; self.flow.values.len()];
        let read = (0..cells.instances.len()).flat_map(|instance| cells.operands(instance));
        read.chain(self.flow.wanted.iter().map(|(_, value)| value)).for_each(|&value| uses[value] += 1);
        for run in &schedule.runs {
            let instances = match run {
                &Run::Alone(instance) => {
                    match &cells.instances[instance].work {
                        &Work::Cell(cell) => self.run_alone(&cells.cells[cell], instance)?,
                        Work::Join(join, call) => self.join(join, *call)?,
                    }
                    vec![instance]
                }
                Run::Turns(cell, turns) => {
                    let layout = schedule.layouts[*cell].as_ref().expect("it has turns");
                    self.run_turns(&cells.cells[*cell], layout, turns)?;
                    turns.concat()
                }
            };
            for &value in instances
                .iter()
                .flat_map(|&instance| cells.operands(instance))
                .filter(|_| self.tape.is_none())
            {
                uses[value] -= 1;
                if let Some(register) = self.wholes[value].filter(|_| uses[value] == 0) {
                    self.registers.arrays[register] = None;
                }
            }
        }
        Ok(())
    }

    fn callee(&self, cell: &'a Cell, layout: Option<&'a Layout>) -> Callee<'a> {
        let flow = self.flow;
        let graph = move || match layout {
            Some(Layout { has_lanes, width }) => with_lanes(&cell.graph(flow), has_lanes, *width),
            None => Ok(cell.graph(flow)),
        };
        Callee {
            key: Fingerprint::of(&(cell.key, layout.map(|it| (&it.has_lanes, it.width)))),
            site: cell.site,
            graph: Rc::new(graph),
            watched_inputs: cell.operands.iter().map(|operand| operand.is_watched).collect(),
            watched_outputs: cell.results.iter().map(|result| result.is_watched).collect(),
        }
    }

    fn run_alone(&mut self, cell: &'a Cell, instance: usize) -> Result<()> {
        let operands =
            self.cells.operands(instance).iter().map(|&value| self.whole(value)).collect::<Result<_>>()?;
        self.launch_alone(self.callee(cell, None), operands, self.cells.results(instance))
    }

    fn launch_alone(&mut self, callee: Callee<'a>, operands: Vec<Register>, results: &[usize]) -> Result<()> {
        let whole = |register| (register, Access::Whole);
        let registers = self.launch(callee, operands.into_iter().map(whole).collect(), Vec::new(), None)?;
        for (&value, register) in results.iter().zip(registers) {
            self.wholes[value] = Some(register);
        }
        Ok(())
    }

    fn run_turns(&mut self, cell: &'a Cell, layout: &'a Layout, turns: &[Vec<usize>]) -> Result<()> {
        let cells = self.cells;
        let width = layout.width;
        let sides = Vec::from_iter((0..cell.operands.len()).filter(|&side| layout.has_lanes[side]));
        // Whatever must first be moved into a table gets its row before the turns do, which write past theirs.
        for &instance in turns.iter().flatten() {
            for value in sides.iter().map(|&side| cells.operands(instance)[side]) {
                if self.rows[value].is_none()
                    && (self.wholes[value].is_some() || cells.makers[value].is_none())
                {
                    self.row(value)?;
                }
            }
        }
        let mut rows = Vec::new();
        for turn in turns {
            let mut row = vec![turn.len() as i32];
            for side in 0..cell.results.len() {
                let results = turn.iter().map(|&instance| cells.results(instance)[side]);
                row.push(self.give_rows(results) as i32);
            }
            for &side in &sides {
                // An idle lane repeats another, and so meets no bad data or infinity of its own.
                let lanes = turn
                    .iter()
                    .cycle()
                    .take(width)
                    .map(|&instance| self.rows[cells.operands(instance)[side]]);
                row.extend(lanes.map(|row| row.expect("its maker has had its turn") as i32));
            }
            rows.push(row);
        }
        let mut columns = (1 + cell.results.len()..).step_by(width);
        let mut reads = Vec::new();
        for (&value, &has_lanes) in cells.operands(turns[0][0]).iter().zip(&layout.has_lanes) {
            reads.push(match has_lanes {
                true => (self.table(value), Access::Lanes(columns.next().expect("it has no end"))),
                false => (self.whole(value)?, Access::Whole),
            });
        }
        let writes = cell
            .results
            .iter()
            .zip(1..)
            .map(|(it, column)| (self.table(it.value), Access::Rows(column)))
            .collect();
        self.launch(self.callee(cell, Some(layout)), reads, writes, Some(Turns { width, rows })).map(drop)
    }

    fn join(&mut self, Join { operands, how }: &Join, call: usize) -> Result<()> {
        let mut rows =
            operands.iter().map(|&value| Ok(self.row(value)? as i32)).collect::<Result<Vec<_>>>()?;
        let result = self.flow.calls[call].results.start;
        let site = self.flow.statement(call).site;
        let is_watched = passes_gradient(self.flow, call);
        match how {
            &How::Concat(axis) => self.take_rows([operands[0], result], &rows, Some(axis), is_watched, site),
            How::Sum(signs) => {
                let count = SUM_BUCKET.pow(1 + (rows.len() - 1).ilog(SUM_BUCKET));
                rows.resize(count, 0);
                let signs = Vec::from_iter(signs.iter().copied().chain(std::iter::repeat(0)).take(count));
                let table = self.table(result);
                let ty = self.registers.get(table).kind().ty.clone();
                let key = Fingerprint::of(&("sum", &ty, count));
                let callee = own_callee(key, site, move || signed_sum(&ty, count), 3, is_watched);
                let operands = vec![table, self.numbers(&rows), self.numbers(&signs)];
                self.launch_alone(callee, operands, &[result])
            }
        }
    }

    /// Makes the value `to` of rows of the table that holds the value `like`.
    fn take_rows(
        &mut self,
        [like, to]: [usize; 2],
        rows: &[i32],
        axis: Option<usize>,
        is_watched: bool,
        site: Site,
    ) -> Result<()> {
        let table = self.table(like);
        let count = rows.len();
        let ty = self.registers.get(table).kind().ty.clone();
        let key = Fingerprint::of(&("rows", &ty, count, axis));
        let callee = own_callee(key, site, move || concatenation(&ty, count, axis), 2, is_watched);
        let operands = vec![table, self.numbers(rows)];
        self.launch_alone(callee, operands, &[to])
    }

    fn numbers(&mut self, numbers: &[i32]) -> Register {
        self.registers.push(nodes::host(Literal::from_slice(numbers, &[numbers.len()]), self.site()))
    }

    fn table(&self, value: usize) -> Register {
        self.tables[&self.flow.values[value].ty].register
    }

    /// Gives values of one type the next rows of their table, and returns the first.
    fn give_rows(&mut self, values: impl Iterator<Item = usize>) -> usize {
        let mut values = values.peekable();
        let ty = self.flow.values[*values.peek().expect("a turn has an instance")].ty;
        let table = self.tables.get_mut(&ty).expect("each type that needs one has a table");
        let first = table.used;
        for value in values {
            self.rows[value] = Some(table.used);
            table.used += 1;
        }
        first
    }

    /// The value, which has been computed, as an array of its own.
    pub fn whole(&mut self, value: usize) -> Result<Register> {
        if self.wholes[value].is_none() {
            let own = &self.flow.values[value];
            match (own.source, self.rows[value]) {
                (Source::Call(_), Some(row)) => {
                    self.take_rows([value; 2], &[row as i32], None, own.is_watched, self.site())?
                }
                _ => self.wholes[value] = Some(self.registers.push(self.flow.array(value, self.site())?)),
            }
        }
        Ok(self.wholes[value].expect("it was just made"))
    }

    /// The row of a value that has been computed.
    fn row(&mut self, value: usize) -> Result<usize> {
        if let Some(row) = self.rows[value] {
            return Ok(row);
        }
        let reads = vec![(self.whole(value)?, Access::Whole)];
        let row = self.give_rows([value].into_iter());
        let ty = self.flow.ty(value);
        let identity = move || {
            let mut graph = Graph::default();
            graph.outputs = vec![graph.push_input(ty.clone())];
            with_lanes(&graph, &[false], 1).expect("its table is within the limits")
        };
        let callee = own_callee(
            Fingerprint::of(&("row", ty)),
            self.site(),
            identity,
            1,
            self.flow.values[value].is_watched,
        );
        let turns = Turns { width: 1, rows: vec![vec![1, row as i32]] };
        self.launch(callee, reads, vec![(self.table(value), Access::Rows(1))], Some(turns)).map(|_| row)
    }

    fn launch(
        &mut self,
        callee: Callee<'a>,
        reads: Vec<(Register, Access)>,
        mut results: Vec<(Register, Access)>,
        turns: Option<Turns>,
    ) -> Result<Vec<Register>> {
        let Callee { key, site, ref graph, .. } = callee;
        let launch = Launch {
            key,
            site,
            graph: &**graph,
            reads: &reads,
            writes: &results,
            adds: false,
            turns: turns.as_ref(),
        };
        let new = self.registers.launch(&launch)?;
        results.extend(new.iter().map(|&register| (register, Access::Whole)));
        if let Some(tape) = &mut self.tape {
            tape.push(Taped { callee, reads, results, turns });
        }
        Ok(new)
    }

    /// The value of each array that is wanted. One that lies in a table stays there.
    pub fn wanted(&mut self, runtime: &Runtime) -> Result<Vec<SharedStored>> {
        let wanted = Vec::from_iter(self.flow.wanted.iter().map(|&(_, value)| value));
        let mut values = vec![None; wanted.len()];
        let mut by_table = FxHashMap::<Register, Vec<usize>>::default();
        for (position, &value) in wanted.iter().enumerate() {
            if self.wholes[value].is_none() && self.flow.maker(value).is_some() {
                by_table.entry(self.table(value)).or_default().push(position);
                continue;
            }
            let register = self.whole(value)?;
            let array = self.registers.get(register);
            (self.registers.evaluate)(std::slice::from_ref(array))?;
            values[position] = Some(stored::settled(array)?);
        }
        for (table, positions) in by_table {
            let table = self.registers.get(table);
            let (buffer, suspect) =
                stored::on_device(&stored::settled(table)?).expect("a launch has written to it");
            let rows = Vec::from_iter(positions.iter().filter_map(|&position| self.rows[wanted[position]]));
            for (position, row) in
                positions.into_iter().zip(runtime.some_rows_of(buffer, &table.kind().ty, &rows))
            {
                values[position] =
                    Some(SharedStored::new(Stored::Device(smallvec![row], suspect.clone()).into()));
            }
        }
        Ok(values.into_iter().flatten().collect())
    }
}

/// A graph of the machine's own, from its first input of so many to one output.
fn own_callee<'a>(
    key: Fingerprint,
    site: Site,
    graph: impl Fn() -> Graph + 'a,
    inputs: usize,
    is_watched: bool,
) -> Callee<'a> {
    Callee {
        key: Fingerprint::of(&(key, is_watched)),
        site,
        graph: Rc::new(move || Ok(graph())),
        watched_inputs: (0..inputs).map(|side| is_watched && side == 0).collect(),
        watched_outputs: vec![is_watched],
    }
}
