import subprocess
import sys
from pathlib import Path


def test_attacks_victims_and_commands_run_on_a_second_device():
    checks = sorted(Path(__file__).parent.glob("*checks.py"))
    done = subprocess.run([sys.executable, "-m", "pytest", "-q", *checks], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
