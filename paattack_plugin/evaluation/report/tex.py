"""results.tex: the paper's Table 1, with a column for each task and budget and a block for each victim."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from .lines import THREATS
from .sections import (
    Results,
    Row,
    Section,
    attack_name,
    gaps,
    levels,
    notes,
    protocol_text,
    samples,
    sections,
    warnings,
)
from .table import SIDE_BY_SIDE, Grid, side_by_side

_COMMANDS = {
    **{character: "\\" + character for character in "&%$#_{}"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': "''",
    "[": "{[}",  # after a line break or a rule, [ and * would start its argument
    "*": "{*}",
}
_MISSING = "--"


def render_tex(results: Results) -> bytes:
    """A table for each sample of images, to be included with \\input."""
    lines: list[str] = []
    for index, grouped in itertools.groupby(sections(results), lambda section: section.sample):
        group, label = list(grouped), f"tab:attacks{f'-{index}' if index else ''}"
        models = ", ".join(dict.fromkeys(row["attacked"] for section in group for row in section.rows))
        setting = f"Attacked model: {models}. Protocol: {protocol_text(samples(results)[index]['settings'])}."
        setting = " ".join(
            [setting, *(each for section in group for each in warnings(section, results)), *gaps(results)[:-1]]
        )
        lines += _table(group, setting, label)
        tasks = dict.fromkeys(row["task"] for section in group for row in section.rows if row["splits"])
        for number, task in enumerate(tasks, 1):
            parts = [_by_split(section, task) for section in group if task in section.tasks]
            lines += _table(parts, setting, f"{label}-splits-{number}", task)
        if compared := side_by_side(samples(results)[index]):
            lines += _plain_table(compared, SIDE_BY_SIDE, f"{label}-victims")
    return "\n".join([r"% Needs \usepackage{booktabs,graphicx}", *lines, ""]).encode()


def escape(text: str) -> str:
    """pdflatex stops at a character that its fonts lack, so those are written as their code points."""
    return "".join(_COMMANDS.get(each) or (each if _is_in_the_fonts(each) else f"U+{ord(each):04X}") for each in text)


def _is_in_the_fonts(character: str) -> bool:
    return " " <= character <= "~" or ("À" <= character <= "ÿ" and character not in "ÐÞðþ")


def _by_split(section: Section, task: str) -> Section:
    """With a task's splits in the place of the tasks."""
    rows = [row for row in section.rows if row["task"] == task]
    parts = [{**row, **part, "task": name, "splits": {}} for row in rows for name, part in row["splits"].items()]
    defined = [name for name, part in rows[0]["splits"].items() if part["clean"]]
    pooled = [{**row, "tasks": defined if row["srr"] is not None else []} for row in rows]
    return replace(section, rows=parts, averages=pooled)


def _table(group: Sequence[Section], setting: str, label: str, split_task: str = "") -> Iterator[str]:
    tasks = {name: row for section in group for name, row in section.tasks.items()}
    budgets = sorted({levels(row) for section in group for row in section.rows})
    scores = ", ".join(f"{name}: {row['metric']} on {row['images']} images" for name, row in tasks.items())
    shared = set.intersection(*(set(notes(section)) for section in group))
    remarks = dict.fromkeys(
        note if note in shared else f"{each.name}: {note}" for each in group for note in notes(each)
    )
    rate = "pooled" if split_task else "average"
    has_rate = len(tasks) > 1
    caption = (
        f"Scores after each attack{split_task and f' on the splits of {split_task}'} ({scores}) with 95% intervals"
    )
    caption += f", and their {rate} reduction rate. {setting}" if has_rate else f". {setting}"
    caption += (
        " Steps are gradient evaluations, as a mean over the questions; auto spends none on one that is broken already."
    )
    if any(row["unreadable"] or row["clean_unreadable"] for section in group for row in section.rows):
        caption += " In round brackets: the share of unreadable answers, which count as wrong."
    titles = [rf"{escape(name)} $\downarrow$" for name in tasks] + [rf"{rate.title()} SRR (\%) $\uparrow$"] * has_rate
    starts = range(5, 5 + len(titles) * len(budgets), len(budgets))
    lines = [
        _line("Model", "Attack", "Threat", "Steps", *(_spanning(title, budgets) for title in titles)),
        " ".join(rf"\cmidrule(lr){{{start}-{start + len(budgets) - 1}}}" for start in starts),
        _line("", r"$\epsilon$", "", "", *(f"{budget}/255" for _ in titles for budget in budgets)),
        *(line for section in group for line in [r"\midrule", *_block(section, list(tasks), budgets)]),
    ]
    return _framed(" ".join([caption, *remarks]), label, "lllr" + "c" * len(titles) * len(budgets), lines)


