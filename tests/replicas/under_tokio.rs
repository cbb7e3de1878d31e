//! Scenarios that have tokio's tasks and timers.

use std::time::Duration;

use ringmail::testing::{ScenarioResult, Sim};
use ringmail::{Engine, Graph, Value};
use tokio::time::{Instant, timeout};

use crate::nets::*;
use crate::support::*;

fn sim() -> Sim {
    Sim::gpus(2).seeds(0..5).op_cost("work", Duration::from_micros(10_300)).with_tokio(PATIENCE)
}

#[test]
fn both_clocks_show_one_time_which_moves_only_when_every_task_is_idle() {
    let scenario = async |engine: Engine| {
        let (epoch, own) = (Instant::now(), engine.clone());
        let ticker = tokio::spawn(async move {
            for tick in 1..=8 {
                tokio::time::sleep(ms(3)).await;
                assert_eq!((own.now(), epoch.elapsed()), (ms(3 * tick), ms(3 * tick)));
            }
        });
        let net = engine.load(scaled()).replicas(["gpus"]).await?;
        let (start, run) = (engine.now(), tokio::spawn(net.run().input("x", floats(&[1.0])).into_future()));
        for _ in 0..500 {
            tokio::task::yield_now().await;
        }
        assert_eq!(engine.now(), start);
        run.await??;
        assert!(engine.now() == epoch.elapsed() && engine.now().as_millis() == 10);
        assert!(timeout(ms(9), ask(&net, 1.0)).await.is_err() && timeout(ms(22), ask(&net, 1.0)).await.is_ok());
        ticker.await?;

        net.run().input("x", floats(&[1.0])).wait()?;
        tokio::time::sleep(ms(20)).await;
        assert_eq!(engine.now(), epoch.elapsed());
        Ok(())
    };
    sim().explore(scenario).unwrap();
}

#[test]
fn an_op_may_await_tokios_timers_and_hosts_keep_the_same_time() {
    let scenario = async |engine: Engine| {
        let mut g = scaled();
        let nap = |cx: &mut ringmail::OpContext<'_>| {
            cx.finish_later(async {
                tokio::time::sleep(ms(50)).await;
                Ok(Vec::<Value>::new())
            });
            Ok(())
        };
        g.closure("nap", nap).input("y").add();
        let net = engine.load(g).outputs(["y"]).replicas(["a"]).await?;
        assert_eq!(tokio::spawn(async move { ask(&net, 1.0).await }).await??, 2.0);
        assert!((ms(60)..ms(65)).contains(&engine.now()), "{:?}", engine.now());
        Ok(())
    };
    sim().hosts(["a"]).compare(false).explore(scenario).unwrap();
}

#[test]
fn a_scenario_that_is_stuck_fails() {
    let error = sim().explore(async |_| std::future::pending().await).unwrap_err();
    assert!(error.to_string().starts_with("the scenario has not ended after 60s"), "{error}");
}

/// Runs one of two nets forty times, as a `select!` chooses, and then fails.
async fn choosing(engine: Engine, is_biased: bool) -> ScenarioResult {
    let load = |device| engine.load(Graph::from_bytes(r#"op { type: "Spin" }"#).unwrap()).place(gpu(device));
    let nets = [load(0).await?, load(1).await?];
    for _ in 0..40 {
        let choice = match is_biased {
            true => tokio::select! { biased; () = async {} => 0, () = async {} => 1 },
            false => tokio::select! { () = async {} => 0, () = async {} => 1 },
        };
        nets[choice].run().await?;
    }
    Err("no".into())
}

#[test]
fn a_failing_seed_that_does_not_replay_says_so_and_why() {
    let message = |is_biased| sim().explore(async |engine| choosing(engine, is_biased).await).unwrap_err().to_string();
    assert_eq!(message(true), "no\nreplay with RINGMAIL_SEED=0");
    let plain = message(false);
    let says_why =
        ["does not replay", "of its history was", "--cfg tokio_unstable"].iter().all(|it| plain.contains(it));
    assert_eq!(says_why, !cfg!(tokio_unstable), "{plain}");
}
