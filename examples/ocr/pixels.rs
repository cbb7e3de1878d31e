//! From a page's pixels to the tensors that the models take.

use std::path::Path;

use image::RgbImage;
use ringmail::{OpError, OpResult, Tensor};

use crate::regions::Region;

/// The height of a line for the classifier and the recogniser.
const LINE_HEIGHT: usize = 48;

pub struct Page(RgbImage);

impl Page {
    pub fn open(file: &Path) -> OpResult<Page> {
        let image = image::open(file).map_err(|error| OpError::bad_input(format!("{}: {error}", file.display())))?;
        Ok(Page(image.into_rgb8()))
    }

    /// Its width and height.
    pub fn size(&self) -> [f32; 2] {
        [self.0.width() as f32, self.0.height() as f32]
    }

    /// The whole page, with its short side at least 736 pixels and its long one at most 2,000, in multiples of 32.
    pub fn for_detector(&self) -> OpResult<Tensor> {
        let [width, height] = self.size();
        let scale = (736.0 / width.min(height)).max(1.0).min(2000.0 / width.max(height));
        let [columns, rows] = [width, height].map(|side| ((side * scale / 32.0).round() as usize).max(1) * 32);
        let whole = Region { corner: [0.0; 2], along: [width, 0.0], down: [0.0, height] };
        self.sample(&whole, rows, columns, columns)
    }

    /// A line, squeezed or padded to 192 pixels.
    pub fn for_classifier(&self, line: &Region) -> OpResult<Tensor> {
        self.sample(line, LINE_HEIGHT, line.width_at(LINE_HEIGHT).min(192), 192)
    }

    /// A line, padded to 320 pixels or more, and to a whole number of the recogniser's positions.
    pub fn for_recogniser(&self, line: &Region) -> OpResult<Tensor> {
        let columns = line.width_at(LINE_HEIGHT);
        self.sample(line, LINE_HEIGHT, columns, columns.max(320).next_multiple_of(8))
    }

    /// A region as planes of blue, green and red from -1 to 1, with zeros after `columns` up to `width`.
    fn sample(&self, region: &Region, rows: usize, columns: usize, width: usize) -> OpResult<Tensor> {
        let mut planes = vec![0f32; 3 * rows * width];
        for row in 0..rows {
            for column in 0..columns {
                let place = region.point((column as f32 + 0.5) / columns as f32, (row as f32 + 0.5) / rows as f32);
                for (plane, level) in self.blend(place).into_iter().rev().enumerate() {
                    planes[(plane * rows + row) * width + column] = level / 127.5 - 1.0;
                }
            }
        }
        Ok(Tensor::new([1, 3, rows, width], planes)?)
    }

    /// The colour at a point, from the four nearest pixels.
    fn blend(&self, [x, y]: [f32; 2]) -> [f32; 3] {
        let around = |at: f32, len: u32| {
            let at = (at - 0.5).clamp(0.0, (len - 1) as f32);
            let (before, share) = (at as u32, at - (at as u32) as f32);
            [(before, 1.0 - share), ((before + 1).min(len - 1), share)]
        };
        let mut colour = [0.0; 3];
        for (y, y_share) in around(y, self.0.height()) {
            for (x, x_share) in around(x, self.0.width()) {
                let levels = self.0.get_pixel(x, y).0;
                colour.iter_mut().zip(levels).for_each(|(sum, level)| *sum += f32::from(level) * x_share * y_share);
            }
        }
        colour
    }
}
