//! XLA's foreign function interface (`xla/ffi/api/c_api.h`), through which programs call the CPU kernels.
//!
//! The interface still changes between releases, so it is used only with the pinned plugin.

use std::borrow::Cow;
use std::ffi::{CString, c_char, c_int};
use std::ptr::null_mut;
use std::sync::Arc;

use super::api::{Api, Failure};
use super::custom_calls;
use super::sys::{Handle, Struct, Version};
use crate::backend::cpu::batch::Batch;
use crate::backend::cpu::cores;
use crate::backend::cpu::kernels::{Pace, Pool};
use crate::hlo::primitive_type;
use crate::types::DType;

/// `PJRT_Extension_Type_FFI`, and the position of `register_handler` among its functions.
const EXTENSION: (c_int, usize) = (5, 2);
/// The positions of `XLA_FFI_Error_Create` and `XLA_FFI_ThreadPool_Schedule` in `XLA_FFI_Api`, counted in words.
const CREATE_ERROR: usize = 6;
const SCHEDULE: usize = 17;
/// `XLA_FFI_Error_Code_INTERNAL`.
const INTERNAL: c_int = 13;

#[repr(C)]
struct Text(*const u8, usize);

#[repr(C)]
struct Registration {
    struct_size: usize,
    target_name: Text,
    handler: unsafe extern "C" fn(&Frame) -> Handle,
    platform_name: Text,
    traits: c_int,
}

#[repr(C)]
pub struct Frame {
    struct_size: usize,
    /// Set only when XLA asks which version the handler speaks.
    question: *const MetadataExtension,
    api: *const unsafe extern "C" fn(Handle) -> Handle,
    context: Handle,
    stage: c_int,
    arguments: Struct<List, 0>,
    results: Struct<List, 0>,
}

#[repr(C)]
struct MetadataExtension {
    base: [usize; 3],
    metadata: *mut Metadata,
}

#[repr(C)]
struct Metadata {
    struct_size: usize,
    api_version: Struct<Version, 0>,
    traits: u32,
}

#[repr(C)]
struct List {
    size: usize,
    types: Handle,
    arrays: *const *const Struct<Array, 0>,
}

#[repr(C)]
pub struct Array {
    dtype: c_int,
    pub data: *mut u8,
    rank: usize,
    dims: *const usize,
}

#[repr(C)]
struct NewError(*const c_char, c_int);

#[repr(C)]
struct Scheduled(Handle, unsafe extern "C" fn(*const Batch), *const Batch);

/// A function that programs can call by name.
pub trait Handler {
    const NAME: &str;

    /// An error fails the run.
    ///
    /// # Safety
    /// The frame must be that of a custom call which markstep lowered with this name.
    unsafe fn call(frame: &Frame) -> Result<(), Cow<'static, str>>;
}

pub fn register<H: Handler>(api: &Api) -> Result<(), Failure> {
    unsafe extern "C" fn handler<H: Handler>(frame: &Frame) -> Handle {
        // SAFETY: XLA passes either its question, or a call by the name that the handler was registered under.
        unsafe {
            match frame.question.as_ref() {
                Some(question) => {
                    (*question.metadata).api_version = Struct::new(Version { major: 0, minor: 1 });
                    (*question.metadata).traits = 0;
                }
                None => {
                    if let Err(message) = H::call(frame) {
                        let message = CString::new(message.replace('\0', " ")).unwrap_or_default();
                        let mut error = Struct::<_, 0>::new(NewError(message.as_ptr(), INTERNAL));
                        return (*frame.api.add(CREATE_ERROR))((&raw mut error).cast());
                    }
                }
            }
        }
        null_mut()
    }
    let text = |text: &str| Text(text.as_ptr(), text.len());
    let name = custom_calls::own_name(H::NAME);
    let mut registration = Registration {
        struct_size: size_of::<Registration>(),
        target_name: text(&name),
        handler: handler::<H>,
        platform_name: text("Host"),
        traits: 0,
    };
    // SAFETY: this is the function's argument struct, and the plugin copies the names.
    unsafe { api.call_extension(EXTENSION, (&raw mut registration).cast()) }
}

impl Frame {
    pub fn arguments(&self) -> impl ExactSizeIterator<Item = &Array> {
        self.arguments.fields.arrays()
    }

    pub fn results(&self) -> impl ExactSizeIterator<Item = &Array> {
        self.results.fields.arrays()
    }
}

impl List {
    fn arrays(&self) -> impl ExactSizeIterator<Item = &Array> {
        // SAFETY: XLA keeps the list and its entries valid for the length of the call.
        (0..self.size).map(|index| unsafe { &(**self.arrays.add(index)).fields })
    }
}

impl Array {
    pub fn shape(&self) -> &[usize] {
        // SAFETY: XLA gives `rank` sizes.
        if self.rank == 0 { &[] } else { unsafe { std::slice::from_raw_parts(self.dims, self.rank) } }
    }

    pub fn elements(&self) -> usize {
        self.shape().iter().product()
    }

    /// How many `f32`s the array holds, which for any other dtype is 0.
    pub fn floats(&self) -> usize {
        if self.dtype == primitive_type(DType::F32) { self.elements() } else { 0 }
    }

    pub fn dtype(&self) -> DType {
        let dtype = DType::ALL.into_iter().find(|&dtype| primitive_type(dtype) == self.dtype);
        dtype.expect("programs use only markstep's dtypes")
    }

