//! An `Expand` that moves behind the element-wise ops after it.

use super::random::Dice;
use super::*;

fn expanded(net: &mut Builder, shape: &[usize], to: [i64; 3]) -> VersionId {
    let (x, to) = (net.input(shape), net.op("Constant", &[], &[("value", Tensor::from(to.to_vec()).into())]));
    net.op("Expand", &[x, to], &[])
}

#[test]
fn a_mask_is_inverted_before_it_is_expanded() {
    let mut net = Builder::default();
    let (square, one, low) = (expanded(&mut net, &[2, 1, 5], [2, 5, 5]), net.weight(&[]), net.weight(&[1]));
    let inverted = net.op("Sub", &[one, square], &[]);
    let is_hidden = net.op("Cast", &[inverted], &[("to", "bool".into())]);
    let mask = net.op("Where", &[is_hidden, low, inverted], &[]);
    net.keep(mask);
    assert_eq!(net.check(0.0).0.last().unwrap(), &[1]);
    net.keep(inverted);
    assert_eq!(net.check(0.0).0.last().unwrap(), &[4]);
}

#[test]
fn random_nets_keep_their_waits_and_answers() {
    let mut moves = 0;
    for seed in 0..300 {
        let (mut net, mut dice) = (Builder::default(), Dice(seed));
        let shape = [&[3][..], &[4, 1], &[2, 1, 3], &[]][dice.below(4)];
        let mut tensors = vec![expanded(&mut net, shape, [2, 4, 3])];
        for _ in 0..4 {
            let (x, earlier) = (tensors[tensors.len() - 1], tensors[dice.below(tensors.len())]);
            let other = match dice.below(12) {
                0 => net.weight(&[3]),
                1 => net.weight(&[1, 1, 1, 1]),
                2 => expanded(&mut net, &[3], [1, 4, 3]),
                3..=7 => net.weight(&[]),
                _ => earlier,
            };
            tensors.push(match dice.below(10) {
                0 => net.op("Softmax", &[x], &[]),
                1 => {
                    let to = net.op("Constant", &[], &[("value", Tensor::from(vec![1i64; 4]).into())]);
                    net.op("Expand", &[x, to], &[])
                }
                2 | 3 => net.op("Tanh", &[x], &[]),
                _ => net.op(["Add", "Mul", "Max"][dice.below(3)], &[x, other], &[]),
            });
            let id = net.ir.nodes.len() - 1;
            match dice.below(16) {
                0 => net.ir.nodes[id].device = Device::gpu(0),
                1 | 2 => net.ir.nodes[id].after.push(dice.below(id) as NodeId),
                3 => net.keep(earlier),
                _ => {}
            }
        }
        net.keep(tensors[4]);
        let (nodes, outcome) = net.check(0.0);
        assert_eq!(outcome, Ok(()), "seed {seed}");
        moves += usize::from(nodes.last().unwrap() == &[1]);
    }
    assert!(moves > 10, "{moves}");
}

#[test]
fn many_slices_of_a_mask_share_one_choice() {
    for (count, choices) in [(3, 3), (5, 1)] {
        let mut net = Builder::default();
        let (x, yes, no) = (net.input(&[2, 6]), net.weight(&[]), net.weight(&[1]));
        let mask = net.op("Greater", &[x, yes], &[]);
        for end in 2..2 + count {
            let part =
                net.op("StridedSlice", &[mask], &[("starts", vec![0i64, 1].into()), ("ends", vec![2, end].into())]);
            let bias = net.op("Where", &[part, yes, no], &[]);
            let shares = net.op("Softmax", &[bias], &[]);
            net.keep(shares);
        }
        let (nodes, outcome) = net.check(0.0);
        assert_eq!((nodes.len() as i64, outcome), (1 + 2 * count + choices, Ok(())));
    }
}
