//! Loops in which each iteration does the same to its own number of rows, such as routed experts or a batch of LoRA adapters.
//!
//! Such a loop ends in a *chain*: each [member](super::member) adds or puts its rows into one array, or one concatenation joins them all. The
//! chain's last node is given [one op](crate::passes::grouped) to compute in place of all that, whose types do not depend on the members' rows.

use std::sync::Arc;

use super::dataflow::{Dataflow, Operand, Source};
use super::member::{Leaf, Member};
use super::nodes;
use crate::ir::{Fingerprint, Function, Indexing, Op};
use crate::passes::grouped::{Grouping, Sink, Supply};
use crate::passes::pad::fine_capacity;
use crate::target::Target;
use crate::trace::memo::{Remembered, remembered};
use crate::trace::{Handle, Kind};
use crate::types::{DType, Literal, Site};

/// Fewer are padded each by itself, in few enough programs.
const MIN_MEMBERS: usize = 4;

pub struct Chain {
    sink: Sink,
    /// What the first member writes to.
    start: Option<Operand>,
    /// What each member gives.
    outputs: Vec<Vec<Operand>>,
    last_call: usize,
}

/// Those whose members differ in their numbers of rows, in order.
pub fn chains(flow: &Dataflow) -> Vec<Chain> {
    let sinks = Vec::from_iter((0..flow.calls.len()).filter_map(|call| Some((call, sink_of(flow, call)?))));
    if sinks.is_empty() {
        return Vec::new();
    }
    let mut uses = vec![0; flow.values.len()];
    (0..flow.calls.len()).flat_map(|call| flow.operands(call)).for_each(|operand| uses[operand.value] += 1);
    // The call whose rows this one writes over, if only reshapes lie between them.
    let previous = |call: usize, sink: Sink| {
        let mut operand = flow.operands(call)[0];
        loop {
            let is_private =
                uses[operand.value] == 1 && operand.is_watched == flow.values[operand.value].is_watched;
            let maker = flow.maker(operand.value).filter(|_| is_private)?;
            if !matches!(flow.statement(maker).op, Op::Reshape(_)) {
                let has_same_type = flow.ty(operand.value) == flow.ty(flow.calls[call].results.start);
                return (has_same_type && sink_of(flow, maker) == Some(sink)).then_some(maker);
            }
            operand = flow.operands(maker)[0];
        }
    };
    let mut is_taken = vec![false; flow.calls.len()];
    let mut chains = Vec::new();
    for &(last_call, sink) in sinks.iter().rev() {
        if sink == Sink::Concat {
            let outputs = flow.operands(last_call).iter().map(|&operand| vec![operand]).collect();
            chains.push(Chain { sink, start: None, outputs, last_call });
        } else if !is_taken[last_call] {
            let mut calls =
                Vec::from_iter(std::iter::successors(Some(last_call), |&call| previous(call, sink)));
            calls.reverse();
            calls.iter().for_each(|&call| is_taken[call] = true);
            let outputs = calls.iter().map(|&call| flow.operands(call)[1..].to_vec()).collect();
            chains.push(Chain { sink, start: Some(flow.operands(calls[0])[0]), outputs, last_call });
        }
    }
    chains.retain(|chain| {
        let counts = chain.counts(flow);
        counts.len() >= MIN_MEMBERS && counts.iter().any(|&count| count != counts[0])
    });
    chains.reverse();
    chains
}

fn sink_of(flow: &Dataflow, call: usize) -> Option<Sink> {
    let takes_vector = || {
        let positions = flow.ty(flow.operands(call)[1].value);
        positions.rank() == 1 && positions.dtype == DType::I64
    };
    match &flow.statement(call).op {
        Op::ScatterAdd(Indexing { axis: 0, batch: 0 }) => takes_vector().then_some(Sink::Add),
        Op::Call(function) if function.name == Function::PUT_ROWS => Some(Sink::Put),
        Op::Concat(0) if flow.operands(call).len() >= MIN_MEMBERS => Some(Sink::Concat),
        _ => None,
    }
}

