"""The threshold codec, and how the threshold moves."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from airflow_torch import ParameterSharing
from airflow_torch.settings.strategies import as_strategy
from airflow_torch.training.strategies import codec
from airflow_torch.training.strategies.threshold import Threshold


@st.composite
def residuals(draw):
    """Eighths, so that the arithmetic is exact. Any share of them is zero."""
    size = draw(st.integers(1, 300))
    values = draw(st.dictionaries(st.integers(0, size - 1), st.integers(-40, 40)))
    residual = torch.zeros(size, dtype=draw(st.sampled_from([torch.float32, torch.float64])))
    for index, eighths in values.items():
        residual[index] = eighths / 8
    return residual


@given(residuals(), st.sampled_from([0.125, 0.5, 3.0]), st.integers(0, 3))
def test_a_message_plus_the_residual_is_what_there_was(residual, threshold, misalignment):
    before, sent = residual.clone(), torch.zeros_like(residual)
    signs = codec.quantize(residual, threshold)
    count = int(signs.count_nonzero())
    message = codec.encode(signs, count)
    received = torch.cat([message.new_zeros(misalignment), message])[misalignment:]

    codec.add_decoded(sent, received, threshold)

    assert torch.equal(sent, before.sign() * threshold * (before.abs() >= threshold))
    assert torch.equal(sent + residual, before)
    assert len(message) == min(4 * count, (len(before) + 3) // 4)


def thresholds(density, steps, **settings):
    """The threshold of each step. `density` gives the share that a threshold sends."""
    settings = as_strategy(ParameterSharing(**settings))
    threshold, used = Threshold(settings, settings["update_threshold"]), []
    for step in range(1, steps + 1):
        used.append(threshold.at(step))
        threshold.observe(step, density(used[-1]))
    return used


def test_by_default_it_falls_every_50_quiet_steps():
    assert thresholds(lambda _: 0, 101) == pytest.approx([1e-3] * 50 + [0.99e-3] * 50 + [0.98e-3])


@pytest.mark.parametrize(("density", "falls"), [(0.0004, True), (0.0006, False)])
def test_the_trigger_is_a_percent(density, falls):
    assert (thresholds(lambda _: density, 51)[-1] < 1e-3) == falls
    assert thresholds(lambda _: density, 51, step_trigger=0.07)[-1] < 1e-3


def test_it_falls_by_its_step_after_its_delay_down_to_its_floor():
    settings = {"update_threshold": 1, "threshold_step": 0.25, "step_delay": 2, "min_threshold": 0.4}
    assert thresholds(lambda _: 0, 9, **settings) == [1, 1, 0.75, 0.75, 0.5, 0.5, 0.4, 0.4, 0.4]


def test_a_shake_sends_at_a_third():
    assert thresholds(lambda _: 1, 6, update_threshold=3, shake_frequency=3) == [3, 3, 1, 3, 3, 1]


@pytest.mark.parametrize("first", [1e-5, 1.0])
def test_a_target_density_is_reached_from_either_side(first):
    last = thresholds(lambda t: min(1, 1e-4 / t), 400, update_threshold=first, target_density=0.01)[-1]
    assert 1e-4 / last == pytest.approx(0.01, rel=0.01)
