//! `AffineGrid`.

use ringmail_devices::{DType, Shape};

use crate::checks::{bad_shape, sized};
use crate::cpu::elementwise::{for_each_row, produce};
use crate::facts::{Deduced, FactContext};
use crate::{ArgKind, Inputs, Op, OpContext, OpResult, Registry, Schema, ShapeContext};

pub(super) fn register(registry: &mut Registry) {
    let schema = Schema::new(2..=2, 1..=1)
        .summary("Makes the grid that GridSample needs to apply affine maps to images of the shape in a second input.");
    registry.add("AffineGrid", schema.pure().host_input(1).arg("align_corners", ArgKind::Int), |spec| {
        Ok(AffineGrid { aligns_corners: spec.args.flag("align_corners")? == Some(true) })
    });
}

struct AffineGrid {
    aligns_corners: bool,
}

fn output_shape(inputs: &Inputs<'_>) -> OpResult<Shape> {
    let mut shape = inputs.counts(1)?;
    let axes @ (2 | 3) = shape.len().saturating_sub(2) else {
        return Err(bad_shape(1, &[shape.len()], "[4] or [5]"));
    };
    inputs.input_shaped(0, DType::F32, &[shape[0], axes, axes + 1])?;
    shape.remove(1);
    shape.push(axes);
    sized(shape)
}

impl AffineGrid {
    fn coordinate(&self, position: usize, len: usize) -> f32 {
        match self.aligns_corners {
            true => (2 * position) as f32 / (len - 1).max(1) as f32 - 1.0,
            false => (2 * position + 1) as f32 / len as f32 - 1.0,
        }
    }
}

impl Op for AffineGrid {
    fn run(&self, cx: &mut OpContext<'_>) -> OpResult {
        let shape = output_shape(cx)?;
        produce(cx, 0, &shape, |cx, output: &mut [f32]| {
            let (maps, axes) = (cx.slice::<f32>(0)?, shape.len() - 2);
            for_each_row(cx, output, axes, |mut rest, mapped| {
                let mut point = [1.0; 4];
                for (coordinate, &len) in point.iter_mut().zip(shape[1..=axes].iter().rev()) {
                    (*coordinate, rest) = (self.coordinate(rest % len, len), rest / len);
                }
                for (y, row) in mapped.iter_mut().zip(maps[rest * axes * (axes + 1)..].chunks(axes + 1)) {
                    *y = row.iter().zip(point).map(|(a, b)| a * b).sum();
                }
            })
        })
    }

    fn infer(&self, cx: &mut ShapeContext<'_>) -> OpResult {
        cx.set_output(0, DType::F32, output_shape(cx)?);
        Ok(())
    }

    fn deduce(&self, cx: &FactContext<'_>) -> Deduced {
        cx.only_floats()
    }
}
