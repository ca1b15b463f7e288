import base64
import hashlib

import pytest

from squeezr_addons.compression.tokenizer import read_vocabulary

PUBLISHED_SHA256 = "446a9538cb6c348e3516120d7c08b09f57c36495e2acfffe59a5bf8b0cfb1a2d"


def test_vocabulary_equals_published_file():
    lines = [b"%b %d\n" % (base64.b64encode(token), rank) for rank, token in enumerate(read_vocabulary())]
    assert hashlib.sha256(b"".join(lines)).hexdigest() == PUBLISHED_SHA256


def test_corrupt_vocabulary_is_reported(tmp_path):
    path = tmp_path / "vocabulary"
    path.write_bytes(b"\x90")
    with pytest.raises(ValueError, match="is corrupt"):
        read_vocabulary(path)
