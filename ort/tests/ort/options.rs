#![allow(clippy::result_large_err, reason = "the errors of `ort` hold its builder")]

use std::sync::Arc;

use ort::ep::{CPU, CUDA, ExecutionProvider};
use ort::memory::{AllocationDevice, AllocatorType, MemoryInfo, MemoryType};
use ort::session::builder::{GraphOptimizationLevel, PrepackedWeights};
use ort::{ErrorCode, Result};
use ringmail::Device;

use crate::writer::{FLOAT, graph, message, model, nodes, tensor};
use crate::{builder, two_heads, two_heads_graph, vector, y};

#[test]
fn options_that_change_no_answer_are_accepted() -> Result<()> {
    let mut builder = builder()
        .with_execution_providers([CPU::default().build().error_on_failure()])?
        .with_optimization_level(GraphOptimizationLevel::Level3)?
        .with_intra_threads(1)?
        .with_inter_threads(2)?
        .with_parallel_execution(true)?
        .with_memory_pattern(false)?
        .with_deterministic_compute(true)?
        .with_intra_op_spinning(false)?
        .with_config_entry("mlas.disable_kleidiai", "1")?
        .with_dimension_override_by_denotation("DATA_BATCH", 1)?
        .with_prepacked_weights(&PrepackedWeights::new())?
        .clone();
    assert_eq!(y(&mut builder.commit_from_memory(&two_heads())?), [2.0, 4.0]);
    Ok(())
}

#[test]
fn what_is_missing_is_refused_by_name() {
    let custom = builder().with_operator_library("ops.so").err().unwrap();
    assert!(custom.code() == ErrorCode::NotImplemented && custom.message().contains("custom operators"), "{custom}");
    let memory = MemoryInfo::new(AllocationDevice::CUDA, 0, AllocatorType::Device, MemoryType::Default).unwrap_err();
    assert!(memory.message().contains("\"Cuda\""), "{memory}");
    let format = builder().commit_from_memory(b"\0\0\0\0ORTM").unwrap_err();
    assert!(format.message().contains("ONNX Runtime's own format"), "{format}");
    let op = builder().commit_from_memory(&model(graph("x", nodes("Unheard x -> y"), "y")).0).unwrap_err();
    assert!(op.code() == ErrorCode::InvalidGraph && op.message().contains("Unheard"), "{op}");
    let other = builder().commit_from_memory(&two_heads()).unwrap().profiling_start_ns().unwrap_err();
    assert!(other.message().starts_with("ringmail's back end"), "{other}");
}

#[test]
fn weights_can_come_from_the_caller() -> Result<()> {
    let mut replaced = builder().with_initializer("w", vector(&[10.0]).into_dyn())?;
    assert_eq!(y(&mut replaced.commit_from_memory(&two_heads())?), [10.0, 20.0]);

    let location = message().with(1, "location").with(2, "data/w.bin");
    let file = model(two_heads_graph().with(5, tensor("w", FLOAT, &[1]).with(13, location).int(14, 1))).0;
    let with_data = |name| builder().with_external_initializer_file_in_memory(name, Arc::new(3f32.to_le_bytes()));
    assert_eq!(y(&mut with_data("data/w.bin")?.commit_from_memory(&file)?), [3.0, 6.0]);
    assert!(with_data("../w.bin")?.commit_from_memory(&file).unwrap_err().message().contains("without `..`"));
    Ok(())
}

#[test]
fn the_cuda_provider_places_a_net_on_a_gpu_and_profiling_traces_it() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    let on_gpu =
        |id| builder().with_execution_providers([CUDA::default().with_device_id(id).build().error_on_failure()]);
    assert!(on_gpu(1).err().unwrap().message().contains("gpu:1"));
    assert!(CUDA::is_available()? && CPU::is_available()?);

    let mut session = on_gpu(0)?.with_profiling(folder.path().join("trace"))?.commit_from_memory(&two_heads())?;
    assert_eq!(y(&mut session), [2.0, 4.0]);
    let trace = ringmail::trace::Trace::open(session.end_profiling()?).unwrap();
    assert!(trace.runs().any(|run| run.events().iter().any(|event| event.device() == Some(Device::gpu(0)))));
    Ok(())
}
