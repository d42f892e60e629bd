//! Enforces the parameter limit on pieces of the line.

use std::ops::Range;

use rustc_hash::FxHashSet;

use crate::ir::Id;
use crate::passes::flow::Line;

/// Splits `piece` greedily from its start, so that equal pieces split alike.
pub fn split(line: &Line, piece: Range<usize>, limit: usize) -> Vec<Range<usize>> {
    let widths = |start: usize| {
        let mut boundary = Boundary { line, start, inputs: FxHashSet::default(), scalars: false, outputs: 0 };
        (start..piece.end).map(move |position| boundary.extend_to(position))
    };
    // A piece can fit although a prefix of it does not.
    if widths(piece.start).reduce(|_, width| width).is_some_and(|width| width <= limit) {
        return vec![piece];
    }
    let (mut parts, mut start) = (Vec::new(), piece.start);
    while start < piece.end {
        let len = widths(start).take_while(|&width| width <= limit).count();
        assert!(len > 0, "every op fits once the wide ones are narrowed");
        parts.push(start..start + len);
        start += len;
    }
    parts
}

/// What enters and leaves a growing segment.
struct Boundary<'a> {
    line: &'a Line<'a>,
    start: usize,
    inputs: FxHashSet<Id>,
    scalars: bool,
    outputs: usize,
}

impl Boundary<'_> {
    /// Adds the next node, and returns the larger of the parameter count and the output count.
    fn extend_to(&mut self, position: usize) -> usize {
        let (line, id) = (self.line, self.line.nodes[position]);
        let sources = line.flow.sources(id);
        for (index, source) in sources.clone().enumerate() {
            if line.position(source).is_none_or(|written| written < self.start) {
                self.inputs.insert(source);
            } else if line.last_use(source) == position
                && !sources.clone().take(index).any(|seen| seen == source)
            {
                self.outputs -= 1;
            }
        }
        self.scalars |= line.flow.reads_scalars(id);
        self.outputs += line.flow.values(&id).len();
        self.outputs.max(self.inputs.len() + usize::from(self.scalars))
    }
}
