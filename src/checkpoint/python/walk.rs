//! Gives a dotted name to everything in a pickle.
//!
//! A value may be reached by several paths, or by endless ones. So each is first visited once, breadth first. The other
//! paths are followed afterwards, for as long as that costs about what the first visits did.

use std::collections::VecDeque;
use std::io;

use indexmap::IndexMap;
use rustc_hash::{FxHashMap, FxHashSet};
use serde_json::Value as Json;

use super::parts::{self, Own, Source, placeholder};
use super::pickle::{Id, Pickle, Value};
use super::pytorch;
use super::view::View;
use crate::checkpoint::layout::{Loaded, MAX_HEADER_BYTES, invalid};

const MAX_DEPTH: usize = 256;
/// What a name or a value takes in memory, beside its text.
const OVERHEAD: usize = 64;
/// Names and metadata may take this many times a pickle's size, beyond [`MAX_HEADER_BYTES`] and its own text.
const MAX_EXPANSION: usize = 512;
const FREE_REPEAT_BYTES: usize = 1 << 24;

/// For each source of bytes, its views and their names. Tied weights are one view.
pub type Wanted<'a> = IndexMap<Source<'a>, IndexMap<View, Vec<String>>>;

/// Adds the metadata to `loaded`, with the tensors that markstep cannot hold, and returns the other tensors.
pub fn name_everything<'a>(pickle: &'a Pickle, root: &str, loaded: &mut Loaded) -> io::Result<Wanted<'a>> {
    let mut walk = Walk {
        pickle,
        loaded,
        wanted: Wanted::new(),
        holders: Vec::new(),
        seen: FxHashSet::default(),
        first_visits: VecDeque::new(),
        repeats: VecDeque::new(),
        tensor_names: Names::default(),
        metadata_names: Names::default(),
        spent: 0,
        limit: MAX_HEADER_BYTES as usize + 2 * pickle.bytes + MAX_EXPANSION * pickle.size,
    };
    walk.reach(Visit { name: root.into(), id: pickle.root, parent: None })?;
    while let Some(visit) = walk.first_visits.pop_front() {
        walk.open(visit)?;
    }
    let enough = 2 * walk.spent + FREE_REPEAT_BYTES;
    walk.limit += enough;
    while let Some(visit) = walk.repeats.pop_front() {
        let cycle = walk.ancestors(&visit).find(|holder| holder.id == visit.id);
        match cycle {
            Some(holder) => walk.keep(visit.name, placeholder(format!("same as {}", holder.name)))?,
            None if walk.spent > enough => walk.keep(visit.name, placeholder("same as an earlier value"))?,
            None => walk.open(visit)?,
        }
    }
    Ok(walk.wanted)
}

struct Visit {
    name: String,
    id: Id,
    /// Its place among the holders.
    parent: Option<usize>,
}

struct Walk<'a, 'b> {
    pickle: &'a Pickle,
    loaded: &'b mut Loaded,
    wanted: Wanted<'a>,
    /// The visits that had children.
    holders: Vec<Visit>,
    seen: FxHashSet<Id>,
    first_visits: VecDeque<Visit>,
    repeats: VecDeque<Visit>,
    tensor_names: Names,
    metadata_names: Names,
    /// Bytes of memory, for names and metadata.
    spent: usize,
    limit: usize,
}

impl<'a> Walk<'a, '_> {
    fn ancestors(&self, visit: &Visit) -> impl Iterator<Item = &Visit> {
        let parent = |visit: &Visit| visit.parent.map(|place| &self.holders[place]);
        std::iter::successors(parent(visit), move |&holder| parent(holder))
    }

    /// Called before the memory is taken.
    fn spend(&mut self, bytes: usize) -> io::Result<()> {
        self.spent += OVERHEAD + bytes;
        if self.spent > self.limit {
            return invalid(format!("its names and metadata are past the limit of {} bytes", self.limit));
        }
        Ok(())
    }

    fn reach(&mut self, visit: Visit) -> io::Result<()> {
        let may_hold_others = match &self.pickle.values[visit.id] {
            Value::List(_) | Value::Dict(_) => true,
            // A tensor gets every name that leads to it.
            Value::Object(object) => pytorch::tensor(self.pickle, object).is_none_or(|it| it.state.is_some()),
            _ => false,
        };
        if !may_hold_others {
            return self.open(visit);
        }
        let queue = if self.seen.insert(visit.id) { &mut self.first_visits } else { &mut self.repeats };
        queue.push_back(visit);
        Ok(())
    }

    fn open(&mut self, visit: Visit) -> io::Result<()> {
        let (own, children) = parts::of(self.pickle, visit.id);
        if children.is_empty() {
            return self.keep(visit.name, own);
        }
        if self.ancestors(&visit).count() >= MAX_DEPTH {
            return self.keep(visit.name, placeholder(format!("nested over {MAX_DEPTH} deep")));
        }
        self.keep(visit.name.clone(), own)?;
        let prefix = if visit.name.is_empty() { String::new() } else { format!("{}.", visit.name) };
        let parent = Some(self.holders.len());
        self.holders.push(visit);
        for (key, id) in children {
            self.spend(prefix.len() + key.len())?;
            self.reach(Visit { name: format!("{prefix}{key}"), id, parent })?;
        }
        Ok(())
    }

    fn keep(&mut self, name: String, own: Own<'a>) -> io::Result<()> {
        let text_len = |value: &Json| value.as_str().map_or(0, str::len);
        let value = match own {
            Own::Nothing => return Ok(()),
            Own::Tensor(view) => {
                let name = self.tensor_names.unique(name);
                match view {
                    Ok((source, view)) => {
                        self.wanted.entry(source).or_default().entry(view).or_default().push(name)
                    }
                    Err(why) => self.loaded.tensors.push((name, Err(why))),
                }
                return Ok(());
            }
            Own::Plain(value) => {
                self.spend(text_len(&value))?;
                value.into_owned()
            }
            Own::PlainList(items) => {
                let pickle = self.pickle;
                let values = items.iter().filter_map(|&item| pickle.plain(item));
                self.spend(values.clone().map(|value| OVERHEAD + text_len(value)).sum())?;
                values.cloned().collect()
            }
        };
        self.loaded.metadata.insert(self.metadata_names.unique(name), value);
        Ok(())
    }
}

/// How often each name has been asked for.
#[derive(Default)]
struct Names(FxHashMap<String, usize>);

impl Names {
    /// The keys `"a.b"`, and `"b"` within `"a"`, spell one name. The second to come gets `a.b#2`.
    fn unique(&mut self, mut name: String) -> String {
        loop {
            let count = self.0.entry(name.clone()).or_default();
            *count += 1;
            if *count == 1 {
                return name;
            }
            name = format!("{name}#{count}");
        }
    }
}
