//! Building nets in code, and getting values in and out.

use std::sync::Arc;

use ringmail::{ArgKind, Engine, ErrorKind, Graph, Op, OpContext, OpResult, Schema, Tensor, Value};

use crate::support::*;

#[test]
fn closures_pass_rust_values_and_tensors() {
    let mut g = Graph::new();
    let words = g.input::<Vec<String>>("words");
    let [lengths, firsts] = g.try_map_many(["lengths", "firsts"], words, |words| {
        let column = |of: fn(&String) -> f32| Tensor::from(words.iter().map(of).collect::<Vec<_>>());
        Ok([column(|word| word.len() as f32), column(|word| word.as_bytes()[0].into())])
    });
    let sum = g.op("Add").inputs([lengths, firsts]).output("sum");
    let same_name =
        g.map("sum", (sum, words), |(sum, words)| format!("{} {}", words[1], sum.as_slice::<f32>().unwrap()[1]));
    let count = g.map("count", vec![lengths, firsts, sum], |tensors| tensors.len());
    g.output("text", same_name);
    g.output("count", count);
    g.output("sum", sum);

    let net = threads(2).load(g).wait().unwrap();
    let mut outputs = net.run().input("words", vec!["a".to_string(), "bc".into()]).wait().unwrap();
    assert_eq!(outputs.take::<String>("text").unwrap(), "bc 100");
    assert_eq!(outputs.get::<usize>("count").unwrap(), &3);
    assert_eq!(outputs.tensor("sum").unwrap(), &floats(&[98.0, 100.0]));
    assert_eq!(outputs.tensor("count").unwrap_err().to_string(), "the output `count` holds usize, expected a tensor");
    assert_eq!(outputs.value("text").unwrap_err().to_string(), "the output `text` was already taken");
}

#[test]
fn a_run_keeps_no_rust_value_alive() {
    let (witness, mut g) = (Arc::new(()), Graph::new());
    let given = g.input::<Arc<()>>("given");
    let copies = [0, 1].map(|_| g.map("copy", given, Arc::clone));
    g.map("unread", given, Arc::clone);
    let end = g.map("end", copies.to_vec(), |_| ());
    g.output("end", end);
    let net = threads(2).load(g).wait().unwrap();
    net.run().input("given", witness.clone()).wait().unwrap();
    assert_eq!(Arc::strong_count(&witness), 1);
}

