"""Measures how much query selection saves on large gateway results, and how often it keeps the answer.

    python -m benchmarks.gateway_relevance [held-out|development]

The results are generated, and the questions model-written. Each passage is asked for twice: in three of its own
words, and in other words. Embedding ranking installs its extra into .tools and downloads the model.
"""

import html
import importlib
import inspect
import json
import pkgutil
import random
import re
import statistics
import sys
import time
import tomllib
from collections import defaultdict
from pathlib import Path

from squeezr_addons.compression import text_scan
from squeezr_addons.compression.lossy.query_selection import Ranker
from squeezr_addons.compression.tool_calls import classify_call
from squeezr_addons.config.schema import GatewaySettings, Settings
from squeezr_addons.gateway.results import TieredCompressor
from squeezr_addons.store.store import Store
from tests.support.tools import install_embeddings_extra

QUERY_DIRECTORY = Path(__file__).with_name("gateway_questions")
SIZES = 12_000, 24_000
AREAS = ["search", "checkout", "calendar", "report", "upload", "account", "invoice", "comment", "map", "email"]
SYMPTOMS = [
    "is slow to open",
    "shows a blank page",
    "has a typo",
    "needs more tests",
    "flickers",
    "ignores the setting",
]
CONDITIONS = ["on phones", "after an update", "for new users", "in the old browser", "with long names", "on first load"]
EVENTS = [
    "GET /api/{area}/{n} answered 200 in {m} ms",
    "cache miss for {area} key {n}",
    "user {n} opened the {area} page",
    "job {n} of the {area} queue finished after {m} ms",
    "connection {n} to the {area} database was returned to the pool",
    "health check of the {area} server passed",
    "stored {m} {area} records in storage node {n}",
]


def make_issue(title, rng):
    user = {"login": f"user{rng.randrange(90)}", "id": rng.randrange(10**6), "company": None}
    number = rng.randrange(10**4)
    labels = rng.sample(["bug", "design", "mobile", "backend", "urgent"], 2)
    body = f"Seen {rng.choice(CONDITIONS)}. It may be tied to the {rng.choice(AREAS)} work from last month."
    url = f"https://tracker.example/issues/{number}"
    return {"number": number, "title": title, "body": body, "user": user, "labels": labels, "url": url, "closed": None}


def make_json_result(_passage, passages, size, rng):
    filler_titles = [
        f"The {rng.choice(AREAS)} view {rng.choice(SYMPTOMS)} {rng.choice(CONDITIONS)}" for _ in range(size // 125)
    ]
    issues = [make_issue(title, rng) for title in (*filler_titles, *passages)]
    return json.dumps({"total": len(issues), "items": rng.sample(issues, len(issues))}, indent=2)


def make_log_result(_passage, passages, size, rng):
    events = [
        rng.choice(EVENTS).format(area=rng.choice(AREAS), n=rng.randrange(10**5), m=rng.randrange(400))
        for _ in range(size // 28)
    ] + list(passages)
    rng.shuffle(events)
    return "\n".join(f"2027-01-02T10:{n // 60:02}:{n % 60:02}Z INFO [app] {event}" for n, event in enumerate(events))


def document_modules(name, names, size, rng, format_member):
    """Return the formatted members of whole modules, at least `size` tokens. One of the modules contains `name`."""
    own_module = name.rpartition(".")[0]
    modules = []
    other_modules = sorted({other.rpartition(".")[0] for other in names} - {own_module})
    for module_name in [own_module, *rng.sample(other_modules, len(other_modules))]:
        if text_scan.count_tokens("".join(map("".join, modules))) < size:
            members = inspect.getmembers(importlib.import_module(module_name), callable)
            modules.append([format_member(f"{module_name}.{key}", item) for key, item in members if key[0] != "_"])
    rng.shuffle(modules)
    return [member for module in modules for member in module]


def make_html_result(name, names, size, rng):
    menu = "".join(
        f'<li><a href="/{other}.html">{other}</a></li>' for other in sorted({n.split(".")[0] for n in names})
    )
    sections = "".join(document_modules(name, names, size, rng, format_html_section))
    return f"<!doctype html><html><head><title>Reference</title></head><body><ul>{menu}</ul>{sections}</body>"


def make_varied_result(name, names, size, rng):
    """Return JSON in which no record repeats another."""
    return "[" + ",\n".join(document_modules(name, names, size, rng, format_json_record)) + "]"


def format_json_record(name, item):
    return json.dumps({"name": name, "about": " ".join((inspect.getdoc(item) or "").split())}, indent=2)


def format_html_section(name, item):
    paragraphs = "".join(f"<p>{html.escape(part)}</p>" for part in (inspect.getdoc(item) or "").split("\n\n"))
    return f'<section class="member" id="{name}"><h3>{name}</h3>{paragraphs}</section>\n'


def iter_cases(split):
    """Yield the result kind, the query style, the result, the query, and the passage that answers it."""
    queries = tomllib.loads((QUERY_DIRECTORY / f"{split}.toml").read_text())
    for kind, make_result in (
        ("json", make_json_result),
        ("log", make_log_result),
        ("html", make_html_result),
        ("varied", make_varied_result),
    ):
        paraphrases = queries.get(kind, queries["html"])
        for key, paraphrase in paraphrases.items():
            rng = random.Random(key)
            text = make_result(key, paraphrases, rng.randrange(*SIZES), rng)
            assert text_scan.count_tokens(text) >= SIZES[0]
            passage = inspect.getdoc(pkgutil.resolve_name(key)).split("\n\n")[0] if key in queries["html"] else key
            words = re.findall(r"[A-Za-z]{4,}", passage)
            yield kind, "literal", text, " ".join(rng.sample(words, min(3, len(words)))), passage
            yield kind, "paraphrased", text, paraphrase, passage


def normalize_text(text):
    return " ".join(re.findall(r"\w+", text))


def measure_ranking(ranking, split):
    config = GatewaySettings(ranking=ranking)
    rows = defaultdict(list)
    ranker = Ranker(config)
    compute_id = Store(None).originals.compute_id
    if ranker.loader_thread:
        ranker.loader_thread.join()
    assert bool(ranker.embedder) == (ranking == "auto")
    for kind, style, text, query, passage in iter_cases(split):
        started_at = time.process_time()
        rewrite = TieredCompressor(
            config, Settings(), classify_call("lookup", {"query": query}), ranker, compute_id
        ).compress_text(text)
        row = (
            text_scan.count_tokens(text),
            text_scan.count_tokens(rewrite),
            normalize_text(passage) in normalize_text(rewrite),
            time.process_time() - started_at,
        )
        for group in (f"{kind}, {style}", f"~all {style}", "~~all"):
            rows[group].append(row)
    for group in sorted(rows):
        original_tokens, compressed_tokens, kept_flags, seconds = zip(*rows[group], strict=True)
        saving = 1 - sum(compressed_tokens) / sum(original_tokens)
        median_ms = statistics.median(seconds) * 1000
        print(
            f"  {group.strip('~'):18} {saving:6.1%} fewer tokens,"
            f" answer kept in {sum(kept_flags)}/{len(kept_flags)}, median {median_ms:.0f} ms of CPU"
        )


if __name__ == "__main__":
    selected_split = sys.argv[1] if sys.argv[1:] else "held-out"
    print(f"lexical, {selected_split}")
    measure_ranking("lexical", selected_split)
    sys.path.append(str(install_embeddings_extra()))
    print(f"with embeddings, {selected_split}")
    measure_ranking("auto", selected_split)
