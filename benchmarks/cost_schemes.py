"""What each scheme gains in detection and costs in quality: the table and the chart of docs/choosing.md.

python -m benchmarks.cost_schemes [--chart docs/schemes.svg]

The first run generates every answer, which takes about 8 minutes on one core. It can be stopped and resumed.
"""

import argparse
from statistics import fmean

from benchmarks.cost_corpus import replies, setup
from benchmarks.cost_prompts import PYTHON
from benchmarks.detect_corpus import LARGE, SMALL
from benchmarks.detect_prompts import CHAT
from dandyroll_engine.detect import Candidate, Detector, Sampling
from dandyroll_gateway.compare.metrics import PARAPHRASE, repetition, replaced, wording_kept
from dandyroll_gateway.compare.statistics import mean_of, share_of

TOKENS, ALPHA, SAMPLING = 100, 0.001, Sampling(temperature=0.7)
PROMPTS = CHAT[:48] + PYTHON[-48:]
WIDTHS = (4, 2)
SCHEMES = {
    "gumbel": {"scheme": "gumbel"},
    "dual_key_gumbel": {"scheme": "dual_key_gumbel"},
    "synthid": {"scheme": "synthid"},
    **{f"greenlist, delta {delta:g}": {"scheme": "greenlist", "delta": delta} for delta in (0.5, 1, 2, 4)},
    "greenlist, hard": {"scheme": "greenlist", "hard": True},
}
UNMARKED, GREEDY = setup("unmarked", SAMPLING), setup("greedy", Sampling(temperature=0))
SETUPS = {
    (scheme, width): setup(f"{scheme}, width {width}", SAMPLING, fields | {"context_width": width})
    for scheme, fields in SCHEMES.items()
    for width in WIDTHS
}


def answers_under(setups):
    rows = iter(replies("schemes", SMALL, [(each, prompt) for each in setups for prompt in PROMPTS], max_tokens=TOKENS))
    return {each.name: [next(rows) for _ in PROMPTS] for each in setups}


def paraphrases(answers):
    jobs = [(GREEDY, PARAPHRASE.format(answer["text"])) for answer in answers]
    return [row["text"] for row in replies("paraphrases", LARGE, jobs, max_tokens=TOKENS + 30)]


def found(each, answers, texts):
    detectors = (Detector([Candidate(each.policy.watermark, row["secret"], SMALL)], alpha=ALPHA) for row in answers)
    return [detector.detect(text).verdict == "watermarked" for detector, text in zip(detectors, texts, strict=True)]


def change(measure, answers, unmarked):
    return mean_of([measure(after) - measure(before) for after, before in zip(answers, unmarked, strict=True)])


def percent(estimate, sign=""):
    return f"{estimate.mean:{sign}z.0%} ({100 * estimate.low:{sign}z.0f} to {100 * estimate.high:{sign}z.0f})"


def draw(points, path):
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 4.6), layout="constrained")
    axes = figure.subplots()
    for family, colour in zip(("gumbel", "dual_key_gumbel", "synthid", "greenlist"), "0143", strict=True):
        for width, face, line in zip(WIDTHS, (f"C{colour}", "white"), ("-", ":"), strict=True):
            schemes = [scheme for scheme in SCHEMES if scheme.partition(",")[0] == family]
            costs, shares = zip(*(points[scheme, width] for scheme in schemes), strict=True)
            x, y = [-cost.mean for cost in costs], [100 * share.mean for share in shares]
            axes.plot(x, y, "o" + line, color=f"C{colour}", markerfacecolor=face, label=f"{family}, width {width}")
            for cost, share, scheme in zip(costs, shares, schemes, strict=True):
                faint = {"color": f"C{colour}", "alpha": 0.3, "linewidth": 1}
                axes.hlines(100 * share.mean, -cost.high, -cost.low, **faint)
                axes.vlines(-cost.mean, 100 * share.low, 100 * share.high, **faint)
                if width == WIDTHS[0] and (strength := scheme.partition(", ")[2]):
                    axes.annotate(strength, (-cost.mean, 100 * share.mean), (7, -13), textcoords="offset points")
    axes.axvline(0, color="grey", linewidth=0.8)
    axes.set_xscale("symlog", linthresh=0.5, linscale=1.5)
    axes.set_xticks(ticks := (-0.1, 0, 0.1, 0.2, 0.3, 0.5, 1, 2, 4), [f"{tick:g}" for tick in ticks])
    axes.set(ylim=(-6, 104), xlabel="Cost: log-probability lost, in nats a token (logarithmic past 0.5)")
    axes.set(ylabel=f"Found from {TOKENS} tokens of text, %", title="Up is easier to detect; right is less likely text")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="lower right", frameon=False, fontsize="small")
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "dandyroll"}):
        figure.savefig(path, metadata={"Date": None} if path.endswith(".svg") else None)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chart")
    chart = parser.parse_args().chart
    answers, points, half = answers_under([UNMARKED, *SETUPS.values()]), {}, len(PROMPTS) // 2
    unmarked = answers[UNMARKED.name]
    print("| Scheme | Width | Found | Chat | Code | A tenth of words replaced | Log-probability a token | Repetition |")
    print("|---|--:|--:|--:|--:|--:|--:|--:|")
    for (scheme, width), each in SETUPS.items():
        own = answers[each.name]
        plain, edited = (found(each, own, [edit(row["text"]) for row in own]) for edit in (str, replaced))
        cost = change(lambda row: fmean(row["logprobs"]), own, unmarked)
        repeats = change(lambda row: repetition(row["token_ids"]), own, unmarked)
        points[scheme, width] = cost, share_of(plain)
        print(
            f"| {scheme} | {width} | {percent(share_of(plain))} | {fmean(plain[:half]):.0%} | {fmean(plain[half:]):.0%}"
            f" | {fmean(edited):.0%} | {cost.mean:+z.2f} ({cost.low:+z.2f} to {cost.high:+z.2f})"
            f" | {percent(repeats, '+')} |"
        )
    nats = -fmean(fmean(row["logprobs"]) for row in unmarked)
    print(f"\nUnmarked answers have {nats:.2f} nats a token.\n")

    if chart:
        draw(points, chart)
    print_paraphrase(each := SETUPS["gumbel", 4], answers[each.name][:32])


def print_paraphrase(each, answers):
    texts, rewritten = [row["text"] for row in answers], paraphrases(answers)
    kept, after = list(map(wording_kept, texts, rewritten)), found(each, answers, rewritten)
    thorough = [still for still, share in zip(after, kept, strict=True) if share < 0.5]
    print(
        f"Of {len(answers)} chat answers under {each.name}, {sum(found(each, answers, texts))} are found, and "
        f"{sum(after)} after a paraphrase that keeps {fmean(kept):.0%} of the wording. "
        f"Of the {len(thorough)} that keep under half, {sum(thorough)} are found."
    )


if __name__ == "__main__":
    main()
