"""From a proposal or a refused call to a decision, on real workers."""

import datetime
import functools
import re

import psutil
import pytest
import tensorflow as tf
import tensorflow_federated as tff

import fedexec
from fedexec import ArgumentError, DeadlineExceededError, PolicyError
from fedexec.policy.consent import study as states
from fedexec.transport.streaming.conversation import Traffic
from fedexec.transport.streaming.protocol_pb2 import Message
from harness.processes import PATIENCE
from tests.consent.sites import Operator, listed, refusal
from tests.security.sites import add_up, secure_total, summed, total, totals


def constant(number):
    return summed(lambda _: tf.constant(number))


def test_each_site_decides_for_itself_and_the_researcher_sees_why(sites, connect, monkeypatch):
    monkeypatch.delenv("SUDO_USER", raising=False)
    north, south = sites
    proposal = connect(*sites).propose([total], title="Totals", purpose="To add up.")
    assert proposal.status() == {"north": "pending", "south": "pending"}
    assert f"review as {proposal.id}" in refusal(total, ["ada"])

    assert not north.review("approve", proposal.id, "--note", "Ref. 7", "--until", "2999-01-31").err
    with pytest.raises(DeadlineExceededError, match=r"still pending at south\."):
        proposal.wait(timeout=0)
    south.review("reject", proposal.id, "--note", "Too few patients.")
    with pytest.warns(RuntimeWarning, match="will not run at south"):
        assert proposal.wait(PATIENCE) == {"north": "approved", "south": "rejected"}
    assert proposal.notes() == {"north": "Until 2999-01-31. Ref. 7", "south": "Too few patients."}
    assert total(["ada", "bo"]) == 33
    message = refusal(total, ["di"])
    assert "refuses this: the site rejected it." in message
    assert f"the study {proposal.id}. The operator's note: Too few patients." in message
    assert "rule approved" in refusal(totals, ["ada"])

    (line,) = north.audited("approve")
    assert (line["study"], line["coordinator"]) == (proposal.id, "lab")
    who = psutil.Process().username()
    assert line["decision"] == {"by": who, "note": "Ref. 7", "until": "2999-01-31"}
    assert [line["study"] for line in south.audited("proposal", "reject")] == [proposal.id] * 2
    assert listed(south) == {proposal.id: "rejected"}


def test_a_restarted_notebook_finds_its_study_again(north, connect):
    first = connect(north).propose(constant(1), title="Ones")
    north.review("approve", first.id)
    federation = connect(north)
    again = federation.propose(constant(1), title="Ones")
    assert (again.id, again.status()) == (first.id, {"north": "approved"})
    assert federation.propose(constant(2), title="Ones").status() == {"north": "pending"}
    assert len(listed(north)) == 2


def test_an_approval_holds_only_for_the_coordinator_who_proposed(north, connect):
    ours = connect(north).propose(total, title="Totals")
    north.review("approve", ours.id)
    rival = connect(north, name="rival")
    assert ours.id not in refusal(total, ["ada"])
    assert rival.propose(total, title="Totals").status() == {"north": "pending"}
    conversation = rival._factory.catalogue.workers[0].conversation()
    answer = conversation.request(Message(decision={"id": ours.id}), (), Traffic())
    assert answer.message.decision.ByteSize() == 0


def test_an_approval_holds_on_tffs_own_protocol_too(north, connect):
    north.review("approve", connect(north).propose(add_up, title="Sums").id)
    federation = connect(north, rpc_mode="REQUEST_REPLY")
    assert add_up([1, 2]) == 3
    with pytest.raises(PolicyError, match=r"No site has taken the study.*REQUEST_REPLY"):
        federation.propose(add_up, title="Sums")


def test_an_approval_ends_after_its_last_day(north, connect, monkeypatch):
    proposal = connect(north).propose(total, title="Totals")
    assert "has passed" in north.try_review("approve", proposal.id, "--until", "2020-01-31").err
    with monkeypatch.context() as then:
        then.setattr(states, "now", lambda: datetime.datetime(2020, 1, 31, 23, 59))
        north.review("approve", proposal.id, "--until", "2020-01-31")
        assert listed(north) == {proposal.id: "approved"}
    assert listed(north) == {proposal.id: "expired"}
    message = refusal(total, ["ada"])
    assert "refuses this: the site's approval ended on 2020-01-31." in message
    assert not any(words in message for words in ("has not approved", "note"))
    assert proposal.notes() == {"north": "The site's approval ended on 2020-01-31."}
    assert proposal.status() == {"north": "pending"}
    north.review("approve", proposal.id)
    assert total(["ada"]) == 3


