//! `Load::max_op_threads`.

use std::collections::HashSet;
use std::sync::Mutex;
use std::time::Duration;

use ringmail::{Engine, Graph};

#[test]
fn an_op_has_no_more_workers_than_its_cap_and_does_each_piece_once() {
    let engine = Engine::builder().workers(4).build().unwrap();
    for cap in [1, 2] {
        let mut g = Graph::new();
        let op = g.closure("share", move |cx| {
            let done = Mutex::new(Vec::new());
            cx.split(50, |piece| {
                std::thread::sleep(Duration::from_micros(200));
                done.lock().unwrap().push((piece, std::thread::current().id()));
            });
            let (mut pieces, threads): (Vec<_>, HashSet<_>) = done.into_inner().unwrap().into_iter().unzip();
            pieces.sort_unstable();
            cx.set_output(0, (pieces, threads.len().max(cx.threads())));
            Ok(())
        });
        op.output("seen");
        let outputs = engine.load(g).max_op_threads(cap).wait().unwrap().run().wait().unwrap();
        let (pieces, threads) = outputs.get::<(Vec<usize>, usize)>("seen").unwrap();
        assert!(pieces.iter().copied().eq(0..50));
        assert!(*threads <= cap, "{threads} workers under a cap of {cap}");
    }
}
