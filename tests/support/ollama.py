"""A real Ollama on loopback, with one small model."""

import contextlib
import os
import subprocess
import sys

import httpx2

from tests.support.proxy import find_free_port, wait_until
from tests.support.tools import ensure_installed, install_embeddings_extra, install_from_conda

MODEL = "smol"
_WEIGHTS = "HuggingFaceTB/SmolLM2-135M-Instruct"
# ChatML. The template has to mention tools, or Ollama refuses requests that have any.
_MODELFILE = '''FROM {weights}
TEMPLATE """{{{{ if .Tools }}}}Tools: {{{{ .Tools }}}}
{{{{ end }}}}{{{{ range .Messages }}}}<|im_start|>{{{{ .Role }}}}
{{{{ .Content }}}}<|im_end|>
{{{{ end }}}}<|im_start|>assistant
"""
PARAMETER stop <|im_end|>
'''


def get_ollama_executable():
    return install_from_conda("ollama=0.24.0=cpu*") / "ollama"


def _import_model(directory):
    directory = directory.resolve()  # Ollama refuses weights behind a symlink
    download_command = [sys.executable, "-m", "huggingface_hub.cli.hf", "download", _WEIGHTS]
    include_options = ["--include", "*.json", "--include", "model.safetensors", "--include", "merges.txt"]
    subprocess.run(
        [*download_command, "--local-dir", directory / "weights", *include_options],
        env=os.environ | {"PYTHONPATH": str(install_embeddings_extra())},  # the extra includes huggingface_hub
        check=True,
    )
    (directory / "Modelfile").write_text(_MODELFILE.format(weights=directory / "weights"))
    with _run_server(directory) as environment:
        subprocess.run(
            [get_ollama_executable(), "create", MODEL, "-f", directory / "Modelfile"], env=environment, check=True
        )


@contextlib.contextmanager
def _run_server(directory):
    url = f"http://127.0.0.1:{find_free_port()}"
    environment = {"PATH": os.environ["PATH"], "HOME": str(directory), "OLLAMA_HOST": url}
    environment |= {"OLLAMA_NO_CLOUD": "1", "OLLAMA_NOPRUNE": "1"}

    def is_ready():
        assert server.poll() is None, (directory / "ollama.log").read_text()
        with contextlib.suppress(httpx2.TransportError):
            return httpx2.get(f"{url}/api/version", trust_env=False).is_success

    with (directory / "ollama.log").open("wb") as log_file:
        server = subprocess.Popen([get_ollama_executable(), "serve"], env=environment, stdout=log_file, stderr=log_file)
    try:
        wait_until(is_ready)
        yield environment
    finally:
        server.terminate()
        server.wait()


@contextlib.contextmanager
def run_ollama():
    """Yield the URL of a running Ollama that has `MODEL`."""
    with _run_server(ensure_installed(f"ollama-{_WEIGHTS}", _import_model)) as environment:
        yield environment["OLLAMA_HOST"]
