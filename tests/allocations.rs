//! A steady run allocates almost nothing. This is a process of its own, so that no other test's memory is counted.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use ringmail::{Engine, Graph, Net, Tensor};

struct Counting;

static CALLS: AtomicUsize = AtomicUsize::new(0);
static BYTES: AtomicUsize = AtomicUsize::new(0);
static FREED: AtomicUsize = AtomicUsize::new(0);

// SAFETY: it passes every call on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        CALLS.fetch_add(1, SeqCst);
        BYTES.fetch_add(layout.size(), SeqCst);
        // SAFETY: the caller upholds the same contract.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        FREED.fetch_add(layout.size(), SeqCst);
        // SAFETY: the caller upholds the same contract.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// The calls and bytes of the leanest of a few runs. Workers that are still starting up add to the others.
fn steady_cost(net: &Net, x: &Tensor) -> (usize, usize) {
    let one_run = |_| {
        let before = (CALLS.load(SeqCst), BYTES.load(SeqCst));
        net.run().input("x", x.clone()).wait().unwrap();
        (CALLS.load(SeqCst) - before.0, BYTES.load(SeqCst) - before.1)
    };
    (0..20).map(one_run).min().unwrap()
}

/// Tests that ran side by side would count each other's memory.
#[test]
fn memory_is_spared() {
    steady_runs_reuse_their_memory();
    packed_weights_replace_the_originals();
}

fn packed_weights_replace_the_originals() {
    const WEIGHT_BYTES: usize = 512 * 512 * 4;
    let (engine, live) = (Engine::builder().workers(1).build().unwrap(), || BYTES.load(SeqCst) - FREED.load(SeqCst));
    let (mut layers, before) = (Graph::new(), live());
    let mut x = layers.input::<Tensor>("x");
    for layer in 0..4 {
        let w = layers.state(format!("w{layer}"), Tensor::new([512, 512], vec![0.5f32; 512 * 512]).unwrap());
        x = layers.op("Gemm").inputs([x, w]).output(format!("y{layer}"));
    }
    let net = engine.load(layers).wait().unwrap();
    net.run().input("x", Tensor::new([4, 512], vec![1.0f32; 2048]).unwrap()).wait().unwrap();
    assert!(live() - before < 5 * WEIGHT_BYTES, "{} bytes for four weights of {WEIGHT_BYTES}", live() - before);
}

fn steady_runs_reuse_their_memory() {
    let engine = Engine::builder().workers(1).build().unwrap();

    let mut tiny_ops = Graph::new();
    (0..1000).for_each(|_| _ = tiny_ops.op("Add").inputs(["x", "x"]).output("x"));
    let (calls, _) = steady_cost(&engine.load(tiny_ops).wait().unwrap(), &Tensor::from(vec![0.0f32; 8]));
    assert!(calls <= 10, "{calls} allocations for 1,000 small ops");

    let mut closures = Graph::new();
    let x = closures.input::<Tensor>("x");
    let first = closures.map("length", x, Tensor::len);
    let (mut one, mut other) = (first, first);
    for _ in 0..500 {
        (one, other) = (closures.map("sum", (one, other), |(a, b)| a ^ b), closures.map("next", one, |a| a + 1));
    }
    for workers in [1, 2] {
        let net = Engine::builder().workers(workers).build().unwrap().load(closures.clone()).wait().unwrap();
        let (calls, _) = steady_cost(&net, &Tensor::from(vec![0.0f32; 8]));
        assert!(calls <= 10, "{calls} allocations for 1,000 closures on {workers} workers");
    }

    let mut layers = Graph::new();
    layers.state("w", Tensor::new([16, 16, 3, 3], vec![0.01f32; 2304]).unwrap());
    for _ in 0..3 {
        layers.op("Conv").inputs(["x", "w"]).arg("kernel", 3).arg("pad", 1).output("y");
        layers.op("Relu").input("y").output("y");
        layers.op("MaxPool").input("y").arg("kernel", 3).arg("pad", 1).output("x");
    }
    let image = Tensor::new([1, 16, 32, 32], vec![1.0f32; 16384]).unwrap();
    let (_, bytes) = steady_cost(&engine.load(layers).wait().unwrap(), &image);
    assert!(bytes < 16384, "{bytes} bytes for layers of 65,536 bytes each");
}
