//! Values at small indices, in pages that are freed as they empty.

const PAGE: usize = u64::BITS as usize;

/// Values that are inserted in a row lie in a row, as far as the gaps between older ones allow.
pub struct Slab<T> {
    pages: Vec<Option<Box<Page<T>>>>,
    /// The pages that have room, freed ones included. The last is being filled.
    open: Vec<u32>,
}

struct Page<T> {
    /// A bit for each value.
    used: u64,
    values: [Option<T>; PAGE],
}

impl<T> Default for Slab<T> {
    fn default() -> Slab<T> {
        Slab { pages: Vec::new(), open: Vec::new() }
    }
}

impl<T> Slab<T> {
    /// The value is made where it will lie, because moving one that was just written piece by piece stalls the processor.
    #[inline(always)]
    pub fn insert_with(&mut self, value: impl FnOnce() -> T) -> (u32, &mut T) {
        let number = self.open.last().copied().unwrap_or_else(|| self.add_page());
        let page = self.pages[number as usize].get_or_insert_with(Page::empty);
        let place = page.used.trailing_ones();
        page.used |= 1 << place;
        if page.used == u64::MAX {
            self.open.pop();
        }
        (number * PAGE as u32 + place, page.values[place as usize].get_or_insert_with(value))
    }

    #[cold]
    fn add_page(&mut self) -> u32 {
        assert!(self.pages.len() < u32::MAX as usize / PAGE, "a thread has too many tensors");
        self.open.push(self.pages.len() as u32);
        self.pages.push(None);
        self.pages.len() as u32 - 1
    }

    #[inline]
    pub fn remove(&mut self, index: u32) {
        let (number, place) = (index / PAGE as u32, index as usize % PAGE);
        let slot = &mut self.pages[number as usize];
        let page = slot.as_mut().expect("the index is in use");
        if page.used == u64::MAX {
            self.open.push(number);
        }
        page.used &= !(1 << place);
        page.values[place] = None;
        // The only page with room stays, or a loop that makes and drops one value would allocate each time.
        if page.used == 0 && self.open != [number] {
            *slot = None;
        }
    }

    #[inline]
    pub fn get_mut(&mut self, index: u32) -> Option<&mut T> {
        self.pages.get_mut(index as usize / PAGE)?.as_mut()?.values[index as usize % PAGE].as_mut()
    }
}

impl<T> Page<T> {
    #[cold]
    fn empty() -> Box<Page<T>> {
        Box::new(Page { used: 0, values: [const { None }; PAGE] })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn gaps_are_filled_and_empty_pages_freed() {
        let mut slab = Slab::default();
        let indices = Vec::from_iter((0..1_000).map(|value| slab.insert_with(|| value).0));
        assert_eq!(indices, Vec::from_iter(0..1_000));
        indices.iter().rev().filter(|&&index| index != 70).for_each(|&index| slab.remove(index));
        assert_eq!(slab.get_mut(70), Some(&mut 70));
        assert_eq!(slab.get_mut(71), None);
        assert!(slab.pages.iter().flatten().count() <= 2);

        let again = Vec::from_iter((0..999).map(|value| slab.insert_with(|| value).0));
        assert!(!again.contains(&70));
        assert_eq!(slab.pages.len(), 1_000usize.div_ceil(PAGE));
    }
}
