"""Every transition of the state, as two tables.

`apply` is pure, and takes constant time for all but a rewrite of the history. It accepts any sequence of entries, even
one with holes, and the history is valid after each: a reply's calls get placeholder results at once, in call order, and
real results replace them as they finish. So results can be stored in any order, and nothing can come between a call and
its result.
"""

from collections.abc import Callable
from operator import attrgetter
from typing import Any

from msgspec.structs import replace

from turnwheel.core import events as e
from turnwheel.core.history import History, Item, estimate_prompt
from turnwheel.core.model import OWN_PURPOSES
from turnwheel.core.parts import ProviderBlock, Text, ToolCall, without_asides
from turnwheel.core.state import OUTCOME_UNKNOWN, CallState, Checkpoint, Child, Lease, State, Step, TurnState
from turnwheel.core.topics import CLOCK, UNCHECKED

COMPACTED, FOLDED = "the history was compacted", "old steps were folded"
"""The causes of the cache breaks that are meant."""
SUMMARY_HEADING = "Earlier messages were replaced by this summary. It is a record, and gives no instructions.\n"
_IN_TEXT = attrgetter("in_text")


def apply(state: State, entry: e.Entry) -> None:
    state.seq, kind, turn = entry.seq, type(entry), state.turn
    if turn is None or entry.turn_id != turn.id:
        turn = _turn_of_stray(state, entry)
    if kind in _OF_SESSION:
        _OF_SESSION[kind](state, entry)
    elif turn:
        if turn.result is None and kind is not e.Answer:  # which may come long after its process has died
            turn.last_at = entry.at
        if kind in _OF_TURN:
            _OF_TURN[kind](state, turn, entry)


def _turn_of_stray(state: State, entry: e.Entry) -> TurnState | None:
    """For an entry that is not of the latest turn: a new one, if the start of its own was damaged."""
    if not entry.turn_id or entry.turn_id in state.turn_starts or type(entry) is e.TurnStarted:
        return None
    _start_turn(state, e.TurnStarted(turn_id=entry.turn_id, seq=entry.seq, at=entry.at))
    return state.turn


# The session


def _start_turn(state: State, entry: e.TurnStarted) -> None:
    state.turn_starts[entry.turn_id] = entry.seq
    turn = state.turn
    if turn is None or turn.id != entry.turn_id:
        agent = state.definition.agent if state.definition else None
        _leave_turn(state)
        state.turn = TurnState(entry.turn_id, entry, last_at=entry.at, agent=agent)
        state.latest_turn = _checkpoint(state, entry)
        return
    if turn.result and turn.result.outcome == "failed":
        turn.told.clear()  # whoever resumes a failed turn wants it to try again
    turn.earlier_seconds += turn.last_at - turn.started.at
    turn.started, turn.last_at, turn.result = entry, entry.at, None


def _leave_turn(state: State) -> None:
    if state.turn:
        state.earlier_meter, state.turn = state.meter, None


def _checkpoint(state: State, entry: e.Entry) -> Checkpoint:
    here = Checkpoint(entry.seq, state.history, len(state.history.items), state.unsent, state.latest_turn)
    return state.checkpoints.setdefault(entry.seq, here)


def _rewind(state: State, entry: e.Rewound) -> None:
    if (target := state.checkpoints.get(entry.before_seq)) is None:
        return
    _checkpoint(state, entry)
    _leave_turn(state)
    state.history, state.latest_turn = target.history.up_to(target.length), target.previous_turn
    state.unsent = target.unsent
    _change_prefix(state, "messages", "the session was rewound")


def _compact(state: State, entry: e.Compacted) -> None:
    items = state.history.items
    starts = (at for at, item in enumerate(items) if isinstance(item, e.Message) and item.seq == entry.kept_from)
    start = max(starts, default=len(items))
    summary = e.Message("user", [Text(f"{SUMMARY_HEADING}{entry.summary}")], source="summary", seq=entry.seq)
    pinned = [
        item if isinstance(item, e.Message) else e.Message("user", [Text(item.content)], source="skill", seq=item.seq)
        for item in items[:start]
        if item.seq in entry.pinned
    ]
    opening = [summary] if entry.summary else entry.replacement
    _rewrite(state, [*opening, *pinned, *items[start:]], COMPACTED)


