//! When one lane or one link is free.

/// Only the longest gaps are remembered, which keeps scheduling linear.
const MOST_GAPS: usize = 32;

#[derive(Clone, Default)]
pub struct Timeline {
    /// The starts and ends of idle stretches, in order.
    gaps: Vec<(f64, f64)>,
    end: f64,
}

impl Timeline {
    pub fn is_empty(&self) -> bool {
        self.end == 0.0
    }

    fn gap_for(&self, ready: f64, length: f64) -> Option<usize> {
        let first = self.gaps.partition_point(|&(_, to)| to < ready + length);
        (first..self.gaps.len()).find(|&index| self.gaps[index].0.max(ready) + length <= self.gaps[index].1)
    }

    /// The start of the first idle stretch with room for `length` from `ready` on. It may be before `ready`.
    pub fn free_from(&self, ready: f64, length: f64) -> f64 {
        self.gap_for(ready, length).map_or(self.end, |index| self.gaps[index].0)
    }

    /// Takes the first `length` that is free from `ready` on.
    pub fn book(&mut self, ready: f64, length: f64) {
        let (index, from) = match self.gap_for(ready, length) {
            Some(index) => {
                let from = self.gaps[index].0;
                self.gaps[index].0 = from.max(ready) + length;
                (index, from)
            }
            None => {
                let from = self.end;
                self.end = from.max(ready) + length;
                (self.gaps.len(), from)
            }
        };
        if from < ready {
            self.gaps.insert(index, (from, ready));
        }
        if self.gaps.len() > MOST_GAPS {
            let length = |&index: &usize| self.gaps[index].1 - self.gaps[index].0;
            let shortest = (0..self.gaps.len()).min_by(|one, other| length(one).total_cmp(&length(other)));
            self.gaps.remove(shortest.unwrap_or(0));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn work_goes_into_the_first_gap_that_holds_it() {
        let mut line = Timeline::default();
        line.book(2.0, 1.0);
        line.book(10.0, 1.0);
        assert_eq!([2.0, 3.0, 8.0].map(|length| line.free_from(0.0, length)), [0.0, 3.0, 11.0]);
        line.book(5.0, 1.0);
        assert_eq!([2.0, 4.0, 5.0].map(|length| line.free_from(1.0, length)), [3.0, 6.0, 11.0]);
    }
}
