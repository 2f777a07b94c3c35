"""The results as tables of text, for the terminal and the page: a line an attack, a column a task."""

from collections.abc import Callable, Sequence
from functools import partial

from ...files import printable
from .sections import (
    Results,
    Row,
    Section,
    attack_label,
    gaps,
    levels,
    notes,
    protocol_text,
    samples,
    sections,
    victim_name,
    warnings,
)

Grid = list[list[str]]  # the header first

NOT_RUN = "not run"
SIDE_BY_SIDE = (
    "Victims side by side, under attacks that knew their own encoder or model; * marks an interval that excludes 0"
)
_BESIDE_THE_SCORE = ("yes_share", "unreadable")


def srr_text(row: Row) -> str:
    return _with_interval(row["srr"], row["interval"], "{:.0f}%")


def tables(section: Section) -> dict[str, Grid]:
    """By caption. The first is the paper's Table 1; the others appear where they have something to say."""
    found = {
        "": _scores(section),
        "By split": _splits(section),
        "Other figures": _details(section),
        "Paired differences in SRR, in points [95%]; * marks an interval that excludes 0": _comparisons(section),
    }
    return {caption: table for caption, table in found.items() if len(table) > 1 and len(table[0]) > 1}


def side_by_side(sample: Results) -> Grid | None:
    table = [["first", "second", "task", "attack", "threat", "first's score", "second's", "difference [95%]"]]
    for each in sample["victim_comparisons"]:
        names = [victim_name(each["first"]), victim_name(each["second"]), each["task"], attack_label(each)]
        scores = [f"{score:.1f}" for score in each["scores"]]
        table.append([*names, each["threat"] or "", *scores, _difference_text(each, scale=1)])
    return table if len(table) > 1 else None


def format_tables(results: Results) -> str:
    """Aligned text that is also Markdown. The latest sample comes last, where a terminal still shows it."""
    blocks: list[str] = []
    for index, sample in reversed(list(enumerate(samples(results)))):
        for section in (each for each in sections(results) if each.sample == index):
            blocks.append(printable(section.title))
            for caption, table in tables(section).items():
                blocks += [caption, _markdown(table)]
            blocks += map(printable, [*notes(section), *warnings(section, results)])
        if compared := side_by_side(sample):
            blocks += [SIDE_BY_SIDE, _markdown(compared)]
        settings = sample["settings"]
        blocks.append(
            f"Protocol: {protocol_text(settings)}. Precision: {settings['precision']}. Seed: {settings['seed']}."
        )
    return "\n\n".join(filter(None, [*blocks, *map(printable, gaps(results))]))


def _scores(section: Section) -> Grid:
    tasks = section.tasks
    header, clean, blind = ["attack", "threat", "attacked"], ["clean", "", ""], ["blind", "", ""]
    for name, row in tasks.items():
        header += [f"{name} ({row['metric']}, {row['images']} images) [95%]", "SRR [95%]"]
        clean += [f"{row['clean']:.1f}" + _remarks(row.get("clean_yes_share"), row["clean_unreadable"]), ""]
        blind += [NOT_RUN if row["blind"] is None else f"{row['blind']:.1f}", ""]
    table = [[*header, "average SRR [95%]"], [*clean, ""], [*blind, ""]]
    for average in section.averages:
        line = [attack_label(average), average["threat"], average["attacked"]]
        for found in (section.row(average, name) for name in tasks):
            line += [_score_text(found, average["threat"]), srr_text(found)] if found else [NOT_RUN, ""]
        table.append([*line, srr_text(average) + _partial(section, average["tasks"])])
    if all(each["attacked"] == section.victim for each in section.averages):  # then the title says so
        table = [[*line[:2], *line[3:]] for line in table]
    return table if len(tasks) > 1 else [line[:-1] for line in table]


def _splits(section: Section) -> Grid:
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


def _details(section: Section) -> Grid:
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


def _comparisons(section: Section) -> Grid:
    table = [["comparison", *section.tasks, "average"]]
    for each in section.comparisons:
        cells = [_difference_text(each["by_task"].get(task)) for task in section.tasks]
        label = f"{each['first']} minus {each['second']}, {levels(each)}/255"
        table.append([label, *cells, _difference_text(each) + _partial(section, each["tasks"])])
    return table if len(section.tasks) > 1 else [line[:-1] for line in table]


def _partial(section: Section, tasks: Sequence[str]) -> str:
    return "" if not tasks or section.covers_all_tasks(tasks) else f" ({', '.join(tasks)} only)"


def _score_text(row: Row, threat: str) -> str:
    """A white-box attack on one task is only a transfer to the others, and the cell says so."""
    score = _with_interval(row["adversarial"], row["score_interval"], "{:.1f}", scale=1)
    return score + _remarks(row.get("yes_share"), row["unreadable"], *({row["threat"]} - {threat}))


def _remarks(yes_share: float | None, unreadable: float, *others: str) -> str:
    remarks = [*others, *([] if yes_share is None else [f"{yes_share:.0%} yes"])]
    if unreadable:
        remarks.append(f"{unreadable:.0%} unreadable" if unreadable > 0.005 else "<1% unreadable")
    return f" ({', '.join(remarks)})" if remarks else ""


def _figure_text(value: float | None) -> str:
    if value is None:
        return ""
    return f"{value:.3f}" if 0 < abs(value) < 1 else f"{value:.1f}"


def _difference_text(comparison: Row | None, scale: int = 100) -> str:
    if comparison is None:
        return NOT_RUN
    interval = comparison["interval"]
    excludes_zero = interval and (interval[0] > 0 or interval[1] < 0)
    # A decimal more where an end would print as the 0 that the star says is excluded.
    form = "{:+.1f}" if scale == 1 or (excludes_zero and scale * min(map(abs, interval)) <= 0.5) else "{:+.0f}"
    return _with_interval(comparison["difference"], interval, form, scale) + (" *" if excludes_zero else "")


def _with_interval(value: float | None, interval: Sequence[float] | None, form: str, scale: int = 100) -> str:
    if value is None:
        return "undefined"
    digits = 1 if ".1f" in form else 0
    middle, *ends = (form.format(round(scale * each, digits) + 0) for each in (value, *(interval or ())))  # never -0
    return f"{middle} [{', '.join(ends) or 'no interval'}]"


def _markdown(table: Grid) -> str:
    table = [[printable(cell).replace("|", r"\|") for cell in line] for line in table]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = [table[0], ["-" * width for width in widths], *table[1:]]
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)