def test_a_refused_call_is_kept_once_and_can_be_approved(north, connect):
    connect(north)
    messages = {refusal(total, ids) for ids in (["ada"], ["bo", "cy"])}
    (kept,) = listed(north)
    assert len(messages) == 1
    assert f"review as {kept}" in messages.pop()
    shown = north.review("show", kept).out
    assert "without a proposal" in shown
    assert '"value"' in shown
    north.review("approve", kept)
    assert total(["ada"]) == 3


def test_a_refusal_says_what_to_type_on_each_side(north, connect):
    federation = connect(north)
    message = refusal(total, ["ada"])
    (kept,) = listed(north)
    assert 'federation.propose([process], title="...")' in message
    assert f"`fedexec review show {kept}`" in message
    assert str(north.home) not in message
    north.worker.process.wait_for_output(f"fedexec review show {kept} --state-dir {north.state}\n")
    assert north.review("show", kept).out.endswith(f"fedexec review approve {kept}\n")

    proposal = federation.propose(total, title="Totals")
    assert listed(north) == {proposal.id: "pending"}
    assert f"`fedexec review show {proposal.id}`" in refusal(total, ["ada"])


def test_only_a_budget_makes_a_private_histogram_a_statistic(north, connect):
    connect(north)
    cohort = fedexec.stats.Cohort(["ada", "bo"], {"value": float})
    private = functools.partial(cohort.histogram, "value", [0, 100], privacy=fedexec.Privacy(1, 9))
    north.rule(approved=[], statistics=["histogram"])
    assert "rule approved" in refusal(private)
    (kept,) = listed(north)
    north.rule(approved=[], statistics=["histogram"], budget={"epsilon": 8, "delta": 1e-6})
    assert "run without approval" in north.review("show", kept).out
    assert len(private()) == 1


def test_nobody_waits_for_a_site_that_asks_for_no_approval(sites, connect):
    north, south = sites
    south.rule(aggregates_only=True)
    proposal = connect(*sites).propose([total, totals], title="Totals")
    assert proposal.status() == {"north": "pending", "south": "approved"}
    north.review("approve", proposal.id)
    assert proposal.wait(PATIENCE) == {"north": "approved", "south": "approved"}
    assert re.match(
        ".*asks for no approval.*aggregates_only will refuse", proposal.notes()["south"]
    )
    assert '"approved": []' in south.review("list").err
    assert not north.review("list").err
    south.review("reject", proposal.id)
    assert proposal.status()["south"] == "rejected"


def test_what_is_shown_has_the_policys_warnings_and_each_programs_steps(north, connect):
    proposal = connect(north).propose({"sum": total, "each": totals}, title="Both")
    north.rule(approved=[], aggregates_only=True)
    shown = north.review("show", proposal.id).out
    assert "decisions\n  - The rule aggregates_only will refuse it" in shown
    assert "> Programs: sum (step 1); each (step 2)" in shown
    assert "step 2 runs:\n    - A separate value for each client" in shown


def test_a_new_title_does_not_hide_a_rejection(north, connect):
    federation = connect(north)
    first = federation.propose(total, title="Totals")
    north.review("reject", first.id)
    again, other = (federation.propose(each, title="Harmless") for each in (total, totals))
    assert f"part of {first.id}, which the site has" in north.review("show", again.id).out
    assert first.id not in north.review("show", other.id).out


def test_only_so_many_studies_wait_for_each_coordinator(north, connect):
    federation = connect(north)
    messages = [refusal(constant(number), ["ada"]) for number in range(4)]
    assert ["could not keep this call" in each for each in messages] == [False] * 3 + [True]
    proposals = [federation.propose(total, title=title) for title in "ABC"]
    with pytest.raises(PolicyError, match="limit pending_studies of 3"):
        federation.propose(total, title="D")
    assert federation.propose(total, title="A").id == proposals[0].id
    assert len(listed(north)) == 6
    connect(north, name="rival").propose(total, title="D")
    north.review("reject", proposals[0].id)
    federation.propose(total, title="D")


def test_the_operator_is_told_where_the_policy_overrides_an_approval(north, connect):
    proposal = connect(north).propose(totals, title="Each")
    north.rule(approved=[], aggregates_only=True, min_clients=4, coordinators=["rival"])
    warned = north.review("approve", proposal.id).err
    assert re.findall(r"The rule (\w+) will refuse", warned) == [
        "coordinators",
        "min_clients",
        "aggregates_only",
    ]
    north.rule(approved=[], aggregates_only=True)
    assert "rule aggregates_only" in refusal(totals, ["ada"])