impl Chain {
    /// How many rows each member has.
    fn counts(&self, flow: &Dataflow) -> Vec<usize> {
        self.outputs.iter().map(|outputs| flow.ty(outputs[0].value).shape[0]).collect()
    }
}

/// One op that gives a chain's value.
pub struct Group {
    pub value: usize,
    /// A macro's.
    pub kind: Arc<Kind>,
    /// With the value that each is, unless it is new data.
    pub operands: Vec<(Handle, Option<Operand>)>,
}

struct Grouped(Option<Arc<Kind>>);

impl Remembered for Grouped {
    fn size(&self) -> usize {
        self.0.as_ref().map_or(0, |kind| kind.op.functions()[0].body.len())
    }
}

/// Which rows each block holds.
struct Blocks {
    size: usize,
    /// For each block, its member and the first of that one's rows. Those that no member needs repeat the first, and come last.
    starts: Vec<(usize, usize)>,
    used: usize,
    counts: Vec<usize>,
}

impl Blocks {
    fn of(counts: Vec<usize>) -> Blocks {
        let total: usize = counts.iter().sum();
        // Each member leaves half a block idle, so a quarter of the work is lost. Smaller blocks would read the weights more often.
        let size = (total / counts.len() / 2).next_power_of_two();
        let starts = counts
            .iter()
            .enumerate()
            .flat_map(|(member, &count)| (0..count).step_by(size).map(move |row| (member, row)));
        let mut starts = Vec::from_iter(starts);
        let used = starts.len();
        // However the rows are shared out, they need no more than this.
        starts.resize(fine_capacity((total + counts.len() * (size - 1)) / size), starts[0]);
        Blocks { size, starts, used, counts }
    }

    /// For each lane, its member, its row, and whether it is in use. An idle one repeats a row, and so meets no bad data of its own.
    fn lanes(&self) -> impl Iterator<Item = (usize, usize, bool)> {
        self.starts.iter().enumerate().flat_map(move |(block, &(member, first))| {
            let count = self.counts[member];
            (first..first + self.size)
                .map(move |row| (member, row.min(count - 1), block < self.used && row < count))
        })
    }
}

impl Group {
    /// `None` if the members differ in what they do, or would take too much memory together.
    pub fn of(flow: &Dataflow, chain: &Chain, target: &Target) -> Option<Group> {
        let blocks = Blocks::of(chain.counts(flow));
        let members = chain.outputs.iter().map(|outputs| Member::of(flow, outputs, blocks.size));
        let members = members.collect::<Option<Vec<Member>>>()?;
        let first = &members[0];
        members.iter().all(|member| member.key == first.key).then_some(())?;

        let site = flow.statement(chain.last_call).site;
        let data = |literal: Literal| (nodes::host(literal, site), None);
        let mut supplies = Vec::new();
        let mut operands = Vec::new();
        let mut own_bytes = 0;
        for (side, &leaf) in first.leaves.iter().enumerate() {
            let leaves = Vec::from_iter(members.iter().map(|member| member.leaves[side]));
            let supply = supply_of(flow, &leaves);
            match supply {
                Supply::Shared => operands.push(whole(flow, leaf, site)?),
                Supply::Own => {
                    own_bytes += first.type_of(flow, leaf).bytes();
                    operands.extend(
                        leaves.iter().map(|&leaf| whole(flow, leaf, site)).collect::<Option<Vec<_>>>()?,
                    );
                }
                Supply::Blocks => operands.push(data(by_blocks(flow, first, &leaves, &blocks)?)),
            }
            supplies.push(supply);
        }
        // The members' own are stacked, and then gathered for each block.
        (own_bytes * blocks.starts.len().max(members.len()) <= target.max_batch_bytes()).then_some(())?;

        let vector = |numbers: Vec<i64>| data(Literal::from_slice(&numbers, &[numbers.len()]));
        operands.push(vector(blocks.starts.iter().map(|&(member, _)| member as i64).collect()));
        let is_used = Vec::from_iter(blocks.lanes().map(|(.., is_used)| is_used));
        match chain.start {
            Some(start) => operands.extend([
                data(Literal::from_slice(&is_used, &[is_used.len()])),
                whole(flow, Leaf::Whole(start), site)?,
            ]),
            None => {
                operands.push(vector((0..).zip(is_used).filter(|lane| lane.1).map(|lane| lane.0).collect()))
            }
        }

        let value = flow.calls[chain.last_call].results.start;
        flow.handle(value)?;
        let result = flow.ty(value).clone();
        let grouping = Grouping {
            supplies,
            members: members.len(),
            blocks: blocks.starts.len(),
            sink: chain.sink,
            result,
        };
        let grouped = remembered(Fingerprint::of(&(first.key, &grouping)), || {
            let function = grouping.graph(&first.graph(flow)).and_then(Function::new_macro);
            Grouped(function.ok().map(|function| Kind::of_macro(function, 1, 0).into()))
        });
        Some(Group { value, kind: grouped.0.clone()?, operands })
    }

