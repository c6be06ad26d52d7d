"""This module describes the setup that bears on a run's numbers. It takes only listed items, so it stores no secret."""

import os
import platform
import subprocess
import sys
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from trainmon.collect.model_index import ModelIndex, ParamInfo
from trainmon.engines.accessors import SlicedAccessor
from trainmon.engines.engine import AnyOptimizer
from trainmon.engines.wrappers import staged_name

PACKAGES = (
    *("accelerate", "apex", "bitsandbytes", "deepspeed", "flash_attn", "lightning", "megatron.core", "peft", "timm"),
    *("torch_npu", "torchao", "torchvision", "transformer_engine", "transformers", "triton", "xformers"),
)
VARIABLES = (
    *("ATEN_CPU_CAPABILITY", "CUBLAS_WORKSPACE_CONFIG", "CUDA_LAUNCH_BLOCKING", "FLASH_ATTENTION_DETERMINISTIC"),
    *("HCCL_DETERMINISTIC", "MKL_CBWR", "MKL_NUM_THREADS", "NCCL_ALGO", "NCCL_PROTO", "NVIDIA_TF32_OVERRIDE"),
    *("NVTE_ALLOW_NONDETERMINISTIC_ALGO", "OMP_NUM_THREADS", "ONEDNN_DEFAULT_FPMATH_MODE", "ONEDNN_MAX_CPU_ISA"),
    *("TORCHDYNAMO_DISABLE", "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE", "TORCH_COMPILE_DISABLE"),
)
_GIT_SECONDS = 2


def describe_setup(model_index: ModelIndex) -> dict[str, Any]:
    """Return the `setup` entry of `run.json`: packages, commit, devices, flags, optimizers, modules and parameters."""
    named = partial(staged_name, model_index.setup.roots)
    modules = [info for info in model_index.modules if not info.is_wrapper]
    imported = {name: vars(sys.modules[name]).get("__version__") for name in PACKAGES if sys.modules.get(name)}
    return {
        "packages": {"cuda": torch.version.cuda, **{name: str(one) for name, one in imported.items() if one}},
        "git": _repository(),
        "device": ", ".join(sorted(map(_name_of, {param.parameter.device for param in model_index.params}))),
        "dtype": ", ".join(sorted({str(param.parameter.dtype) for param in model_index.params})),
        "flags": _flags(),
        "seed": torch.initial_seed(),
        "environment": {name: os.environ.get(name) for name in VARIABLES},
        "optimizers": {str(number): _hyperparameters(one) for number, one in enumerate(model_index.setup.optimizers)},
        "modules": {named(info.stage, info.name): _kind_of(info.module) for info in modules},
        "parameters": {named(param.stage, param.name): _form_of(param) for param in model_index.params},
    }


@cache
def _repository() -> dict[str, Any]:
    """Return the git commit and dirty flag for the training script or, with no script, for the working folder."""
    script = getattr(sys.modules.get("__main__"), "__file__", None)
    folder = Path(script or "x").resolve().parent
    command = ["git", "--no-optional-locks", "-c", "core.fsmonitor=false", "-C", str(folder)]
    try:
        command += ["status", "--porcelain=v2", "--branch", "--untracked-files=no"]
        done = subprocess.run(command, capture_output=True, stdin=subprocess.DEVNULL, timeout=_GIT_SECONDS, check=True)
    except (OSError, subprocess.SubprocessError):
        return {}
    lines = done.stdout.decode(errors="replace").splitlines()
    commit = next((line.split()[-1] for line in lines if line.startswith("# branch.oid")), None)
    return {"commit": commit, "is_dirty": any(not line.startswith("#") for line in lines)}


def _name_of(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    processor = f"cpu ({platform.machine()}, {torch.backends.cpu.get_cpu_capability()})"
    return processor if device.type == "cpu" else device.type


def _flags() -> dict[str, Any]:
    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    # Where torch has `fp32_precision`, reading `allow_tf32` raises once the program has set `fp32_precision`.
    tf32 = {"matmul": matmul, "cudnn": getattr(cudnn, "conv", cudnn)}
    return {
        "deterministic": torch.are_deterministic_algorithms_enabled(),
        "cudnn_deterministic": cudnn.deterministic,
        "cudnn_benchmark": cudnn.benchmark,
        **{f"{name}_tf32": _uses_tf32(owner) for name, owner in tf32.items()},
        "fp16_reduced_precision": matmul.allow_fp16_reduced_precision_reduction,
        "bf16_reduced_precision": matmul.allow_bf16_reduced_precision_reduction,
        "default_dtype": str(torch.get_default_dtype()),
    }


def _uses_tf32(owner: Any) -> bool:
    precision = getattr(owner, "fp32_precision", None)
    return bool(owner.allow_tf32) if precision is None else precision == "tf32"


def _hyperparameters(optimizer: AnyOptimizer) -> dict[str, Any]:
    def is_plain(value: Any) -> bool:
        return isinstance(value, int | float) or (isinstance(value, tuple) and all(map(is_plain, value)))

    groups = {
        f"group{number}": {str(key): str(value) for key, value in group.items() if is_plain(value)}
        for number, group in enumerate(optimizer.param_groups)
    }
    return {"class": type(getattr(optimizer, "outer", optimizer)).__name__, **groups}


def _kind_of(module: nn.Module) -> str:
    """Return a module's class name, with `extra_repr()` for torch's own classes only: others may put anything there."""
    kind = next(base for base in type(module).__mro__ if not base.__name__.startswith("FSDP"))
    return f"{kind.__name__}({module.extra_repr()})" if kind.__module__.startswith("torch.nn.") else kind.__name__


def _form_of(param: ParamInfo) -> str:
    parameter = param.parameter
    if nn.parameter.is_lazy(parameter):
        return "lazy"
    # A rank may hold no element of the parameter, so the full shape comes from the shard spec.
    spec = param.accessor.owned if isinstance(param.accessor, SlicedAccessor) else param.accessor.spec
    shape = parameter.shape if spec is None else spec.shape
    return f"{list(shape)} {parameter.dtype}{'' if parameter.requires_grad else ', frozen'}"
