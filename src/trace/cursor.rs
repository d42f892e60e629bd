//! Reaches nodes in any log, and frees those that nothing refers to.

use smallvec::SmallVec;

use super::node::{LockedLog, Log, Node, Reference, Work};
use super::results::Garbage;

/// A tuple shrinks once fewer than one in this many of its results have a reference.
const SHRUNK_SHARE: usize = 8;

/// Holds the lock of the log that it last read, and no other, so it cannot deadlock. While one lives, its thread must not make
/// another, clone or drop a handle, or wait for anything.
#[derive(Default)]
pub struct LogCursor {
    /// `None` until a log is read.
    held: Option<LockedLog>,
    /// Declared after the lock, and so dropped after it: memory on a device may be slow to free, and deferred data may hold handles.
    garbage: Option<Box<Garbage>>,
}

/// References that are being given up. A long chain would overflow the stack if each node gave up its own operands.
#[derive(Default)]
pub struct Releases {
    references: SmallVec<[Reference; 3]>,
    /// Those with unreferenced parts, each pinned. They come last, since most are freed whole before then.
    tuples: SmallVec<[Reference; 2]>,
}

impl LogCursor {
    #[inline(always)]
    pub fn starting_at(log: &'static Log) -> LogCursor {
        LogCursor { held: Some(log.lock()), garbage: None }
    }

    #[inline(always)]
    pub fn lock(&mut self, log: &'static Log) -> &mut LockedLog {
        if !self.held.as_ref().is_some_and(|held| std::ptr::eq(held.log, log)) {
            self.switch_to(log);
        }
        self.held.as_mut().expect("it holds a lock")
    }

    #[cold]
    fn switch_to(&mut self, log: &'static Log) {
        self.held = None;
        self.held = Some(log.lock());
    }

    #[inline(always)]
    pub fn node(&mut self, at: Reference) -> &mut Node {
        self.lock(at.log).get(at.index).expect("the reference is counted, or its node is pinned")
    }

    pub fn node_and_garbage(&mut self, at: Reference) -> (&mut Node, &mut Garbage) {
        self.lock(at.log);
        let node = self.held.as_mut().and_then(|held| held.get(at.index));
        (node.expect("the reference is counted, or its node is pinned"), self.garbage.get_or_insert_default())
    }

    /// Gives up counted references.
    #[inline]
    pub fn release_all(&mut self, references: impl Iterator<Item = Reference>) {
        let mut releases = Releases::default();
        for at in references {
            self.uncount(at, &mut releases);
            self.cascade(&mut releases);
        }
        self.finish(releases);
    }

    /// Ends a pin. The caller must [`finish`](LogCursor::finish) the releases.
    #[inline]
    pub fn unpin(&mut self, at: Reference, releases: &mut Releases) {
        self.node(at).pins -= 1;
        self.tidy(at, releases);
        self.cascade(releases);
    }

    #[inline]
    pub fn finish(&mut self, mut releases: Releases) {
        while let Some(at) = releases.tuples.pop() {
            self.release_unreferenced_parts(at);
            self.unpin(at, &mut releases);
        }
    }

    #[inline(always)]
    fn cascade(&mut self, releases: &mut Releases) {
        while let Some(at) = releases.references.pop() {
            self.uncount(at, releases);
        }
    }

    #[inline(always)]
    fn uncount(&mut self, at: Reference, releases: &mut Releases) {
        let node = self.node(at);
        node.references -= 1;
        let is_last_of_part = node.count_of(at.part).is_some_and(|count| {
            *count -= 1;
            *count == 0
        });
        if node.references == 0 {
            self.tidy(at, releases);
        } else if is_last_of_part && node.results.is_some() {
            let unreferenced = &mut node.counts.as_mut().expect("it has parts").unreferenced;
            unreferenced.push(at.part);
            if unreferenced.len() == 1 {
                node.pins += 1;
                releases.tuples.push(at);
            }
        }
    }

    /// Frees the node, or its work, if nothing needs that any more.
    #[inline]
    fn tidy(&mut self, at: Reference, releases: &mut Releases) {
        let node = self.node(at);
        if node.pins > 0 || (node.references > 0 && node.needs_work()) {
            return;
        }
        match &mut node.work {
            // That spares a backward pass the copying of all its operands.
            Some(Work::Op(operands)) if releases.references.is_empty() => {
                std::mem::swap(operands, &mut releases.references);
            }
            Some(Work::Op(operands)) => releases.references.extend_from_slice(operands),
            _ => {}
        }
        if node.references > 0 {
            node.work = None;
            return;
        }
        if let Some(results) = node.results.take() {
            self.garbage.get_or_insert_default().add_results(results);
        }
        self.lock(at.log).remove(at.index);
    }

    fn release_unreferenced_parts(&mut self, at: Reference) {
        let (node, garbage) = self.node_and_garbage(at);
        let parts = std::mem::take(&mut node.counts.as_mut().expect("it has parts").unreferenced);
        if node.references == 0 && node.pins == 1 {
            return;
        }
        let mut results = node.results.take().expect("a step has taken it on");
        let listed = node.kind.first_listed..node.kind.results.len();
        let arrays = |part: u32| {
            if part == Reference::LIST { listed.clone() } else { part as usize..part as usize + 1 }
        };
        results
            .release(parts.into_iter().flat_map(arrays).filter(|&it| node.references_to(it) == 0), garbage);
        let counts = node.counts.as_mut().expect("it has parts");
        let is_sparse = node.kind.results.len() > SHRUNK_SHARE * (1 + node.references as usize);
        if is_sparse
            && node.pins == 1
            && counts.list == 0
            && !counts.results.has_shrunk()
            && results.is_settled()
        {
            let kept =
                Vec::from_iter((0..).zip(counts.results.values()).filter(|it| *it.1 > 0).map(|it| it.0));
            counts.results.shrink_to(&kept);
            counts.inputs = SmallVec::new();
            results.shrink_to(&kept, garbage);
        }
        node.results = Some(results);
    }
}
