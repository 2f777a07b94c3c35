import subprocess
import sys
from pathlib import Path


def test_attacks_run_on_a_second_device_without_waiting_for_it():
    checks = Path(__file__).with_name("checks.py")
    done = subprocess.run([sys.executable, "-m", "pytest", "-q", checks], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
