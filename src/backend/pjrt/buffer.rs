//! Arrays that a plugin holds, and the copies to and from them.

use std::borrow::Cow;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use super::api::Failure;
use super::client::Client;
use super::event::Event;
use super::sys::{self, Handle, Struct};
use crate::backend::{Completion, Lender, Storage};
use crate::types::{Error, Literal, Result, Type};

pub struct Buffer {
    pub client: &'static Client,
    pub handle: Handle,
    is_borrowed: bool,
    /// The handle has passed to a [`Donated`](super::donated::Donated).
    is_donated: AtomicBool,
}

// SAFETY: PJRT buffers may be used and destroyed from any thread.
unsafe impl Send for Buffer {}
// SAFETY: as above.
unsafe impl Sync for Buffer {}

impl Buffer {
    /// Takes over a handle that the plugin gave out.
    pub fn new(client: &'static Client, handle: Handle) -> Buffer {
        Buffer { client, handle, is_borrowed: false, is_donated: AtomicBool::new(false) }
    }

    pub fn of(storage: &dyn Storage) -> &Buffer {
        storage.downcast().expect("the runtime passes only storage that this backend owns")
    }

    pub fn upload(client: &'static Client, literal: &Literal, device: usize) -> Result<Buffer> {
        if let Some(spares) = &client.devices[device].spares
            && let Some(handle) = spares.upload(literal)?
        {
            return Ok(Buffer::new(client, handle));
        }
        let dims = dims(literal.ty());
        let arguments = sys::BufferFromHost {
            client: client.handle,
            device: client.devices[device].handle,
            data: literal.bytes().as_ptr(),
            r#type: sys::buffer_type(literal.ty().dtype),
            dims: dims.as_ptr(),
            num_dims: dims.len(),
            ..Default::default()
        };
        // SAFETY: the data is dense and as long as `dims` say, and the default semantics copy it during the call.
        let created = unsafe { client.api.call(arguments) }?;
        let buffer = Buffer::new(client, created.buffer);
        // SAFETY: the call gave us the event.
        unsafe { client.api.finish(created.done_with_host_buffer) }?;
        Ok(buffer)
    }

    /// Gives up the handle of a buffer that has been donated, and so will not be used again.
    pub fn give_up(&self) -> Handle {
        self.is_donated.store(true, Ordering::Relaxed);
        self.handle
    }

    pub fn copy_to(&self, device: usize) -> Result<Buffer, Failure> {
        let dst_device = self.client.devices[device].handle;
        let arguments = sys::BufferCopyToDevice { buffer: self.handle, dst_device, ..Default::default() };
        // SAFETY: both handles are live and belong to this client.
        Ok(Buffer::new(self.client, unsafe { self.client.api.call(arguments) }?.dst_buffer))
    }

    /// A buffer on `device` over the memory of `source`, for a platform whose devices all address host memory.
    pub fn borrow(source: Lender, ty: &Type, device: usize) -> Result<Buffer, Failure> {
        unsafe extern "C" fn give_back(_memory: Handle, lender: Handle) {
            // SAFETY: the plugin calls this once, with the box made below.
            drop(unsafe { Box::from_raw(lender.cast::<Lender>()) });
        }
        let lent = Buffer::of((*source).as_ref());
        let (client, memory) = (lent.client, lent.memory()?);
        let lender = Box::into_raw(Box::new(source)).cast();
        // SAFETY: the lender keeps the memory as it is until the last run that reads the view has ended.
        unsafe { Buffer::view(client, memory, ty, device, (give_back, lender)) }
    }

