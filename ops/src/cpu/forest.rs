//! Decision trees as one flat list of nodes, which several rows or trees go through at once.
//!
//! Every branch has the same form, "is this probe of the row at most that threshold?", and its two children lie side by side. So
//! a step has no jump to mispredict, and the loads of independent walks overlap. A leaf leads to itself, which lets a walk that
//! has ended keep step with the others.

use std::ops::Range;

/// How many walks are under way at once.
const LANES: usize = 8;
/// A leaf's threshold is this NaN, with the place of its votes in the bits that are left.
const LEAF: u64 = 0x7ff8 << 48;
const COUNT_BITS: u32 = 19;

/// A node of a tree as a file gives it.
pub enum Source {
    /// It leads to the first of two nodes if the probe is at most the threshold, and to the second otherwise, as for NaN.
    Branch { probe: u32, threshold: f64, children: [u32; 2] },
    /// The place of its votes.
    Leaf(Range<u32>),
}

#[derive(Clone, Copy)]
#[repr(align(16))]
struct Node {
    threshold: f64,
    probe: u32,
    first_child: u32,
}

/// The roots come first among the nodes. Every node's children are among them too, and its probe is below `probes`.
pub struct Forest {
    nodes: Vec<Node>,
    trees: usize,
    probes: usize,
    depth: usize,
}

/// The most steps from any node to a leaf, unless the nodes form a cycle or name one that is not there.
fn depth_of(sources: &[Source]) -> Option<usize> {
    let children = |at: usize| match &sources[at] {
        Source::Branch { children, .. } => &children[..],
        Source::Leaf(_) => &[],
    };
    let (mut parents, mut depths) = (vec![0u32; sources.len()], vec![0; sources.len()]);
    for &child in (0..sources.len()).flat_map(children) {
        *parents.get_mut(child as usize)? += 1;
    }
    let mut ready = Vec::from_iter((0..sources.len()).filter(|&at| parents[at] == 0));
    while let Some(at) = ready.pop() {
        for child in children(at).iter().map(|&child| child as usize) {
            (depths[child], parents[child]) = (depths[child].max(depths[at] + 1), parents[child] - 1);
            ready.extend((parents[child] == 0).then_some(child));
        }
    }
    parents.iter().all(|&left| left == 0).then(|| depths.into_iter().max().unwrap_or(0))
}

