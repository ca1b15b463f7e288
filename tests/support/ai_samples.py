"""Synthetic logs and prose for AI compression."""

import random

_SUBJECTS = ["scheduler", "importer", "mailer", "indexer", "uploader", "janitor", "resolver", "auditor"]
_VERBS = ["checked", "refreshed", "queued", "compacted", "renewed", "scanned", "rotated", "warmed", "merged"]
_OBJECTS = ["invoices", "thumbnails", "sessions", "receipts", "leases", "mailboxes", "snapshots", "coupons", "labels"]
_ADVERBIALS = ["as planned", "without delay", "on the first try", "in the usual order", "ahead of time", "in one pass"]
_NOTABLE_LINES = [
    "the replica is lagging, so reads go to the primary from now on",
    "the disk is nearly full, and old exports will be deleted tonight",
    "the licence expires tomorrow and nobody has renewed it",
    "half of the customers were skipped because their region is unknown",
]
FAILURE = "ERROR could not open /var/spool/shop/outbox.dat"

PARAGRAPHS = [
    "The nightly export now writes to /srv/exports/daily instead of the shared volume. This was talked over at some "
    "length, and in the end everybody agreed that the shared volume had simply become too crowded to be of much use, "
    "particularly toward the end of a month, when the finance people tend to run their own reports as well.",
    "Uploads are retried for 45 seconds before the client gives up. It is worth saying that most uploads succeed at "
    "once, and that the retries matter only to people on unreliable connections, who have been asking for something "
    "of the sort for a long while and who were, on the whole, very patient about having to wait for it.",
    "Search ignores accents in customer names from this release on. As many readers will remember, looking for a name "
    "used to need the exact spelling, which was a constant source of mild irritation at the support desk, where the "
    "staff often had to guess at several spellings while a caller stayed on the telephone.",
    "A refund that exceeds the original payment is refused with E4012 and is never queued. Earlier versions accepted "
    "such refunds quietly and left the bank to turn them down some days later, which was confusing for everyone "
    "concerned and, generally speaking, made the monthly reconciliation much more tedious than it needed to be.",
    "Calendar reminders follow the time zone of the attendee rather than that of the organiser. The older behaviour "
    "was not exactly wrong, but it surprised travellers again and again, and after reading through a good deal of "
    "feedback we came round to the view that the attendee's own clock is what people naturally expect.",
    "The migration guide has moved to https://docs.example.com/upgrade and is kept current there. Copies that were "
    "saved from the wiki are out of date in small ways, and although they will probably do no real harm, it seems "
    "wiser for anybody who is planning an upgrade to start afresh from the maintained page.",
    "Thumbnails are produced in the background, so a gallery opens before they are ready. Visitors see a grey square "
    "for a moment, which in our experience hardly anybody notices, and which is certainly a good deal better than "
    "staring at an empty window while every last picture in a large album is being resized.",
    "Idle sessions end after 30 minutes, and unsaved drafts are kept. There was a fair amount of debate about the "
    "right length of time, with reasonable arguments on either side, but the security review favoured a shorter "
    "period and nobody could think of a common task that would really suffer from it.",
]


def generate_log(seed=0, line_count=60, *, has_failure=False):
    """Return a service log that is too varied for the rules to collapse, and its one notable line."""
    rng = random.Random(seed)
    lines = [
        f"the {rng.choice(_SUBJECTS)} {rng.choice(_VERBS)} the {rng.choice(_OBJECTS)} {rng.choice(_ADVERBIALS)}"
        for _ in range(line_count)
    ]
    notable_line = rng.choice(_NOTABLE_LINES)
    lines[rng.randrange(5, line_count - 5)] = notable_line
    if has_failure:
        lines.insert(line_count // 2, FAILURE)
    return "\n".join(lines), notable_line


def generate_prose(seed=None, paragraph_count=5):
    return "\n\n".join(
        PARAGRAPHS[:paragraph_count] if seed is None else random.Random(seed).sample(PARAGRAPHS, paragraph_count)
    )


def summarize_prose(text):
    """Return a valid summary of `generate_prose` output: the first sentence of each paragraph."""
    return " ".join(paragraph.partition(". ")[0] + "." for paragraph in text.split("\n\n"))
