"""The presets' step rule against plain momentum sign steps, judged on SmolVLM's captions at 2/255."""

import argparse
from functools import partial
from pathlib import Path

from paattack_plugin import PAAttack, Prototypes, load_model
from paattack_plugin.evaluation import Captions, evaluate
from paattack_plugin.evaluation.table import format_tables
from paattack_plugin.optimization import MomentumRule

EPS = 2 / 255
SIGN_STEPS = MomentumRule(momentum=(0.6, 0.6), decay=1, power=0, overshoot=0, region=None)

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("photos", "captions", "prototypes", "out"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--limit", type=int, default=4)
    arguments = parser.parse_args()
    fast = partial(PAAttack.fast, prototypes=Prototypes.load(arguments.prototypes))
    results = evaluate(
        arguments.photos,
        load_model("hf:HuggingFaceTB/SmolVLM-256M-Instruct"),
        [Captions(arguments.captions)],
        out=arguments.out,
        attacks={"pa-fast": fast, "momentum-sign": partial(fast, step_rule=SIGN_STEPS, alpha=EPS)},
        eps=EPS,
        limit=arguments.limit,
    )
    print(format_tables(results))
