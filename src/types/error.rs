//! Failures whose cause lies outside the program. Mistakes inside it, such as a wrong shape, panic.

use std::path::Path;
use std::sync::LazyLock;
use std::{fmt, io};

/// Why setting up, evaluating, reading or storing tensors failed. If a call to the operating system did, its
/// [`io::Error`] is the [`source`](std::error::Error::source).
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Error {
    /// A setting has a value that cannot be used.
    Config(String),
    /// The PJRT plugin could not be installed or loaded.
    Plugin(String),
    /// The backend refused a program.
    Compile(String),
    /// A value does not fit in memory.
    OutOfMemory(String),
    /// A program or a transfer failed on the device.
    Run(String),
    /// A tensor depends on data that an op cannot take, such as an index out of range, or an assertion has failed.
    Data(String),
    /// With [`Config::check_nan`](crate::Config::check_nan), a NaN or an infinity has reached a step's results.
    NotFinite(String),
    /// A tensor was read as a type or a size that it does not have.
    Read(String),
    /// A device was asked for that does not exist.
    Device(String),
    /// A rank of [`spawn`](crate::parallel::spawn) failed, or the members of a collective did not agree.
    Replica(String),
    /// A checkpoint could not be written, read or matched to a model.
    Checkpoint(String),
    /// A file of data or a log could not be read or written.
    File(String),
    /// A published model could not be found, downloaded or understood, or cannot take what it was given.
    Model(String),
}

impl Error {
    pub(crate) fn in_file(path: &Path, problem: impl fmt::Display) -> Error {
        Error::File(format!("{}: {problem}", path.display()))
    }

    /// What kind it is, and the rest of its message.
    fn parts(&self) -> (&'static str, &str) {
        match self {
            Error::Config(message) => ("invalid setting: ", message),
            Error::Plugin(message) => ("cannot start XLA: ", message),
            Error::Compile(message) => ("compilation failed: ", message),
            Error::OutOfMemory(message) => ("out of memory: ", message),
            Error::Run(message) => ("execution failed: ", message),
            Error::Data(message) => ("bad data: ", message),
            Error::NotFinite(message) => ("not finite: ", message),
            Error::Read(message) => ("cannot read tensor: ", message),
            Error::Device(message) => ("invalid device: ", message),
            Error::Replica(message) => ("", message),
            Error::Checkpoint(message) => ("checkpoint ", message),
            Error::File(message) | Error::Model(message) => ("", message),
        }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (kind, message) = self.parts();
        write!(f, "{kind}{message}")
    }
}

impl std::error::Error for Error {
    /// Programs match and build each variant with a `String` alone, so the cause is known only by the number that it prints.
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        static CAUSES: LazyLock<Vec<io::Error>> =
            LazyLock::new(|| (0..256).map(io::Error::from_raw_os_error).collect());
        let message = self.parts().1;
        let (number, _) = message.rsplit_once("(os error ")?.1.split_once(')')?;
        Some(CAUSES.get(number.parse::<usize>().ok()?).filter(|cause| message.contains(&cause.to_string()))?)
    }
}

/// The result of an operation that can fail with an [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;
