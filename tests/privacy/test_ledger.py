import bisect
import concurrent.futures
import contextlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import dp_accounting
import numpy as np
import pytest
from scipy import stats

import fedexec
from fedexec import Privacy
from fedexec.cli.main import main
from fedexec.policy.ledger import Ledger
from fedexec.policy.rules import Budget, Policy
from fedexec.privacy import accounting
from harness.processes import wait_for

AMPLE = Budget(epsilon=1e9, delta=1e-6)
KEPT = Path(__file__).with_name("kept")
KEPT_ORDER = 6.6


def by_the_library(sequence, delta, orders):
    accountant = dp_accounting.rdp.RdpAccountant(orders)
    for each in sequence:
        noise = dp_accounting.GaussianDpEvent(each.noise_multiplier)
        accountant.compose(dp_accounting.PoissonSampledDpEvent(each.sampling_rate, noise))
    return accountant.get_epsilon(delta)


def by_integration(privacy, order):
    """The Rényi divergence of a sampled Gaussian mechanism, from its definition."""
    sigma, rate = privacy.noise_multiplier, privacy.sampling_rate
    x = np.linspace(-12 * sigma, 12 * sigma + order, 20_001)
    ratio = 1 - rate + rate * np.exp((2 * x - 1) / (2 * sigma**2))
    return np.log(np.sum(stats.norm.pdf(x, 0, sigma) * ratio**order) * (x[1] - x[0])) / (order - 1)


def most_calls(privacy, budget):
    return bisect.bisect(
        range(1, 10**7), budget.epsilon, key=lambda calls: privacy.epsilon(calls, budget.delta)
    )


@pytest.mark.parametrize("seed", range(4))
def test_whatever_is_asked_the_budget_holds_at_the_order_of_its_first_call(tmp_path, seed):
    rng, ledger, allowed = np.random.default_rng(seed), Ledger(tmp_path), []
    first = budget = Budget(epsilon=[2.0, 3.0, 4.0, 8.0][seed], delta=1e-6)
    order = accounting.order_for(first.epsilon, first.delta)
    ledger.charge(Privacy(1, 30), first)
    allowed.append(Privacy(1, 30))
    for number in range(60):
        if number == 30:
            budget = Budget(epsilon=1.5 * first.epsilon, delta=1e-5)
        privacy = Privacy(1, rng.choice([0.9, 1.5, 4]), rng.choice([0.1, 0.3, 1]))
        wanted = by_the_library([*allowed, privacy], budget.delta, [order])
        try:
            ledger.charge(privacy, budget)
        except fedexec.PolicyError:
            assert wanted > 0.98 * budget.epsilon
        else:
            assert wanted <= budget.epsilon
            allowed.append(privacy)
    assert 3 < len(allowed) < 60
    assert ledger.read().order == order != accounting.order_for(budget.epsilon, budget.delta)
    divergence = sum(by_integration(each, order) for each in allowed)
    # Canonne, Kamath and Steinke (2020), proposition 12.
    delta = np.exp((order - 1) * (divergence - budget.epsilon)) * (1 - 1 / order) ** order
    assert delta / (order - 1) <= budget.delta


def test_the_best_order_for_a_call_is_not_taken(tmp_path):
    privacy, budget = Privacy(1, 5), Budget(epsilon=4, delta=1e-6)
    for _ in range(13):
        Ledger(tmp_path).charge(privacy, budget)
    assert by_the_library([privacy] * 14, 1e-6, accounting.ORDERS) < 4
    with pytest.raises(fedexec.PolicyError, match="of its 4 at delta 1e-06"):
        Ledger(tmp_path).charge(privacy, budget)


