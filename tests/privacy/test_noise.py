"""The numbers under the guarantee: the noise, the clipping and the draw of people."""

import numpy as np
import pytest
from scipy import stats

import fedexec
from fedexec.privacy.noise import FixedPoint, Sample, floored_gaussian

BY_CHANCE = 1e-8


@pytest.mark.parametrize("bits", [2, 31, 40])
def test_the_noise_is_the_floor_of_a_normal_draw(bits):
    edges = np.array([-np.inf, *np.arange(-16, 17) / 4, np.inf])
    counts = np.histogram(floored_gaussian(400_000, bits), edges * 2**bits)[0]
    assert stats.chisquare(counts, 400_000 * np.diff(stats.norm.cdf(edges))).pvalue > BY_CHANCE


def test_the_last_bits_of_the_noise_are_random_too():
    counts = np.bincount(floored_gaussian(50_000, 31) % 64, minlength=64)
    assert stats.chisquare(counts).pvalue > BY_CHANCE


@pytest.mark.parametrize("multiplier", [0.001, 0.7, 1000])
def test_the_noise_is_the_multiplier_times_the_clip_norm(multiplier):
    fixed = FixedPoint(fedexec.Privacy(3, multiplier))
    noised = fixed.noised(fixed.clipped(np.full(20_000, 0.01)))
    assert stats.kstest(noised, stats.norm(0.01, 3 * multiplier).cdf).pvalue > BY_CHANCE


@pytest.mark.parametrize("size", [1, 1 + 1e-15, 3, 1e160, 1e308])
@pytest.mark.parametrize("clip_norm", [1e-12, 1, 0.3, 1e12])
def test_no_result_is_longer_than_the_clip_norm_in_exact_arithmetic(size, clip_norm):
    fixed, direction = FixedPoint(fedexec.Privacy(clip_norm, 0)), np.array([0.6, -0.8, 1e-200])
    steps = fixed.clipped(direction * size)
    assert sum(step**2 for step in steps.tolist()) <= 2**62
    wanted = direction * min(size, clip_norm)
    np.testing.assert_allclose(fixed.noised(steps), wanted, atol=1e-6 * clip_norm)


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_a_result_that_is_not_finite_is_left_out(bad):
    assert FixedPoint(fedexec.Privacy(1, 1)).clipped(np.array([1.0, bad])) is None


def test_each_person_is_drawn_by_themselves_and_anew_for_each_call():
    people, sample = np.arange(100_000, dtype=np.uint64), Sample(0.1)
    drawn = sample.has(people)
    assert stats.binomtest(int(drawn.sum()), len(people), 0.1).pvalue > BY_CHANCE
    assert (sample.has(people[::-3]) == drawn[::-3]).all()
    twice = drawn & Sample(0.1).has(people)
    assert stats.binomtest(int(twice.sum()), len(people), 0.01).pvalue > BY_CHANCE
    assert Sample(1.0).has(people).all()


@pytest.mark.parametrize(
    "settings, named",
    [
        ((0, 1), "clip_norm"),
        ((np.inf, 1), "clip_norm"),
        ((True, 1), "clip_norm"),
        ((1, np.nan), "noise_multiplier"),
        ((1, 1e-300), "noise_multiplier"),
        ((1, "1"), "noise_multiplier"),
        ((1, 1, 0), "sampling_rate"),
        ((1, 1, 1.5), "sampling_rate"),
    ],
)
def test_a_wrong_setting_is_named(settings, named):
    with pytest.raises(fedexec.ArgumentError, match=f"{named} must be"):
        fedexec.Privacy(*settings)
