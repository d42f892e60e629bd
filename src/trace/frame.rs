//! Recording the body of a function, whose nodes are never evaluated.

use std::sync::atomic::{AtomicU64, Ordering};

use super::Handle;
use super::context::{self, Scope};
use super::node::IN_BODY;
use super::recorder::Frame;

/// While it lives, this thread records a body.
pub struct Tracing {
    /// No older node has a greater clock.
    pub start: u64,
    _frame: Scope<Option<Frame>>,
    _clock: Option<Scope<u64>>,
}

impl Tracing {
    /// `transform` names it in messages. It is empty for a body that lines share, which an enclosing one names.
    pub fn start(transform: &'static str) -> Tracing {
        static IDS: AtomicU64 = AtomicU64::new(1);
        let (clock, outer) =
            context::with(|it| (it.recorder.clock, it.recorder.frame.as_ref().map(|it| it.transform)));
        let keeps_origins = !transform.is_empty()
            && context::with(|it| it.recorder.frame.as_ref().is_none_or(|outer| outer.keeps_origins));
        if outer.is_none() {
            context::with(|context| context.recorder.settled.clear());
        }
        let transform = outer.filter(|_| transform.is_empty()).unwrap_or(transform);
        let frame =
            Frame { id: IDS.fetch_add(1, Ordering::Relaxed), transform, keeps_origins, ..Frame::default() };
        Tracing {
            start: clock | IN_BODY,
            _frame: context::scoped(|context| &mut context.recorder.frame, Some(frame)),
            _clock: outer
                .is_none()
                .then(|| context::scoped(|context| &mut context.recorder.clock, clock | IN_BODY)),
        }
    }

    pub fn finish(self) -> Frame {
        context::with(|context| context.recorder.frame.take()).expect("it is the innermost frame")
    }
}

/// That of the innermost body that this thread is recording, or 0.
#[inline]
pub fn frame_id() -> u64 {
    context::with(|context| context.recorder.frame.as_ref().map_or(0, |frame| frame.id))
}

#[inline]
pub fn is_tracing() -> bool {
    frame_id() != 0
}

#[inline]
pub fn makes_macros() -> bool {
    context::with(|context| context.recorder.makes_macros())
}

/// A node of a body is of use only to the thread that is recording that body. Another would not know to record what its
/// gradient needs, or to draw other numbers for each row.
#[track_caller]
pub fn refuse_outside_its_body(array: &Handle) {
    if !is_tracing() && array.is_in_a_body() {
        refuse_stray_tensor();
    }
}

#[cold]
#[track_caller]
pub fn refuse_stray_tensor() {
    panic!(
        "a tensor of a closure that vmap, scan, while_loop, cond or recompute traces is used on another thread, or after the \
         closure has returned. Use it only on the calling thread, and return what you need of it"
    );
}

#[track_caller]
pub fn refuse_in_a_body(action: &str) {
    if let Some(transform) = context::with(|context| Some(context.recorder.frame.as_ref()?.transform)) {
        panic!(
            "{action}: not possible inside {transform}, which records its function without running it. Return the \
             tensor and use it outside, show it with `print`, or branch with `cond`"
        );
    }
}
