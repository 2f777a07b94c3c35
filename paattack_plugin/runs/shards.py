"""Sharing work between the processes of a `torchrun`. With one process, these do nothing."""

import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import TYPE_CHECKING, Any, TypeVar

from ..files import printable

if TYPE_CHECKING:  # `report` runs without torch, which would double its memory
    import torch

T = TypeVar("T")

_LONGEST_WAIT = timedelta(days=7)  # a process whose share is done waits for the others
_own_group: Any = None  # None stands for the default group, where the user's program has made one


@contextmanager
def process_group() -> Iterator[None]:
    global _own_group
    if _joined() or int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield
        return
    import torch.distributed as dist

    dist.init_process_group("gloo", timeout=_LONGEST_WAIT)  # only small objects travel
    try:
        # Modules that torch imports later keep the default group alive, and with it Gloo's threads.
        # One of those that lets go of a message while Python exits aborts the process.
        _own_group = dist.new_group(timeout=_LONGEST_WAIT)
        yield
        # Nobody leaves while the leader still writes: torchrun kills all if one process fails on its way out.
        dist.barrier(_own_group)
    finally:
        dist.destroy_process_group()
        _own_group = None  # its last reference, so this waits for its threads


def _joined() -> Any:
    """torch.distributed, if this process has joined others."""
    dist = sys.modules.get("torch.distributed")
    return dist if dist and dist.is_available() and dist.is_initialized() else None


def rank() -> int:
    return dist.get_rank() if (dist := _joined()) else 0


def count() -> int:
    return dist.get_world_size() if (dist := _joined()) else 1


def is_leader() -> bool:
    return rank() == 0


def my_share(items: Sequence[T]) -> Sequence[T]:
    return items[rank() :: count()]


def my_share_of_unfinished(items: Sequence[T], is_done: Callable[[T], bool]) -> Sequence[T]:
    """Dealt after the finished ones are set aside, or a resumed run could leave one process all the work."""
    mine = [place for place in my_share(range(len(items))) if not is_done(items[place])]
    return my_share([items[place] for place in sorted(place for share in gather(mine) for place in share)])


def gather(value: T) -> list[T]:
    """Every process's value, in rank order. It returns only when all have arrived."""
    if not (dist := _joined()):
        return [value]
    values: list[Any] = [None] * count()
    dist.all_gather_object(values, value, _own_group)
    return values


def gather_on_leader(value: T) -> list[T]:
    """As `gather`, for large values: the other processes get an empty list."""
    if not (dist := _joined()):
        return [value]
    values: list[Any] = [None] * count() if is_leader() else []
    dist.gather_object(value, values or None, dst=0, group=_own_group)
    return values


def on_leader(work: Callable[[], T]) -> T:
    """Do `work` once; every process gets its result, or its error."""
    outcome: Any = None
    if is_leader():
        try:
            outcome = work()
        except (ValueError, OSError) as error:
            outcome = error
    outcome = gather(outcome)[0]
    if isinstance(outcome, Exception):
        raise outcome
    return outcome


def say(line: str) -> None:
    if is_leader():
        print(printable(line), file=sys.stderr)


def choose_device(name: str | None) -> "torch.device":
    """By default a GPU if there is one, a different one for each process on a machine."""
    import torch

    gpus = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available()}
    device = torch.device(name or next(filter(gpus.get, gpus), "cpu"))
    if not gpus.get(device.type, True):
        raise ValueError(f"The device {name} is not available; use --device cpu.")
    if device.type == "cuda":
        if device.index is None:
            device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())
        torch.cuda.set_device(device)
    return device
