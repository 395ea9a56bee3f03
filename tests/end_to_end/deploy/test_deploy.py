"""Starts a worker with the command and the variables of each file in deploy/, and probes it.

Paths move into a temporary folder, and ports to free ones on loopback. deploy/check is what has
the files' own tools read them.
"""

import json
import re
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

import fedexec
from fedexec.cli.hub import HubOptions
from fedexec.cli.main import main
from fedexec.pki import authority
from fedexec.worker.server import GRACE_SECONDS
from fedexec.worker.worker_options import WorkerOptions
from harness.processes import PATIENCE, wait_for
from tests.service import study
from tests.service.watched import get, metrics_port

DEPLOY = Path(__file__).parents[3] / "deploy"
DOCKERFILE = (DEPLOY / "Dockerfile").read_text().replace("\\\n", " ")
UNIT = (DEPLOY / "fedexec-worker.service").read_text()
SERVICES = yaml.safe_load((DEPLOY / "compose.yaml").read_text())["services"]
POD = yaml.safe_load((DEPLOY / "kubernetes/worker.yaml").read_text())["spec"]["template"]["spec"]
(CONTAINER,) = POD["containers"]


def instruction(name):
    return re.findall(rf"^{name} (.*)", DOCKERFILE, re.MULTILINE)[-1]


def settings(name, unit=UNIT):
    return re.findall(rf"^{name}=(.*)", unit, re.MULTILINE)


def assignments(pairs):
    return dict(pair.split("=", 1) for pair in pairs if pair.startswith("FEDEXEC_"))


IMAGE = assignments(shlex.split(instruction("ENV")))
COMMAND = json.loads(instruction("CMD"))
POD_VARIABLES = {
    each["name"]: each.get("value", CONTAINER["resources"]["limits"]["cpu"])
    for each in CONTAINER["env"]
}
# The command, its variables, and the folders for data, certificates and state.
DEPLOYMENTS = {
    **{
        f"compose {name}": (
            COMMAND,
            {**IMAGE, **service["environment"]},
            [volume.split(":")[1] for volume in service["volumes"]],
        )
        for name, service in SERVICES.items()
    },
    "kubernetes": (
        CONTAINER["args"],
        {**IMAGE, **POD_VARIABLES},
        [mount["mountPath"] for mount in CONTAINER["volumeMounts"][:3]],
    ),
    "systemd": (
        settings("ExecStart")[0].split()[1:],
        assignments(settings("Environment")),
        [
            *settings("RequiresMountsFor"),
            "/etc/fedexec/certs",
            f"/var/lib/{settings('StateDirectory')[0]}",
        ],
    ),
}


@pytest.mark.parametrize("name", DEPLOYMENTS)
def test_the_worker_starts_serves_answers_its_probe_and_stops(
    name, launcher, site_folders, members, tmp_path, cleanup
):
    def moved(value):
        value = value.replace("0.0.0.0", "127.0.0.1").replace("9470", "0")
        return f"{tmp_path}{value}" if value.startswith("/") else value

    command, variables, folders = DEPLOYMENTS[name]
    data, certs, state = (Path(moved(folder)) for folder in folders)
    shutil.copytree(site_folders[0], data)
    shutil.copytree(members / "north", certs)
    state.mkdir(parents=True)
    variables = {key: moved(value) for key, value in variables.items()}

    def start(**own):
        argv, log = [*map(moved, command), "--port", "0"], tmp_path / f"{len(own)}.log"
        process = launcher.start(
            "tests.service.launchers:with_variables", argv, {**variables, **own}, log=log
        )
        cleanup.callback(process.kill)
        return process

    start().wait_for_output("say who a person is")
    worker = start(FEDEXEC_PERSON="row")
    worker.wait_for_output("listening on")
    address = wait_for(lambda: re.search(r"listening on (\S+)\n", worker.output), "the port")[1]
    with fedexec.connect([address], certs=members / "lab"):
        with pytest.raises(fedexec.PolicyError, match="rule approved"):
            study.count_examples(study.CLIENTS["north"])
        (kept,) = state.glob("*/consent/*.study.json")
        approval = ["review", "approve", kept.name.partition(".")[0]]
        assert main([*approval, "--state-dir", variables["FEDEXEC_STATE_DIR"]]) == 0
        assert study.count_examples(study.CLIENTS["north"]) == 4 + 5
    assert '"lab"' in (state / "audit.jsonl").read_text()

    port = metrics_port(worker)
    for kind in ("startupProbe", "readinessProbe", "livenessProbe"):
        assert get(port, CONTAINER[kind]["httpGet"]["path"])[0] == 200
    _, *check = json.loads(instruction("HEALTHCHECK").partition(" CMD ")[2])
    check[-1] = check[-1].replace(IMAGE["FEDEXEC_METRICS_PORT"], str(port))
    assert subprocess.run([sys.executable, *check], timeout=PATIENCE).returncode == 0
    worker.signal(signal.SIGTERM)
    assert worker.wait() == 0


