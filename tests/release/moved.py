"""The tests here never change, so a private module that they import is found under its old name too."""

import inspect
import sys
import typing

from turnwheel.agent import workspace

sys.modules["turnwheel.defaults"] = workspace

# They read the source of a class's bases too, and from Python 3.12 Generic is written in C.
source_of = inspect.getsource
inspect.getsource = lambda each: "" if each is typing.Generic else source_of(each)
