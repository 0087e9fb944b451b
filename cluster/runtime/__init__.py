"""What the actors do, written against a transport interface so that it also runs with no Ray."""
