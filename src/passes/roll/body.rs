//! One iteration of a loop, as the body of a scan.

use indexmap::IndexSet;
use rustc_hash::FxHashMap;

use crate::ir::{Binary, Graph, Id, Op, Operands};
use crate::passes::outline::listing::Listing;
use crate::passes::outline::wiring::{Local, Loop, Source};
use crate::types::{Axes, Type};

pub struct Body {
    /// Its inputs are the carries, the totals, the columns and the shared leaves. Its outputs are the next carries and totals, and
    /// then every value of the iteration, of which pruning leaves those that are read.
    pub graph: Graph,
    /// Each with the leaf that it starts from.
    pub carries: IndexSet<(Local, Id)>,
    pub columns: IndexSet<Vec<Id>>,
    pub shared: IndexSet<Id>,
    /// For each statement, the number among the stacked outputs of its first result.
    pub first_results: Vec<usize>,
}

enum Argument {
    Own(Local),
    Carry(usize),
    Column(usize),
    Shared(usize),
    Constant(Id),
}

/// What stands for a leaf in a scan's operands. One number stands for an array that a run-time scalar fills.
pub fn passed_type(graph: &Graph, leaf: Id) -> Type {
    let ty = &graph[leaf].ty;
    if let Op::Scalar(..) = graph[leaf].op { Type::scalar(ty.dtype) } else { ty.clone() }
}

pub fn is_scalars(listing: &Listing, column: &[Id]) -> bool {
    let are_all = |is: fn(&Op) -> bool| column.iter().all(|&leaf| is(&listing.graph[leaf].op));
    are_all(|op| matches!(op, Op::Scalar(..))) || are_all(|op| matches!(op, Op::Scalars(..)))
}

impl Body {
    /// `totals` lists the values that each total adds up.
    pub fn of(listing: &Listing, rolled: &Loop, totals: &[Vec<Local>]) -> Body {
        let (old, first) = (listing.graph, rolled.leaves(listing, 0));
        let (mut carries, mut columns, mut shared) = (IndexSet::new(), IndexSet::new(), IndexSet::new());
        let argument = |(number, (&source, &leaf)): (usize, (&Source, &Id))| match source {
            Source::Own(local) => Argument::Own(local),
            Source::Carried(local) => Argument::Carry(carries.insert_full((local, leaf)).0),
            Source::Varying => Argument::Column(columns.insert_full(rolled.column(listing, number)).0),
            Source::Shared if matches!(old[leaf].op, Op::Constant(..) | Op::Iota(..)) => {
                Argument::Constant(leaf)
            }
            Source::Shared => Argument::Shared(shared.insert_full(leaf).0),
        };
        let arguments = Vec::from_iter(rolled.sources.iter().zip(first).enumerate().map(argument));

        let statements = &listing.statements[rolled.iteration(0)];
        let type_of = |local: &Local| {
            let node = &old[statements[local.statement]];
            node.op.result_type(local.result).unwrap_or_else(|| node.ty.clone())
        };
        let row_type = |column: &Vec<Id>| {
            if is_scalars(listing, column) { passed_type(old, column[0]) } else { old[column[0]].ty.clone() }
        };
        let types = (carries.iter().map(|(local, _)| type_of(local)))
            .chain(totals.iter().map(|terms| type_of(&terms[0])))
            .chain(columns.iter().map(row_type))
            .chain(shared.iter().map(|&leaf| passed_type(old, leaf)));
        let (mut graph, views, values) = (Graph::default(), FxHashMap::default(), Vec::new());
        types.for_each(|ty| _ = graph.push_input(ty));
        let first_column = carries.len() + totals.len();
        let first_shared = first_column + columns.len();
        let mut copier = Copier {
            listing,
            graph,
            arguments: arguments.into_iter(),
            first_column,
            first_shared,
            views,
            values,
        };
        statements.iter().for_each(|&statement| copier.statement(statement));

        let Copier { mut graph, values, .. } = copier;
        let value = |local: &Local| values[local.statement][local.result];
        graph.outputs = carries.iter().map(|(local, _)| value(local)).collect();
        for terms in totals {
            let before = graph.inputs()[graph.outputs.len()];
            let total = sum(&mut graph, before, terms.iter().map(value));
            graph.outputs.push(total);
        }
        let first_result = |results: &Vec<Id>| {
            graph.outputs.extend(results);
            graph.outputs.len() - results.len() - first_column
        };
        let first_results = values.iter().map(first_result).collect();
        Body { graph, carries, columns, shared, first_results }
    }
}

pub fn sum(graph: &mut Graph, first: Id, others: impl IntoIterator<Item = Id>) -> Id {
    others.into_iter().fold(first, |sum, term| graph.push(Op::Binary(Binary::Add), &[sum, term]))
}

struct Copier<'a> {
    listing: &'a Listing<'a>,
    graph: Graph,
    /// For the leaves still to come.
    arguments: std::vec::IntoIter<Argument>,
    first_column: usize,
    first_shared: usize,
    /// Statements share what they read through.
    views: FxHashMap<(Op, Operands), Id>,
    /// The results of each statement so far.
    values: Vec<Vec<Id>>,
}

impl Copier<'_> {
    fn statement(&mut self, id: Id) {
        self.graph.attribute_to(self.listing.graph[id].origin);
        let operands = self.operands(id);
        self.values.push(match self.listing.sums.totals.contains_key(&id) {
            true => vec![sum(&mut self.graph, operands[0], operands[1..].iter().copied())],
            false => self.graph.push_results(self.listing.graph[id].op.clone(), &operands),
        });
    }

    /// Recurses only into copied expressions, whose size is bounded.
    fn operands(&mut self, id: Id) -> Operands {
        let listing = self.listing;
        let operand = |&id: &Id| match listing.is_leaf(id) {
            true => self.leaf(&listing.graph[id].ty),
            false => {
                let operands = self.operands(id);
                self.view(listing.graph[id].op.clone(), operands)
            }
        };
        listing.operands(id).iter().map(operand).collect()
    }

    fn leaf(&mut self, ty: &Type) -> Id {
        let side = match self.arguments.next().expect("each leaf has its source") {
            Argument::Own(local) => return self.values[local.statement][local.result],
            Argument::Constant(leaf) => {
                return self.view(self.listing.graph[leaf].op.clone(), Operands::new());
            }
            Argument::Carry(number) => number,
            Argument::Column(number) => self.first_column + number,
            Argument::Shared(number) => self.first_shared + number,
        };
        let input = self.graph.inputs()[side];
        if self.graph[input].ty == *ty {
            return input;
        }
        self.view(Op::Broadcast { axes: Axes::default(), shape: ty.shape.clone() }, [input][..].into())
    }

    fn view(&mut self, op: Op, operands: Operands) -> Id {
        *self
            .views
            .entry((op, operands))
            .or_insert_with_key(|(op, operands)| self.graph.push(op.clone(), operands))
    }
}
