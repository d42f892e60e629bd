//! Settings for some of a model's parameters.

use std::fmt;
use std::sync::Arc;

/// Settings for the parameters whose names match.
#[derive(Clone, Debug, PartialEq)]
pub struct Group {
    pub(super) names: Names,
    pub(super) rate_scale: f64,
    pub(super) weight_decay: Option<f64>,
}

impl Group {
    /// The parameters for whose names `matches` holds.
    pub fn new(matches: impl Fn(&str) -> bool + Send + Sync + 'static) -> Group {
        Group { names: Names::new(matches), rate_scale: 1.0, weight_decay: None }
    }

    /// Multiplies the optimizer's learning rate.
    pub fn rate_scale(self, rate_scale: f64) -> Group {
        Group { rate_scale, ..self }
    }

    /// Replaces the optimizer's weight decay.
    pub fn weight_decay(self, weight_decay: f64) -> Group {
        Group { weight_decay: Some(weight_decay), ..self }
    }
}

/// A user's choice of parameters. It equals only its clones.
#[derive(Clone)]
pub struct Names(Arc<dyn Fn(&str) -> bool + Send + Sync>);

impl Names {
    pub fn new(matches: impl Fn(&str) -> bool + Send + Sync + 'static) -> Names {
        Names(Arc::new(matches))
    }

    pub fn matches(&self, name: &str) -> bool {
        self.0(name)
    }
}

impl PartialEq for Names {
    fn eq(&self, other: &Names) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl fmt::Debug for Names {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Names")
    }
}
