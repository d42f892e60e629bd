//! Writes the step again, with a scan for each of the given loops.

use std::cmp::Reverse;
use std::sync::Arc;

use indexmap::{IndexMap, IndexSet};
use rustc_hash::{FxHashMap, FxHashSet};

use super::body::{Body, is_scalars, passed_type, sum};
use super::stacks::{Gathered, Row, Stacks};
use crate::ir::{EntityRef, Function, Id, Op, Scan};
use crate::passes::outline::listing::{Listing, MIN_ITERATIONS};
use crate::passes::outline::wiring::{Local, Loop};
use crate::types::Sharding;

/// A new graph, and all that is needed to judge whether its loops pay.
pub struct Rebuilt<'a> {
    pub new: Stacks<'a>,
    /// For each loop, the stacks that it reads, but for those of run-time scalars.
    pub columns: Vec<Vec<Gathered>>,
    /// For each loop, whether its first iteration is its last row.
    pub is_reversed: Vec<bool>,
    /// For each run-time scalar after the old ones, the old one that it repeats.
    pub scalars: Vec<usize>,
    /// For each input after the old ones, the numbers of the old ones that are its rows. These are the first stacks.
    pub stacked_inputs: Vec<Vec<usize>>,
    /// For each old output, the number of the new one, and its row there if it has one.
    pub outputs: Vec<(usize, Option<usize>)>,
}

/// `loops` are in order and do not overlap. Fails with the number of one whose body nests functions too deeply. Inputs and outputs
/// are stored as stacks only if it is given the inputs' `shardings`.
pub fn rebuild<'a>(
    listing: &'a Listing,
    loops: &'a [Loop],
    shardings: Option<&[Option<Arc<Sharding>>]>,
) -> Result<Rebuilt<'a>, usize> {
    let rebuilt = Rebuilt {
        new: Stacks::new(listing),
        columns: Vec::new(),
        is_reversed: Vec::new(),
        scalars: Vec::new(),
        stacked_inputs: Vec::new(),
        outputs: Vec::new(),
    };
    let mut builder = Builder {
        listing,
        loops,
        rebuilt,
        totals: vec![IndexMap::new(); loops.len()],
        absorbed: FxHashSet::default(),
        owed: FxHashMap::default(),
        additions: &listing.sums.additions,
    };
    builder.choose_directions();
    builder.absorb_terms();
    if let Some(shardings) = shardings {
        builder.stack_inputs(shardings);
    }
    let mut position = 0;
    while let Some(&statement) = listing.statements.get(position) {
        builder.rebuilt.new.graph.attribute_to(listing.graph[statement].origin);
        builder.add_until(listing.sums.due_at(statement));
        position = match builder.loop_at(position) {
            Some(number) => builder.push_scan(number).ok_or(number)?,
            None => {
                builder.push_statement(statement);
                position + 1
            }
        };
        let Stacks { graph, served, .. } = &mut builder.rebuilt.new;
        served.resize(graph.len(), statement);
    }
    builder.push_outputs(shardings.is_some());
    Ok(builder.rebuilt)
}

struct Builder<'a> {
    listing: &'a Listing<'a>,
    loops: &'a [Loop],
    rebuilt: Rebuilt<'a>,
    /// For each loop, the totals that it adds to, each with what an iteration adds.
    totals: Vec<IndexMap<Id, Vec<Local>>>,
    /// Each total with each term that a loop adds to it.
    absorbed: FxHashSet<(Id, Id)>,
    /// The new values that each total is the sum of, so far.
    owed: FxHashMap<Id, Vec<Id>>,
    /// Those still to come.
    additions: &'a [(Id, Id)],
}

