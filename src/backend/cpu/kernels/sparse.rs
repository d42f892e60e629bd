//! Adds scaled rows of a table to rows of the result. Each thread owns some of those, so every sum keeps its order.

use num_traits::AsPrimitive;
use parking_lot::Mutex;

use super::block::Real;
use super::pool::{Pool, parts_for};

/// Adding an element that lies anywhere takes about as long as this many multiplications.
const WORK_PER_ELEMENT: usize = 16;

/// The operands of [`kernel::Sparse`](crate::target::kernel::Sparse).
pub struct SparseProduct<'a> {
    pub width: usize,
    pub start: &'a [f32],
    pub places: &'a [i64],
    pub table: &'a [f32],
    pub sources: &'a [i64],
    pub scales: &'a [f32],
    pub is_kept: &'a [u8],
    pub fills: &'a [f32],
}

impl SparseProduct<'_> {
    pub fn run(&self, pool: &dyn Pool, is_wide: bool, result: &mut [f32]) {
        let parts = parts_for(pool, WORK_PER_ELEMENT * self.places.len() * self.width);
        let rows = (result.len() / self.width).div_ceil(parts);
        let shares = Vec::from_iter(result.chunks_mut(rows * self.width).map(Mutex::new));
        pool.run(shares.len(), &|part| {
            let (share, first) = (&mut **shares[part].lock(), part * rows);
            share.copy_from_slice(&self.start[first * self.width..][..share.len()]);
            if !is_wide {
                return self.add_to(share, first);
            }
            let mut totals = Vec::from_iter(share.iter().map(|&x| f64::from(x)));
            self.add_to(&mut totals, first);
            share.iter_mut().zip(totals).for_each(|(x, total)| *x = total as f32);
        });
    }

    /// `totals` are the result's rows from `first` on. As in the primitives, a source is clamped and a stray place is dropped.
    fn add_to<T: Real>(&self, totals: &mut [T], first: usize)
    where
        f32: AsPrimitive<T>,
    {
        let (rows, last_source) = (totals.len() / self.width, (self.table.len() / self.width - 1) as i64);
        let own = self.places.iter().map(|&place| (place as usize).wrapping_sub(first)).enumerate();
        for (index, row) in own.filter(|&(_, row)| row < rows) {
            let totals = &mut totals[row * self.width..][..self.width];
            let source =
                &self.table[self.sources[index].clamp(0, last_source) as usize * self.width..][..self.width];
            if self.is_kept[index] == 0 {
                totals.iter_mut().for_each(|total| *total += self.fills[index].as_());
                continue;
            }
            let scale = self.scales[index];
            // A `zip` is not always inlined, and then does not vectorise.
            for column in 0..self.width {
                totals[column] += (source[column] * scale).as_();
            }
        }
    }
}
