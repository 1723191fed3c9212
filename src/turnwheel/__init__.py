"""A runtime for LLM agents that can be killed, steered or cancelled at any moment, and loses nothing."""

__version__ = "0.2.0"

TYPE_CHECKING = False  # importing `typing` for this would slow every start
if TYPE_CHECKING:
    from turnwheel import events as events
    from turnwheel.api import *  # noqa: F403
else:

    def _import_api():
        """All that an import makes stays alive, so the collector's walks over it would be for nothing."""
        import gc

        if not gc.isenabled():
            return __import__("turnwheel.api").api
        gc.disable()
        try:
            return __import__("turnwheel.api").api
        finally:
            if not gc.get_freeze_count():  # what the program has frozen must stay so
                gc.freeze()
                gc.unfreeze()  # into the oldest generation, which spares it the young collections too
            gc.enable()

    def __getattr__(name):
        if name[0].isupper() or name in ("tool", "wait", "__all__"):
            api = globals().get("api") or _import_api()  # an import binds it here
            if name in (*api.__all__, "__all__"):
                return globals().setdefault(name, getattr(api, name))
        if name == "events":
            return __import__("turnwheel.events").events
        raise AttributeError(f"module 'turnwheel' has no attribute {name!r}")

    def __dir__():
        return list({*globals(), *__getattr__("__all__")})
