//! Workspaces in safetensors files.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

use ringmail::{DType, Tensor, Workspace, bf16};

fn workspace() -> Workspace {
    crate::engine().new_workspace()
}

fn sample() -> Vec<(&'static str, Tensor)> {
    vec![
        ("empty", Tensor::zeros(DType::F64, [0, 3]).unwrap()),
        ("flags", Tensor::from(vec![true, false])),
        ("gpu_0/wé", Tensor::new([2, 2], vec![1.0f32, -2.0, 0.5, 4.0]).unwrap()),
        ("half", Tensor::from(vec![bf16::ONE])),
        ("step", Tensor::scalar(1i64 << 40)),
    ]
}

fn assert_holds_sample(workspace: &Workspace) {
    assert_eq!(workspace.names(), sample().iter().map(|(name, _)| *name).collect::<Vec<_>>());
    sample().into_iter().for_each(|(name, tensor)| assert_eq!(workspace.tensor(name).unwrap(), tensor));
}

#[tokio::test]
async fn a_saved_workspace_comes_back_whole() {
    let (folder, saved, restored) = (tempfile::tempdir().unwrap(), workspace(), workspace());
    let path = folder.path().join("state.safetensors");
    sample().into_iter().fold(saved.swap(), |swap, (name, tensor)| swap.insert(name, tensor)).await.unwrap();
    saved.save(&path).await.unwrap();
    restored.restore(&path).await.unwrap();
    assert_holds_sample(&restored);
}

#[test]
fn a_checkpoint_of_version_1_opens() {
    let restored = workspace();
    restored.restore(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/data/checkpoints/v1.safetensors")).wait().unwrap();
    assert_holds_sample(&restored);
}

#[test]
fn what_cannot_be_saved_or_read_is_named_and_nothing_changes() {
    let (folder, workspace) = (tempfile::tempdir().unwrap(), workspace());
    let path = folder.path().join("state.safetensors");
    workspace.swap().insert("w", Tensor::scalar(1i32)).insert("cache", 5u8).wait().unwrap();
    workspace.save_only(&path, ["w"]).wait().unwrap();
    let good = std::fs::read(&path).unwrap();
    assert!(
        workspace
            .save(&path)
            .wait()
            .unwrap_err()
            .to_string()
            .ends_with("`cache` holds u8, expected a tensor of numbers")
    );
    assert_eq!(
        workspace.save_only(&path, ["ww"]).wait().unwrap_err().to_string(),
        "the workspace has no `ww`; the nearest is `w`"
    );
    assert_eq!(std::fs::read(&path).unwrap(), good);

    workspace.swap().insert("w", Tensor::scalar(2i32)).wait().unwrap();
    let refusal = |bytes: &[u8]| {
        std::fs::write(&path, bytes).unwrap();
        workspace.restore(&path).wait().unwrap_err().to_string()
    };
    (1..good.len()).for_each(|len| assert!(refusal(&good[..len]).contains("state.safetensors: it is cut off")));
    let mut newer = good.clone();
    newer[good.windows(3).position(|bytes| bytes == b"\"1\"").unwrap() + 1] = b'2';
    assert!(refusal(&newer).ends_with("it needs a newer ringmail"));
    assert_eq!(workspace.tensor("w").unwrap(), Tensor::scalar(2i32));
}

#[test]
fn a_checkpoint_of_another_net_is_refused() {
    let (folder, other) = (tempfile::tempdir().unwrap(), workspace());
    let path = folder.path().join("other.safetensors");
    other.swap().insert("w", Tensor::from(vec![1f32; 3])).insert("v", Tensor::scalar(1f32)).wait().unwrap();
    let mut g = ringmail::Graph::from_bytes(r#"op { type: "Relu" input: "w" output: "y" }"#).unwrap();
    g.state("w", Tensor::from(vec![2f32; 2]));
    let net = crate::engine().load(g).wait().unwrap();
    for (names, why) in [
        (&["w", "v"][..], "other.safetensors: the new `w` is float32[3], expected float32[2]"),
        (&["v"], "other.safetensors: the workspace has none of its blobs, such as `v`"),
    ] {
        other.save_only(&path, names).wait().unwrap();
        let error = net.workspace().restore(&path).wait().unwrap_err().to_string();
        assert!(error.contains(why), "{error}");
        assert_eq!(net.workspace().names(), ["w"]);
    }
}

const SAVE_TO: &str = "RINGMAIL_TEST_SAVE_TO";
const LEN: usize = 1 << 20;

#[test]
fn a_process_killed_in_mid_checkpoint_leaves_a_whole_one() {
    if let Ok(path) = std::env::var(SAVE_TO) {
        let workspace = workspace();
        for number in 0..10_000i32 {
            workspace
                .swap()
                .insert("a", Tensor::from(vec![number; LEN]))
                .insert("b", Tensor::from(vec![number; LEN]))
                .wait()
                .unwrap();
            workspace.save(&path).wait().unwrap();
            println!("saved");
        }
        return;
    }
    let mut interrupted = 0;
    for _ in 0..50 {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("state.safetensors");
        let mut child = Command::new(std::env::current_exe().unwrap());
        child.args(["a_process_killed_in_mid_checkpoint", "--nocapture"]).env(SAVE_TO, &path).stdout(Stdio::piped());
        let mut child = child.spawn().unwrap();
        let mut lines = BufReader::new(child.stdout.take().unwrap()).lines();
        assert!(lines.any(|line| line.unwrap().ends_with("saved")));
        // The next checkpoint is under way while its temporary file is there.
        let is_writing = || std::fs::read_dir(folder.path()).unwrap().count() > 1;
        while !is_writing() && child.try_wait().unwrap().is_none() {}
        child.kill().unwrap();
        child.wait().unwrap();
        interrupted += usize::from(is_writing());

        let restored = workspace();
        restored.restore(&path).wait().unwrap();
        let (a, b) = (restored.tensor("a").unwrap(), restored.tensor("b").unwrap());
        assert!(a == b && a == Tensor::from(vec![a.as_slice::<i32>().unwrap()[0]; LEN]));
        if interrupted == 3 {
            return;
        }
    }
    panic!("only {interrupted} kills came in mid-checkpoint");
}
