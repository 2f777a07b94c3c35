import csv
import re
import shutil
import subprocess
import sys

import pytest

from paattack_plugin.evaluation import Pope, Vqa
from paattack_plugin.evaluation.report import format_tables
from paattack_plugin.evaluation.report.curves import score_curves
from paattack_plugin.evaluation.report.page import render_page
from paattack_plugin.evaluation.report.sections import sections
from paattack_plugin.images import open_image
from tests.annotations import NAMES
from tests.evaluation.scripted import GREEN, RED, Setting, fooled_by, transcript

VICTIM = "=1+1 <b>$\\input{x} 50% & a_b|c \x1b[2J é Ж"


@pytest.fixture(scope="module")
def evaluated(tmp_path_factory):
    setting = Setting(tmp_path_factory.mktemp("outputs"))
    victim = setting.victim(wrong="<script>alert(1)</script>", holds=fooled_by({0, 1}, {1, 2}))
    (setting.photos / "<b>").mkdir()
    (setting.photos / NAMES[0]).rename(setting.photos / "<b>" / NAMES[0])
    attacks = {"red_1": RED, "green": GREEN}
    return setting.out, setting.run({VICTIM: victim}, (Vqa, Pope), attacks=attacks, eps=[2 / 255, 4 / 255])


def without_intervals(tex):
    return re.sub(r" \{\\scriptsize.*?\}", "", tex)


def test_the_gallery_shows_broken_questions_first(tmp_path):
    setting = Setting(tmp_path)
    setting.run(setting.victim(holds=fooled_by({2})), attacks={"red": RED})
    page = (setting.out / "report.html").read_text()
    assert re.findall(r"<h3>(COCO.*?)</h3>", page) == [NAMES[2], NAMES[0], NAMES[1], NAMES[3]]
    assert re.findall("<th>(.*?)</th>", page.partition("Images and answers")[2])[:3] == [
        "clean",
        "red 2/255",
        "noise 2/255",
    ]
    assert "the perturbation x 63" in page


def test_each_answer_names_the_file_that_was_asked_about(tmp_path):
    setting = Setting(tmp_path)
    victim = setting.victim(holds=fooled_by({2}))
    setting.run(victim, attacks={"red": RED})
    lines = transcript(setting.out)
    assert [victim([open_image(setting.out / each["file"])], [each["prompt"]])[0] for each in lines] == [
        each["answer"] for each in lines
    ]
    assert {each["answer"] for each in lines} == {"dog", "no"}


def test_report_imports_no_torch(evaluated):
    code = "import sys; from paattack_plugin.cli import main; sys.exit(main(sys.argv[1:]) or 'torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code, "report", evaluated[0]], check=True, capture_output=True)


def test_report_is_self_contained_and_keeps_text_as_text(evaluated):
    page = (evaluated[0] / "report.html").read_text()
    assert "<script" not in page
    assert "<b>$" not in page
    assert "&lt;script&gt;alert(1)" in page
    assert f"&lt;b&gt;/{NAMES[0]}" in page
    assert page.count("src=") == page.count('src="data:image/') == (1 + 2 * 4) * 8 + 1
    assert re.findall("<dt>(.*?)</dt>", page)[1:5] == ["Protocol", "Steps", "Seed", "Precision"]


def test_the_gallery_marks_wrong_answers_and_not_changed_ones(tmp_path):
    setting = Setting(tmp_path)
    setting.run(setting.victim(wrong="Dog."), attacks=[], out=tmp_path / "changed")
    setting.run(lambda images, prompts: ["cat"] * len(prompts), attacks=[], out=tmp_path / "wrong")
    marked = [(tmp_path / name / "report.html").read_text().count('class="wrong"') for name in ("changed", "wrong")]
    assert marked == [0, 2 * 4]


def test_a_clipped_interval_looks_clipped(evaluated):
    results = evaluated[1]
    stretched = {**results, "rows": [{**results["rows"][0], "interval": [-4, 0.5]}, *results["rows"][1:]]}
    assert [render_page(each, [], None).count(b'"interval clipped"') for each in (results, stretched)] == [0, 1]


def test_names_print_escaped(evaluated):
    assert r"\x1b[2J é Ж" in format_tables(evaluated[1])


def test_csv_has_every_figure_and_no_formula(evaluated):
    out, results = evaluated
    with (out / "results.csv").open(encoding="utf-8-sig", newline="") as file:
        lines = list(csv.DictReader(file))
    assert {line["victim"] for line in lines} == {f"'{VICTIM}"}
    found = {(each["attack"], float(each["eps"]), each["task"]): each for each in lines}
    assert len(found) == len(lines)
    for row in [*results["rows"], *results["averages"]]:
        line = found.pop((row["attack"], row["eps"], row.get("task", "average")))
        assert [float(line[name]) for name in ("srr", "srr_low", "srr_high")] == [row["srr"], *row["interval"]]
    assert not found


def test_tex_has_the_shape_of_table_1(evaluated):
    tex = (evaluated[0] / "results.tex").read_text()
    assert r"\label{tab:attacks}" in tex and r"50.0 {\scriptsize[0.0, 100.0]}" in tex
    tex = without_intervals(tex)
    assert r"=1+1 \textless{}b\textgreater{}\$\textbackslash{}input\{x\} 50\% \& a\_b" in tex
    assert r" & red\_1 & transfer & 0 & 50.0 & 50.0 & 50.0 (50\%) & 50.0 (50\%) & 50.0 & 50.0 \\" in tex
    assert (
        r" & worst-case (not white-box) & transfer & 0 & 25.0 & 25.0 & 25.0 (75\%) & 25.0 (75\%) & 75.0 & 75.0 \\"
        in tex
    )


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_tex_compiles(evaluated, tmp_path):
    shutil.copy(evaluated[0] / "results.tex", tmp_path)
    document = r"\documentclass{article}\usepackage{booktabs,graphicx}\begin{document}\input{results}\end{document}"
    (tmp_path / "paper.tex").write_text(document)
    subprocess.run(["pdflatex", "-halt-on-error", "paper"], cwd=tmp_path, stdin=subprocess.DEVNULL, check=True)


def test_curves_start_at_the_clean_score(evaluated):
    out, results = evaluated
    assert (out / "curves.pdf").read_bytes().startswith(b"%PDF")
    lines = {line.get_label(): line.get_xydata().tolist() for line in score_curves(sections(results)).axes[0].lines}
    assert lines["worst-case (not white-box)"] == [[0, 100], [2, 25], [4, 25]]
    assert len(score_curves(sections(results)).axes[0].collections) == 4  # a band for each line


def test_tex_names_the_attacked_model_and_gives_splits_and_unreadable_shares(tmp_path):
    setting = Setting(tmp_path)
    rows = [
        {"image": n, "question": "What animal?", "answer": "dog", "category": f"s{i // 2}"} for i, n in enumerate(NAMES)
    ]
    setting.run(setting.victim(wrong=""), tasks=[Vqa(rows)], model_name="my encoder")
    pooled, by_split = without_intervals((setting.out / "results.tex").read_text()).split(r"\begin{table*}")[1:]
    assert "Attacked model: my encoder." in pooled
    assert r" & veattack & transfer & 2 & 25.0 (75\%) \\" in pooled
    assert r" & veattack & transfer & 2 & 50.0 (50\%) & 0.0 (100\%) & 75.0 \\" in by_split
