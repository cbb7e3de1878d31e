//! The target `ops`: one use of an op, with its arguments and its inputs' shapes, types and elements made odd.

#[path = "../../ops/src/builtin/tests/notation.rs"]
mod notation;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::LazyLock;
use std::time::Duration;

use ringmail::Graph;
use ringmail_devices::{BufferPool, DType, Tensor, TensorLimit, Value, ValueInternals, element_count};
use ringmail_ops::{Arg, ArgKind, Args, OpResult, Registry, SchemaInternals, SerialHost, exec};

use crate::dice::Dice;
use crate::nets::load_and_run;
use crate::{Case, REFUSED, Target, engine, heap, in_project};

const TABLES: [&str; 7] = [
    "ops/src/builtin/tests/values.txt",
    "ops/src/builtin/tests/math_values.txt",
    "ops/src/builtin/tests/layer_values.txt",
    "ops/src/builtin/tests/shaping_values.txt",
    "ops/src/builtin/tests/classical_values.txt",
    "cuda/src/kernels/tests/layers.txt",
    "tests/fuzz/ops.txt",
];
/// The limit on a tensor, and some slack.
const LARGEST_ALLOCATION: usize = 3 << 19;
const MOST_ELEMENTS: usize = 6000;

static REGISTRY: LazyLock<Registry> = LazyLock::new(Registry::builtin);

#[derive(Clone, Debug)]
struct Use {
    op_type: String,
    args: Args,
    /// `None` is an input with the empty name.
    inputs: Vec<Option<Tensor>>,
    outputs: usize,
}

fn call(op_type: &str, args: Args, inputs: &[Tensor]) -> OpResult<Tensor> {
    let (op, _) = REGISTRY.create(op_type, &vec!["x"; inputs.len()], &["y"], &args)?;
    let inputs: Vec<_> = inputs.iter().cloned().map(Value::from).collect();
    Ok(exec::call(&*op, 0, &inputs, 1, &SerialHost::default())?[0].as_tensor().unwrap().clone())
}

fn converted(tensor: &Tensor, dtype: DType) -> OpResult<Tensor> {
    call("Cast", Args::from_iter([("to", dtype.name())]), std::slice::from_ref(tensor))
}

/// A tensor of another shape, whose elements repeat those of `old`.
fn resized(old: &Tensor, shape: &[usize]) -> Option<Tensor> {
    element_count(shape).ok().filter(|&count| count <= MOST_ELEMENTS)?;
    let mut new = Tensor::zeros(old.dtype(), shape).ok()?;
    if let (Ok(old), Ok(new)) = (old.as_bytes(), new.as_mut_bytes()) {
        new.chunks_mut(old.len().max(1)).for_each(|chunk| chunk.iter_mut().zip(old).for_each(|(to, from)| *to = *from));
    }
    Some(new)
}

fn change_element(tensor: &mut Tensor, dice: &mut Dice) {
    let odd = match tensor.dtype() {
        DType::F16 | DType::BF16 | DType::F32 | DType::F64 => Tensor::scalar(dice.float()),
        _ => Tensor::scalar(dice.integer(1)),
    };
    let (at, is_everywhere) = (dice.below(tensor.len()), dice.one_in(5));
    let Ok(odd) = converted(&odd, tensor.dtype()) else { return };
    if let (Ok(odd), Ok(bytes)) = (odd.as_bytes(), tensor.as_mut_bytes()) {
        let elements = bytes.chunks_mut(odd.len()).enumerate().filter(|&(index, _)| is_everywhere || index == at);
        elements.for_each(|(_, element)| element.copy_from_slice(odd));
    }
}

