import inspect
import subprocess
import weakref
from pathlib import Path

import torch.distributed as dist

from paattack_plugin.runs import shards


def test_no_group_that_carried_a_message_outlives_the_command():
    """Its threads would now and then abort the process as Python exits, after all the work was done."""
    from tests.cli.test_attack import TORCHRUN  # not at the top: the two processes need none of its imports

    subprocess.run([*TORCHRUN, "-m", __name__], cwd=Path(__file__).parents[2], check=True, timeout=300)


def noting_its_group(send, groups):
    def noted(*args, **kwargs):
        group = inspect.signature(send).bind(*args, **kwargs).arguments.get("group")
        groups.append(weakref.ref(group or dist.group.WORLD))
        return send(*args, **kwargs)

    return noted


if __name__ == "__main__":
    used = []
    for name in ("all_gather_object", "gather_object", "barrier"):
        setattr(dist, name, noting_its_group(getattr(dist, name), used))
    with shards.process_group():
        held = dist.group.WORLD  # as torch.distributed.nn does, which timm imports
        assert shards.gather(shards.rank()) == [0, 1]
        assert shards.gather_on_leader(shards.rank()) == ([0, 1] if shards.is_leader() else [])
    assert [group() for group in used] == [None] * 3
