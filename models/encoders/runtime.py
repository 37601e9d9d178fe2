"""Creates ONNX Runtime sessions."""

import onnxruntime

_CPU_PROVIDER = "CPUExecutionProvider"
_CUDA_PROVIDER = "CUDAExecutionProvider"
_LOG_SEVERITY_ERROR = 3


def create_onnx_session(graph: bytes, thread_count: int = 1) -> onnxruntime.InferenceSession:
    providers = select_execution_providers(graph, onnxruntime.get_available_providers())
    session = onnxruntime.InferenceSession(graph, _make_session_options(thread_count), providers)
    if providers == [_CPU_PROVIDER]:
        # The session retains the serialized graph only to fall back to another provider.
        session.disable_fallback()
        session._model_bytes = None
    return session


def select_execution_providers(graph: bytes, available_providers: list[str]) -> list[str]:
    """Return the providers for `graph` in order of preference: CUDA only for a float graph.

    CUDA's MatMulInteger rejects the uint8 activations of dynamic int8 quantization, so each such
    node would be copied to the CPU and back.
    """
    if _CUDA_PROVIDER in available_providers and b"MatMulInteger" not in graph:
        return [_CUDA_PROVIDER, _CPU_PROVIDER]
    return [_CPU_PROVIDER]


def read_onnx_metadata(graph: bytes) -> dict[str, str]:
    """Return the metadata properties of `graph`, and validate it without optimizing it."""
    options = _make_session_options(thread_count=1)
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.add_session_config_entry("session.disable_prepacking", "1")
    session = onnxruntime.InferenceSession(graph, options, [_CPU_PROVIDER])
    return dict(session.get_modelmeta().custom_metadata_map)


def _make_session_options(thread_count: int) -> onnxruntime.SessionOptions:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = thread_count
    options.log_severity_level = _LOG_SEVERITY_ERROR
    # Idle threads would otherwise spin on cores that decoding needs.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return options
