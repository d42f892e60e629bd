//! Loads a plugin's function table, and turns its calls and errors into Rust's.

use std::ffi::{c_char, c_int};
use std::path::Path;
use std::time::{Duration, Instant};

use super::sys::{self, Call, Handle, Struct};
use crate::backend::cpu::{environment, tuning};
use crate::backend::loader;
use crate::types::Error;

/// Sleeping and being woken take longer than a small program does, so a wait polls for this long first.
const POLLING: Duration = Duration::from_micros(100);

/// An error that the plugin reported.
pub struct Failure {
    pub message: String,
    exhausted: bool,
}

impl Failure {
    pub fn new(message: impl Into<String>) -> Failure {
        Failure { message: message.into(), exhausted: false }
    }

    /// An [`Error`] of the given kind, unless memory ran out.
    pub fn into_error(self, kind: fn(String) -> Error) -> Error {
        let out_of_memory = self.exhausted || self.message.contains("Out of memory");
        if out_of_memory { Error::OutOfMemory(self.message) } else { kind(self.message) }
    }
}

impl From<Failure> for Error {
    fn from(failure: Failure) -> Error {
        failure.into_error(Error::Run)
    }
}

type Function = unsafe extern "C" fn(Handle) -> Handle;

/// A loaded plugin. It is never unloaded, because its threads outlive every object that it hands out.
pub struct Api {
    functions: &'static [Option<Function>],
    extensions: *const sys::Extension,
    pub minor_version: i32,
}

// SAFETY: the table and its extensions never change, and the plugin's functions may be called from any thread.
unsafe impl Sync for Api {}

impl Api {
    /// The plugin sees these `flags` before the user's.
    pub fn load(path: &Path, flags: &str) -> Result<Api, String> {
        let only_errors = tuning::should_quieten_logs().then_some((c"TF_CPP_MIN_LOG_LEVEL", c"2"));
        let flags = environment::flags_after(flags);
        let variables = Vec::from_iter(only_errors.into_iter().chain([(c"XLA_FLAGS", flags.as_c_str())]));
        // SAFETY: loading runs the library's initialisers; the user or the pinned hash vouches for the file.
        let library = unsafe { loader::load(path, &variables) }.map_err(|error| describe(&error))?;
        let library = Box::leak(Box::new(library));
        // SAFETY: this is the signature that the PJRT API gives to the symbol.
        let get_api = unsafe { library.get::<unsafe extern "C" fn() -> *const sys::ApiHeader>("GetPjrtApi") }
            .map_err(|_| "it does not export GetPjrtApi")?;
        // SAFETY: the function takes no arguments, and returns null or a table that lives as long as the library.
        let table = unsafe { get_api() };
        // SAFETY: as above.
        let header = unsafe { table.as_ref() }.ok_or("GetPjrtApi returned null")?;
        let sys::Version { major, minor } = header.version.fields;
        if major != 0 {
            return Err(format!("it implements PJRT {major}.{minor}, and markstep needs 0.x"));
        }
        let count = header.struct_size.saturating_sub(size_of::<sys::ApiHeader>()) / size_of::<Function>();
        // SAFETY: function pointers fill the table from the end of its header up to `struct_size`.
        let functions = unsafe { std::slice::from_raw_parts(table.add(1).cast(), count) };
        Ok(Api { functions, extensions: header.extension_start.cast(), minor_version: minor })
    }

    /// Calls the function that takes `arguments`, and returns them with their outputs filled in.
    ///
    /// # Safety
    /// The arguments must meet that function's contract in `pjrt_c_api.h`.
    pub unsafe fn call<C: Call>(&self, arguments: C) -> Result<C, Failure> {
        let Some(function) = self.function::<C>() else {
            return Err(Failure::new(format!("the plugin lacks {}", C::NAME)));
        };
        let mut arguments = Struct::<C>::new(arguments);
        // SAFETY: the slot holds the function for this struct, and the caller vouches for its contents.
        let error = unsafe { function((&raw mut arguments).cast()) };
        // SAFETY: a returned error belongs to the caller.
        if error.is_null() { Ok(arguments.fields) } else { Err(unsafe { self.take_error(error) }) }
    }