    pub fn bytes(&self) -> *mut [u8] {
        let len = self.elements() * self.dtype().size();
        std::ptr::slice_from_raw_parts_mut(if len == 0 { std::ptr::dangling_mut() } else { self.data }, len)
    }

    /// # Safety
    /// The elements must be initialised `T`s.
    pub unsafe fn as_slice<T>(&self) -> &[T] {
        // SAFETY: the caller's contract.
        unsafe { std::slice::from_raw_parts(self.data.cast(), self.elements()) }
    }
}

impl Pool for Frame {
    fn threads(&self) -> usize {
        cores::count()
    }

    fn run_at(&self, pace: Pace, count: usize, task: &(dyn Fn(usize) + Sync)) {
        unsafe extern "C" fn help(batch: *const Batch) {
            // SAFETY: XLA calls this once, with the reference that was made for it below.
            unsafe { Arc::from_raw(batch) }.help();
        }
        if count == 1 {
            return task(0);
        }
        Batch::run(count, pace, task, |batch| {
            let mut helper = Struct::<_, 0>::new(Scheduled(self.context, help, Arc::into_raw(batch)));
            // SAFETY: these are the function's arguments. It fails only without a pool, which a client always has.
            unsafe { (*self.api.add(SCHEDULE))((&raw mut helper).cast()) };
        });
    }
}

#[cfg(test)]
mod tests {
    use std::mem::offset_of;
    use std::path::PathBuf;

    use super::super::sys::Extension;
    use super::super::tests::{assert_in_c, c_name};
    use super::*;

    /// C assertions that each Rust field has the offset and the size of the C field.
    macro_rules! layouts {
        ($($rust:ty => $c:literal { $($($field:tt).+ => $c_field:literal),* $(,)? })*) => {
            [$($({
                fn size<T>(_: fn(&$rust) -> &T) -> usize {
                    size_of::<T>()
                }
                let (offset, size) = (offset_of!($rust, $($field).+), size(|it| &it.$($field).+));
                format!("offsetof({0}, {1}) == {offset} && sizeof((({0}*)0)->{1}) == {size}", $c, $c_field)
            },)*)*].to_vec()
        };
    }

    /// The plugin's wheel holds neither header.
    #[test]
    #[ignore = "needs XLA_INCLUDE, a list of the folders that hold XLA's headers"]
    fn declarations_match_xlas_headers() {
        type Scheduling = Struct<Scheduled, 0>;
        let mut checks = layouts! {
            Registration => "PJRT_FFI_Register_Handler_Args" {
                struct_size => "struct_size", target_name.0 => "target_name", target_name.1 => "target_name_size",
                handler => "handler", platform_name.0 => "platform_name", platform_name.1 => "platform_name_size",
                traits => "traits",
            }
            Extension => "PJRT_Extension_Base" { struct_size => "struct_size", kind => "type", next => "next" }
            Frame => "XLA_FFI_CallFrame" {
                struct_size => "struct_size", question => "extension_start", api => "api", context => "ctx",
                stage => "stage", arguments => "args", results => "rets",
            }
            MetadataExtension => "XLA_FFI_Metadata_Extension" { base => "extension_base", metadata => "metadata" }
            Metadata => "XLA_FFI_Metadata" {
                struct_size => "struct_size", api_version => "api_version", traits => "traits",
            }
            Struct<Version, 0> => "XLA_FFI_Api_Version" {
                fields.major => "major_version", fields.minor => "minor_version",
            }
            Struct<List, 0> => "XLA_FFI_Args" { fields.size => "size", fields.types => "types", fields.arrays => "args" }
            Struct<List, 0> => "XLA_FFI_Rets" { fields.size => "size", fields.types => "types", fields.arrays => "rets" }
            Struct<Array, 0> => "XLA_FFI_Buffer" {
                fields.dtype => "dtype", fields.data => "data", fields.rank => "rank", fields.dims => "dims",
            }
            Struct<NewError, 0> => "XLA_FFI_Error_Create_Args" { fields.0 => "message", fields.1 => "errc" }
            Scheduling => "XLA_FFI_ThreadPool_Schedule_Args" {
                fields.0 => "ctx", fields.1 => "task", fields.2 => "data",
            }
        };
        let word = size_of::<Handle>();
        let register_handler = size_of::<Extension>() + EXTENSION.1 * word;
        checks.extend([
            format!("PJRT_Extension_Type_FFI == {}", EXTENSION.0),
            format!("offsetof(PJRT_FFI_Extension, register_handler) == {register_handler}"),
            format!("XLA_FFI_Error_Code_INTERNAL == {INTERNAL}"),
            format!("offsetof(XLA_FFI_Api, XLA_FFI_Error_Create) == {}", CREATE_ERROR * word),
            format!("offsetof(XLA_FFI_Api, XLA_FFI_ThreadPool_Schedule) == {}", SCHEDULE * word),
            format!("sizeof(PJRT_FFI_Register_Handler_Args) == {}", size_of::<Registration>()),
            format!("sizeof(XLA_FFI_ThreadPool_Schedule_Args) == {}", size_of::<Scheduling>()),
        ]);
        checks.extend(
            DType::ALL.map(|it| format!("XLA_FFI_DataType_{} == {}", c_name(it), primitive_type(it))),
        );
        let folders: Vec<PathBuf> =
            std::env::split_paths(&std::env::var_os("XLA_INCLUDE").unwrap()).collect();
        assert_in_c(&folders, &["xla/ffi/api/c_api.h", "xla/pjrt/c/pjrt_c_api_ffi_extension.h"], &checks);
    }
}
