//! Arrays that lie inside others: the corner of a padded array, or a row of a stack, or the corner of such a row.
//!
//! Where the host has the elements, it copies them. An accelerator runs a small program instead, so that nothing travels.
//! A row's number is data to that program. It is compiled for an exact size only when a step is too.

use std::any::Any;
use std::borrow::Cow;
use std::sync::Arc;

use indexmap::IndexMap;

use super::Runtime;
use super::buffer::{Buffer, Cropped};
use super::programs::Devices;
use crate::backend::{Argument, Storage};
use crate::ir::{Comparison, Graph, Id, Indexing, Op};
use crate::passes::segment::Segment;
use crate::passes::split::MAX_OPERANDS;
use crate::types::{DType, Literal, Number, Result, Type};

/// Where an array's elements are.
pub(super) struct View {
    /// Storage of the backend's own, or [`Staged`].
    pub holder: Buffer,
    /// The holder's.
    pub ty: Type,
    pub row: Option<usize>,
}

impl View {
    /// For any buffer but a row of a stack.
    pub fn of(buffer: &Buffer, ty: &Type) -> View {
        match Cropped::of(buffer) {
            Some(cropped) => View { holder: cropped.whole.clone(), ty: cropped.padded.clone(), row: None },
            None => View { holder: buffer.clone(), ty: ty.clone(), row: None },
        }
    }
}

impl Storage for Cropped {
    fn download(&self, ty: &Type) -> Result<Literal> {
        let mut exact = Literal::zeros(ty.clone())?;
        copy_corner(&self.whole.storage().host_bytes(&self.padded)?, &self.padded, &mut exact);
        Ok(exact)
    }

    fn wait(&self) -> Result<()> {
        self.whole.storage().wait()
    }

    fn is_borrowed(&self) -> bool {
        true
    }
}

/// An input that stays on the host until it has been stacked or padded there.
struct Staged(Arc<Literal>);

impl Storage for Staged {
    fn download(&self, _: &Type) -> Result<Literal> {
        Ok(Literal::clone(&self.0))
    }

    fn wait(&self) -> Result<()> {
        Ok(())
    }

    fn host_bytes(&self, _: &Type) -> Result<Cow<'_, [u8]>> {
        Ok(self.0.bytes().into())
    }

    fn is_borrowed(&self) -> bool {
        true
    }
}

pub(super) fn is_staged(buffer: &Buffer) -> bool {
    (buffer.storage() as &dyn Any).is::<Staged>()
}

impl Runtime {
    /// Only for an input that its plan [rearranges](super::Plan::rearranges).
    pub(crate) fn staged(&self, literal: Arc<Literal>, device: usize) -> Buffer {
        Buffer::new(Box::new(Staged(literal)), device, 0, &self.0.gauge)
    }

    /// Whether the host can read the buffer in place.
    pub(super) fn is_near(&self, buffer: &Buffer) -> bool {
        self.0.target.is_host || is_staged(buffer)
    }

    /// The corner of `whole` that has the type `exact`. Nothing is copied.
    pub(super) fn cropped(&self, whole: Buffer, padded: &Type, exact: &Type) -> Buffer {
        if padded == exact {
            return whole;
        }
        let device = whole.device();
        let cropped = Cropped { whole, padded: padded.clone(), exact: exact.clone() };
        Buffer::new(Box::new(cropped), device, 0, &self.0.gauge)
    }

    /// Waits for a copy that is about to replace its original, since a device may run out of memory while making it.
    pub(super) fn confirm(&self, copy: &Buffer) -> Result<()> {
        if self.0.target.is_host { Ok(()) } else { copy.storage().wait() }
    }

    /// Zero, or NaN for a test that no padding is read.
    fn filling(&self, dtype: DType) -> u64 {
        if self.0.config.pads_with_nan { dtype.encode(Number::Float(f64::NAN)) } else { 0 }
    }

