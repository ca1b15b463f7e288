import pytest

from tests.support.chat import make_policy


@pytest.fixture
def set_aggressive_mode(chat):
    """Sample from 4,500 characters. The `normal` mode applies the same rules from 12,000."""
    chat.policy = make_policy(mode="aggressive", threshold=3000)
