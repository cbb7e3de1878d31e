//! Sessions whose state stays on a CUDA GPU: in pages, or as rows of a batch.

use std::time::Duration;

use futures_util::future::{join_all, try_join_all};
use ringmail::{Batching, Device, Engine, Graph, Load, State, Tensor};

use crate::counts::{counting, counts};
use crate::decoder::*;
use crate::machine::{Machine, assert_mentions, with_gpus};

fn paged(engine: &Engine, dialect: Dialect) -> Load {
    // No session is late for its batch, however busy the machine is.
    let batching = Batching::new(8, Duration::from_millis(200)).ragged("attention_mask", 1);
    decoder(engine, dialect).place(Device::gpu(0)).pages(usize::MAX).batching(batching).max_runs(1)
}

#[test]
fn decoders_in_pages_get_the_logits_of_a_plain_run() {
    Machine::any().run(|| {
        let engine = with_gpus(1).build().unwrap();
        for (dialect, rewrites) in USUAL.map(|it| (it, true)).into_iter().chain([(Dialect::Traced, false)]) {
            let plain = engine.load(model_of(dialect)).wait().unwrap();
            let net = paged(&engine, dialect).rewrites(rewrites).wait().unwrap();
            let mut streams = Vec::from([1, 30, 62].map(|len| (net.session().unwrap(), prompt(len))));
            engine.block_on(async {
                for (session, tokens) in &streams {
                    check_logits(&plain, tokens, &read(session, tokens).await.unwrap()).await;
                }
                // The fork must copy its last page, and the other has the same past in one piece on the host.
                let (whole, tokens) = streams[2].clone();
                let on_host = |name| whole.state(name).unwrap();
                let dense =
                    whole.fork_with("past_k", on_host("past_k")).unwrap().fork_with("past_v", on_host("past_v"));
                streams.extend([(whole.fork_at(40).unwrap(), tokens[..40].into()), (dense.unwrap(), tokens)]);
                for count in [1, 1, 1, 1, 6, 1] {
                    streams.iter_mut().for_each(|(_, tokens)| tokens.extend(&prompt(tokens.len() + count)[..count]));
                    let steps = streams.iter().map(|(session, tokens)| read(session, &tokens[tokens.len() - count..]));
                    for ((_, tokens), logits) in streams.iter().zip(try_join_all(steps).await.unwrap()) {
                        check_logits(&plain, tokens, &logits).await;
                    }
                }
            });
        }
    });
}

#[test]
fn a_thousand_steps_make_no_more_graphs_than_there_are_buckets() {
    counting().run(|| {
        // Up to 1, 2, 4 or 8 rows, of up to 256 or 512 positions.
        const BUCKETS: u64 = 4 * 2;
        let engine = with_gpus(1).build().unwrap();
        let batching = Batching::new(8, Duration::from_millis(5)).ragged("attention_mask", 1);
        let net = paged(&engine, Dialect::Traced).batching(batching).wait().unwrap();
        engine.block_on(come_and_go(&net, None, 1000, 8));
        assert!((4..=BUCKETS).contains(&counts().graphs_made), "{:?}", counts());

        let session = net.session().unwrap();
        let launches = |tokens: &[i64]| {
            let before = counts().launches;
            engine.block_on(read(&session, tokens)).unwrap();
            counts().launches - before
        };
        launches(&prompt(20));
        assert_eq!([(); 40].map(|()| launches(&[1]))[1..], [1; 39]);
    });
}

#[test]
fn a_step_that_would_write_over_a_page_is_refused() {
    Machine::any().run(|| {
        let engine = with_gpus(1).build().unwrap();
        let session = paged(&engine, Dialect::Grouped).wait().unwrap().session().unwrap();
        engine.block_on(read(&session, &prompt(3))).unwrap();
        let keys = || session.state("past_k").unwrap().as_tensor().cloned();
        let (before, row) = (keys(), |row: &[i64]| Tensor::new([1, row.len()], row.to_vec()).unwrap());
        let run = session.run().input("input_ids", row(&[1])).input("position_ids", row(&[3]));
        let refusal = run.input("attention_mask", row(&[1, 1, 0, 0])).wait().unwrap_err();
        assert_mentions(refusal, &["holds 2", "only right behind a session's own"]);
        assert_eq!(keys(), before);
    });
}

#[test]
fn rows_of_state_are_joined_on_their_gpu() {
    Machine::any().run(|| {
        let mut g = Graph::new();
        g.op("Add").inputs(["total", "x"]).output("next");
        let pair = |first: f32, second: f32| Tensor::new([2, 1, 1], vec![first, second]).unwrap();
        let engine = with_gpus(1).build().unwrap();
        let load = engine.load(g).session_state(State::replaced("next", "total").row_axis(1).first(pair(0.0, 100.0)));
        let batching = Batching::new(8, Duration::from_millis(50)).row_axis("x", 1);
        let net = load.outputs([] as [&str; 0]).place(Device::gpu(0)).batching(batching).max_runs(1).wait().unwrap();
        let sessions = [1.0, 2.0, 3.0, 4.0].map(|x| (net.session().unwrap(), x));
        for members in [&[0, 1, 2][..], &[0, 1, 2], &[2, 0], &[1, 3, 2], &[3]] {
            let step = async |&member: &usize| {
                let (session, x) = &sessions[member];
                session.run().input("x", pair(*x, *x)).await.unwrap()
            };
            engine.block_on(join_all(members.iter().map(step)));
        }
        for (session, x) in sessions {
            let total = x * session.steps() as f32;
            assert_eq!(session.state("total").unwrap().as_tensor(), Some(&pair(total, 100.0 + total)));
        }
    });
}

#[test]
fn a_first_prompt_that_is_padded_on_the_right_gets_what_the_cpu_gives() {
    Machine::any().run(|| {
        let engine = with_gpus(1).build().unwrap();
        let [got, expected] = [Device::gpu(0), Device::CPU].map(|device| {
            let session = paged(&engine, Dialect::Grouped).place(device).wait().unwrap().session().unwrap();
            let row = |row: [i64; 5]| Tensor::new([1, 5], row.to_vec()).unwrap();
            let run =
                session.run().input("input_ids", row([3, 1, 4, 1, 5])).input("position_ids", row([0, 1, 2, 3, 4]));
            run.input("attention_mask", row([1, 1, 0, 0, 0])).wait().unwrap().tensor("logits").unwrap().clone()
        });
        crate::cases::compare(&got, &expected, false).unwrap();
    });
}
