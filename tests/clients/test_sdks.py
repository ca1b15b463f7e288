"""The official SDKs and a real Ollama."""

import json
import sys

import httpx2
import pytest

from squeezr_addons.accounting.usage_store import UsageStatistics
from squeezr_addons.store.store import Store
from tests.addons.test_other_apis import build_reread_conversation
from tests.clients import task
from tests.protocols.test_apis import FILE_TEXT, FIRST_MESSAGES, build_tool_exchange, make_cat_call_and_output
from tests.support import model as anthropic
from tests.support.dialects import DIALECTS
from tests.support.model import Model, make_text_block
from tests.support.ollama import MODEL, run_ollama
from tests.support.provider import Provider
from tests.support.proxy import Proxy, build_clean_environment, wait_until
from tests.support.upstream import Upstream

pytestmark = pytest.mark.real_client

# Each SDK finds the proxy through the variables of the launch. Only the second request of each API is streamed.
PROGRAM = """
import json, pathlib, anthropic, openai
from google import genai

requests = json.loads(pathlib.Path("requests.json").read_text())
claude, gpt, gemini, texts = anthropic.Anthropic(), openai.OpenAI(), genai.Client(), []

first, second = ({"model": "claude-sonnet-4-6", "max_tokens": 9, "messages": m} for m in requests["anthropic"])
texts.append(claude.messages.create(**first).content[0].text)
with claude.messages.stream(**second) as stream:
    texts.append("".join(stream.text_stream))

first, second = requests["chat"]
texts.append(gpt.chat.completions.create(**first).choices[0].message.content)
chunks = gpt.chat.completions.create(**second, stream=True)
texts.append("".join(choice.delta.content or "" for chunk in chunks for choice in chunk.choices))

first, second = requests["responses"]
texts.append(gpt.responses.create(**first).output_text)
texts.append("".join(getattr(event, "delta", "") for event in gpt.responses.create(**second, stream=True)))

first, second = ({"model": "gemini-3.1-pro", "contents": body["contents"]} for body in requests["gemini"])
texts.append(gemini.models.generate_content(**first).text)
texts.append("".join(chunk.text for chunk in gemini.models.generate_content_stream(**second)))
print(*texts, sep="\\n")
"""


def test_generic_launch_compresses_official_sdk_requests(home, project_directory, offline_variables):
    model = Model(lambda _: [make_text_block(task.FINAL_RESPONSE)], thinking=False)
    provider = Provider(lambda *_: [make_text_block(task.FINAL_RESPONSE)])
    names = ("chat", "responses", "gemini")
    requests = {name: list(map(DIALECTS[name].build_request, build_reread_conversation())) for name in names}
    (project_directory / "requests.json").write_text(json.dumps(requests | {"anthropic": build_reread_conversation()}))
    with Upstream(model.handle_request) as anthropic_upstream, Upstream(provider.handle_request) as other_upstream:
        variables = dict.fromkeys(("ANTHROPIC_API_KEY", "OPENAI_API_KEY", "GEMINI_API_KEY"), "dummy")
        variables |= {"ANTHROPIC_BASE_URL": anthropic_upstream.url, "OPENAI_BASE_URL": f"{other_upstream.url}/v1"}
        environment = build_clean_environment(
            home, SQUEEZR_GEMINI_UPSTREAM=other_upstream.url, **variables, **offline_variables
        )
        result = task.run_client([sys.executable, "-c", PROGRAM], project_directory, environment)
    assert result.stdout.splitlines() == [task.FINAL_RESPONSE] * 8
    results_by_api = [
        DIALECTS[name].get_results(request) for name, request in zip(names, provider.requests[1::2], strict=True)
    ]
    for first, second in [anthropic.get_result_texts(model.requests[-1]), *results_by_api]:
        assert first == FILE_TEXT
        assert second.startswith("[squeezr: ")


def test_real_ollama_receives_fewer_prompt_tokens(home):
    def fetch_prompt_tokens(base_url, name, messages):
        dialect = DIALECTS[name]
        request = dialect.build_request(messages) | {"model": MODEL, "max_tokens": 2, "options": {"num_predict": 2}}
        headers = {"authorization": "Bearer ollama"} if name == "chat" else {}
        response = httpx2.post(base_url + dialect.path, json=request, headers=headers, trust_env=False, timeout=300)
        last_chunk = json.loads(response.raise_for_status().text.splitlines()[-1])
        return last_chunk["usage"]["prompt_tokens"] if name == "chat" else last_chunk["prompt_eval_count"]

    short_file = "\n".join(FILE_TEXT.splitlines()[:8])
    first = FIRST_MESSAGES + build_tool_exchange((make_cat_call_and_output("a")[0], short_file))
    second = first + build_tool_exchange((make_cat_call_and_output("b")[0], short_file))
    with run_ollama() as url, Proxy(home, SQUEEZR_LOCAL_UPSTREAM=url) as proxy:
        assert proxy.http.get("/api/tags").json()["models"][0]["name"].startswith(MODEL)
        counts = [
            fetch_prompt_tokens(proxy.url, name, messages)
            for name in ("ollama", "chat")
            for messages in (first, second)
        ]
        direct_count = fetch_prompt_tokens(url, "ollama", second)
        wait_until(lambda: len(UsageStatistics(Store(home)).list_recent_records()) == 4)
        records = UsageStatistics(Store(home)).list_recent_records()
    assert counts[0] < counts[1] < direct_count - 100
    assert counts[3] < direct_count - 100
    assert [record.usage.prompt_tokens for record in reversed(records)] == counts
