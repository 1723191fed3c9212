"""The loop: a log, the state read from it, and the one driver that moves it on."""
