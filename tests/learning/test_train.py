"""The training loop, its progress and its `History`."""

import concurrent.futures
import copy
import io
import random
import re
import sys
import threading

import matplotlib
import numpy as np
import pytest
import tensorflow_federated as tff

import fedexec
from fedexec.learning import train
from tests.learning import study

matplotlib.use("agg")
pytestmark = pytest.mark.usefixtures("federation")

# The sum of any of these tells which were drawn.
BITS = [2**bit for bit in range(10)]


def drawn(history):
    return history.to_dataframe()["drawn"].tolist()


def lines_of(figure):
    matplotlib.pyplot.close(figure)
    return {
        (axes.get_ylabel(), line.get_label()): line.get_xydata().tolist()
        for axes in figure.axes
        for line in axes.lines
    }


@pytest.mark.parametrize(
    ("name", "loss", "options"),
    [
        ("plain", "loss", {}),
        ("stock", "client_work/train/loss", {"batch_size": 5, "learning_rate": 0.3}),
    ],
)
@pytest.mark.slow
def test_our_process_and_a_stock_one_train_resume_and_plot(request, tmp_path, name, loss, options):
    process = request.getfixturevalue(name)
    train(process, study.CLIENTS, rounds=2, checkpoint_dir=tmp_path)
    history = train(process, iter(study.CLIENTS), rounds=3, checkpoint_dir=tmp_path)

    expected, losses = study.LINEAR, []
    for _ in range(3):
        seen = [study.descend(expected, client, **options)[1] for client in study.CLIENTS]
        losses.append(np.concatenate(seen).mean())
        expected = study.fed_avg(expected, study.CLIENTS, **options)
    study.assert_close(history.weights.trainable, expected)
    study.assert_close(study.trainable(process, history.state), expected)
    study.assert_close(history.to_dataframe()[loss], losses)
    ((label, points),) = lines_of(history.plot()).items()
    assert label == ("Loss", "training")
    study.assert_close(points, list(zip([1, 2, 3], losses)))


def test_threads_on_one_federation_each_get_their_own_rounds_reports(federation, tally):
    in_step = threading.Barrier(2, timeout=60)

    class InStep(tff.learning.templates.LearningProcess):
        @property
        def next(self):
            def after_both_calls(state, clients):
                output = tally.next(state, clients)
                in_step.wait()  # The federation's last_call is now the same for both threads.
                return output

            return after_both_calls

    def rounds_of(clients):
        with tff.framework.get_context_stack().install(federation.context):
            return train(process, clients, rounds=3).rounds()

    process = copy.copy(tally)
    process.__class__ = InStep
    with concurrent.futures.ThreadPoolExecutor(2) as threads:
        few, many = threads.map(rounds_of, ([1] * 2, [1] * 500))

    assert (few["clients"].tolist(), many["clients"].tolist()) == ([2] * 3, [500] * 3)
    assert few["bytes_sent"][2] + 498 * 4 < many["bytes_sent"][2]


def test_a_thread_without_a_context_is_told_how_to_get_one(tally):
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        error = thread.submit(train, tally, [1], rounds=1).exception(60)
    assert isinstance(error, fedexec.WorkerUnavailableError)
    assert "set_default_context(federation.context)" in str(error)


def test_a_round_that_a_stock_process_skips_draws_a_warning(stock):
    with pytest.warns(RuntimeWarning, match="learnt nothing.*NaN or infinity"):
        train(stock, ["wild"], rounds=1)


def test_clients_are_drawn_without_replacement_by_the_seed(tally):
    first, again, other = (
        drawn(train(tally, BITS, rounds=12, clients_per_round=3, seed=seed)) for seed in (5, 5, 6)
    )
    assert [bin(total).count("1") for total in first] == [3] * 12
    assert np.bitwise_or.reduce(first + other) == sum(BITS)
    assert first == again != other


def test_without_a_seed_the_draw_owes_nothing_to_pythons_generator(tally):
    def run():
        random.seed(0)
        return drawn(train(tally, BITS, rounds=6, clients_per_round=5))

    assert run() != run()


def test_a_function_gives_each_rounds_clients_counting_from_one(tally):
    history = train(tally, lambda number: [number, 100], rounds=3)
    assert drawn(history) == [101, 102, 103]
    assert history.to_dataframe()["round"].tolist() == [1, 2, 3]


def test_a_given_state_is_where_training_begins(tally):
    state = train(tally, [5], rounds=2).state
    assert train(tally, [1], rounds=3, state=state).weights == 13
    assert train(tally, [1], rounds=0, state=state).weights == 10


