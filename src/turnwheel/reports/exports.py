"""The formats that a session is exported in."""

from turnwheel.core.store import Store
from turnwheel.reports.html import export_html
from turnwheel.reports.jsonl import export_session
from turnwheel.reports.markdown import export_markdown


async def exported(store: Store, session_id: str, kind: str) -> bytes:
    """`kind` is `jsonl`, `html` or `markdown`."""
    if kind == "jsonl":
        return b"".join([line async for line in export_session(store, session_id)])
    return (await (export_html if kind == "html" else export_markdown)(store, session_id)).encode()
