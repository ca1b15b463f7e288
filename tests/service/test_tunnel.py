import re
import subprocess

import httpx2

from tests.support.proxy import CLAUDE_HEADERS, SQUEEZR

FAKE_CLOUDFLARED = """#!/bin/sh
echo "$4" > "$0.url"
echo "$5 $(cat "$6") $TUNNEL_NAME" > "$0.config"
echo "INF asking https://api.trycloudflare.com" >&2
echo "INF |  https://some-words.trycloudflare.com  |" >&2
exec sleep 300
"""
REQUEST_BODY = {"model": "claude-sonnet-4-5", "messages": [{"role": "user", "content": "Hello"}]}


def test_tunnel_forwards_only_model_paths_with_secret(proxy, upstream, tmp_path):
    program = tmp_path / "cloudflared"
    program.write_text(FAKE_CLOUDFLARED)
    program.chmod(0o755)
    environment = proxy.environment | {"PATH": f"{tmp_path}:/usr/bin:/bin", "TUNNEL_NAME": "personal"}
    with subprocess.Popen([SQUEEZR, "tunnel"], env=environment, stdout=subprocess.PIPE, text=True) as tunnel:
        try:
            output = tunnel.stdout.readline() + tunnel.stdout.readline()
            secret = re.search(r"https://some-words\.trycloudflare\.com/(\w{48})/v1\n", output)[1]
            headers = CLAUDE_HEADERS | {"host": "some-words.trycloudflare.com", "cf-ray": "1"}
            tunnel_client = httpx2.Client(
                base_url=program.with_suffix(".url").read_text().strip(), trust_env=False, verify=False
            )
            assert (
                tunnel_client.post(f"/{secret}/v1/messages", json=REQUEST_BODY, headers=headers).json()["role"]
                == "assistant"
            )
            assert "cf-ray" not in upstream.requests[0].headers
            blocked_paths = ("/squeezr/health", "/v1/models/%2e%2e/%2e%2e/squeezr/health", "/v1/files", "")
            for path in (
                "/v1/models",
                "/wrong/v1/models",
                "/squeezr/health",
                *(f"/{secret}{suffix}" for suffix in blocked_paths),
            ):
                assert tunnel_client.get(path, headers=headers).status_code == 404
            assert len(upstream.requests) == 1
        finally:
            tunnel.terminate()
    assert tunnel.returncode == 0
    assert program.with_suffix(".config").read_text().strip() == "--config no-autoupdate: true"