def test_evaluation_sees_the_weights_of_every_nth_round(tally):
    def evaluate(total):
        return {"loss": total / 10, "by_class": {"cat": float(total)}, "matrix": np.eye(2)}

    history = train(tally, [1], rounds=5, evaluate=evaluate, evaluate_every=2)

    frame = history.to_dataframe()
    assert list(frame) == [
        "round",
        "loss",
        "drawn",
        "eval/loss",
        "eval/by_class/cat",
        "eval/matrix",
    ]
    np.testing.assert_array_equal(frame["eval/loss"], [np.nan, 0.2, np.nan, 0.4, np.nan])
    assert frame["eval/matrix"][1] == [[1, 0], [0, 1]]
    lines = lines_of(history.plot())
    assert list(lines) == [("Loss", "training"), ("Loss", "evaluation"), ("Cat", "evaluation")]
    assert lines["Loss", "evaluation"] == [[2, 0.2], [4, 0.4]]


def test_names_stay_text_in_the_table_and_the_plot(tally):
    name = r"<b>$\nosuch$"
    history = train(tally, [1], rounds=1, evaluate=lambda total: {name: 0.5, "who": "<script>"})

    html = history._repr_html_()
    assert "<b>" not in html and "<script>" not in html
    assert r"&lt;b&gt;$\nosuch$" in html and "&lt;script&gt;" in html
    figure = history.plot()
    figure.savefig(io.BytesIO())
    assert len(lines_of(figure)) == 2


def test_no_rounds_make_an_empty_history(tally):
    history = train(tally, [1], rounds=0)
    assert (repr(history), len(history.to_dataframe())) == ("History(rounds=0)", 0)
    with pytest.raises(fedexec.FedexecError, match="nothing to plot"):
        history.plot()


def test_a_log_file_gets_whole_lines(tally, capsys):
    train(tally, [1], rounds=9)
    printed = capsys.readouterr()
    lines = printed.err.split("\n")
    assert (printed.out, lines.pop(), "\r" in printed.err) == ("", "", False)
    assert re.fullmatch(r"round 1/9 \[\S+ spent, \d\d:\d\d left, loss 0.5\]", lines[0])
    assert re.fullmatch(r"round 9/9 \[\S+ spent, 00:00 left, loss 0.1\]", lines[-1])


def test_a_terminal_gets_one_bar_that_a_resumed_run_takes_up(tally, tmp_path, monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    train(tally, [1], rounds=2, checkpoint_dir=tmp_path)
    monkeypatch.setattr(sys, "stderr", Terminal())
    train(tally, [1], rounds=4, checkpoint_dir=tmp_path)

    notice, first, *_, last = sys.stderr.getvalue().split("\r")
    assert notice == "Going on from round 2, which checkpoint_dir holds.\n"
    assert re.match(r" 50%\|.*\| round 2/4", first)
    assert re.fullmatch(r"100%\|.*\| round 4/4 .*00:00 left, loss 0.2\] *\n", last)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"process": study.build}, "must be a tff.learning.templates.LearningProcess"),
        ({"clients": "ada"}, r"For one client, pass \[client\]"),
        ({"clients": []}, "clients is empty"),
        ({"clients": lambda: [1]}, r"clients must take \(round_number\)"),
        ({"clients": lambda number: None}, "gives a NoneType"),
        ({"rounds": -1}, "rounds must be a whole number from 0, not -1"),
        ({"clients_per_round": 0.5}, "clients_per_round must be a whole number"),
        ({"clients_per_round": 11}, "only 10 clients"),
        ({"evaluate_every": 0}, "evaluate_every must be a whole number from 1"),
        ({"evaluate": lambda weights, clients: {}}, r"evaluate must take \(weights\)"),
        ({"seed": "secret"}, "seed must be a whole number"),
        ({"seed": True}, "seed must be a whole number, not True"),
        ({"checkpoint_dir": ""}, "must be a folder's path"),
        ({"checkpoint_dir": __file__}, "must be a folder that you can write to"),
    ],
)
def test_wrong_options_are_explained(tally, options, message):
    with pytest.raises(fedexec.ArgumentError, match=message):
        train(**{"process": tally, "clients": BITS, "rounds": 1, **options})


def test_an_evaluation_without_its_clients_is_refused_before_any_round(plain):
    with pytest.raises(fedexec.ArgumentError, match=r"evaluation\(weights, clients\)"):
        train(plain, ["nobody"], rounds=1, evaluate=study.build_evaluation())
