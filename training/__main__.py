"""Trains Zest from directories of transcripts, and validates it by leaving out one repository at a time."""

import argparse
import gzip
import json
from collections import Counter, defaultdict
from pathlib import Path

import msgspec
from sklearn.linear_model import LogisticRegression

from squeezr_addons.compression.lossy.excerpt import MIN_SAMPLING_LIMIT
from squeezr_addons.compression.zest import WEIGHTS_PATH, LinearModel
from squeezr_addons.conversation.compaction import retention, scoring
from squeezr_addons.errors import SqueezrError
from squeezr_addons.protocols.models import BlockKind
from squeezr_addons.replay.transcripts import find_transcripts, read_transcript
from training.lines import list_command_outputs
from training.retention import list_compaction_points

KEEP_TOKENS = 25_000
KEEP_RECENT = 3
WEIGHT_DIGITS = 4


def get_repository(path):
    """Return the repository that a recording names, or else the directory that the client keeps for the project."""
    if path.name.endswith(".json.gz"):
        return json.loads(gzip.decompress(path.read_bytes())).get("source", {}).get("repo") or str(path.parent)
    return str(path.parent)


def load_sessions(directories):
    """Return the blocks of each session, without thinking, by repository."""
    sessions = defaultdict(list)
    for source in find_transcripts(directories):
        try:
            recorded_sessions = read_transcript(source).list_sessions()
        except SqueezrError as error:
            print(f"skipped {source.path}: {error}")
            continue
        for session in recorded_sessions:
            blocks = [block for call in session.calls for block in (*call.new_blocks, *call.response)]
            sessions[get_repository(source.path)].append(
                [block for block in blocks if block.kind is not BlockKind.THINKING]
            )
    return sessions


def fit_model(feature_names, rows, labels):
    if len(set(labels)) < 2:
        raise SystemExit(f"the transcripts give {len(labels)} examples, and both needed and unneeded ones are required")
    regression = LogisticRegression(max_iter=2000).fit(rows, labels)
    weights = [round(float(weight), WEIGHT_DIGITS) for weight in regression.coef_[0]]
    intercept = round(float(regression.intercept_[0]), WEIGHT_DIGITS)
    return LinearModel(intercept, dict(zip(feature_names, weights, strict=True)))


def fit_retention(points):
    rows = [row for point in points for row in point.rows]
    return fit_model(scoring.CallFeatures._fields, rows, [label for point in points for label in point.list_labels()])


def train_retention(sessions):
    """Print each repository's misses under a model trained on the others, and return a model trained on all."""
    points = {name: [p for blocks in group for p in list_compaction_points(blocks)] for name, group in sessions.items()}
    points = {name: group for name, group in points.items() if group}
    print("Retention: repository, compaction points, misses and kept tokens with recent, then with Zest")
    for repository, held_out in points.items() if len(points) > 1 else ():
        model = fit_retention([point for name, group in points.items() if name != repository for point in group])
        totals = Counter()
        for point in held_out:
            probabilities = dict(zip(point.token_counts, model.predict_probabilities(point.rows), strict=True))
            choices = {
                "recent": retention.select_recent_calls(point.history, point.token_counts, KEEP_TOKENS, KEEP_RECENT),
                "zest": scoring.select_by_probability(probabilities, point.token_counts, KEEP_TOKENS, KEEP_RECENT),
            }
            for name, retained in choices.items():
                totals[f"{name} misses"] += len(point.list_fetches(retained))
                totals[f"{name} tokens"] += round(sum(point.token_counts[call] for call in retained))
        print(repository, len(held_out), *totals.values(), sep="\t")
    return fit_retention([point for group in points.values() for point in group])


def fit_lines(outputs):
    rows = [row for output in outputs for row in output.list_rows()]
    labels = [label for output in outputs for label in output.labels]
    return fit_model(outputs[0].features if outputs else (), rows, labels)


def train_lines(sessions):
    """Print each repository's kept lines under a model trained on the others, and return a model trained on all."""
    outputs = {name: [o for blocks in group for o in list_command_outputs(blocks)] for name, group in sessions.items()}
    outputs = {name: group for name, group in outputs.items() if group}
    print("Lines: repository, outputs, used lines, and those kept by head and tail, BM25, BM25 per token and Zest")
    overall_totals = {"all": Counter(), f"from {MIN_SAMPLING_LIMIT} characters": Counter()}
    all_totals, long_totals = overall_totals.values()
    for repository, held_out in outputs.items() if len(outputs) > 1 else ():
        model = fit_lines([output for name, group in outputs.items() if name != repository for output in group])
        totals = Counter()
        for output in held_out:
            counts = {"outputs": 1, "used lines": sum(output.labels), **output.count_kept_lines(model)}
            totals.update(counts)
            if len("\n".join(output.lines)) >= MIN_SAMPLING_LIMIT:
                long_totals.update(counts)
        all_totals.update(totals)
        print(repository, *totals.values(), sep="\t")
    for name, totals in overall_totals.items():
        print(name, *totals.values(), sep="\t")
    return fit_lines([output for group in outputs.values() for output in group])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directories", nargs="+", type=Path)
    parser.add_argument("--output", type=Path, default=WEIGHTS_PATH)
    arguments = parser.parse_args()
    sessions = load_sessions(arguments.directories)
    models = {"retention": train_retention(sessions), "lines": train_lines(sessions)}
    arguments.output.write_bytes(msgspec.json.format(msgspec.json.encode(models)) + b"\n")


if __name__ == "__main__":
    main()
