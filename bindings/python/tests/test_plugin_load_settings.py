"""The settings of the engines' loaders."""

import kvferry as kf
import pytest
from kvferry._plugins.load_settings import LoadSettings, read_load_settings


def test_none_is_needed():
    assert read_load_settings({}) == LoadSettings(1 << 30, "auto", "keep")


def test_every_setting_is_read_and_the_engines_own_pass():
    given = {"window": "1.5 gb", "device": "cpu", "page_cache": "bypass", "track": False}
    assert read_load_settings(given, engine_keys=["track"]) == LoadSettings(1_500_000_000, "cpu", "bypass")
    assert read_load_settings({"window": 2e9}).window_bytes == 2_000_000_000


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"window_bytes": 1 << 30}, "no setting 'window_bytes'; did you mean \"window\"?"),
        ({"num_threads": 8}, "the settings are window, device, page_cache"),
        ({"window": 512}, 'add a unit, as in "512GiB" or "512MiB"'),
        ({"window": "4KiB"}, 'at least "1MiB"'),
        ({"window": 0}, 'at least "1MiB"'),
        ({"window": True}, "write a size"),
        ({"window": "lots"}, "write a size"),
        ({"device": "cuda:1"}, 'write one of "auto", "cuda"'),
        ({"page_cache": False}, 'write one of "keep", "bypass", "release"'),
        (["window"], "is not a JSON object"),
    ],
)
def test_a_mistake_is_refused_with_its_remedy(given, message):
    with pytest.raises(kf.InvalidArgumentError, match=r"^--model-loader-extra-config: ") as refusal:
        read_load_settings(given)
    assert message in str(refusal.value)
