//! Decoders whose pasts are in pages and differ in length, against the same models run plainly.

use futures_util::future::join_all;
use ringmail::testing::Sim;
use ringmail::{Device, Engine, ErrorKind, Graph, Load, Net, Session, State, Tensor};

use crate::decoder::*;
use crate::kit::*;
use crate::nets::*;
use crate::support::*;

/// Has sessions with prompts of several lengths take four steps together, and gives the number of runs that those took.
async fn runs_of_four_steps(engine: &Engine, load: Load, plain: &Net) -> usize {
    let (load, runs) = counted(load.max_runs(1).batching(ragged()));
    let net = load.await.unwrap();
    let mut streams = [1, 30, 31, 64].map(|len| (net.session().unwrap(), prompt(len)));
    for (session, tokens) in &streams {
        check_logits(plain, tokens, &read(session, tokens).await.unwrap()).await;
    }
    for count in [1, 1, 6, 1] {
        let step = async |(session, tokens): &mut (Session, Vec<i64>)| {
            tokens.extend(&prompt(tokens.len() + count)[tokens.len()..]);
            read(session, &tokens[tokens.len() - count..]).await.unwrap()
        };
        let logits = join_all(streams.iter_mut().map(step)).await;
        for ((session, tokens), logits) in streams.iter().zip(logits) {
            check_logits(plain, tokens, &logits).await;
            assert_eq!(session.length(), tokens.len());
        }
    }
    drop(streams);
    engine.sleep(ms(1)).await;
    assert_eq!(net.page_bytes(), 0);
    runs() - 4
}

#[test]
fn pasts_of_any_lengths_share_a_run_only_where_padding_is_harmless() {
    use Dialect::*;
    for (dialect, expected) in
        [(Traced, 4), (Standard, 4), (Grouped, 4), (Counting, 16), (Borrowing, 16), (Unmasked, 16)]
    {
        let scenario = async |engine: Engine| {
            let (plain, load) = (engine.load(model_of(dialect)).await?, || decoder(&engine, dialect));
            let (paged, on_gpu) = (|| load().pages(usize::MAX), || load().pages(usize::MAX).place(gpu(0)));
            let ways =
                [load(), paged(), paged().rewrites(false), load().place(gpu(0)), on_gpu(), on_gpu().rewrites(false)];
            for (way, load) in ways.into_iter().enumerate() {
                let expected = if way == 3 { 16 } else { expected };
                assert_eq!(runs_of_four_steps(&engine, load, &plain).await, expected, "{dialect:?}, way {way}");
            }
            Ok(())
        };
        Sim::gpus(1).seeds([0]).compare(dialect == Traced).explore(scenario).unwrap();
    }
}

#[test]
fn a_step_takes_no_page_but_for_its_own_positions_and_forks_share_the_rest() {
    for (dialect, device) in USUAL.into_iter().flat_map(|it| [(it, Device::CPU), (it, gpu(0))]) {
        let engine = simulation(1).build().unwrap();
        let plain = engine.load(model_of(dialect)).wait().unwrap();
        // There is no room for a second copy of the past.
        let net = decoder(&engine, dialect).place(device).pages(2 * 5 * PAGE_BYTES).batching(ragged()).wait().unwrap();
        let (session, mut tokens, pages) = (net.session().unwrap(), prompt(95), || net.page_bytes() / PAGE_BYTES / 2);
        finish(&engine, async {
            read(&session, &tokens[..94]).await.unwrap();
            read(&session, &tokens[94..]).await.unwrap();
            let forks = [session.fork(), session.fork_at(64).unwrap(), session.fork_at(70).unwrap()];
            assert_eq!(pages(), 3);
            for (fork, past, taken) in [(&forks[0], 95, 3), (&forks[1], 64, 4), (&forks[2], 70, 5)] {
                check_logits(&plain, &[&tokens[..past], &[1]].concat(), &read(fork, &[1]).await.unwrap()).await;
                assert_eq!(pages(), taken);
            }

            // The first and the last need a page, and the others have room in theirs.
            let all = join_all(forks.iter().chain([&session]).map(async |it| kind(read(it, &[2]).await))).await;
            assert_eq!(all, [Err(ErrorKind::Overloaded), Ok(()), Ok(()), Err(ErrorKind::Overloaded)]);
            assert_fails(read(&net.session().unwrap(), &[1]).await, "overloaded, with 5120 of 5120 bytes");
            assert_eq!(forks.each_ref().map(Session::length), [96, 66, 72]);

            drop(forks);
            tokens.extend([3, 4]);
            check_logits(&plain, &tokens, &read(&session, &[3, 4]).await.unwrap()).await;
            assert_eq!(pages(), 4);
        });
        session.reset();
        assert_eq!(net.page_bytes(), 0);
    }
}

#[test]
fn paged_state_is_read_saved_and_restored_as_any_other() {
    let (folder, engine) = (tempfile::tempdir().unwrap(), threads(2));
    let (path, load) = (folder.path().join("session"), |device| decoder(&engine, Dialect::Traced).place(device));
    let [paged, dense] = [load(Device::CPU).pages(usize::MAX), load(Device::CPU)].map(|load| load.wait().unwrap());
    let [first, second, third] = [&paged, &dense, &paged].map(|net| net.session().unwrap());
    finish(&engine, read(&first, &prompt(40))).unwrap();
    first.save(&path).wait().unwrap();
    [&second, &third].into_iter().for_each(|session| session.restore(&path).wait().unwrap());
    for session in [&first, &second, &third] {
        finish(&engine, read(session, &[5])).unwrap();
    }
    assert_eq!([state(&first, "past_k"), state(&third, "past_k")], [(); 2].map(|()| state(&second, "past_k")));
    assert_eq!(paged.page_bytes(), 2 * 2 * 2 * PAGE_BYTES);
}

