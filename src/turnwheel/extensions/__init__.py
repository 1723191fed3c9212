"""Built-in features. Each is an `Extension`, and none knows another."""
