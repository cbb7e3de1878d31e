//! A last layer that computes one position, on a GPU. Only an ONNX model can declare the ranks that this needs.

use ringmail::{Device, Engine, Graph, Net, Tensor};

use crate::cases::compare;
use crate::machine::{Machine, on_cpu, with_gpus};
use crate::transformer::waves;
use crate::writer::*;

fn classifier(at: i64) -> Graph {
    let turn = |line, axes: [i64; 4]| node(line).set("perm", ints(&axes));
    let mut ops = nodes("MatMul x w -> q; Reshape q heads -> qs; Reshape x heads -> xs");
    ops.extend([turn("Transpose qs -> queries", [0, 2, 1, 3]), turn("Transpose xs -> keys", [0, 2, 3, 1])]);
    ops.push(turn("Transpose xs -> values", [0, 2, 1, 3]));
    ops.extend(nodes("MatMul queries keys -> s; Softmax s -> shares; MatMul shares values -> mixed"));
    ops.push(turn("Transpose mixed -> m", [0, 2, 1, 3]));
    ops.extend(nodes("Reshape m joined -> j; MatMul j w -> p; Add p x -> sum; LayerNormalization sum g g -> all"));
    ops.push(node("Gather all at -> y").set("axis", int(1)));
    let net = graph("", ops, "y").with(11, declared("x", FLOAT, "batch tokens 8"));
    let net = net.weight("w", waves(&[8, 8])).weight("g", waves(&[8])).weight("at", Tensor::scalar(at));
    Graph::from_bytes(model(net.weight("heads", vec![0i64, 0, 2, 4]).weight("joined", vec![0i64, 0, 8]))).unwrap()
}

#[test]
fn a_last_layer_works_on_one_position_and_stays_fused() {
    Machine::any().run(|| {
        let (engine, steps) = (with_gpus(1).build().unwrap(), |net: &Net| net.plan().summary().last().unwrap().steps);
        for at in [0, -1, 2] {
            let load = |engine: &Engine| engine.load(classifier(at));
            let net = load(&engine).place(Device::gpu(0)).wait().unwrap();
            let whole = load(&engine).outputs(["y", "all"]).place(Device::gpu(0)).wait().unwrap();
            // The cut adds a step, and a fusion that fell apart would add more.
            assert!((1..=2).contains(&(steps(&net) - steps(&whole))), "{:?}", net.plan());
            let plain = load(&on_cpu()).rewrites(false).wait().unwrap();
            // Later runs of one shape are replays.
            for tokens in [9, 9, 9, 3, 1] {
                let [got, expected] = [&net, &plain].map(|net| net.run().input("x", waves(&[2, tokens, 8])).wait());
                assert_eq!(got.is_ok(), expected.is_ok());
                if let (Ok(got), Ok(expected)) = (got, expected) {
                    compare(got.tensor("y").unwrap(), expected.tensor("y").unwrap(), false).unwrap();
                }
            }
        }
    });
}
