"""The optimizer, clipping and loss scaling."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from uniter.config.schema import TrainingConfig
from uniter.runtime.device import Compute
from uniter.runtime.graphs import Graphs, Stages
from uniter.training.muon import Muon, is_hidden_matrix
from uniter.training.schedule import rate_at
from uniter_data import InputError
from uniter_model.pretraining import TASK_HEADS

_EMBEDDINGS = "uniter.embeddings.word_embeddings."


class GradientNorms(NamedTuple):
    """Before clipping. They are not finite on an overflow."""

    parameters: Sequence[nn.Parameter]
    values: Tensor  # the whole gradient's, then each parameter's, and then maybe unused room


class Optimizer:
    """A parameter without a gradient is left alone: no decay and no momentum."""

    def __init__(
        self,
        model: nn.Module,
        config: TrainingConfig,
        compute: Compute,
        graphs: Graphs | None = None,
    ) -> None:
        self._config = config
        self._parameters = dict(model.named_parameters())
        kinds = {p: _kind(name, p, config) for name, p in self._parameters.items()}
        groups = [
            {
                "params": [p for p, kind in kinds.items() if kind == (factor, decays, muon)],
                "weight_decay": config.weight_decay * decays,
                "rate_factor": factor,
                "muon": muon,
            }
            for factor in dict.fromkeys([1, config.lr_mul, config.embedding_lr_mul])
            for decays, muon in ((True, False), (False, False), (True, True))
            if (factor, decays, muon) in kinds.values()
        ]
        self.scaler = torch.amp.GradScaler(compute.device.type, enabled=compute.precision == "fp16")
        # Only torch's fused optimizers take the rate, and skip an overflow, on the device.
        is_fused = config.optim in ("adamw", "adam", "muon")
        self._graphs = graphs if graphs and is_fused else Graphs()
        self.muon_precision = _muon_precision(config, compute)
        self._inner = _build(groups, config, self.muon_precision)
        dtype = torch.float32 if compute.is_gpu else torch.float64
        self._rates = {
            factor: torch.zeros((), dtype=dtype, device=compute.device) if is_fused else None
            for factor, *_ in kinds.values()
        }
        self._stages: dict[tuple[tuple[int, int], ...], Stages] = {}
        self._norms = torch.zeros(1 + len(self._parameters), device=compute.device)

    def rate_at(self, step: int) -> float:
        return rate_at(step, self._config)

    def figures(self, step: int) -> dict[str, float]:
        """Return the rate and loss scale for the log. Reading the scale waits for the device."""
        scale = {"loss_scale": self.scaler.get_scale()} if self.scaler.is_enabled() else {}
        return {"learning_rate": self.rate_at(step), **scale}

    def step(self, step: int) -> GradientNorms:
        """Apply and clear the gradients."""
        rate = self.rate_at(step)
        rates = {k: k * rate if t is None else t.fill_(k * rate) for k, t in self._rates.items()}
        for group in self._inner.param_groups:
            group["lr"] = rates[group["rate_factor"]]
        moving = {p: p.grad for p in self._parameters.values() if p.grad is not None}
        norms = self._replay(moving) if self._graphs.captures else self._apply(list(moving))
        for parameter in moving:
            parameter.grad = None
        return GradientNorms(list(moving), norms)

    def _apply(self, moving: list[nn.Parameter]) -> Tensor:
        self.scaler.unscale_(self._inner)
        each = (
            norms_of([p.grad for p in moving if p.grad is not None]) if moving else self._norms[:0]
        )
        norm = torch.linalg.vector_norm(each)
        if self._config.grad_norm > 0 and self._config.optim != "fused_lamb":
            nn.utils.clip_grads_with_norm_(moving, self._config.grad_norm, norm, foreach=True)
        self.scaler.step(self._inner)
        self.scaler.update()
        return torch.cat([norm[None], each])

    def _replay(self, moving: Mapping[nn.Parameter, Tensor]) -> Tensor:
        """A graph for each set of parameters, and of the places where their gradients lie."""
        key = tuple((id(parameter), grad.data_ptr()) for parameter, grad in moving.items())
        stages = self._stages.setdefault(key, Stages(self._graphs))
        parts = [partial(self._apply_in_place, list(moving))]
        # torch refuses to capture without this flag, and warns of any other step with it.
        for group in self._inner.param_groups:
            group["capturable"] = self._norms.is_cuda
        stages.prepare(parts)
        for group in self._inner.param_groups:
            group["capturable"] = False
        stages.run(parts, 0)
        return self._norms.clone()

    def _apply_in_place(self, moving: list[nn.Parameter]) -> None:
        self._norms[: 1 + len(moving)].copy_(self._apply(moving))

    def state_dict(self, on_cpu: bool = True) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """Tensors by parameter name, and the rest in a form for JSON."""
        tensors = {
            f"{name}/{key}": value.detach().cpu() if on_cpu else value.detach()
            for name, parameter in self._parameters.items()
            for key, value in self._inner.state.get(parameter, {}).items()
        }
        # apex counts steps for each group, not for each parameter.
        steps = [int(group.get("step", 0)) for group in self._inner.param_groups]
        return tensors, {"scaler": self.scaler.state_dict(), "group_steps": steps}

    def load_state_dict(self, tensors: Mapping[str, Tensor], rest: Mapping[str, Any]) -> None:
        ordered = [p for group in self._inner.param_groups for p in group["params"]]
        number_of = {id(parameter): number for number, parameter in enumerate(ordered)}
        saved = self._inner.state_dict()
        for full_name, value in tensors.items():
            name, key = full_name.rsplit("/", 1)
            saved["state"].setdefault(number_of[id(self._parameters[name])], {})[key] = value
        for group, steps in zip(saved["param_groups"], rest["group_steps"]):
            if steps:
                group["step"] = steps
        self._inner.load_state_dict(saved)
        self._stages = {}  # their graphs update the tensors that have just been replaced
        self.scaler.load_state_dict(rest["scaler"])


def norms_of(tensors: Sequence[Tensor]) -> Tensor:
    """(len(tensors),), in one launch."""
    return torch.stack(torch._foreach_norm(list(tensors)))


def _kind(name: str, parameter: Tensor, config: TrainingConfig) -> tuple[float, bool, bool]:
    """Return a parameter's factor on the rate, whether it decays, and whether Muon takes it."""
    factors = {f"{TASK_HEADS}.": config.lr_mul, _EMBEDDINGS: config.embedding_lr_mul}
    factor = next((factor for start, factor in factors.items() if name.startswith(start)), 1)
    # Biases and LayerNorm gains are the one-dimensional parameters.
    return factor, parameter.dim() > 1, config.optim == "muon" and is_hidden_matrix(name, parameter)


