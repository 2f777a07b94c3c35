import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize("marks", ["not gpu", pytest.param("gpu", marks=pytest.mark.gpu)], ids=["simulated", "cuda"])
def test_attacks_victims_and_commands_run_on_a_second_device(marks):
    checks = sorted(Path(__file__).parent.glob("*checks.py"))
    command = [sys.executable, "-m", "pytest", "-q", "-m", marks, *checks]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
