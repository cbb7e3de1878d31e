//! What ringmail has no counterpart of: options that are accepted and change nothing, and features that are refused by name.

use ort_sys::OrtApi;

use crate::c::answer;
use crate::status::Status;

pub(crate) fn fill(api: &mut OrtApi) {
    answer!(api; Ok(());
        AddFreeDimensionOverride(options, denotation, size),
        SessionOptionsSetCustomCreateThreadFn(options, create),
        SessionOptionsSetCustomJoinThreadFn(options, join),
        SessionOptionsSetCustomThreadCreationOptions(options, data),
        SetEpDynamicOptions(session, keys, values, len),
        SetGlobalCustomCreateThreadFn(options, create),
        SetGlobalCustomJoinThreadFn(options, join),
        SetGlobalCustomThreadCreationOptions(options, data),
    );
    answer!(api; Err(Status::unsupported("ONNX Runtime's custom operators; use `EngineBuilder::register_onnx`"));
        AddCustomOpDomain(options, domain),
        CreateCustomOpDomain(name, out),
        EnableOrtCustomOps(options),
        RegisterCustomOpsLibrary_V2(options, path),
    );
    answer!(api; Err(Status::unsupported("LoRA adapters in ONNX Runtime's format; give their weights as inputs"));
        CreateLoraAdapter(path, allocator, out),
        CreateLoraAdapterFromArray(bytes, len, allocator, out),
    );
    answer!(api; Err(Status::unsupported("execution providers other than CPU and CUDA"));
        CreateTensorRTProviderOptions(out),
        GetExecutionProviderApi(name, version, out),
        RegisterExecutionProviderLibrary(environment, name, path),
        SessionOptionsAppendExecutionProvider(options, name, keys, values, len),
        SessionOptionsAppendExecutionProvider_MIGraphX(options, provider),
        SessionOptionsAppendExecutionProvider_V2(options, environment, devices, count, keys, values, len),
    );
}
