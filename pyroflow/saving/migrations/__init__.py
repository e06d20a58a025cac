"""Format 1 was a graph of attributes, as a pickle is. Both become kinds, arguments and state.

Nothing here reads today's classes, so they are free to change.
"""
