"""The promises of docs/architecture.md, as checks of a record. Each yields what it finds broken."""

import itertools
import re
from collections import Counter, defaultdict

from chaos.record import ROOT, mark_of, text_of

_CAUSES_OF_REWRITE = ("cleared", "compacted", "configured", "history_stripped", "model_switched")
_WITH_EFFECTS = ("exec_command", "apply_patch")
_SUCCESS = re.compile('"exit_code": ?0|^Edited ')
_SIGNS_OF_A_FAULT = re.compile("RAN TWICE|would not take the same course|script_lost|member_failed|internal_error")


def nothing_acknowledged_is_lost(record):
    stored = {(entry["session_id"], entry["seq"]): entry for entry in record.entries()}
    for event in (event for life in record.lives for event in life.events):
        entry = event["event"] if event["type"] == "child_event" else event
        if entry.get("seq") and stored.get(place := (entry["session_id"], entry["seq"])) != entry:
            yield f"{place} was printed as {entry}, and is stored as {stored.get(place)}"
    inputs = Counter(text_of(entry) for entry in record.entries("message") if entry.get("input_id"))
    inputs.update(each["text"] for result in record.entries("result") for each in result["undelivered"])
    yield from (f"the input {text!r} was accepted, and is gone" for text in record.accepted_inputs if not inputs[text])
    yield from (f"the input {text!r} was taken {count} times" for text, count in inputs.items() if count > 1)


def no_effect_runs_twice(record):
    marks = Counter(line.split()[1] for line in record.effects)
    yield from (f"{mark} ran {count} times" for mark, count in marks.items() if count > 1)
    started, finished = {}, {}
    for entry in record.entries("tool_started", "tool_finished"):
        if (call := (entry["session_id"], entry["call_id"])) in finished:
            yield f"{call} had finished, and then has a {entry['type']}"
        (started if entry["type"] == "tool_started" else finished)[call] = entry
    commands = {call: mark_of(entry["arguments"]) for call, entry in started.items() if entry["name"] in _WITH_EFFECTS}
    yield from (f"{mark} ran with no stored intent" for mark in marks.keys() - commands.values())
    for call, mark in commands.items():
        output = finished.get(call, {}).get("output", "")
        if ("Nothing ran" in output and marks[mark]) or (_SUCCESS.search(output) and not marks[mark]):
            yield f"{mark} ran {marks[mark]} times, and its result is {output!r}"
    tasks = Counter(entry["task"] for entry in record.entries("child_started"))
    yield from (f"{count} children were started for {task!r}" for task, count in tasks.items() if count > 1)


def every_request_is_valid(record):
    yield from record.rejections
    for session, log in record.logs.items():
        for opening, closing, key in (
            ("tool_started", "tool_finished", "call_id"),
            ("child_started", "child_finished", "child_id"),
        ):
            opened, closed = ({entry[key] for entry in log if entry["type"] == kind} for kind in (opening, closing))
            yield from (f"{session} has no {closing} for {each}" for each in opened - closed)
        ends = [entry for entry in log if entry["type"] in ("turn_started", "result")]
        if ends and ends[-1].get("outcome", "suspended") in ("waiting", "suspended"):
            yield f"{session} was left unfinished"


def history_only_grows(record):
    sessions = {entry["task"].split()[2].rstrip(":"): entry["child_id"] for entry in record.entries("child_started")}
    sessions[ROOT] = record.root
    conversations = defaultdict(list)
    for request in sorted(record.requests):
        conversations[request.conversation].append(request)
    for name, requests in conversations.items() if record.logs else ():
        log = record.logs.get(sessions.get(name, name), [])
        # The first is the definition that the session began with.
        causes = [entry["at"] for entry in log if entry["type"] in _CAUSES_OF_REWRITE][1:]
        given_up = [entry["at"] for entry in log if entry.get("error") == "interrupted"]
        for earlier, later in itertools.pairwise(requests if name else ()):
            if later.history.startswith(earlier.history):
                continue
            if not causes or causes[0] > later.at:
                at = next(
                    n
                    for n, pair in enumerate(zip(earlier.history, f"{later.history}\0", strict=False))
                    if len(set(pair)) > 1
                )
                was, now = (each.history[max(0, at - 80) : at + 120] for each in (earlier, later))
                yield f"in {name}, with no entry to say why, {was!r} became {now!r}"
            # The provider may read a request only after it was given up, and the history has changed again.
            sent_by = next((at for at in given_up if earlier.at < at < later.at), later.at)
            causes = [at for at in causes if at > sent_by]


def limits_hold_before_the_money_is_spent(record):
    """The root's log pays for the whole tree. Output is left out of what was spent, since it may not have arrived."""
    reservations = [entry["at"] for entry in record.logs.get(record.root, ()) if entry["type"] == "model_started"]
    spent = 0
    for number, request in enumerate(sorted(record.requests), 1):
        if sum(at <= request.at for at in reservations) < number:
            yield f"request {number} was sent with no reservation"
            return
        limit = record.lives[request.life].token_limit
        if limit and (most := spent + request.input_tokens + (request.output_cap or limit)) > limit:
            yield f"request {number} could take the session to {most} tokens, of {limit}"
            return
        spent += request.input_tokens * request.billed


def one_gate(record):
    forbidden = {"deny", "broken", "outside", *["rewrite"] * record.rewrites}
    for kind, mark in map(str.split, record.effects):
        if kind in forbidden or (kind == "ask" and mark not in record.allowed):
            yield f"the {kind} call {mark} ran"


def nothing_else_goes_wrong(record):
    yield from record.mishaps
    for entry in record.entries("tool_finished", "notice", "result", "child_finished"):
        if _SIGNS_OF_A_FAULT.search(str(entry)):
            yield str(entry)


CHECKS = (
    nothing_acknowledged_is_lost,
    no_effect_runs_twice,
    every_request_is_valid,
    history_only_grows,
    limits_hold_before_the_money_is_spent,
    one_gate,
    nothing_else_goes_wrong,
)


def violations(record):
    return [(check.__name__, found) for check in CHECKS for found in check(record)]
