//! Notices that a thread's steps keep getting new programs, although they call nothing new.
//!
//! Each new form of step is charged to the statements in it. Once those owe several times what this step would cost, it runs as cells.

use std::collections::VecDeque;
use std::hash::BuildHasher;

use rustc_hash::{FxBuildHasher, FxHashMap, FxHashSet};

use crate::ir::{Fingerprint, Op};
use crate::trace::Kind;
use crate::types::Site;

/// An ordinary program has a few forms of step, such as its first, its last and an evaluation.
const FREE_FORMS: f64 = 6.0;
/// Cells compile each statement a few times. Forms that only rewire the same statements may do so this often.
const COMPILES_PER_STATEMENT: f64 = 16.0;
/// A thread forgets all once it knows this many statements or forms.
pub const MAX_REMEMBERED: usize = 1 << 16;

/// Tells one statement of the user's program from another.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Name {
    pub exact: u64,
    /// The same at other sizes, but not for a layer of another width.
    pub any_size: u64,
}

impl Name {
    pub fn of(kind: &Kind, site: Site) -> Name {
        if !kind.is_bulk() {
            return Name::new(&kind.op, kind.key, kind.weights, site);
        }
        // An update is of whichever weights have gradients.
        Name::new(&kind.op, Fingerprint::of(&()), None, site)
    }

    /// `key` covers the op and its operands' types.
    pub fn new(op: &Op, key: Fingerprint, weights: Option<Fingerprint>, site: Site) -> Name {
        let line = std::ptr::from_ref(site).addr();
        Name {
            exact: FxBuildHasher.hash_one((key, line)),
            any_size: FxBuildHasher.hash_one((op.name(), weights, line)),
        }
    }
}

/// How many calls have been compiled in steps with some statement.
#[derive(Clone, Copy, Default, PartialEq, PartialOrd)]
struct Debt {
    all: f64,
    /// In steps that had the very statements of an earlier one.
    rewired: f64,
}

#[derive(Default)]
pub struct Churn {
    /// Each form, and each set of statements.
    met: FxHashSet<Fingerprint>,
    /// By exact names.
    known: FxHashSet<u64>,
    /// By names at any size.
    debts: FxHashMap<u64, Debt>,
}

impl Churn {
    /// `names` are those of a step's calls, of which the compiler saw this `share`.
    pub fn note_compiled(&mut self, names: &[Name], form: Fingerprint, share: f64) {
        if self.known.len().max(self.met.len()) > MAX_REMEMBERED {
            *self = Churn::default();
        }
        self.known.extend(names.iter().map(|name| name.exact));
        if self.met.insert(form) {
            let mut statements = Vec::from_iter(FxHashSet::from_iter(names.iter().map(|name| name.any_size)));
            statements.sort_unstable();
            let compiled = (share * names.len() as f64).max(statements.len() as f64);
            let is_rewired = !self.met.insert(Fingerprint::of(&statements));
            let Debt { all, rewired } = self.debt(names);
            self.charge(
                names,
                Debt { all: all + compiled, rewired: rewired + if is_rewired { compiled } else { 0.0 } },
            );
        }
    }

    /// Whether a step of these calls has had enough compiles.
    pub fn is_in_debt(&mut self, names: &[Name]) -> bool {
        let statements = FxHashSet::from_iter(names.iter().map(|name| name.exact));
        let new = statements.difference(&self.known).count();
        let debt = self.debt(names);
        let has_had_enough = debt.all > FREE_FORMS * names.len() as f64
            || debt.rewired > COMPILES_PER_STATEMENT * statements.len() as f64;
        // A cell for each new statement would take longer to compile than the step.
        let is_in_debt = has_had_enough && 4 * new <= names.len();
        if is_in_debt && new > 0 {
            self.known.extend(statements);
            self.charge(names, debt);
        }
        is_in_debt
    }

    /// What three calls in four owe at least. Another model shares few statements with this one, since its layers' names differ.
    fn debt(&self, names: &[Name]) -> Debt {
        let mut debts = Vec::from_iter(
            names.iter().map(|name| self.debts.get(&name.any_size).copied().unwrap_or_default()),
        );
        if debts.is_empty() {
            return Debt::default();
        }
        *debts.select_nth_unstable_by(names.len() / 4, |a, b| a.all.total_cmp(&b.all)).1
    }

    fn charge(&mut self, names: &[Name], debt: Debt) {
        for name in names {
            let own = self.debts.entry(name.any_size).or_default();
            *own = if debt > *own { debt } else { *own };
        }
    }
}

/// The keys of the latest steps that had no plan.
#[derive(Default)]
pub struct Recent(VecDeque<Fingerprint>);

impl Recent {
    const LEN: usize = 32;
    /// Up to this many steps may take turns.
    const MAX_TURNS: usize = 4;
    /// Fewer repeats may be chance.
    const MIN_REPEATS: usize = 4;

    /// Whether this step comes so often that it is worth a program of its own.
    pub fn has_settled(&mut self, key: Fingerprint) -> bool {
        self.0.truncate(Recent::LEN - 1);
        self.0.push_front(key);
        let repeats = self.0.iter().filter(|&&other| other == key).count();
        repeats >= Recent::MIN_REPEATS && repeats * Recent::MAX_TURNS >= self.0.len()
    }
}
