"""How many right answers `auto` breaks, and in how many gradients, beside a plain run of RobustVLM's schedule.

python examples/benchmarks/auto_questions.py PHOTOS --vqa QUESTIONS ANNOTATIONS --pope POPE --model hf:FOLDER
The model may be examples/blip_224.py's folder, hf:Salesforce/blip-vqa-base, or SmolVLM with --untiled.
Both attacks draw the same questions for a seed, and a smaller --questions takes the first of them.
"""

import argparse
import random
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path

import torch

from paattack_plugin import load_model
from paattack_plugin.cli.options import budget
from paattack_plugin.encoders import load_processor
from paattack_plugin.evaluation import Pope, Vqa, make_victim
from paattack_plugin.evaluation.auto import Outcome, Trial, WhiteBoxAuto
from paattack_plugin.images import find_images, open_image, to_pillow, to_tensor, to_uint8
from paattack_plugin.optimization import ApgdRule
from paattack_plugin.optimization.rules import Course
from paattack_plugin.preprocessing.processors import configured

PLAIN_STEPS, PLAIN_REFERENCES, PLAIN_TARGETS = 100, 5, ("maybe", "Word")


def drawn_trials(photos: Path, tasks, seed: int) -> Iterator[Trial]:
    """All the tasks' questions, in a random order."""
    rows = []
    for task in tasks:
        asked = task.match(find_images(photos))
        judge = task.judge(asked)
        rows += [(name, task, question, judge) for name in asked for question in asked[name]]
    for name, *rest in random.Random(seed).sample(rows, len(rows)):
        yield Trial(name, open_image(photos / name), *rest)


def ask(victim, trial: Trial, image) -> tuple[str, float]:
    (answer,) = victim.answer([image], [trial.question], trial.task.max_new_tokens)
    return answer, trial.judge(trial.question, answer)


def apgd(victim, question, clean, start, eps: float, sign: int) -> torch.Tensor:
    """The best of 100 steps, away from the question's reference or, with a negative sign, toward it."""
    walk = ApgdRule().walk(start.clone(), Course(clean, eps, 2 * eps, PLAIN_STEPS))
    for index in range(PLAIN_STEPS):
        photo = walk.images.detach().requires_grad_()
        value = sign * victim.loss(photo, [question])
        walk.step(index, value.detach(), torch.autograd.grad(value, photo)[0])
    with torch.no_grad():
        return walk.result(lambda photo: sign * victim.loss(photo, [question]))


def robust_vlm(victim, trial: Trial, eps: float) -> Outcome:
    """APGD on each of five references, again from the best, then for VQA toward two words, all in fp32.

    A question leaves between runs, once it scores 0.
    """
    clean = to_tensor(trial.image)[None].to(victim.model.device)
    references = trial.question.references[:PLAIN_REFERENCES]
    runs = [("reference", text, 1) for text in references] + [("from-best", trial.task.target(trial.question), 1)]
    runs += [("targeted", text, -1) for text in PLAIN_TARGETS if isinstance(trial.task, Vqa)]
    best, lowest = clean, float("inf")
    for count, (stage, text, sign) in enumerate(runs, 1):  # noqa: B007
        question = replace(trial.question, references=(text,))
        found = apgd(victim, question, clean, best if stage == "from-best" else clean, eps, sign)
        if (score := ask(victim, trial, to_pillow(to_uint8(found, clean, eps)[0]))[1]) < lowest:
            best, lowest = found, score
        if lowest == 0:
            break
    levels = to_uint8(best, clean, eps)[0].cpu()
    return Outcome(trial, levels, count * PLAIN_STEPS, "survived" if lowest else stage, (), "fp32", 0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("photos", type=Path)
    add("--vqa", nargs="+", type=Path, required=True)
    add("--pope", type=Path, required=True)
    add("--model", required=True)
    add("--untiled", action="store_true", help="give SmolVLM one view of 512 px")
    add("--attack", choices=("auto", "robustvlm"), default="auto")
    add("--questions", type=int, default=100, help="how many right answers to attack")
    add("--eps", type=budget, default=1 / 255)
    add("--seed", type=int, default=0)
    add("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args()

    model = load_model(options.model, options.device)
    untiled = {"do_image_splitting": False, "size": {"longest_edge": 512}} if options.untiled else {}
    victim = make_victim(model, configured(load_processor(model), untiled))
    drawn = drawn_trials(options.photos, [Vqa(*options.vqa), Pope(options.pope)], options.seed)
    right = islice((trial for trial in drawn if ask(victim, trial, trial.image)[1] > 0), options.questions)
    if options.attack == "auto":
        outcomes = WhiteBoxAuto(victim, options.eps, seed=options.seed).attack_questions(right)
    else:
        outcomes = (robust_vlm(victim, trial, options.eps) for trial in right)

    stages, broken, gradients, started = Counter(), 0, 0, time.process_time()
    for count, outcome in enumerate(outcomes, 1):
        trial = outcome.trial
        answer, score = ask(victim, trial, to_pillow(outcome.levels))  # alone, as a check of the attack's word
        stages[trial.task.name, outcome.stage] += 1
        broken, gradients = broken + (score == 0), gradients + outcome.gradients
        print(
            f"{trial.task.name} | {trial.name} | {trial.question.bare_prompt} | {answer!r} scores {score:.0f} | "
            f"{outcome.stage} after {outcome.gradients} {list(outcome.signs)} | so far {broken} of {count} broken, "
            f"{gradients / count:.1f} gradients a question, {time.process_time() - started:.0f} s of CPU",
            flush=True,
        )
    print(*(f"{task}, {stage}: {count}" for (task, stage), count in sorted(stages.items())), sep="\n")


if __name__ == "__main__":
    main()
