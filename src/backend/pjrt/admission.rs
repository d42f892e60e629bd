//! Keeps the CPU plugin's threads from waiting for room on a device.
//!
//! The plugin admits 32 unfinished launches to a device, and makes the next one wait. A launch on several devices waits on
//! threads of the plugin's pool. That pool may have only one thread for each device, and an earlier collective needs them
//! all, so neither would ever end. Here the caller's own thread waits for the room, before the plugin sees the launch.
//!
//! XLA also aborts the process if one device of a launch reaches a collective a minute after another. So a launch on several
//! devices waits until none of them is busy with other work.

use parking_lot::{Condvar, Mutex};

use super::api::Api;
use super::sys::{self, Handle};

/// `CpuClientOptions::max_inflight_computations_per_device`, which the C API cannot set.
const MAX_UNFINISHED: usize = 32;

/// Counts one device's unfinished launches.
pub struct Admission {
    api: &'static Api,
    queue: Mutex<Queue>,
    has_room: Condvar,
}

#[derive(Default)]
struct Queue {
    unfinished: usize,
    /// All the devices of the latest launch.
    latest: Vec<usize>,
}

/// Room for one launch, which is given back when this is dropped.
pub struct Permit(&'static Admission);

impl Admission {
    pub fn new(api: &'static Api) -> Admission {
        Admission { api, queue: Mutex::default(), has_room: Condvar::new() }
    }

    /// For a launch on `devices`, of which this is one.
    pub fn wait_for_room(&'static self, devices: &[usize]) -> Permit {
        let mut queue = self.queue.lock();
        self.has_room.wait_while(&mut queue, |queue| {
            let may_lag = devices.len() > 1 && queue.latest != devices;
            queue.unfinished >= if may_lag { 1 } else { MAX_UNFINISHED }
        });
        queue.unfinished += 1;
        devices.clone_into(&mut queue.latest);
        Permit(self)
    }
}

impl Permit {
    /// Holds the room until `event` is ready.
    ///
    /// # Safety
    /// The event must be live.
    pub unsafe fn hold_until(self, event: Handle) {
        unsafe extern "C" fn give_back(error: Handle, admission: Handle) {
            // SAFETY: the plugin calls this once, with the reference that is passed below.
            let permit = Permit(unsafe { &*admission.cast() });
            if !error.is_null() {
                // SAFETY: the callback owns this copy of the error. The event itself reports the failure.
                unsafe { permit.0.api.take_error(error) };
            }
        }
        let user_arg = std::ptr::from_ref(self.0).cast_mut().cast();
        // SAFETY: the caller's contract, and the argument lives for ever.
        if unsafe { self.0.api.call(sys::EventOnReady { event, callback: Some(give_back), user_arg }) }
            .is_ok()
        {
            std::mem::forget(self);
        }
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        self.0.queue.lock().unfinished -= 1;
        self.0.has_room.notify_all();
    }
}