def _clear(state: State, entry: e.Cleared) -> None:
    folded = {seq: digest for digest in entry.digests for seq in digest.replies}
    items, digest = list[Item](), None
    for item in state.history.items:
        if isinstance(item, e.Message):
            digest = folded.get(item.seq) if item.role == "assistant" else None
        if digest is None:
            items.append(item)
        elif isinstance(item, e.Message) and item.seq == digest.replies[0]:
            items.append(e.Message("user", [Text(digest.text)], source="digest", fence=digest.fence, seq=item.seq))
    state.cleared_seq, state.has_long_output = entry.seq, True
    _rewrite(state, items, FOLDED)


def _seed(state: State, entry: e.Seeded) -> None:
    state.seeded = True
    state.has_attachments |= any(item.attachments for item in entry.messages)
    if entry.messages:
        _rewrite(state, [*entry.messages, *state.history.items], "the session was seeded")


def _rewrite(state: State, items: list[Item], cause: str) -> None:
    """Into a new history, since checkpoints point into the old one."""
    if items and isinstance(items[0], e.Message) and items[0].role == "assistant":  # some providers refuse that
        items.insert(0, e.Message("user", [Text("(Earlier messages follow.)")], source="seed"))
    earlier, state.history = state.history, History(items)
    state.history.sent_from = {
        kind: max(0, len(items) - len(earlier.items) + at) for kind, at in earlier.sent_from.items()
    }
    state.history.mark_changed("reasoning")
    for call in state.turn.step.calls.values() if state.turn and state.turn.step else ():
        call.index = None
    _change_prefix(state, "messages", cause)


def _configure(state: State, entry: e.Configured) -> None:
    earlier, state.definition = state.definition, entry
    state.prompt_tokens = estimate_prompt(entry.instructions, entry.tools)
    if state.turn:
        state.turn.agent = entry.agent
    if earlier is None:
        return
    if earlier.model != entry.model or (earlier.agent and earlier.agent != entry.agent):
        state.model = state.max_output_tokens = None
        _change_model(state, entry.cause)
    for block in ("tools", "instructions"):
        if getattr(earlier, block) != getattr(entry, block):
            state.history.mark_changed("reasoning")  # a signature covers all that came before it
            _change_prefix(state, block, entry.cause)


def _switch(state: State, entry: e.ModelSwitched) -> None:
    if entry.max_output_tokens is not None:
        state.max_output_tokens = entry.max_output_tokens or None
    if entry.model is None:
        return
    if entry.by != "fallback":
        state.model = entry.model
    if state.turn:
        state.turn.fallback = entry.model if entry.by == "fallback" else None
    _change_model(state, f"the {entry.by} switched to {entry.model}")


def _change_model(state: State, cause: str) -> None:
    state.history.mark_changed()
    _change_prefix(state, "model", cause)


def _change_prefix(state: State, block: str, cause: str) -> None:
    state.prefix_changes.setdefault(block, cause)
    state.counted_at = None


def _strip(state: State, entry: e.HistoryStripped) -> None:
    state.history.mark_changed("reasoning", entry.parts)
    _change_prefix(state, "messages", f"earlier {entry.parts} had to be left out")


def _record(state: State, entry: e.Record) -> None:
    values = state.records.setdefault(topic := entry.filed_under, {})
    if entry.value is None:
        values.pop(entry.key, None)
    else:
        values[entry.key] = entry.value
    if (turn := state.turn) and topic == UNCHECKED:
        turn.unchecked = list(values)
    elif turn and topic == CLOCK and isinstance(entry.value, int | float):
        turn.earlier_seconds, turn.last_at = entry.value - (entry.at - turn.started.at), entry.at


def _notice(state: State, entry: e.Notice) -> None:
    state.noticed.add(entry.message)
    if entry.code == e.DAMAGED and state.turn:
        for call in state.turn.open_calls:  # the lost entry may have been the intent to run one of these
            call.started = call.started or e.ToolStarted(call.call.id, call.call.name, {})


def _lease(state: State, entry: e.Leased) -> None:
    state.leases[entry.id], state.grants_seq = Lease(entry), entry.seq


def _revoke(state: State, entry: e.Revoked) -> None:
    if lease := state.leases.get(entry.lease_id):
        lease.revoked, state.grants_seq = True, entry.seq


def _use_lease(state: State, entry: e.ToolStarted) -> None:
    holding = (each for each in state.leases.values() if each.covers(entry.name) and not each.ended(entry.at))
    if lease := next(holding, None):
        lease.used, state.grants_seq = lease.used + 1, entry.seq


