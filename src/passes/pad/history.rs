//! Keeps the [`Variation`] of each form of step, and tells plans when theirs has changed.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use lru::LruCache;
use parking_lot::Mutex;

use super::form::Quantity;
use super::variation::Variation;
use crate::ir::Fingerprint;

/// Of all forms together, at four bytes each. A small model's step has a few hundred.
const KEPT_QUANTITIES: usize = 1 << 21;

/// What a step may change about its form.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum Learning {
    #[default]
    On,
    /// The form also becomes [declared](Variation::is_declared).
    Declaring,
    /// A change would need other programs for sizes that already have theirs.
    Off,
}

/// A plan holds one for as long as planning its step again would give the same.
#[derive(Clone, Default)]
pub struct Lease(Arc<AtomicBool>);

impl Lease {
    pub fn has_ended(&self) -> bool {
        self.0.load(Relaxed)
    }

    fn end(&self) {
        self.0.store(true, Relaxed);
    }

    /// Ends it for those who hold it now.
    fn renew(&mut self) {
        std::mem::take(self).end();
    }
}

/// By the hashes of their forms, from the least recently met.
pub type Variations = Vec<(Fingerprint, Arc<Variation>)>;

pub struct History(Mutex<Forms>);

struct Forms {
    entries: LruCache<Fingerprint, Entry>,
    quantities: usize,
}

struct Entry {
    variation: Arc<Variation>,
    /// For the first sizes, which stay exact whatever else comes to vary.
    first_plans: Lease,
    other_plans: Lease,
}

impl Default for History {
    fn default() -> History {
        History(Mutex::new(Forms { entries: LruCache::unbounded(), quantities: 0 }))
    }
}

impl History {
    /// Notes a step. Gives what to pad it by, unless it is to be exact, and the lease for its plan.
    pub(super) fn meet(
        &self,
        form: Fingerprint,
        quantities: &[Quantity],
        learning: Learning,
    ) -> (Option<Arc<Variation>>, Lease) {
        let mut forms = self.0.lock();
        // Another release may have saved a form with the same hash and other quantities.
        let known = forms.entries.get_mut(&form).filter(|it| it.variation.class_of.len() == quantities.len());
        let is_declaring = learning == Learning::Declaring;
        let entry = match known {
            None => forms.insert(form, Variation { is_declared: is_declaring, ..Variation::new(quantities) }),
            Some(entry) => {
                let mut refined = entry.variation.refined(quantities);
                if is_declaring && !refined.is_declared {
                    refined.is_declared = true;
                    entry.first_plans.renew();
                }
                if refined != *entry.variation {
                    if learning == Learning::Off {
                        return (Some(refined.into()), Lease(Arc::new(true.into())));
                    }
                    entry.variation = refined.into();
                    entry.other_plans.renew();
                }
                entry
            }
        };
        let variation = &entry.variation;
        if !variation.is_declared && variation.is_first(quantities) {
            return (None, entry.first_plans.clone());
        }
        (variation.has_any().then(|| variation.clone()), entry.other_plans.clone())
    }

    pub fn variations(&self) -> Variations {
        self.0.lock().entries.iter().rev().map(|(&form, entry)| (form, entry.variation.clone())).collect()
    }

    /// Goes back to the [`variations`](History::variations) of an earlier run, except for forms that this one has declared.
    pub fn restore(&self, variations: Variations) {
        let mut forms = self.0.lock();
        for (form, variation) in variations {
            let stays = |entry: &Entry| entry.variation.is_declared || entry.variation == variation;
            if !forms.entries.get(&form).is_some_and(stays) {
                forms.insert(form, variation);
            }
        }
    }
}

impl Forms {
    fn insert(&mut self, form: Fingerprint, variation: impl Into<Arc<Variation>>) -> &mut Entry {
        if let Some(old) = self.entries.pop(&form) {
            self.quantities -= old.variation.class_of.len();
            old.first_plans.end();
            old.other_plans.end();
        }
        let variation = variation.into();
        self.quantities += variation.class_of.len();
        while self.quantities > KEPT_QUANTITIES
            && let Some((_, oldest)) = self.entries.pop_lru()
        {
            self.quantities -= oldest.variation.class_of.len();
        }
        let entry = Entry { variation, first_plans: Lease::default(), other_plans: Lease::default() };
        self.entries.get_or_insert_mut(form, || entry)
    }
}
