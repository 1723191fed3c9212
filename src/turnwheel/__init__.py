"""A runtime for LLM agents that can be killed, steered or cancelled at any moment, and loses nothing."""

__version__ = "0.2.0"

TYPE_CHECKING = False  # importing `typing` for this would slow every start
if TYPE_CHECKING:
    from turnwheel import events as events
    from turnwheel.api import *  # noqa: F403
else:

    def _api():
        import gc

        if pause := gc.isenabled():  # all that an import makes stays alive, so each collection would be for nothing
            gc.disable()
        try:
            return __import__("turnwheel.api").api
        finally:
            if pause:
                gc.enable()

    def __getattr__(name):
        if name[0].isupper() or name in ("tool", "wait", "__all__"):
            api = _api()
            if name in (*api.__all__, "__all__"):
                return globals().setdefault(name, getattr(api, name))
        if name == "events":
            return __import__("turnwheel.events").events
        raise AttributeError(f"module 'turnwheel' has no attribute {name!r}")

    def __dir__():
        return list({*globals(), *__getattr__("__all__")})