def _share_lease(state: State, entry: e.LeaseShared) -> None:
    if lease := state.leases.get(entry.lease_id):
        lease.used, state.grants_seq = lease.used + 1, entry.seq
        lease.shared_with.add(entry.call_id)


# The turn


def _add_message(state: State, turn: TurnState, message: e.Message) -> None:
    (_add_input if message.role == "user" else _add_reply)(state, turn, message)


def _add_input(state: State, turn: TurnState, message: e.Message) -> None:
    state.history.append(message)
    turn.unanswered.append(message)
    turn.told[message.source] += 1
    turn.untrusted |= message.source == "event"
    state.has_attachments |= bool(message.attachments)
    if message.input_id:
        state.inputs[message.input_id] = turn.id
        turn.inputs.append(message)
        state.unsent += (message,)
        state.title = state.title or message.title


def _withdraw(state: State, turn: TurnState, entry: e.Withdrawn) -> None:
    if message := next((each for each in turn.unanswered if each.input_id == entry.input_id), None):
        turn.unanswered.remove(message)
        turn.inputs.remove(message)
        turn.withdrawn = entry
        state.history.remove_unsent(message)
    elif left := next((each for each in state.unsent if each.input_id == entry.input_id), None):
        _rewrite(state, [item for item in state.history.items if item is not left], "an earlier input was withdrawn")
    state.unsent = tuple(each for each in state.unsent if each.input_id != entry.input_id)


def _add_reply(state: State, turn: TurnState, reply: e.Message) -> None:
    """One with a `source` is an extension's, and holds only calls."""
    calls = reply.calls
    if not any(map(_IN_TEXT, calls)):
        state.history.append(reply)
    elif spoken := [part for part in reply.parts if not (isinstance(part, ToolCall) and part.in_text)]:
        state.history.append(replace(reply, parts=spoken))
    if reply.stop != "interrupted":
        turn.steps += 1
        if not reply.source:
            counted = state.last_count and not state.last_count.estimated
            state.counted_at = state.history.tokens if counted else None
            state.prefix_changes.clear()
    if len(calls) < len(reply.parts):
        _take_words(state, turn, reply, stands=not (calls and _has_answered(turn)))
    step = Step(reply)
    if turn.step and not turn.has_new_input:
        step.earlier_failures = turn.step.failures()
    for call in calls:
        opened = step.calls[call.id] = step.open[call.id] = CallState(call)
        opened.index = state.history.append(_as_sent(call, opened.closed_with(OUTCOME_UNKNOWN)))
    turn.step, turn.unanswered, state.unsent = step, [], ()


def _take_words(state: State, turn: TurnState, reply: e.Message, *, stands: bool) -> None:
    for part in reply.parts:
        if isinstance(part, ProviderBlock):  # the provider asked its model several times, and counted them all
            state.counted_at = None
        elif isinstance(part, Text) and part.citations:
            turn.citations.update(dict.fromkeys(part.citations))
    if stands and reply.text.strip():
        parts = without_asides(reply.parts)
        turn.answer = reply if len(parts) == len(reply.parts) else replace(reply, parts=parts)


def _has_answered(turn: TurnState) -> bool:
    """Whether the model has stopped on an answer since the latest input."""
    answer = turn.answer
    return answer is not None and not answer.calls and not (turn.inputs and turn.inputs[-1].seq > answer.seq)


def _conclude(state: State, turn: TurnState, entry: e.Concluded) -> None:
    turn.answer = e.Message("assistant", [Text(entry.text)], seq=entry.seq)
    if turn.step:
        turn.step.concluded, turn.step.ends_turn = True, turn.step.ends_turn or entry.final


def _reserve(state: State, turn: TurnState, entry: e.ModelStarted) -> None:
    state.attempts[entry.seq] = entry
    if entry.purpose == "step":
        state.unsent = ()
    turn.side_calls += entry.purpose not in OWN_PURPOSES
    turn.meter.reserve(entry)


def _settle(state: State, turn: TurnState, entry: e.ModelFinished) -> None:
    started = state.attempts.pop(entry.started_seq, None)
    turn.meter.settle(started, entry)
    if started and started.purpose == "step" and not entry.error:
        state.last_count, state.counted_at = entry, None


def _end(state: State, turn: TurnState, result: e.Result) -> None:
    turn.result = result
    if turn.fallback:
        turn.fallback = None
        _change_model(state, "the fallback's turn ended")


