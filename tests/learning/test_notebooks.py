"""The example notebooks, and fedexec's manners, on real kernels."""

import ast
import contextlib
import os
import re
from pathlib import Path

import nbformat
import psutil
import pytest
from jupyter_client.manager import start_new_kernel

from harness.processes import wait_for

pytestmark = pytest.mark.slow

EXAMPLES = Path(__file__).parents[2] / "examples"
DEADLINE = 170


class Kernel:
    """The `python3` kernel, started in `folder` as a user's would be."""

    def __init__(self, folder):
        self.folder = folder
        environment = {**os.environ, "IPYTHONDIR": str(folder / ".ipython")}
        for variable in ("TF_CPP_MIN_LOG_LEVEL", "MPLBACKEND", "PYTEST_CURRENT_TEST"):
            environment.pop(variable, None)
        self.manager, self.client = start_new_kernel(
            DEADLINE, "python3", cwd=folder, env=environment
        )

    def close(self):
        self.client.stop_channels()
        self.manager.shutdown_kernel()

    def run_example(self, name, logs=None):
        """Its standard error may have only lines with the text `logs`."""
        document = nbformat.read(EXAMPLES / name, as_version=4)
        nbformat.validate(document)
        assert document.metadata.kernelspec.name == "python3"
        self.run("%reset -f")
        self.cells = [cell.source for cell in document.cells if cell.cell_type == "code"]
        self.outputs = {cell: self.run(cell) for cell in self.cells}
        errors = "".join(printed(outputs, "stderr") for outputs in self.outputs.values())
        assert [line for line in errors.splitlines() if not logs or logs not in line] == []

    def run(self, code, *, raises=None, interrupt_at=None):
        """Returns what the cell shows. `interrupt_at` is text on which to press the stop button."""
        outputs = []

        def collect(message):
            nonlocal interrupt_at
            if message["msg_type"] in ("stream", "display_data", "execute_result", "error"):
                outputs.append(nbformat.v4.output_from_msg(message))
            if interrupt_at and interrupt_at in printed(outputs):
                interrupt_at = None
                self.manager.interrupt_kernel()

        reply = self.client.execute_interactive(code, timeout=DEADLINE, output_hook=collect)
        assert reply["content"].get("ename") == raises, traceback(outputs)
        return outputs

    def value(self, expression):
        return ast.literal_eval(printed(self.run(f"print(repr({expression}))"), "stdout"))

    def cell(self, text):
        (cell,) = (cell for cell in self.cells if text in cell)
        return cell

    def workers(self):
        return [psutil.Process(pid) for pid in self.value("[w.pid for w in cluster.workers]")]

    def busy_threads(self):
        names = self.value("[t.name for t in __import__('threading').enumerate()]")
        ours = [name.removeprefix("fedexec-") for name in names if name.startswith("fedexec-")]
        return sorted(name for name in ours if name != "idle")


def printed(outputs, *streams):
    names = streams or ("stdout", "stderr")
    return "".join(output.text for output in outputs if output.get("name") in names)


def shown(outputs, kind):
    return [output.data[kind] for output in outputs if kind in output.get("data", {})]


def traceback(outputs):
    lines = [line for output in outputs for line in output.get("traceback", [])]
    return re.sub(r"\x1b\[[0-9;]*m", "", "\n".join(lines))


def table(outputs):
    (html,) = shown(outputs, "text/html")
    return [re.findall("<t[dh]>(.*?)</t[dh]>", row) for row in re.findall("<tr>(.*?)</tr>", html)]


def accuracy(outputs):
    return float(re.search(r"test accuracy (\S+)", printed(outputs))[1])


def still_running(processes):
    _, remaining = psutil.wait_procs(processes, timeout=20)
    return [process for process in remaining if process.status() != psutil.STATUS_ZOMBIE]


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    with contextlib.closing(Kernel(tmp_path_factory.mktemp("notebooks"))) as kernel:
        kernel.run_example("first_federation.ipynb")
        yield kernel


def test_the_first_notebook_learns(first):
    assert accuracy(first.outputs[first.cell("to_keras")]) >= 0.9


def test_training_redraws_one_line_and_ends_in_a_short_table(first):
    outputs = first.outputs[first.cell("learning.train(")]
    bar = printed(outputs)
    assert bar.count("\n") == 1
    assert re.search(r"100%.*round 40/40 .*00:00 left, loss 0\.\d+", bar.split("\r")[-1])
    assert [row[0] for row in table(outputs)] == [
        "round",
        "1",
        "2",
        "3",
        "4",
        "…",
        "37",
        "38",
        "39",
        "40",
    ]


def test_the_plot_shows_once(first):
    assert len(shown(first.outputs[first.cell("history.plot()")], "image/png")) == 1


@pytest.mark.parametrize("name", ["cluster", "federation", "federation.last_call"])
def test_objects_show_as_tables_with_a_row_for_each_worker(first, name):
    assert [row[0] for row in table(first.run(name))[1:3]] == ["north", "south"]


