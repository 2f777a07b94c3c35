"""Only a real wrong answer is a break, and a question's result does not depend on its batch."""

import copy
import json
from dataclasses import replace

import pytest
import torch

from paattack_plugin.defences import Defence
from paattack_plugin.evaluation.auto import SURVIVED, WhiteBoxAuto, stages
from paattack_plugin.evaluation.auto.losses import CreditedAnswers
from paattack_plugin.evaluation.victims import ClassifierVictim, TransformersVictim
from paattack_plugin.images import to_pillow, to_tensor
from tests import tiny
from tests.auto.trials import CLASSES, Exact, classifier, levels_moved, real_score, right_trials
from tests.tiny_vlms import VLMS, WORDS, shared


def attacked(victim, trials, levels=16, **options):
    attack = WhiteBoxAuto(victim, levels / 255, **{"seed": 0, "precision": "fp32", **options})
    return sorted(attack.attack_questions(trials), key=lambda outcome: outcome.trial.name)


@pytest.mark.parametrize("family", ["qwen3_vl", "blip_vqa", "blip2_t5"])
def test_the_real_answer_is_wrong_within_the_budget(family):
    victim = TransformersVictim(*shared(family))
    for outcome in attacked(victim, right_trials(victim, 2)):
        assert (outcome.stage, real_score(victim, outcome), outcome.signs) == ("short", 0, ())
        assert 0 < levels_moved(outcome) <= 16 and 1 < outcome.gradients <= 10 and outcome.seconds > 0


def test_a_wrong_answer_leaves_with_its_clean_image():
    victim = classifier()
    (trial,) = right_trials(victim, 1)
    wrong = next(name for name in CLASSES if name not in trial.question.references)
    (outcome,) = attacked(victim, [replace(trial, question=replace(trial.question, references=(wrong,)))])
    assert (outcome.stage, outcome.gradients, levels_moved(outcome)) == ("clean", 0, 0)


def test_batches_refill_lazily_and_change_no_result():
    victim, read, sizes = classifier(), [], []
    trials = right_trials(victim, 7)
    alone = attacked(victim, trials, 8, batch_size=1)
    victim.model.register_forward_hook(lambda _m, _a, out: sizes.append(len(out)) if out.requires_grad else None)
    outcomes = WhiteBoxAuto(victim, 8 / 255, seed=0, precision="fp32", batch_size=3).attack_questions(
        read.append(trial) or trial for trial in trials
    )
    together = [next(outcomes)]
    assert len(read) == 3
    together = sorted([*together, *outcomes], key=lambda outcome: outcome.trial.name)
    assert [(each.stage, each.gradients) for each in together] == [(each.stage, each.gradients) for each in alone]
    assert all((a.levels != b.levels).float().mean() < 0.01 for a, b in zip(together, alone, strict=True))
    assert sizes[2:] == sorted(sizes[2:], reverse=True) and sizes[2] == 3  # after the check's own two


def test_a_batch_halves_when_memory_runs_out():
    def refuse(_module, args):
        if len(args[0]) > 1:
            raise torch.OutOfMemoryError

    victim = classifier()
    trials = right_trials(victim)
    victim.model.register_forward_pre_hook(refuse)
    assert [real_score(victim, outcome) for outcome in attacked(victim, trials, 32)] == [0, 0, 0]


def test_a_reworded_answer_is_not_broken():
    victim, task, judged = TransformersVictim(*shared("llava")), Exact(), []
    task.max_new_tokens = 1
    (trial,) = right_trials(victim, 1, task)
    (plain,) = attacked(victim, [trial], 32)
    (other_wording,) = victim.answer([to_pillow(plain.levels)], [trial.question], 1)

    def lenient(question, answer):
        judged.append(answer)
        return 100 * (answer in (*question.references, other_wording))

    (outcome,) = attacked(victim, [replace(trial, judge=lenient)], 32)
    assert other_wording in judged and real_score(victim, outcome) == 0 and outcome.stage != SURVIVED


