//! Changes that make XLA quicker or quieter. None is made until a runtime's settings allow them.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::cores::Core;

static IS_ALLOWED: AtomicBool = AtomicBool::new(false);

pub fn allow() {
    IS_ALLOWED.store(true, Ordering::Relaxed);
}

fn is_allowed() -> bool {
    IS_ALLOWED.load(Ordering::Relaxed)
}

/// Whether to keep XLA's notes off the terminal, which is so unless the user has chosen a level.
pub fn should_quieten_logs() -> bool {
    is_allowed() && std::env::var_os("TF_CPP_MIN_LOG_LEVEL").is_none()
}

pub fn leave_core(core: Core) {
    if is_allowed() {
        core.leave();
    }
}

/// Gives freed memory back to the system, after a compile that took this long. glibc would keep what each thread has freed
/// for that thread alone, so a compile's garbage would add to the peak of every later step.
pub fn trim_heap(compile_time: Duration) {
    static BUDGET: Mutex<TrimBudget> = Mutex::new(TrimBudget::FULL);
    // Another thread that holds the lock is trimming every arena already.
    if is_allowed()
        && let Some(mut budget) = BUDGET.try_lock()
    {
        budget.spend(compile_time, || {
            let start = Instant::now();
            release_free_pages();
            start.elapsed()
        });
    }
}

/// A trim visits every free block of the process, which in a large heap takes far longer than a small compile. So trims
/// have a budget of time, which compiles refill. Only a process that keeps compiling uses it up.
struct TrimBudget {
    /// The last trim may have overdrawn it.
    seconds: f64,
}

impl TrimBudget {
    const FULL: TrimBudget = TrimBudget { seconds: 1.0 };
    const SHARE_OF_COMPILE_TIME: f64 = 0.05;

    /// `trim` says how long it took.
    fn spend(&mut self, compile_time: Duration, trim: impl FnOnce() -> Duration) {
        let earned = compile_time.as_secs_f64() * TrimBudget::SHARE_OF_COMPILE_TIME;
        self.seconds = (self.seconds + earned).min(TrimBudget::FULL.seconds);
        if self.seconds > 0.0 {
            self.seconds -= trim().as_secs_f64();
        }
    }
}

fn release_free_pages() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    {
        unsafe extern "C" {
            safe fn malloc_trim(keep_bytes: usize) -> std::ffi::c_int;
        }
        malloc_trim(0);
    }
}

/// Has glibc reuse large blocks, unless the user has tuned it. A CPU's scratch memory and outputs, and the batches for any
/// device, are allocated afresh for each step. By default every page of those would be given back, and then be faulted in and zeroed again.
pub fn keep_freed_blocks() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    if is_allowed() {
        use std::ffi::c_int;
        unsafe extern "C" {
            safe fn mallopt(parameter: c_int, value: c_int) -> c_int;
        }
        const M_TRIM_THRESHOLD: c_int = -1;
        const M_TOP_PAD: c_int = -2;
        const M_MMAP_THRESHOLD: c_int = -3;
        /// A thread's arena is made of heaps of this size, so it can keep no larger block.
        const HEAP: c_int = 64 << 20;

        if std::env::vars_os()
            .any(|(name, value)| tunes_malloc(&name.to_string_lossy(), &value.to_string_lossy()))
        {
            return;
        }
        // Older versions refuse a threshold above half a heap. Padding of a whole one keeps empty heaps mapped.
        let thresholds = [HEAP / 2, HEAP].map(|bytes| (M_MMAP_THRESHOLD, bytes));
        for (parameter, bytes) in
            thresholds.into_iter().chain([(M_TOP_PAD, HEAP), (M_TRIM_THRESHOLD, 4 * HEAP)])
        {
            mallopt(parameter, bytes);
        }
    }
}

#[cfg(all(target_os = "linux", target_env = "gnu"))]
fn tunes_malloc(name: &str, value: &str) -> bool {
    ["mmap_threshold", "mmap_max", "top_pad", "trim_threshold"].iter().any(|knob| {
        name == format!("MALLOC_{}_", knob.to_uppercase())
            || (name == "GLIBC_TUNABLES" && value.contains(&format!("glibc.malloc.{knob}=")))
    })
}

#[cfg(all(test, target_os = "linux", target_env = "gnu"))]
mod tests {
    use super::*;

    #[test]
    fn small_compiles_share_a_trim_and_a_large_one_has_its_own() {
        let trim_time = Duration::from_millis(120);
        let trims_in_a_thousand = |compile_time| {
            let mut budget = TrimBudget::FULL;
            let mut trims = 0;
            for _ in 0..1000 {
                budget.spend(compile_time, || {
                    trims += 1;
                    trim_time
                });
            }
            trims
        };
        // The first second, and the half that the compiles earn, pay for twelve and a half.
        assert_eq!(trims_in_a_thousand(Duration::from_millis(10)), 13);
        assert_eq!(trims_in_a_thousand(Duration::from_secs(3)), 1000);
    }

    #[test]
    fn only_a_setting_that_would_be_overridden_counts_as_tuning() {
        assert!(tunes_malloc("MALLOC_TOP_PAD_", "0"));
        assert!(tunes_malloc("GLIBC_TUNABLES", "glibc.malloc.hugetlb=1:glibc.malloc.trim_threshold=1"));
        assert!(!tunes_malloc("MALLOC_ARENA_MAX", "2"));
        assert!(!tunes_malloc("GLIBC_TUNABLES", "glibc.malloc.hugetlb=1"));
    }
}
