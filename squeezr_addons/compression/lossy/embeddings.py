"""Sentence embeddings on onnxruntime. Requires the `embeddings` extra."""

import os
from collections.abc import Sequence
from itertools import batched
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download, try_to_load_from_cache
from tokenizers import Padding, Tokenizer, Truncation

_WEIGHTS_FILE = "onnx/model_quantized.onnx"
_MAX_TOKENS = 128
_BATCH_SIZE = 16


class Embedder:
    """Embeds texts with `model`: a directory, a Hugging Face repository, or the name of an ONNX export by Xenova."""

    def __init__(self, model: str) -> None:
        onnxruntime.disable_telemetry_events()
        self._tokenizer = Tokenizer.from_file(_resolve_model_file(model, "tokenizer.json")).compile()
        options = onnxruntime.SessionOptions()
        # By default idle threads busy-wait, which starves other processes on a loaded machine.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        weights_path = _resolve_model_file(model, _WEIGHTS_FILE)
        self._session = onnxruntime.InferenceSession(weights_path, options, ["CPUExecutionProvider"])

    def compute_similarities(self, chunks: Sequence[str], query: str) -> list[float]:
        """Return the cosine similarity of each of `chunks` to `query`."""
        query_vector = self._embed_texts([query])[0]
        similarities: dict[str, float] = {}
        # Batches of similar length need little padding.
        sorted_chunks = sorted(set(chunks), key=lambda chunk: (len(chunk), chunk))
        for batch in batched(sorted_chunks, _BATCH_SIZE):
            products = self._embed_texts(batch) @ query_vector
            similarities.update(zip(batch, products.tolist(), strict=True))
        return [similarities[chunk] for chunk in chunks]

    def _embed_texts(self, texts: Sequence[str]) -> Any:
        """Return an array with one unit vector for each of `texts`."""
        valid_texts = [text.encode(errors="replace").decode() for text in texts]
        encodings = self._tokenizer.encode_batch(valid_texts, padding=Padding(), truncation=Truncation(_MAX_TOKENS))
        ids = np.array([encoding.ids for encoding in encodings], dtype=np.int64)
        mask = np.array([encoding.attention_mask for encoding in encodings], dtype=np.int64)
        tensors = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
        inputs = {node.name: tensors[node.name] for node in self._session.get_inputs()}
        hidden_states = self._session.run(None, inputs)[0]
        pooled = (hidden_states * mask[:, :, None]).sum(axis=1)
        return pooled / np.linalg.norm(pooled, axis=1, keepdims=True)


def _resolve_model_file(model: str, filename: str) -> str:
    """Return the local path of a file of `model`. The network is used only if the file is not cached."""
    directory = Path(model).expanduser()
    if os.path.isdir(directory):
        return str(directory / filename)
    repository = model if "/" in model else f"Xenova/{model}"
    cached_path = try_to_load_from_cache(repository, filename)
    if isinstance(cached_path, str):
        return cached_path
    return str(hf_hub_download(repository, filename, token=False))
