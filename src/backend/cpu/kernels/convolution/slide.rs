//! How a kernel slides along one spatial axis.

use crate::target::kernel::Convolution;

/// A position of the result, or a tap of the kernel.
#[derive(Clone, Copy)]
pub struct Point {
    pub index: isize,
    /// A position's and a tap's add up to the index in the image at which they meet.
    pub place: isize,
}

/// A dilated image is mostly zeros. Positions that are equal modulo the dilation, which is their phase, meet its elements with the
/// same taps. This has only those.
#[derive(Clone)]
pub struct Slide {
    pub positions: Vec<Point>,
    pub taps: Vec<Point>,
    /// Of the image.
    pub size: isize,
}

impl Slide {
    /// One for each phase.
    pub fn along(conv: &Convolution, axis: usize) -> Vec<Slide> {
        let dilation = conv.input_dilation[axis];
        let positions = conv.result.sizes[axis + 1] as isize;
        let start = |position: isize| position * conv.stride[axis] - conv.low[axis];
        let slide = |phase: isize| {
            let remainder = start(phase).rem_euclid(dilation);
            let position = |index| Point { index, place: start(index).div_euclid(dilation) };
            let tap = |index: isize| {
                let reach = remainder + index * conv.kernel_dilation[axis];
                (reach % dilation == 0).then_some(Point { index, place: reach / dilation })
            };
            Slide {
                positions: (phase..positions).step_by(dilation as usize).map(position).collect(),
                taps: (0..conv.kernel.sizes[axis] as isize).filter_map(tap).collect(),
                size: conv.image.sizes[axis + 1] as isize,
            }
        };
        (0..dilation.min(positions)).map(slide).collect()
    }

    /// The first place that it meets and the last. It must have a tap.
    fn ends(&self) -> [isize; 2] {
        let last = |points: &[Point]| points[points.len() - 1].place;
        [self.positions[0].place + self.taps[0].place, last(&self.positions) + last(&self.taps)]
    }

    /// Lists places, of the image or of its padding, and makes its own places count along that list. Where the window skips more than
    /// it meets, the list has only what each position meets with each tap.
    pub fn unfold(&mut self) -> Vec<isize> {
        let [first, last] = self.ends();
        if ((last - first) as usize) < self.positions.len() * self.taps.len() {
            self.positions.iter_mut().for_each(|position| position.place -= first);
            return (first..=last).collect();
        }
        let mut places = Vec::new();
        for position in &mut self.positions {
            let start = places.len() as isize;
            places.extend(self.taps.iter().map(|tap| position.place + tap.place));
            position.place = start;
        }
        (0..).zip(&mut self.taps).for_each(|(place, tap)| tap.place = place);
        places
    }
}

pub fn meet_padding(slides: &[Slide; 3]) -> bool {
    let passes_an_end = |slide: &Slide| slide.ends().iter().any(|end| !(0..slide.size).contains(end));
    slides.iter().all(|slide| !slide.taps.is_empty()) && slides.iter().any(passes_an_end)
}

pub fn dot(index: [isize; 3], strides: &[isize]) -> isize {
    index.iter().zip(strides).map(|(index, stride)| index * stride).sum()
}

/// Whether the index is of the image, and not of its padding.
pub fn is_inside(slides: &[Slide; 3], index: [isize; 3]) -> bool {
    (0..3).all(|axis| (0..slides[axis].size).contains(&index[axis]))
}

/// In row-major order.
pub fn combinations<T: Clone>([a, b, c]: [&[T]; 3]) -> impl Iterator<Item = [T; 3]> {
    a.iter().flat_map(move |i| b.iter().flat_map(move |j| c.iter().map(move |k| [i, j, k].map(T::clone))))
}

pub fn positions(slides: &[Slide; 3]) -> impl Iterator<Item = [Point; 3]> {
    combinations(slides.each_ref().map(|slide| &slide.positions[..]))
}

pub fn taps(slides: &[Slide; 3]) -> impl Iterator<Item = [Point; 3]> {
    combinations(slides.each_ref().map(|slide| &slide.taps[..]))
}