    /// Calls a function of an extension, given the extension's type and the function's position in it.
    ///
    /// # Safety
    /// The extension must have such a function, and the arguments must meet its contract.
    pub unsafe fn call_extension(
        &self,
        (kind, position): (c_int, usize),
        arguments: Handle,
    ) -> Result<(), Failure> {
        // SAFETY: extensions form a list that lives as long as the library, and functions follow each one's header.
        unsafe {
            let mut chain = std::iter::successors(Some(self.extensions), |it| it.as_ref().map(|it| it.next));
            let found = chain.find(|it| it.as_ref().is_some_and(|it| it.kind == kind));
            let extension =
                found.ok_or_else(|| Failure::new(format!("the plugin lacks extension {kind}")))?;
            let error = (*extension.add(1).cast::<Function>().add(position))(arguments);
            if error.is_null() { Ok(()) } else { Err(self.take_error(error)) }
        }
    }

    /// Waits for an event and destroys it.
    ///
    /// # Safety
    /// The event must belong to the caller.
    pub unsafe fn finish(&self, event: Handle) -> Result<(), Failure> {
        // SAFETY: the event is live until the last call, which gives it up.
        unsafe {
            let start = Instant::now();
            while !self.is_ready(event) && start.elapsed() < POLLING {
                std::thread::yield_now();
            }
            let outcome = self.call(sys::EventAwait { event });
            self.call(sys::EventDestroy { event })?;
            outcome.map(drop)
        }
    }

    /// A failure to ask counts as ready, and is left for a wait to report.
    ///
    /// # Safety
    /// The event must be live.
    pub unsafe fn is_ready(&self, event: Handle) -> bool {
        // SAFETY: the caller's contract.
        unsafe { self.call(sys::EventIsReady { event, is_ready: false }) }.map_or(true, |it| it.is_ready)
    }

    fn function<C: Call>(&self) -> Option<Function> {
        *self.functions.get(C::SLOT)?
    }

    /// For the two functions that return nothing.
    unsafe fn call_void<C: Call>(&self, arguments: C) -> C {
        let mut arguments = Struct::<C>::new(arguments);
        if let Some(function) = self.function::<C>() {
            // SAFETY: this restores the function's true signature, and the caller vouches for the arguments.
            unsafe {
                std::mem::transmute::<Function, unsafe extern "C" fn(Handle)>(function)(
                    (&raw mut arguments).cast(),
                )
            }
        }
        arguments.fields
    }

    /// # Safety
    /// The error must belong to the caller, who gives it up.
    pub unsafe fn take_error(&self, error: Handle) -> Failure {
        // SAFETY: the error is live, and its message is copied before it is destroyed.
        unsafe {
            let code = self.call(sys::ErrorGetCode { error, code: 0 }).map_or(0, |filled| filled.code);
            let described = self.call_void(sys::ErrorMessage { error, ..Default::default() });
            let message = text(described.message, described.message_size);
            self.call_void(sys::ErrorDestroy { error });
            Failure { message, exhausted: code == sys::RESOURCE_EXHAUSTED }
        }
    }
}

/// The loader's own reason is the source of libloading's error.
fn describe(error: &libloading::Error) -> String {
    std::error::Error::source(error).map_or_else(|| error.to_string(), ToString::to_string)
}

/// Copies a string that the plugin owns.
///
/// # Safety
/// `start` must point to `len` readable bytes, unless `len` is 0.
pub unsafe fn text(start: *const c_char, len: usize) -> String {
    if len == 0 {
        return String::new();
    }
    // SAFETY: the caller's contract.
    String::from_utf8_lossy(unsafe { std::slice::from_raw_parts(start.cast(), len) }).into_owned()
}
