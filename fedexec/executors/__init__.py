"""The executor layers, and the stack that is made of them. Start with `stack.py`."""
