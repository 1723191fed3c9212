# ruff: noqa: RUF001 - the chat's own prompt mark
import json

import psutil
from helpers import shell, wait_for
from terminals import ENTER, ESC, IDLE, TAB, UP, control

from turnwheel.testing import call
from turnwheel.testing.script import Error

COMMANDS = "help model mode compact context cost diff rewind fork resume new export tools ps quit"


def test_before_the_first_turn_nothing_is_sent_or_stored(chat, inline, provider):
    term = chat().say("/help", "Ctrl-J")
    assert all(f"/{name} " in term.text for name in COMMANDS.split())
    term.press("/con").expect("▸ /context").say("", "of 74,999", "Instructions", "Tools (")
    term.say("/tools", "/tools", "edit_file", "Replace the text").say("/cost", "Input tokens").say("/diff", "no file")
    term.say("/ps", "no command running").say("/fork", "Nothing has been said").say("/resume", "no other session")
    term.say("/mode wild", "There is no mode 'wild'").say("/model nope", "There is no model 'nope'")
    term.say("/model openai-chat:other", "from the next request")
    term.say(f"/mode re{TAB}", "The mode is read-only").expect(IDLE, "openai-chat:other · read-only")
    term.press("/mode", ENTER).expect("Which mode?").press(ESC).expect(IDLE).say("/new now", "takes nothing")
    term.press("/rewnid", ENTER).expect("the nearest is /rewind", "› /rewnid")
    term.press(control("c"), "/quit", ENTER).wait()
    assert (provider.requests, json.loads(inline("sessions", "--json").stdout)) == ([], [])


def test_diff_rewind_and_export(chat, provider, work):
    (work / "kept.txt").write_text("before\n")
    seen = provider.script(
        call("write_file", path="new.txt", content="fresh\n"), "One.", shell("echo after > kept.txt"), "Two.", "Three."
    )
    term = chat().say("First", "One.").say("Second", "Two.")
    term.say("/diff", "/diff\n", "kept.txt · +1 -1", "- before", "+ after", "new.txt · new · +1")

    term.press("/rewind", ENTER).expect("1. First", "▸ 2. Second").press(ENTER).expect("restore  kept.txt", "▸ 1. Yes")
    term.press(ENTER).expect("Rewound 1 file", "› Second")
    assert ((work / "kept.txt").read_text(), (work / "new.txt").exists()) == ("before\n", True)
    term.press(control("c")).say("/context", "/context\n", "Replies", "Tool results").press("Second")
    provider.allow_rewrite()
    term.say(", differently", "Three.")
    assert seen[-1].texts("user") == ["First", "Second, differently"]

    for name in ("out.md", "out.html", "out.jsonl"):
        term.say(f"/export {name}", f"Wrote {name}")
        assert "Three." in (work / name).read_text()
    term.say("/export out.pdf", "must end in").say("/export no/out.md", "Cannot write no/out.md")
    (work / "out.md").write_text("mine")
    term.press("/export out.md", ENTER).expect("Overwrite out.md?").say("")
    assert (work / "out.md").read_text() == "mine"
    term.press("/rewind 2", ENTER).expect("Rewound 0 files").press(control("c")).say("/compact", "will be compacted")


def test_sessions_and_models(chat, provider):
    seen = provider.script("Alpha " * 900, "Beta.", "Gamma.", Error(401, "No."), "Delta.", "Summary.", "Epsilon.")
    term = chat("--session-id", "s").say("About apples", "Alpha")
    term.say("/fork", "a copy").say("In the copy", "Beta.")
    term.say("/model openai-chat:kept", "openai-chat:kept from").say("/new", "a new session")
    term.say("About pears", "Gamma.")
    assert (seen[-1].model, seen[-1].texts("user")) == ("kept", ["About pears"])

    term.say("/resume s", "Session s, with 1 turn", "About apples", "Alpha")
    term.say("/model openai-chat:other", "The model is openai-chat:other").say("Back", "401", "/retry goes on")
    term.say("/retry", "Delta.")
    assert (seen[-1].model, seen[-1].texts("user")) == ("other", ["About apples", "Back"])

    provider.allow_rewrite(2)
    term.say("/compact", "Compacted the history from").say("More", "Epsilon.")
    assert "Summary." in seen[-1].text
    term.press("/resume", ENTER).expect("Which session?").say("pear", "Epsilon.", "About pears", "Gamma.")


def test_a_skill_is_called_by_name_and_a_command_is_stopped(chat, provider, work):
    (folder := work / ".agents/skills/serve-it").mkdir(parents=True)
    (folder / "SKILL.md").write_text("---\nname: serve-it\ndescription: Starts the server.\n---\nUse port 8123.\n")
    seen = provider.script(shell("exec sleep 600", yield_time_ms=1), "It is up.")
    term = chat().press("/ser").expect("▸ /serve-it  Starts the server.")
    term.say(f"{TAB}quietly", "› /serve-it quietly", "+ skill serve-it", "It is up.", "1 command still running")
    assert "Use port 8123." in seen[0].texts("user")[-1]
    assert "8123" not in term.text

    def is_sleeping():
        return {"name": "sleep", "cwd": str(work)} in (each.info for each in psutil.process_iter(["name", "cwd"]))

    wait_for(is_sleeping)
    term.press("/ps", ENTER).expect("Stop exec sleep 600").press(UP).say("", "Stopped exec sleep 600")
    wait_for(lambda: not is_sleeping())
