import pytest

from squeezr_addons.config.loader import ConfigError, SettingsCache, load_settings, load_usable_settings
from squeezr_addons.config.schema import Settings


@pytest.fixture
def user_file(home):
    home.mkdir()
    return home / "squeezr.toml"


def test_environment_overrides_project_file_which_overrides_user_file(user_file, tmp_path):
    user_file.write_text("[compression]\nthreshold = 1\nkeep_recent = 1\nmode = 'soft'\n[cache]\nmax_entries = 5")
    (tmp_path / ".squeezr.toml").write_text("[compression]\nthreshold = 2\nkeep_recent = 2")
    subdirectory = tmp_path / "src"
    subdirectory.mkdir()
    compression = load_settings(
        user_file.parent, subdirectory, {"SQUEEZR_THRESHOLD": "3", "SQUEEZR_DISABLED": "1"}
    ).compression
    assert (compression.mode, compression.keep_recent, compression.threshold) == ("soft", 2, 3)
    assert compression.disabled


def test_project_file_sets_only_compression_keys(home, tmp_path, caplog):
    (tmp_path / ".squeezr.toml").write_text(
        "[upstreams]\nanthropic = 'http://127.0.0.1:1'\n[proxy]\nport = 1\n"
        "[local]\nupstream_url = 'http://127.0.0.1:1'\n"
        "[compression]\nai_compression = true\nbackend = 'haiku'\nedit_subscription_requests = true"
    )
    assert load_settings(home, tmp_path, {}) == Settings()
    assert "upstreams.anthropic is ignored" in caplog.text


def test_loader_accepts_bom_crlf_and_mixed_case(user_file):
    user_file.write_bytes(b"\xef\xbb\xbf# mine\r\n[Compression]\r\nMode = 'Lossless' # safe\r\n")
    assert load_settings(user_file.parent).compression.mode == "lossless"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[compression]\nthreshold = 'big'", "compression.threshold is 'big'; expected a whole number from 0"),
        ("[compression]\nmode = 'max'", "compression.mode is 'max'; expected one of "),
        ("[compression]\nskip_tools = 'Read'", "expected a list of strings"),
        ("[compression]\ntreshold = 1", "unknown key compression.treshold; did you mean compression.threshold?"),
        ("threshold = 1", "did you mean compression.threshold?"),
        ("[upstreams]\nanthropic = 'api.example.com'", "expected a URL"),
        ("[store]\nretention_days = 3", "expected a whole number from 30"),
        ("compression = 3", "expected a table"),
        ("[compression", "line 1"),
    ],
)
def test_config_error_names_file_and_key(user_file, text, message):
    user_file.write_text(text)
    with pytest.raises(ConfigError) as error:
        load_settings(user_file.parent)
    assert str(error.value).startswith(f"{user_file}: ")
    assert message in str(error.value)


def test_config_error_names_invalid_variable(home):
    with pytest.raises(ConfigError, match=r"SQUEEZR_PORT: proxy\.port is '99999'; expected a whole number from 1 to"):
        load_settings(home, None, {"SQUEEZR_PORT": "99999"})


def test_settings_cache_reloads_file_and_keeps_last_valid_values(user_file):
    settings_cache = SettingsCache(user_file.parent)
    user_file.write_text("[upstreams]\nanthropic = 'https://gateway.example'")
    assert settings_cache.get_settings().upstreams.anthropic == "https://gateway.example"
    user_file.write_text("[upstreams")
    assert settings_cache.get_settings().upstreams.anthropic == "https://gateway.example"
    assert settings_cache.get_settings().compression.disabled


def test_invalid_project_file_disables_rewrites_until_it_is_fixed(user_file, tmp_path):
    user_file.write_text("[upstreams]\nanthropic = 'https://gateway.example'")
    project_file = tmp_path / ".squeezr.toml"
    project_file.write_text("[compression]\ntreshold = 5")
    settings_cache = SettingsCache(user_file.parent)
    settings = settings_cache.get_settings(tmp_path, {"SQUEEZR_OPENAI_UPSTREAM": "https://other.example"})
    assert settings.compression.disabled
    assert settings.upstreams.anthropic == "https://gateway.example"
    assert settings.upstreams.openai == "https://other.example"
    assert settings.error.startswith(f"{project_file}: unknown key compression.treshold")
    assert settings_cache.list_errors() == [settings.error]
    project_file.write_text("[compression]\nthreshold = 5")
    assert settings_cache.list_errors() == []
    assert not settings_cache.get_settings(tmp_path).compression.disabled


def test_invalid_user_file_at_startup_keeps_its_upstreams(user_file):
    user_file.write_text("[compression]\ntreshold = 5\n[upstreams]\nanthropic = 'https://gateway.example'")
    for settings in (SettingsCache(user_file.parent).get_settings(), load_usable_settings(user_file.parent)):
        assert settings.compression.disabled
        assert settings.upstreams.anthropic == "https://gateway.example"


@pytest.mark.parametrize("text", ["[upstreams]\nantropic = 'https://a.example'", "[upstream]\na = 1", "[upstreams"])
def test_startup_fails_if_the_upstreams_are_unknown(user_file, text):
    user_file.write_text(text)
    with pytest.raises(ConfigError, match=r"squeezr\.toml"):
        SettingsCache(user_file.parent)
