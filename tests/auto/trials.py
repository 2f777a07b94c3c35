"""Trials that a small victim gets right on the clean image."""

from dataclasses import replace

from paattack_plugin.evaluation.auto import Trial
from paattack_plugin.evaluation.tasks import Question, Task
from paattack_plugin.evaluation.victims import ClassifierVictim
from paattack_plugin.images import to_pillow, to_tensor
from tests import tiny

CLASSES = ("cat", "dog", "grass", "red", "two")
PROMPTS = ["is there a dog ?", "what ?", "is the cat on the red grass ?"]


class Exact(Task):
    """An answer earns its share of the references."""

    name = metric = layout = "exact"
    max_new_tokens = 2

    def read(self):
        return [Question("", "", ())]

    def tally(self, answered):
        return {
            image: [sum(100 * q.references.count(answer) / len(q.references) for q, answer in pairs), len(pairs)]
            for image, pairs in answered.items()
        }


def classifier(model=None):
    return ClassifierVictim(model or tiny.vit(), labels=CLASSES)


def right_trials(victim, count=3, task=None, defence=None):
    task, trials = task or Exact(), []
    options = CLASSES if isinstance(victim, ClassifierVictim) else ()
    for index in range(count):
        image = tiny.pillow(tiny.images(1, (32 + 4 * (index % 2), 40), seed=index)[0])
        question = Question("", PROMPTS[index % 3], CLASSES[:1], options=options)
        answer = victim.answer([defence.on_image(image) if defence else image], [question], task.max_new_tokens)
        trials.append(Trial(str(index), image, task, replace(question, references=tuple(answer)), task.judge({})))
    return trials


def real_score(victim, outcome, change=lambda image: image):
    trial = outcome.trial
    (answer,) = victim.answer([change(to_pillow(outcome.levels))], [trial.question], trial.task.max_new_tokens)
    return trial.judge(trial.question, answer)


def levels_moved(outcome):
    return int((outcome.levels - to_tensor(outcome.trial.image) * 255).abs().max().round())
