# Plan without tools, carry the plan out, then check the work against it.
#
#   turnwheel orchestrator add examples/orchestrators/plan_then_act.py
#
# The sandbox provides ask_model, call_tool and finish.
# ruff: noqa: F821


def decide(turn, state):
    if turn["new_input"]:  # the task, or a steer that may have changed it
        state["phase"] = "planning"
        return ask_model("Before you act, write a short numbered plan.", tools=False)
    if not turn["stopped"]:
        return None
    if state["phase"] == "planning":
        state["phase"], state["plan"] = "acting", turn["reply"]
        return ask_model("Now carry out that plan.")
    if state["phase"] == "acting" and turn["files_changed"]:
        state["phase"] = "checking"
        changed = ", ".join(turn["files_changed"])
        return ask_model(f"Check {changed} against the plan, mend what falls short, and answer.\n\n{state['plan']}")
    return finish()
