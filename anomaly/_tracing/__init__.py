"""What is in place while the mode is on: hooks into torch that judge a pass, a step or a call."""
