//! Ops that put weights into the form that a fused op's kernel reads. They are folded, so they run when a binding is made.

use ringmail_devices::{DType, ErrorKind, TensorError, TensorErrorInternals, TensorInternals, Value};

use super::operands::require;
use crate::cpu::dense::compact::Compact;
use crate::cpu::dense::format::Format;
use crate::cpu::dense::gemm::Panels;
use crate::cpu::dense::matmul::Matrix;
use crate::cpu::dense::team::Team;
use crate::cpu::simd::Level;
use crate::cpu::simd::pairs::has_pairs;
use crate::traits::Traits;
use crate::{Op, OpContext, OpErrorInternals, OpResult};

/// What stands for weights that do not suit.
struct NotPacked;

/// Sets output 0 to what `pack` prepares, or to a mere mark if it refuses the weights. Any error in those is for a run to give.
///
/// It fails if memory runs out or the run stops. The result may serve many runs, which must not all be slow for that.
pub(crate) fn set_packed<T: Send + Sync + 'static>(
    cx: &mut OpContext<'_>,
    pack: impl FnOnce(&OpContext<'_>) -> OpResult<T>,
) -> OpResult {
    let packed = match pack(cx) {
        Ok(packed) => Value::new(packed),
        Err(error) if error.kind() == ErrorKind::Op => Value::new(NotPacked),
        Err(error) => return Err(error),
    };
    cx.set_output(0, packed);
    Ok(())
}

/// The type in which this CPU takes operands that may be rounded to `narrowest`.
pub fn cpu_operands(narrowest: DType) -> DType {
    if narrowest == DType::BF16 && has_pairs(Level::best()) { DType::BF16 } else { DType::F32 }
}

/// A tensor like `weights` that is made from their panels if it is ever needed, unless those have lost something.
pub(super) fn stand_on_panels(weights: &Value, panels: &Panels, transposed: bool) -> Option<Value> {
    let compact = panels.format.is_exact().then(|| Compact::Packed { panels: panels.clone(), transposed })?;
    compact.into_tensor(weights.as_tensor()?.shape()).ok().map(Value::from)
}

/// The same from a copy in 16 bits, if one holds them.
pub(super) fn stand_on_halves(weights: &Value) -> Option<Value> {
    let weights = weights.as_tensor()?;
    Compact::in_halves(weights.as_slice().ok()?)?.into_tensor(weights.shape()).ok().map(Value::from)
}

/// Packs a matrix of floats, in 16 bits if that loses nothing.
#[derive(Debug)]
pub struct PackFloats {
    /// Whether it is stored column by column.
    pub transposed: bool,
    /// The type to which the product may round its operands.
    pub operands: DType,
}

impl Op for PackFloats {
    fn run(&self, cx: &mut OpContext<'_>) -> OpResult {
        set_packed(cx, |cx| {
            let (team, [rows, columns]) = (Team::of(cx), cx.dims(0, DType::F32, "a matrix")?);
            require(rows * columns > 0)?;
            // Another net of the workspace may have packed these weights, which must then not come back for good.
            let floats = cx.input(0)?.read_once().map_err(TensorError::from_failure)?;
            let stored = Matrix::new(floats.as_slice()?, rows, columns);
            let weights = if self.transposed { stored.transpose() } else { stored };
            let format = Format::choose(team, weights.data, self.operands, weights.rows)?;
            weights.pack_as(team, format, 0..weights.columns).map(Panels::settled)
        })
    }

    fn traits(&self) -> Traits<'_> {
        Traits { packing: Some(self), ..Traits::default() }
    }

    fn stand_in(&self, weights: &Value, packed: &Value) -> Option<Value> {
        stand_on_panels(weights, packed.get()?, self.transposed)
    }
}
