"""The ways of running a workload."""

import functools
import importlib
import os
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

Session = Callable[[list[Any]], Any]


@dataclass(frozen=True)
class Contender:
    wrap: Callable[[Any], Any] = lambda function: function
    device: str = "cpu"
    ours: bool = False
    inference_only: bool = False
    backend: str = "cpu"
    also: tuple[str, ...] = ()  # Workloads that it runs although it is for inference only.

    def sync(self) -> Callable[[], None]:
        """Makes the device available, and returns what ends a step on it."""
        if self.device == "cuda":
            return torch.cuda.synchronize
        if self.device != "lazuli":
            return lambda: None
        importlib.import_module("lazuli").config.backend = self.backend
        return torch.get_device_module("lazuli").synchronize


def _frozen_inductor(function: Any) -> Any:
    importlib.import_module("torch._inductor.config").freezing = True  # type: ignore[attr-defined]
    return torch.compile(function)


def _with_cuda_graphs(function: Any) -> Any:
    return torch.compile(function, mode="reduce-overhead")


def captured(function: Any) -> Any:
    return importlib.import_module("lazuli").capture(function)


def _at_high_precision(function: Any) -> Any:
    torch.set_float32_matmul_precision("high")
    return function


def _models_of(function: Any) -> list[torch.nn.Module]:
    cells = (cell.cell_contents for cell in function.__closure__)
    return [value for value in cells if isinstance(value, torch.nn.Module)]


def _captured_in_int8(function: Any, calibrates: bool = False) -> Any:
    """It is quantized at its first call, whose batch may calibrate it."""
    ready: list[Any] = []

    def run(batch: dict[str, torch.Tensor]) -> torch.Tensor:
        if not ready:
            quantize = importlib.import_module("lazuli").quantize
            for model in _models_of(function):
                quantize(model, "int8", calibration=[batch] if calibrates else None, progress=False)
            ready.append(captured(function))
        return ready[0](batch)

    return run


def _exported(load: Callable[[str], Session], function: Any, calibrates: bool = False) -> Any:
    """Exports a function of a batch to ONNX at its first call, and runs it with a peer."""

    class Wrapper(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.models = torch.nn.ModuleList(_models_of(function))

        def forward(self, batch: dict[str, torch.Tensor]) -> torch.Tensor:
            return function(batch)

    sessions: list[Session] = []

    def run(batch: dict[str, torch.Tensor]) -> torch.Tensor:
        arrays = [value.numpy() for value in batch.values()]
        if not sessions:
            with tempfile.TemporaryDirectory() as folder:
                path = os.path.join(folder, "model.onnx")
                torch.onnx.export(
                    Wrapper().eval(), (), path, kwargs={"batch": batch}, verbose=False
                )
                sessions.append(load(calibrated_onnx(path, [arrays]) if calibrates else path))
        return torch.from_numpy(sessions[0](arrays))

    return run


def calibrated_onnx(path: str, batches: list[list[Any]], **choices: bool) -> str:
    """The path of ONNX Runtime's static quantization of a model, in the form fastest on x86."""
    import onnx
    from onnxruntime import quantization

    model = onnx.load(path)
    del model.graph.value_info[:]
    names = [entry.name for entry in model.graph.input]
    feeds = (dict(zip(names, arrays, strict=True)) for arrays in batches)

    class Reader(quantization.CalibrationDataReader):
        def get_next(self) -> Any:
            return next(feeds, None)

    options = {"per_channel": True, "activation_type": quantization.QuantType.QUInt8}
    quantization.quantize_static(model, path + ".int8.onnx", Reader(), **options | choices)
    return path + ".int8.onnx"


def onnx_runtime(path: str) -> Session:
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    names = [entry.name for entry in session.get_inputs()]
    return lambda arrays: session.run(None, dict(zip(names, arrays, strict=True)))[0]


def _onnx_runtime_in_int8(path: str) -> Session:
    import onnx
    from onnxruntime.quantization import quantize_dynamic

    model = onnx.load(path)
    del model.graph.value_info[:]  # The quantizer transposes weights, and leaves their old shapes.
    quantize_dynamic(model, path + ".int8")
    return onnx_runtime(path + ".int8")


def _openvino(path: str) -> Session:
    import sys

    # Importing the package would load its converter, which reports usage.
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    import openvino

    settings = {
        "INFERENCE_PRECISION_HINT": "f32",
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
        "PERFORMANCE_HINT": "LATENCY",
    }
    request = openvino.Core().compile_model(path, "CPU", settings).create_infer_request()
    return lambda arrays: request.infer(arrays)[0]


CONTENDERS = {
    "eager": Contender(),
    "device": Contender(device="lazuli", ours=True),
    "device_high": Contender(_at_high_precision, "lazuli", ours=True),
    "capture": Contender(captured, "lazuli", True, inference_only=True, also=("recurrent_loop",)),
    "capture_int8": Contender(_captured_in_int8, "lazuli", ours=True, inference_only=True),
    "capture_int8_calibrated": Contender(
        functools.partial(_captured_in_int8, calibrates=True), "lazuli", True, inference_only=True
    ),
    "compile": Contender(functools.partial(torch.compile, backend="lazuli"), ours=True),
    "freeze": Contender(
        functools.partial(torch.compile, backend="lazuli", options={"freeze": True}), ours=True
    ),
    "xla": Contender(device="lazuli", ours=True, backend="xla"),
    "xla_capture": Contender(captured, "lazuli", ours=True, backend="xla"),
    "xla_compile": Contender(
        functools.partial(torch.compile, backend="lazuli"), "lazuli", ours=True, backend="xla"
    ),
    "cuda": Contender(device="cuda"),
    "cuda_inductor": Contender(torch.compile, "cuda"),
    "cuda_graphs": Contender(_with_cuda_graphs, "cuda"),
    "aot_eager": Contender(functools.partial(torch.compile, backend="aot_eager")),
    "inductor": Contender(torch.compile),
    "inductor_freezing": Contender(_frozen_inductor),
    "onnxruntime": Contender(functools.partial(_exported, onnx_runtime), inference_only=True),
    "onnxruntime_int8": Contender(
        functools.partial(_exported, _onnx_runtime_in_int8), inference_only=True
    ),
    "openvino": Contender(functools.partial(_exported, _openvino), inference_only=True),
    **{
        f"{name}_int8_calibrated": Contender(
            functools.partial(_exported, load, calibrates=True), inference_only=True
        )
        for name, load in (("onnxruntime", onnx_runtime), ("openvino", _openvino))
    },
}
