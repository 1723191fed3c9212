"""The ways in which a server refuses a request, and the status and code that a client gets for each."""

from turnwheel.core.errors import SessionBusyError, SessionNotFoundError, StoreError, TurnwheelError, UsageError


class UnauthorizedError(TurnwheelError):
    """There is no token, or it is not known."""


class ForbiddenError(TurnwheelError):
    """The caller, or the site that it comes from, may not do this."""


class NotFoundError(TurnwheelError):
    """For a caller, another's session is one that does not exist."""


class TooLargeError(TurnwheelError):
    """The request is over a limit by itself, so sending it again is no use."""


class TooSlowError(TurnwheelError):
    """The request's body did not arrive in time."""


class TooManyError(TurnwheelError):
    """A limit is reached for now."""


class UnavailableError(TurnwheelError):
    """The server is stopping, or cannot reach something that it needs."""


class StoppingError(UnavailableError):
    def __init__(self) -> None:
        super().__init__("The server is stopping. Try again once it is back.")


_REFUSALS: dict[type[TurnwheelError], tuple[int, str]] = {
    UnauthorizedError: (401, "unauthorized"),
    ForbiddenError: (403, "forbidden"),
    NotFoundError: (404, "not_found"),
    SessionNotFoundError: (404, "not_found"),
    TooSlowError: (408, "too_slow"),
    SessionBusyError: (409, "busy"),
    TooLargeError: (413, "too_large"),
    TooManyError: (429, "too_many"),
    UnavailableError: (503, "unavailable"),
    StoreError: (503, "store_error"),
    UsageError: (400, "bad_request"),
}


def status_and_code(error: TurnwheelError) -> tuple[int, str]:
    return next((answer for kind, answer in _REFUSALS.items() if isinstance(error, kind)), (409, "conflict"))
