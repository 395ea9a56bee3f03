import concurrent.futures
import contextlib
import json
import shutil
import subprocess
import sys
from pathlib import Path

import dp_accounting
import pytest

import fedexec
from fedexec import Privacy
from fedexec.cli.main import main
from fedexec.policy.ledger import Ledger
from fedexec.policy.rules import Budget, Policy
from harness.processes import wait_for

AMPLE = Budget(epsilon=1e9, delta=1e-6)
KEPT = Path(__file__).with_name("kept")
MIXED = [Privacy(1, 1.1, 0.01)] * 5 + [Privacy(9, 8), Privacy(1, 2, 0.3)] * 3 + [Privacy(2, 30)]


def by_the_library(sequence, delta):
    accountant = dp_accounting.rdp.RdpAccountant()
    for each in sequence:
        noise = dp_accounting.GaussianDpEvent(each.noise_multiplier)
        accountant.compose(dp_accounting.PoissonSampledDpEvent(each.sampling_rate, noise))
    return pytest.approx(accountant.get_epsilon(delta), rel=1e-9)


def test_mixed_calls_cost_what_dp_accounting_says(tmp_path):
    spent = [Ledger(tmp_path).charge(each, AMPLE) for each in MIXED]
    assert spent[5] == by_the_library(MIXED[:6], 1e-6)
    assert spent[-1] == by_the_library(MIXED, 1e-6)
    assert Ledger(tmp_path).read().epsilon(1e-3) == by_the_library(MIXED, 1e-3)


def test_the_kept_ledger_opens_and_goes_on(tmp_path):
    shutil.copytree(KEPT / "ledger-1", tmp_path / "state")
    spent = Ledger(tmp_path / "state").charge(Privacy(1, 5), AMPLE)
    assert spent == by_the_library(
        [Privacy(1, 8), Privacy(1, 3), Privacy(1, 3), Privacy(1, 5)], 1e-6
    )


def test_callers_at_once_get_exactly_the_rounds_that_were_planned(tmp_path):
    privacy, shared = Privacy(1, 1.3, 0.05), Ledger(tmp_path)
    budget = Budget(epsilon=privacy.epsilon(25, 1e-6), delta=1e-6)

    def charge(number):
        with contextlib.suppress(fedexec.PolicyError):
            return (shared if number % 2 else Ledger(tmp_path)).charge(privacy, budget)

    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        spent = sorted(filter(None, pool.map(charge, range(60))))
    assert spent == [privacy.epsilon(rounds, 1e-6) for rounds in range(1, 26)]
    with pytest.raises(fedexec.PolicyError, match=f"has spent epsilon {budget.epsilon:.4g} of"):
        shared.charge(privacy, budget)
    assert shared.charge(privacy, AMPLE) == privacy.epsilon(26, 1e-6)


def test_odd_settings_cost_what_they_should(tmp_path):
    assert Privacy(1, 0).epsilon(1, 1e-6) == float("inf")
    assert Privacy(1, 0).epsilon(0, 1e-6) == 0
    assert Privacy(1, 1e-3, 1e-6).epsilon(1, 1e-9) > 1e4
    assert Privacy(1, 1e3, 1e-6).epsilon(1, 1e-6) < 0.01
    with pytest.raises(fedexec.PolicyError, match="would bring that to inf"):
        Ledger(tmp_path).charge(Privacy(1, 0), AMPLE)


def one_digit_changed(path):
    path.write_text(path.read_text().replace('"repeats": 2', '"repeats": 1'))


@pytest.mark.parametrize(
    "damage, cause",
    [
        (one_digit_changed, "is damaged"),
        (lambda path: path.write_text(path.read_text()[:-9]), "is damaged"),
        (lambda path: path.write_bytes(b""), "is damaged"),
        (lambda path: path.write_bytes(b"[\xff]"), "is damaged"),
        (lambda path: path.write_text('{"version": 2}'), "has the version 2"),
        (Path.unlink, "has been deleted"),
        (lambda path: shutil.rmtree(path.parent), "has been deleted"),
    ],
)
def test_a_damaged_or_lost_ledger_is_never_taken_for_a_new_one(tmp_path, damage, cause):
    for _ in range(2):
        Ledger(tmp_path).charge(Privacy(1, 5), AMPLE)
    damage(Ledger(tmp_path).path)
    with pytest.raises(fedexec.PolicyError, match=cause):
        Ledger(tmp_path).charge(Privacy(1, 5), AMPLE)


def test_a_running_worker_notices_an_older_ledger(tmp_path):
    ledger = Ledger(tmp_path)
    ledger.charge(Privacy(1, 5), AMPLE)
    older = ledger.path.read_bytes()
    ledger.charge(Privacy(1, 5), AMPLE)
    ledger.path.write_bytes(older)
    with pytest.raises(fedexec.PolicyError, match="an older one"):
        ledger.read()


CHARGING = """
import sys, fedexec
from fedexec.policy.ledger import Ledger, Budget
while True:
    Ledger(sys.argv[1]).charge(fedexec.Privacy(1, 5), Budget(epsilon=1e9, delta=1e-6))
    assert "tensorflow" not in sys.modules
    print(flush=True)
"""


@pytest.mark.slow
def test_processes_that_are_killed_lose_no_charge(tmp_path):
    logs = [tmp_path / f"{number}.log" for number in range(3)]
    with contextlib.ExitStack() as stack:
        for log in logs:
            output = stack.enter_context(log.open("w"))
            process = subprocess.Popen([sys.executable, "-c", CHARGING, tmp_path], stdout=output)
            stack.enter_context(process)
            stack.callback(process.kill)
        wait_for(lambda: all(log.stat().st_size > 20 for log in logs), "charges")
    answered = sum(log.stat().st_size for log in logs)
    assert answered <= Ledger(tmp_path).read().sums <= answered + len(logs)
    Ledger(tmp_path).charge(Privacy(1, 5), AMPLE)


@pytest.mark.parametrize(
    "budget",
    [8, {"epsilon": 8}, {"epsilon": "8", "delta": 1e-6}, {"epsilon": float("nan"), "delta": 0.1}]
    + [{"epsilon": 8, "delta": 0}, {"epsilon": True, "delta": 0.1}, None],
)
def test_a_wrong_budget_is_a_wrong_policy(budget):
    with pytest.raises(ValueError, match="budget must be like"):
        Policy.parse(json.dumps({"version": 1, "budget": budget}).encode())


def test_the_operator_sees_what_was_spent(tmp_path, capsys):
    policy = tmp_path / "rules.json"
    policy.write_text('{"version": 1, "budget": {"epsilon": 8, "delta": 1e-6}}')
    spent = Ledger(tmp_path).charge(Privacy(1, 5), AMPLE)
    assert main(["review", "budget", "--state-dir", str(tmp_path), "--policy", str(policy)]) == 0
    assert capsys.readouterr().out.splitlines() == [
        f"Spent: epsilon {spent:.4g} of 8, at delta 1e-06",
        "Private sums charged: 1",
    ]
