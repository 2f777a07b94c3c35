"""The results as tables of text, for the terminal and the report: a line an attack, a column a task."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from ..files import printable
from ..metrics.srr import FEWEST_RELIABLE_IMAGES

Results = dict[str, Any]
Row = dict[str, Any]
Table = list[list[str]]  # the header first

NOT_RUN = "not run"
_BESIDE_THE_SCORE = ("yes_share", "unreadable")


@dataclass(frozen=True)
class Section:
    """One victim's results on one sample of images. Only these may be compared with each other."""

    victim: str
    sample: int  # 0 for the latest
    rows: list[Row]
    averages: list[Row]
    comparisons: list[Row]

    @property
    def title(self) -> str:
        return f"{self.victim}, on earlier sample {self.sample}" if self.sample else self.victim

    @property
    def tasks(self) -> dict[str, Row]:
        """A row of each task, for what all its rows share: the metric, the counts, the clean and blind scores."""
        return {row["task"]: row for row in self.rows}

    def row(self, average: Row, task: str) -> Row | None:
        wanted = (average["attack"], average["eps"], task)
        return next((row for row in self.rows if (row["attack"], row["eps"], row["task"]) == wanted), None)

    def covers_all_tasks(self, tasks: Sequence[str]) -> bool:
        return set(tasks) == {name for name, row in self.tasks.items() if row["clean"]}


def sections(results: Results) -> list[Section]:
    keys = ("rows", "averages", "comparisons")
    return [
        Section(victim, index, *([each for each in scored[key] if each["victim"] == victim] for key in keys))
        for index, scored in enumerate([results, *results["earlier_samples"]])
        for victim in dict.fromkeys(row["victim"] for row in scored["rows"])
    ]


def levels(row: Row) -> int:
    return round(row["eps"] * 255)


def attack_label(row: Row) -> str:
    return f"{row['attack']} {levels(row)}/255" if row["eps"] else row["attack"]


def srr_text(row: Row) -> str:
    return _with_interval(row["srr"], row["interval"], "{:.0f}%")


def tables(section: Section) -> dict[str, Table]:
    """By caption. The first is the paper's Table 1; the others appear where they have something to say."""
    found = {
        "": _scores(section),
        "By split": _splits(section),
        "Other figures": _details(section),
        "Paired differences in SRR, in points [95%]; * marks an interval that excludes 0": _comparisons(section),
    }
    return {caption: table for caption, table in found.items() if len(table) > 1 and len(table[0]) > 1}


def notes(section: Section) -> list[str]:
    found = []
    if few := [name for name, row in section.tasks.items() if row["images"] < FEWEST_RELIABLE_IMAGES]:
        found.append(f"Under {FEWEST_RELIABLE_IMAGES} images ({', '.join(few)}): the intervals are unreliable.")
    elif any(part["images"] < FEWEST_RELIABLE_IMAGES for row in section.rows for part in row["splits"].values()):
        found.append(f"A split has under {FEWEST_RELIABLE_IMAGES} images: its intervals are unreliable.")
    covered = {(attack_label(row), row["task"]): ", ".join(row["attacks"]) for row in section.rows if "attacks" in row}
    for (label, task), attacks in covered.items():
        if len({each for (other, _), each in covered.items() if other == label}) > 1:
            found.append(f"On {task}, {label} covers {attacks}.")
    if "classes" in section.tasks and not any(row["attack"] == "apgd" for row in section.rows):
        found.append("Encoder attacks overstate a classifier's robust accuracy; apgd gives the white-box figure.")
    if section.sample:
        found.append(
            "These come from other images, or an earlier state of the victim; do not compare them with the latest."
        )
    return found


def protocol_text(results: Results) -> str:
    settings = results["settings"]
    parts = ["photos at their own size, through the model's own preprocessing"]
    if not settings["keep_size"]:
        parts = ["photos first brought to the encoder's size, as in the paper"]
    if settings["max_side"]:
        parts.append(f"shrunk to {settings['max_side']} px at most")
    if settings["projector_attacked"]:
        parts.append("the projector was attacked with the encoder")
    parts += [f"{attack} attacked the whole model on {task}" for attack, task in settings["white_box"].items()]
    return "; ".join(parts)


def format_tables(results: Results) -> str:
    """Aligned text that is also Markdown."""
    blocks = []
    for section in sections(results):
        blocks.append(printable(section.title))
        for caption, table in tables(section).items():
            blocks += [caption, _markdown(table)]
        blocks += notes(section)
    blocks.append(f"Protocol: {protocol_text(results)}. Precision: {results['settings']['precision']}.")
    return "\n\n".join(filter(None, blocks))


