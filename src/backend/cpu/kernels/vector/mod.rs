//! Sixteen `f32` lanes, in whatever registers the processor has. Code is written once on [`Vector`], and [`on_unit!`] compiles
//! it for each unit.

mod lanes;
mod portable;
#[cfg(target_arch = "x86_64")]
mod x86;

pub use lanes::{LANES, Vector};
pub use portable::Portable;
#[cfg(target_arch = "x86_64")]
pub(super) use x86::{Avx2, Avx512, halves};

use crate::target::kernel::Unit;

/// A unit that this processor has.
#[derive(Clone, Copy)]
pub struct Available(Unit);

impl Available {
    /// The widest one up to the unit with this number.
    pub fn up_to(number: usize) -> Available {
        let is_present = |unit: &Unit| match unit {
            #[cfg(target_arch = "x86_64")]
            Unit::Avx512 => is_x86_feature_detected!("avx512f"),
            #[cfg(target_arch = "x86_64")]
            Unit::Avx2 => {
                is_x86_feature_detected!("avx2")
                    && is_x86_feature_detected!("fma")
                    && is_x86_feature_detected!("f16c")
            }
            unit => *unit == Unit::Portable,
        };
        let mut allowed = Unit::ALL.into_iter().take(number.saturating_add(1));
        Available(allowed.rfind(is_present).unwrap_or(Unit::Portable))
    }

    pub fn unit(self) -> Unit {
        self.0
    }
}

/// Declares a function that takes an [`Available`] unit first, and runs its body with `V` as that unit's [`Vector`]. All that the
/// body calls must be `#[inline(always)]`, and no closure, or it would be compiled without the unit's instructions.
macro_rules! on_unit {
    ($(#[$doc:meta])* pub unsafe fn $name:ident<$vector:ident>($($argument:ident: $type:ty),* $(,)?) $body:block) => {
        $(#[$doc])*
        pub unsafe fn $name(available: $crate::backend::cpu::kernels::vector::Available, $($argument: $type),*) {
            use $crate::backend::cpu::kernels::vector;
            #[inline(always)]
            unsafe fn body<$vector: vector::Vector>($($argument: $type),*) $body
            #[cfg(target_arch = "x86_64")]
            #[target_feature(enable = "avx512f")]
            unsafe fn avx512($($argument: $type),*) {
                body::<vector::Avx512>($($argument),*)
            }
            #[cfg(target_arch = "x86_64")]
            #[target_feature(enable = "avx2,fma,f16c")]
            unsafe fn avx2($($argument: $type),*) {
                body::<vector::Avx2>($($argument),*)
            }
            match available.unit() {
                #[cfg(target_arch = "x86_64")]
                $crate::target::kernel::Unit::Avx512 => avx512($($argument),*),
                #[cfg(target_arch = "x86_64")]
                $crate::target::kernel::Unit::Avx2 => avx2($($argument),*),
                _ => body::<vector::Portable>($($argument),*),
            }
        }
    };
}
pub(super) use on_unit;
