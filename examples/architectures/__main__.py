import argparse
import sys
from collections import Counter

import transformers

from .small_models import architectures
from .trial import FAULT, try_architecture

parser = argparse.ArgumentParser(
    prog="python -m examples.architectures",
    description="Attack a small random model of each architecture. The figures are drifts: one minus the cosine.",
)
parser.add_argument("names", nargs="*", metavar="NAME", help="model types, such as qwen2_vl (default: all)")
names = parser.parse_args().names or architectures()
if unknown := sorted(set(names) - set(architectures())):
    parser.error(f"{unknown[0]} is not among the architectures: {', '.join(architectures())}")

transformers.logging.set_verbosity_error()
verdicts = Counter()
for name in names:
    outcome = try_architecture(name)
    verdicts[outcome.verdict] += 1
    print(f"{name:24} {outcome.verdict}: {outcome.detail}", flush=True)
print(f"transformers {transformers.__version__}:", ", ".join(f"{verdict} {n}" for verdict, n in verdicts.items()))
sys.exit(FAULT in verdicts)
