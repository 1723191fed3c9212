"""Trials through the HTTP API. Each life is a server, or a Temporal worker behind one. Neither is ever told to go on
with a turn that a kill cut short."""

import random
import signal
import threading
import time
from types import MappingProxyType

from chaos.client import TOKEN, Client
from chaos.processes import KILLED, PATIENCE_SECONDS
from chaos.record import mark_of
from chaos.stage import backends
from chaos.trial import Trial

_VARIABLES = {"TURNWHEEL_TOKEN": TOKEN}


class ServerTrial(Trial):
    disturbances = MappingProxyType({"steer": 5, "send": 2, "cancel": 2, "SIGTERM": 3})

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self._port = backends().free_port()
        self._client = Client(self._port, self.record.mishaps.append)
        self._whim = random.Random(self._chance.random())
        self._has_session, self._has_paused, self._is_done = (threading.Event() for _ in range(3))
        self._threads, self._errands = [], []

    def _arguments(self):
        return ["serve", "--port", str(self._port)]

    def _prepare(self, provider):
        super()._prepare(provider)
        self._threads = [_started(self._attend), _started(self._follow)]

    def _next_life(self):
        statuses = (0, *[1] * self._stage.setting.outages)  # an outage may begin before it has reached the store
        life, command = self._live([*self._arguments(), *self._limit_flags()], statuses, variables=_VARIABLES)
        if life.status == 1 and not command.errors.startswith("turnwheel: Cannot use the store"):
            self.record.mishaps.append(f"turnwheel {life.arguments[0]} gave up: {command.errors[-3000:]}")

    def _act(self, name, _):
        self._errands.append(_started(self._post, name))

    def _finish(self):
        life, command = self._begin_life([*self._arguments(), *self._limit_flags()], variables=_VARIABLES)
        if not (self.record.has_failed or self._is_done.wait(PATIENCE_SECONDS)):
            self.record.mishaps.append("the session could not be finished")
            command.signal(signal.SIGUSR1)
        self._client.closed.set()
        self._has_session.set()
        self._stop(command)
        life.status, life.ended_at = command.status, time.time()
        for thread in (*self._threads, *self._errands):
            thread.join(PATIENCE_SECONDS)

    def _stop(self, command):
        command.signal(signal.SIGTERM)
        self._reap(command, 0, -signal.SIGTERM)

    # The user, on threads of their own

    def _request(self, method, path="", **body):
        self._has_session.wait()
        return self._client.request(method, f"/{self.record.root}{path}", **body)

    def _post(self, verb):
        text = f"{verb.title()} {next(self._serials)}."
        body = {"text": text, "key": text} if verb in ("send", "steer") else {}
        status, answer, _ = self._request("POST", f"/{verb}", **body)
        if body and status and status < 300:
            self.record.accepted_inputs.append(text)
            return answer["turn_id"]
        return None

    def _follow(self):
        self._has_session.wait()
        for event in self._client.events(self.record.root):
            self._witness(event, self.record.lives[-1])
            if event["type"] == "result":
                self._has_paused.set()

    def _attend(self):
        if created := self._client.request("POST", "")[1]:
            self.record.root = created["id"]
        self._has_session.set()
        last_turn = None
        while not self._client.closed.is_set():
            self._has_paused.clear()
            is_quiet = self._model.calm and not any(errand.is_alive() for errand in self._errands)
            status, session, _ = self._request("GET")
            result = session["result"] or {} if status == 200 else {}
            if status != 200 or (session["state"] == "idle" and session["queued"]):
                pass
            elif session["state"] == "waiting":
                for question in session["questions"]:
                    self._answer(question)
            elif session["state"] == "idle":
                if last_turn and result.get("turn_id") == last_turn and result["outcome"] == "completed":
                    self._is_done.set()
                    return
                turn = self._go_on(result.get("outcome"))
                last_turn = turn if is_quiet else None
            self._has_paused.wait(0.5)

    def _go_on(self, outcome):
        if outcome == "budget_exhausted" and self._token_limit == self.record.lives[-1].token_limit:
            self._raise_limit(self._allowance)  # for the next process
        can_resume = outcome in ("failed", "budget_exhausted") and not self._model.calm
        return self._post("resume" if can_resume and self._whim.random() < 0.8 else "send")

    def _answer(self, question):
        verdict = self._whim.choice(({"allow": True},) * 2 + ({"allow": True, "always": True}, {"allow": False}))
        status, _, is_in_doubt = self._request("POST", "/answer", question_id=question["id"], **verdict)
        if verdict["allow"] and (is_in_doubt or (status and status < 300)):
            self.record.allowed.add(mark_of(question["arguments"]))


class WorkerTrial(ServerTrial):
    disturbances = MappingProxyType({**ServerTrial.disturbances, "server killed": 2})

    def _queue_flags(self):
        return ["--temporal", self._stage.temporal, "--task-queue", self._work.parent.name]

    def _arguments(self):
        return ["worker", *self._queue_flags()]

    def _start_server(self):
        self._server = self._start(*super()._arguments(), *self._queue_flags(), variables=_VARIABLES)

    def _next_life(self):
        if not self.record.lives:
            self._start_server()
        super()._next_life()

    def _act(self, name, command):
        if name != "server killed":
            super()._act(name, command)
            return
        self._server.signal(signal.SIGKILL)
        self._reap(self._server, KILLED)
        self._stage.await_store()  # without which a server does not start
        self._start_server()

    def _stop(self, command):
        super()._stop(command)
        super()._stop(self._server)


def _started(function, *arguments):
    thread = threading.Thread(target=function, args=arguments, daemon=True)
    thread.start()
    return thread
