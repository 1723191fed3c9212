"""`acp:COMMAND`: an agent that speaks the Agent Client Protocol, in the place of a model."""
