"""How the files beside this one were written. It needs release 0.2.0 (commit 7585687), first on the path:

cd tests/released && PYTHONPATH=RELEASE python -P version_2/make.py
"""

from pathlib import Path

from paattack_plugin import load_model
from paattack_plugin.cli import main
from paattack_plugin.evaluation import Pope, TransformersVictim, Vqa, evaluate
from tests.annotations import NAMES

shared = ["--model", "hf:model", "--precision", "fp32"]
prototypes = "version_2/prototypes.safetensors"
assert main(["prototypes", "guidance", *shared, "--k", "2", "--out", prototypes]) == 0
attack = ["attack", "photos", *shared, "--prototypes", prototypes, "--steps", "1,2"]
assert main([*attack, "--out", "version_2/attack"]) == 0


def function_victim(images, prompts):
    return ["yes" if "dog" in prompt else "no" if "car" in prompt else "dog" for prompt in prompts]


model = load_model("hf:model")
model.generation_config.eos_token_id = [5, 6]  # so that it stops after a yes or a no
options = {
    "prototypes": prototypes,
    "victims": {"hf:model": TransformersVictim(model), "function": function_victim},
    "model_name": "hf:model",
    "steps": 3,
    "eps": 32 / 255,
    "precision": "fp32",
}

# Two commands, of which the first is left on an earlier sample.
tasks = [Pope("pope.jsonl"), Vqa("q.json", "a.json")]
evaluate("photos", model, tasks, attacks=["veattack"], limit=1, out="version_2/evaluation", **options)
evaluate("photos", model, tasks, attacks=["pa", "apgd"], out="version_2/evaluation", **options)

# Embedded pictures, whose labels are then changed. The release scores the first labels' apgd images under the second.
for answer, attacks in (("yes", ["apgd"]), ("no", ["veattack"])):
    pictures = [Path("photos", name).read_bytes() for name in NAMES[:2]]
    rows = [{"image": picture, "question": "Is there a dog?", "answer": answer} for picture in pictures]
    evaluate(None, model, [Pope(rows)], attacks=attacks, out="version_2/relabelled", **options)
