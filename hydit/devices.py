"""From the user's words to a PyTorch device and type."""

import torch

from hydit.errors import InputError

DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32}


def resolve_device(name: str | torch.device | None) -> torch.device:
    try:
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
    except RuntimeError as error:
        raise InputError(f"--device {name} is not a device; give cpu, cuda or cuda:N") from error
    if device.type == "cpu":
        return torch.device("cpu")
    if device.type != "cuda":
        raise InputError(f"--device {name} is not supported; give cpu, cuda or cuda:N")
    if (device.index or 0) >= (count := torch.cuda.device_count()):
        raise InputError(f"--device {name}: PyTorch sees {count} GPUs. Use --device cpu, or run `hydit doctor`")
    return torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)


def resolve_precision(precision: str | None, device: torch.device) -> str:
    if precision is None:
        return "fp16" if device.type == "cuda" else "fp32"
    if device.type == "cuda" and precision == "bf16" and torch.cuda.get_device_capability(device) < (8, 0):
        raise InputError(f"{torch.cuda.get_device_name(device)} has no bf16 (compute capability 8.0); use fp16")
    return precision


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def describe(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "the CPU"
