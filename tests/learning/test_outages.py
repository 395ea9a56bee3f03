"""`train(wait=)`, on workers that are killed and frozen."""

import signal

import pytest

import fedexec
from fedexec.coordinator.reports import call_reports
from fedexec.learning import train
from fedexec.learning.loop import outages
from tests.learning import study
from tests.learning.study import CLIENTS, assert_identical


@pytest.fixture
def south(tcp_workers):
    with fedexec.connect([worker.address for worker in tcp_workers], timeout=3):
        yield tcp_workers[1]
    if tcp_workers[1].process.exit_code() is not None:
        tcp_workers[1].start()


def on_announcing(monkeypatch, act):
    """The site comes back only once `train` has said that it waits."""
    said = []

    def announce(text):
        said.append(text)
        if "waits up to" in text:
            act()

    monkeypatch.setattr(outages, "announce", announce)
    return said


@pytest.mark.slow
def test_outages_in_a_round_and_an_evaluation_leave_the_undisturbed_run(south, monkeypatch):
    process = study.build_with_everything_that_is_random_or_kept()
    evaluation = study.build_evaluation(study.personal_model, local_layers=["own"])
    options = {"rounds": 3, "clients_per_round": 5, "seed": 0, "wait": 100}
    calm = train(process, CLIENTS, evaluate=lambda w: evaluation(w, CLIENTS), **options)

    def kill_after_first(number, metrics, weights):
        if number == 1:
            south.process.kill()

    def evaluate(weights):
        if weights.round == 3 and not any("evaluation of round 3" in each for each in said):
            south.process.signal(signal.SIGSTOP)
        return evaluation(weights, CLIENTS)

    said = on_announcing(monkeypatch, south.restart)
    run = train(process, CLIENTS, evaluate=evaluate, callbacks=[kill_after_first], **options)

    assert_identical(run.weights.trainable, calm.weights.trainable)
    assert run.to_dataframe().equals(calm.to_dataframe())
    text = "\n".join(said)
    assert "Round 2 waits up to 100 s for south. Worker south at" in text
    assert "Round 2 has finished after an outage of" in text
    assert "The evaluation of round 3 waits up to 100 s for south." in text


def test_a_site_that_stays_away_ends_the_run_with_its_history(south, plain):
    with pytest.raises(fedexec.WorkerUnavailableError, match="has waited for it for 0.5 s") as end:
        train(plain, CLIENTS, rounds=3, wait=0.5, callbacks=[lambda *_: south.process.kill()])
    assert len(end.value.history.rounds()) == 1


def test_a_deadline_that_passes_while_a_site_is_away_is_an_outage(
    tcp_workers, south, monkeypatch, tally
):
    with fedexec.connect([worker.address for worker in tcp_workers], timeout=100, deadline=5):
        south.process.kill()
        said = on_announcing(monkeypatch, south.restart)
        assert train(tally, [1, 2], rounds=1, wait=100).state["total"] == 3
    assert "for south. On worker south: The call was stopped at its deadline" in said[0]


def test_other_errors_are_not_tried_again(federation, plain, monkeypatch):
    said = on_announcing(monkeypatch, pytest.fail)
    with pytest.raises(fedexec.UnknownClientError):
        train(plain, ["nobody"], rounds=1, wait=100)
    assert not said
    with pytest.raises(fedexec.ArgumentError, match="wait must be a number of seconds from 0"):
        train(plain, CLIENTS, rounds=1, wait=True)


def test_each_site_has_its_time_in_the_rounds_in_which_it_took_part(federation, plain):
    with call_reports() as calls:
        rounds = train(plain, lambda n: [["ada"], ["ada", "di"]][n - 1], rounds=2).rounds()
    first, second = (call.workers for call in calls if call.clients)
    assert rounds["seconds/north"].tolist() == [first["north"].seconds, second["north"].seconds]
    assert rounds["seconds/south"].fillna(0).tolist() == [0, second["south"].seconds]
    assert (rounds["seconds/north"] < rounds["seconds"]).all()
