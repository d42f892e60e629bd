//! Reading between the elements of signals, images and volumes.

use super::arguments::{IntList, per_axis};
use super::{Autocast, Ints, Keep, Padding, Tensor, lit, require};
use crate::trace;
use crate::types::{Axes, DType};

const CUBIC_TAPS: f64 = 4.0;

/// How to read between elements, along each spatial axis.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Interpolation {
    /// One element. To resize, it is the one at the corner of the new pixel, as in PyTorch's `nearest`.
    Nearest,
    /// The one at its centre.
    NearestExact,
    /// PyTorch's `linear`, `bilinear` and `trilinear`.
    Linear,
    /// PyTorch's `bicubic`.
    Cubic,
}

#[derive(Clone, Debug, PartialEq)]
enum Goal {
    Sizes(IntList),
    Factors(Vec<f64>),
}

/// What [`Tensor::interpolate`] does. The mode is [`Interpolation::Nearest`] by default.
#[derive(Clone, Debug, PartialEq)]
pub struct ResizeOptions {
    goal: Goal,
    mode: Interpolation,
    align_corners: bool,
    antialias: bool,
}

impl ResizeOptions {
    /// To one size for all spatial axes, or one for each.
    pub fn size(sizes: impl Ints) -> ResizeOptions {
        ResizeOptions { goal: Goal::Sizes(sizes.list()), ..ResizeOptions::scale(1.0) }
    }

    /// To this multiple of each size, rounded down.
    pub fn scale(factor: f64) -> ResizeOptions {
        ResizeOptions::scales(&[factor])
    }

    /// As [`scale`](ResizeOptions::scale), with a factor for each spatial axis.
    pub fn scales(factors: &[f64]) -> ResizeOptions {
        ResizeOptions {
            goal: Goal::Factors(factors.into()),
            mode: Interpolation::Nearest,
            align_corners: false,
            antialias: false,
        }
    }

    /// How to read between elements.
    pub fn mode(self, mode: Interpolation) -> ResizeOptions {
        ResizeOptions { mode, ..self }
    }

    /// Lines up the centres of the corner pixels, and not their outer edges. Only for the linear and cubic modes.
    pub fn align_corners(self, align_corners: bool) -> ResizeOptions {
        ResizeOptions { align_corners, ..self }
    }

    /// Makes shrinking average over all that it covers, as Pillow does. Only for the linear and cubic modes.
    pub fn antialias(self, antialias: bool) -> ResizeOptions {
        ResizeOptions { antialias, ..self }
    }

    /// Each axis's new size, and how far apart its elements lie among the old ones.
    #[track_caller]
    fn plan(&self, old: &[usize]) -> Vec<(usize, f64)> {
        match &self.goal {
            Goal::Sizes(sizes) => {
                let new = per_axis("interpolate", "the size", sizes, old.len(), 1);
                old.iter().zip(new).map(|(&old, new)| (new, old as f64 / new as f64)).collect()
            }
            Goal::Factors(factors) => {
                let fits = [1, old.len()].contains(&factors.len());
                assert!(fits, "interpolate: needs 1 or {} factors, got {factors:?}", old.len());
                let scaled =
                    old.iter().zip(factors.iter().cycle()).map(|(&old, factor)| (old as f64 * factor) as i64);
                let new =
                    per_axis("interpolate", "the scaled size", &IntList::from_iter(scaled), old.len(), 1);
                new.into_iter()
                    .zip(factors.iter().cycle())
                    .map(|(new, factor)| (new, factor.recip()))
                    .collect()
            }
        }
    }
}

/// What [`Tensor::grid_sample`] does.
#[derive(Clone, Debug, PartialEq)]
pub struct GridOptions {
    mode: Interpolation,
    padding: Padding,
    align_corners: bool,
}

impl Default for GridOptions {
    fn default() -> GridOptions {
        GridOptions { mode: Interpolation::Linear, padding: Padding::Constant(0.0), align_corners: false }
    }
}

impl GridOptions {
    /// Linear, with zeros outside, and with -1 and 1 at the outer edges of the corner pixels.
    pub fn new() -> GridOptions {
        GridOptions::default()
    }

    /// How to read between elements. Both nearest modes round.
    pub fn mode(self, mode: Interpolation) -> GridOptions {
        GridOptions { mode, ..self }
    }

    /// What lies outside: PyTorch's `border` is `Replicate`, and its `reflection` is `Reflect`. It cannot be `Circular`.
    pub fn padding(self, padding: Padding) -> GridOptions {
        GridOptions { padding, ..self }
    }

    /// Puts -1 and 1 at the centres of the corner pixels.
    pub fn align_corners(self, align_corners: bool) -> GridOptions {
        GridOptions { align_corners, ..self }
    }