def test_a_workers_print_shows_in_the_cell_that_caused_it(first):
    first.run("""
@tff.tensorflow.computation(np.int32)
def greet(number):
    tf.print("hello from client", number)
    return number

@tff.federated_computation(tff.FederatedType(np.int32, tff.CLIENTS))
def greet_all(numbers):
    return tff.federated_sum(tff.federated_map(greet, numbers))
""")
    for numbers in ([1, 2], [3, 4], [5, 6]):
        assert sorted(printed(first.run(f"greet_all({numbers})")).splitlines()) == [
            f"[north] hello from client {numbers[0]}",
            f"[south] hello from client {numbers[1]}",
        ]


@pytest.mark.parametrize(
    ("line", "error", "cause"),
    [
        ("process.next(history.state, ['adda'])", "UnknownClientError", "'ada'"),
        ("process.next(history.state, 'ada')", "ArgumentError", "list"),
        ("fedexec.learning.train(process, ['adda'], rounds=1)", "UnknownClientError", "'ada'"),
        (
            "fedexec.learning.build_fed_avg(make_model, loss=loss, data=(tf.TensorSpec([9]),) * 2)",
            "ArgumentError",
            "do not fit batches of x=TensorSpec(shape=(None, 9)",
        ),
    ],
)
def test_an_error_shows_the_users_line_and_the_cause_on_one_screen(first, line, error, cause):
    text = traceback(first.run(line, raises=error))
    assert line in text
    assert cause in text
    assert len(text.splitlines()) <= 40, text


def test_interrupting_a_cell_cancels_the_call_and_keeps_the_workers(first):
    workers = first.workers()
    first.run("""
@tff.tensorflow.computation(np.int64)
def spin(number):
    with tf.control_dependencies([tf.print("spinning")]):
        return tf.while_loop(lambda n: n > 0, lambda n: n + 1, [tf.identity(number)])[0]

@tff.federated_computation(tff.FederatedType(np.int64, tff.CLIENTS))
def spin_all(numbers):
    return tff.federated_sum(tff.federated_map(spin, numbers))
""")
    outputs = first.run("spin_all([1, 1])", raises="KeyboardInterrupt", interrupt_at="spinning")

    assert len(traceback(outputs).splitlines()) <= 40, traceback(outputs)
    for worker in workers:
        assert any(worker.cpu_percent(interval=0.25) < 5 for _ in range(80)), "It still spins."
    assert first.value("int(process.next(history.state, clients).metrics['num_examples'])") > 1000
    assert first.workers() == workers


def test_an_interrupted_training_cell_goes_on_where_it_stopped(first):
    first.run("""
def study(**options):
    return fedexec.learning.train(process, clients, clients_per_round=2, seed=1, **options)
""")
    first.run(
        "study(rounds=10**6, checkpoint_dir='run')", raises="KeyboardInterrupt", interrupt_at="loss"
    )
    latest = max(first.folder.glob("run/*.checkpoint"))
    rounds = int(latest.stem.removeprefix("round-")) + 2
    first.run(f"resumed = study(rounds={rounds}, checkpoint_dir='run')")
    first.run(f"unbroken = study(rounds={rounds})")

    assert rounds >= 3
    assert first.value("resumed.to_dataframe().equals(unbroken.to_dataframe())")
    assert first.value("all(map(np.array_equal, resumed.weights[0], unbroken.weights[0]))")


def test_running_the_set_up_cell_again_leaves_one_set_of_workers_and_connections(first):
    old = first.workers()
    # A cell's value and its latest error both stay in the kernel's memory.
    first.run("cluster")
    first.run("process.next(history.state, ['adda'])", raises="UnknownClientError")

    first.run("(root / '<i>').symlink_to('south')")
    first.run(first.cell("fedexec.LocalCluster(").replace('"south"', '"<i>"'))

    assert still_running(old) == []
    kernel, workers = psutil.Process(first.value("__import__('os').getpid()")), first.workers()
    expected = {*workers, *(worker.parent() for worker in workers)} - {kernel}
    wait_for(lambda: set(kernel.children(recursive=True)) == expected, "the old forker to end")
    # The old connections may close after their workers have ended.
    one_set = ["connection", "connection", "output", "reader", "reader"]
    wait_for(lambda: first.busy_threads() == one_set, "the old federation's threads to end")
    assert first.value("float(evaluation(history.weights, clients)['accuracy'])") >= 0.9
    # Only new workers can have a new name, so its escaping is checked here.
    first.run("evaluation(history.weights, clients)")
    for name in ("cluster", "federation", "federation.last_call"):
        assert "&lt;i&gt;" in [row[0] for row in table(first.run(name))]


def test_the_second_notebook_leaves_a_keras_file_and_a_restart_ends_its_workers(first):
    """This takes over the first notebook's kernel, so it must stay the last test here."""
    kernel = first
    kernel.run_example("your_own_algorithm.ipynb")
    workers = kernel.workers()
    assert accuracy(kernel.outputs[kernel.cell("digits.keras")]) >= 0.9

    kernel.manager.restart_kernel()
    kernel.client.wait_for_ready(DEADLINE)
    assert still_running(workers) == []
    kernel.run("""
import sys
sys.modules["tensorflow_federated"] = sys.modules["fedexec"] = None
import tensorflow as tf
from sklearn.datasets import load_digits
images, labels = load_digits(return_X_y=True)
guesses = tf.keras.models.load_model("digits.keras")(images / 16).numpy().argmax(1)
""")
    assert kernel.value("float((guesses == labels).mean())") >= 0.9
