"""Run ids, cache keys, tensor names, sampled indices and scores equal those in tests/fixtures/pins.json.

A failure means that stored results or caches no longer match the code. If that is deliberate, see tests/pins.py.
"""

import pytest
from pins import compute_method_pins, compute_shared_pins, load_pins
from stored_files import TRAINING_TOLERANCE, assert_scores_close, install_caches

from cilbench.methods.registry import METHODS


def test_run_ids_cache_keys_and_sampled_indices_match_pins(stored_images):
    install_caches()
    assert compute_shared_pins(stored_images) == load_pins()["shared"]


@pytest.mark.parametrize("method", METHODS)
def test_method_matches_pins(method, stored_images):
    install_caches()
    assert method in load_pins(), f"run: python tests/pins.py {method}"
    expected = load_pins()[method]
    actual = compute_method_pins(method, expected["settings"], stored_images)
    assert actual["version"] == expected["version"], f"run: python tests/pins.py {method}"
    assert_scores_close(actual.pop("scores"), expected.pop("scores"), TRAINING_TOLERANCE)
    assert actual == expected
