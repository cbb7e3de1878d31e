//! Generating on replicas, one of which is lost.

use std::time::Duration;

use futures_util::future::try_join_all;
use futures_util::{FutureExt, TryStreamExt};
use ringmail::testing::Fault;
use ringmail::{Device, Engine, ErrorKind, Health};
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

/// Two GPUs with pages for one stream of 12 tokens, of which the first is lost at 0.55 s.
fn losing_a_gpu() -> (Engine, Generator) {
    let builder = Engine::builder().simulate_gpus(2).virtual_time(true).seed(1);
    let builder = builder.op_cost("Gather", Duration::from_millis(100));
    let engine = builder.fault(Fault::lose(Device::gpu(0)).at_time(Duration::from_millis(550))).build().unwrap();
    let (folder, page_bytes) = (Folder::open(DATA).unwrap(), 2 * 2 * 2 * 32 * 16 * 4);
    let loading = Generator::load_with(&engine, &folder, |load| load.replicas(["gpus"]).pages(2 * page_bytes));
    let generator = engine.block_on(loading).unwrap();
    (engine, generator)
}

#[test]
fn a_stream_that_resumes_keeps_its_pages_while_another_waits_for_them() {
    let (engine, generator) = losing_a_gpu();
    let options = Options::new().max_tokens(12).ignore_eos(true);
    let mut first = generator.generate([16], &options.clone().no_wait(true)).unwrap();
    engine.block_on(first.next()).unwrap().unwrap();
    let mut second = generator.generate([16], &options).unwrap();
    assert!(second.next().now_or_never().is_none());
    let rest: Vec<_> = engine.block_on(first.try_collect()).unwrap();
    assert_eq!((rest.len(), generator.net().health()), (11, Health::Degraded));
}

#[test]
fn a_stream_does_not_resume_with_other_weights() {
    let (engine, generator) = losing_a_gpu();
    let mut stream = generator.generate([16], &Options::new().max_tokens(12).ignore_eos(true)).unwrap();
    engine.block_on(stream.next()).unwrap().unwrap();
    let workspace = generator.net().workspace();
    let name = &workspace.names()[0];
    workspace.swap().set(name, workspace.tensor(name).unwrap()).wait().unwrap();
    let error = engine.block_on(stream.try_collect::<Vec<_>>()).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::DeviceLost);
}