    /// The positions that a coordinate from -1 to 1 reads on an axis of `size`, each with its weight.
    fn taps(&self, coordinate: &Tensor, size: usize) -> Vec<[Tensor; 2]> {
        let (last, margin) = (size as f64 - 1.0, if self.align_corners { 0.0 } else { 0.5 });
        let span = last + 2.0 * margin;
        let position = (coordinate + lit(1)) * lit(span / 2.0) - lit(margin);
        // An infinite position has no fraction to give weights. Every tap is outside well before that.
        let position = match self.padding {
            Padding::Reflect => position,
            _ => position.clamp(lit(-CUBIC_TAPS), lit(last + CUBIC_TAPS)),
        };
        let clipped = |x: &Tensor| x.le(lit(0)).if_else(lit(0), x.ge(lit(last)).if_else(lit(last), x));
        let inside = |x: &Tensor| match self.padding {
            Padding::Reflect if span > 0.0 => {
                let around = (x + lit(margin)).abs() % lit(2.0 * span);
                clipped(&(around.lt(lit(span)).if_else(&around, -&around + lit(2.0 * span)) - lit(margin)))
            }
            Padding::Reflect | Padding::Replicate => clipped(x),
            _ => x.clone(),
        };
        match self.mode {
            Interpolation::Linear => taps(self.mode, &inside(&position)),
            Interpolation::Cubic => {
                taps(self.mode, &position).into_iter().map(|[at, weight]| [inside(&at), weight]).collect()
            }
            _ => {
                // The weight is 1, unless the coordinate is NaN.
                let nearest = inside(&position).round();
                vec![[nearest.clone(), nearest.abs().sign().maximum(lit(1))]]
            }
        }
    }
}

/// The whole positions around `position`, each with its linear or cubic weight.
fn taps(mode: Interpolation, position: &Tensor) -> Vec<[Tensor; 2]> {
    /// The slope of the cubic at a distance of 1.
    const SLOPE: f64 = -0.75;
    let below = position.detach().floor();
    let after = position - &below;
    let before = -&after + lit(1);
    let near = |x: &Tensor| (x * lit(SLOPE + 2.0) - lit(SLOPE + 3.0)) * x.square() + lit(1);
    let far = |x: &Tensor, rest: &Tensor| x * rest.square() * lit(SLOPE);
    let (first, weights) = match mode {
        Interpolation::Cubic => {
            (-1, vec![far(&after, &before), near(&after), near(&before), far(&before, &after)])
        }
        _ => (0, vec![before, after]),
    };
    (first..).zip(weights).map(|(offset, weight)| [&below + lit(offset), weight]).collect()
}

/// An element whose weight is 0 is not read, so gives 0 even if it is not finite.
fn weighted(values: &Tensor, weights: &Tensor) -> Tensor {
    weights.eq(lit(0)).if_else(lit(0), values * weights)
}

/// Resizes the last axis to `new` elements that lie `spacing` apart, with a filter that widens to match.
fn antialiased(x: &Tensor, mode: Interpolation, new: usize, spacing: f64) -> Tensor {
    /// The slope of Pillow's cubic at a distance of 1.
    const SLOPE: f64 = -0.5;
    let width = spacing.max(1.0);
    let radius = width * if mode == Interpolation::Cubic { 2.0 } else { 1.0 };
    let shape = [new, 2 * radius.ceil() as usize + 1];
    let centres = (Tensor::iota(0, &shape).cast(x.dtype()) + lit(0.5)) * lit(spacing);
    let positions = (&centres - lit(radius - 0.5)).floor() + Tensor::iota(1, &shape);
    let distance = (&positions + lit(0.5) - centres).abs() / lit(width);
    let weights = if mode == Interpolation::Cubic {
        let near = (&distance * lit(SLOPE + 2.0) - lit(SLOPE + 3.0)) * distance.square() + lit(1);
        let far = (&distance - lit(1)) * (distance.minimum(lit(2)) - lit(2)).square() * lit(SLOPE);
        distance.lt(lit(1)).if_else(near, far)
    } else {
        (-distance + lit(1)).maximum(lit(0))
    };
    let positions = positions.cast(DType::I64);
    let weights = positions.is_below(x.size(-1)).if_else(weights, lit(0));
    weighted(&x.gathered(x.rank() - 1, 0, &positions), &(&weights / weights.sum(Keep(-1)))).sum(-1)
}