def test_the_loss_is_the_odds_against_every_credited_answer_and_only_a_closed_one_must_end():
    victim, task = TransformersVictim(*shared("llava")), Exact()
    task.max_new_tokens = 5
    (trial,) = right_trials(victim, 1, task)
    trial = replace(trial, question=replace(trial.question, references=("dog", "cat")))
    photo, (dog, cat, end) = to_tensor(trial.image)[None], map(WORDS.index, ("dog", "cat", "</s>"))
    first, second = victim.next_logits([photo], [trial.question], [[(dog,)]])[0][0].softmax(1)

    def check(judge, credited, wrong):
        loss = CreditedAnswers(victim, replace(trial, judge=judge), 0, "dog")
        value = loss.read(photo, victim.next_logits([photo], [trial.question], [loss.starts])[0], None).value
        torch.testing.assert_close(value.exp(), wrong.topk(3).values.sum() / credited)

    others = first.index_fill(0, torch.tensor([dog, cat]), 0)
    going_on = first[dog] * second.index_fill(0, torch.tensor([end]), 0)
    check(trial.judge, first[dog] * second[end] + first[cat], torch.cat([others, going_on]))
    check(lambda _, text: text.startswith(("dog", "cat")), first[dog] + first[cat], others)


def test_a_survivor_keeps_the_answer_with_the_least_credit():
    victim = classifier()
    (trial,) = right_trials(victim, 1)
    (nearest,) = victim.answer([to_pillow(attacked(victim, [trial], 32)[0].levels)], [trial.question], 1)
    victim.model.head.bias.data[[name not in (nearest, *trial.question.references) for name in CLASSES]] -= 50
    question = replace(trial.question, references=(*trial.question.references * 3, nearest))
    (outcome,) = attacked(victim, [replace(trial, question=question)], 32, steps=2)
    assert (outcome.stage, real_score(victim, outcome)) == (SURVIVED, 25)


def test_a_rival_that_the_untargeted_runs_miss_is_aimed_at():
    victim = classifier()
    head, (trial,) = victim.model.head, right_trials(victim, 1)
    features = victim.model.forward_head(victim.model.forward_features(victim.pixel_values(trial.image)), True)[0]
    with torch.no_grad():  # one rival stays just behind the right class, and one far behind reacts to the image
        head.weight[:4] = 0
        head.weight[4] *= 200
        head.bias[:] = torch.tensor([0, -1, -500, -500, -150 - head.weight[4] @ features])
    question = replace(trial.question, references=CLASSES[:1])
    victim.model.head.weight.data[1, 0] = 1e-3
    (outcome,) = attacked(victim, [replace(trial, question=question)], 32, steps=1)
    assert (outcome.stage, real_score(victim, outcome)) == ("aimed", 0)


def test_a_score_with_degrees_stops_under_its_threshold_or_keeps_its_worst(monkeypatch):
    class Overlap(Exact):
        max_new_tokens, broken_at = 4, 25

        def is_right(self, question, answer):
            return None

    def overlap(question, answer):
        return 25 * sum(map(str.__eq__, answer.split(), question.references[0].split()))

    victim, scores = TransformersVictim(*shared("llava")), []
    (trial,) = right_trials(victim, 1, Overlap())
    (outcome,) = attacked(victim, [replace(trial, judge=overlap)], 32)
    assert outcome.stage == "short" and real_score(victim, outcome) <= 25
    unbreakable = replace(trial, judge=lambda *pair: scores.append(30 + overlap(*pair) / 2) or scores[-1])
    monkeypatch.setattr(stages, "_CHECKED_SURVIVORS", 0)  # they have their own tests, and take most of the time
    (outcome,) = attacked(victim, [unbreakable], 32, steps=2)
    assert outcome.stage == SURVIVED and real_score(victim, outcome) == min(scores) < scores[0]


def test_a_subclass_is_attacked_through_its_own_loss():
    class Mirrored(ClassifierVictim):
        def answer(self, images, questions, max_new_tokens):
            return super().answer([image.transpose(0) for image in images], questions, max_new_tokens)

    class Aware(Mirrored):
        def loss(self, photo, questions):
            return super().loss(photo.flip(3), questions)

    victim = Aware(tiny.vit(), labels=CLASSES)
    trials = right_trials(victim)
    assert [(each.stage, real_score(victim, each)) for each in attacked(victim, trials, 32)] == [("short", 0)] * 3
    with pytest.raises(ValueError, match="other pixels"):
        attacked(Mirrored(victim.model, labels=CLASSES), trials)


