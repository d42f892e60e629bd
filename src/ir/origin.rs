//! Where in the user's program a node comes from.
//!
//! An origin is no part of any hash or comparison, so two lines that do the same share a program.

use std::fmt;

use crate::types::Site;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Origin {
    pub site: Site,
    /// The node is part of the gradient of what that line recorded.
    pub is_backward: bool,
    /// How often the line had recorded the same op before. It is counted only in order to find a NaN.
    pub repeat: u32,
}

impl Origin {
    pub fn at(site: Site) -> Origin {
        Origin { site, is_backward: false, repeat: 0 }
    }

    /// Without what tells one iteration of a loop from another.
    pub fn line(self) -> Origin {
        Origin { repeat: 0, ..self }
    }
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let pass = if self.is_backward { "in the backward pass of" } else { "at" };
        write!(f, "{pass} {}", self.site)
    }
}
