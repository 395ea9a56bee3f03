"""What the plots say, and that it can be read."""

import itertools
import re

import numpy as np
import pytest
from matplotlib import pyplot
from matplotlib.text import Text

from tests.stats.study import TRIAL


@pytest.fixture(autouse=True)
def closing_figures():
    yield
    pyplot.close("all")


def assert_legible(figure):
    """No text beside the axes is cut off, or lies on another."""
    figure.draw_without_rendering()
    texts = [text for axes in figure.axes for text in (*axes.texts, axes.xaxis.label)]
    boxes = [Text.get_window_extent(text) for text in (*texts, *figure.texts) if text.get_text()]
    for box in boxes:
        assert figure.bbox.padded(1).count_contains(box.corners()) == 4
    assert not any(one.overlaps(other) for one, other in itertools.combinations(boxes, 2))


def test_close_times_do_not_overprint(cohort):
    axes = cohort.kaplan_meier("days", "died", times=[5, 10, 20, 500, 1000]).plot()
    assert axes.get_xticks().tolist() == [0, 500, 1000]
    assert_legible(axes.figure)


def test_numbers_at_risk_stand_below_their_ticks(cohort):
    curves = cohort.kaplan_meier("days + 900", "died", by="sex", entry="days / 2 + 900")
    axes = curves.plot()
    ticks, groups = axes.get_xticks(), TRIAL.groupby("sex")
    assert 0 < ticks[0] <= 900
    expected = [
        (tick, str(((own.days / 2 + 900 < tick) & (tick <= own.days + 900)).sum()))
        for _, own in groups
        for tick in ticks
    ]
    assert [(t.xy[0], t.get_text()) for t in axes.texts if t.get_text().isdigit()] == expected
    assert_legible(axes.figure)


@pytest.mark.parametrize("is_own", [False, True])
def test_long_names_many_times_and_notes_have_room(sites, ward, is_own):
    sites[0].rule(min_people=5)
    arm = TRIAL.sex + " with the standard of care"
    cohort = ward(TRIAL[["days", "died", "age"]].assign(arm=arm))
    curves = cohort.kaplan_meier("days", "died", by="arm", times=range(0, 700, 10))
    fit = cohort.cox("arm + age", duration="days", event="died")
    for result in (curves, fit):
        axes = result.plot(pyplot.subplots(figsize=(8, 5))[1] if is_own else None)
        assert "site" in axes.texts[0].get_text()
        assert_legible(axes.figure)


@pytest.mark.parametrize("term", ["age", "I(age / 20)", "I(age / 100)", "I(-age / 900)", "days"])
def test_a_ratio_has_a_tick_at_1_and_figures_that_end_alike(cohort, term):
    fit = cohort.glm(f"ill ~ {term}", "binomial")
    axes = fit.plot()
    assert "1" in [label.get_text() for label in axes.get_xticklabels()]
    assert 2 <= len(axes.get_xticks()) <= 8
    figures = re.findall(r"\d[\d.e-]*", axes.texts[0].get_text().replace("\u2212", "-"))
    expected = np.exp([fit.params.iloc[1], *fit.conf_int().iloc[1]])
    np.testing.assert_allclose(np.array(figures, float), expected, rtol=0.02)
    assert len(set(figures)) == 3
    assert len({len(each.partition(".")[2].partition("e")[0]) for each in figures}) == 1


@pytest.mark.slow
def test_a_validation(cohort):
    table = cohort.glm("ill ~ age + sex", "binomial").validate()
    figure = table.plot()
    concordance, slope, intercept, curve = figure.axes
    assert [text.get_text() for text in concordance.texts] == [
        f"{c:.3f}" for c in table.concordance
    ]
    assert slope.texts[-1].get_text().startswith("1.00 (")
    assert intercept.texts[-1].get_text().startswith("0.00 (")
    points = table.calibration[["expected", "observed"]]
    np.testing.assert_allclose(curve.collections[0].get_offsets(), points)
    assert_legible(figure)
