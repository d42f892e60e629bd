//! Runs a function after a library has been mapped and relocated, but before its initialisers.
//!
//! `dlopen` does all three at once. So what is opened is a stub with no code, which needs the library, and asks to be
//! initialised first, as `ld -z initfirst` would. Its one initialiser is the address of our function.

use std::cell::Cell;
use std::fs::File;
use std::io::{Read, Write};
use std::mem::offset_of;
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use libc::{Elf64_Ehdr, Elf64_Phdr, Elf64_Sym};
use libloading::Library;
use rustix::fs::{MemfdFlags, memfd_create};

use super::objects::{Dynamic, tag};

const DF_1_INITFIRST: usize = 0x20;
/// A multiple of every page size.
const ALIGNMENT: u64 = 1 << 16;

thread_local! {
    /// The address of the `&dyn Fn()` that this thread's `load` was given.
    static HOOK: Cell<*const ()> = const { Cell::new(std::ptr::null()) };
}

/// Keeps the library loaded. The loader knows the stub by its file's number, so that is closed last.
pub struct Stub {
    _loaded: Library,
    _file: File,
}

/// `None` if the library does not load, or the system has no `/proc`.
///
/// # Safety
/// The library's initialisers run.
pub unsafe fn load(library: &Path, before_initialisers: &dyn Fn()) -> Option<Stub> {
    extern "C" fn initialise() {
        // SAFETY: the loader calls this on the thread that is in `load`, which lends the closure.
        unsafe { (*HOOK.get().cast::<&dyn Fn()>())() }
    }
    let mut file = File::from(memfd_create("markstep", MemfdFlags::CLOEXEC).ok()?);
    file.write_all(&image(library, initialise)?).ok()?;
    // A debugger would take `self` to mean its own process.
    let path = Path::new("/proc/self/fd").canonicalize().ok()?.join(file.as_raw_fd().to_string());
    HOOK.set((&raw const before_initialisers).cast());
    // SAFETY: the caller's contract.
    let loaded = unsafe { Library::new(path) }.ok()?;
    Some(Stub { _loaded: loaded, _file: file })
}

/// The stub's file, which its strings follow. It has no padding.
#[repr(C)]
struct Image {
    header: Elf64_Ehdr,
    segments: [Elf64_Phdr; 3],
    dynamic: [Dynamic; 8],
    no_symbol: [u8; size_of::<Elf64_Sym>()],
    initialiser: extern "C" fn(),
}

fn image(library: &Path, initialiser: extern "C" fn()) -> Option<Vec<u8>> {
    // The library's own header names the machine and the ABI.
    let mut header = [0; size_of::<Elf64_Ehdr>()];
    File::open(library).ok()?.read_exact(&mut header).ok()?;
    // SAFETY: a header is made of integers.
    let header: Elf64_Ehdr = unsafe { std::mem::transmute(header) };
    let strings = [b"\0", library.as_os_str().as_bytes(), b"\0"].concat();
    let image = Image {
        header: Elf64_Ehdr {
            e_entry: 0,
            e_phoff: offset_of!(Image, segments) as u64,
            e_phnum: 3,
            e_shoff: 0,
            e_shnum: 0,
            e_shstrndx: 0,
            ..header
        },
        segments: [
            segment(libc::PT_LOAD, 0, size_of::<Image>() + strings.len()),
            segment(libc::PT_DYNAMIC, offset_of!(Image, dynamic), size_of::<[Dynamic; 8]>()),
            // Without this, the loader would make every thread's stack executable.
            segment(libc::PT_GNU_STACK, 0, 0),
        ],
        dynamic: [
            [tag::NEEDED, 1],
            [tag::FLAGS_1, DF_1_INITFIRST],
            [tag::INIT_ARRAY, offset_of!(Image, initialiser)],
            [tag::INIT_ARRAYSZ, size_of_val(&initialiser)],
            [tag::SYMTAB, offset_of!(Image, no_symbol)],
            [tag::STRTAB, size_of::<Image>()],
            [tag::STRSZ, strings.len()],
            [tag::NULL, 0],
        ],
        no_symbol: [0; size_of::<Elf64_Sym>()],
        initialiser,
    };
    // SAFETY: every byte is initialised.
    let image: [u8; size_of::<Image>()] = unsafe { std::mem::transmute(image) };
    Some([&image[..], &strings].concat())
}

/// It lies in memory as it does in the file.
fn segment(kind: u32, start: usize, len: usize) -> Elf64_Phdr {
    Elf64_Phdr {
        p_type: kind,
        p_flags: libc::PF_R | libc::PF_W,
        p_offset: start as u64,
        p_vaddr: start as u64,
        p_paddr: start as u64,
        p_filesz: len as u64,
        p_memsz: len as u64,
        p_align: if kind == libc::PT_LOAD { ALIGNMENT } else { 8 },
    }
}
