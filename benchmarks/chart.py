"""Draw docs/performance.svg from the first table in docs/performance.md, so that figures are kept once."""

from itertools import groupby
from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).parents[1] / "docs"
PEERS = {"gptserve": "#2a6fdb", "OpenVINO GenAI": "#7d8590", "llama-server": "#c3c8cf"}


def main() -> None:
    table = next(part for part in (DOCS / "performance.md").read_text().split("\n\n") if part.startswith("|"))
    header, _, *lines = ([cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines())
    rows = [dict(zip(header, line, strict=True)) for line in lines]
    models = {name: list(group) for name, group in groupby(rows, lambda row: row["Model"])}

    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 9})
    figure, panels = plt.subplots(1, len(models), figsize=(11, 3), sharey=True, layout="constrained")
    for panel, (name, group) in zip(panels, models.items(), strict=True):
        for offset, (peer, colour) in enumerate(PEERS.items(), -1):
            rates = [float(row[peer].replace(",", "")) for row in group]
            panel.bar([at + 0.28 * offset for at in range(len(group))], rates, 0.26, color=colour, label=peer)
        panel.set(title=name, xlabel="Clients", xticks=range(len(group)))
        panel.set_xticklabels([row["Clients"] for row in group])
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].set_ylabel("Output tokens/s")
    panels[0].legend(frameon=False, loc="upper left")
    figure.savefig(DOCS / "performance.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
