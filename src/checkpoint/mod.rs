//! Saving and loading, in the safetensors format. [`Weights`] also reads GGUF, and PyTorch's and NumPy's files.
//!
//! A model's tensors are stored under their own names, so other libraries can read them. A load checks
//! everything before it changes anything, and a save replaces the old file only once the new one is whole.
//!
//! ```
//! use markstep::{checkpoint, prelude::*};
//!
//! # let folder = tempfile::tempdir().unwrap();
//! # let path = folder.path().join("run.safetensors");
//! let (mut model, mut optimizer) = (Linear::new(4, 2), AdamW::new(1e-3));
//! checkpoint::save_training(&path, &model, &optimizer)?;
//! checkpoint::resume(&path, &mut model, &mut optimizer)?;
//! # Ok::<(), markstep::Error>(())
//! ```

mod file;
pub(crate) mod gguf;
mod layout;
mod names;
pub(crate) mod python;
pub(crate) mod replace;
mod safetensors;
pub(crate) mod shards;
pub(crate) mod text;
mod training;
mod variations;
mod weights;

use std::path::Path;

pub use training::{resume, save_training};
pub use weights::Weights;

use crate::module::Module;
use crate::tensor::Tensor;
use crate::types::Result;

/// Writes the model's tensors to `path`.
#[track_caller]
pub fn save(path: impl AsRef<Path>, model: &(impl Module + ?Sized)) -> Result<()> {
    file::write(path.as_ref(), names::model_tensors(path.as_ref(), model)?, &[])
}

/// Replaces the model's tensors by those at `path`, which must have exactly their names and shapes. See
/// [`Weights`] for what `path` may be, and for files that need renaming.
#[track_caller]
pub fn load(path: impl AsRef<Path>, model: &mut (impl Module + ?Sized)) -> Result<()> {
    Weights::open(path)?.load_into(model)
}

/// The tensor of a file that holds only one, such as a `.npy` file.
pub fn load_tensor(path: impl AsRef<Path>) -> Result<Tensor> {
    let path = path.as_ref();
    let loaded = shards::read(path)?;
    match <[_; 1]>::try_from(loaded.tensors) {
        Ok([(_, stored)]) => {
            layout::unpack(&loaded.packed).and(stored).map_err(|why| names::error(path, why))
        }
        Err(all) => Err(names::error(path, format!("it holds {} tensors; open it with Weights", all.len()))),
    }
}
