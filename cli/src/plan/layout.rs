//! Lays a dependency graph out in rows, top to bottom, in time close to linear.
//!
//! Each op goes in a row below its parents. An op whose children are several rows down gets one trunk of waypoints,
//! which takes room in the rows between and is shared by its edges. Sweeps then move everything towards its neighbours.

/// The room between neighbours in a row.
const GAP: f64 = 18.0;
const SWEEPS: usize = 3;
/// Past this many waypoints for each op, the longest edges are drawn straight across.
const WAYPOINTS_PER_OP: usize = 8;
const FREE_WAYPOINTS: usize = 50_000;

/// An op, or a waypoint of an op's trunk.
#[derive(Clone, Default)]
pub struct Node {
    pub row: usize,
    /// The middle.
    pub x: f64,
    width: f64,
    above: Vec<usize>,
    below: Vec<usize>,
}

pub struct Layout {
    /// The ops, then the waypoints.
    nodes: Vec<Node>,
    /// Each op's waypoints in `nodes`, from the top.
    trunks: Vec<std::ops::Range<usize>>,
    pub rows: usize,
    pub width: f64,
}

impl Layout {
    /// Parents must come before their children.
    pub fn new(parents: &[Vec<usize>], widths: &[f64]) -> Layout {
        let rows = assign_rows(parents);
        let nodes = rows.iter().zip(widths).map(|(&row, &width)| Node { row, width, ..Node::default() }).collect();
        let mut layout =
            Layout { nodes, trunks: Vec::new(), rows: rows.iter().max().map_or(0, |row| row + 1), width: 0.0 };
        layout.add_trunks(parents);
        for (child, parents) in parents.iter().enumerate() {
            for &parent in parents {
                layout.link(layout.departure(parent, child), child);
            }
        }
        layout.arrange();
        layout
    }

    pub fn op(&self, op: usize) -> &Node {
        &self.nodes[op]
    }

    pub fn trunk(&self, op: usize) -> &[Node] {
        &self.nodes[self.trunks[op].clone()]
    }

    /// Where the edge to `child` leaves `parent` or its trunk.
    pub fn edge_start(&self, parent: usize, child: usize) -> &Node {
        &self.nodes[self.departure(parent, child)]
    }

    fn departure(&self, parent: usize, child: usize) -> usize {
        let rows_between = self.nodes[child].row - self.nodes[parent].row - 1;
        self.trunks[parent].clone().take(rows_between).next_back().unwrap_or(parent)
    }

    fn link(&mut self, upper: usize, lower: usize) {
        self.nodes[upper].below.push(lower);
        self.nodes[lower].above.push(upper);
    }

    fn add_trunks(&mut self, parents: &[Vec<usize>]) {
        let mut lengths = vec![0; parents.len()];
        for (child, parents) in parents.iter().enumerate() {
            for &parent in parents {
                lengths[parent] = lengths[parent].max(self.nodes[child].row - self.nodes[parent].row - 1);
            }
        }
        let mut longest = self.rows;
        let budget = FREE_WAYPOINTS + WAYPOINTS_PER_OP * parents.len();
        while lengths.iter().filter(|&&length| length <= longest).sum::<usize>() > budget {
            longest /= 2;
        }
        for (op, length) in lengths.into_iter().enumerate() {
            let start = self.nodes.len();
            let trunk = start..start + if length <= longest { length } else { 0 };
            for waypoint in trunk.clone() {
                let upper = if waypoint == start { op } else { waypoint - 1 };
                self.nodes.push(Node { row: self.nodes[upper].row + 1, ..Node::default() });
                self.link(upper, waypoint);
            }
            self.trunks.push(trunk);
        }
    }

    fn arrange(&mut self) {
        let mut rows = vec![Vec::new(); self.rows];
        for (index, node) in self.nodes.iter().enumerate() {
            rows[node.row].push(index);
        }
        for sweep in 0..SWEEPS {
            rows.iter_mut().for_each(|row| self.settle(row, |node| [&node.above, &[]]));
            if sweep == 0 {
                rows.iter_mut().rev().for_each(|row| self.settle(row, |node| [&node.below, &[]]));
            } else {
                rows.iter_mut().rev().for_each(|row| self.settle(row, |node| [&node.above, &node.below]));
            }
        }
        let left = self.nodes.iter().map(|node| node.x - node.width / 2.0).fold(f64::INFINITY, f64::min);
        for node in &mut self.nodes {
            node.x -= left;
            self.width = self.width.max(node.x + node.width / 2.0);
        }
    }

