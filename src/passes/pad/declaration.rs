//! The variations that compiling ahead finds. They are kept apart from what ordinary steps teach, so that nothing later can change
//! which programs the declared sizes need.

use std::sync::Arc;

use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use super::form::Quantity;
use super::lease::Lease;
use super::variation::Variation;
use crate::ir::Fingerprint;

/// One that is still being found. If it is dropped before it is [finished](Declaration::finish), its leases end.
#[derive(Default)]
pub struct Declaration(Mutex<FxHashMap<Fingerprint, (Arc<Variation>, Lease)>>);

impl Declaration {
    pub(super) fn meet(&self, form: Fingerprint, quantities: &[Quantity]) -> (Arc<Variation>, Lease) {
        let mut forms = self.0.lock();
        let new = || (Variation::new(quantities).into(), Lease::default());
        let (variation, lease) = forms.entry(form).or_insert_with(new);
        if let Some(refined) = variation.refined(quantities) {
            *variation = refined.into();
            lease.renew();
        }
        (variation.clone(), lease.clone())
    }

    pub(super) fn has_met(&self, form: Fingerprint) -> bool {
        self.0.lock().contains_key(&form)
    }

    pub(super) fn finish(&self) -> impl Iterator<Item = (Fingerprint, Arc<Variation>)> {
        std::mem::take(&mut *self.0.lock()).into_iter().map(|(form, (variation, _))| (form, variation))
    }
}

impl Drop for Declaration {
    fn drop(&mut self) {
        self.0.get_mut().values().for_each(|(_, lease)| lease.end());
    }
}