/// Resampling, of `[batch, channels, spatial..]`.
impl Tensor {
    /// Resizes the spatial axes. Without [`antialias`](ResizeOptions::antialias), shrinking does not average over what it skips.
    #[track_caller]
    pub fn interpolate(&self, options: &ResizeOptions) -> Tensor {
        if let Some([x]) = Autocast::F32.cast([self]) {
            return x.interpolate(options);
        }
        let fits = self.rank() >= 3 && !self.shape()[2..].contains(&0);
        require!(fits, [self], "interpolate: needs [batch, channels, spatial..], with no empty spatial axis");
        let is_nearest = matches!(options.mode, Interpolation::Nearest | Interpolation::NearestExact);
        assert!(
            !(is_nearest && options.align_corners),
            "interpolate: only linear and cubic modes align corners"
        );
        assert!(!(is_nearest && options.antialias), "interpolate: only linear and cubic modes antialias");
        require!(
            is_nearest || self.dtype().is_float(),
            [self],
            "interpolate: this mode needs a float tensor"
        );
        let (plan, _site) = (options.plan(&self.shape()[2..]), trace::attribute_to_caller());
        let mut x = if is_nearest { self.clone() } else { self.widened() };
        // The last axis, whose elements are gathered one by one, goes first. The others then copy whole runs.
        for (axis, (new, spacing)) in (2..self.rank()).zip(plan).rev() {
            let old = x.shape()[axis];
            let positions =
                Tensor::arange(new).cast(if x.dtype() == DType::F64 { DType::F64 } else { DType::F32 });
            let centres = (&positions + lit(0.5)) * lit(spacing);
            let read =
                |at: &Tensor| x.gathered(axis, 0, &at.cast(DType::I64).clamp(lit(0), lit(old as f64 - 1.0)));
            let blend = |position: Tensor| {
                let others = Axes::from([axis]).complement(x.rank());
                let term = |[at, weight]: [Tensor; 2]| {
                    weighted(&read(&at), &weight.spread(others, &x.ty().with_size(axis, new).shape))
                };
                taps(options.mode, &position).into_iter().map(term).sum()
            };
            let between_corners = if new > 1 { (old - 1) as f64 / (new - 1) as f64 } else { 0.0 };
            x = match options.mode {
                _ if new == old => continue,
                _ if is_nearest && new % old == 0 && spacing == old as f64 / new as f64 => {
                    x.repeat_interleave(new / old, axis)
                }
                Interpolation::Nearest => read(&(positions * lit(spacing))),
                Interpolation::NearestExact => read(&centres),
                _ if options.antialias => {
                    let spacing = if options.align_corners { between_corners } else { spacing };
                    antialiased(&x.movedim(axis, -1), options.mode, new, spacing).movedim(-1, axis)
                }
                _ if options.align_corners => blend(positions * lit(between_corners)),
                Interpolation::Linear => blend((centres - lit(0.5)).maximum(lit(0))),
                Interpolation::Cubic => blend(centres - lit(0.5)),
            };
        }
        x.cast(self.dtype())
    }

    /// Reads at the points of `grid`, which is `[batch, points.., coordinates]`, and gives `[batch, channels, points..]`. The
    /// coordinates run from -1 to 1, and start with that of the last axis: x, then y.
    #[track_caller]
    pub fn grid_sample(&self, grid: &Tensor, options: &GridOptions) -> Tensor {
        if let Some([x, grid]) = Autocast::Widest.cast([self, grid]) {
            return x.grid_sample(&grid, options);
        }
        self.require_float("grid_sample");
        assert!(options.padding != Padding::Circular, "grid_sample: the padding cannot be Circular");
        let fits = (3..=5).contains(&self.rank())
            && !self.shape()[2..].contains(&0)
            && grid.rank() >= 2
            && [grid.size(0), grid.size(-1)] == [self.size(0), self.rank() - 2]
            && grid.dtype().is_float();
        require!(
            fits,
            [self, grid],
            "grid_sample: needs 1 to 3 spatial axes, and a float coordinate for each"
        );
        let (_site, pixels) = (trace::attribute_to_caller(), self.widened().flatten(2, -1).t());
        let coordinates = grid.widened().unbind(-1);
        // For each combination of taps: its place in `pixels`, whether it is inside, and its weight.
        let first = &coordinates[0];
        let mut corners = vec![[
            first.filled(0.0).cast(DType::I64),
            first.filled(1.0).cast(DType::Bool),
            first.filled(1.0),
        ]];
        for (&size, coordinate) in self.shape()[2..].iter().zip(coordinates.iter().rev()) {
            let taps = options.taps(coordinate, size);
            let pairs = corners.iter().flat_map(|corner| taps.iter().map(move |tap| (corner, tap)));
            corners = Vec::from_iter(pairs.map(|([place, is_inside, weight], [at, own])| {
                let at = at.cast(DType::I64);
                [place * lit(size as f64) + &at, is_inside & at.is_below(size), weight * own]
            }));
        }
        let outside = if let Padding::Constant(value) = options.padding { value } else { 0.0 };
        let term = |[place, is_inside, weight]: [Tensor; 3]| {
            let values = is_inside.unsqueeze(-1).if_else(pixels.gathered(1, 1, &place), outside);
            // A weight of 0 still has a slope.
            weighted(&values, &weight.unsqueeze(-1)).with_grad_of(&(&values * weight.unsqueeze(-1)))
        };
        corners.into_iter().map(term).sum::<Tensor>().movedim(-1, 1).cast(self.dtype())
    }
}
