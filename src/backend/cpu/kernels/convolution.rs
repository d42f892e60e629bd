//! Convolutions, as products with patches of the image that are gathered a tile at a time.

use std::cell::RefCell;
use std::ops::Range;

use super::matrix::{Address, Matrix, Scattered};
use super::multiply::{Runs, sum_of_products};
use super::pool::{Pool, part, parts_for};
use crate::target::kernel::Convolution;

/// Enough rows to repay the product's own packing of the other operand.
const TILE_ROWS: usize = 256;
/// A tile has fewer rows than that if it would hold more elements than this.
const MAX_TILE_ELEMENTS: usize = 1 << 21;

thread_local! {
    pub(super) static TILE: RefCell<Vec<f32>> = const { RefCell::new(Vec::new()) };
}

/// A position of the result or a tap of the kernel. The two together pick an element of the dilated image.
#[derive(Clone, Copy)]
struct Point {
    coordinates: [isize; 3],
    /// In the image, for the batch or channel that goes with the point.
    image_offset: isize,
    /// In the result or the kernel.
    own_offset: isize,
}

/// All the columns of a row, as few stretches of the image. It serves the rows that meet no padding.
struct Patch {
    /// The offset from the row's own, and the length.
    stretches: Vec<(isize, usize)>,
    /// The least and the greatest coordinate on each axis.
    bounds: [[isize; 2]; 3],
}

impl Patch {
    fn of(columns: &[Point], run: usize, strides: &[isize]) -> Patch {
        let mut patch = Patch { stretches: Vec::new(), bounds: [[0; 2]; 3] };
        for column in columns {
            let offset = column.image_offset + dot(column.coordinates, strides);
            match patch.stretches.last_mut() {
                Some((start, len)) if *start + *len as isize == offset => *len += run,
                _ => patch.stretches.push((offset, run)),
            }
            for ([least, greatest], coordinate) in patch.bounds.iter_mut().zip(column.coordinates) {
                (*least, *greatest) = (coordinate.min(*least), coordinate.max(*greatest));
            }
        }
        patch
    }

    fn fits(&self, row: &Point, sizes: &[usize]) -> bool {
        let is_inside = |axis: usize, bound: isize| ((row.coordinates[axis] + bound) as usize) < sizes[axis];
        (0..3).all(|axis| self.bounds[axis].iter().all(|&bound| is_inside(axis, bound)))
    }

    /// # Safety
    /// Each stretch from `origin` must be readable.
    unsafe fn copy(&self, origin: Address, mut slots: &mut [f32]) {
        for &(offset, len) in &self.stretches {
            let slot = slots.split_off_mut(..len).expect("the stretches fill a row");
            // SAFETY: the caller's contract.
            slot.copy_from_slice(unsafe { std::slice::from_raw_parts(origin.at(offset).0, len) });
        }
    }
}

struct Job<'a> {
    conv: &'a Convolution,
    image: Address,
    kernel: Address,
    result: Address,
}

/// # Safety
/// `arrays` must be the image, the kernel and the result that the description was made for.
pub unsafe fn convolution(pool: &dyn Pool, conv: &Convolution, [image, kernel, result]: [Address; 3]) {
    let job = Job { conv, image: image.at(conv.image.offset), kernel: kernel.at(conv.kernel.offset), result };
    // SAFETY: the caller's contract.
    unsafe {
        multiply_patches(pool, &job);
        (0..conv.result.sizes[4] as isize).for_each(|output| job.leave_out_padding(output));
    }
}

