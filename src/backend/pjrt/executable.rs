//! Compiled programs.

use std::ptr::null_mut;
use std::sync::Arc;

use parking_lot::Mutex;
use smallvec::{SmallVec, smallvec};

use super::api::Failure;
use super::buffer::Buffer;
use super::client::Client;
use super::custom_calls;
use super::event::Event;
use super::sys::{self, Handle, Struct};
use crate::backend::cpu::kernels;
use crate::backend::{Argument, Executable, Launched, Program, loader};
use crate::types::{Error, Result};

/// Counts the launches of collectives, which XLA tells apart by number. Holding the lock while one is queued gives
/// every device the same order.
static COLLECTIVES: Mutex<i32> = Mutex::new(0);

pub struct Loaded {
    client: &'static Client,
    handle: Handle,
    outputs: usize,
    /// The parameters whose memory an output may take over.
    aliased: Vec<usize>,
    is_replicated: bool,
    scratch_bytes: usize,
}

// SAFETY: PJRT executables may be run and destroyed from any thread.
unsafe impl Send for Loaded {}
// SAFETY: as above.
unsafe impl Sync for Loaded {}

impl Loaded {
    pub fn compile(client: &'static Client, program: &Program) -> Result<Loaded, Failure> {
        if let Some(folder) = program.cache_folder.as_ref().and_then(|it| client.autotuning_folder(it)) {
            // The timings may be damaged, the disk may be full, or the plugin may not know the option.
            match Loaded::compile_with(client, program, &client.compiler.options(program, Some(&folder))) {
                Ok(loaded) => return Ok(loaded),
                Err(failure) => {
                    tracing::warn!(failure.message, folder, "compiling again without the cache of autotuning")
                }
            }
        }
        Loaded::compile_with(client, program, &client.compiler.options(program, None))
    }

    fn compile_with(client: &'static Client, program: &Program, options: &[u8]) -> Result<Loaded, Failure> {
        let hlo = custom_calls::with_own_names(&program.hlo);
        let code = Struct::new(sys::Program::of_hlo(&hlo));
        let arguments = sys::ClientCompile {
            client: client.handle,
            program: &raw const code,
            compile_options: options.as_ptr(),
            compile_options_size: options.len(),
            executable: null_mut(),
        };
        let _reading = client.handler_table.read();
        // SAFETY: every pointer is to a local that outlives the call, with its true length.
        Loaded::adopt(client, unsafe { client.api.call(arguments) }?.executable, program)
    }

    pub fn deserialize(client: &'static Client, program: &Program, bytes: &[u8]) -> Result<Loaded, Failure> {
        let arguments = sys::DeserializeAndLoad {
            client: client.handle,
            serialized_executable: bytes.as_ptr(),
            serialized_executable_size: bytes.len(),
            ..Default::default()
        };
        let _reading = client.handler_table.read();
        // SAFETY: the bytes outlive the call.
        Loaded::adopt(client, unsafe { client.api.call(arguments) }?.loaded_executable, program)
    }

    fn adopt(client: &'static Client, handle: Handle, program: &Program) -> Result<Loaded, Failure> {
        let outputs = program.graph.outputs.len();
        let is_replicated = !program.replicas.is_empty();
        let aliased = program.donated.clone();
        let mut loaded = Loaded { client, handle, outputs, aliased, is_replicated, scratch_bytes: 0 };
        // SAFETY: `inspect` passes a live executable.
        let (outputs, stats) = loaded.inspect(|executable| unsafe {
            let outputs = client.api.call(sys::ExecutableNumOutputs { executable, num_outputs: 0 })?;
            Ok((outputs.num_outputs, client.api.call(sys::MemoryStats { executable, ..Default::default() })))
        })?;
        // `run` sizes the list that the plugin writes into by this count.
        if outputs != loaded.outputs {
            return Err(Failure::new(format!("the program has {outputs} outputs, not {}", loaded.outputs)));
        }
        loaded.scratch_bytes = stats.map_or(0, |stats| stats.temp_size_in_bytes as usize);
        Ok(loaded)
    }

    /// Lends the `PJRT_Executable` inside this loaded one.
    fn inspect<T>(&self, query: impl FnOnce(Handle) -> Result<T, Failure>) -> Result<T, Failure> {
        let api = &self.client.api;
        let arguments = sys::LoadedGetExecutable { loaded_executable: self.handle, executable: null_mut() };
        // SAFETY: our handle is live.
        let executable = unsafe { api.call(arguments) }?.executable;
        let answer = query(executable);
        // SAFETY: the call above gave us this handle.
        unsafe { api.call(sys::ExecutableDestroy { executable }) }?;
        answer
    }

    /// For each argument, a buffer to pass in its place, which the run may overwrite. The list is empty if none needs one.
    fn copies(&self, devices: &[usize], arguments: &[Argument]) -> Result<Vec<Option<Buffer>>> {
        let (mut copies, each) = (Vec::new(), arguments.len() / devices.len());
        let mut replace = |number: usize, copy| {
            copies.resize_with(arguments.len(), || None);
            copies[number] = Some(copy);
        };
        // The CPU plugin would copy an aliased parameter that is marked as not donatable. But it then donates none of
        // the later ones, and it aborts if the run that was to compute the array has failed.
        if self.client.is_cpu() {
            for (position, &device) in devices.iter().enumerate() {
                let own = self.aliased.iter().map(|number| position * each + number);
                for number in own.filter(|&number| !arguments[number].expendable) {
                    replace(number, Buffer::of(arguments[number].storage).copy_to(device)?);
                }
            }
        }
        Ok(copies)
    }
}

