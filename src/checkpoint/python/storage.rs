//! Turns the bytes of a storage into the tensors that are views of it.
//!
//! A small file can describe huge tensors, by compressing or by repeating its bytes. Those take no memory until they are
//! used, so that opening the file is quick, and so is finding that it does not match a model.

use std::io;
use std::sync::Arc;

use super::view::View;
use crate::checkpoint::layout::{Loaded, Unpack, invalid};
use crate::tensor::Tensor;
use crate::trace;
use crate::types::{Error, Type};

pub enum Storage {
    Read(Vec<u8>),
    Packed { len: usize, unpack: Arc<Unpack> },
}

/// Whether `len` bytes are far more than the `stored` ones that they are made from.
pub fn is_outsized(len: u64, stored: u64) -> bool {
    len > stored.saturating_mul(4).saturating_add(4096)
}

impl Storage {
    pub fn len(&self) -> usize {
        match self {
            Storage::Read(bytes) => bytes.len(),
            Storage::Packed { len, .. } => *len,
        }
    }

    /// Adds a tensor to `loaded` for each name of each view.
    pub fn share_out(self, views: Vec<(View, Vec<String>)>, loaded: &mut Loaded) -> io::Result<()> {
        let len = self.len();
        let (views, names): (Vec<View>, Vec<Vec<String>>) = views.into_iter().unzip();
        if !views.iter().all(|view| view.fits(len)) {
            return invalid("it has a tensor that reaches past its data");
        }
        let needed = views.iter().fold(0u64, |sum, view| sum.saturating_add(view.ty.bytes() as u64));
        let tensors = match self {
            Storage::Read(bytes) if !is_outsized(needed, len as u64) => read(&views, bytes)?,
            Storage::Read(bytes) => deferred(views, Arc::new(Unpack::new(Box::new(|| Ok(bytes))))),
            Storage::Packed { unpack, .. } => {
                loaded.packed.push(Arc::downgrade(&unpack));
                deferred(views, unpack)
            }
        };
        for (tensor, names) in tensors.into_iter().zip(names) {
            loaded.tensors.extend(names.into_iter().map(|name| (name, Ok(tensor.clone()))));
        }
        Ok(())
    }
}

fn read(views: &[View], bytes: Vec<u8>) -> io::Result<Vec<Tensor>> {
    let Some((last, others)) = views.split_last() else { return Ok(Vec::new()) };
    let mut literals = Vec::from_iter(others.iter().map(|view| view.copy(&bytes)));
    literals.push(last.take(bytes));
    literals.into_iter().map(|literal| literal.map(Tensor::from_literal).map_err(io::Error::other)).collect()
}

fn deferred(views: Vec<View>, bytes: Arc<Unpack>) -> Vec<Tensor> {
    let tensor = |view: View| {
        let ty = view.ty.clone();
        let bytes = bytes.clone();
        let produce = move |_: &Type| match &**bytes {
            Ok(bytes) => view.copy(bytes),
            Err(why) => Err(Error::Checkpoint(why.clone())),
        };
        Tensor::plain(trace::deferred(ty, Arc::new(produce)))
    };
    views.into_iter().map(tensor).collect()
}
