//! The image of a convolution, with its padding written out.

use super::super::matrix::Address;
use super::super::pool::{Pool, part, parts_for};
use super::slide::{Slide, combinations, dot, is_inside, meet_padding};
use crate::target::kernel::Grid;

/// Copying an element takes about as long as this many multiplications.
const WORK_PER_COPY: usize = 32;

pub struct Image {
    pub start: Address,
    pub strides: [isize; 5],
    _copy: Vec<f32>,
}

/// Whether the batch, and not the channels, lie together. In a kernel's gradient they swap their parts.
pub fn has_dense_batch(grid: &Grid) -> bool {
    let spacing = |axis: usize| (grid.sizes[axis] == 1, grid.strides[axis].abs());
    spacing(0) < spacing(4)
}

impl Image {
    /// Where it lies, unless the `slides` meet padding. They then count along a copy that has zeros there.
    ///
    /// # Safety
    /// `grid` must describe an array from `start` on.
    pub unsafe fn padded(pool: &dyn Pool, start: Address, grid: &Grid, slides: &mut [Slide; 3]) -> Image {
        if !meet_padding(slides) {
            return Image { start, strides: grid.strides, _copy: Vec::new() };
        }
        let places = slides.each_mut().map(Slide::unfold);
        let pixel = |index: [isize; 3]| is_inside(slides, index).then(|| dot(index, &grid.strides[1..]));
        let pixels = Vec::from_iter(combinations(places.each_ref().map(Vec::as_slice)).map(pixel));

        let [outer, inner] = if has_dense_batch(grid) { [4, 0] } else { [0, 4] };
        let len = grid.sizes[inner];
        let count = grid.sizes[outer] * pixels.len();
        let mut copy = Vec::with_capacity(count * len);
        let target = Address(copy.as_mut_ptr());
        let parts = parts_for(pool, WORK_PER_COPY.saturating_mul(count * len));
        pool.run(parts, &|task| {
            let own = part(count, parts, task);
            let mut pixel = own.start % pixels.len();
            let mut plane = start.at((own.start / pixels.len()) as isize * grid.strides[outer]);
            for number in own {
                let to = target.at((number * len) as isize);
                // SAFETY: the pixel is inside the image, and tasks write to different parts of the copy.
                unsafe {
                    match (pixels[pixel].map(|offset| plane.at(offset)), grid.strides[inner]) {
                        (None, _) => to.0.write_bytes(0, len),
                        (Some(from), 1) => to.0.copy_from_nonoverlapping(from.0, len),
                        (Some(from), stride) => {
                            (0..len as isize).for_each(|it| *to.at(it).0 = *from.at(it * stride).0)
                        }
                    }
                }
                pixel += 1;
                if pixel == pixels.len() {
                    pixel = 0;
                    plane = plane.at(grid.strides[outer]);
                }
            }
        });

        let mut strides = [0; 5];
        let mut stride = 1;
        for (axis, size) in [(inner, len), (3, places[2].len()), (2, places[1].len()), (1, places[0].len())] {
            strides[axis] = stride;
            stride *= size as isize;
        }
        strides[outer] = stride;
        Image { start: target, strides, _copy: copy }
    }
}
