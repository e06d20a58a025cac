"""One safetensors file of tensors and JSON, written whole or not at all, and checked when read."""

import hashlib
import json
import os
import uuid
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

VERSION = 2
_KEY = "pyroflow"
# A safetensors file starts with its header's length in 8 bytes; ours then all go on like this.
_SIGNATURE = b'{"__metadata__":{"pyroflow":"'


class FileError(ValueError):
    """A file is truncated, altered, foreign or newer than this version can read."""


def write(path: str | os.PathLike[str], kind: str, tree: Any, tensors: dict[str, Tensor]) -> None:
    """Replace the file at ``path`` in one step. ``tree`` is anything that JSON can hold."""
    tensors = {
        name: tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
        for name, tensor in tensors.items()
    }
    text = json.dumps([kind, tree])
    size = sum(tensor.nbytes for tensor in tensors.values())
    ours = f"{VERSION} {size} {_digest(text, tensors)} {text}"
    content = safetensors.torch.save(tensors, {_KEY: ours})
    path = Path(path).resolve()
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        with draft.open("xb") as file:
            if path.exists():  # it may hold private rows
                draft.chmod(path.stat().st_mode)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def read(path: str | os.PathLike[str], kind: str) -> tuple[int, Any, dict[str, Tensor]]:
    """The format's version, and what :func:`write` was given."""
    with Path(path).open("rb") as file:
        start = file.read(8 + len(_SIGNATURE))
        if not _SIGNATURE.startswith(start[8:]):
            raise FileError(
                f"{path} is foreign: pyroflow did not write it. Open it with what did, such as "
                "torch.load or joblib.load."
            )
        content = start + file.read()
    try:
        header_end = 8 + int.from_bytes(content[:8], "little")
        _check_length(path, content, header_end)
        header = json.loads(content[8:header_end])
        version, rest = header.pop("__metadata__")[_KEY].split(" ", 1)
        if int(version) > VERSION:
            raise FileError(
                f"{path} is newer than this pyroflow: its format is version {version}, and the "
                f"last one known here is {VERSION}. Upgrade pyroflow."
            )
        size, digest, text = rest.split(" ", 2)
        if int(size) != max((entry["data_offsets"][1] for entry in header.values()), default=0):
            raise ValueError("its sizes disagree")
        _check_length(path, content, header_end + int(size))
        tensors = safetensors.torch.load(content)
        if int(version) < 1 or digest != _digest(text, tensors):
            raise ValueError("the checksum differs")
        found, tree = json.loads(text)
    except FileError:
        raise
    except (ValueError, LookupError, TypeError, RuntimeError, safetensors.SafetensorError) as error:
        raise altered(path, error) from error
    if found != kind:
        raise FileError(f"{path} holds a {found}, and not a {kind}.")
    return int(version), tree, tensors


def altered(path: object, cause: Exception) -> FileError:
    return FileError(f"{path} was altered after it was written ({cause}). Restore it from a copy.")


def _check_length(path: object, content: bytes, declared: int) -> None:
    if declared > len(content):
        raise FileError(
            f"{path} is truncated: it has {len(content):,} bytes, but declares at least "
            f"{declared:,}. Copy it again."
        )


def _digest(text: str, tensors: dict[str, Tensor]) -> str:
    return hashlib.sha256(f"{text} {fingerprint(tensors)}".encode()).hexdigest()


def fingerprint(tensors: dict[str, Tensor]) -> str:
    """A hash of names, types, shapes and values."""
    digest = hashlib.sha256()
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {tuple(tensor.shape)}".encode())
        if tensor.numel():
            flat = tensor.detach().cpu().contiguous().as_strided((tensor.numel(),), (1,))
            digest.update(flat.view(torch.uint8).numpy().data)
    return digest.hexdigest()
