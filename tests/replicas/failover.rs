//! Replicas that are lost, hang or run out of memory.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use futures_util::future::{join, join_all};
use ringmail::testing::{Fault, Network, Sim};
use ringmail::{Batching, Device, Engine, ErrorKind, Graph, Health, State};

use crate::nets::*;
use crate::support::*;

fn four() -> Sim {
    Sim::gpus(4).seeds(0..5).op_cost("work", ms(10))
}

#[test]
fn losing_one_of_four_under_load_fails_no_request_and_changes_no_answer() {
    let faults = [Fault::lose as fn(Device) -> Fault, Fault::hang, Fault::out_of_memory];
    for ((fault, is_lost), is_batched) in
        faults.into_iter().zip([true, true, false]).flat_map(|it| [(it, false), (it, true)])
    {
        let scenario = async |engine: Engine| {
            let load = engine.load(scaled()).replicas(["gpus"]);
            let net = if is_batched { load.batching(Batching::new(2, ms(1))) } else { load }.await?;
            rate(&engine, &net, 24, 120).await?;
            let replicas = net.replicas();
            assert_eq!((net.stats().succeeded(), net.stats().failed()), (120, 0));
            assert_eq!(net.health(), if is_lost { Health::Degraded } else { Health::Healthy });
            assert!((1..=8).contains(&replicas[1].faults()), "{replicas:?}");
            assert_eq!(replicas[1].why_down().is_some_and(|why| why.contains("gpu:1")), is_lost);
            Ok(())
        };
        four().fault(fault(gpu(1)).at_random_time(ms(0)..ms(80))).explore(scenario).unwrap();
    }
}

#[test]
fn in_real_time_too() {
    let engine = Engine::builder().simulate_gpus(4).fault(Fault::lose(gpu(0))).build().unwrap();
    let net = engine.load(scaled()).replicas(["gpus"]).wait().unwrap();
    std::thread::scope(|scope| {
        let run = |x: f32| net.run().input("x", floats(&[x])).deadline(PATIENCE).wait().unwrap();
        for _ in 0..24 {
            scope.spawn(move || {
                (0..20).for_each(|x| assert_eq!(run(x as f32).tensor("y").unwrap(), &floats(&[2.0 * x as f32])))
            });
        }
    });
    assert_eq!((net.stats().succeeded(), net.health()), (480, Health::Degraded));
}

#[test]
fn a_replica_that_has_memory_again_gets_runs_again() {
    let scenario = async |engine: Engine| {
        let net = engine.load(scaled()).replicas(["gpus"]).await?;
        rate(&engine, &net, 8, 40).await?;
        assert_eq!(shares(&net)[0], 0);
        engine.sleep(ms(500)).await;
        assert!(rate(&engine, &net, 8, 200).await? > 360.0);
        Ok(())
    };
    four().fault(Fault::out_of_memory(gpu(0)).heal_after(ms(300))).explore(scenario).unwrap();
}

#[test]
fn a_second_attempt_has_the_same_seed_and_calls_back_once() {
    let noise = |builder: ringmail::EngineBuilder| {
        let mut g = Graph::new();
        let noise = g.op("UniformFill").arg("shape", [4i64]).on(Device::CPU).output("noise");
        g.op("Relu").input(noise).output("y");
        let net = builder.build().unwrap().load(g).replicas(["gpus"]).early_outputs(["noise"]).wait().unwrap();
        let calls = Arc::new(AtomicUsize::new(0));
        let outputs = [(); 2].map(|()| {
            let calls = calls.clone();
            let outputs = net.run().on_ready("noise", move |_| _ = calls.fetch_add(1, Ordering::SeqCst)).wait();
            outputs.unwrap().tensor("y").unwrap().clone()
        });
        assert!(calls.load(Ordering::SeqCst) == 2 && outputs[0] != outputs[1]);
        (outputs, net.replicas()[0].faults())
    };
    assert_eq!(noise(simulation(2).fault(Fault::lose(gpu(0)))), (noise(simulation(2)).0, 1));
}

