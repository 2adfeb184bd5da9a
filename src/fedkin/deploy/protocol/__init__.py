"""What a server and its real sites both know: messages, the offered settings, and keys."""
