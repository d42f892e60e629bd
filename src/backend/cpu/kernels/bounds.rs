//! Checks that a kernel's description stays inside its arrays. `lens` are their numbers of elements, the result's last.

use crate::target::kernel::{Axis, Convolution, Fold, Grid, Product};

/// Whether every element that `axes`, as sizes and strides, reach from `offset` is one of `len`.
fn reach_only(len: usize, offset: isize, axes: impl IntoIterator<Item = (usize, isize)>) -> bool {
    let ends = axes.into_iter().try_fold([offset; 2], |[first, last], (size, stride)| {
        let span = isize::try_from(size.checked_sub(1)?).ok()?.checked_mul(stride)?;
        Some([first.checked_add(span.min(0))?, last.checked_add(span.max(0))?])
    });
    ends.is_some_and(|[first, last]| first >= 0 && (last as usize) < len)
}

pub fn product_fits(product: &Product, loops: &[Axis], lens: [usize; 3]) -> bool {
    let Product { offsets: [a, b], rows, columns, depth } = *product;
    let axes = [rows, columns, depth];
    // The kernel takes these strides to be 0.
    [columns.strides[0], rows.strides[1], depth.strides[2]] == [0; 3]
        && [a, b, 0].into_iter().enumerate().all(|(array, offset)| {
            let steps = axes.iter().chain(loops).map(|axis| (axis.size, axis.strides[array]));
            reach_only(lens[array], offset, steps)
        })
}

pub fn convolution_fits(conv: &Convolution, lens: [usize; 3]) -> bool {
    let Convolution { image, kernel, result, stride, input_dilation, kernel_dilation, .. } = conv;
    let fits =
        |(grid, len): (&Grid, usize)| reach_only(len, grid.offset, grid.sizes.into_iter().zip(grid.strides));
    [image.sizes[0], image.sizes[4], kernel.sizes[4]] == [result.sizes[0], kernel.sizes[3], result.sizes[4]]
        && result.offset == 0
        && [stride, input_dilation, kernel_dilation].into_iter().flatten().all(|&step| step > 0)
        && [image, kernel, result].into_iter().zip(lens).all(fits)
}

/// With one operand, give its length twice.
pub fn fold_fits(&Fold { outer, len, inner, .. }: &Fold, lens: [usize; 3]) -> bool {
    let terms = lens[2].checked_mul(len).filter(|&terms| terms > 0);
    outer.checked_mul(inner) == Some(lens[2]) && [Some(lens[0]), Some(lens[1])] == [terms; 2]
}
