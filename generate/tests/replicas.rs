//! Generating on replicas, one of which is lost.

use std::time::Duration;

use futures_util::TryStreamExt;
use futures_util::future::try_join_all;
use ringmail::testing::Fault;
use ringmail::{Device, Engine, Health};
use ringmail_generate::{Folder, Generator, Options};

const DATA: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/data/decoder");

#[test]
fn streams_spread_over_the_gpus_and_resume_elsewhere_with_the_same_tokens() {
    let recorded = |name: &str| -> Vec<Vec<u32>> {
        serde_json::from_slice(&std::fs::read(format!("{DATA}/{name}")).unwrap()).unwrap()
    };
    for (fault, health) in
        [(Fault::lose as fn(Device) -> Fault, Health::Degraded), (Fault::out_of_memory, Health::Healthy)]
    {
        let builder = Engine::builder().simulate_gpus(2).virtual_time(true).seed(1);
        let builder = builder.op_cost("Gather", Duration::from_millis(100));
        let engine = builder.fault(fault(Device::gpu(0)).at_time(Duration::from_millis(900))).build().unwrap();
        let folder = Folder::open(DATA).unwrap();
        let generator =
            engine.block_on(Generator::load_with(&engine, &folder, |load| load.replicas(["gpus"]))).unwrap();

        let options = Options::new().max_tokens(12).ignore_eos(true);
        let start = |prompt| generator.generate(prompt, &options).unwrap().map_ok(|token| token.id).try_collect();
        let got: Vec<Vec<u32>> =
            engine.block_on(try_join_all(recorded("prompts.json").into_iter().map(start))).unwrap();
        assert_eq!(got, recorded("greedy.json"));
        let first = &generator.net().replicas()[0];
        assert!(first.succeeded() > 0 && first.faults() > 0, "{first:?}");
        assert_eq!(generator.net().health(), health);
    }
}
