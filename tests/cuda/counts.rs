//! What a steady run asks of the driver, by the stand-in's own count.

use std::time::Duration;

use futures_util::future::try_join_all;
use ringmail::{Device, Engine, Graph, Net, Tensor};

use crate::machine::{Machine, with_gpus};

const WIDTH: usize = 64;
const LAYERS: usize = 8;

#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Counts {
    pub kernels: u64,
    pub launches: u64,
    events: u64,
    pub graphs_made: u64,
    allocations: u64,
    streams: u64,
    device_bytes: u64,
}

pub fn counts() -> Counts {
    let mut counts = Counts::default();
    // SAFETY: the stand-in is loaded already, and its function fills a struct of this layout.
    unsafe {
        let library = libloading::Library::new("libcuda.so").unwrap();
        library.get::<unsafe extern "C" fn(*mut Counts) -> i32>(b"standin_counts").unwrap()(&mut counts);
    }
    counts
}

pub fn counting() -> Machine {
    Machine::any().switch("COUNT_ONLY", 1)
}

/// Layers with weights, two branches, a look-up that can fail, sizes from the input, and two inputs and outputs.
fn model(engine: &Engine) -> Net {
    let mut g = Graph::new();
    let zeros = |shape: &[usize]| Tensor::zeros(ringmail::DType::F32, shape).unwrap();
    let table = g.state("table", zeros(&[10, WIDTH]));
    let mut x = g.op("Gather").input(table).input("ids").output("looked_up");
    for layer in 0..LAYERS {
        let (w, b) =
            (g.state(format!("w{layer}"), zeros(&[WIDTH, WIDTH])), g.state(format!("b{layer}"), zeros(&[WIDTH])));
        let left = g.op("FC").inputs([x, w, b]).output(format!("left{layer}"));
        let right = g.op("Sub").input(x).input("offset").output(format!("right{layer}"));
        x = g.op("Sum").inputs([left, right]).output(format!("x{layer}"));
    }
    g.op("Shape").input("offset").output("shape");
    g.op("Reshape").input(x).input("shape").outputs(["y", "old_shape"]);
    engine.load(g).outputs(["x0", "y"]).place(Device::gpu(0)).wait().unwrap()
}

fn start(net: &Net, rows: usize) -> ringmail::Run<'_> {
    let offset = Tensor::zeros(ringmail::DType::F32, [rows, WIDTH]).unwrap();
    net.run().input("ids", Tensor::from(vec![0i64; rows])).input("offset", offset)
}

#[test]
fn a_steady_run_is_one_launch_and_three_events_and_makes_nothing() {
    counting().run(|| {
        const RUNS: u64 = 1000;
        let engine = with_gpus(1).build().unwrap();
        let net = model(&engine);
        let run = |times| (0..times).for_each(|_| drop(start(&net, 5).wait().unwrap()));
        run(5);
        let before = counts();
        run(RUNS);
        let (after, told) = (counts(), engine.devices()[1].calls());
        assert_eq!([after.launches - before.launches, after.events - before.events], [RUNS, 3 * RUNS]);
        assert!(after.kernels - before.kernels >= RUNS * 2 * LAYERS as u64);
        assert_eq!([after.graphs_made, after.allocations], [1, before.allocations]);
        assert_eq!([told.kernels, told.launches, told.events], [after.kernels, after.launches, after.events]);
    });
}

#[test]
fn streams_and_graphs_stay_few_under_load() {
    Machine::any().switch("DEVICES", 1).run(|| {
        let engine = with_gpus(1).build().unwrap();
        let net = model(&engine);
        engine.block_on(try_join_all((0..60).map(|_| start(&net, 1).into_future()))).unwrap();
        // Three for each of four runs, one for weights and one for capturing.
        assert!(counts().streams <= 14 && (1..=4).contains(&counts().graphs_made), "{:?}", counts());
    });
}

#[test]
fn shapes_that_grow_leave_little_memory_behind() {
    counting().run(|| {
        const MOST_ROWS: usize = 20_000;
        let engine = with_gpus(1).build().unwrap();
        let net = model(&engine);
        for rows in std::iter::successors(Some(100), |rows| Some(rows + rows / 20)).take_while(|&it| it < MOST_ROWS) {
            (0..2).for_each(|_| drop(start(&net, rows).wait().unwrap()));
        }
        // A run has five such tensors at once, and its graph about as many.
        let tensors = counts().device_bytes as usize / (MOST_ROWS * WIDTH * size_of::<f32>());
        assert!(tensors < 30, "{tensors}");
    });
}

#[test]
fn a_workspace_that_outlives_its_net_gives_its_weights_memory_back() {
    /// Other threads free the memory.
    fn await_memory(is_right: impl Fn(u64) -> bool) {
        let mut looks = (0..6000).inspect(|_| std::thread::sleep(Duration::from_millis(10)));
        assert!(looks.any(|_| is_right(counts().device_bytes)), "{:?}", counts());
    }

    counting().run(|| {
        let engine = with_gpus(1).build().unwrap();
        let net = model(&engine);
        let (workspace, weights) = (net.workspace().clone(), counts().device_bytes);
        (0..5).for_each(|_| drop(start(&net, 5).wait().unwrap()));
        drop(net);
        await_memory(|bytes| bytes <= weights);
        drop(workspace);
        await_memory(|bytes| bytes == 0);
    });
}
