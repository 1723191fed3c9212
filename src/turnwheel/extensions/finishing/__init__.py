"""What may send the model back to work once it has stopped."""
