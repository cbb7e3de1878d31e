//! The cases in `tests/data`, whose answers were recorded from Caffe2 or ONNX Runtime, and how answers are compared with them.

use std::fs;
use std::path::{Path, PathBuf};

use ringmail::{DType, Engine, Graph, Load, Outputs, Tensor, f16, npy};

/// A net, its inputs, and its outputs after one run.
pub struct Case {
    pub name: String,
    pub net: PathBuf,
    pub inputs: Vec<(String, Tensor)>,
    pub expected: Vec<(String, Tensor)>,
}

/// Every case in `tests/data/<set>`, by name.
pub fn cases(set: &str) -> Vec<Case> {
    // Read at run time, so that a built test can be taken to another machine.
    let root = std::env::var_os("CARGO_MANIFEST_DIR").unwrap_or(env!("CARGO_MANIFEST_DIR").into());
    let folders = Path::new(&root).ancestors().find_map(|root| fs::read_dir(root.join("tests/data").join(set)).ok());
    let folders = folders.unwrap_or_else(|| panic!("there is no tests/data/{set}"));
    let mut cases: Vec<Case> = folders.map(|entry| Case::open(&entry.unwrap().path())).collect();
    cases.sort_by(|a, b| a.name.cmp(&b.name));
    assert!(!cases.is_empty(), "no cases in {set}");
    cases
}

/// Runs `check` on every case of a set, and then reports all that failed.
pub fn check_all(set: &str, check: impl Fn(&Case) -> Result<(), String>) {
    let cases = cases(set);
    let failure = |case: &Case| check(case).err().map(|problem| format!("{}: {problem}", case.name));
    let failures: Vec<String> = cases.iter().filter_map(failure).collect();
    assert!(failures.is_empty(), "{} of {} cases failed:\n{}", failures.len(), cases.len(), failures.join("\n"));
}

impl Case {
    fn open(folder: &Path) -> Case {
        Case {
            name: folder.file_name().unwrap().to_str().unwrap().to_string(),
            net: Some(folder.join("model.onnx")).filter(|it| it.exists()).unwrap_or(folder.join("net.pbtxt")),
            inputs: npy::read_archive(folder.join("inputs.npz")).unwrap(),
            expected: npy::read_archive(folder.join("expected.npz")).unwrap(),
        }
    }

    /// Loads the case's net with the options that `configure` adds, and checks its answers.
    pub fn check(&self, engine: &Engine, configure: impl FnOnce(Load) -> Load) -> Result<(), String> {
        let graph = Graph::open(&self.net).map_err(|error| error.to_string())?;
        self.check_load(engine, configure(engine.load(graph)))
    }

    /// Runs the net through the scheduler, and again by a blocking call, which meets the buffers of the first run.
    pub fn check_load(&self, engine: &Engine, load: Load) -> Result<(), String> {
        let names = |arrays: &[(String, Tensor)]| arrays.iter().map(|(name, _)| name.clone()).collect::<Vec<_>>();
        let load = load.inputs(names(&self.inputs)).outputs(names(&self.expected));
        let net = load.wait().map_err(|error| format!("refused: {error}"))?;
        let run = || self.inputs.iter().fold(net.run(), |run, (name, tensor)| run.input(name, tensor.clone()));
        self.compare(engine.block_on(run())).map_err(|problem| format!("first run: {problem}"))?;
        self.compare(run().wait()).map_err(|problem| format!("second run: {problem}"))
    }

    /// The hazard cases are single IEEE steps, so they must match bit for bit.
    pub fn compare(&self, outputs: ringmail::Result<Outputs>) -> Result<(), String> {
        let outputs = outputs.map_err(|error| error.to_string())?;
        self.expected.iter().try_for_each(|(name, want)| {
            let got = outputs.tensor(name).map_err(|error| error.to_string())?;
            compare(got, want, self.name.starts_with("hazard-")).map_err(|problem| format!("`{name}`: {problem}"))
        })
    }
}

/// Floats may differ by rounding unless `exact`. Any NaN equals any other.
pub fn compare(got: &Tensor, want: &Tensor, exact: bool) -> Result<(), String> {
    let mismatch = || format!("got {got:?}, expected {want:?}");
    if (got.dtype(), got.shape()) != (want.dtype(), want.shape()) {
        return Err(mismatch());
    }
    let (Some(got_values), Some(want_values)) = (floats(got), floats(want)) else {
        return if got == want { Ok(()) } else { Err(mismatch()) };
    };
    // A sum loses precision in step with its largest terms, so the floor follows the largest value.
    let scale = want_values.iter().filter(|value| value.is_finite()).fold(0.0, |scale, value| value.abs().max(scale));
    let floor = if want.dtype() == DType::F16 { 4e-3 } else { 1e-4 } * scale.min(10.0) + 1e-7;
    let agree = |got: f64, want: f64| {
        let is_close = want.is_finite() && (got - want).abs() <= floor + 1e-3 * want.abs();
        got.to_bits() == want.to_bits() || (got.is_nan() && want.is_nan()) || (!exact && is_close)
    };
    match (0..want.len()).find(|&at| !agree(got_values[at], want_values[at])) {
        Some(at) => Err(format!("element {at} is {}, expected {}", got_values[at], want_values[at])),
        None => Ok(()),
    }
}

fn floats(tensor: &Tensor) -> Option<Vec<f64>> {
    match tensor.dtype() {
        DType::F16 => Some(tensor.as_slice::<f16>().ok()?.iter().map(|&value| value.into()).collect()),
        DType::F32 => Some(tensor.as_slice::<f32>().ok()?.iter().map(|&value| value.into()).collect()),
        _ => tensor.as_slice::<f64>().ok().map(<[f64]>::to_vec),
    }
}