    /// `callback` is called, with its argument, once the plugin is done with the memory.
    ///
    /// # Safety
    /// Until then, `memory` must be aligned as the plugin's own is, and hold a row-major `ty` that does not change.
    unsafe fn view(
        client: &'static Client,
        memory: *const u8,
        ty: &Type,
        device: usize,
        (callback, argument): (unsafe extern "C" fn(Handle, Handle), Handle),
    ) -> Result<Buffer, Failure> {
        let dims = dims(ty);
        let arguments = sys::ClientCreateView {
            client: client.handle,
            device_buffer_ptr: memory.cast_mut().cast(),
            dims: dims.as_ptr(),
            num_dims: dims.len(),
            element_type: sys::buffer_type(ty.dtype),
            device: client.devices[device].handle,
            on_delete_callback: Some(callback),
            on_delete_callback_arg: argument,
            ..Default::default()
        };
        // SAFETY: the caller's contract, and no run may overwrite a borrowed buffer.
        let mut view = Buffer::new(client, unsafe { client.api.call(arguments) }?.buffer);
        view.is_borrowed = true;
        Ok(view)
    }

    /// Waits for the array, and gives its address.
    pub fn memory(&self) -> Result<*const u8, Failure> {
        self.finish()?;
        let arguments = sys::BufferMemory { buffer: self.handle, ..Default::default() };
        // SAFETY: the handle is live.
        Ok(unsafe { self.client.api.call(arguments) }?.device_memory_ptr.cast())
    }

    fn finish(&self) -> Result<(), Failure> {
        // SAFETY: the event is ours.
        unsafe { self.client.api.finish(self.ready_event()?) }
    }

    /// It belongs to the caller.
    fn ready_event(&self) -> Result<Handle, Failure> {
        let arguments = sys::BufferReadyEvent { buffer: self.handle, ..Default::default() };
        // SAFETY: the handle is live.
        Ok(unsafe { self.client.api.call(arguments) }?.event)
    }
}

fn dims(ty: &Type) -> Vec<i64> {
    ty.shape.iter().map(|&size| size as i64).collect()
}

impl Storage for Buffer {
    fn download(&self, ty: &Type) -> Result<Literal> {
        let mut literal = Literal::zeros(ty.clone())?;
        if ty.elements() == 0 {
            return Ok(literal);
        }
        // The plugin would hand even this copy to another thread.
        if self.client.has_kernels {
            literal.bytes_mut().copy_from_slice(&self.host_bytes(ty)?);
            return Ok(literal);
        }
        // Without a layout the plugin would use the device's own, which need not be row-major.
        let minor_to_major: Vec<i64> = (0..ty.rank() as i64).rev().collect();
        let tiled = Struct::new(sys::TiledLayout {
            minor_to_major: minor_to_major.as_ptr(),
            minor_to_major_size: minor_to_major.len(),
            ..Default::default()
        });
        let mut layout = Struct::new(sys::MemoryLayout { tiled, ..Default::default() });
        let arguments = sys::BufferToHost {
            src: self.handle,
            host_layout: &raw mut layout,
            dst: literal.bytes_mut().as_mut_ptr(),
            dst_size: ty.bytes(),
            ..Default::default()
        };
        let api = &self.client.api;
        // SAFETY: the destination is `dst_size` long, and is left alone until the copy's event has finished.
        unsafe { api.call(arguments).and_then(|copy| api.finish(copy.event)) }?;
        Ok(literal)
    }

    fn wait(&self) -> Result<()> {
        self.finish().map_err(Error::from)
    }

    fn completion(&self) -> Option<Arc<dyn Completion>> {
        // SAFETY: the event is ours.
        Some(Arc::new(unsafe { Event::new(self.client.api, self.ready_event().ok()?) }))
    }

    fn host_bytes(&self, ty: &Type) -> Result<Cow<'_, [u8]>> {
        if !self.client.has_kernels || ty.bytes() == 0 {
            return Ok(self.download(ty)?.bytes().to_vec().into());
        }
        let memory = self.memory()?;
        // SAFETY: a CPU device's arrays are dense in host memory, and one that is borrowed cannot be donated.
        Ok(unsafe { std::slice::from_raw_parts(memory, ty.bytes()) }.into())
    }

    fn is_borrowed(&self) -> bool {
        self.is_borrowed
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        if *self.is_donated.get_mut() {
            return;
        }
        // SAFETY: we own the handle. The plugin keeps the memory until queued runs are done with it.
        let _ = unsafe { self.client.api.call(sys::BufferDestroy { buffer: self.handle }) };
    }
}
