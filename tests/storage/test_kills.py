"""A run that is killed anywhere, and resumed, is the run that was left alone."""

import kills
import pytest

pytestmark = pytest.mark.faults


@pytest.mark.parametrize("scenario", kills.SCENARIOS)
def test_sigkill_changes_nothing(scenario, model_dir, tmp_path):
    assert kills.check(scenario, model_dir(), tmp_path, kills=2)["kills"] == 2
