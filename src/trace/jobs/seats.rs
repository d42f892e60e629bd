//! Gives each job a row of a batch. A job keeps the row in which its tensors lie, so that nothing is copied.

use indexmap::IndexMap;

use crate::passes::members::Estimate;

/// How many rows a step's batches have.
#[derive(Default)]
pub struct Capacity {
    rows: usize,
    /// Those that have had their programs.
    used: Vec<usize>,
    /// What a smaller batch would have saved since this one was chosen.
    wasted_ns: u64,
}

impl Capacity {
    /// For `count` more steps. A batch shrinks once its idle rows have cost as much as the compile would.
    pub fn choose(&mut self, count: usize, estimate: &Estimate) -> usize {
        let batches = count.div_ceil(estimate.most);
        let needed = count.div_ceil(batches).next_power_of_two();
        let compiled = self.used.iter().copied().filter(|&rows| rows >= needed).min();
        let mut rows = compiled.unwrap_or(needed);
        if rows == self.rows {
            self.wasted_ns += ((rows - needed) * batches) as u64 * estimate.member_ns;
        }
        if self.wasted_ns > estimate.compile_ns {
            rows = needed;
        }
        if rows != self.rows {
            self.rows = rows;
            self.wasted_ns = 0;
            self.used.extend((!self.used.contains(&rows)).then_some(rows));
        }
        rows
    }
}

/// For each of as few batches as will do, the number of the job in each row. `seats` are the stacks of that capacity, and the
/// rows, in which the jobs' tensors lie.
pub fn assign(seats: &[Option<[usize; 2]>], capacity: usize) -> Vec<Vec<Option<usize>>> {
    let mut by_stack = IndexMap::<usize, Vec<Option<usize>>>::new();
    let mut standing = Vec::new();
    for (job, seat) in seats.iter().enumerate() {
        match seat.map(|[stack, row]| &mut by_stack.entry(stack).or_insert_with(|| vec![None; capacity])[row])
        {
            Some(row @ None) => *row = Some(job),
            _ => standing.push(job),
        }
    }
    let mut batches = Vec::from_iter(by_stack.into_values());
    batches.sort_by_cached_key(|rows| rows.iter().filter(|row| row.is_none()).count());
    let count = seats.len().div_ceil(capacity);
    standing.extend(batches.iter().skip(count).flatten().flatten());
    batches.resize(count, vec![None; capacity]);
    for (row, job) in batches.iter_mut().flatten().filter(|row| row.is_none()).zip(standing) {
        *row = Some(job);
    }
    batches
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn jobs_keep_their_rows_and_others_fill_the_gaps() {
        let seats = [Some([7, 3]), None, Some([7, 1]), Some([9, 1])];
        assert_eq!(assign(&seats, 4), [[Some(1), Some(2), Some(3), Some(0)]]);
        assert_eq!(assign(&[None, Some([7, 0]), None], 2), [[Some(1), Some(0)], [Some(2), None]]);
    }

    #[test]
    fn a_batch_shrinks_once_its_idle_rows_have_cost_a_compile() {
        let estimate = Estimate { has_rows: Vec::new(), most: 64, member_ns: 1, compile_ns: 100 };
        let mut capacity = Capacity::default();
        let rows = [100, 33, 20, 20, 20, 20, 40, 20].map(|count| capacity.choose(count, &estimate));
        assert_eq!(rows, [64, 64, 64, 64, 64, 32, 64, 32]);
    }
}
