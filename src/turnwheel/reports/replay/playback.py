"""The outside world as the driver meets it in a replay: the model, the tools, the user, the inbox and the store."""

from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Sequence
from typing import Any, NoReturn

from msgspec.structs import replace

from turnwheel.core import events as e
from turnwheel.core.context import TurnContext
from turnwheel.core.decide import AskModel, Choice, Review
from turnwheel.core.definition import Definition
from turnwheel.core.ending import Ending, EndTurn
from turnwheel.core.extension import Call, Extension, Seams
from turnwheel.core.log import Log
from turnwheel.core.model import Reply, Request
from turnwheel.core.store import SessionInfo
from turnwheel.core.supervisor import supervise
from turnwheel.core.tool import Output
from turnwheel.core.transitions import apply
from turnwheel.reports.recording import Recording
from turnwheel.reports.replay import differences
from turnwheel.reports.replay.allowances import Allowances
from turnwheel.reports.replay.differences import Change, Difference
from turnwheel.reports.replay.player import Player
from turnwheel.reports.replay.recorded_log import RecordedLog
from turnwheel.reports.replay.standins import Cast
from turnwheel.stores.memory import MemoryStore

_OVER = Ending("cancelled", cause="replay")


class Playback(Extension):
    """It is the innermost extension, and lets nothing proceed."""

    def __init__(self, agent: Definition, recording: Recording, approved: Collection[str]) -> None:
        self.steps = 0
        self.difference: Difference | None = None
        self._recorded, self._cast = RecordedLog(recording.entries), Cast(agent.seams)
        self.allowances = Allowances(self._cast)
        self._original = agent
        self._agent = agent.replace(store=MemoryStore(), on_question=self._answer, around_work=None)
        self._log = _Log(self._agent, recording.info.id, self._write)
        self._player = Player(self._recorded, self._cast, self._log.state)
        self._approved_tools = {rule.partition("(")[0] for rule in approved}
        self._result: e.Result | None = None

    async def turns(self, deps: Any, ancestors: tuple[TurnContext, ...]) -> AsyncIterator[TurnContext]:
        """Replay each turn that made a request. Yields those that were the same, as their children would see them."""
        await self._log.store.create(SessionInfo.new(self._log.id))
        left = {exchange.turn_id for exchange in self._recorded.requests.values()}
        while self._recorded.next:
            self._player.play_next()
            if (progress := self._log.state.turn) and progress.id in left:
                left.remove(progress.id)
                self._turn = _Turn(self._agent, self._log, deps, self._catch_up, self._settle_definition, self._recast)
                self._turn.ancestors = ancestors
                await self._run(self._turn)
                if self.difference:
                    return
                yield TurnContext(self._original, self._log, deps)

    def _recast(self, own: Seams) -> Seams:
        """For the agent that has the session now."""
        self._cast.sort(own)
        seams = Seams([*self._cast.extensions, self])
        seams.around_call, seams.after_call = [self], []  # what the others did is in the recorded result
        return seams

    async def _run(self, turn: TurnContext) -> None:
        self._player.play_opening(turn.id)
        await supervise(turn, keep_prompt=False)
        if self._result and self._result.cause != _OVER.cause:
            upcoming = self._player.play_on(turn)
            self._note(differences.in_ending(upcoming, self._recorded.results.get(turn.id), self._result))

    async def _catch_up(self) -> e.Entry | None:
        turn, player = self._turn, self._player
        upcoming = player.play_on(turn)
        if player.redefined:
            player.redefined = False
            await turn.configure("the recording did")
        result = self._recorded.results.get(turn.id)
        if not (upcoming or player.calls_left(turn) or (result and result.outcome == "completed")):
            raise EndTurn(_OVER)  # something other than the model stopped the recording here
        return upcoming

    def _settle_definition(self) -> None:
        """If only our built-ins have changed, the turn goes on with the definition that it was recorded with."""
        recorded, now = self._cast.recorded, self._log.state.definition
        if recorded and now and self.allowances.definition(self._turn, recorded, now):
            apply(self._log.state, replace(recorded, model=now.model, agent=now.agent, seq=now.seq))

    # The model, the tools and the user

    async def choose(self, turn: TurnContext, choice: Choice) -> Choice:
        """An extension that is only played may have chosen otherwise."""
        upcoming = self._recorded.next_in(turn.id)
        if len(turn.seams.choose) > 1 or (upcoming and upcoming.seq not in self._recorded.requests):
            return choice
        return AskModel(text_only=False) if upcoming else Review()

    async def around_model(
        self, turn: TurnContext, request: Request, proceed: Callable[[Request], Awaitable[Reply]]
    ) -> Reply:
        if request.purpose != "step":
            self._stop(Change("an extension that runs in replays asks a model, and no log has such answers"))
        start, upcoming = turn.progress.started, await self._catch_up()
        while turn.progress.started is not start and upcoming and upcoming.seq not in self._recorded.requests:
            self._player.play_next()  # after a resume, extensions spoke a second time
            upcoming = await self._catch_up()
        if upcoming is None:
            self._stop(Change("the agent would make another request"))
        if (exchange := self._recorded.requests.get(upcoming.seq)) is None:
            self._stop(differences.message_gone(upcoming))
        logged, exact = self._cast.recorded, not self._cast.alters_requests
        self._check(differences.in_request(exchange.attempt, logged, turn.state.history, request, exact=exact))
        self.steps += 1
        if exchange.reply is None:
            raise EndTurn(_OVER)
        while self._recorded.next is not exchange.reply:
            self._player.play_next()
        return Reply(exchange.reply.parts)

    async def rewrite_call(self, turn: TurnContext, call: Call) -> dict[str, Any] | None:
        started = self._recorded.calls[call.id].started
        return started.arguments if started and self._cast.rewrites_calls else None

    async def around_call(self, turn: TurnContext, call: Call, proceed: Callable[[], Awaitable[Output]]) -> Output:
        return Output()  # `_write` puts the recorded result in its place

    async def _answer(self, question: e.Question) -> e.Answer:
        theirs, tool = self._recorded.calls[question.call_id], question.tool
        if theirs.answer and theirs.answer.always:
            self._approved_tools.add(tool)
        excused = theirs.asked or tool in self._approved_tools or self._cast.has_other_judges(self._turn, tool)
        if not (theirs.answer or (theirs.started and excused)):
            self._note(Change(f"a call to {tool} would need approval", [], [question.prompt]))
        return theirs.answer or e.Answer(allow=True)

    # The store

    def _write(self, entry: e.Entry) -> e.Entry:
        if self._turn.closed:  # the driver is closing the turn, which the recording will do in its own way
            self._result = entry if isinstance(entry, e.Result) else None
        elif self.difference:
            raise EndTurn(_OVER)
        elif isinstance(entry, e.Configured | e.Record):
            apply(self._log.state, entry)
        elif recorded := self._counterpart(entry):
            self._player.play(entry := recorded)
        return entry

    def _counterpart(self, ours: e.Entry) -> e.Entry | None:
        """What to apply in its place. Ends the turn if the recording has something else."""
        match ours:
            case e.Message(role="assistant", source=""):
                return self._recorded.take()  # the reply that `around_model` stopped at
            case e.Message():
                upcoming, unanswered = self._player.play_on(self._turn), self._turn.progress.unanswered
                if ours.source not in self._cast.speakers and any(each.parts == ours.parts for each in unanswered):
                    return None  # it has been played, since nothing showed whose it was
                if (change := differences.in_message(upcoming, ours)) and not self.allowances.message(upcoming, ours):
                    self._stop(change)
                return self._recorded.take()
            case e.ToolStarted():
                self._check(differences.in_start(theirs := self._recorded.calls[ours.call_id], ours))
                return theirs.started
            case e.ToolFinished():
                theirs = self._recorded.calls[ours.call_id]
                change = None if ours.call_id in self._turn.running_calls else differences.in_refusal(theirs, ours)
                if change and (theirs.started or not self.allowances.answer(self._turn, theirs.result, ours)):
                    self._stop(change)
                return theirs.result
            case e.Withdrawn():
                self._stop(Change("the input would be refused", [], [ours.reason]))
        return ours

    def _check(self, change: Change | None) -> None:
        if change:
            self._stop(change)

    def _stop(self, change: Change) -> NoReturn:
        self._note(change)
        raise EndTurn(_OVER)

    def _note(self, change: Change | None) -> None:
        if change and not self.difference:
            request, turn, checkpoint = self._recorded.next_request(self._turn.id), 0, self._log.state.latest_turn
            while checkpoint:
                turn, checkpoint = turn + 1, checkpoint.previous_turn
            child = self._log.id if self._turn.ancestors else None
            self.difference = Difference(child, turn, request, change.reason, change.diff())


