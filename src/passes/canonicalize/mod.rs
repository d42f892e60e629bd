//! The forms of convolution that are always better, so need no search. They apply to a whole step, before it is cut, so
//! that values cross segments in the better layout too. They reorder sums.

mod channels_last;
mod depthwise;
mod pointwise;

use std::borrow::Cow;

use super::rewrite::RewriteLevel;
use crate::ir::{Graph, Op};
use crate::target::Target;

pub fn canonicalize<'a>(step: &'a Graph, level: RewriteLevel, target: &Target) -> Cow<'a, Graph> {
    if level < RewriteLevel::Default || !step.iter().any(|(_, node)| matches!(node.op, Op::Conv(_))) {
        return Cow::Borrowed(step);
    }
    let has_groups = step.iter().any(|(_, node)| matches!(&node.op, Op::Conv(conv) if conv.groups > 1));
    let ungrouped =
        has_groups.then(|| pointwise::as_products(&depthwise::expand(step, target.max_shifted_taps)));
    Cow::Owned(channels_last::sink_transposes(ungrouped.as_ref().unwrap_or(step)))
}
