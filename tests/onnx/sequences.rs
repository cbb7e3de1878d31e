//! Sequences within a model.

use ringmail::Tensor;

use crate::support::*;
use crate::writer::*;

#[test]
fn a_loop_can_gather_its_results_in_a_sequence() {
    let turn =
        nodes("SequenceAt rows i -> row; Add row row -> twice; SequenceInsert so_far twice -> s; Identity s -> more");
    let ops = [
        node("SplitToSequence x -> rows").set("keepdims", int(0)),
        node("SequenceLength rows -> count"),
        node("SequenceEmpty -> none"),
        node("Loop count _ none -> all").set("body", body(graph("i c so_far", turn, "c more"))),
        node("ConcatFromSequence all -> y").set("axis", int(-1)).set("new_axis", int(1)),
    ];
    let x = floats(&[3, 2], &[1.0, 2.0, 3.0, 4.0, 5.0, 6.0]);
    assert_gives(&model(graph("x", ops, "y")), &[("x", x)], &[floats(&[2, 3], &[2.0, 6.0, 10.0, 4.0, 8.0, 12.0])]);
}

#[test]
fn parts_and_positions_follow_the_standard() {
    let joined = |line: &str, sizes: Tensor, at: i64| {
        let ops = nodes(&format!("SplitToSequence x sizes -> s; {line}; ConcatFromSequence t -> y"));
        let weights = graph("sizes at", ops, "y").weight("x", vec![1i64, 2, 3, 4, 5]).weight("new", vec![0i64]);
        let outputs = try_run(&model(weights), &[("sizes", sizes), ("at", Tensor::scalar(at))]);
        outputs.map(|outputs| outputs[0].as_slice::<i64>().unwrap().to_vec())
    };
    let (pairs, listed) = (|| Tensor::scalar(2i64), || Tensor::from(vec![1i64, 4]));
    assert_eq!(joined("SequenceErase s -> t", pairs(), 0).unwrap(), [1, 2, 3, 4]);
    assert_eq!(joined("SequenceErase s at -> t", listed(), -2).unwrap(), [2, 3, 4, 5]);
    assert_eq!(joined("SequenceInsert s new at -> t", pairs(), -1).unwrap(), [1, 2, 3, 4, 0, 5]);
    assert_eq!(joined("SequenceInsert s new at -> t", listed(), 2).unwrap(), [1, 2, 3, 4, 5, 0]);
    assert_eq!(joined("SequenceConstruct new new -> t", listed(), 0).unwrap(), [0, 0]);
    assert_fails(joined("SequenceErase s at -> t", listed(), 2), "`at` is 2, expected a position in a sequence of 2");
    assert_fails(joined("SequenceErase s -> t", Tensor::scalar(0i64), 0), "`sizes` is not above 0");
    assert_fails(joined("SequenceEmpty -> t", pairs(), 0), "`t` is empty");
    assert_fails(joined("SequenceConstruct new at -> t", pairs(), 0), "`t` cannot be joined: its input 1 is []");
}