class _Log(Log):
    def __init__(self, agent: Definition, session_id: str, write: Callable[[e.Entry], e.Entry]) -> None:
        super().__init__(agent.store, session_id, agent.secrets)
        self._write = write

    async def write(self, entries: Sequence[e.Entry], turn_id: str, consume: object, spend: object) -> list[e.Entry]:
        place: dict[str, Any] = {"turn_id": self.state.turn.id if self.state.turn else "", "seq": self.state.seq}
        return [self._write(replace(self.secrets.clean(entry), **place)) for entry in entries]


class _Turn(TurnContext):
    def __init__(
        self,
        agent: Definition,
        log: Log,
        deps: Any,
        catch_up: Callable[[], Awaitable[object]],
        configured: Callable[[], None],
        recast: Callable[[Seams], Seams],
    ) -> None:
        self._catch_up = catch_up
        self._configured = configured
        self._recast = recast
        super().__init__(agent, log, deps)
        self.seams = recast(self.agent.seams)

    def become(self, name: str) -> None:
        super().become(name)
        self.seams = self._recast(self.agent.seams)

    async def configure(self, cause: str, *, keep_prompt: bool = False) -> None:
        await super().configure(cause, keep_prompt=keep_prompt)
        self._configured()

    async def take_mail(self, *, steers: bool = False) -> bool:
        """The driver looks for mail wherever the outside may have a say, so this is where the recording has its own."""
        waiting = len(self.progress.unanswered)
        await self._catch_up()
        return len(self.progress.unanswered) > waiting
