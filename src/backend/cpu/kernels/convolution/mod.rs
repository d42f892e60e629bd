//! Convolutions, as products of the kernel with the image's patches. Those are read where they lie, through two tables of offsets.

mod image;
mod slide;

use std::ops::Range;

use image::{Image, has_dense_batch};
use slide::{Point, Slide, combinations, dot, is_inside, meet_padding, positions, taps};

use super::matrix::{Address, Indirect, Left, Matrix, Scattered};
use super::multiply::{Runs, sum_of_products};
use super::panels;
use super::pool::{Pool, part, parts_for};
use super::vector::Available;
use crate::target::kernel::Convolution;

struct Job<'a> {
    conv: &'a Convolution,
    unit: Available,
    image: Address,
    kernel: Address,
    result: Address,
}

/// The rows of the product, or its depth. Each has an offset in the image, and one in the result or the kernel.
struct Offsets {
    image: Vec<isize>,
    own: Vec<isize>,
}

/// # Safety
/// `arrays` must be the image, the kernel and the result that the description was made for.
pub unsafe fn convolution(pool: &dyn Pool, conv: &Convolution, [image, kernel, result]: [Address; 3]) {
    let job = Job {
        conv,
        unit: Available::up_to(conv.unit),
        image: image.at(conv.image.offset),
        kernel: kernel.at(conv.kernel.offset),
        result,
    };
    let phases = [0, 1, 2].map(|axis| Slide::along(conv, axis));
    for slides in combinations(phases.each_ref().map(Vec::as_slice)) {
        // SAFETY: the caller's contract.
        unsafe {
            job.multiply_patches(pool, slides.clone());
            if meet_padding(&slides) {
                (0..conv.result.sizes[4] as isize).for_each(|output| job.leave_out_padding(&slides, output));
            }
        }
    }
}

impl Offsets {
    /// Of each of `points`, given the strides of the spatial axes.
    fn of_points(points: impl Iterator<Item = [Point; 3]>, image: &[isize], own: &[isize]) -> Offsets {
        let offsets =
            |point: [Point; 3]| (dot(point.map(|it| it.place), image), dot(point.map(|it| it.index), own));
        let (image, own) = points.map(offsets).unzip();
        Offsets { image, own }
    }

    fn of_axis(size: usize, image_stride: isize, own_stride: isize) -> Offsets {
        let [image, own] =
            [image_stride, own_stride].map(|stride| (0..size as isize).map(|it| it * stride).collect());
        Offsets { image, own }
    }

    fn len(&self) -> usize {
        self.own.len()
    }

    /// A `range` of the list that has each of `outer` with each of `inner`.
    fn nested([outer, inner]: &[Offsets; 2], range: Range<usize>) -> Offsets {
        let sums = |outer: &[isize], inner: &[isize]| {
            let mut sums = Vec::with_capacity(range.len());
            while sums.len() < range.len() {
                let next = range.start + sums.len();
                let start = outer[next / inner.len()];
                let rest = &inner[next % inner.len()..];
                sums.extend(rest.iter().take(range.end - next).map(|offset| start + offset));
            }
            sums
        };
        Offsets { image: sums(&outer.image, &inner.image), own: sums(&outer.own, &inner.own) }
    }
}