    /// Moves a row's nodes as near to the middle of their neighbours as they can go without overlapping.
    fn settle(&mut self, row: &mut [usize], neighbours: fn(&Node) -> [&[usize]; 2]) {
        let wish = |&index: &usize| {
            let xs = neighbours(&self.nodes[index]).into_iter().flatten().map(|&other| self.nodes[other].x);
            let (count, sum) = xs.fold((0.0, 0.0), |(count, sum), x| (count + 1.0, sum + x));
            (if count > 0.0 { sum / count } else { self.nodes[index].x }, index)
        };
        let mut wishes: Vec<(f64, usize)> = row.iter().map(wish).collect();
        wishes.sort_by(|a, b| a.0.total_cmp(&b.0));

        // Pack the row tightly, then shift it in blocks: nodes that would collide move together, by their mean wish.
        let mut blocks: Vec<(f64, usize)> = Vec::new();
        let mut packed = 0.0;
        for (slot, (wish, index)) in row.iter_mut().zip(wishes) {
            *slot = index;
            let node = &mut self.nodes[index];
            node.x = packed + node.width / 2.0;
            packed += node.width + GAP;
            let (mut sum, mut count) = (wish - node.x, 1);
            while let Some(left) = blocks.pop_if(|left| left.0 / left.1 as f64 > sum / count as f64) {
                (sum, count) = (sum + left.0, count + left.1);
            }
            blocks.push((sum, count));
        }
        let shifts = blocks.into_iter().flat_map(|(sum, count)| std::iter::repeat_n(sum / count as f64, count));
        row.iter().zip(shifts).for_each(|(&index, shift)| self.nodes[index].x += shift);
    }
}

/// Each op goes just below its lowest parent. One with no parents, such as a fill, goes just above its highest child.
fn assign_rows(parents: &[Vec<usize>]) -> Vec<usize> {
    let mut rows = vec![0; parents.len()];
    let mut highest_child = vec![usize::MAX; parents.len()];
    for (op, parents) in parents.iter().enumerate() {
        rows[op] = parents.iter().map(|&parent| rows[parent] + 1).max().unwrap_or(0);
        parents.iter().for_each(|&parent| highest_child[parent] = highest_child[parent].min(rows[op]));
    }
    for (op, child_row) in highest_child.into_iter().enumerate() {
        if parents[op].is_empty() && child_row != usize::MAX {
            rows[op] = child_row - 1;
        }
    }
    rows
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn children_are_below_their_parents_and_nothing_overlaps() {
        for stride in 1..40usize {
            let parents: Vec<Vec<usize>> =
                (0..80).map(|op| (0..op).filter(|parent| (parent * 31 + op * stride) % 23 == 0).collect()).collect();
            let widths: Vec<f64> = (0..80).map(|op| 40.0 + (op * stride % 90) as f64).collect();
            let layout = Layout::new(&parents, &widths);
            for (child, parents) in parents.iter().enumerate() {
                assert!(parents.iter().all(|&parent| layout.edge_start(parent, child).row + 1 == layout.op(child).row));
            }
            for (index, a) in layout.nodes.iter().enumerate() {
                assert!(a.x - a.width / 2.0 > -0.01 && a.x + a.width / 2.0 < layout.width + 0.01);
                let is_clear = |b: &Node| a.row != b.row || (a.x - b.x).abs() > (a.width + b.width) / 2.0;
                assert!(layout.nodes[..index].iter().all(is_clear));
            }
        }
    }

    #[test]
    fn long_edges_do_not_take_quadratic_room() {
        // As in training, where the backward pass reads the forward pass in reverse.
        let count = 20_000;
        let parents: Vec<Vec<usize>> = (0..count)
            .map(|op| [op.max(1) - 1, count - 1 - op].into_iter().filter(|&parent| parent < op).collect())
            .collect();
        let layout = Layout::new(&parents, &vec![50.0; count]);
        assert!(layout.nodes.len() <= count + FREE_WAYPOINTS + WAYPOINTS_PER_OP * count);
    }
}
