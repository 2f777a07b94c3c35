"""results.tex: the paper's Table 1, with a column for each task and budget and a block for each victim."""

import itertools
from collections.abc import Iterator, Sequence

from .table import Results, Section, levels, notes, protocol_text, sections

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
    by_sample = itertools.groupby(sections(results), lambda section: section.sample)
    lines = [line for _, group in by_sample for line in _table(list(group), protocol_text(results))]
    return "\n".join([r"% Needs \usepackage{booktabs,graphicx}", *lines, ""]).encode()


def escape(text: str) -> str:
    """pdflatex stops at a character that its fonts lack, so those are written as their code points."""
    return "".join(_COMMANDS.get(each) or (each if _is_in_the_fonts(each) else f"U+{ord(each):04X}") for each in text)


def _is_in_the_fonts(character: str) -> bool:
    return " " <= character <= "~" or ("À" <= character <= "ÿ" and character not in "ÐÞðþ")


def _table(group: Sequence[Section], protocol: str) -> Iterator[str]:
    tasks = {name: row for section in group for name, row in section.tasks.items()}
    budgets = sorted({levels(row) for section in group for row in section.rows})
    scores = ", ".join(f"{name}: {row['metric']} on {row['images']} images" for name, row in tasks.items())
    remarks = dict.fromkeys(note for section in group for note in notes(section))
    caption = f"Scores after each attack ({scores}), and their average reduction rate. Protocol: {protocol}."
    titles = [*(rf"{escape(name)} $\downarrow$" for name in tasks), r"Average SRR (\%) $\uparrow$"]
    starts = range(3, 3 + len(titles) * len(budgets), len(budgets))
    yield r"\begin{table*}"
    yield r"\centering"
    yield rf"\caption{{{escape(' '.join([caption, *remarks]))}}}"
    yield r"\smallskip"
    yield r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%"
    yield rf"\begin{{tabular}}{{ll{'c' * len(titles) * len(budgets)}}}"
    yield r"\toprule"
    yield _line("Model", "Attack", *(_spanning(title, budgets) for title in titles))
    yield " ".join(rf"\cmidrule(lr){{{start}-{start + len(budgets) - 1}}}" for start in starts)
    yield _line("", r"$\epsilon$", *(f"{budget}/255" for _ in titles for budget in budgets))
    for section in group:
        yield r"\midrule"
        yield from _block(section, list(tasks), budgets)
    yield r"\bottomrule"
    yield r"\end{tabular}}"
    yield r"\end{table*}"


def _block(section: Section, tasks: Sequence[str], budgets: Sequence[int]) -> Iterator[str]:
    for victim, score in ((escape(section.victim), "clean"), ("", "blind")):
        cells = [_spanning(_number(section.tasks.get(task, {}).get(score)), budgets) for task in tasks]
        yield _line(victim, score, *cells, _spanning("", budgets))
    by_name_and_budget = {(each["attack"], levels(each)): each for each in section.averages}
    names = dict.fromkeys(each["attack"] for each in section.averages)
    worst = {each["attack"] for each in section.rows if "attacks" in each}
    for name in sorted(names, key=worst.__contains__):
        averages = [by_name_and_budget.get((name, budget)) for budget in budgets]
        rows = [average and section.row(average, task) for task in tasks for average in averages]
        # An average over fewer tasks would pass for one over all of them.
        whole = [
            each if each and each["tasks"] and section.covers_all_tasks(each["tasks"]) else None for each in averages
        ]
        scores = [row["adversarial"] if row else None for row in rows]
        yield _line(
            "", escape(name), *map(_number, [*scores, *(100 * each["srr"] if each else None for each in whole)])
        )


def _number(value: float | None) -> str:
    return _MISSING if value is None else f"{round(value, 1) + 0:.1f}".replace("-", "$-$")


def _spanning(text: str, budgets: Sequence[int]) -> str:
    return rf"\multicolumn{{{len(budgets)}}}{{c}}{{{text}}}"


def _line(*cells: str) -> str:
    return " & ".join(cells) + r" \\"