/// Changes one input, or all of them alike so that they still fit each other.
pub fn change_inputs(mut inputs: Vec<&mut Tensor>, dice: &mut Dice) {
    if inputs.is_empty() {
        return;
    }
    let chosen = dice.below(inputs.len());
    let (shape, dtype) = (inputs[chosen].shape().to_vec(), inputs[chosen].dtype());
    if dice.one_in(3) {
        return change_element(inputs[chosen], dice);
    }
    let [one, other] = [(); 2].map(|()| dice.below(shape.len()));
    let (kind, by_size, all) = (dice.below(9), dice.one_in(2), !dice.one_in(3));
    let (small, large) = (*dice.pick(&[0, 0, 1, 1, 2, 3, 5, 8, 17, 33, 64, 65]), dice.large() as usize);
    let ones = *dice.pick(&[1, 1, 1, 2, 5, 9, 70]);
    let types: Vec<_> = notation::TYPES.iter().map(|it| it.1).chain([DType::U16, DType::BF16, DType::String]).collect();
    let new_type = *dice.pick(&types);
    for (_, input) in inputs.into_iter().enumerate().filter(|&(index, _)| all || index == chosen) {
        let old = input.shape();
        let is_like =
            |axis: usize, model: usize| if by_size { shape.get(model) == Some(&old[axis]) } else { axis == model };
        let with = |size: &dyn Fn(usize) -> usize| (0..old.len()).map(size).collect::<Vec<_>>();
        let changed = match kind {
            0 if input.dtype() == dtype => converted(input, new_type).ok(),
            1 if old.len() == shape.len() => resized(input, &[&old[..one], &vec![1; ones], &old[one..]].concat()),
            2 if old.len() == shape.len() && one < old.len() => {
                resized(input, &[&old[..one], &old[one + 1..]].concat())
            }
            3..6 => resized(input, &with(&|axis| if is_like(axis, one) { small } else { old[axis] })),
            // An empty tensor may have any size along its other axes.
            6..8 => {
                let emptied = with(&|axis| if is_like(axis, one) { 0 } else { old[axis] });
                let enlarged =
                    with(&|axis| if is_like(axis, other) && emptied[axis] > 0 { large } else { emptied[axis] });
                resized(input, &enlarged).or_else(|| resized(input, &emptied))
            }
            8 => resized(input, &with(&|axis| if is_like(axis, one) { 0 } else { large.min(1 << (60 / old.len())) })),
            _ => None,
        };
        *input = changed.unwrap_or_else(|| input.clone());
    }
}

fn other_argument(old: Option<&Arg>, kind: ArgKind, dice: &mut Dice) -> Arg {
    let len = dice.below(7);
    match (old, kind) {
        (Some(Arg::Int(old)), _) => Arg::Int(dice.integer(*old)),
        (Some(Arg::Ints(old)), _) if !old.is_empty() && len > 1 => {
            let (at, new) = (dice.below(old.len()), dice.integer(old[0]));
            Arg::Ints((0..old.len()).map(|index| if index == at || len == 2 { new } else { old[index] }).collect())
        }
        (Some(Arg::Bytes(old)), _) => {
            let mut new = old.clone();
            dice.damage(&mut new);
            Arg::Bytes(new)
        }
        (Some(Arg::Tensor(old)), _) if len > 1 => {
            let mut new = old.clone();
            change_inputs(vec![&mut new], dice);
            Arg::Tensor(new)
        }
        (Some(Arg::Float(_)), _) | (_, ArgKind::Float) => Arg::Float(dice.float()),
        (_, ArgKind::Floats) => Vec::from_iter((0..len).map(|_| dice.float())).into(),
        (_, ArgKind::Ints) if dice.one_in(2) => Arg::Ints(vec![dice.integer(1); len]),
        (_, ArgKind::Ints) => Arg::Ints((0..len).map(|_| dice.integer(1)).collect()),
        (_, ArgKind::Text) => (*dice.pick(&["NHWC", "NCHW", "", "reflect", "linear"])).into(),
        _ => Arg::Int(dice.integer(1)),
    }
}

impl Use {
    /// `others` are sound uses of the same op.
    fn change(&mut self, others: &[Use], declared: &[(String, ArgKind)], dice: &mut Dice) {
        let other = dice.pick(others);
        match dice.below(16) {
            0..5 if !declared.is_empty() => {
                let picks = [dice.pick(declared), dice.pick(declared)];
                let (name, kind) = picks.into_iter().find(|it| self.args.get(&it.0).is_some()).unwrap_or(picks[0]);
                self.args.set(name, other_argument(self.args.get(name), *kind, dice));
            }
            5 => {
                other.args.iter().filter(|_| dice.one_in(2)).for_each(|(name, it)| _ = self.args.set(name, it.clone()))
            }
            6 => match (dice.below(5), dice.below(self.inputs.len())) {
                (0, _) => self.outputs = dice.below(5),
                (1, _) => drop(self.inputs.pop()),
                (2, at) => self.inputs.get_mut(at).into_iter().for_each(|input| *input = None),
                (3, at) => {
                    self.inputs.push(other.inputs.get(self.inputs.len()).or(other.inputs.get(at)).cloned().flatten())
                }
                _ => {
                    self.args =
                        self.args.iter().filter(|_| dice.one_in(2)).map(|(name, it)| (name, it.clone())).collect()
                }
            },
            _ => change_inputs(self.inputs.iter_mut().flatten().collect(), dice),
        }
    }