    /// Uploads the elements of a `ty`, cropped or padded to `wanted`.
    pub(super) fn upload_resized(
        &self,
        bytes: &[u8],
        ty: &Type,
        wanted: &Type,
        device: usize,
    ) -> Result<Buffer> {
        let mut resized = match self.filling(wanted.dtype) {
            0 => Literal::zeros(wanted.clone())?,
            bits => Literal::from_bits(wanted.clone(), std::iter::repeat(bits))?,
        };
        copy_corner(bytes, ty, &mut resized);
        self.upload(&resized, device)
    }

    /// A copy of the view, cropped or padded to `wanted` by its device.
    pub(super) fn resize_on_device(&self, view: View, wanted: &Type) -> Result<Buffer> {
        let device = view.holder.device();
        let mut graph = Graph::default();
        let mut array = graph.push_input(view.ty.clone());
        let mut inputs = vec![view.holder];
        if let Some(row) = view.row {
            inputs.push(self.upload(&Literal::from_slice(&[row as i64], &[]), device)?);
            let start = graph.push_input(Type::scalar(DType::I64));
            let slice = graph.push(Op::DynamicSlice { axis: 0, len: 1 }, &[array, start]);
            array = graph.push(Op::Reshape(view.ty.row().shape), &[slice]);
        }
        graph.outputs = vec![self.resize(&mut graph, array, wanted)];
        self.launch(Segment { graph, ..Segment::default() }, &inputs, device)
    }

    /// A `wanted` that has each view in the row with its number. Its other rows are those of `base`, if there is one, which is
    /// overwritten. All the rows of one stack take one launch.
    pub(super) fn stack_on_device(
        &self,
        base: Option<Buffer>,
        views: Vec<(usize, View)>,
        wanted: &Type,
        device: usize,
    ) -> Result<Buffer> {
        let mut groups: IndexMap<_, Vec<_>> = IndexMap::new();
        for (place, view) in views {
            let stack = view.row.map(|_| view.holder.address());
            groups.entry((stack, view.ty.clone())).or_default().push((place, view));
        }
        let mut whole = base.map_or_else(|| self.blank(wanted, device), Ok)?;
        // The stack and the numbers of its rows are parameters too.
        let joined = MAX_OPERANDS.min(wanted.shape[0]).min(self.0.target.parameter_limit - 2);
        for ((stack, ty), group) in groups {
            if stack.is_some() {
                let picks = group.iter().filter_map(|(place, view)| Some((*place, view.row?)));
                whole = self.overlay(whole, wanted, vec![group[0].1.holder.clone()], &ty, picks)?;
                continue;
            }
            for chunk in group.chunks(joined) {
                // A short chunk repeats its arrays, so that it needs no program of its own.
                let arrays = chunk.iter().map(|(_, view)| view.holder.clone()).cycle().take(joined);
                let picks = chunk.iter().enumerate().map(|(row, (place, _))| (*place, row));
                whole = self.overlay(whole, wanted, arrays.collect(), &ty, picks)?;
            }
        }
        Ok(whole)
    }

    fn blank(&self, ty: &Type, device: usize) -> Result<Buffer> {
        let mut graph = Graph::default();
        graph.outputs = vec![graph.push(Op::Constant(self.filling(ty.dtype), ty.clone()), &[])];
        self.launch(Segment { graph, ..Segment::default() }, &[], device)
    }