/// The patches have zeros for padding.
unsafe fn multiply_patches(pool: &dyn Pool, job: &Job) {
    let conv = job.conv;
    let ([batch, .., channels], outputs) = (conv.image.sizes, conv.result.sizes[4]);
    let results: usize = conv.result.sizes.iter().product();
    let parts = parts_for(pool, results.saturating_mul(conv.kernel.sizes[..4].iter().product()));
    let spacing = |axis: usize| (conv.image.sizes[axis] == 1, conv.image.strides[axis].abs());
    // In a kernel's gradient, the axis that is dense in memory plays the part of the batch.
    if spacing(0) < spacing(4) {
        let (positions, taps) = (job.positions(0..1, [0; 3], [1; 3]), job.taps(0..channels, |_, _| true));
        pool.run(parts, &|task| {
            let (batch, outputs) = if batch >= 16 * parts {
                (part(batch, parts, task), 0..outputs)
            } else {
                (0..batch, part(outputs, parts, task))
            };
            // SAFETY: the caller's contract, and tasks write to different elements.
            unsafe { job.along_batch(&positions, &taps, batch, outputs) };
        });
        return;
    }
    // A dilated image is mostly zeros. Positions that are equal modulo the dilation meet its elements with the same taps.
    for phase in job.phases() {
        let positions = job.positions(0..batch, phase, conv.input_dilation);
        let taps = job.taps(0..1, |axis, tap| {
            (phase[axis] * conv.stride[axis] + tap * conv.kernel_dilation[axis] - conv.low[axis])
                % conv.input_dilation[axis]
                == 0
        });
        pool.run(parts, &|task| {
            let (rows, outputs) = if positions.len() >= 2 * outputs {
                (part(positions.len(), parts, task), 0..outputs)
            } else {
                (0..positions.len(), part(outputs, parts, task))
            };
            // SAFETY: as above.
            unsafe { job.along_channels(&positions[rows], &taps, outputs) };
        });
    }
}

fn indices([a, b, c]: [usize; 3]) -> impl Iterator<Item = [isize; 3]> {
    (0..a as isize)
        .flat_map(move |i| (0..b as isize).flat_map(move |j| (0..c as isize).map(move |k| [i, j, k])))
}

fn dot(index: [isize; 3], strides: &[isize]) -> isize {
    index.iter().zip(strides).map(|(index, stride)| index * stride).sum()
}

/// The offset of each of `run`, `stride` apart, from each point.
fn spread(points: &[Point], run: Range<usize>, stride: isize) -> Vec<isize> {
    points
        .iter()
        .flat_map(|point| run.clone().map(move |index| point.own_offset + index as isize * stride))
        .collect()
}

fn tile_rows(width: usize) -> usize {
    (MAX_TILE_ELEMENTS / width.max(1)).clamp(1, TILE_ROWS)
}

