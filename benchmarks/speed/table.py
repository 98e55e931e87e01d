"""The results as Markdown and as a chart: python -m benchmarks.speed.table speed.jsonl chart.svg"""

import json
import math
import sys

from benchmarks.speed.models import CLASSIFIERS as MODELS
from benchmarks.speed.models import CNNS
from benchmarks.speed.tools import FOR_LLAMA, OURS, PEERS


def line(result):
    figures = [f"{key} {value:.1f}" for key, value in result.items() if isinstance(value, float)]
    figures += ["fp32"] * (not result.get("bf16", True))
    figures += ["NOT FINITE"] * (result.get("finite") is False)
    figures += [repr(result["error"][:100])] if "error" in result else []
    return f"{result['case']:46} {'  '.join(figures)}"


class Results:
    def __init__(self, path):
        with open(path) as file:
            self.by_case = {result["case"]: result for result in map(json.loads, file)}

    def get(self, model, tool, norm, mode, figure):
        """A figure, or infinity if it could not be measured."""
        if tool == "float":
            norm = "live"
        elif tool == "tensorrt" and model not in CNNS:
            tool = "onnxruntime"
        return self.by_case.get(f"{model}/{tool}/{norm}/{mode}", {}).get(figure, math.inf)

    def best(self, model, tool, norm="frozen"):
        modes = [(mode, figure) for mode in ("eager", "compiled") for figure in ("plain", "graph")]
        return min(self.get(model, tool, norm, *mode) for mode in modes)


def _cell(value, form):
    return form.format(value) if 0 < value < math.inf else "-"


def times(results):
    yield "| Step, ms: eager / CUDA graph / compiled + graph | " + " | ".join(MODELS) + " |"
    yield "|---" * (len(MODELS) + 1) + "|"
    modes = [("eager", "plain"), ("eager", "graph"), ("compiled", "graph")]
    quantized = [(tool, norm) for norm in ("frozen", "live") for tool in (*OURS, *PEERS)]
    for tool, norm in [("float", "live"), ("folded", "frozen"), *quantized]:
        figures = [[results.get(model, tool, norm, *mode) for mode in modes] for model in MODELS]
        if min(map(min, figures)) < math.inf:
            cells = [" / ".join(_cell(value, "{:.1f}") for value in each) for each in figures]
            yield f"| {tool}, {norm} | {' | '.join(cells)} |"


def ratios(results):
    get = results.get

    def to_float(norm, mode, figure):
        return lambda m, tool: get(m, tool, norm, mode, figure) / get(m, "float", "", mode, figure)

    def to_folded(m, tool):
        figure = "frozen", "compiled", "graph"
        return get(m, tool, *figure) / get(m, "folded", *figure)

    def eager_gain(norm):
        def gain(m, tool):
            peer = min(get(m, peer, norm, "eager", "plain") for peer in OURS[tool])
            return peer / get(m, tool, norm, "eager", "plain")

        return gain

    def replayed_to_float(m, tool):
        return get(m, tool, "frozen", "eager", "replayed") / get(m, "float", "", "eager", "plain")

    def replayed_gain(m, tool):
        peer = min(get(m, peer, "frozen", "eager", "plain") for peer in PEERS)
        return peer / get(m, tool, "frozen", "eager", "replayed")

    def best_gain(m, tool):
        return min(results.best(m, peer) for peer in OURS[tool]) / results.best(m, tool)

    measures = {
        "Time over float, eager, frozen": to_float("frozen", "eager", "plain"),
        "Time over float, eager, live": to_float("live", "eager", "plain"),
        "Time with use_cuda_graphs over eager float, frozen": replayed_to_float,
        "Faster with use_cuda_graphs than any eager peer": replayed_gain,
        "Time over float, compiled + graph, frozen": to_float("frozen", "compiled", "graph"),
        "The same, live": to_float("live", "compiled", "graph"),
        "Time over folded float, compiled + graph": to_folded,
        "Time to compile over float, frozen": to_float("frozen", "compiled", "warm_up_s"),
        "Faster than the fastest peer, each in its best mode": best_gain,
        "Faster than the fastest peer, eager, frozen": eager_gain("frozen"),
        "The same with live batch norm": eager_gain("live"),
        "Memory over float, eager, frozen": to_float("frozen", "eager", "peak_mb"),
        "Memory over float, eager, live": to_float("live", "eager", "peak_mb"),
        "Memory over float, compiled, frozen": to_float("frozen", "compiled", "peak_mb"),
        "Memory over float, compiled, live": to_float("live", "compiled", "peak_mb"),
    }
    yield f"| {' / '.join(OURS)} | " + " | ".join(MODELS) + " |"
    yield "|---" * (len(MODELS) + 1) + "|"
    for name, measure in measures.items():
        cells = [" / ".join(_cell(measure(m, tool), "{:.2f}") for tool in OURS) for m in MODELS]
        yield f"| {name} | {' | '.join(cells)} |"


def llama(results):
    """Float in milliseconds and megabytes, and the others over that."""
    modes = [("eager", figure) for figure in ("plain", "graph", "peak_mb")]
    modes += [("compiled", figure) for figure in ("plain", "peak_mb")]
    yield "| Llama | " + " | ".join(map(", ".join, modes)) + " |"
    yield "|---" * (len(modes) + 1) + "|"
    floats = [results.get("llama", "float", "live", *mode) for mode in modes]
    yield f"| float | {' | '.join(_cell(value, '{:.1f}') for value in floats)} |"
    for tool in FOR_LLAMA[1:]:
        figures = [results.get("llama", tool, "live", *mode) for mode in modes]
        cells = [_cell(ours / base, "{:.2f}") for ours, base in zip(figures, floats, strict=True)]
        yield f"| {tool} | {' | '.join(cells)} |"


def chart(results, path):
    import matplotlib.pyplot as plt

    plt.rcParams["svg.fonttype"] = "none"
    tools = ["float", "folded", *OURS, *PEERS]
    names = [f"qatsync, {tool}" if tool in OURS else tool for tool in tools]
    colours = ["#888888", "#bbbbbb", *["#3b7dd8"] * len(OURS), *["#e08a1e"] * len(PEERS)]
    figure, axes = plt.subplots(1, len(MODELS), figsize=(11, 2.6), sharey=True, layout="tight")
    for model, axis in zip(MODELS, axes, strict=True):
        steps = [results.best(model, tool) for tool in tools]
        bars = axis.barh(names, [step if step < math.inf else 0 for step in steps], color=colours)
        axis.bar_label(bars, [_cell(step, " {:.1f}") for step in steps])
        axis.set(title=model, xticks=[], xmargin=0.3)
        axis.spines[["top", "right", "bottom"]].set_visible(False)
    axes[0].invert_yaxis()
    figure.supxlabel(
        "Milliseconds for a step, in the best mode measured. Only float has live batch norm."
    )
    figure.savefig(path, metadata={"Date": None})


if __name__ == "__main__":
    found = Results(sys.argv[1])
    print(*ratios(found), "", *times(found), "", *llama(found), sep="\n")
    if len(sys.argv) > 2:
        chart(found, sys.argv[2])
