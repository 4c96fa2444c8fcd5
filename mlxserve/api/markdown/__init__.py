"""Markdown, TeX and highlighted code as a tree of elements, which the web page draws.

The front imports only `routes`. The rest, and the libraries, run in a process of their own.
"""
