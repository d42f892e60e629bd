//! Chooses how far each size that varies is padded. Only the step and its form's [`Variation`] decide that.

use smallvec::SmallVec;

use super::form::Quantity;
use super::relations::{self, Relation};
use super::variation::Variation;
use crate::ir::Graph;

/// With more free sizes than this, such as the row counts of experts, each has fewer buckets.
const FEW_SIZES: usize = 4;
/// Below this, a step is too short for its padding to be worth more programs.
const SMALL_SIZE: usize = 32;
/// How many of a step's sizes a report lists.
const LISTED_SIZES: usize = 8;

/// For a quantity that is data. Those of one class are equal in every step that has this program.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Bucket {
    pub class: usize,
    /// What a size is padded to.
    pub capacity: usize,
}

/// The classes, in order, of the sizes that follow from no other and that some capacity depends on.
pub type FreeSizes = SmallVec<[u32; 4]>;

pub fn add_free_sizes(sizes: &mut FreeSizes, more: &[u32]) {
    for size in more {
        if let Err(position) = sizes.binary_search(size) {
            sizes.insert(position, *size);
        }
    }
}

pub struct Buckets {
    /// For each class. `None` if it is compiled in.
    of_class: Vec<Option<Bucket>>,
    /// For each class.
    pub free_sizes: Vec<FreeSizes>,
    /// Each free size, with its capacity.
    free: Vec<(usize, usize)>,
}

impl Buckets {
    pub fn choose(graph: &Graph, quantities: &[Quantity], variation: &Variation) -> Buckets {
        let mut sizes = vec![None; variation.classes.len()];
        for (&class, quantity) in variation.class_of.iter().zip(quantities) {
            sizes[class as usize] = quantity.size();
        }
        let relations = relations::in_order(graph, variation);
        let fine = Buckets::with(fine_capacity, &sizes, &relations, variation);
        if fine.free.len() <= FEW_SIZES {
            fine
        } else {
            Buckets::with(coarse_capacity, &sizes, &relations, variation)
        }
    }

    fn with(
        own_capacity: fn(usize) -> usize,
        sizes: &[Option<usize>],
        relations: &[(usize, Option<Relation>)],
        variation: &Variation,
    ) -> Buckets {
        let mut buckets = Buckets {
            of_class: vec![None; sizes.len()],
            free_sizes: vec![FreeSizes::new(); sizes.len()],
            free: Vec::new(),
        };
        for &(class, ref relation) in relations.iter().filter(|(class, _)| variation.classes[*class].varies) {
            let Some(size) = sizes[class] else {
                buckets.of_class[class] = Some(Bucket { class, capacity: 0 });
                continue;
            };
            let own = own_capacity(size);
            let most_for_a_part = own_capacity(own + 1).max(SMALL_SIZE / 2);
            let derived = relation.as_ref().and_then(|relation| {
                let capacity = buckets.derived(relation, most_for_a_part).filter(|&it| it >= size.max(1))?;
                Some((capacity, relation.sources()))
            });
            let mut free_sizes = FreeSizes::new();
            match derived {
                Some((_, sources)) => {
                    sources.iter().for_each(|&it| add_free_sizes(&mut free_sizes, &buckets.free_sizes[it]))
                }
                None => {
                    free_sizes.push(class as u32);
                    buckets.free.push((size, own));
                }
            }
            buckets.free_sizes[class] = free_sizes;
            buckets.of_class[class] = Some(Bucket { class, capacity: derived.map_or(own, |it| it.0) });
        }
        buckets
    }

    fn derived(&self, relation: &Relation, most_for_a_part: usize) -> Option<usize> {
        let capacity = |class: usize| self.of_class[class].map(|bucket| bucket.capacity);
        match *relation {
            Relation::Product { ref factors, times, divisor } => {
                let product =
                    factors.iter().try_fold(times, |product, &it| product.checked_mul(capacity(it)?))?;
                Some(product.div_ceil(divisor))
            }
            Relation::Part { whole, stride } => {
                Some(capacity(whole)?.div_ceil(stride)).filter(|&it| it <= most_for_a_part)
            }
        }
    }

    pub fn of_quantities(&self, variation: &Variation) -> Vec<Option<Bucket>> {
        variation.class_of.iter().map(|&class| self.of_class[class as usize]).collect()
    }

    /// Such as `13 to 16, 52 to 64`. It is empty if only settings vary.
    pub fn describe(&self) -> String {
        let mut free = self.free.clone();
        free.sort_unstable();
        let mut listed = Vec::from_iter(
            free.iter().take(LISTED_SIZES).map(|(size, capacity)| format!("{size} to {capacity}")),
        );
        if free.len() > LISTED_SIZES {
            listed.push(format!("and {} more", free.len() - LISTED_SIZES));
        }
        listed.join(", ")
    }
}

/// 1, 2, 4, 8, 16, 32, and from there two in each doubling: 48, 64, 96, 128 and so on.
pub fn fine_capacity(size: usize) -> usize {
    let power = size.next_power_of_two();
    let halfway = power / 4 * 3;
    if size > SMALL_SIZE && size <= halfway { halfway } else { power }
}

fn coarse_capacity(size: usize) -> usize {
    size.next_power_of_two().max(SMALL_SIZE)
}
