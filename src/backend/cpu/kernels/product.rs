//! Dots, as matrix products inside loops.

use super::matrix::{Address, Matrix};
use super::multiply::{Runs, multiply, sum_of_products};
use super::pool::{Pool, part, parts_for};
use crate::target::kernel::{Axis, Product};

/// Reading an element takes about as long as this many multiplications, which is what a thin product waits for.
const WORK_PER_READ: usize = 16;

/// # Safety
/// `arrays` must be the operands and the result that the description was made for.
pub unsafe fn product(pool: &dyn Pool, product: &Product, loops: &[Axis], arrays: [Address; 3]) {
    let Product { offsets, rows, columns, depth } = *product;
    let is_summed = |axis: &&Axis| axis.strides[2] == 0;
    let (summed, kept) = (loops.iter().filter(is_summed), loops.iter().filter(|axis| !is_summed(axis)));
    let [sums, blocks] =
        [summed.clone().map(|it| it.size).product::<usize>(), kept.clone().map(|it| it.size).product()];
    let work = (rows.size * columns.size)
        .max(WORK_PER_READ * rows.size.max(columns.size))
        .saturating_mul(depth.size);
    let parts = parts_for(pool, work.saturating_mul(sums * blocks));
    // Whole blocks go to each thread if that comes out even enough. Otherwise each block is cut.
    let (tasks, cuts) = if blocks >= 4 * parts || blocks % parts == 0 {
        (if parts == 1 { 1 } else { blocks.min(4 * parts) }, 1)
    } else {
        (parts, parts)
    };
    // Every thread copies the whole of the operand that is not cut, which takes longer if it is transposed.
    let copying = |size: usize, stride: isize| if stride == 1 { size } else { 2 * size };
    let cuts_rows = copying(rows.size, depth.strides[0]) >= copying(columns.size, columns.strides[1]);
    let runs = Runs::of(depth.size);
    let task = |task: usize| {
        let (mut own_rows, mut own_columns, mut own_blocks) = (0..rows.size, 0..columns.size, 0..blocks);
        match cuts {
            1 => own_blocks = task * blocks / tasks..(task + 1) * blocks / tasks,
            _ if cuts_rows => own_rows = part(rows.size, cuts, task),
            _ => own_columns = part(columns.size, cuts, task),
        }
        for block in own_blocks {
            let corner = offset(kept.clone(), block, [offsets[0], offsets[1], 0]);
            let c = Matrix { start: arrays[2].at(corner[2]), strides: [rows.strides[2], columns.strides[2]] };
            let sizes = |depth: usize| [own_rows.len(), own_columns.len(), depth];
            let multiply_part = |part: usize, c: Matrix, adds: bool| {
                let [a, b, _] = offset(summed.clone(), part / runs.count, corner);
                let a = Matrix { start: arrays[0].at(a), strides: [rows.strides[0], depth.strides[0]] };
                let b = Matrix { start: arrays[1].at(b), strides: [depth.strides[1], columns.strides[1]] };
                let run = runs.get(part % runs.count);
                let parts = [a.at(own_rows.start, run.start), b.at(run.start, own_columns.start), c];
                // SAFETY: the description keeps every index inside its array.
                unsafe { multiply(sizes(run.len()), parts, adds) }
            };
            let c = c.at(own_rows.start, own_columns.start);
            // SAFETY: tasks write to different elements.
            unsafe { sum_of_products(sizes(runs.len), c, 0..sums * runs.count, &multiply_part) };
        }
    };
    pool.run(tasks, &task);
}

/// Adds to `offsets` those of the `index`th combination of positions on `axes`.
fn offset<'a>(axes: impl Iterator<Item = &'a Axis>, mut index: usize, mut offsets: [isize; 3]) -> [isize; 3] {
    for axis in axes {
        offsets =
            std::array::from_fn(|array| offsets[array] + (index % axis.size) as isize * axis.strides[array]);
        index /= axis.size;
    }
    offsets
}
