//! A net whose bindings come to have another plan takes nothing of the old one along.

use std::sync::Arc;
use std::time::Duration;

use ringmail_devices::Tensor;
use ringmail_graph::{Plan, Request, import};
use ringmail_ops::{Registry, SerialHost};

use super::binding::Binding;
use super::loaded_plan::{LoadedPlan, PlanSettings};
use crate::{Change, Config, LoadOptions, LoadedNet, Rule, RunRequest, Runtime, block_on};

/// `y = x + 2w`.
const FIRST: &str = "op { type: 'Add' input: ['w', 'w'] output: 'a' } op { type: 'Add' input: ['x', 'a'] output: 'y' }";
/// `y = (x * w * w) + x`. It stands for the same net planned anew, and its answers tell which plan has run.
const SECOND: &str = "op { type: 'Mul' input: ['w', 'w'] output: 'a' } op { type: 'Mul' input: ['x', 'a'] output: 'b' }
                      op { type: 'Add' input: ['b', 'x'] output: 'y' }";

fn plan(text: &str) -> Arc<Plan> {
    let (name, value) = ("w".into(), Tensor::scalar(3f32).into());
    let weights = [(&name, &value)].into_iter().collect();
    let request = Request { workspace: ["w".into()].into(), weights, ..Request::default() };
    Arc::new(Plan::new(import::read_net(text.as_bytes()).unwrap().into(), &Registry::builtin(), &request).unwrap())
}

#[test]
fn a_run_takes_its_steps_its_frame_and_its_folded_weights_from_its_bindings_plan() {
    let runtime = Runtime::new(Config { workers: 1, virtual_time: true, ..Config::default() }).unwrap();
    let (workspace, first, second) = (runtime.new_workspace(), plan(FIRST), plan(SECOND));
    assert!(!first.folded.is_empty() && !second.folded.is_empty());
    let set = |name: &str, value: f32| {
        let change = Change { name: name.into(), value: Tensor::scalar(value).into(), rule: Rule::Overwrite };
        block_on(workspace.change(vec![change])).unwrap();
    };
    set("w", 3.0);
    let net = block_on(LoadedNet::new(&runtime, first.clone(), workspace.clone(), LoadOptions::default())).unwrap();
    // Several, as the first frame is not kept.
    let expect = |y: f32| {
        for _ in 0..3 {
            let request = RunRequest { inputs: vec![Tensor::scalar(10f32).into()], ..RunRequest::default() };
            assert_eq!(block_on(net.run(request)).unwrap()[0].as_tensor(), Some(&Tensor::scalar(y)));
        }
    };
    expect(16.0);

    let old = block_on(net.binding()).unwrap();
    let loaded =
        LoadedPlan::new(second.clone(), runtime.config(), &PlanSettings { workers: 1, costs: Vec::new(), replica: 0 });
    let (id, host) =
        (runtime.services().new_id(), SerialHost::new(runtime.services().memory().clone(), 0, Duration::ZERO));
    let (same_entries, _) = workspace.snapshot(["w"].into_iter());
    net.bindings().start_from(Arc::new(Binding::new(id, loaded, same_entries, Some(&old), &host).unwrap()));
    set("unread", 0.0);
    expect(100.0);
    set("w", 2.0);
    expect(50.0);
    assert!(Arc::ptr_eq(&net.plan(), &second) && Arc::ptr_eq(net.first_plan(), &first));
}