impl Job<'_> {
    /// For one phase. The patches have zeros for padding.
    unsafe fn multiply_patches(&self, pool: &dyn Pool, mut slides: [Slide; 3]) {
        let Convolution { image: grid, kernel, result, .. } = self.conv;
        let outputs = result.sizes[4];
        // SAFETY: the description fits the image.
        let image = unsafe { Image::padded(pool, self.image, grid, &mut slides) };
        let Image { start, strides, .. } = image;
        let mut rows = [
            Offsets::of_axis(grid.sizes[0], strides[0], result.strides[0]),
            Offsets::of_points(positions(&slides), &strides[1..], &result.strides[1..]),
        ];
        let mut depth = [
            Offsets::of_points(taps(&slides), &strides[1..], &kernel.strides),
            Offsets::of_axis(grid.sizes[4], strides[4], kernel.strides[3]),
        ];
        // What lies together goes innermost.
        if has_dense_batch(grid) {
            rows.reverse();
            depth.reverse();
        }
        let depth = Offsets::nested(&depth, 0..depth[0].len() * depth[1].len());

        let count = rows[0].len() * rows[1].len();
        let parts = parts_for(pool, (count * outputs).saturating_mul(depth.len()));
        pool.run(parts, &|task| {
            let (own_rows, own_outputs) = if count >= 2 * outputs {
                (part(count, parts, task), 0..outputs)
            } else {
                (0..count, part(outputs, parts, task))
            };
            if own_rows.is_empty() || own_outputs.is_empty() {
                return;
            }
            // SAFETY: the offsets lie inside their arrays, and tasks write to different elements.
            unsafe { self.multiply(start, &rows, &depth, [own_rows, own_outputs]) };
        });
    }

    /// Sets a part of the result. The rows' offsets are listed a block at a time, since all of them could take more memory than it does.
    unsafe fn multiply(
        &self,
        start: Address,
        rows: &[Offsets; 2],
        depth: &Offsets,
        [own_rows, outputs]: [Range<usize>; 2],
    ) {
        let Convolution { kernel, result, .. } = self.conv;
        let [mut packed, mut sums] = [Vec::new(), Vec::new()];
        let runs = Runs::of(depth.len());
        let block = own_rows.len().div_ceil(own_rows.len().div_ceil(panels::BLOCK[0]));
        let scattered = Scattered::new(self.kernel, &depth.own, outputs.clone(), kernel.strides[4]);
        // SAFETY: the caller's contract, and each stand-in has room for what it stands for.
        unsafe {
            let weights = scattered.in_place().unwrap_or_else(|| {
                let weights = scattered.stand_in(&mut packed);
                scattered.pair_with(weights, |own, other| other.write(own.read()));
                weights
            });
            for first in own_rows.clone().step_by(block) {
                let rows = Offsets::nested(rows, first..own_rows.end.min(first + block));
                let patches = Indirect { start, rows: rows.image.as_ptr(), columns: depth.image.as_ptr() };
                let target = Scattered::new(self.result, &rows.own, outputs.clone(), result.strides[4]);
                let in_place = target.in_place();
                let c = in_place.unwrap_or_else(|| target.stand_in(&mut sums));
                if depth.own.is_empty() {
                    target.pair_with(c, |own, _| own.write(0.0));
                    continue;
                }
                let sizes = |depth: usize| [rows.len(), outputs.len(), depth];
                sum_of_products(sizes(runs.len), c, 0..runs.count, &|run, c: Matrix, adds| {
                    let run = runs.get(run);
                    let a = patches.rest(0, run.start);
                    panels::multiply_indirect(
                        self.unit,
                        sizes(run.len()),
                        a,
                        [weights.at(run.start, 0), c],
                        adds,
                    );
                });
                if in_place.is_none() {
                    target.pair_with(c, |own, other| own.write(other.read()));
                }
            }
        }
    }

    /// A tap that is not finite makes NaN of the zeros that stand for padding. This adds up the NaNs of an output channel again,
    /// without them.
    unsafe fn leave_out_padding(&self, slides: &[Slide; 3], output: isize) {
        let Convolution { image, kernel, result, .. } = self.conv;
        let weights = self.kernel.at(output * kernel.strides[4]);
        let sums = self.result.at(output * result.strides[4]);
        let sum_at = |position: [Point; 3]| sums.at(dot(position.map(|it| it.index), &result.strides[1..]));
        let terms =
            || taps(slides).flat_map(|tap| (0..image.sizes[4] as isize).map(move |channel| (tap, channel)));
        // SAFETY: the points lie inside their arrays.
        unsafe {
            let weight = |(tap, channel): ([Point; 3], isize)| {
                *weights.at(dot(tap.map(|it| it.index), &kernel.strides) + channel * kernel.strides[3]).0
            };
            // Such a tap shows at every position.
            if (*sum_at(slides.each_ref().map(|it| it.positions[0])).0).is_finite()
                || terms().all(|it| weight(it).is_finite())
            {
                return;
            }
            for entry in 0..image.sizes[0] as isize {
                for position in positions(slides) {
                    let sum = sum_at(position).at(entry * result.strides[0]).0;
                    if !(*sum).is_nan() {
                        continue;
                    }
                    let product = |term @ (tap, channel): ([Point; 3], isize)| {
                        let index = [0, 1, 2].map(|axis| position[axis].place + tap[axis].place);
                        let offset = entry * image.strides[0]
                            + dot(index, &image.strides[1..])
                            + channel * image.strides[4];
                        is_inside(slides, index).then(|| *self.image.at(offset).0 * weight(term))
                    };
                    let add = |sum: f64, term: f32| Some(sum + f64::from(term)).filter(|sum| !sum.is_nan());
                    *sum = terms().filter_map(product).try_fold(0.0, add).map_or(f32::NAN, |sum| sum as f32);
                }
            }
        }
    }
}
