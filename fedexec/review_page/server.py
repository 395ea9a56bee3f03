"""Serves the pages on loopback, and takes the decisions that are made on them."""

from __future__ import annotations

import contextlib
import socket
import time

import flask
import waitress
from flask import request, session
from flask.typing import ResponseReturnValue
from werkzeug.exceptions import HTTPException, SecurityError

from fedexec.concurrency.threads import start_thread
from fedexec.errors import ArgumentError, FedexecError
from fedexec.policy.consent import study as states
from fedexec.policy.consent.activity import LogReader
from fedexec.policy.consent.review import Changed, Review
from fedexec.policy.consent.study import DECISIONS, Study
from fedexec.review_page import access, pages
from fedexec.review_page.site_text import describe_site

_HOST = "127.0.0.1"
_MOST_BYTES = 2**16
_FOLLOW_SECONDS = 5
_NO_STUDY = "There is no such study here. Choose one from the list of studies."
_OTHER_HOST = "Open this page as 127.0.0.1 or localhost. From another machine, use an SSH tunnel."


def serve(review: Review, port: int) -> None:
    """Returns at Ctrl-C."""
    try:
        listening = socket.create_server((_HOST, port))
    except (OSError, OverflowError) as error:
        raise ArgumentError(
            f"Cannot serve the page on port {port} ({error}). Choose another --port, or --port 0 "
            "for any free one."
        ) from None
    log = LogReader()

    def catch_up() -> None:
        with contextlib.suppress(FedexecError):  # The page says so.
            log.read(review.audit_log)

    def follow() -> None:
        while True:
            time.sleep(_FOLLOW_SECONDS)
            catch_up()

    print("Reading the audit log.", flush=True)
    catch_up()  # Now and then again, so that no page waits for a long log.
    start_thread(follow, name="audit-log")
    app = _application(review, log)
    link = f"http://{_HOST}:{listening.getsockname()[1]}/?token={access.protect(app)}"
    server = waitress.create_server(app, sockets=[listening], max_request_body_size=_MOST_BYTES)
    print(
        f"Whoever has this link can decide on studies, until you press Ctrl-C:\n{link}", flush=True
    )
    server.run()


def _application(review: Review, log: LogReader) -> flask.Flask:
    app = flask.Flask(__name__, static_folder=None)

    @app.get("/")
    def studies() -> str:
        return pages.studies(review.anew(), request.args)

    @app.get("/studies/<study_id>")
    def study(study_id: str) -> str:
        site, done = review.anew(), flask.get_flashed_messages(category_filter=[study_id])
        return pages.study(site, _find(site, study_id), session, done=bool(done))

    @app.post("/studies/<study_id>")
    def decide(study_id: str) -> ResponseReturnValue:
        site = review.anew()
        _find(site, study_id)
        try:
            _decide(site, study_id)
        except FedexecError as error:
            form = {**request.form, "form_token": session["form_token"]}
            page = pages.study(site.anew(), _find(site, study_id), form, error=str(error))
            return page, {Changed: 409, ArgumentError: 400}.get(type(error), 500)
        flask.flash("done", study_id)
        return flask.redirect(f"/studies/{study_id}", 303)

    @app.get("/activity")
    def activity() -> str:
        return pages.activity(review.anew(), log, request.args)

    @app.get("/site")
    def this_site() -> str:
        return pages.render("site", site=describe_site(review.anew(), stays_here=True))

    @app.get("/report")
    @app.get("/studies/<study_id>/report")
    def report(study_id: str | None = None) -> flask.Response:
        site = review.anew()
        text, _ = pages.report(site, log, None if study_id is None else _find(site, study_id))
        name = f"study-{study_id}" if study_id else "all-studies"
        disposition = f"attachment; filename={name}-{states.now().date()}.html"
        return flask.Response(text, headers={"Content-Disposition": disposition})

    @app.errorhandler(HTTPException)
    def refuse(error: HTTPException) -> ResponseReturnValue:
        text = _OTHER_HOST if isinstance(error, SecurityError) else error.description
        page = pages.render("message", text=text, has_session="form_token" in session)
        return page, error.code or 500

    @app.errorhandler(FedexecError)
    def fail(error: FedexecError) -> ResponseReturnValue:
        text = f"{error} Show this to whoever runs the worker."
        return pages.render("message", text=text, has_session=True), 500

    return app


def _find(review: Review, study_id: str) -> Study:
    return review.store.find(study_id) or flask.abort(404, _NO_STUDY)


def _decide(review: Review, study_id: str) -> None:
    form = request.form
    verb, name = form.get("decision"), " ".join(form.get("name", "").split())
    if verb not in DECISIONS:
        raise ArgumentError("Nothing was decided. Press the button of your decision.")
    if not name:
        raise ArgumentError("Nothing was decided. Give your name, which the record needs.")
    states.check_text("Your name", name, pages.LONGEST_NAME)
    session["name"] = name
    until = states.day(form["until"]) if verb == "approve" and form.get("until") else None
    note = form.get("note", "").replace("\r\n", "\n").strip()
    review.decide(study_id, verb, note, until, name=name, shown=form.get("shown", ""))
