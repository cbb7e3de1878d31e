//! Types that only some ops take, and draws from a seed.

use ringmail::{Engine, Graph, Tensor};

use crate::support::*;
use crate::writer::*;

const FLOAT8: i64 = 17;
const DOUBLE: i64 = 11;

#[test]
fn a_product_of_doubles_keeps_their_precision_and_stays_on_the_cpu() {
    let weights = tensor("w", DOUBLE, &[2, 1]).with(9, [1f64, 1e-12].map(f64::to_le_bytes).concat());
    let graph = graph("", nodes("MatMul x w -> p; Relu p -> y"), "y").with(11, declared("x", DOUBLE, "n 2"));
    let (x, y) = (Tensor::new([1, 2], vec![1f64; 2]).unwrap(), Tensor::new([1, 1], vec![1.0 + 1e-12]).unwrap());
    assert_gives(&model(graph.with(5, weights)), &[("x", x)], &[y]);
}

#[test]
fn a_narrow_type_crosses_as_its_bits_and_only_ops_that_know_it_take_it() {
    let through = |line| {
        let ops =
            [node("Cast x -> small").set("to", int(FLOAT8)), node(line), node("Cast moved -> y").set("to", int(1))];
        model(graph("x", ops, "moved y"))
    };
    let expected = [Tensor::from(vec![0x39u8, 0xfe]), floats(&[2], &[1.125, -448.0])];
    assert_gives(&through("Transpose small -> moved"), &[("x", floats(&[2], &[1.1, -1e4]))], &expected);
    assert_refused(&through("Add small small -> moved"), "`Add` with the type float8e4m3fn");
}

#[test]
fn a_type_that_an_op_lacks_is_refused_at_load_whatever_the_sizes() {
    let engine = Engine::builder().workers(1).build().unwrap();
    for op in [node("GridSample x x -> y"), node("Bernoulli x -> y"), node("GlobalMaxPool x -> y")] {
        let graph = graph("", [op], "y").with(11, declared("x", DOUBLE, "n c h w"));
        assert_fails(engine.load(Graph::from_bytes(model(graph)).unwrap()).wait(), "`x` is float64, expected float32");
    }
}

#[test]
fn a_seeded_op_draws_what_onnx_runtime_does_and_goes_on_in_the_next_run() {
    let model = model(graph("x", [node("RandomNormalLike x -> y").set("seed", float(3.0))], "y"));
    for engine_seed in [1, 2] {
        let engine = Engine::builder().workers(2).seed(engine_seed).build().unwrap();
        let net = engine.load(Graph::from_bytes(&model).unwrap()).wait().unwrap();
        for expected in [[-0.75038, -1.41054, 1.68928], [0.19296, -1.15778, -0.96383]] {
            let outputs = net.run().input("x", floats(&[3], &[0.0; 3])).wait().unwrap();
            let drawn = outputs.tensor("y").unwrap().as_slice::<f32>().unwrap();
            assert!(drawn.iter().zip(expected).all(|(a, b)| (a - b).abs() < 1e-4), "{drawn:?}");
        }
    }
}
