//! MPI, which carries what crosses between processes. It starts only in a process that a launcher such as
//! `mpirun` started, and on first use.

use std::collections::HashMap;
use std::ffi::{c_int, c_void};
use std::num::Wrapping;
use std::ops::Add;
use std::slice;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use mpi::collective::{SystemOperation, UnsafeUserOperation};
use mpi::datatype::{Partition, PartitionMut};
use mpi::request::StaticScope;
use mpi::topology::SimpleCommunicator;
use mpi::traits::*;
use mpi::{Count, Threading};
use parking_lot::Mutex;

use crate::ir::Reduction;
use crate::types::{DType, Element, Error, Literal, Result};

/// What Open MPI, MPICH and Slurm set in the processes that they start.
const LAUNCHER_VARIABLES: [&str; 3] = ["OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "PMIX_RANK"];
/// MPI counts in 32 bits, so longer arrays go in pieces of this many bytes.
const PIECE_BYTES: usize = 1 << 28;

static OPEN_JOBS: AtomicUsize = AtomicUsize::new(0);
/// MPI allows one collective at a time on the world communicator.
static ROLL_CALL: Mutex<()> = Mutex::new(());

/// This process's index, and the number of processes.
pub fn processes() -> Result<(usize, usize)> {
    static STARTED: OnceLock<Result<(usize, usize)>> = OnceLock::new();
    let start = || {
        if LAUNCHER_VARIABLES.iter().all(|name| std::env::var_os(name).is_none()) {
            return Ok((0, 1));
        }
        // If the program has started MPI itself, it also ends it.
        if let Some((universe, _)) = mpi::initialize_with_threading(Threading::Multiple) {
            std::mem::forget(universe);
            unsafe extern "C" {
                safe fn atexit(callback: extern "C" fn()) -> c_int;
            }
            super::loader::stay_loaded();
            atexit(finalize);
        }
        if mpi::environment::threading_support() != Threading::Multiple {
            return Err(Error::Config("markstep needs MPI to run with MPI_THREAD_MULTIPLE".into()));
        }
        let world = SimpleCommunicator::world();
        Ok((world.rank() as usize, world.size() as usize))
    };
    STARTED.get_or_init(start).clone()
}

/// A process that exits in the middle of a job does not finalize, so that the launcher ends the others. Otherwise
/// it answers their roll calls with 0 until they too are exiting.
extern "C" fn finalize() {
    if OPEN_JOBS.load(Ordering::Acquire) == 0 {
        while roll_call(0).iter().any(|&ranks| ranks > 0) {}
        // SAFETY: MPI was initialized here, and no communicator of ours is left.
        unsafe { mpi::ffi::MPI_Finalize() };
    }
}

/// How many ranks each process is about to start.
fn roll_call(ranks: usize) -> Vec<usize> {
    let world = SimpleCommunicator::world();
    let mut barrier = Some(world.immediate_barrier());
    poll(|| barrier.take()?.test().map_err(|pending| barrier = Some(pending)).ok());
    let mut counts = vec![0; world.size() as usize];
    world.all_gather_into(&ranks, &mut counts[..]);
    counts
}

/// MPI's own waits spin, which would take a core from the computation. Sleeping for a tenth of the time waited so
/// far makes a wait at most that much longer.
fn poll<T>(mut attempt: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        match attempt() {
            Some(value) => return value,
            None => std::thread::sleep((start.elapsed() / 10).min(Duration::from_millis(2))),
        }
    }
}

struct Shared(SimpleCommunicator);

// SAFETY: MPI runs with `MPI_THREAD_MULTIPLE`, under which any thread may use or free a communicator.
unsafe impl Send for Shared {}
// SAFETY: as above.
unsafe impl Sync for Shared {}

/// Keys and values that every process can read. Each is sent to all of the others, who take it in when they next look one up.
pub struct Store {
    communicator: Shared,
    entries: Mutex<HashMap<&'static [u8], &'static [u8]>>,
}

impl Store {
    /// Waits for the other processes.
    pub fn open() -> Store {
        let _turn = ROLL_CALL.lock();
        Store { communicator: Shared(SimpleCommunicator::world().duplicate()), entries: Mutex::default() }
    }

    pub fn put(&self, key: &[u8], value: &[u8]) {
        let (all, message) = (&self.communicator.0, &*[&key.len().to_le_bytes(), key, value].concat().leak());
        for other in (0..all.size()).filter(|&other| other != all.rank()) {
            // Waiting would deadlock with a process that is setting a long value too.
            std::mem::forget(all.process_at_rank(other).immediate_send(StaticScope, message));
        }
        self.keep(message);
    }

    pub fn get(&self, key: &[u8], patience: Duration) -> Option<&'static [u8]> {
        let start = Instant::now();
        poll(|| {
            while let Some(message) = self.communicator.0.any_process().immediate_matched_probe() {
                self.keep(message.matched_receive_vec().0.leak());
            }
            let value = self.entries.lock().get(key).copied();
            (value.is_some() || start.elapsed() >= patience).then_some(value)
        })
    }

    fn keep(&self, message: &'static [u8]) {
        let (len, both) = message.split_first_chunk().expect("a message starts with the length of its key");
        let (key, value) = both.split_at(usize::from_le_bytes(*len));
        self.entries.lock().insert(key, value);
    }
}

