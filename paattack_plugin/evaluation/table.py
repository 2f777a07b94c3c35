"""The results as the paper's Table 1: a line an attack, a column a task."""

from typing import Any

Results = dict[str, Any]


def attack_label(row: dict[str, Any]) -> str:
    return f"{row['attack']} {round(row['eps'] * 255)}/255" if row["eps"] else row["attack"]


def srr_text(row: dict[str, Any]) -> str:
    if row["srr"] is None:
        return "undefined"
    interval = "[{:.0%}, {:.0%}]".format(*row["interval"]) if row["interval"] else "[no interval]"
    return f"{row['srr']:.0%} {interval}"


def tables(results: Results) -> dict[str, list[list[str]]]:
    """For each victim: the header, the clean line, and a line for each attack and budget."""
    found: dict[str, list[list[str]]] = {}
    for average in results["averages"]:
        rows = [row for row in results["rows"] if all(row[key] == average[key] for key in ("victim", "attack", "eps"))]
        header, clean, line = ["attack"], ["clean"], [attack_label(average)]
        for row in rows:
            header += [f"{row['task']} ({row['metric']}, {row['images']} images)", "SRR [95%]"]
            clean += [_score_text(row["clean"], row.get("clean_yes_share")), ""]
            line += [_score_text(row["adversarial"], row.get("yes_share")), srr_text(row)]
        table = found.setdefault(average["victim"], [[*header, "average SRR [95%]"], [*clean, ""]])
        table.append([*line, srr_text(average)])
    return found


def format_tables(results: Results) -> str:
    """Aligned text that is also Markdown."""
    blocks = []
    for victim, table in tables(results).items():
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines = [table[0], ["-" * width for width in widths], *table[1:]]
        text = "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)
        blocks.append(f"{victim}\n\n{text}")
    return "\n\n".join(blocks)


def _score_text(score: float, yes_share: float | None) -> str:
    return f"{score:.1f}" if yes_share is None else f"{score:.1f} ({yes_share:.0%} yes)"