#[test]
fn a_large_input_is_updated_in_place_only_if_the_caller_gave_it_up() {
    let net = threads(1).load(text(r#"op { type: "Relu" input: "x" output: "y" }"#)).wait().unwrap();
    let x = Tensor::from(vec![-1.0f32; 4096]);
    let outputs = net.run().input("x", x.clone()).wait().unwrap();
    assert_ne!(outputs.tensor("y").unwrap().as_ptr(), x.as_ptr());
    assert_eq!(x.as_slice::<f32>().unwrap()[0], -1.0);
    let address = x.as_ptr();
    assert_eq!(net.run().input("x", x).wait().unwrap().tensor("y").unwrap().as_ptr(), address);
}

#[test]
fn a_later_run_does_not_change_earlier_outputs() {
    let net = r#"op { type: "Add" input: "x" input: "x" output: "sum" } op { type: "Alias" input: "sum" output: "y" }"#;
    let net = threads(1).load(text(net)).wait().unwrap();
    let outputs = [1.0, 2.0, 3.0].map(|x| net.run().input("x", floats(&[x])).wait().unwrap());
    assert_eq!(outputs.map(|outputs| outputs.tensor("y").unwrap().clone()), [2.0, 4.0, 6.0].map(|y| floats(&[y])));
}

#[test]
fn net_files_can_use_registered_ops() {
    struct Repeat(usize);
    impl Op for Repeat {
        fn run(&self, cx: &mut OpContext<'_>) -> OpResult {
            cx.set_output(0, Tensor::from(cx.slice::<f32>(0)?.repeat(self.0)));
            Ok(())
        }
    }
    let schema = Schema::new(1..=1, 1..=1).required_arg("times", ArgKind::Int);
    let engine =
        Engine::builder().register("Repeat", schema, |op| Ok(Repeat(op.args.int("times")?.unwrap_or(0).try_into()?)));
    let engine = engine.build().unwrap();
    let load =
        |args: &str| engine.load(text(&format!(r#"op {{ type: "Repeat" input: "x" output: "y" {args} }}"#))).wait();

    let outputs = load(r#"arg { name: "times" i: 2 }"#).unwrap().run().input("x", floats(&[7.0])).wait().unwrap();
    assert_eq!(outputs.tensor("y").unwrap(), &floats(&[7.0, 7.0]));
    assert_eq!(
        load("").unwrap_err().to_string(),
        "op 0 (Repeat, `y`): argument `times` is missing, expected an integer"
    );
}

#[test]
fn an_included_net_brings_its_weights_and_cannot_change_what_it_is_bound_to() {
    let part = || {
        let init =
            text(r#"op { type: "ConstantFill" output: "w" arg { name: "shape" ints: 1 } arg { name: "value" f: 3 } }"#);
        text(r#"external_input: ["x", "w"] op { type: "Mul" input: ["x", "w"] output: "x" }"#).with_init(init)
    };
    let mut g = Graph::new();
    let x = g.input::<Tensor>("x");
    let once = g.include("one", part()).bind("x", x).output("x");
    let twice = g.include("two", part()).bind("x", once).output("x");
    g.op("Sum").inputs([x, once, twice]).output("total");
    let net = threads(2).load(g).wait().unwrap();
    assert_eq!(net.workspace().names(), ["one/w", "two/w"]);
    assert_eq!(net.run().input("x", floats(&[1.0])).wait().unwrap().tensor("total").unwrap(), &floats(&[13.0]));

    let mut g = Graph::new();
    g.include("one", part()).bind("xx", "x");
    assert_eq!(
        threads(1).load(g).wait().unwrap_err().to_string(),
        "cannot bind `one/xx`: the included net does not read it; the nearest is `x`"
    );
}

#[test]
fn a_branch_holds_no_worker_and_passes_untouched_blobs_through() {
    let mut g = Graph::new();
    let (flag, x) = (g.input::<Tensor>("flag"), g.input::<Tensor>("x"));
    g.op("Scale").input(x).arg("scale", 2.0).output("y");
    let mut then = Graph::new();
    then.op("Add").inputs(["y", "y"]).output("scratch");
    then.op("Add").inputs(["scratch", "x"]).output("y");
    g.branch(flag, then, Graph::new());
    let engine = threads(1);
    let net = engine.load(g.clone()).max_parallel_ops(1).wait().unwrap();
    assert_eq!(net.output_names().collect::<Vec<_>>(), ["y"]);
    let run = |net: &ringmail::Net, flag: bool| {
        net.run().input("flag", Tensor::scalar(flag)).input("x", floats(&[1.0])).wait()
    };
    assert_eq!(run(&net, true).unwrap().tensor("y").unwrap(), &floats(&[5.0]));
    assert_eq!(run(&net, false).unwrap().tensor("y").unwrap(), &floats(&[2.0]));

    let net = engine.load(g).outputs(["scratch"]).wait().unwrap();
    assert_eq!(
        run(&net, false).unwrap_err().to_string(),
        "the output `scratch` has no value: the branch that ran did not write it"
    );
}

#[test]
fn an_op_that_finishes_later_holds_no_worker() {
    let (sender, receiver) = tokio::sync::watch::channel(0);
    let mut g = Graph::new();
    let waits = g.closure("waits", move |cx| {
        let mut receiver = receiver.clone();
        cx.finish_later(async move { Ok(vec![Value::new(*receiver.wait_for(|sent| *sent > 0).await?)]) });
        Ok(())
    });
    waits.output("received");
    g.map("sends", (), move |()| sender.send_replace(7));
    for engine in [threads(1), simulation(0).workers(1).build().unwrap()] {
        let net = engine.load(g.clone()).wait().unwrap();
        assert_eq!(net.run().deadline(PATIENCE).wait().unwrap().get::<i32>("received").unwrap(), &7);
    }
}

#[test]
fn default_outputs_follow_the_quirks_of_real_nets() {
    let dropout = r#"op { type: "Dropout" input: "x" output: ["y", "mask"] arg { name: "is_test" i: 1 } }"#;
    let outputs = |net: &str| threads(1).load(text(net)).wait().unwrap().output_names().collect::<Vec<_>>().join(" ");
    assert_eq!(outputs(dropout), "y");
    assert_eq!(outputs(&format!(r#"{dropout} external_input: "x" external_output: ["y", "mask", "x", "y"]"#)), "y x");
    let error = threads(1).load(text(dropout)).outputs(["mask"]).wait().unwrap_err();
    assert_eq!((error.kind(), error.to_string().as_str()), (ErrorKind::BadNet, "cannot fetch `mask`: no op writes it"));
}

#[test]
fn random_ops_follow_the_seed_the_run_and_the_op() {
    let draws = |seed, workers| {
        let engine = Engine::builder().seed(seed).workers(workers).build().unwrap();
        let net = engine
            .load(text(r#"op { type: "UniformFill" output: "a" } op { type: "UniformFill" output: "b" }"#))
            .wait()
            .unwrap();
        let runs = [(); 2].map(|()| net.run().wait().unwrap());
        runs.iter()
            .flat_map(|run| run.iter())
            .map(|(_, value)| value.as_tensor().unwrap().as_slice::<f32>().unwrap()[0].to_bits())
            .collect::<Vec<_>>()
    };
    assert_eq!(draws(1, 1), draws(1, 4));
    let distinct: std::collections::HashSet<_> = [draws(1, 1), draws(2, 1)].concat().into_iter().collect();
    assert_eq!(distinct.len(), 8);
}

#[test]
fn the_shipped_settings_parse_and_the_default_file_is_the_default() {
    let open =
        |name: &str| ringmail::Settings::open(format!("{}/configs/{name}.toml", env!("CARGO_MANIFEST_DIR"))).unwrap();
    assert_eq!(open("default"), ringmail::Settings::default());
    assert_ne!(open("cluster"), ringmail::Settings::default());
    let gpus = |name| Engine::builder().settings(open(name)).build().unwrap().devices().len() - 1;
    assert_eq!(["sim-server", "sim-cramped"].map(gpus), [8, 2]);
    let error = |toml: &str| toml.parse::<ringmail::Settings>().unwrap_err().to_string();
    assert_eq!(error("workers = 0"), "`workers` is 0, expected 1 to 4096");
    assert_eq!(error("\nworker = 2"), "line 2: unknown field `worker`; did you mean `workers`?");
    assert!(error("[simulation.gpu]\ngflops = nan").starts_with("`simulation.gpu.gflops` is NaN"));
}

#[test]
fn a_plain_value_that_was_passed_on_can_be_taken_and_is_not_overwritten_by_the_next_run() {
    let mut g = Graph::new();
    let x = g.input::<u64>("x");
    let double = g.map("double", x, |x| 2 * x);
    let pass_on = |cx: &mut ringmail::OpContext<'_>| cx.value(0).cloned().map(|value| cx.set_output(0, value));
    g.closure("", pass_on).input(double).output("y");
    let net = threads(1).load(g).wait().unwrap();
    let mut outputs = [1u64, 2, 3].map(|x| net.run().input("x", x).wait().unwrap());
    assert_eq!(outputs.each_mut().map(|outputs| outputs.take::<u64>("y").unwrap()), [2, 4, 6]);
}

#[test]
fn the_builders_methods_win_over_settings_in_any_order() {
    let settings: ringmail::Settings = "seed = 1\n[simulation]\ngpus = 2".parse().unwrap();
    let engine = Engine::builder().seed(2).settings(settings).build().unwrap();
    assert_eq!((engine.seed(), engine.devices().len()), (2, 3));
}

#[test]
fn an_input_of_another_type_than_was_declared_is_bad_input() {
    let mut g = Graph::new();
    let text = g.input::<String>("text");
    g.input::<ringmail::Value>("anything");
    g.map("len", text, |text| text.len());
    g.output("echo", "anything");
    g.output("length", "len");
    let net = threads(1).load(g).wait().unwrap();
    let error = net.run().input("text", "abc").input("anything", 1u8).wait().unwrap_err();
    assert_eq!(error.to_string(), "the input `text` holds &str, expected alloc::string::String");
    assert_eq!(error.kind(), ringmail::ErrorKind::BadInput);
    net.run().input("text", String::new()).input("anything", 1u8).wait().unwrap();
}

#[test]
fn a_blob_of_another_graph_and_a_misspelt_output_of_a_part_are_refused() {
    let refusal = |g| threads(1).load(g).wait().unwrap_err().to_string();
    let (mut g, stranger) = (Graph::new(), Graph::new().input::<u8>("x"));
    let own = g.input::<u8>("x");
    let mut copy = g.clone();
    copy.map("y", own, |x| *x);
    threads(1).load(copy).wait().unwrap();
    g.map("y", stranger, |x| *x);
    assert_eq!(refusal(g), "a Blob<u8> belongs to another graph");

    let mut g = Graph::new();
    g.include("part", text(r#"op { type: "Relu" input: "x" output: "scores" }"#)).output("score");
    assert_eq!(refusal(g), "the included net has no blob `part/score`; the nearest is `scores`");
}