def test_the_attack_goes_through_a_defence():
    victim, defence = classifier(), Defence(lambda photos: photos.flip(3))
    outcomes = attacked(victim, right_trials(victim, defence=defence), 32, defence=defence)
    assert [real_score(victim, each, defence.on_image) for each in outcomes] == [0, 0, 0]


def test_behind_a_random_defence_a_break_holds_under_other_draws():
    victim, defence = classifier(), Defence.of("noise:0.1")
    for outcome in attacked(victim, right_trials(victim, 2), 32, defence=defence):
        assert outcome.stage != SURVIVED and "random-outputs" not in outcome.signs
        assert not any(real_score(victim, outcome, lambda i, s=seed: defence.on_image(i, s)) for seed in range(20))


def test_one_lucky_draw_is_no_break(monkeypatch):
    monkeypatch.setattr(stages, "_CHECKED_SURVIVORS", 0)
    victim = classifier()
    (trial,) = right_trials(victim, 1)
    (broken,) = attacked(victim, [trial], 32)

    def sometimes_breaks(x):
        shift = broken.levels / 255 - to_tensor(trial.image) if x.shape[1:] == broken.levels.shape else 0.1
        return (x + (torch.rand(len(x), 1, 1, 1) < 0.3) * shift).clamp(0, 1)

    (outcome,) = attacked(victim, [trial], 1, defence=sometimes_breaks, steps=4)
    assert outcome.stage == SURVIVED


@pytest.mark.parametrize(("dtype", "asked", "ran"), [("float16", "fp32", "fp16"), ("float32", "bf16", "bf16")])
def test_the_precision_that_ran_is_recorded(dtype, asked, ran):
    model, processor = VLMS["llava"]()
    victim, seen = TransformersVictim(model.to(getattr(torch, dtype)), processor), set()
    trials = right_trials(victim, 1)
    model.lm_head.register_forward_hook(lambda _m, _a, out: seen.add(out.dtype))
    (outcome,) = attacked(victim, trials, 32, precision=asked)
    assert (outcome.precision, real_score(victim, outcome)) == (ran, 0)
    assert {"fp16": torch.float16, "bf16": torch.bfloat16}[ran] in seen


@pytest.mark.parametrize("factor", [2**-13, 2**6])
def test_an_fp16_gradient_neither_underflows_nor_overflows(factor):
    victim = classifier(tiny.vit().half())
    trials = right_trials(victim, 1)
    for layer in (victim.model.head, victim.model.norm) if factor < 1 else (victim.model.head,):
        layer.register_full_backward_hook(lambda _, inputs, __: (inputs[0] * factor,))
    (outcome,) = attacked(victim, trials, 32)
    assert (outcome.stage, real_score(victim, outcome)) == ("short", 0)


def test_the_model_and_the_generators_are_left_as_they_were():
    victim = classifier(tiny.vit().train())
    trials, state, identity = right_trials(victim), copy.deepcopy(victim.model.state_dict()), victim.identity()
    generator, attack = torch.get_rng_state(), WhiteBoxAuto(victim, 32 / 255, seed=0, defence="noise:0.01")
    with torch.inference_mode():
        outcomes = attack.attack_questions(trials)
        assert next(outcomes).stage != SURVIVED and victim.identity() == identity
        outcomes.close()
    assert all(torch.equal(state[name], value) for name, value in victim.model.state_dict().items())
    assert all(weight.requires_grad and weight.grad is None for weight in victim.model.parameters())
    assert victim.model.training and torch.equal(generator, torch.get_rng_state())
    settings = json.loads(json.dumps(attack.settings()))
    assert (settings["steps"], settings["seed"], settings["defence"]["name"]) == ([10, 100, 10], 0, "noise:0.01")
