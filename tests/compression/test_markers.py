"""A client's safety check treats instructions inside a tool result as prompt injection."""

import re

from tests.compression.formatters.samples import SAMPLES
from tests.support.ai_samples import generate_log
from tests.support.chat import Chat, make_policy, make_source_lines

INSTRUCTION_WORDS = re.compile(
    r"(?i)\b(?:you|your|must|should|please|always|never|do not|don't|important|squeezr_expand)\b"
)


def test_markers_are_short_and_contain_no_instructions():
    search_results = "\n".join(f"src/m{n % 40}.py:{n}:    total = add(total, {n})" for n in range(2000))
    outputs = [(sample.command, sample.text) for sample in SAMPLES]
    outputs += [
        ("grep -rn total", search_results),
        ("./job", generate_log(line_count=2000)[0]),
        ("./wait", "still waiting\n" * 200),
    ]
    outputs += [("cat a.py", "\n".join(make_source_lines(60)))]
    markers = set()
    for command, output in outputs:
        chat = Chat()
        chat.policy = make_policy(threshold=0)
        compressed = chat.run_command(command, output) + chat.run_command(f"cd . && {command}", output)
        compressed = re.sub("“[^”]*”", "“”", compressed)  # a quotation is the tool's text
        markers.update(re.findall(r"\[squeezr: (.*); id \d+\]", compressed))
    assert len(markers) > 50
    assert [
        description for description in markers if len(description) > 300 or INSTRUCTION_WORDS.search(description)
    ] == []
