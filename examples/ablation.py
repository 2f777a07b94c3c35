"""The paper's ablations on any victim, scored as `paattack evaluate` scores. A rerun continues.

python examples/ablation.py PHOTOS --model hf:ID --guidance FOLDER --captions FILE --study lambda --out DIR
"""

import argparse
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from paattack_plugin import Encoder, PAAttack, Prototypes, load_model, read_image
from paattack_plugin.attacks.base import FAST_STEPS
from paattack_plugin.cli import options
from paattack_plugin.cli.task_flags import add_task_arguments, check_task_flags, read_tasks
from paattack_plugin.evaluation import evaluate
from paattack_plugin.evaluation.report import format_tables
from paattack_plugin.evaluation.victims import make_victim
from paattack_plugin.files import name_hash
from paattack_plugin.runs.shards import choose_device

PAPER_STEPS = (50, 100)
Variants = dict[str, dict[str, Any]]  # label: the options that differ from PAAttack's defaults


class Studies:
    """Each method is one table or figure of the paper."""

    def __init__(self, encoder: Encoder, arguments: argparse.Namespace) -> None:
        self.encoder = encoder
        self.arguments = arguments

    def prototypes(self, folder: Path | None = None, **settings: int) -> Prototypes:
        folder = folder or self.arguments.guidance[0]
        settings = {"k": self.arguments.k, "max_images": self.arguments.max_images, "pca_dim": 1024, **settings}
        path = self.arguments.out / "prototypes" / f"{name_hash(str(folder), settings)}.safetensors"
        if not path.exists():
            Prototypes.build(self.encoder, folder, progress=True, **settings).save(path)
        prototypes = Prototypes.load(path)
        prototypes.check_fits(self.encoder, weights=True)
        return prototypes

    def components(self) -> Variants:
        """Table 2: prototype guidance (PG), attention enhancement (AE) and two stages (TS)."""
        no_guidance, no_attention = {"guidance_weight": 0}, {"token_weights": "uniform"}
        return {
            "none 100": {**no_guidance, **no_attention, "steps": (100,)},
            "PG 100": {**no_attention, "steps": (100,)},
            "AE 100": {**no_guidance, "steps": (100,)},
            "PG+AE 100": {"steps": (100,)},
            "none 150": {**no_guidance, **no_attention, "steps": (150,)},
            "PG+AE 150": {"steps": (150,)},
            "PG+AE+TS 150": {},
        }

    def guidance_weight(self) -> Variants:
        """Table 3."""
        return {f"lambda={weight}": {"guidance_weight": weight} for weight in (0.5, 1.0, 2.0)}

    def construction(self) -> Variants:
        """Table 4, which the paper runs with guidance alone. m and K scale with --max-images and --k."""
        rows = [(1, 512, 2), (2, 1024, 2), (3, 1024, 2), (3, 1024, 1), (3, 1024, 3), (3, 2048, 2)]
        sizes = [
            (self.arguments.max_images * thirds // 3, w, self.arguments.k * halves // 2) for thirds, w, halves in rows
        ]
        alone = {"token_weights": "uniform", "steps": (100,)}
        return {
            f"m={m} w={w} K={k}": {**alone, "prototypes": self.prototypes(max_images=m, pca_dim=w, k=k)}
            for m, w, k in sizes
        }

    def target(self) -> Variants:
        """Table 5. The single samples are all held in memory."""
        built = self.prototypes()
        paths = [self.arguments.guidance[0] / image.name for image in built.guidance]
        with torch.no_grad():
            tokens = (self.encoder.tokens(read_image(path)[None])[0].float().cpu() for path in paths)
            units = (torch.nn.functional.normalize(each, dim=-1) for each in tokens)
            samples = replace(built, tokens=torch.stack([u if built.tokens.ndim == 3 else u.mean(0) for u in units]))
        return {
            "mean sample": {"prototypes": replace(built, tokens=samples.tokens.mean(0, keepdim=True))},
            "nearest sample": {"prototypes": samples, "selection": "nearest"},
            "farthest sample": {"prototypes": samples},
            "nearest prototype": {"selection": "nearest"},
            "farthest prototype": {},
        }

    def guidance_set(self) -> Variants:
        """Table 6: every --guidance folder, in order, and generated images."""
        sets = {f"guidance {n}": self.prototypes(folder) for n, folder in enumerate(self.arguments.guidance, 1)}
        sets["synthetic"] = Prototypes.synthetic(self.encoder, self.arguments.k, self.arguments.max_images)
        return {label: {"prototypes": prototypes} for label, prototypes in sets.items()}

    def stages(self) -> Variants:
        """Fig. 5a. The paper does not give its step counts, so each further stage adds 100."""
        return {f"stages={n}": {"steps": (100,) if n == 1 else (50, *[100] * (n - 1))} for n in (1, 2, 3, 4)}

    def temperature(self) -> Variants:
        """Fig. 5b, around the default for this encoder's kind of weights."""
        default = 1 / 20 if self.encoder.tower.has_class_token else 2
        return {f"T={default * factor:g}": {"temperature": default * factor} for factor in (4, 2, 1, 0.5, 0.25)}

    def layer(self) -> Variants:
        """Fig. 5b."""
        return {"middle layer": {}, "final layer": {"attention_layer": -1}}


STUDIES = {
    "components": Studies.components,
    "lambda": Studies.guidance_weight,
    "construction": Studies.construction,
    "target": Studies.target,
    "guidance-set": Studies.guidance_set,
    "stages": Studies.stages,
    "temperature": Studies.temperature,
    "layer": Studies.layer,
}


def maker(variant: dict[str, Any], step_share: float, fast: bool) -> Callable[..., PAAttack]:
    share = step_share * (FAST_STEPS / sum(PAPER_STEPS) if fast else 1)
    steps = [max(1, round(count * share)) for count in variant.get("steps", PAPER_STEPS)]
    make = PAAttack.fast if fast else PAAttack
    return lambda encoder, **shared: make(encoder, **{**variant, **shared, "steps": steps})


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path)
    parser.add_argument("--model", required=True, type=options.model_name)
    parser.add_argument("--victim", type=options.model_name, help="default: --model")
    parser.add_argument("--guidance", required=True, type=Path, action="append", help="repeat it for guidance-set")
    parser.add_argument("--study", choices=STUDIES, action="append", help="repeatable (default: all)")
    parser.add_argument("--eps", type=options.budget, default=4 / 255)
    parser.add_argument("--limit", type=options.count)
    parser.add_argument("--k", type=options.count, default=20)
    parser.add_argument("--max-images", type=options.count, default=3000)
    parser.add_argument("--step-share", type=float, default=1.0, help="shorten every attack to this share, for a trial")
    parser.add_argument("--fast", action="store_true", help="the fast preset's step rule, with 24 steps for 150")
    options.add_size_arguments(parser)
    options.add_processor_argument(parser.add_argument)
    parser.add_argument("--device")
    parser.add_argument("--out", required=True, type=Path)
    add_task_arguments(parser)
    parser.set_defaults(feature_layer=None)
    arguments = parser.parse_args(argv)
    check_task_flags(arguments)
    tasks = read_tasks(arguments)
    device = choose_device(arguments.device)
    encoder = options.make_encoder(arguments, load_model(arguments.model, device))
    victim = (
        make_victim(encoder.model, encoder.processor)
        if arguments.victim in (None, arguments.model)
        else make_victim(load_model(arguments.victim, device))
    )
    studies = Studies(encoder, arguments)
    for name in arguments.study or STUDIES:
        if name == "layer" and not encoder.tower.has_class_token:
            print("\nlayer: skipped, since this encoder has no class token")
            continue
        prototypes = studies.prototypes()
        variants = STUDIES[name](studies).items()
        results = evaluate(
            arguments.images,
            encoder,
            tasks,
            out=arguments.out / name,
            attacks={
                label: maker({"prototypes": prototypes, **each}, arguments.step_share, arguments.fast)
                for label, each in variants
            },
            eps=arguments.eps,
            victims={arguments.victim or arguments.model: victim},
            keep_size=arguments.keep_size,
            max_side=arguments.max_side,
            limit=arguments.limit,
        )
        print(f"\n{name}: {format_tables(results)}")


if __name__ == "__main__":
    main()