impl Job<'_> {
    /// The first position of each class that is equal modulo the image's dilation.
    fn phases(&self) -> impl Iterator<Item = [isize; 3]> {
        let Convolution { result, input_dilation, .. } = self.conv;
        indices([0, 1, 2].map(|axis| (input_dilation[axis] as usize).min(result.sizes[axis + 1])))
    }

    /// The offset in the image that two points pick, unless they pick padding.
    #[inline(always)]
    fn locate(&self, row: &Point, column: &Point) -> Option<isize> {
        let Convolution { image, input_dilation, .. } = self.conv;
        let is_dilated = *input_dilation != [1; 3];
        let mut offset = row.image_offset + column.image_offset;
        for (axis, dilation) in input_dilation.iter().enumerate() {
            let mut index = row.coordinates[axis] + column.coordinates[axis];
            if is_dilated {
                index = (index % dilation == 0).then(|| index / dilation)?;
            }
            offset += ((index as usize) < image.sizes[axis + 1]).then(|| index * image.strides[axis + 1])?;
        }
        Some(offset)
    }

    /// A tap that is not finite makes NaN of the zeros that stand for padding. This adds up the NaNs of an output channel again,
    /// without them.
    unsafe fn leave_out_padding(&self, output: isize) {
        let Convolution { image, kernel, result, .. } = self.conv;
        let weights = self.kernel.at(output * kernel.strides[4]);
        let sums = self.result.at(output * result.strides[4]);
        // SAFETY: the points lie inside their arrays.
        unsafe {
            // Such a tap shows at every position of its phase.
            if self.phases().all(|phase| (*sums.at(dot(phase, &result.strides[1..])).0).is_finite()) {
                return;
            }
            let taps = self.taps(0..image.sizes[4], |_, _| true);
            if taps.iter().all(|tap| (*weights.at(tap.own_offset).0).is_finite()) {
                return;
            }
            for position in self.positions(0..image.sizes[0], [0; 3], [1; 3]) {
                let sum = sums.at(position.own_offset).0;
                if !(*sum).is_nan() {
                    continue;
                }
                let term = |tap: &Point| {
                    Some(*self.image.at(self.locate(&position, tap)?).0 * *weights.at(tap.own_offset).0)
                };
                let add = |sum: f64, term: f32| Some(sum + f64::from(term)).filter(|sum| !sum.is_nan());
                *sum = taps.iter().filter_map(term).try_fold(0.0, add).map_or(f32::NAN, |sum| sum as f32);
            }
        }
    }

    /// Those `step` apart on each axis, from `first`.
    fn positions(&self, batch: Range<usize>, first: [isize; 3], step: [isize; 3]) -> Vec<Point> {
        let Convolution { image, result, stride, low, .. } = self.conv;
        let count =
            |axis: usize| (result.sizes[axis + 1] - first[axis] as usize).div_ceil(step[axis] as usize);
        let kept: Vec<_> = indices([0, 1, 2].map(count))
            .map(|index| [0, 1, 2].map(|axis| first[axis] + index[axis] * step[axis]))
            .collect();
        let point = |entry: isize, index: [isize; 3]| Point {
            coordinates: [0, 1, 2].map(|axis| index[axis] * stride[axis] - low[axis]),
            image_offset: entry * image.strides[0],
            own_offset: entry * result.strides[0] + dot(index, &result.strides[1..]),
        };
        batch.flat_map(|entry| kept.iter().map(move |&index| point(entry as isize, index))).collect()
    }

    fn taps(&self, channels: Range<usize>, keep: impl Fn(usize, isize) -> bool) -> Vec<Point> {
        let Convolution { image, kernel, kernel_dilation, .. } = self.conv;
        let kept: Vec<_> = indices([0, 1, 2].map(|axis| kernel.sizes[axis]))
            .filter(|index| (0..3).all(|axis| keep(axis, index[axis])))
            .collect();
        let point = |channel: isize, index: [isize; 3]| Point {
            coordinates: [0, 1, 2].map(|axis| index[axis] * kernel_dilation[axis]),
            image_offset: channel * image.strides[4],
            own_offset: channel * kernel.strides[3] + dot(index, &kernel.strides),
        };
        channels.flat_map(|channel| kept.iter().map(move |&index| point(channel as isize, index))).collect()
    }

    /// Each row of the tile is a position, and holds the channels under each tap.
    unsafe fn along_channels(&self, positions: &[Point], taps: &[Point], outputs: Range<usize>) {
        let (Convolution { image, kernel, result, .. }, mut buffers) = (self.conv, [Vec::new(), Vec::new()]);
        if positions.is_empty() || outputs.is_empty() {
            return;
        }
        let depth = spread(taps, 0..image.sizes[4], kernel.strides[3]);
        let runs = Runs::of(depth.len());
        // SAFETY: the points lie inside their arrays.
        unsafe {
            let weights = self.weights(&depth, outputs.clone(), &mut buffers[0]);
            for tile in positions.chunks(tile_rows(depth.len())) {
                let patches = self.gather(tile, taps, 0..image.sizes[4], image.strides[4]);
                let rows = spread(tile, 0..1, result.strides[0]);
                self.write(&rows, outputs.clone(), &mut buffers[1], |target| {
                    let mut operands = |run| runs.operands([patches, weights], run);
                    sum_of_products(
                        [tile.len(), outputs.len(), runs.len],
                        target,
                        0..runs.count,
                        &mut operands,
                    );
                });
            }
        }
    }

    /// Each row of the tile is a tap of one channel, and holds the batch under each position.
    unsafe fn along_batch(
        &self,
        positions: &[Point],
        taps: &[Point],
        batch: Range<usize>,
        outputs: Range<usize>,
    ) {
        let (Convolution { image, result, .. }, [mut packed, mut sums]) =
            (self.conv, [Vec::new(), Vec::new()]);
        if batch.is_empty() || outputs.is_empty() {
            return;
        }
        let rows = spread(positions, batch.clone(), result.strides[0]);
        let len = tile_rows(rows.len());
        // SAFETY: the points lie inside their arrays.
        unsafe {
            self.write(&rows, outputs.clone(), &mut sums, |target| {
                let mut operands = |number: usize| {
                    let tile = &taps[number * len..taps.len().min((number + 1) * len)];
                    let patches = self.gather(tile, positions, batch.clone(), image.strides[0]).transposed();
                    let weights = self.weights(&spread(tile, 0..1, 0), outputs.clone(), &mut packed);
                    ([patches, weights], tile.len())
                };
                let tiles = 0..taps.len().div_ceil(len);
                sum_of_products([rows.len(), outputs.len(), len], target, tiles, &mut operands);
            });
        }
    }

    /// The kernel's elements at `rows`, for each of `outputs`.
    unsafe fn weights(&self, rows: &[isize], outputs: Range<usize>, buffer: &mut Vec<f32>) -> Matrix {
        let weights = Scattered::new(self.kernel, rows, outputs, self.conv.kernel.strides[4]);
        weights.in_place().unwrap_or_else(|| {
            let packed = weights.stand_in(buffer);
            // SAFETY: the caller's rows lie in the kernel, and the stand-in has room for them.
            weights.pair_with(packed, |own, other| unsafe { other.write(own.read()) });
            packed
        })
    }

    /// Has `fill` set the result's elements at `rows`, for each of `outputs`.
    unsafe fn write(
        &self,
        rows: &[isize],
        outputs: Range<usize>,
        buffer: &mut Vec<f32>,
        fill: impl FnOnce(Matrix),
    ) {
        let target = Scattered::new(self.result, rows, outputs, self.conv.result.strides[4]);
        if let Some(matrix) = target.in_place() {
            return fill(matrix);
        }
        let dense = target.stand_in(buffer);
        fill(dense);
        // SAFETY: the caller's rows lie in the result, and `fill` has set every element of the stand-in.
        target.pair_with(dense, |own, other| unsafe { own.write(other.read()) });
    }

    /// For each row and each column, the elements `run`, `stride` apart, at the place that the two points pick. The
    /// matrix lasts until this thread's next call.
    unsafe fn gather(&self, rows: &[Point], columns: &[Point], run: Range<usize>, stride: isize) -> Matrix {
        let (Convolution { image, input_dilation, .. }, width) = (self.conv, columns.len() * run.len());
        let is_dilated = *input_dilation != [1; 3];
        let locate =
            |row, column| Some(self.image.at(self.locate(row, column)? + run.start as isize * stride));
        let inside = (stride == 1 && !is_dilated).then(|| Patch::of(columns, run.len(), &image.strides[1..]));
        TILE.with_borrow_mut(|tile| {
            tile.resize(tile.len().max(rows.len() * width), 0.0);
            for (row, slots) in rows.iter().zip(tile.chunks_exact_mut(width.max(1))) {
                if let Some(patch) = inside.as_ref().filter(|patch| patch.fits(row, &image.sizes[1..])) {
                    let offset =
                        row.image_offset + dot(row.coordinates, &image.strides[1..]) + run.start as isize;
                    // SAFETY: each of the row's places is inside the image, and the caller's run lies along one of its axes.
                    unsafe { patch.copy(self.image.at(offset), slots) };
                    continue;
                }
                for (column, slot) in columns.iter().zip(slots.chunks_exact_mut(run.len())) {
                    let Some(start) = locate(row, column) else {
                        slot.fill(0.0);
                        continue;
                    };
                    // SAFETY: the place is inside the image, and the caller's run lies along one of its axes.
                    unsafe {
                        match stride {
                            1 => slot.copy_from_slice(std::slice::from_raw_parts(start.0, slot.len())),
                            _ => (0..).zip(slot).for_each(|(index, it)| *it = *start.at(index * stride).0),
                        }
                    }
                }
            }
            Matrix { start: Address(tile.as_mut_ptr()), strides: [width as isize, 1] }
        })
    }
}
