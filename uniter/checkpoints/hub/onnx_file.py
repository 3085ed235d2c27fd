"""An export's network as model.onnx, and running that file in ONNX Runtime."""

import importlib.util
import logging
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path

import torch
from torch import Tensor, nn

from uniter.errors import RunError
from uniter_data import InputError
from uniter_data.errors import first_line

ONNX_FILE, _OUTPUT = "model.onnx", "logits"
_OPSET = 18


def require_onnx() -> None:
    for package in ("onnx", "onnxscript", "onnxruntime"):
        if importlib.util.find_spec(package) is None:
            raise InputError(f"--format onnx needs {package}. Run `pip install '.[onnx]'`.")


class _Logits(nn.Module):
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, inputs: Mapping[str, Tensor]) -> Tensor:
        return self.network(**inputs).logits


def write_onnx(network: nn.Module, inputs: Mapping[str, Tensor], folder: Path) -> None:
    """`inputs` are a batch of the processor's. Its size and its two lengths stay free."""
    axes = {name: {0: "batch", 1: "regions" if "region" in name else "tokens"} for name in inputs}
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                _Logits(network).eval(),
                kwargs={"inputs": dict(inputs)},
                input_names=list(inputs),
                output_names=[_OUTPUT],
                dynamic_shapes={"inputs": axes},
                opset_version=_OPSET,
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = error.__cause__ if isinstance(error.__cause__, Exception) else error
        raise RunError(
            f"torch cannot write this network as ONNX ({first_line(cause)}). "
            "Upgrade torch and onnxscript, or use --format transformers."
        ) from None
    assert program is not None
    for node in program.model.graph.all_nodes():  # or their stack traces would name our folders
        node.metadata_props.clear()
    program.model.graph.metadata_props.clear()
    program.save(folder / ONNX_FILE)


def in_onnx_runtime(folder: Path) -> Callable[[Mapping[str, Tensor]], Tensor]:
    """A function from the processor's batch to the logits."""
    from onnxruntime import InferenceSession

    session = InferenceSession(folder / ONNX_FILE, providers=["CPUExecutionProvider"])

    def logits_of(inputs: Mapping[str, Tensor]) -> Tensor:
        arrays = {name: tensor.numpy() for name, tensor in inputs.items()}
        return torch.from_numpy(session.run([_OUTPUT], arrays)[0])

    return logits_of