#[test]
fn the_requests_own_error_is_not_tried_again_and_the_last_replicas_is_given() {
    let engine = simulation(2).fault(Fault::fail_at_fence(gpu(0))).build().unwrap();
    let net = engine.load(scaled()).replicas(["gpus"]).wait().unwrap();
    assert_eq!(engine.block_on(ask(&net, 1.0)).unwrap_err().kind(), ErrorKind::Op);
    assert_eq!((shares(&net), net.replicas()[0].faults()), (vec![0, 0], 0));

    let engine = simulation(2).fault(Fault::lose(gpu(0))).fault(Fault::lose(gpu(1))).build().unwrap();
    let (net, plain) = (engine.load(scaled()).replicas(["gpus"]), engine.load(scaled()).place(gpu(0)));
    let (net, plain) = (net.wait().unwrap(), plain.wait().unwrap());
    assert_eq!(plain.health(), Health::Healthy);
    for outcome in engine.block_on(join_all((0..20).map(|_| ask(&net, 1.0)))) {
        assert!(
            outcome.is_err_and(|error| error.kind() == ErrorKind::DeviceLost && error.to_string().contains("gpu:"))
        );
    }
    assert_eq!((net.health(), plain.health()), (Health::Down, Health::Down));
    assert_eq!(engine.load(scaled()).replicas(["gpus"]).wait().unwrap_err().kind(), ErrorKind::DeviceLost);
    let partly = engine.load(scaled()).replicas(["gpus", "cpu"]).wait().unwrap();
    assert_eq!((engine.block_on(ask(&partly, 1.0)).unwrap(), partly.health()), (2.0, Health::Degraded));
}

#[test]
fn a_session_on_a_lost_gpu_fails_with_its_name_until_it_is_reset() {
    let scenario = async |engine: Engine| {
        let state = State::replaced("y", "x").first(floats(&[1.0]));
        let net = engine.load(scaled()).session_state(state).outputs(["y"]).replicas(["gpus"]).await?;
        let sessions = [(); 4].map(|()| net.session().unwrap());
        let step = || join_all(sessions.iter().map(|session| session.run().into_future()));
        assert!(step().await.iter().all(Result::is_ok));
        engine.sleep(ms(100)).await;
        for _ in 0..2 {
            let errors: Vec<_> = step().await.into_iter().filter_map(Result::err).collect();
            assert!(errors.len() == 1 && errors[0].to_string().contains("gpu:2"), "{errors:?}");
        }
        sessions[2].reset();
        assert!(step().await.iter().all(Result::is_ok));
        Ok(())
    };
    four().fault(Fault::lose(gpu(2)).at_time(ms(50))).explore(scenario).unwrap();
}

#[test]
fn a_host_and_its_gpu_are_down_until_they_answer_again() {
    let scenario = async |engine: Engine| {
        let (net, network) = (engine.load(scaled()).replicas(["a/gpu:0", "b", "gpu:0"]).await?, Network::of(&engine));
        let kill = async {
            engine.sleep(ms(25)).await;
            network.kill("b");
        };
        join(rate(&engine, &net, 12, 60), kill).await.0?;
        assert_eq!(net.replicas().iter().map(|it| it.why_down().is_some()).collect::<Vec<_>>(), [true, true, false]);
        engine.sleep(ms(2000)).await;
        ["a", "b"].iter().for_each(|host| network.restart(host));
        rate(&engine, &net, 12, 200).await?;
        assert_eq!(net.health(), Health::Healthy);
        Ok(())
    };
    let fault = Fault::lose("a/gpu:0".parse().unwrap()).at_time(ms(15)).heal_after(ms(1000));
    four().hosts(["a", "b"]).fault(fault).explore(scenario).unwrap();
}

#[test]
fn runs_that_wait_for_a_replica_end_with_their_deadline_and_are_drained() {
    let scenario = async |engine: Engine| {
        let net = engine.load(scaled()).replicas(["gpus"]).await?;
        let hasty = |_| net.run().input("x", floats(&[1.0])).deadline(ms(5)).into_future();
        assert!(
            join_all((0..40).map(hasty)).await.iter().all(|it| it.as_ref().unwrap_err().kind() == ErrorKind::Deadline)
        );
        let drain = async {
            engine.sleep(ms(1)).await;
            engine.drain(PATIENCE).await;
        };
        join(rate(&engine, &net, 60, 60), drain).await.0?;
        assert!(net.replicas().iter().all(|replica| replica.runs_in_flight() == 0));
        Ok(())
    };
    four().explore(scenario).unwrap();
}
