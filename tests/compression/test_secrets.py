import json

import pytest

from squeezr_addons.compression.secrets import MASK, has_credential, mask_credentials
from tests.support.credentials import build_credentials


@pytest.mark.parametrize("credential", build_credentials(), ids=lambda credential: credential.kind)
def test_credential_is_masked_in_plain_escaped_and_coloured_text(credential):
    plain_text = f"größe 12\n{credential.text}\nlast line"
    for text in (plain_text, json.dumps(plain_text), f"\x1b[32m{credential.text}\x1b[0m last line"):
        masked_text = mask_credentials(text)
        assert credential.secret not in masked_text
        assert MASK in masked_text
        assert "last line" in masked_text
        assert not has_credential(masked_text)


def test_private_key_without_an_end_line_is_masked():
    (credential,) = [credential for credential in build_credentials() if credential.kind == "private key"]
    text = credential.text.partition("-----END")[0] + "other output\n" * 3000
    assert credential.secret not in mask_credentials(text)


@pytest.mark.parametrize(
    "text",
    [
        "token = read_token_from_environment()",
        "client_secret = config.OAuth2ClientSecret",
        "password = request.form.password1",
        "password: ${DATABASE_PASSWORD_2}",
        "password = hashlib.sha256(value)",
        "postgres://user:password@localhost/shop",
        "https://user:${TOKEN}@git.example",
        "task-0123456789abcdefghij-runner",
        "npm_config_user_agent_string=1",
        "hf_hub_download_with_retries(repo)",
        'cache_key = "9f86d081884c7d659a2feaa0c55ad015"',
        "commit 9f86d081884c7d659a2feaa0c55ad015a3bf4f1b",
        "ssh_key: /home/deploy/.ssh/id_ed25519",
        "API_KEY=xxxxxxxxxxxxxxxxxxxxxxxx",
        'if line == "-----BEGIN PRIVATE KEY-----":',
    ],
)
def test_source_code_and_placeholders_are_not_credentials(text):
    assert not has_credential(text)