impl Builder<'_> {
    fn loop_at(&self, position: usize) -> Option<usize> {
        let number = self.loops.partition_point(|rolled| rolled.positions().end <= position);
        self.loops.get(number).is_some_and(|rolled| rolled.start <= position).then_some(number)
    }

    fn loop_of(&self, value: Id) -> Option<usize> {
        self.loop_at(self.listing.position(value)?)
    }

    /// A loop that reads its stacks from the end, as a backward pass does, runs in reverse so that none need be flipped.
    fn choose_directions(&mut self) {
        for rolled in self.loops {
            let [this, next] = [0, 1].map(|later| rolled.leaves(self.listing, rolled.count / 2 + later));
            let stored = rolled.varying().filter(|&leaf| !self.listing.flow.is_copied(this[leaf]));
            let descends = |leaf: usize| {
                (this[leaf] > next[leaf])
                    != self.loop_of(this[leaf]).is_some_and(|it| self.rebuilt.is_reversed[it])
            };
            let votes: isize = stored.map(|leaf| if descends(leaf) { 1 } else { -1 }).sum();
            self.rebuilt.is_reversed.push(votes > 0);
        }
    }

    fn in_row_order(&self, number: usize, mut column: Vec<Id>) -> Vec<Id> {
        if self.rebuilt.is_reversed[number] {
            column.reverse();
        }
        column
    }

    /// A total that takes the same value from every iteration of a loop is added up by the loop.
    fn absorb_terms(&mut self) {
        for &(total, _) in self.additions.iter().filter(|(addition, total)| addition == total) {
            if self.loop_of(total).is_some() {
                continue;
            }
            let mut groups = IndexMap::<(usize, Local), Vec<Id>>::new();
            for &term in self.listing.operands(total) {
                if let Some(number) = self.loop_of(term)
                    && let Some((_, local)) = self.loops[number].locate(self.listing, term)
                {
                    groups.entry((number, local)).or_default().push(term);
                }
            }
            for ((number, local), terms) in groups {
                let distinct = FxHashSet::from_iter(terms.iter().map(|&term| self.listing.position(term)));
                if [terms.len(), distinct.len()] == [self.loops[number].count; 2] {
                    self.totals[number].entry(total).or_default().push(local);
                    self.absorbed.extend(terms.into_iter().map(|term| (total, term)));
                }
            }
        }
    }

    /// The longest columns go first, so that the others are slices of them. The rows of a stack are sharded alike.
    fn stack_inputs(&mut self, shardings: &[Option<Arc<Sharding>>]) {
        let (listing, mut numbers) = (self.listing, Vec::from_iter(0..self.loops.len()));
        numbers.sort_by_key(|&number| Reverse(self.loops[number].count));
        for number in numbers {
            for leaf in self.loops[number].varying() {
                let column = self.in_row_order(number, self.loops[number].column(listing, leaf));
                let new = &mut self.rebuilt.new;
                let free = column.into_iter().filter_map(|id| match listing.graph[id].op {
                    Op::Input(input, _) if new.rows[id].is_none() => Some((id, input)),
                    _ => None,
                });
                let mut free = IndexMap::<Id, usize>::from_iter(free);
                let typical = free.get_index(free.len() / 2).and_then(|(_, &input)| shardings.get(input));
                free.retain(|_, input| shardings.get(*input) == typical);
                if free.len() < MIN_ITERATIONS {
                    continue;
                }
                let first = *free.keys().next().expect("there are several");
                let input = new.graph.push_input(listing.graph[first].ty.stacked(free.len()));
                new.served.push(first);
                let stack = new.add(input, number);
                for (index, &id) in free.keys().enumerate() {
                    (new.values[id], new.rows[id]) = (None, Some(Row { stack, index }));
                }
                self.rebuilt.stacked_inputs.push(free.into_values().collect());
            }
        }
    }

    /// Each addition stays where it was recorded, so that the terms of a total do not pile up.
    fn add_until(&mut self, end: Id) {
        while let [(addition, total), rest @ ..] = self.additions
            && *addition < end
        {
            self.additions = rest;
            if self.loop_of(*total).is_some() {
                continue;
            }
            let operands = &self.listing.graph[*addition].operands;
            let is_first = operands[0] == self.listing.operands(*total)[0];
            let terms = operands[usize::from(!is_first)..].iter();
            let (new, owed) = (&mut self.rebuilt.new, self.owed.entry(*total).or_default());
            owed.extend(terms.filter(|&&it| !self.absorbed.contains(&(*total, it))).map(|&it| new.value(it)));
            *owed = vec![sum(&mut new.graph, owed[0], owed[1..].iter().copied())];
            new.values[*total] = Some(owed[0]);
        }
    }

    fn push_statement(&mut self, old: Id) {
        let (listing, new) = (self.listing, &mut self.rebuilt.new);
        if !listing.sums.totals.contains_key(&old) {
            let joined =
                if let Op::Concat(axis) = listing.graph[old].op { new.concat(old, axis) } else { None };
            new.values[old] = Some(joined.unwrap_or_else(|| new.copy(old)));
            listing.flow.values(&old).iter().for_each(|&result| _ = new.value(result));
        }
    }

    /// Gives the position after the loop.
    fn push_scan(&mut self, number: usize) -> Option<usize> {
        let (listing, rolled, reverse) =
            (self.listing, &self.loops[number], self.rebuilt.is_reversed[number]);
        let totals = std::mem::take(&mut self.totals[number]);
        let Body { graph, carries, columns, shared, first_results } =
            Body::of(listing, rolled, &Vec::from_iter(totals.values().cloned()));
        let scan = Scan {
            length: rolled.count,
            carries: carries.len() + totals.len(),
            stacks: columns.len(),
            reverse,
        };

        let new = &mut self.rebuilt.new;
        let mut operands = Vec::from_iter(carries.iter().map(|&(_, leaf)| new.value(leaf)));
        operands.extend(
            totals.keys().map(|&it| new.graph.push(Op::Constant(0, listing.graph[it].ty.clone()), &[])),
        );
        self.rebuilt.columns.push(Vec::new());
        operands.extend(columns.into_iter().map(|column| self.push_column(number, column)));
        let new = &mut self.rebuilt.new;
        operands.extend(shared.into_iter().map(|leaf| match listing.graph[leaf].op {
            Op::Scalar(scalar, _) => {
                new.graph.push(Op::Scalar(scalar, passed_type(listing.graph, leaf)), &[])
            }
            _ => new.value(leaf),
        }));
        let body = Function::new(if rolled.is_map { Function::MAP } else { "loop" }, graph, None).ok()?;
        let results = new.graph.push_results(Op::Scan(body, scan), &operands);

        for (&total, &sum) in totals.keys().zip(&results[carries.len()..]) {
            self.owed.entry(total).or_default().push(sum);
        }
        let stacks = Vec::from_iter(results[scan.carries..].iter().map(|&id| new.add(id, number)));
        let last: FxHashMap<Local, Id> = carries.iter().map(|carry| carry.0).zip(results).collect();
        for &value in listing.statements[rolled.positions()].iter().flat_map(|it| listing.flow.values(it)) {
            let (iteration, local) = rolled.locate(listing, value)?;
            let index = if reverse { rolled.count - 1 - iteration } else { iteration };
            new.rows[value] =
                Some(Row { stack: stacks[first_results[local.statement] + local.result], index });
            new.values[value] = last.get(&local).copied().filter(|_| iteration + 1 == rolled.count);
        }
        Some(rolled.positions().end)
    }

    fn push_column(&mut self, number: usize, column: Vec<Id>) -> Id {
        let (old, column) = (self.listing.graph, self.in_row_order(number, column));
        let Rebuilt { new, scalars, columns, .. } = &mut self.rebuilt;
        if !is_scalars(self.listing, &column) {
            let gathered = new.gather(&column);
            let id = gathered.id;
            columns[number].push(gathered);
            return id;
        }
        let (first, row) = (old.scalar_count() + scalars.len(), passed_type(old, column[0]));
        for &leaf in &column {
            let (Op::Scalar(scalar, _) | Op::Scalars(scalar, _)) = old[leaf].op else {
                unreachable!("it was checked")
            };
            scalars.extend(scalar..scalar + row.elements());
        }
        new.graph.push(Op::Scalars(first, row.stacked(column.len())), &[])
    }

    /// A stack is given whole if most of its rows are outputs.
    fn push_outputs(&mut self, may_store: bool) {
        let (old, Rebuilt { new, outputs, stacked_inputs, .. }) = (self.listing.graph, &mut self.rebuilt);
        let mut counts = vec![0; new.stacks.len()];
        old.outputs.iter().filter_map(|&id| new.rows[id]).for_each(|row| counts[row.stack] += 1);
        let mut given = IndexSet::new();
        for &output in &old.outputs {
            let is_whole = |row: &Row| {
                row.stack >= stacked_inputs.len()
                    && 2 * counts[row.stack] > new.ty(&new.stacks[row.stack]).shape[0]
            };
            outputs.push(match new.rows[output].filter(|row| may_store && is_whole(row)) {
                Some(Row { stack, index }) => {
                    new.stacks[stack].rows_read += 1;
                    (given.insert_full(new.stacks[stack].id).0, Some(index))
                }
                None => (given.insert_full(new.value(output)).0, None),
            });
        }
        new.graph.outputs = given.into_iter().collect();
        new.served.resize(new.graph.len(), Id::new(old.len() - 1));
    }
}
