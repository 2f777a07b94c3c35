"""The prototype file: safetensors with one tensor, `tokens`, and JSON in its metadata."""

import hashlib
import json
import pickle
import re
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from ..files import sha256, write_bytes

FORMAT = "paattack-prototypes"
FORMAT_VERSION = 3
# How a file of ours begins, after the header's length. The order of the metadata varies.
_BEGINNING = re.compile(
    rb'\{"__metadata__":\{"(format":"paattack-|(format_version|checksum|encoder|settings|guidance)":)'
)
_BEGINNING_BYTES = 64
_REBUILD = "Copy it again, or rebuild it with `paattack prototypes`."


def write(path: Path, tokens: Tensor, fields: dict[str, Any]) -> None:
    metadata = {name: json.dumps(value) for name, value in fields.items()}
    metadata |= {"format": FORMAT, "format_version": str(FORMAT_VERSION), "checksum": checksum(tokens)}
    write_bytes(path, safetensors.torch.save({"tokens": tokens.contiguous()}, metadata))


def read(path: Path) -> tuple[Tensor, dict[str, str]]:
    """The tokens, and the metadata still as JSON text. A bare `.pt` tensor has none."""
    if not path.is_file():
        raise FileNotFoundError(f"No prototype file at {path}; build one with `paattack prototypes`.")
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            _check_format(path, metadata)
            tokens = file.get_tensor("tokens").clone()
    except safetensors.SafetensorError as error:
        if path.suffix.lower() in (".pt", ".pth"):
            return _read_bare_tensor(path), {}
        raise damaged(path, error) from error
    if checksum(tokens) != metadata.get("checksum"):
        raise damaged(path, "its checksum does not match")
    return tokens, metadata


def checksum(tokens: Tensor) -> str:
    """Attack folders store it too, so it must never change."""
    return sha256(hashlib.sha256(tokens.float().contiguous().numpy().data).digest())


def is_ours(path: Path) -> bool:
    """Whether `write` made this file, even if it has since been damaged or cut short."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            return (file.metadata() or {}).get("format") == FORMAT
    except safetensors.SafetensorError:
        with path.open("rb") as raw:
            head = raw.read(_BEGINNING_BYTES)
    too_short_to_tell = len(head) < _BEGINNING_BYTES and path.suffix == ".safetensors"
    return not head or too_short_to_tell or _BEGINNING.match(head, 8) is not None


class DamagedFile(ValueError):
    """A file that does not hold whole prototypes."""


def damaged(path: Path, cause: object) -> DamagedFile:
    return DamagedFile(f"{path} is damaged or is not a prototype file ({cause}). {_REBUILD}")


def _check_format(path: Path, metadata: dict[str, str]) -> None:
    version = metadata.get("format_version", "")
    if metadata.get("format") != FORMAT or not version.isdecimal():
        raise damaged(path, "it has no prototype metadata")
    if int(version) > FORMAT_VERSION:
        raise ValueError(
            f"{path} has format version {version}, newer than this release's {FORMAT_VERSION}. Upgrade paattack_plugin."
        )


def _read_bare_tensor(path: Path) -> Tensor:
    try:
        tokens = torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, OSError, KeyError, IndexError) as error:
        raise damaged(path, "a .pt file may hold one plain tensor, and no code") from error
    if not isinstance(tokens, Tensor):
        raise damaged(path, f"it holds a {type(tokens).__name__}, not one tensor")
    return tokens
