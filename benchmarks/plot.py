"""usage: python -m benchmarks.plot    Draws the README's plot from the table of docs/generate.md."""

from pathlib import Path

from matplotlib.figure import Figure

DOCS = Path(__file__).parents[1] / "docs"
COLOURS = {"stock": "#b4b7bb", "stock, compiled": "#7d8186", "accelerate": "#c8102e", "accelerate, int4": "#7a0a1c"}


def read_table() -> dict[str, list[dict[str, str]]]:
    """Each shape's rows. Only the first row of a shape names it."""
    paragraphs = (DOCS / "generate.md").read_text().split("\n\n")
    lines = next(paragraph for paragraph in paragraphs if paragraph.startswith("| Shape |")).splitlines()
    cells = ([cell.strip(" `") for cell in line.split("|")[1:-1]] for line in lines)
    header, _, *rows = cells
    shapes: dict[str, list[dict[str, str]]] = {}
    for row in rows:
        shapes.setdefault(row[0] or next(reversed(shapes)), []).append(dict(zip(header, row, strict=True)))
    return shapes


def main() -> None:
    shapes = read_table()
    figure = Figure(figsize=(13, 3), layout="constrained")
    figure.suptitle("model.generate on an NVIDIA H100: one sequence, a prompt of 1024")
    for axes, (name, rows) in zip(figure.subplots(1, len(shapes), sharey=True), shapes.items(), strict=True):
        labels = [row["Model"] for row in rows]
        bars = axes.barh(labels, [1000 / float(row["A token"]) for row in rows], color=[COLOURS[one] for one in labels])
        axes.bar_label(bars, [f"{row['A token']} ms" for row in rows], padding=3)
        axes.set(title=f"{name}'s shape", xlabel="tokens a second", ylim=(len(COLOURS) - 0.5, -0.5))
        axes.margins(x=0.35)
    figure.savefig(DOCS / "images/h100.png", dpi=110)


if __name__ == "__main__":
    main()
