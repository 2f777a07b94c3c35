"""The names inside an evaluation folder."""

ATTACKS = "images"
ANSWERS = "answers"
SOURCES = "sources"  # pictures taken out of the annotations
PENDING = ".pending"  # clean images, until an attack's folder holds them
LEDGER = "ledger.json"
BLIND = "blind.png"
TRANSCRIPT = "answers.jsonl"
RESULTS = "results.json"
CSV = "results.csv"
TEX = "results.tex"
CURVES = "curves.png"
REPORT = "report.html"
OUTPUTS = (
    ATTACKS,
    ANSWERS,
    SOURCES,
    PENDING,
    LEDGER,
    BLIND,
    TRANSCRIPT,
    RESULTS,
    CSV,
    TEX,
    CURVES,
    "curves.pdf",
    REPORT,
)
