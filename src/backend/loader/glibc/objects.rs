//! The ELF objects that are loaded, and their tables of imports.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::ops::Range;
use std::ptr::{with_exposed_provenance, with_exposed_provenance_mut};
use std::sync::atomic::{AtomicUsize, Ordering};

use libc::{Elf64_Phdr, Elf64_Sym};

/// An entry of the dynamic section: a [`tag`], and a number or an address.
pub type Dynamic = [usize; 2];

pub mod tag {
    pub const NULL: usize = 0;
    pub const NEEDED: usize = 1;
    pub const PLTRELSZ: usize = 2;
    pub const STRTAB: usize = 5;
    pub const SYMTAB: usize = 6;
    pub const RELA: usize = 7;
    pub const RELASZ: usize = 8;
    pub const STRSZ: usize = 10;
    pub const JMPREL: usize = 23;
    pub const INIT_ARRAY: usize = 25;
    pub const INIT_ARRAYSZ: usize = 27;
    pub const FLAGS_1: usize = 0x6fff_fffb;
}

/// `Elf64_Rela`.
#[repr(C)]
struct Relocation {
    offset: usize,
    /// The high half is the number of its symbol, or 0 if it has none.
    info: usize,
    addend: isize,
}

/// The program or a shared library.
pub struct Object {
    /// The program's is empty.
    pub name: CString,
    /// What is added to the addresses in its file.
    base: usize,
    segments: Vec<Elf64_Phdr>,
}

pub fn find(is_wanted: impl Fn(&Object) -> bool) -> Option<Object> {
    unsafe extern "C" fn collect(info: *mut libc::dl_phdr_info, _: usize, objects: *mut c_void) -> c_int {
        // SAFETY: the loader describes a live object, and passes on the list below.
        unsafe {
            let info = &*info;
            (*objects.cast::<Vec<Object>>()).push(Object {
                name: CStr::from_ptr(info.dlpi_name).into(),
                base: info.dlpi_addr as usize,
                segments: std::slice::from_raw_parts(info.dlpi_phdr, info.dlpi_phnum.into()).to_vec(),
            });
        }
        0
    }
    let mut objects: Vec<Object> = Vec::new();
    // SAFETY: the list outlives the call.
    unsafe { libc::dl_iterate_phdr(Some(collect), (&raw mut objects).cast()) };
    objects.into_iter().find(is_wanted)
}

impl Object {
    fn ranges(&self, kind: u32) -> impl Iterator<Item = Range<usize>> {
        self.segments.iter().filter(move |segment| segment.p_type == kind).map(|segment| {
            let start = self.base + segment.p_vaddr as usize;
            start..start + segment.p_memsz as usize
        })
    }

    pub fn contains(&self, address: usize) -> bool {
        self.ranges(libc::PT_LOAD).any(|range| range.contains(&address))
    }

    /// Has this object, and no other, call `function` in place of the one that it imports as `name`.
    ///
    /// # Safety
    /// The object must be loaded and relocated. `function` must have the import's signature, and outlive the object.
    pub unsafe fn redirect(&self, name: &CStr, function: *const ()) {
        // SAFETY: the caller's contract.
        for slot in unsafe { self.slots_of(name) } {
            // SAFETY: the loader wrote a function's address there.
            unsafe { self.overwrite(slot, function.expose_provenance()) };
        }
    }

    /// The addresses at which the loader stores that of an import.
    unsafe fn slots_of(&self, name: &CStr) -> Vec<usize> {
        let Some(section) = self.ranges(libc::PT_DYNAMIC).next() else { return Vec::new() };
        // SAFETY: the segment is mapped, and is a list of entries.
        let entries: &[Dynamic] = unsafe { table(section.start, section.len()) };
        let value = |wanted: usize| entries.iter().find(|[tag, _]| *tag == wanted).map(|[_, value]| *value);
        // The loader has added the base already, unless the section is read-only.
        let address = |tag: usize| value(tag).map(|at| if self.contains(at) { at } else { self.base + at });
        let Some((symbols, names)) = address(tag::SYMTAB).zip(address(tag::STRTAB)) else {
            return Vec::new();
        };
        let mut slots = Vec::new();
        for (start, len) in [(tag::RELA, tag::RELASZ), (tag::JMPREL, tag::PLTRELSZ)] {
            let Some((start, len)) = address(start).zip(value(len)) else { continue };
            // SAFETY: the loader has followed each of these relocations to its symbol and its name.
            unsafe {
                for relocation in table::<Relocation>(start, len).iter().filter(|it| it.info >> 32 != 0) {
                    let symbol = &*with_exposed_provenance::<Elf64_Sym>(symbols).add(relocation.info >> 32);
                    if CStr::from_ptr(with_exposed_provenance::<c_char>(names + symbol.st_name as usize))
                        == name
                    {
                        slots.push(self.base + relocation.offset);
                    }
                }
            }
        }
        slots
    }

    /// Leaves the slot as it is if the system will not let it be written.
    unsafe fn overwrite(&self, slot: usize, value: usize) {
        // SAFETY: the call has no requirements.
        let page_len = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
        let page_of = |address: usize| address - address % page_len;
        // The loader makes these pages read-only once it has relocated them.
        let is_read_only = self
            .ranges(libc::PT_GNU_RELRO)
            .any(|range| (page_of(range.start)..page_of(range.end)).contains(&slot));
        let page = with_exposed_provenance_mut(page_of(slot));
        // SAFETY: the slot is an aligned word, in a page that holds no code.
        unsafe {
            if is_read_only && libc::mprotect(page, page_len, libc::PROT_READ | libc::PROT_WRITE) != 0 {
                return;
            }
            AtomicUsize::from_ptr(with_exposed_provenance_mut(slot)).store(value, Ordering::Release);
            if is_read_only {
                libc::mprotect(page, page_len, libc::PROT_READ);
            }
        }
    }
}

/// # Safety
/// The `bytes` at `start` must hold `T`s for as long as the result is used.
unsafe fn table<'a, T>(start: usize, bytes: usize) -> &'a [T] {
    // SAFETY: the caller's contract.
    unsafe { std::slice::from_raw_parts(with_exposed_provenance(start), bytes / size_of::<T>()) }
}
