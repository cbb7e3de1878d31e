//! Recording, saving and loading cost profiles.

use std::time::Duration;

use ringmail::{CostProfile, Device, ErrorKind, Graph, Op, OpContext, OpResult, Schema, ShapeContext};

use crate::{assert_close, devices, predicted, simulation, time};

const STORED: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/data/costs/v1.json");

/// Takes 30 ms, and does not say so.
struct Secretive;

impl Op for Secretive {
    fn run(&self, cx: &mut OpContext<'_>) -> OpResult {
        cx.sleep(Duration::from_millis(30));
        Ok(())
    }

    fn infer(&self, _: &mut ShapeContext<'_>) -> OpResult {
        Ok(())
    }
}

fn secretive(count: usize, level: i64) -> Graph {
    let mut g = Graph::new();
    (0..count).for_each(|_| {
        g.custom_op("Secretive", Schema::new(0..=0, 0..=0).on_gpu(), Secretive).arg("level", level).add()
    });
    g
}

#[test]
fn measurements_add_up_over_devices_and_change_the_placement() {
    let (engine, folder) = (simulation(1, 2).build().unwrap(), tempfile::tempdir().unwrap());
    let (load, path) = (|| engine.load(secretive(3, 1)), folder.path().join("costs.json"));
    assert_eq!(devices(&load().place_auto().plan().unwrap()), [Device::CPU].into());

    let on_cpu = load().wait().unwrap();
    on_cpu.run().wait().unwrap();
    let on_gpu = load().place(Device::gpu(0)).cost_profile(on_cpu.cost_profile()).wait().unwrap();
    on_gpu.run().wait().unwrap();
    on_gpu.cost_profile().save(&path).unwrap();

    let net = load().place_auto().cost_profile(CostProfile::open(&path).unwrap()).wait().unwrap();
    assert_eq!(devices(&net.plan()).len(), 3);
    assert_close(predicted(&net.plan()), 30.0);
    assert_close(30.0, time(&engine, net.run()));
}

#[test]
fn a_file_of_the_first_version_is_still_read() {
    let load = simulation(1, 2).build().unwrap().load(secretive(3, 1)).place_auto();
    assert_close(predicted(&load.cost_profile(CostProfile::open(STORED).unwrap()).plan().unwrap()), 30.0);
}

#[test]
fn a_profile_of_another_net_is_refused() {
    let engine = simulation(1, 0).build().unwrap();
    for (graph, words) in [(secretive(4, 1), "3 ops where this one has 4"), (secretive(3, 2), "arguments differ")] {
        let error = engine.load(graph).cost_profile(CostProfile::open(STORED).unwrap()).wait().unwrap_err();
        assert_eq!(error.kind(), ErrorKind::BadInput);
        assert!(error.to_string().contains("v1.json") && error.to_string().contains(words), "{error}");
    }
}

#[test]
fn a_damaged_or_newer_file_is_refused() {
    let (good, folder) = (std::fs::read_to_string(STORED).unwrap(), tempfile::tempdir().unwrap());
    let cases = [
        (String::new(), "the file is empty"),
        (good[..good.len() / 2].into(), "at line"),
        (r#"{"traceEvents": []}"#.into(), "not a cost profile"),
        (r#"{"format": "ringmail-costs", "version": 2}"#.into(), "has version 2"),
        (good.replace("30000000", "-1"), "at line"),
        (good.replace("gpu:0", "tpu"), "`tpu` is not a device"),
        (good.replace("gpu:0", "cpu"), "two costs for op 0"),
        (good.replace(r#""op": 2"#, r#""op": 3"#), "expected one below 3"),
    ];
    for (text, words) in cases {
        std::fs::write(folder.path().join("bad.json"), text).unwrap();
        let error = CostProfile::open(folder.path().join("bad.json")).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::File);
        assert!(error.to_string().contains("bad.json") && error.to_string().contains(words), "{error}");
    }
}
