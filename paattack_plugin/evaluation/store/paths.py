"""The names inside an evaluation folder."""

ATTACKS = "images"
PHOTOS = "store/photos"
SOURCES = "sources"  # pictures taken out of the annotations
QUESTIONS = "store/questions"
ANSWERS = "answers"
RUNS = "store/runs"
TRANSCRIPT = "answers.jsonl"
RESULTS = "results.json"
CSV = "results.csv"
TEX = "results.tex"
CURVES = "curves.png"
REPORT = "report.html"
OUTPUTS = (ATTACKS, SOURCES, ANSWERS, "store", TRANSCRIPT, RESULTS, CSV, TEX, CURVES, "curves.pdf", REPORT)
