"""Taking the conversation and the workspace's files back together."""