@pytest.mark.parametrize(
    "epsilon, delta, noise, rate",
    [(0.1, 1e-6, 100, 1), (1, 1e-6, 4, 0.05), (4, 1e-6, 20, 1), (4, 1e-6, 1, 0.05)]
    + [(3, 1e-5, 1.1, 0.00427), (3, 1e-5, 0.8, 0.005), (8, 1e-5, 0.6, 0.00427), (2, 0.1, 5, 1)],
)
def test_the_planned_calls_fit_every_larger_budget_and_few_are_lost(epsilon, delta, noise, rate):
    calls = most_calls(Privacy(1, noise, rate), Budget(epsilon=epsilon, delta=delta))

    def cost(calls, orders):
        event = dp_accounting.PoissonSampledDpEvent(rate, dp_accounting.GaussianDpEvent(noise))
        return dp_accounting.rdp.RdpAccountant(orders).compose(event, calls).get_epsilon(delta)

    for larger in epsilon * np.array([1, 1.01, 1.1, 1.3, 2]):
        assert cost(calls, [accounting.order_for(larger, delta)]) <= larger
    assert cost(int(calls / 0.75) + 1, accounting.ORDERS) > epsilon


@pytest.mark.parametrize("epsilon", [0.1, 1, 4, 8])
def test_no_call_is_nearly_free(epsilon):
    calls = most_calls(Privacy(1, 1000, 1e-6), Budget(epsilon=epsilon, delta=1e-6))
    assert 3000 * epsilon < calls < 8000 * epsilon


def test_a_ledger_of_version_1_forgets_nothing(tmp_path):
    shutil.copytree(KEPT / "ledger-1", tmp_path / "state")
    ledger, budget = Ledger(tmp_path / "state", needs_start=True), Budget(epsilon=3, delta=1e-6)
    assert not ledger.start()
    ledger.charge(Privacy(1, 5), budget)
    assert json.loads(ledger.path.read_text())["version"] == 2
    assert ledger.read() == Ledger(KEPT / "ledger-2").read()


def test_the_kept_ledger_opens_and_goes_on(tmp_path):
    shutil.copytree(KEPT / "ledger-2", tmp_path / "state")
    spent = Ledger(tmp_path / "state").charge(Privacy(1, 2), Budget(epsilon=8, delta=1e-6))
    calls = [Privacy(1, noise) for noise in (8, 3, 3, 5, 2)]
    assert spent == pytest.approx(by_the_library(calls, 1e-6, [KEPT_ORDER]), rel=1e-9)
    with pytest.raises(fedexec.PolicyError, match="has changed since its first use"):
        Ledger(tmp_path / "state").charge(Privacy(1, 1), Budget(epsilon=5, delta=1e-6))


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
    order = accounting.order_for(budget.epsilon, budget.delta)
    assert shared.charge(privacy, AMPLE) == pytest.approx(
        by_the_library([privacy] * 26, 1e-6, [order])
    )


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
        (lambda path: path.write_text('{"version": 3}'), "has the version 3"),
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
    with pytest.raises(fedexec.PolicyError, match=cause):
        Ledger(tmp_path).start()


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
    spent = Ledger(tmp_path).charge(Privacy(1, 5), Budget(epsilon=8, delta=1e-6))
    assert main(["review", "budget", "--state-dir", str(tmp_path), "--policy", str(policy)]) == 0
    assert capsys.readouterr().out.splitlines() == [
        f"Spent: epsilon {spent:.4g} of 8, at delta 1e-06",
        "Private sums charged: 1",
    ]


def test_only_the_first_start_makes_a_ledger(tmp_path, capsys):
    command = ["review", "budget", "--start", "--state-dir", str(tmp_path / "new")]
    ledger = Ledger(tmp_path / "new", needs_start=True)
    with pytest.raises(fedexec.PolicyError, match="fedexec review budget --start"):
        ledger.charge(Privacy(1, 5), AMPLE)
    assert main(command) == 0
    assert capsys.readouterr().out == f"Started the ledger {ledger.path}\n"
    ledger.charge(Privacy(1, 5), AMPLE)
    before = ledger.path.read_bytes()
    assert main(command) == 0
    assert "Nothing changed" in capsys.readouterr().out
    assert ledger.path.read_bytes() == before


@pytest.mark.skipif(os.geteuid() != 0, reason="It needs root.")
def test_a_ledger_that_root_starts_is_the_workers():
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:  # Other users can get there.
        os.chown(folder, 12345, -1)
        assert Ledger(folder).start()
        assert {path.stat().st_uid for path in Path(folder).rglob("*")} == {12345}
    assert os.geteuid() == 0
