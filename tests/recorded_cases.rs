//! Every recorded case gives the answer of Caffe2 or ONNX Runtime, however it is scheduled.

#[path = "support/cases.rs"]
mod cases;

use cases::{check_all, compare};
use ringmail::{Device, Engine, NetType, SanityCheck, Tensor};

fn engine(workers: usize) -> Engine {
    Engine::builder().workers(workers).build().unwrap()
}

#[test]
fn in_order() {
    let engine = engine(2);
    check_all("caffe2", |case| case.check(&engine, |load| load.net_type(NetType::Simple)));
}

#[test]
fn on_one_worker() {
    let engine = engine(1);
    check_all("caffe2", |case| case.check(&engine, |load| load));
}

#[test]
fn on_four_workers() {
    let engine = engine(4);
    check_all("caffe2", |case| case.check(&engine, |load| load));
}

#[test]
fn with_renaming() {
    let engine = engine(4);
    check_all("caffe2", |case| case.check(&engine, |load| load.rename(true)));
}

#[test]
fn on_the_gpus_that_the_net_names() {
    let engine = Engine::builder().simulate_gpus(2).sanity_check(SanityCheck::Always).build().unwrap();
    check_all("caffe2-gpu", |case| case.check(&engine, |load| load));
}

#[test]
fn onnx_models_on_the_cpu_and_on_a_gpu() {
    let engine = Engine::builder().workers(2).simulate_gpus(1).sanity_check(SanityCheck::Always).build().unwrap();
    for device in [Device::CPU, Device::gpu(0)] {
        check_all("onnx", |case| case.check(&engine, |load| load.place(device)));
    }
}

#[test]
fn the_comparison_notices_differences() {
    let agree = |got: f32, want: f32, exact| compare(&Tensor::scalar(got), &Tensor::scalar(want), exact).is_ok();
    assert!(agree(1.0005, 1.0, false) && agree(f32::NAN, -f32::NAN, true));
    assert!(!agree(1.002, 1.0, false) && !agree(1.0, f32::INFINITY, false) && !agree(f32::NAN, 1.0, false));
    assert!(!agree(1f32.next_up(), 1.0, true) && !agree(0.0, -0.0, true));
    assert!(compare(&Tensor::scalar(1i32), &Tensor::scalar(1i64), false).is_err());
}
