"""Score against budget: a panel for each victim and task, a line for each attack, in its 95% band."""

import itertools
import textwrap
from collections.abc import Sequence

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ...files import printable
from .sections import Row, Section, attack_name, levels, victim_name


def score_curves(sections: Sequence[Section]) -> Figure:
    tasks = list(dict.fromkeys(task for section in sections for task in section.tasks))
    figure = Figure(figsize=(1.8 + 3.4 * len(tasks), 3.1 * len(sections)), layout="constrained")
    panels = figure.subplots(len(sections), len(tasks), squeeze=False)
    attacks = list(dict.fromkeys(attack_name(row) for section in sections for row in section.rows))
    for (line, section), (column, task) in itertools.product(enumerate(sections), enumerate(tasks)):
        if task in section.tasks:
            _draw(panels[line, column], [row for row in section.rows if row["task"] == task], attacks)
        else:
            panels[line, column].set_axis_off()
    handles = {handle.get_label(): handle for panel in panels.flat for handle in panel.get_lines()}
    legend = figure.legend(handles.values(), map(printable, handles), loc="outside right center", frameon=False)
    for text in legend.get_texts():
        text.set_parse_math(False)
    return figure


def _draw(panel: Axes, rows: Sequence[Row], attacks: Sequence[str]) -> None:
    shared = rows[0]
    for index, attack in enumerate(attacks):
        if own := sorted((row for row in rows if attack_name(row) == attack), key=levels):
            points = [(0, shared["clean"]), *((levels(row), row["adversarial"]) for row in own)]
            style = "--" if "attacks" in own[0] else "-"  # a worst case
            panel.plot(*zip(*points, strict=True), style, marker="osD^v"[index % 5], color=f"C{index}", label=attack)
            bands = [(shared["clean"],) * 2, *(row["score_interval"] or (row["adversarial"],) * 2 for row in own)]
            low, high = zip(*bands, strict=True)
            panel.fill_between([eps for eps, _ in points], low, high, color=f"C{index}", alpha=0.12, linewidth=0)
    if shared["blind"] is not None:
        panel.axhline(shared["blind"], color="grey", linestyle=":", label="blind")
    panel.set_title(textwrap.fill(printable(victim_name(shared)), 36), fontsize="medium", parse_math=False)
    panel.set_ylabel(f"{shared['task']} ({shared['metric']})", parse_math=False)
    panel.set(xlabel="eps, in 1/255", xticks=sorted({0, *map(levels, rows)}))
    panel.update_datalim([(0, 0)])
    panel.autoscale_view()
