//! Many short lists of indexes in one allocation.

/// A list of indexes for each of a run of items.
#[derive(Clone, Debug, Default)]
pub struct Lists {
    ends: Vec<u32>,
    items: Vec<u32>,
}

impl Lists {
    /// Adds the next item's list.
    pub fn push(&mut self, list: &[u32]) {
        self.items.extend_from_slice(list);
        self.ends.push(self.items.len() as u32);
    }

    /// The list of one item.
    pub fn of(&self, index: usize) -> &[u32] {
        let start = index.checked_sub(1).map_or(0, |previous| self.ends[previous]);
        &self.items[start as usize..self.ends[index] as usize]
    }

    /// The lists, in order.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = &[u32]> {
        (0..self.ends.len()).map(|index| self.of(index))
    }

    /// For each item, the items whose lists name it, in ascending order.
    pub fn reversed(&self) -> Lists {
        let mut next = vec![0u32; self.ends.len()];
        for &item in &self.items {
            next[item as usize] += 1;
        }
        let mut total = 0;
        for count in &mut next {
            total += std::mem::replace(count, total);
        }
        let mut items = vec![0; self.items.len()];
        for (owner, list) in self.iter().enumerate() {
            for &item in list {
                items[next[item as usize] as usize] = owner as u32;
                next[item as usize] += 1;
            }
        }
        Lists { ends: next, items }
    }
}

pub(crate) fn sort_unique(list: &mut Vec<u32>) {
    list.sort_unstable();
    list.dedup();
}