    /// Makes it the work of the chain's last node, unless that has its value. Returns false if another thread is reading the node.
    pub fn replace(&self, flow: &Dataflow) -> bool {
        let kind = Kind::of_macro(self.kind.op.functions()[0].clone(), 1, 0);
        let operands = self.operands.iter().map(|(array, _)| array.clone()).collect();
        nodes::redefine(flow.handle(self.value).expect("it was found to have one"), kind, operands)
    }
}

/// For the same leaf of each member.
fn supply_of(flow: &Dataflow, leaves: &[Leaf]) -> Supply {
    let is_number = |leaf: &Leaf| matches!(leaf, Leaf::Whole(it) if matches!(flow.values[it.value].source, Source::Number(_)));
    match leaves[0] {
        Leaf::Whole(_) if leaves.iter().all(is_number) => Supply::Blocks,
        Leaf::Whole(_) if leaves.iter().all(|leaf| *leaf == leaves[0]) => Supply::Shared,
        Leaf::Whole(_) => Supply::Own,
        Leaf::Rows(_) | Leaf::Positions(..) => Supply::Blocks,
    }
}

fn whole(flow: &Dataflow, leaf: Leaf, site: Site) -> Option<(Handle, Option<Operand>)> {
    let Leaf::Whole(operand) = leaf else { return None };
    Some((flow.array(operand.value, site).ok()?, Some(operand)))
}

/// The data of one leaf of each member, with a row for each block. `None` if some has failed.
fn by_blocks(flow: &Dataflow, first: &Member, leaves: &[Leaf], blocks: &Blocks) -> Option<Literal> {
    let ty = first.type_of(flow, leaves[0]).stacked(blocks.starts.len());
    let literal = |leaf: &Leaf| match *leaf {
        Leaf::Whole(Operand { value, .. }) | Leaf::Rows(value) => flow.literal(value).ok(),
        Leaf::Positions(..) => None,
    };
    let mut bytes = Vec::with_capacity(ty.bytes());
    if let Leaf::Positions(..) = leaves[0] {
        for (member, row, _) in blocks.lanes() {
            let Leaf::Positions(start, _) = leaves[member] else { return None };
            bytes.extend(((start + row) as i64).to_le_bytes());
        }
        return Some(Literal::from_bytes(ty, bytes));
    }
    let literals = leaves.iter().map(literal).collect::<Option<Vec<_>>>()?;
    if let Leaf::Rows(_) = leaves[0] {
        let len = ty.row().row().bytes();
        blocks
            .lanes()
            .for_each(|(member, row, _)| bytes.extend(&literals[member].bytes()[row * len..][..len]));
    } else {
        blocks.starts.iter().for_each(|&(member, _)| bytes.extend(literals[member].bytes()));
    }
    Some(Literal::from_bytes(ty, bytes))
}