@pytest.mark.parametrize("name", ["compose", "systemd"])
def test_the_hub_starts_answers_and_stops(name, launcher, tmp_path, cleanup):
    unit = (DEPLOY / "hub/fedexec-hub.service").read_text()
    service = yaml.safe_load((DEPLOY / "hub/compose.yaml").read_text())["services"]["hub"]
    assert service["image"] == f"fedexec:{fedexec.__version__}"
    assert service["ports"] == [f"443:{HubOptions().port}"]
    assert f"127.0.0.1:{HubOptions().port};" in (DEPLOY / "hub/nginx.conf").read_text()
    command, variables = service["command"], IMAGE
    certs = service["volumes"][0].split(":")[1]
    if name == "systemd":
        command = settings("ExecStart", unit)[0].split()[1:]
        variables, certs = assignments(settings("Environment", unit)), command[-1]

    def moved(value):
        value = re.sub("94[78]0", "0", value.replace("0.0.0.0", "127.0.0.1"))
        return f"{tmp_path}{value}" if value.startswith("/") else value

    authority.create(tmp_path / "authority")
    authority.issue(tmp_path / "authority", "hub", "hub", [], Path(moved(certs)))
    argv, variables = (
        [*map(moved, command), "--port", "0"],
        {k: moved(v) for k, v in variables.items()},
    )
    hub = launcher.start(
        "tests.service.launchers:with_variables", argv, variables, log=tmp_path / "log"
    )
    cleanup.callback(hub.kill)
    hub.wait_for_output("listening on")
    assert get(metrics_port(hub), "/healthz")[0] == 200
    hub.signal(signal.SIGTERM)
    assert hub.wait() == 0


def test_ports_versions_and_grace_agree_with_the_worker():
    ports = {port["name"]: port["containerPort"] for port in CONTAINER["ports"]}
    assert ports["grpc"] == int(instruction("EXPOSE")) == WorkerOptions().port
    assert POD_VARIABLES["FEDEXEC_METRICS_PORT"] == f"0.0.0.0:{ports['metrics']}"
    graces = [POD["terminationGracePeriodSeconds"], *settings("TimeoutStopSec")]
    for service in SERVICES.values():
        assert service["image"] == f"fedexec:{fedexec.__version__}"
        assert service["ports"][0].endswith(f":{WorkerOptions().port}")
        graces.append(service["stop_grace_period"].removesuffix("s"))
    assert min(map(int, graces)) > GRACE_SECONDS
    (image,) = yaml.safe_load((DEPLOY / "kubernetes/kustomization.yaml").read_text())["images"]
    assert image["newTag"] == fedexec.__version__


def test_no_worker_is_root_or_can_write_to_its_data():
    assert int(instruction("USER")) == POD["securityContext"]["runAsUser"] != 0
    assert all(mount["readOnly"] for mount in CONTAINER["volumeMounts"][:2])
    assert all(v.endswith(":ro") for service in SERVICES.values() for v in service["volumes"][:2])
    assert settings("DynamicUser") + settings("ProtectSystem") == ["yes", "strict"]
    assert not settings("ReadWritePaths")


def test_the_image_and_the_service_have_every_reader():
    root = DEPLOY.parent
    extras = re.findall(r'^ +"(\w+)": \[', (root / "setup.py").read_text(), re.MULTILINE)
    readers = ",".join(sorted(set(extras) - {"notebook", "ray"}))
    assert f'".[{readers}]"' in DOCKERFILE
    assert (
        f'/opt/fedexec/bin/pip install ".[{readers}]"' in (root / "docs/deployment.md").read_text()
    )