impl Executable for Loaded {
    fn run(&self, devices: &[usize], arguments: &[Argument]) -> Result<Launched> {
        // XLA runs a small program on the calling thread.
        if self.client.has_kernels && !kernels::can_run_on_this_thread() {
            return std::thread::scope(|scope| {
                let thread = std::thread::Builder::new().spawn_scoped(scope, || self.run(devices, arguments));
                let thread = thread.map_err(|error| Error::Run(format!("cannot start a thread: {error}")))?;
                thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
            });
        }
        let (num_args, copies) = (arguments.len() / devices.len(), self.copies(devices, arguments)?);
        let copy = |number: usize| copies.get(number).and_then(Option::as_ref);
        let buffer = |number: usize| copy(number).unwrap_or_else(|| Buffer::of(arguments[number].storage));
        let inputs: SmallVec<[Handle; 32]> =
            (0..arguments.len()).map(|number| buffer(number).handle).collect();
        // The first device speaks for all.
        let is_donated = |&&number: &&usize| arguments[number].expendable || copy(number).is_some();
        let kept: SmallVec<[i64; 32]> =
            self.aliased.iter().filter(|number| !is_donated(number)).map(|&number| number as i64).collect();
        let mut launches = self.is_replicated.then(|| COLLECTIVES.lock());
        let launch_id = launches.as_deref_mut().map_or(0, |count| {
            *count = *count % i32::MAX + 1;
            // The CPU plugin would let two copies of markstep meet in one collective if their numbers were equal.
            if self.client.is_cpu() { *count ^ loader::copy_id() as i32 } else { *count }
        });
        let permits: SmallVec<[_; 8]> =
            devices.iter().map(|&device| self.client.admit(device, devices)).collect();
        let mut options = Struct::new(sys::ExecuteOptions {
            launch_id,
            non_donatable_input_indices: kept.as_ptr(),
            num_non_donatable_input_indices: kept.len(),
            ..Default::default()
        });
        let mut outputs: SmallVec<[Handle; 32]> = smallvec![null_mut(); devices.len() * self.outputs];
        let first_output = outputs.as_mut_ptr();
        let (input_lists, output_lists): (SmallVec<[_; 8]>, SmallVec<[_; 8]>) = (0..devices.len())
            .map(|replica| {
                (inputs[replica * num_args..].as_ptr(), first_output.wrapping_add(replica * self.outputs))
            })
            .unzip();
        let mut ended: SmallVec<[Handle; 8]> = smallvec![null_mut(); devices.len()];
        let execute = sys::LoadedExecute {
            executable: self.handle,
            options: &raw mut options,
            argument_lists: input_lists.as_ptr(),
            num_devices: devices.len(),
            num_args,
            output_lists: output_lists.as_ptr(),
            device_complete_events: ended.as_mut_ptr(),
            execute_device: if self.is_replicated {
                null_mut()
            } else {
                self.client.devices[devices[0]].handle
            },
        };
        // SAFETY: the lists outlive the call, hold this client's live buffers, and have room for every output.
        unsafe { self.client.api.call(execute) }?;
        for (permit, &ended) in permits.into_iter().zip(&ended) {
            if let Some(permit) = permit.filter(|_| !ended.is_null()) {
                // SAFETY: the call gave us the event.
                unsafe { permit.hold_until(ended) };
            }
        }
        let mut completions = SmallVec::new();
        for (position, ended) in ended.into_iter().enumerate().filter(|(_, ended)| !ended.is_null()) {
            // SAFETY: the call gave us the event.
            let ended = Arc::new(unsafe { Event::new(self.client.api, ended) });
            if self.client.is_cpu() && kept.len() < self.aliased.len() {
                let given_up = |&number: &usize| buffer(position * num_args + number).give_up();
                let handles = self.aliased.iter().filter(is_donated).map(given_up).collect();
                let donated = &self.client.devices[devices[position]].donated;
                // SAFETY: the buffers have given up their handles.
                unsafe { donated.keep(self.client.api, ended.clone(), handles) };
            }
            if let Some(spares) = &self.client.devices[devices[position]].spares {
                spares.note_run(ended.clone());
            }
            completions.push(ended as _);
        }
        let outputs =
            outputs.into_iter().map(|handle| Box::new(Buffer::new(self.client, handle)) as _).collect();
        Ok(Launched { outputs, completions })
    }

    fn serialize(&self) -> Option<Vec<u8>> {
        // SAFETY: the executable is live, and the bytes are copied before their owner is deleted.
        let bytes = self.inspect(|executable| unsafe {
            let filled =
                self.client.api.call(sys::ExecutableSerialize { executable, ..Default::default() })?;
            let bytes =
                std::slice::from_raw_parts(filled.serialized_bytes, filled.serialized_bytes_size).to_vec();
            if let Some(delete) = filled.serialized_executable_deleter {
                delete(filled.serialized_executable);
            }
            Ok(bytes)
        });
        bytes.ok()
    }

    fn scratch_bytes(&self) -> usize {
        self.scratch_bytes
    }
}

impl Drop for Loaded {
    fn drop(&mut self) {
        // SAFETY: we own the handle. Queued runs keep their own reference to the code.
        let _ = unsafe { self.client.api.call(sys::LoadedDestroy { executable: self.handle }) };
    }
}
