"""A model for a tree of sessions, which goes by the history alone and so behaves the same after any interruption."""

from itertools import pairwise


def playing(**parts):
    """Each session's steps, by its first prompt. Once they run out, it repeats the last thing that it was told."""

    def reply(request):
        own = [item.kind in ("assistant", "call") for item in request.items]
        spoken = sum(now and not before for before, now in pairwise([False, *own]))
        steps = parts[request.texts("user")[0]]
        return steps[spoken] if spoken < len(steps) else request.items[-1].text

    return reply