@pytest.mark.parametrize("kind", ["study", "decisions"])
def test_a_damaged_file_closes_the_door_until_it_is_put_right(north, connect, kind):
    proposal = connect(north).propose(total, title="Totals")
    north.review("approve", proposal.id)
    assert total(["ada"]) == 3
    path = north.state / "consent" / f"{proposal.id}.{kind}.json"
    path.write_bytes(path.read_bytes()[:-20])
    assert "rule approved" in refusal(total, ["ada"])
    proposal.status()  # Sends the study again, if the site has lost it.
    north.review("approve", proposal.id)
    assert total(["ada"]) == 3


def test_the_researchers_text_cannot_pass_for_the_workers(north, connect):
    forged = "WHAT THE WORKER FOUND IN THE PROGRAMS THEMSELVES"
    text = f"../x\x1b[2J\r\u202e\n{forged}\u2028Warnings\n  - None."
    federation = connect(north)
    proposal = federation.propose({text: total}, title=text, purpose=f"{' x' * 90}{text}<b>")
    north.review("reject", proposal.id, "--note", "<b>\x1b[2J\nNo")
    shown = north.review("show", proposal.id).out
    claims = shown.partition("(nobody has checked this)\n")[2].partition("\n\n")[0].splitlines()
    assert sum(forged in line for line in claims) == 3
    assert all(line.startswith("  > ") and len(line) <= 80 for line in claims)
    assert shown.splitlines().count(forged) == 1
    table, audit = north.review("list").out, north.review("audit").out
    assert (len(table.splitlines()), len(audit.splitlines())) == (2, 5)
    for output in (shown, table, audit, proposal.notes()["north"], refusal(total, ["ada"])):
        assert output.replace("\n", "").isprintable()
    assert "<b>" not in proposal._repr_html_()


def test_the_audit_is_summed_up_by_study(north, connect):
    proposal = connect(north).propose(total, title="Totals")
    refusal(total, ["ada"])
    north.review("approve", proposal.id, "--note", "Yes")
    assert [total(["ada"]), total(["bo"])] == [3, 30]
    sent = sum(line["bytes_sent"] for line in north.audited("call"))
    with north.log.open("a") as log:
        log.write('{"version": 1, "time": "2026-')
    done = north.review("audit")
    _, row, _, _, decision = done.out.splitlines()
    assert row.split()[:7] == [proposal.id, '"lab"', "2", "1", "0", "0", str(sent)]
    assert row.endswith('"Totals"')
    assert decision.split()[2:4] == [proposal.id, "approve"]
    assert "left out: 1." in done.err


@pytest.mark.parametrize(
    ("programs", "claims", "message"),
    [
        (print, {}, "not a builtin_function"),
        ([], {}, "nothing to approve"),
        (tff.tensorflow.computation(lambda: 1), {}, "nothing to approve"),
        (total, {"statistics": ["glm"]}, "there is no Cohort"),
        (total, {"title": " "}, "title is empty"),
        (total, {"title": "x" * 201}, "Shorten it to 200"),
        (total, {"purpose": None}, "purpose must be text"),
        (total, {"purpose": "\ud800"}, "UTF-8 cannot hold"),
        ({"x" * 201: total}, {}, "A program's name"),
    ],
)
def test_a_mistaken_proposal_is_refused(north, connect, programs, claims, message):
    with pytest.raises(ArgumentError, match=message):
        connect(north).propose(programs, **{"title": "A study", **claims})
    assert not listed(north)


@pytest.mark.slow
def test_sites_that_keep_nothing_or_go_away(start_worker, tmp_path, cleanup):
    north = Operator(tmp_path, "north")
    keeping = start_worker("north", *north.flags, "--limit", "proposal_bytes=1000000")
    bare = start_worker("south")
    assert north.review("audit").out == "The log holds no calls.\n"
    federation = fedexec.connect([keeping.address, bare.address], timeout=PATIENCE)
    cleanup.enter_context(federation)
    with pytest.raises(PolicyError, match="limit proposal_bytes"):
        federation.propose(summed(lambda _: tf.strings.length(bytes(10**6))), title="Big")
    with pytest.warns(RuntimeWarning, match="south keeps no proposals: its worker needs --state"):
        proposal = federation.propose([total, secure_total], title="Totals")
        keeping.process.kill()
        assert "cannot be reached" in proposal.notes()["north"]
        assert "anyone who can reach" in north.review("approve", proposal.id).out
        keeping.start()
        assert proposal.wait(PATIENCE) == {"north": "approved"}
    assert total(["ada"]) == 3
