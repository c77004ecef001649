"""Keeps what a run writes apart from the user's files, and from the other runs of a command.

view.py       which file a path stands for. Start here
functions.py  Python's file functions, and some libraries', redirected through that view
"""
