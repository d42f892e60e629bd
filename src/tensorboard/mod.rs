//! Scalars and histograms for TensorBoard.
//!
//! ```
//! use markstep::{prelude::*, tensorboard::Writer};
//!
//! # let folder = tempfile::tempdir().unwrap();
//! let log = Writer::create(folder.path().join("first-run"))?;
//! for step in 0..3 {
//!     let x = Tensor::randn(100);
//!     log.scalar("mean", x.mean(..), step);
//!     log.histogram("x", &x, step);
//!     mark_step()?;
//! }
//! log.flush()?;
//! # Ok::<(), markstep::Error>(())
//! ```

mod events;

use std::fs::File;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use events::{Event, Histogram, Value};
use parking_lot::Mutex;

use crate::tensor::{Operand, Tensor, lit, number_or_tensor, require};
use crate::trace;
use crate::types::{DType, Error, Literal, Result};

const BINS: usize = 64;

/// Writes a run's events to a file.
///
/// Logging a tensor neither cuts the step nor waits for it. The event is written when the thread next waits for that step, as
/// [`Tensor::print`] prints, and a failure to write is the error of that call. So log before you call `mark_step`.
#[derive(Clone, Debug)]
pub struct Writer(Arc<Log>);

#[derive(Debug)]
struct Log {
    path: PathBuf,
    file: Mutex<File>,
}

impl Writer {
    /// Starts a new file in `folder`, which is made if need be. TensorBoard joins a folder's files into one run.
    pub fn create(folder: impl AsRef<Path>) -> Result<Writer> {
        let folder = folder.as_ref();
        let create = || {
            std::fs::create_dir_all(folder)?;
            // TensorBoard reads them in order of name.
            let prefix = format!("events.out.tfevents.{:.6}.", events::now());
            let file =
                tempfile::Builder::new().prefix(&prefix).make_in(folder, |path| File::create_new(path))?;
            io::Result::Ok(file.keep()?)
        };
        let (file, path) =
            create().map_err(|cause| Error::in_file(folder, format!("cannot write there: {cause}")))?;
        let log = Log { path, file: Mutex::new(file) };
        log.write(&Event::first())?;
        Ok(Writer(Arc::new(log)))
    }

    /// The file that it writes.
    pub fn path(&self) -> &Path {
        &self.0.path
    }

    /// Logs a number, or a tensor of one element.
    #[track_caller]
    pub fn scalar(&self, tag: &str, value: impl Operand, step: u64) {
        let value = number_or_tensor(&value);
        require!(value.numel() == 1, [value], "scalar: needs one element");
        self.log(tag, step, vec![value.cast(DType::F32)], |parts| Some(Value::Scalar(parts[0][0] as f32)));
    }

    /// Logs how the finite elements are spread. They are counted on the device, and only the counts leave it.
    #[track_caller]
    pub fn histogram(&self, tag: &str, values: &Tensor, step: u64) {
        if values.numel() == 0 {
            return;
        }
        let x = values.detach().to_float().widened().reshape(-1);
        let is_finite = x.isfinite();
        let least = is_finite.if_else(&x, lit(f32::MAX)).min(..);
        let greatest = is_finite.if_else(&x, lit(f32::MIN)).max(..);
        let counts = x.bin_counts(BINS, &least, &greatest);
        let finite = is_finite.if_else(&x, lit(0));
        let statistics = Tensor::stack([least, greatest, finite.sum(..), finite.square().sum(..)], 0);
        self.log(tag, step, vec![statistics, counts], |parts| {
            Histogram::new(&parts[0], &parts[1]).map(Value::Histogram)
        });
    }

    /// Ends this thread's step, waits for it, and writes all that the thread has logged. A thread's end does that too.
    #[track_caller]
    pub fn flush(&self) -> Result<()> {
        trace::finish_step()
    }

    #[track_caller]
    fn log(&self, tag: &str, step: u64, parts: Vec<Tensor>, value: fn(&[Vec<f64>]) -> Option<Value>) {
        assert!(
            !trace::is_tracing(),
            "Writer: cannot log inside vmap or a loop on the device; log its result"
        );
        if trace::is_dry_run() {
            return;
        }
        let log = self.0.clone();
        let tag = tag.to_owned();
        let recipient = move |parts: Result<Vec<Arc<Literal>>>| {
            // A step reports its own failure.
            let Ok(parts) = parts else { return Ok(()) };
            let parts = parts.iter().map(|part| numbers(part)).collect::<Result<Vec<_>>>()?;
            value(&parts).map_or(Ok(()), |value| log.write(&Event::of(tag, step, value)))
        };
        trace::deliver_later(parts.iter().map(|part| part.handle().clone()).collect(), Box::new(recipient));
    }
}

fn numbers(literal: &Literal) -> Result<Vec<f64>> {
    match literal.ty().dtype {
        DType::I64 => Ok(literal.to_vec::<i64>()?.into_iter().map(|count| count as f64).collect()),
        _ => literal.to_vec(),
    }
}

impl Log {
    fn write(&self, event: &Event) -> Result<()> {
        let written = self.file.lock().write_all(&event.record());
        written.map_err(|cause| Error::in_file(&self.path, format!("cannot write it: {cause}")))
    }
}
