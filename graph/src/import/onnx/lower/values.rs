//! `Constant`, `Identity`, and the ops on sequences and optional values.

use ringmail_devices::Tensor;

use super::{Lowered, Node, Rule, keeping, rule, same};

pub(super) const RULES: &[Rule] = &[
    rule("Constant", 1, constant),
    rule("Identity", 1, |_| Ok("Alias")),
    rule("SequenceEmpty", 11, |node| node.dtype("dtype").map(|_| "SequenceConstruct")),
    rule("SequenceConstruct", 11, same),
    rule("SequenceInsert", 11, same),
    rule("SequenceErase", 11, same),
    rule("SequenceAt", 11, same),
    rule("SequenceLength", 11, same),
    rule("ConcatFromSequence", 11, |node| keeping(node, &["axis", "new_axis"])),
    rule("SplitToSequence", 11, |node| keeping(node, &["axis", "keepdims"])),
    rule("Optional", 15, |node| {
        node.ignore(&["type"]);
        same(node)
    }),
    rule("OptionalHasElement", 15, same),
    rule("OptionalGetElement", 15, same),
];

fn constant(node: &mut Node<'_>) -> Lowered {
    let forms = [
        node.tensor("value")?.cloned(),
        node.tensor("sparse_value")?.cloned(),
        node.float("value_float")?.map(Tensor::scalar),
        node.floats("value_floats")?.map(|values| values.to_vec().into()),
        node.int("value_int")?.map(Tensor::scalar),
        node.ints("value_ints")?.map(|values| values.to_vec().into()),
        node.text("value_string")?.map(|text| Tensor::scalar(text.to_string())),
        node.texts("value_strings")?.map(|texts| Vec::from_iter(texts.into_iter().map(String::from)).into()),
    ];
    let mut given = forms.into_iter().flatten();
    let (Some(value), None) = (given.next(), given.next()) else { return Err(node.refuse("other than one value")) };
    node.set("value", value);
    Ok("Constant")
}
