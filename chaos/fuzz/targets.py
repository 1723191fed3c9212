"""Each target takes `Choices`, and raises if the property in its docstring fails."""

from chaos.fuzz.imports import imports
from chaos.fuzz.rules import patterns, scripts
from chaos.fuzz.streams import errors, events, replies
from chaos.fuzz.texts import fence, final

TARGETS = {target.__name__: target for target in (events, replies, errors, patterns, scripts, fence, final, imports)}