#[test]
fn on_a_gpu_each_step_is_one_launch_however_sessions_come_and_go() {
    for dialect in USUAL {
        let engine = simulation(1).build().unwrap();
        let plain = engine.load(model_of(dialect)).wait().unwrap();
        let net =
            decoder(&engine, dialect).place(gpu(0)).pages(usize::MAX).batching(ragged()).max_runs(1).wait().unwrap();
        finish(&engine, come_and_go(&net, Some(&plain), 30, 4));
        let sessions = [3, 40, 100].map(|len| (net.session().unwrap(), len));
        let step = |count: fn(usize) -> usize| {
            let before = engine.devices()[1].calls().launches;
            finish(
                &engine,
                join_all(sessions.iter().map(async |(it, len)| read(it, &prompt(count(*len))).await.unwrap())),
            );
            engine.devices()[1].calls().launches - before
        };
        step(|len| len);
        // The first may be the first of its bucket.
        assert_eq!([(); 32].map(|()| step(|_| 1))[1..], [1; 31], "{dialect:?}");
    }
}

#[test]
fn state_in_pages_on_a_gpu_is_read_saved_and_restored() {
    for dialect in USUAL {
        let (folder, engine) = (tempfile::tempdir().unwrap(), simulation(1).build().unwrap());
        let (path, plain) = (folder.path().join("session"), engine.load(model_of(dialect)).wait().unwrap());
        let net = decoder(&engine, dialect).place(gpu(0)).pages(usize::MAX).batching(ragged()).wait().unwrap();
        let ([first, second], mut tokens) = ([(); 2].map(|()| net.session().unwrap()), prompt(40));
        finish(&engine, async {
            read(&first, &tokens).await.unwrap();
            first.save(&path).await.unwrap();
            second.restore(&path).await.unwrap();
            for token in 0..3 {
                tokens.push(token);
                for logits in
                    join_all([&first, &second].map(|session| read(session, &tokens[tokens.len() - 1..]))).await
                {
                    check_logits(&plain, &tokens, &logits.unwrap()).await;
                }
            }
        });
        assert_eq!(state(&first, "past_v"), state(&second, "past_v"));
        assert_eq!(net.page_bytes(), 2 * 2 * 2 * PAGE_BYTES);
    }
}

#[test]
fn a_step_that_would_write_over_a_page_on_a_gpu_is_refused() {
    let engine = simulation(1).build().unwrap();
    let net = decoder(&engine, Dialect::Grouped).place(gpu(0)).pages(usize::MAX).wait().unwrap();
    let session = net.session().unwrap();
    finish(&engine, read(&session, &prompt(3))).unwrap();
    let (before, row) = (state(&session, "past_k"), |row: &[i64]| Tensor::new([1, row.len()], row.to_vec()).unwrap());
    let run = session.run().input("input_ids", row(&[1])).input("position_ids", row(&[3]));
    assert_fails(run.input("attention_mask", row(&[1, 1, 0, 0])).wait(), "only right behind a session's own");
    assert_eq!(state(&session, "past_k"), before);
}

#[test]
fn the_bits_of_an_answer_from_4_bit_weights_do_not_depend_on_the_values_of_its_batch_mates() {
    let names = ["0.key", "0.value", "1.key", "1.value"];
    let past = |name: &str| format!("past_key_values.{name}");
    let filled = |len: usize, value: f32| Tensor::new([1, 2, len, 16], vec![value; 32 * len]).unwrap();
    for device in [Device::CPU, gpu(0)] {
        let engine = simulation(1).build().unwrap();
        let graph = Graph::open(data("../decoder/model.onnx")).unwrap();
        let states = names.map(|name| State::appended(format!("present.{name}"), past(name), 2).first(filled(0, 0.0)));
        let load = states.into_iter().fold(engine.load(graph), Load::session_state).place(device);
        let (load, runs) = counted(load.pages(usize::MAX).batching(ragged()));
        let net = load.wait().unwrap();
        let step = async |session: &Session, token: i64| {
            let (row, len) = (|row: Vec<i64>| Tensor::new([1, row.len()], row).unwrap(), session.length());
            let run = session.run().input("input_ids", row(vec![token])).input("attention_mask", row(vec![1; len + 1]));
            run.await.unwrap().tensor("logits").unwrap().clone()
        };
        let logits = [(0.5, 3), (f32::NAN, 9), (-1e30, 20)].map(|(value, token)| {
            let with_past = |len, value| {
                let fork = |it: Session, name| it.fork_with(&past(name), filled(len, value)).unwrap();
                names.into_iter().fold(net.session().unwrap(), fork)
            };
            let sessions = [(with_past(20, value), token), (with_past(5, 0.25), 7), (with_past(2, value), token)];
            let all = || finish(&engine, join_all(sessions.iter().map(|(session, token)| step(session, *token))));
            all();
            let (before, logits) = (runs(), all().swap_remove(1));
            assert_eq!(runs() - before, 1);
            logits
        });
        assert!(logits[0] == logits[1] && logits[0] == logits[2], "on {device}: {logits:?}");
    }
}
