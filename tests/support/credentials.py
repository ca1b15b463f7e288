"""Builds dummy credentials at run time, so that the repository contains no literal key."""

import random
import string
from typing import NamedTuple

ALPHANUMERIC = string.ascii_letters + string.digits
BASE64 = ALPHANUMERIC + "+/"
HEX = "0123456789abcdef"

# Each entry is (template, alphabet of the secret, length of the secret).
_FORMATS = {
    "anthropic": ("sk-ant-api03-{}AA", ALPHANUMERIC + "_-", 93),
    "openai": ("sk-proj-{}", ALPHANUMERIC + "_-", 120),
    "hugging face": ("hf_{}", string.ascii_letters, 34),
    "github": ("ghp_{}", ALPHANUMERIC, 36),
    "github fine-grained": ("github_pat_{}", ALPHANUMERIC, 82),
    "gitlab": ("glpat-{}", ALPHANUMERIC, 20),
    "npm": ("npm_{}", ALPHANUMERIC, 36),
    "pypi": ("pypi-AgEI{}", ALPHANUMERIC + "_-", 90),
    "slack": ("xoxb-1234509876-6789054321-{}", ALPHANUMERIC, 24),
    "slack webhook": ("https://hooks.slack.com/services/T01AB2CD3/B04EF5GH6/{}", ALPHANUMERIC, 24),
    "stripe": ("sk_live_{}", ALPHANUMERIC, 24),
    "sendgrid": ("SG.{0}.{0}", ALPHANUMERIC, 22),
    "digitalocean": ("dop_v1_{}", HEX, 64),
    "vault": ("hvs.{}", ALPHANUMERIC, 90),
    "databricks": ("dapi{}", HEX, 32),
    "telegram": ("1234509876:A{}", ALPHANUMERIC, 34),
    "aws key id": ("AKIA{}", string.ascii_uppercase + "234567", 16),
    "aws secret": ("aws_secret_access_key = {}", BASE64, 40),
    "google": ("AIza{}", ALPHANUMERIC + "_-", 35),
    "entra": ("abc8Q~{}", ALPHANUMERIC, 34),
    "azure storage": ("AccountName=shop;AccountKey={}==;", BASE64, 86),
    "signed url": ("https://files.example/a?sv=2026&sig={}", ALPHANUMERIC, 44),
    "jwt": ("eyJhbGciOiJIUzI1NiJ9.eyJzdWIiOiIxIn0.{}", ALPHANUMERIC + "_-", 43),
    "private key": ("-----BEGIN RSA PRIVATE KEY-----\n{}\n-----END RSA PRIVATE KEY-----", BASE64, 64),
    "database url": ("postgres://shop:{}@db.example/shop", ALPHANUMERIC, 14),
    "redis url": ("redis://:{}@cache.example", ALPHANUMERIC, 20),
    "curl user": ("curl -s -u admin:{} https://shop.example", ALPHANUMERIC, 14),
    "bearer header": ("Authorization: Bearer {}", ALPHANUMERIC, 32),
    "basic header": ("Authorization: Basic {}", BASE64, 28),
    "cookie": ("Set-Cookie: session={}; Secure", HEX, 32),
    "docker login": ('{{"auth": "{}"}}', BASE64, 32),
    "json secret": ('{{"client_secret": "{}"}}', HEX, 40),
    "api key": ("DATADOG_API_KEY={}", HEX, 32),
    "password": ("DB_PASSWORD={}!7", ALPHANUMERIC, 10),
}


class Credential(NamedTuple):
    kind: str
    text: str
    """The credential as a tool prints it."""
    secret: str
    """The part of `text` that must never be stored."""


def build_credentials(seed=0):
    generator = random.Random(seed)
    credentials = []
    for kind, (template, alphabet, length) in _FORMATS.items():
        secret = "".join(generator.choices(alphabet, k=length))
        credentials.append(Credential(kind, template.format(secret), secret))
    return credentials