    /// Overwrites rows of `whole`. `sources` are one stack, or else single rows, and each pick is a row of `whole` with the
    /// number of the row to put there.
    fn overlay(
        &self,
        whole: Buffer,
        ty: &Type,
        sources: Vec<Buffer>,
        source_type: &Type,
        picks: impl Iterator<Item = (usize, usize)>,
    ) -> Result<Buffer> {
        const KEEP: i64 = -1;
        let mut numbers = vec![KEEP; ty.shape[0]];
        for (place, row) in picks {
            numbers[place] = row as i64;
        }
        let numbers = Literal::from_slice(&numbers, &ty.shape[..1]);

        let mut graph = Graph::default();
        let old = graph.push_input(ty.clone());
        let rows = graph.push_input(numbers.ty().clone());
        let mut parts = Vec::from_iter(sources.iter().map(|_| graph.push_input(source_type.clone())));
        if source_type.rank() < ty.rank() {
            for part in &mut parts {
                *part = graph.push(Op::Reshape(source_type.stacked(1).shape), &[*part]);
            }
        }
        let table = graph.push(Op::Concat(0), &parts);
        let picked = graph.push(Op::Gather(Indexing { axis: 0, batch: 0 }), &[table, rows]);
        let new = self.resize(&mut graph, picked, ty);
        let keep = graph.push(Op::Constant(KEEP as u64, numbers.ty().clone()), &[]);
        let is_kept = graph.push(Op::Compare(Comparison::Eq), &[rows, keep]);
        let is_kept = graph.push(Op::Broadcast { axes: [0].into(), shape: ty.shape.clone() }, &[is_kept]);
        graph.outputs = vec![graph.push(Op::Select, &[is_kept, old, new])];

        let device = whole.device();
        let mut inputs = vec![whole, self.upload(&numbers, device)?];
        inputs.extend(sources);
        self.launch(Segment { graph, donations: vec![(0, 0)] }, &inputs, device)
    }

    /// Slices or pads the end of each axis.
    fn resize(&self, graph: &mut Graph, mut array: Id, wanted: &Type) -> Id {
        for (axis, &len) in wanted.shape.iter().enumerate() {
            array = match len.checked_sub(graph[array].ty.shape[axis]) {
                None => graph.push(Op::Slice { axis, start: 0, len, stride: 1 }, &[array]),
                Some(0) => array,
                Some(high) => {
                    let filling = Op::Constant(self.filling(wanted.dtype), Type::scalar(wanted.dtype));
                    let filling = graph.push(filling, &[]);
                    graph.push(Op::Pad { axis, low: 0, high, interior: 0 }, &[array, filling])
                }
            };
        }
        array
    }

    /// Gives the segment's one output. An input that it may overwrite must have no other handle.
    fn launch(&self, segment: Segment, inputs: &[Buffer], device: usize) -> Result<Buffer> {
        let (program, _) = self.0.program_for(&segment, Devices::AnyOne)?;
        let output = &program.outputs[0];
        let arguments = inputs.iter().enumerate().map(|(number, input)| Argument {
            storage: input.storage(),
            expendable: output.overwrites == Some(number) && input.storage().can_be_donated(),
        });
        let storage = program.executable.run(&[device], &Vec::from_iter(arguments))?.outputs.remove(0);
        Ok(Buffer::new(storage, device, output.ty.bytes(), &self.0.gauge))
    }
}

/// Copies each element whose index both arrays have.
fn copy_corner(source: &[u8], ty: &Type, target: &mut Literal) {
    let shapes = [ty.shape.clone(), target.ty().shape.clone()];
    let common = Vec::from_iter(shapes[0].iter().zip(&shapes[1]).map(|(a, b)| *a.min(b)));
    // From this axis on, the elements lie together in both.
    let last = (0..common.len()).rfind(|&axis| shapes[0][axis] != shapes[1][axis]).unwrap_or(0);
    let bytes = |sizes: &[usize]| sizes.iter().product::<usize>() * ty.dtype.size();
    let runs = if common.contains(&0) { 0 } else { common[..last].iter().product() };
    for run in 0..runs {
        let [from, to] = shapes.each_ref().map(|shape| {
            let place = |(rest, offset): (usize, usize), axis: usize| {
                (rest / common[axis], offset + rest % common[axis] * bytes(&shape[axis + 1..]))
            };
            (0..last).rev().fold((run, 0), place).1
        });
        let len = bytes(&common[last..]);
        target.bytes_mut()[to..][..len].copy_from_slice(&source[from..][..len]);
    }
}