/// One `spawn` of every process.
pub struct Job {
    notices: Shared,
    /// Open MPI forms a team with ordinary messages on its parent, which must not be taken for notices.
    parent_of_teams: Shared,
}

impl Job {
    /// Waits for the other processes, and gives the number of ranks in each. `None` if there are no others.
    pub fn start(ranks: usize) -> Result<Option<(Job, Vec<usize>)>> {
        if processes()?.1 == 1 {
            return Ok(None);
        }
        let _turn = ROLL_CALL.lock();
        OPEN_JOBS.fetch_add(1, Ordering::AcqRel);
        let counts = roll_call(ranks);
        if let Some(process) = counts.iter().position(|&ranks| ranks == 0) {
            OPEN_JOBS.fetch_sub(1, Ordering::AcqRel);
            return Err(Error::Replica(format!("process {process} is exiting without this call of spawn")));
        }
        let [notices, parent_of_teams] = [(); 2].map(|()| Shared(SimpleCommunicator::world().duplicate()));
        Ok(Some((Job { notices, parent_of_teams }, counts)))
    }

    pub fn process(&self) -> usize {
        self.notices.0.rank() as usize
    }

    /// One thread's notices arrive in the order that it sent them.
    pub fn tell_all(&self, notice: &[u8]) {
        let all = &self.notices.0;
        (0..all.size())
            .filter(|&other| other != all.rank())
            .for_each(|other| all.process_at_rank(other).send(notice));
    }

    pub fn receive(&self) -> Vec<u8> {
        poll(|| self.notices.0.any_process().immediate_matched_probe()).matched_receive_vec().0
    }

    /// `members` says how many each process holds. Teams that form at the same time need different tags.
    pub fn team(&self, members: impl Iterator<Item = usize>, tag: usize) -> Team {
        let (processes, members): (Vec<mpi::Rank>, _) =
            (0..).zip(members).filter(|&(_, held)| held > 0).unzip();
        let parent = &self.parent_of_teams.0;
        let communicator =
            parent.split_by_subgroup_with_tag(&parent.group().include(&processes), tag as mpi::Tag);
        Team { communicator: Shared(communicator.expect("only a process with a member asks")), members }
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        OPEN_JOBS.fetch_sub(1, Ordering::AcqRel);
    }
}

/// The processes that hold the members of a group.
pub struct Team {
    communicator: Shared,
    /// How many each holds.
    members: Vec<usize>,
}

impl Team {
    /// Fails in every process if it failed in one, so that none goes on to wait for it.
    pub fn agree<T>(&self, outcome: Result<T>) -> Result<T> {
        let (own, mut failed) = (if outcome.is_err() { SimpleCommunicator::world().rank() } else { -1 }, -1);
        self.communicator.0.all_reduce_into(&own, &mut failed, SystemOperation::max());
        let value = outcome?;
        (failed < 0)
            .then_some(value)
            .ok_or_else(|| Error::Replica(format!("a collective failed in process {failed}")))
    }

    pub fn all_reduce(&self, kind: Reduction, own: Literal) -> Result<Literal> {
        let for_floats = match kind {
            Reduction::Sum => SystemOperation::sum(),
            Reduction::Max => SystemOperation::max(),
            Reduction::Min => SystemOperation::min(),
        };
        match own.ty().dtype {
            DType::U8 => self.reduce_as::<u8>(&for_integers::<u8>(kind), own),
            DType::I8 => self.reduce_as::<i8>(&for_integers::<i8>(kind), own),
            DType::I16 => self.reduce_as::<i16>(&for_integers::<i16>(kind), own),
            DType::I32 => self.reduce_as::<i32>(&for_integers::<i32>(kind), own),
            DType::U32 => self.reduce_as::<u32>(&for_integers::<u32>(kind), own),
            DType::I64 => self.reduce_as::<i64>(&for_integers::<i64>(kind), own),
            DType::U64 => self.reduce_as::<u64>(&for_integers::<u64>(kind), own),
            DType::F32 => self.reduce_as::<f32>(for_floats, own),
            DType::F64 => self.reduce_as::<f64>(for_floats, own),
            DType::Bool | DType::F16 | DType::BF16 => unreachable!("inference refuses these"),
        }
    }

    fn reduce_as<T: Element + Equivalence>(
        &self,
        operation: impl Operation + Copy,
        own: Literal,
    ) -> Result<Literal> {
        let (elements, len) = (own.to_vec::<T>()?, PIECE_BYTES / size_of::<T>());
        let mut reduced = elements.clone();
        for (piece, result) in elements.chunks(len).zip(reduced.chunks_mut(len)) {
            self.communicator.0.all_reduce_into(piece, result, operation);
        }
        Ok(Literal::from_slice(&reduced, &own.ty().shape))
    }

