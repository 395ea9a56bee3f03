"""Dates that have a time of day."""

import datetime

import numpy as np
import pandas as pd
import pytest

from fedexec.stats import Cohort

# On both sides of the day 16,384, from which floats are half as fine.
ADMITTED = pd.to_datetime(["2014-11-09 23:00", "2024-10-14 02:00", "2024-10-15 00:00"]).append(
    pd.to_datetime(["2024-10-15 08:20", "2024-10-15 23:59", "2024-10-16 00:00"])
)
HOURS = pd.to_timedelta([2, 20, 2, 2, 24, 20], "h")
STAYS = pd.DataFrame({"admitted": ADMITTED, "left": ADMITTED + HOURS, "id": range(6)})


@pytest.fixture
def stays(sites, federation):
    sites[0].hold("stays", STAYS)
    sites[0].declare(dict.fromkeys(["admitted", "left"], {"type": "date"}))
    return Cohort(["stays"], dict.fromkeys(["admitted", "left"], datetime.date))


def test_a_quoted_day_is_that_whole_day(stays):
    expected = {"<": 2, "<=": 5, "==": 3, "!=": 3, ">=": 4, ">": 1}
    conditions = {f"admitted {sign} '2024-10-15'": count for sign, count in expected.items()}
    conditions |= {"'2024-10-15' >= admitted": 5, "admitted in ['2024-10-14', '2014-11-09']": 2}
    conditions |= {"admitted <= '2024-10-15 00:00'": 3, "admitted == '2024-10-15T08:20'": 1}
    conditions |= {"admitted + 1 == '2024-10-15'": 1, "left == admitted + 2 / 24": 3}
    found = {text: stays.histogram(text, [1, 2]).sum() for text in conditions}
    assert found == conditions


def test_equal_stays_are_tied(stays):
    curve = stays.kaplan_meier("left - admitted", "True")
    assert curve.events.to_dict() == {2 / 24: 3, 20 / 24: 2, 1: 1}


def test_bins_of_days_take_in_their_last_day(stays):
    assert stays.histogram("admitted", ["2014-01-01", "2024-10-14", "2024-10-15"]).tolist() == [
        1,
        4,
    ]
    assert stays.histogram("admitted", ["2024-10-15", "2024-10-15 08:20"]).tolist() == [2]


def test_describe_and_features_keep_the_time(stays):
    days = (STAYS.admitted - pd.Timestamp(0)) / pd.Timedelta(days=1)
    table = stays.describe().loc["admitted", ["mean", "50%"]]
    assert table.tolist() == pytest.approx([days.mean(), days.median()], abs=1e-9)
    x = stays.features(["left - admitted"], "True", holdout=1e-9).transform(STAYS.astype(str))
    hours = HOURS.total_seconds().to_numpy()
    np.testing.assert_allclose(x[:, 0], (hours - hours.mean()) / hours.std(), rtol=1e-6)
