use ndarray::array;
use ort::ErrorCode;
use ort::memory::{Allocator, MemoryInfo};
use ort::session::{OutputSelector, RunOptions};
use ort::value::{Tensor, TensorRef};

use crate::writer::{FLOAT, declared, graph, model, nodes};
use crate::{builder, floats, open, two_heads, two_heads_graph, vector, y};

#[test]
fn an_encoder_gives_the_engines_own_answer() {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/data/encoder/model.onnx");
    let mut session = builder().commit_from_file(path).unwrap();
    let net = ringmail_ort::engine().unwrap().load(ringmail::Graph::open(path).unwrap()).wait().unwrap();
    let ones = array![[1i64, 1, 1], [1, 1, 1]];
    let run = net
        .input_names()
        .fold(net.run(), |run, name| run.input(name, ringmail::Tensor::try_from(ones.view()).unwrap()));
    let expected = run.wait().unwrap();

    let inputs: Vec<_> = net.input_names().map(|name| (name, TensorRef::from_array_view(&ones).unwrap())).collect();
    let outputs = session.run(inputs).unwrap();
    assert_eq!(outputs.len(), net.output_names().count());
    for (name, output) in &outputs {
        assert_eq!(
            output.try_extract_array::<f32>().unwrap(),
            expected.tensor(name).unwrap().as_array::<f32>().unwrap()
        );
    }
}

#[test]
fn writing_to_an_output_changes_no_weight_and_no_input() {
    let mut session =
        open(&model(graph("x", nodes("Identity x -> same; Identity w -> y"), "same y").weight("w", vec![2f32])).0);
    let mut x = Tensor::<f32>::new(&Allocator::default(), [1usize]).unwrap();
    x[[0]] = 1.0;
    for _ in 0..2 {
        let mut outputs = session.run(ort::inputs![&x]).unwrap();
        assert_eq!((floats(&outputs["same"]), floats(&outputs["y"])), (vec![1.0], vec![2.0]));
        for name in ["same", "y"] {
            outputs[name].try_extract_tensor_mut::<f32>().unwrap().1[0] = 9.0;
        }
    }
}

#[test]
fn one_head_needs_only_its_own_inputs() {
    let mut session = open(&two_heads());
    let only_y = RunOptions::new().unwrap().with_outputs(OutputSelector::no_default().with("y"));
    for _ in 0..2 {
        let outputs = session.run_with_options(ort::inputs!["x" => vector(&[3.0])], &only_y).unwrap();
        assert_eq!((outputs.len(), floats(&outputs["y"])), (1, vec![6.0]));
    }
    let error = session.run(ort::inputs!["x" => vector(&[3.0])]).unwrap_err();
    assert!(error.message().contains("`z` is missing"), "{error}");
}

#[test]
fn an_input_with_a_default_is_given_in_some_runs() {
    let mut session = open(&model(two_heads_graph().with(11, declared("w", FLOAT, "1")).weight("w", vec![2f32])).0);
    assert_eq!(session.overridable_initializers()[0].name(), "w");
    let inputs = ort::inputs!["x" => vector(&[1.0]), "z" => vector(&[]), "w" => vector(&[5.0])];
    assert_eq!(floats(&session.run(inputs).unwrap()["y"]), [5.0]);
    assert_eq!(y(&mut session), [2.0, 4.0]);
}

#[test]
fn a_bad_run_names_what_is_wrong_and_the_session_goes_on() {
    let mut session = open(&two_heads());
    let integers = Tensor::from_array(([1usize], vec![1i64])).unwrap();
    let error = session.run(ort::inputs![integers, vector(&[0.0])]).unwrap_err();
    assert_eq!(
        (error.code(), error.message()),
        (ErrorCode::InvalidArgument, "the input `x` is int64, expected float32")
    );

    let too_small = OutputSelector::no_default().with("y").preallocate("y", vector(&[0.0]));
    let options = RunOptions::new().unwrap().with_outputs(too_small);
    let error = session.run_with_options(ort::inputs![vector(&[1.0, 2.0]), vector(&[])], &options).unwrap_err();
    assert_eq!(error.message(), "the output `y`: float32[2] does not fit in float32[1]");
    assert_eq!(y(&mut session), [2.0, 4.0]);
}

#[test]
fn a_binding_reads_its_inputs_afresh_and_fills_its_outputs() {
    let mut session = open(&two_heads());
    let (mut x, mut place) = (vector(&[1.0]), Tensor::<f32>::new(&Allocator::default(), [1usize]).unwrap());
    let mut binding = session.create_binding().unwrap();
    binding.bind_input("x", &x).unwrap();
    binding.bind_input("z", &vector(&[5.0])).unwrap();
    binding.bind_output_to_device("negated", &MemoryInfo::default()).unwrap();
    let address = place.data_ptr_mut();
    binding.bind_output("y", place).unwrap();
    for given in [1.0, 4.0] {
        x[[0]] = given;
        let outputs = session.run_binding(&binding).unwrap();
        assert_eq!((floats(&outputs["y"]), floats(&outputs["negated"])), (vec![2.0 * given], vec![-5.0]));
        assert_eq!(outputs["y"].try_extract_tensor::<f32>().unwrap().1.as_ptr(), address.cast());
    }
}

#[test]
fn a_run_can_be_awaited_and_terminated() {
    let (mut session, engine) = (open(&two_heads()), ringmail_ort::engine().unwrap());
    let options = RunOptions::new().unwrap();
    let mut run = || {
        let future = session.run_async(ort::inputs![vector(&[3.0]), vector(&[])], &options).unwrap();
        engine.block_on(future).map(|outputs| floats(&outputs["y"]))
    };
    assert_eq!(run().unwrap(), [6.0]);
    options.terminate().unwrap();
    assert!(run().unwrap_err().message().contains("cancelled"));
    options.unterminate().unwrap();
    assert_eq!(run().unwrap(), [6.0]);
}