def _scores(section: Section) -> Table:
    tasks = section.tasks
    header, clean, blind = ["attack"], ["clean"], ["blind"]
    for name, row in tasks.items():
        header += [f"{name} ({row['metric']}, {row['images']} images)", "SRR [95%]"]
        clean += [_score_text(row["clean"], row.get("clean_yes_share"), row["clean_unreadable"]), ""]
        blind += [NOT_RUN if row["blind"] is None else f"{row['blind']:.1f}", ""]
    table = [[*header, "average SRR [95%]"], [*clean, ""], [*blind, ""]]
    for average in section.averages:
        line = [attack_label(average)]
        for found in (section.row(average, name) for name in tasks):
            if found is None:
                line += [NOT_RUN, ""]
            else:
                line += [
                    _score_text(found["adversarial"], found.get("yes_share"), found["unreadable"]),
                    srr_text(found),
                ]
        table.append([*line, srr_text(average) + _partial(section, average["tasks"])])
    return table


def _splits(section: Section) -> Table:
    """A line for each split, as there may be many more splits than attacks."""
    table = [["split", "images", "clean", *map(attack_label, section.averages)]]
    for task, shared in section.tasks.items():
        rows = [section.row(average, task) for average in section.averages]
        for name, split in shared["splits"].items():
            parts = [row and row["splits"][name] for row in rows]
            cells = [f"{part['adversarial']:.1f}, SRR {srr_text(part)}" if part else NOT_RUN for part in parts]
            table.append([f"{task}: {name}", str(split["images"]), f"{split['clean']:.1f}", *cells])
    return table


def detail_names(row: Row) -> list[str]:
    """The figures that a row has for both the clean and the attacked images, beside its score."""
    return [name for name in row if f"clean_{name}" in row]


def _details(section: Section) -> Table:
    columns = [
        (task, name)
        for task, row in section.tasks.items()
        for name in detail_names(row)
        if name not in _BESIDE_THE_SCORE
    ]

    def line(label: str, row_of: Callable[[str], Row | None], prefix: str = "") -> list[str]:
        return [
            label,
            *(_figure_text(row[prefix + name]) if (row := row_of(task)) else NOT_RUN for task, name in columns),
        ]

    return [
        ["attack", *(f"{task} {name.replace('_', ' ')}" for task, name in columns)],
        line("clean", section.tasks.get, "clean_"),
        *(line(attack_label(each), partial(section.row, each)) for each in section.averages),
    ]


def _comparisons(section: Section) -> Table:
    table = [["comparison", *section.tasks, "average"]]
    for each in section.comparisons:
        cells = [_difference_text(each["by_task"].get(task)) for task in section.tasks]
        label = f"{each['first']} minus {each['second']}, {levels(each)}/255"
        table.append([label, *cells, _difference_text(each) + _partial(section, each["tasks"])])
    return table


def _partial(section: Section, tasks: Sequence[str]) -> str:
    return "" if not tasks or section.covers_all_tasks(tasks) else f" ({', '.join(tasks)} only)"


def _score_text(score: float, yes_share: float | None, unreadable: float) -> str:
    remarks = [] if yes_share is None else [f"{yes_share:.0%} yes"]
    if unreadable:
        remarks.append(f"{unreadable:.0%} unreadable" if unreadable > 0.005 else "<1% unreadable")
    return f"{score:.1f} ({', '.join(remarks)})" if remarks else f"{score:.1f}"


def _figure_text(value: float | None) -> str:
    if value is None:
        return ""
    return f"{value:.3f}" if 0 < abs(value) < 1 else f"{value:.1f}"


def _difference_text(comparison: Row | None) -> str:
    if comparison is None:
        return NOT_RUN
    interval = comparison["interval"]
    excludes_zero = interval and (interval[0] > 0 or interval[1] < 0)
    # A decimal more where an end would print as the 0 that the star says is excluded.
    digits = 1 if excludes_zero and min(map(abs, interval)) <= 0.005 else 0
    text = _with_interval(comparison["difference"], interval, f"{{:+.{digits}f}}", digits or None)
    return text + (" *" if excludes_zero else "")


def _with_interval(value: float | None, interval: Sequence[float] | None, form: str, digits: int | None = None) -> str:
    if value is None:
        return "undefined"
    middle, *ends = (form.format(round(100 * each, digits)) for each in (value, *(interval or ())))
    return f"{middle} [{', '.join(ends) or 'no interval'}]"


def _markdown(table: Table) -> str:
    table = [[printable(cell).replace("|", r"\|") for cell in line] for line in table]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = [table[0], ["-" * width for width in widths], *table[1:]]
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)