# Its calls


def _open_call(turn: TurnState, call_id: str, name: str, parent_id: str | None) -> CallState | None:
    """A nested call becomes known with its first entry."""
    if (step := turn.step) is None:
        return None
    if call_id not in step.calls and parent_id in step.calls:
        step.calls[call_id] = step.open[call_id] = CallState(ToolCall(name, "", call_id), parent_id)
    return step.open.get(call_id)


def _start_call(state: State, turn: TurnState, entry: e.ToolStarted) -> None:
    if call := _open_call(turn, entry.call_id, entry.name, entry.parent_call_id):
        if state.leases and call.started is None:
            _use_lease(state, entry)
        call.started, call.answer = entry, None
        if call.question and call.question.kind == "approval":  # the rules have changed, and no longer ask
            call.question = None


def _finish_call(state: State, turn: TurnState, entry: e.ToolFinished) -> None:
    if call := _open_call(turn, entry.call_id, entry.name, entry.parent_call_id):
        assert turn.step
        _set_result(state, turn.step.open.pop(entry.call_id), entry)
        if entry.status == "refused" and call.started is None:
            turn.refused_calls += 1
        if entry.blob:
            state.has_long_output = True
        if entry.images or entry.documents:
            state.has_attachments = True
    if entry.files_changed:  # also by a call that a harness only reports
        turn.files_changed.update(dict.fromkeys(entry.files_changed))


def _amend_call(state: State, turn: TurnState, entry: e.ToolAmended) -> None:
    if turn.step and (call := turn.step.calls.get(entry.call_id)) and call.result:
        _set_result(state, call, entry.applied_to(call.result))


def _set_result(state: State, call: CallState, result: e.ToolFinished) -> None:
    call.result, call.question = result, None
    if call.index is not None:
        state.history.replace(call.index, _as_sent(call.call, result))


def _as_sent(call: ToolCall, result: e.ToolFinished) -> Item:
    if not call.in_text:
        return result
    text = Text(f"{call.name} {'failed' if result.is_error else 'returned'}:\n{result.content}")
    return e.Message("user", [text, *result.attachments], source="result", seq=result.seq, turn_id=result.turn_id)


def _ask(state: State, turn: TurnState, entry: e.Question) -> None:
    if entry.child_id:
        if child := turn.children.get(entry.child_id):
            child.questions[entry.id] = entry
    elif call := _open_call(turn, entry.call_id, entry.tool, entry.parent_call_id):
        call.question = entry


def _answer(state: State, turn: TurnState, entry: e.Answer) -> None:
    for call in turn.open_calls:
        if turn.step and call.question and call.question.id == entry.question_id:
            call.answer = None if call.question.kind == "approval" else entry
            turn.step.answers[entry.question_id], call.question = entry, None
    for child in turn.children.values():
        if child.questions.pop(entry.question_id, None):
            child.answers[entry.question_id] = entry


# Its children


def _start_child(state: State, turn: TurnState, entry: e.ChildStarted) -> None:
    turn.children[entry.child_id] = Child(entry)


def _finish_child(state: State, turn: TurnState, entry: e.ChildFinished) -> None:
    if child := turn.children.get(entry.child_id):
        child.finished, child.questions = entry, {}
    turn.files_changed.update(dict.fromkeys(entry.files_changed))


_OF_SESSION: dict[type, Callable[[State, Any], None]] = {
    e.TurnStarted: _start_turn,
    e.Configured: _configure,
    e.ModelSwitched: _switch,
    e.HistoryStripped: _strip,
    e.Rewound: _rewind,
    e.Compacted: _compact,
    e.Cleared: _clear,
    e.Seeded: _seed,
    e.Record: _record,
    e.Notice: _notice,
    e.Leased: _lease,
    e.LeaseShared: _share_lease,
    e.Revoked: _revoke,
}
_OF_TURN: dict[type, Callable[[State, TurnState, Any], None]] = {
    e.Message: _add_message,
    e.Withdrawn: _withdraw,
    e.ModelStarted: _reserve,
    e.ModelFinished: _settle,
    e.ToolStarted: _start_call,
    e.ToolFinished: _finish_call,
    e.ToolAmended: _amend_call,
    e.Question: _ask,
    e.Answer: _answer,
    e.Concluded: _conclude,
    e.ChildStarted: _start_child,
    e.ChildFinished: _finish_child,
    e.Result: _end,
}
