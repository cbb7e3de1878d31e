use crate::folder::{Folder, assert_mentions};

const AUTO: &str = "--place auto --simulate-gpus 4 --virtual-time --workers 2";

#[test]
fn a_run_ends_near_the_bound_and_when_the_plan_says() {
    // Twelve chains of twenty, each op also reading from the chain beside it.
    let ms = |op: usize| 1 + op * op * 7 % 19;
    let op = |op: usize| {
        let inputs =
            [12, 13].into_iter().filter_map(|back| op.checked_sub(back)).map(|parent| format!("input: 'b{parent}' "));
        format!(
            "op {{ type: 'Sleep' {} output: 'b{op}' arg {{ name: 'ms' i: {} }} }}\n",
            inputs.collect::<String>(),
            ms(op)
        )
    };
    let folder = Folder::with(&[("net", &(0..240).map(op).collect::<String>())]);
    let plan = folder.json(&format!("plan net {AUTO}"));
    let taken = folder.json(&format!("run net {AUTO}"))["elapsed_us"].as_f64().unwrap();
    assert!(taken <= 1.1 * 1e3 * (0..240).map(ms).sum::<usize>() as f64 / 6.0, "{taken}");
    assert!((plan["predicted_us"].as_f64().unwrap() / taken - 1.0).abs() <= 0.05, "{}", plan["predicted_us"]);
    assert!(plan["ops"][239]["predicted_end_us"].as_f64() > plan["ops"][239]["predicted_start_us"].as_f64());

    let text = folder.expect(0, &format!("plan net {AUTO}")).stdout;
    assert_mentions(&text, &["predicted to take", "on cpu, ", "240 stated", "end soonest"]);
    assert!(folder.json("plan net")["predicted_us"].is_null());
}

#[test]
fn a_plan_knows_the_shapes_that_an_init_net_gives() {
    let fill = |name: &str, shape: &str| {
        format!("op {{ type: 'XavierFill' output: '{name}' arg {{ name: 'shape' ints: {shape} }} }}")
    };
    let init = fill("x", "[512, 512]") + &fill("w", "[512, 512]") + &fill("b", "512");
    let folder = Folder::with(&[("init", &init), ("net", "op { type: 'FC' input: ['x', 'w', 'b'] output: 'y' }")]);
    let plan = folder.json(&format!("plan net --init init {AUTO}"));
    assert_eq!(plan["ops"][0]["device"], "gpu:0");
    assert_mentions(&plan["notes"].to_string(), &["1 estimated from shapes", "gpu:0, 3.0 MiB of"]);
}

#[test]
fn stages_and_replicas_use_every_gpu() {
    let sleep =
        |op: usize| format!("op {{ type: 'Sleep' input: 't{op}' output: 't{}' arg {{ name: 'ms' i: 5 }} }}", op + 1);
    let folder = Folder::with(&[("net", &(0..8).map(sleep).collect::<String>().replace("input: 't0' ", ""))]);
    let flags = "--simulate-gpus 4 --virtual-time --workers 1";
    let plan = folder.json(&format!("plan net --place throughput {flags}"));
    assert_eq!(plan["predicted_runs_per_s"].as_f64().map(f64::round), Some(100.0));
    assert!(plan["ops"][7]["device"] == "gpu:3" && plan["predicted_bytes"]["gpu:3"].as_u64() > Some(0));
    for way in ["--place throughput", "--replica gpus"] {
        let bench = folder.json(&format!("bench net {way} --runs 200 --concurrency 20 {flags}"));
        assert!(bench["runs_per_s"].as_f64() > Some(85.0), "{way}: {bench}");
    }
}

#[test]
fn costs_are_saved_and_loaded() {
    let folder = Folder::with(&[("net", "op { type: 'Spin' output: 'a' }"), ("other", "op { type: 'Spin' }")]);
    for command in ["run net", "bench net --runs 3"] {
        folder.write("costs.json", "");
        folder.expect(0, &format!("{command} --simulate-gpus 1 --save-costs costs.json"));
        assert_mentions(&folder.expect(0, &format!("plan net {AUTO} --costs costs.json")).stdout, &["1 measured"]);
    }
    assert_mentions(&folder.expect(2, "run other --costs costs.json").stderr, &["costs.json", "another net"]);
    assert_mentions(&folder.expect(2, "run net --costs net").stderr, &["not a cost profile"]);
    assert_mentions(&folder.expect(2, "run net --save-costs missing/costs.json").stderr, &["cannot write"]);
}
