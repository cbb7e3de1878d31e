use serde_json::json;

use crate::ADD;
use crate::folder::{Folder, assert_mentions};

#[test]
fn json_has_parents_chains_and_copies() {
    let plan = Folder::with(&[]).json("plan nets/basics/two-gpus.pbtxt");
    assert_eq!(plan["parents"], json!([[], [0], [1], [2]]));
    assert_eq!(plan["chains"], json!([{ "device": "gpu:0", "ops": [0, 1, 2] }, { "device": "gpu:1", "ops": [3] }]));
    let copies: Vec<_> =
        plan["copies"].as_array().unwrap().iter().map(|copy| json!([copy["blob"], copy["from"], copy["to"]])).collect();
    assert_eq!(copies[..2], [json!(["a", "cpu", "gpu:0"]), json!(["c", "gpu:0", "gpu:1"])]);
}

#[test]
fn text_gives_the_reason_of_each_placement_and_copy() {
    let (folder, line) = (Folder::with(&[]), "plan nets/basics/two-gpus.pbtxt");
    let (text, plan) = (folder.expect(0, line).stdout, folder.json(line));
    assert!(text.starts_with("4 ops in 2 chains on cpu, gpu:0, gpu:1"), "{text}");
    for item in [&plan["ops"], &plan["copies"]].into_iter().flat_map(|list| list.as_array().unwrap()) {
        let reason = item["reason"].as_str().unwrap();
        assert!(!reason.is_empty() && text.contains(reason), "{text}");
    }
}

#[test]
fn no_weights_inputs_or_gpus_are_needed() {
    let plan = Folder::with(&[("net", ADD)]).json("plan net --place gpu:3");
    assert_eq!(plan["chains"], json!([{ "device": "gpu:3", "ops": [0, 1] }]));
}

#[test]
fn renaming_drops_waits_for_a_name() {
    let folder = Folder::with(&[("net", &"op { type: 'Spin' output: 'a' }".repeat(2))]);
    assert_eq!(folder.json("plan net")["parents"], json!([[], [0]]));
    assert_eq!(folder.json("plan net --rename")["parents"], json!([[], []]));
}

#[test]
fn names_stay_text_in_every_format() {
    let net = r#"op { type: 'Spin' output: '<b>"&\\\033\n' } op { type: 'Spin' input: '<b>"&\\\033\n' }"#;
    let folder = Folder::with(&[("net", net)]);
    assert_eq!(folder.json("plan net")["ops"][0]["outputs"][0], "<b>\"&\\\x1b\n");
    assert_mentions(&folder.expect(0, "plan net").stdout, &[r#"<b>"&\\u{1b}\n"#]);
    assert_mentions(&folder.expect(0, "plan net --dot").stdout, &[r#"\n<b>\"&amp;\\\\u{1b}\\n\n"#, "op0 -> op1"]);
    let svg = folder.expect(0, "plan net --svg").stdout;
    assert_mentions(&svg, &[r#">&lt;b&gt;"&amp;\\u{1b}\n</text>"#]);
    assert!(!svg.contains("<b>"));
}

#[test]
fn a_drawing_has_a_box_for_each_op() {
    let folder = Folder::with(&[("empty", "name: 'empty'")]);
    for net in ["nets/tiny-inception.pbtxt", "empty"] {
        let svg = folder.expect(0, &format!("plan {net} --svg")).stdout;
        assert!(svg.starts_with("<svg ") && svg.ends_with("</svg>\n") && !svg.contains("NaN"));
        assert_eq!(
            svg.matches("<title>").count(),
            folder.json(&format!("plan {net}"))["ops"].as_array().unwrap().len()
        );
    }
}
