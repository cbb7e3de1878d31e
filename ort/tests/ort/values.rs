use std::collections::HashMap;

use ort::value::{Map, MapValueType, Sequence, Tensor, TensorElementType, ValueType};

use crate::writer::{FLOAT, INT64, declared, graph, ints, message, model, node, nodes};
use crate::{builder, open, two_heads, two_heads_graph, vector};

#[test]
fn a_session_tells_what_its_model_declares() {
    let graph = two_heads_graph().weight("w", vec![2f32]).with(2, "heads").with(10, "of the graph");
    let file = model(graph).with(2, "a test").with(4, "example").int(5, 7).with(6, "of the model");
    let session = open(&file.with(14, message().with(1, "labels").with(2, "cat dog")).0);
    assert!(session.inputs().iter().map(|input| input.name()).eq(["x", "z"]));
    assert_eq!(session.outputs()[1].dtype().to_string(), "Tensor<f32>(n)");

    let metadata = session.metadata().unwrap();
    let texts =
        [metadata.producer(), metadata.domain(), metadata.description(), metadata.name(), metadata.graph_description()];
    assert_eq!(texts.map(Option::unwrap), ["a test", "example", "of the model", "heads", "of the graph"]);
    assert_eq!((metadata.version(), metadata.custom_keys().unwrap()), (Some(7), vec!["labels".to_string()]));
    assert_eq!((metadata.custom("labels").as_deref(), metadata.custom("other")), (Some("cat dog"), None));

    let fixed = builder().with_dimension_override("n", 4).unwrap().commit_from_memory(&two_heads()).unwrap();
    assert_eq!(fixed.inputs()[0].dtype().to_string(), "Tensor<f32>(4)");
}

#[test]
fn tensors_of_each_kind_and_shape_come_back_as_they_went() {
    let mut session = open(&model(graph("x", nodes("Identity x -> y"), "y")).0);
    macro_rules! check {
        ($($type:ty)*) => {$(
            for shape in [vec![], vec![3], vec![2, 0], vec![2, 1, 2]] {
                let elements: Vec<_> = (0..shape.iter().product::<i64>()).map(|index| <$type>::from(index % 2 == 0)).collect();
                let outputs = session.run(ort::inputs![Tensor::from_array((shape.clone(), elements.clone())).unwrap()]).unwrap();
                let (seen_shape, seen) = outputs[0].try_extract_tensor::<$type>().unwrap();
                assert_eq!((&seen_shape[..], seen), (&shape[..], &elements[..]));
            }
        )*};
    }
    check!(f32 f64 i8 i16 i32 i64 u8 u16 u32 u64 bool);

    let words = ["", "naïve", "b"].map(String::from);
    let outputs = session.run(ort::inputs![Tensor::from_string_array(([3usize], &words[..])).unwrap()]).unwrap();
    assert_eq!(outputs[0].try_extract_strings().unwrap().1, words);
}

#[test]
fn a_clone_of_a_tensor_is_apart_from_it() {
    builder();
    let mut original = Tensor::from_array(([2usize, 2], vec![1i64, 2, 3, 4])).unwrap();
    let clone = original.clone();
    original[[1, 0]] = 9;
    assert_eq!((original.extract_tensor().1, clone.extract_tensor().1), (&[1, 2, 9, 4][..], &[1, 2, 3, 4][..]));
    assert_eq!(vector(&[0.5]).clone().extract_tensor().1, [0.5]);
}

#[test]
fn sequences_and_maps_give_back_their_parts() {
    builder();
    let scores = HashMap::from([("cat".to_string(), 0.25f32), ("dog".to_string(), 0.75)]);
    let maps = Sequence::new([Map::<String, f32>::new(scores.clone()).unwrap()]).unwrap();
    let map_type = ValueType::Map { key: TensorElementType::String, value: TensorElementType::Float32 };
    assert_eq!((maps.len(), maps.get(0).unwrap().dtype()), (1, &map_type));
    assert_eq!(maps.get(0).unwrap().extract_map(), scores);
    assert!(maps.get(1).is_none());
}

#[test]
fn a_classifier_gives_a_map_for_each_row() {
    let map = message().with(5, message().int(1, INT64).with(2, message().with(1, message().int(1, FLOAT))));
    let maps = message().with(1, "y").with(2, message().with(4, message().with(1, map)));
    let zip = node("ai.onnx.ml.ZipMap x -> y").set("classlabels_int64s", ints(&[3, 7]));
    let graph = message().with(1, zip).with(11, declared("x", FLOAT, "n 2")).with(12, maps);
    let mut session = open(&model(graph).with(8, message().with(1, "ai.onnx.ml").int(2, 1)).0);
    assert_eq!(session.outputs()[0].dtype().to_string(), "Sequence<Map<i64, f32>>");
    let outputs = session.run(ort::inputs![Tensor::from_array(([1usize, 2], vec![0.25f32, 0.75])).unwrap()]).unwrap();
    let rows = outputs[0].try_extract_sequence::<MapValueType<i64, f32>>().unwrap();
    assert_eq!(rows[0].extract_map(), HashMap::from([(3, 0.25), (7, 0.75)]));
}
