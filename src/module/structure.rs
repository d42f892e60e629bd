//! All of a module but the values of its tensors.

use std::any::Any;
use std::fmt;
use std::hash::{Hash, Hasher};

/// What [`Module::describe`](super::Module::describe) is given.
#[derive(Default)]
pub struct Structure {
    bytes: Bytes,
    settings: Vec<Box<dyn Compared>>,
    /// The first type that could not be described.
    opaque: Option<&'static str>,
}

#[derive(Default, PartialEq)]
struct Bytes(Vec<u8>);

impl Hasher for Bytes {
    #[inline]
    fn write(&mut self, bytes: &[u8]) {
        self.0.extend_from_slice(bytes);
    }

    fn finish(&self) -> u64 {
        xxhash_rust::xxh3::xxh3_64(&self.0)
    }
}

trait Compared: Any + Send + Sync {
    fn equals(&self, other: &dyn Any) -> bool;
}

impl<T: PartialEq + Any + Send + Sync> Compared for T {
    fn equals(&self, other: &dyn Any) -> bool {
        other.downcast_ref() == Some(self)
    }
}

impl Structure {
    /// Adds a value that is no module, such as an enum's variant or a function pointer.
    pub fn setting<T: PartialEq + Send + Sync + 'static>(&mut self, value: T) {
        self.settings.push(Box::new(value));
    }

    /// Tells apart the types behind a `dyn Module`.
    #[doc(hidden)]
    pub fn enter_type<T: ?Sized>(&mut self) {
        let name = std::any::type_name::<T>();
        self.note((name.as_ptr(), name.len()));
    }

    #[doc(hidden)]
    pub fn enter_variant<T: ?Sized>(&mut self, number: usize) {
        self.enter_type::<T>();
        self.note(number);
    }

    /// As [`setting`](Structure::setting), for a value that hashes all of itself.
    #[inline]
    pub(crate) fn note(&mut self, value: impl Hash) {
        value.hash(&mut self.bytes);
    }

    pub(crate) fn cannot_describe<T: ?Sized>(&mut self) {
        self.opaque.get_or_insert(std::any::type_name::<T>());
    }

    /// Why it is not known whether another is equal, if it is not.
    pub(crate) fn opacity(&self) -> Option<String> {
        self.opaque.map(|name| {
            format!(
                "cannot tell whether a {name} has changed. Capture it if it never does. A Setting or a skipped field must be \
                 PartialEq and Clone, and not generic. A Module written by hand needs Module::describe"
            )
        })
    }

    pub(crate) fn equals(&self, other: &Structure) -> bool {
        self.bytes == other.bytes
            && self.settings.len() == other.settings.len()
            && self.settings.iter().zip(&other.settings).all(|(a, b)| (**a).equals(&**b))
    }
}

impl fmt::Debug for Structure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Structure").finish_non_exhaustive()
    }
}