def _muon_precision(config: TrainingConfig, compute: Compute) -> str:
    """In float32, orthogonalising would take a GPU longer than all the rest of the update."""
    if config.muon_precision != "auto":
        return config.muon_precision
    return "bf16" if config.optim == "muon" and compute.is_mixed and compute.has_bf16 else "fp32"


def _build(groups: list[dict[str, Any]], config: TrainingConfig, muon_precision: str) -> Any:
    common: dict[str, Any] = {"lr": config.learning_rate, "betas": config.betas}
    if config.optim == "adamw":
        return torch.optim.AdamW(groups, eps=1e-6, fused=True, **common)
    if config.optim == "muon":
        dtype = torch.bfloat16 if muon_precision == "bf16" else torch.float32
        return Muon(groups, dtype, eps=1e-6, **common)
    if config.optim == "adam":
        return torch.optim.Adam(groups, fused=True, **common)
    if config.optim == "adamax":
        return torch.optim.Adamax(groups, foreach=True, **common)
    try:
        from apex.optimizers import FusedAdam, FusedLAMB

        if config.optim == "fused_adam":
            return FusedAdam(groups, eps=1e-6, adam_w_mode=True, **common)
        clip = config.grad_norm if config.grad_norm > 0 else math.inf
        return FusedLAMB(groups, eps=1e-6, max_grad_norm=clip, **common)
    except (ImportError, RuntimeError) as error:
        raise InputError(
            f"optim {config.optim} needs NVIDIA's apex with its CUDA extensions, and a GPU "
            f"({error}). Use adamw, which is fused too, or NVIDIA's PyTorch image. "
            "The PyPI package called apex is unrelated."
        ) from None
