//! XLA, through a plugin that implements the PJRT C API.

mod admission;
mod api;
mod buffer;
mod client;
mod client_options;
mod custom_calls;
mod described;
mod device;
mod donated;
mod event;
mod executable;
mod ffi;
mod handler_table;
mod handlers;
pub mod hardware;
mod install;
#[cfg(feature = "mpi")]
mod key_values;
mod options;
mod spares;
mod survey;
mod sys;

use buffer::Buffer;
use client::Client;
pub use client_options::GpuOptions;
pub use described::Described;
use executable::Loaded;
pub use install::{Package, PluginSource};

use super::{Backend, Executable, Lender, Program, Storage};
use crate::target::Target;
use crate::types::{Error, Literal, Result, Type};

pub struct Pjrt(&'static Client);

impl Pjrt {
    pub fn connect(source: &PluginSource, cpu_devices: usize, gpu: &GpuOptions) -> Result<Pjrt> {
        Client::shared(source, cpu_devices, gpu).map(Pjrt)
    }
}

impl Backend for Pjrt {
    fn platform(&self) -> &str {
        &self.0.platform
    }

    fn identity(&self) -> &str {
        &self.0.identity
    }

    fn compile_options(&self, program: &Program) -> Vec<u8> {
        self.0.compiler.options(program, None)
    }

    fn device_count(&self) -> usize {
        self.0.devices.len()
    }

    fn device_id(&self, device: usize) -> i64 {
        self.0.devices[device].id
    }

    fn spans_processes(&self) -> bool {
        self.0.spans_processes
    }

    fn target(&self) -> Target {
        let target = Target { partitions: true, ..self.0.compiler.target };
        if self.0.has_kernels { target.with_kernels() } else { target }
    }

    fn upload(&self, literal: &Literal, device: usize) -> Result<Box<dyn Storage>> {
        Ok(Box::new(Buffer::upload(self.0, literal, device)?))
    }

    fn transfer(&self, source: Lender, ty: &Type, device: usize) -> Result<Box<dyn Storage>> {
        let shares_memory = self.0.is_cpu() && ty.elements() > 0;
        let buffer = if shares_memory {
            Buffer::borrow(source, ty, device)
        } else {
            Buffer::of((*source).as_ref()).copy_to(device)
        };
        Ok(Box::new(buffer?))
    }

    fn owns(&self, storage: &dyn Storage) -> bool {
        storage.downcast::<Buffer>().is_some_and(|buffer| std::ptr::eq(buffer.client, self.0))
    }

    fn compile(&self, program: &Program) -> Result<Box<dyn Executable>> {
        Ok(Box::new(Loaded::compile(self.0, program).map_err(|failure| failure.into_error(Error::Compile))?))
    }

    fn load(&self, program: &Program, bytes: &[u8]) -> Result<Box<dyn Executable>> {
        let loaded = Loaded::deserialize(self.0, program, bytes);
        Ok(Box::new(loaded.map_err(|failure| failure.into_error(Error::Compile))?))
    }
}

#[cfg(test)]
mod tests {
    use std::path::PathBuf;
    use std::process::Command;

    use super::*;

    pub fn default_cpu() -> PluginSource {
        let folder = dirs::cache_dir().map(|cache| cache.join("markstep"));
        PluginSource::Installed { package: Package::cpu().unwrap(), folder, offline: false }
    }

    pub fn c_name(dtype: crate::types::DType) -> String {
        dtype.name().to_uppercase().replace('I', "S").replace("BOOL", "PRED")
    }

    /// Needs a C compiler, which cargo needs anyway, to link.
    pub fn assert_in_c(folders: &[PathBuf], headers: &[&str], checks: &[String]) {
        let includes = headers.iter().map(|header| format!("#include \"{header}\"\n"));
        let checks = checks.iter().map(|check| format!("_Static_assert({check}, \"{check}\");\n"));
        let source = tempfile::Builder::new().suffix(".c").tempfile().unwrap();
        std::fs::write(&source, includes.chain(checks).collect::<String>()).unwrap();
        let mut cc = Command::new("cc");
        cc.args(folders.iter().flat_map(|folder| ["-I".as_ref(), folder.as_os_str()]));
        let output = cc.arg("-fsyntax-only").arg(source.path()).output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    }

    #[test]
    fn declarations_match_the_header_in_the_wheel() {
        let library = default_cpu().locate().unwrap();
        let types = crate::types::DType::ALL
            .map(|it| format!("PJRT_Buffer_Type_{} == {}", c_name(it), sys::buffer_type(it)));
        let checks = [sys::layout_assertions(), types.into()].concat();
        assert_in_c(&[library.with_file_name("include")], &["pjrt_c_api.h"], &checks);
    }
}
