//! The body of a function is on no tape from outside it. It imports a watched tensor as one more parameter, and the op that
//! runs the body takes that tensor as an operand.

use std::sync::atomic::Ordering::Relaxed;

use indexmap::IndexMap;

use super::handle::{Mark, Marks, TapeSlot, Tensor};
use super::lineage::Lineage;
use crate::trace::{self, context};
use crate::types::Type;

/// Each tensor of an outer tape that a body has used, by one of its marks, and the placeholder that stands for it there.
pub(super) type Imports = IndexMap<(*const TapeSlot, u32, u32), [Tensor; 2]>;

impl Tensor {
    /// What stands for this tensor in the body that is being recorded.
    pub(crate) fn imported(&self) -> Tensor {
        let frame = trace::frame_id();
        let is_outside = frame != 0 && self.open_marks().any(|it| it.slot.frame.load(Relaxed) != frame);
        let Some(&Mark { slot, generation, number }) = self.marks.0.last().filter(|_| is_outside) else {
            return self.clone();
        };
        let fresh = Tensor::placeholder(self.ty(), "a tensor in a traced function");
        context::with(|context| {
            let imports = &mut context.recorder.frame.as_mut().expect("it has an id").imports;
            let imports: &mut Imports = imports
                .get_or_insert_with(|| Box::new(Imports::new()))
                .downcast_mut()
                .expect("only this sets them");
            imports.entry((slot, generation, number)).or_insert_with(|| [self.clone(), fresh])[1].clone()
        })
    }

    /// Having no value, it keeps whatever depends on it from being evaluated, and so from being taken for a constant.
    pub(crate) fn placeholder(ty: &Type, what: &str) -> Tensor {
        Tensor {
            handle: trace::placeholder(ty.clone(), what),
            marks: Marks::default(),
            lineage: Lineage::MIXED,
        }
    }
}