    /// The names of the inputs and the outputs. Those that must be the same are.
    fn names(&self) -> [Vec<String>; 2] {
        let name =
            |(index, input): (usize, &Option<Tensor>)| input.as_ref().map(|_| format!("x{index}")).unwrap_or_default();
        let prefix = if self.op_type == "Iter" { "x" } else { "y" };
        [
            self.inputs.iter().enumerate().map(name).collect(),
            (0..self.outputs).map(|at| format!("{prefix}{at}")).collect(),
        ]
    }

    fn takes_sequence(&self) -> bool {
        self.op_type.contains("Sequence")
            && !["SequenceConstruct", "SplitToSequence", "ReverseSequence"].contains(&&*self.op_type)
    }

    /// Runs the op's shape rule and the op itself, with no engine.
    fn run(&self, case: &Case) -> &'static str {
        let [inputs, outputs] = self.names();
        let created = exec::contain_panic(|| REGISTRY.create(&self.op_type, &inputs, &outputs, &self.args));
        let Some((op, _)) = case.note(created) else { return REFUSED };
        let value = |(index, input): (usize, &Option<Tensor>)| match input.clone() {
            Some(tensor) if index == 0 && self.takes_sequence() => Value::new(vec![tensor; 3]),
            input => input.map_or(Value::UNSET, Value::from),
        };
        let inputs: Vec<_> = self.inputs.iter().enumerate().map(value).collect();
        let host = SerialHost::new(BufferPool::with_tensor_limit(0, TensorLimit::mb(1)), 0, Duration::ZERO);
        case.note(exec::contain_panic(|| exec::infer(&*op, &inputs, self.outputs)));
        case.note(exec::contain_panic(|| exec::call(&*op, 0, &inputs, self.outputs, &host)))
            .map_or("planned", |_| "ran")
    }

    /// The op in a net, before one that it may be fused with.
    fn graph(&self, dice: &mut Dice) -> Graph {
        let ([inputs, outputs], mut graph) = (self.names(), Graph::new());
        let op =
            self.args.iter().fold(graph.op(&self.op_type).inputs(&inputs), |op, (name, it)| op.arg(name, it.clone()));
        outputs.iter().fold(op, |op, name| op.writes(name)).add();
        if let Some(first) = outputs.first().filter(|_| dice.one_in(2)) {
            graph.op("Relu").input(first).output("z");
        }
        graph
    }
}

pub fn target(_: &[PathBuf]) -> Target {
    let mut uses = BTreeMap::<_, Vec<_>>::new();
    for table in TABLES.map(|table| std::fs::read_to_string(in_project(table)).unwrap()) {
        for (_, row) in notation::rows(&table) {
            let ((op_type, args), inputs) = (notation::operation(row.op), row.inputs.into_iter().map(Some).collect());
            uses.entry(op_type.clone()).or_default().push(Use { op_type, args, inputs, outputs: row.outputs });
        }
    }
    let describe = |(name, schema): (&str, &ringmail_ops::Schema)| {
        let uses = uses.remove(name).unwrap_or_else(|| panic!("{name} needs a row in tests/fuzz/ops.txt"));
        (uses, schema.declared_args().map(|(name, kind, _)| (name.to_string(), kind)).collect::<Vec<_>>())
    };
    let (types, engine): (Vec<_>, _) = (REGISTRY.iter().map(describe).collect(), engine().build().unwrap());
    Box::new(move |case| {
        // An op with more arguments has more to go wrong.
        let picks = [case.dice.pick(&types), case.dice.pick(&types)];
        let (uses, declared) = picks.into_iter().max_by_key(|(_, declared)| declared.len()).unwrap();
        let (uses, declared) = if case.dice.one_in(3) { (&picks[0].0, &picks[0].1) } else { (uses, declared) };
        let mut changed = case.dice.pick(uses).clone();
        (0..case.dice.changes()).for_each(|_| changed.change(uses, declared, &mut case.dice));
        case.begin(&changed.op_type, format_args!("{changed:?}"));
        let (stage, largest) = heap::watch(|| changed.run(case));
        if largest > LARGEST_ALLOCATION {
            println!("allocated {largest} bytes");
        }
        // A GPU is checked on every half minute, so a `Spin` of centuries takes long even in virtual time.
        let is_endless = changed.op_type == "Spin" && changed.args.int("ns").is_ok_and(|ns| ns > Some(1 << 40));
        if stage != REFUSED && !is_endless && case.dice.one_in(6) {
            let (graph, [names, _]) = (changed.graph(&mut case.dice), changed.names());
            let given = names.into_iter().zip(changed.inputs).filter_map(|(name, input)| Some((name, input?)));
            load_and_run(case, &engine, graph, given.collect());
        }
        stage
    })
}
