"""results.json, cut into the parts that every renderer shows, with the words that they share."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ...metrics.srr import FEWEST_RELIABLE_IMAGES

Results = dict[str, Any]
Row = dict[str, Any]

_NAMED_FILES = 5
_MENDING = "Repeat the command that named such an attack, which makes what is missing; or delete the attack's folder."


@dataclass(frozen=True)
class Section:
    """One victim's results, behind one defence or none, on one sample."""

    victim: str
    defence: str | None
    sample: int  # 0 for the latest
    differs_in: list[str]  # from the latest
    rows: list[Row]
    averages: list[Row]
    comparisons: list[Row]

    @property
    def name(self) -> str:
        return victim_name(vars(self))

    @property
    def title(self) -> str:
        return f"{self.name}, on earlier sample {self.sample}" if self.sample else self.name

    @property
    def tasks(self) -> dict[str, Row]:
        """A row of each task, for what all its rows share: the metric, the counts, the clean and blind scores."""
        return {row["task"]: row for row in self.rows}

    def row(self, average: Row, task: str) -> Row | None:
        wanted = (average["label"], average["eps"], task)
        return next((row for row in self.rows if (row["label"], row["eps"], row["task"]) == wanted), None)

    def covers_all_tasks(self, tasks: Sequence[str]) -> bool:
        return set(tasks) == {name for name, row in self.tasks.items() if row["clean"]}


def samples(results: Results) -> list[Results]:
    return [results, *results["earlier_samples"]]


def sections(results: Results) -> list[Section]:
    def own(entries: list[Row], names: tuple[str, str | None]) -> list[Row]:
        return [each for each in entries if (each["victim"], each["defence"]) == names]

    return [
        Section(
            *names,
            index,
            scored.get("differs_in", []),
            *(own(scored[key], names) for key in ("rows", "averages", "comparisons")),
        )
        for index, scored in enumerate(samples(results))
        for names in dict.fromkeys((row["victim"], row["defence"]) for row in scored["rows"])
    ]


def victim_name(row: Row) -> str:
    return f"{row['victim']} behind {row['defence']}" if row["defence"] else row["victim"]


def levels(row: Row) -> int:
    return round(row["eps"] * 255)


def attack_name(row: Row) -> str:
    """Only a white-box line may pass for the model's worst case."""
    label = row.get("label") or row["attack"]
    return f"{label} (not white-box)" if row["attack"] == "worst-case" and row["threat"] != "white-box" else label


def attack_label(row: Row) -> str:
    return f"{attack_name(row)} {levels(row)}/255" if row["eps"] else row["attack"]


def notes(section: Section) -> list[str]:
    found, rows = [], section.rows
    if few := [name for name, row in section.tasks.items() if row["images"] < FEWEST_RELIABLE_IMAGES]:
        found.append(f"Under {FEWEST_RELIABLE_IMAGES} images ({', '.join(few)}): the intervals are unreliable.")
    elif any(part["images"] < FEWEST_RELIABLE_IMAGES for row in rows for part in row["splits"].values()):
        found.append(f"A split has under {FEWEST_RELIABLE_IMAGES} images: its intervals are unreliable.")
    covered = {(row["label"], levels(row), row["task"]): ", ".join(row["attacks"]) for row in rows if "attacks" in row}
    for (label, budget, task), attacks in covered.items():
        if len({each for other, each in covered.items() if other[:2] == (label, budget)}) > 1:
            found.append(f"On {task}, {label} {budget}/255 covers {attacks}.")
    if bare := [
        task for task in section.tasks if not any(r["task"] == task and r["threat"] == "white-box" for r in rows)
    ]:
        found.append(
            f"No white-box attack ran on {', '.join(bare)}, so no figure there is this model's robustness, "
            "which may be far lower. The attack auto gives that figure."
        )
    if any(row["defence_gradient"] == "identity" for row in rows):
        found.append(
            "The defence has no gradient, so the attacks used the identity's. Unless it only rounds, its figures "
            "may be too high; give it a stand-in with Defence(apply, smooth)."
        )
    if any(row["attack"] == "auto" and row["threat"] == "transfer" for row in rows):
        found.append("auto stops at the first image that breaks its own victim, so its transfer figures are high.")
    if (draws := rows[0]["draws"]) > 1:
        found.append(f"This victim is random: each score is the mean over {draws} draws that no attack saw.")
    if section.sample:
        found.append(f"This sample differs from the latest in {' and '.join(section.differs_in)}.")
    return found


def warnings(section: Section, results: Results) -> list[str]:
    """A sentence for each check that fired on this victim."""
    fired = [(row, name, count) for row in section.rows if "attacks" not in row for name, count in row["signs"].items()]
    return [
        f"Check {name} fired on {count} of the {row['task']} questions under {attack_label(row)}, so that figure "
        f"may be too high. {results['checks'][name]}"
        for row, name, count in fired
    ]


def gaps(results: Results) -> list[str]:
    """What the folder lacks."""
    files, figures = results["missing"]["files"], results["missing"]["figures"]
    found = [f"No figure: {sentence}" for sentence in figures]
    if files:
        more = f" and {len(files) - _NAMED_FILES} more" if len(files) > _NAMED_FILES else ""
        found.append(f"Missing, though the stored answers still count: {', '.join(files[:_NAMED_FILES])}{more}.")
    return [*found, _MENDING] if found else []


def protocol_text(settings: Row) -> str:
    parts = ["photos at their own size, through the model's own preprocessing"]
    if not settings["keep_size"]:
        parts = ["photos first brought to the encoder's size, as in the paper"]
    if settings["max_side"]:
        parts.append(f"shrunk to {settings['max_side']} px at most")
    if settings["projector_attacked"]:
        parts.append("the projector was attacked with the encoder")
    parts += [f"{attack} attacked the whole model on {task}" for attack, task in settings["white_box"].items()]
    return "; ".join(parts)