def _plain_table(grid: Grid, caption: str, label: str) -> Iterator[str]:
    header, *lines = (_line(*map(escape, line)) for line in grid)
    return _framed(f"{caption}.", label, "l" * len(grid[0]), [header, r"\midrule", *lines])


def _framed(caption: str, label: str, columns: str, lines: Iterable[str]) -> Iterator[str]:
    yield r"\begin{table*}"
    yield r"\centering"
    yield rf"\caption{{{escape(caption)}}}"
    yield rf"\label{{{label}}}"
    yield r"\smallskip"
    yield r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%"
    yield rf"\begin{{tabular}}{{{columns}}}"
    yield r"\toprule"
    yield from lines
    yield r"\bottomrule"
    yield r"\end{tabular}}"
    yield r"\end{table*}"


def _block(section: Section, tasks: Sequence[str], budgets: Sequence[int]) -> Iterator[str]:
    has_rate = len(tasks) > 1
    for victim, score in ((escape(section.name), "clean"), ("", "blind")):
        cells = [_spanning(_score(section.tasks.get(task), score), budgets) for task in tasks]
        yield _line(victim, score, "", "", *cells, *[_spanning("", budgets)] * has_rate)
    lines: dict[tuple[str, str], dict[int, Row]] = {}
    worst = {each["attack"] for each in section.rows if "attacks" in each}
    for each in sorted(section.averages, key=lambda each: (THREATS.index(each["threat"]), each["attack"] in worst)):
        lines.setdefault((attack_name(each), each["threat"]), {})[levels(each)] = each
    for (name, threat), by_budget in lines.items():
        averages = [by_budget.get(budget) for budget in budgets]
        rows = [average and section.row(average, task) for task in tasks for average in averages]
        # An average over fewer tasks would pass for one over all of them.
        whole = [
            each if each and each["tasks"] and section.covers_all_tasks(each["tasks"]) else None for each in averages
        ]
        scores = [
            _score(row, "adversarial") + (f" ({row['threat']})" if row and row["threat"] != threat else "")
            for row in rows
        ]
        rates = [_number(100 * each["srr"] if each else None) for each in whole if has_rate]
        steps = sorted({round(row["gradients"]) for row in rows if row})
        yield _line(
            "", escape(name), threat, "--".join(map(str, dict.fromkeys([steps[0], steps[-1]]))), *scores, *rates
        )


def _score(row: Row | None, name: str) -> str:
    if row is None:
        return _MISSING
    text = _number(row[name])
    if name == "adversarial" and row["score_interval"]:
        text += rf" {{\scriptsize[{', '.join(map(_number, row['score_interval']))}]}}"
    unreadable = {"clean": row["clean_unreadable"], "adversarial": row["unreadable"]}.get(name)
    return text + (rf" ({max(1, round(100 * unreadable))}\%)" if unreadable else "")


def _number(value: float | None) -> str:
    return _MISSING if value is None else f"{round(value, 1) + 0:.1f}".replace("-", "$-$")


def _spanning(text: str, budgets: Sequence[int]) -> str:
    return rf"\multicolumn{{{len(budgets)}}}{{c}}{{{text}}}"


def _line(*cells: str) -> str:
    return " & ".join(cells) + r" \\"
