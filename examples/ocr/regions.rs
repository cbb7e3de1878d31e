//! From the detector's map of where text is to the rectangles of its lines.

use ringmail::{OpError, OpResult, Tensor};

/// A pixel with a higher score is part of a line.
const TEXT_SCORE: f32 = 0.3;
/// A line needs this on average.
const LINE_SCORE: f32 = 0.5;
/// The detector marks the core of a line, which grows by this many times its area over its perimeter.
const GROWTH: f32 = 1.6;
/// Lines whose tops are fewer pixels apart are read from left to right.
const SAME_ROW: f32 = 10.0;

type Point = [f32; 2];

/// A rectangle at any angle: its top left corner, and its edges from there.
#[derive(Clone, Copy)]
pub struct Region {
    pub corner: Point,
    pub along: Point,
    pub down: Point,
}

fn length([x, y]: Point) -> f32 {
    x.hypot(y)
}

impl Region {
    /// The point at these shares of its width and height.
    pub fn point(&self, along: f32, down: f32) -> Point {
        [0, 1].map(|axis| self.corner[axis] + along * self.along[axis] + down * self.down[axis])
    }

    /// Its width if it is scaled to this height.
    pub fn width_at(&self, height: usize) -> usize {
        (height as f32 * length(self.along) / length(self.down)).ceil() as usize
    }

    /// The same rectangle, read from its top right corner downwards.
    fn turned(&self) -> Region {
        Region { corner: self.point(1.0, 0.0), along: self.down, down: self.along.map(|step| -step) }
    }

    pub fn upside_down(&self) -> Region {
        self.turned().turned()
    }

    fn grown(&self, margin: f32) -> Region {
        let [more_along, more_down] = [self.along, self.down].map(|edge| margin / length(edge));
        Region {
            corner: self.point(-more_along, -more_down),
            along: self.along.map(|step| step * (1.0 + 2.0 * more_along)),
            down: self.down.map(|step| step * (1.0 + 2.0 * more_down)),
        }
    }

    /// The same with its corners between pixels, so that an upright line is not blurred as it is cut out.
    fn rounded(&self) -> Region {
        let [corner, right, below] =
            [self.corner, self.point(1.0, 0.0), self.point(0.0, 1.0)].map(|it| it.map(f32::round));
        let [along, down] = [right, below].map(|[x, y]| [x - corner[0], y - corner[1]]);
        Region { corner, along, down }
    }

    /// The smallest rectangle around some points that has an edge in this direction, and is tilted by 45 degrees at most.
    fn around(points: &[Point], direction: f32) -> Region {
        use std::f32::consts::{FRAC_PI_2, FRAC_PI_4};
        let (sin, cos) = ((direction + FRAC_PI_4).rem_euclid(FRAC_PI_2) - FRAC_PI_4).sin_cos();
        let [(left, right), (top, bottom)] = [[cos, sin], [-sin, cos]].map(|[dx, dy]| {
            let places = points.iter().map(|[x, y]| x * dx + y * dy);
            places.fold((f32::MAX, f32::MIN), |(least, most), place| (least.min(place), most.max(place)))
        });
        Region {
            corner: [left * cos - top * sin, left * sin + top * cos],
            along: [cos, sin].map(|step| step * (right - left)),
            down: [-sin, cos].map(|step| step * (bottom - top)),
        }
    }
}

/// The corners of the smallest convex shape around some points, in order.
fn hull(mut points: Vec<Point>) -> Vec<Point> {
    points.sort_by(|a, b| a[0].total_cmp(&b[0]).then(a[1].total_cmp(&b[1])));
    let side = |points: &mut dyn Iterator<Item = &Point>| {
        let mut corners: Vec<Point> = Vec::new();
        for &[x, y] in points {
            while let [.., [ax, ay], [bx, by]] = corners[..]
                && (bx - ax) * (y - ay) <= (by - ay) * (x - ax)
            {
                corners.pop();
            }
            corners.push([x, y]);
        }
        corners
    };
    [side(&mut points.iter()), side(&mut points.iter().rev())].concat()
}

/// The groups of marked pixels that touch each other.
fn patches(mut is_marked: Vec<bool>, width: usize) -> Vec<Vec<usize>> {
    let (mut patches, height) = (Vec::new(), is_marked.len() / width);
    for first in 0..is_marked.len() {
        if !std::mem::take(&mut is_marked[first]) {
            continue;
        }
        let (mut patch, mut next) = (vec![first], 0);
        while let Some(&pixel) = patch.get(next) {
            let near = |at: usize, len: usize| at.saturating_sub(1)..len.min(at + 2);
            let neighbours =
                near(pixel / width, height).flat_map(|y| near(pixel % width, width).map(move |x| y * width + x));
            patch.extend(neighbours.filter(|&neighbour| std::mem::take(&mut is_marked[neighbour])));
            next += 1;
        }
        patches.push(patch);
    }
    patches
}

/// The line that a patch is the core of, unless it is a speck or is faint.
fn line_of(patch: &[usize], scores: &[f32], width: usize) -> Option<Region> {
    let corners = |&pixel: &usize| {
        let (x, y) = ((pixel % width) as f32, (pixel / width) as f32);
        [[x, y], [x + 1.0, y], [x, y + 1.0], [x + 1.0, y + 1.0]]
    };
    let is_text = |pixel: Option<usize>| pixel.and_then(|pixel| scores.get(pixel)).is_some_and(|&it| it > TEXT_SCORE);
    let is_at_end =
        |&&pixel: &&usize| !is_text(pixel.checked_sub(1)) || !is_text(Some(pixel + 1)) || (pixel + 1) % width < 2;
    let hull = hull(patch.iter().filter(is_at_end).flat_map(corners).collect());
    let area = |region: &Region| length(region.along) * length(region.down);
    let rectangles =
        hull.windows(2).map(|edge| Region::around(&hull, (edge[1][1] - edge[0][1]).atan2(edge[1][0] - edge[0][0])));
    let core = rectangles.min_by(|a, b| area(a).total_cmp(&area(b)))?;
    let (long, tall) = (length(core.along), length(core.down));
    let score = patch.iter().map(|&pixel| scores[pixel]).sum::<f32>() / area(&core);
    (long.min(tall) >= 3.0 && score >= LINE_SCORE).then(|| core.grown(GROWTH * area(&core) / (2.0 * (long + tall))))
}

/// The lines of a page of this size, in the order of reading.
pub fn find(map: &Tensor, page: [f32; 2]) -> OpResult<Vec<Region>> {
    let (&[1, 1, height, width], scores) = (map.shape(), map.as_slice::<f32>()?) else {
        return Err(OpError::new(format!("the map is {:?}, expected [1, 1, height, width]", map.shape())));
    };
    let on_page = |[x, y]: Point| [x * page[0] / width as f32, y * page[1] / height as f32];
    let patches = patches(scores.iter().map(|&score| score > TEXT_SCORE).collect(), width);
    let mut lines = Vec::new();
    for Region { corner, along, down } in patches.iter().filter_map(|patch| line_of(patch, scores, width)) {
        let line = Region { corner: on_page(corner), along: on_page(along), down: on_page(down) }.rounded();
        lines.push(if length(line.down) >= 1.5 * length(line.along) { line.turned() } else { line });
    }
    lines.sort_by(|a, b| a.corner[1].total_cmp(&b.corner[1]));
    for row in lines.chunk_by_mut(|a, b| b.corner[1] - a.corner[1] < SAME_ROW) {
        row.sort_by(|a, b| a.corner[0].total_cmp(&b.corner[0]));
    }
    Ok(lines)
}
