"""A run that is killed anywhere, and resumed, is the run that was left alone."""

import kills
import pytest
import tiny

pytestmark = pytest.mark.faults
KEPT = kills.SCENARIOS.keys() - {"dpo"}  # It is saved and resumed as SFT is.


@pytest.mark.parametrize("scenario", tiny.extended_but(kills.SCENARIOS, KEPT))
def test_sigkill_changes_nothing(scenario, model_dir, tmp_path):
    assert kills.check(scenario, model_dir(), tmp_path, kills=2)["kills"] == 2
