"""What `turnwheel --help` and `--version` print. It is plain text, so that nothing has to be imported for it."""

from turnwheel import __version__

VERSION = f"turnwheel {__version__}"
HELP = """\
Usage: turnwheel [COMMAND] [FLAGS]

An agent that can be killed, steered or cancelled at any moment, and loses
nothing.

Start:
  chat            Work with the agent in this folder. The default.
  run             Run one turn, unattended.
  review          Review the uncommitted changes.
  eval            Run test cases, and compare models or runs.
  init            Write a commented turnwheel.toml.
  demo            Watch an agent recover from kill -9. Needs no key.
  completion      Print the completion script for a shell.

Act on a session:
  resume          Finish an interrupted, failed or answered turn.
  answer          Answer a turn's approval or question.
  steer           Send a message into a running turn.
  cancel          Cancel a turn, wherever it runs.
  switch          Change a session's model or output cap.
  compact         Replace older history with a summary.
  lease           Let a session use tools unasked for a while.
  forget-harness  Give an acp: model a fresh session of its own.
  rewind          Take the conversation and the files back.

Read and keep sessions:
  sessions        List or search the sessions.
  show            Print a session's timeline.
  doctor          Check the set-up, or diagnose a session.
  replay          Run a session again offline, and compare.
  export          Write a session as JSON Lines, HTML, Markdown or ATIF.
  import          Add an exported session.
  delete          Delete a session.
  prune           Delete old sessions.

This folder:
  trust           Accept its own settings.
  approvals       List or forget what was allowed for always.
  memory          List or forget its notes.
  orchestrator    List, add or restore its orchestrator scripts.
  mcp             Add, remove, list, import and sign in to your MCP servers.

Serve:
  serve           Serve the agent over HTTP, AG-UI and A2A.
  acp             Serve the agent to an editor, on stdio.
  worker          Run turns for a Temporal cluster.

Examples:
  turnwheel                                  chat in this folder
  turnwheel -c                               go on with its latest session
  turnwheel -p "What does this do?"          one turn, unattended
  turnwheel run "Fix the test." --mode full --max-budget-usd 2
  make 2>&1 | turnwheel run "Why did this fail?" - --mode plan
  turnwheel --model local                    with no key

`turnwheel COMMAND --help` lists the flags. --debug shows tracebacks, and
--version the version."""
