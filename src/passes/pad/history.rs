//! Keeps the [`Variation`] of each form of step, and so says what a new step is padded by.

use std::sync::Arc;

use lru::LruCache;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use super::declaration::Declaration;
use super::form::Quantity;
use super::lease::Lease;
use super::variation::Variation;
use crate::ir::Fingerprint;

/// Of all learned forms together, at four bytes each. A small model's step has a few hundred.
const KEPT_QUANTITIES: usize = 1 << 21;

/// What a step may change about its form.
#[derive(Clone, Copy)]
pub enum Learning<'a> {
    On,
    /// A change would need other programs for sizes that already have theirs.
    Off,
    /// It teaches only this.
    Declaring(&'a Declaration),
}

/// What a step is to be padded by.
pub(super) struct Advice {
    /// `None` if it is to be exact.
    pub variation: Option<Arc<Variation>>,
    pub is_declared: bool,
    pub lease: Lease,
}

/// By the hashes of their forms, from the least recently met.
pub type Variations = Vec<(Fingerprint, Arc<Variation>)>;

pub struct History(Mutex<Forms>);

struct Forms {
    /// They never change. A step takes the first that fits it.
    declared: FxHashMap<Fingerprint, Vec<Arc<Variation>>>,
    learned: LruCache<Fingerprint, Learned>,
    /// Of the learned ones.
    quantities: usize,
}

struct Learned {
    variation: Arc<Variation>,
    /// For the first sizes, which stay exact whatever else comes to vary.
    first_plans: Lease,
    other_plans: Lease,
}

impl Default for History {
    fn default() -> History {
        let forms = Forms { declared: FxHashMap::default(), learned: LruCache::unbounded(), quantities: 0 };
        History(Mutex::new(forms))
    }
}

impl History {
    pub(super) fn meet(&self, form: Fingerprint, quantities: &[Quantity], learning: Learning) -> Advice {
        let mut forms = self.0.lock();
        let fitting =
            forms.declared.get(&form).into_iter().flatten().find(|it| it.refined(quantities).is_none());
        let (variation, lease) = match (fitting, learning) {
            (Some(variation), _) => (variation.clone(), Lease::default()),
            (None, Learning::Declaring(declaration)) => declaration.meet(form, quantities),
            (None, Learning::On) => return forms.learn(form, quantities, true),
            (None, Learning::Off) => return forms.learn(form, quantities, false),
        };
        Advice { variation: Some(variation).filter(|it| it.has_any()), is_declared: true, lease }
    }

    /// Whether it has met the form, and still remembers it.
    pub(super) fn knows(&self, form: Fingerprint, learning: Learning) -> bool {
        let forms = self.0.lock();
        let is_being_declared = matches!(learning, Learning::Declaring(it) if it.has_met(form));
        is_being_declared || forms.declared.contains_key(&form) || forms.learned.contains(&form)
    }

    pub fn declare(&self, declaration: &Declaration) {
        let mut forms = self.0.lock();
        for (form, variation) in declaration.finish() {
            forms.declared.entry(form).or_default().push(variation);
            if let Some(learned) = forms.learned.peek_mut(&form) {
                learned.first_plans.renew();
                learned.other_plans.renew();
            }
        }
    }

    /// Those that were learned. A program declares the others anew at each run.
    pub fn variations(&self) -> Variations {
        self.0.lock().learned.iter().rev().map(|(&form, it)| (form, it.variation.clone())).collect()
    }

    /// Goes back to the [`variations`](History::variations) of an earlier run. Other forms stay, since they may be another job's.
    pub fn restore(&self, variations: Variations) {
        let mut forms = self.0.lock();
        for (form, variation) in variations {
            if forms.learned.get(&form).is_none_or(|learned| learned.variation != variation) {
                forms.insert(form, variation);
            }
        }
    }
}

impl Forms {
    fn learn(&mut self, form: Fingerprint, quantities: &[Quantity], may_change: bool) -> Advice {
        let advice = |variation, lease| Advice { variation, is_declared: false, lease };
        // Another release may have saved a form with the same hash and other quantities.
        let known = self.learned.get_mut(&form).filter(|it| it.variation.class_of.len() == quantities.len());
        let Some(learned) = known else {
            return advice(None, self.insert(form, Variation::new(quantities).into()).first_plans.clone());
        };
        if learned.variation.is_first(quantities) {
            return advice(None, learned.first_plans.clone());
        }
        if let Some(refined) = learned.variation.refined(quantities) {
            if !may_change {
                return advice(Some(refined.into()), Lease::ended());
            }
            learned.variation = refined.into();
            learned.other_plans.renew();
        }
        advice(Some(learned.variation.clone()), learned.other_plans.clone())
    }

    fn insert(&mut self, form: Fingerprint, variation: Arc<Variation>) -> &Learned {
        if let Some(old) = self.learned.pop(&form) {
            self.quantities -= old.variation.class_of.len();
            old.first_plans.end();
            old.other_plans.end();
        }
        self.quantities += variation.class_of.len();
        // The plans of a forgotten form stay, since new ones would only compile again.
        while self.quantities > KEPT_QUANTITIES
            && let Some((_, oldest)) = self.learned.pop_lru()
        {
            self.quantities -= oldest.variation.class_of.len();
        }
        let learned = Learned { variation, first_plans: Lease::default(), other_plans: Lease::default() };
        self.learned.get_or_insert(form, || learned)
    }
}