impl Forest {
    /// Branches may share a child. An error says what is wrong with the trees.
    pub fn new(sources: &[Source], roots: &[u32]) -> Result<Forest, &'static str> {
        if sources.len() + roots.len() >= 1 << 30 {
            return Err("have too many nodes");
        }
        let depth = depth_of(sources).filter(|_| roots.iter().all(|&root| (root as usize) < sources.len()));
        let depth = depth.ok_or("have a cycle, or name a node that they lack")?;
        let (mut placed, mut first_children, mut probes) = (roots.to_vec(), Vec::with_capacity(sources.len()), 1);
        for source in sources {
            first_children.push(placed.len() as u32);
            match source {
                Source::Branch { probe, children, .. } => {
                    placed.extend(children);
                    probes = probes.max(*probe as usize + 1);
                }
                Source::Leaf(votes) if votes.len() >> COUNT_BITS > 0 => return Err("have too many weights in a leaf"),
                Source::Leaf(_) => {}
            }
        }
        let node = |(&source, at): (&u32, u32)| match sources[source as usize] {
            Source::Branch { probe, threshold, .. } => {
                Node { threshold, probe, first_child: first_children[source as usize] }
            }
            Source::Leaf(ref votes) => {
                let threshold = f64::from_bits(LEAF | (votes.len() as u64) << 32 | u64::from(votes.start));
                Node { threshold, probe: 0, first_child: at.wrapping_sub(1) }
            }
        };
        Ok(Forest { nodes: placed.iter().zip(0..).map(node).collect(), trees: roots.len(), probes, depth })
    }

    pub fn trees(&self) -> usize {
        self.trees
    }

    /// How many numbers a row has. It is one at least.
    pub fn probes(&self) -> usize {
        self.probes
    }

    /// The most steps that a walk takes.
    pub fn depth(&self) -> usize {
        self.depth
    }

    /// Walks from these roots to their leaves. Each walk's row starts `stride` after the one before.
    #[inline(always)]
    fn walk(&self, roots: [usize; LANES], rows: &[f64], stride: usize) -> [Range<usize>; LANES] {
        assert!(roots.iter().all(|&root| root < self.trees) && (LANES - 1) * stride + self.probes <= rows.len());
        let mut places = roots.map(|root| root as u32);
        let step = |places: &mut [u32; LANES]| {
            for (lane, place) in places.iter_mut().enumerate() {
                // SAFETY: a root and the children of any node are among the nodes, and the rows were found long enough above.
                let (node, value) = unsafe {
                    let node = self.nodes.get_unchecked(*place as usize);
                    (node, *rows.get_unchecked(lane * stride + node.probe as usize))
                };
                let is_within = value <= node.threshold;
                *place = node.first_child.wrapping_add(u32::from(!is_within));
            }
        };
        for _ in 0..self.depth.div_ceil(2) {
            step(&mut places);
            let before = places;
            step(&mut places);
            if before.iter().zip(&places).fold(0, |moved, (before, now)| moved | (before ^ now)) == 0 {
                break;
            }
        }
        places.map(|place| {
            let bits = self.nodes[place as usize].threshold.to_bits() & !LEAF;
            let start = bits as u32 as usize;
            start..start + (bits >> 32) as usize
        })
    }

    /// Calls `reach` with the number of each row and the place of a leaf's votes, for each of `trees`. A row meets them in order.
    #[inline(always)]
    pub fn visit(&self, trees: Range<usize>, rows: &[f64], mut reach: impl FnMut(usize, Range<usize>)) {
        let count = rows.len() / self.probes;
        let together = count - count % LANES;
        // All rows go through one tree while that is in the cache.
        for tree in if together > 0 { trees.clone() } else { 0..0 } {
            for first in (0..together).step_by(LANES) {
                let leaves = self.walk([tree; LANES], &rows[first * self.probes..], self.probes);
                (first..).zip(leaves).for_each(|(row, votes)| reach(row, votes));
            }
        }
        for row in together..count {
            for first in trees.clone().step_by(LANES) {
                let roots = std::array::from_fn(|lane| (first + lane).min(trees.end - 1));
                let leaves = self.walk(roots, &rows[row * self.probes..], 0);
                leaves.into_iter().take(trees.end - first).for_each(|votes| reach(row, votes));
            }
        }
    }
}

#[test]
fn each_row_reaches_the_leaves_that_a_plain_walk_does_in_the_order_of_the_trees() {
    use rand::{RngExt, SeedableRng};

    let rng = &mut rand_pcg::Pcg64Mcg::seed_from_u64(4);
    for _ in 0..200 {
        let len = rng.random_range(1..60u32);
        let node = |at: u32| match at + 1 == len || rng.random_ratio(1, 4) {
            true => Source::Leaf(at..at + at % 3),
            false => Source::Branch {
                probe: rng.random_range(0..3),
                threshold: [0.0, 1.0, f64::NAN][rng.random_range(0..3)],
                children: [(); 2].map(|()| rng.random_range(at + 1..len.min(at + 5))),
            },
        };
        let sources = Vec::from_iter((0..len).map(node));
        let roots = Vec::from_iter((0..rng.random_range(0..20)).map(|_| rng.random_range(0..len)));
        let (forest, count) = (Forest::new(&sources, &roots).unwrap(), rng.random_range(0..20));
        let rows =
            Vec::from_iter((0..count * forest.probes()).map(|_| [0.0, 1.0, 2.0, f64::NAN][rng.random_range(0..4)]));
        let mut reached = vec![Vec::new(); count];
        forest.visit(0..roots.len(), &rows, |row, votes| reached[row].push(votes));
        for (row, reached) in rows.chunks(forest.probes()).zip(reached) {
            let walk = |mut at: u32| loop {
                match &sources[at as usize] {
                    Source::Leaf(votes) => return votes.start as usize..votes.end as usize,
                    Source::Branch { probe, threshold, children: [low, high] } => {
                        at = if row[*probe as usize] <= *threshold { *low } else { *high };
                    }
                }
            };
            assert_eq!(reached, Vec::from_iter(roots.iter().copied().map(walk)));
        }
    }
}