    /// `root` is a member's position. Outside its process, `value` only gives the type.
    pub fn broadcast(&self, root: usize, mut value: Literal) -> Literal {
        let process = self.starts().take_while(|&start| start <= root).count() - 1;
        let process = self.communicator.0.process_at_rank(process as mpi::Rank);
        value.bytes_mut().chunks_mut(PIECE_BYTES).for_each(|piece| process.broadcast_into(piece));
        value
    }

    /// Every member's value, along a new first axis.
    pub fn all_gather(&self, own: &[Literal]) -> Literal {
        let (ty, members) = (own[0].ty(), self.members.iter().sum::<usize>());
        let mut gathered = vec![0u8; members * ty.bytes()];
        let step = PIECE_BYTES / members;
        for start in (0..ty.bytes()).step_by(step) {
            let len = step.min(ty.bytes() - start);
            let sent = own.iter().map(|value| &value.bytes()[start..][..len]).collect::<Vec<_>>().concat();
            let counts: Vec<Count> = self.members.iter().map(|held| (held * len) as Count).collect();
            let offsets: Vec<Count> = self.starts().map(|first| (first * len) as Count).collect();
            let mut pieces = vec![0u8; members * len];
            let mut partition = PartitionMut::new(&mut pieces[..], counts, offsets);
            self.communicator.0.all_gather_varcount_into(&sent[..], &mut partition);
            for (row, piece) in gathered.chunks_mut(ty.bytes()).zip(pieces.chunks(len)) {
                row[start..][..len].copy_from_slice(piece);
            }
        }
        Literal::from_bytes(ty.stacked(members), gathered)
    }

    /// For each of this process's members, the row of its position in every member's value.
    pub fn all_to_all(&self, own: &[Literal]) -> Literal {
        let (ty, members) = (own[0].ty(), self.members.iter().sum::<usize>());
        let (row, mut received) = (ty.row().bytes(), vec![0u8; own.len() * ty.bytes()]);
        let step = (PIECE_BYTES / members / members).max(1);
        for start in (0..row).step_by(step) {
            let len = step.min(row - start);
            let pair = |members: usize| (members * own.len() * len) as Count;
            let counts = Vec::from_iter(self.members.iter().copied().map(pair));
            let offsets = Vec::from_iter(self.starts().map(pair));
            // Process by process, then sender by sender, then receiver by receiver.
            let mut sent = Vec::<u8>::new();
            for (first, held) in self.starts().zip(&self.members) {
                for value in own {
                    (first..first + held)
                        .for_each(|to| sent.extend(&value.bytes()[to * row + start..][..len]));
                }
            }
            let mut pieces = vec![0u8; sent.len()];
            self.communicator.0.all_to_all_varcount_into(
                &Partition::new(&sent[..], &counts[..], &offsets[..]),
                &mut PartitionMut::new(&mut pieces[..], &counts[..], &offsets[..]),
            );
            for (number, piece) in pieces.chunks(len).enumerate() {
                let (from, to) = (number / own.len(), number % own.len());
                received[to * ty.bytes() + from * row + start..][..len].copy_from_slice(piece);
            }
        }
        Literal::from_bytes(ty.stacked(own.len()), received)
    }

    /// The position of each process's first member.
    fn starts(&self) -> impl Iterator<Item = usize> {
        self.members.iter().scan(0, |end, held| Some(std::mem::replace(end, *end + held)))
    }
}

/// MPI's own operations cannot be trusted with integers: Open MPI 4.1 saturates 8- and 16-bit sums where XLA wraps,
/// and MPICH 4.0 compares unsigned integers as signed.
fn for_integers<T: Ord + Copy>(kind: Reduction) -> UnsafeUserOperation
where
    Wrapping<T>: Add<Output = Wrapping<T>>,
{
    unsafe extern "C" fn fold<T: Ord + Copy, const KIND: u8>(
        from: *mut c_void,
        into: *mut c_void,
        len: *mut c_int,
        _: *mut mpi::ffi::MPI_Datatype,
    ) where
        Wrapping<T>: Add<Output = Wrapping<T>>,
    {
        // SAFETY: MPI passes two separate arrays of `len` elements, of the type that is being reduced.
        let (from, into) = unsafe {
            let len = *len as usize;
            (slice::from_raw_parts(from.cast::<T>(), len), slice::from_raw_parts_mut(into.cast::<T>(), len))
        };
        for (&a, b) in from.iter().zip(into) {
            *b = match KIND {
                SUM => (Wrapping(a) + Wrapping(*b)).0,
                MAX => a.max(*b),
                _ => a.min(*b),
            };
        }
    }
    const SUM: u8 = 0;
    const MAX: u8 = 1;
    const MIN: u8 = 2;
    let function = match kind {
        Reduction::Sum => fold::<T, SUM>,
        Reduction::Max => fold::<T, MAX>,
        Reduction::Min => fold::<T, MIN>,
    };
    // SAFETY: all three are associative and commutative, and none panics.
    unsafe { UnsafeUserOperation::commutative(function) }
}
