"""From `turnwheel.toml`, and the other layers of settings, to an agent."""
