//! What a thread has learned of its steps. Each part only grows, so the programs that follow from it stop changing. Threads keep it apart,
//! so that a cell's width, and with it the rounding, does not depend on their timing.

use rustc_hash::FxHashMap;

use super::blocks::Branches;
use super::churn::{Churn, MAX_REMEMBERED, Recent};
use crate::ir::Fingerprint;
use crate::runtime::Place;
use crate::types::Type;

/// A table may be this many times as large as a step needs, if that saves compiling for another.
const MAX_SPARE_ROWS: usize = 8;

pub struct Memory {
    /// Of the runtime that it was learned on.
    pub place: Place,
    pub churn: Churn,
    pub recent_wiring: Recent,
    pub recent_sizes: Recent,
    pub branches: Branches,
    /// By their keys.
    cells: FxHashMap<Fingerprint, CellMemory>,
    capacities: FxHashMap<Type, Vec<usize>>,
}

#[derive(Default)]
pub struct CellMemory {
    /// For each operand, whether it differs among the instances that run together.
    pub has_lanes: Vec<bool>,
    /// How many of those there are. `None` while each runs alone.
    pub width: Option<usize>,
    /// How many instances the step had that it was chosen for.
    pub instances: usize,
}

impl Memory {
    pub fn new(place: Place) -> Memory {
        Memory {
            place,
            churn: Churn::default(),
            recent_wiring: Recent::default(),
            recent_sizes: Recent::default(),
            branches: Branches::default(),
            cells: FxHashMap::default(),
            capacities: FxHashMap::default(),
        }
    }

    pub fn cell(&mut self, key: Fingerprint) -> &mut CellMemory {
        if self.cells.len() > MAX_REMEMBERED {
            self.cells.clear();
        }
        self.cells.entry(key).or_default()
    }

    /// How many rows to give a table that needs these.
    pub fn capacity(&mut self, ty: &Type, rows: usize) -> usize {
        let used = self.capacities.entry(ty.clone()).or_default();
        let fitting =
            used.iter().copied().filter(|capacity| (rows..=MAX_SPARE_ROWS * rows).contains(capacity)).min();
        fitting.unwrap_or_else(|| {
            // The next steps need about as many, and must not cross to another capacity.
            used.push((rows + rows / 2).next_power_of_two());
            used[used.len() - 1]
        })
    }
}
